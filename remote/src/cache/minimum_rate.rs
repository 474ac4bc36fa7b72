//! Fails a download from a binary cache that is too slow. A timeout on each read is not enough, because a
//! server that sends one byte at a time would never trigger that timeout.

use std::io::{self, ErrorKind, Read};
use std::time::{Duration, Instant};

use super::NETWORK_TIMEOUT;

/// At least this many bytes must arrive during each [`NETWORK_TIMEOUT`] that is spent waiting.
const MIN_BYTES_PER_TIMEOUT: usize = 32 << 10;

/// Wraps the body of a response. Only the time inside `read` counts, so a slow consumer causes no failure.
pub(super) struct MinimumRateReader<R> {
    body: R,
    /// The bytes that have arrived since [`MIN_BYTES_PER_TIMEOUT`] was last reached.
    bytes: usize,
    /// The time spent waiting for those bytes.
    waited: Duration,
}

impl<R> MinimumRateReader<R> {
    pub(super) fn new(body: R) -> Self {
        Self { body, bytes: 0, waited: Duration::ZERO }
    }
}

impl<R: Read> Read for MinimumRateReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.waited > NETWORK_TIMEOUT {
            let message =
                format!("the server sent only {} bytes in {NETWORK_TIMEOUT:?}", self.bytes);
            return Err(io::Error::new(ErrorKind::TimedOut, message));
        }
        let start = Instant::now();
        let length = self.body.read(buffer)?;
        self.bytes += length;
        if self.bytes >= MIN_BYTES_PER_TIMEOUT {
            self.bytes = 0;
            self.waited = Duration::ZERO;
        } else {
            self.waited += start.elapsed();
        }
        Ok(length)
    }
}
