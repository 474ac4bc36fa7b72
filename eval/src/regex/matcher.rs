//! Runs a program on a text, by backtracking with a stack of its own.

use std::ops::Range;

use super::{Instruction, Regex, jump};

/// The most bits that may be spent on remembering which choices were tried where.
const MAX_MEMORY: usize = 1 << 35;
const UNSET: u32 = u32::MAX;

pub(crate) struct Matcher<'a> {
    regex: &'a Regex,
    text: &'a [u8],
    /// A bit for each position and fork.
    visited: Vec<u64>,
    furthest: usize,
    pending: Vec<Pending>,
    /// The bounds of the groups on the current way, followed by those of the best match.
    bounds: Vec<u32>,
    previous: Option<Range<usize>>,
}

enum Pending {
    Alternative {
        at: u32,
        position: u32,
    },
    /// The exit of a repetition, which counts only if there were no more than `matches` so far.
    Exit {
        at: u32,
        position: u32,
        matches: u32,
    },
    Restore {
        slot: u32,
        bound: u32,
    },
}

impl Regex {
    pub(crate) fn matcher<'a>(&'a self, text: &'a [u8]) -> Result<Matcher<'a>, &'static str> {
        let bits = self.forks * (text.len() + 1);
        if bits > MAX_MEMORY {
            return Err("the regular expression is too large for a string of this length");
        }
        let (visited, bounds) = (vec![0; bits.div_ceil(64)], vec![UNSET; 4 * self.groups]);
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
    pub(crate) fn matches_all(&mut self) -> bool {
        self.run(0, self.text.len()).is_some()
    }

    /// The next match that does not overlap the one before.
    pub(crate) fn next_match(&mut self) -> Option<Range<usize>> {
        let mut start = 0;
        if let Some(previous) = self.previous.take() {
            start = previous.end;
            self.forget_from(start);
            if previous.is_empty() {
                self.previous = self.run(start, start + 1).map(|end| start..end);
                start += 1;
            }
        }
        while self.previous.is_none() && start <= self.text.len() {
            if let Some(first) = &self.regex.first {
                start += self.text[start..].iter().position(|&byte| first.contains(byte))?;
            }
            self.previous = self.run(start, start).map(|end| start..end);
            start += 1;
        }
        self.previous.clone()
    }

    /// What each group took in the last match.
    pub(crate) fn groups(&self) -> impl ExactSizeIterator<Item = Option<&'a [u8]>> {
        let best = self.bounds[2 * self.regex.groups..].chunks(2);
        best.map(|bounds| self.text.get(bounds[0] as usize..bounds[1] as usize))
    }

    /// A choice that failed fails again from any start, but one that led to a match must be redone.
    fn forget_from(&mut self, position: usize) {
        let end = ((self.furthest + 1) * self.regex.forks).div_ceil(64);
        if let Some(words) = self.visited.get_mut(position * self.regex.forks / 64..end) {
            words.fill(0);
        }
        self.furthest = 0;
    }

    /// The end of the match from `start`, which must be no less than `least_end`.
    fn run(&mut self, start: usize, least_end: usize) -> Option<usize> {
        let (regex, text) = (self.regex, self.text);
        let (mut at, mut position, mut best, mut matches) = (0, start, None, 0);
        loop {
            let passed = match regex.program[at] {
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
                    self.pending.push(Pending::Restore { slot, bound });
                    true
                }
                Instruction::Jump(target) => {
                    at = jump(at, target);
                    continue;
                }
                Instruction::Fork { target, greedy, number } => {
                    let is_new = self.visit(position, number);
                    let (at, position) = (jump(at, target) as u32, position as u32);
                    match (is_new, greedy) {
                        (true, true) => self.pending.push(Pending::Exit { at, position, matches }),
                        (true, false) => self.pending.push(Pending::Alternative { at, position }),
                        (false, _) => {}
                    }
                    is_new
                }
                Instruction::Accept => {
                    if position >= least_end {
                        matches += 1;
                        if best.is_none_or(|best| position > best) {
                            best = Some(position);
                            self.bounds.copy_within(..2 * regex.groups, 2 * regex.groups);
                        }
                    }
                    false
                }
            };
            at += 1;
            if !passed {
                let Some(next) = self.backtrack(matches) else { return best };
                (at, position) = next;
            }
        }
    }

    #[inline(always)]
    fn visit(&mut self, position: usize, fork: u32) -> bool {
        let bit = position * self.regex.forks + fork as usize;
        let before = self.visited[bit / 64];
        self.visited[bit / 64] |= 1 << (bit % 64);
        self.furthest = self.furthest.max(position);
        self.visited[bit / 64] != before
    }

    #[inline(always)]
    fn backtrack(&mut self, found: u32) -> Option<(usize, usize)> {
        loop {
            match self.pending.pop()? {
                Pending::Restore { slot, bound } => self.bounds[slot as usize] = bound,
                Pending::Exit { matches, .. } if matches < found => {}
                Pending::Exit { at, position, .. } | Pending::Alternative { at, position } => {
                    return Some((at as usize, position as usize));
                }
            }
        }
    }
}
