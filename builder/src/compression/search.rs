//! Decompresses whatever is compressed in a file, so that it can be searched for store paths.
//!
//! Streams are recognised by their signatures at any offset, and not by the file's name or format.
//! So one search covers a man page, a member of a tar, ar, cpio or zip archive, and data that is
//! embedded in a program, however these are nested.

use std::cell::{Cell, RefCell};
use std::io::{self, BufRead, Read};
use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::window::StreamWindow;

/// How many compressed streams may be nested inside one another.
const DEPTH_LIMIT: usize = 6;
/// The memory that an xz decoder may use. zstd's own default limit is the same.
const MEMORY_LIMIT: u64 = 128 << 20;
/// Each search has a budget of bytes that it may decompress. Starting a decoder counts as this many
/// bytes, which limits the time spent on a file full of false signatures.
const DECODER_COST: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum CompressionFormat {
    Zip,
    Gzip,
    Xz,
    Zstd,
    Bzip2,
}

const LONGEST_SIGNATURE: usize = 6;
/// The bytes with which a stream of each format starts.
static SIGNATURES: LazyLock<[(CompressionFormat, Finder<'static>); 5]> = LazyLock::new(|| {
    [
        (CompressionFormat::Zip, Finder::new(b"PK\x03\x04")),
        (CompressionFormat::Gzip, Finder::new(b"\x1f\x8b\x08")),
        (CompressionFormat::Xz, Finder::new(b"\xfd7zXZ\0")),
        (CompressionFormat::Zstd, Finder::new(b"\x28\xb5\x2f\xfd")),
        (CompressionFormat::Bzip2, Finder::new(b"BZh")),
    ]
});
/// The signatures of formats that cannot be decompressed here: two of lz4, then lzip, lzma, lzop and 7z.
const UNSUPPORTED_SIGNATURES: [&[u8]; 6] = [
    b"\x04\x22\x4d\x18",
    b"\x02\x21\x4c\x18",
    b"LZIP\x01",
    b"\x5d\0\0\x80\0",
    b"\x89LZO\0",
    b"7z\xbc\xaf\x27\x1c",
];

/// What a search has learnt about a file, apart from its decompressed contents.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct SearchSummary {
    /// This is false if some compressed data could not be read, or exceeded a limit.
    pub is_complete: bool,
    /// Whether the file is a zip archive, or contains one outside any compressed stream.
    pub has_zip: bool,
}

/// Passes all decompressed data in `file`, which has `size` bytes, to `sink` in overlapping chunks.
pub(crate) fn search(
    file: &mut dyn Read,
    size: u64,
    sink: &mut dyn FnMut(&[u8]),
) -> io::Result<SearchSummary> {
    search_within(file, size.saturating_mul(100).saturating_add(64 << 20), sink)
}

/// Like [`search`], but stops after `budget` bytes have been decompressed.
fn search_within(
    file: &mut dyn Read,
    budget: u64,
    sink: &mut dyn FnMut(&[u8]),
) -> io::Result<SearchSummary> {
    let search = StreamSearch {
        sink: RefCell::new(sink),
        budget: Cell::new(budget),
        is_complete: Cell::new(true),
        has_zip: Cell::new(false),
    };
    let mut window = StreamWindow::new(file, None);
    search.find_streams(&mut window, 0);
    if let Some(error) = window.error {
        return Err(error);
    }
    let is_complete = search.is_complete.get() && search.budget.get() > 0;
    Ok(SearchSummary { is_complete, has_zip: search.has_zip.get() })
}

/// Receives the decompressed bytes, chunk by chunk.
type ChunkSink<'a> = &'a mut dyn FnMut(&[u8]);

/// The state of one search. It uses cells because the readers (`StreamWindow`) of all nested
/// streams share it.
struct StreamSearch<'a> {
    sink: RefCell<ChunkSink<'a>>,
    /// How many more bytes may be decompressed.
    budget: Cell<u64>,
    is_complete: Cell<bool>,
    has_zip: Cell<bool>,
}

impl StreamSearch<'_> {
    /// Reads `window` to its end, and decompresses each stream in it.
    fn find_streams(&self, window: &mut StreamWindow<'_>, depth: usize) {
        let start = window.peek(LONGEST_SIGNATURE);
        if UNSUPPORTED_SIGNATURES.iter().any(|signature| start.starts_with(signature)) {
            self.is_complete.set(false);
        }
        while let Some(format) = skip_to_signature(window) {
            if !self.spend(DECODER_COST) {
                return;
            }
            let start = window.offset();
            if !self.decompress(format, window, depth) || window.offset() == start {
                // The signature was a coincidence, and a real stream may start in the bytes after it.
                window.rewind_towards(start + 1);
            }
        }
    }

    /// Decompresses the stream at the window's position, and searches its contents for nested streams.
    /// Returns whether the stream ended without an error.
    fn decompress(
        &self,
        format: CompressionFormat,
        window: &mut StreamWindow<'_>,
        depth: usize,
    ) -> bool {
        let is_whole_file = window.offset() == 0;
        let Some(mut decoder) = self.decoder(format, window, depth) else { return false };
        let observer = |bytes: &[u8]| {
            self.sink.borrow_mut()(bytes);
            self.spend(bytes.len() as u64)
        };
        // The first block shows whether this is a real stream, and whether it is a tar archive.
        let mut first_block = Vec::new();
        let first_read = decoder.by_ref().take(512).read_to_end(&mut first_block);
        if first_block.is_empty() {
            if first_read.is_err() && is_whole_file {
                self.is_complete.set(false);
            }
            return first_read.is_ok();
        }
        if is_coverage_notes(&first_block) {
            let skipped = io::copy(&mut decoder.take(self.budget.get()), &mut io::sink());
            self.spend(skipped.as_ref().map_or(0, |size| *size));
            return skipped.is_ok();
        }
        if depth == DEPTH_LIMIT {
            self.is_complete.set(false);
            return false;
        }
        // A decoder that has failed is not read again.
        let remaining = if first_read.is_ok() { u64::MAX } else { 0 };
        let mut contents = first_block.as_slice().chain(decoder.take(remaining));
        let mut inner = StreamWindow::new(&mut contents, Some(&observer));
        self.find_streams(&mut inner, depth + 1);
        first_read.is_ok() && inner.error.is_none()
    }

    /// Returns a decoder for the stream at the window's position, or `None` if there is nothing to decode.
    fn decoder<'w>(
        &self,
        format: CompressionFormat,
        window: &'w mut StreamWindow<'_>,
        depth: usize,
    ) -> Option<Box<dyn Read + 'w>> {
        Some(match format {
            CompressionFormat::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(window)),
            CompressionFormat::Zstd => Box::new(zstd::Decoder::with_buffer(window).ok()?),
            CompressionFormat::Xz => {
                let stream = liblzma::stream::Stream::new_stream_decoder(MEMORY_LIMIT, 0).ok()?;
                Box::new(liblzma::bufread::XzDecoder::new_stream(window, stream))
            }
            // "BZh" alone is common in text, so the magic number of the first block has to follow it.
            CompressionFormat::Bzip2 if window.peek(10).get(4..10) != Some(b"1AY&SY") => {
                return None;
            }
            CompressionFormat::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(window)),
            CompressionFormat::Zip => {
                let entry = ZipEntryHeader::parse(window)?;
                if depth == 0 {
                    self.has_zip.set(true);
                }
                match entry.method {
                    ZipEntryHeader::DEFLATED => {}
                    // Stored data needs no decoder, and bzip2, zstd and xz data is found by its own
                    // signature.
                    ZipEntryHeader::STORED
                    | ZipEntryHeader::BZIP2
                    | ZipEntryHeader::ZSTD
                    | ZipEntryHeader::XZ => return None,
                    _ => {
                        self.is_complete.set(false);
                        return None;
                    }
                }
                window.consume(entry.header_size);
                Box::new(flate2::bufread::DeflateDecoder::new(window))
            }
        })
    }

    /// Deducts `bytes` from the budget, and returns whether any budget is left.
    fn spend(&self, bytes: u64) -> bool {
        self.budget.set(self.budget.get().saturating_sub(bytes));
        self.budget.get() > 0
    }
}

/// Whether `first_block` starts the tar archive of coverage notes (the compiler's description of an
/// instrumented program) that `lib/variants/pack-notes.sh` writes. That archive is not searched:
/// the store paths in it only record where the compiler found each source file, and nothing opens
/// them. Its first member is called `package`, and a tar header has the magic string "ustar" at
/// offset 257.
fn is_coverage_notes(first_block: &[u8]) -> bool {
    first_block.starts_with(b"package\0") && first_block.get(257..262) == Some(b"ustar")
}

/// The local header of an entry in a zip archive, as section 4.3.7 of the zip specification describes it.
struct ZipEntryHeader {
    /// The compression method.
    method: usize,
    /// The size of the header, including the entry's name and extra field.
    header_size: usize,
}

impl ZipEntryHeader {
    /// The size of the header before the entry's name.
    const FIXED_SIZE: usize = 30;

    const STORED: usize = 0;
    const DEFLATED: usize = 8;
    const BZIP2: usize = 12;
    const ZSTD: usize = 93;
    const XZ: usize = 95;

    /// Parses the header at the window's position. Returns `None` if its fields are implausible, as they
    /// are when the signature is only a constant in some program.
    fn parse(window: &mut StreamWindow<'_>) -> Option<Self> {
        let fixed = window.peek(Self::FIXED_SIZE).first_chunk::<{ Self::FIXED_SIZE }>()?;
        let field =
            |offset: usize| usize::from(u16::from_le_bytes([fixed[offset], fixed[offset + 1]]));
        let version = fixed[4];
        let method = field(8);
        let name_size = field(26);
        let extra_field_size = field(28);
        let header_size = Self::FIXED_SIZE + name_size + extra_field_size;
        let header = window.peek(header_size).get(..header_size)?;
        let name = &header[Self::FIXED_SIZE..][..name_size];
        let is_valid_name = !name.is_empty() && !name.contains(&0);
        // The latest version of the zip format is 6.3, and its highest method number is 99.
        (version <= 63 && method <= 99 && is_valid_name).then_some(Self { method, header_size })
    }
}

/// Advances `window` to the next signature of a compressed stream, and returns that stream's format.
fn skip_to_signature(window: &mut StreamWindow<'_>) -> Option<CompressionFormat> {
    loop {
        let bytes = window.peek(2 * LONGEST_SIGNATURE);
        let length = bytes.len();
        let mut first = None;
        for (format, finder) in &*SIGNATURES {
            // Only the bytes up to the earliest match so far have to be searched.
            let end =
                first.map_or(length, |(earliest, _)| length.min(earliest + LONGEST_SIGNATURE));
            if let Some(index) = finder.find(&bytes[..end])
                && first.is_none_or(|(earliest, _)| index < earliest)
            {
                first = Some((index, *format));
            }
        }
        if let Some((index, format)) = first {
            window.consume(index);
            return Some(format);
        }
        if window.has_ended {
            return None;
        }
        // The last few bytes are kept, because a signature may begin in them.
        window.consume(length - LONGEST_SIGNATURE);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Cursor, Write};

    use bstr::ByteSlice;
    use zip::CompressionMethod;

    use super::*;
    use crate::compression::window::CHUNK_SIZE;

    const HASH: &[u8] = b"0123456789abcdfghijklmnpqrsvwxyz";

    fn read_all(mut reader: impl Read) -> Vec<u8> {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).unwrap();
        bytes
    }

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        read_all(flate2::read::GzEncoder::new(bytes, flate2::Compression::default()))
    }

    fn xz(bytes: &[u8]) -> Vec<u8> {
        read_all(liblzma::read::XzEncoder::new(bytes, 1))
    }

    fn zstd(bytes: &[u8]) -> Vec<u8> {
        zstd::encode_all(bytes, 1).unwrap()
    }

    fn bzip2(bytes: &[u8]) -> Vec<u8> {
        read_all(bzip2::read::BzEncoder::new(bytes, bzip2::Compression::fast()))
    }

    fn zip_with(method: CompressionMethod, bytes: &[u8]) -> Vec<u8> {
        let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
        let options = zip::write::SimpleFileOptions::default().compression_method(method);
        for (name, contents) in [("empty", &b""[..]), ("first", b"other"), ("second", bytes)] {
            zip.start_file(name, options).unwrap();
            zip.write_all(contents).unwrap();
        }
        zip.finish().unwrap().into_inner()
    }

    fn zip(bytes: &[u8]) -> Vec<u8> {
        zip_with(CompressionMethod::Deflated, bytes)
    }

    fn tar(name: &str, bytes: &[u8]) -> Vec<u8> {
        let mut tar = tar::Builder::new(Vec::new());
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        tar.append_data(&mut header, name, bytes).unwrap();
        tar.into_inner().unwrap()
    }

    fn noise(size: usize) -> Vec<u8> {
        read_all(blake3::Hasher::new().finalize_xof().take(size as u64))
    }

    /// Searches `file`. Returns whether `HASH` was found, and whether the search was complete.
    fn check(mut file: &[u8]) -> (bool, bool) {
        let mut found = false;
        let summary =
            search_within(&mut file, 8 << 20, &mut |chunk| found |= chunk.contains_str(HASH));
        (found, summary.unwrap().is_complete)
    }

    #[test]
    fn every_format_is_searched_inside_every_other() {
        let formats = [gzip, xz, zstd, bzip2, zip];
        let text = [b"see /nix/store/", HASH, &b"-manual\n".repeat(100)].concat();
        for (number, outer) in formats.iter().enumerate() {
            assert_eq!(check(&outer(&text)), (true, true), "format {number}");
            assert_eq!(check(&outer(b"nothing")), (false, true), "format {number}");
            for inner in formats {
                let archive = tar("page", &[gzip(b"other"), inner(&text)].concat());
                let file = [b"#!/bin/sh\n", &outer(&archive)[..], b"trailer"].concat();
                assert_eq!(check(&file), (true, true), "format {number}");
            }
        }
    }

    #[test]
    fn a_hash_or_a_signature_is_found_across_a_chunk_boundary() {
        for offset in [CHUNK_SIZE, 10 * CHUNK_SIZE].into_iter().flat_map(|end| end - 33..=end) {
            let padding = vec![b' '; offset];
            assert!(check(&zstd(&[&padding, HASH].concat())).0, "hash at {offset}");
            assert!(check(&[padding, xz(HASH)].concat()).0, "signature at {offset}");
        }
        for compress in [gzip, zstd, bzip2] {
            assert!(check(&[compress(&HASH[..9]), compress(&HASH[9..])].concat()).0);
        }
    }

    #[test]
    fn a_false_signature_hides_nothing() {
        // This gzip header claims that the next 65,535 bytes are an extra field.
        let false_signatures =
            b"text \x1f\x8b\x08\x04\0\0\0\0\0\0\xff\xff BZh9 PK\x03\x04 \x28\xb5\x2f\xfd \xfd7zXZ\0";
        let file = [false_signatures, &gzip(HASH)[..], &noise(1 << 20)].concat();
        assert_eq!(check(&file), (true, true));
        assert_eq!(check(&[HASH, false_signatures].concat()), (false, true));
    }

    #[test]
    fn exceeding_a_limit_or_unreadable_data_makes_the_search_incomplete() {
        assert_eq!(check(&zstd(&vec![0; 9 << 20])), (false, false));
        assert_eq!(check(&b" \x1f\x8b\x08\xff".repeat(4096)), (false, false));
        let nested = |depth| (0..depth).fold(noise(100), |bytes, _| bzip2(&bytes));
        assert_eq!(
            [DEPTH_LIMIT, DEPTH_LIMIT + 1].map(|depth| check(&nested(depth)).1),
            [true, false]
        );
        assert_eq!(check(b"\x04\x22\x4d\x18 lz4"), (false, false));
        assert_eq!(check(&gzip(HASH)[..10]), (false, false));
    }

    #[test]
    fn a_zip_without_compression_is_reported_for_its_checksums() {
        let file = zip_with(CompressionMethod::Stored, HASH);
        let summary = search(&mut &file[..], 0, &mut |_| ()).unwrap();
        assert_eq!(summary, SearchSummary { is_complete: true, has_zip: true });
    }

    #[test]
    fn coverage_notes_are_not_searched() {
        assert_eq!(check(&gzip(&tar("package", HASH))), (false, true));
        assert_eq!(check(&gzip(&tar("package/index.js", HASH))), (true, true));
    }
}
