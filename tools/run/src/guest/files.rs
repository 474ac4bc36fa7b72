//! Copies the work directory of `store run --vm` into its virtual machine, and the outputs back. Both travel as tar
//! archives, which keep modes and modification times, and neither enters the store.
//!
//! The machine is not trusted, so no symbolic link in an archive from it is followed.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use store_builder::log_tail;
use store_core::{Context, Error, Result, files};
use store_driver::RunningMachines;
use tar::EntryType;

use super::shell::shell_quote;
use super::streams::{self, GuestStreams};
use crate::inputs::create_parents;

/// In an image, `_store_tools` is the directory of our BusyBox.
const TAR: &str = r#""${_store_tools:-/usr/bin}/tar""#;

/// Copies the contents of `work_directory` to `/work` in the machine.
pub(super) fn copy_in(guest: &RunningMachines<'_>, work_directory: &Path) -> Result<()> {
    if fs::read_dir(work_directory).path_context("read", work_directory)?.next().is_none() {
        return Ok(());
    }
    let mut builder = tar::Builder::new(temporary_file(work_directory)?);
    builder.follow_symlinks(false);
    builder.sparse(false);
    let pack = || {
        builder.append_dir_all(".", work_directory)?;
        let mut archive = builder.into_inner()?;
        archive.rewind().map(|()| archive)
    };
    let archive = pack().context("pack the inputs")?;
    run_tar(guest, format!("{TAR} -xof - -C /work"), Some(archive), work_directory)
        .map(drop)
        .map_err(|error| error.during("cannot copy the inputs into the machine"))
}

/// Replaces each of `outputs` in `work_directory` with the machine's copy, or removes it if there is none.
pub(super) fn copy_out(
    guest: &RunningMachines<'_>,
    outputs: &[PathBuf],
    work_directory: &Path,
) -> Result<()> {
    if outputs.is_empty() {
        return Ok(());
    }
    let paths: Vec<_> =
        outputs.iter().map(|output| shell_quote(Path::new(".").join(output).as_os_str())).collect();
    let line = format!(
        r#"cd /work; for path in {}; do if [[ -e $path || -L $path ]]; then set -- "$@" "$path"; fi; done
        if [ $# != 0 ]; then {TAR} -cf - "$@"; fi"#,
        paths.join(" ")
    );
    let scratch = tempfile::tempdir_in(scratch_parent(work_directory))
        .context("create a temporary directory")?;
    run_tar(guest, line, None, work_directory)
        .and_then(|archive| unpack(archive, scratch.path()))
        .map_err(|error| error.during("cannot copy the outputs from the machine"))?;
    // A directory above an output that is missing on either side is replaced as a whole. Several outputs may be
    // below it, so all paths are chosen before anything moves.
    let mut to_replace = BTreeSet::new();
    for output in outputs {
        let mut path = PathBuf::new();
        for name in output {
            if is_directory(&scratch.path().join(&path))
                && is_directory(&work_directory.join(&path))
            {
                path.push(name);
            }
        }
        to_replace.insert(path);
    }
    for path in &to_replace {
        if !path.ancestors().skip(1).any(|above| to_replace.contains(above)) {
            replace(&scratch.path().join(path), &work_directory.join(path))?;
        }
    }
    Ok(())
}

/// Runs a command line with tar in the machine, and returns a file with its output.
fn run_tar(
    guest: &RunningMachines<'_>,
    line: String,
    stdin: Option<File>,
    work_directory: &Path,
) -> Result<File> {
    let stderr = Some(temporary_file(work_directory)?);
    let streams =
        GuestStreams { stdin, stdout: temporary_file(work_directory)?, stderr, is_terminal: false };
    let status = streams::run(guest, line, &streams)?;
    let GuestStreams { mut stdout, stderr, .. } = streams;
    if status != 0 {
        let mut messages = Vec::new();
        if let Some(mut stderr) = stderr {
            let _ = stderr.rewind().and_then(|()| stderr.take(1 << 20).read_to_end(&mut messages));
        }
        return Err(Error::failure(format!("tar has failed:{}", log_tail(&messages))));
    }
    stdout.rewind().context("read a temporary file")?;
    Ok(stdout)
}

fn unpack(archive: File, top: &Path) -> Result<()> {
    let inside = |path: &Path| {
        if path
            .components()
            .any(|component| !matches!(component, Component::Normal(_) | Component::CurDir))
        {
            return Err(Error::failure(format!(
                "{} is outside the work directory",
                path.display()
            )));
        }
        let relative: PathBuf =
            path.components().filter(|component| *component != Component::CurDir).collect();
        create_parents(top, &relative).map(|()| top.join(relative))
    };
    for entry in tar::Archive::new(archive).entries().context("read an archive")? {
        let mut entry = entry.context("read an archive")?;
        let name = entry.path().context("read an archive")?.into_owned();
        let link = entry.link_name().context("read an archive")?.unwrap_or_default().into_owned();
        let header = entry.header().clone();
        let target = inside(&name)?;
        if target.symlink_metadata().is_ok() {
            // The archive lists a file twice if one output lies inside another.
            continue;
        }
        match header.entry_type() {
            EntryType::Directory => files::create_directory(&target)?,
            EntryType::Symlink => symlink(link, &target).path_context("create", &name)?,
            EntryType::Link => {
                fs::hard_link(inside(&link)?, &target).path_context("create", &name)?;
            }
            EntryType::Regular => {
                let mut write = || {
                    let mut file = File::create_new(&target)?;
                    io::copy(&mut entry, &mut file)?;
                    let time =
                        SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(header.mtime()?));
                    file.set_modified(time.unwrap_or(SystemTime::UNIX_EPOCH))?;
                    header.mode()
                };
                let mode = write().path_context("create", &name)?;
                files::set_mode(&target, mode & 0o777 | 0o600)?;
            }
            _ => return Err(Error::failure(format!("{} is a pipe or a device", name.display()))),
        }
    }
    Ok(())
}

/// Moves `from` to `to`, or removes `to` if there is no `from`. A file that has not changed is left alone, because
/// that is how the module `outputs` recognises an input which the command has not touched.
fn replace(from: &Path, to: &Path) -> Result<()> {
    if is_directory(from) && is_directory(to) {
        let mut names = BTreeSet::new();
        for directory in [from, to] {
            names.extend(
                fs::read_dir(directory)
                    .path_context("read", directory)?
                    .flatten()
                    .map(|entry| entry.file_name()),
            );
        }
        for name in names {
            replace(&from.join(&name), &to.join(&name))?;
        }
        return Ok(());
    }
    let Ok(new) = from.symlink_metadata() else { return files::remove(to) };
    if let Ok(old) = to.symlink_metadata()
        && (old.mode(), old.len()) == (new.mode(), new.len())
    {
        let is_same = if new.is_symlink() {
            from.read_link().ok() == to.read_link().ok()
        } else {
            old.mtime() == new.mtime() && files::digest(from)? == files::digest(to)?
        };
        if is_same {
            return Ok(());
        }
    }
    files::remove(to)?;
    fs::rename(from, to).path_context("create", to)
}

fn is_directory(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}

/// Returns a directory for temporary files that is on the same file system as the work directory.
fn scratch_parent(work_directory: &Path) -> &Path {
    work_directory.parent().unwrap_or(work_directory)
}

fn temporary_file(work_directory: &Path) -> Result<File> {
    tempfile::tempfile_in(scratch_parent(work_directory)).context("create a temporary file")
}
