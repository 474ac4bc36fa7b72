//! Finds out whether a configuration script is idempotent, and converges.
//!
//! The method is that of Hanappi, Hummer and Dustdar: a script converges if each action, once it has
//! run, is left satisfied by itself, by its descendants and by the actions unrelated to it.

mod diagnosis;
mod goals;
mod noise;
mod order;
mod plan;
mod report;
mod script;
mod search;
pub mod sources;
#[cfg(test)]
mod tests;
mod walker;

use std::time::Instant;

use store_builder::{Activity, Builtin, Job, Task, TestPart, Verdict};
use store_core::{Derivation, Error, ErrorCategory, Result};
use store_driver::{Flakiness, Harness, Lab};

use self::goals::Goals;
use self::order::Order;
use self::plan::Plan;
pub use self::report::Report;
use self::script::Script;
use self::search::{Outcome, Search};
use self::walker::{Counts, Walker};

/// Realises `builtin:converge`, which `lib/converge` writes.
pub struct Converge {
    pub harness: Harness,
    /// Ignore a remembered result.
    pub rerun: bool,
}

impl Builtin for Converge {
    fn task(&self, derivation: &Derivation) -> Task {
        let name = derivation.variable("testName").unwrap_or_default();
        Task { activity: Activity::Test, name: String::from_utf8_lossy(name).into_owned() }
    }

    fn may_recall(&self, _derivation: &Derivation) -> bool {
        !self.rerun
    }

    fn run(&self, job: &Job<'_>) -> Result<Verdict> {
        let (began, text, name) = (Instant::now(), job.text("script")?, job.text("testName")?);
        let script: Script = serde_json::from_str(text).map_err(Error::input)?;
        let lab = script.needs_machine().then(|| Lab::new(&self.harness, job, text)).transpose();
        let mut walker = None;
        let listed = match &lab {
            Ok(Some(lab)) => {
                if script.actions.is_empty() {
                    job.progress
                        .note(&format!("{name}> starting the machine, to list the actions"));
                }
                walker.insert(Walker::new(job, lab, &script)).list()
            }
            Ok(None) => Ok(script.actions.clone()),
            Err(error) => Err(error.clone()),
        };
        let (actions, mut error) = match listed {
            Ok(actions) => (actions, None),
            // The script was refused, so no test has started.
            Err(error) if error.category == ErrorCategory::Input => return Err(error),
            Err(error) => (script.actions.clone(), Some(error)),
        };
        let order = Order::new(&actions)?;
        let goals = Goals::new(&order, &actions);
        let plan = Plan::new(&order, &goals, script.pairwise);
        let is_plan = script.plan_only && error.is_none();
        let mut report = Report::new(name, &actions, &order, &plan, is_plan);
        if error.is_some() {
            let outcome = Outcome { error: error.clone(), ..Outcome::default() };
            report.conclude(outcome, Counts::default());
        } else if let Some(walker) = walker.as_mut().filter(|_| !is_plan) {
            let say = |line: &str, stays: bool| {
                if stays {
                    job.progress.note(&format!("{name}> {line}"));
                } else {
                    job.tell(line);
                }
            };
            let outcome = Search::new(walker, &actions, order, goals, &say).run(script.pairwise);
            error = outcome.error.clone();
            report.conclude(outcome, walker.counts());
        }
        // Stop the machine first, so that a host that is short of resources has enough for the report.
        drop(walker);
        let (recorder, whole) = (job.recorder(), TestPart::default());
        // An interrupt and a host fault say nothing about the script, but what was found before them does.
        let has_timed_out = job.is_wanted()
            && error.as_ref().is_some_and(|it| it.category == ErrorCategory::Failure);
        if report.has_findings() || has_timed_out {
            recorder.record_failure(&whole)?;
        } else if report.passed {
            recorder.record_pass(&whole)?;
            report.flakiness = Flakiness::new(recorder.passes_since_failure(&[whole])?);
        }
        report.seconds = began.elapsed().as_secs_f64();
        report.write(&job.output("out")?, &plan)?;
        Ok(match error {
            // The error keeps its blame, so that a fault of the host is not taken for the script's.
            Some(error) => Verdict::Failed(error),
            None if report.passed => Verdict::Passed,
            None => Verdict::Failed(Error::failure(report.verdict())),
        })
    }
}
