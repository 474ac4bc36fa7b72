//! The wire protocol between the host and the agent, which is the init process and command server
//! of every machine. The agent's own code is in `guest/`.
//!
//! A *job* is a background program that a machine's configuration declares in the option `jobs`. A
//! *watch* is a breakpoint that a test script sets in a machine's program. A *finding* is a
//! sanitizer's report of a bug.
//!
//! The host sends an [`AgentRequest`], and the agent sends [`Event`]s. A message is its length in
//! four little-endian bytes, followed by its `postcard` encoding. Both ends come from the same
//! build, so the protocol has no version.

pub mod container;
mod instrumentation;
mod job;
pub mod monitoring;
mod setup;
pub mod tracking;

use std::io::{self, Read, Write};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use crate::instrumentation::*;
pub use crate::job::*;
pub use crate::setup::*;

/// The tag of the virtio-fs device. Its top directory holds `root`, the machine's root file system,
/// and `store`, its store objects.
pub const FILE_SYSTEM_TAG: &str = "store";
/// The directory of the initramfs whose kernel modules the agent loads, in the order of their
/// names.
pub const MODULES_DIR: &str = "modules";
/// The maximum number of output bytes in one [`Event`].
pub const MAX_CHUNK_SIZE: usize = 64 << 10;
/// The socket on which the agent receives journal entries from journald.
pub const JOURNAL_SOCKET: &str = "/run/store/journal";
/// The directory in which the agent can mount the `lower` and `upper` layers of the overlayfs that
/// is the machine's root file system.
pub const LAYERS_DIR: &str = "/run/store/layers";
/// The command-line argument that makes the agent run beside systemd, instead of as process 1.
pub const BESIDE_SYSTEMD_MODE: &str = "beside";

/// In the bash of a machine that runs a container image, this shell variable holds
/// [`ImageEnvironment::tools`]. It is not set on other machines.
pub const TOOLS_VARIABLE: &str = "_store_tools";
/// The start of bash's function `command_not_found_handle`. It runs the missing program from the directory
/// in [`TOOLS_VARIABLE`], if that has it.
pub const RUN_FALLBACK_PROGRAM: &str =
    r#"if [[ ${_store_tools-} && -f $_store_tools/$1 ]]; then exec "$_store_tools/$@"; fi"#;

/// A type that [`send`] and [`receive`] can transfer.
pub trait Message: Serialize + DeserializeOwned {
    /// The maximum size of an encoded message, in bytes.
    const LIMIT: usize;
}

/// The limit is high because one request carries the files that a machine's configuration declares.
impl Message for AgentRequest {
    const LIMIT: usize = 64 << 20;
}

impl Message for Event {
    const LIMIT: usize = 4 * MAX_CHUNK_SIZE;
}

/// A request from the host. The agent serves requests concurrently, and ends each with one
/// [`Event::Done`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct AgentRequest {
    /// Chosen by the host. Events and other requests refer to the request by this ID.
    pub id: u32,
    pub command: AgentCommand,
}

/// What an [`AgentRequest`] asks the agent to do.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum AgentCommand {
    /// Does nothing. The reply shows that the agent is responsive.
    Ping,
    /// Waits until no program in the machine has work to do, but at most this long.
    WaitUntilIdle(Duration),
    /// Reseeds the kernel's random number generator, so that machines restored from one snapshot
    /// produce different numbers.
    Reseed([u8; 32]),
    /// Moves the wall clock by `to - from`, as if the machine had booted that much later. No
    /// systemd calendar timer fires for the skipped time.
    SkipTime { from: Duration, to: Duration },
    /// Sets the wall clock to this time since the Unix epoch.
    SetClock(Duration),
    /// Switches from the initramfs to the machine's root file system. Before this request, all
    /// machines with the same kernel are identical.
    EnterRoot {
        /// Whether to mount the overlay's two layers in [`LAYERS_DIR`], which `Track` needs.
        shows_layers: bool,
        /// Whether `/run` stays a part of the root file system, as in Docker, instead of being a tmpfs.
        keeps_run: bool,
    },
    /// Adds entries to the kernel's neighbour table. These entries do not count towards the table's
    /// size limit, which all containers of a host share.
    AddNeighbours(Vec<Neighbour>),
    /// Sets the environment of all later commands and jobs.
    SetEnvironment(CommandEnvironment),
    /// Applies a machine's configuration, except for its jobs. The host may split the configuration
    /// over several requests. `first` says whether this is the machine's first boot. Changes that
    /// persist on the disk are made only then.
    Configure { setup: Box<Setup>, first: bool },
    /// Replaces the agent with systemd as process 1. A new agent process, which runs beside
    /// systemd, replies. It has none of the old process's state. If `only` is set, systemd starts
    /// only those units.
    StartSystemd { only: Option<Vec<String>> },
    /// Completes the early phase of a boot that `StartSystemd` has limited to some units. Starts
    /// these additional units without their dependencies, and waits until systemd is idle. Fails if
    /// something has triggered the rest of the boot.
    FinishEarlyBoot(Vec<String>),
    /// Makes systemd continue to its default target. systemd first reloads its unit files if
    /// `reload` is set, or if it has already loaded one of the `changed` units.
    StartServices { changed: Vec<String>, reload: bool },
    /// Makes the following `StartServices` stop short of `multi-user.target`, and leave out these units
    /// of the machine's jobs, whose files must not exist yet. It is refused if another unit refers to one
    /// of them.
    HoldJobs(Vec<String>),
    /// Waits until systemd has started all that it can while the jobs are held. The status is not 0 if
    /// the boot has stalled instead, or a unit has failed.
    WaitForOtherServices,
    /// Creates the unit files of the jobs. If the jobs are held, this also starts them in this order, and
    /// lets the boot go on.
    InstallJobs { unit_files: Vec<DeclaredFile>, are_held: bool },
    /// Waits until systemd has reached its default target, or has stopped making progress. The
    /// status is the number of failed units.
    FinishBoot,
    /// Registers the machine's jobs. Those that start with the machine are started in order, or as soon as
    /// their dependencies are ready.
    StartJobs(Vec<Job>),
    /// Passes on the progress of another machine's job, for which a job of this machine waits.
    SetRemoteProgress(JobId, JobProgress),
    /// Runs a bash command line. The request ends when bash exits, even if background processes
    /// remain.
    Execute { line: String, input: CommandInput },
    /// Opens a TCP connection to the first of these hosts that accepts it. An empty
    /// [`Event::Output`] signals that the connection is established. It stays open until the
    /// request is cancelled.
    Connect { hosts: Vec<String>, port: u16 },
    /// Outputs the next bytes from the `Connect` request with this ID. Empty output means end of
    /// file.
    Read(u32),
    /// Writes to the input of the `Execute` or `Connect` request whose ID is `to`. Empty `bytes`
    /// close that input.
    Write {
        to: u32,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    /// Resizes the terminal of the `Execute` request with this ID.
    Resize(u32, TerminalSize),
    /// Waits until the condition holds. Fails as soon as the condition can no longer come true.
    Wait(Condition),
    /// Starts, stops or signals a job from `StartJobs`. The start of a oneshot job ends when the job does,
    /// with the status 1 if the job has failed.
    Job(String, JobAction),
    /// Starts to send sanitizer findings as they appear, and arranges for a last [`CoverageDump`]
    /// before the machine powers off.
    StartInstrumentation(Vec<ProgramWithCounters>),
    /// Sends all pending sanitizer findings and a [`CoverageDump`].
    DumpCoverage,
    /// Reports or rolls back changes to the machine, for `store converge`. This needs
    /// `shows_layers` in [`AgentCommand::EnterRoot`].
    Track(tracking::TrackingRequest),
    /// Finds a file by its path, or a program or library by its name. The output is the file's
    /// ctime, a space, and its canonical path.
    Locate(String),
    /// Outputs the contents of the file at this path.
    Fetch(String),
    /// A request for the monitor, the process that implements watches.
    Monitor(monitoring::MonitorRequest),
    /// Shuts the machine down cleanly.
    PowerOff,
    /// Cancels the request with this ID.
    Cancel(u32),
}

/// What a command gets as its standard input.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum CommandInput {
    Nothing,
    Pipe,
    Terminal(TerminalSize),
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

/// A condition that [`AgentCommand::Wait`] can wait for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Condition {
    /// The TCP port accepts connections or, if `open` is false, does not accept them.
    Port { host: String, port: u16, open: bool },
    /// The Unix socket accepts connections. A path that starts with `@` is an abstract address.
    UnixSocket { path: String, datagram: bool },
    /// The path exists.
    File(String),
    /// The systemd unit is active, or is a oneshot service that has ended successfully.
    Unit {
        name: String,
        /// The user whose systemd instance has the unit, or `None` for the system's instance.
        user: Option<String>,
        /// True if the test script has not changed the machine yet. The agent can then take the
        /// unit's state from the journal. After a change, the journal might lag behind.
        is_untouched: bool,
        /// Whether to accept any service that has ended successfully, not only a oneshot service.
        may_have_ended: bool,
    },
    /// The job from `StartJobs` is ready.
    Job {
        name: String,
        /// Whether to accept any job that has ended successfully, not only a oneshot job.
        may_have_ended: bool,
    },
}

/// What [`AgentCommand::Job`] does to a job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum JobAction {
    Start,
    Stop,
    Signal(i32),
}

/// A message from the agent. The host must not trust it, because the machine runs arbitrary code.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// The agent has started.
    Hello,
    /// Output of the request with this ID.
    Output {
        id: u32,
        stream: Stream,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    /// The request has ended, with a status or an error message. For `Execute`, the status is the
    /// exit status as a shell reports it. For other requests it is zero, unless their
    /// [`AgentCommand`] documents another meaning.
    Done {
        id: u32,
        result: Result<i32, String>,
    },
    JobOutput {
        job: String,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    /// A job's process has ended, with this exit status as a shell reports it.
    JobEnded {
        job: String,
        status: i32,
        after_exit: AfterExit,
    },
    JobProgress {
        job: String,
        progress: JobProgress,
    },
    /// Bytes that were appended to a service's log. `file` is the log's path relative to `/var/log`.
    ServiceLog {
        file: String,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    Journal(JournalEntry),
    /// A piece of an encoded [`CoverageDump`]. An empty piece ends the dump.
    CoverageChunk(#[serde(with = "serde_bytes")] Vec<u8>),
    /// A sanitizer's report: the name of its log file, a newline, and the text.
    Finding(String),
    WatchUpdate(monitoring::WatchUpdate),
}

/// The output stream that bytes were written to.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// One entry of systemd's journal.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JournalEntry {
    /// The time since the machine booted.
    pub time: Duration,
    /// The program and its process ID, such as "nginx[120]".
    pub source: String,
    /// The unit that wrote the entry or, if `by_systemd` is set, the unit that the entry is about.
    pub unit: String,
    /// Whether this is a message from systemd about a unit.
    pub by_systemd: bool,
    pub text: String,
    /// If the entry reports the end of the unit's main process, the exit status as a shell reports
    /// it.
    pub ended: Option<i32>,
}

/// Writes one message.
pub fn send<T: Message>(to: &mut impl Write, message: &T) -> io::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = checked_length::<T>(frame.len() - 4)? as u32;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    to.write_all(&frame)
}

/// Reads one message. The length is checked against [`Message::LIMIT`] before any memory is
/// allocated.
pub fn receive<T: Message>(from: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let mut body = vec![0; checked_length::<T>(u32::from_le_bytes(length) as usize)?];
    from.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

fn checked_length<T: Message>(length: usize) -> io::Result<usize> {
    if length > T::LIMIT {
        let message = format!("a message of {length} bytes is over the limit of {}", T::LIMIT);
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    Ok(length)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn an_event_arrives_whole_or_not_at_all(id: u32, bytes: Vec<u8>, cut: prop::sample::Index) {
            let event = Event::Output { id, stream: Stream::Stdout, bytes };
            let mut wire = Vec::new();
            send(&mut wire, &event).unwrap();
            prop_assert!(receive::<Event>(&mut &wire[..cut.index(wire.len())]).is_err());
            prop_assert_eq!(receive::<Event>(&mut &wire[..]).unwrap(), event);
        }
    }

    #[test]
    fn a_huge_length_is_refused_before_anything_is_read() {
        let error = receive::<Event>(&mut &[0xff; 4][..]).unwrap_err();
        assert!(error.to_string().contains("over the limit"), "{error}");
    }

    #[test]
    fn consecutive_requests_keep_their_boundaries() {
        let requests = [
            AgentRequest { id: 1, command: AgentCommand::Write { to: 0, bytes: vec![0; 300] } },
            AgentRequest { id: 2, command: AgentCommand::Ping },
        ];
        let mut wire = Vec::new();
        for request in &requests {
            send(&mut wire, request).unwrap();
        }
        let mut unread = &wire[..];
        for request in requests {
            assert_eq!(receive::<AgentRequest>(&mut unread).unwrap(), request);
        }
        assert!(unread.is_empty());
    }

    #[test]
    fn an_oversized_event_is_not_written() {
        let mut wire = Vec::new();
        assert!(send(&mut wire, &Event::Finding("x".repeat(Event::LIMIT))).is_err());
        assert!(wire.is_empty());
    }
}
