//! Named locks among the threads and processes that share a root.
//!
//! Each is one byte of one empty file, so none leaves anything behind or needs room on the disk.
//! It lasts until the returned file is dropped, or its process dies.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::Path;

use crate::store::LOCKS;
use crate::{Context, Result, Store, files};

pub(crate) const NAMED: &str = "named";
pub(crate) const REGISTER: &str = "register";
pub(crate) const GATE: &str = "gate";

impl Store {
    /// Waits until no other thread or process holds the lock of this name.
    pub fn lock(&self, name: &str) -> Result<File> {
        take(self.root(), name)
    }

    /// `None` if another holds it.
    pub fn try_lock(&self, name: &str) -> Result<Option<File>> {
        match request(self.root(), name, libc::F_OFD_SETLK) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            result => result.map(Some).path_context("lock", &self.root().join(LOCKS)),
        }
    }

    /// While this is held, nobody else adds to `store/`, `blobs/` or `records/`.
    pub(crate) fn lock_registration(&self) -> Result<File> {
        files::lock(&self.root().join(LOCKS).join(REGISTER))
    }

    /// While this is held, nobody pins an object. Take it after [`Self::lock_registration`].
    pub(crate) fn lock_pins(&self) -> Result<File> {
        files::lock(&self.root().join(LOCKS).join(GATE))
    }

    /// While this is held, nobody else removes an object.
    pub(crate) fn lock_removal(&self) -> Result<File> {
        self.lock("removal")
    }
}

pub(crate) fn take(root: &Path, name: &str) -> Result<File> {
    request(root, name, libc::F_OFD_SETLKW).path_context("lock", &root.join(LOCKS))
}

fn request(root: &Path, name: &str, command: libc::c_int) -> io::Result<File> {
    let file = File::options().create(true).append(true).open(root.join(LOCKS).join(NAMED))?;
    let hash = blake3::hash(name.as_bytes());
    let number = u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("it has 32 bytes"));
    let range = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: (number >> 2) as _,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: the call only reads `range`. Unlike a plain record lock, this kind belongs to the
    // open file and not to the process, so it keeps threads apart too.
    while unsafe { libc::fcntl(file.as_raw_fd(), command, &range) } == -1 {
        match io::Error::last_os_error() {
            error if error.kind() == ErrorKind::Interrupted => {}
            error => return Err(error),
        }
    }
    Ok(file)
}
