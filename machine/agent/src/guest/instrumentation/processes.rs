//! Collects coverage from programs that were instrumented outside `store`, with their compiler's
//! usual runtime.
//!
//! Such a program writes its counter file only when it exits normally. So the counters of a process
//! that is still running are read from its memory. The counters go into a *dump*, which is sent to
//! the host after each piece of the test's Python (each *step*).

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use store_agent::{CounterData, CoverageDump, EXIT_COUNTERS_DIR, ProgramWithCounters};

use super::{counter_data, data_directory, list_files};
use crate::fanotify;

/// The processes that run one of the instrumented programs.
pub(super) struct Processes {
    programs: Vec<ProgramWithCounters>,
    /// A fanotify group that reports each `exec`.
    exec_events: Option<File>,
    /// The processes whose counter files have not been collected yet, by process ID.
    known: BTreeMap<u32, KnownProcess>,
}

struct KnownProcess {
    /// The index of the process's program in [`Processes::programs`].
    program: usize,
    /// The counters that the previous dump read from the process's memory.
    last_counters: Vec<u8>,
}

impl Processes {
    /// Starts to track the processes of these programs. Also returns a descriptor that becomes
    /// readable when [`Self::note_starts`] has work to do.
    pub(super) fn watch(programs: Vec<ProgramWithCounters>) -> (Self, Option<OwnedFd>) {
        let exec_events = if programs.is_empty() { None } else { watch_exec_events() };
        let copy = exec_events.as_ref().and_then(|group| group.try_clone().ok());
        let mut processes = Self { programs, exec_events, known: BTreeMap::new() };
        processes.find_running();
        (processes, copy.map(OwnedFd::from))
    }

    /// Registers the processes that have executed an instrumented program since the last call.
    pub(super) fn note_starts(&mut self) {
        while let Some((pid, file)) = self.exec_events.as_ref().and_then(fanotify::next) {
            if let Some(program) = file.and_then(|file| self.identify(&file)) {
                self.register(pid as u32, program);
            }
        }
    }

    /// Adds the counters of running and of exited processes to a dump. A process that exited
    /// without writing its counters adds a warning.
    pub(super) fn collect_counters(&mut self, dump: &mut CoverageDump) {
        self.note_starts();
        let running = self.find_running();
        self.collect_from_memory(&running, dump);
        self.collect_from_files(&running, dump);
        for (_, process) in self.known.extract_if(.., |pid, _| !running.contains(pid)) {
            let name = &self.programs[process.program].name;
            let since = if process.last_counters.is_empty() { "" } else { " in its last step" };
            dump.losses.push(format!(
                "a process of {name} has ended without writing its counters, as after SIGKILL or another \
                 signal that it does not handle; what it ran{since} is missing"
));
        }
    }

    fn collect_from_memory(&mut self, running: &[u32], dump: &mut CoverageDump) {
        for (pid, process) in self.known.iter_mut().filter(|(pid, _)| running.contains(pid)) {
            let program = &self.programs[process.program];
            let name = format!("{} (process {pid})", program.name);
            match read_memory(*pid, program) {
                Ok(bytes) if bytes == process.last_counters => {}
                Ok(bytes) => {
                    let earlier = std::mem::replace(&mut process.last_counters, bytes.clone());
                    dump.files.push(CounterData { name, earlier, bytes });
                }
                Err(error) => dump
                    .losses
                    .push(format!("{name} still runs, and its counts cannot be read: {error}")),
            }
        }
    }

    /// Collects and deletes the counter files of the processes that have exited.
    fn collect_from_files(&mut self, running: &[u32], dump: &mut CoverageDump) {
        for path in list_files(&data_directory(EXIT_COUNTERS_DIR)) {
            let pid = writer_pid(&path);
            let is_temporary =
                path.file_name().unwrap_or_default().as_encoded_bytes().starts_with(b"tmp.");
            if is_temporary || pid.is_some_and(|pid| running.contains(&pid)) {
                continue;
            }
            let Ok(bytes) = fs::read(&path) else { continue };
            // LLVM's runtime creates its file at startup, so the file is empty if the process was
            // killed.
            if !bytes.is_empty() || pid.is_none() {
                let process = pid.and_then(|pid| self.known.remove(&pid));
                let earlier = process.map(|process| process.last_counters).unwrap_or_default();
                dump.files.push(CounterData { earlier, ..counter_data(&path, bytes) });
            }
            let _ = fs::remove_file(&path);
        }
    }

    /// Registers the processes that are running an instrumented program, and returns their IDs.
    fn find_running(&mut self) -> Vec<u32> {
        let mut running = Vec::new();
        if self.programs.is_empty() {
            return running;
        }
        for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
            if let Ok(pid) = entry.file_name().to_string_lossy().parse()
                && let Ok(file) = File::open(entry.path().join("exe"))
                && let Some(program) = self.identify(&file)
            {
                self.register(pid, program);
                running.push(pid);
            }
        }
        running
    }

    fn register(&mut self, pid: u32, program: usize) {
        self.known.entry(pid).or_insert(KnownProcess { program, last_counters: Vec::new() });
    }

    /// Returns the index of the instrumented program that `file` holds. The contents are compared
    /// and not the path, because the file may be a copy.
    fn identify(&self, file: &File) -> Option<usize> {
        let size = file.metadata().ok()?.len();
        self.programs.iter().position(|program| {
            let mut start = vec![0; program.start.len()];
            program.size == size
                && file.read_exact_at(&mut start, 0).is_ok()
                && start == program.start
        })
    }
}

/// Returns the process ID in the name of a counter file. LLVM names its files "PID.profraw", and Go
/// names its files "covcounters.HASH.PID.TIME".
fn writer_pid(file: &Path) -> Option<u32> {
    match Vec::from_iter(file.file_name()?.to_str()?.split('.'))[..] {
        [pid, "profraw"] | ["covcounters", _, pid, _] => pid.parse().ok(),
        _ => None,
    }
}

/// Reads a running process's counters, in the format of the file that the process would write at
/// its exit.
fn read_memory(pid: u32, program: &ProgramWithCounters) -> io::Result<Vec<u8>> {
    // The auxiliary vector has the address of the entry point, which shows where the program was
    // loaded.
    let auxv = fs::read(format!("/proc/{pid}/auxv"))?;
    let words = Vec::from_iter(auxv.as_chunks().0.iter().copied().map(u64::from_le_bytes));
    let entry =
        words.chunks_exact(2).find(|pair| pair[0] == libc::AT_ENTRY && !program.ranges.is_empty());
    let entry = entry.ok_or_else(|| io::Error::other("the program is stripped of its symbols"))?[1];
    let memory = File::open(format!("/proc/{pid}/mem"))?;
    let mut bytes = program.header.clone();
    for &(offset, length) in &program.ranges {
        let start_offset = bytes.len();
        bytes.resize(start_offset + length as usize, 0);
        memory.read_exact_at(&mut bytes[start_offset..], entry.wrapping_add_signed(offset))?;
    }
    Ok(bytes)
}

/// Subscribes to every `exec` of a file in the root file system or the store. If that fails, the
/// only consequence is a missing warning for a process that starts and is killed between two dumps.
fn watch_exec_events() -> Option<File> {
    let exec_events = fanotify::init(libc::FAN_NONBLOCK | libc::FAN_UNLIMITED_QUEUE).ok()?;
    for path in [c"/", c"/nix/store"] {
        let action = libc::FAN_MARK_ADD | libc::FAN_MARK_FILESYSTEM;
        let _ = fanotify::mark(&exec_events, action, libc::FAN_OPEN_EXEC, path);
    }
    Some(exec_events)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn llvm_and_go_name_their_counter_files_after_the_process() {
        assert_eq!(writer_pid(Path::new("/a/12.profraw")), Some(12));
        assert_eq!(writer_pid(Path::new("/a/covcounters.ab.34.99")), Some(34));
        assert_eq!(writer_pid(Path::new("/a/main.gcda")), None);
    }
}
