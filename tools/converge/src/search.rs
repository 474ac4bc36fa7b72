//! Runs the planned sequences of a configuration script's actions, and collects the faults that show.
//!
//! An action is a shell command, a Puppet resource or an Ansible task, and is identified by its
//! index in the script. To assert an action is to run it again, and the assertion holds if that
//! succeeds and changes nothing. A *check* is either an assertion right after some action, or an
//! *isolated run*, which runs an action after only the actions that it depends on.
//!
//! After each fault, the search adjusts the remaining checks and plans again, so that the fault
//! hides no other fault and is reported only once.

mod diagnosis;

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use store_core::{Error, Result};

use self::diagnosis::AssertionDiagnosis;
use crate::checks::PendingChecks;
use crate::order::DependencyOrder;
use crate::plan::CheckPlan;
use crate::runner::{ActionResult, ActionRunner, AssertionStart, FailedAction};
use crate::script::ScriptAction;

/// How often a line of progress is printed permanently.
const PERMANENT_PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

/// A search that is in progress.
pub(super) struct FaultSearch<'a> {
    runner: &'a mut dyn ActionRunner,
    actions: &'a [ScriptAction],
    /// The script's dependencies, and those that failures have shown to be missing.
    order: DependencyOrder,
    checks: PendingChecks,
    result: SearchResult,
    /// For each action, the first sequence at whose end the action succeeded.
    passing_sequences: Vec<Option<Vec<usize>>>,
    show_progress: &'a dyn Fn(SearchProgress<'_>),
    initial_check_count: usize,
    last_permanent_progress: Instant,
}

/// A line for the terminal.
pub(super) enum SearchProgress<'a> {
    /// The line stays on the screen.
    Permanent(&'a str),
    /// The next line may replace this one.
    Transient(&'a str),
}

/// Everything that a search has found.
#[derive(Default)]
pub(super) struct SearchResult {
    pub faults: Vec<ScriptFault>,
    /// The faults that were seen once, but could not be reproduced on a new machine.
    pub unconfirmed: Vec<ScriptFault>,
    /// The actions that fail in every order that was tried, and the actions that depend on them.
    pub untested: Vec<usize>,
    /// The error that ended the search early.
    pub error: Option<Error>,
}

/// One way in which the script does not converge.
#[derive(Clone)]
pub(super) struct ScriptFault {
    pub kind: FaultKind,
    pub action: usize,
    /// The other action that undoes `action`, or that makes it fail.
    pub culprit: Option<usize>,
    /// For a failure, the actions that `action` needs in order to succeed, but does not declare as
    /// dependencies.
    pub missing_dependencies: Vec<usize>,
    /// The actions to run to see the fault. For a failure, the sequence ends with `action`. Otherwise,
    /// `action` is asserted after the sequence.
    pub sequence: Vec<usize>,
    /// The result of the run that failed, or of the assertion.
    pub result: ActionResult,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum FaultKind {
    /// The action fails or changes something when it is run again.
    Idempotence,
    /// The action's assertion held, until another action undid its work.
    Preservation,
    /// The action fails when it first runs, in an order that the script allows.
    Failure,
}

/// Says whether a fault has changed the dependencies or the checks, so that a new plan is needed.
#[derive(PartialEq)]
enum PlanState {
    Valid,
    Outdated,
}

impl<'a> FaultSearch<'a> {
    pub(super) fn new(
        runner: &'a mut dyn ActionRunner,
        actions: &'a [ScriptAction],
        order: DependencyOrder,
        checks: PendingChecks,
        show_progress: &'a dyn Fn(SearchProgress<'_>),
    ) -> Self {
        Self {
            runner,
            actions,
            order,
            initial_check_count: checks.count(),
            checks,
            result: SearchResult::default(),
            passing_sequences: vec![None; actions.len()],
            show_progress,
            last_permanent_progress: Instant::now(),
        }
    }

    /// Makes all checks. With `pairwise`, each check is made in the shortest possible sequence.
    pub(super) fn run(mut self, pairwise: bool) -> SearchResult {
        let error = self.run_plans(pairwise).err();
        SearchResult { error, ..self.result }
    }

    fn run_plans(&mut self, mut pairwise: bool) -> Result<()> {
        'plan: while self.checks.count() > 0 {
            for sequence in CheckPlan::new(&self.order, &self.checks, pairwise).sequences() {
                if self.check_sequence(&sequence)? == PlanState::Outdated {
                    continue 'plan;
                }
            }
            // Each check that is left was skipped, because a known fault earlier in its sequence
            // would have made it fail anyway. Plan again with the shortest sequence for each check,
            // and drop the checks whose shortest sequence contains the fault too.
            self.checks.remove_assertions_where(|action, last| {
                self.result.hides_assertion(action, &self.order.shortest_sequence(action, last))
            });
            pairwise = true;
        }
        Ok(())
    }

    /// Makes the pending checks after each action of a planned sequence.
    fn check_sequence(&mut self, planned: &[usize]) -> Result<PlanState> {
        let mut sequence = planned.to_vec();
        sequence.retain(|action| !self.result.untested.contains(action));
        for length in 1..=sequence.len() {
            if self.check_after(&sequence[..length])? == PlanState::Outdated {
                return Ok(PlanState::Outdated);
            }
        }
        Ok(PlanState::Valid)
    }

    /// Makes the pending checks at the end of `sequence`. It runs nothing if there are none.
    fn check_after(&mut self, sequence: &[usize]) -> Result<PlanState> {
        let last = sequence[sequence.len() - 1];
        let is_isolated_run = self.checks.is_pending_isolated_run(&self.order, sequence);
        let mut to_assert = self.checks.assertions_after(sequence);
        to_assert.retain(|action| !self.result.hides_assertion(*action, sequence));
        if to_assert.is_empty() && !is_isolated_run {
            return Ok(PlanState::Valid);
        }

        self.report_activity(&format!("running {}", self.actions[last].name));
        if self.run_or_diagnose(sequence)? == PlanState::Outdated {
            return Ok(PlanState::Outdated);
        }
        if is_isolated_run {
            self.checks.isolated_runs[last] = false;
        }

        let made_changes = self.runner.last_action_made_changes();
        for action in to_assert {
            // An action that has changed nothing cannot have undone another.
            if self.checks.has_assertion(action, last) && (made_changes || action == last) {
                self.report_activity(&format!(
                    "asserting {} after {}",
                    self.actions[action].name, self.actions[last].name
                ));
                // A diagnosis may have left the machine in another state.
                if self.run_or_diagnose(sequence)? == PlanState::Outdated {
                    return Ok(PlanState::Outdated);
                }
                let result = self.assert(action, sequence, AssertionStart::Clean)?;
                if !result.is_no_op() {
                    match self.diagnose_assertion(action, sequence, result)? {
                        AssertionDiagnosis::Recorded => {}
                        AssertionDiagnosis::UndoneEarlier => continue,
                        AssertionDiagnosis::PlanOutdated => return Ok(PlanState::Outdated),
                    }
                }
            }
            self.checks.remove_assertion(action, last);
        }
        Ok(PlanState::Valid)
    }

    /// Runs `sequence`. If an action fails, this diagnoses the failure, which outdates the plan.
    fn run_or_diagnose(&mut self, sequence: &[usize]) -> Result<PlanState> {
        let Some(failed) = self.run_sequence(sequence)? else { return Ok(PlanState::Valid) };
        self.diagnose_failure(&sequence[..=failed.position], failed.result)?;
        Ok(PlanState::Outdated)
    }

    /// Runs `sequence`, and records which of its actions succeeded.
    fn run_sequence(&mut self, sequence: &[usize]) -> Result<Option<FailedAction>> {
        let failed = self.runner.run_sequence(sequence)?;
        let passed_count = failed.as_ref().map_or(sequence.len(), |failed| failed.position);
        for (position, &action) in sequence[..passed_count].iter().enumerate() {
            self.passing_sequences[action].get_or_insert_with(|| sequence[..=position].to_vec());
        }
        Ok(failed)
    }

    /// Asserts `action` at the end of `sequence`, which must have just been run.
    fn assert(
        &mut self,
        action: usize,
        sequence: &[usize],
        start: AssertionStart,
    ) -> Result<ActionResult> {
        self.runner
            .assert(action, start, &|other| self.result.predicts_failed_assertion(other, sequence))
    }

    fn report_activity(&mut self, activity: &str) {
        let total = self.initial_check_count;
        let done = total.saturating_sub(self.checks.count());
        let line = format!("{done} of {total} checks done; {activity}");
        if self.last_permanent_progress.elapsed() > PERMANENT_PROGRESS_INTERVAL {
            self.last_permanent_progress = Instant::now();
            (self.show_progress)(SearchProgress::Permanent(&line));
        } else {
            (self.show_progress)(SearchProgress::Transient(&line));
        }
    }
}

impl SearchResult {
    /// Whether the assertion of `action` is known to fail even before the last action of `sequence`. An
    /// assertion at the end of `sequence` would then say nothing about that last action.
    fn hides_assertion(&self, action: usize, sequence: &[usize]) -> bool {
        self.predicts_failed_assertion(action, &sequence[..sequence.len() - 1])
    }

    /// Whether a known fault makes the assertion of `action` fail after `sequence`.
    fn predicts_failed_assertion(&self, action: usize, sequence: &[usize]) -> bool {
        let runs_after_action = |culprit: usize| {
            sequence.iter().skip_while(|other| **other != action).any(|other| *other == culprit)
        };
        self.faults.iter().filter(|fault| fault.action == action).any(|fault| match fault.kind {
            FaultKind::Idempotence => true,
            FaultKind::Preservation => fault.culprit.is_some_and(runs_after_action),
            FaultKind::Failure => false,
        })
    }
}

impl ScriptFault {
    /// Returns what distinguishes this fault from others. Reports sort faults by it.
    pub(super) fn identity(&self) -> (usize, FaultKind, Option<usize>) {
        (self.action, self.kind, self.culprit)
    }
}
