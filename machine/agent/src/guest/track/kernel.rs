//! Reads the kernel's own state for the change tracker: tunables (such as sysctls), modules, System
//! V IPC objects and block devices.
//!
//! The *change tracker* scans a machine before and after each run of a configuration script, so
//! that `store converge` can report what the script changes. A *fact* is one thing that a scan
//! finds, with a hash of its state.
//!
//! A container shares modules and devices with its host and cannot change them, so they are read
//! only in a virtual machine.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::Arc;

use store_agent::tracking::Subject;

use super::fact::{Fact, digest, names_in, read_text, rows};
use super::tree::hash;
use crate::system;

/// Writable tunables that are not compared.
const SKIPPED_TUNABLES: [&str; 10] = [
    // The kernel changes these by itself.
    "hung_task_warnings",
    "ns_last_pid",
    "perf_event_max_sample_rate",
    "tainted",
    "tcp_fastopen_key",
    // Reading these has an effect: a mount, a refresh of statistics, or a warning in the log.
    "binfmt_misc",
    "stat_refresh",
    "base_reachable_time",
    "retrans_time",
    // The host name is tracked separately.
    "hostname",
];
/// Partition tables and file system superblocks lie within this many bytes of a disk's start.
const DISK_HEADER_SIZE: u64 = 128 << 10;

/// The paths of the tunables that this machine may write. The other files among them are statistics, or belong
/// to a container's host. Finding the paths takes much longer than reading them.
pub(super) struct Tunables {
    paths: Vec<String>,
    /// A hash of the network's configuration and of the loaded modules. A tunable appears or disappears only
    /// when one of those changes.
    found_for: u64,
}

impl Tunables {
    /// Finds the tunables, unless those of an `earlier` scan are still right. `network` has this scan's facts
    /// about the network.
    pub(super) fn find(earlier: Option<&Arc<Self>>, network: &[Fact]) -> Arc<Self> {
        let modules = read_text("/proc/modules");
        let module_names: Vec<_> = modules.lines().map(|line| line.split(' ').next()).collect();
        let found_for =
            digest((module_names, Vec::from_iter(network.iter().map(|fact| fact.identity))));
        if let Some(earlier) = earlier.filter(|earlier| earlier.found_for == found_for) {
            return earlier.clone();
        }
        let mut paths = Vec::new();
        find_writable_files("/proc/sys", &mut paths);
        if !system::is_container() {
            find_writable_files("/sys/kernel/mm", &mut paths);
        }
        Arc::new(Self { paths, found_for })
    }
}

pub(super) fn read(tunables: &Tunables) -> Vec<Fact> {
    let mut facts: Vec<_> = tunables.paths.iter().filter_map(|path| read_tunable(path)).collect();
    for kind in ["msg", "sem", "shm"] {
        facts.extend(rows(&format!("/proc/sysvipc/{kind}"), |row| {
            let key = row.first()?.parse::<i32>().ok()?;
            let id = row.get(1)?;
            Some(Fact::new(Subject::Ipc, format!("{kind} {key:#010x}"), id))
        }));
    }
    if system::is_container() {
        return facts;
    }
    facts.extend(rows("/proc/modules", |row| {
        // A module that is loaded again gets a new directory in sysfs, with a new inode number.
        let directory = fs::metadata(format!("/sys/module/{}", row.first()?)).ok()?;
        Some(Fact::new(Subject::Module, row[0], directory.ino()))
    }));
    facts.extend(rows("/proc/swaps", |row| {
        let file = row.first().filter(|file| file.starts_with('/'))?;
        let priority = row.last()?;
        Some(Fact::new(Subject::Device, format!("swap {file}"), priority))
    }));
    facts.extend(names_in("/sys/class/block").filter_map(|name| block_device(&name)));
    facts
}

fn find_writable_files(directory: &str, paths: &mut Vec<String>) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let path = format!("{directory}/{name}");
        let Some(kind) = entry.file_type().ok().filter(|_| !SKIPPED_TUNABLES.contains(&&*name))
        else {
            continue;
        };
        if kind.is_dir() {
            find_writable_files(&path, paths);
        } else if kind.is_file() && File::options().read(true).write(true).open(&path).is_ok() {
            paths.push(path);
        }
    }
}

fn read_tunable(path: &str) -> Option<Fact> {
    let mut buffer = [0; 4096];
    let length = File::open(path).ok()?.read(&mut buffer).unwrap_or(0);
    let value = String::from_utf8_lossy(&buffer[..length]);
    let name =
        path.strip_prefix("/proc/sys/").map_or(path.into(), |relative| relative.replace('/', "."));
    Some(Fact::new(Subject::Sysctl, name, &value).with_summary(format!("{:.100}", value.trim())))
}

/// Describes a block device. Returns `None` for an empty one, such as an unused loop device.
fn block_device(name: &str) -> Option<Fact> {
    let attribute = |file| read_text(&format!("/sys/class/block/{name}/{file}"));
    let size = attribute("size");
    if size.trim() == "0" {
        return None;
    }
    let settings = ["ro", "queue/scheduler", "queue/read_ahead_kb", "loop/backing_file"];
    // An open with `O_EXCL` fails while the device is mounted or otherwise in use. Its contents
    // then change by themselves, so they are not compared.
    let unused = File::options().read(true).custom_flags(libc::O_EXCL).open(format!("/dev/{name}"));
    let start = unused.and_then(|device| hash(device.take(DISK_HEADER_SIZE))).ok();
    Some(Fact::new(Subject::Device, name, (size, settings.map(attribute), start)))
}
