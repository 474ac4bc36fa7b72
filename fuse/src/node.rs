//! The types in which a view describes its nodes (files, directories and symlinks). The FUSE and
//! virtio-fs transports each convert these types to their own.
//!
//! A *view* is a read-only file system that shows a chosen set of store objects.

use std::time::Duration;

use rustix::fs::FileType;
use rustix::io::Errno;

/// The number that identifies a node in FUSE requests. It is also the node's inode number.
pub(crate) type NodeId = u64;

/// The result of a FUSE request. The kernel receives only an error number.
pub(crate) type FuseResult<T> = Result<T, Errno>;

/// The ID of a file system's top directory, which the FUSE protocol fixes.
pub(crate) const TOP_ID: NodeId = 1;

/// The validity period of anything that never changes. FUSE cannot say "forever", so it is 136
/// years.
pub(crate) const FOREVER: Duration = Duration::from_secs(u32::MAX as u64);

/// The atime, mtime and ctime of every node, in seconds since the epoch.
pub(crate) const TIMESTAMP: u64 = 1;

pub(crate) const BLOCK_SIZE: u32 = 4096;
pub(crate) const MAX_NAME_LENGTH: u32 = 255;

/// What `stat` reports about a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NodeAttributes {
    pub(crate) id: NodeId,
    pub(crate) kind: FileType,
    /// The permission, setuid, setgid and sticky bits.
    pub(crate) mode: u16,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) size: u64,
    pub(crate) link_count: u32,
}

/// The result of looking up a name in a directory.
#[derive(Debug)]
pub(crate) struct LookupResult {
    /// The node, or `None` if the name does not exist.
    pub(crate) found: Option<NodeAttributes>,
    /// How long the kernel may cache this result, even if the name does not exist.
    pub(crate) valid_for: Duration,
}

/// One entry of a directory listing.
pub(crate) struct DirectoryEntry<'a> {
    pub(crate) name: &'a [u8],
    pub(crate) id: NodeId,
    pub(crate) kind: FileType,
    /// The attributes, if they are already in memory and the kernel may cache them forever.
    pub(crate) attributes: Option<NodeAttributes>,
    /// The offset from which the listing continues after this entry.
    pub(crate) next_offset: u64,
}

impl NodeAttributes {
    /// Returns the attributes of a directory that is not part of any object, such as the file
    /// system's top directory.
    pub(crate) fn synthetic_directory(id: NodeId) -> Self {
        // A link count of 1 tells programs such as `find` that the number of subdirectories is
        // unknown.
        Self { id, kind: FileType::Directory, mode: 0o555, uid: 0, gid: 0, size: 0, link_count: 1 }
    }

    /// Returns `st_blocks`, which counts 512-byte units. With a smaller number, `cp` and `tar`
    /// would take the file to be sparse, and search it for holes.
    pub(crate) fn blocks(&self) -> u64 {
        self.size.div_ceil(512)
    }
}
