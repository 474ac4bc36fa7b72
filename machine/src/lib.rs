//! Runs machines behind one trait, [`Backend`], and joins them with a [`Switch`].
//!
//! This crate knows nothing of the language or of reports.

mod agent;
mod qemu;
mod switch;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub use agent::{Agent, Call, Reply};
pub use qemu::{Accelerator, Choice, Qemu, describe_kvm};
use store_agent::Command;
use store_core::{Context, Result, Scratch};
use store_vmimage::Manifest;
pub use switch::Switch;

pub trait Backend: Send + Sync {
    /// Makes the empty disks of a machine, in a folder that outlasts its power.
    fn prepare(&self, manifest: &Manifest) -> Result<Scratch>;

    /// Switches a machine on, with the folder from [`Self::prepare`], and does not wait for it.
    fn launch(
        &self,
        manifest: &Manifest,
        folder: Arc<Scratch>,
        switch: &Switch,
        observer: Arc<dyn Observer>,
    ) -> Result<Box<dyn Machine>>;
}

/// A machine that was switched on. Dropping it pulls the plug.
pub trait Machine: Send + Sync {
    fn agent(&self) -> &Agent;

    /// Why it is no longer running, if it is not. By then the observer has all of its console.
    fn ended(&self) -> Option<String>;
}

/// Hears what a machine says unasked. All of it comes from the guest, and is not to be trusted.
pub trait Observer: Send + Sync {
    fn console(&self, bytes: &[u8]);
    fn job_output(&self, job: &str, bytes: &[u8]);
    fn job_ended(&self, job: &str, status: i32);
}

/// The requests, to be made in turn, that take a machine from a running agent to running jobs.
/// Each is made when it is asked for, since one holds the time.
pub fn boot_sequence(manifest: &Manifest) -> impl Iterator<Item = Result<Command>> {
    let refresh = std::iter::once_with(|| {
        let mut entropy = [0; 32];
        rustix::rand::getrandom(&mut entropy, rustix::rand::GetRandomFlags::empty())
            .to("get random bytes")?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO);
        Ok(Command::Refresh { now, entropy })
    });
    let rest = [Command::EnterRoot, Command::Configure(Box::new(manifest.setup.clone()))];
    [Ok(Command::Ping)].into_iter().chain(refresh).chain(rest.map(Ok))
}
