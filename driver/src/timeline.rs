//! Records what a test does, and when.

use std::sync::Mutex;
use std::time::Instant;

use crate::held;
use crate::logs::{Log, brief};
use crate::report::{Case, Outcome, Step};

/// A report has no more steps than this, apart from those that fail.
const STEP_LIMIT: usize = 100_000;
const SUBJECT_LIMIT: usize = 4096;
/// The call of a step that is a subtest.
pub(crate) const SUBTEST: &str = "subtest";

pub(crate) struct Timeline<'a> {
    log: &'a Log,
    pub began: Instant,
    steps: Mutex<Vec<Step>>,
    cases: Mutex<Vec<Case>>,
}

impl<'a> Timeline<'a> {
    pub(crate) fn new(log: &'a Log) -> Self {
        Self { log, began: Instant::now(), steps: Mutex::default(), cases: Mutex::default() }
    }

    /// Announces a step. `machine` is empty for one that belongs to none.
    pub(crate) fn begin(
        &self,
        machine: &str,
        call: &str,
        subject: &str,
        line: Option<usize>,
    ) -> Step {
        let colon = if machine.is_empty() { "" } else { ": " };
        self.log.show(format!("{machine}{colon}{call} {}", brief(subject)).trim_end());
        Step {
            machine: machine.to_owned(),
            call: call.to_owned(),
            subject: subject.chars().take(SUBJECT_LIMIT).collect(),
            line,
            start: self.began.elapsed().as_secs_f64(),
            seconds: 0.0,
            passed: false,
        }
    }

    pub(crate) fn end(&self, mut step: Step, failure: Option<&str>) {
        step.seconds = self.began.elapsed().as_secs_f64() - step.start;
        step.passed = failure.is_none();
        if step.call == SUBTEST {
            self.add_cases([Case {
                suite: None,
                class: None,
                name: step.subject.clone(),
                seconds: step.seconds,
                outcome: if step.passed { Outcome::Passed } else { Outcome::Failed },
                message: failure.unwrap_or_default().to_owned(),
            }]);
        }
        let mut steps = held(&self.steps);
        if steps.len() < STEP_LIMIT || (!step.passed && steps.len() < 2 * STEP_LIMIT) {
            steps.push(step);
        }
    }

    pub(crate) fn add_cases(&self, cases: impl IntoIterator<Item = Case>) {
        held(&self.cases).extend(cases);
    }

    /// The machine and the subject of the step on a machine that has ended last.
    pub(crate) fn last(&self) -> Option<(String, String)> {
        let steps = held(&self.steps);
        let step = steps.iter().rfind(|step| !step.machine.is_empty())?;
        Some((step.machine.clone(), step.subject.clone()))
    }

    /// The steps are in the order of their start.
    pub(crate) fn finish(self) -> (Vec<Step>, Vec<Case>) {
        let mut steps = std::mem::take(&mut *held(&self.steps));
        steps.sort_by(|a, b| a.start.total_cmp(&b.start));
        (steps, std::mem::take(&mut *held(&self.cases)))
    }
}
