//! Removes a directory tree, like `rm -rf`.
//!
//! Unlike `fs::remove_dir_all`, this also removes read-only directories, such as those of store
//! objects. It works at any depth, because it does not recurse, and keeps no directory open other
//! than the current one: it returns to a parent through `..`.

use std::ffi::{CStr, CString};
use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, fstat, openat, unlinkat};
use rustix::io::Errno;

use crate::{Context, Result};

/// A directory whose files have been removed, but whose subdirectories have not.
struct PendingDirectory {
    name: CString,
    inode: u64,
    subdirectories: Vec<CString>,
}

/// Removes whatever is at `path`, without following symlinks. A missing path is not an error.
pub fn remove(path: &Path) -> Result<()> {
    match remove_existing(path) {
        Err(error) if error.kind() == ErrorKind::NotFound && path.symlink_metadata().is_err() => {
            Ok(())
        }
        result => result.path_context("remove", path),
    }
}

fn remove_existing(path: &Path) -> io::Result<()> {
    if !fs::symlink_metadata(path)?.is_dir() {
        return fs::remove_file(path);
    }
    remove_contents(path)?;
    fs::remove_dir(path)
}

fn remove_contents(top: &Path) -> io::Result<()> {
    let (mut current, directory) = remove_files_in(CWD, CString::new(top.as_os_str().as_bytes())?)?;
    // The directories from `top` down to `current`.
    let mut stack = vec![directory];
    while let Some(mut directory) = stack.pop() {
        if let Some(name) = directory.subdirectories.pop() {
            let (descriptor, subdirectory) = remove_files_in(current.as_fd(), name)?;
            stack.extend([directory, subdirectory]);
            current = descriptor;
        } else if let Some(parent) = stack.last() {
            current = open_directory(current.as_fd(), c"..")?;
            if fstat(&current)?.st_ino != parent.inode {
                return Err(io::Error::other("a subdirectory was moved during the removal"));
            }
            unlinkat(&current, &directory.name, AtFlags::REMOVEDIR)?;
        }
    }
    Ok(())
}

/// Opens the directory `name`, makes it writable, and removes everything in it except
/// subdirectories.
fn remove_files_in(
    parent: BorrowedFd<'_>,
    name: CString,
) -> io::Result<(OwnedFd, PendingDirectory)> {
    let directory = match open_directory(parent, &name) {
        Err(Errno::ACCESS) => {
            rustix::fs::chmodat(parent, &name, Mode::RWXU, AtFlags::empty())?;
            open_directory(parent, &name)?
        }
        result => result?,
    };
    let status = fstat(&directory)?;
    if status.st_mode & 0o700 != 0o700 {
        rustix::fs::fchmod(&directory, Mode::RWXU)?;
    }
    let mut subdirectories = Vec::new();
    for entry in Dir::read_from(&directory)?.collect::<Result<Vec<_>, _>>()? {
        let child = entry.file_name();
        if child == c"." || child == c".." {
            continue;
        }
        if entry.file_type() == FileType::Directory {
            subdirectories.push(child.to_owned());
            continue;
        }
        match unlinkat(&directory, child, AtFlags::empty()) {
            // Some file systems do not report the types of entries.
            Err(Errno::ISDIR) => subdirectories.push(child.to_owned()),
            Err(Errno::NOENT) => {}
            result => result?,
        }
    }
    Ok((directory, PendingDirectory { name, inode: status.st_ino, subdirectories }))
}

fn open_directory(parent: BorrowedFd<'_>, name: &CStr) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat(parent, name, flags, Mode::empty())
}
