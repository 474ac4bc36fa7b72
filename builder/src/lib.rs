//! Realises derivations: in sandboxes, or through a [`Builtin`].
//!
//! [`Builder::realise`] is the entry point. [`Debian`] turns package names into root file systems.
//! [`Fetcher`] gets what an expression downloads.
//! This crate knows nothing of the language, and machines reach it only as builtins.

mod command;
mod compression;
mod debian;
mod fetch;
mod http;
mod job;
mod log;
mod materialise;
mod planner;
mod progress;
mod schedule;

use std::collections::HashMap;
use std::sync::Arc;

pub use debian::{Debian, DebianSettings, LOCK_FILE};
pub use fetch::{Checkout, Download, FetchSettings, FetchUrl, Fetcher, Repository};
pub use job::{Builtin, Job, Verdict};
pub use log::tail;
pub use materialise::materialise;
pub use progress::{Activity, Progress, Task};
pub use schedule::{Failure, Realised, Report};
use store_core::{Error, Store};

pub struct Builder {
    store: Arc<Store>,
    debian: Arc<Debian>,
    progress: Arc<dyn Progress>,
    builtins: HashMap<String, Box<dyn Builtin>>,
}

/// How one call of [`Builder::realise`] goes about it.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// How many builds may run at once. Downloads do not count.
    pub jobs: usize,
    /// After a failure, go on with what does not depend on it.
    pub keep_going: bool,
    /// Do only what it takes to pin every Debian package that the targets need.
    pub lock_only: bool,
}

impl Builder {
    pub fn new(store: Arc<Store>, debian: Arc<Debian>, progress: Arc<dyn Progress>) -> Self {
        let mut builder = Self { store, debian, progress, builtins: HashMap::new() };
        debian::add_builtins(&mut builder);
        builder
    }

    /// Has `builtin` realise the derivations whose builder is `builtin:NAME`.
    pub fn add_builtin(&mut self, name: &str, builtin: impl Builtin + 'static) {
        self.builtins.insert(name.to_owned(), Box::new(builtin));
    }
}

/// Says why a sandbox did not start, in the store's terms.
pub fn sandbox_error(error: store_sandbox::Error) -> Error {
    match error {
        store_sandbox::Error::Execute { .. } => Error::work(error),
        _ => Error { hint: error.hint(), ..Error::host(error) },
    }
}
