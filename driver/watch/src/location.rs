//! Where a variable is at one instruction, as far as that is a chain of loads.

use gimli::{AttributeValue, DwAt, Expression, Operation};
use store_agent::monitoring::{Base, Operand};

use crate::dwarf::{Die, Reader};
use crate::scope::{Moment, Scope};

/// The registers of the first integer arguments, and of the first floating-point one.
pub(crate) const ARGUMENTS: [u16; 6] = [5, 4, 1, 2, 8, 9];
pub(crate) const XMM0: u16 = 17;
pub(crate) const RSP: u16 = 7;

#[derive(Clone)]
pub(crate) enum Location {
    /// Its bytes are those of this operand.
    Value(Operand),
    /// It lies at this address.
    Memory(Operand),
    /// Each with its size in bits. `None` has been optimised out.
    Pieces(Vec<(u64, Option<Location>)>),
}

impl Location {
    pub(crate) fn register(number: u16) -> Self {
        Self::Value(Operand::new(Base::Register(number), 0))
    }

    /// The innermost that has the bit at this offset, and the offset within that.
    pub(crate) fn at(&self, mut offset: u64) -> Option<(&Self, u64)> {
        let Self::Pieces(pieces) = self else { return Some((self, offset)) };
        for (size, piece) in pieces {
            match offset.checked_sub(*size) {
                Some(rest) => offset = rest,
                None => return Some((piece.as_ref()?, offset)),
            }
        }
        None
    }

    /// Whether the caller has put it there.
    pub(crate) fn is_set_at_entry(&self) -> bool {
        match self {
            Self::Value(it) | Self::Memory(it) => match it.base {
                Base::Register(RSP) => *it.loads.first().unwrap_or(&it.addend) > 0,
                Base::Register(number) => ARGUMENTS.contains(&number) || number >= XMM0,
                Base::File | Base::Zero => true,
            },
            Self::Pieces(pieces) => pieces.iter().flat_map(|it| &it.1).all(Self::is_set_at_entry),
        }
    }
}

impl Scope<'_> {
    pub(crate) fn location(&self, die: &Die<'_>) -> Option<Location> {
        match die.constant() {
            Some(value) => Some(Location::Value(Operand::new(Base::Zero, value as i64))),
            None => self.evaluate(&die.with(gimli::DW_AT_location)?, gimli::DW_AT_location),
        }
    }

    /// That of a global variable.
    pub(crate) fn address(&self, address: u64) -> Operand {
        let in_file =
            |it: u64| Operand::new(Base::File, it.wrapping_sub(self.spot.address).cast_signed());
        self.binary
            .elf
            .indirections
            .get(&address)
            .map_or(in_file(address), |slot| in_file(*slot).load())
    }

    fn evaluate(&self, die: &Die<'_>, attribute: DwAt) -> Option<Location> {
        let (unit, mut pieces) = (die.unit(), Vec::new());
        let (mut stack, mut whole) = (Vec::<Operand>::new(), None);
        let mut operations = self.expression(die, attribute)?.operations(unit.encoding());
        // What is not understood spoils its own piece alone.
        let mut is_spoilt = false;
        while let Some(operation) = operations.next().ok()? {
            match operation {
                Operation::Piece { size_in_bits, bit_offset } => {
                    let piece = whole.take().or(stack.pop().map(Location::Memory));
                    let is_sound = !std::mem::take(&mut is_spoilt) && bit_offset.unwrap_or(0) == 0;
                    pieces.push((size_in_bits, piece.filter(|_| is_sound)));
                    stack.clear();
                }
                Operation::Register { register } if is_readable(register.0) => {
                    whole = Some(Location::register(register.0))
                }
                Operation::StackValue => whole = stack.pop().map(Location::Value),
                Operation::ImplicitValue { data } if data.len() <= 8 => {
                    let value =
                        data.iter().rev().fold(0, |value, byte| value << 8 | i64::from(*byte));
                    whole = Some(Location::Value(Operand::new(Base::Zero, value)));
                }
                Operation::FrameOffset { .. } if attribute == gimli::DW_AT_frame_base => {
                    return None;
                }
                operation => match self.operate(die, operation, &mut stack) {
                    Some(result) => stack.push(result),
                    None => is_spoilt = true,
                },
            }
        }
        match pieces.is_empty() {
            true => whole.or(stack.pop().map(Location::Memory)).filter(|_| !is_spoilt),
            false => Some(Location::Pieces(pieces)),
        }
    }

    fn operate(
        &self,
        die: &Die<'_>,
        operation: Operation<Reader>,
        stack: &mut Vec<Operand>,
    ) -> Option<Operand> {
        let constant =
            |it: Operand| (it.base == Base::Zero && it.loads.is_empty()).then_some(it.addend);
        Some(match operation {
            Operation::RegisterOffset { register, offset, .. } if is_readable(register.0) => {
                Operand::new(Base::Register(register.0), offset)
            }
            Operation::FrameOffset { offset } => {
                let function = self.function()?;
                let mut outer = [function.clone()].into_iter().chain(function.ancestors());
                let frame = outer.find(|it| it.tag() == gimli::DW_TAG_subprogram)?;
                match self.evaluate(&frame, gimli::DW_AT_frame_base)? {
                    Location::Value(base) | Location::Memory(base) => base.plus(offset),
                    Location::Pieces(_) => return None,
                }
            }
            Operation::CallFrameCFA => self.binary.elf.frame(self.address)?,
            Operation::Address { address } => self.address(address),
            Operation::AddressIndex { index } => self.address(die.unit().address(index).ok()?),
            Operation::UnsignedConstant { value } => Operand::new(Base::Zero, value.cast_signed()),
            Operation::SignedConstant { value } => Operand::new(Base::Zero, value),
            Operation::PlusConstant { value } => stack.pop()?.plus(value.cast_signed()),
            Operation::Plus => constant(stack.pop()?).and_then(|it| Some(stack.pop()?.plus(it)))?,
            Operation::Minus => {
                constant(stack.pop()?).and_then(|it| Some(stack.pop()?.plus(it.wrapping_neg())))?
            }
            Operation::Deref { size: 8, .. } => stack.pop()?.load(),
            Operation::EntryValue { expression } if self.moment == Moment::Entry => {
                match Expression(expression).operations(die.unit().encoding()).next().ok()?? {
                    Operation::Register { register } if is_readable(register.0) => {
                        Operand::new(Base::Register(register.0), 0)
                    }
                    _ => return None,
                }
            }
            _ => return None,
        })
    }

    fn expression(&self, die: &Die<'_>, attribute: DwAt) -> Option<Expression<Reader>> {
        match die.entry.attr_value(attribute)? {
            AttributeValue::Exprloc(expression) => Some(expression),
            list => {
                let mut list = die.unit().attr_locations(list).ok()??;
                let holds = |it: &gimli::LocationListEntry<_>| {
                    (it.range.begin..it.range.end).contains(&self.address)
                };
                std::iter::from_fn(|| list.next().ok()?).find(holds).map(|it| it.data)
            }
        }
    }
}

fn is_readable(register: u16) -> bool {
    register < 16 || (XMM0..XMM0 + 16).contains(&register)
}
