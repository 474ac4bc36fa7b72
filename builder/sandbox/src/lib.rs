//! Runs a process tree in its own user, mount, PID, network, IPC, UTS and cgroup namespaces.
//!
//! Describe a sandbox with [`Sandbox`], and start it with [`Sandbox::spawn`]. The command sees only what
//! was mounted for it and has no capabilities. It cannot outlive its [`SandboxProcess`] handle or the
//! program that started it.
//!
//! Only the caller's own user and group are mapped (except with [`Sandbox::drop_root_user`]), so the
//! caller needs no privileges and no subordinate IDs. This crate knows nothing of the store.

mod apparmor;
mod error;
mod host;
mod init;
mod limits;
mod process;
mod raw_mode;
mod seccomp;
mod setup;
mod terminal;

use std::ffi::{CStr, OsStr, OsString};
use std::os::fd::{OwnedFd, RawFd};
use std::path::{Path, PathBuf};

pub use apparmor::{apparmor_profile, is_restricted_by_apparmor};
pub use error::SandboxError;
pub use host::{check, check_in_container, has_mapped_ids, kernel_is_at_least};
pub use limits::{ExceededLimit, SandboxLimits};
pub use process::{KillHandle, SandboxProcess, kill_all};
pub use raw_mode::{RawTerminal, is_in_foreground, is_terminal_raw};
pub use seccomp::hide_keyrings;
pub use terminal::TerminalAttachment;

/// The description of a sandbox that has not started yet.
///
/// Besides its root file system and its mounts, every sandbox has `/proc`, an empty `/tmp`, a `/dev`
/// with only harmless devices, and a loopback interface.
pub struct Sandbox {
    rootfs: SandboxRootfs,
    /// Pairs of a path inside the sandbox and what to mount there.
    mounts: Vec<(PathBuf, Mount)>,
    /// The command's user and group inside the sandbox.
    uid: u32,
    gid: u32,
    working_directory: PathBuf,
    /// The program, followed by its arguments.
    command: Vec<OsString>,
    /// Entries of the form `NAME=VALUE`.
    environment: Vec<OsString>,
    /// Pairs of a descriptor number in the command and the open file to put at that number.
    descriptors: Vec<(RawFd, OwnedFd)>,
    host_network: bool,
    drops_root_user: bool,
    is_killed_first: bool,
    limits: SandboxLimits,
    /// Whether standard input is a terminal that becomes the sandbox's controlling terminal.
    has_terminal: bool,
}

/// The root file system of a sandbox.
pub enum SandboxRootfs {
    Empty,
    /// The entries of this host directory are mounted read-only.
    ReadOnly(PathBuf),
    /// This host directory itself is mounted writable. Mount points are created in it.
    Writable(PathBuf),
}

/// What to mount at a path inside a sandbox.
#[derive(Clone)]
pub enum Mount {
    /// A file, directory or symbolic link of the host, which the command cannot change.
    ReadOnly(PathBuf),
    /// A file or directory of the host, which the command can change.
    Writable(PathBuf),
    /// A device node of the host.
    Device(PathBuf),
    /// A read-only file with these contents.
    Text(Vec<u8>),
}

impl Sandbox {
    /// Describes a sandbox that runs `program`, which is a path inside it. By default the program
    /// starts in `/`, as user 0, with an empty environment.
    pub fn new(rootfs: SandboxRootfs, program: impl AsRef<OsStr>) -> Self {
        Self {
            rootfs,
            mounts: Vec::new(),
            uid: 0,
            gid: 0,
            working_directory: "/".into(),
            command: vec![program.as_ref().to_owned()],
            environment: Vec::new(),
            descriptors: Vec::new(),
            host_network: false,
            drops_root_user: false,
            is_killed_first: false,
            limits: SandboxLimits::default(),
            has_terminal: false,
        }
    }

    /// Adds a mount at the path `inside`. Mounts are made in the order in which they are added.
    pub fn mount(&mut self, inside: impl AsRef<Path>, mount: Mount) -> &mut Self {
        self.mounts.push((inside.as_ref().to_owned(), mount));
        self
    }

    /// Sets the IDs to which the caller's user and group are mapped inside the sandbox.
    pub fn user(&mut self, uid: u32, gid: u32) -> &mut Self {
        self.uid = uid;
        self.gid = gid;
        self
    }

    pub fn current_dir(&mut self, inside: impl AsRef<Path>) -> &mut Self {
        self.working_directory = inside.as_ref().to_owned();
        self
    }

    pub fn args(&mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        self.command.extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Self {
        self.environment.push([name.as_ref(), value.as_ref()].join(OsStr::new("=")));
        self
    }

    /// Passes `descriptor` to the command as descriptor `number`. The command inherits no others,
    /// except that 0, 1 and 2 default to `/dev/null`.
    pub fn descriptor(&mut self, number: RawFd, descriptor: impl Into<OwnedFd>) -> &mut Self {
        self.descriptors.push((number, descriptor.into()));
        self
    }

    /// Sends both standard output and standard error to the descriptor `to`.
    pub fn output(&mut self, to: impl Into<OwnedFd>) -> Result<&mut Self, SandboxError> {
        let to = to.into();
        let copy =
            to.try_clone().map_err(|cause| SandboxError::setup("copy a descriptor", cause))?;
        Ok(self.descriptor(1, to).descriptor(2, copy))
    }

    /// Lets the command use the host's network, instead of a new network namespace.
    pub fn host_network(&mut self) -> &mut Self {
        self.host_network = true;
        self
    }

    /// Runs the command as the host's user `nobody` if the caller is the root user, because the kernel
    /// applies no process limit to the root user.
    ///
    /// The command can then read only world-readable files. The ID given to [`Self::user`] must not be 0.
    pub fn drop_root_user(&mut self) -> &mut Self {
        self.drops_root_user = true;
        self
    }

    /// If the host runs out of memory, makes the kernel kill this sandbox before other programs. A sandbox
    /// with a limit on its processes is always treated so.
    pub fn kill_first_when_out_of_memory(&mut self) -> &mut Self {
        self.is_killed_first = true;
        self
    }

    /// Sets resource limits. The limits on memory and processes are not enforced automatically: the
    /// caller has to call [`SandboxProcess::exceeded_limit`] periodically.
    pub fn limit(&mut self, limits: SandboxLimits) -> &mut Self {
        self.limits = limits;
        self
    }

    /// Starts the sandbox, and returns once `execve` of the command has succeeded.
    pub fn spawn(self) -> Result<SandboxProcess, SandboxError> {
        SandboxProcess::start(&setup::SandboxSetup::new(self)?)
    }
}

/// Makes the mount at `path` read-only, together with all mounts below it.
pub fn make_read_only(path: &CStr) -> std::io::Result<()> {
    Ok(init::restrict_mount(path, libc::MOUNT_ATTR_RDONLY, libc::AT_RECURSIVE)?)
}
