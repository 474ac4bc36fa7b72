//! Names and addresses the network cards, and waits for ports.

use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;
use std::{fs, io, mem, thread};

use rustix::net::{AddressFamily, SocketType};
use store_agent::Interface;

use crate::{Context, Open, Result, accounts};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(20);

pub(crate) fn configure(interfaces: &[Interface]) -> Result<()> {
    let socket = |family| rustix::net::socket(family, SocketType::DGRAM, None).to("open a socket");
    let sockets = [socket(AddressFamily::INET)?, socket(AddressFamily::INET6)?];
    bring_up(&sockets[0], "lo").to("bring up lo")?;
    // The kernel counts from eth0 and we from eth1, so the last card is renamed first.
    for (index, interface) in interfaces.iter().enumerate().rev() {
        set_up(&sockets, &format!("eth{index}"), interface)
            .to(format_args!("configure {}", interface.name))?;
    }
    Ok(())
}

pub(crate) fn wait_for_port(host: &str, port: u16, open: &Open) -> Result<()> {
    let addresses = accounts::addresses(host)?;
    let accepts = |address| {
        TcpStream::connect_timeout(&SocketAddr::new(address, port), CONNECT_TIMEOUT).is_ok()
    };
    while !open.is_cancelled() && !addresses.iter().copied().any(accepts) {
        thread::sleep(RETRY);
    }
    Ok(())
}

fn set_up([inet, inet6]: &[OwnedFd; 2], old_name: &str, interface: &Interface) -> io::Result<()> {
    let Interface { name, mac, ipv4, ipv6 } = interface;
    control(inet, libc::SIOCSIFNAME, &mut Request::new(old_name, name.as_bytes()))?;
    let address =
        |family: u16, bytes: &[u8]| Request::new(name, &[&family.to_ne_bytes(), bytes].concat());
    control(inet, libc::SIOCSIFHWADDR, &mut address(libc::ARPHRD_ETHER, mac))?;
    let mask = u32::MAX.checked_shl(32 - u32::from(ipv4.1)).unwrap_or(0).to_be_bytes();
    for (call, octets) in [(libc::SIOCSIFADDR, ipv4.0.octets()), (libc::SIOCSIFNETMASK, mask)] {
        control(inet, call, &mut address(libc::AF_INET as u16, &[&[0; 2], &octets[..]].concat()))?;
    }
    // An address cannot be used during the second that looking for a duplicate takes.
    fs::write(format!("/proc/sys/net/ipv6/conf/{name}/accept_dad"), "0")?;
    bring_up(inet, name)?;
    let index = rustix::net::netdevice::name_to_index(inet, name)?;
    control(inet6, libc::SIOCSIFADDR, &mut Request6(ipv6.0.octets(), ipv6.1.into(), index))
}

fn bring_up(socket: &OwnedFd, name: &str) -> io::Result<()> {
    let flags = (libc::IFF_UP | libc::IFF_MULTICAST) as u16;
    control(socket, libc::SIOCSIFFLAGS, &mut Request::new(name, &flags.to_ne_bytes()))
}

/// A `struct ifreq`: a name, and a union whose meaning depends on the call.
#[repr(C, align(8))]
struct Request([u8; libc::IFNAMSIZ], [u8; mem::size_of::<libc::ifreq>() - libc::IFNAMSIZ]);

/// A `struct in6_ifreq`: an address, the length of its prefix, and an interface.
#[repr(C)]
struct Request6([u8; 16], u32, u32);

impl Request {
    fn new(name: &str, value: &[u8]) -> Self {
        let mut request = Self(Default::default(), Default::default());
        request.0.iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from);
        request.1.iter_mut().zip(value).for_each(|(to, from)| *to = *from);
        request
    }
}

fn control<T>(socket: &OwnedFd, call: libc::Ioctl, request: &mut T) -> io::Result<()> {
    // SAFETY: each caller in this file passes the structure that its call reads.
    match unsafe { libc::ioctl(socket.as_raw_fd(), call, std::ptr::from_mut(request)) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
