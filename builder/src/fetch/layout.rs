//! Writes the entries of an untrusted archive or commit under one path, and nowhere else.
//!
//! Only folders that were made here are ever entered, so no link is followed.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use store_core::{Context, Error, Result};

/// What an entry counts for, besides its contents.
pub(crate) const ENTRY_COST: u64 = 4096;
/// Linux's `PATH_MAX`.
const LONGEST_LINK: u64 = 4096;

pub(crate) struct Layout {
    top: PathBuf,
    /// From the top, which is the empty path.
    folders: HashSet<PathBuf>,
    /// In bytes.
    limit: u64,
    used: u64,
}

/// The most that an archive of `size` bytes may expand to.
pub(crate) fn expansion_limit(size: u64) -> u64 {
    size.saturating_mul(100).saturating_add(1 << 30)
}

impl Layout {
    /// Nothing may be at `top` yet.
    pub(crate) fn new(top: &Path, limit: u64) -> Self {
        Self { top: top.to_owned(), folders: HashSet::new(), limit, used: 0 }
    }

    pub(super) fn folder(&mut self, name: &Path) -> Result<()> {
        let folder = inside(name)?;
        let missing = folder.ancestors().take_while(|folder| !self.folders.contains(*folder));
        for folder in missing.collect::<Vec<_>>().into_iter().rev() {
            self.spend(ENTRY_COST)?;
            match fs::create_dir(self.real(folder)) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    let folder = folder.display();
                    return Err(Error::failure(format!(
                        "'{folder}' is a link or file, not a folder"
                    )));
                }
                result => result.path_context("create", folder)?,
            }
            self.folders.insert(folder.to_owned());
        }
        Ok(())
    }

    /// Takes exactly `size` bytes from `contents`.
    pub(super) fn file(
        &mut self,
        name: &Path,
        executable: bool,
        size: u64,
        contents: impl Read,
    ) -> Result<()> {
        self.spend(size)?;
        let (path, mode) = (self.vacate(name)?, if executable { 0o700 } else { 0o600 });
        let file = File::options().write(true).create_new(true).mode(mode).open(path);
        let mut file = file.path_context("create", name)?;
        match io::copy(&mut contents.take(size), &mut file) {
            Ok(written) if written == size => Ok(()),
            Ok(_) => Err(Error::failure(format!("'{}' is cut short", name.display()))),
            Err(error) if error.raw_os_error().is_some() => Err(error).path_context("write", name),
            Err(error) => Err(damaged(error)),
        }
    }

    pub(super) fn link(&mut self, name: &Path, target: impl Read) -> Result<()> {
        let mut bytes = Vec::new();
        target.take(LONGEST_LINK).read_to_end(&mut bytes).map_err(damaged)?;
        symlink(OsStr::from_bytes(&bytes), self.vacate(name)?)
            .map_err(|cause| Error::failure(format!("cannot link '{}': {cause}", name.display())))
    }

    /// Repeats an earlier entry, as a hard link does.
    pub(super) fn copy(&mut self, name: &Path, original: &Path) -> Result<()> {
        let relative = inside(original)?;
        let is_ours = relative.parent().is_some_and(|folder| self.folders.contains(folder));
        let path = self.real(&relative);
        match is_ours.then(|| path.symlink_metadata()) {
            Some(Ok(metadata)) if metadata.is_file() => {
                let executable = metadata.permissions().mode() & 0o100 != 0;
                self.file(
                    name,
                    executable,
                    metadata.len(),
                    File::open(&path).path_context("read", original)?,
                )
            }
            Some(Ok(metadata)) if metadata.is_symlink() => self.link(
                name,
                fs::read_link(&path).path_context("read", original)?.as_os_str().as_bytes(),
            ),
            _ => Err(Error::failure(format!(
                "'{}' is a hard link to '{}', which is not an earlier file",
                name.display(),
                original.display()
            ))),
        }
    }

    /// Makes the folders above an entry, and removes an earlier entry of its name.
    fn vacate(&mut self, name: &Path) -> Result<PathBuf> {
        self.spend(ENTRY_COST)?;
        let relative = inside(name)?;
        if self.folders.contains(&relative) {
            return Err(Error::failure(format!(
                "'{}' is both a folder and a file",
                name.display()
            )));
        }
        relative.parent().map_or(Ok(()), |folder| self.folder(folder))?;
        let path = self.real(&relative);
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(error).path_context("create", name)
            }
            _ => Ok(path),
        }
    }

    fn spend(&mut self, bytes: u64) -> Result<()> {
        self.used = self.used.saturating_add(bytes);
        if self.used > self.limit { Err(too_large(self.limit)) } else { Ok(()) }
    }

    fn real(&self, relative: &Path) -> PathBuf {
        self.top.iter().chain(relative).collect()
    }
}

pub(super) fn too_large(limit: u64) -> Error {
    Error::failure(format!("it expands past its limit of {} MiB", limit >> 20))
}

pub(super) fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::failure(format!("it is damaged: {cause}"))
}

/// A name as a plain path from the top. As in Nix, a slash at its start means nothing.
fn inside(name: &Path) -> Result<PathBuf> {
    let mut path = PathBuf::new();
    for component in name.components() {
        match component {
            Component::Normal(part) => path.push(part),
            Component::ParentDir if !path.pop() => {
                return Err(Error::failure(format!("'{}' leads out of it", name.display())));
            }
            _ => {}
        }
    }
    Ok(path)
}
