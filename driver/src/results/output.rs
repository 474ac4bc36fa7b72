//! What a branch has produced by the end of a case: its logs, the files that its script has saved,
//! and its report.
//!
//! A test runs its setup script, `testScript`, and then its scenarios, called *cases*. A *branch*
//! is one network of machines and one Python process, which run some of the cases.
//!
//! The script is not trusted, so no symbolic link that it has made is followed.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Dir, FileType, Mode, OFlags};
use store_core::{Context, EntryKind, HashedFiles, Result, ScratchDirectory, Store, files};

use super::RESULT_DIRECTORY;
use crate::context::TestContext;
use crate::report::{TestReport, move_saved_files};

/// Files that a script has saved, each as its relative path and the digest of its contents.
pub(crate) type SavedFileSet = BTreeSet<(Vec<u8>, [u8; 32])>;

/// The files and the report from which the result of a case is made.
pub(crate) struct BranchOutput {
    /// Holds the logs. The script's saved files are moved here too.
    directory: PathBuf,
    pub report: TestReport,
    /// The files that `testScript` has saved. The result of the whole test has these files once, in
    /// its top directory, and not again under each case.
    pub setup_files: SavedFileSet,
    /// If the branch was restored from a snapshot of an earlier run, this names the piece of Python
    /// (the step) after which that snapshot was taken.
    pub resumed_after: Option<String>,
    /// If `directory` is a copy, this keeps it from being removed.
    _scratch: Option<ScratchDirectory>,
}

impl BranchOutput {
    pub(crate) fn new(log_directory: &Path, report: TestReport) -> Self {
        Self {
            directory: log_directory.to_owned(),
            report,
            setup_files: SavedFileSet::new(),
            resumed_after: None,
            _scratch: None,
        }
    }

    /// Moves the files in `saved_directory` into the output, except for unchanged files of
    /// `testScript`. No script may still be writing to that directory.
    pub(crate) fn move_in_saved_files(
        &self,
        context: &TestContext<'_>,
        saved_directory: &Path,
    ) -> Result<()> {
        let remove_setup_files = || {
            if self.setup_files.is_empty() {
                return Ok(());
            }
            for (path, _) in list_files(saved_directory)?.intersection(&self.setup_files) {
                files::remove(&saved_directory.join(OsStr::from_bytes(path)))?;
            }
            Ok(())
        };
        move_saved_files(
            saved_directory,
            &self.directory,
            context.tree.has_cases(),
            remove_setup_files,
        )
    }

    /// Copies the logs and the saved files of a branch that keeps running, so that they no longer
    /// change. Also returns the list of all files that the script has saved.
    pub(crate) fn into_copy(
        self,
        context: &TestContext<'_>,
        saved_directory: &Path,
    ) -> Result<(Self, SavedFileSet)> {
        let scratch = context.job.store.scratch()?;
        let logs_copy = scratch.join("logs");
        let saved_copy = scratch.join("saved");
        copy_directory(&self.directory, &logs_copy)?;
        copy_directory(saved_directory, &saved_copy)?;
        let saved_files = list_files(&saved_copy)?;
        let copy = Self { directory: logs_copy, _scratch: Some(scratch), ..self };
        copy.move_in_saved_files(context, &saved_copy)?;
        Ok((copy, saved_files))
    }

    /// Returns a new scratch directory that has the output's files under [`RESULT_DIRECTORY`]. They
    /// are hard links, which is safe because nothing writes to the files any more.
    pub(super) fn link_into_scratch(&self, store: &Store) -> Result<ScratchDirectory> {
        let scratch = store.scratch()?;
        let tree = HashedFiles::read(&self.directory, None)?.tree;
        tree.create(&scratch.join(RESULT_DIRECTORY), |index, path, _, _| {
            fs::hard_link(self.directory.join(tree.path(index)), path).path_context("create", path)
        })?;
        Ok(scratch)
    }
}

/// Copies the directories and the regular files in `source`. No symbolic link is followed, even if
/// a running script replaces an entry with one during the copy.
pub(super) fn copy_directory(source: &Path, destination: &Path) -> Result<()> {
    let directory = File::open(source).path_context("read", source)?;
    copy_entries(&directory.into(), destination).path_context("copy", source)
}

fn copy_entries(directory: &OwnedFd, destination: &Path) -> io::Result<()> {
    fs::create_dir_all(destination)?;
    for entry in Dir::read_from(directory)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name == "." || name == ".." {
            continue;
        }
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        // An entry that cannot be opened is a link, a socket, or unreadable even for the script.
        let Ok(source) = rustix::fs::openat(directory, name, flags, Mode::empty()) else {
            continue;
        };
        match FileType::from_raw_mode(rustix::fs::fstat(&source)?.st_mode) {
            FileType::Directory => copy_entries(&source, &destination.join(name))?,
            FileType::RegularFile => {
                io::copy(&mut File::from(source), &mut File::create(destination.join(name))?)?;
            }
            _ => {}
        }
    }
    Ok(())
}

fn list_files(directory: &Path) -> Result<SavedFileSet> {
    let tree = HashedFiles::read(directory, None)?.tree;
    let files = (0..tree.count()).filter_map(|index| match tree.entry(index).kind {
        EntryKind::File { digest, .. } => {
            Some((tree.path(index).as_os_str().as_bytes().into(), digest.0))
        }
        _ => None,
    });
    Ok(files.collect())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_copy_leaves_out_symbolic_links() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name: &str| directory.path().join(name);
        fs::create_dir_all(path("source/inner")).unwrap();
        fs::write(path("source/inner/file"), "saved").unwrap();
        fs::write(path("outside"), "private").unwrap();
        symlink(path("outside"), path("source/link")).unwrap();

        copy_directory(&path("source"), &path("copy")).unwrap();
        assert_eq!(fs::read_to_string(path("copy/inner/file")).unwrap(), "saved");
        assert!(path("copy/link").symlink_metadata().is_err());
    }
}
