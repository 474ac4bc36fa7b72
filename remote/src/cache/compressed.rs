//! Reads the small files of a binary cache, such as narinfos, which may be compressed.
//!
//! With the setting `narinfo-compression`, Nix uploads each narinfo compressed, and names the format in the
//! header `Content-Encoding`. The format is recognised here from the contents instead, because a copy of
//! such a cache in a directory or on a plain web server has lost that header.

use std::io::{self, Read};

use store_builder::compression;
use store_core::{Context, Error, Result};

use crate::narinfo::MAX_DOCUMENT_SIZE;

const BROTLI_BUFFER_SIZE: usize = 32 << 10;

/// Reads a file and decompresses it. [`MAX_DOCUMENT_SIZE`] limits the size both before and after.
pub(super) fn read_document(name: &str, body: impl Read) -> Result<Vec<u8>> {
    let mut bytes = read_limited(body).path_context("read", name.as_ref())?;
    if !is_too_large(&bytes) {
        bytes = decompress(bytes).map_err(|cause| {
            Error::failure(format!("{name} is damaged: {cause}")).with_source(cause)
        })?;
    }
    if is_too_large(&bytes) {
        let limit = MAX_DOCUMENT_SIZE >> 20;
        return Err(Error::failure(format!("{name} is larger than {limit} MiB")));
    }
    Ok(bytes)
}

/// Whether [`read_document`] can read a file whose `Content-Encoding` is `encoding`.
pub(super) fn is_supported_encoding(encoding: &str) -> bool {
    let supported = ["", "identity", "zstd", "xz", "bzip2", "gzip", "x-gzip", "br"];
    supported.iter().any(|name| name.eq_ignore_ascii_case(encoding))
}

/// Returns a reader of the decompressed contents of a stream in the format Brotli.
pub(crate) fn brotli_decoder(input: impl Read) -> impl Read {
    brotli_decompressor::Decompressor::new(input, BROTLI_BUFFER_SIZE)
}

fn decompress(bytes: Vec<u8>) -> io::Result<Vec<u8>> {
    let suffix = compression::suffix_of(&bytes);
    if !suffix.is_empty() {
        return read_limited(compression::decompress(suffix, &mut bytes.as_slice())?);
    }
    let is_text = str::from_utf8(&bytes).is_ok()
        && bytes.iter().all(|byte| *byte >= b' ' || byte.is_ascii_whitespace());
    if is_text {
        return Ok(bytes);
    }
    // Brotli has no magic number. If this is not Brotli either, the file's parser says what is wrong.
    let decompressed = read_limited(brotli_decoder(bytes.as_slice()));
    Ok(decompressed.unwrap_or(bytes))
}

/// Stops one byte after the limit, so that [`is_too_large`] can tell whether there was more.
fn read_limited(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_DOCUMENT_SIZE + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn is_too_large(bytes: &[u8]) -> bool {
    bytes.len() as u64 > MAX_DOCUMENT_SIZE
}

#[cfg(test)]
mod tests {
    use data_encoding::HEXLOWER;

    use super::*;

    const TEXT: &[u8] = b"URL: nar/aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa\n";

    #[test]
    fn each_format_of_narinfo_compression_is_read() {
        // These are `TEXT` as Brotli, gzip, bzip2 and xz.
        let files = [
            "1b2900f81d09364ef44d5c2cd62f55616e1a4487494a29c8952245050289279700",
            "1f8b08000000000002030b0df2b152c84b2cd24f2400b8008d0dff402a000000",
            "425a6839314159265359888c562f000003ff800010000440008010000412002001100020002200310806\
             9a68818b81ed729578bb9229c284844462b178",
            "fd377a585a000004e6d6b4460200210116000000742fe5a3e0002900125d002a948599cb757a4c461630\
             15d3e4f9000000000000d88402d3af88593300012e2ad1753af01fb6f37d010000000004595a",
        ];
        let files = files.map(|file| HEXLOWER.decode(file.as_bytes()).unwrap());
        for file in files.into_iter().chain([zstd::encode_all(TEXT, 1).unwrap(), TEXT.to_vec()]) {
            assert_eq!(read_document("a", file.as_slice()).unwrap(), TEXT);
        }
    }

    #[test]
    fn a_file_that_expands_too_far_or_is_cut_off_is_refused() {
        // Each of these expands to 5 MiB of zeros.
        let brotli = HEXLOWER.decode(b"9fffff4f002400e2b14072ef9f00").unwrap();
        let zstd = zstd::encode_all(io::repeat(0).take(5 << 20), 1).unwrap();
        for file in [&brotli, &zstd] {
            let error = read_document("a", file.as_slice()).unwrap_err();
            assert_eq!(error.message, "a is larger than 4 MiB");
        }
        assert!(read_document("a", &zstd[..10]).unwrap_err().message.starts_with("a is damaged"));
    }
}
