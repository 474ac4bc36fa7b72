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

/// Looks up `USER` or `USER:GROUP`, where each part is a name or a number. The rules are those of Docker's
/// `--user`. A container image need not have the account files.
pub(crate) fn user(text: &str) -> Result<Credentials> {
    let (name, group) = text.split_once(':').unwrap_or((text, ""));
    let [passwd, groups] = ["/etc/passwd", "/etc/group"].map(|file| read(file).unwrap_or_default());
    let mut user =
        find_user(&passwd, &groups, name).ok_or_else(|| format!("there is no user '{name}'"))?;
    if !group.is_empty() {
        user.gid = id("/etc/group", group)?;
        user.groups.clear();
    }
    Ok(user)
}

/// Returns the ID of a user if `file` is "/etc/passwd", or of a group if it is "/etc/group". A name
/// that is not listed may be the ID itself.
pub(crate) fn id(file: &str, name: &str) -> Result<u32> {
    let text = read(file).unwrap_or_default();
    let listed = records(&text)
        .find(|fields| fields[0] == name)
        .and_then(|fields| fields.get(2)?.parse().ok());
    listed.or(numeric_id(name)).ok_or_else(|| format!("there is no '{name}' in {file}"))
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

/// Returns the ID that a name stands for even if no account file lists it.
fn numeric_id(name: &str) -> Option<u32> {
    if name == "root" { Some(0) } else { name.parse().ok() }
}

fn find_user(passwd: &str, group: &str, name_or_id: &str) -> Option<Credentials> {
    let is_match =
        |fields: &Vec<&str>| fields.len() == 7 && [fields[0], fields[2]].contains(&name_or_id);
    let Some(fields) = records(passwd).find(is_match) else {
        let uid = numeric_id(name_or_id)?;
        let home = if uid == 0 { "/root" } else { "/" };
        return Some(Credentials { uid, gid: 0, groups: Vec::new(), home: home.into() });
    };
    let name = fields[0];
    let groups: Vec<u32> = records(group)
        .filter_map(|fields| match fields[..] {
            [_, _, gid, members] if members.split(',').any(|member| member == name) => {
                gid.parse().ok()
            }
            _ => None,
        })
        .collect();
    let home = fields[5].to_owned();
    Some(Credentials { uid: fields[2].parse().ok()?, gid: fields[3].parse().ok()?, groups, home })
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
        assert_eq!(find_user(passwd, group, "1000"), find_user(passwd, group, "ann"));
        let unlisted = Credentials { uid: 7, gid: 0, groups: Vec::new(), home: "/".into() };
        assert_eq!(find_user(passwd, group, "7"), Some(unlisted));
    }

    #[test]
    fn host_names_ignore_case_and_comments() {
        let hosts = "10.0.0.1 a Server\n10.0.0.2 b # server\n";
        assert_eq!(find_addresses(hosts, "server"), [IpAddr::from([10, 0, 0, 1])]);
    }
}
