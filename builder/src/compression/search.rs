//! Decompresses whatever is compressed in a file, so that it can be searched for store paths.
//!
//! Streams are recognised by their signatures at any offset, and not by the file's name or format.
//! So one search covers a man page, a member of a tar, ar, cpio or zip archive, and data that is
//! embedded in a program, however these are nested.

use std::cell::{Cell, RefCell};
use std::io::{self, BufRead, Read};
use std::sync::LazyLock;

use memchr::memmem::Finder;

/// How much is read at once.
const CHUNK: usize = 64 << 10;
/// How far the search can go back after a signature has turned out to be a coincidence.
const HISTORY: usize = 128 << 10;
/// Consecutive pieces of a stream share this many bytes, so every hash is whole in one of them.
const OVERLAP: usize = 31;
/// How many compressed streams may lie inside one another.
const DEPTH_LIMIT: usize = 6;
/// The memory that an xz decoder may use. zstd's own default limit is the same.
const MEMORY_LIMIT: u64 = 128 << 20;
/// What starting a decoder counts for, in bytes of output.
const DECODER_COST: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Zip,
    Gzip,
    Xz,
    Zstd,
    Bzip2,
}

const LONGEST_SIGNATURE: usize = 6;
static SIGNATURES: LazyLock<[(Format, Finder<'static>); 5]> = LazyLock::new(|| {
    [
        (Format::Zip, Finder::new(b"PK\x03\x04")),
        (Format::Gzip, Finder::new(b"\x1f\x8b\x08")),
        (Format::Xz, Finder::new(b"\xfd7zXZ\0")),
        (Format::Zstd, Finder::new(b"\x28\xb5\x2f\xfd")),
        (Format::Bzip2, Finder::new(b"BZh")),
    ]
});
/// How files start that cannot be decompressed here: lz4 in two versions, lzip, lzma, lzop and 7z.
const UNSUPPORTED: [&[u8]; 6] = [
    b"\x04\x22\x4d\x18",
    b"\x02\x21\x4c\x18",
    b"LZIP\x01",
    b"\x5d\0\0\x80\0",
    b"\x89LZO\0",
    b"7z\xbc\xaf\x27\x1c",
];

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Searched {
    /// False if some compressed data could not be read, or passed a limit.
    pub is_complete: bool,
    /// The file is a zip archive or holds one. Checksums then cover its uncompressed entries too.
    pub has_zip: bool,
}

/// Gives `sink` the decompressed contents of a file of `size` bytes, in overlapping pieces.
pub(crate) fn search(
    file: &mut dyn Read,
    size: u64,
    sink: &mut dyn FnMut(&[u8]),
) -> io::Result<Searched> {
    search_within(file, size.saturating_mul(100).saturating_add(64 << 20), sink)
}

fn search_within(
    file: &mut dyn Read,
    budget: u64,
    sink: &mut dyn FnMut(&[u8]),
) -> io::Result<Searched> {
    let search = Search {
        sink: RefCell::new(sink),
        budget: Cell::new(budget),
        is_complete: Cell::new(true),
        has_zip: Cell::new(false),
    };
    let mut window = Window::new(file, None);
    search.find_streams(&mut window, 0);
    if let Some(error) = window.error {
        return Err(error);
    }
    let is_complete = search.is_complete.get() && search.budget.get() > 0;
    Ok(Searched { is_complete, has_zip: search.has_zip.get() })
}

/// Receives the decompressed bytes, piece by piece.
type Sink<'a> = &'a mut dyn FnMut(&[u8]);

struct Search<'a> {
    sink: RefCell<Sink<'a>>,
    /// How many more bytes may be decompressed.
    budget: Cell<u64>,
    is_complete: Cell<bool>,
    has_zip: Cell<bool>,
}

impl Search<'_> {
    /// Reads `window` to its end, and decompresses each stream in it.
    fn find_streams(&self, window: &mut Window<'_>, depth: usize) {
        let start = window.peek(LONGEST_SIGNATURE);
        if UNSUPPORTED.iter().any(|signature| start.starts_with(signature)) {
            self.is_complete.set(false);
        }
        while let Some(format) = window.skip_to_signature() {
            if !self.spend(DECODER_COST) {
                return;
            }
            let start = window.offset();
            if !self.decompress(format, window, depth) || window.offset() == start {
                window.go_back_towards(start + 1);
            }
        }
    }

    /// Decompresses the stream at the window's position. Says whether the stream ended properly.
    fn decompress(&self, format: Format, window: &mut Window<'_>, depth: usize) -> bool {
        let is_whole_file = window.offset() == 0;
        let Some(mut decoder) = self.decoder(format, window, depth) else { return false };
        let observer = |bytes: &[u8]| {
            self.sink.borrow_mut()(bytes);
            self.spend(bytes.len() as u64)
        };
        let mut start = Vec::new();
        let started = decoder.by_ref().take(512).read_to_end(&mut start);
        if start.is_empty() {
            if started.is_err() && is_whole_file {
                self.is_complete.set(false);
            }
            return started.is_ok();
        }
        if is_coverage_notes(&start) {
            let skipped = io::copy(&mut decoder.take(self.budget.get()), &mut io::sink());
            self.spend(skipped.as_ref().map_or(0, |size| *size));
            return skipped.is_ok();
        }
        if depth == DEPTH_LIMIT {
            self.is_complete.set(false);
            return false;
        }
        let rest = if started.is_ok() { u64::MAX } else { 0 };
        let mut contents = start.as_slice().chain(decoder.take(rest));
        let mut inner = Window::new(&mut contents, Some(&observer));
        self.find_streams(&mut inner, depth + 1);
        started.is_ok() && inner.error.is_none()
    }

    fn decoder<'w>(
        &self,
        format: Format,
        window: &'w mut Window<'_>,
        depth: usize,
    ) -> Option<Box<dyn Read + 'w>> {
        Some(match format {
            Format::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(window)),
            Format::Zstd => Box::new(zstd::Decoder::with_buffer(window).ok()?),
            Format::Xz => {
                let stream = liblzma::stream::Stream::new_stream_decoder(MEMORY_LIMIT, 0).ok()?;
                Box::new(liblzma::bufread::XzDecoder::new_stream(window, stream))
            }
            // Three letters alone are common in text.
            Format::Bzip2 if window.peek(10).get(4..10) != Some(b"1AY&SY") => return None,
            Format::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(window)),
            Format::Zip => {
                let entry = ZipEntry::parse(window)?;
                if depth == 0 {
                    self.has_zip.set(true);
                }
                match entry.method {
                    ZipEntry::DEFLATED => {}
                    // Stored data is searched as it is, and bzip2, zstd and xz have signatures.
                    0 | 12 | 93 | 95 => return None,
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

    /// Says whether any budget is left.
    fn spend(&self, bytes: u64) -> bool {
        self.budget.set(self.budget.get().saturating_sub(bytes));
        self.budget.get() > 0
    }
}

/// Whether this is the start of the archive that `lib/variants/pack-notes.sh` writes. The paths in
/// that archive only say where the compiler found each source, and nothing opens them.
fn is_coverage_notes(start: &[u8]) -> bool {
    start.starts_with(b"package\0") && start.get(257..262) == Some(b"ustar")
}

/// The local header of an entry, as section 4.3.7 of the zip specification describes it.
struct ZipEntry {
    method: usize,
    header_size: usize,
}

impl ZipEntry {
    const FIXED_SIZE: usize = 30;
    const DEFLATED: usize = 8;

    /// `None` if the signature is only a constant in some program.
    fn parse(window: &mut Window<'_>) -> Option<Self> {
        let fixed = window.peek(Self::FIXED_SIZE).first_chunk::<{ Self::FIXED_SIZE }>()?;
        let field = |at: usize| usize::from(u16::from_le_bytes([fixed[at], fixed[at + 1]]));
        let (version, method, name_size) = (fixed[4], field(8), field(26));
        let header_size = Self::FIXED_SIZE + name_size + field(28);
        let header = window.peek(header_size).get(..header_size)?;
        let name = &header[Self::FIXED_SIZE..][..name_size];
        let is_name = !name.is_empty() && !name.contains(&0);
        (version <= 63 && method <= 99 && is_name).then_some(Self { method, header_size })
    }
}

/// Gets each piece of a stream, and says whether to go on.
type Observer<'a> = &'a dyn Fn(&[u8]) -> bool;

/// A buffered reader that can look ahead and go back a little. An error ends the input.
struct Window<'a> {
    input: &'a mut dyn Read,
    observer: Option<Observer<'a>>,
    buffer: Vec<u8>,
    position: usize,
    /// How many bytes of the input came before the buffer.
    dropped: u64,
    has_ended: bool,
    error: Option<io::Error>,
}

impl<'a> Window<'a> {
    fn new(input: &'a mut dyn Read, observer: Option<Observer<'a>>) -> Self {
        let buffer = Vec::new();
        Self { input, observer, buffer, position: 0, dropped: 0, has_ended: false, error: None }
    }

    fn offset(&self) -> u64 {
        self.dropped + self.position as u64
    }

    /// The unread bytes: at least `wanted` of them, unless the input ends first.
    fn peek(&mut self, wanted: usize) -> &[u8] {
        while self.buffer.len() - self.position < wanted && !self.has_ended {
            if self.position > 4 * HISTORY {
                let old = self.position - HISTORY;
                self.buffer.drain(..old);
                self.dropped += old as u64;
                self.position = HISTORY;
            }
            let seen = self.buffer.len();
            self.buffer.reserve(CHUNK);
            self.error = self.input.take(CHUNK as u64).read_to_end(&mut self.buffer).err();
            let piece = &self.buffer[seen.saturating_sub(OVERLAP)..];
            let goes_on = self.observer.is_none_or(|observer| observer(piece));
            self.has_ended = !goes_on || self.error.is_some() || self.buffer.len() < seen + CHUNK;
        }
        &self.buffer[self.position..]
    }

    fn skip_to_signature(&mut self) -> Option<Format> {
        loop {
            let bytes = self.peek(2 * LONGEST_SIGNATURE);
            let (mut first, length) = (None, bytes.len());
            for (format, finder) in &*SIGNATURES {
                let end = first.map_or(length, |(at, _)| length.min(at + LONGEST_SIGNATURE));
                if let Some(at) = finder.find(&bytes[..end])
                    && first.is_none_or(|(earliest, _)| at < earliest)
                {
                    first = Some((at, *format));
                }
            }
            match first {
                Some((at, format)) => {
                    self.position += at;
                    return Some(format);
                }
                None if self.has_ended => return None,
                // A signature may begin in the last few bytes.
                None => self.position += length - LONGEST_SIGNATURE,
            }
        }
    }

    /// Moves to `offset`, or as near to it as the buffer reaches.
    fn go_back_towards(&mut self, offset: u64) {
        self.position = offset.saturating_sub(self.dropped) as usize;
    }
}

impl Read for Window<'_> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let count = self.peek(1).read(target)?;
        self.consume(count);
        Ok(count)
    }
}

impl BufRead for Window<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        Ok(self.peek(1))
    }

    fn consume(&mut self, count: usize) {
        self.position += count;
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Cursor, Write};

    use bstr::ByteSlice;
    use zip::CompressionMethod;

    use super::*;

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
        let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_size(bytes.len() as u64);
        tar.append_data(&mut header, name, bytes).unwrap();
        tar.into_inner().unwrap()
    }

    fn noise(size: usize) -> Vec<u8> {
        read_all(blake3::Hasher::new().finalize_xof().take(size as u64))
    }

    /// Whether the hash is found, and whether the search is complete.
    fn check(mut file: &[u8]) -> (bool, bool) {
        let mut found = false;
        let searched =
            search_within(&mut file, 8 << 20, &mut |piece| found |= piece.contains_str(HASH));
        (found, searched.unwrap().is_complete)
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
    fn a_hash_or_a_signature_is_found_across_a_boundary() {
        for offset in [CHUNK, 10 * CHUNK].into_iter().flat_map(|end| end - 33..=end) {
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
        let false_ones =
            b"text \x1f\x8b\x08\x04\0\0\0\0\0\0\xff\xff BZh9 PK\x03\x04 \x28\xb5\x2f\xfd \xfd7zXZ\0";
        let file = [false_ones, &gzip(HASH)[..], &noise(1 << 20)].concat();
        assert_eq!(check(&file), (true, true));
        assert_eq!(check(&[HASH, false_ones].concat()), (false, true));
    }

    #[test]
    fn what_passes_a_limit_or_cannot_be_read_is_reported() {
        assert_eq!(check(&zstd(&vec![0; 9 << 20])), (false, false));
        assert_eq!(check(&b" \x1f\x8b\x08\xff".repeat(4096)), (false, false));
        let nested = |depth| (0..depth).fold(noise(100), |bytes, _| bzip2(&bytes));
        assert_eq!([DEPTH_LIMIT, DEPTH_LIMIT + 1].map(|it| check(&nested(it)).1), [true, false]);
        assert_eq!(check(b"\x04\x22\x4d\x18 lz4"), (false, false));
        assert_eq!(check(&gzip(HASH)[..10]), (false, false));
    }

    #[test]
    fn a_zip_without_compression_is_reported_for_its_checksums() {
        let file = zip_with(CompressionMethod::Stored, HASH);
        let searched = search(&mut &file[..], 0, &mut |_| ()).unwrap();
        assert_eq!(searched, Searched { is_complete: true, has_zip: true });
    }

    #[test]
    fn coverage_notes_mention_nothing() {
        assert_eq!(check(&gzip(&tar("package", HASH))), (false, true));
        assert_eq!(check(&gzip(&tar("package/index.js", HASH))), (true, true));
    }
}
