//! A cursor for parsing the little-endian binary files of compilers.
//!
//! Those files come from builds and test machines, so they are not trusted. Every read checks its
//! bounds.

use crate::ParseResult;

pub(crate) const TRUNCATED: &str = "it ends too soon";
pub(crate) const DAMAGED: &str = "it is damaged";

/// No program counts this high, so a higher counter means that the file is damaged.
const MAX_COUNTER: u64 = 1 << 48;

/// Reads values from the front of a byte slice.
#[derive(Clone, Copy)]
pub(crate) struct ByteReader<'a> {
    /// The bytes that have not been read yet.
    pub rest: &'a [u8],
}

impl<'a> ByteReader<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    pub(crate) fn bytes(&mut self, length: usize) -> ParseResult<&'a [u8]> {
        self.rest.split_off(..length).ok_or(TRUNCATED)
    }

    pub(crate) fn skip(&mut self, length: usize) -> ParseResult<()> {
        self.bytes(length)?;
        Ok(())
    }

    /// Skips any zero bytes that come next.
    pub(crate) fn skip_zeros(&mut self) {
        while let [0, rest @ ..] = self.rest {
            self.rest = rest;
        }
    }

    /// Consumes `length` bytes, and returns a reader for just those.
    pub(crate) fn sub_reader(&mut self, length: usize) -> ParseResult<Self> {
        self.bytes(length).map(Self::new)
    }

    pub(crate) fn array<const N: usize>(&mut self) -> ParseResult<[u8; N]> {
        self.bytes(N)?.try_into().or(Err(TRUNCATED))
    }

    pub(crate) fn u32(&mut self) -> ParseResult<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> ParseResult<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// Reads an unsigned LEB128, the variable-length integer that LLVM and Go use.
    pub(crate) fn leb128(&mut self) -> ParseResult<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let [byte] = self.array()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(DAMAGED)
    }

    pub(crate) fn leb128_u32(&mut self) -> ParseResult<u32> {
        self.leb128()?.try_into().or(Err(DAMAGED))
    }

    /// Reads the length of a list as a LEB128. Each item takes at least one of the remaining bytes, so a
    /// greater length is refused before anything is allocated for it.
    pub(crate) fn list_length(&mut self) -> ParseResult<usize> {
        let length = self.leb128_u32()? as usize;
        if length <= self.rest.len() { Ok(length) } else { Err(TRUNCATED) }
    }

    /// Reads a string that is preceded by its length as a LEB128.
    pub(crate) fn string(&mut self) -> ParseResult<String> {
        let length = self.list_length()?;
        Ok(String::from_utf8_lossy(self.bytes(length)?).into_owned())
    }

    /// Reads `count` counters of 8 bytes each.
    pub(crate) fn counters(&mut self, count: usize) -> ParseResult<Vec<i64>> {
        let mut reader = self.sub_reader(count.checked_mul(8).ok_or(DAMAGED)?)?;
        let mut counters = Vec::with_capacity(count);
        for _ in 0..count {
            let counter = reader.u64()?;
            if counter >= MAX_COUNTER {
                return Err("it has an impossibly high count");
            }
            counters.push(counter as i64);
        }
        Ok(counters)
    }
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leb128_is_decoded_and_bounded() {
        assert_eq!(ByteReader::new(&[0xe5, 0x8e, 0x26]).leb128(), Ok(624_485));
        assert_eq!(ByteReader::new(&[0x80]).leb128(), Err(TRUNCATED));
        assert_eq!(ByteReader::new(&[0x80; 11]).leb128(), Err(DAMAGED));
    }

    #[test]
    fn a_length_beyond_the_input_is_refused() {
        assert_eq!(ByteReader::new(&[3, 0, 0]).list_length(), Err(TRUNCATED));
        assert_eq!(ByteReader::new(&[0; 8]).counters(usize::MAX), Err(DAMAGED));
    }
}
