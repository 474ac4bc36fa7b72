//! Mounts a view on the host through `/dev/fuse`, for `store mount`. A *view* is a read-only file
//! system that shows a chosen set of store objects.
//!
//! This file mounts and unmounts. `adapter` answers the kernel's requests, `requirements` explains
//! why a host cannot mount, and `cleanup` unmounts if this process is killed.

mod adapter;
mod cleanup;
mod requirements;

use std::fmt::Display;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;

use fuser::{Config, MountOption, Session, SessionUnmounter};
use store_core::{Context, Error, Result};

use self::adapter::FuseAdapter;
use self::cleanup::CleanupProcess;
pub use self::requirements::check_fuse;
use crate::FileSystemView;

/// Several threads answer requests, so that one slow read from the disk does not block the others.
const THREADS: usize = 4;

/// A read-only mount on the host, which only the user who mounted it can access.
///
/// Dropping this value unmounts it. Files that are still open stay readable while this process
/// lives.
pub struct FuseMount {
    directory: PathBuf,
    /// The mount's device number, which tells it apart from a later mount on the same directory.
    device: u64,
    unmounter: SessionUnmounter,
    _cleanup_process: CleanupProcess,
}

impl FuseMount {
    /// Mounts `view` on `directory`, and serves it on background threads.
    pub fn new(view: FileSystemView, directory: &Path) -> Result<Self> {
        let directory = check_mount_point(directory, view.store_directory())?;
        check_fuse()?;
        let cleanup_process = CleanupProcess::start(&directory)?;
        let mut config = Config::default();
        config.n_threads = Some(THREADS);
        config.mount_options = vec![
            MountOption::FSName("store".into()),
            MountOption::RO,
            // Otherwise the kernel leaves permission checks to the file system.
            MountOption::DefaultPermissions,
        ];
        let mut session = Session::new(FuseAdapter(view), &directory, &config)
            .map_err(|cause| requirements::mount_error(&directory, &cause))?;
        let mut unmounter = session.unmount_callable();
        let thread = thread::Builder::new().name("fuse".into());
        thread.spawn(move || session.run()).context("start the exporter")?;
        let metadata = fs::metadata(&directory);
        if metadata.is_err() {
            let _ = unmounter.unmount();
        }
        let device = metadata.path_context("read", &directory)?.dev();
        Ok(Self { directory, device, unmounter, _cleanup_process: cleanup_process })
    }

    /// Returns false once another program has unmounted the file system.
    pub fn is_mounted(&self) -> bool {
        // The kernel caches attributes forever, so only `statfs` detects an aborted connection.
        fs::metadata(&self.directory).is_ok_and(|metadata| metadata.dev() == self.device)
            && rustix::fs::statfs(&self.directory).is_ok()
    }
}

impl Drop for FuseMount {
    fn drop(&mut self) {
        // Unmounting works by path, so without this check it could remove somebody else's mount.
        if self.is_mounted() {
            let _ = self.unmounter.unmount();
        }
    }
}

/// Checks that `directory` can be mounted on, and returns its canonical path.
fn check_mount_point(directory: &Path, store_directory: &Path) -> Result<PathBuf> {
    let error = |reason: &dyn Display| {
        Error::input(format!("cannot mount on {}: {reason}", directory.display()))
    };
    let explain = |cause: io::Error| match cause.kind() {
        io::ErrorKind::NotFound => error(&"there is no such directory").hint("create it first"),
        io::ErrorKind::NotConnected => {
            error(&"an earlier FUSE mount is still there, although its server has exited")
                .hint("unmount it with `fusermount3 -uz`")
        }
        _ => error(&cause).with_source(cause),
    };
    let canonical = directory.canonicalize().map_err(explain)?;
    if !fs::metadata(&canonical).map_err(explain)?.is_dir() {
        return Err(error(&"it is not a directory"));
    }
    // If the two directories overlapped, this process could have to read through its own mount to
    // answer a request.
    if store_directory.starts_with(&canonical) || canonical.starts_with(store_directory) {
        let store = store_directory.display();
        return Err(error(&"it would hide the store's own files")
            .hint(format!("choose a directory that is neither inside nor above {store}")));
    }
    Ok(canonical)
}
