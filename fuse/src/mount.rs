//! The FUSE transport: a mount on the host, through `/dev/fuse`.
//!
//! This file mounts and unmounts. `adapter` answers requests, `host` says why a host cannot mount,
//! and `watcher` unmounts if this process is killed.

mod adapter;
mod host;
mod watcher;

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;

use fuser::{Config, MountOption, Session, SessionUnmounter};
use store_core::{Context, Error, ErrorCategory, Result};

use self::adapter::Adapter;
pub use self::host::check_fuse;
use self::watcher::Watcher;
use crate::View;

/// Enough that a read from a cold disk does not hold up every other request.
const THREADS: usize = 4;

/// A read-only mount on the host, which only its owner can enter.
///
/// Dropping it unmounts at once. Files that are still open stay readable while this process lives.
pub struct Mount {
    folder: PathBuf,
    device: u64,
    unmounter: SessionUnmounter,
    _watcher: Watcher,
}

impl Mount {
    pub fn new(view: View, folder: &Path) -> Result<Self> {
        let folder = mount_point(folder, view.store_root())?;
        check_fuse()?;
        let watcher = Watcher::start(&folder)?;
        let mut config = Config::default();
        config.n_threads = Some(THREADS);
        config.mount_options = vec![
            MountOption::FSName("store".into()),
            MountOption::RO,
            // Otherwise the kernel leaves permission checks to the file system.
            MountOption::DefaultPermissions,
        ];
        let mut session = Session::new(Adapter(view), &folder, &config)
            .map_err(|cause| host::refusal(&folder, &cause))?;
        let mut unmounter = session.unmount_callable();
        let thread = thread::Builder::new().name("fuse".into());
        thread.spawn(move || session.run()).context("start the exporter")?;
        let top = fs::metadata(&folder).inspect_err(|_| _ = unmounter.unmount());
        let device = top.path_context("read", &folder)?.dev();
        Ok(Self { folder, device, unmounter, _watcher: watcher })
    }

    /// Turns false if somebody else unmounts it.
    pub fn is_mounted(&self) -> bool {
        // Attributes are cached for ever; only `statfs` notices a connection that was aborted.
        fs::metadata(&self.folder).is_ok_and(|top| top.dev() == self.device)
            && rustix::fs::statfs(&self.folder).is_ok()
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        // Unmounting goes by path, and so would hit whatever else is there by now.
        if self.is_mounted() {
            _ = self.unmounter.unmount();
        }
    }
}

fn mount_point(folder: &Path, store: &Path) -> Result<PathBuf> {
    let refuse = |why: &str| Error::input(format!("cannot mount on {}: {why}", folder.display()));
    let found = folder.canonicalize().and_then(|real| Ok((fs::metadata(&real)?, real)));
    match found {
        Err(cause) if cause.kind() == ErrorKind::NotFound => {
            Err(refuse("there is no such folder").hint("create it first"))
        }
        Err(cause) if cause.kind() == ErrorKind::NotConnected => {
            Err(refuse("a dead mount is in the way").hint("remove it with `fusermount3 -uz`"))
        }
        Err(cause) => Err(cause)
            .path_context("mount on", folder)
            .map_err(|e| e.with_category(ErrorCategory::Input)),
        Ok((metadata, _)) if !metadata.is_dir() => Err(refuse("it is not a folder")),
        // To answer a request, the exporter would have to make one.
        Ok((_, real)) if store.starts_with(&real) || real.starts_with(store) => {
            Err(refuse("it would hide the store's own files")
                .hint(format!("choose a folder apart from {}", store.display())))
        }
        Ok((_, real)) => Ok(real),
    }
}
