//! The control flow graph of a function in gcc's coverage notes (`.gcno`), and how often each arc was taken.
//!
//! To save time, gcc puts no counters on the arcs of a spanning tree. Their counts follow from the rule
//! that a block is left as often as it is entered. Counters come from untrusted programs, so all
//! arithmetic wraps.

use crate::ParseResult;

/// The index of the block at which a function is entered.
pub(super) const ENTRY: usize = 0;
/// The entry block and the exit block come before the blocks of the function's body.
const FIRST_BODY_BLOCK: usize = 2;

/// Blocks and arcs refer to each other by their indices.
#[derive(Default)]
pub(super) struct FlowGraph {
    pub blocks: Vec<BasicBlock>,
    pub arcs: Vec<FlowArc>,
    /// The order in which the counts of the arcs without a counter can be computed.
    derivations: Vec<ArcDerivation>,
}

#[derive(Clone, Default)]
pub(super) struct BasicBlock {
    pub incoming: Vec<usize>,
    outgoing: Vec<usize>,
    /// The lines that the block has code from. With inlining or macros, they can be in several files.
    pub source_lines: Vec<SourceLines>,
}

/// Some lines of one source file.
#[derive(Clone)]
pub(super) struct SourceLines {
    /// An index into the translation unit's list of source files.
    pub file: usize,
    pub lines: Vec<u32>,
}

/// A way for control to pass from one block to another.
pub(super) struct FlowArc {
    pub from: usize,
    pub to: usize,
    pub has_counter: bool,
    /// Whether the arc only stands for the possibility that a call does not return.
    pub is_fake: bool,
    /// Whether the arc continues with the next instruction, without a jump.
    pub falls_through: bool,
}

/// Says that the count of `arc` follows from `block`, whose other arcs are known by then.
struct ArcDerivation {
    arc: usize,
    block: usize,
}

/// One outcome of a block that has several.
pub(super) struct BranchArc {
    pub arc: usize,
    /// Whether the arc is taken when a call throws an exception.
    pub is_exception: bool,
}

impl FlowGraph {
    pub(super) fn with_blocks(count: usize) -> Self {
        Self { blocks: vec![BasicBlock::default(); count], ..Self::default() }
    }

    pub(super) fn add_arc(&mut self, arc: FlowArc) {
        self.blocks[arc.from].outgoing.push(self.arcs.len());
        self.blocks[arc.to].incoming.push(self.arcs.len());
        self.arcs.push(arc);
    }

    pub(super) fn counter_count(&self) -> usize {
        self.arcs.iter().filter(|arc| arc.has_counter).count()
    }

    /// Works out the order in which [`Self::arc_counts`] derives counts. Call this after adding all arcs.
    ///
    /// If the entry and the exit are taken as one block, the arcs without counters form a tree. So until
    /// all arcs are known, some block of the body has exactly one unknown arc.
    pub(super) fn plan_derivations(&mut self) -> ParseResult<()> {
        let Self { blocks, arcs, derivations } = self;
        let arcs_at =
            |block: usize| blocks[block].incoming.iter().chain(&blocks[block].outgoing).copied();
        let mut is_known: Vec<_> = arcs.iter().map(|arc| arc.has_counter).collect();
        let mut unknown_arcs_by_block: Vec<_> = (0..blocks.len())
            .map(|block| arcs_at(block).filter(|arc| !is_known[*arc]).count())
            .collect();

        let mut pending: Vec<_> = (FIRST_BODY_BLOCK..blocks.len()).collect();
        while let Some(block) = pending.pop() {
            if block < FIRST_BODY_BLOCK || unknown_arcs_by_block[block] != 1 {
                continue;
            }
            let arc = arcs_at(block).find(|arc| !is_known[*arc]).expect("one arc is unknown");
            is_known[arc] = true;
            derivations.push(ArcDerivation { arc, block });
            for end in [arcs[arc].from, arcs[arc].to] {
                unknown_arcs_by_block[end] -= 1;
                pending.push(end);
            }
        }
        if blocks.is_empty() || is_known.contains(&false) {
            return Err("it has a graph that cannot be solved");
        }
        Ok(())
    }

    /// Returns how often each arc was taken, given the function's counters.
    pub(super) fn arc_counts(&self, counters: &[i64]) -> Vec<i64> {
        let mut counts = vec![0; self.arcs.len()];
        let counted_arcs = self.arcs.iter().zip(&mut counts).filter(|(arc, _)| arc.has_counter);
        for ((_, count), counter) in counted_arcs.zip(counters) {
            *count = *counter;
        }
        for &ArcDerivation { arc, block } in &self.derivations {
            // The unknown arc is still zero, so it is the difference between the two sums.
            let incoming = sum_arcs(&self.blocks[block].incoming, &counts);
            let outgoing = sum_arcs(&self.blocks[block].outgoing, &counts);
            counts[arc] = if self.arcs[arc].from == block {
                incoming.wrapping_sub(outgoing)
            } else {
                outgoing.wrapping_sub(incoming)
            };
        }
        counts
    }

    /// Returns how often a block ran.
    pub(super) fn block_count(&self, block: usize, arc_counts: &[i64]) -> i64 {
        let BasicBlock { incoming, outgoing, .. } = &self.blocks[block];
        sum_arcs(if block == ENTRY { outgoing } else { incoming }, arc_counts)
    }

    /// Returns the outcomes of a block in `gcov`'s order, or nothing if the block has only one.
    pub(super) fn branches(&self, block: usize) -> Vec<BranchArc> {
        let outgoing = &self.blocks[block].outgoing;
        let mut real_arcs: Vec<_> =
            outgoing.iter().copied().filter(|arc| !self.arcs[*arc].is_fake).collect();
        if real_arcs.len() < 2 {
            return Vec::new();
        }
        real_arcs.sort_by_key(|arc| self.arcs[*arc].to);
        let ends_with_call = real_arcs.len() < outgoing.len();
        let to_branch = |arc: usize| BranchArc {
            arc,
            is_exception: ends_with_call && !self.arcs[arc].falls_through,
        };
        real_arcs.into_iter().map(to_branch).collect()
    }
}

fn sum_arcs(arcs: &[usize], arc_counts: &[i64]) -> i64 {
    arcs.iter().map(|arc| arc_counts[*arc]).fold(0, i64::wrapping_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Builds the graph of a `while` loop: block 2 is the condition, and block 3 is the body.
    fn while_loop(counted_arcs: &[usize]) -> FlowGraph {
        let mut graph = FlowGraph::with_blocks(4);
        for (index, (from, to)) in [(0, 2), (2, 3), (3, 2), (2, 1)].into_iter().enumerate() {
            let has_counter = counted_arcs.contains(&index);
            graph.add_arc(FlowArc { from, to, has_counter, is_fake: false, falls_through: false });
        }
        graph
    }

    #[test]
    fn arcs_without_counters_are_derived_from_the_others() {
        let mut graph = while_loop(&[2, 3]);
        graph.plan_derivations().unwrap();
        let counts = graph.arc_counts(&[10, 3]);
        assert_eq!(counts, [3, 10, 10, 3]);
        assert_eq!([ENTRY, 2, 3].map(|block| graph.block_count(block, &counts)), [3, 13, 10]);
        assert_eq!([2, 3].map(|block| graph.branches(block).len()), [2, 0]);
    }

    #[test]
    fn a_cycle_without_a_counter_is_refused() {
        assert!(while_loop(&[3]).plan_derivations().is_err());
    }
}
