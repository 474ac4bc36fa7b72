//! Answers the host kernel's FUSE requests from a view, through the `fuser` crate. A *view* is a
//! read-only file system that shows a chosen set of store objects.
//!
//! A request that is not implemented here gets ENOSYS, after which the kernel stops sending it. The
//! mount is read-only, so the kernel never sends a request that would change anything.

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

use crate::FileSystemView;
use crate::node::{
    BLOCK_SIZE, FOREVER, FuseResult, LookupResult, MAX_NAME_LENGTH, NodeAttributes, TIMESTAMP,
};

/// Implements `fuser`'s file system trait for a view.
pub(super) struct FuseAdapter(pub(super) FileSystemView);

impl Filesystem for FuseAdapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Without these flags, lookups in one directory are serialised, and every path resolution
        // through a symlink costs a READLINK.
        let wanted = InitFlags::FUSE_PARALLEL_DIROPS | InitFlags::FUSE_CACHE_SYMLINKS;
        let _ = config.add_capabilities(wanted & config.capabilities());
        Ok(())
    }

    fn lookup(&self, _: &Request, directory: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match self.0.lookup(directory.0, name.as_bytes()) {
            Ok(LookupResult { found, valid_for }) => {
                // A name that does not exist is sent as an entry with the node ID 0, which the
                // kernel may cache.
                let attributes = found.unwrap_or(NodeAttributes::synthetic_directory(0));
                reply.entry_with_ttls(&FOREVER, &valid_for, &file_attr(&attributes), Generation(0));
            }
            Err(error) => reply.error(errno(error)),
        }
    }

    fn getattr(&self, _: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.0.attributes(node.0) {
            Ok(attributes) => reply.attr(&FOREVER, &file_attr(&attributes)),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn readlink(&self, _: &Request, node: INodeNo, reply: ReplyData) {
        reply_data(reply, self.0.link_target(node.0));
    }

    /// After one ENOSYS, the kernel stops sending OPEN, and keeps each file's page cache between
    /// opens.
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
        let result = self.0.read(node.0, offset, size, |file, count| {
            bytes = vec![0; count];
            file.read_exact_at(&mut bytes, offset)
        });
        reply_data(reply, result.map(|()| bytes));
    }

    /// OPENDIR is answered, unlike OPEN. After an ENOSYS the kernel would cache every listing,
    /// including that of the directory of store objects, which can change.
    fn opendir(&self, _: &Request, directory: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let cached = FopenFlags::FOPEN_CACHE_DIR | FopenFlags::FOPEN_KEEP_CACHE;
        let flags =
            if self.0.is_listing_mutable(directory.0) { FopenFlags::empty() } else { cached };
        reply.opened(FileHandle(0), flags);
    }

    fn readdir(
        &self,
        _: &Request,
        directory: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let result = self.0.list(directory.0, offset, |entry| {
            let name = OsStr::from_bytes(entry.name);
            let is_full =
                reply.add(INodeNo(entry.id), entry.next_offset, file_type(entry.kind), name);
            !is_full
        });
        match result {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        reply.statfs(0, 0, 0, 0, 0, BLOCK_SIZE, MAX_NAME_LENGTH, BLOCK_SIZE);
    }

    fn getxattr(
        &self,
        _: &Request,
        node: INodeNo,
        name: &OsStr,
        buffer_size: u32,
        reply: ReplyXattr,
    ) {
        reply_xattr(reply, buffer_size, self.0.xattr(node.0, name.as_bytes()));
    }

    fn listxattr(&self, _: &Request, node: INodeNo, buffer_size: u32, reply: ReplyXattr) {
        reply_xattr(reply, buffer_size, self.0.xattr_names(node.0));
    }
}

fn reply_data(reply: ReplyData, result: FuseResult<Vec<u8>>) {
    match result {
        Ok(bytes) => reply.data(&bytes),
        Err(error) => reply.error(errno(error)),
    }
}

/// Replies to GETXATTR or LISTXATTR. A `buffer_size` of 0 asks only for the size of the value.
fn reply_xattr(reply: ReplyXattr, buffer_size: u32, result: FuseResult<Vec<u8>>) {
    match result {
        Ok(value) if buffer_size == 0 => reply.size(value.len() as u32),
        Ok(value) if value.len() > buffer_size as usize => reply.error(Errno::ERANGE),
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

fn file_attr(attributes: &NodeAttributes) -> FileAttr {
    let time = UNIX_EPOCH + Duration::from_secs(TIMESTAMP);
    FileAttr {
        ino: INodeNo(attributes.id),
        size: attributes.size,
        blocks: attributes.blocks(),
        atime: time,
        mtime: time,
        ctime: time,
        crtime: time,
        kind: file_type(attributes.kind),
        perm: attributes.mode,
        nlink: attributes.link_count,
        uid: attributes.uid,
        gid: attributes.gid,
        rdev: 0,
        blksize: BLOCK_SIZE,
        flags: 0,
    }
}
