//! One process tree in namespaces.
