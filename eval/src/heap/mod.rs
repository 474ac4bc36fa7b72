//! The garbage-collected heap that holds Nix values.
//!
//! The heap is divided into blocks, and each block into cells of one size. Allocation bumps a
//! pointer through a run of free cells. Nix programs are full of cycles (every `let` creates one),
//! so reference counting would leak. With a tracing collector, a value is also a plain word that
//! costs nothing to copy. The collector is conservative and never moves an object: any word that
//! points into a cell keeps that cell alive.
//!
//! # Rules for code that holds values
//!
//! **A value stays alive only while it is reachable from the stack, from a register or from
//! [`Heap::pin`].** Any allocation may collect, and so may anything that evaluates Nix code.
//!
//! - A value in a local variable or an argument is safe.
//! - The collector does not scan memory that Rust allocates, such as a `Vec`, a `Box` or a
//!   `HashMap`, nor the arena, which holds compiled code and constants. Gather new values in a
//!   [`HeapBuffer`](crate::value::HeapBuffer), and pin a value before you cache it.
//! - A value that a builtin can reach from its arguments may be stored anywhere, because the caller
//!   keeps the arguments on the stack until the builtin returns.
//!
//! The language tests also run with a collection at every allocation, which exposes code that
//! breaks these rules.

mod collect;

use std::cell::{Cell, RefCell};
use std::ptr;

use crate::arena::{HUGE_PAGE, prefer_huge_pages};

/// The size of a block in bytes.
const BLOCK_SIZE: usize = 16 << 10;
/// The number of 64-bit words in a block's mark bitmap, which has one bit for each cell. The
/// smallest cell has 16 bytes.
const MARK_WORDS: usize = BLOCK_SIZE / 16 / 64;
/// Up to this many words, a cell is exactly as large as its object.
const MAX_EXACT_WORDS: usize = 16;
/// The larger cell sizes, in words. An object that exceeds the last size takes whole blocks.
const ROUNDED_SIZES: [usize; 22] = [
    18, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 112, 128, 156, 186, 226, 256, 340, 408, 512, 682,
    1024,
];
/// The number of cell sizes.
const SIZE_COUNT: usize = MAX_EXACT_WORDS + 1 + ROUNDED_SIZES.len();
/// The number of size classes. Each size has one class for cells that may hold pointers, which are
/// called *traced*, and one for cells that the collector does not scan.
const CLASS_COUNT: usize = 2 * SIZE_COUNT;
/// How many bytes of address space to reserve. Only the used part costs memory.
const ADDRESS_SPACE_SIZE: usize = 1 << 38;
/// At least this many bytes are allocated between two collections.
const MINIMUM_BUDGET: usize = 8 << 20;

/// The allocator and the garbage collector of one evaluator.
pub(crate) struct Heap {
    /// For each size class, the cells that the fast path allocates from.
    runs: [FreeRun; CLASS_COUNT],
    space: RefCell<HeapSpace>,
    /// The words that are roots for the life of the heap.
    pinned: RefCell<Vec<u64>>,
}

/// The address range of adjacent free cells. The run is used up when `next` reaches `end`.
#[derive(Default)]
struct FreeRun {
    next: Cell<usize>,
    end: Cell<usize>,
}

/// The memory mapping and the state of its blocks. Only the allocator's slow path and the collector
/// use it.
struct HeapSpace {
    /// The address of the mapping.
    base: usize,
    /// The size of the mapping in bytes.
    reserved: usize,
    /// The highest address of the stack that the collector scans.
    stack_top: usize,
    /// The blocks that have ever been used, in the order of their addresses.
    blocks: Vec<HeapBlock>,
    /// Ranges of indices of unused blocks, with the lowest range last.
    free: Vec<std::ops::Range<usize>>,
    /// For each size class, the blocks that have free cells. Each entry is a block's index and the
    /// cell from which to search.
    partial: [Vec<(usize, usize)>; CLASS_COUNT],
    /// The number of bytes handed out since the heap was created.
    allocated: usize,
    /// The next collection is due when `allocated` reaches this.
    next_collection_at: usize,
    /// Whether to ignore `next_collection_at` and always collect, for tests.
    collect_at_every_allocation: bool,
}

/// The metadata of one block. It is kept outside the block, which holds only objects.
#[derive(Clone, Copy)]
struct HeapBlock {
    usage: BlockUsage,
    /// Whether the collector scans the block's cells for pointers.
    traced: bool,
    /// One bit for each cell, which is set if the last collection found the cell alive.
    marks: [u64; MARK_WORDS],
}

/// What a block currently holds.
#[derive(Clone, Copy)]
enum BlockUsage {
    Free,
    /// The block is divided into cells of `words` words. `reciprocal` is 2^32 divided by the cell
    /// size in bytes, so that the collector can multiply where it would have to divide.
    Cells {
        class: u8,
        words: u16,
        reciprocal: u32,
    },
    /// The first block of one object that is too large for a cell.
    Large {
        words: usize,
    },
    /// A further block of the large object that starts in the block `head`.
    LargeTail {
        head: usize,
    },
}

impl Heap {
    /// Creates a heap whose collector scans the current thread's stack up to `stack_top`.
    pub(crate) fn new(stack_top: usize, collect_at_every_allocation: bool) -> Self {
        let (base, reserved) = reserve_address_space();
        let space = HeapSpace {
            base,
            reserved,
            stack_top,
            blocks: Vec::new(),
            free: Vec::new(),
            partial: std::array::from_fn(|_| Vec::new()),
            allocated: 0,
            next_collection_at: MINIMUM_BUDGET,
            collect_at_every_allocation,
        };
        Self {
            runs: std::array::from_fn(|_| FreeRun::default()),
            space: RefCell::new(space),
            pinned: RefCell::default(),
        }
    }

    /// Allocates `words` zeroed words, which the collector scans for values.
    #[inline(always)]
    pub(crate) fn alloc_traced(&self, words: usize) -> *mut u64 {
        self.allocate(words, true)
    }

    /// Allocates `words` words with unspecified contents, which the collector never scans.
    #[inline(always)]
    pub(crate) fn alloc_untraced(&self, words: usize) -> *mut u64 {
        self.allocate(words, false)
    }

    /// Allocates a traced cell that holds `words`, and returns its address.
    #[inline(always)]
    pub(crate) fn alloc_record<const N: usize>(&self, words: [u64; N]) -> u64 {
        let cell = self.alloc_traced(N);
        // SAFETY: the cell is new, aligned, and at least N words long.
        unsafe { cell.cast::<[u64; N]>().write(words) };
        cell as u64
    }

    /// Keeps the object that `word` points to alive for the life of the heap. Returns an index for
    /// [`Self::pinned`].
    pub(crate) fn pin(&self, word: u64) -> usize {
        let mut pinned = self.pinned.borrow_mut();
        pinned.push(word);
        pinned.len() - 1
    }

    /// Returns the total size in bytes of the blocks that have ever been used.
    pub(crate) fn size(&self) -> usize {
        self.space.borrow().blocks.len() * BLOCK_SIZE
    }

    /// Returns roughly how many bytes were ever allocated.
    pub(crate) fn allocated(&self) -> usize {
        self.space.borrow().allocated
    }

    pub(crate) fn pinned(&self, index: usize) -> u64 {
        self.pinned.borrow()[index]
    }

    #[inline(always)]
    fn allocate(&self, words: usize, traced: bool) -> *mut u64 {
        if words > MAX_EXACT_WORDS {
            return self.allocate_rounded(words, traced);
        }
        let words = words.max(2);
        self.take_cell(size_class(words, traced), words)
    }

    #[inline(never)]
    fn allocate_rounded(&self, words: usize, traced: bool) -> *mut u64 {
        let index = ROUNDED_SIZES.partition_point(|&size| size < words);
        if let Some(&size) = ROUNDED_SIZES.get(index) {
            return self.take_cell(size_class(MAX_EXACT_WORDS + 1 + index, traced), size);
        }
        self.collect_if_due();
        self.space.borrow_mut().allocate_large(words, traced) as *mut u64
    }

    /// The fast path: takes the next cell from the size class's run.
    #[inline(always)]
    fn take_cell(&self, class: usize, words: usize) -> *mut u64 {
        let run = &self.runs[class];
        let cell = run.next.get();
        if cell == run.end.get() {
            return self.refill(class, words);
        }
        run.next.set(cell + words * 8);
        cell as *mut u64
    }

    /// The slow path: collects if a collection is due, finds a new run, and returns its first cell.
    #[cold]
    #[inline(never)]
    fn refill(&self, class: usize, words: usize) -> *mut u64 {
        self.collect_if_due();
        let mut space = self.space.borrow_mut();
        let (start, mut end) = space.next_free_run(class, words);
        if space.collect_at_every_allocation {
            // A run of one cell sends the next allocation to this slow path again.
            end = start + words * 8;
        }
        self.runs[class].next.set(start + words * 8);
        self.runs[class].end.set(end);
        start as *mut u64
    }

    fn collect_if_due(&self) {
        let mut space = self.space.borrow_mut();
        if space.allocated >= space.next_collection_at || space.collect_at_every_allocation {
            for run in &self.runs {
                run.next.set(0);
                run.end.set(0);
            }
            space.collect(&self.pinned.borrow());
        }
    }
}

/// Returns the size class for the cell size with index `size`.
const fn size_class(size: usize, traced: bool) -> usize {
    if traced { size } else { SIZE_COUNT + size }
}

impl HeapSpace {
    /// Finds the next run of free cells of a size class, and returns its start and end addresses.
    fn next_free_run(&mut self, class: usize, words: usize) -> (usize, usize) {
        let size = words * 8;
        let traced = class < SIZE_COUNT;
        let cells = BLOCK_SIZE / size;
        let (index, first, last, dirty) = loop {
            let Some((index, from)) = self.partial[class].pop() else {
                let (index, dirty) = self.claim_blocks(1);
                let reciprocal = (1u64 << 32).div_ceil(size as u64) as u32;
                let usage =
                    BlockUsage::Cells { class: class as u8, words: words as u16, reciprocal };
                self.blocks[index] = HeapBlock::new(usage, traced);
                break (index, 0, cells, dirty);
            };
            let first = self.blocks[index].find_cell(from, false);
            if first < cells {
                let last = self.blocks[index].find_cell(first, true).min(cells);
                self.partial[class].push((index, last));
                break (index, first, last, true);
            }
        };
        let start = self.base + index * BLOCK_SIZE + first * size;
        let length = (last - first) * size;
        self.hand_out(start, length, traced && dirty);
        (start, start + length)
    }

    /// Allocates whole blocks for one object, and returns its address.
    fn allocate_large(&mut self, words: usize, traced: bool) -> usize {
        let count = (words * 8).div_ceil(BLOCK_SIZE);
        let (head, dirty) = self.claim_blocks(count);
        self.blocks[head] = HeapBlock::new(BlockUsage::Large { words }, traced);
        self.blocks[head + 1..head + count]
            .fill(HeapBlock::new(BlockUsage::LargeTail { head }, traced));
        let start = self.base + head * BLOCK_SIZE;
        self.hand_out(start, words * 8, traced && dirty);
        start
    }

    /// Counts a range as allocated, and zeroes it if `clear` is set. Traced memory that was used
    /// before must be zeroed, or its stale pointers would keep garbage alive.
    fn hand_out(&mut self, start: usize, length: usize, clear: bool) {
        self.allocated += length;
        if clear {
            // SAFETY: the range lies in the mapping, and no live object overlaps it.
            unsafe { ptr::write_bytes(start as *mut u8, 0, length) };
        }
    }

    /// Takes `count` adjacent blocks. Returns the index of the first one, and whether the blocks
    /// may hold old data.
    fn claim_blocks(&mut self, count: usize) -> (usize, bool) {
        if let Some(position) = self.free.iter().rposition(|range| range.len() >= count) {
            let first = self.free[position].start;
            self.free[position].start += count;
            if self.free[position].is_empty() {
                self.free.remove(position);
            }
            return (first, true);
        }
        let first = self.blocks.len();
        if (first + count) * BLOCK_SIZE > self.reserved {
            out_of_memory();
        }
        self.blocks.resize(first + count, HeapBlock::new(BlockUsage::Free, false));
        (first, false)
    }
}

impl HeapBlock {
    fn new(usage: BlockUsage, traced: bool) -> Self {
        Self { usage, traced, marks: [0; MARK_WORDS] }
    }

    /// Returns the first cell at or after `from` whose mark bit equals `marked`. If there is none,
    /// the result is greater than any cell's index.
    fn find_cell(&self, from: usize, marked: bool) -> usize {
        let mut mask = !0 << (from % 64);
        for (index, &word) in self.marks.iter().enumerate().skip(from / 64) {
            let bits = if marked { word } else { !word } & mask;
            if bits != 0 {
                return index * 64 + bits.trailing_zeros() as usize;
            }
            mask = !0;
        }
        BLOCK_SIZE
    }
}

/// Maps as much address space as the process may have, and returns the mapping's start and size.
fn reserve_address_space() -> (usize, usize) {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let mut size = ADDRESS_SPACE_SIZE;
    while size > HUGE_PAGE {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new anonymous mapping overlaps nothing.
        let base = unsafe { libc::mmap(ptr::null_mut(), size, access, flags, -1, 0) };
        if base != libc::MAP_FAILED {
            // The start of the heap uses ordinary pages, so that a short evaluation does not pay
            // for clearing a huge page.
            prefer_huge_pages(base as usize + HUGE_PAGE, size - HUGE_PAGE);
            return (base as usize, size);
        }
        size /= 2;
    }
    out_of_memory()
}

fn out_of_memory() -> ! {
    std::alloc::handle_alloc_error(std::alloc::Layout::new::<[u8; BLOCK_SIZE]>())
}

impl Drop for HeapSpace {
    fn drop(&mut self) {
        // SAFETY: this is the heap's own mapping, and no value outlives its evaluator.
        unsafe { libc::munmap(self.base as *mut libc::c_void, self.reserved) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stack::Stack;

    #[test]
    fn the_stress_mode_collects_between_allocations_of_one_size() {
        // With a stack top of 0, the collector scans no stack, so only the pins are roots.
        let heap = Heap::new(0, true);
        let pinned = heap.alloc_record([1, 2]);
        heap.pin(pinned);
        let garbage = heap.alloc_record([3, 4]);
        assert_ne!(garbage, pinned);
        assert_eq!(heap.alloc_record([5, 6]), garbage);
    }

    #[test]
    fn the_stack_keeps_an_object_and_its_children_alive() {
        let heap = Heap::new(Stack::of_this_thread().top(), true);
        let parent = heap.alloc_record([heap.alloc_record([1, 2]), 0]);
        for _ in 0..100 {
            heap.alloc_record([3, 4]);
        }
        // SAFETY: both cells have two words, and `parent` keeps them alive.
        let child = unsafe { **(parent as *const *const [u64; 2]) };
        assert_eq!(child, [1, 2]);
    }
}
