//! The entry that a test's report has for each of its cases, and the wording of a case's verdict.
//!
//! A *case* is one scenario of a test, which runs after the setup script `testScript`. It is a
//! sequence of *steps*, each of which is a piece of Python. Cases may share their first steps. When
//! a shared step fails, the cases that end with it fail, and those that would have continued after
//! it are skipped.

use std::collections::HashSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Flakiness, ScriptFailure, TestOutcome, TestReport};

/// How one case of a test ended.
#[derive(Clone, Serialize, Deserialize)]
pub struct CaseResult {
    pub name: String,
    pub outcome: TestOutcome,
    #[serde(flatten)]
    pub flakiness: Flakiness,
    /// Whether this result was taken from an earlier run.
    #[serde(rename = "remembered")]
    pub cached: bool,
    /// If the case started from an earlier run's snapshot, the last step that the snapshot includes.
    #[serde(rename = "resumed")]
    pub resumed_after: Option<String>,
    /// The duration of the case's steps, without `testScript`.
    pub seconds: f64,
    /// A description of the step that failed. If the case was skipped, this is the shared step
    /// whose failure caused that.
    pub step: Option<String>,
    pub failure: Option<ScriptFailure>,
    /// The counts for `--repeat`.
    pub runs: Option<RepeatCounts>,
    /// The path of the case's own directory within the test's output, if the case has one.
    #[serde(rename = "folder")]
    pub directory: Option<String>,
}

/// How often `--repeat` ran a test or a case, and how many of those runs failed.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct RepeatCounts {
    pub total: u32,
    pub failed: u32,
}

impl fmt::Display for RepeatCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let percent = 100.0 * f64::from(self.failed) / f64::from(self.total.max(1));
        write!(f, "failed in {} of {} runs ({percent:.0}%)", self.failed, self.total)
    }
}

impl CaseResult {
    /// Describes the result for a person, for example as "passed in 1.5 s".
    pub fn verdict(&self) -> String {
        let step = self.step.as_deref().unwrap_or_default();
        let resumed = match &self.resumed_after {
            Some(last_step) => format!(", resumed after {last_step}"),
            None => String::new(),
        };
        let verdict = match (self.outcome, self.runs) {
            (TestOutcome::Skipped, _) if self.step.is_none() => {
                "skipped, since the test ended early".into()
            }
            (TestOutcome::Skipped, _) => format!("skipped, since {step} has failed"),
            (TestOutcome::Passed, Some(runs)) => format!("passed in all {} runs", runs.total),
            (TestOutcome::Failed, Some(runs)) => runs.to_string(),
            (TestOutcome::Passed, None) if self.cached => "passed (remembered)".into(),
            (TestOutcome::Passed, None) => format!("passed in {:.1} s{resumed}", self.seconds),
            (TestOutcome::Failed, None) if self.cached => {
                format!("failed at {step} when it last ran")
            }
            (TestOutcome::Failed, None) => format!("failed at {step}{resumed}"),
        };
        verdict + &self.flakiness.suffix()
    }
}

impl TestReport {
    /// Returns the cases whose failures are worth showing, so that a shared step's failure appears once.
    ///
    /// The list starts with all failed cases. If a shared step fails and no case ends with it, all
    /// of its cases are skipped. The list has one of those cases for each such step. A failure of
    /// `testScript` is not included.
    pub fn failed_steps(&self) -> Vec<&CaseResult> {
        let mut candidates = Vec::new();
        for case in &self.cases {
            if let Some(failure) = &case.failure
                && failure.case.is_some()
            {
                candidates.push((case, failure));
            }
        }
        candidates.sort_by_key(|(case, _)| case.outcome == TestOutcome::Skipped);

        let mut seen = HashSet::new();
        let mut chosen = Vec::new();
        for (case, failure) in candidates {
            let is_new = seen.insert((&case.step, &failure.message));
            if is_new || case.outcome == TestOutcome::Failed {
                chosen.push(case);
            }
        }
        chosen
    }
}
