//! Reads the networks that a service is on, its names there, and its `extra_hosts`.

use std::collections::BTreeMap;
use std::mem;
use std::net::IpAddr;

use super::keys::refuse_key;
use super::{find_declaration, without_repeats};
use crate::context::Context;
use crate::error::Result;
use crate::node::{Map, Node, Value};

const DEFAULT_NETWORK: &str = "default";
/// DNS allows this many bytes in a name.
const MAX_HOST_NAME_LENGTH: usize = 253;

/// Maps each network of the service `name` to the service's other names on that network.
pub(super) fn read(
    context: &Context,
    root: &Node,
    name: &str,
    service: &Node,
) -> Result<BTreeMap<String, Vec<String>>> {
    let mut own_names = Vec::new();
    for key in ["container_name", "hostname"] {
        own_names.extend(service.read(key, |node| check_host_name(node.text()?, node))?);
    }
    let mut attachments = service.entries_at("networks")?;
    if let Some(mode) = service.get_nonempty("network_mode") {
        if !attachments.is_empty() {
            return Err(mode.error("a service cannot have both `network_mode` and `networks`"));
        }
        if mode.text()? == "none" {
            return Ok(BTreeMap::new());
        }
    }
    let default = Map::from([(DEFAULT_NETWORK.to_owned(), service.with_value(Value::Null))]);
    if attachments.is_empty() {
        attachments = &default;
    }

    let mut networks = BTreeMap::<String, Vec<String>>::new();
    for (key, attachment) in attachments {
        check_attachment(attachment)?;
        let network = resolve_network(context, root, key, attachment)?;
        let names = networks.entry(network.to_owned()).or_default();
        names.extend(own_names.iter().cloned());
        for alias in attachment.items_at("aliases")? {
            names.push(check_host_name(alias.text()?, alias)?);
        }
        names.retain(|other| other != name);
    }
    Ok(networks)
}

/// Checks the options that a service has on one network.
fn check_attachment(attachment: &Node) -> Result<()> {
    attachment.check_keys(
        "aliases driver_opts gw_priority interface_name ipv4_address ipv6_address link_local_ips \
         mac_address priority",
    )?;
    for key in ["ipv4_address", "ipv6_address", "link_local_ips", "mac_address"] {
        refuse_key(attachment, key, &[], "the test assigns the addresses of machines")?;
    }
    refuse_key(attachment, "interface_name", &[], "the test names the interfaces of machines")
}

/// Checks the declaration of the network `key`, and returns the key that stands for the network.
/// Declarations with the same `name` are one network, for which the first of their keys stands.
fn resolve_network<'a>(
    context: &Context,
    root: &'a Node,
    key: &'a str,
    user: &Node,
) -> Result<&'a str> {
    let declarations = root.entries_at("networks")?;
    if key == DEFAULT_NETWORK && !declarations.contains_key(key) {
        return Ok(key);
    }
    let network = find_declaration(root, "network", key, user)?;
    network.check_keys(
        "attachable driver driver_opts enable_ipv4 enable_ipv6 external internal ipam labels name",
    )?;
    let reason = "a network only connects the machines of the test";
    refuse_key(network, "driver", &["bridge", "overlay", "default"], reason)?;
    refuse_key(network, "enable_ipv4", &["true"], "every network has IPv4")?;

    let Some(name) = network.string_at("name")? else { return Ok(key) };
    // The search is counted, because it repeats for every service on every named network.
    context.count_bytes(declarations.len(), &user.origin)?;
    let has_name = |other: &Node| other.get("name").and_then(Node::scalar) == Some(&name);
    Ok(declarations.iter().find(|(_, other)| has_name(other)).map_or(key, |(first, _)| first))
}

/// Maps each address in `extra_hosts` to its names.
pub(super) fn read_extra_hosts(
    context: &Context,
    service: &Node,
) -> Result<BTreeMap<String, Vec<String>>> {
    let mut hosts = BTreeMap::<String, Vec<String>>::new();
    for item in service.items_at("extra_hosts")? {
        let invalid = || item.error("expected a host name and an IP address, as in `db=10.0.0.1`");
        let text = item.text()?;
        let (name, addresses) =
            text.split_once('=').or_else(|| text.split_once(':')).ok_or_else(invalid)?;
        let name = check_host_name(name, item)?;
        // A machine has no route to the host, so a name for the host is of no use.
        for address in addresses.split(',').filter(|address| *address != "host-gateway") {
            let address: IpAddr =
                address.trim_matches(['[', ']']).parse().map_err(|_| invalid())?;
            context.count_bytes(name.len(), &item.origin)?;
            hosts.entry(address.to_string()).or_default().push(name.clone());
        }
    }
    for names in hosts.values_mut() {
        *names = without_repeats(mem::take(names));
    }
    Ok(hosts)
}

/// Returns `name`, which is all or part of `node`, if it can be written to `/etc/hosts`.
pub(crate) fn check_host_name(name: &str, node: &Node) -> Result<String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if name.is_empty() || name.len() > MAX_HOST_NAME_LENGTH || !name.chars().all(is_allowed) {
        return Err(node
            .error(format!("{} is not a host name", node.origin.quote(name)))
            .with_hint("a host name consists of letters, digits, `.`, `_` and `-`"));
    }
    Ok(name.to_owned())
}
