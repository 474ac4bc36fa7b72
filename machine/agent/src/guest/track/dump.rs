//! Lists kernel objects with netlink(7) dump requests, and reads the attributes of the replies.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType};

const MESSAGE_HEADER: usize = 16;
const ATTRIBUTE_HEADER: usize = 4;
/// The kernel puts at most 32 KiB of a dump into one datagram.
const BUFFER_SIZE: usize = 64 << 10;
/// The errors with which a kernel says that it lacks a feature, or that an object has just gone.
const ABSENT: [Errno; 5] =
    [Errno::OPNOTSUPP, Errno::INVAL, Errno::NOENT, Errno::NODEV, Errno::AFNOSUPPORT];

pub(super) struct Socket(OwnedFd);

/// One object of a dump.
pub(super) struct Object {
    /// The fixed structure that the message starts with, such as a `struct rtmsg`.
    pub header: Vec<u8>,
    attributes: Vec<u8>,
}

impl Socket {
    /// `None` is the routing protocol.
    pub(super) fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
        Ok(Self(rustix::net::socket_with(family, SocketType::RAW, flags, protocol)?))
    }

    /// Sends a request of the type `kind`. Each reply starts with a structure as long as `header`.
    pub(super) fn dump(&self, kind: u16, header: &[u8], filter: &[u8]) -> io::Result<Vec<Object>> {
        let flags = ((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes();
        let length = ((MESSAGE_HEADER + header.len() + filter.len()) as u32).to_ne_bytes();
        let request = [&length[..], &kind.to_ne_bytes(), &flags, &[0; 8], header, filter];
        rustix::io::write(&self.0, &request.concat())?;

        let (mut objects, mut buffer) = (Vec::new(), vec![0; BUFFER_SIZE]);
        loop {
            let received = rustix::io::retry_on_intr(|| rustix::io::read(&self.0, &mut buffer))?;
            let mut rest = &buffer[..received];
            while !rest.is_empty() {
                let length = u32_at(rest, 0) as usize;
                let body = rest.get(MESSAGE_HEADER..length).ok_or(io::ErrorKind::InvalidData)?;
                if [libc::NLMSG_DONE, libc::NLMSG_ERROR].contains(&u16_at(rest, 4).into()) {
                    // The body is zero or a negative error number.
                    let code = -(u32_at(body, 0) as i32);
                    if code <= 0 || ABSENT.iter().any(|it| it.raw_os_error() == code) {
                        return Ok(objects);
                    }
                    return Err(io::Error::from_raw_os_error(code));
                }
                if let Some((header, attributes)) = body.split_at_checked(header.len()) {
                    objects.push(Object { header: header.into(), attributes: attributes.into() });
                }
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

impl Object {
    /// The value of an attribute, which is empty if the object lacks the attribute.
    pub(super) fn get(&self, kind: u16) -> &[u8] {
        find(&self.attributes, kind)
    }

    pub(super) fn text(&self, kind: u16) -> String {
        text(self.get(kind))
    }

    pub(super) fn only(&self, kinds: &[u16]) -> Vec<(u16, &[u8])> {
        attributes(&self.attributes).filter(|(kind, _)| kinds.contains(kind)).collect()
    }

    pub(super) fn without(&self, kinds: &[u16]) -> Vec<(u16, &[u8])> {
        without(&self.attributes, kinds)
    }
}

/// The type and the value of each attribute in `bytes`.
pub(super) fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let length = usize::from(u16_at(bytes, 0));
        let value = bytes.get(ATTRIBUTE_HEADER..length)?;
        let kind = u16_at(bytes, 2) & libc::NLA_TYPE_MASK as u16;
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((kind, value))
    })
}

pub(super) fn find(bytes: &[u8], kind: u16) -> &[u8] {
    attributes(bytes).find(|it| it.0 == kind).map_or(&[], |it| it.1)
}

pub(super) fn without<'a>(bytes: &'a [u8], kinds: &[u16]) -> Vec<(u16, &'a [u8])> {
    attributes(bytes).filter(|(kind, _)| !kinds.contains(kind)).collect()
}

pub(super) fn text(value: &[u8]) -> String {
    String::from_utf8_lossy(value).trim_end_matches('\0').to_owned()
}

/// Zero if `bytes` is too short.
pub(super) fn u32_at(bytes: &[u8], offset: usize) -> u32 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |it| u32::from_ne_bytes(*it))
}

/// Zero if `bytes` is too short.
pub(super) fn u16_at(bytes: &[u8], offset: usize) -> u16 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |it| u16::from_ne_bytes(*it))
}
