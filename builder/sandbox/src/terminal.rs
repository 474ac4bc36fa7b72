//! Runs a sandbox on the caller's standard streams.
//!
//! The caller's terminal is never the sandbox's controlling one, through which it could type into
//! the caller's shell. It gets a terminal of its own, and what is typed and shown is passed on.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitStatus;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, Termios};

use crate::{Error, Mount, Process, Sandbox, held};

/// How soon a new size of the window, or the end, is noticed.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// How the caller's terminal was set, for as long as it is raw.
static SETTINGS: Mutex<Option<Termios>> = Mutex::new(None);

/// While it lasts, the caller's terminal is the sandbox's. Drop it after the sandbox has ended.
pub struct Attachment(Option<JoinHandle<()>>);

impl Sandbox {
    /// Runs the command to its end, with the caller's standard input, output and error.
    pub fn run_attached(self) -> Result<ExitStatus, Error> {
        let (process, _attachment) = self.spawn_attached([0, 1, 2])?;
        Ok(process.wait())
    }

    /// Hands over the caller's standard input, output and error under these numbers. The first has
    /// to be 0.
    pub fn spawn_attached(mut self, numbers: [RawFd; 3]) -> Result<(Process, Attachment), Error> {
        let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
        let in_foreground = termios::tcgetpgrp(&stdin) == Ok(rustix::process::getpgrp());
        let terminal = (in_foreground && stdout.is_terminal()).then(|| self.open_terminal());
        let terminal =
            terminal.transpose().map_err(|cause| Error::setup("open a terminal", cause))?;
        for (number, ours) in
            numbers.into_iter().zip([stdin.as_fd(), stdout.as_fd(), stderr.as_fd()])
        {
            let theirs = terminal.as_ref().filter(|_| ours.is_terminal()).map(|it| it.1.as_fd());
            let copy = theirs.unwrap_or(ours).try_clone_to_owned();
            self.descriptor(
                number,
                copy.map_err(|cause| Error::setup("copy a descriptor", cause))?,
            );
        }
        let master = terminal.map(|(master, _)| master);
        let process = self.spawn()?;
        let relay = master.map(|master| make_raw().map(|()| thread::spawn(move || relay(&master))));
        let relay =
            relay.transpose().map_err(|cause| Error::setup("set the terminal up", cause))?;
        Ok((process, Attachment(relay)))
    }

    /// Our end and the sandbox's, set like the caller's terminal.
    fn open_terminal(&mut self) -> io::Result<(File, OwnedFd)> {
        let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        pty::unlockpt(&master)?;
        let name = pty::ptsname(&master, Vec::new())?;
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let theirs = rustix::fs::open(&name, flags, Mode::empty())?;
        termios::tcsetattr(&theirs, OptionalActions::Now, &termios::tcgetattr(io::stdin())?)?;
        termios::tcsetwinsize(&master, termios::tcgetwinsize(io::stdin())?)?;
        // So that it has a name inside.
        self.mount("/dev/console", Mount::Device(OsStr::from_bytes(name.as_bytes()).into()));
        self.has_terminal = true;
        Ok((master.into(), theirs))
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if self.0.take().map(JoinHandle::join).is_some() {
            restore();
        }
    }
}

/// Whether the caller's terminal is raw, so that a line end on it takes a carriage return too.
pub fn is_raw() -> bool {
    held(&SETTINGS).is_some()
}

/// Undoes [`make_raw`], if that is in force.
pub(crate) fn restore() {
    if let Some(settings) = held(&SETTINGS).take() {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &settings);
    }
}

fn make_raw() -> io::Result<()> {
    let mut settings = termios::tcgetattr(io::stdin())?;
    *held(&SETTINGS) = Some(settings.clone());
    settings.make_raw();
    Ok(termios::tcsetattr(io::stdin(), OptionalActions::Now, &settings)?)
}

/// Returns once nothing in the sandbox has its terminal open.
fn relay(mut master: &File) {
    let is_ready =
        |from: &dyn AsFd| poll(&mut [PollFd::new(&from, PollFlags::IN)], Some(&TICK)) == Ok(1);
    let ended = &AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut keys = [0; 1024];
            while !ended.load(Ordering::Relaxed) {
                if let Ok(size) = termios::tcgetwinsize(io::stdin()) {
                    // The kernel signals only a change.
                    let _ = termios::tcsetwinsize(master, size);
                }
                if is_ready(&io::stdin()) {
                    let Ok(length @ 1..) = rustix::io::read(io::stdin(), &mut keys) else { return };
                    let _ = master.write_all(&keys[..length]);
                }
            }
        });
        let (mut shown, mut stdout) = ([0; 16 << 10], io::stdout());
        while let Ok(length @ 1..) = master.read(&mut shown) {
            let _ = stdout.write_all(&shown[..length]).and_then(|()| stdout.flush());
        }
        ended.store(true, Ordering::Relaxed);
    });
}
