//! File operations that the store and its users share.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

use crate::{Context, Result};

/// Replaces `path` so that it holds the old bytes or the new ones, whatever happens.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let write = || -> io::Result<()> {
        let mut builder = tempfile::Builder::new();
        let mut file = builder.permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    write().at("write", path)?;
    sync(folder)
}

/// Points `link` at `target` in one step, unless it does so already.
pub(crate) fn replace_link(link: &Path, target: &Path) -> Result<()> {
    if fs::read_link(link).is_ok_and(|old| old == target) {
        return Ok(());
    }
    let make = |path: &Path| std::os::unix::fs::symlink(target, path);
    let temporary = tempfile::Builder::new().make_in(link.parent().unwrap_or(link), make);
    temporary.at("create", link)?.persist(link).at("create", link)
}

/// Reads a file that need not exist.
pub fn read_optional(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some).at("read", path),
    }
}

pub fn create_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).at("create", path)
}

pub fn set_mode(path: &Path, mode: u32) -> Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode)).at("change the mode of", path)
}

/// Gives a file, folder or link the time of everything in the store: one second past the epoch.
pub fn set_store_time(path: &Path) -> Result<()> {
    let time = Timespec { tv_sec: 1, tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).at("set the time of", path)
}

/// Removes whatever is at `path`, read-only folders included.
pub fn remove(path: &Path) -> Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path).or_else(|_| {
            grant_access(path, false)?;
            fs::remove_dir_all(path).at("remove", path)
        }),
        _ => fs::remove_file(path).at("remove", path),
    }
}

/// Lets the owner into every folder under `top` and, with `files`, read and write every file.
/// A file's mode belongs to its inode, so `files` is only for trees that share none.
pub(crate) fn grant_access(top: &Path, files: bool) -> Result<()> {
    let mut pending = vec![top.to_owned()];
    while let Some(path) = pending.pop() {
        let metadata = fs::symlink_metadata(&path).at("read", &path)?;
        let mode = metadata.permissions().mode();
        if metadata.is_dir() {
            set_mode(&path, 0o700)?;
            for entry in fs::read_dir(&path).at("read", &path)? {
                pending.push(entry.at("read", &path)?.path());
            }
        } else if files && metadata.is_file() && mode & 0o600 != 0o600 {
            set_mode(&path, mode & 0o100 | 0o600)?;
        }
    }
    Ok(())
}

/// Waits for an exclusive lock, which lasts until the file is dropped or the process dies.
pub fn lock(path: &Path) -> Result<File> {
    let file = File::options().create(true).append(true).open(path).at("open", path)?;
    file.lock().at("lock", path)?;
    Ok(file)
}

pub(crate) fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).at("sync", path)
}

/// Makes everything on the file system of `path` durable.
pub fn sync_file_system(path: &Path) -> Result<()> {
    rustix::fs::syncfs(File::open(path).at("open", path)?).at("sync", path)
}

/// Streams a file, in memory that does not grow with its size.
pub(crate) fn read_chunks(path: &Path, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mut file = File::open(path).at("read", path)?;
    let size = file.metadata().at("read", path)?.len();
    let mut buffer = vec![0; size.clamp(512, 256 << 10) as usize];
    loop {
        match file.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(length) => each(&buffer[..length])?,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error).at("read", path),
        }
    }
}
