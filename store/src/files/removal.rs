//! Removes a tree of any depth and with any modes, with two descriptors and no recursion.

use std::ffi::{CStr, CString};
use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, fstat, openat, unlinkat};
use rustix::io::Errno;

use crate::{Context, Result};

/// A folder that is being emptied.
struct Level {
    name: CString,
    inode: u64,
    folders: Vec<CString>,
}

/// Removes whatever is at `path`. No link is followed.
pub fn remove(path: &Path) -> Result<()> {
    match fs::symlink_metadata(path) {
        Ok(metadata) if metadata.is_dir() => empty(path).and_then(|()| fs::remove_dir(path)),
        Ok(_) => fs::remove_file(path),
        Err(error) => Err(error),
    }
    .or_else(|error| match error.kind() {
        ErrorKind::NotFound if path.symlink_metadata().is_err() => Ok(()),
        _ => Err(error),
    })
    .path_context("remove", path)
}

fn empty(top: &Path) -> io::Result<()> {
    let (mut current, level) = enter(CWD, CString::new(top.as_os_str().as_bytes())?)?;
    let mut levels = vec![level];
    while let Some(mut level) = levels.pop() {
        if let Some(name) = level.folders.pop() {
            let (inner, next) = enter(current.as_fd(), name)?;
            levels.extend([level, next]);
            current = inner;
        } else if let Some(above) = levels.last() {
            current = open(current.as_fd(), c"..")?;
            if fstat(&current)?.st_ino != above.inode {
                return Err(io::Error::other("a folder in it was moved meanwhile"));
            }
            unlinkat(&current, &level.name, AtFlags::REMOVEDIR)?;
        }
    }
    Ok(())
}

/// Opens a folder, and removes all from it but folders.
fn enter(parent: BorrowedFd<'_>, name: CString) -> io::Result<(OwnedFd, Level)> {
    let folder = open(parent, &name).or_else(|error| match error {
        Errno::ACCESS => rustix::fs::chmodat(parent, &name, Mode::RWXU, AtFlags::empty())
            .and_then(|()| open(parent, &name)),
        error => Err(error),
    })?;
    let status = fstat(&folder)?;
    if status.st_mode & 0o700 != 0o700 {
        rustix::fs::fchmod(&folder, Mode::RWXU)?;
    }
    let mut folders = Vec::new();
    for entry in Dir::read_from(&folder)?.collect::<Result<Vec<_>, _>>()? {
        let name = entry.file_name();
        let removed = match entry.file_type() {
            _ if name == c"." || name == c".." => continue,
            FileType::Directory => Err(Errno::ISDIR),
            _ => unlinkat(&folder, name, AtFlags::empty()),
        };
        match removed {
            Err(Errno::ISDIR) => folders.push(name.to_owned()),
            Err(Errno::NOENT) => {}
            removed => removed?,
        }
    }
    Ok((folder, Level { name, inode: status.st_ino, folders }))
}

fn open(parent: BorrowedFd<'_>, name: &CStr) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat(parent, name, flags, Mode::empty())
}
