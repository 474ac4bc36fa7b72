//! Tells of each thread that opens a watched file, and has it wait until it can be traced. So a
//! program that starts later is caught before its first instruction, and a library before it is mapped.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use crate::fanotify;

/// A thread that opens an interpreter holds a lock for which PTRACE_SEIZE waits. It is let in after
/// this time, and is seized as its `exec` ends.
const PATIENCE: Duration = Duration::from_millis(100);

pub(super) struct Doorbell {
    group: Arc<File>,
    visitors: PipeReader,
    /// Gets one message when a visitor is attended to, and one when that is done.
    progress: mpsc::Sender<()>,
}

impl Doorbell {
    pub(super) fn new() -> io::Result<Self> {
        let group = Arc::new(fanotify::init(libc::FAN_CLASS_CONTENT | libc::FAN_REPORT_TID)?);
        let ((visitors, mut announce), (progress, heard)) = (io::pipe()?, mpsc::channel());
        let mut door = group.clone();
        thread::spawn(move || -> io::Result<()> {
            loop {
                // If the file cannot be opened for us, the kernel refuses it to that thread too.
                let Some((tid, Some(file))) = fanotify::next(&door) else { continue };
                announce.write_all(&tid.to_le_bytes())?;
                let _ = heard.recv();
                let is_late = heard.recv_timeout(PATIENCE).is_err();
                let answer =
                    [file.as_raw_fd().to_ne_bytes(), libc::FAN_ALLOW.to_ne_bytes()].concat();
                // It fails if the visitor has been killed.
                let _ = door.write(&answer);
                is_late.then(|| heard.recv());
            }
        });
        Ok(Self { group, visitors, progress })
    }

    pub(super) fn mark(&self, path: &str, is_watched: bool) -> io::Result<()> {
        let action = if is_watched { libc::FAN_MARK_ADD } else { libc::FAN_MARK_REMOVE };
        fanotify::mark(&self.group, action, libc::FAN_OPEN_PERM, &CString::new(path)?)
    }

    /// The thread that waits, if there is one. [`Self::let_in`] has to follow.
    pub(super) fn visitor(&self) -> Option<u32> {
        let mut tid = [0; 4];
        (rustix::io::ioctl_fionread(&self.visitors).ok()? > 0).then_some(())?;
        (&self.visitors).read_exact(&mut tid).ok()?;
        self.progress.send(()).ok().map(|()| u32::from_le_bytes(tid))
    }

    pub(super) fn let_in(&self) {
        let _ = self.progress.send(());
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.visitors.as_fd()
    }
}
