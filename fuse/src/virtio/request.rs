//! Answers one FUSE request from a guest, which arrives as a virtio descriptor chain. The answer
//! comes from a *view*, a read-only file system that shows a chosen set of store objects.
//!
//! The message layouts and buffer types come from `fuse-backend-rs`, but its `Server` is not used.
//! That server allocates as much as a guest asks for in an `ioctl`, and cannot end a directory
//! listing so that the guest does not cache it (see `reply::encode_listing`). Here, no number in a
//! request determines an allocation's size.

use std::fs::File;
use std::io::{self, Read, Write};

use fuse_backend_rs::abi::fuse_abi::{
    AttrOut, FsOptions, GetxattrIn, GetxattrOut, InHeader, InitIn, InitOut, KERNEL_MINOR_VERSION,
    KERNEL_VERSION, Kstatfs, Opcode, OpenIn, OutHeader, ReadIn,
};
use fuse_backend_rs::transport::{Reader, VirtioFsWriter};
use rustix::fs::OFlags;
use rustix::io::Errno;
use vhost_user_backend::bitmap::BitmapMmapRegion;
use virtio_queue::DescriptorChain;
use vm_memory::ByteValued;

use super::reply::{encode_attributes, encode_listing, encode_lookup};
use super::ring::GuestRam;
use crate::FileSystemView;
use crate::node::{BLOCK_SIZE, FOREVER, FuseResult, MAX_NAME_LENGTH, NodeId};

type RequestReader<'a> = Reader<'a, BitmapMmapRegion>;
type ReplyWriter<'a> = VirtioFsWriter<'a, BitmapMmapRegion>;

/// The largest read, in pages of 4 KiB. This is the most that Linux 6.12 allows.
const MAX_PAGES: u16 = 256;
const MAX_READ_SIZE: u32 = MAX_PAGES as u32 * 4096;

/// The limit on the length of a chain. It is both the most buffers that `preadv` accepts and the
/// largest size of a queue.
const MAX_DESCRIPTORS: usize = 1024;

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

/// Answers the request in `chain`, and returns the number of bytes written to the chain's buffers.
/// That number is 0 for a request that needs no reply, or is too malformed to get one.
pub(super) fn answer(
    view: &FileSystemView,
    ram: &GuestRam,
    chain: DescriptorChain<&GuestRam>,
) -> u32 {
    try_answer(view, ram, chain).unwrap_or(0)
}

fn try_answer(
    view: &FileSystemView,
    ram: &GuestRam,
    chain: DescriptorChain<&GuestRam>,
) -> Option<u32> {
    if chain.clone().nth(MAX_DESCRIPTORS).is_some() {
        return None;
    }
    let mut input = Reader::from_descriptor_chain(ram, chain.clone()).ok()?;
    let request: InHeader = input.read_obj().ok()?;
    let mut header = VirtioFsWriter::new(ram, chain).ok()?;
    // FORGET has no buffer for a reply, so it ends here. It can be ignored, as node IDs are never
    // freed.
    let mut body = header.split_at(size_of::<OutHeader>()).ok()?;
    let (body_length, error) = match dispatch(view, &request, &mut input, &mut body) {
        Ok(()) => (body.bytes_written(), 0),
        Err(errno) => (0, -errno.raw_os_error()),
    };
    let len = (size_of::<OutHeader>() + body_length) as u32;
    header.write_obj(OutHeader { len, error, unique: request.unique }).ok()?;
    Some(len)
}

/// Reads the body of `request` from `input`, and writes the body of the reply to `out`.
fn dispatch(
    view: &FileSystemView,
    request: &InHeader,
    input: &mut RequestReader,
    out: &mut ReplyWriter,
) -> FuseResult<()> {
    let node = request.nodeid;
    // The opcode is compared as a number, because `Opcode::from` is unsound for the numbers that
    // the enum skips.
    let is = |opcode: Opcode| opcode as u32 == request.opcode;
    if is(Opcode::Lookup) {
        write_reply(out, encode_lookup(&view.lookup(node, &read_name(input)?)?).as_slice())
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
        write_xattr_reply(out, size, &view.xattr(node, &read_name(input)?)?)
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

/// Answers READ, by reading from the store's file directly into the guest's pages.
fn read_file(
    view: &FileSystemView,
    node: NodeId,
    request: ReadIn,
    out: &mut ReplyWriter,
) -> FuseResult<()> {
    if request.size > MAX_READ_SIZE || request.size as usize > out.available_bytes() {
        return Err(Errno::INVAL);
    }
    view.read(node, request.offset, request.size, |file: &mut File, count| {
        while let copied = out.bytes_written()
            && copied < count
        {
            // A short reply would make the kernel believe that the file ends there.
            if out.write_from_at(&mut *file, count - copied, request.offset + copied as u64)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    })
}

fn read_struct<T: ByteValued>(input: &mut RequestReader) -> FuseResult<T> {
    input.read_obj().or(Err(Errno::INVAL))
}

/// Reads the zero-terminated name that ends a request.
fn read_name(input: &mut RequestReader) -> FuseResult<Vec<u8>> {
    let mut name = vec![0; input.available_bytes().min(MAX_NAME_LENGTH as usize + 1)];
    input.read_exact(&mut name).or(Err(Errno::INVAL))?;
    name.truncate(name.iter().position(|&byte| byte == 0).ok_or(Errno::NAMETOOLONG)?);
    Ok(name)
}

fn write_reply(out: &mut ReplyWriter, bytes: &[u8]) -> FuseResult<()> {
    out.write_all(bytes).or(Err(Errno::INVAL))
}

/// Answers GETXATTR or LISTXATTR. A `buffer_size` of 0 asks only for the size of the value.
fn write_xattr_reply(out: &mut ReplyWriter, buffer_size: u32, value: &[u8]) -> FuseResult<()> {
    if buffer_size == 0 {
        write_reply(out, GetxattrOut { size: value.len() as u32, padding: 0 }.as_slice())
    } else if value.len() > buffer_size as usize {
        Err(Errno::RANGE)
    } else {
        write_reply(out, value)
    }
}
