//! Reads a service's `ports`. The host's address in a port is checked and then dropped.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::without_repeats;
use crate::Port;
use crate::context::Context;
use crate::error::Result;
use crate::node::Node;

/// An item of `ports`, split into its parts. A part that is not given is empty.
struct Parts<'a> {
    address: &'a str,
    published: &'a str,
    target: &'a str,
    protocol: &'a str,
}

/// Returns the TCP ports.
pub(super) fn read(context: &Context, service: &Node) -> Result<Vec<Port>> {
    let mut ports = Vec::new();
    for item in service.items_at("ports")? {
        let parts = match item.scalar() {
            Some(text) => split_short_form(text),
            None => read_long_form(item)?,
        };
        let Some(expanded) = expand(&parts) else {
            return Err(item.error("invalid port").with_hint(
                "write [[ADDRESS:]PUBLISHED:]TARGET[/PROTOCOL], with ports from 1 to 65535, or \
                 with ranges of equal length",
            ));
        };
        context.count_bytes(expanded.len() * size_of::<Node>(), &item.origin)?;
        ports.extend(expanded);
    }
    Ok(without_repeats(ports))
}

fn split_short_form(text: &str) -> Parts<'_> {
    let (rest, protocol) = text.split_once('/').unwrap_or((text, ""));
    let (rest, target) = rest.rsplit_once(':').unwrap_or(("", rest));
    let (address, published) = rest.rsplit_once(':').unwrap_or(("", rest));
    Parts { address, published, target, protocol }
}

fn read_long_form(item: &Node) -> Result<Parts<'_>> {
    item.check_keys("target published host_ip protocol app_protocol mode name")?;
    let part = |key| item.get(key).map_or(Ok(""), Node::text);
    Ok(Parts {
        address: part("host_ip")?,
        published: part("published")?,
        target: item.require("target")?.text()?,
        protocol: part("protocol")?,
    })
}

/// Returns the TCP ports that an item stands for, or `None` if the item is invalid.
fn expand(parts: &Parts) -> Option<Vec<Port>> {
    if !parts.address.is_empty() {
        parts.address.trim_matches(['[', ']']).parse::<IpAddr>().ok()?;
    }
    let targets = parse_range(parts.target).filter(|range| *range.start() > 0)?;
    let published = if parts.published.is_empty() { 0..=0 } else { parse_range(parts.published)? };
    let is_any = published == (0..=0);
    // A single target may have a range of published ports to choose from. It gets the first.
    if !is_any && targets.len() > 1 && targets.len() != published.len() {
        return None;
    }
    match parts.protocol.to_ascii_lowercase().as_str() {
        "" | "tcp" => {
            let pairs = targets.zip(published.cycle());
            Some(pairs.map(|(target, published)| Port { target, published }).collect())
        }
        "udp" | "sctp" => Some(Vec::new()),
        _ => None,
    }
}

fn parse_range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty())
}
