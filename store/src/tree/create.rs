//! Lays a tree out on disk. The caller supplies the files' bytes.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rayon::prelude::*;

use crate::{Context, Digest, Kind, Result, Tree};

impl Tree {
    /// Lays the tree out at `top`. `file` creates each file, on any core, given its position, path,
    /// digest and whether it is executable.
    pub fn create(
        &self,
        top: &Path,
        file: impl Fn(u32, &Path, &Digest, bool) -> Result<()> + Sync,
    ) -> Result<()> {
        self.create_folders(top).and_then(|()| self.fill(top, file))
    }

    pub(crate) fn create_folders(&self, top: &Path) -> Result<()> {
        (0..self.count()).filter(|&at| self.entry(at).kind.is_directory()).try_for_each(
            |position| {
                let path = self.locate(top, position)?;
                fs::create_dir(&*path).path_context("create", &path)
            },
        )
    }

    /// Like [`Self::create`], where the folders are there already.
    pub(crate) fn fill(
        &self,
        top: &Path,
        file: impl Fn(u32, &Path, &Digest, bool) -> Result<()> + Sync,
    ) -> Result<()> {
        (0..self.count()).into_par_iter().with_min_len(8).try_for_each(|position| {
            let path = self.locate(top, position)?;
            match &self.entry(position).kind {
                Kind::Directory(_) => Ok(()),
                Kind::File { digest, executable, .. } => file(position, &path, digest, *executable),
                Kind::Symlink(target) => {
                    std::os::unix::fs::symlink(OsStr::from_bytes(target), &*path)
                        .path_context("create", &path)
                }
            }
        })
    }
}
