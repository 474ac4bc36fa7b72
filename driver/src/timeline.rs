//! Records what a test does, and when.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use store_core::{Error, Result};

use crate::held;
use crate::logs::{Log, brief};
use crate::report::{Case, Mark, Outcome, Step};

/// A report has no more steps than this, apart from those that fail.
const STEP_LIMIT: usize = 100_000;
const MARK_LIMIT: usize = 5000;
const SUBJECT_LIMIT: usize = 4096;
/// The call of a step that is a subtest.
pub(crate) const SUBTEST: &str = "subtest";

pub(crate) struct Timeline<'a> {
    log: &'a Log,
    /// The history, whose time is as it was at that instant.
    now: Mutex<(History, Instant)>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct History {
    pub elapsed: Duration,
    pub steps: Vec<Step>,
    pub cases: Vec<Case>,
    pub marks: Vec<Mark>,
}

impl<'a> Timeline<'a> {
    pub(crate) fn new(log: &'a Log) -> Self {
        Self { log, now: Mutex::new((History::default(), Instant::now())) }
    }

    pub(crate) fn elapsed(&self) -> Duration {
        let (history, since) = &*held(&self.now);
        history.elapsed + since.elapsed()
    }

    /// Time that a snapshot takes is no part of a case.
    pub(crate) fn set_elapsed(&self, elapsed: Duration) {
        let (history, since) = &mut *held(&self.now);
        (history.elapsed, *since) = (elapsed, Instant::now());
    }

    /// The steps and the marks are in the order of their times.
    pub(crate) fn history(&self) -> History {
        let elapsed = self.elapsed();
        let mut history = History { elapsed, ..held(&self.now).0.clone() };
        history.steps.sort_by(|a, b| a.start.total_cmp(&b.start));
        history.marks.sort_by(|a, b| a.time.total_cmp(&b.time));
        history
    }

    pub(crate) fn go_on_from(&self, history: History) {
        *held(&self.now) = (history, Instant::now());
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
            start: self.elapsed().as_secs_f64(),
            seconds: 0.0,
            passed: false,
        }
    }

    pub(crate) fn end(&self, mut step: Step, failure: Option<&str>) {
        step.seconds = self.elapsed().as_secs_f64() - step.start;
        step.passed = failure.is_none();
        if step.call == SUBTEST {
            self.add_cases([Case {
                suite: None,
                case: None,
                class: None,
                name: step.subject.clone(),
                seconds: step.seconds,
                outcome: if step.passed { Outcome::Passed } else { Outcome::Failed },
                message: failure.unwrap_or_default().to_owned(),
            }]);
        }
        let steps = &mut held(&self.now).0.steps;
        if steps.len() < STEP_LIMIT || (!step.passed && steps.len() < 2 * STEP_LIMIT) {
            steps.push(step);
        }
    }

    pub(crate) fn add_cases(&self, cases: impl IntoIterator<Item = Case>) {
        held(&self.now).0.cases.extend(cases);
    }

    pub(crate) fn add_marks(&self, new: impl Iterator<Item = Mark>) {
        let marks = &mut held(&self.now).0.marks;
        marks.extend(new.take(MARK_LIMIT - marks.len()));
    }

    /// The machine and the subject of the step on a machine that has ended last.
    pub(crate) fn last(&self) -> Option<(String, String)> {
        let steps = &held(&self.now).0.steps;
        let step = steps.iter().rfind(|step| !step.machine.is_empty())?;
        Some((step.machine.clone(), step.subject.clone()))
    }

    /// A test does not pass while one that it has imported has failed.
    pub(crate) fn check_imported(&self) -> Result<()> {
        let cases = &held(&self.now).0.cases;
        let is_it = |case: &&Case| case.suite.is_some() && case.outcome == Outcome::Failed;
        let failed: Vec<_> = cases.iter().filter(is_it).collect();
        let lines =
            failed.iter().take(10).map(|it| format!("\n  {}: {}", it.name, brief(&it.message)));
        let (count, lines) = (failed.len(), lines.collect::<String>());
        match count {
            0 => Ok(()),
            _ => Err(Error::failure(format!("{count} of the imported tests failed:{lines}"))),
        }
    }
}
