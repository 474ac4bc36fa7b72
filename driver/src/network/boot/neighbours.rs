//! Computes the ARP and NDP entries that a test's machine gets in advance, if it runs as a
//! container and the test has many machines.
//!
//! The host's kernel holds at most 1,024 learned neighbour entries for all its containers together,
//! and 33 containers that talk to each other would fill that table. The entries from this module
//! are added as "externally learned", which the kernel does not count towards that limit.

use std::sync::Arc;

use store_agent::{Interface, Neighbour};
use store_vmimage::Manifest;

/// With up to this many other machines, a container discovers its neighbours with ARP and NDP, as a
/// virtual machine does.
const MAX_DISCOVERED_MACHINES: usize = 8;

/// Returns an entry for each address that another of `machines` has on one of the VLANs of
/// `container`. Returns no entries for a small network.
pub(super) fn static_neighbours(
    machines: &[Arc<Manifest>],
    container: &Manifest,
) -> Vec<Neighbour> {
    let mut neighbours = Vec::new();
    if machines.len() <= MAX_DISCOVERED_MACHINES + 1 {
        return neighbours;
    }
    let others = machines.iter().filter(|other| other.name != container.name);
    for (vlan, interface) in others.flat_map(|other| interfaces_by_vlan(other)) {
        let Some(mac) = interface.mac else { continue };
        for (own_vlan, own_interface) in interfaces_by_vlan(container) {
            if own_vlan != vlan {
                continue;
            }
            for address in interface.ip_addresses() {
                neighbours.push(Neighbour { interface: own_interface.name.clone(), address, mac });
            }
        }
    }
    neighbours
}

/// Returns each network interface of a machine, with the number of its VLAN.
fn interfaces_by_vlan(manifest: &Manifest) -> impl Iterator<Item = (&u16, &Interface)> {
    manifest.hardware.vlans.iter().zip(&manifest.setup.interfaces)
}
