//! Draws a network: the machines in a row, a line for each VLAN below them, and a drop for each card.

use std::collections::BTreeSet;

use store_markup::escape;

use super::{Card, Report};

/// In pixels.
const LEFT: usize = 80;
const BOX_HEIGHT: usize = 34;
const ROW: usize = 52;
const CHARACTER: usize = 8;
/// Between the drops of one machine.
const SPACING: usize = 14;
/// Room for an interface's name and address.
const LABEL: usize = 110;

pub(super) fn network(report: &Report) -> String {
    let vlans: BTreeSet<_> = report.network.iter().map(|card| card.vlan).collect();
    let row = |vlan: &u16| BOX_HEIGHT + ROW * (1 + vlans.range(..vlan).count());
    let (mut shapes, mut labels, mut left) = (String::new(), String::new(), LEFT);
    for machine in &report.machines {
        let cards: Vec<_> = report.network.iter().filter(|card| card.machine == *machine).collect();
        let drops = SPACING * cards.len();
        let width = (CHARACTER * machine.chars().count() + 20).max(drops + LABEL);
        shapes += &format!(
            "<rect x=\"{left}\" y=\"1\" width=\"{width}\" height=\"{BOX_HEIGHT}\" rx=\"5\"/>\
             <text x=\"{}\" y=\"23\" text-anchor=\"middle\">{}</text>\n",
            left + width / 2,
            escape(machine)
        );
        for (at, Card { interface, vlan, addresses, .. }) in cards.into_iter().rev().enumerate() {
            let (x, y, top) = (left + SPACING * (at + 1), row(vlan), BOX_HEIGHT + 1);
            shapes += &format!(
                "<line x1=\"{x}\" y1=\"{top}\" x2=\"{x}\" y2=\"{y}\"/>\
                 <circle cx=\"{x}\" cy=\"{y}\" r=\"5\"><title>{}</title></circle>\n",
                escape(&addresses.join("\n"))
            );
            for (text, y) in
                [Some(interface), addresses.first()].into_iter().flatten().zip([y - 24, y - 10])
            {
                labels += &format!(
                    "<text class=\"small\" x=\"{}\" y=\"{y}\">{}</text>\n",
                    x + 6,
                    escape(text)
                );
            }
        }
        left += width + 16;
    }
    for (vlan, y) in vlans.iter().map(|vlan| (vlan, row(vlan))) {
        shapes += &format!(
            "<text x=\"0\" y=\"{}\">VLAN {vlan}</text>\
             <line class=\"vlan\" x1=\"{}\" y1=\"{y}\" x2=\"{left}\" y2=\"{y}\"/>\n",
            y + 4,
            LEFT - 12
        );
    }
    let height = BOX_HEIGHT + ROW * vlans.len() + 12;
    match report.machines.is_empty() {
        true => String::new(),
        false => format!(
            "<div class=\"drawing\"><svg role=\"img\" aria-label=\"The network\" width=\"{left}\" \
             height=\"{height}\">\n{shapes}{labels}</svg></div>\n"
        ),
    }
}
