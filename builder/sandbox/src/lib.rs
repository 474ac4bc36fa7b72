//! Runs one process tree in its own user, mount, PID, network, IPC, UTS and cgroup namespaces.
//!
//! The command sees only what was put into its [`Sandbox`], has no capabilities, and cannot outlive
//! its [`Process`] or the program that started it. Short of [`Sandbox::leave_root`], only the
//! caller's own IDs are mapped, so no privilege and no subordinate IDs are needed. This crate knows
//! nothing of the store.

mod error;
mod filter;
mod host;
mod init;
mod limits;
mod plan;
mod process;
mod terminal;

use std::ffi::{OsStr, OsString};
use std::os::fd::{OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use error::Error;
pub use host::{check, check_in_container, has_ids, kernel_is};
pub use limits::{Excess, Limits};
pub use process::{Process, kill_all};
pub use terminal::{Attachment, is_raw};

/// The description of a sandbox. Besides what is added, it has `/proc`, an empty `/tmp`, a `/dev`
/// of harmless devices, and a loopback interface.
pub struct Sandbox {
    root: Root,
    mounts: Vec<(PathBuf, Mount)>,
    user: (u32, u32),
    folder: PathBuf,
    command: Vec<OsString>,
    environment: Vec<OsString>,
    descriptors: Vec<(RawFd, OwnedFd)>,
    host_network: bool,
    leaves_root: bool,
    limits: Limits,
    /// Its standard input is a terminal for it to control.
    has_terminal: bool,
}

/// What `/` holds.
pub enum Root {
    Empty,
    /// The entries of this folder, read-only.
    ReadOnly(PathBuf),
    /// This folder itself. Mount points are created in it.
    Writable(PathBuf),
}

/// What a path inside the sandbox holds.
pub enum Mount {
    /// A file, folder or link of the host.
    ReadOnly(PathBuf),
    Writable(PathBuf),
    Device(PathBuf),
    /// A read-only file with these bytes.
    Text(Vec<u8>),
}

impl Sandbox {
    /// `program` is a path inside the sandbox. It starts in `/`, as root, with no environment.
    pub fn new(root: Root, program: impl AsRef<OsStr>) -> Self {
        Self {
            root,
            mounts: Vec::new(),
            user: (0, 0),
            folder: "/".into(),
            command: vec![program.as_ref().to_owned()],
            environment: Vec::new(),
            descriptors: Vec::new(),
            host_network: false,
            leaves_root: false,
            limits: Limits::default(),
            has_terminal: false,
        }
    }

    /// Mounts are made in the order given.
    pub fn mount(&mut self, inside: impl AsRef<Path>, mount: Mount) -> &mut Self {
        self.mounts.push((inside.as_ref().to_owned(), mount));
        self
    }

    /// What the caller's user and group are called inside.
    pub fn user(&mut self, uid: u32, gid: u32) -> &mut Self {
        self.user = (uid, gid);
        self
    }

    pub fn current_dir(&mut self, inside: impl AsRef<Path>) -> &mut Self {
        self.folder = inside.as_ref().to_owned();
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

    /// Hands over a descriptor under this number. Those of 0, 1 and 2 that are not given are
    /// `/dev/null`, and no other is inherited.
    pub fn descriptor(&mut self, number: RawFd, descriptor: impl Into<OwnedFd>) -> &mut Self {
        self.descriptors.push((number, descriptor.into()));
        self
    }

    /// Sends standard output and standard error to one place.
    pub fn output(&mut self, to: impl Into<OwnedFd>) -> Result<&mut Self, Error> {
        let to = to.into();
        let copy = to.try_clone().map_err(|cause| Error::setup("copy a descriptor", cause))?;
        Ok(self.descriptor(1, to).descriptor(2, copy))
    }

    /// Leaves the command in the host's network.
    pub fn host_network(&mut self) -> &mut Self {
        self.host_network = true;
        self
    }

    /// If the caller is root, the command is `nobody` on the host, since the kernel limits the processes
    /// of every user but root. It then sees only what anyone may read, and its own user is not to be 0.
    pub fn leave_root(&mut self) -> &mut Self {
        self.leaves_root = true;
        self
    }

    /// The caller has to enforce them; see [`Process::excess`].
    pub fn limit(&mut self, limits: Limits) -> &mut Self {
        self.limits = limits;
        self
    }

    /// Returns once the command has been executed.
    pub fn spawn(self) -> Result<Process, Error> {
        Process::start(&plan::Plan::new(self)?)
    }
}

/// Keeps this process, and all that it starts, from the kernel's keyrings. It needs `CAP_SYS_ADMIN`.
pub fn hide_keyrings() -> std::io::Result<()> {
    if filter::install() == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
}

/// Makes a mount read-only, and those below it.
pub fn make_read_only(path: &std::ffi::CStr) -> std::io::Result<()> {
    Ok(init::restrict(path, libc::MOUNT_ATTR_RDONLY, libc::AT_RECURSIVE)?)
}

fn held<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
