//! Runs one command in a sandbox, and caches its result.
