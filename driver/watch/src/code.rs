//! What has to be known of the instructions themselves.

use iced_x86::{Decoder, DecoderOptions, Mnemonic, OpKind};
use store_agent::monitoring::{Base, Operand};

use crate::Binary;
use crate::location::RSP;

/// The first bytes of what the kernel's uprobes refuse or misread: segment and `lock` prefixes,
/// vector encodings, traps and ports.
const UNPROBED: &[u8] =
    b"\x26\x2e\x36\x3e\xf0\x62\xc4\xc5\xcc\xcd\xcf\xf1\xf4\xe4\xe5\xe6\xe7\xec\xed\xee\xef";
/// The prefixes that may come before those.
const PREFIXES: &[u8] = b"\x64\x65\x66\x67\xf2\xf3";
const RANGE_LIMIT: usize = 32;
const RETURN_LIMIT: usize = 128;

impl Binary {
    /// The addresses of the `ret` instructions that may end a call, also in the functions that it
    /// ends by jumping to. `None` if some cannot be known.
    ///
    /// A uretprobe would need none of this, but replaces the return address, and so kills a program
    /// that throws an exception through the call, or that has saved it with `setjmp`.
    pub(crate) fn returns(&self, address: u64) -> Option<Vec<u64>> {
        let (mut ranges, mut returns) = (vec![self.elf.extent(address)?], Vec::new());
        for at in 0..RANGE_LIMIT {
            let Some(range) = ranges.get(at).cloned() else {
                let is_usable = |all: &Vec<u64>| all.iter().all(|it| self.takes_uprobe(*it));
                return Some(returns)
                    .filter(|all| (1..=RETURN_LIMIT).contains(&all.len()) && is_usable(all));
            };
            for it in
                Decoder::with_ip(64, self.elf.code(&range)?, range.start, DecoderOptions::NONE)
            {
                let is_known = || ranges.iter().any(|range| range.contains(&it.near_branch64()));
                match it.mnemonic() {
                    Mnemonic::INVALID => return None,
                    Mnemonic::Ret => returns.push(it.ip()),
                    Mnemonic::Call => {}
                    _ if it.op0_kind() == OpKind::NearBranch64 && is_known() => {}
                    _ if it.op0_kind() == OpKind::NearBranch64 => {
                        ranges.push(self.elf.extent(it.near_branch64())?)
                    }
                    // With a frame, it can only be a `switch`.
                    Mnemonic::Jmp
                        if self.elf.frame(it.ip()).is_none_or(|it| it == entry_frame()) =>
                    {
                        return None;
                    }
                    _ => {}
                }
            }
        }
        None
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
