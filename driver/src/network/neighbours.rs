//! Tells a container of its neighbours, where there are many.
//!
//! A kernel holds 1,024 entries of ARP for all its containers together, which 33 of them would fill.

use store_agent::{Interface, Neighbour};
use store_vmimage::Manifest;

use super::Network;

/// Up to so many other machines, a container looks for them as a guest does.
const FEW: usize = 8;

impl Network<'_> {
    pub(super) fn neighbours(&self, own: &Manifest) -> Vec<Neighbour> {
        let others = self.rig.manifests.iter().filter(|other| other.name != own.name);
        let theirs = others.flat_map(|other| cards(other));
        let pairs = theirs.flat_map(|(vlan, card)| {
            cards(own).filter(move |it| it.0 == vlan).map(move |(_, ours)| (ours, card))
        });
        let all = pairs.flat_map(|(ours, card)| {
            card.ip_addresses().filter_map(move |address| {
                Some(Neighbour { interface: ours.name.clone(), address, mac: card.mac? })
            })
        });
        all.filter(|_| self.nodes.len() > FEW + 1).collect()
    }
}

/// Each with its VLAN.
fn cards(manifest: &Manifest) -> impl Iterator<Item = (&u16, &Interface)> {
    manifest.hardware.vlans.iter().zip(&manifest.setup.interfaces)
}
