//! File operations that the store and its users share.

mod removal;
mod short;
mod sparse;

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

pub use self::removal::remove;
pub use self::short::Short;
pub(crate) use self::sparse::SparseWriter;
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
    write().path_context("write", path)?;
    sync(folder)
}

/// Points `link` at `target` in one step. Says whether that was a change.
pub(crate) fn replace_link(link: &Path, target: &Path) -> Result<bool> {
    if fs::read_link(link).is_ok_and(|old| old == target) {
        return Ok(false);
    }
    let make = |path: &Path| std::os::unix::fs::symlink(target, path);
    let temporary = tempfile::Builder::new().make_in(link.parent().unwrap_or(link), make);
    temporary
        .path_context("create", link)?
        .persist(link)
        .map(|()| true)
        .path_context("create", link)
}

/// Reads a file that need not exist.
pub fn read_optional(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some).path_context("read", path),
    }
}

/// Returns the names in a directory, in no particular order. A missing directory counts as empty.
pub(crate) fn list_directory(path: &Path) -> Result<Vec<std::ffi::OsString>> {
    let entries = match fs::read_dir(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.path_context("read", path)?,
    };
    entries.map(|entry| Ok(entry.path_context("read", path)?.file_name())).collect()
}

pub fn create_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).path_context("create", path)
}

/// Creates a folder that only its owner may enter. A folder that exists keeps its mode.
pub fn create_private_folder(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), create_folder)?;
    match fs::DirBuilder::new().mode(0o700).create(path) {
        Err(_) if path.is_dir() => Ok(()),
        created => created.path_context("create", path),
    }
}

/// Durably creates a file that only its owner may read. If the file exists, it is left as it is.
pub fn create_private_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let folder = std::path::absolute(path).path_context("create", path)?.with_file_name(".");
    let write = || {
        let mut pending = tempfile::NamedTempFile::new_in(&folder)?;
        pending.write_all(bytes)?;
        pending.as_file().sync_all()?;
        pending.persist_noclobber(path).map(drop).map_err(|refusal| refusal.error)
    };
    match write() {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        // The whole error would name the temporary file.
        written => written
            .map_err(|error| std::io::Error::from(error.kind()))
            .path_context("create", path)?,
    }
    // The folders above the file may be new too.
    sync_file_system(&folder)
}

pub fn set_mode(path: &Path, mode: u32) -> Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode)).path_context("change the mode of", path)
}

/// Gives a file, folder or link the time of everything in the store: one second past the epoch.
pub fn set_store_time(path: &Path) -> Result<()> {
    let time = Timespec { tv_sec: 1, tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)
        .path_context("set the time of", path)
}

/// Gives a file the present time, and says whether that could be done.
pub(crate) fn touch(path: &Path) -> bool {
    let now = Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_NOW };
    let times = Timestamps { last_access: now, last_modification: now };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::empty()).is_ok()
}

/// Whether there is anything at `path`, a dangling link included.
pub(crate) fn exists(path: &Path) -> Result<bool> {
    match rustix::fs::lstat(path) {
        Err(rustix::io::Errno::NOENT) => Ok(false),
        status => status.map(|_| true).path_context("read", path),
    }
}

/// The inode of whatever is at `path`. No link is followed.
pub(crate) fn inode(path: &Path) -> Option<u64> {
    path.symlink_metadata().ok().map(|it| it.ino())
}

/// Waits for an exclusive lock, which lasts until the file is dropped or the process dies.
pub fn lock(path: &Path) -> Result<File> {
    let file = File::options().create(true).append(true).open(path).path_context("open", path)?;
    file.lock().path_context("lock", path)?;
    Ok(file)
}

pub(crate) fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).path_context("sync", path)
}

/// Like [`sync`] for each, but the disk gets all their bytes before any is waited for.
pub(crate) fn sync_all(paths: &[Short]) -> Result<()> {
    let started = paths.iter().map(|path| {
        let file = File::open(&**path).path_context("sync", path)?;
        start_writing(&file);
        Ok(file)
    });
    let files: Vec<_> = started.collect::<Result<_>>()?;
    files.iter().zip(paths).try_for_each(|(file, path)| file.sync_all().path_context("sync", path))
}

/// Creates a file that a later sync is to find on the disk already, if it is large.
pub(crate) fn write_ahead(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = File::create_new(path).path_context("create", path)?;
    file.write_all(bytes).path_context("write", path)?;
    if bytes.len() >= 64 << 10 {
        start_writing(&file);
    }
    Ok(())
}

/// Has the kernel begin to write a file out, so that a later sync has less to wait for.
fn start_writing(file: &File) {
    // SAFETY: takes only numbers. If it fails, the sync does all the work.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

/// Makes everything on the file system of `path` durable.
pub fn sync_file_system(path: &Path) -> Result<()> {
    rustix::fs::syncfs(File::open(path).path_context("open", path)?).path_context("sync", path)
}

/// The BLAKE3 hash of a file's bytes.
pub fn digest(path: &Path) -> Result<crate::Digest> {
    let mut hasher = blake3::Hasher::new();
    read_chunks(path, |chunk| Ok(_ = hasher.update(chunk))).map(|()| hasher.finalize().into())
}

/// Streams a file, in memory that does not grow with its size.
pub(crate) fn read_chunks(path: &Path, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    // What was a file a moment ago may be a pipe by now, which would keep us waiting.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let mut file = file.path_context("read", path)?;
    let size = file.metadata().path_context("read", path)?.len();
    let mut buffer = vec![0; size.clamp(512, 256 << 10) as usize];
    loop {
        match file.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(length) => each(&buffer[..length])?,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error).path_context("read", path),
        }
    }
}
