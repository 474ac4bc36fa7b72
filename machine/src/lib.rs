//! Runs machines, and connects them with a virtual Ethernet [`Switch`].
//!
//! A [`Backend`] runs each machine either as a QEMU guest ([`Qemu`]) or as a container
//! ([`Containers`]). Every machine runs the *agent*, our program that is the machine's first
//! process and carries out the host's requests. A [`Manifest`] describes a machine's hardware and
//! configuration. This crate knows nothing about the Nix language or about test reports.

mod agent;
mod console;
mod container;
mod disks;
mod drain;
mod qemu;
mod switch;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use agent::{AgentClient, AgentReply, PendingRequest};
pub use container::{Containers, UnpackedRootfs, container_host, describe_containers};
pub use disks::Disks;
pub use drain::DrainableReader;
pub use qemu::{
    Accelerator, AcceleratorChoice, Qemu, Trial, TrialFailure, open_kvm, renew_kvm_verdict,
};
use rustix::process::{Resource, Rlimit};
use serde::{Deserialize, Serialize};
use store_agent::{AgentCommand, JournalEntry};
use store_core::{Context, Error, Result};
use store_vmimage::{ChangedVolume, MachineImage, Manifest, Volume};
#[cfg(feature = "fuzzing")]
pub use switch::fuzz_frames;
pub use switch::{Fault, InFlight, MachineId, Packet, PacketFilter, Switch, SwitchSnapshot};

/// How long a machine may run without its agent before that is a fault. During a normal shutdown,
/// the agent ends shortly before the machine.
const AGENT_LOSS_TIMEOUT: Duration = Duration::from_secs(3);

/// A way of running machines.
pub trait Backend: Send + Sync {
    /// Starts, in the background, the process that the next [`Self::launch`] of this machine from a
    /// snapshot will use, unless one is waiting already. If that fails, `launch` tries again.
    fn start_spare(&self, manifest: &Arc<Manifest>);

    /// Creates a machine's disks, either empty or from a snapshot's image.
    fn prepare(&self, manifest: &Manifest, from: Option<&MachineImage>) -> Result<Disks>;

    /// Powers a machine on, without waiting for it to boot.
    fn launch(&self, launch: LaunchOptions<'_>) -> Result<Box<dyn Machine>>;
}

/// The arguments of [`Backend::launch`].
pub struct LaunchOptions<'a> {
    pub manifest: &'a Manifest,
    pub disks: Arc<Disks>,
    /// Restore the RAM and the devices from this image instead of booting. The machine then starts
    /// frozen; see [`Machine::set_frozen`].
    pub from: Option<&'a MachineImage>,
    /// Boot through firmware from the additional disk with this index, instead of from the
    /// manifest's kernel.
    pub disk: Option<usize>,
    pub switch: &'a Switch,
    /// The number by which the switch knows this machine.
    pub machine_id: MachineId,
    pub observer: Arc<dyn Observer>,
}

/// A machine that has been powered on. Dropping it cuts the power.
pub trait Machine: Send + Sync {
    fn agent(&self) -> &AgentClient;

    /// Returns why the machine has stopped, or `None` while it runs. Once the machine has exited,
    /// the observer has received all of its console output.
    fn ended(&self) -> Option<StopReason>;

    /// Cuts the power, even if other references to the machine exist.
    fn kill(&self);

    /// Pauses or resumes the machine.
    fn set_paused(&self, paused: bool) -> Result<()>;

    /// Pauses or resumes the machine for a snapshot. Unlike [`Self::set_paused`], this adds no
    /// event to [`Self::next_event`].
    fn set_frozen(&self, frozen: bool) -> Result<()>;

    /// Encodes the state of a frozen machine's devices and of the connection to its agent. The
    /// machine must be unfrozen before this is called again.
    fn capture(&self) -> Result<Vec<u8>>;

    /// Finds the pages of a guest's RAM that have changed since the guest was restored or rebased.
    fn changed_ram(&self) -> Result<ChangedVolume<'_>>;

    /// Frees the pages that a guest has changed, and lets it share those of `saved` instead. `saved` must
    /// be the guest's RAM in a snapshot, and the guest must have stayed frozen since that was taken.
    fn rebase_ram(&self, saved: Volume) -> Result<()>;

    /// Returns the bytes of the host's memory that a guest uses and does not share. A container is not
    /// measured, and returns 0.
    fn private_memory(&self) -> u64;

    /// Connects or disconnects the first network interface.
    fn set_link(&self, up: bool) -> Result<()>;

    /// Writes to the input of the serial console.
    fn type_on_console(&self, bytes: &[u8]) -> Result<()>;

    /// Presses and releases the key for one character, or a combination such as `ctrl-alt-f2`.
    fn press(&self, keys: &str) -> Result<()>;

    /// Returns the contents of the screen as a PNG file.
    fn screenshot(&self) -> Result<Vec<u8>>;

    /// Runs a command in QEMU's human monitor, and returns its output.
    fn monitor(&self, command: &str) -> Result<String>;

    /// Takes the oldest QMP event that has not been taken yet.
    fn next_event(&self) -> Option<serde_json::Value>;
}

/// Why a machine has stopped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StopReason {
    PoweredOff,
    /// The machine asked to be rebooted. A kernel panic does that too.
    Reset,
    /// The machine has failed in the way that the message describes.
    Fault(String),
    /// The host could not keep the machine running, which says nothing about the software in the
    /// machine.
    HostFault(String),
}

impl StopReason {
    /// Returns a fault if a running machine has been without its agent for too long.
    fn without_agent(since: Instant) -> Option<Self> {
        let reason = "a program in the machine has killed its agent";
        if since.elapsed() > AGENT_LOSS_TIMEOUT { Some(Self::Fault(reason.into())) } else { None }
    }
}

/// Receives everything that a machine sends other than replies to requests. All of it comes from
/// the machine, and must not be trusted.
pub trait Observer: Send + Sync {
    fn console(&self, _bytes: &[u8]) {}
    fn journal(&self, _entry: &JournalEntry) {}
    /// Receives the output of a *job*, which is a background program that the machine's
    /// configuration declares and that the agent runs.
    fn job_output(&self, _job: &str, _bytes: &[u8]) {}
    fn job_ended(&self, _job: &str, _status: i32, _after_exit: store_agent::AfterExit) {}
    fn job_progress(&self, _job: &str, _progress: store_agent::JobProgress) {}
    /// Receives the bytes that were appended to a log file, whose path is relative to `/var/log`.
    fn service_log(&self, _file: &str, _bytes: &[u8]) {}
    /// Receives a piece of an encoded coverage dump. An empty piece ends the dump.
    fn coverage_chunk(&self, _chunk: &[u8]) {}
    /// Receives a sanitizer's report.
    fn finding(&self, _text: &str) {}
    /// Receives the hits of *watches*, which are breakpoints that a test script has set in the
    /// machine's programs.
    fn watch_update(&self, _update: store_agent::monitoring::WatchUpdate) {}

    /// Is called when [`Machine::next_event`] has a new QMP event.
    fn qmp_event_queued(&self) {}
}

/// An observer that discards everything.
#[cfg(test)]
struct NullObserver;

#[cfg(test)]
impl Observer for NullObserver {}

/// Creates the command that gives a restored machine fresh entropy, so that its random numbers
/// differ from those of other machines that were restored from the same snapshot.
pub fn reseed() -> Result<AgentCommand> {
    let mut entropy = [0; 32];
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::rand::getrandom(&mut entropy, flags).context("get random bytes")?;
    Ok(AgentCommand::Reseed(entropy))
}

/// Lets this process open as many files as the system allows. Each machine takes up to a few dozen
/// file descriptors, and a process may run hundreds of machines.
fn raise_open_file_limit() {
    let Rlimit { maximum, .. } = rustix::process::getrlimit(Resource::Nofile);
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Converts a sandbox's error into a host error, keeping its hint.
fn sandbox_error(error: store_sandbox::SandboxError) -> Error {
    Error { hint: error.hint(), ..Error::host(&error) }.with_source(error)
}
