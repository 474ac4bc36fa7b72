//! Starts processes and learns of their ends. The first process inherits every orphan, so one
//! thread waits for all children, and tells whoever started each.

use std::collections::HashMap;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Condvar, Mutex};

use rustix::process::{Pid, WaitId, WaitIdOptions, WaitOptions};

#[derive(Default)]
pub(crate) struct Children {
    started: Mutex<HashMap<Pid, PipeWriter>>,
    has_more: Condvar,
}

pub(crate) struct Child {
    pub pid: Pid,
    /// Becomes readable when the process has ended.
    pub end: PipeReader,
}

/// The agent's own program, in the role that `word` names.
pub(crate) fn own_program(word: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    // At shutdown, systemd spares a process whose name starts with an `@`.
    command.arg0("@store-agent").arg(word);
    command
}

impl Children {
    /// Takes `command`, so that the ends of pipes which it holds are closed.
    pub(crate) fn spawn(&self, mut command: Command) -> io::Result<Child> {
        let (end, writer) = io::pipe()?;
        // Held throughout, so that nothing is reaped before it is listed.
        let mut started = self.started.lock().unwrap();
        let pid = Pid::from_child(&command.spawn()?);
        started.insert(pid, writer);
        self.has_more.notify_one();
        Ok(Child { pid, end })
    }

    pub(crate) fn reap(&self) -> ! {
        loop {
            let peek = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            let childless = rustix::process::waitid(WaitId::All, peek).is_err();
            let mut started = self.started.lock().unwrap();
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                let signal = status.terminating_signal().map(|signal| 128 + signal);
                if let Some(mut writer) = started.remove(&pid) {
                    // It fails only if nobody cares any more.
                    let _ = writer.write(&[status.exit_status().or(signal).unwrap_or(0) as u8]);
                }
            }
            if childless && started.is_empty() {
                drop(self.has_more.wait(started));
            }
        }
    }
}

impl Child {
    /// The status as a shell gives it.
    pub(crate) fn wait(mut self) -> i32 {
        let mut status = [u8::MAX];
        let _ = self.end.read_exact(&mut status);
        status[0].into()
    }
}
