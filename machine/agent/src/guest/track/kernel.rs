//! The kernel's own state: tunables, modules, System V IPC objects and block devices.
//!
//! A container shares modules and devices with its host and cannot change them, so those are read
//! only in a guest.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use store_agent::tracking::Subject;

use super::facts::{Fact, names_in, read_text, rows};
use super::tree::hash;
use crate::container;

/// Writable tunables that are not compared.
const SKIPPED: [&str; 10] = [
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
    // The host name is a subject of its own.
    "hostname",
];
/// Partition tables and the superblocks of file systems lie within so many bytes of a disk's start.
const DISK_START: u64 = 128 << 10;

pub(super) fn read() -> Vec<Fact> {
    let mut facts = Vec::new();
    tunables("/proc/sys", &mut facts);
    for kind in ["msg", "sem", "shm"] {
        facts.extend(rows(&format!("/proc/sysvipc/{kind}"), |row| {
            let (key, id) = (row.first()?.parse::<i32>().ok()?, row.get(1)?);
            Some(Fact::new(Subject::Ipc, format!("{kind} {key:#010x}"), id))
        }));
    }
    if container::is_inside() {
        return facts;
    }
    tunables("/sys/kernel/mm", &mut facts);
    facts.extend(rows("/proc/modules", |row| {
        // A module that is loaded again gets a new folder.
        let folder = fs::metadata(format!("/sys/module/{}", row.first()?)).ok()?;
        Some(Fact::new(Subject::Module, row[0], folder.ino()))
    }));
    facts.extend(rows("/proc/swaps", |row| {
        let (file, priority) = (row.first().filter(|it| it.starts_with('/'))?, row.last()?);
        Some(Fact::new(Subject::Device, format!("swap {file}"), priority))
    }));
    facts.extend(names_in("/sys/class/block").filter_map(|name| block_device(&name)));
    facts
}

/// Reads the files under `folder` that this machine may write. The other files are statistics, or
/// belong to a container's host.
fn tunables(folder: &str, facts: &mut Vec<Fact>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let path = format!("{folder}/{name}");
        let Some(kind) = entry.file_type().ok().filter(|_| !SKIPPED.contains(&&*name)) else {
            continue;
        };
        if kind.is_dir() {
            tunables(&path, facts);
        } else if kind.is_file()
            && let Ok(mut file) = File::options().read(true).write(true).open(&path)
        {
            let mut buffer = [0; 4096];
            let length = file.read(&mut buffer).unwrap_or(0);
            let value = String::from_utf8_lossy(&buffer[..length]);
            let name = path.strip_prefix("/proc/sys/").map(|it| it.replace('/', "."));
            let fact = Fact::new(Subject::Sysctl, name.unwrap_or(path), &value);
            facts.push(fact.with_summary(format!("{:.100}", value.trim())));
        }
    }
}

/// `None` for an empty device, such as an unused loop device.
fn block_device(name: &str) -> Option<Fact> {
    let attribute = |file| read_text(&format!("/sys/class/block/{name}/{file}"));
    let size = attribute("size");
    if size.trim() == "0" {
        return None;
    }
    let settings = ["ro", "queue/scheduler", "queue/read_ahead_kb", "loop/backing_file"];
    // An exclusive open fails while a device is in use, which is when its contents change by themselves.
    let unused = File::options().read(true).custom_flags(libc::O_EXCL).open(format!("/dev/{name}"));
    let start = unused.and_then(|device| hash(device.take(DISK_START))).ok();
    Some(Fact::new(Subject::Device, name, (size, settings.map(attribute), start)))
}
