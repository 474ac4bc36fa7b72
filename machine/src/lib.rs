//! Runs machines behind one trait, [`Backend`], and joins them with a [`Switch`].
//!
//! This crate knows nothing of the language or of reports.

mod agent;
mod console;
mod container;
mod disks;
mod qemu;
mod switch;
mod tap;

use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub use agent::{Agent, Call, Reply};
pub use container::{Containers, Layout, container_host, describe_containers};
pub use disks::Disks;
pub use qemu::{Accelerator, Choice, Qemu, describe_kvm};
use serde::{Deserialize, Serialize};
use store_agent::{Command, Entry};
use store_core::{Context, Error, Result};
use store_vmimage::{Image, Manifest};
#[cfg(feature = "fuzzing")]
pub use switch::fuzz_frames;
pub use switch::{Fault, Filter, InFlight, Packet, Station, Switch, Traffic};
pub use tap::Tap;

/// A machine that is going off may lose its agent so long before.
const LAST_BREATH: Duration = Duration::from_secs(3);

pub trait Backend: Send + Sync {
    /// Does ahead of time what it can of a launch. An error shows again there.
    fn warm_up(&self, manifest: &Manifest);

    /// Makes the disks of a machine, which outlast its power: empty, or as an image has them.
    fn prepare(&self, manifest: &Manifest, from: Option<&Image>) -> Result<Disks>;

    /// Switches a machine on, and does not wait for it.
    fn launch(&self, launch: Launch<'_>) -> Result<Box<dyn Machine>>;
}

pub struct Launch<'a> {
    pub manifest: &'a Manifest,
    pub disks: Arc<Disks>,
    /// Go on from the RAM and the devices in this image, instead of booting. The machine is frozen.
    pub from: Option<&'a Image>,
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

    /// The same, for a snapshot: no event tells of it.
    fn set_frozen(&self, frozen: bool) -> Result<()>;

    /// The state of a frozen machine's devices and of the line to its agent. It has to be thawed
    /// before this is called again.
    fn capture(&self) -> Result<Vec<u8>>;

    fn ram(&self) -> Option<&File>;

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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    PoweredOff,
    /// It has asked to be started again. A panic does that too.
    Reset,
    Fault(String),
    /// The host could not keep it running, which says nothing about the software in it.
    HostFault(String),
}

impl End {
    /// For a machine that still runs, and has had no agent `since` then.
    fn without_agent(since: Instant) -> Option<Self> {
        let why = "something in it has killed its agent";
        (since.elapsed() > LAST_BREATH).then(|| Self::Fault(why.into()))
    }
}

/// Hears what a machine says unasked. All of it comes from the guest, and is not to be trusted.
pub trait Observer: Send + Sync {
    fn console(&self, _bytes: &[u8]) {}
    fn journal(&self, _entry: &Entry) {}
    fn job_output(&self, _job: &str, _bytes: &[u8]) {}
    fn job_ended(&self, _job: &str, _status: i32) {}
    fn harvest(&self, _piece: &[u8]) {}
    fn finding(&self, _text: &str) {}
    fn bulletin(&self, _bulletin: store_agent::monitoring::Bulletin) {}
}

/// The request after which a restored machine draws random numbers of its own.
pub fn reseed() -> Result<Command> {
    let mut entropy = [0; 32];
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::rand::getrandom(&mut entropy, flags).context("get random bytes")?;
    Ok(Command::Reseed(entropy))
}

fn sandbox_error(error: store_sandbox::Error) -> Error {
    Error { hint: error.hint(), ..Error::host(error) }
}

fn held<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
