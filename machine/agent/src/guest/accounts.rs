//! Looks up users, groups and host names in the files in `/etc`.
//!
//! The agent, which is our statically linked program inside each machine, cannot use the C
//! library's functions for this. Those functions load NSS modules, and the machine's modules belong
//! to a different C library than the one that is linked into the agent.

use std::fs;
use std::net::IpAddr;

use crate::{OperationContext, Result};

/// The identity that a process needs to run as a user.
#[derive(Debug, PartialEq)]
pub(crate) struct Credentials {
    pub uid: u32,
    pub gid: u32,
    /// The supplementary groups.
    pub groups: Vec<u32>,
    pub home: String,
}

pub(crate) fn user(name: &str) -> Result<Credentials> {
    let group = read("/etc/group")?;
    let passwd = read("/etc/passwd")?;
    find_user(&passwd, &group, name).ok_or_else(|| format!("there is no user '{name}'"))
}

/// Returns the ID of a user if `file` is "/etc/passwd", or of a group if it is "/etc/group". A name
/// that is not listed may be the ID itself.
pub(crate) fn id(file: &str, name: &str) -> Result<u32> {
    let text = read(file)?;
    let listed = records(&text)
        .find(|fields| fields[0] == name)
        .and_then(|fields| fields.get(2)?.parse().ok());
    listed.or(name.parse().ok()).ok_or_else(|| format!("there is no '{name}' in {file}"))
}

/// Resolves a literal IP address, or a name in `/etc/hosts`.
pub(crate) fn addresses(host: &str) -> Result<Vec<IpAddr>> {
    if let Ok(address) = host.trim_matches(['[', ']']).parse() {
        return Ok(vec![address]);
    }
    let addresses = find_addresses(&read("/etc/hosts")?, host);
    if addresses.is_empty() {
        return Err(format!("there is no host '{host}' in /etc/hosts"));
    }
    Ok(addresses)
}

/// Reads a text file, replacing any invalid UTF-8.
pub(crate) fn read(path: &str) -> Result<String> {
    let bytes = fs::read(path).context(format_args!("read {path}"))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Splits each line into its colon-separated fields.
fn records(text: &str) -> impl Iterator<Item = Vec<&str>> {
    text.lines().map(|line| line.split(':').collect())
}

fn find_user(passwd: &str, group: &str, name: &str) -> Option<Credentials> {
    let groups: Vec<u32> = records(group)
        .filter_map(|fields| match fields[..] {
            [_, _, gid, members] if members.split(',').any(|member| member == name) => {
                gid.parse().ok()
            }
            _ => None,
        })
        .collect();
    records(passwd).find_map(|fields| match fields[..] {
        [user, _, uid, gid, _, home, _] if user == name => Some(Credentials {
            uid: uid.parse().ok()?,
            gid: gid.parse().ok()?,
            groups: groups.clone(),
            home: home.to_owned(),
        }),
        _ => None,
    })
}

fn find_addresses(hosts: &str, host: &str) -> Vec<IpAddr> {
    let addresses = hosts.lines().filter_map(|line| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address = words.next()?.parse().ok()?;
        words.any(|name| name.eq_ignore_ascii_case(host)).then_some(address)
    });
    addresses.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_has_the_groups_that_list_its_exact_name() {
        let passwd = "ann:x:1000:100::/home/ann:/bin/sh\n";
        let group = "sudo:x:27:bob,ann\nadm:x:4:anna\n";
        let expected =
            Credentials { uid: 1000, gid: 100, groups: vec![27], home: "/home/ann".into() };
        assert_eq!(find_user(passwd, group, "ann"), Some(expected));
        assert_eq!(find_user(passwd, group, "bob"), None);
    }

    #[test]
    fn host_names_ignore_case_and_comments() {
        let hosts = "10.0.0.1 a Server\n10.0.0.2 b # server\n";
        assert_eq!(find_addresses(hosts, "server"), [IpAddr::from([10, 0, 0, 1])]);
    }
}
