//! Translates DWARF location expressions, which say where a variable is stored.
//!
//! Such an expression is a program for a stack machine. It is translated on the host, for a
//! *watch*: a breakpoint that will later read the variable in a virtual machine (the *guest*). So
//! the stack holds no values, but *operands*, which are recipes from which the guest computes a
//! value.
//!
//! Only expressions that reduce to a register or a constant with a chain of offsets and loads are
//! supported. Any other variable counts as optimised out.

use gimli::{AttributeValue, DwAt, Expression, Operation};
use store_agent::monitoring::{Base, Operand};

use crate::dwarf::Die;
use crate::elf::SectionReader;
use crate::location::{Piece, VariableLocation, XMM0};
use crate::scope::{CallPhase, VariableScope};

impl VariableScope<'_> {
    /// Returns where a variable or a constant is when the program is at this scope's instruction,
    /// `self.address`.
    pub(crate) fn location_of(&self, die: &Die<'_>) -> Option<VariableLocation> {
        match die.constant_value() {
            Some(value) => Some(VariableLocation::Value(Operand::new(Base::Zero, value as i64))),
            None => self.evaluate(&die.origin_with(gimli::DW_AT_location)?, gimli::DW_AT_location),
        }
    }

    /// Returns an operand for the run-time address of the global variable that is at `address` in
    /// the file. The operand is relative to the watched instruction, so it is valid wherever the
    /// binary is loaded.
    pub(crate) fn global_address(&self, address: u64) -> Operand {
        let relative = |address: u64| {
            Operand::new(Base::File, address.wrapping_sub(self.target.address).cast_signed())
        };
        match self.binary.elf.got_slots.get(&address) {
            Some(&slot) => relative(slot).load(),
            None => relative(address),
        }
    }

    /// Translates the location expression in one attribute of an entry.
    fn evaluate(&self, die: &Die<'_>, attribute: DwAt) -> Option<VariableLocation> {
        let mut operations =
            self.current_expression(die, attribute)?.operations(die.unit().encoding());
        let mut pieces = Vec::new();
        let mut stack: Vec<Operand> = Vec::new();
        // The current piece, if it is not in memory. Otherwise its address is on top of the stack.
        let mut value = None;
        // An unsupported operation invalidates only the current piece.
        let mut is_supported = true;
        while let Some(operation) = operations.next().ok()? {
            match operation {
                Operation::Piece { size_in_bits, bit_offset } => {
                    let mut location = value.take().or(stack.pop().map(VariableLocation::Memory));
                    if !is_supported || bit_offset.unwrap_or(0) != 0 {
                        location = None;
                    }
                    pieces.push(Piece { size_in_bits, location });
                    stack.clear();
                    is_supported = true;
                }
                Operation::Register { register } if is_readable(register.0) => {
                    value = Some(VariableLocation::register(register.0));
                }
                Operation::StackValue => value = stack.pop().map(VariableLocation::Value),
                Operation::ImplicitValue { data } if data.len() <= 8 => {
                    let number =
                        data.iter().rev().fold(0, |number, byte| number << 8 | i64::from(*byte));
                    value = Some(VariableLocation::Value(Operand::new(Base::Zero, number)));
                }
                // A frame base that refers to itself would recurse for ever.
                Operation::FrameOffset { .. } if attribute == gimli::DW_AT_frame_base => {
                    return None;
                }
                operation => match self.apply_operation(die, operation, &mut stack) {
                    Some(result) => stack.push(result),
                    None => is_supported = false,
                },
            }
        }
        if !pieces.is_empty() {
            Some(VariableLocation::Pieces(pieces))
        } else if is_supported {
            value.or(stack.pop().map(VariableLocation::Memory))
        } else {
            None
        }
    }

    /// Pops an operation's inputs and returns its result, or `None` if it is not supported.
    fn apply_operation(
        &self,
        die: &Die<'_>,
        operation: Operation<SectionReader>,
        stack: &mut Vec<Operand>,
    ) -> Option<Operand> {
        Some(match operation {
            Operation::RegisterOffset { register, offset, .. } if is_readable(register.0) => {
                Operand::new(Base::Register(register.0), offset)
            }
            Operation::FrameOffset { offset } => {
                // An inlined function uses the frame of the function that contains it.
                let function = self.function()?;
                let mut enclosing = std::iter::once(function.clone()).chain(function.ancestors());
                let frame_owner = enclosing.find(|die| die.tag() == gimli::DW_TAG_subprogram)?;
                match self.evaluate(&frame_owner, gimli::DW_AT_frame_base)? {
                    VariableLocation::Value(base) | VariableLocation::Memory(base) => {
                        base.plus(offset)
                    }
                    VariableLocation::Pieces(_) => return None,
                }
            }
            Operation::CallFrameCFA => self.binary.elf.frame_address(self.address)?,
            Operation::Address { address } => self.global_address(address),
            Operation::AddressIndex { index } => {
                self.global_address(die.unit().address(index).ok()?)
            }
            Operation::UnsignedConstant { value } => Operand::new(Base::Zero, value.cast_signed()),
            Operation::SignedConstant { value } => Operand::new(Base::Zero, value),
            Operation::PlusConstant { value } => stack.pop()?.plus(value.cast_signed()),
            Operation::Plus => {
                let addend = as_constant(stack.pop()?)?;
                stack.pop()?.plus(addend)
            }
            Operation::Minus => {
                let subtrahend = as_constant(stack.pop()?)?;
                stack.pop()?.plus(subtrahend.wrapping_neg())
            }
            Operation::Deref { size: 8, .. } => stack.pop()?.load(),
            // The value that a register had at the function's entry can be read only at the entry.
            Operation::EntryValue { expression } if self.phase == CallPhase::Entry => {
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

    /// Returns the expression that applies at this scope's instruction. The attribute is either one
    /// expression, or a list with an expression for each range of addresses.
    fn current_expression(
        &self,
        die: &Die<'_>,
        attribute: DwAt,
    ) -> Option<Expression<SectionReader>> {
        let mut list = match die.entry.attr_value(attribute)? {
            AttributeValue::Exprloc(expression) => return Some(expression),
            list => die.unit().attr_locations(list).ok()??,
        };
        while let Some(entry) = list.next().ok()? {
            if (entry.range.begin..entry.range.end).contains(&self.address) {
                return Some(entry.data);
            }
        }
        None
    }
}

fn as_constant(operand: Operand) -> Option<i64> {
    (operand.base == Base::Zero && operand.loads.is_empty()).then_some(operand.addend)
}

/// Whether the guest can read a register. It reads the general-purpose and the XMM registers.
fn is_readable(register: u16) -> bool {
    register < 16 || (XMM0..XMM0 + 16).contains(&register)
}
