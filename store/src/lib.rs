//! Store paths, Nix's formats, content storage and metadata.
