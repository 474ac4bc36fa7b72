//! The ways in which packages and archives are compressed.

pub(crate) mod search;

use std::io::{self, Read};

/// The suffix that a file would have which starts with these bytes. It is empty for a plain one.
pub fn suffix_of(start: &[u8]) -> &'static str {
    match start {
        [0x1f, 0x8b, ..] => ".gz",
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => ".xz",
        // The second is a frame to skip, with which `pzstd` starts.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => ".zst",
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => ".bz2",
        _ => "",
    }
}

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
