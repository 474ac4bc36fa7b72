//! Lists kernel objects with netlink(7) dump requests, and reads the attributes of the replies.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType};

/// The size of a `struct nlmsghdr`.
const MESSAGE_HEADER: usize = 16;
/// The size of a `struct nlattr`.
const ATTRIBUTE_HEADER: usize = 4;
/// The kernel puts at most 32 KiB of a dump into one datagram.
const BUFFER_SIZE: usize = 64 << 10;
/// The errors with which a kernel says that it lacks a feature, or that an object has just gone.
const ABSENT_ERRORS: [Errno; 5] =
    [Errno::OPNOTSUPP, Errno::INVAL, Errno::NOENT, Errno::NODEV, Errno::AFNOSUPPORT];

/// A netlink socket for dump requests.
pub(super) struct DumpSocket(OwnedFd);

/// One object of a dump.
pub(super) struct DumpedObject {
    /// The fixed structure that the message starts with, such as a `struct rtmsg`.
    pub header: Vec<u8>,
    /// The encoded attributes that follow the header.
    attributes: Vec<u8>,
}

impl DumpSocket {
    /// Opens a socket for a netlink protocol. `None` selects the routing protocol.
    pub(super) fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        Ok(Self(rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            protocol,
        )?))
    }

    /// Sends a dump request of the type `kind`, and returns all objects in the replies. The request
    /// consists of the fixed structure `header` and the attributes in `filter`. Each object starts
    /// with a structure of the same size as `header`.
    pub(super) fn dump(
        &self,
        kind: u16,
        header: &[u8],
        filter: &[u8],
    ) -> io::Result<Vec<DumpedObject>> {
        let flags = ((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes();
        let length = ((MESSAGE_HEADER + header.len() + filter.len()) as u32).to_ne_bytes();
        let request = [&length[..], &kind.to_ne_bytes(), &flags, &[0; 8], header, filter];
        rustix::io::write(&self.0, &request.concat())?;

        let mut objects = Vec::new();
        let mut buffer = vec![0; BUFFER_SIZE];
        loop {
            let received = rustix::io::retry_on_intr(|| rustix::io::read(&self.0, &mut buffer))?;
            let mut rest = &buffer[..received];
            while !rest.is_empty() {
                let length = u32_at(rest, 0) as usize;
                let body = rest.get(MESSAGE_HEADER..length).ok_or(io::ErrorKind::InvalidData)?;
                if [libc::NLMSG_DONE, libc::NLMSG_ERROR].contains(&u16_at(rest, 4).into()) {
                    // The body is zero or a negative error number.
                    let code = -(u32_at(body, 0) as i32);
                    if code <= 0 || ABSENT_ERRORS.iter().any(|errno| errno.raw_os_error() == code) {
                        return Ok(objects);
                    }
                    return Err(io::Error::from_raw_os_error(code));
                }
                if let Some((header, attributes)) = body.split_at_checked(header.len()) {
                    objects.push(DumpedObject {
                        header: header.into(),
                        attributes: attributes.into(),
                    });
                }
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

impl DumpedObject {
    /// Returns the value of an attribute, which is empty if the object lacks the attribute.
    pub(super) fn get(&self, kind: u16) -> &[u8] {
        find(&self.attributes, kind)
    }

    /// Returns the value of a string attribute.
    pub(super) fn text(&self, kind: u16) -> String {
        text(self.get(kind))
    }

    /// Returns the attributes of these types.
    pub(super) fn only(&self, kinds: &[u16]) -> Vec<(u16, &[u8])> {
        attributes(&self.attributes).filter(|(kind, _)| kinds.contains(kind)).collect()
    }

    /// Returns the attributes of all other types.
    pub(super) fn without(&self, kinds: &[u16]) -> Vec<(u16, &[u8])> {
        without(&self.attributes, kinds)
    }
}

/// Splits encoded attributes into the type and the value of each.
pub(super) fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let length = usize::from(u16_at(bytes, 0));
        let value = bytes.get(ATTRIBUTE_HEADER..length)?;
        let kind = u16_at(bytes, 2) & libc::NLA_TYPE_MASK as u16;
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((kind, value))
    })
}

/// Returns the value of one of the encoded attributes, which is empty if that attribute is missing.
pub(super) fn find(bytes: &[u8], kind: u16) -> &[u8] {
    attributes(bytes).find(|(found, _)| *found == kind).map_or(&[], |(_, value)| value)
}

/// Returns the encoded attributes whose types are not in `kinds`.
pub(super) fn without<'a>(bytes: &'a [u8], kinds: &[u16]) -> Vec<(u16, &'a [u8])> {
    attributes(bytes).filter(|(kind, _)| !kinds.contains(kind)).collect()
}

/// Decodes a NUL-terminated string.
pub(super) fn text(value: &[u8]) -> String {
    String::from_utf8_lossy(value).trim_end_matches('\0').to_owned()
}

/// Reads a number in native byte order, or returns zero if `bytes` is too short.
pub(super) fn u32_at(bytes: &[u8], offset: usize) -> u32 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |word| u32::from_ne_bytes(*word))
}

/// Reads a number in native byte order, or returns zero if `bytes` is too short.
pub(super) fn u16_at(bytes: &[u8], offset: usize) -> u16 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |word| u16::from_ne_bytes(*word))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::netlink::attribute;

    #[test]
    fn attributes_are_decoded_across_padding_and_flags() {
        let nested = libc::NLA_F_NESTED as u16;
        let bytes = [attribute(1, b"eth1\0"), attribute(2 | nested, &[7])].concat();
        assert_eq!(text(find(&bytes, 1)), "eth1");
        assert_eq!(without(&bytes, &[1]), [(2, &[7][..])]);
        assert_eq!(attributes(&bytes[..6]).count(), 0);
    }
}
