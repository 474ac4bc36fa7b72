//! Runs the `store` command as a user would, on real Debian packages and real virtual machines.
//!
//! Each module tests one area, with the helpers in `support`. The tests start in alphabetical
//! order, so a long test should not be near the end of that order, where it would leave cores idle.

mod building;
mod cases;
mod collecting;
mod commands;
mod containers;
mod contract;
mod converge;
mod coverage;
mod debian;
mod differential;
mod examples;
mod faults;
mod fetching;
mod git;
mod greet;
mod http;
mod images;
mod impersonating;
mod inspecting;
mod jobs;
mod kvm;
mod limits;
mod locking;
mod machines;
mod manual;
mod packaging;
mod privacy;
mod projects;
mod prompt;
mod pytest;
mod python;
mod rebuilding;
mod release;
mod remote;
mod repl;
mod reports;
mod running;
mod services;
mod serving;
mod sharing;
mod snapshots;
mod soak;
mod specs;
mod suite;
mod support;
mod timing;
mod trust;
