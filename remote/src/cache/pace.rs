//! Gives up on a body that only trickles.

use std::io::{self, ErrorKind, Read};
use std::time::{Duration, Instant};

use super::PATIENCE;

/// So many bytes have to come for each [`PATIENCE`] of waiting.
const LEAST: usize = 32 << 10;

pub(super) struct Paced<R> {
    body: R,
    bytes: usize,
    waited: Duration,
}

impl<R> Paced<R> {
    pub(super) fn new(body: R) -> Self {
        Self { body, bytes: 0, waited: Duration::ZERO }
    }
}

impl<R: Read> Read for Paced<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.waited > PATIENCE {
            let problem = format!("the server sent only {} bytes in {PATIENCE:?}", self.bytes);
            return Err(io::Error::new(ErrorKind::TimedOut, problem));
        }
        let began = Instant::now();
        let length = self.body.read(buffer)?;
        (self.bytes, self.waited) = match self.bytes + length {
            LEAST.. => (0, Duration::ZERO),
            bytes => (bytes, self.waited + began.elapsed()),
        };
        Ok(length)
    }
}
