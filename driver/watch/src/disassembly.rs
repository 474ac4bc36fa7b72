//! Inspects machine code, to find where a function returns and which instructions can take a
//! uprobe, the kernel's breakpoint for user programs.

use iced_x86::{Decoder, DecoderOptions, Mnemonic, OpKind};
use store_agent::monitoring::{Base, Operand};

use crate::Binary;
use crate::location::RSP;

/// The first bytes of the instructions that uprobes refuse or misread: those with a segment or
/// `lock` prefix, vector encodings, traps and port I/O.
const UNPROBEABLE_FIRST_BYTES: &[u8] =
    b"\x26\x2e\x36\x3e\xf0\x62\xc4\xc5\xcc\xcd\xcf\xf1\xf4\xe4\xe5\xe6\xe7\xec\xed\xee\xef";
/// The prefixes that are skipped to find an instruction's first byte.
const SKIPPED_PREFIXES: &[u8] = b"\x64\x65\x66\x67\xf2\xf3";
const MAX_INSTRUCTION_LENGTH: u64 = 15;
/// The search for returns gives up when it has found this many functions or parts of functions.
const RANGE_LIMIT: usize = 32;
/// The most `ret` instructions that get a uprobe for one function.
const MAX_RETURNS: usize = 128;

impl Binary {
    /// Returns the addresses of the `ret` instructions that can end a call of the function at
    /// `address`, including those of the functions that it tail-calls. Returns `None` if they
    /// cannot all be found, or cannot all take a uprobe.
    ///
    /// A uretprobe would need none of this. But a uretprobe replaces the return address, and so
    /// kills a program that throws an exception through the call or has saved that address with
    /// `setjmp`.
    pub(crate) fn return_addresses(&self, address: u64) -> Option<Vec<u64>> {
        let mut ranges = vec![self.elf.function_range(address)?];
        let mut returns = Vec::new();
        for index in 0..RANGE_LIMIT {
            let Some(range) = ranges.get(index).cloned() else {
                let is_usable = (1..=MAX_RETURNS).contains(&returns.len())
                    && returns.iter().all(|&address| self.can_take_uprobe(address));
                return is_usable.then_some(returns);
            };
            let code = self.elf.code(&range)?;
            for instruction in Decoder::with_ip(64, code, range.start, DecoderOptions::NONE) {
                match instruction.mnemonic() {
                    Mnemonic::INVALID => return None,
                    Mnemonic::Ret => returns.push(instruction.ip()),
                    Mnemonic::Call => {}
                    _ if instruction.op0_kind() == OpKind::NearBranch64 => {
                        let target = instruction.near_branch64();
                        if !ranges.iter().any(|range| range.contains(&target)) {
                            ranges.push(self.elf.function_range(target)?);
                        }
                    }
                    Mnemonic::Jmp => {
                        // An indirect jump inside a stack frame can only be a `switch`. Without a
                        // frame, it may be a tail call of an unknown function.
                        let frame = self.elf.frame_address(instruction.ip());
                        if frame.is_none_or(|frame| frame == frame_address_at_entry()) {
                            return None;
                        }
                    }
                    _ => {}
                }
            }
        }
        None
    }

    /// Whether a uprobe works on the instruction at `address`.
    pub(crate) fn can_take_uprobe(&self, address: u64) -> bool {
        let range = address..address.saturating_add(MAX_INSTRUCTION_LENGTH);
        let code = self.elf.code(&range).unwrap_or_default();
        let first_byte = code.iter().find(|byte| !SKIPPED_PREFIXES.contains(byte));
        first_byte.is_some_and(|byte| !UNPROBEABLE_FIRST_BYTES.contains(byte))
    }
}

/// Returns the canonical frame address at a function's first instruction and at its `ret`. At both,
/// the stack pointer points to the return address.
pub(crate) fn frame_address_at_entry() -> Operand {
    Operand::new(Base::Register(RSP), 8)
}
