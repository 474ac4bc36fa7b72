//! Copies what the command made back to the user's files.
//!
//! The command is not trusted, so no link that it made is followed. All is checked and copied to
//! temporary names before the first of the user's files is replaced, and none of those is deleted.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use store_core::{Context, Error, ErrorCategory, Result, files};
use tempfile::TempPath;

use super::call::Place;
use super::inputs::{Copies, copy_leaf};
use crate::{interrupt, ui};

/// How many files that were not copied back are named after a failure.
const MAX_WARNINGS: usize = 10;

/// What is to be at a path of the host. A folder comes before its contents.
struct Change {
    target: PathBuf,
    /// `None` for a folder.
    staged: Option<TempPath>,
}

/// Where the files are from.
#[derive(Clone, Copy)]
pub(super) enum Origin<'a> {
    /// A command that has ended, and was given these.
    Command(&'a Copies),
    /// A store object, with the modes that it cannot hold. It lacks what the command left alone.
    Memory(&'a HashMap<PathBuf, u32>),
}

/// Collects the changes to the host's files, before any of them is made.
struct Staging<'a> {
    origin: Origin<'a>,
    /// The inputs of a command that has failed, which must not be replaced.
    protected: Option<&'a Copies>,
    changes: Vec<Change>,
    /// Why each file that is left out of `changes` cannot be copied.
    problems: Vec<Error>,
}

/// A file or folder of the command's that has yet to be staged.
struct Entry {
    source: PathBuf,
    target: PathBuf,
    /// The nearest folder above `target` that exists. A rename from there puts a file in place.
    near: PathBuf,
    /// False below a folder that is new, or that replaces a link.
    may_exist: bool,
}

/// Copies back all the outputs of a command that has succeeded, or none. `outputs` is sorted.
pub(super) fn copy_back(outputs: &[Place], work: &Path, origin: Origin<'_>) -> Result<()> {
    let Staging { changes, problems, .. } = Staging::new(outputs, work, origin, None);
    if let Some(problem) = problems.into_iter().next() {
        let message = format!("{}, so no output was copied back", problem.message);
        return Err(Error { message, ..problem });
    }
    changes.into_iter().try_for_each(Change::apply)
}

/// Copies back whatever it can, but replaces no input. Problems are only warnings, since the
/// caller is to get the command's own status.
pub(super) fn copy_back_after_failure(outputs: &[Place], work: &Path, copies: &Copies) {
    let Staging { changes, mut problems, .. } =
        Staging::new(outputs, work, Origin::Command(copies), Some(copies));
    // The first error stops this. Later changes could lead through a link that was not replaced.
    if let Err(error) = changes.into_iter().try_for_each(Change::apply) {
        problems.insert(0, error);
    }
    for problem in problems.iter().take(MAX_WARNINGS) {
        ui::say(&format!("warning: not copied back: {}", problem.message));
    }
    if problems.len() > MAX_WARNINGS {
        ui::say(&format!("warning: not copied back: {} more", problems.len() - MAX_WARNINGS));
    }
}

impl Change {
    fn apply(self) -> Result<()> {
        let Self { target, staged } = self;
        target.parent().map_or(Ok(()), files::create_folder)?;
        if let Some(staged) = staged {
            return staged.persist(&target).path_context("replace", &target);
        }
        if target.is_symlink() {
            files::remove(&target)?;
        }
        files::create_folder(&target)
    }
}

impl<'a> Staging<'a> {
    fn new(
        outputs: &[Place],
        work: &Path,
        origin: Origin<'a>,
        protected: Option<&'a Copies>,
    ) -> Self {
        let mut staging = Self { origin, protected, changes: Vec::new(), problems: Vec::new() };
        for (index, output) in outputs.iter().enumerate() {
            if matches!(origin, Origin::Memory(_))
                && work.join(&output.inside).symlink_metadata().is_err()
            {
                continue;
            }
            let is_nested = outputs[..index].iter().any(|it| output.host.starts_with(&it.host));
            match Entry::of_output(work, output) {
                Ok(_) if is_nested => {}
                Ok(entry) => staging.add_tree(entry),
                Err(problem) => staging.problems.push(problem),
            }
        }
        staging
    }

    fn add_tree(&mut self, top: Entry) {
        let mut pending = vec![top];
        while let Some(entry) = pending.pop() {
            match self.add(entry) {
                Ok(children) => pending.extend(children),
                Err(problem) => self.problems.push(problem),
            }
        }
    }

    /// Stages one file, link or folder. For a folder, returns what it contains.
    fn add(&mut self, Entry { source, target, near, may_exist }: Entry) -> Result<Vec<Entry>> {
        let new = source.symlink_metadata().path_context("read", &source)?;
        let old = target.symlink_metadata().ok().filter(|_| may_exist);
        check(&target, old.as_ref(), &new)?;
        if !new.is_dir() && self.origin.is_there(&source, &new, &target, old.as_ref()) {
            return Ok(Vec::new());
        }
        let replaces = old.as_ref().is_some_and(|old| !old.is_dir());
        if replaces && self.protected.is_some_and(|copies| copies.is_input(&target)) {
            let target = target.display();
            return Err(Error::failure(format!("{target} was an input, and the command failed")));
        }
        let mut children = Vec::new();
        if new.is_dir() {
            let exists = old.is_some_and(|old| old.is_dir());
            let near = if exists { &target } else { &near };
            for entry in fs::read_dir(&source).path_context("read", &source)? {
                let name = entry.path_context("read", &source)?.file_name();
                children.push(Entry {
                    source: source.join(&name),
                    target: target.join(name),
                    near: near.clone(),
                    may_exist: exists,
                });
            }
            self.changes.push(Change { target, staged: None });
        } else {
            let mode = self.origin.mode(&source, &new, old.as_ref());
            let staged = temporary_copy(&source, &new, &near, mode);
            let staged = staged.map_err(|error| error.during(target.display()))?;
            self.changes.push(Change { target, staged: Some(staged) });
        }
        Ok(children)
    }
}

impl Entry {
    fn of_output(work: &Path, Place { host, inside }: &Place) -> Result<Self> {
        let source = locate(work, inside)?;
        let near = host.ancestors().skip(1).find(|folder| folder.exists()).unwrap_or(host);
        if !near.is_dir() {
            return Err(Error::failure(format!("{} is not a folder", near.display())));
        }
        // A link to a folder that the user names is the user's own, and is followed.
        let target = if source.is_dir() && host.is_dir() {
            host.canonicalize().path_context("read", host)?
        } else {
            host.clone()
        };
        Ok(Self { source, target, near: near.to_owned(), may_exist: true })
    }
}

fn locate(work: &Path, inside: &Path) -> Result<PathBuf> {
    let (mut path, shown) = (work.to_owned(), inside.display());
    for part in inside {
        path.push(part);
        let problem = match path.symlink_metadata() {
            Ok(metadata) if metadata.is_symlink() => {
                format!("the output {shown} is a link, or lies behind one")
            }
            Ok(_) => continue,
            Err(_) => format!("the command did not create {shown}"),
        };
        return Err(Error::failure(problem));
    }
    Ok(path)
}

impl Origin<'_> {
    /// `None` if the file is to keep its own mode and time. A command with plain copies has not seen
    /// who may read the `old` one, and so lets nobody else.
    fn mode(self, source: &Path, new: &Metadata, old: Option<&Metadata>) -> Option<u32> {
        let own = match self {
            Self::Command(copies) => Some(new.mode()).filter(|_| copies.are_plain)?,
            Self::Memory(modes) => modes.get(source).copied().unwrap_or(new.mode()),
        };
        let readers = old.filter(|it| it.is_file()).map_or(0o444, |it| it.mode() & 0o444);
        Some(own & ((readers >> 2) * 0o7) | 0o600)
    }

    /// Whether `target` need not be replaced.
    fn is_there(
        self,
        source: &Path,
        new: &Metadata,
        target: &Path,
        old: Option<&Metadata>,
    ) -> bool {
        let looks = |it: &Metadata| (it.file_type(), it.len(), it.mode() & 0o100);
        match self {
            Self::Command(copies) => copies.is_untouched(source, new, target),
            Self::Memory(_) if old.map(looks) != Some(looks(new)) => false,
            Self::Memory(_) if new.is_symlink() => {
                source.read_link().ok() == target.read_link().ok()
            }
            Self::Memory(_) => files::digest(source)
                .is_ok_and(|ours| files::digest(target).is_ok_and(|it| it == ours)),
        }
    }
}

fn check(target: &Path, old: Option<&Metadata>, new: &Metadata) -> Result<()> {
    let problem = match old {
        _ if !(new.is_file() || new.is_dir() || new.is_symlink()) => "would be a socket or a pipe",
        // Git runs programs that are named there.
        Some(_) if target.ends_with(".git") => "is Git's, and the command made one of its own",
        Some(old) if old.is_dir() && !new.is_dir() => "is a folder, and the command made a file",
        Some(old) if old.is_file() && new.is_dir() => "is a file, and the command made a folder",
        Some(old) if !(old.is_file() || old.is_dir() || old.is_symlink()) => {
            "is a device or a pipe"
        }
        _ => return Ok(()),
    };
    Err(Error::failure(format!("{} {problem}", target.display())))
}

/// It is durable, so a crash after the rename leaves the old bytes or the new.
fn temporary_copy(
    source: &Path,
    metadata: &Metadata,
    folder: &Path,
    mode: Option<u32>,
) -> Result<TempPath> {
    let name = tempfile::Builder::new().prefix(".store-").make_in(folder, |_| Ok(()));
    let path = name.path_context("write to", folder)?.into_temp_path();
    interrupt::remove_at_end(&path);
    copy_leaf(source, metadata, &path).map_err(|error| match error.category {
        ErrorCategory::Input => error.with_category(ErrorCategory::Failure),
        _ => error,
    })?;
    if metadata.is_file() {
        let file = File::open(&path).path_context("read", &path)?;
        if let Some(mode) = mode {
            files::set_mode(&path, mode)?;
            file.set_modified(SystemTime::now()).path_context("set the time of", &path)?;
        }
        file.sync_all().path_context("sync", &path)?;
    }
    Ok(path)
}
