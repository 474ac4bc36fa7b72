//! The mark and sweep phases of the evaluator's garbage collector.
//!
//! The heap consists of blocks, each divided into cells of one size, and a cell holds one object.
//! The roots are the CPU's registers, the evaluator thread's stack and the values passed to
//! `Heap::pin`. Marking is conservative: any word that points into a cell keeps that cell alive.
//! Objects never move. Sweeping does not touch the cells; it only lists the blocks that have free
//! space, and the allocator later reuses their unmarked cells.

use std::arch::asm;
use std::collections::VecDeque;

use super::{BLOCK_SIZE, BlockUsage, HeapSpace, MARK_WORDS, MINIMUM_BUDGET};

/// A large object is traced this many words at a time, which keeps the work list short.
const TRACE_CHUNK_WORDS: usize = 256;

/// Between two collections, a program may allocate the smaller of this many bytes and 16 times its
/// live data, but always at least twice its live data. Collecting a small heap often would gain
/// little, because most programs keep much of what they allocate.
const SMALL_HEAP: usize = 128 << 20;
/// How many objects are being prefetched while another object is traced.
const PREFETCH_DEPTH: usize = 16;

/// The objects that are marked but not yet traced, each as its address and its length in words.
type WorkList = Vec<(usize, usize)>;

impl HeapSpace {
    /// Collects garbage, and decides how many bytes may be allocated before the next collection.
    #[inline(never)]
    pub(super) fn collect(&mut self, pinned: &[u64]) {
        for block in &mut self.blocks {
            block.marks = [0; MARK_WORDS];
        }
        let mut pending = WorkList::new();
        let registers = preserved_registers();
        // `registers` lies in this frame, so a scan from its address covers the registers and the
        // frames of all callers.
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
        let scanned_bytes = self.sweep() + self.stack_top.saturating_sub(bottom);
        let budget =
            MINIMUM_BUDGET.max((16 * scanned_bytes).min(SMALL_HEAP)).max(2 * scanned_bytes);
        self.next_collection_at = self.allocated + budget;
    }

    /// Marks everything that the objects in the work list refer to, directly or indirectly.
    fn trace(&mut self, pending: &mut WorkList) {
        let mut queue = VecDeque::with_capacity(PREFETCH_DEPTH);
        loop {
            while queue.len() < PREFETCH_DEPTH
                && let Some((start, words)) = pending.pop()
            {
                prefetch(start);
                queue.push_back((start, words));
            }
            let Some((start, mut words)) = queue.pop_front() else { return };
            if words > TRACE_CHUNK_WORDS {
                pending.push((start + TRACE_CHUNK_WORDS * 8, words - TRACE_CHUNK_WORDS));
                words = TRACE_CHUNK_WORDS;
            }
            for index in 0..words {
                // SAFETY: `mark` lists only ranges within the mapping, all of which is readable.
                self.mark(unsafe { *(start as *const usize).add(index) }, pending);
            }
        }
    }

    /// If `word` points into a cell that is not marked yet, marks the cell. If the cell may hold
    /// pointers, also adds it to the work list. Any other word is ignored.
    #[inline(always)]
    fn mark(&mut self, word: usize, pending: &mut WorkList) {
        let offset = word.wrapping_sub(self.base);
        let mut index = offset / BLOCK_SIZE;
        let Some(mut block) = self.blocks.get_mut(index) else { return };
        if let BlockUsage::LargeTail { head } = block.usage {
            index = head;
            block = &mut self.blocks[head];
        }
        let (cell, words) = match block.usage {
            BlockUsage::Cells { words, reciprocal, .. } => {
                let cell = ((offset % BLOCK_SIZE) * reciprocal as usize) >> 32;
                // The word points into the unused space after the block's last cell.
                if (cell + 1) * words as usize > BLOCK_SIZE / 8 {
                    return;
                }
                (cell, words as usize)
            }
            BlockUsage::Large { words } => (0, words),
            BlockUsage::Free | BlockUsage::LargeTail { .. } => return,
        };
        let marks = &mut block.marks[cell / 64 % 16];
        let bit = 1 << (cell % 64);
        if *marks & bit == 0 {
            *marks |= bit;
            if block.traced {
                pending.push((self.base + index * BLOCK_SIZE + cell * words * 8, words));
            }
        }
    }

    /// Frees the blocks that have no marked cell, lists the blocks that have free cells, and
    /// returns the number of live bytes.
    fn sweep(&mut self) -> usize {
        for blocks in &mut self.partial {
            blocks.clear();
        }
        self.free.clear();
        let mut live = 0;
        for index in (0..self.blocks.len()).rev() {
            let block = &self.blocks[index];
            let marked: usize = block.marks.iter().map(|word| word.count_ones() as usize).sum();
            let bytes = match block.usage {
                BlockUsage::Free => 0,
                BlockUsage::Cells { class, words, .. } => {
                    let bytes = marked * words as usize * 8;
                    // A block that is at least 7/8 full is not reused, because finding its few free
                    // cells costs more than it gains.
                    if marked > 0 && bytes < BLOCK_SIZE / 8 * 7 {
                        self.partial[class as usize].push((index, 0));
                    }
                    bytes
                }
                BlockUsage::Large { .. } => marked * BLOCK_SIZE,
                BlockUsage::LargeTail { head } => self.blocks[head].marks[0] as usize * BLOCK_SIZE,
            };
            live += bytes;
            if bytes == 0 {
                self.blocks[index].usage = BlockUsage::Free;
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

/// Reads a word of this thread's stack. It uses assembly because reading padding or a dead stack
/// slot is undefined behaviour in Rust.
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

/// Returns the callee-saved registers. A caller's only copy of a value may be in one of them.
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
