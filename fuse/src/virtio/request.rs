//! Answers one FUSE request from a guest.
//!
//! Message layouts and buffers come from `fuse-backend-rs`, but not its `Server`: that allocates
//! what the guest asks for in an `ioctl`, and cannot end a listing as `listing` must. Here no
//! allocation is sized by a number in the request.

use std::fs::File;
use std::io::{self, Read, Write};

use fuse_backend_rs::abi::fuse_abi::{
    Attr, AttrOut, EntryOut, FsOptions, GetxattrIn, GetxattrOut, InHeader, InitIn, InitOut,
    KERNEL_MINOR_VERSION, KERNEL_VERSION, Kstatfs, Opcode, OpenIn, OutHeader, ReadIn,
};
use fuse_backend_rs::transport::{Reader, VirtioFsWriter};
use rustix::fs::OFlags;
use rustix::io::Errno;
use vhost_user_backend::bitmap::BitmapMmapRegion;
use virtio_queue::DescriptorChain;
use vm_memory::ByteValued;

use super::listing;
use super::ring::Ram;
use crate::View;
use crate::node::{Answer, BLOCK_SIZE, FOR_EVER, Lookup, MAX_NAME, NodeId, Status, TIME};

type Input<'a> = Reader<'a, BitmapMmapRegion>;
type Output<'a> = VirtioFsWriter<'a, BitmapMmapRegion>;

/// The largest read, in pages of 4 KiB. Linux 6.12 allows no more.
const MAX_PAGES: u16 = 256;
const MAX_READ: u32 = MAX_PAGES as u32 * 4096;

/// `preadv` takes no more buffers than this, and no queue is longer.
const MAX_DESCRIPTORS: usize = 1024;

/// What we ask of the guest's kernel. Locks are left out, so it keeps them itself. So is POSIX_ACL,
/// with which it would ask for each node's ACL. virtio-fs always checks permissions in the guest.
const OPTIONS: FsOptions = FsOptions::empty()
    // Read ahead without making the reader wait.
    .union(FsOptions::ASYNC_READ)
    .union(FsOptions::ASYNC_DIO)
    // A listing brings each entry's status along, which saves a LOOKUP for each.
    .union(FsOptions::DO_READDIRPLUS)
    // Without this, lookups in one folder wait for each other.
    .union(FsOptions::PARALLEL_DIROPS)
    // Without this, a read is at most 32 pages.
    .union(FsOptions::MAX_PAGES)
    // Without this, every walk through a link costs a READLINK.
    .union(FsOptions::CACHE_SYMLINKS);

/// Gives the number of bytes written to the chain's buffers: none for a request that takes no
/// reply, or is too broken for one.
pub(super) fn answer(view: &View, ram: &Ram, chain: DescriptorChain<&Ram>) -> u32 {
    let reply = || {
        if chain.clone().nth(MAX_DESCRIPTORS).is_some() {
            return None;
        }
        let mut input = Reader::from_descriptor_chain(ram, chain.clone()).ok()?;
        let request: InHeader = input.read_obj().ok()?;
        // FORGET ends here, as it comes with no room for a reply. IDs are never freed anyway.
        let mut output = VirtioFsWriter::new(ram, chain.clone()).ok()?;
        let mut body = output.split_at(size_of::<OutHeader>()).ok()?;
        let (length, error) = match dispatch(view, &request, &mut input, &mut body) {
            Ok(()) => (body.bytes_written(), 0),
            Err(errno) => (0, -errno.raw_os_error()),
        };
        let len = (size_of::<OutHeader>() + length) as u32;
        output.write_obj(OutHeader { len, error, unique: request.unique }).ok()?;
        Some(len)
    };
    reply().unwrap_or(0)
}

fn dispatch(view: &View, request: &InHeader, input: &mut Input, out: &mut Output) -> Answer<()> {
    use Opcode::*;
    let node = request.nodeid;
    // `Opcode::from` is unsound for the numbers that the enum skips.
    let is = |opcodes: &[Opcode]| opcodes.iter().any(|&opcode| opcode as u32 == request.opcode);
    if is(&[Lookup]) {
        put(out, entry(&view.lookup(node, &name(input)?)?).as_slice())
    } else if is(&[Read]) {
        read(view, node, get(input)?, out)
    } else if is(&[Readdir, Readdirplus]) {
        let ReadIn { offset, size, .. } = get(input)?;
        put(out, &listing::encode(view, node, offset, size, is(&[Readdirplus]))?)
    } else if is(&[Getattr]) {
        let attr = attributes(&view.status(node)?);
        put(out, AttrOut { attr_valid: FOR_EVER.as_secs(), attr, ..Default::default() }.as_slice())
    } else if is(&[Readlink]) {
        put(out, &view.link_target(node)?)
    } else if is(&[Getxattr]) {
        let GetxattrIn { size, .. } = get(input)?;
        put_xattr(out, size, &view.xattr(node, &name(input)?)?)
    } else if is(&[Listxattr]) {
        let GetxattrIn { size, .. } = get(input)?;
        put_xattr(out, size, &view.xattr_names(node)?)
    } else if is(&[Statfs]) {
        let (bsize, frsize, namelen) = (BLOCK_SIZE, BLOCK_SIZE, MAX_NAME);
        put(out, Kstatfs { bsize, frsize, namelen, ..Default::default() }.as_slice())
    } else if is(&[Init]) {
        view.forget_all();
        put(out, negotiate(get(input)?)?.as_slice())
    } else if is(&[Destroy]) {
        view.forget_all();
        Ok(())
    } else if is(&[Open]) {
        let OpenIn { flags, .. } = get(input)?;
        let writes = OFlags::from_bits_retain(flags).intersects(OFlags::WRONLY | OFlags::RDWR);
        Err(if writes { Errno::ROFS } else { Errno::NOSYS })
    } else if is(&[Ioctl]) {
        Err(Errno::NOTTY)
    } else if is(&[Setattr, Write, Fallocate, CopyFileRange, Setxattr, Removexattr])
        || is(&[Create, Mknod, Mkdir, Symlink, Link, Unlink, Rmdir, Rename, Rename2])
    {
        Err(Errno::ROFS)
    } else {
        // After one ENOSYS the kernel does without OPEN, OPENDIR, their RELEASEs, FLUSH, FSYNC,
        // LSEEK, POLL, STATX and SYNCFS. Files opened so keep their page cache, and folders their
        // listings.
        Err(Errno::NOSYS)
    }
}

fn negotiate(offer: InitIn) -> Answer<InitOut> {
    // virtio-fs came with version 7.31, so no older layout of any message is needed.
    if offer.major != KERNEL_VERSION || offer.minor < 31 {
        return Err(Errno::PROTO);
    }
    Ok(InitOut {
        major: KERNEL_VERSION,
        minor: KERNEL_MINOR_VERSION,
        // The kernel lets this lower its setting, never raise it.
        max_readahead: offer.max_readahead,
        flags: offer.flags & OPTIONS.bits() as u32,
        // With the default of 12, a few readers would make the kernel give up reading ahead.
        max_background: 256,
        congestion_threshold: 192,
        max_write: MAX_READ,
        time_gran: 1,
        max_pages: MAX_PAGES,
        ..Default::default()
    })
}

/// Reads from the blob straight into the guest's pages.
fn read(view: &View, node: NodeId, request: ReadIn, out: &mut Output) -> Answer<()> {
    if request.size > MAX_READ || request.size as usize > out.available_bytes() {
        return Err(Errno::INVAL);
    }
    view.read(node, request.offset, request.size, |file: &mut File, count| {
        while let done = out.bytes_written()
            && done < count
        {
            // A short reply would make the kernel believe that the file ends there.
            if out.write_from_at(&mut *file, count - done, request.offset + done as u64)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    })
}

/// An entry with the ID 0 is a miss that the kernel may remember, which ENOENT is not.
pub(super) fn entry(Lookup { found, valid }: &Lookup) -> EntryOut {
    EntryOut {
        nodeid: found.map_or(0, |status| status.id),
        entry_valid: valid.as_secs(),
        attr_valid: FOR_EVER.as_secs(),
        attr: found.as_ref().map(attributes).unwrap_or_default(),
        ..Default::default()
    }
}

fn attributes(status: &Status) -> Attr {
    Attr {
        ino: status.id,
        size: status.size,
        blocks: status.blocks(),
        atime: TIME,
        mtime: TIME,
        ctime: TIME,
        mode: status.kind.as_raw_mode() | u32::from(status.mode),
        nlink: status.links,
        uid: status.uid,
        gid: status.gid,
        blksize: BLOCK_SIZE,
        ..Default::default()
    }
}

fn get<T: ByteValued>(input: &mut Input) -> Answer<T> {
    input.read_obj().or(Err(Errno::INVAL))
}

/// The rest of the request, up to its zero byte.
fn name(input: &mut Input) -> Answer<Vec<u8>> {
    let mut name = vec![0; input.available_bytes().min(MAX_NAME as usize + 1)];
    input.read_exact(&mut name).or(Err(Errno::INVAL))?;
    name.truncate(name.iter().position(|&byte| byte == 0).ok_or(Errno::NAMETOOLONG)?);
    Ok(name)
}

fn put(out: &mut Output, bytes: &[u8]) -> Answer<()> {
    out.write_all(bytes).or(Err(Errno::INVAL))
}

/// With no room, the caller asks how much it needs.
fn put_xattr(out: &mut Output, room: u32, value: &[u8]) -> Answer<()> {
    match room as usize {
        0 => put(out, GetxattrOut { size: value.len() as u32, padding: 0 }.as_slice()),
        room if room < value.len() => Err(Errno::RANGE),
        _ => put(out, value),
    }
}
