//! Computes the SHA-256 of a stream, such as a NAR.
//!
//! SHA-256 cannot be parallelised. So a long stream is hashed on its own thread, while the calling
//! thread produces the stream and computes the BLAKE3 hashes of the files in it.

use std::sync::mpsc;
use std::{mem, thread};

use crate::{HashAlgorithm, Hasher, NixHash, Result};

/// For a shorter stream, a second thread costs more time than it saves.
const MIN_LENGTH_FOR_THREAD: u64 = 4 << 20;
const CHUNK_SIZE: usize = 256 << 10;
const MAX_QUEUED_CHUNKS: usize = 16;

/// Returns the hash and the length of the bytes that `produce` passes to its argument.
/// `expected_length` need only be approximate.
pub(crate) fn hash_stream(
    expected_length: u64,
    produce: impl FnOnce(&mut dyn FnMut(&[u8])) -> Result<()>,
) -> Result<(NixHash, u64)> {
    let mut hasher = Hasher::new(HashAlgorithm::Sha256);
    let mut length = 0;
    let mut update = |bytes: &[u8]| {
        hasher.update(bytes);
        length += bytes.len() as u64;
    };
    if expected_length < MIN_LENGTH_FOR_THREAD {
        produce(&mut update)?;
    } else {
        consume_on_thread(produce, update)?;
    }
    Ok((hasher.finalize(), length))
}

/// Runs `produce` on this thread, and passes its bytes in large chunks to `consume` on another.
fn consume_on_thread(
    produce: impl FnOnce(&mut dyn FnMut(&[u8])) -> Result<()>,
    mut consume: impl FnMut(&[u8]) + Send,
) -> Result<()> {
    let (full_sender, full_receiver) = mpsc::sync_channel::<Vec<u8>>(MAX_QUEUED_CHUNKS);
    // Consumed buffers are sent back for reuse.
    let (empty_sender, empty_receiver) = mpsc::channel();
    thread::scope(move |scope| {
        scope.spawn(move || {
            for mut chunk in full_receiver {
                consume(&chunk);
                chunk.clear();
                let _ = empty_sender.send(chunk);
            }
        });
        let send = |chunk: &mut Vec<u8>| {
            let full = mem::replace(chunk, empty_receiver.try_recv().unwrap_or_default());
            full_sender.send(full).expect("the consumer runs until the sender is dropped");
        };
        let mut chunk = Vec::new();
        produce(&mut |bytes| {
            chunk.extend_from_slice(bytes);
            if chunk.len() >= CHUNK_SIZE {
                send(&mut chunk);
            }
        })?;
        send(&mut chunk);
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hash_bytes;

    #[test]
    fn the_hash_is_the_same_with_and_without_a_thread() {
        let bytes: Vec<_> = (0..700_000_u32).map(|number| (number % 251) as u8).collect();
        for expected_length in [0, MIN_LENGTH_FOR_THREAD] {
            let result = hash_stream(expected_length, |sink| {
                for chunk in bytes.chunks(999) {
                    sink(chunk);
                }
                Ok(())
            });
            assert_eq!(result.unwrap(), (hash_bytes(HashAlgorithm::Sha256, &bytes), 700_000));
        }
    }
}
