//! Runs the `store` command as a user would, on real packages and real guests.

mod building;
mod collecting;
mod commands;
mod debian;
mod differential;
mod faults;
mod fetching;
mod git;
mod greet;
mod inspecting;
mod limits;
mod machines;
mod packaging;
mod rebuilding;
mod repl;
mod running;
mod specs;
mod support;
