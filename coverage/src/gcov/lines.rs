//! Turns the counts of a function's arcs into counts of source lines and branches, as `gcov` does.
//! An *arc* is an edge of the control flow graph, and a *unit* is a translation unit.
//!
//! One line often has several basic blocks, so their counts cannot simply be added. A line's count is
//! how often control entered those blocks from other lines, plus how often it looped among them.

use std::collections::{BTreeMap, HashMap};

use super::GcovFunction;
use super::graph::{BranchArc, ENTRY, FlowGraph};
use crate::point::{Point, PointVisitor};

/// The blocks and branches that belong to one source line.
#[derive(Default)]
pub(super) struct LineBlocks {
    /// An index into the unit's list of files.
    file: usize,
    line: u32,
    /// All blocks that have code on the line.
    blocks: Vec<BlockRef>,
    /// The blocks whose last line in `file` is this line, sorted. If there are any, the line's
    /// count comes only from them.
    ending_blocks: Vec<BlockRef>,
    /// The outcomes of the ending blocks, each with the index of its function.
    branches: Vec<(usize, BranchArc)>,
}

/// Identifies a block within a unit.
#[derive(Clone, Copy)]
struct BlockRef {
    function: usize,
    block: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LineKey {
    file: usize,
    line: u32,
    /// The instances of a template share their source lines, and each instance counts those lines
    /// separately. For such a line, this is the index of the instance.
    instance: Option<usize>,
}

/// Returns the lines that have code, sorted by file and line number.
pub(super) fn group_blocks_by_line(functions: &[GcovFunction]) -> Vec<LineBlocks> {
    let reported = || functions.iter().enumerate().filter(|(_, function)| !function.is_artificial);
    let mut functions_per_start = HashMap::new();
    for (_, function) in reported() {
        *functions_per_start.entry((function.file, function.start_line)).or_insert(0) += 1;
    }

    let mut lines: BTreeMap<LineKey, LineBlocks> = BTreeMap::new();
    for (function_index, function) in reported() {
        let is_instance = functions_per_start[&(function.file, function.start_line)] > 1;
        let key_for = |file, line| {
            let is_in_body =
                file == function.file && (function.start_line..=function.end_line).contains(&line);
            LineKey { file, line, instance: (is_instance && is_in_body).then_some(function_index) }
        };
        let graph = &function.graph;
        for (block_index, block) in graph.blocks.iter().enumerate() {
            let block_ref = BlockRef { function: function_index, block: block_index };
            // `gcov` treats the last block as the exit, although gcc gives the exit the index 1.
            let is_entry_or_exit = block_index == ENTRY || block_index + 1 == graph.blocks.len();
            let mut last_line = None;
            for source in &block.source_lines {
                for &line in &source.lines {
                    lines.entry(key_for(source.file, line)).or_default().blocks.push(block_ref);
                }
                if let Some(&line) = source.lines.iter().max() {
                    last_line = Some(key_for(source.file, line));
                }
                if !is_entry_or_exit && let Some(key) = last_line {
                    let line = lines.entry(key).or_default();
                    line.ending_blocks.push(block_ref);
                    for branch in graph.branches(block_index) {
                        line.branches.push((function_index, branch));
                    }
                }
            }
        }
    }
    lines
        .into_iter()
        .map(|(key, blocks)| LineBlocks { file: key.file, line: key.line, ..blocks })
        .collect()
}

impl LineBlocks {
    /// Tells `visitor` the counts of the line and its branches. `arc_counts` has one list for each function.
    pub(super) fn visit_points(
        &self,
        functions: &[GcovFunction],
        arc_counts: &[Vec<i64>],
        visitor: PointVisitor<'_, '_>,
    ) {
        let mut hits = 0_i64;
        if self.ending_blocks.is_empty() {
            for &BlockRef { function, block } in &self.blocks {
                let count = functions[function].graph.block_count(block, &arc_counts[function]);
                hits = hits.wrapping_add(count);
            }
        }
        for blocks in self.ending_blocks.chunk_by(|a, b| a.function == b.function) {
            let function = blocks[0].function;
            let count = count_executions(&functions[function].graph, blocks, &arc_counts[function]);
            hits = hits.wrapping_add(count);
        }
        visitor(self.file, Point::Line(self.line), hits);

        for (number, (function, branch)) in (0..).zip(&self.branches) {
            let point =
                Point::Branch { line: self.line, number, is_exception: branch.is_exception };
            visitor(self.file, point, arc_counts[*function][branch.arc]);
        }
    }
}

/// An arc between two blocks of one line. `from` and `to` are positions among that line's blocks.
#[derive(Clone, Copy)]
struct InnerArc {
    from: usize,
    to: usize,
    count: i64,
}

/// Returns how often control entered the sorted `blocks` from elsewhere, or looped among them.
fn count_executions(graph: &FlowGraph, blocks: &[BlockRef], arc_counts: &[i64]) -> i64 {
    let first_position = |block: usize| {
        let position = blocks.partition_point(|candidate| candidate.block < block);
        (blocks.get(position)?.block == block).then_some(position)
    };
    let mut entries = 0_i64;
    let mut inner_arcs = Vec::new();
    for (to, &BlockRef { block, .. }) in blocks.iter().enumerate() {
        for &arc in &graph.blocks[block].incoming {
            let count = arc_counts[arc];
            match first_position(graph.arcs[arc].from) {
                None => entries = entries.wrapping_add(count),
                // A block can be listed twice, and its inner arcs are then taken only the first time.
                Some(from) if count > 0 && first_position(block) == Some(to) => {
                    inner_arcs.push(InnerArc { from, to, count });
                }
                Some(_) => {}
            }
        }
    }
    // Every cycle has an arc that does not lead forwards.
    let may_loop = inner_arcs.iter().any(|arc| arc.from >= arc.to);
    let iterations = if may_loop { count_loop_iterations(blocks.len(), &inner_arcs) } else { 0 };
    entries.wrapping_add(iterations)
}

/// Returns how often control went round a cycle of `arcs`.
///
/// A depth-first search finds each cycle, and subtracts the cycle's lowest count from all its arcs,
/// until no cycle is left. The result is the sum of those lowest counts.
fn count_loop_iterations(block_count: usize, arcs: &[InnerArc]) -> i64 {
    // The search always follows the last arc in a block's list, and pops the arc when it is used up.
    let mut outgoing: Vec<Vec<InnerArc>> = vec![Vec::new(); block_count];
    for arc in arcs.iter().rev() {
        outgoing[arc.from].push(*arc);
    }
    let mut iterations = 0_i64;
    let mut position_in_path = vec![None; block_count];
    for start in 0..block_count {
        let mut path = vec![start];
        while let Some(&block) = path.last() {
            position_in_path[block] = Some(path.len() - 1);
            let Some(&InnerArc { to: next, count, .. }) = outgoing[block].last() else {
                position_in_path[block] = None;
                path.pop();
                continue;
            };
            if count == 0 || outgoing[next].is_empty() {
                outgoing[block].pop();
                continue;
            }
            if let Some(cycle_start) = position_in_path[next] {
                let cycle_arcs =
                    path[cycle_start..].iter().filter_map(|block| outgoing[*block].last());
                let lowest = cycle_arcs.map(|arc| arc.count).min().unwrap_or(0);
                iterations = iterations.wrapping_add(lowest);
                for block in path.drain(cycle_start..) {
                    position_in_path[block] = None;
                    if let Some(arc) = outgoing[block].last_mut() {
                        arc.count -= lowest;
                    }
                }
            }
            path.push(next);
        }
    }
    iterations
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each arc is given as its source, its target and its count.
    fn iterations(arcs: &[(usize, usize, i64)]) -> i64 {
        let arcs: Vec<_> =
            arcs.iter().map(|&(from, to, count)| InnerArc { from, to, count }).collect();
        count_loop_iterations(3, &arcs)
    }

    #[test]
    fn a_loop_within_a_line_counts_each_iteration_once() {
        assert_eq!(iterations(&[(0, 1, 5), (1, 2, 5)]), 0);
        assert_eq!(iterations(&[(0, 0, 4)]), 4);
        assert_eq!(iterations(&[(0, 1, 6), (1, 0, 5)]), 5);
        // Two cycles share the arc from 0 to 1.
        assert_eq!(iterations(&[(0, 1, 7), (1, 0, 3), (1, 2, 4), (2, 0, 4)]), 7);
    }
}
