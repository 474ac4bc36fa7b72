//! Captures all of a machine's state other than its files as a set of facts, and compares two such
//! sets. A *fact* is one thing that exists in the machine, such as a process or a route. Its
//! *identity* is a hash that changes when the thing changes. `store converge` compares the facts of
//! two moments (*scans*) to report what a configuration script has changed.
//!
//! This module reads systemd units, processes, ports and mounts. The other facts come from
//! [`network`], [`firewall`] and [`kernel`].

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::sync::Arc;

use store_agent::tracking::{Change, ChangeKind, Subject};

use super::fact::{Fact, digest, names_in, read_text, rows};
use super::{IgnoreRules, firewall, kernel, network};
use crate::dbus::with_systemd;
use crate::{OperationContext, Result, system};

/// A process is named by this many characters of its command line.
const MAX_PROCESS_NAME_LENGTH: usize = 200;

/// The facts of one scan, without those whose names the host has asked to ignore.
#[derive(Clone)]
pub(super) struct Facts {
    /// The facts, by subject, identity, and a number that tells duplicates apart, such as two equal
    /// routing rules.
    all: Arc<BTreeMap<(Subject, u64, usize), Fact>>,
    /// The identities of the processes whose parent is init or the agent, which is this process.
    top_processes: BTreeSet<u64>,
    /// All mount points, including the ignored ones.
    pub mount_points: Vec<PathBuf>,
    reusable: Option<ReusableLookups>,
}

/// The results of a scan's slow lookups, which the next scan can often use again.
#[derive(Clone)]
struct ReusableLookups {
    tunables: Arc<kernel::Tunables>,
    trigger_units: Arc<TriggerUnits>,
}

/// systemd's active timer, socket and path units.
#[derive(Default)]
struct TriggerUnits {
    /// The name of each unit, and its invocation ID.
    invocations: Vec<(String, Vec<u8>)>,
    /// How many operations systemd had ever queued, if it had finished them all. A unit starts and stops
    /// through such an operation.
    operation_count: Option<u32>,
}

impl Facts {
    pub(super) fn read(ignored: &IgnoreRules, earlier: Option<&Self>) -> Result<Self> {
        let earlier = earlier.and_then(|facts| facts.reusable.as_ref());
        let mut found = mounts();
        let mount_points = found.iter().map(|mount| PathBuf::from(&mount.name)).collect();
        let mut top_processes = BTreeSet::new();
        for (process, is_top) in processes() {
            if is_top && !ignored.matches_name(Subject::Process, &process.name) {
                top_processes.insert(process.identity);
            }
            found.push(process);
        }
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        found.push(Fact::new(Subject::Hostname, host, ()));
        let trigger_units = TriggerUnits::read(earlier.map(|lookups| &lookups.trigger_units))?;
        found.extend(units(&trigger_units));
        found.extend(ports());
        let network = network::read().context("read the network's configuration")?;
        let tunables = kernel::Tunables::find(earlier.map(|lookups| &lookups.tunables), &network);
        found.extend(network);
        found.extend(firewall::read().context("read the firewall")?);
        found.extend(kernel::read(&tunables));

        let reusable = Some(ReusableLookups { tunables, trigger_units });
        Ok(Self { reusable, ..Self::new(found, ignored, top_processes, mount_points) })
    }

    fn new(
        found: Vec<Fact>,
        ignored: &IgnoreRules,
        top_processes: BTreeSet<u64>,
        mount_points: Vec<PathBuf>,
    ) -> Self {
        let mut all = BTreeMap::new();
        for fact in found.into_iter().filter(|fact| !ignored.matches_name(fact.subject, &fact.name))
        {
            let mut key = (fact.subject, fact.identity, 0);
            while all.contains_key(&key) {
                key.2 += 1;
            }
            all.insert(key, fact);
        }
        Self { all: Arc::new(all), top_processes, mount_points, reusable: None }
    }

    /// Returns whether any process is running that is not ignored.
    pub(super) fn has_programs(&self) -> bool {
        self.all.values().any(|fact| fact.subject == Subject::Process)
    }

    /// Returns whether a program has started since `before`. A daemon's new child does not count.
    pub(super) fn has_new_program(&self, before: &Self) -> bool {
        !self.top_processes.is_subset(&before.top_processes)
    }

    /// Returns whether both scans found the same things. Names are not compared, because a process
    /// may change its command line.
    pub(super) fn has_same_identities(&self, other: &Self) -> bool {
        self.all.keys().eq(other.all.keys())
    }

    /// Lists the differences from these facts to the later facts `now`.
    pub(super) fn changes(&self, now: &Self) -> Vec<Change> {
        // For each name, this has the fact that has disappeared and the fact that has appeared.
        let mut differences = BTreeMap::<_, [Option<&Fact>; 2]>::new();
        for (side, (facts, others)) in [(self, now), (now, self)].into_iter().enumerate() {
            for (_, fact) in facts.all.iter().filter(|(key, _)| !others.all.contains_key(key)) {
                differences.entry((fact.subject, &fact.name)).or_default()[side] = Some(fact);
            }
        }
        let mut changes = Vec::new();
        for ((subject, name), sides) in differences {
            let (how, detail) = match sides {
                [Some(old), Some(new)] => {
                    let summaries = old.summary.as_ref().zip(new.summary.as_ref());
                    let differing = summaries.filter(|(old, new)| old != new);
                    (ChangeKind::Replaced, differing.map(|(old, new)| format!("{old} → {new}")))
                }
                // A sysctl appears and disappears with a network interface or a kernel module, so
                // that is not reported. In a container, the host may have loaded the module.
                _ if subject == Subject::Sysctl => continue,
                [Some(_), None] => (ChangeKind::Removed, None),
                [None, _] => (ChangeKind::Added, None),
            };
            changes.push(Change { subject, name: name.clone(), how, detail });
        }
        changes
    }
}

impl TriggerUnits {
    /// Asks systemd for the units, unless it has done nothing since an `earlier` scan.
    fn read(earlier: Option<&Arc<Self>>) -> Result<Arc<Self>> {
        if !system::has_systemd() {
            return Ok(Arc::default());
        }
        let count = with_systemd(|bus| bus.count("NInstalledJobs"))?;
        if let Some(earlier) = earlier.filter(|earlier| earlier.operation_count == Some(count)) {
            return Ok(earlier.clone());
        }
        let has_finished_all = with_systemd(|bus| bus.count("NJobs"))? == 0;
        let invocations = with_systemd(|bus| bus.invocations(&[".timer", ".socket", ".path"]))?;
        Ok(Arc::new(Self { invocations, operation_count: has_finished_all.then_some(count) }))
    }
}

/// Lists the active units. Each is identified by its invocation ID, which changes when the unit
/// restarts.
fn units(trigger_units: &TriggerUnits) -> Vec<Fact> {
    // systemd keeps a link in this directory for each active unit that has run a program.
    let mut invocations = BTreeMap::new();
    for link in names_in("/run/systemd/units") {
        if let Some(name) = link.strip_prefix("invocation:")
            && let Ok(id) = fs::read_link(format!("/run/systemd/units/{link}"))
        {
            invocations.insert(name.to_owned(), digest(id));
        }
    }
    // These types of unit run no program, so they have no such link.
    for (name, id) in &trigger_units.invocations {
        invocations.insert(name.clone(), digest(id));
    }
    invocations.into_iter().map(|(name, id)| Fact::new(Subject::Unit, name, id)).collect()
}

/// Lists the processes, each with whether its parent is init or the agent. Kernel threads and
/// zombies have no command line, and are left out.
fn processes() -> Vec<(Fact, bool)> {
    let init_and_agent = [1, std::process::id()];
    let others = system::processes().filter(|(id, _)| !init_and_agent.contains(id));
    let found = others.filter_map(|(id, status)| {
        let line = fs::read(format!("/proc/{id}/cmdline")).ok()?;
        let line = String::from_utf8_lossy(&line).replace(['\0', '\n'], " ");
        let name: String = line.trim().chars().take(MAX_PROCESS_NAME_LENGTH).collect();
        if name.is_empty() {
            return None;
        }
        let parent = status.split(' ').nth(1)?;
        // The start time distinguishes processes that have the same ID.
        let start = status.split(' ').nth(19)?;
        let identity = digest((id, start));
        let process = Fact { subject: Subject::Process, name, identity, summary: None };
        Some((process, init_and_agent.contains(&parent.parse().ok()?)))
    });
    found.collect()
}

/// Lists the listening TCP sockets and the unconnected UDP sockets. Each is identified by its
/// inode.
fn ports() -> Vec<Fact> {
    // The codes for these states in proc_pid_net(5).
    const LISTENING: &str = "0A";
    const UNCONNECTED: &str = "07";
    // To list TCP sockets, the kernel walks a large table that all network namespaces share. So
    // protocols that have no sockets are skipped.
    let counts = read_text("/proc/net/sockstat") + &read_text("/proc/net/sockstat6");
    let mut facts = Vec::new();
    for (file, state) in
        [("tcp", LISTENING), ("tcp6", LISTENING), ("udp", UNCONNECTED), ("udp6", UNCONNECTED)]
    {
        if counts.contains(&format!("{}: inuse 0", file.to_uppercase())) {
            continue;
        }
        let protocol = file.trim_end_matches('6');
        facts.extend(rows(&format!("/proc/net/{file}"), |row| {
            if row.get(3) != Some(&state) {
                return None;
            }
            let name = format!("{protocol} {}", format_socket_address(row[1])?);
            Some(Fact::new(Subject::Port, name, row.get(9)?))
        }));
    }
    facts
}

/// Converts an address from proc_pid_net(5) to its usual form. The kernel prints each 32-bit word
/// of an IP address as a hexadecimal number in native byte order.
fn format_socket_address(text: &str) -> Option<String> {
    let (host, port) = text.split_once(':')?;
    let port = u16::from_str_radix(port, 16).ok()?;
    let bits = u128::from_str_radix(host, 16).ok()?;
    if host.len() == 8 {
        return Some(format!("{}:{port}", Ipv4Addr::from((bits as u32).to_le_bytes())));
    }
    let words = [96, 64, 32, 0].map(|shift| ((bits >> shift) as u32).to_le_bytes());
    let address = Ipv6Addr::from(<[u8; 16]>::try_from(words.as_flattened()).ok()?);
    Some(format!("[{address}]:{port}"))
}

/// Lists the mounts from proc_pid_mountinfo(5). The whole line identifies a mount, so a remount
/// with other options is a change.
fn mounts() -> Vec<Fact> {
    rows("/proc/self/mountinfo", |row| {
        let mut mount_point = (*row.get(4)?).to_owned();
        for (escape, character) in
            [(r"\040", " "), (r"\011", "\t"), (r"\012", "\n"), (r"\134", r"\")]
        {
            mount_point = mount_point.replace(escape, character);
        }
        Some(Fact::new(Subject::Mount, mount_point, row))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changes(before: Vec<Fact>, now: Vec<Fact>) -> Vec<(ChangeKind, Option<String>)> {
        let [before, now] = [before, now]
            .map(|found| Facts::new(found, &IgnoreRules(Vec::new()), BTreeSet::new(), Vec::new()));
        before.changes(&now).into_iter().map(|change| (change.how, change.detail)).collect()
    }

    #[test]
    fn socket_addresses_are_decoded() {
        assert_eq!(format_socket_address("0100007F:0050").unwrap(), "127.0.0.1:80");
        assert_eq!(
            format_socket_address("00000000000000000000000001000000:0016").unwrap(),
            "[::1]:22"
        );
    }

    #[test]
    fn a_tunable_is_reported_only_when_its_value_changes() {
        let tunable =
            |value: &str| vec![Fact::new(Subject::Sysctl, "a", value).with_summary(value.into())];
        assert_eq!(
            changes(tunable("0"), tunable("1")),
            [(ChangeKind::Replaced, Some("0 → 1".into()))]
        );
        assert_eq!(changes(tunable("0"), tunable("0")), []);
        assert_eq!(changes(Vec::new(), tunable("1")), []);
    }

    #[test]
    fn a_duplicate_of_an_existing_rule_is_a_change() {
        let rule = || Fact::new(Subject::Rule, "priority 1", ());
        assert_eq!(changes(vec![rule()], vec![rule(), rule()]), [(ChangeKind::Added, None)]);
    }
}
