//! What a machine is beside its files: units, processes, ports, mounts and routes.

use std::collections::BTreeMap;
use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;

use store_agent::tracking::{Change, How, Subject};

use super::Noise;
use crate::system;

/// So much of a command line names a process.
const NAME_LIMIT: usize = 200;

/// The name of each, by what tells it from an earlier one of that name.
#[derive(Clone)]
pub(super) struct Facts {
    all: BTreeMap<(Subject, String), String>,
    /// Noise included.
    pub mount_points: Vec<PathBuf>,
}

type Found = Vec<(String, String)>;

impl Facts {
    pub(super) fn read(noise: &Noise) -> Self {
        let (mounts, named) = (mounts(), |name: String| (name.clone(), name));
        let mount_points = mounts.iter().map(|(_, at)| at.into()).collect();
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let kinds = [
            (Subject::Unit, units()),
            (Subject::Process, processes()),
            (Subject::Port, ports()),
            (Subject::Mount, mounts),
            (Subject::Route, routes().into_iter().map(named).collect()),
            (Subject::Interface, names_in("/sys/class/net").map(named).collect()),
            (Subject::Address, addresses().into_iter().map(named).collect()),
            (Subject::Sysctl, settings()),
            (Subject::Hostname, vec![named(host)]),
        ];
        let all = kinds.into_iter().flat_map(|(subject, found)| {
            let found = found.into_iter().filter(move |(_, name)| !noise.has(subject, name));
            found.map(move |(identity, name)| ((subject, identity), name))
        });
        Self { all: all.collect(), mount_points }
    }

    pub(super) fn has_programs(&self) -> bool {
        self.all.keys().any(|(subject, _)| *subject == Subject::Process)
    }

    /// A process may change its name.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        self.all.keys().eq(other.all.keys())
    }

    pub(super) fn compare(&self, now: &Self, tell: &mut dyn FnMut(Change)) {
        let mut changes = BTreeMap::new();
        for (these, others, how) in [(self, now, How::Removed), (now, self, How::Added)] {
            for (key, name) in these.all.iter().filter(|(key, _)| !others.all.contains_key(key)) {
                let known = changes.entry((key.0, name)).or_insert(how);
                *known = if *known == how { how } else { How::Replaced };
            }
        }
        for ((subject, name), how) in changes {
            tell(Change { subject, name: name.clone(), how, detail: None });
        }
    }
}

/// systemd has a link here for each unit that is active, which names this run of it.
fn units() -> Found {
    let links = names_in("/run/systemd/units").filter_map(|link| {
        let run = fs::read_link(format!("/run/systemd/units/{link}")).ok()?;
        Some((run.display().to_string(), link.strip_prefix("invocation:")?.to_owned()))
    });
    links.collect()
}

/// Threads of the kernel and zombies have no command line.
fn processes() -> Found {
    let others = system::processes().filter(|(id, _)| ![1, std::process::id()].contains(id));
    let found = others.filter_map(|(id, status)| {
        let line = fs::read(format!("/proc/{id}/cmdline")).ok()?;
        let line = String::from_utf8_lossy(&line).replace(['\0', '\n'], " ");
        let name: String = line.trim().chars().take(NAME_LIMIT).collect();
        let start = status.split(' ').nth(19)?;
        (!name.is_empty()).then(|| (format!("{id} {start}"), name))
    });
    found.collect()
}

/// Each by its socket's inode.
fn ports() -> Found {
    const LISTENING: &str = "0A";
    const UNCONNECTED: &str = "07";
    // To list TCP's sockets, the kernel goes through a table of all the host's.
    let counts = read("/proc/net/sockstat") + &read("/proc/net/sockstat6");
    let kinds =
        [("tcp", LISTENING), ("tcp6", LISTENING), ("udp", UNCONNECTED), ("udp6", UNCONNECTED)];
    let used = kinds
        .into_iter()
        .filter(|it| !counts.contains(&format!("{}: inuse 0", it.0.to_uppercase())));
    let found = used.flat_map(|(file, state)| {
        rows(&format!("/proc/net/{file}"), |row| {
            let (host, port) =
                row.get(1)?.split_once(':').filter(|_| row.get(3) == Some(&state))?;
            let host = match (ipv4(host), u128::from_str_radix(host, 16).ok()?) {
                (Some(host), _) if !file.ends_with('6') => host.to_string(),
                // Each of its four words is in the host's byte order.
                (_, bits) => {
                    let words = [96, 64, 32, 0].map(|shift| ((bits >> shift) as u32).to_le_bytes());
                    format!(
                        "[{}]",
                        Ipv6Addr::from(<[u8; 16]>::try_from(words.as_flattened()).ok()?)
                    )
                }
            };
            let name = format!("{} {host}:{}", &file[..3], u16::from_str_radix(port, 16).ok()?);
            Some(((*row.get(9)?).to_owned(), name))
        })
    });
    found.collect()
}

/// proc_pid_mountinfo(5). A remount changes the options, and so the mount.
fn mounts() -> Found {
    rows("/proc/self/mountinfo", |row| {
        let escapes = [(r"\040", " "), (r"\011", "\t"), (r"\012", "\n"), (r"\134", r"\")];
        let at = escapes.iter().fold((*row.get(4)?).to_owned(), |at, it| at.replace(it.0, it.1));
        Some((format!("{} {} {} {}", row[0], row[4], row.get(5)?, row.last()?), at))
    })
}

fn routes() -> Vec<String> {
    const LOCAL: u32 = 0x8000_0000;
    let via = |gateway: String| {
        if ["0.0.0.0", "::"].contains(&&*gateway) {
            String::new()
        } else {
            format!(" via {gateway}")
        }
    };
    let four = rows("/proc/net/route", |row| {
        let [card, to, gateway, _, _, _, metric, mask, ..] = row else { return None };
        let (prefix, via) = (ipv4(mask)?.to_bits().count_ones(), via(ipv4(gateway)?.to_string()));
        Some(format!("{}/{prefix}{via} dev {card} metric {metric}", ipv4(to)?))
    });
    let six = rows("/proc/net/ipv6_route", |row| {
        let [to, prefix, _, _, gateway, metric, _, _, flags, card] = row else { return None };
        let [to, prefix, gateway, metric, flags] =
            [to, prefix, gateway, metric, flags].map(|it| u128::from_str_radix(it, 16).ok());
        let (to, via) = (Ipv6Addr::from(to?), via(Ipv6Addr::from(gateway?).to_string()));
        // The kernel adds these by itself, some time after a card is up.
        let is_own = flags? as u32 & LOCAL != 0 || to.is_multicast() || to.is_unicast_link_local();
        (!is_own).then_some(format!("{to}/{}{via} dev {card} metric {}", prefix?, metric?))
    });
    [four, six].concat()
}

/// But for those that the kernel gives a card by itself.
fn addresses() -> Vec<String> {
    let trie = read("/proc/net/fib_trie");
    let lines = trie.lines().zip(trie.lines().skip(1));
    let four = lines
        .filter(|it| it.1.contains("/32 host LOCAL"))
        .filter_map(|it| Some(it.0.rsplit_once(' ')?.1.to_owned()));
    let six = rows("/proc/net/if_inet6", |row| {
        let address = Ipv6Addr::from(u128::from_str_radix(row.first()?, 16).ok()?);
        (!address.is_unicast_link_local()).then(|| address.to_string())
    });
    four.chain(six).collect()
}

/// Those of the network as a whole, but for a key that the kernel draws when it is first needed.
fn settings() -> Found {
    let folders = ["net/core", "net/ipv4", "net/ipv4/conf/all", "net/ipv6/conf/all"];
    let files = folders.iter().flat_map(|it| {
        names_in(&format!("/proc/sys/{it}")).map(move |name| format!("{it}/{name}"))
    });
    let own = files.filter(|it| !it.ends_with("_key"));
    own.map(|it| (format!("{it} {}", read(&format!("/proc/sys/{it}"))), it.replace('/', ".")))
        .collect()
}

fn ipv4(digits: &str) -> Option<Ipv4Addr> {
    u32::from_str_radix(digits, 16).ok().map(|bits| bits.to_le_bytes().into())
}

fn rows<T>(file: &str, parse: impl Fn(&[&str]) -> Option<T>) -> Vec<T> {
    read(file).lines().filter_map(|line| parse(&Vec::from_iter(line.split_whitespace()))).collect()
}

fn read(file: &str) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned()
}

fn names_in(folder: &str) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
}
