//! Moves a branch from one step of a test to the next.
//!
//! A test runs its Python setup script, `testScript`, and then its *cases*. A case is one scenario,
//! written as a list of *steps*, each of which is a piece of Python. Cases that begin with the same
//! steps share them. A *run* is one execution of a case, of which there are several with
//! `--repeat`.
//!
//! A *branch* is one network of machines and one Python process. Whenever Python has finished a
//! step, it asks for the next. The [`BranchCursor`] then reports the cases that end here, takes a
//! snapshot if that is worthwhile, and leaves the cases that go on with other steps to new
//! branches.
//!
//! A new branch starts from a snapshot, its *fork point*. A snapshot does not hold the Python
//! process. So Python first *replays* the earlier steps with recorded answers, while the machines
//! stay paused (*frozen*).

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use store_core::Result;
use store_vmimage::SnapshotWriter;

use super::CaseRunner;
use crate::capacity::BranchPermit;
use crate::case_tree::{CaseTree, SETUP_CASE, SETUP_STEP};
use crate::context::TestContext;
use crate::deadline::timeout_error;
use crate::flakiness;
use crate::network::snapshot::{self, FrozenNetwork};
use crate::network::{TestNetwork, jobs, reporting};
use crate::results::{BranchOutput, SavedFileSet, StepFailure};
use crate::script::ScriptProcess;
use crate::tasks::{BranchTask, CaseRun, ForkPoint, continuations};

/// The name of the file in a snapshot that lists the files which `testScript` has saved.
const SETUP_FILES_ENTRY: &str = "inherited";
/// Waiting for the machines to become idle before a snapshot pays only if at least this many forks start
/// from that snapshot.
const MIN_FORKS_TO_SETTLE: usize = 3;
/// The label in front of each line that a branch prints names at most this many cases.
const MAX_CASES_IN_LABEL: usize = 3;

/// The position of a branch in the tree of steps.
pub(super) struct BranchCursor<'a> {
    runner: &'a CaseRunner<'a>,
    context: &'a TestContext<'a>,
    tree: &'a CaseTree,
    network: &'a TestNetwork<'a>,
    script: &'a ScriptProcess,
    permit: &'a BranchPermit,
    /// Holds the branch's latest snapshot, and the runs that the branch is still responsible for.
    task: BranchTask,
    /// The step that is running, or after which the network has been restored.
    step: usize,
    /// The restored network, which stays frozen until Python has replayed the earlier steps.
    frozen_network: Option<FrozenNetwork>,
    /// Is `false` until the machines of a branch that starts from a snapshot have answered.
    is_running: bool,
    /// Is `false` until a branch that starts from a snapshot has been given a step to run.
    has_begun_step: bool,
    /// Whether `step` has run to its end without a failure.
    has_step_passed: bool,
    /// When the latest snapshot was taken or restored. A later invocation of `store` would have to
    /// repeat the work since then.
    unsaved_since: Instant,
    /// The files that `testScript` has saved on the host. They are left out of the results of the
    /// cases.
    setup_files: SavedFileSet,
    /// If the branch builds on a snapshot from an earlier invocation of `store`, the description of
    /// that snapshot's step.
    resumed_after: Option<String>,
}

/// The state of a branch when its script has ended.
pub(super) struct BranchEnd {
    /// Holds the branch's latest snapshot, and the runs that the branch was still responsible for.
    pub task: BranchTask,
    pub step: usize,
    /// Is `false` if the branch ended while it was being restored from its snapshot.
    pub was_running: bool,
    /// Is `false` if the branch started from a snapshot, and ended before it was given a step to run.
    pub has_begun_step: bool,
    /// Whether a failure of the branch is a failure of `step`. This is false if only the branch's
    /// cases have failed, for one of three reasons: the time ran out before the step began, a case
    /// exceeded its own timeout, or a machine was off when the case ended.
    pub is_step_to_blame: bool,
    pub output: BranchOutput,
}

impl<'a> BranchCursor<'a> {
    pub(super) fn new(
        runner: &'a CaseRunner<'a>,
        network: &'a TestNetwork<'a>,
        script: &'a ScriptProcess,
        permit: &'a BranchPermit,
        task: BranchTask,
    ) -> Self {
        let tree = &runner.context.tree;
        let latest_cached_point =
            std::iter::successors(task.fork_point.as_ref(), |point| point.previous.as_ref())
                .find(|point| point.is_cached);
        let cursor = Self {
            runner,
            context: runner.context,
            tree,
            network,
            script,
            permit,
            step: task.fork_point.as_ref().map_or(SETUP_STEP, |point| point.step),
            frozen_network: None,
            is_running: task.fork_point.is_none(),
            has_begun_step: task.fork_point.is_none(),
            has_step_passed: false,
            unsaved_since: Instant::now(),
            setup_files: SavedFileSet::new(),
            resumed_after: latest_cached_point.map(|point| tree.describe_step(point.step)),
            task,
        };
        // `testScript` belongs to all cases, so its lines keep the plain label of the test.
        if !cursor.is_running || !tree.has_cases() {
            cursor.update_label();
        }
        let attempt = cursor.task.runs[0].attempt;
        if !tree.has_cases() && attempt > 0 {
            // Each repeated run gets different random delays and losses of frames.
            network.switch.reseed_faults(attempt.into());
        }
        cursor
    }

    /// Loads the snapshot that the branch starts from, if there is one. The machines stay frozen.
    pub(super) fn restore(&mut self) -> Result<()> {
        let Some(fork_point) = &self.task.fork_point else { return Ok(()) };
        self.network.watchdog.check()?;
        self.script.restore_replay_records(&fork_point.snapshot, self.step_count())?;
        self.setup_files = fork_point.snapshot.read(SETUP_FILES_ENTRY)?;
        self.frozen_network = Some(snapshot::restore(self.network, &fork_point.snapshot)?);
        Ok(())
    }

    /// Answers the script's call `next`, which it makes after it has run a step or finished its
    /// replay. Returns the next step in the protocol's JSON, or `null` if the branch is at its end.
    ///
    /// `fork_obstacle` is the script's reason why a new branch would be unable to replay the
    /// finished step, if it has such a reason.
    pub(super) fn advance(&mut self, fork_obstacle: Option<String>) -> Result<Value> {
        if let Some(frozen_network) = self.frozen_network.take() {
            self.resume_in_turn(frozen_network)?;
            self.is_running = true;
            self.has_begun_step = true;
            self.unsaved_since = Instant::now();
        } else if !self.finish_step(fork_obstacle)? {
            return Ok(Value::Null);
        }
        self.enter_next_step();
        let text = &self.tree.steps[self.step].text;
        if self.task.prompt_at == Some(self.step) {
            self.network.watchdog.clear_failure_and_timeouts();
            self.network.log.show(&self.runner.results.explain_failure(self.task.runs[0].case));
            let prompt =
                format!("This is the state before {}.", self.tree.describe_step(self.step));
            return Ok(json!({ "text": text, "prompt": prompt }));
        }
        self.network.watchdog.set_case_timeout(self.longest_case_timeout());
        Ok(json!({ "text": text }))
    }

    /// Returns where the branch stands, once its script has ended.
    pub(super) fn finish(self) -> BranchEnd {
        let elapsed = self.network.timeline.elapsed();
        let has_timed_out = self.step != SETUP_STEP
            && self.longest_case_timeout().is_some_and(|timeout| elapsed > timeout);
        BranchEnd {
            output: self.output(),
            step: self.step,
            was_running: self.is_running,
            has_begun_step: self.has_begun_step,
            is_step_to_blame: self.has_begun_step && !self.has_step_passed && !has_timed_out,
            task: self.task,
        }
    }

    /// Waits for the branch's turn, and lets its restored machines run.
    fn resume_in_turn(&mut self, mut frozen_network: FrozenNetwork) -> Result<()> {
        if !self.permit.ticket.has_turn() {
            frozen_network.warm_up(self.network)?;
            // Whatever goes wrong during the wait is no fault of the snapshot.
            self.is_running = true;
        }
        if self.runner.expects_forks(&self.task) {
            self.context.start_spare_machines();
            self.runner.start_spare_script()?;
        }
        self.context.wait_for_turn(self.permit)?;
        self.network.watchdog.check_now()?;
        let is_cached = self.task.fork_point.as_ref().is_some_and(|point| point.is_cached);
        let verb = if is_cached { "resuming from the snapshot" } else { "forked" };
        self.network.log.show(&format!("{verb} after {}", self.tree.describe_step(self.step)));
        frozen_network.resume(self.network)
    }

    /// Returns the longest timeout of this branch's cases, or `None` if one of them has no timeout.
    fn longest_case_timeout(&self) -> Option<Duration> {
        let timeouts = self.task.runs.iter().map(|run| self.tree.cases[run.case].timeout);
        timeouts.collect::<Option<Vec<_>>>()?.into_iter().max()
    }

    /// Does all that is due when a step has passed, and returns whether any run has a further step.
    /// If no run has a further step, `branch::run` reports the runs after it has stopped the
    /// machines.
    fn finish_step(&mut self, fork_obstacle: Option<String>) -> Result<bool> {
        let network = self.network;
        // Under `--debug`, such a branch only repeats the steps before a failure, to open a prompt.
        let leads_to_prompt = self.task.prompt_at.is_some();
        if self.context.settings.forks.is_some() {
            jobs::check_after_set_up(network)?;
        } else if self.is_last_step_of_a_case() {
            jobs::check_at_end(network)?;
        }
        reporting::collect_measurements(network, self.step)?;
        reporting::check_step_passed(network)?;
        self.has_step_passed = true;
        if !leads_to_prompt {
            flakiness::record_pass(self.context, &self.tree.step_part(self.step))?;
        }
        if !self.tree.has_cases() {
            if self.context.settings.forks.is_some() {
                self.save_prepared_network()?;
            }
            return Ok(false);
        }

        // The time between two steps does not count towards a case's timeout or its reported
        // duration.
        let mut elapsed = network.timeline.elapsed();
        network.watchdog.set_case_timeout(None);
        self.script.flush_output();
        self.runner.results.cache.clear_failure(self.step);
        if !leads_to_prompt && self.step != SETUP_STEP {
            self.fail_timed_out_runs(elapsed)?;
        }
        let ends_here = |run: &CaseRun| self.tree.cases[run.case].last_step == self.step;
        let has_next_step = !self.task.runs.iter().all(ends_here);
        if has_next_step {
            let ended_runs: Vec<_> = self.task.runs.extract_if(.., |run| ends_here(run)).collect();
            self.report_ended_runs(&ended_runs)?;
        }
        if has_next_step && self.step == SETUP_STEP {
            // The result of a case holds only what the case itself has done.
            let saved_files = self.script.saved_files_directory();
            (_, self.setup_files) = self.output().into_copy(self.context, &saved_files)?;
            network.clear_logs()?;
            network.timeline.clear();
            elapsed = Duration::ZERO;
        }

        if let Some(obstacle) = fork_obstacle {
            let would_fork = has_next_step
                && self.do_runs_diverge()
                && self.context.backends.supports_snapshots();
            if would_fork && self.runner.mark_unreplayable(self.step) {
                let step_name = self.tree.describe_step(self.step);
                network.log.show(&format!(
                    "each case runs {step_name} for itself: at its end, {obstacle}"
                ));
            }
        } else if (has_next_step || self.step != SETUP_STEP) && self.wants_snapshot(has_next_step) {
            // One of the continuations stays in this branch, and the others are forks.
            if continuations(self.tree, &self.task.runs, self.step).len() > MIN_FORKS_TO_SETTLE {
                snapshot::let_machines_settle(network)?;
            }
            network.timeline.set_elapsed(elapsed);
            if let Err(error) = self.save_fork_point() {
                let step_name = self.tree.describe_step(self.step);
                network
                    .log
                    .show(&format!("no snapshot is kept after {step_name}: {}", error.message));
            }
        }
        network.timeline.set_elapsed(elapsed);
        Ok(has_next_step)
    }

    /// Fails the runs whose case has a timeout shorter than `elapsed`. A shared step is allowed the
    /// longest timeout of its cases, so the shorter timeouts can only be enforced after the step.
    fn fail_timed_out_runs(&mut self, elapsed: Duration) -> Result<()> {
        for run in self.task.runs.clone() {
            if let Some(timeout) = self.tree.cases[run.case].timeout
                && timeout < elapsed
            {
                self.task.runs.retain(|other| *other != run);
                let error = timeout_error("timeout", timeout);
                let failure = StepFailure::new(self.tree, self.step, error, None);
                self.report_runs(&[run], Some(failure.blaming_only_the_case()))?;
            }
        }
        Ok(())
    }

    /// Reports the runs that end with this step while other runs go on. A case fails if a machine
    /// has switched itself off and the script has not waited for that.
    fn report_ended_runs(&self, runs: &[CaseRun]) -> Result<()> {
        let mut failure = None;
        if self.step != SETUP_STEP
            && let Some(error) = self.network.nodes.iter().find_map(|node| node.unexpected_stop())
        {
            failure =
                Some(StepFailure::new(self.tree, self.step, error, None).blaming_only_the_case());
        }
        self.report_runs(runs, failure)
    }

    /// Hands a copy of the branch's output so far to the `ResultCollector`, as the result of
    /// `runs`.
    fn report_runs(&self, runs: &[CaseRun], failure: Option<StepFailure>) -> Result<()> {
        if runs.is_empty() {
            return Ok(());
        }
        if failure.is_some() {
            flakiness::record_failure(self.context, runs, None)?;
        }
        self.network.switch.flush_capture();
        let (output, _) =
            self.output().into_copy(self.context, &self.script.saved_files_directory())?;
        self.runner.results.add(runs, &output, failure)
    }

    fn output(&self) -> BranchOutput {
        let mut output =
            BranchOutput::new(&self.network.log.directory, reporting::report(self.network));
        output.setup_files.clone_from(&self.setup_files);
        output.resumed_after.clone_from(&self.resumed_after);
        output
    }

    /// Whether a case of this branch ends with the current step. `testScript` counts as a case only in a
    /// test that has no other cases.
    fn is_last_step_of_a_case(&self) -> bool {
        let ends_here = |run: &CaseRun| self.tree.cases[run.case].last_step == self.step;
        !self.tree.has_cases() || (self.step != SETUP_STEP && self.task.runs.iter().any(ends_here))
    }

    /// Whether the branch's runs go on in more than one way after this step.
    fn do_runs_diverge(&self) -> bool {
        continuations(self.tree, &self.task.runs, self.step).len() > 1
    }

    /// Whether a snapshot after this step is needed now, or is likely to speed up a later
    /// invocation of `store`.
    fn wants_snapshot(&self, has_next_step: bool) -> bool {
        if !self.runner.can_fork_after(self.step) {
            return false;
        }
        if self.do_runs_diverge() || (has_next_step && self.context.settings.debug) {
            return true;
        }
        let child_count = self.tree.steps[self.step].child_count;
        // A snapshot after a last step is of use only if the user adds a step. That is likely only while
        // they are working on this case, and so are running no other case.
        if child_count == 0 && !self.runner.runs_one_case {
            return false;
        }
        // A later invocation can use a snapshot if other cases, which are cached or not selected
        // now, continue differently from here. A snapshot also pays if repeating the work since the
        // last snapshot would take longer than saving and restoring.
        self.is_snapshot_cacheable()
            && (child_count > 1
                || self.unsaved_since.elapsed() > snapshot::estimate_cost(self.network))
    }

    /// Whether later invocations of `store` may use a snapshot that is taken after this step.
    fn is_snapshot_cacheable(&self) -> bool {
        self.context.is_cacheable()
            && (self.context.settings.repeat.is_none() || self.step == SETUP_STEP)
    }

    /// Takes a snapshot, which becomes the branch's latest fork point.
    fn save_fork_point(&mut self) -> Result<()> {
        let writer = SnapshotWriter::new(self.context.job.store)?;
        self.script.save_replay_records(&writer, self.step_count())?;
        writer.add(SETUP_FILES_ENTRY, &self.setup_files)?;
        let key = self.is_snapshot_cacheable().then_some(&self.tree.steps[self.step].keys.snapshot);
        let snapshot = snapshot::save(self.network, writer, key)?;
        let previous = self.task.fork_point.take();
        self.task.fork_point =
            Some(Arc::new(ForkPoint { step: self.step, snapshot, is_cached: false, previous }));
        self.unsaved_since = Instant::now();
        Ok(())
    }

    /// Takes the snapshot for the command `store forks`, which gives each of its clients a copy of
    /// the network as `testScript` has left it.
    fn save_prepared_network(&self) -> Result<()> {
        let Self { context, network, .. } = *self;
        if !context.backends.supports_snapshots() {
            return Ok(());
        }
        snapshot::let_machines_settle(network)?;
        self.script.flush_output();
        network.clear_logs()?;
        network.timeline.clear();
        let writer = SnapshotWriter::new(context.job.store)?;
        let key = context.prepared_network_key();
        match snapshot::save(network, writer, context.is_cacheable().then_some(&key)) {
            Ok(snapshot) => {
                // With `--repeat`, the first snapshot is kept.
                let _ = context.prepared_network.set(snapshot);
                Ok(())
            }
            Err(error) => {
                let reason = error.message;
                network
                    .log
                    .show(&format!("no snapshot is kept, so each fork runs testScript: {reason}"));
                network.watchdog.check()
            }
        }
    }

    /// Moves on to the first of the possible next steps, and queues a task for each other next
    /// step.
    fn enter_next_step(&mut self) {
        let mut others = continuations(self.tree, &self.task.runs, self.step).into_iter();
        let own = others.next().expect("some run has a further step");
        // The queue hands out the task that was added last.
        for other in others.rev() {
            let fork_point = self.task.fork_point.clone();
            self.runner.queue.add(BranchTask { fork_point, runs: other.runs, prompt_at: None });
        }
        if self.step == SETUP_STEP && own.attempt > 0 {
            // Each repeated run gets different random delays and losses of frames.
            self.network.switch.reseed_faults(own.attempt.into());
        }
        self.step = own.next_step;
        self.task.runs = own.runs;
        self.has_step_passed = false;
        self.update_label();
    }

    fn update_label(&self) {
        let is_repeated = self.context.settings.repeat.is_some();
        let label = branch_label(&self.context.label, self.tree, &self.task.runs, is_repeated);
        self.network.log.set_label(label);
    }

    /// Returns the number of steps up to and including the current one.
    fn step_count(&self) -> usize {
        self.tree.steps[self.step].path.len()
    }
}

/// Returns the prefix for the lines of a branch, such as "test/first,second#2".
fn branch_label(test_label: &str, tree: &CaseTree, runs: &[CaseRun], is_repeated: bool) -> String {
    let mut cases: Vec<_> =
        runs.iter().map(|run| run.case).filter(|case| *case != SETUP_CASE).collect();
    cases.dedup();
    let mut label = test_label.to_owned();
    if !cases.is_empty() {
        let names = cases.iter().take(MAX_CASES_IN_LABEL).map(|&case| &*tree.cases[case].name);
        label += &format!("/{}", names.collect::<Vec<_>>().join(","));
    }
    if cases.len() > MAX_CASES_IN_LABEL {
        label += &format!(",+{}", cases.len() - MAX_CASES_IN_LABEL);
    }
    if is_repeated && runs.iter().all(|run| run.attempt == runs[0].attempt) {
        label += &format!("#{}", runs[0].attempt + 1);
    }
    label
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::tree_of;

    #[test]
    fn a_label_names_a_few_cases_and_the_attempt() {
        let tree = tree_of("", &["a", "b", "c", "d", "e"]);
        let label = |runs: &[(usize, u32)], is_repeated| {
            let runs: Vec<_> =
                runs.iter().map(|&(case, attempt)| CaseRun { case, attempt }).collect();
            branch_label("test", &tree, &runs, is_repeated)
        };
        assert_eq!(label(&[(0, 0)], false), "test");
        assert_eq!(label(&[(1, 0), (2, 0), (3, 0), (4, 0), (5, 0)], false), "test/a,b,c,+2");
        assert_eq!(label(&[(2, 1)], true), "test/b#2");
        assert_eq!(label(&[(2, 0), (2, 1)], true), "test/b");
    }
}
