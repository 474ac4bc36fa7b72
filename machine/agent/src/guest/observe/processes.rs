//! Programs that were instrumented elsewhere. They write their counters only when they end in order,
//! so those of a running one are read from its memory.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use store_agent::{Counted, EXITS, Harvest, Probe};

use super::{counted, files, folder};
use crate::fanotify;

pub(super) struct Processes {
    probes: Vec<Probe>,
    starts: Option<File>,
    /// By the ID of each process, its probe and what was last read of it.
    known: BTreeMap<u32, (usize, Vec<u8>)>,
}

impl Processes {
    /// Also gives what becomes readable when a program is started.
    pub(super) fn watch(probes: Vec<Probe>) -> (Self, Option<OwnedFd>) {
        let starts = if probes.is_empty() { None } else { watch_starts() };
        let copy = starts.as_ref().and_then(|it| it.try_clone().ok());
        let mut processes = Self { probes, starts, known: BTreeMap::new() };
        processes.running();
        (processes, copy.map(OwnedFd::from))
    }

    pub(super) fn note_starts(&mut self) {
        while let Some((id, program)) = self.starts.as_ref().and_then(fanotify::next) {
            if let Some(probe) = program.and_then(|program| self.probe_of(&program)) {
                self.known.entry(id as u32).or_insert((probe, Vec::new()));
            }
        }
    }

    pub(super) fn take(&mut self, harvest: &mut Harvest) {
        self.note_starts();
        let running = self.running();
        for (id, (probe, last)) in self.known.iter_mut().filter(|it| running.contains(it.0)) {
            let probe = &self.probes[*probe];
            let name = format!("{} (process {id})", probe.name);
            match read_memory(*id, probe) {
                Ok(bytes) if bytes == *last => {}
                Ok(bytes) => {
                    harvest.files.push(Counted {
                        name,
                        earlier: std::mem::replace(last, bytes.clone()),
                        bytes,
                    });
                }
                Err(why) => harvest
                    .losses
                    .push(format!("{name} still runs, and its counts cannot be read: {why}")),
            }
        }
        for path in files(&folder(EXITS)) {
            let (name, id) = (path.file_name().unwrap_or_default(), writer(&path));
            if name.as_encoded_bytes().starts_with(b"tmp.")
                || id.is_some_and(|id| running.contains(&id))
            {
                continue;
            }
            // LLVM creates its file at the start.
            let Ok(bytes) = fs::read(&path) else { continue };
            if !bytes.is_empty() || id.is_none() {
                let earlier = id.and_then(|id| self.known.remove(&id)).unwrap_or_default().1;
                harvest.files.push(Counted { earlier, ..counted(&path, bytes) });
            }
            let _ = fs::remove_file(&path);
        }
        for (_, (probe, last)) in self.known.extract_if(.., |id, _| !running.contains(id)) {
            let (name, since) =
                (&self.probes[probe].name, if last.is_empty() { "" } else { " in its last step" });
            harvest.losses.push(format!(
                "a process of {name} has ended without writing its counters, as after SIGKILL or another \
                 signal that it does not handle; what it ran{since} is missing"
            ));
        }
    }

    /// The processes that run one of the programs, which are known from then on.
    fn running(&mut self) -> Vec<u32> {
        let all = (!self.probes.is_empty())
            .then(|| fs::read_dir("/proc"))
            .into_iter()
            .flatten()
            .flatten();
        let found = all.flatten().filter_map(|entry| {
            let id = entry.file_name().to_str()?.parse().ok()?;
            let probe = self.probe_of(&File::open(entry.path().join("exe")).ok()?)?;
            self.known.entry(id).or_insert((probe, Vec::new()));
            Some(id)
        });
        found.collect()
    }

    /// By its contents, since it may be a copy.
    fn probe_of(&self, program: &File) -> Option<usize> {
        let size = program.metadata().ok()?.len();
        self.probes.iter().position(|probe| {
            let mut start = vec![0; probe.start.len()];
            probe.size == size
                && program.read_exact_at(&mut start, 0).is_ok()
                && start == probe.start
        })
    }
}

/// The ID in "ID.profraw" or in "covcounters.HASH.ID.TIME".
fn writer(file: &Path) -> Option<u32> {
    match Vec::from_iter(file.file_name()?.to_str()?.split('.'))[..] {
        [id, "profraw"] | ["covcounters", _, id, _] => id.parse().ok(),
        _ => None,
    }
}

fn read_memory(id: u32, probe: &Probe) -> io::Result<Vec<u8>> {
    let vector = fs::read(format!("/proc/{id}/auxv"))?;
    let words = Vec::from_iter(vector.as_chunks().0.iter().copied().map(u64::from_le_bytes));
    let entry =
        words.chunks_exact(2).find(|it| it[0] == libc::AT_ENTRY && !probe.ranges.is_empty());
    let entry = entry.ok_or_else(|| io::Error::other("it is stripped of its symbols"))?[1];
    let (memory, mut bytes) = (File::open(format!("/proc/{id}/mem"))?, probe.header.clone());
    for &(distance, length) in &probe.ranges {
        let at = bytes.len();
        bytes.resize(at + length as usize, 0);
        memory.read_exact_at(&mut bytes[at..], entry.wrapping_add_signed(distance))?;
    }
    Ok(bytes)
}

/// Without it, only the loss of a process that no harvest has seen goes untold.
fn watch_starts() -> Option<File> {
    let starts = fanotify::init(libc::FAN_NONBLOCK | libc::FAN_UNLIMITED_QUEUE).ok()?;
    for path in [c"/", c"/nix/store"] {
        let action = libc::FAN_MARK_ADD | libc::FAN_MARK_FILESYSTEM;
        let _ = fanotify::mark(&starts, action, libc::FAN_OPEN_EXEC, path);
    }
    Some(starts)
}
