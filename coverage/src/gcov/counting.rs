//! From the counters of some arcs to the counts of lines, as `gcov` has them.

use std::collections::{BTreeMap, HashMap};

use super::{Function, Notes};
use crate::Parsed;
use crate::unit::{Point, Sink};

/// Blocks and arcs are given with the position of their function.
#[derive(Default)]
pub(super) struct Line {
    file: usize,
    number: u32,
    /// The blocks that have code on it.
    touching: Vec<(usize, usize)>,
    /// Those of them whose code in this file ends on it. If there is any, these alone count.
    ending: Vec<(usize, usize)>,
    /// Each with whether it is taken by an exception.
    branches: Vec<(usize, usize, bool)>,
}

pub(super) fn lines(functions: &[Function]) -> Vec<Line> {
    let written = || functions.iter().enumerate().filter(|(_, it)| !it.is_artificial);
    let mut starts = HashMap::new();
    written().for_each(|(_, it)| *starts.entry((it.file, it.start)).or_insert(0) += 1);
    let mut lines: BTreeMap<_, Line> = BTreeMap::new();
    for (at, function) in written() {
        // The instances of a template each have its lines for themselves.
        let is_instance = starts[&(function.file, function.start)] > 1;
        let key = |file, number| {
            let is_own = file == function.file && (function.start..=function.end).contains(&number);
            (file, number, (is_instance && is_own).then_some(at))
        };
        for (block, it) in function.blocks.iter().enumerate() {
            let mut last = None;
            for (file, numbers) in &it.places {
                for number in numbers {
                    lines.entry(key(*file, *number)).or_default().touching.push((at, block));
                }
                last = numbers.iter().max().map(|number| key(*file, *number)).or(last);
                // gcov still takes the last block for the exit.
                let is_inner = block != 0 && block + 1 != function.blocks.len();
                if let Some(line) = last.filter(|_| is_inner).and_then(|it| lines.get_mut(&it)) {
                    line.ending.push((at, block));
                    line.branches.extend(function.branches(block).map(|it| (at, it.0, it.1)));
                }
            }
        }
    }
    lines.into_iter().map(|((file, number, _), line)| Line { file, number, ..line }).collect()
}

impl Notes {
    pub(crate) fn visit<'a>(&'a self, counters: &[i64], sink: Sink<'a, '_>) {
        let flows: Vec<_> = self.functions.iter().map(|it| it.flow(counters)).collect();
        let count = |&(function, block): &(usize, usize)| {
            let it = &self.functions[function].blocks[block];
            sum((if block == 0 { &it.leaving } else { &it.entering })
                .iter()
                .map(|arc| flows[function][*arc]))
        };
        for (at, it) in self.functions.iter().enumerate().filter(|(_, it)| !it.is_artificial) {
            let point = Point::Function { line: it.start, name: &*it.name, end: it.end };
            sink(it.file, point, count(&(at, 0)));
        }
        for Line { file, number: line, touching, ending, branches } in &self.lines {
            let passes = ending
                .chunk_by(|a, b| a.0 == b.0)
                .map(|blocks| self.functions[blocks[0].0].passes(blocks, &flows[blocks[0].0]));
            let hits =
                if ending.is_empty() { sum(touching.iter().map(count)) } else { sum(passes) };
            sink(*file, Point::Line(*line), hits);
            for (number, &(function, arc, is_exception)) in (0..).zip(branches) {
                let point = Point::Branch { line: *line, number, is_exception };
                sink(*file, point, flows[function][arc]);
            }
        }
    }
}

impl Function {
    /// The arcs without counters are a tree, if the entry and the exit are taken for one block. So
    /// there is always a block with a single unknown arc, which makes up its balance.
    pub(super) fn solve(&self) -> Parsed<Vec<(usize, usize)>> {
        let mut is_known: Vec<_> = self.arcs.iter().map(|arc| arc.is_counted).collect();
        let arcs = |block: usize| {
            self.blocks[block].entering.iter().chain(&self.blocks[block].leaving).copied()
        };
        let unknown = (0..self.blocks.len()).map(|it| arcs(it).filter(|it| !is_known[*it]).count());
        let mut unknown: Vec<_> = unknown.collect();
        let (mut pending, mut order) = (Vec::from_iter(2..self.blocks.len()), Vec::new());
        while let Some(block) = pending.pop() {
            if block < 2 || unknown[block] != 1 {
                continue;
            }
            let arc = arcs(block).find(|arc| !is_known[*arc]).expect("it was counted");
            is_known[arc] = true;
            order.push((arc, block));
            for end in [self.arcs[arc].from, self.arcs[arc].to] {
                unknown[end] -= 1;
                pending.push(end);
            }
        }
        let is_solved = !self.blocks.is_empty() && is_known.iter().all(|it| *it);
        is_solved.then_some(order).ok_or("it has a graph that cannot be solved")
    }

    /// How often each arc was taken.
    fn flow(&self, counters: &[i64]) -> Vec<i64> {
        let mut own = counters[self.counters.clone()].iter().copied();
        let counted = self.arcs.iter().map(|arc| arc.is_counted.then(|| own.next()).flatten());
        let mut flow: Vec<_> = counted.map(Option::unwrap_or_default).collect();
        for &(arc, block) in &self.solution {
            let total = |arcs: &[usize]| sum(arcs.iter().map(|arc| flow[*arc]));
            let (entering, leaving) =
                (total(&self.blocks[block].entering), total(&self.blocks[block].leaving));
            flow[arc] = match self.arcs[arc].from == block {
                true => entering.wrapping_sub(leaving),
                false => leaving.wrapping_sub(entering),
            };
        }
        flow
    }

    /// The ways out of a block that has several, each with whether an exception takes it.
    fn branches(&self, block: usize) -> impl Iterator<Item = (usize, bool)> {
        let leaving = &self.blocks[block].leaving;
        let mut real = Vec::from_iter(leaving.iter().copied().filter(|it| !self.arcs[*it].is_fake));
        let is_call = real.len() < leaving.len();
        real.sort_by_key(|arc| self.arcs[*arc].to);
        real.truncate(if real.len() > 1 { usize::MAX } else { 0 });
        real.into_iter().map(move |arc| (arc, is_call && !self.arcs[arc].falls_through))
    }

    /// How often a line with these blocks, which are sorted, was entered or went round by itself.
    fn passes(&self, blocks: &[(usize, usize)], flow: &[i64]) -> i64 {
        let position = |block: usize| {
            Some(blocks.partition_point(|it| it.1 < block))
                .filter(|at| blocks.get(*at).is_some_and(|it| it.1 == block))
        };
        let (mut entered, mut inner) = (0_i64, Vec::new());
        for (at, (_, block)) in blocks.iter().enumerate() {
            for &arc in &self.blocks[*block].entering {
                match position(self.arcs[arc].from) {
                    None => entered = entered.wrapping_add(flow[arc]),
                    Some(from) if flow[arc] > 0 && position(*block) == Some(at) => {
                        inner.push((from, at, flow[arc]));
                    }
                    Some(_) => {}
                }
            }
        }
        let may_loop = inner.iter().any(|(from, to, _)| from >= to);
        entered.wrapping_add(if may_loop { rounds(blocks.len(), &inner) } else { 0 })
    }
}

/// Takes cycles out of a flow, which is given as from, to and amount, and says how much they had.
fn rounds(blocks: usize, arcs: &[(usize, usize, i64)]) -> i64 {
    let mut leaving = vec![Vec::new(); blocks];
    arcs.iter().rev().for_each(|&(from, to, amount)| leaving[from].push((to, amount)));
    let (mut total, mut depths) = (0_i64, vec![None; blocks]);
    for start in 0..blocks {
        // From each block of the path, the last of its arcs is followed.
        let mut path = vec![start];
        while let Some(&block) = path.last() {
            depths[block] = Some(path.len() - 1);
            let Some(&(next, amount)) = leaving[block].last() else {
                (depths[block], _) = (None, path.pop());
                continue;
            };
            if amount == 0 || leaving[next].is_empty() {
                leaving[block].pop();
            } else if let Some(depth) = depths[next] {
                let amounts = path[depth..].iter().filter_map(|it| Some(leaving[*it].last()?.1));
                let least = amounts.min().unwrap_or(0);
                total = total.wrapping_add(least);
                for block in path.drain(depth..) {
                    depths[block] = None;
                    leaving[block].last_mut().into_iter().for_each(|arc| arc.1 -= least);
                }
                path.push(next);
            } else {
                path.push(next);
            }
        }
    }
    total
}

fn sum(counts: impl Iterator<Item = i64>) -> i64 {
    counts.fold(0, i64::wrapping_add)
}
