//! A listening Unix socket at a path of any length.

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::net::Shutdown;
use store_core::{Context, Error, Result};

pub(super) struct Socket {
    listener: UnixListener,
    /// `sun_path` holds 107 bytes, so this leads through the descriptor of the socket's folder.
    address: PathBuf,
    _folder: OwnedFd,
    inode: u64,
}

impl Socket {
    /// Replaces a socket that is already there, but no other kind of file.
    pub(super) fn listen(path: &Path) -> Result<Self> {
        let absolute = std::path::absolute(path).path_context("listen on", path)?;
        let (Some(folder), Some(name)) = (absolute.parent(), absolute.file_name()) else {
            return Err(Error::input(format!("{} cannot name a socket", path.display())));
        };
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = rustix::fs::open(folder, flags, Mode::empty()).path_context("open", folder)?;
        let address = PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name);
        if fs::symlink_metadata(&address).is_ok_and(|old| old.file_type().is_socket()) {
            fs::remove_file(&address).path_context("remove", path)?;
        }
        let listener = UnixListener::bind(&address).path_context("listen on", path)?;
        let inode = fs::symlink_metadata(&address).path_context("listen on", path)?.ino();
        Ok(Self { listener, address, _folder: folder, inode })
    }

    pub(super) fn accept(&self) -> io::Result<UnixStream> {
        Ok(self.listener.accept()?.0)
    }

    /// Connects to this socket. Also gives a listener from which to accept the other end.
    pub(super) fn dial(&self) -> io::Result<(UnixStream, UnixListener)> {
        Ok((UnixStream::connect(&self.address)?, self.listener.try_clone()?))
    }

    /// Refuses further connections. Unlike `close`, `shutdown` wakes a thread that is in `accept`.
    pub(super) fn close(&self) {
        _ = rustix::net::shutdown(&self.listener, Shutdown::Both);
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // A successor may have taken the name.
        if fs::symlink_metadata(&self.address).is_ok_and(|file| file.ino() == self.inode) {
            _ = fs::remove_file(&self.address);
        }
    }
}
