//! Runs a compiled regular expression on a text by backtracking. The matcher keeps its own stack,
//! so a long text cannot overflow the thread's stack. A *fork* is an instruction with two ways to
//! continue, which `|` or a repetition compiles to. The matcher tries each fork only once at each
//! position, which keeps its time linear in the text.

use std::ops::Range;

use super::{Instruction, Regex, jump};

/// The largest size of [`Matcher::visited`], in bits.
const MAX_VISITED_BITS: usize = 1 << 35;
/// The start and end offset of a group that has not matched.
const UNSET: u32 = u32::MAX;

/// The state of matching one regular expression against one text.
pub(crate) struct Matcher<'a> {
    regex: &'a Regex,
    text: &'a [u8],
    /// Has one bit for each pair of a position and a fork, which is set once that pair has been
    /// tried.
    visited: Vec<u64>,
    /// The highest position that has a bit set in `visited`.
    furthest: usize,
    /// The backtracking stack.
    pending: Vec<Backtrack>,
    /// The start and end of each group in the current attempt, followed by those of the best match
    /// so far.
    bounds: Vec<u32>,
    /// The match that [`Self::next_match`] returned last.
    previous: Option<Range<usize>>,
}

/// An entry of the backtracking stack.
enum Backtrack {
    /// The other side of a `|`, which is always tried.
    Alternative { instruction: u32, position: u32 },
    /// Leaves a repetition. `matches` is the number of matches that had been found when this entry
    /// was pushed. The entry is tried only if that number has not grown since.
    RepetitionExit { instruction: u32, position: u32, matches: u32 },
    /// Puts back the previous value of a group's bound.
    Restore { slot: u32, bound: u32 },
}

impl Regex {
    /// Prepares to match `text`. Fails if that would need too much memory.
    pub(crate) fn matcher<'a>(&'a self, text: &'a [u8]) -> Result<Matcher<'a>, &'static str> {
        let bits = self.forks * (text.len() + 1);
        if bits > MAX_VISITED_BITS {
            return Err("the regular expression is too large for a string of this length");
        }
        let visited = vec![0; bits.div_ceil(64)];
        let bounds = vec![UNSET; 4 * self.groups];
        Ok(Matcher {
            regex: self,
            text,
            visited,
            furthest: 0,
            pending: Vec::new(),
            bounds,
            previous: None,
        })
    }
}

impl<'a> Matcher<'a> {
    /// Whether the expression matches the whole text.
    pub(crate) fn matches_all(&mut self) -> bool {
        self.run(0, self.text.len()).is_some()
    }

    /// Finds the next match that does not overlap the previous one.
    pub(crate) fn next_match(&mut self) -> Option<Range<usize>> {
        let mut start = 0;
        if let Some(previous) = self.previous.take() {
            start = previous.end;
            self.forget_from(start);
            // After an empty match, try a non-empty match at the same position before moving on.
            if previous.is_empty() {
                self.previous = self.run(start, start + 1).map(|end| start..end);
                start += 1;
            }
        }
        while self.previous.is_none() && start <= self.text.len() {
            if let Some(first) = &self.regex.first_bytes {
                start += self.text[start..].iter().position(|&byte| first.contains(byte))?;
            }
            self.previous = self.run(start, start).map(|end| start..end);
            start += 1;
        }
        self.previous.clone()
    }

    /// Returns the text of each group in the last match, or `None` for a group that did not take
    /// part.
    pub(crate) fn groups(&self) -> impl ExactSizeIterator<Item = Option<&'a [u8]>> {
        let best = self.bounds[2 * self.regex.groups..].chunks(2);
        best.map(|bounds| self.text.get(bounds[0] as usize..bounds[1] as usize))
    }

    /// Clears `visited` from `position` on, after a match. A fork that failed would fail again from
    /// any start, but a fork that led to the match must be tried again.
    fn forget_from(&mut self, position: usize) {
        let end = ((self.furthest + 1) * self.regex.forks).div_ceil(64);
        if let Some(words) = self.visited.get_mut(position * self.regex.forks / 64..end) {
            words.fill(0);
        }
        self.furthest = 0;
    }

    /// Returns the end of the best match that begins at `start` and ends at or after `min_end`.
    fn run(&mut self, start: usize, min_end: usize) -> Option<usize> {
        let regex = self.regex;
        let text = self.text;

        let mut instruction = 0;
        let mut position = start;
        let mut best = None;
        // How often the program has reached `Accept`.
        let mut matches = 0;
        loop {
            let passed = match regex.program[instruction] {
                Instruction::Byte(byte) => {
                    position += 1;
                    text.get(position - 1) == Some(&byte)
                }
                Instruction::Set(set) => {
                    position += 1;
                    text.get(position - 1)
                        .is_some_and(|&byte| regex.sets[set as usize].contains(byte))
                }
                Instruction::Start => position == 0,
                Instruction::End => position == text.len(),
                Instruction::Save(slot) => {
                    let bound = std::mem::replace(&mut self.bounds[slot as usize], position as u32);
                    self.pending.push(Backtrack::Restore { slot, bound });
                    true
                }
                Instruction::Jump(target) => {
                    instruction = jump(instruction, target);
                    continue;
                }
                Instruction::Fork { target, greedy, number } => {
                    let is_new = self.visit(position, number);
                    let instruction = jump(instruction, target) as u32;
                    let position = position as u32;
                    if is_new {
                        self.pending.push(if greedy {
                            Backtrack::RepetitionExit { instruction, position, matches }
                        } else {
                            Backtrack::Alternative { instruction, position }
                        });
                    }
                    is_new
                }
                Instruction::Accept => {
                    if position >= min_end {
                        matches += 1;
                        if best.is_none_or(|best| position > best) {
                            best = Some(position);
                            self.bounds.copy_within(..2 * regex.groups, 2 * regex.groups);
                        }
                    }
                    false
                }
            };
            instruction += 1;
            if !passed {
                let Some(resume_point) = self.backtrack(matches) else { return best };
                (instruction, position) = resume_point;
            }
        }
    }

    /// Records that a fork is tried at a position. Returns `false` if it was tried there before.
    #[inline(always)]
    fn visit(&mut self, position: usize, fork: u32) -> bool {
        let bit = position * self.regex.forks + fork as usize;
        let before = self.visited[bit / 64];
        self.visited[bit / 64] |= 1 << (bit % 64);
        self.furthest = self.furthest.max(position);
        self.visited[bit / 64] != before
    }

    /// Returns the instruction and the position at which to continue, or `None` if nothing is left
    /// to try. `found` is the number of matches so far.
    #[inline(always)]
    fn backtrack(&mut self, found: u32) -> Option<(usize, usize)> {
        loop {
            match self.pending.pop()? {
                Backtrack::Restore { slot, bound } => self.bounds[slot as usize] = bound,
                Backtrack::RepetitionExit { matches, .. } if matches < found => {}
                Backtrack::RepetitionExit { instruction, position, .. }
                | Backtrack::Alternative { instruction, position } => {
                    return Some((instruction as usize, position as usize));
                }
            }
        }
    }
}
