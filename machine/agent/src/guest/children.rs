//! Starts child processes and collects their exit statuses.
//!
//! The agent, which is our program inside each machine, is usually that machine's process 1.
//! Process 1 inherits every orphan and must reap it. So a single thread waits for all children, and
//! passes each status through a pipe to the thread that started the child.

use std::collections::HashMap;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Condvar, Mutex};

use rustix::process::{Pid, WaitId, WaitIdOptions, WaitOptions};

/// The processes that the agent has started and not yet reaped.
#[derive(Default)]
pub(crate) struct ChildProcesses {
    /// For each child, the pipe to which its exit status will be written.
    status_pipes: Mutex<HashMap<Pid, PipeWriter>>,
    /// Wakes the reaping thread, which sleeps while the agent has no children.
    child_spawned: Condvar,
}

/// A process that [`ChildProcesses::spawn`] has started.
pub(crate) struct Child {
    pub pid: Pid,
    /// Becomes readable when the process has ended.
    pub exit_pipe: PipeReader,
}

/// Prepares to run the agent's own program in another mode. `mode` is the first argument, which
/// selects the mode.
pub(crate) fn agent_command(mode: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    // At shutdown, systemd spares a process whose name starts with an `@`.
    command.arg0("@store-agent").arg(mode);
    command
}

impl ChildProcesses {
    /// Starts a process. `command` is consumed, which closes the agent's copies of the child's
    /// pipes.
    pub(crate) fn spawn(&self, mut command: Command) -> io::Result<Child> {
        let (exit_pipe, writer) = io::pipe()?;
        // The lock is held across the spawn, so that the child is not reaped before it is
        // registered.
        let mut status_pipes = self.status_pipes.lock().unwrap();
        let pid = Pid::from_child(&command.spawn()?);
        status_pipes.insert(pid, writer);
        self.child_spawned.notify_one();
        Ok(Child { pid, exit_pipe })
    }

    /// Reaps children for ever. This runs on a thread of its own.
    pub(crate) fn reap(&self) -> ! {
        loop {
            // `NOWAIT` blocks until a child has exited, but leaves it to be reaped under the lock.
            let peek = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            let childless = rustix::process::waitid(WaitId::All, peek).is_err();
            let mut status_pipes = self.status_pipes.lock().unwrap();
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                let signal = status.terminating_signal().map(|signal| 128 + signal);
                if let Some(mut writer) = status_pipes.remove(&pid) {
                    // The write fails only if the `Child` has been dropped.
                    let _ = writer.write(&[status.exit_status().or(signal).unwrap_or(0) as u8]);
                }
            }
            if childless && status_pipes.is_empty() {
                drop(self.child_spawned.wait(status_pipes));
            }
        }
    }
}

impl Child {
    /// Waits for the process to end. Returns its exit code, or 128 plus the number of the signal
    /// that killed it.
    pub(crate) fn wait(mut self) -> i32 {
        let mut status = [u8::MAX];
        let _ = self.exit_pipe.read_exact(&mut status);
        status[0].into()
    }
}
