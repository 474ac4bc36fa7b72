//! Answers one FUSE request from a guest, which arrives as a virtio descriptor chain. The answer
//! comes from a *view*, a read-only file system that shows a chosen set of store objects.
//!
//! The message layouts come from `fuse-backend-rs`, but its `Server` is not used.
//! That server allocates as much as a guest asks for in an `ioctl`, and cannot end a directory
//! listing so that the guest does not cache it (see `reply::encode_listing`). Here, no number in a
//! request determines an allocation's size.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;

use fuse_backend_rs::abi::fuse_abi::{
    AttrOut, FsOptions, GetxattrIn, GetxattrOut, InHeader, InitIn, InitOut, KERNEL_MINOR_VERSION,
    KERNEL_VERSION, Kstatfs, Opcode, OpenIn, OutHeader, ReadIn,
};
use rustix::fs::OFlags;
use rustix::io::Errno;
use vm_memory::ByteValued;

use super::memory::GuestBuffer;
use super::queue::Chain;
use super::reply::{encode_attributes, encode_listing, encode_lookup};
use crate::FileSystemView;
use crate::node::{BLOCK_SIZE, FOREVER, FuseResult, MAX_NAME_LENGTH, NodeId};

/// The largest read, in pages of 4 KiB. This is the most that Linux 6.12 allows.
const MAX_PAGES: u16 = 256;
const MAX_READ_SIZE: u32 = MAX_PAGES as u32 * 4096;

/// Only this many bytes of a request are read. That is enough for every request that is served, because
/// the longest has a header, a small structure and a file name.
const MAX_REQUEST_SIZE: usize = 512;

/// A file is copied to the guest in pieces of this size, which fit into the processor's cache.
const COPY_BUFFER_SIZE: usize = 128 << 10;

/// The FUSE options that are enabled if the guest's kernel offers them.
///
/// The lock options are omitted, so the kernel handles file locks itself. POSIX_ACL is omitted,
/// because the kernel would request every node's ACL. With virtio-fs, the guest always checks
/// permissions.
const OPTIONS: FsOptions = FsOptions::empty()
    // Read ahead without making the reader wait.
    .union(FsOptions::ASYNC_READ)
    .union(FsOptions::ASYNC_DIO)
    // A listing includes each entry's attributes, which saves a LOOKUP for each.
    .union(FsOptions::DO_READDIRPLUS)
    // Without this, lookups in one directory wait for each other.
    .union(FsOptions::PARALLEL_DIROPS)
    // Without this, a read is at most 32 pages.
    .union(FsOptions::MAX_PAGES)
    // Without this, every path resolution through a symlink costs a READLINK.
    .union(FsOptions::CACHE_SYMLINKS);

/// The requests that would change the file system.
const MODIFYING_OPCODES: [Opcode; 15] = {
    use Opcode::*;
    [
        Setattr,
        Write,
        Fallocate,
        CopyFileRange,
        Setxattr,
        Removexattr,
        Create,
        Mknod,
        Mkdir,
        Symlink,
        Link,
        Unlink,
        Rmdir,
        Rename,
        Rename2,
    ]
};

/// The body of a reply, which is being written to the guest's buffers behind the room for its header.
struct ReplyBody<'a> {
    buffer: &'a GuestBuffer<'a>,
    length: usize,
}

/// Answers the request in `chain`, and returns the number of bytes written to the chain's buffers.
/// That number is 0 for a request that needs no reply, or is too malformed to get one.
pub(super) fn answer(view: &FileSystemView, chain: &Chain<'_>) -> u32 {
    try_answer(view, chain).unwrap_or(0)
}

fn try_answer(view: &FileSystemView, chain: &Chain<'_>) -> Option<u32> {
    // FORGET has no buffer for a reply, so it ends here. It can be ignored, as node IDs are never
    // freed.
    if chain.reply.length() < size_of::<OutHeader>() {
        return None;
    }
    let mut bytes = vec![0; chain.request.length().min(MAX_REQUEST_SIZE)];
    chain.request.read_at(0, &mut bytes).ok()?;
    let mut input = &bytes[..];
    let request: InHeader = read_struct(&mut input).ok()?;
    let mut body = ReplyBody { buffer: &chain.reply, length: 0 };
    let (body_length, error) = match dispatch(view, &request, &mut input, &mut body) {
        Ok(()) => (body.length, 0),
        Err(errno) => (0, -errno.raw_os_error()),
    };
    let len = (size_of::<OutHeader>() + body_length) as u32;
    chain.reply.write_at(0, OutHeader { len, error, unique: request.unique }.as_slice()).ok()?;
    Some(len)
}

/// Reads the body of `request` from `input`, and writes the body of the reply to `out`.
fn dispatch(
    view: &FileSystemView,
    request: &InHeader,
    input: &mut &[u8],
    out: &mut ReplyBody<'_>,
) -> FuseResult<()> {
    let node = request.nodeid;
    // The opcode is compared as a number, because `Opcode::from` is unsound for the numbers that
    // the enum skips.
    let is = |opcode: Opcode| opcode as u32 == request.opcode;
    if is(Opcode::Lookup) {
        write_reply(out, encode_lookup(&view.lookup(node, read_name(input)?)?).as_slice())
    } else if is(Opcode::Read) {
        read_file(view, node, read_struct(input)?, out)
    } else if is(Opcode::Readdir) || is(Opcode::Readdirplus) {
        let ReadIn { offset, size, .. } = read_struct(input)?;
        write_reply(out, &encode_listing(view, node, offset, size, is(Opcode::Readdirplus))?)
    } else if is(Opcode::Getattr) {
        let attr = encode_attributes(&view.attributes(node)?);
        write_reply(
            out,
            AttrOut { attr_valid: FOREVER.as_secs(), attr, ..AttrOut::default() }.as_slice(),
        )
    } else if is(Opcode::Readlink) {
        write_reply(out, &view.link_target(node)?)
    } else if is(Opcode::Getxattr) {
        let GetxattrIn { size, .. } = read_struct(input)?;
        write_xattr_reply(out, size, &view.xattr(node, read_name(input)?)?)
    } else if is(Opcode::Listxattr) {
        let GetxattrIn { size, .. } = read_struct(input)?;
        write_xattr_reply(out, size, &view.xattr_names(node)?)
    } else if is(Opcode::Statfs) {
        let statistics = Kstatfs {
            bsize: BLOCK_SIZE,
            frsize: BLOCK_SIZE,
            namelen: MAX_NAME_LENGTH,
            ..Kstatfs::default()
        };
        write_reply(out, statistics.as_slice())
    } else if is(Opcode::Init) {
        view.reset();
        write_reply(out, negotiate(read_struct(input)?)?.as_slice())
    } else if is(Opcode::Destroy) {
        view.reset();
        Ok(())
    } else if is(Opcode::Open) {
        let OpenIn { flags, .. } = read_struct(input)?;
        let is_for_writing =
            OFlags::from_bits_retain(flags).intersects(OFlags::WRONLY | OFlags::RDWR);
        Err(if is_for_writing { Errno::ROFS } else { Errno::NOSYS })
    } else if is(Opcode::Ioctl) {
        Err(Errno::NOTTY)
    } else if MODIFYING_OPCODES.into_iter().any(is) {
        Err(Errno::ROFS)
    } else {
        // After one ENOSYS, the kernel stops sending OPEN, OPENDIR, their RELEASEs, FLUSH, FSYNC,
        // LSEEK, POLL, STATX and SYNCFS. It then keeps the page cache of files and the listings of
        // directories between opens.
        Err(Errno::NOSYS)
    }
}

/// Answers INIT, in which the kernel offers a protocol version and options.
fn negotiate(offer: InitIn) -> FuseResult<InitOut> {
    // virtio-fs was introduced with FUSE 7.31, so no older layout of any message is needed.
    if offer.major != KERNEL_VERSION || offer.minor < 31 {
        return Err(Errno::PROTO);
    }
    Ok(InitOut {
        major: KERNEL_VERSION,
        minor: KERNEL_MINOR_VERSION,
        // The reply can only lower the kernel's read-ahead, so the offered value is returned.
        max_readahead: offer.max_readahead,
        flags: offer.flags & OPTIONS.bits() as u32,
        // With the default of 12, a few readers would make the kernel give up reading ahead.
        max_background: 256,
        congestion_threshold: 192,
        max_write: MAX_READ_SIZE,
        time_gran: 1,
        max_pages: MAX_PAGES,
        ..InitOut::default()
    })
}

/// Answers READ, by copying from the store's file to the guest's pages.
fn read_file(
    view: &FileSystemView,
    node: NodeId,
    request: ReadIn,
    out: &mut ReplyBody<'_>,
) -> FuseResult<()> {
    let room = out.buffer.length() - size_of::<OutHeader>();
    if request.size > MAX_READ_SIZE || request.size as usize > room {
        return Err(Errno::INVAL);
    }
    // Writing fails if QEMU has just ended. That must not be reported as a fault of the store's file.
    let mut written = Ok(());
    view.read(node, request.offset, request.size, |file: &mut File, count| {
        let mut buffer = vec![0; count.min(COPY_BUFFER_SIZE)];
        while written.is_ok() && out.length < count {
            let piece = &mut buffer[..COPY_BUFFER_SIZE.min(count - out.length)];
            // A short reply would make the kernel believe that the file ends there.
            file.read_exact_at(piece, request.offset + out.length as u64)?;
            written = write_reply(out, piece);
        }
        Ok(())
    })?;
    written
}

fn read_struct<T: ByteValued + Default>(input: &mut &[u8]) -> FuseResult<T> {
    let mut value = T::default();
    input.read_exact(value.as_mut_slice()).or(Err(Errno::INVAL))?;
    Ok(value)
}

/// Returns the zero-terminated name that ends a request.
fn read_name(input: &[u8]) -> FuseResult<&[u8]> {
    let length = input.iter().take(MAX_NAME_LENGTH as usize + 1).position(|&byte| byte == 0);
    Ok(&input[..length.ok_or(Errno::NAMETOOLONG)?])
}

/// Appends to the body of the reply.
fn write_reply(out: &mut ReplyBody<'_>, bytes: &[u8]) -> FuseResult<()> {
    out.buffer.write_at(size_of::<OutHeader>() + out.length, bytes).or(Err(Errno::INVAL))?;
    out.length += bytes.len();
    Ok(())
}

/// Answers GETXATTR or LISTXATTR. A `buffer_size` of 0 asks only for the size of the value.
fn write_xattr_reply(out: &mut ReplyBody<'_>, buffer_size: u32, value: &[u8]) -> FuseResult<()> {
    if buffer_size == 0 {
        write_reply(out, GetxattrOut { size: value.len() as u32, padding: 0 }.as_slice())
    } else if value.len() > buffer_size as usize {
        Err(Errno::RANGE)
    } else {
        write_reply(out, value)
    }
}
