//! Runs the `store` command as a user would, on real packages and real guests.

mod building;
mod commands;
mod debian;
mod greet;
mod machines;
mod specs;
mod support;
