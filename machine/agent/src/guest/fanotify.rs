//! fanotify(7), which tells who opens a file.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

use libc::{c_uint, fanotify_event_metadata};

/// Makes a group. No program that is started from here gets it, or the files of its events.
pub(crate) fn init(flags: c_uint) -> io::Result<File> {
    let (flags, access) = (flags | libc::FAN_CLOEXEC, libc::O_RDONLY | libc::O_CLOEXEC);
    // SAFETY: it takes no pointer, and a descriptor that comes back is ours alone.
    unsafe {
        match libc::fanotify_init(flags, access as c_uint) {
            ..0 => Err(io::Error::last_os_error()),
            descriptor => Ok(File::from_raw_fd(descriptor)),
        }
    }
}

pub(crate) fn mark(group: &File, action: c_uint, events: u64, path: &CStr) -> io::Result<()> {
    let group = group.as_raw_fd();
    // SAFETY: `path` ends with a NUL.
    match unsafe { libc::fanotify_mark(group, action, events, libc::AT_FDCWD, path.as_ptr()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Reads one event: the ID of who has opened a file, and that file unless the queue has overflowed.
pub(crate) fn next(group: &File) -> Option<(i32, Option<File>)> {
    let mut bytes = [0_u8; size_of::<fanotify_event_metadata>()];
    rustix::io::read(group, &mut bytes).ok().filter(|length| *length == bytes.len())?;
    // SAFETY: any bytes make an event, and the kernel has opened its file for us alone.
    unsafe {
        let event = bytes.as_ptr().cast::<fanotify_event_metadata>().read_unaligned();
        Some((event.pid, (event.fd >= 0).then(|| File::from_raw_fd(event.fd))))
    }
}
