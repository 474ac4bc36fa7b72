//! Decompresses gzip, xz, zstd and bzip2 streams, and limits how far an untrusted archive may expand.
//!
//! A compression format is identified by its file name suffix, such as ".gz". The empty suffix means
//! that the data is not compressed.

pub(crate) mod search;
mod window;

use std::io::{self, Read};

/// How many bytes each entry of an archive counts towards [`expansion_limit`], besides its contents.
/// This limits archives that consist of very many empty files.
pub const ENTRY_COST: u64 = 4096;

/// Returns a reader of the decompressed contents of `input`, whose format `suffix` names.
pub fn decompress<'a>(suffix: &str, input: &'a mut dyn Read) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match suffix {
        "" => Box::new(input),
        ".xz" => Box::new(liblzma::read::XzDecoder::new_multi_decoder(input)),
        ".zst" => Box::new(zstd::Decoder::new(input)?),
        ".gz" => Box::new(flate2::read::MultiGzDecoder::new(input)),
        ".bz2" => Box::new(bzip2::read::MultiBzDecoder::new(input)),
        _ => return Err(io::Error::other(format!("its compression ({suffix}) is not supported"))),
    })
}

/// Recognises the compression format from the first bytes of a file, and returns the format's suffix.
pub fn suffix_of(first_bytes: &[u8]) -> &'static str {
    match first_bytes {
        [0x1f, 0x8b, ..] => ".gz",
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => ".xz",
        // The second pattern is a skippable frame, with which the output of `pzstd` starts.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => ".zst",
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => ".bz2",
        _ => "",
    }
}

/// Returns how many bytes an archive of `size` bytes may expand to. The limit of 100 times the size
/// plus 1 GiB stops decompression bombs.
pub fn expansion_limit(size: u64) -> u64 {
    size.saturating_mul(100).saturating_add(1 << 30)
}
