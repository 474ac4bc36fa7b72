//! Reads little-endian numbers from bytes that are not trusted.

use crate::Parsed;

pub(crate) const SHORT: &str = "it ends too soon";
pub(crate) const NONSENSE: &str = "it is damaged";

#[derive(Clone, Copy)]
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn bytes(&mut self, length: usize) -> Parsed<&'a [u8]> {
        self.0.split_off(..length).ok_or(SHORT)
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        self.bytes(N)?.try_into().or(Err(SHORT))
    }

    pub(crate) fn u32(&mut self) -> Parsed<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Parsed<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// An unsigned LEB128.
    pub(crate) fn number(&mut self) -> Parsed<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let [byte] = self.array()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(NONSENSE)
    }

    pub(crate) fn small(&mut self) -> Parsed<u32> {
        self.number()?.try_into().or(Err(NONSENSE))
    }

    /// A [`Self::number`] of items, each of which takes a byte or more of what follows.
    pub(crate) fn count(&mut self) -> Parsed<usize> {
        let count = self.small()? as usize;
        if count <= self.0.len() { Ok(count) } else { Err(SHORT) }
    }

    /// Text after its [`Self::count`].
    pub(crate) fn text(&mut self) -> Parsed<String> {
        let length = self.count()?;
        Ok(String::from_utf8_lossy(self.bytes(length)?).into_owned())
    }

    /// No program counts to 2⁴⁸, so a higher count is damage.
    fn counter(&mut self) -> Parsed<i64> {
        let count = self.u64()?;
        if count < 1 << 48 { Ok(count as i64) } else { Err("it has a count that cannot be") }
    }

    pub(crate) fn counters(&mut self, count: usize) -> Parsed<Vec<i64>> {
        let mut all = Self(self.bytes(count.checked_mul(8).ok_or(NONSENSE)?)?);
        (0..count).map(|_| all.counter()).collect()
    }
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
