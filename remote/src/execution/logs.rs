//! Passes the output of an action, which is a build or test on a remote cluster, on to the user.
//!
//! Some clusters stream an action's output while it runs. All clusters provide the complete output at the
//! end. This module combines both sources, so that each line is shown once and as early as possible.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::mem;
use std::path::Path;

use bazel_remote_apis::google::bytestream::ReadRequest;
use parking_lot::Mutex;
use store_builder::log_tail;
use store_core::{Context, Result};

use super::connection::Connection;

/// A longer line is passed on in pieces.
const MAX_LINE_LENGTH: usize = 64 << 10;
/// How many bytes of the end of a stream are kept for error messages.
const TAIL_SIZE: usize = 64 << 10;

/// A function that shows one or more lines to the user.
type LineSink<'a> = &'a (dyn Fn(&[u8]) + Sync);

pub(super) struct ActionLogs<'a> {
    /// The log of the build or test.
    pub stdout: LogStream<'a>,
    /// The worker's own messages.
    pub stderr: LogStream<'a>,
}

/// One of an action's two output streams.
pub(super) struct LogStream<'a> {
    sink: LineSink<'a>,
    position: Mutex<StreamPosition>,
    /// The last [`TAIL_SIZE`] bytes that have arrived.
    tail: Mutex<Vec<u8>>,
}

#[derive(Default)]
struct StreamPosition {
    received_bytes: u64,
    /// The bytes after the last newline, which have not been shown yet.
    partial_line: Vec<u8>,
}

impl<'a> ActionLogs<'a> {
    pub(super) fn new(stdout: LineSink<'a>, stderr: LineSink<'a>) -> Self {
        let stream = |sink| LogStream { sink, position: Mutex::default(), tail: Mutex::default() };
        Self { stdout: stream(stdout), stderr: stream(stderr) }
    }

    /// Goes back to the start of both streams, for an action that is submitted again.
    pub(super) fn restart(&self) {
        for stream in [&self.stdout, &self.stderr] {
            *stream.position.lock() = StreamPosition::default();
        }
    }
}

impl LogStream<'_> {
    /// Shows the live stream with this ByteStream name, from the current position. Errors are ignored,
    /// because [`finish`](Self::finish) shows whatever has been missed.
    pub(super) async fn follow(&self, connection: &Connection, resource_name: String) {
        let read_offset = self.position.lock().received_bytes as i64;
        let request = ReadRequest { resource_name, read_offset, read_limit: 0 };
        let Ok(response) = connection.byte_stream_client().read(request).await else { return };
        let mut chunks = response.into_inner();
        while let Ok(Some(chunk)) = chunks.message().await {
            self.receive(&chunk.data);
        }
    }

    /// Shows what has not been shown yet of the complete output in the file `path`.
    pub(super) fn finish(&self, path: &Path) -> Result<()> {
        let mut file = File::open(path).path_context("read", path)?;
        file.seek(SeekFrom::Start(self.position.lock().received_bytes))
            .path_context("read", path)?;
        let mut buffer = vec![0; MAX_LINE_LENGTH];
        while let length @ 1.. = file.read(&mut buffer).path_context("read", path)? {
            self.receive(&buffer[..length]);
        }
        let partial_line = mem::take(&mut self.position.lock().partial_line);
        if !partial_line.is_empty() {
            (self.sink)(&partial_line);
        }
        Ok(())
    }

    /// Returns the last lines of the stream, formatted to be appended to an error message.
    pub(super) fn last_lines(&self) -> String {
        log_tail(&self.tail.lock())
    }

    /// Makes [`last_lines`](Self::last_lines) return the end of `output`, without showing any of it.
    pub(super) fn set_last_lines(&self, output: &[u8]) {
        self.tail.lock().clear();
        self.append_to_tail(output);
    }

    fn receive(&self, bytes: &[u8]) {
        self.append_to_tail(bytes);
        let StreamPosition { received_bytes, partial_line } = &mut *self.position.lock();
        *received_bytes += bytes.len() as u64;
        partial_line.extend_from_slice(bytes);
        let end = match partial_line.iter().rposition(|byte| *byte == b'\n') {
            Some(newline) => newline + 1,
            None if partial_line.len() > MAX_LINE_LENGTH => partial_line.len(),
            None => return,
        };
        (self.sink)(partial_line.drain(..end).as_slice());
    }

    fn append_to_tail(&self, bytes: &[u8]) {
        let mut tail = self.tail.lock();
        tail.extend_from_slice(bytes);
        let excess = tail.len().saturating_sub(TAIL_SIZE);
        tail.drain(..excess);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_that_was_streamed_is_not_shown_again() {
        let shown = Mutex::new(Vec::new());
        let sink = |lines: &[u8]| shown.lock().push(String::from_utf8_lossy(lines).into_owned());
        let logs = ActionLogs::new(&sink, &|_| {});
        logs.stdout.receive(b"one\ntw");
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "one\ntwo\nthree").unwrap();
        logs.stdout.finish(file.path()).unwrap();
        assert_eq!(*shown.lock(), ["one\n", "two\n", "three"]);
    }
}
