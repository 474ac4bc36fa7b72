//! Blocks each thread that opens a watched file until the monitor has attached to it with ptrace. A
//! program that starts after its watch was added is thus caught before its first instruction, and a
//! library before it is mapped. This uses the permission events of fanotify(7).
//!
//! The *monitor* is the process in a virtual machine that carries out *watches*: breakpoints that a
//! test script sets on a function or a source line. Each time that a thread gets there is a *hit*.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use crate::fanotify;

/// How long a thread stays blocked while the monitor attaches to it. A thread that opens an ELF
/// interpreter during `exec` holds a lock that `PTRACE_SEIZE` waits for. After this timeout the
/// thread continues, and the attach completes at the end of its `exec`.
const ATTACH_TIMEOUT: Duration = Duration::from_millis(100);

/// The monitor's handle on the thread that answers fanotify's permission events.
pub(super) struct OpenGate {
    group: Arc<File>,
    /// Carries the ID of each thread that is blocked in `open`.
    blocked_threads: PipeReader,
    /// Gets one message when the monitor starts to attach to the blocked thread, and one when it
    /// has finished.
    progress: mpsc::Sender<()>,
}

impl OpenGate {
    pub(super) fn new() -> io::Result<Self> {
        let group = Arc::new(fanotify::init(libc::FAN_CLASS_CONTENT | libc::FAN_REPORT_TID)?);
        let (blocked_threads, mut announcer) = io::pipe()?;
        let (progress, progress_receiver) = mpsc::channel();
        let mut listener_group = group.clone();
        thread::spawn(move || -> io::Result<()> {
            loop {
                // If the kernel cannot open the file for this event, it denies the thread's `open`
                // by itself.
                let Some((tid, Some(file))) = fanotify::next(&listener_group) else { continue };
                announcer.write_all(&tid.to_le_bytes())?;
                let _ = progress_receiver.recv();
                let is_late = progress_receiver.recv_timeout(ATTACH_TIMEOUT).is_err();
                // This is a `struct fanotify_response`.
                let response =
                    [file.as_raw_fd().to_ne_bytes(), libc::FAN_ALLOW.to_ne_bytes()].concat();
                // The write fails if the blocked thread has been killed.
                let _ = listener_group.write(&response);
                if is_late {
                    let _ = progress_receiver.recv();
                }
            }
        });
        Ok(Self { group, blocked_threads, progress })
    }

    /// Starts or stops blocking the threads that open `path`.
    pub(super) fn mark(&self, path: &str, is_watched: bool) -> io::Result<()> {
        let action = if is_watched { libc::FAN_MARK_ADD } else { libc::FAN_MARK_REMOVE };
        fanotify::mark(&self.group, action, libc::FAN_OPEN_PERM, &CString::new(path)?)
    }

    /// Returns the ID of the blocked thread, if there is one. The caller must then call
    /// [`Self::unblock`].
    pub(super) fn blocked_thread(&self) -> Option<u32> {
        let mut tid = [0; 4];
        if rustix::io::ioctl_fionread(&self.blocked_threads).ok()? == 0 {
            return None;
        }
        (&self.blocked_threads).read_exact(&mut tid).ok()?;
        self.progress.send(()).ok()?;
        Some(u32::from_le_bytes(tid))
    }

    /// Lets the blocked thread's `open` proceed.
    pub(super) fn unblock(&self) {
        let _ = self.progress.send(());
    }
}

/// The descriptor is readable while a thread is blocked.
impl AsFd for OpenGate {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.blocked_threads.as_fd()
    }
}
