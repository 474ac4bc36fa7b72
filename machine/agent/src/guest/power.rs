//! Shuts the machine down cleanly. If systemd is running, it does the work. Otherwise the agent,
//! our program that is then the machine's init, ends all processes, sends the last coverage
//! counters to the host, and flushes the disks.

use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::process::{WaitId, WaitIdOptions};
use rustix::system::RebootCommand;

use crate::{Agent, OperationContext, Result, system};

/// How long processes may take to end after each signal.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) fn power_off(agent: &Agent) -> Result<()> {
    agent.job_starts.cancel_all();
    if system::has_systemd() {
        // This signal makes systemd start `poweroff.target`. See systemd(1).
        return signal(1, libc::SIGRTMIN() + 4).context("signal systemd");
    }
    agent.jobs.prepare_for_shutdown();
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    for number in [libc::SIGTERM, libc::SIGKILL] {
        // A stopped process handles SIGTERM only after SIGCONT. `kill(-1)` fails if there is no
        // other process.
        let _ = signal(-1, number).and_then(|()| signal(-1, libc::SIGCONT));
        let start = Instant::now();
        // `waitid` fails once no child is left. It has no timeout, and another thread does the
        // reaping, so this polls.
        while rustix::process::waitid(WaitId::All, peek).is_ok() && start.elapsed() < STOP_TIMEOUT {
            thread::sleep(Duration::from_millis(5));
        }
    }
    agent.instrumentation.dump_coverage(agent, true);
    system::sync();
    rustix::system::reboot(RebootCommand::PowerOff).context("switch off")
}

fn signal(process: i32, number: i32) -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    if unsafe { libc::kill(process, number) } == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}
