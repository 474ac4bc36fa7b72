//! Runs a test's script against its machines, and writes its report.
//!
//! A test is a derivation: [`add_builtins`] teaches a builder to realise it. This crate knows
//! nothing of QEMU's flags.

mod accept;
mod backends;
mod binaries;
mod branch;
mod builtins;
mod calls;
mod capacity;
mod client;
mod echo;
mod explore;
mod flakiness;
mod forks;
mod forward;
mod lab;
mod logs;
mod measures;
mod network;
mod node;
mod plan;
mod protocol;
mod report;
mod results;
mod rig;
mod script;
mod selection;
mod timeline;
mod watches;
mod worker;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use builtins::Harness;
pub use client::client_files;
pub use forks::Forks;
pub use lab::{Bench, Lab, Response, Saved};
pub use report::{CaseResult, Failure, Flakiness, Outcome, Report, Runs, Summary};
pub use selection::TestSelection;
pub use store_agent::tracking::matches;
use store_builder::Builder;
use store_core::{Store, StorePath};
pub use store_machine::{Accelerator, container_host, describe_containers, describe_kvm};

#[derive(Clone, Default)]
pub struct Settings {
    /// The program that guests run as their init.
    pub agent: &'static [u8],
    /// `None` leaves the choice to a trial.
    pub accelerator: Option<Accelerator>,
    /// Ignore remembered results, and the step snapshots of earlier runs.
    pub rerun: bool,
    /// Ignore boot snapshots too, and make them again.
    pub cold: bool,
    /// The tests of which only some cases are to be run, by their derivations.
    #[deprecated(note = "pass `TestSelection::cases` to `register_builtins`")]
    pub parts: Arc<Mutex<HashMap<StorePath, HashSet<String>>>>,
    /// Run each case so many times.
    pub repeat: Option<u32>,
    /// Run only `testScript`, and then serve forks of its network.
    pub forks: Option<Arc<Forks>>,
    /// Give a prompt where a test fails.
    pub debug: bool,
    /// Record the traffic of every VLAN.
    pub capture: bool,
    /// Show all that commands print, however fast it comes.
    pub verbose: bool,
    /// How many tests and forks of tests may run at once in this process.
    pub jobs: usize,
    /// What to call tests in their lines, by their derivations, where their own names would not do.
    #[deprecated(note = "pass `TestSelection::labels` to `register_builtins`")]
    pub labels: Arc<Mutex<HashMap<StorePath, String>>>,
}

#[deprecated(note = "call `register_builtins` with a `TestSelection`")]
pub fn add_builtins(builder: &mut Builder, store: Arc<Store>, settings: Settings) {
    register_builtins(builder, store, settings, TestSelection::default());
}

/// Lets `builder` realise tests and their boot images.
pub fn register_builtins(
    builder: &mut Builder,
    store: Arc<Store>,
    settings: Settings,
    selection: TestSelection,
) {
    builder.add_builtin("boot-image", builtins::MakeBootImage { agent: settings.agent });
    builder.add_builtin("vm-test", Harness::new(store, settings).with_selection(selection));
}

fn held<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
