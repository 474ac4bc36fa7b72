//! Turns something that went wrong once in a configuration script into a confirmed fault.
//!
//! An *action* is a shell command, a Puppet resource or an Ansible task. Its *ancestors* are the
//! actions that it depends on. To *assert* an action is to run it again, which should succeed and
//! change nothing. The *culprit* of a fault is another action that causes it. A *check* is an
//! assertion right after some action, or a run of an action after only its ancestors. The *plan* is
//! the list of sequences of actions in which the pending checks are to be made.
//!
//! A fault is confirmed by a *trial*: a run on a new machine, of the shortest sequence of actions
//! that still shows the fault. The diagnosis also looks for the other action that causes the fault,
//! or for a missing dependency. It then removes the pending checks that the fault makes pointless.

use store_core::Result;

use super::{FaultKind, FaultSearch, ScriptFault, SearchProgress};
use crate::runner::{ActionResult, AssertionStart};

/// An action that has failed this often, but never in a trial, is reported as failing by chance.
const MAX_UNCONFIRMED_FAILURES: usize = 3;

/// The result of diagnosing an assertion that did not hold.
pub(super) enum AssertionDiagnosis {
    /// The fault was recorded, as confirmed or as unconfirmed.
    Recorded,
    /// An earlier action of the sequence had already undone the asserted action. So the assertion says
    /// nothing about the last action, and remains pending.
    UndoneEarlier,
    /// The trial ran into the failure of another action, which has outdated the plan.
    PlanOutdated,
}

/// The result of one attempt to reproduce a fault.
enum TrialResult {
    Reproduced(ScriptFault),
    NotReproduced,
    /// The last action of `sequence` failed, before the trial could reach the fault that it was after.
    OtherFailure {
        sequence: Vec<usize>,
        result: ActionResult,
    },
}

impl FaultSearch<'_> {
    /// Diagnoses the assertion of `action` at the end of `sequence`, which had the `observed` result.
    pub(super) fn diagnose_assertion(
        &mut self,
        action: usize,
        sequence: &[usize],
        observed: ActionResult,
    ) -> Result<AssertionDiagnosis> {
        self.report_activity(&format!("confirming a finding about {}", self.actions[action].name));
        let last = sequence[sequence.len() - 1];
        let mut shortest = self.order.shortest_sequence(action, last);
        if shortest.len() >= sequence.len() {
            shortest = sequence.to_vec();
        }
        let suspected = ScriptFault::from_assertion(action, last, sequence, observed);
        let attempt =
            |search: &mut Self, sequence: &[usize]| search.try_assertions(action, sequence);
        let fault = match self.confirm(&suspected, &shortest, attempt)? {
            TrialResult::Reproduced(fault) => fault,
            TrialResult::NotReproduced => {
                self.record_unconfirmed(suspected);
                return Ok(AssertionDiagnosis::Recorded);
            }
            TrialResult::OtherFailure { sequence, result } => {
                self.diagnose_failure(&sequence, result)?;
                return Ok(AssertionDiagnosis::PlanOutdated);
            }
        };

        match fault.culprit {
            Some(culprit) => self.checks.remove_assertion(action, culprit),
            // The action is not idempotent, so none of its assertions can hold.
            None => self.checks.remove_assertions_where(|asserted, _| asserted == action),
        }
        let has_earlier_culprit = fault.culprit.is_some_and(|culprit| culprit != last);
        let is_new = self.record(fault);
        if is_new && has_earlier_culprit {
            Ok(AssertionDiagnosis::UndoneEarlier)
        } else {
            Ok(AssertionDiagnosis::Recorded)
        }
    }

    /// Diagnoses the failure of the last action of `sequence`, which had the `observed` result.
    ///
    /// If the failure is confirmed, the dependencies are changed so that it cannot occur again. Where that
    /// is impossible, the action and its descendants are not tested any further.
    pub(super) fn diagnose_failure(
        &mut self,
        sequence: &[usize],
        observed: ActionResult,
    ) -> Result<()> {
        let action = sequence[sequence.len() - 1];
        self.report_activity(&format!("confirming the failure of {}", self.actions[action].name));
        let isolated = self.order.sequence_for([action]);
        let suspected = ScriptFault::new(FaultKind::Failure, action, sequence, observed);
        let fault = match self.confirm(&suspected, &isolated, Self::try_first_run)? {
            TrialResult::Reproduced(fault) => self.explain_failure(fault)?,
            TrialResult::NotReproduced
                if self.unconfirmed_failures(action) + 1 >= MAX_UNCONFIRMED_FAILURES =>
            {
                suspected
            }
            TrialResult::NotReproduced => {
                self.record_unconfirmed(suspected);
                return Ok(());
            }
            TrialResult::OtherFailure { sequence, result } => {
                return self.diagnose_failure(&sequence, result);
            }
        };
        self.avoid_failure(&fault);
        self.record(fault);
        Ok(())
    }

    fn unconfirmed_failures(&self, action: usize) -> usize {
        let is_match =
            |fault: &&ScriptFault| fault.kind == FaultKind::Failure && fault.action == action;
        self.result.unconfirmed.iter().filter(is_match).count()
    }

    /// Adds the culprit or the missing dependencies to a confirmed failure.
    fn explain_failure(&mut self, mut fault: ScriptFault) -> Result<ScriptFault> {
        // The sequence is minimal, so any action in it that is not an ancestor helps to cause the failure.
        let is_unrelated =
            |other: &usize| *other != fault.action && !self.order.is_ancestor(*other, fault.action);
        fault.culprit = fault.sequence.iter().copied().rfind(is_unrelated);
        if fault.culprit.is_none() {
            match self.find_missing_dependencies(fault.action) {
                Ok(missing) => fault.missing_dependencies = missing,
                Err(error) => {
                    self.record(fault);
                    return Err(error);
                }
            }
        }
        Ok(fault)
    }

    /// Changes the dependencies and the pending checks so that the search does not meet a failure again.
    fn avoid_failure(&mut self, fault: &ScriptFault) {
        let Self { order, checks, result, .. } = self;
        let mut is_avoided = false;
        if let Some(culprit) = fault.culprit {
            is_avoided |= order.add_dependency(fault.action, culprit);
        }
        for &dependency in &fault.missing_dependencies {
            is_avoided |= order.add_dependency(dependency, fault.action);
        }
        let untested = &mut result.untested;
        if !is_avoided {
            for action in 0..order.action_count() {
                let is_blocked = action == fault.action || order.is_ancestor(fault.action, action);
                if is_blocked && !untested.contains(&action) {
                    untested.push(action);
                }
            }
        }
        for &action in untested.iter() {
            checks.isolated_runs[action] = false;
        }
        checks.remove_assertions_where(|action, last| {
            order.is_ancestor(last, action)
                || untested.contains(&action)
                || untested.contains(&last)
        });
    }

    /// Adds a fault to the result unless it is already there. Returns whether it was new.
    fn record(&mut self, fault: ScriptFault) -> bool {
        if self.result.faults.iter().any(|known| known.identity() == fault.identity()) {
            return false;
        }
        let kind = format!("{:?}", fault.kind).to_lowercase();
        let line = format!("found: {kind} of {}", self.actions[fault.action].name);
        (self.show_progress)(SearchProgress::Permanent(&line));
        self.result.faults.push(fault);
        true
    }

    fn record_unconfirmed(&mut self, fault: ScriptFault) {
        self.runner.disable_rollback();
        self.result.unconfirmed.push(fault);
    }

    /// Tries to reproduce `suspected`. If an error ends the search meanwhile, the fault is recorded as
    /// unconfirmed, so that it is not lost.
    fn confirm(
        &mut self,
        suspected: &ScriptFault,
        shortest: &[usize],
        attempt: impl Fn(&mut Self, &[usize]) -> Result<TrialResult>,
    ) -> Result<TrialResult> {
        let trial = self.reproduce(shortest, &suspected.sequence, attempt);
        if trial.is_err() {
            self.result.unconfirmed.push(suspected.clone());
        }
        trial
    }

    /// Runs `attempt` on the `shortest` sequence. If that does not show the fault, this tries the `observed`
    /// sequence, and then removes from it each action that the fault does not need.
    fn reproduce(
        &mut self,
        shortest: &[usize],
        observed: &[usize],
        attempt: impl Fn(&mut Self, &[usize]) -> Result<TrialResult>,
    ) -> Result<TrialResult> {
        let run_trial = |search: &mut Self, sequence: &[usize]| -> Result<TrialResult> {
            search.runner.begin_trial();
            let result = attempt(search, sequence)?;
            search.runner.end_trial();
            Ok(result)
        };
        let first_result = run_trial(self, shortest)?;
        if !matches!(first_result, TrialResult::NotReproduced) || shortest == observed {
            return Ok(first_result);
        }
        let TrialResult::Reproduced(mut fault) = run_trial(self, observed)? else {
            return Ok(TrialResult::NotReproduced);
        };
        for candidate in fault.sequence.clone().into_iter().rev().skip(1) {
            let is_required = candidate == fault.action
                || fault.sequence.iter().any(|other| self.order.is_ancestor(candidate, *other));
            if is_required || !fault.sequence.contains(&candidate) {
                continue;
            }
            let mut shorter = fault.sequence.clone();
            shorter.retain(|action| *action != candidate);
            if let TrialResult::Reproduced(smaller_fault) = run_trial(self, &shorter)? {
                fault = smaller_fault;
            }
        }
        Ok(TrialResult::Reproduced(fault))
    }

    /// Runs `sequence` step by step, to find the first step after which the assertion of `action` fails.
    fn try_assertions(&mut self, action: usize, sequence: &[usize]) -> Result<TrialResult> {
        for length in 1..=sequence.len() {
            let prefix = &sequence[..length];
            if !prefix.contains(&action) {
                continue;
            }
            if let Some(failed) = self.run_sequence(prefix)? {
                let sequence = prefix[..=failed.position].to_vec();
                return Ok(TrialResult::OtherFailure { sequence, result: failed.result });
            }
            let result = self.assert(action, prefix, AssertionStart::Clean)?;
            if result.is_no_op() {
                continue;
            }
            let last = prefix[length - 1];
            // If a further run changes something yet again, the last action has undone nothing. It has only
            // created the state in which `action` is not idempotent.
            let keeps_changing = last != action
                && result.status == 0
                && !self.assert(action, prefix, AssertionStart::AfterPrevious)?.is_no_op();
            let cause = if keeps_changing { action } else { last };
            return Ok(TrialResult::Reproduced(ScriptFault::from_assertion(
                action, cause, prefix, result,
            )));
        }
        Ok(TrialResult::NotReproduced)
    }

    /// Runs `sequence`, to see whether its last action fails.
    fn try_first_run(&mut self, sequence: &[usize]) -> Result<TrialResult> {
        let Some(failed) = self.run_sequence(sequence)? else {
            return Ok(TrialResult::NotReproduced);
        };
        if failed.position + 1 < sequence.len() {
            let sequence = sequence[..=failed.position].to_vec();
            return Ok(TrialResult::OtherFailure { sequence, result: failed.result });
        }
        let action = sequence[failed.position];
        Ok(TrialResult::Reproduced(ScriptFault::new(
            FaultKind::Failure,
            action,
            sequence,
            failed.result,
        )))
    }

    /// For an action that fails after only its ancestors, finds the further actions that make it succeed.
    ///
    /// This starts from a sequence in which the action succeeds. The shortest prefix of that sequence that is
    /// enough ends with a missing dependency. The search then repeats within that prefix.
    fn find_missing_dependencies(&mut self, action: usize) -> Result<Vec<usize>> {
        let mut passing = self.passing_sequences[action].clone();
        // Dependencies that were added since that sequence ran may have made it invalid.
        passing.take_if(|sequence| {
            sequence.iter().any(|other| self.order.is_ancestor(action, *other))
        });
        if passing.is_none() {
            passing = self.find_passing_sequence(action)?;
        }
        let mut candidates = passing.unwrap_or_default();
        candidates.retain(|other| *other != action && !self.order.is_ancestor(*other, action));

        let mut missing = Vec::new();
        while !candidates.is_empty() {
            let length = self.shortest_sufficient_prefix(action, &candidates, &missing)?;
            candidates.truncate(length);
            missing.extend(candidates.pop());
        }
        Ok(missing)
    }

    /// Finds by bisection how many of `candidates` must run, besides the `missing` dependencies that are
    /// already known, for `action` to succeed. All of them together are known to be enough.
    fn shortest_sufficient_prefix(
        &mut self,
        action: usize,
        candidates: &[usize],
        missing: &[usize],
    ) -> Result<usize> {
        let mut succeeds_after = |length: usize| -> Result<bool> {
            let targets = candidates[..length].iter().chain(missing.iter().rev()).copied();
            let sequence = self.order.sequence_for(targets.chain([action]));
            Ok(self.run_sequence(&sequence)?.is_none())
        };
        // Without any further action, `action` is already known to fail.
        if !missing.is_empty() && succeeds_after(0)? {
            return Ok(0);
        }
        let mut too_short = 0;
        let mut sufficient = candidates.len();
        while sufficient > too_short + 1 {
            let middle = (too_short + sufficient) / 2;
            if succeeds_after(middle)? {
                sufficient = middle;
            } else {
                too_short = middle;
            }
        }
        Ok(sufficient)
    }

    /// Looks for a sequence at whose end `action` succeeds, by first running everything else that can run.
    fn find_passing_sequence(&mut self, action: usize) -> Result<Option<Vec<usize>>> {
        let mut others = self.order.full_sequence();
        others.retain(|other| {
            *other != action
                && !self.order.is_ancestor(action, *other)
                && !self.result.untested.contains(other)
        });
        let mut sequence = Vec::new();
        // An action that fails in one round may succeed in the next, after the actions that follow it.
        loop {
            let previous_length = sequence.len();
            for &next in &others {
                if sequence.contains(&next) || !self.can_run_after(next, &sequence) {
                    continue;
                }
                sequence.push(next);
                if let Some(failed) = self.run_sequence(&sequence)? {
                    sequence.truncate(failed.position);
                }
            }
            let has_only_ancestors =
                sequence.iter().all(|other| self.order.is_ancestor(*other, action));
            if sequence.len() <= previous_length
                || has_only_ancestors
                || !self.can_run_after(action, &sequence)
            {
                return Ok(None);
            }
            let with_action = [&sequence[..], &[action]].concat();
            if self.run_sequence(&with_action)?.is_none() {
                return Ok(Some(with_action));
            }
        }
    }

    fn can_run_after(&self, action: usize, sequence: &[usize]) -> bool {
        self.order.dependencies(action).iter().all(|dependency| sequence.contains(dependency))
    }
}

impl ScriptFault {
    fn new(kind: FaultKind, action: usize, sequence: &[usize], result: ActionResult) -> Self {
        let sequence = sequence.to_vec();
        Self { kind, action, culprit: None, missing_dependencies: Vec::new(), sequence, result }
    }

    /// Creates the fault for a failed assertion of `action`. `cause` is the action itself, or the other
    /// action that undid it.
    fn from_assertion(
        action: usize,
        cause: usize,
        sequence: &[usize],
        result: ActionResult,
    ) -> Self {
        if cause == action {
            Self::new(FaultKind::Idempotence, action, sequence, result)
        } else {
            Self {
                culprit: Some(cause),
                ..Self::new(FaultKind::Preservation, action, sequence, result)
            }
        }
    }
}
