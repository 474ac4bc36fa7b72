//! POSIX extended regular expressions over bytes, as Nix has them from the C++ library.
//!
//! No Rust library chooses matches as that one does: repetition is greedy and stops at its first
//! success, while every alternative is tried and the longest wins. This matcher backtracks in the
//! same order, but remembers where it has been, so its time is linear in the text.

mod matcher;
mod parse;

pub(crate) use matcher::Matcher;

pub(crate) struct Regex {
    program: Vec<Instruction>,
    sets: Vec<ByteSet>,
    groups: usize,
    /// The number of instructions that offer a choice.
    forks: usize,
    /// The bytes that a match can start with, unless it can be empty.
    first: Option<ByteSet>,
}

/// Jumps are relative, so that a piece of a program can be copied.
#[derive(Clone, Copy)]
enum Instruction {
    Byte(u8),
    Set(u32),
    Start,
    End,
    /// Records the position as the start (even) or end (odd) of a group.
    Save(u32),
    Jump(i32),
    /// Goes on, and later tries the target as well. A greedy one does so only after a failure.
    Fork {
        target: i32,
        greedy: bool,
        number: u32,
    },
    Accept,
}

#[derive(Clone, Copy, Default)]
struct ByteSet([u64; 4]);

impl ByteSet {
    fn add(&mut self, wanted: impl Fn(u8) -> bool) {
        (0..=u8::MAX).filter(|&byte| wanted(byte)).for_each(|byte| self.insert(byte));
    }

    fn insert(&mut self, byte: u8) {
        self.0[byte as usize / 64] |= 1 << (byte % 64);
    }

    #[inline(always)]
    fn contains(&self, byte: u8) -> bool {
        self.0[byte as usize / 64] >> (byte % 64) & 1 == 1
    }
}

impl Regex {
    /// Compiles a pattern, or says what is wrong with it.
    pub(crate) fn new(pattern: &[u8]) -> Result<Self, &'static str> {
        let mut regex = parse::parse(pattern)?;
        for instruction in &mut regex.program {
            if let Instruction::Fork { number, .. } = instruction {
                *number = regex.forks as u32;
                regex.forks += 1;
            }
        }
        regex.first = first_bytes(&regex.program, &regex.sets);
        Ok(regex)
    }
}

/// The bytes that a piece of a program can start with, unless it can match nothing.
fn first_bytes(program: &[Instruction], sets: &[ByteSet]) -> Option<ByteSet> {
    let (mut first, mut pending, mut seen) =
        (ByteSet::default(), vec![0], vec![false; program.len()]);
    while let Some(at) = pending.pop() {
        if std::mem::replace(seen.get_mut(at)?, true) {
            continue;
        }
        match program[at] {
            Instruction::Byte(byte) => first.insert(byte),
            Instruction::Set(set) => {
                (0..4).for_each(|word| first.0[word] |= sets[set as usize].0[word])
            }
            Instruction::Start | Instruction::End | Instruction::Save(_) => pending.push(at + 1),
            Instruction::Jump(target) => pending.push(jump(at, target)),
            Instruction::Fork { target, .. } => pending.extend([at + 1, jump(at, target)]),
            Instruction::Accept => return None,
        }
    }
    Some(first)
}

#[inline(always)]
fn jump(from: usize, distance: i32) -> usize {
    from.wrapping_add_signed(distance as isize)
}
