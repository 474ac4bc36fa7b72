//! The protocol between the host and the supervisor of a container.
//!
//! The *agent* is our program that is the init process of each machine. The *supervisor* is the
//! same program, run on the host with a socket as its standard input. It does for a container what
//! QEMU does for a virtual machine: it keeps the disk across boots, and creates the console and the
//! network interfaces. It sends one [`SupervisorReply`] when it has created its namespaces, and
//! then one for each [`SupervisorRequest`].

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::Message;

/// The command-line argument that makes the agent's program run as a supervisor.
pub const SUPERVISOR_MODE: &str = "supervisor";
/// The number of user IDs, and of group IDs, in a container that has other users besides root.
pub const ID_COUNT: u32 = 65536;
/// The maximum number of file descriptors that follow the reply to [`SupervisorRequest::Boot`]. They are a
/// pidfd of the init process, the socket to the agent, the console, and then a packet socket for
/// each network interface.
pub const MAX_DESCRIPTORS: usize = 32;

/// A request from the host to the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub enum SupervisorRequest {
    /// Mounts the container's file systems. This is the first request, and the host sends it after
    /// it has written the supervisor's ID maps.
    Mount(ContainerSpec),
    /// Starts the container's init process with this number of network interfaces.
    Boot { interfaces: usize },
    /// Stops all processes of the container if true, and continues them if false.
    SetPaused(bool),
    /// Connects the first network interface if true, and disconnects it if false.
    SetLink(bool),
    /// Kills the remaining processes. The reply is the wait status of the init process.
    Kill,
}

/// Describes the file systems and the users of a container.
#[derive(Debug, Serialize, Deserialize)]
pub struct ContainerSpec {
    /// The host directory that holds the root file system. Its files all belong to the container's
    /// root user.
    pub root: OsString,
    /// The files of `root` that need another owner, mode or capability inside the container.
    pub file_metadata: Vec<FileMetadata>,
    /// The host paths of the store objects that the container sees in `/nix/store`.
    pub objects: Vec<OsString>,
    /// The size of the writable disk, in MiB.
    pub disk_size: u64,
    pub ids: IdMapping,
    /// The host's control group under which the container gets its own. Only a container that runs
    /// systemd needs a control group.
    pub cgroup: Option<OsString>,
}

/// How the container's user and group IDs map to those of the supervisor's user namespace. In that
/// namespace, ID 0 is the user who runs `store`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum IdMapping {
    /// The container has only ID 0, which is the supervisor's ID 0.
    One,
    /// Each ID of the container is the same ID of the supervisor.
    Same,
    /// The container's ID 0 is the supervisor's ID 1, and so on. This is used when the supervisor's
    /// ID 0 is the host's root user, which a container must not be.
    Shifted,
}

/// The metadata that one file of the root file system must have inside the container.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileMetadata {
    /// The path, relative to the root file system.
    pub path: OsString,
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
    /// The value of the extended attribute `security.capability`.
    pub capability: Option<Vec<u8>>,
}

/// The result of a request: an error message, or a status that is zero except for [`SupervisorRequest::Kill`].
#[derive(Debug, Serialize, Deserialize)]
pub struct SupervisorReply(pub Result<i32, String>);

impl Message for SupervisorRequest {
    const LIMIT: usize = 256 << 20;
}

impl Message for SupervisorReply {
    const LIMIT: usize = 1 << 20;
}
