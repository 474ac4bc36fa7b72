//! The engine of `store run`, which runs one command in a sandbox or in a virtual machine, and can cache its result.
//!
//! The sandbox has the packages that the user has named, and a work directory with copies of the user's
//! input files. When the command has ended, the output files are copied back. The entry point is [`run`].

mod cache;
mod environment;
mod execution;
mod guest;
mod inputs;
mod instrumentation;
mod invocation;
mod launcher;
mod outputs;
mod request;
mod streams;

pub use execution::run;
pub use guest::GuestRunner;
pub use request::{RunFrontend, RunRequest};
