//! What a view says about its nodes, in terms that belong to neither transport.

use std::time::Duration;

use rustix::fs::FileType;
use rustix::io::Errno;

/// A node's ID in requests, and also its inode number.
pub(crate) type NodeId = u64;

/// An answer, or the error number that the kernel gets.
pub(crate) type Answer<T> = Result<T, Errno>;

/// FUSE fixes the ID of the top folder.
pub(crate) const TOP: NodeId = 1;

/// FUSE has no way to say "never expires"; this is 136 years.
pub(crate) const FOR_EVER: Duration = Duration::from_secs(u32::MAX as u64);

/// Every time of every node, in seconds since 1970.
pub(crate) const TIME: u64 = 1;

pub(crate) const BLOCK_SIZE: u32 = 4096;
pub(crate) const MAX_NAME: u32 = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Status {
    pub(crate) id: NodeId,
    pub(crate) kind: FileType,
    /// Permission, setuid, setgid and sticky bits.
    pub(crate) mode: u16,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) size: u64,
    pub(crate) links: u32,
}

/// What a name leads to, and for how long the kernel may remember that.
#[derive(Debug)]
pub(crate) struct Lookup {
    pub(crate) found: Option<Status>,
    pub(crate) valid: Duration,
}

/// One entry of a folder's listing.
pub(crate) struct Listed<'a> {
    pub(crate) name: &'a [u8],
    pub(crate) id: NodeId,
    pub(crate) kind: FileType,
    /// Given where it holds for ever and costs nothing to find.
    pub(crate) status: Option<Status>,
    /// The offset at which the listing goes on after this entry.
    pub(crate) next: u64,
}

impl Status {
    /// A folder that is part of no object. A link count of 1 tells `find` and its like that the
    /// number of subfolders is unknown.
    pub(crate) fn folder(id: NodeId) -> Self {
        Self { id, kind: FileType::Directory, mode: 0o555, uid: 0, gid: 0, size: 0, links: 1 }
    }

    /// In the 512-byte units of `st_blocks`. With fewer, `cp` and `tar` would search for holes.
    pub(crate) fn blocks(&self) -> u64 {
        self.size.div_ceil(512)
    }
}
