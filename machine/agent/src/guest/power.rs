//! Shuts the machine down in order.

use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::process::{WaitId, WaitIdOptions};
use rustix::system::RebootCommand;

use crate::{Agent, Context, Result, system};

/// How long programs have to end, before they are killed.
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) fn off(agent: &Agent) -> Result<()> {
    if system::has_systemd() {
        // systemd(1) has this signal start poweroff.target.
        return signal(1, libc::SIGRTMIN() + 4).to("signal systemd");
    }
    agent.jobs.retire();
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    for number in [libc::SIGTERM, libc::SIGKILL] {
        // It fails if there is nobody to signal.
        let _ = signal(-1, number).and_then(|()| signal(-1, libc::SIGCONT));
        let start = Instant::now();
        while rustix::process::waitid(WaitId::All, peek).is_ok() && start.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(5));
        }
    }
    agent.observer.harvest(agent, true);
    system::sync();
    rustix::system::reboot(RebootCommand::PowerOff).to("switch off")
}

fn signal(process: i32, number: i32) -> io::Result<()> {
    // SAFETY: it takes no pointer.
    if unsafe { libc::kill(process, number) } == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}
