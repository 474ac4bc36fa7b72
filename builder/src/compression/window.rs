//! A buffered reader that can look ahead and rewind a little, for finding compressed streams at any
//! offset of an input that cannot seek.

use std::io::{self, BufRead, Read};

/// How many bytes are read from the input at once.
pub(super) const CHUNK_SIZE: usize = 64 << 10;
/// The window can always rewind by at least this many bytes.
const REWIND_SIZE: usize = 128 << 10;
/// Consecutive chunks that an observer gets share this many bytes. It is one less than the length of a
/// store path's hash, so every hash is whole in some chunk.
const CHUNK_OVERLAP: usize = 31;

/// Receives each chunk that a window reads from its input, and returns whether to continue reading.
pub(super) type ChunkObserver<'a> = &'a dyn Fn(&[u8]) -> bool;

/// A sliding window over a stream. A read error ends the stream, and is kept in `error`.
pub(super) struct StreamWindow<'a> {
    input: &'a mut dyn Read,
    observer: Option<ChunkObserver<'a>>,
    buffer: Vec<u8>,
    /// The index in `buffer` of the next byte to read.
    position: usize,
    /// The offset in the stream at which `buffer` starts.
    buffer_offset: u64,
    /// Whether the stream has ended, so that `buffer` holds all the bytes that are left.
    pub has_ended: bool,
    pub error: Option<io::Error>,
}

impl<'a> StreamWindow<'a> {
    pub(super) fn new(input: &'a mut dyn Read, observer: Option<ChunkObserver<'a>>) -> Self {
        Self {
            input,
            observer,
            buffer: Vec::new(),
            position: 0,
            buffer_offset: 0,
            has_ended: false,
            error: None,
        }
    }

    /// Returns the offset in the stream of the next byte to read.
    pub(super) fn offset(&self) -> u64 {
        self.buffer_offset + self.position as u64
    }

    /// Returns the buffered unread bytes, which are at least `minimum` unless the stream ends first.
    pub(super) fn peek(&mut self, minimum: usize) -> &[u8] {
        while self.buffer.len() - self.position < minimum && !self.has_ended {
            // Old bytes are discarded only now and then, because that moves the rest of the buffer.
            if self.position > 4 * REWIND_SIZE {
                let discarded = self.position - REWIND_SIZE;
                self.buffer.drain(..discarded);
                self.buffer_offset += discarded as u64;
                self.position = REWIND_SIZE;
            }
            let old_length = self.buffer.len();
            self.buffer.reserve(CHUNK_SIZE);
            self.error = self.input.take(CHUNK_SIZE as u64).read_to_end(&mut self.buffer).err();
            let chunk = &self.buffer[old_length.saturating_sub(CHUNK_OVERLAP)..];
            let should_continue = self.observer.is_none_or(|observer| observer(chunk));
            let is_last_chunk = self.buffer.len() < old_length + CHUNK_SIZE;
            self.has_ended = !should_continue || self.error.is_some() || is_last_chunk;
        }
        &self.buffer[self.position..]
    }

    /// Moves back to `offset` in the stream, or to the oldest buffered byte if `offset` is before that.
    pub(super) fn rewind_towards(&mut self, offset: u64) {
        self.position = offset.saturating_sub(self.buffer_offset) as usize;
    }
}

impl Read for StreamWindow<'_> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let count = self.peek(1).read(target)?;
        self.consume(count);
        Ok(count)
    }
}

impl BufRead for StreamWindow<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        Ok(self.peek(1))
    }

    fn consume(&mut self, count: usize) {
        self.position += count;
    }
}
