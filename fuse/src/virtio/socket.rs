//! The Unix socket on which the virtio-fs server waits for QEMU. Its path may be of any length.

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::net::Shutdown;
use store_core::{Context, Error, Result};

/// A listening socket, whose file is removed when this value is dropped.
pub(super) struct ListeningSocket {
    listener: UnixListener,
    /// The socket's path, as `/proc/self/fd/DIRECTORY/NAME`, because `sun_path` holds only 107
    /// bytes.
    address: PathBuf,
    _directory: OwnedFd,
    /// The inode of the socket's file.
    inode: u64,
}

impl ListeningSocket {
    /// Listens at `path`. An existing socket is replaced, but any other kind of file is an error.
    pub(super) fn listen(path: &Path) -> Result<Self> {
        let absolute = std::path::absolute(path).path_context("listen on", path)?;
        let (Some(directory), Some(name)) = (absolute.parent(), absolute.file_name()) else {
            return Err(Error::input(format!("{} cannot name a socket", path.display())));
        };
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let directory =
            rustix::fs::open(directory, flags, Mode::empty()).path_context("open", directory)?;
        let address = PathBuf::from(format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name);
        if fs::symlink_metadata(&address).is_ok_and(|old| old.file_type().is_socket()) {
            fs::remove_file(&address).path_context("remove", path)?;
        }
        let listener = UnixListener::bind(&address).path_context("listen on", path)?;
        let inode = fs::symlink_metadata(&address).path_context("listen on", path)?.ino();
        Ok(Self { listener, address, _directory: directory, inode })
    }

    pub(super) fn accept(&self) -> io::Result<UnixStream> {
        Ok(self.listener.accept()?.0)
    }

    /// Connects to this socket. Also returns a listener from which the other end can be accepted.
    pub(super) fn connect_to_self(&self) -> io::Result<(UnixStream, UnixListener)> {
        Ok((UnixStream::connect(&self.address)?, self.listener.try_clone()?))
    }

    /// Refuses further connections. Unlike `close`, `shutdown` wakes a thread that is in `accept`.
    pub(super) fn shut_down(&self) {
        let _ = rustix::net::shutdown(&self.listener, Shutdown::Both);
    }
}

impl Drop for ListeningSocket {
    fn drop(&mut self) {
        // A newer server may have replaced the file with its own socket.
        if fs::symlink_metadata(&self.address).is_ok_and(|file| file.ino() == self.inode) {
            let _ = fs::remove_file(&self.address);
        }
    }
}
