//! Runs test scripts against machines and reports on them.
