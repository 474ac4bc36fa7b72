//! POSIX extended regular expressions over bytes, for the builtins `match` and `split`.
//!
//! Nix uses C++'s `std::regex`, and no Rust library chooses the same matches. In `std::regex`, a
//! repetition is greedy and stops at its first success, but every alternative is tried and the
//! longest wins. This matcher backtracks in the same order. It also records what it has tried, so
//! its time is linear in the text.

mod matcher;
mod parse;

pub(crate) use matcher::Matcher;

/// A compiled regular expression.
pub(crate) struct Regex {
    program: Vec<Instruction>,
    /// The byte sets that [`Instruction::Set`] refers to.
    sets: Vec<ByteSet>,
    /// The number of capture groups.
    groups: usize,
    /// The number of [`Instruction::Fork`]s in the program.
    forks: usize,
    /// The bytes that a match can start with, or `None` if a match can be empty.
    first_bytes: Option<ByteSet>,
}

impl Regex {
    /// Compiles a pattern. The error says what is wrong with the pattern.
    pub(crate) fn new(pattern: &[u8]) -> Result<Self, &'static str> {
        let mut regex = parse::parse(pattern)?;
        for instruction in &mut regex.program {
            if let Instruction::Fork { number, .. } = instruction {
                *number = regex.forks as u32;
                regex.forks += 1;
            }
        }
        regex.first_bytes = first_bytes(&regex.program, &regex.sets);
        Ok(regex)
    }
}

/// One step of a compiled expression. Jumps are relative, so that a piece of a program can be
/// copied.
#[derive(Clone, Copy)]
enum Instruction {
    Byte(u8),
    /// Matches one byte of the set with this index.
    Set(u32),
    /// `^`
    Start,
    /// `$`
    End,
    /// Records the current position in a slot. Slot `2n` is the start of group `n`, and slot `2n +
    /// 1` is its end.
    Save(u32),
    Jump(i32),
    /// Continues with the next instruction, and later tries `target` too. A greedy fork tries
    /// `target` only if the first choice found no match. `number` is this fork's index among the
    /// program's forks.
    Fork {
        target: i32,
        greedy: bool,
        number: u32,
    },
    /// Reports a match.
    Accept,
}

/// A set of bytes, with one bit for each.
#[derive(Clone, Copy, Default)]
struct ByteSet([u64; 4]);

impl ByteSet {
    fn insert_matching(&mut self, wanted: impl Fn(u8) -> bool) {
        for byte in 0..=u8::MAX {
            if wanted(byte) {
                self.insert(byte);
            }
        }
    }

    fn insert(&mut self, byte: u8) {
        self.0[byte as usize / 64] |= 1 << (byte % 64);
    }

    #[inline(always)]
    fn contains(&self, byte: u8) -> bool {
        self.0[byte as usize / 64] >> (byte % 64) & 1 == 1
    }
}

/// Returns the bytes that a piece of a program can start with, or `None` if the piece can match the
/// empty string.
fn first_bytes(program: &[Instruction], sets: &[ByteSet]) -> Option<ByteSet> {
    let mut first = ByteSet::default();
    let mut pending = vec![0];
    let mut seen = vec![false; program.len()];
    while let Some(index) = pending.pop() {
        if std::mem::replace(seen.get_mut(index)?, true) {
            continue;
        }
        match program[index] {
            Instruction::Byte(byte) => first.insert(byte),
            Instruction::Set(set) => {
                for (word, added) in first.0.iter_mut().zip(sets[set as usize].0) {
                    *word |= added;
                }
            }
            Instruction::Start | Instruction::End | Instruction::Save(_) => pending.push(index + 1),
            Instruction::Jump(target) => pending.push(jump(index, target)),
            Instruction::Fork { target, .. } => pending.extend([index + 1, jump(index, target)]),
            Instruction::Accept => return None,
        }
    }
    Some(first)
}

#[inline(always)]
fn jump(from: usize, distance: i32) -> usize {
    from.wrapping_add_signed(distance as isize)
}
