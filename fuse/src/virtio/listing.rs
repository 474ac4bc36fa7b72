//! Encodes a part of a folder's listing for a guest.

use fuse_backend_rs::abi::fuse_abi::Dirent;
use vm_memory::ByteValued;

use super::request::entry;
use crate::View;
use crate::node::{Answer, FOR_EVER, Lookup, NodeId};

/// Linux 6.12 asks for one page at a time; later kernels ask for more.
const MAX_SIZE: u32 = 128 << 10;

/// Entries start at multiples of this.
const ALIGNMENT: usize = 8;

/// As many entries from `offset` on as fit in `size` bytes. With `plus`, each has a lookup's reply
/// before it, in which the ID 0 means that no status is given.
pub(super) fn encode(
    view: &View,
    folder: NodeId,
    offset: u64,
    size: u32,
    plus: bool,
) -> Answer<Vec<u8>> {
    let size = size.min(MAX_SIZE) as usize;
    let mut reply = Vec::new();
    view.list(folder, offset, |listed| {
        let start = reply.len();
        if plus {
            reply.extend(entry(&Lookup { found: listed.status, valid: FOR_EVER }).as_slice());
        }
        // `d_type` is the mode's type field, shifted down.
        let (namelen, type_) = (listed.name.len() as u32, listed.kind.as_raw_mode() >> 12);
        reply.extend(Dirent { ino: listed.id, off: listed.next, namelen, type_ }.as_slice());
        reply.extend(listed.name);
        reply.resize(reply.len().next_multiple_of(ALIGNMENT), 0);
        let fits = reply.len() <= size;
        if !fits {
            reply.truncate(start);
        }
        fits
    })?;
    // A kernel that skips OPENDIR caches every listing, and uses the cache once an empty reply has
    // marked its end (`fuse_readdir_uncached`). A reply too short to hold an entry also ends the
    // listing for the reader, but leaves the cache unfinished, so the next reader asks us again.
    if reply.is_empty() && view.grows(folder) {
        reply.resize(ALIGNMENT, 0);
    }
    Ok(reply)
}
