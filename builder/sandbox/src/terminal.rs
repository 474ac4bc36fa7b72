//! Runs a sandbox interactively, on the caller's standard input, output and error.
//!
//! The caller's terminal never becomes the sandbox's controlling terminal, because the command could
//! then inject keystrokes into the caller's shell. The sandbox gets a pseudo-terminal of its own
//! instead, and threads relay input and output between the two terminals.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions};

use crate::{Mount, Sandbox, SandboxError, SandboxProcess, raw_mode};

/// How often the input relay checks the window's size, and whether the sandbox has ended. The relay
/// polls because the only event for a resize is SIGWINCH, and a library must not take over the
/// program's signal handlers.
const POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// Connects the caller's terminal to a sandbox until it is dropped. Drop it after the sandbox has ended.
pub struct TerminalAttachment {
    /// This is `None` if the caller is not in the foreground of a terminal.
    relay_thread: Option<JoinHandle<()>>,
}

struct PseudoTerminal {
    /// The end that the relay reads and writes.
    master: File,
    /// The end that the sandbox gets.
    slave: OwnedFd,
}

impl Sandbox {
    /// Runs the command to its end, with the caller's standard input, output and error.
    pub fn run_attached(self) -> Result<ExitStatus, SandboxError> {
        let (process, _attachment) = self.spawn_attached([0, 1, 2])?;
        Ok(process.wait())
    }

    /// Starts the command, and passes it the caller's standard input, output and error as the three
    /// descriptors in `numbers`. The first number has to be 0.
    pub fn spawn_attached(
        mut self,
        numbers: [RawFd; 3],
    ) -> Result<(SandboxProcess, TerminalAttachment), SandboxError> {
        let stdin = io::stdin();
        let stdout = io::stdout();
        let stderr = io::stderr();
        let terminal = if raw_mode::is_in_foreground() && stdout.is_terminal() {
            Some(
                self.open_terminal()
                    .map_err(|cause| SandboxError::setup("open a terminal", cause))?,
            )
        } else {
            None
        };
        let streams = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()];
        for (number, stream) in numbers.into_iter().zip(streams) {
            let source = match &terminal {
                Some(terminal) if stream.is_terminal() => terminal.slave.as_fd(),
                _ => stream,
            };
            let copy = source.try_clone_to_owned();
            self.descriptor(
                number,
                copy.map_err(|cause| SandboxError::setup("copy a descriptor", cause))?,
            );
        }
        // This closes the caller's copy of the slave, so that the relay ends when the sandbox does.
        let master = terminal.map(|terminal| terminal.master);
        let process = self.spawn()?;
        let mut relay_thread = None;
        if let Some(master) = master {
            raw_mode::enable()
                .map_err(|cause| SandboxError::setup("set the terminal up", cause))?;
            relay_thread = Some(thread::spawn(move || relay(&master)));
        }
        Ok((process, TerminalAttachment { relay_thread }))
    }

    /// Opens a pseudo-terminal for the sandbox, with the settings and size of the caller's terminal.
    fn open_terminal(&mut self) -> io::Result<PseudoTerminal> {
        let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        pty::unlockpt(&master)?;
        let slave_path = pty::ptsname(&master, Vec::new())?;
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let slave = rustix::fs::open(&slave_path, flags, Mode::empty())?;
        termios::tcsetattr(&slave, OptionalActions::Now, &termios::tcgetattr(io::stdin())?)?;
        termios::tcsetwinsize(&master, termios::tcgetwinsize(io::stdin())?)?;
        // This gives the terminal a path inside the sandbox, which `ttyname` needs.
        self.mount("/dev/console", Mount::Device(OsStr::from_bytes(slave_path.as_bytes()).into()));
        self.has_terminal = true;
        Ok(PseudoTerminal { master: master.into(), slave })
    }
}

impl Drop for TerminalAttachment {
    fn drop(&mut self) {
        if let Some(relay_thread) = self.relay_thread.take() {
            let _ = relay_thread.join();
            raw_mode::restore();
        }
    }
}

/// Relays input and output until no process in the sandbox has the pseudo-terminal open.
fn relay(master: &File) {
    let has_ended = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| relay_input(master, &has_ended));
        relay_output(master);
        has_ended.store(true, Ordering::Relaxed);
    });
}

fn relay_input(mut master: &File, has_ended: &AtomicBool) {
    let stdin = io::stdin();
    let mut buffer = [0; 1024];
    while !has_ended.load(Ordering::Relaxed) {
        if let Ok(size) = termios::tcgetwinsize(&stdin) {
            // The kernel sends SIGWINCH to the sandbox only if the size has changed.
            let _ = termios::tcsetwinsize(master, size);
        }
        if poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&POLL_INTERVAL)) == Ok(1) {
            let Ok(length @ 1..) = rustix::io::read(&stdin, &mut buffer) else { return };
            let _ = master.write_all(&buffer[..length]);
        }
    }
}

fn relay_output(mut master: &File) {
    let mut stdout = io::stdout();
    let mut buffer = [0; 16 << 10];
    while let Ok(length @ 1..) = master.read(&mut buffer) {
        let _ = stdout.write_all(&buffer[..length]).and_then(|()| stdout.flush());
    }
}
