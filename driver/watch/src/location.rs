//! Describes where a variable is stored at one instruction of a program, so that a breakpoint (a
//! *watch*) in a virtual machine (the *guest*) can read the variable.
//!
//! Registers are identified by their DWARF numbers for x86-64.

use store_agent::monitoring::{Base, Operand};

/// The registers of the first integer arguments: `rdi`, `rsi`, `rdx`, `rcx`, `r8` and `r9`.
pub(crate) const ARGUMENT_REGISTERS: [u16; 6] = [5, 4, 1, 2, 8, 9];
/// The register of an integer result.
pub(crate) const RAX: u16 = 0;
/// The register of the second word of a two-word result.
pub(crate) const RDX: u16 = 1;
/// The stack pointer.
pub(crate) const RSP: u16 = 7;
/// The register of the first floating-point argument, and of a floating-point result.
pub(crate) const XMM0: u16 = 17;

/// Where a variable's bytes are. An operand is something that the guest can compute: a register or
/// a constant, followed by a chain of offsets and memory loads.
#[derive(Clone)]
pub(crate) enum VariableLocation {
    /// The operand is the variable's value.
    Value(Operand),
    /// The operand is the variable's address.
    Memory(Operand),
    /// The compiler has split the variable into parts that are stored separately.
    Pieces(Vec<Piece>),
}

/// One part of a variable that the compiler has split.
#[derive(Clone)]
pub(crate) struct Piece {
    pub size_in_bits: u64,
    /// The part's location, or `None` if it is optimised out.
    pub location: Option<VariableLocation>,
}

impl VariableLocation {
    pub(crate) fn register(number: u16) -> Self {
        Self::Value(Operand::new(Base::Register(number), 0))
    }

    /// Returns the location of the piece that holds the bit at `bit_offset`, and the bit's offset
    /// within that piece. A variable that is not split is its own only piece.
    pub(crate) fn piece_at(&self, mut bit_offset: u64) -> Option<(&Self, u64)> {
        let Self::Pieces(pieces) = self else { return Some((self, bit_offset)) };
        for piece in pieces {
            if bit_offset < piece.size_in_bits {
                return Some((piece.location.as_ref()?, bit_offset));
            }
            bit_offset -= piece.size_in_bits;
        }
        None
    }

    /// Whether the location is already valid at a function's first instruction. That holds for the
    /// argument registers and the caller's part of the stack, but not for the function's own frame.
    pub(crate) fn is_valid_at_entry(&self) -> bool {
        match self {
            Self::Value(operand) | Self::Memory(operand) => match operand.base {
                Base::Register(RSP) => *operand.loads.first().unwrap_or(&operand.addend) > 0,
                Base::Register(number) => ARGUMENT_REGISTERS.contains(&number) || number >= XMM0,
                Base::File | Base::Zero => true,
            },
            Self::Pieces(pieces) => pieces
                .iter()
                .filter_map(|piece| piece.location.as_ref())
                .all(Self::is_valid_at_entry),
        }
    }
}
