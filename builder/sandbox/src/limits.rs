//! Limits on a sandbox's memory and number of processes, which work without cgroups.
//!
//! The kernel offers no event for these limits, so the caller polls
//! [`SandboxProcess::exceeded_limit`], which measures the sandbox through `/proc`. To keep a fork bomb
//! from doing harm between two measurements, the kernel also enforces a somewhat higher process limit.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;

/// The resource limits of a sandbox. `None` means unlimited.
#[derive(Clone, Copy, Debug, Default)]
pub struct SandboxLimits {
    /// Bytes of memory. This counts the pages that processes have written, and files in `/tmp` and `/dev`.
    pub memory: Option<u64>,
    /// The number of processes and threads.
    pub processes: Option<u64>,
    /// The size in bytes of each of `/tmp`, `/dev` and `/dev/shm`. A write beyond that size fails.
    pub tmpfs_size: Option<u64>,
}

/// A limit that a sandbox has exceeded, with the value of that limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExceededLimit {
    Memory(u64),
    Processes(u64),
}

/// What `/proc/PID/stat` says about a process.
#[derive(Debug, PartialEq)]
struct ProcessStat {
    pid: u32,
    parent_pid: u32,
    threads: u64,
    /// This includes shared pages, so the sum over a sandbox can be far more than the sandbox uses.
    resident_bytes: u64,
}

/// A process's proportional set size, in which each page is divided among the processes that map it.
struct ProportionalMemory {
    anonymous_bytes: u64,
    shared_bytes: u64,
}

impl SandboxLimits {
    /// Measures the sandbox whose init process is `init_pid`, and returns a limit that it exceeds.
    pub(crate) fn find_exceeded(&self, init_pid: u32) -> Option<ExceededLimit> {
        if self.memory.is_none() && self.processes.is_none() {
            return None;
        }
        let processes = descendants(init_pid);
        let threads: u64 = processes.iter().map(|process| process.threads).sum();
        if let Some(limit) = self.processes
            && threads > limit
        {
            return Some(ExceededLimit::Processes(limit));
        }

        let limit = self.memory?;
        let tmpfs_bytes = tmpfs_usage(processes.first()?.pid);
        // The resident sizes are a cheap upper bound. The exact sizes are slow to read, and are
        // needed only if that bound exceeds the limit.
        let resident_bytes: u64 = processes.iter().map(|process| process.resident_bytes).sum();
        if tmpfs_bytes + resident_bytes <= limit {
            return None;
        }
        let mut anonymous_bytes = 0;
        let mut shared_bytes = 0;
        for memory in processes.iter().filter_map(proportional_memory) {
            anonymous_bytes += memory.anonymous_bytes;
            shared_bytes += memory.shared_bytes;
        }
        // The shared memory may be mappings of the tmpfs files, which must not be counted twice.
        (anonymous_bytes + shared_bytes.max(tmpfs_bytes) > limit)
            .then_some(ExceededLimit::Memory(limit))
    }

    /// Returns the process limit for the kernel to enforce. It is a quarter higher than the
    /// sandbox's own limit, plus 16. If the two were equal, the kernel would make `fork` fail
    /// first, and a measurement could never report that the limit was exceeded.
    pub(crate) fn kernel_process_limit(&self) -> Option<u64> {
        self.processes.map(|limit| limit.saturating_add(limit / 4 + 16))
    }
}

/// Returns `None` if the process has ended.
fn proportional_memory(process: &ProcessStat) -> Option<ProportionalMemory> {
    let text = match fs::read_to_string(format!("/proc/{}/smaps_rollup", process.pid)) {
        Ok(text) => text,
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            return Some(ProportionalMemory {
                anonymous_bytes: process.resident_bytes,
                shared_bytes: 0,
            });
        }
        Err(_) => return None,
    };
    let bytes_of = |field| {
        let value = text.lines().find_map(|line| line.strip_prefix(field))?;
        Some(value.trim_end_matches("kB").trim().parse::<u64>().ok()? << 10)
    };
    Some(ProportionalMemory {
        anonymous_bytes: bytes_of("Pss_Anon:")? + bytes_of("SwapPss:").unwrap_or(0),
        shared_bytes: bytes_of("Pss_Shmem:")?,
    })
}

/// Returns all processes of a sandbox except init. Init adopts orphans, so no process is missed.
fn descendants(init_pid: u32) -> Vec<ProcessStat> {
    let Ok(entries) = fs::read_dir("/proc") else { return Vec::new() };
    let mut children_by_parent: HashMap<u32, Vec<ProcessStat>> = HashMap::new();
    for entry in entries.flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok())
            && let Ok(stat) = fs::read(format!("/proc/{pid}/stat"))
            && let Some(process) = parse_stat(pid, &stat)
        {
            children_by_parent.entry(process.parent_pid).or_default().push(process);
        }
    }
    let mut found = children_by_parent.remove(&init_pid).unwrap_or_default();
    let mut next = 0;
    while let Some(process) = found.get(next) {
        found.extend(children_by_parent.remove(&process.pid).unwrap_or_default());
        next += 1;
    }
    found
}

/// Parses the contents of `/proc/PID/stat`. The field numbers are those of proc_pid_stat(5).
fn parse_stat(pid: u32, stat: &[u8]) -> Option<ProcessStat> {
    // Field 2 is the command's name in parentheses, and may contain any byte.
    let after_name = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
    let fields: Vec<_> = after_name.split(' ').collect();
    let field = |number: usize| fields.get(number - 2)?.parse::<u64>().ok();
    Some(ProcessStat {
        pid,
        parent_pid: field(4)? as u32,
        threads: field(20)?,
        resident_bytes: field(24)? * rustix::param::page_size() as u64,
    })
}

/// Returns the bytes in use on the tmpfs mounts of the sandbox that the process `pid` runs in.
fn tmpfs_usage(pid: u32) -> u64 {
    let mut bytes = 0;
    for directory in ["tmp", "dev", "dev/shm"] {
        if let Ok(stats) = rustix::fs::statfs(format!("/proc/{pid}/root/{directory}"))
            && stats.f_type == libc::TMPFS_MAGIC
        {
            bytes += (stats.f_blocks - stats.f_bfree) * stats.f_bsize as u64;
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stat_line_is_parsed_whatever_the_command_is_called() {
        let stat = b"7 (a) \xff 1) S 3 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 5 0 0 0 2 0";
        let resident_bytes = 2 * rustix::param::page_size() as u64;
        let expected = ProcessStat { pid: 7, parent_pid: 3, threads: 5, resident_bytes };
        assert_eq!(parse_stat(7, stat), Some(expected));
    }
}
