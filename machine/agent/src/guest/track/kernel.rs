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

use store_agent::tracking::Subject;

use super::fact::{Fact, names_in, read_text, rows};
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

pub(super) fn read() -> Vec<Fact> {
    let mut facts = Vec::new();
    read_tunables("/proc/sys", &mut facts);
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
    read_tunables("/sys/kernel/mm", &mut facts);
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

/// Adds a fact for each file under `directory` that this machine may write. The other files are
/// statistics, or belong to a container's host.
fn read_tunables(directory: &str, facts: &mut Vec<Fact>) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let path = format!("{directory}/{name}");
        let Some(kind) = entry.file_type().ok().filter(|_| !SKIPPED_TUNABLES.contains(&&*name))
        else {
            continue;
        };
        if kind.is_dir() {
            read_tunables(&path, facts);
        } else if kind.is_file()
            && let Ok(mut file) = File::options().read(true).write(true).open(&path)
        {
            let mut buffer = [0; 4096];
            let length = file.read(&mut buffer).unwrap_or(0);
            let value = String::from_utf8_lossy(&buffer[..length]);
            let name = path.strip_prefix("/proc/sys/").map(|relative| relative.replace('/', "."));
            let fact = Fact::new(Subject::Sysctl, name.unwrap_or(path), &value);
            facts.push(fact.with_summary(format!("{:.100}", value.trim())));
        }
    }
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
