//! Marks what the stack and the pinned values reach, and lists the rest as free.

use std::arch::asm;
use std::collections::VecDeque;

use super::{BLOCK, MINIMUM_BUDGET, Space, Usage};

/// A large object is traced this many words at a time, which keeps the work list short.
const STRIDE: usize = 256;

/// Up to this size the heap grows in long strides, since most programs keep much of what they make.
const SMALL_HEAP: usize = 128 << 20;
/// How many objects are on their way from memory while another is traced.
const IN_FLIGHT: usize = 16;

/// Addresses and lengths in words of what is marked but not yet traced.
type Pending = Vec<(usize, usize)>;

impl Space {
    #[inline(never)]
    pub(super) fn collect(&mut self, pinned: &[u64]) {
        for block in &mut self.blocks {
            block.marks = Default::default();
        }
        let mut pending = Pending::new();
        let registers = preserved_registers();
        let bottom = std::hint::black_box(&registers).as_ptr() as usize;
        for address in (bottom..self.stack_top).step_by(8) {
            let word = read_stack(address);
            self.mark(word, &mut pending);
            // An optimised loop may hold only the address just past the object that it reads.
            self.mark(word.wrapping_sub(8), &mut pending);
        }
        std::hint::black_box(&registers);
        for &word in pinned {
            self.mark(word as usize, &mut pending);
        }
        self.trace(&mut pending);
        let work = self.sweep() + (self.stack_top - bottom);
        let budget = MINIMUM_BUDGET.max((16 * work).min(SMALL_HEAP)).max(2 * work);
        self.due = self.allocated + self.fixed_budget.unwrap_or(budget);
    }

    fn trace(&mut self, pending: &mut Pending) {
        let mut queue = VecDeque::with_capacity(IN_FLIGHT);
        loop {
            while queue.len() < IN_FLIGHT
                && let Some(object) = pending.pop()
            {
                prefetch(object.0);
                queue.push_back(object);
            }
            let Some((start, mut words)) = queue.pop_front() else { return };
            if words > STRIDE {
                pending.push((start + STRIDE * 8, words - STRIDE));
                words = STRIDE;
            }
            for index in 0..words {
                // SAFETY: `mark` lists only ranges within the mapping, all of which is readable.
                self.mark(unsafe { *(start as *const usize).add(index) }, pending);
            }
        }
    }

    #[inline(always)]
    fn mark(&mut self, word: usize, pending: &mut Pending) {
        let offset = word.wrapping_sub(self.base);
        let mut index = offset / BLOCK;
        let Some(mut block) = self.blocks.get_mut(index) else { return };
        if let Usage::Continued { head } = block.usage {
            index = head;
            block = &mut self.blocks[head];
        }
        let (cell, words) = match block.usage {
            Usage::Cells { words, reciprocal, .. } => {
                let cell = ((offset % BLOCK) * reciprocal as usize) >> 32;
                if (cell + 1) * words as usize > BLOCK / 8 {
                    return;
                }
                (cell, words as usize)
            }
            Usage::Large { words } => (0, words),
            Usage::Free | Usage::Continued { .. } => return,
        };
        let (marks, bit) = (&mut block.marks[cell / 64 % 16], 1 << (cell % 64));
        if *marks & bit == 0 {
            *marks |= bit;
            if block.traced {
                pending.push((self.base + index * BLOCK + cell * words * 8, words));
            }
        }
    }

    /// Frees empty blocks, lists those with room, and returns the number of live bytes.
    fn sweep(&mut self) -> usize {
        self.partial.iter_mut().for_each(Vec::clear);
        self.free.clear();
        let mut live = 0;
        for index in (0..self.blocks.len()).rev() {
            let block = &self.blocks[index];
            let marked: usize = block.marks.iter().map(|word| word.count_ones() as usize).sum();
            let bytes = match block.usage {
                Usage::Free => 0,
                Usage::Cells { class, words, .. } => {
                    let bytes = marked * words as usize * 8;
                    // The few gaps of a nearly full block cost more to find than they give.
                    if marked > 0 && bytes < BLOCK / 8 * 7 {
                        self.partial[class as usize].push((index, 0));
                    }
                    bytes
                }
                Usage::Large { .. } => marked * BLOCK,
                Usage::Continued { head } => self.blocks[head].marks[0] as usize * BLOCK,
            };
            live += bytes;
            if bytes == 0 {
                self.blocks[index].usage = Usage::Free;
                match self.free.last_mut() {
                    Some(range) if range.start == index + 1 => range.start = index,
                    _ => self.free.push(index..index + 1),
                }
            }
        }
        live
    }
}

#[inline(always)]
fn prefetch(address: usize) {
    // SAFETY: a prefetch has no effect that a program can see, whatever the address.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Reads a word of this thread's stack. Rust itself may not read padding or dead slots.
#[inline(always)]
fn read_stack(address: usize) -> usize {
    let word;
    // SAFETY: the caller passes an aligned address between its own frame and the stack's top.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, [{}]", out(reg) word, in(reg) address, options(nostack, readonly));
        #[cfg(target_arch = "aarch64")]
        asm!("ldr {}, [{}]", out(reg) word, in(reg) address, options(nostack, readonly));
    }
    word
}

/// The registers that a call preserves, in which callers may hold their only copy of a value.
#[inline(always)]
fn preserved_registers() -> [usize; 20] {
    let mut saved = [0; 20];
    // SAFETY: the instructions only store registers within `saved`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "mov [rax], rbx", "mov [rax + 8], rbp", "mov [rax + 16], r12",
            "mov [rax + 24], r13", "mov [rax + 32], r14", "mov [rax + 40], r15",
            in("rax") saved.as_mut_ptr(), options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "stp x19, x20, [x0]", "stp x21, x22, [x0, 16]", "stp x23, x24, [x0, 32]",
            "stp x25, x26, [x0, 48]", "stp x27, x28, [x0, 64]", "str x29, [x0, 80]",
            "stp d8, d9, [x0, 96]", "stp d10, d11, [x0, 112]",
            "stp d12, d13, [x0, 128]", "stp d14, d15, [x0, 144]",
            in("x0") saved.as_mut_ptr(), options(nostack),
        );
    }
    saved
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("the collector knows the registers of x86-64 and AArch64 only");
