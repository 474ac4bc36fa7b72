//! What has to be known of the instructions themselves.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Mnemonic, OpKind};
use store_agent::monitoring::{Base, Operand};

use crate::Binary;
use crate::functions::Function;
use crate::location::RSP;

/// The first bytes of what the kernel's uprobes refuse or misread: segment and `lock` prefixes,
/// vector encodings, traps and ports.
const UNPROBED: &[u8] =
    b"\x26\x2e\x36\x3e\xf0\x62\xc4\xc5\xcc\xcd\xcf\xf1\xf4\xe4\xe5\xe6\xe7\xec\xed\xee\xef";
/// The prefixes that may come before those.
const PREFIXES: &[u8] = b"\x64\x65\x66\x67\xf2\xf3";

impl Binary {
    /// The addresses of a function's `ret` instructions, if it has no other way back to its caller.
    pub(crate) fn returns(&self, function: &Function) -> Option<Vec<u64>> {
        let whole = function.address..function.address.checked_add(function.size)?;
        let ranges: &[Range<u64>] = match function.instance {
            Some(instance) => &self.dwarf.instances[instance].ranges,
            None => std::slice::from_ref(&whole),
        };
        let mut returns = Vec::new();
        for range in ranges {
            for it in Decoder::with_ip(64, self.elf.code(range)?, range.start, DecoderOptions::NONE)
            {
                let has_no_frame = || self.elf.frame(it.ip()).is_none_or(|it| it == entry_frame());
                let is_inside = || ranges.iter().any(|range| range.contains(&it.near_branch64()));
                match it.mnemonic() {
                    Mnemonic::INVALID => return None,
                    Mnemonic::Ret => returns.push(it.ip()),
                    Mnemonic::Call => {}
                    _ if it.op0_kind() == OpKind::NearBranch64 => is_inside().then_some(())?,
                    // A `switch` would do that too.
                    Mnemonic::Jmp if has_no_frame() => return None,
                    _ => {}
                }
            }
        }
        Some(returns).filter(|all| !all.is_empty() && all.iter().all(|it| self.takes_uprobe(*it)))
    }

    pub(crate) fn takes_uprobe(&self, address: u64) -> bool {
        let code = self.elf.code(&(address..address.saturating_add(15))).unwrap_or_default();
        code.iter().find(|byte| !PREFIXES.contains(byte)).is_some_and(|it| !UNPROBED.contains(it))
    }
}

/// The frame at a function's first instruction, and at its `ret`.
pub(crate) fn entry_frame() -> Operand {
    Operand::new(Base::Register(RSP), 8)
}
