//! Runs the `store` command as a user would, on real packages and real guests.

mod building;
mod cases;
mod collecting;
mod commands;
mod coverage;
mod debian;
mod differential;
mod examples;
mod faults;
mod fetching;
mod git;
mod greet;
mod inspecting;
mod limits;
mod machines;
mod packaging;
mod prompt;
mod rebuilding;
mod repl;
mod reports;
mod running;
mod services;
mod snapshots;
mod specs;
mod support;
