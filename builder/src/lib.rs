//! Realises derivations: in sandboxes, or through a [`Builtin`].
//!
//! [`Builder::realise`] is the entry point. [`Debian`] turns package names into root file systems.
//! [`Fetcher`] gets what an expression downloads.
//! This crate knows nothing of the language, and machines reach it only as builtins.

mod attempt;
mod command;
mod compare;
pub mod compression;
mod debian;
mod delegation;
mod explain;
mod failures;
mod fetch;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod job;
mod log;
mod materialise;
mod memory;
mod options;
mod origin;
mod planner;
mod progress;
mod python;
mod remains;
mod report;
mod schedule;
mod shortcuts;
mod substitution;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bstr::ByteSlice;
pub use debian::{Debian, DebianSettings, LOCK_FILE, SourcePackage};
pub use delegation::{Commission, Executor, Fulfilment, Order};
pub use failures::{PassedParts, Recorder, TestPart};
pub use fetch::{Checkout, Download, FetchSettings, FetchUrl, Fetcher, Repository};
pub use job::{Builtin, Job, Verdict, internal_error};
pub use log::tail;
pub use materialise::{lost_attributes, materialise, materialise_for, users};
pub use options::{Limits, Options};
pub use progress::{Activity, Progress, Task};
pub use python::{PythonFiles, Requirements, object_name};
pub use remains::Remains;
pub use report::{Failure, Foreseen, Realised, Report};
use store_core::{Derivation, Error, Result, Store, StorePath};
pub use substitution::{Errand, Substituter, Wish};

pub struct Builder {
    store: Arc<Store>,
    debian: Arc<Debian>,
    progress: Arc<dyn Progress>,
    builtins: HashMap<String, Box<dyn Builtin>>,
    /// The inputs that have been looked over for signs of tampering.
    inspected: Mutex<HashSet<StorePath>>,
    substituter: Option<Box<dyn Substituter>>,
    /// The keys that it has been asked for in vain.
    missed: Mutex<HashSet<StorePath>>,
    executor: Option<Box<dyn Executor>>,
}

impl Builder {
    pub fn new(store: Arc<Store>, debian: Arc<Debian>, progress: Arc<dyn Progress>) -> Self {
        let (builtins, inspected, substituter, missed, executor) = Default::default();
        let mut builder =
            Self { store, debian, progress, builtins, inspected, substituter, missed, executor };
        debian::add_builtins(&mut builder);
        builder.add_builtin(python::BUILTIN, python::Download(builder.debian.clone()));
        builder
    }

    /// Has `builtin` realise the derivations whose builder is `builtin:NAME`.
    pub fn add_builtin(&mut self, name: &str, builtin: impl Builtin + 'static) {
        self.builtins.insert(name.to_owned(), Box::new(builtin));
    }

    /// Has it run all that need not be run here.
    pub fn set_executor(&mut self, executor: impl Executor + 'static) {
        self.executor = Some(Box::new(executor));
    }

    /// Has it asked before anything is made.
    pub fn set_substituter(&mut self, substituter: impl Substituter + 'static) {
        self.substituter = Some(Box::new(substituter));
    }

    /// `None` if the builder is a program.
    fn builtin(&self, derivation: &Derivation) -> Result<Option<&dyn Builtin>> {
        let Some(name) = derivation.builder.strip_prefix(b"builtin:") else { return Ok(None) };
        match self.builtins.get(name.to_str_lossy().as_ref()) {
            Some(builtin) => Ok(Some(builtin.as_ref())),
            None => Err(Error::input(format!("there is no builder '{}'", derivation.builder))),
        }
    }

    fn task(&self, derivation: &Derivation) -> Result<Task> {
        Ok(self.builtin(derivation)?.map_or_else(
            || Task { activity: Activity::Build, name: derivation.name.clone() },
            |builtin| builtin.task(derivation),
        ))
    }
}

/// Says why a sandbox did not start, in the store's terms.
pub fn sandbox_error(error: store_sandbox::Error) -> Error {
    match error {
        store_sandbox::Error::Execute { .. } => Error::failure(error),
        _ => Error { hint: error.hint(), ..Error::host(error) },
    }
}

/// A number of bytes for a person, such as "1.5 MiB".
pub fn size(bytes: u64) -> String {
    let power = bytes.max(1).ilog2().min(40) / 10;
    let number = format!("{:.1}", bytes as f64 / (1_u64 << (10 * power)) as f64);
    format!(
        "{} {}",
        number.trim_end_matches(".0"),
        ["B", "KiB", "MiB", "GiB", "TiB"][power as usize]
    )
}

fn held<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[deprecated(note = "use store_http::redact_credentials")]
pub fn shown(url: &str) -> String {
    store_http::redact_credentials(url)
}
