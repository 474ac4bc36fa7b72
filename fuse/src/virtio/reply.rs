//! Encodes a view's lookups, attributes and directory listings in the FUSE wire format, for a
//! virtual machine (the *guest*).
//!
//! A *view* is a read-only file system that shows a chosen set of store objects.

use fuse_backend_rs::abi::fuse_abi::{Attr, Dirent, EntryOut};
use vm_memory::ByteValued;

use crate::FileSystemView;
use crate::node::{
    BLOCK_SIZE, FOREVER, FuseResult, LookupResult, NodeAttributes, NodeId, TIMESTAMP,
};

/// The limit on the size of one reply with a listing. Linux 6.12 asks for one page at a time, and
/// later kernels ask for more.
const MAX_LISTING_SIZE: u32 = 128 << 10;

/// Each entry of a listing starts at a multiple of this many bytes.
const ENTRY_ALIGNMENT: usize = 8;

/// Encodes the reply to a LOOKUP. A name that does not exist is sent as an entry with the node ID
/// 0, because the kernel may cache that, whereas it does not cache ENOENT.
pub(super) fn encode_lookup(LookupResult { found, valid_for }: &LookupResult) -> EntryOut {
    EntryOut {
        nodeid: found.map_or(0, |attributes| attributes.id),
        entry_valid: valid_for.as_secs(),
        attr_valid: FOREVER.as_secs(),
        attr: found.as_ref().map(encode_attributes).unwrap_or_default(),
        ..EntryOut::default()
    }
}

pub(super) fn encode_attributes(attributes: &NodeAttributes) -> Attr {
    Attr {
        ino: attributes.id,
        size: attributes.size,
        blocks: attributes.blocks(),
        atime: TIMESTAMP,
        mtime: TIMESTAMP,
        ctime: TIMESTAMP,
        mode: attributes.kind.as_raw_mode() | u32::from(attributes.mode),
        nlink: attributes.link_count,
        uid: attributes.uid,
        gid: attributes.gid,
        blksize: BLOCK_SIZE,
        ..Attr::default()
    }
}

/// Encodes as many entries of a directory, from `offset` on, as fit in `size` bytes.
///
/// For READDIRPLUS, each entry is preceded by the reply to a LOOKUP. There the node ID 0 means that
/// the entry's attributes are not included.
pub(super) fn encode_listing(
    view: &FileSystemView,
    directory: NodeId,
    offset: u64,
    size: u32,
    is_readdirplus: bool,
) -> FuseResult<Vec<u8>> {
    let size = size.min(MAX_LISTING_SIZE) as usize;
    let mut reply = Vec::new();
    view.list(directory, offset, |entry| {
        let start = reply.len();
        if is_readdirplus {
            let lookup = LookupResult { found: entry.attributes, valid_for: FOREVER };
            reply.extend(encode_lookup(&lookup).as_slice());
        }
        let header = Dirent {
            ino: entry.id,
            off: entry.next_offset,
            namelen: entry.name.len() as u32,
            // `d_type` is the file type field of the mode, shifted down.
            type_: entry.kind.as_raw_mode() >> 12,
        };
        reply.extend(header.as_slice());
        reply.extend(entry.name);
        reply.resize(reply.len().next_multiple_of(ENTRY_ALIGNMENT), 0);
        let fits = reply.len() <= size;
        if !fits {
            reply.truncate(start);
        }
        fits
    })?;
    // The guest's kernel has been told not to send OPENDIR. It then caches every listing, and uses
    // its cache once an empty reply has marked the end (see `fuse_readdir_uncached`). A reply that
    // is too short for an entry also ends the listing for the reader, but leaves the cache
    // incomplete, so the next reader asks again. A directory whose listing can change is therefore
    // ended with such a short reply.
    if reply.is_empty() && view.is_listing_mutable(directory) {
        reply.resize(ENTRY_ALIGNMENT, 0);
    }
    Ok(reply)
}
