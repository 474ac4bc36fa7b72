//! Writes the entries of an untrusted archive or Git commit below one directory, and nowhere else.
//!
//! An archive could try to escape with `..`, or with a symbolic link that a later entry passes through.
//! So names are normalised, and the writer only enters directories that it has created itself. It also
//! limits the total size. In error messages, "it" is the archive, which the caller names.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use store_core::{Context, Error, Result};

use crate::compression::ENTRY_COST;

/// How much of a symbolic link's target is read. It is Linux's `PATH_MAX`.
const MAX_LINK_LENGTH: u64 = 4096;

/// Creates a file tree entry by entry. Entries are named by their paths in the archive, and missing
/// parent directories are created. A later file or link replaces an earlier one of the same name.
pub(crate) struct TreeWriter {
    target: PathBuf,
    /// The directories that have been created, relative to `target`. The empty path is `target` itself.
    directories: HashSet<PathBuf>,
    max_bytes: u64,
    used_bytes: u64,
}

impl TreeWriter {
    /// Creates a writer for a tree of at most `max_bytes` at `target`, where nothing may exist yet.
    pub(crate) fn new(target: &Path, max_bytes: u64) -> Self {
        Self { target: target.to_owned(), directories: HashSet::new(), max_bytes, used_bytes: 0 }
    }

    pub(super) fn add_directory(&mut self, name: &Path) -> Result<()> {
        let path = normalise(name)?;
        let missing: Vec<_> =
            path.ancestors().take_while(|ancestor| !self.directories.contains(*ancestor)).collect();
        for directory in missing.into_iter().rev() {
            self.count_bytes(ENTRY_COST)?;
            match fs::create_dir(self.host_path(directory)) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    let name = directory.display();
                    return Err(Error::failure(format!(
                        "'{name}' is a link or file, not a directory"
                    )));
                }
                result => result.path_context("create", directory)?,
            }
            self.directories.insert(directory.to_owned());
        }
        Ok(())
    }

    /// Creates a regular file with exactly `size` bytes from `contents`.
    pub(super) fn add_file(
        &mut self,
        name: &Path,
        executable: bool,
        size: u64,
        contents: impl Read,
    ) -> Result<()> {
        self.count_bytes(size)?;
        let path = self.prepare_entry(name)?;
        let mode = if executable { 0o700 } else { 0o600 };
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(mode)
            .open(path)
            .path_context("create", name)?;
        match io::copy(&mut contents.take(size), &mut file) {
            Ok(written) if written == size => Ok(()),
            Ok(_) => Err(Error::failure(format!("'{}' is cut short", name.display()))),
            // An error with an errno comes from the host's disk, and any other from the decompressor.
            Err(error) if error.raw_os_error().is_some() => Err(error).path_context("write", name),
            Err(error) => Err(damaged_error(error)),
        }
    }

    pub(super) fn add_symlink(&mut self, name: &Path, link_target: impl Read) -> Result<()> {
        let mut bytes = Vec::new();
        link_target.take(MAX_LINK_LENGTH).read_to_end(&mut bytes).map_err(damaged_error)?;
        symlink(OsStr::from_bytes(&bytes), self.prepare_entry(name)?).map_err(|cause| {
            Error::failure(format!("cannot link '{}': {cause}", name.display())).with_source(cause)
        })
    }

    /// Adds a hard link to the earlier entry `original`. A NAR cannot hold hard links, so the entry is
    /// copied.
    pub(super) fn add_hard_link(&mut self, name: &Path, original: &Path) -> Result<()> {
        let relative_path = normalise(original)?;
        let path = self.host_path(&relative_path);
        if relative_path.parent().is_some_and(|parent| self.directories.contains(parent))
            && let Ok(metadata) = path.symlink_metadata()
        {
            if metadata.is_file() {
                let executable = metadata.permissions().mode() & 0o100 != 0;
                let contents = File::open(&path).path_context("read", original)?;
                return self.add_file(name, executable, metadata.len(), contents);
            }
            if metadata.is_symlink() {
                let link_target = fs::read_link(&path).path_context("read", original)?;
                return self.add_symlink(name, link_target.as_os_str().as_bytes());
            }
        }
        Err(Error::failure(format!(
            "'{}' is a hard link to '{}', which is not an earlier file",
            name.display(),
            original.display()
        )))
    }

    /// Creates the parent directories of a file or link, removes an earlier entry of the same name, and
    /// returns the host path at which to create the new entry.
    fn prepare_entry(&mut self, name: &Path) -> Result<PathBuf> {
        self.count_bytes(ENTRY_COST)?;
        let relative_path = normalise(name)?;
        if self.directories.contains(&relative_path) {
            return Err(Error::failure(format!(
                "'{}' is both a directory and a file",
                name.display()
            )));
        }
        if let Some(parent) = relative_path.parent() {
            self.add_directory(parent)?;
        }
        let path = self.host_path(&relative_path);
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(error).path_context("create", name)
            }
            _ => Ok(path),
        }
    }

    /// Adds `bytes` to the size of the tree, and fails if the tree then exceeds its limit.
    fn count_bytes(&mut self, bytes: u64) -> Result<()> {
        self.used_bytes = self.used_bytes.saturating_add(bytes);
        if self.used_bytes > self.max_bytes { Err(too_large_error(self.max_bytes)) } else { Ok(()) }
    }

    fn host_path(&self, relative_path: &Path) -> PathBuf {
        // Unlike `join`, this adds no trailing slash for the empty path.
        self.target.iter().chain(relative_path).collect()
    }
}

pub(super) fn too_large_error(max_bytes: u64) -> Error {
    Error::failure(format!("it expands past its limit of {} MiB", max_bytes >> 20))
}

pub(super) fn damaged_error(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    let cause = cause.into();
    Error::failure(format!("it is damaged: {cause}")).with_source(cause)
}

/// Turns an entry's name into a relative path without `.` or `..`. As in Nix, a leading slash is ignored.
fn normalise(name: &Path) -> Result<PathBuf> {
    let mut path = PathBuf::new();
    for component in name.components() {
        match component {
            Component::Normal(part) => path.push(part),
            Component::ParentDir => {
                let had_parent = path.pop();
                if !had_parent {
                    return Err(Error::failure(format!("'{}' leads out of it", name.display())));
                }
            }
            Component::RootDir | Component::CurDir | Component::Prefix(_) => {}
        }
    }
    Ok(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_normalised_and_may_not_leave_the_tree() {
        assert_eq!(normalise(Path::new("/a/./b/../c")).unwrap(), Path::new("a/c"));
        assert!(normalise(Path::new("a/../../b")).is_err());
    }

    #[test]
    fn an_entry_cannot_be_written_through_a_symlink() {
        let directory = tempfile::tempdir().unwrap();
        let mut writer = TreeWriter::new(&directory.path().join("tree"), 1 << 20);
        writer.add_symlink(Path::new("link"), &b".."[..]).unwrap();
        assert!(writer.add_file(Path::new("link/file"), false, 0, io::empty()).is_err());
        assert!(!directory.path().join("file").exists());
    }

    #[test]
    fn empty_files_count_towards_the_size_limit() {
        let directory = tempfile::tempdir().unwrap();
        let mut writer = TreeWriter::new(&directory.path().join("tree"), 2 * ENTRY_COST);
        writer.add_file(Path::new("first"), false, 0, io::empty()).unwrap();
        assert!(writer.add_file(Path::new("second"), false, 0, io::empty()).is_err());
    }
}
