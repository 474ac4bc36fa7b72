//! A machine's state other than its files. This module reads units, processes, ports and mounts, and
//! gathers the rest from [`network`], [`firewall`] and [`kernel`].

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::sync::Arc;

use store_agent::tracking::{Change, How, Subject};

use super::{Noise, firewall, kernel, network};
use crate::bus::ask;
use crate::{Context, Result, system};

/// So much of a command line names a process.
const NAME_LIMIT: usize = 200;

/// One thing that exists in the machine.
pub(super) struct Fact {
    subject: Subject,
    name: String,
    /// Differs once the thing has been changed, or replaced by another of the same name.
    identity: u64,
    /// A few words about its state, for the report.
    summary: Option<String>,
}

#[derive(Clone)]
pub(super) struct Facts {
    /// The key ends with a number that tells duplicates apart, such as two equal routing rules.
    all: Arc<BTreeMap<(Subject, u64, usize), Fact>>,
    /// The identities of the processes whose parent is init or the agent.
    top_processes: BTreeSet<u64>,
    /// Noise included.
    pub mount_points: Vec<PathBuf>,
}

impl Fact {
    /// The thing counts as unchanged while its name and its `state` stay the same.
    pub(super) fn new(subject: Subject, name: impl Into<String>, state: impl Hash) -> Self {
        let name = name.into();
        Self { subject, identity: digest((&name, state)), name, summary: None }
    }

    pub(super) fn with_summary(self, summary: String) -> Self {
        Self { summary: Some(summary), ..self }
    }
}

impl Facts {
    pub(super) fn read(noise: &Noise) -> Result<Self> {
        let mut found = mounts();
        let mount_points = found.iter().map(|mount| PathBuf::from(&mount.name)).collect();
        let mut top_processes = BTreeSet::new();
        for (process, is_top) in processes() {
            if is_top && !noise.has(Subject::Process, &process.name) {
                top_processes.insert(process.identity);
            }
            found.push(process);
        }
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        found.push(Fact::new(Subject::Hostname, host, ()));
        found.extend(units()?);
        found.extend(ports());
        found.extend(network::read().to("read the network's configuration")?);
        found.extend(firewall::read().to("read the firewall")?);
        found.extend(kernel::read());

        let mut all = BTreeMap::new();
        for fact in found.into_iter().filter(|it| !noise.has(it.subject, &it.name)) {
            let mut key = (fact.subject, fact.identity, 0);
            while all.contains_key(&key) {
                key.2 += 1;
            }
            all.insert(key, fact);
        }
        Ok(Self { all: Arc::new(all), top_processes, mount_points })
    }

    pub(super) fn has_programs(&self) -> bool {
        self.all.values().any(|fact| fact.subject == Subject::Process)
    }

    /// Whether a program has started since `before`. A daemon's new child does not count.
    pub(super) fn has_new_program(&self, before: &Self) -> bool {
        !self.top_processes.is_subset(&before.top_processes)
    }

    /// A process may change its name.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        self.all.keys().eq(other.all.keys())
    }

    pub(super) fn changes(&self, now: &Self) -> Vec<Change> {
        // For each name, the fact that has gone and the fact that has come.
        let mut differences = BTreeMap::<_, [Option<&Fact>; 2]>::new();
        for (side, (these, others)) in [(self, now), (now, self)].into_iter().enumerate() {
            for (_, fact) in these.all.iter().filter(|(key, _)| !others.all.contains_key(key)) {
                differences.entry((fact.subject, &fact.name)).or_default()[side] = Some(fact);
            }
        }
        let mut changes = Vec::new();
        for ((subject, name), sides) in differences {
            let (how, detail) = match sides {
                [Some(old), Some(new)] => {
                    let summaries = old.summary.as_ref().zip(new.summary.as_ref());
                    let differing = summaries.filter(|(old, new)| old != new);
                    (How::Replaced, differing.map(|(old, new)| format!("{old} → {new}")))
                }
                // Tunables come and go with an interface or a module, which may be the host's.
                _ if subject == Subject::Sysctl => continue,
                [Some(_), None] => (How::Removed, None),
                [None, _] => (How::Added, None),
            };
            changes.push(Change { subject, name: name.clone(), how, detail });
        }
        changes
    }
}

/// The active units, each identified by its invocation ID.
fn units() -> Result<Vec<Fact>> {
    // systemd has a link here for each active unit that has run a program.
    let mut invocations = BTreeMap::new();
    for link in names_in("/run/systemd/units") {
        if let Some(name) = link.strip_prefix("invocation:")
            && let Ok(id) = fs::read_link(format!("/run/systemd/units/{link}"))
        {
            invocations.insert(name.to_owned(), digest(id));
        }
    }
    if system::has_systemd() {
        for (name, id) in ask(|bus| bus.invocations(&[".timer", ".socket", ".path"]))? {
            invocations.insert(name, digest(id));
        }
    }
    Ok(invocations.into_iter().map(|(name, id)| Fact::new(Subject::Unit, name, id)).collect())
}

/// Each process, with whether its parent is init or the agent. Threads of the kernel and zombies have
/// no command line, and are left out.
fn processes() -> Vec<(Fact, bool)> {
    let own = [1, std::process::id()];
    let others = system::processes().filter(|(id, _)| !own.contains(id));
    let found = others.filter_map(|(id, status)| {
        let line = fs::read(format!("/proc/{id}/cmdline")).ok()?;
        let line = String::from_utf8_lossy(&line).replace(['\0', '\n'], " ");
        let name: String = line.trim().chars().take(NAME_LIMIT).collect();
        if name.is_empty() {
            return None;
        }
        let (parent, start) = (status.split(' ').nth(1)?, status.split(' ').nth(19)?);
        let identity = digest((id, start));
        let process = Fact { subject: Subject::Process, name, identity, summary: None };
        Some((process, own.contains(&parent.parse().ok()?)))
    });
    found.collect()
}

/// Each by its socket's inode.
fn ports() -> Vec<Fact> {
    const LISTENING: &str = "0A";
    const UNCONNECTED: &str = "07";
    // To list TCP's sockets, the kernel goes through a table of all the host's.
    let counts = read_text("/proc/net/sockstat") + &read_text("/proc/net/sockstat6");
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
            Some(Fact::new(Subject::Port, name, row.get(9)?))
        })
    });
    found.collect()
}

/// proc_pid_mountinfo(5). A remount changes the options, and so the mount.
fn mounts() -> Vec<Fact> {
    rows("/proc/self/mountinfo", |row| {
        let escapes = [(r"\040", " "), (r"\011", "\t"), (r"\012", "\n"), (r"\134", r"\")];
        let at = escapes.iter().fold((*row.get(4)?).to_owned(), |at, it| at.replace(it.0, it.1));
        Some(Fact::new(Subject::Mount, at, row))
    })
}

pub(super) fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn ipv4(digits: &str) -> Option<Ipv4Addr> {
    u32::from_str_radix(digits, 16).ok().map(|bits| bits.to_le_bytes().into())
}

pub(super) fn rows<T>(file: &str, parse: impl Fn(&[&str]) -> Option<T>) -> Vec<T> {
    read_text(file)
        .lines()
        .filter_map(|line| parse(&Vec::from_iter(line.split_whitespace())))
        .collect()
}

pub(super) fn read_text(file: &str) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned()
}

pub(super) fn names_in(folder: &str) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
}
