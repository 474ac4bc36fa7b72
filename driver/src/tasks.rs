//! The units of work into which running a test's cases is divided.
//!
//! A test runs its Python setup script, `testScript`, and then its *cases*. A case is one scenario,
//! written as a list of *steps*, each of which is a piece of Python. Cases that begin with the same
//! steps share those steps. Steps and cases are identified by their indices in the test's
//! [`CaseTree`].

use std::collections::BTreeMap;
use std::sync::Arc;

use store_vmimage::Snapshot;

use crate::case_tree::CaseTree;

/// The work of one branch, which is one network of machines with one Python process.
#[derive(Default)]
pub(crate) struct BranchTask {
    /// The snapshot to start from, or `None` to start with `testScript` and no running machine.
    pub fork_point: Option<Arc<ForkPoint>>,
    /// The runs that the branch is responsible for. Each has further steps after the fork point.
    pub runs: Vec<CaseRun>,
    /// For `--debug`: open a prompt instead of running this step, and report no result.
    pub prompt_at: Option<usize>,
}

/// One run of one case.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CaseRun {
    pub case: usize,
    /// Counts the runs of the case from 0. It is above 0 only with `--repeat`.
    pub attempt: u32,
}

/// A snapshot of a network at the end of a step, from which other branches can start (*fork*).
pub(crate) struct ForkPoint {
    pub step: usize,
    pub snapshot: Snapshot,
    /// Whether an earlier run of the test took the snapshot.
    pub is_cached: bool,
    /// The nearest fork point at an earlier step, which is used if this snapshot turns out to be
    /// unusable.
    pub previous: Option<Arc<ForkPoint>>,
}

/// Runs that can stay in one branch, because they go on with the same step in the same attempt.
#[derive(Debug, PartialEq)]
pub(crate) struct Continuation {
    pub attempt: u32,
    pub next_step: usize,
    pub runs: Vec<CaseRun>,
}

/// Groups `runs` by how they go on after `step`, in the order of attempts and then of steps. Runs
/// that end with `step` are left out.
pub(crate) fn continuations(tree: &CaseTree, runs: &[CaseRun], step: usize) -> Vec<Continuation> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for &run in runs {
        if let Some(next_step) = tree.next_step(run.case, step) {
            groups.entry((run.attempt, next_step)).or_default().push(run);
        }
    }
    let groups = groups.into_iter();
    groups.map(|((attempt, next_step), runs)| Continuation { attempt, next_step, runs }).collect()
}

/// Returns whether `runs` part ways at some step, so that one branch cannot carry out all of them.
pub(crate) fn needs_several_branches(tree: &CaseTree, runs: &[CaseRun]) -> bool {
    let Some(longest) = runs.iter().max_by_key(|run| tree.steps_of(run.case).len()) else {
        return false;
    };
    let path = tree.steps_of(longest.case);
    runs.iter()
        .any(|run| run.attempt != longest.attempt || !path.starts_with(tree.steps_of(run.case)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::tree_of;

    #[test]
    fn runs_diverge_at_different_steps_and_attempts() {
        let tree = tree_of("", &["a b", "a c", "a b d", "a"]);
        let run = |case, attempt| CaseRun { case, attempt };
        let runs = [run(1, 1), run(1, 0), run(2, 0), run(3, 0), run(4, 0)];
        let expected = [
            Continuation { attempt: 0, next_step: 2, runs: vec![run(1, 0), run(3, 0)] },
            Continuation { attempt: 0, next_step: 3, runs: vec![run(2, 0)] },
            Continuation { attempt: 1, next_step: 2, runs: vec![run(1, 1)] },
        ];
        assert_eq!(continuations(&tree, &runs, 1), expected);
        assert!(!needs_several_branches(&tree, &[run(0, 0), run(1, 0), run(3, 0), run(4, 0)]));
        assert!(needs_several_branches(&tree, &[run(2, 0), run(3, 0)]));
        assert!(needs_several_branches(&tree, &[run(1, 0), run(1, 1)]));
    }
}
