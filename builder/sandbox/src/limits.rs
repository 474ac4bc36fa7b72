//! Limits on a sandbox's memory and processes, with no need for cgroups.
//!
//! The caller measures now and then, through [`Process::excess`]. So that a fork bomb does no harm
//! between two looks, the kernel also refuses processes, some way above the limit.

use std::collections::HashMap;
use std::fs;

use crate::Process;

#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// In bytes: what its processes have written to, and its files in `/tmp` and `/dev`.
    pub memory: Option<u64>,
    /// Threads count.
    pub processes: Option<u64>,
    /// In bytes, for each of `/tmp`, `/dev` and `/dev/shm`. A write past it fails.
    pub files: Option<u64>,
}

/// A limit that was passed, with its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Excess {
    Memory(u64),
    Processes(u64),
}

struct Member {
    id: u32,
    threads: u64,
    /// With what it shares, so the sum over a sandbox may be far too much.
    resident: u64,
}

impl Limits {
    /// How many processes the kernel is to allow.
    pub(crate) fn backstop(&self) -> Option<u64> {
        self.processes.map(|limit| limit.saturating_add(limit / 4 + 16))
    }
}

impl Process {
    /// Looks at every process of the host, which takes about a millisecond for each hundred.
    pub fn excess(&self) -> Option<Excess> {
        let Limits { memory, processes, .. } = self.limits;
        let members = memory.or(processes).map(|_| descendants(self.id))?;
        let threads: u64 = members.iter().map(|member| member.threads).sum();
        if let Some(limit) = processes.filter(|limit| threads > *limit) {
            return Some(Excess::Processes(limit));
        }
        let (limit, files) = (memory?, members.first().map(|first| files_in_memory(first.id))?);
        if files + members.iter().map(|member| member.resident).sum::<u64>() <= limit {
            return None;
        }
        let shares = members.iter().filter_map(Member::share);
        let (private, shared) = shares.fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        // What is shared may be those very files.
        (private + shared.max(files) > limit).then_some(Excess::Memory(limit))
    }
}

impl Member {
    /// Its part of the private and of the shared memory that it uses. `None` if it has ended.
    fn share(&self) -> Option<(u64, u64)> {
        let text = match fs::read_to_string(format!("/proc/{}/smaps_rollup", self.id)) {
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                return Some((self.resident, 0));
            }
            text => text.ok()?,
        };
        let field = |name| {
            let line = text.lines().find_map(|line| line.strip_prefix(name))?;
            Some(line.trim_end_matches("kB").trim().parse::<u64>().ok()? << 10)
        };
        Some((field("Pss_Anon:")? + field("SwapPss:").unwrap_or(0), field("Pss_Shmem:")?))
    }
}

/// Orphans go to the sandbox's first process, so none escapes this.
fn descendants(first: u32) -> Vec<Member> {
    let mut children: HashMap<u32, Vec<Member>> = HashMap::new();
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    for (parent, member) in entries.filter_map(|it| status(it.file_name().to_str()?.parse().ok()?))
    {
        children.entry(parent).or_default().push(member);
    }
    let (mut members, mut next) = (children.remove(&first).unwrap_or_default(), 0);
    while let Some(Member { id, .. }) = members.get(next) {
        members.extend(children.remove(id).unwrap_or_default());
        next += 1;
    }
    members
}

/// With the parent's ID. proc_pid_stat(5) numbers the fields; the second, a name, may hold anything.
fn status(id: u32) -> Option<(u32, Member)> {
    let bytes = fs::read(format!("/proc/{id}/stat")).ok()?;
    let fields: Vec<_> =
        str::from_utf8(bytes.rsplit(|byte| *byte == b')').next()?).ok()?.split(' ').collect();
    let field = |number: usize| fields.get(number - 2)?.parse::<u64>().ok();
    let resident = field(24)? * rustix::param::page_size() as u64;
    Some((field(4)? as u32, Member { id, threads: field(20)?, resident }))
}

fn files_in_memory(id: u32) -> u64 {
    let folders = ["tmp", "dev", "dev/shm"].iter();
    let systems =
        folders.flat_map(|folder| rustix::fs::statfs(format!("/proc/{id}/root/{folder}")));
    let in_memory = systems.filter(|system| system.f_type == libc::TMPFS_MAGIC);
    in_memory.map(|system| (system.f_blocks - system.f_bfree) * system.f_bsize as u64).sum()
}
