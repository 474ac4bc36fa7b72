//! How a value is read from a thread's registers and memory. There is no more to it than the
//! kernel's uprobes can do by themselves: a chain of loads.

use serde::{Deserialize, Serialize};

/// The most bytes of one text. A uprobe reads arrays of up to 64 words.
pub const BLOCK: usize = 512;
/// An address below this comes from a null pointer.
const NULL_PAGE: u64 = 4096;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Value {
    /// It lies behind a null pointer, or does not exist there.
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Text(#[serde(with = "serde_bytes")] Vec<u8>),
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Base {
    /// By its number in DWARF: 0 to 15 are the general ones, and 17 to 32 the low halves of `xmm`.
    Register(u16),
    /// The address of the site's first instruction.
    File,
    Zero,
}

/// 64 bits: from `base`, what lies at each offset in turn, plus `addend`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operand {
    pub base: Base,
    pub loads: Vec<i64>,
    pub addend: i64,
}

/// Some bits of an operand.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Word {
    pub operand: Operand,
    pub shift: u8,
    /// From 1 to 64.
    pub bits: u8,
    pub number: Number,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Number {
    Signed,
    Unsigned,
    Bool,
    Float,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Read {
    Word(Word),
    Block {
        address: Operand,
        length: Option<Word>,
        /// The bytes for each of that length.
        unit: u64,
        /// It ends before the first NUL.
        is_terminated: bool,
        is_text: bool,
    },
}

/// A thread at a hit.
pub trait Sight {
    /// An operand without its addend.
    fn word(&self, base: Base, loads: &[i64]) -> Option<u64>;
    /// Up to [`BLOCK`] bytes.
    fn block(&self, address: &Operand) -> Option<Vec<u8>>;
}

impl Operand {
    pub fn new(base: Base, addend: i64) -> Self {
        Self { base, loads: Vec::new(), addend }
    }

    pub fn plus(self, offset: i64) -> Self {
        Self { addend: self.addend.wrapping_add(offset), ..self }
    }

    /// What lies at this address.
    pub fn load(mut self) -> Self {
        self.loads.push(std::mem::take(&mut self.addend));
        self
    }

    pub fn take(&self, sight: &impl Sight) -> Option<u64> {
        // A uprobe does not tell that a load has failed, so each pointer on the way is looked at.
        for (count, offset) in self.loads.iter().enumerate() {
            if self.base != Base::File || count > 0 {
                let address = sight.word(self.base, &self.loads[..count])?;
                (address.wrapping_add_signed(*offset) >= NULL_PAGE).then_some(())?;
            }
        }
        Some(sight.word(self.base, &self.loads)?.wrapping_add_signed(self.addend))
    }
}

impl Word {
    fn take(&self, sight: &impl Sight) -> Option<Value> {
        let spare = 64 - u32::from(self.bits);
        let high = self.operand.take(sight)? >> self.shift << spare;
        let low = high >> spare;
        Some(match self.number {
            Number::Signed => Value::Int((high.cast_signed() >> spare).into()),
            Number::Unsigned => Value::Int(low.into()),
            Number::Bool => Value::Bool(low != 0),
            Number::Float if self.bits == 32 => Value::Float(f32::from_bits(low as u32).into()),
            Number::Float => Value::Float(f64::from_bits(low)),
        })
    }
}

impl Read {
    pub fn take(&self, sight: &impl Sight) -> Value {
        let value = match self {
            Self::Word(word) => word.take(sight),
            Self::Block { address, length, unit, is_terminated, is_text } => {
                let bytes = block(address, length.as_ref(), *unit, *is_terminated, sight);
                bytes.map(if *is_text { Value::Text } else { Value::Bytes })
            }
        };
        value.unwrap_or(Value::None)
    }

    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        let (first, second) = match self {
            Self::Word(word) => (&word.operand, None),
            Self::Block { address, length, .. } => (address, length.as_ref()),
        };
        [first].into_iter().chain(second.map(|word| &word.operand))
    }
}

fn block(
    address: &Operand,
    length: Option<&Word>,
    unit: u64,
    is_terminated: bool,
    sight: &impl Sight,
) -> Option<Vec<u8>> {
    let length = match length.map(|length| length.take(sight)) {
        None => BLOCK,
        // Rust's empty strings point nowhere.
        Some(Some(Value::Int(0))) => return Some(Vec::new()),
        Some(Some(Value::Int(length))) => {
            usize::try_from(length).ok()?.saturating_mul(unit as usize)
        }
        Some(_) => return None,
    };
    if address.base != Base::File || !address.loads.is_empty() {
        address.take(sight).filter(|address| *address >= NULL_PAGE)?;
    }
    let mut bytes = sight.block(address)?;
    let end = bytes.iter().position(|byte| *byte == 0).filter(|_| is_terminated);
    bytes.truncate(end.unwrap_or(BLOCK).min(length));
    Some(bytes)
}
