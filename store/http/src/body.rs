//! Reads the body of an HTTP response, with a timeout for each read.

use std::io::{self, BufRead, Cursor, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

const CHUNK_SIZE: usize = 64 << 10;
/// How many chunks the background thread may read ahead of the caller.
const READ_AHEAD_CHUNKS: usize = 4;

/// The body of a response. A read fails once the server has been silent for the client's timeout.
///
/// `ureq` can only limit the time for the whole body, and no such limit suits downloads of every size.
/// So a background thread does the blocking reads, and the caller waits for its chunks with a timeout.
pub struct ResponseBody {
    chunks: Receiver<io::Result<Vec<u8>>>,
    current_chunk: Cursor<Vec<u8>>,
    timeout: Duration,
}

impl ResponseBody {
    pub(crate) fn new(mut source: impl Read + Send + 'static, timeout: Duration) -> Self {
        let (sender, chunks) = mpsc::sync_channel(READ_AHEAD_CHUNKS);
        std::thread::spawn(move || {
            let mut buffer = vec![0; CHUNK_SIZE];
            loop {
                let chunk = source.read(&mut buffer).map(|length| buffer[..length].to_vec());
                let has_more = chunk.as_ref().is_ok_and(|chunk| !chunk.is_empty());
                if sender.send(chunk).is_err() || !has_more {
                    return;
                }
            }
        });
        Self { chunks, current_chunk: Cursor::default(), timeout }
    }
}

impl Read for ResponseBody {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current_chunk.fill_buf()?.is_empty() {
            let chunk = match self.chunks.recv_timeout(self.timeout) {
                Ok(chunk) => chunk?,
                Err(RecvTimeoutError::Disconnected) => Vec::new(),
                Err(RecvTimeoutError::Timeout) => {
                    let message = format!("the server sent nothing for {:?}", self.timeout);
                    return Err(io::Error::new(io::ErrorKind::TimedOut, message));
                }
            };
            self.current_chunk = Cursor::new(chunk);
        }
        self.current_chunk.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_that_stalls_times_out() {
        let (stalled, _writer) = io::pipe().unwrap();
        let mut body = ResponseBody::new(b"abc".chain(stalled), Duration::from_millis(50));
        assert_eq!(body.read_to_end(&mut Vec::new()).unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
}
