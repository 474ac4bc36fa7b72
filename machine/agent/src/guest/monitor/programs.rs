//! Tracks which program each process runs. The monitor reads a uprobe's hit some time after it
//! occurred, when the process may have exited or executed another program. `/proc` is therefore not
//! reliable, and this module follows the kernel's perf records instead.
//!
//! The *monitor* is the process in a virtual machine that carries out the breakpoints (*watches*)
//! which a test script sets.

use std::collections::HashMap;
use std::fs;
use std::rc::Rc;

use crate::system;

/// The path of each process's program, by process ID. The path is `None` between an `exec` and the
/// first file that the process maps, which is the new program.
#[derive(Default)]
pub(super) struct Programs(HashMap<u32, Option<Rc<str>>>);

impl Programs {
    /// Starts with the processes that are running now.
    pub(super) fn running() -> Self {
        Self(system::processes().map(|(pid, _)| (pid, Some(program(pid)))).collect())
    }

    /// Returns the program of a process, and falls back to `/proc` for a process that is not known.
    pub(super) fn of(&mut self, pid: u32) -> Rc<str> {
        self.0.entry(pid).or_default().get_or_insert_with(|| program(pid)).clone()
    }

    pub(super) fn fork(&mut self, parent: u32, child: u32) {
        let program = self.of(parent);
        self.0.insert(child, Some(program));
    }

    pub(super) fn exec(&mut self, pid: u32) {
        self.0.insert(pid, None);
    }

    /// Records that a process has mapped `file` as executable code.
    pub(super) fn map(&mut self, pid: u32, file: &[u8]) {
        // An executable stack is mapped before the program, under a name such as `[stack]` or
        // `//anon`.
        let is_file = file.starts_with(b"/") && !file.starts_with(b"//");
        if let Some(program @ None) = self.0.get_mut(&pid).filter(|_| is_file) {
            *program = Some(String::from_utf8_lossy(file).into());
        }
    }

    pub(super) fn exit(&mut self, pid: u32) {
        self.0.remove(&pid);
    }
}

/// Reads the path of a process's program from `/proc`. It is empty for a kernel thread, and for a
/// process that has exited.
pub(super) fn program(pid: u32) -> Rc<str> {
    let path = fs::read_link(format!("/proc/{}/exe", live_thread(pid))).unwrap_or_default();
    path.to_string_lossy().trim_end_matches(" (deleted)").into()
}

/// Returns the ID of a thread that still has the process's memory. The main thread may exit before
/// the others, and its `exe` and `maps` in `/proc` are then unusable.
pub(super) fn live_thread(pid: u32) -> u32 {
    let is_alive = |tid: &u32| fs::read_link(format!("/proc/{tid}/exe")).is_ok();
    if is_alive(&pid) {
        return pid;
    }
    threads(pid).find(is_alive).unwrap_or(pid)
}

/// Lists the IDs of a process's threads.
pub(super) fn threads(pid: u32) -> impl Iterator<Item = u32> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    tasks.filter_map(|task| task.file_name().to_str()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_program_is_the_first_file_mapped_after_exec_and_is_inherited() {
        let mut programs = Programs::default();
        programs.exec(7);
        for file in ["[stack]", "//anon", "/bin/app", "/lib/ld.so"] {
            programs.map(7, file.as_bytes());
        }
        programs.fork(7, 8);
        programs.exit(7);
        assert_eq!(&*programs.of(8), "/bin/app");
    }
}
