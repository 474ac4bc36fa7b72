//! Records the passes and failures of a test's steps and cases in the store's failure history, and
//! decides from that history what has to run again.
//!
//! A test runs its Python setup script, `testScript`, and then its *cases*. A case is one scenario,
//! written as a list of *steps*, each of which is a piece of Python. `testScript` counts as the first
//! step of every case. The *setup case* is a built-in case that has only that step.
//!
//! A step or a case that has failed counts as *flaky* until it has passed ten times in a row. The
//! history tracks *parts* of a test. Each step is a part, so a step that has failed is known to be
//! flaky in every case that shares it, even after an edit to later steps. Each case is a part too.
//! A case's part gets the failures for which no step is to blame, such as the case's own timeout.

use store_builder::TestPart;
use store_core::Result;

use crate::case_tree::{CaseTree, SETUP_CASE};
use crate::context::TestContext;
use crate::tasks::CaseRun;

/// Records a pass, unless a person at a prompt was driving the machines.
pub(crate) fn record_pass(context: &TestContext<'_>, part: &TestPart) -> Result<()> {
    if context.is_interactive() {
        return Ok(());
    }
    context.job.recorder().record_pass(part)
}

/// Records that `failed_step` has failed, or, if that is `None`, that the cases of `runs` have
/// failed.
///
/// Nothing is recorded after an interrupt, after a fault of the host, or at an interactive prompt,
/// because such a failure says nothing about the test.
pub(crate) fn record_failure(
    context: &TestContext<'_>,
    runs: &[CaseRun],
    failed_step: Option<usize>,
) -> Result<()> {
    let TestContext { job, tree, .. } = context;
    if !job.should_continue() || context.is_interactive() {
        return Ok(());
    }
    if let Some(step) = failed_step {
        return job.recorder().record_failure(&tree.step_part(step));
    }
    for run in runs {
        job.recorder().record_failure(&tree.case_part(run.case))?;
    }
    Ok(())
}

/// Returns how many times in a row a case has passed since it failed, or `None` if it is not flaky.
pub(crate) fn passes_since_failure(context: &TestContext<'_>, case: usize) -> Result<Option<u32>> {
    context.job.recorder().passes_since_failure(&context.tree.parts_of_case(case))
}

/// Returns how many steps at the start of a case may be restored from a snapshot instead of being
/// run. A step that has failed must really run again, or ten passes in a row would prove nothing.
pub(crate) fn restorable_steps(context: &TestContext<'_>, case: usize) -> Result<usize> {
    if passes_since_failure(context, case)?.is_none() {
        return Ok(context.tree.steps_of(case).len());
    }
    steps_before_flaky_part(&context.tree, case, |part| {
        Ok(context.job.recorder().passes_since_failure(&[part])?.is_some())
    })
}

fn steps_before_flaky_part(
    tree: &CaseTree,
    case: usize,
    is_flaky: impl Fn(TestPart) -> Result<bool>,
) -> Result<usize> {
    let steps = tree.steps_of(case);
    let mut count = steps.len();
    if is_flaky(tree.case_part(case))? {
        // The case has failed as a whole, so at most `testScript` is restored. The setup case
        // consists only of `testScript`, so it restores nothing.
        count = if case == SETUP_CASE { 0 } else { 1 };
    }
    for (depth, &step) in steps.iter().enumerate() {
        if is_flaky(tree.step_part(step))? {
            count = count.min(depth);
        }
    }
    Ok(count)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::tree_of;

    #[test]
    fn everything_from_the_first_flaky_part_on_runs_again() {
        let tree = tree_of("", &["a b c"]);
        let restorable = |case, flaky: &[&str]| {
            steps_before_flaky_part(&tree, case, |part| Ok(flaky.contains(&&*part.position)))
                .unwrap()
        };
        assert_eq!(restorable(1, &[]), 4);
        assert_eq!(restorable(1, &["step 3", "step 2"]), 2);
        assert_eq!(restorable(1, &["case 1"]), 1);
        assert_eq!(restorable(1, &["case 1", "step 0"]), 0);
        assert_eq!(restorable(SETUP_CASE, &["case 0"]), 0);
    }
}
