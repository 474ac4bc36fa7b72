//! Passes on what an action prints: as it does where the cluster offers that, and else at its end.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Mutex;

use bazel_remote_apis::google::bytestream::ReadRequest;
use store_builder::tail;
use store_core::{Context, Result};

use super::connection::Connection;
use crate::held;

/// A longer line is passed on in pieces.
const LONGEST_LINE: usize = 64 << 10;

type Sink<'a> = &'a (dyn Fn(&[u8]) + Sync);

/// Its standard output, and its standard error.
pub(super) struct Logs<'a>([Stream<'a>; 2]);

struct Stream<'a> {
    show: Sink<'a>,
    /// How many bytes have come, and the unfinished line among them.
    taken: Mutex<(u64, Vec<u8>)>,
    /// The last [`LONGEST_LINE`] bytes that have come.
    end: Mutex<Vec<u8>>,
}

impl<'a> Logs<'a> {
    pub(super) fn new(sinks: [Sink<'a>; 2]) -> Self {
        Self(sinks.map(|show| Stream { show, taken: Mutex::default(), end: Mutex::default() }))
    }

    /// Returns the last lines of the action's standard error, to be appended to an error message.
    pub(super) fn last_notes(&self) -> String {
        tail(&held(&self.0[1].end))
    }

    /// Sets the standard error of an action that has ended without a result, but does not show it.
    pub(super) fn keep_last_notes(&self, stderr: &[u8]) {
        held(&self.0[1].end).clear();
        self.0[1].keep_end(stderr);
    }

    /// For an action that starts again.
    pub(super) fn restart(&self) {
        self.0.iter().for_each(|stream| *held(&stream.taken) = Default::default());
    }

    /// Reads the live stream of this name, from where it was left. If it breaks, the rest comes later.
    pub(super) async fn follow(
        &self,
        index: usize,
        connection: &Connection,
        resource_name: String,
    ) {
        let read_offset = held(&self.0[index].taken).0 as i64;
        if let Ok(pieces) = connection
            .streams()
            .read(ReadRequest { resource_name, read_offset, read_limit: 0 })
            .await
        {
            let mut pieces = pieces.into_inner();
            while let Ok(Some(piece)) = pieces.message().await {
                self.0[index].take(&piece.data);
            }
        }
    }

    /// Passes on what is left of the whole log in `file`.
    pub(super) fn finish(&self, index: usize, file: &Path) -> Result<()> {
        let (stream, mut whole) = (&self.0[index], File::open(file).path_context("read", file)?);
        whole.seek(SeekFrom::Start(held(&stream.taken).0)).path_context("read", file)?;
        let mut buffer = vec![0; LONGEST_LINE];
        while let length @ 1.. = whole.read(&mut buffer).path_context("read", file)? {
            stream.take(&buffer[..length]);
        }
        let rest = std::mem::take(&mut held(&stream.taken).1);
        if !rest.is_empty() {
            (stream.show)(&rest);
        }
        Ok(())
    }
}

impl Stream<'_> {
    fn keep_end(&self, bytes: &[u8]) {
        let mut end = held(&self.end);
        end.extend_from_slice(bytes);
        let excess = end.len().saturating_sub(LONGEST_LINE);
        end.drain(..excess);
    }

    fn take(&self, bytes: &[u8]) {
        self.keep_end(bytes);
        let (count, pending) = &mut *held(&self.taken);
        *count += bytes.len() as u64;
        pending.extend_from_slice(bytes);
        let end = pending.iter().rposition(|byte| *byte == b'\n').map(|at| at + 1);
        if let Some(end) = end.or((pending.len() > LONGEST_LINE).then_some(pending.len())) {
            (self.show)(pending.drain(..end).as_slice());
        }
    }
}
