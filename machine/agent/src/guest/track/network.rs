//! Reads the network's configuration for the change tracker, with rtnetlink(7): interfaces,
//! addresses, the routes of all tables, routing rules, permanent neighbour entries and traffic
//! control.
//!
//! The *change tracker* scans a machine before and after each run of a configuration script, so
//! that `store converge` can report what the script changes. A *fact* is one thing that a scan
//! finds, with a hash of its state.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use store_agent::tracking::Subject;

use super::dump::{DumpSocket, DumpedObject, u16_at, u32_at};
use super::fact::Fact;

// These are the sizes of `ifinfomsg`, `ifaddrmsg`, `rtmsg`, `fib_rule_hdr`, `ndmsg` and `tcmsg`.
const LINK_HEADER: usize = 16;
const ADDRESS_HEADER: usize = 8;
const ROUTE_HEADER: usize = 12;
const RULE_HEADER: usize = 12;
const NEIGHBOUR_HEADER: usize = 12;
const TRAFFIC_HEADER: usize = 20;

// These attributes of a routing rule come from `linux/fib_rules.h`.
const FRA_PRIORITY: u16 = 6;
const FRA_TABLE: u16 = 15;
/// The parents of the ingress and the egress filters of a `clsact` qdisc, from `linux/pkt_sched.h`.
const CLSACT_PARENTS: [u32; 2] = [0xffff_fff2, 0xffff_fff3];

/// Accumulates the facts. Each method adds one kind, and [`Self::interfaces`] must run first.
struct NetworkReader {
    socket: DumpSocket,
    /// The name of each interface, by its index.
    names: BTreeMap<u32, String>,
    facts: Vec<Fact>,
}

pub(super) fn read() -> io::Result<Vec<Fact>> {
    let mut network = NetworkReader {
        socket: DumpSocket::open(None)?,
        names: BTreeMap::new(),
        facts: Vec::new(),
    };
    network.interfaces()?;
    network.addresses()?;
    network.routes()?;
    network.rules()?;
    network.neighbours()?;
    network.traffic_control()?;
    Ok(network.facts)
}

impl NetworkReader {
    fn interfaces(&mut self) -> io::Result<()> {
        use libc::{IFF_ALLMULTI, IFF_MULTICAST, IFF_NOARP, IFF_PROMISC, IFF_UP};
        use libc::{IFLA_ADDRESS, IFLA_GROUP, IFLA_IFALIAS, IFLA_MASTER, IFLA_MTU, IFLA_TXQLEN};
        // The other flags depend on the carrier, which can change although no script has done
        // anything.
        const FLAGS: u32 = (IFF_UP | IFF_PROMISC | IFF_NOARP | IFF_ALLMULTI | IFF_MULTICAST) as u32;
        const SETTINGS: [u16; 6] =
            [IFLA_ADDRESS, IFLA_MTU, IFLA_MASTER, IFLA_TXQLEN, IFLA_IFALIAS, IFLA_GROUP];
        for link in self.socket.dump(libc::RTM_GETLINK, &[0; LINK_HEADER], &[])? {
            let index = u32_at(&link.header, 4);
            let flags = u32_at(&link.header, 8) & FLAGS;
            let name = link.text(libc::IFLA_IFNAME);
            let state = if flags & IFF_UP as u32 == 0 { "down" } else { "up" };
            let summary = format!("{state}, mtu {}", u32_at(link.get(IFLA_MTU), 0));
            let fact = Fact::new(Subject::Interface, &name, (index, flags, link.only(&SETTINGS)));
            self.facts.push(fact.with_summary(summary));
            self.names.insert(index, name);
        }
        Ok(())
    }

    fn addresses(&mut self) -> io::Result<()> {
        for entry in self.socket.dump(libc::RTM_GETADDR, &[0; ADDRESS_HEADER], &[])? {
            let address =
                parse_ip(entry.get(libc::IFA_LOCAL)).or(parse_ip(entry.get(libc::IFA_ADDRESS)));
            let Some(address) = address.filter(|address| !is_automatic(*address)) else { continue };
            let prefix = entry.header[1];
            let index = u32_at(&entry.header, 4);
            let state = (prefix, index, entry.only(&[libc::IFA_ADDRESS, libc::IFA_LABEL]));
            self.facts.push(Fact::new(Subject::Address, address.to_string(), state));
        }
        Ok(())
    }

    fn routes(&mut self) -> io::Result<()> {
        for route in self.socket.dump(libc::RTM_GETROUTE, &[0; ROUTE_HEADER], &[])? {
            let family = route.header[0];
            let prefix = route.header[1];
            let origin = route.header[5];
            let Some(to) = parse_ip(route.get(libc::RTA_DST)).or(any_address(family)) else {
                continue;
            };
            let table = u32_at(route.get(libc::RTA_TABLE), 0);
            let is_local = table == u32::from(libc::RT_TABLE_LOCAL);
            let is_cached = u32_at(&route.header, 8) & libc::RTM_F_CLONED != 0;
            if is_cached || origin == libc::RTPROT_KERNEL && (is_local || is_automatic(to)) {
                continue;
            }
            let mut name = format!("{to}/{prefix}");
            if let Some(gateway) = parse_ip(route.get(libc::RTA_GATEWAY)) {
                name += &format!(" via {gateway}");
            }
            if let Some(interface) = self.names.get(&u32_at(route.get(libc::RTA_OIF), 0)) {
                name += &format!(" dev {interface}");
            }
            name += &format!(" metric {}", u32_at(route.get(libc::RTA_PRIORITY), 0));
            if table != u32::from(libc::RT_TABLE_MAIN) {
                name += &format!(" table {table}");
            }
            // The header's last four bytes are left out, because they are flags that depend on the
            // carrier.
            let state = (&route.header[..8], route.without(&[libc::RTA_CACHEINFO]));
            self.facts.push(Fact::new(Subject::Route, name, state));
        }
        Ok(())
    }

    fn rules(&mut self) -> io::Result<()> {
        for rule in self.socket.dump(libc::RTM_GETRULE, &[0; RULE_HEADER], &[])? {
            let family = match i32::from(rule.header[0]) {
                libc::AF_INET => "ipv4",
                libc::AF_INET6 => "ipv6",
                _ => continue,
            };
            let [priority, table] = [FRA_PRIORITY, FRA_TABLE].map(|kind| u32_at(rule.get(kind), 0));
            let name = format!("{family} priority {priority} table {table}");
            self.facts.push(Fact::new(Subject::Rule, name, (&rule.header, rule.without(&[]))));
        }
        Ok(())
    }

    fn neighbours(&mut self) -> io::Result<()> {
        for entry in self.socket.dump(libc::RTM_GETNEIGH, &[0; NEIGHBOUR_HEADER], &[])? {
            if u16_at(&entry.header, 8) & libc::NUD_PERMANENT != 0
                && let Some(address) = parse_ip(entry.get(libc::NDA_DST))
            {
                let name = format!("{address} dev {}", self.interface_of(&entry));
                self.facts.push(Fact::new(Subject::Neighbour, name, entry.get(libc::NDA_LLADDR)));
            }
        }
        Ok(())
    }

    /// Reads which qdiscs, classes and filters exist. Their parameters are left out, because the
    /// kernel mixes those with counters and random seeds.
    fn traffic_control(&mut self) -> io::Result<()> {
        let list = |kind, index: u32, parent: u32| {
            let header = [0, index, 0, parent, 0].map(u32::to_ne_bytes);
            self.socket.dump(kind, header.as_flattened(), &[])
        };
        let handle = |object: &DumpedObject| u32_at(&object.header, 8);
        let mut objects = Vec::new();
        for qdisc in self.socket.dump(libc::RTM_GETQDISC, &[0; TRAFFIC_HEADER], &[])? {
            // The kernel's default qdiscs have no handle.
            if handle(&qdisc) == 0 {
                continue;
            }
            let index = u32_at(&qdisc.header, 4);
            let mut parents = vec![handle(&qdisc)];
            let kind = qdisc.text(libc::TCA_KIND);
            if kind == "clsact" {
                parents = CLSACT_PARENTS.into();
            }
            // Only these qdiscs have configured classes. The others list each flow of packets as a
            // class.
            if ["htb", "hfsc", "drr", "qfq"].contains(&&*kind) {
                for class in list(libc::RTM_GETTCLASS, index, handle(&qdisc))? {
                    parents.push(handle(&class));
                    objects.push(("class", class));
                }
            }
            for parent in parents {
                let filters = list(libc::RTM_GETTFILTER, index, parent)?;
                objects.extend(filters.into_iter().map(|filter| ("filter", filter)));
            }
            objects.push(("qdisc", qdisc));
        }
        for (category, object) in objects {
            let kind = object.text(libc::TCA_KIND);
            let interface = self.interface_of(&object);
            let name = format!("{category} {kind} dev {interface}");
            // Handles are left out, because the kernel picks new ones whenever a script builds the
            // same setup again.
            self.facts.push(Fact::new(Subject::Traffic, name, ()));
        }
        Ok(())
    }

    /// Returns the name of an object's interface. The object's header must have the interface's
    /// index at offset 4.
    fn interface_of(&self, object: &DumpedObject) -> &str {
        self.names.get(&u32_at(&object.header, 4)).map_or("?", String::as_str)
    }
}

fn parse_ip(bytes: &[u8]) -> Option<IpAddr> {
    let ipv4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    ipv4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

/// Returns the destination of a default route in this address family.
fn any_address(family: u8) -> Option<IpAddr> {
    match i32::from(family) {
        libc::AF_INET => parse_ip(&[0; 4]),
        libc::AF_INET6 => parse_ip(&[0; 16]),
        _ => None,
    }
}

/// Returns whether the kernel adds this address or route by itself, some time after an interface
/// comes up.
fn is_automatic(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(ipv6) if ipv6.is_unicast_link_local() || ipv6.is_multicast())
}
