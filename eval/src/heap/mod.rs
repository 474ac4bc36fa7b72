//! The heap of values: bump allocation in blocks of equal cells, and a collector that never moves
//! anything.
//!
//! Nix programs are full of cycles (every `let` makes one), so counting references would leak, and
//! a traced value is a plain word that costs nothing to copy. The collector is conservative: any
//! word that points into a cell keeps it. The rule for the rest of the crate follows from that.
//!
//! **A value stays alive while it is reachable from the stack, or from [`Heap::pin`].** The
//! collector does not see into a `Vec` or a `HashMap`. Collect new values in a
//! [`Buffer`](crate::value::Buffer). What a builtin can reach from its arguments may go anywhere,
//! since those are held until it returns.

mod collect;

use std::cell::{Cell, RefCell};
use std::ptr;

use crate::arena::{HUGE_PAGE, prefer_huge_pages};

const BLOCK: usize = 16 << 10;
/// Up to this many words, a cell is exactly as large as its object.
const EXACT: usize = 16;
/// The larger cell sizes, in words. Anything beyond the last takes whole blocks.
const ROUNDED: [usize; 22] = [
    18, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 112, 128, 156, 186, 226, 256, 340, 408, 512, 682,
    1024,
];
const SIZES: usize = EXACT + 1 + ROUNDED.len();
/// Each size has a class whose cells are traced, and one whose cells hold only bytes.
const CLASSES: usize = 2 * SIZES;
/// How much address space to ask for. Only what is used costs memory.
const RESERVATION: usize = 1 << 38;
/// Bytes allocated between two collections, at least.
const MINIMUM_BUDGET: usize = 8 << 20;

pub(crate) struct Heap {
    runs: [Run; CLASSES],
    space: RefCell<Space>,
    pinned: RefCell<Vec<u64>>,
}

/// Free cells that lie side by side.
#[derive(Default)]
struct Run {
    next: Cell<usize>,
    end: Cell<usize>,
}

struct Space {
    base: usize,
    reserved: usize,
    stack_top: usize,
    blocks: Vec<Block>,
    /// Ranges of unused blocks, the lowest last.
    free: Vec<std::ops::Range<usize>>,
    /// For each class, the blocks that have free cells, and the cell to look from.
    partial: [Vec<(usize, usize)>; CLASSES],
    /// Bytes handed out since the heap was made.
    allocated: usize,
    /// The next collection is due when `allocated` reaches this.
    due: usize,
    /// Replaces the budget, so that tests meet many collections.
    fixed_budget: Option<usize>,
}

#[derive(Clone, Copy)]
struct Block {
    usage: Usage,
    traced: bool,
    marks: [u64; BLOCK / 16 / 64],
}

#[derive(Clone, Copy)]
enum Usage {
    Free,
    /// `reciprocal` turns the division of an offset by the cell size into a multiplication.
    Cells {
        class: u8,
        words: u16,
        reciprocal: u32,
    },
    Large {
        words: usize,
    },
    Continued {
        head: usize,
    },
}

impl Heap {
    pub(crate) fn new(stack_top: usize, fixed_budget: Option<usize>) -> Self {
        let (base, reserved) = reserve();
        let space = Space {
            base,
            reserved,
            stack_top,
            blocks: Vec::new(),
            free: Vec::new(),
            partial: std::array::from_fn(|_| Vec::new()),
            allocated: 0,
            due: fixed_budget.unwrap_or(MINIMUM_BUDGET),
            fixed_budget,
        };
        Self {
            runs: std::array::from_fn(|_| Run::default()),
            space: RefCell::new(space),
            pinned: RefCell::default(),
        }
    }

    /// Returns `words` zeroed words that may hold values.
    #[inline(always)]
    pub(crate) fn traced(&self, words: usize) -> *mut u64 {
        self.allocate(words, true)
    }

    /// Returns `words` words of unspecified content, which the collector never reads.
    #[inline(always)]
    pub(crate) fn untraced(&self, words: usize) -> *mut u64 {
        self.allocate(words, false)
    }

    /// Returns a new cell that holds `words`.
    #[inline(always)]
    pub(crate) fn record<const N: usize>(&self, words: [u64; N]) -> u64 {
        let cell = self.traced(N);
        // SAFETY: the cell is new, aligned, and at least N words long.
        unsafe { cell.cast::<[u64; N]>().write(words) };
        cell as u64
    }

    /// Keeps what `word` points to for the life of the heap, and returns its index.
    pub(crate) fn pin(&self, word: u64) -> usize {
        let mut pinned = self.pinned.borrow_mut();
        pinned.push(word);
        pinned.len() - 1
    }

    pub(crate) fn size(&self) -> usize {
        self.space.borrow().blocks.len() * BLOCK
    }

    /// Roughly how many bytes were ever allocated.
    pub(crate) fn allocated(&self) -> usize {
        self.space.borrow().allocated
    }

    pub(crate) fn pinned(&self, index: usize) -> u64 {
        self.pinned.borrow()[index]
    }

    #[inline(always)]
    fn allocate(&self, words: usize, traced: bool) -> *mut u64 {
        if words > EXACT {
            return self.allocate_rounded(words, traced);
        }
        let words = words.max(2);
        self.take(class(words, traced), words)
    }

    #[inline(never)]
    fn allocate_rounded(&self, words: usize, traced: bool) -> *mut u64 {
        let index = ROUNDED.partition_point(|&size| size < words);
        if let Some(&size) = ROUNDED.get(index) {
            return self.take(class(EXACT + 1 + index, traced), size);
        }
        self.collect_if_due();
        self.space.borrow_mut().large(words, traced) as *mut u64
    }

    #[inline(always)]
    fn take(&self, class: usize, words: usize) -> *mut u64 {
        let run = &self.runs[class];
        let cell = run.next.get();
        if cell == run.end.get() {
            return self.refill(class, words);
        }
        run.next.set(cell + words * 8);
        cell as *mut u64
    }

    #[cold]
    #[inline(never)]
    fn refill(&self, class: usize, words: usize) -> *mut u64 {
        self.collect_if_due();
        let (start, end) = self.space.borrow_mut().run(class, words);
        self.runs[class].next.set(start + words * 8);
        self.runs[class].end.set(end);
        start as *mut u64
    }

    fn collect_if_due(&self) {
        let mut space = self.space.borrow_mut();
        if space.allocated >= space.due {
            for run in &self.runs {
                run.next.set(0);
                run.end.set(0);
            }
            space.collect(&self.pinned.borrow());
        }
    }
}

const fn class(size: usize, traced: bool) -> usize {
    if traced { size } else { SIZES + size }
}

impl Space {
    /// Finds the next free cells of a class, and returns their start and end.
    fn run(&mut self, class: usize, words: usize) -> (usize, usize) {
        let (size, traced) = (words * 8, class < SIZES);
        let cells = BLOCK / size;
        let (index, first, last, dirty) = loop {
            let Some((index, from)) = self.partial[class].pop() else {
                let (index, dirty) = self.claim(1);
                let reciprocal = (1u64 << 32).div_ceil(size as u64) as u32;
                let usage = Usage::Cells { class: class as u8, words: words as u16, reciprocal };
                self.blocks[index] = Block::new(usage, traced);
                break (index, 0, cells, dirty);
            };
            let first = self.blocks[index].find(from, false);
            if first < cells {
                let last = self.blocks[index].find(first, true).min(cells);
                self.partial[class].push((index, last));
                break (index, first, last, true);
            }
        };
        let (start, length) = (self.base + index * BLOCK + first * size, (last - first) * size);
        self.hand_out(start, length, traced && dirty);
        (start, start + length)
    }

    fn large(&mut self, words: usize, traced: bool) -> usize {
        let count = (words * 8).div_ceil(BLOCK);
        let (head, dirty) = self.claim(count);
        self.blocks[head] = Block::new(Usage::Large { words }, traced);
        self.blocks[head + 1..head + count].fill(Block::new(Usage::Continued { head }, traced));
        let start = self.base + head * BLOCK;
        self.hand_out(start, words * 8, traced && dirty);
        start
    }

    fn hand_out(&mut self, start: usize, length: usize, clear: bool) {
        self.allocated += length;
        if clear {
            // SAFETY: the range lies in the mapping, and no live object overlaps it.
            unsafe { ptr::write_bytes(start as *mut u8, 0, length) };
        }
    }

    /// Takes `count` adjacent blocks. Also says whether they have been used before.
    fn claim(&mut self, count: usize) -> (usize, bool) {
        if let Some(position) = self.free.iter().rposition(|range| range.len() >= count) {
            let first = self.free[position].start;
            self.free[position].start += count;
            if self.free[position].is_empty() {
                self.free.remove(position);
            }
            return (first, true);
        }
        let first = self.blocks.len();
        if (first + count) * BLOCK > self.reserved {
            out_of_memory();
        }
        self.blocks.resize(first + count, Block::new(Usage::Free, false));
        (first, false)
    }
}

impl Block {
    fn new(usage: Usage, traced: bool) -> Self {
        Self { usage, traced, marks: Default::default() }
    }

    /// The first cell at or after `from` whose mark is `marked`, or a number past all cells.
    fn find(&self, from: usize, marked: bool) -> usize {
        let mut mask = !0 << (from % 64);
        for (index, &word) in self.marks.iter().enumerate().skip(from / 64) {
            let bits = if marked { word } else { !word } & mask;
            if bits != 0 {
                return index * 64 + bits.trailing_zeros() as usize;
            }
            mask = !0;
        }
        BLOCK
    }
}

/// Maps as much address space as the process may have, and returns its start and size.
fn reserve() -> (usize, usize) {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let mut size = RESERVATION;
    while size > HUGE_PAGE {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new anonymous mapping overlaps nothing.
        let base = unsafe { libc::mmap(ptr::null_mut(), size, access, flags, -1, 0) };
        if base != libc::MAP_FAILED {
            // The first pages stay small, for a quick start.
            prefer_huge_pages(base as usize + HUGE_PAGE, size - HUGE_PAGE);
            return (base as usize, size);
        }
        size /= 2;
    }
    out_of_memory()
}

fn out_of_memory() -> ! {
    std::alloc::handle_alloc_error(std::alloc::Layout::new::<[u8; BLOCK]>())
}

impl Drop for Space {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `reserve` made, and no value outlives its evaluator.
        unsafe { libc::munmap(self.base as *mut libc::c_void, self.reserved) };
    }
}
