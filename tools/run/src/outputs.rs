//! Copies the output files of `store run` back to the host. `store run` runs one command in a sandbox,
//! in a *work directory* that starts with copies of the user's input files.
//!
//! The command is not trusted, so no symbolic link that it has made is followed. The copy has two
//! phases. First every output is checked and *staged*, that is, copied to a temporary name near its
//! target. Then the staged files are renamed into place. No file of the user's is ever deleted.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use store_core::{Context, Error, ErrorCategory, Result, files};
use tempfile::TempPath;

use crate::inputs::{InputCopies, copy_file_or_link};
use crate::invocation::MappedPath;
use crate::request::RunFrontend;

/// After a failed command, at most this many of the files that were not copied back are named.
const MAX_WARNINGS: usize = 10;

/// What has produced the work directory.
#[derive(Clone, Copy)]
pub(crate) enum OutputSource<'a> {
    /// A command that has just run on these copies of the inputs.
    Command(&'a InputCopies),
    /// A cached result, which lacks the inputs that the command did not change. The map has the file
    /// modes that a store object cannot record.
    CachedResult(&'a HashMap<PathBuf, u32>),
}

/// Copies back the outputs of a command that has succeeded. If any of them cannot be staged, none is
/// copied. In `outputs`, a directory must come before its contents.
pub(crate) fn copy_back(
    outputs: &[MappedPath],
    work_directory: &Path,
    source: OutputSource<'_>,
    frontend: &dyn RunFrontend,
) -> Result<()> {
    let Staging { changes, problems, .. } =
        Staging::new(outputs, work_directory, source, None, frontend);
    if let Some(problem) = problems.into_iter().next() {
        let message = format!("{}, so no output was copied back", problem.message);
        return Err(Error { message, ..problem });
    }
    apply_changes(changes)
}

/// Copies back whatever it can after a command has failed, but replaces no input. Problems are only
/// warnings, so that the user gets the command's own exit status.
pub(crate) fn copy_back_after_failure(
    outputs: &[MappedPath],
    work_directory: &Path,
    copies: &InputCopies,
    frontend: &dyn RunFrontend,
) {
    let source = OutputSource::Command(copies);
    let Staging { changes, mut problems, .. } =
        Staging::new(outputs, work_directory, source, Some(copies), frontend);
    if let Err(error) = apply_changes(changes) {
        problems.insert(0, error);
    }
    for problem in problems.iter().take(MAX_WARNINGS) {
        frontend.print_message(&format!("warning: not copied back: {}", problem.message));
    }
    if problems.len() > MAX_WARNINGS {
        let more = problems.len() - MAX_WARNINGS;
        frontend.print_message(&format!("warning: not copied back: {more} more"));
    }
}

/// A change to one path on the host.
enum StagedChange {
    /// Create the directory, replacing a symbolic link of that name if there is one.
    Directory(PathBuf),
    /// Rename the staged file or link to `target`.
    File { staged: TempPath, target: PathBuf },
}

/// Makes the changes in order. Stops at the first error, because a later change could otherwise lead
/// through a symbolic link that was not replaced.
fn apply_changes(changes: Vec<StagedChange>) -> Result<()> {
    for change in changes {
        let (StagedChange::Directory(target) | StagedChange::File { target, .. }) = &change;
        if let Some(parent) = target.parent() {
            files::create_directory(parent)?;
        }
        match change {
            StagedChange::File { staged, target } => {
                staged.persist(&target).path_context("replace", &target)?;
            }
            StagedChange::Directory(target) => {
                if target.is_symlink() {
                    files::remove(&target)?;
                }
                files::create_directory(&target)?;
            }
        }
    }
    Ok(())
}

/// Collects the changes to the host's files, before any of them is made.
struct Staging<'a> {
    source: OutputSource<'a>,
    /// The inputs of a command that has failed, which must not be replaced.
    protected_inputs: Option<&'a InputCopies>,
    frontend: &'a dyn RunFrontend,
    /// The changes, with each directory before its contents.
    changes: Vec<StagedChange>,
    /// An error for each file that cannot be copied, and so is not in `changes`.
    problems: Vec<Error>,
}

/// A file, link or directory in the work directory that has yet to be staged.
struct PendingEntry {
    path: PathBuf,
    /// The path on the host to copy it to.
    target: PathBuf,
    /// The nearest directory above `target` that exists. The staged copy is created there, so that it is
    /// on the same file system as `target`.
    staging_directory: PathBuf,
    /// This is false below a directory that is new or that replaces a symbolic link.
    target_may_exist: bool,
}

impl<'a> Staging<'a> {
    fn new(
        outputs: &[MappedPath],
        work_directory: &Path,
        source: OutputSource<'a>,
        protected_inputs: Option<&'a InputCopies>,
        frontend: &'a dyn RunFrontend,
    ) -> Self {
        let mut staging =
            Self { source, protected_inputs, frontend, changes: Vec::new(), problems: Vec::new() };
        for (index, output) in outputs.iter().enumerate() {
            // If a cached result lacks an output, that output was an input that the command did not change.
            if matches!(source, OutputSource::CachedResult(_))
                && work_directory.join(&output.relative).symlink_metadata().is_err()
            {
                continue;
            }
            let is_inside_earlier_output =
                outputs[..index].iter().any(|earlier| output.host.starts_with(&earlier.host));
            match PendingEntry::for_output(work_directory, output) {
                Ok(_) if is_inside_earlier_output => {}
                Ok(entry) => staging.stage_recursively(entry),
                Err(problem) => staging.problems.push(problem),
            }
        }
        staging
    }

    fn stage_recursively(&mut self, top: PendingEntry) {
        let mut pending = vec![top];
        while let Some(entry) = pending.pop() {
            match self.stage(entry) {
                Ok(children) => pending.extend(children),
                Err(problem) => self.problems.push(problem),
            }
        }
    }

    /// Stages one file, link or directory. For a directory, returns its entries.
    fn stage(&mut self, entry: PendingEntry) -> Result<Vec<PendingEntry>> {
        let PendingEntry { path, target, staging_directory, target_may_exist } = entry;
        let new = path.symlink_metadata().path_context("read", &path)?;
        let old = if target_may_exist { target.symlink_metadata().ok() } else { None };
        check_replaceable(&target, old.as_ref(), &new)?;
        if !new.is_dir() && self.source.is_up_to_date(&path, &new, &target, old.as_ref()) {
            return Ok(Vec::new());
        }
        let replaces_target = old.as_ref().is_some_and(|old| !old.is_dir());
        if replaces_target && self.protected_inputs.is_some_and(|inputs| inputs.is_input(&target)) {
            let target = target.display();
            return Err(Error::failure(format!("{target} was an input, and the command failed")));
        }

        if !new.is_dir() {
            let mode = self.source.mode_override(&path, &new, old.as_ref());
            let staged = self
                .copy_to_temporary_name(&path, &new, &staging_directory, mode)
                .map_err(|error| error.during(target.display()))?;
            self.changes.push(StagedChange::File { staged, target });
            return Ok(Vec::new());
        }
        let target_is_directory = old.is_some_and(|old| old.is_dir());
        let staging_directory = if target_is_directory { &target } else { &staging_directory };
        let mut children = Vec::new();
        for child in fs::read_dir(&path).path_context("read", &path)? {
            let name = child.path_context("read", &path)?.file_name();
            children.push(PendingEntry {
                path: path.join(&name),
                target: target.join(name),
                staging_directory: staging_directory.clone(),
                target_may_exist: target_is_directory,
            });
        }
        self.changes.push(StagedChange::Directory(target));
        Ok(children)
    }

    /// Copies a file or link into `directory`. If `mode` is given, the copy gets that mode and the current
    /// time. The copy is synced, so that a crash after the rename leaves either the old or the new contents.
    fn copy_to_temporary_name(
        &self,
        path: &Path,
        metadata: &Metadata,
        directory: &Path,
        mode: Option<u32>,
    ) -> Result<TempPath> {
        let name = tempfile::Builder::new().prefix(".store-").make_in(directory, |_| Ok(()));
        let copy = name.path_context("write to", directory)?.into_temp_path();
        self.frontend.remove_on_exit(&copy);
        // An unreadable output is the command's fault, and not a mistake in the user's input.
        copy_file_or_link(path, metadata, &copy).map_err(|error| match error.category {
            ErrorCategory::Input => error.with_category(ErrorCategory::Failure),
            _ => error,
        })?;
        if metadata.is_file() {
            let file = File::open(&copy).path_context("read", &copy)?;
            if let Some(mode) = mode {
                files::set_mode(&copy, mode)?;
                file.set_modified(SystemTime::now()).path_context("set the time of", &copy)?;
            }
            file.sync_all().path_context("sync", &copy)?;
        }
        Ok(copy)
    }
}

impl PendingEntry {
    fn for_output(
        work_directory: &Path,
        MappedPath { host, relative }: &MappedPath,
    ) -> Result<Self> {
        let path = find_without_links(work_directory, relative)?;
        let existing_parent =
            host.ancestors().skip(1).find(|parent| parent.exists()).unwrap_or(host);
        if !existing_parent.is_dir() {
            return Err(Error::failure(format!(
                "{} is not a directory",
                existing_parent.display()
            )));
        }
        // If the user has named a symbolic link to a directory, that link is trusted and is followed.
        let target = if path.is_dir() && host.is_dir() {
            host.canonicalize().path_context("read", host)?
        } else {
            host.clone()
        };
        Ok(Self {
            path,
            target,
            staging_directory: existing_parent.to_owned(),
            target_may_exist: true,
        })
    }
}

/// Returns the path of an output in the work directory. Fails if the output is missing, or if any
/// component of its path is a symbolic link.
fn find_without_links(work_directory: &Path, relative: &Path) -> Result<PathBuf> {
    let name = relative.display();
    let mut path = work_directory.to_owned();
    for component in relative {
        path.push(component);
        let Ok(metadata) = path.symlink_metadata() else {
            return Err(Error::failure(format!("the command did not create {name}")));
        };
        if metadata.is_symlink() {
            return Err(Error::failure(format!("the output {name} is a link, or lies behind one")));
        }
    }
    Ok(path)
}

impl OutputSource<'_> {
    /// Returns the mode to give the host's copy of the file at `path`, or `None` if the copy is to keep
    /// the file's own mode and time. `new` describes that file, and `old` the host's file that it replaces.
    ///
    /// With `--cache`, the command's copies of the inputs have fixed modes (they are *normalised*),
    /// so the command could not see that a file was private. So the group and other users get no
    /// permissions on the new file unless they could read the old one.
    fn mode_override(self, path: &Path, new: &Metadata, old: Option<&Metadata>) -> Option<u32> {
        let mode = match self {
            Self::Command(copies) if !copies.are_normalised => return None,
            Self::Command(_) => new.mode(),
            Self::CachedResult(modes) => modes.get(path).copied().unwrap_or(new.mode()),
        };
        let read_bits = old.filter(|old| old.is_file()).map_or(0o444, |old| old.mode() & 0o444);
        // This expands each `r` bit to `rwx`.
        let allowed = (read_bits >> 2) * 0o7;
        Some(mode & allowed | 0o600)
    }

    /// Returns whether the host's `target`, which `old` describes, already equals the file or link at
    /// `path`, which `new` describes.
    fn is_up_to_date(
        self,
        path: &Path,
        new: &Metadata,
        target: &Path,
        old: Option<&Metadata>,
    ) -> bool {
        if let Self::Command(copies) = self {
            return copies.is_unchanged(path, new, target);
        }
        let Some(old) = old else { return false };
        let is_executable = |metadata: &Metadata| metadata.mode() & 0o100 != 0;
        if old.file_type() != new.file_type()
            || old.len() != new.len()
            || is_executable(old) != is_executable(new)
        {
            return false;
        }
        if new.is_symlink() {
            return path.read_link().ok() == target.read_link().ok();
        }
        let Ok(new_digest) = files::digest(path) else { return false };
        files::digest(target).is_ok_and(|old_digest| old_digest == new_digest)
    }
}

/// Fails unless the host's `target`, which `old` describes if it exists, may be replaced by `new`.
fn check_replaceable(target: &Path, old: Option<&Metadata>, new: &Metadata) -> Result<()> {
    let is_special = |file: &Metadata| !(file.is_file() || file.is_dir() || file.is_symlink());
    let problem = match old {
        _ if is_special(new) => "would be a socket or a pipe",
        // Git runs the programs that hooks and settings in `.git` name.
        Some(_) if target.ends_with(".git") => {
            "is Git's own data, and the command's version may not replace it"
        }
        Some(old) if old.is_dir() && !new.is_dir() => "is a directory, and the command made a file",
        Some(old) if old.is_file() && new.is_dir() => "is a file, and the command made a directory",
        Some(old) if is_special(old) => "is a device or a pipe",
        _ => return Ok(()),
    };
    Err(Error::failure(format!("{} {problem}", target.display())))
}
