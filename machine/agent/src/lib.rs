//! What the host and a guest's agent say to each other. The agent itself is in `guest/`.
//!
//! A message is its length in four little-endian bytes, then its `postcard` encoding. Both ends
//! come from one build, so the protocol has no version.

pub mod container;
mod harvest;
pub mod monitoring;
mod setup;
pub mod tracking;

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use crate::harvest::*;
pub use crate::setup::*;

/// The tag of the virtio-fs device, whose top folder holds `root` and `store`.
pub const FILE_SYSTEM_TAG: &str = "store";
/// The folder of the initramfs whose kernel modules are loaded, in the order of their names.
pub const MODULES: &str = "modules";
/// The most output that one [`Event`] carries.
pub const CHUNK: usize = 64 << 10;
/// Where the agent takes the journal's entries.
pub const JOURNAL_SOCKET: &str = "/run/store/journal";
/// The folder in which `lower` and `upper` can be seen.
pub const LAYERS: &str = "/run/store/layers";
/// The argument with which the agent runs beside systemd.
pub const BESIDE: &str = "beside";

pub trait Message: Serialize + DeserializeOwned {
    /// The most bytes that one may take.
    const LIMIT: usize;
}

/// A machine's declared files travel in one request.
impl Message for Request {
    const LIMIT: usize = 64 << 20;
}

impl Message for Event {
    const LIMIT: usize = 4 * CHUNK;
}

/// From the host. Requests are served side by side; each ends with one [`Event::Done`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub id: u32,
    pub command: Command,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    Ping,
    /// Reseeds the kernel's random numbers, so that copies of one machine differ from here on.
    Reseed([u8; 32]),
    /// Moves the clock by the time from one moment to another, as if the machine had booted that
    /// much later: no timer makes up for it.
    SkipTime {
        from: Duration,
        to: Duration,
    },
    /// As time since the epoch.
    SetClock(Duration),
    /// Moves from the initramfs to the Debian root. Until then, all machines are alike.
    EnterRoot {
        /// Mount the overlay's two layers in [`LAYERS`].
        shows_layers: bool,
    },
    /// Enters these in the neighbour table, exempt from the limit that all containers of a host share.
    Introduce(Vec<Neighbour>),
    /// For every later command and job.
    SetEnvironment(BTreeMap<String, String>),
    /// What lasts on the disk is done only the `first` time. It may come in several parts, and
    /// starts no job.
    Configure {
        setup: Box<Setup>,
        first: bool,
    },
    /// Makes systemd the first process. A new agent answers, which knows nothing of the old one's.
    /// With `only`, systemd starts just those units.
    StartSystemd {
        only: Option<Vec<String>>,
    },
    /// Starts these further units, without what they require, and waits for systemd to come to rest.
    /// It fails if something has set off the rest of the boot.
    FinishEarlyBoot(Vec<String>),
    /// Has systemd go on to its default target. It reads all units again if it is to `reload`, or
    /// has loaded one that has `changed`.
    StartServices {
        changed: Vec<String>,
        reload: bool,
    },
    /// Is done when systemd has reached its default target, or waits for something on the way. The
    /// status is the number of units that have failed.
    FinishBoot,
    /// Has the agent supervise these, and starts them in order.
    StartJobs(Vec<Job>),
    /// Runs a line of bash. It is done when bash exits, whatever that leaves in the background.
    Execute {
        line: String,
        input: Input,
    },
    /// Opens a TCP connection to the first of these hosts that accepts it. It sends an empty output
    /// once that is done, and stays open until it is cancelled.
    Connect {
        hosts: Vec<String>,
        port: u16,
    },
    /// Gives the next output of that connection, and none at its end.
    Read(u32),
    /// Input for that command or connection. No bytes are its end.
    Write {
        to: u32,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    Resize(u32, Window),
    /// Is done when this holds, and fails once it never will.
    Wait(Condition),
    /// For a job that the agent itself supervises.
    Job(String, JobAction),
    /// From here on, sanitizers' findings are told, and a [`Harvest`] comes before the machine goes off.
    Observe(Vec<Probe>),
    /// Is done once a [`Harvest`] and all findings so far are told.
    Harvest,
    /// For a machine that shows its layers.
    Track(tracking::Tracking),
    /// Finds a file by its path, or a program or a library by its name. Gives the time of its last
    /// change, a space, and its path without links.
    Locate(String),
    /// Gives a file's contents.
    Fetch(String),
    Monitor(monitoring::Order),
    /// Shuts down in order.
    PowerOff,
    /// Ends the request of this ID early.
    Cancel(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Input {
    Nothing,
    Pipe,
    Terminal(Window),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Condition {
    Port {
        host: String,
        port: u16,
        open: bool,
    },
    UnixSocket {
        path: String,
        datagram: bool,
    },
    File(String),
    /// The unit is active, or is a oneshot service that has ended successfully.
    Unit {
        name: String,
        user: Option<String>,
        /// The script has changed nothing yet, so the journal cannot be behind on what it did.
        is_untouched: bool,
        /// Any service counts once it has ended successfully, not only a oneshot service.
        may_have_ended: bool,
    },
    /// The job runs.
    Job {
        name: String,
        /// The job also counts once it has ended successfully.
        may_have_ended: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum JobAction {
    Start,
    Stop,
    Signal(i32),
}

/// From the guest, which is not trusted.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// The agent has started.
    Hello,
    Output {
        id: u32,
        stream: Stream,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    /// A command's status as a shell gives it, or why it could not be done. For other requests it is
    /// zero, unless their [`Command`] says otherwise.
    Done {
        id: u32,
        result: Result<i32, String>,
    },
    JobOutput {
        job: String,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    JobEnded {
        job: String,
        status: i32,
    },
    Journal(Entry),
    /// A piece of an encoded [`Harvest`]. No bytes are its end.
    Harvest(#[serde(with = "serde_bytes")] Vec<u8>),
    Finding(String),
    Bulletin(monitoring::Bulletin),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// One entry of systemd's journal.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Since the boot.
    pub time: Duration,
    /// Such as "nginx[120]".
    pub source: String,
    /// The unit that wrote it, or that systemd speaks of.
    pub unit: String,
    pub by_systemd: bool,
    pub text: String,
    /// If it says that the unit's main process has ended, its status as a shell gives it.
    pub ended: Option<i32>,
}

pub fn send<T: Message>(to: &mut impl Write, message: &T) -> io::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = checked_length::<T>(frame.len() - 4)? as u32;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    to.write_all(&frame)
}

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
}
