//! Runs a test's script against its machines, and writes its report.
//!
//! A test is a derivation: [`add_builtins`] teaches a builder to realise it. This crate knows
//! nothing of QEMU's flags.

mod builtins;
mod calls;
mod logs;
mod network;
mod report;
mod script;

use std::sync::Arc;

pub use report::{Failure, Report};
use store_builder::Builder;
use store_core::Store;
pub use store_machine::{Accelerator, describe_kvm};

pub struct Settings {
    /// The program that guests run as their init.
    pub agent: &'static [u8],
    /// `None` leaves the choice to a trial.
    pub accelerator: Option<Accelerator>,
    /// Run tests that have passed before, too.
    pub rerun: bool,
}

pub fn add_builtins(builder: &mut Builder, store: Arc<Store>, settings: Settings) {
    builder.add_builtin("boot-image", builtins::MakeBootImage { agent: settings.agent });
    builder.add_builtin("vm-test", builtins::RunTest::new(store, settings));
}
