//! Copies what the command made back to the user's files.
//!
//! The command is not trusted, so no link that it made is followed. All is checked and copied to
//! temporary names before the first of the user's files is replaced, and none of those is deleted.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use store_core::{Blame, Context, Error, Result, files};
use tempfile::TempPath;

use super::call::Place;
use super::inputs::{Copies, copy_leaf};
use crate::interrupt;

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

/// `outputs` is sorted.
pub(super) fn copy_back(outputs: &[Place], work: &Path, origin: Origin<'_>) -> Result<()> {
    let mut changes = Vec::new();
    for (index, output) in outputs.iter().enumerate() {
        if matches!(origin, Origin::Memory(_))
            && work.join(&output.inside).symlink_metadata().is_err()
        {
            continue;
        }
        let source = locate(work, &output.inside)?;
        if !outputs[..index].iter().any(|outer| output.host.starts_with(&outer.host)) {
            stage(source, &output.host, origin, &mut changes)?;
        }
    }
    for Change { target, staged } in changes {
        target.parent().map_or(Ok(()), files::create_folder)?;
        match staged {
            Some(staged) => staged.persist(&target).at("replace", &target)?,
            None if target.is_symlink() => {
                files::remove(&target).and_then(|()| files::create_folder(&target))?;
            }
            None => files::create_folder(&target)?,
        }
    }
    Ok(())
}

fn locate(work: &Path, inside: &Path) -> Result<PathBuf> {
    let (mut path, shown) = (work.to_owned(), inside.display());
    for part in inside {
        path.push(part);
        match path.symlink_metadata() {
            Ok(metadata) if metadata.is_symlink() => {
                return Err(refusal(format!("the output {shown} is a link, or lies behind one")));
            }
            Ok(_) => {}
            Err(_) => return Err(refusal(format!("the command did not create {shown}"))),
        }
    }
    Ok(path)
}

fn stage(
    source: PathBuf,
    target: &Path,
    origin: Origin<'_>,
    changes: &mut Vec<Change>,
) -> Result<()> {
    // Temporary files go into the nearest folder that exists, so that a rename puts them in place.
    let near = target.ancestors().skip(1).find(|folder| folder.exists()).unwrap_or(target);
    if !near.is_dir() {
        return Err(refusal(format!("{} is not a folder", near.display())));
    }
    // A link to a folder that the user names is the user's own, and is followed.
    let target = match source.is_dir() && target.is_dir() {
        true => target.canonicalize().at("read", target)?,
        false => target.to_owned(),
    };
    let mut pending = vec![(source, target, near.to_owned(), true)];
    while let Some((source, target, near, may_exist)) = pending.pop() {
        let new = source.symlink_metadata().at("read", &source)?;
        let old = target.symlink_metadata().ok().filter(|_| may_exist);
        check(&target, old.as_ref(), &new)?;
        if new.is_dir() {
            let exists = old.is_some_and(|old| old.is_dir());
            let near = if exists { &target } else { &near };
            for entry in fs::read_dir(&source).at("read", &source)? {
                let name = entry.at("read", &source)?.file_name();
                pending.push((source.join(&name), target.join(name), near.clone(), exists));
            }
            changes.push(Change { target, staged: None });
        } else if !origin.is_there(&source, &new, &target, old.as_ref()) {
            let staged =
                temporary_copy(&source, &new, &near, origin.mode(&source, &new, old.as_ref()));
            let staged = staged.map_err(|error| error.during(target.display()))?;
            changes.push(Change { target, staged: Some(staged) });
        }
    }
    Ok(())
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
    Err(refusal(format!("{} {problem}", target.display())))
}

/// It is durable, so a crash after the rename leaves the old bytes or the new.
fn temporary_copy(
    source: &Path,
    metadata: &Metadata,
    folder: &Path,
    mode: Option<u32>,
) -> Result<TempPath> {
    let name = tempfile::Builder::new().prefix(".store-").make_in(folder, |_| Ok(()));
    let path = name.at("write to", folder)?.into_temp_path();
    interrupt::remove_at_end(&path);
    copy_leaf(source, metadata, &path).map_err(|error| match error.blame {
        Blame::Input => error.blaming(Blame::Work),
        _ => error,
    })?;
    if metadata.is_file() {
        let file = File::open(&path).at("read", &path)?;
        if let Some(mode) = mode {
            files::set_mode(&path, mode)?;
            file.set_modified(SystemTime::now()).at("set the time of", &path)?;
        }
        file.sync_all().at("sync", &path)?;
    }
    Ok(path)
}

fn refusal(problem: String) -> Error {
    Error::work(format!("{problem}, so no output was copied back"))
}
