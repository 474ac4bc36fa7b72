//! Names the interfaces, and gives them their addresses and routes.

use std::fs;
use std::io;
use std::net::IpAddr;

use store_agent::{Device, Interface, Neighbour, Route};

use crate::netlink::{Netlink, attribute, kind_attribute, name_attribute};
use crate::{Context, Result};

const IFLA_VLAN_ID: u16 = 1;

pub(crate) fn configure(interfaces: &[Interface], routes: &[Route]) -> Result<()> {
    let kernel = Netlink::open().to("reach the kernel")?;
    bring_up(&kernel, "lo", &[]).to("bring up lo")?;
    // The kernel counts from eth0 and we from eth1, so the last card is renamed first.
    for Interface { name, device, .. } in interfaces.iter().rev() {
        if let Device::Card(number) = device {
            let rename = |index| kernel.set_link(index, false, &name_attribute(name));
            kernel
                .index(&format!("eth{number}"))
                .and_then(rename)
                .to(format_args!("name {name}"))?;
        }
    }
    for interface in interfaces {
        set_up(&kernel, interface).to(format_args!("configure {}", interface.name))?;
    }
    routes.iter().try_for_each(|route| {
        let via = route.via.iter().map(|via| format!(" via {via}")).collect::<String>();
        add_route(&kernel, route).to(format_args!("route {}/{}{via}", route.to.0, route.to.1))
    })
}

pub(crate) fn introduce(neighbours: &[Neighbour]) -> Result<()> {
    let kernel = Netlink::open().to("reach the kernel")?;
    for Neighbour { interface, address, mac } in neighbours {
        // One that is refused is looked for as usual.
        let _ = kernel.index(interface).and_then(|it| kernel.add_neighbour(it, *address, mac));
    }
    Ok(())
}

fn set_up(kernel: &Netlink, interface: &Interface) -> io::Result<()> {
    let Interface { name, device, mac, mtu, addresses } = interface;
    if let Device::Tagged { parent, id } = device {
        let unknown = |error: io::Error| match error.raw_os_error() {
            Some(libc::EOPNOTSUPP) => {
                io::Error::other("the kernel has no module 8021q, which networking.vlans needs")
            }
            _ => error,
        };
        let attributes = [
            name_attribute(name),
            attribute(libc::IFLA_LINK, &kernel.index(parent)?.to_ne_bytes()),
            kind_attribute(b"vlan", &attribute(IFLA_VLAN_ID, &id.to_ne_bytes())),
        ];
        kernel.add_link(&attributes.concat()).map_err(unknown)?;
    }
    // An address cannot be used during the second that looking for a duplicate takes.
    let has_ipv6 = fs::write(format!("/proc/sys/net/ipv6/conf/{name}/accept_dad"), "0").is_ok();
    let mac = mac.map(|mac| attribute(libc::IFLA_ADDRESS, &mac));
    let mtu = mtu.map(|mtu| attribute(libc::IFLA_MTU, &mtu.to_ne_bytes()));
    let index = bring_up(kernel, name, &mac.into_iter().chain(mtu).flatten().collect::<Vec<_>>())?;
    for (address, prefix) in addresses {
        let address = parse(address)?;
        // IPv6 is off where the kernel was told so, and under an MTU of 1280.
        if address.is_ipv4() || (has_ipv6 && interface.mtu.is_none_or(|mtu| mtu >= 1280)) {
            kernel.add_address(index, address, *prefix)?;
        }
    }
    Ok(())
}

fn bring_up(kernel: &Netlink, name: &str, attributes: &[u8]) -> io::Result<u32> {
    let index = kernel.index(name)?;
    kernel.set_link(index, true, attributes).map(|()| index)
}

fn add_route(kernel: &Netlink, route: &Route) -> io::Result<()> {
    let via = route.via.as_deref().map(parse).transpose()?;
    let interface = route.interface.as_deref().map(|name| kernel.index(name)).transpose()?;
    kernel.add_route((parse(&route.to.0)?, route.to.1), via, interface, route.metric)
}

fn parse(address: &str) -> io::Result<IpAddr> {
    address.parse().map_err(|_| io::Error::other(format!("'{address}' is not an IP address")))
}
