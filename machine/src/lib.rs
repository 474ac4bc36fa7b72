//! Runs machines behind one trait, [`Backend`], and joins them with a [`Switch`].
//!
//! This crate knows nothing of the language or of reports.

mod agent;
mod qemu;
mod switch;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

pub use agent::{Agent, Call, Reply};
pub use qemu::{Accelerator, Choice, Qemu, describe_kvm};
use store_agent::{Command, Condition, Entry};
use store_core::{Context, Result, Scratch};
use store_vmimage::Manifest;
#[cfg(feature = "fuzzing")]
pub use switch::fuzz_frames;
pub use switch::{Fault, Filter, Packet, Station, Switch};

pub trait Backend: Send + Sync {
    /// Makes the empty disks of a machine, in a folder that outlasts its power.
    fn prepare(&self, manifest: &Manifest) -> Result<Scratch>;

    /// Switches a machine on, and does not wait for it.
    fn launch(&self, launch: Launch<'_>) -> Result<Box<dyn Machine>>;
}

pub struct Launch<'a> {
    pub manifest: &'a Manifest,
    /// From [`Backend::prepare`].
    pub folder: Arc<Scratch>,
    /// Boot from this one of the further disks, through firmware.
    pub disk: Option<usize>,
    pub switch: &'a Switch,
    pub station: Station,
    pub observer: Arc<dyn Observer>,
}

/// A machine that was switched on. Dropping it pulls the plug.
pub trait Machine: Send + Sync {
    fn agent(&self) -> &Agent;

    /// Why it is no longer running, if it is not. By then the observer has all of its console.
    fn ended(&self) -> Option<End>;

    /// Pulls the plug, whoever else holds the machine.
    fn kill(&self);

    fn set_paused(&self, paused: bool) -> Result<()>;

    /// Plugs the first network card in, or out.
    fn set_link(&self, up: bool) -> Result<()>;

    fn type_on_console(&self, bytes: &[u8]) -> Result<()>;

    /// Presses and releases a character's key, or keys such as `ctrl-alt-f2`.
    fn press(&self, keys: &str) -> Result<()>;

    /// As a PNG file.
    fn screenshot(&self) -> Result<Vec<u8>>;

    /// A command of the hypervisor's own, and its answer.
    fn monitor(&self, command: &str) -> Result<String>;

    /// The oldest event of the hypervisor's that has not been taken.
    fn next_event(&self) -> Option<serde_json::Value>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    PoweredOff,
    /// It has asked to be started again. A panic does that too.
    Reset,
    Fault(String),
}

/// Hears what a machine says unasked. All of it comes from the guest, and is not to be trusted.
pub trait Observer: Send + Sync {
    fn console(&self, _bytes: &[u8]) {}
    fn journal(&self, _entry: &Entry) {}
    fn job_output(&self, _job: &str, _bytes: &[u8]) {}
    fn job_ended(&self, _job: &str, _status: i32) {}
}

/// The requests, to be made in turn, that take a machine from a running agent to starting its
/// services. Each is made when it is asked for, since one holds the time.
pub fn boot_sequence(manifest: &Manifest, first: bool) -> impl Iterator<Item = Result<Command>> {
    let refresh = std::iter::once_with(|| {
        let mut entropy = [0; 32];
        rustix::rand::getrandom(&mut entropy, rustix::rand::GetRandomFlags::empty())
            .to("get random bytes")?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO);
        Ok(Command::Refresh { now, entropy })
    });
    let environment = || Command::SetEnvironment(manifest.environment.clone());
    let configure = Command::Configure { setup: Box::new(manifest.setup.clone()), first };
    let mut rest = vec![Command::EnterRoot, environment(), configure];
    if manifest.systemd {
        rest.extend([Command::StartSystemd, environment(), Command::Wait(Condition::Booted)]);
    }
    [Ok(Command::Ping)].into_iter().chain(refresh).chain(rest.into_iter().map(Ok))
}

fn held<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
