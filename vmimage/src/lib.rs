//! What a machine starts from.
