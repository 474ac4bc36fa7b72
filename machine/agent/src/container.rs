//! What the host and the keeper of a container say to each other.
//!
//! The keeper is the agent's program, run on the host with a socket as its standard input. It stands
//! for a machine's hardware: it holds the disk through all boots, and makes the console and the cards.
//! It answers once it has its namespaces, and then once for each [`Order`].

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::Message;

/// The argument with which the agent is a keeper.
pub const KEEPER: &str = "keeper";
/// How many users and groups a container has, if it has more than root.
pub const IDS: u32 = 65536;
/// The descriptors that follow the answer to [`Order::Boot`] are a pidfd of the first process, the line
/// to its agent, its console, and then a packet socket for each card.
pub const MOST_DESCRIPTORS: usize = 32;

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// The first, once the keeper's IDs are mapped.
    Assemble(Plan),
    Boot {
        cards: usize,
    },
    Pause(bool),
    /// Plugs the first card in, or out.
    Link(bool),
    /// Kills what still runs, and gives the first process's wait status.
    End,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The folder of its root, whose files belong to its root user.
    pub root: OsString,
    pub fixes: Vec<Fix>,
    /// What it sees in `/nix/store`.
    pub objects: Vec<OsString>,
    /// In MiB.
    pub disk_size: u64,
    pub ids: Ids,
    /// The control group under which it gets one of its own.
    pub cgroup: Option<OsString>,
}

/// How a container's IDs lie among the keeper's. The keeper's 0 is whoever runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ids {
    /// It has only the keeper's 0.
    One,
    Same,
    /// They start at the keeper's 1, since its 0 is the host's root.
    Shifted,
}

/// What an entry of the root has to be given.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fix {
    pub path: OsString,
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
    pub capability: Option<Vec<u8>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Answer(pub Result<i32, String>);

impl Message for Order {
    const LIMIT: usize = 256 << 20;
}

impl Message for Answer {
    const LIMIT: usize = 1 << 20;
}
