//! Configures a machine's network while it boots: the names of its interfaces, their VLANs,
//! addresses and routes.

use std::fs;
use std::io;
use std::net::IpAddr;

use store_agent::{Device, Interface, Neighbour, Route};

use crate::netlink::{Netlink, attribute, kind_attribute, name_attribute};
use crate::{OperationContext, Result};

/// The netlink attribute for a VLAN's ID, from `linux/if_link.h`.
const IFLA_VLAN_ID: u16 = 1;

pub(crate) fn configure(interfaces: &[Interface], routes: &[Route]) -> Result<()> {
    let netlink = Netlink::open().context("open a netlink socket")?;
    bring_up(&netlink, "lo", &[]).context("bring up lo")?;
    // The kernel names the devices from eth0, and the configuration usually from eth1. Renaming the
    // last device first avoids a clash with a name that is still in use.
    for Interface { name, device, .. } in interfaces.iter().rev() {
        if let Device::Ethernet(number) = device {
            // Older kernels rename an interface only while it is down.
            let rename = |index| netlink.set_link(index, false, &name_attribute(name));
            netlink
                .index(&format!("eth{number}"))
                .and_then(rename)
                .context(format_args!("name {name}"))?;
        }
    }
    for interface in interfaces {
        configure_interface(&netlink, interface)
            .context(format_args!("configure {}", interface.name))?;
    }
    for route in routes {
        let (destination, prefix) = &route.to;
        let via = route.via.as_ref().map(|via| format!(" via {via}")).unwrap_or_default();
        add_route(&netlink, route).context(format_args!("route {destination}/{prefix}{via}"))?;
    }
    Ok(())
}

/// Fills the kernel's neighbour table in advance.
pub(crate) fn add_neighbours(neighbours: &[Neighbour]) -> Result<()> {
    let netlink = Netlink::open().context("open a netlink socket")?;
    for Neighbour { interface, address, mac } in neighbours {
        // If the kernel refuses an entry, it resolves that address in the usual way later.
        let _ =
            netlink.index(interface).and_then(|index| netlink.add_neighbour(index, *address, mac));
    }
    Ok(())
}

fn configure_interface(netlink: &Netlink, interface: &Interface) -> io::Result<()> {
    let Interface { name, device, mac, mtu, addresses } = interface;
    if let Device::Tagged { parent, id } = device {
        let explain_error = |error: io::Error| match error.raw_os_error() {
            Some(libc::EOPNOTSUPP) => {
                io::Error::other("the kernel has no module 8021q, which networking.vlans needs")
            }
            _ => error,
        };
        let attributes = [
            name_attribute(name),
            attribute(libc::IFLA_LINK, &netlink.index(parent)?.to_ne_bytes()),
            kind_attribute(b"vlan", &attribute(IFLA_VLAN_ID, &id.to_ne_bytes())),
        ];
        netlink.add_link(&attributes.concat()).map_err(explain_error)?;
    }
    // Duplicate address detection would make each IPv6 address unusable for a second. The file is
    // missing if IPv6 is disabled.
    let has_ipv6 = fs::write(format!("/proc/sys/net/ipv6/conf/{name}/accept_dad"), "0").is_ok();
    let mut attributes = Vec::new();
    if let Some(mac) = mac {
        attributes.extend(attribute(libc::IFLA_ADDRESS, mac));
    }
    if let Some(mtu) = mtu {
        attributes.extend(attribute(libc::IFLA_MTU, &mtu.to_ne_bytes()));
    }
    let index = bring_up(netlink, name, &attributes)?;
    for (address, prefix) in addresses {
        let address = parse_ip(address)?;
        // The kernel turns IPv6 off on an interface whose MTU is below 1280.
        if address.is_ipv4() || (has_ipv6 && interface.mtu.is_none_or(|mtu| mtu >= 1280)) {
            netlink.add_address(index, address, *prefix)?;
        }
    }
    Ok(())
}

/// Brings an interface up with these netlink attributes, and returns its index.
fn bring_up(netlink: &Netlink, name: &str, attributes: &[u8]) -> io::Result<u32> {
    let index = netlink.index(name)?;
    netlink.set_link(index, true, attributes)?;
    Ok(index)
}

fn add_route(netlink: &Netlink, route: &Route) -> io::Result<()> {
    let via = route.via.as_deref().map(parse_ip).transpose()?;
    let interface = route.interface.as_deref().map(|name| netlink.index(name)).transpose()?;
    netlink.add_route((parse_ip(&route.to.0)?, route.to.1), via, interface, route.metric)
}

fn parse_ip(address: &str) -> io::Result<IpAddr> {
    address.parse().map_err(|_| io::Error::other(format!("'{address}' is not an IP address")))
}
