//! Reaches files whose paths are longer than the kernel takes.

use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags};

use crate::{Context, Result};

/// `PATH_MAX`, less room for the prefix and for one more name.
const LONGEST: usize = 4096 - 2 * 256;

/// A path that the kernel takes. It may start at an open folder, and lasts as long as this does.
pub struct Short {
    path: PathBuf,
    _folder: Option<OwnedFd>,
}

impl Short {
    /// The folders above `path` have to exist.
    pub fn new(path: PathBuf) -> Result<Self> {
        if path.as_os_str().len() <= LONGEST {
            return Ok(path.into());
        }
        let (mut folder, mut rest) = (None::<OwnedFd>, PathBuf::new());
        for name in &path {
            if rest.as_os_str().len() + name.len() >= LONGEST {
                let start = folder.as_ref().map_or(CWD, AsFd::as_fd);
                let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
                let next = rustix::fs::openat(start, &rest, flags, Mode::empty());
                folder = Some(next.path_context("open", &rest)?);
                rest.clear();
            }
            rest.push(name);
        }
        let start = folder.as_ref().map(|folder| format!("/proc/self/fd/{}", folder.as_raw_fd()));
        Ok(Self { path: Path::new(&start.unwrap_or_default()).join(rest), _folder: folder })
    }
}

impl From<PathBuf> for Short {
    fn from(path: PathBuf) -> Self {
        Self { path, _folder: None }
    }
}

impl Deref for Short {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}
