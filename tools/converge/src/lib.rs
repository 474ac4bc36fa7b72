//! The engine of `store converge`, which tests whether a configuration script is idempotent and converges.
//!
//! A script is a set of actions with dependencies: shell commands, Puppet resources or Ansible
//! tasks. To *assert* an action is to run it again. The assertion holds if the action succeeds and
//! changes nothing. The method is that of Hanappi, Hummer and Dustdar: a script converges if the
//! assertion of each action holds right after the action itself, after each action that depends on
//! it, and after each action that has no order relative to it.
//!
//! `order` and `checks` work out what has to be checked, and `plan` chooses sequences of actions for that.
//! `search` runs those sequences through `machine_runner`, and `report` presents the findings.

mod checks;
mod ignore;
mod machine_runner;
mod order;
mod plan;
mod report;
mod runner;
mod script;
mod search;
pub mod sources;
#[cfg(test)]
mod tests;

use std::time::Instant;

use store_builder::{Activity, BuildJob, Builtin, ProgressTask, TestPart, Verdict};
use store_core::{Derivation, Error, ErrorCategory, Result};
use store_driver::{Flakiness, MachineHarness, MachinePool};

use self::checks::PendingChecks;
use self::machine_runner::MachineRunner;
use self::order::DependencyOrder;
use self::plan::CheckPlan;
pub use self::report::ConvergeReport;
use self::runner::RunCounts;
use self::script::ConfigScript;
use self::search::{FaultSearch, SearchProgress, SearchResult};

/// Realises the derivations with the builder `builtin:converge`, which `lib/converge` creates.
pub struct ConvergeBuiltin {
    /// Starts the machines on which the script runs.
    pub harness: MachineHarness,
    /// Whether to run the test even if its result is cached.
    pub rerun: bool,
}

impl Builtin for ConvergeBuiltin {
    fn task(&self, derivation: &Derivation) -> ProgressTask {
        let name = derivation.variable("testName").unwrap_or_default();
        ProgressTask { activity: Activity::Test, name: String::from_utf8_lossy(name).into_owned() }
    }

    fn may_use_cache(&self, _derivation: &Derivation) -> bool {
        !self.rerun
    }

    fn run(&self, job: &BuildJob<'_>) -> Result<Verdict> {
        let start = Instant::now();
        let script_json = job.attribute("script")?;
        let name = job.attribute("testName")?;
        let script: ConfigScript = serde_json::from_str(script_json)
            .map_err(|cause| Error::input(&cause).with_source(cause))?;

        let machines = if script.needs_machine() {
            MachinePool::new(
                &self.harness,
                job,
                script_json,
                store_driver::PoolPurpose::TrackChanges,
            )
            .map(Some)
        } else {
            Ok(None)
        };
        let mut runner = None;
        let listed = match &machines {
            Ok(Some(machines)) => {
                if script.actions.is_empty() {
                    job.progress
                        .note(&format!("{name}> starting the machine, to list the actions"));
                }
                runner.insert(MachineRunner::new(job, machines, &script)).list_actions()
            }
            Ok(None) => Ok(script.actions.clone()),
            Err(error) => Err(error.clone()),
        };
        let (actions, mut error) = match listed {
            Ok(actions) => (actions, None),
            // The script is invalid, so no test has started and there is nothing to report.
            Err(error) if error.category == ErrorCategory::Input => return Err(error),
            Err(error) => (script.actions.clone(), Some(error)),
        };

        let order = DependencyOrder::new(&actions)?;
        let checks = PendingChecks::new(&order, &actions);
        // With `pairwise`, each pair of actions is checked in a run of its own, instead of in a long sequence.
        let plan = CheckPlan::new(&order, &checks, script.pairwise);
        let is_plan_only = script.plan_only && error.is_none();
        let mut report = ConvergeReport::new(name, &actions, &order, &plan, is_plan_only);
        if error.is_some() {
            let result = SearchResult { error: error.clone(), ..SearchResult::default() };
            report.set_result(result, RunCounts::default());
        } else if !is_plan_only && let Some(runner) = &mut runner {
            let show_progress = |progress: SearchProgress<'_>| match progress {
                SearchProgress::Permanent(line) => job.progress.note(&format!("{name}> {line}")),
                SearchProgress::Transient(line) => job.log_line(line),
            };
            let search = FaultSearch::new(runner, &actions, order, checks, &show_progress);
            let result = search.run(script.pairwise);
            error = result.error.clone();
            report.set_result(result, runner.counts());
        }
        // Stop the machine first, so that a host that is short of resources has enough for the report.
        drop(runner);

        update_failure_history(job, &mut report, error.as_ref())?;
        report.seconds = start.elapsed().as_secs_f64();
        report.write(&job.output("out")?, &plan)?;
        Ok(match error {
            // The error keeps its category, so that a fault of the host is not blamed on the script.
            Some(error) => Verdict::Failed(error),
            None if report.passed => Verdict::Passed,
            None => Verdict::Failed(Error::failure(report.verdict())),
        })
    }
}

/// Records the run as a pass or a failure, and marks a pass as flaky if the same inputs have failed before.
///
/// `error` is what ended the run early. An interrupt or a fault of the host does not count as a
/// failure of the script. Findings from before such an error do count.
fn update_failure_history(
    job: &BuildJob<'_>,
    report: &mut ConvergeReport,
    error: Option<&Error>,
) -> Result<()> {
    let recorder = job.recorder();
    let whole_test = TestPart::default();
    // Unless the run was cancelled, the only error of the category `Failure` is a timeout.
    let has_timed_out = job.should_continue()
        && error.is_some_and(|error| error.category == ErrorCategory::Failure);
    if report.has_findings() || has_timed_out {
        recorder.record_failure(&whole_test)?;
    } else if report.passed {
        recorder.record_pass(&whole_test)?;
        report.flakiness = Flakiness::new(recorder.passes_since_failure(&[whole_test])?);
    }
    Ok(())
}
