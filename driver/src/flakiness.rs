//! Divides a test into the parts whose passes and failures are recorded, and asks about those parts.
//!
//! Each step is a part, so a step that has failed is known to be flaky in every case that shares it,
//! even after an edit to later steps. Each case is a part too. That part takes the failures for which
//! no step is to blame, such as the case's own timeout.

use store_builder::TestPart;
use store_core::Result;

use crate::plan::{Plan, ROOT};
use crate::rig::Rig;

impl Plan {
    pub(crate) fn step_part(&self, step: usize) -> TestPart {
        TestPart { position: format!("step {step}"), hash: self.steps[step].keys.verdict.short() }
    }

    pub(crate) fn case_part(&self, case: usize) -> TestPart {
        TestPart { position: format!("case {case}"), hash: self.key_of(case).short() }
    }

    /// Returns every part that has to pass for the case to pass.
    pub(crate) fn parts_of_case(&self, case: usize) -> Vec<TestPart> {
        let steps = self.path_of(case).iter().map(|&step| self.step_part(step));
        steps.chain([self.case_part(case)]).collect()
    }
}

/// Records a pass, unless a person at a prompt was driving the machines.
pub(crate) fn record_pass(rig: &Rig<'_>, part: &TestPart) -> Result<()> {
    if rig.is_prompt() { Ok(()) } else { rig.job.recorder().record_pass(part) }
}

/// Returns how many times in a row a case has passed since it failed, or `None` if its pass can be
/// trusted.
pub(crate) fn passes_since_failure(rig: &Rig<'_>, case: usize) -> Result<Option<u32>> {
    rig.job.recorder().passes_since_failure(&rig.plan.parts_of_case(case))
}

/// Returns how many steps at the start of a case may be restored from a snapshot instead of being run.
/// Whatever has failed must really run again, or ten passes in a row would prove nothing.
pub(crate) fn resumable_steps(rig: &Rig<'_>, case: usize) -> Result<usize> {
    let has_failed = |part: TestPart| -> Result<bool> {
        Ok(rig.job.recorder().passes_since_failure(&[part])?.is_some())
    };
    let path = rig.plan.path_of(case);
    if passes_since_failure(rig, case)?.is_none() {
        return Ok(path.len());
    }
    // If the case has failed as a whole, restore at most the first step, `testScript`, and run the rest.
    // The `ROOT` case consists only of `testScript`, so it restores nothing.
    let mut count =
        if has_failed(rig.plan.case_part(case))? { usize::from(case != ROOT) } else { path.len() };
    for (depth, &step) in path.iter().enumerate() {
        if has_failed(rig.plan.step_part(step))? {
            count = count.min(depth);
        }
    }
    Ok(count)
}
