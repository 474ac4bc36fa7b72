//! Users and host names, from the files in `/etc`. A static program cannot use the C library's
//! look-ups, which load modules of the guest's own, different C library.

use std::fs;
use std::net::IpAddr;

use crate::{Context, Result};

pub(crate) struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

pub(crate) fn user(name: &str) -> Result<User> {
    let groups = read("/etc/group")?;
    let groups = groups.lines().filter_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
        [_, _, gid, members] if members.split(',').any(|member| member == name) => gid.parse().ok(),
        _ => None,
    });
    let groups: Vec<u32> = groups.collect();
    let found = read("/etc/passwd")?.lines().find_map(|line| {
        let [user, _, uid, gid, _, home, _] = line.split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let (uid, gid) = (uid.parse().ok().filter(|_| user == name)?, gid.parse().ok()?);
        Some(User { uid, gid, groups: groups.clone(), home: home.to_owned() })
    });
    found.ok_or_else(|| format!("there is no user '{name}'"))
}

/// The number of a user in "/etc/passwd", or of a group in "/etc/group". A number is its own.
pub(crate) fn id(file: &str, name: &str) -> Result<u32> {
    let text = read(file)?;
    let mut lines = text.lines().map(|line| line.split(':').collect::<Vec<_>>());
    let listed = lines.find(|fields| fields[0] == name).and_then(|it| it.get(2)?.parse().ok());
    listed.or(name.parse().ok()).ok_or_else(|| format!("there is no '{name}' in {file}"))
}

pub(crate) fn addresses(host: &str) -> Result<Vec<IpAddr>> {
    if let Ok(address) = host.trim_matches(['[', ']']).parse() {
        return Ok(vec![address]);
    }
    let hosts = read("/etc/hosts")?;
    let addresses = hosts.lines().filter_map(|line| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address = words.next()?.parse().ok()?;
        words.any(|name| name.eq_ignore_ascii_case(host)).then_some(address)
    });
    Some(addresses.collect::<Vec<_>>())
        .filter(|addresses| !addresses.is_empty())
        .ok_or_else(|| format!("there is no host '{host}' in /etc/hosts"))
}

pub(crate) fn read(path: &str) -> Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path).to(format_args!("read {path}"))?).into_owned())
}
