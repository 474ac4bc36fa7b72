//! Realises derivations, Debian packages and roots.
