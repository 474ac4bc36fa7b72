//! Which program each process runs. A hit is read after it has happened, when `/proc` may know
//! nothing of that process any more, so this follows the kernel's records.

use std::collections::HashMap;
use std::fs;
use std::rc::Rc;

use crate::system;

/// `None` stands between an `exec` and its first mapping, which is that of the program.
#[derive(Default)]
pub(super) struct Programs(HashMap<u32, Option<Rc<str>>>);

impl Programs {
    pub(super) fn running() -> Self {
        Self(system::processes().map(|(pid, _)| (pid, Some(program(pid)))).collect())
    }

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

    pub(super) fn map(&mut self, pid: u32, file: &[u8]) {
        // A stack that is executable comes first.
        let is_file = file.starts_with(b"/") && !file.starts_with(b"//");
        if let Some(program @ None) = self.0.get_mut(&pid).filter(|_| is_file) {
            *program = Some(String::from_utf8_lossy(file).into());
        }
    }

    pub(super) fn exit(&mut self, pid: u32) {
        self.0.remove(&pid);
    }
}

/// Empty for a process that is gone, and for one of the kernel's.
pub(super) fn program(pid: u32) -> Rc<str> {
    let path = fs::read_link(format!("/proc/{}/exe", living(pid))).unwrap_or_default();
    path.to_string_lossy().trim_end_matches(" (deleted)").into()
}

/// A thread of a process that has its memory still. The first may have ended before the others.
pub(super) fn living(pid: u32) -> u32 {
    let is_alive = |tid: &u32| fs::read_link(format!("/proc/{tid}/exe")).is_ok();
    Some(pid).filter(is_alive).or_else(|| threads(pid).find(is_alive)).unwrap_or(pid)
}

pub(super) fn threads(pid: u32) -> impl Iterator<Item = u32> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    tasks.filter_map(|task| task.file_name().to_str()?.parse().ok())
}
