//! The SHA-256 of a stream. It cannot be split among cores, so a long one gets a core to itself,
//! while another reads the files and works out their BLAKE3.

use std::sync::mpsc;
use std::{mem, thread};

use crate::{HashAlgorithm, Hasher, NixHash, Result};

const CHUNK: usize = 256 << 10;
const CHUNKS_AHEAD: usize = 16;
/// Below this, a thread costs more than it saves.
const LONG: u64 = 4 << 20;

/// The hash and the length of what `produce` writes, which is about `expected` bytes.
pub(crate) fn hash_stream(
    expected: u64,
    produce: impl FnOnce(&mut dyn FnMut(&[u8])) -> Result<()>,
) -> Result<(NixHash, u64)> {
    let (mut hasher, mut length) = (Hasher::new(HashAlgorithm::Sha256), 0);
    let mut update = |bytes: &[u8]| {
        hasher.update(bytes);
        length += bytes.len() as u64;
    };
    if expected < LONG { produce(&mut update) } else { relay(produce, update) }?;
    Ok((hasher.finalize(), length))
}

fn relay(
    produce: impl FnOnce(&mut dyn FnMut(&[u8])) -> Result<()>,
    mut consume: impl FnMut(&[u8]) + Send,
) -> Result<()> {
    let (filled, to_consume) = mpsc::sync_channel::<Vec<u8>>(CHUNKS_AHEAD);
    let (emptied, to_fill) = mpsc::channel();
    thread::scope(move |scope| {
        scope.spawn(move || {
            for mut chunk in to_consume {
                consume(&chunk);
                chunk.clear();
                let _ = emptied.send(chunk);
            }
        });
        let mut chunk = Vec::new();
        let hand_over = |chunk: &mut Vec<u8>| {
            let full = mem::replace(chunk, to_fill.try_recv().unwrap_or_default());
            filled.send(full).expect("the consumer runs until the sender is dropped");
        };
        produce(&mut |bytes| {
            chunk.extend_from_slice(bytes);
            if chunk.len() >= CHUNK {
                hand_over(&mut chunk);
            }
        })?;
        hand_over(&mut chunk);
        Ok(())
    })
}
