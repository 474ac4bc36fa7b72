//! Safe wrappers for fanotify(7), the kernel interface that reports which process opens a file.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

use libc::{c_uint, fanotify_event_metadata};

/// Creates a notification group. The group's descriptor and those in its events are close-on-exec.
pub(crate) fn init(flags: c_uint) -> io::Result<File> {
    let flags = flags | libc::FAN_CLOEXEC;
    let access = libc::O_RDONLY | libc::O_CLOEXEC;
    // SAFETY: the call takes no pointer, and nothing else owns the descriptor that it returns.
    unsafe {
        match libc::fanotify_init(flags, access as c_uint) {
            ..0 => Err(io::Error::last_os_error()),
            descriptor => Ok(File::from_raw_fd(descriptor)),
        }
    }
}

/// Adds or removes, as `action` says, the group's subscription to `events` on `path`.
pub(crate) fn mark(group: &File, action: c_uint, events: u64, path: &CStr) -> io::Result<()> {
    let group = group.as_raw_fd();
    // SAFETY: `path` ends with a NUL.
    match unsafe { libc::fanotify_mark(group, action, events, libc::AT_FDCWD, path.as_ptr()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Reads one event. Returns the ID of the process or thread that opened a file, and the file. The
/// file is `None` if the event reports an overflow of the queue.
pub(crate) fn next(group: &File) -> Option<(i32, Option<File>)> {
    let mut bytes = [0_u8; size_of::<fanotify_event_metadata>()];
    rustix::io::read(group, &mut bytes).ok().filter(|length| *length == bytes.len())?;
    // SAFETY: any bytes are a valid event, and nothing else owns the descriptor in it.
    unsafe {
        let event = bytes.as_ptr().cast::<fanotify_event_metadata>().read_unaligned();
        let file = if event.fd >= 0 { Some(File::from_raw_fd(event.fd)) } else { None };
        Some((event.pid, file))
    }
}
