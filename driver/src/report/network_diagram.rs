//! Lays out the SVG diagram of a test's network, for the report page.
//!
//! The machines are boxes in a row. Each VLAN is a horizontal line below them, and each network
//! interface is a vertical line from its machine down to its VLAN. All lengths are in pixels.

use std::collections::BTreeSet;

use askama::Template;

use super::TestReport;

/// The space to the left of the first machine, which holds the names of the VLANs.
const LEFT_MARGIN: usize = 80;
const BOX_HEIGHT: usize = 34;
const BOX_PADDING: usize = 20;
const BOX_GAP: usize = 16;
const VLAN_SPACING: usize = 52;
const INTERFACE_SPACING: usize = 14;
/// The estimated width of a character in a machine's name.
const CHARACTER_WIDTH: usize = 8;
/// The space for an interface's name and address.
const LABEL_WIDTH: usize = 110;

#[derive(Template)]
#[template(path = "network_diagram.html")]
pub(super) struct NetworkDiagram<'a> {
    width: usize,
    height: usize,
    machines: Vec<MachineBox<'a>>,
    interfaces: Vec<InterfaceLine<'a>>,
    vlans: Vec<VlanLine>,
}

struct MachineBox<'a> {
    name: &'a str,
    x: usize,
    width: usize,
}

struct InterfaceLine<'a> {
    name: &'a str,
    addresses: &'a [String],
    /// The point at which the interface meets its VLAN.
    x: usize,
    y: usize,
}

struct VlanLine {
    number: u16,
    y: usize,
}

impl<'a> NetworkDiagram<'a> {
    /// Returns `None` if the test has no machines.
    pub(super) fn new(report: &'a TestReport) -> Option<Self> {
        if report.machines.is_empty() {
            return None;
        }
        let vlans: BTreeSet<u16> = report.network.iter().map(|interface| interface.vlan).collect();
        let vlan_y = |vlan: u16| BOX_HEIGHT + VLAN_SPACING * (1 + vlans.range(..vlan).count());

        let mut machines = Vec::new();
        let mut interfaces = Vec::new();
        let mut left = LEFT_MARGIN;
        for name in &report.machines {
            let mut x = left;
            // The last interface is drawn leftmost, so that its line, which is usually the longest,
            // does not cross the labels of the others.
            for record in report.network.iter().rev().filter(|record| record.machine == *name) {
                x += INTERFACE_SPACING;
                interfaces.push(InterfaceLine {
                    name: &record.interface,
                    addresses: &record.addresses,
                    x,
                    y: vlan_y(record.vlan),
                });
            }
            let name_width = CHARACTER_WIDTH * name.chars().count() + BOX_PADDING;
            let width = name_width.max(x - left + LABEL_WIDTH);
            machines.push(MachineBox { name, x: left, width });
            left += width + BOX_GAP;
        }
        Some(Self {
            width: left,
            height: BOX_HEIGHT + VLAN_SPACING * vlans.len() + 12,
            machines,
            interfaces,
            vlans: vlans.iter().map(|&number| VlanLine { number, y: vlan_y(number) }).collect(),
        })
    }
}
