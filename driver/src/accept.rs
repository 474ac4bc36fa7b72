//! Accepts connections on a blocking listener, and outlasts the errors that pass.

use std::time::Duration;
use std::{io, thread};

/// The pause after an error, which keeps a lack of file descriptors from becoming a busy loop.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// Calls `accept` until it gives a connection. Fails only once the socket no longer listens.
///
/// accept(2) also fails if a client has already given up, or while the process or the host is short
/// of descriptors or memory. The listener is still usable after those errors.
pub(crate) fn next_connection<T>(mut accept: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match accept() {
            Err(error) if !is_closed(&error) => thread::sleep(RETRY_INTERVAL),
            result => return result,
        }
    }
}

fn is_closed(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EBADF | libc::ENOTSOCK))
}
