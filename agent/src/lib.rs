//! What the host and a guest's agent say to each other. The agent itself is in `guest/`.
//!
//! A message is its length in four little-endian bytes, then its `postcard` encoding. Both ends
//! come from one build, so the protocol has no version.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The tag of the virtio-fs device, whose top folder holds `root` and `store`.
pub const FILE_SYSTEM_TAG: &str = "store";
/// The folder of the initramfs whose kernel modules are loaded, in the order of their names.
pub const MODULES: &str = "modules";
/// The most output that one [`Event`] carries.
pub const CHUNK: usize = 64 << 10;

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
    /// Sets the clock, as time since the epoch, and reseeds the kernel's random numbers.
    Refresh {
        now: Duration,
        entropy: [u8; 32],
    },
    /// Moves from the initramfs to the Debian root. Until then, all machines are alike.
    EnterRoot,
    Configure(Box<Setup>),
    /// Runs a line of bash. It is done when bash exits, whatever that leaves in the background.
    Execute(String),
    /// Is done when a TCP connection is accepted.
    WaitForPort {
        host: String,
        port: u16,
    },
    /// Ends the request of this ID early.
    Cancel(u32),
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
    /// A command's status as a shell gives it, zero for other requests, or why it could not be done.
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
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// What makes a machine itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Setup {
    pub host_name: String,
    /// In the order of the network cards.
    pub interfaces: Vec<Interface>,
    pub files: Vec<File>,
    /// For every command and job.
    pub environment: BTreeMap<String, String>,
    /// In the order in which they start.
    pub jobs: Vec<Job>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub mac: [u8; 6],
    /// An address, and the length of its prefix.
    pub ipv4: (Ipv4Addr, u8),
    pub ipv6: (Ipv6Addr, u8),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct File {
    pub path: String,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Content {
    Text { text: String, mode: u32 },
    Copy { source: String, mode: u32 },
    Link(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub name: String,
    pub command: Vec<String>,
    pub user: String,
    pub environment: BTreeMap<String, String>,
    pub restart: Restart,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Restart {
    No,
    OnFailure,
    Always,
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
