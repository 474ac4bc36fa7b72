//! Answers the host kernel's FUSE requests from a view.
//!
//! What is left out here answers ENOSYS, after which the kernel stops asking. The mount is
//! read-only, so requests to change anything never get this far.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::time::{Duration, UNIX_EPOCH};

use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyDirectory, ReplyEntry,
    ReplyOpen, ReplyStatfs, ReplyXattr, Request,
};

use crate::View;
use crate::node::{Answer, BLOCK_SIZE, FOR_EVER, Lookup, MAX_NAME, Status, TIME};

pub(super) struct Adapter(pub(super) View);

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Without these, lookups in one folder wait for each other, and every walk through a link
        // costs a READLINK.
        let wanted = InitFlags::FUSE_PARALLEL_DIROPS | InitFlags::FUSE_CACHE_SYMLINKS;
        _ = config.add_capabilities(wanted & config.capabilities());
        Ok(())
    }

    fn lookup(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match self.0.lookup(folder.0, name.as_bytes()) {
            Ok(Lookup { found, valid }) => {
                // An entry with the ID 0 is a miss that the kernel may remember.
                let status = found.unwrap_or(Status::folder(0));
                reply.entry_with_ttls(&FOR_EVER, &valid, &attributes(&status), Generation(0));
            }
            Err(error) => reply.error(errno(error)),
        }
    }

    fn getattr(&self, _: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.0.status(node.0) {
            Ok(status) => reply.attr(&FOR_EVER, &attributes(&status)),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn readlink(&self, _: &Request, node: INodeNo, reply: ReplyData) {
        reply_data(reply, self.0.link_target(node.0));
    }

    /// After one ENOSYS the kernel opens files by itself, and keeps their page cache.
    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    fn read(
        &self,
        _: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let mut bytes = Vec::new();
        let read = self.0.read(node.0, offset, size, |file, count| {
            bytes = vec![0; count];
            file.read_exact_at(&mut bytes, offset)
        });
        reply_data(reply, read.map(|()| bytes));
    }

    /// ENOSYS here would make the kernel cache every listing, also the store's.
    fn opendir(&self, _: &Request, folder: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let cached = FopenFlags::FOPEN_CACHE_DIR | FopenFlags::FOPEN_KEEP_CACHE;
        let flags = if self.0.grows(folder.0) { FopenFlags::empty() } else { cached };
        reply.opened(FileHandle(0), flags);
    }

    fn readdir(
        &self,
        _: &Request,
        folder: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let listed = self.0.list(folder.0, offset, |entry| {
            let name = OsStr::from_bytes(entry.name);
            !reply.add(INodeNo(entry.id), entry.next, file_type(entry.kind), name)
        });
        match listed {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        reply.statfs(0, 0, 0, 0, 0, BLOCK_SIZE, MAX_NAME, BLOCK_SIZE);
    }

    fn getxattr(&self, _: &Request, node: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        reply_xattr(reply, room, self.0.xattr(node.0, name.as_bytes()));
    }

    fn listxattr(&self, _: &Request, node: INodeNo, room: u32, reply: ReplyXattr) {
        reply_xattr(reply, room, self.0.xattr_names(node.0));
    }
}

fn reply_data(reply: ReplyData, answer: Answer<Vec<u8>>) {
    match answer {
        Ok(bytes) => reply.data(&bytes),
        Err(error) => reply.error(errno(error)),
    }
}

/// With no room, the caller asks how much it needs.
fn reply_xattr(reply: ReplyXattr, room: u32, answer: Answer<Vec<u8>>) {
    match answer {
        Ok(value) if room == 0 => reply.size(value.len() as u32),
        Ok(value) if value.len() > room as usize => reply.error(Errno::ERANGE),
        Ok(value) => reply.data(&value),
        Err(error) => reply.error(errno(error)),
    }
}

fn errno(error: rustix::io::Errno) -> Errno {
    Errno::from_i32(error.raw_os_error())
}

fn file_type(kind: rustix::fs::FileType) -> FileType {
    match kind {
        rustix::fs::FileType::Directory => FileType::Directory,
        rustix::fs::FileType::Symlink => FileType::Symlink,
        _ => FileType::RegularFile,
    }
}

fn attributes(status: &Status) -> FileAttr {
    let time = UNIX_EPOCH + Duration::from_secs(TIME);
    FileAttr {
        ino: INodeNo(status.id),
        size: status.size,
        blocks: status.blocks(),
        atime: time,
        mtime: time,
        ctime: time,
        crtime: time,
        kind: file_type(status.kind),
        perm: status.mode,
        nlink: status.links,
        uid: status.uid,
        gid: status.gid,
        rdev: 0,
        blksize: BLOCK_SIZE,
        flags: 0,
    }
}
