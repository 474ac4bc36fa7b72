//! Describes how a watch reads a value from a thread's registers and memory, and performs the read.
//!
//! A *watch* is a breakpoint that a test script sets on a function or a source line of a program in
//! a machine. Each time that a thread gets there is a *hit*. A *site* is one copy of the watched
//! code, of which an inlined function has several.
//!
//! A description is only a chain of memory loads, because that is all that the kernel's uprobes can
//! do by themselves.

use serde::{Deserialize, Serialize};

/// The maximum length of a captured string or byte array. A uprobe reads arrays of up to 64 words.
pub const MAX_BLOCK_SIZE: usize = 512;
/// An address below this is taken to come from a null pointer.
const NULL_PAGE_END: u64 = 4096;

/// A value that a watch has captured, or that its condition computes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum WatchValue {
    /// The value lies behind a null pointer, or does not exist at this point of the code.
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Text(#[serde(with = "serde_bytes")] Vec<u8>),
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
}

/// The starting value of an [`Operand`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Base {
    /// A register, by its DWARF number. 0 to 15 are the general-purpose registers, and 17 to 32 are
    /// the low halves of the `xmm` registers.
    Register(u16),
    /// The address of the watched site's first instruction. Global variables are found relative to
    /// it.
    File,
    Zero,
}

/// A recipe for a 64-bit value. Start with `base`. For each offset in `loads`, add the offset and
/// load the word at that address. Finally add `addend`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operand {
    pub base: Base,
    pub loads: Vec<i64>,
    pub addend: i64,
}

/// A number that occupies some bits of an operand.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Word {
    pub operand: Operand,
    /// The position of the number's lowest bit.
    pub shift: u8,
    /// The width of the number, from 1 to 64.
    pub bits: u8,
    pub number: NumberKind,
}

/// How the bits of a [`Word`] are interpreted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum NumberKind {
    Signed,
    Unsigned,
    Bool,
    Float,
}

/// Where one captured value comes from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ValueSource {
    Word(Word),
    /// A string or an array in memory.
    Block {
        address: Operand,
        /// The number of elements, if it is known.
        length: Option<Word>,
        /// The size of one element, in bytes.
        unit: u64,
        /// Whether the data ends before its first NUL byte.
        is_terminated: bool,
        is_text: bool,
    },
}

/// Access to the registers and the memory of a thread at the moment of a hit.
pub trait ThreadState {
    /// Evaluates the [`Operand`] that has this base and these loads, and whose addend is zero.
    fn word(&self, base: Base, loads: &[i64]) -> Option<u64>;
    /// Reads up to [`MAX_BLOCK_SIZE`] bytes at the address.
    fn block(&self, address: &Operand) -> Option<Vec<u8>>;
}

impl Operand {
    pub fn new(base: Base, addend: i64) -> Self {
        Self { base, loads: Vec::new(), addend }
    }

    /// Returns the operand whose value is larger by `offset`.
    pub fn plus(self, offset: i64) -> Self {
        Self { addend: self.addend.wrapping_add(offset), ..self }
    }

    /// Returns the operand for the word in memory that this operand points to.
    pub fn load(mut self) -> Self {
        self.loads.push(std::mem::take(&mut self.addend));
        self
    }

    /// Computes the operand's value. Returns `None` if a load fails or goes through a null pointer.
    pub fn evaluate(&self, thread: &impl ThreadState) -> Option<u64> {
        // A uprobe does not report a failed load, so each intermediate pointer is checked for null.
        for (count, offset) in self.loads.iter().enumerate() {
            if self.base != Base::File || count > 0 {
                let address = thread.word(self.base, &self.loads[..count])?;
                if address.wrapping_add_signed(*offset) < NULL_PAGE_END {
                    return None;
                }
            }
        }
        Some(thread.word(self.base, &self.loads)?.wrapping_add_signed(self.addend))
    }
}

impl Word {
    fn evaluate(&self, thread: &impl ThreadState) -> Option<WatchValue> {
        let unused_bits = 64 - u32::from(self.bits);
        let high = self.operand.evaluate(thread)? >> self.shift << unused_bits;
        let low = high >> unused_bits;
        Some(match self.number {
            NumberKind::Signed => WatchValue::Int((high.cast_signed() >> unused_bits).into()),
            NumberKind::Unsigned => WatchValue::Int(low.into()),
            NumberKind::Bool => WatchValue::Bool(low != 0),
            NumberKind::Float if self.bits == 32 => {
                WatchValue::Float(f32::from_bits(low as u32).into())
            }
            NumberKind::Float => WatchValue::Float(f64::from_bits(low)),
        })
    }
}

impl ValueSource {
    /// Reads the value from a thread.
    pub fn evaluate(&self, thread: &impl ThreadState) -> WatchValue {
        let value = match self {
            Self::Word(word) => word.evaluate(thread),
            Self::Block { address, length, unit, is_terminated, is_text } => {
                let bytes = read_block(address, length.as_ref(), *unit, *is_terminated, thread);
                bytes.map(if *is_text { WatchValue::Text } else { WatchValue::Bytes })
            }
        };
        value.unwrap_or(WatchValue::None)
    }

    /// Returns all operands that reading the value evaluates.
    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        let (first, second) = match self {
            Self::Word(word) => (&word.operand, None),
            Self::Block { address, length, .. } => (address, length.as_ref()),
        };
        [first].into_iter().chain(second.map(|word| &word.operand))
    }
}

/// Reads the bytes that a [`ValueSource::Block`] describes.
fn read_block(
    address: &Operand,
    length: Option<&Word>,
    unit: u64,
    is_terminated: bool,
    thread: &impl ThreadState,
) -> Option<Vec<u8>> {
    let length = match length.map(|length| length.evaluate(thread)) {
        None => MAX_BLOCK_SIZE,
        // The pointer of an empty Rust string is dangling, so it must not be followed.
        Some(Some(WatchValue::Int(0))) => return Some(Vec::new()),
        Some(Some(WatchValue::Int(length))) => {
            usize::try_from(length).ok()?.saturating_mul(unit as usize)
        }
        Some(_) => return None,
    };
    if address.base != Base::File || !address.loads.is_empty() {
        address.evaluate(thread).filter(|address| *address >= NULL_PAGE_END)?;
    }
    let mut bytes = thread.block(address)?;
    let end = bytes.iter().position(|byte| *byte == 0).filter(|_| is_terminated);
    bytes.truncate(end.unwrap_or(MAX_BLOCK_SIZE).min(length));
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A thread whose registers all hold one value, and whose memory repeats "ab\0".
    struct FakeThread(u64);

    impl ThreadState for FakeThread {
        fn word(&self, _base: Base, _loads: &[i64]) -> Option<u64> {
            Some(self.0)
        }

        fn block(&self, _address: &Operand) -> Option<Vec<u8>> {
            Some(b"ab\0ab\0".into())
        }
    }

    fn register() -> Operand {
        Operand::new(Base::Register(0), 0)
    }

    #[test]
    fn a_bit_field_is_sign_extended_only_if_it_is_signed() {
        for (number, expected) in [(NumberKind::Signed, -2), (NumberKind::Unsigned, 14)] {
            let field = ValueSource::Word(Word { operand: register(), shift: 4, bits: 4, number });
            assert_eq!(field.evaluate(&FakeThread(0x1e1)), WatchValue::Int(expected));
        }
    }

    #[test]
    fn a_load_through_a_null_pointer_has_no_value() {
        let member = register().plus(16).load();
        assert_eq!(member.evaluate(&FakeThread(0)), None);
        assert_eq!(member.evaluate(&FakeThread(0x5000)), Some(0x5000));
    }

    #[test]
    fn a_c_string_ends_at_its_nul() {
        let string = ValueSource::Block {
            address: register(),
            length: None,
            unit: 1,
            is_terminated: true,
            is_text: true,
        };
        assert_eq!(string.evaluate(&FakeThread(0x5000)), WatchValue::Text("ab".into()));
        assert_eq!(string.evaluate(&FakeThread(0)), WatchValue::None);
    }
}
