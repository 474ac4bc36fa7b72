//! Accepts connections on a blocking listener, and retries after temporary errors.

use std::time::Duration;
use std::{io, thread};

/// The pause after an error, which keeps a lack of file descriptors from becoming a busy loop. The
/// kernel offers no event for the end of such a shortage.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// Calls `accept` until it returns a connection. Fails only once the socket no longer listens.
///
/// accept(2) also fails if a client has already given up, or while the process or the host is short
/// of descriptors or memory. The listener is still usable after those errors.
pub(crate) fn next_connection<T>(mut accept: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match accept() {
            Err(error) if !is_listener_closed(&error) => thread::sleep(RETRY_INTERVAL),
            result => return result,
        }
    }
}

fn is_listener_closed(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EBADF | libc::ENOTSOCK))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_closed_listener_ends_the_retries() {
        let mut errors = [libc::EMFILE, libc::ECONNABORTED, libc::EINVAL].into_iter();
        let accept = || Err::<(), _>(io::Error::from_raw_os_error(errors.next().unwrap()));
        assert_eq!(next_connection(accept).unwrap_err().raw_os_error(), Some(libc::EINVAL));
    }
}
