//! Gives access to files whose paths are longer than `PATH_MAX`, which the kernel refuses.

use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags};

use crate::{Context, Result};

/// `PATH_MAX`, minus room for the `/proc` prefix and for one more file name that a caller may join.
const MAX_LENGTH: usize = 4096 - 2 * 256;

/// A path that is short enough for the kernel. A longer path is replaced by `/proc/self/fd/N/REST`,
/// where `N` is an open directory above the file. This value owns the descriptor `N`, so the path
/// is valid only while the value lives.
pub struct ShortPath {
    path: PathBuf,
    _ancestor: Option<OwnedFd>,
}

impl ShortPath {
    /// Shortens `path` if necessary. The directories above `path` must exist.
    pub fn new(path: PathBuf) -> Result<Self> {
        if path.as_os_str().len() <= MAX_LENGTH {
            return Ok(path.into());
        }
        let mut ancestor: Option<OwnedFd> = None;
        // The part of the path below `ancestor`.
        let mut rest = PathBuf::new();
        for name in &path {
            if rest.as_os_str().len() + name.len() >= MAX_LENGTH {
                let base = ancestor.as_ref().map_or(CWD, AsFd::as_fd);
                let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
                let opened = rustix::fs::openat(base, &rest, flags, Mode::empty());
                ancestor = Some(opened.path_context("open", &rest)?);
                rest.clear();
            }
            rest.push(name);
        }
        let path = match &ancestor {
            Some(ancestor) => {
                Path::new(&format!("/proc/self/fd/{}", ancestor.as_raw_fd())).join(rest)
            }
            None => rest,
        };
        Ok(Self { path, _ancestor: ancestor })
    }
}

/// Wraps a path that is known to be short enough.
impl From<PathBuf> for ShortPath {
    fn from(path: PathBuf) -> Self {
        Self { path, _ancestor: None }
    }
}

impl Deref for ShortPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}
