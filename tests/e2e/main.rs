//! Runs the `store` command as a user would, on real packages and real guests.

mod building;
mod commands;
mod debian;
mod differential;
mod fetching;
mod git;
mod greet;
mod machines;
mod packaging;
mod repl;
mod running;
mod specs;
mod support;
