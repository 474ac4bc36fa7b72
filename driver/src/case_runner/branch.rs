//! Runs one branch of a test from start to end, and hands its result to the test's
//! `ResultCollector`.
//!
//! A test runs its Python setup script, `testScript`, and then its *cases*. A case is one scenario,
//! written as a list of *steps*, each of which is a piece of Python. Cases that begin with the same
//! steps share them, so the steps form a tree.
//!
//! A *branch* is one network of machines and one Python process. It runs steps until a case ends or
//! a step fails. Its *task* says where it starts and which cases it is responsible for. What
//! happens between two steps is left to [`BranchCursor`].
//!
//! A branch starts either with `testScript`, or from a snapshot after some step, which is called
//! its *fork point*. A snapshot does not hold the Python process. So Python first *replays* the
//! earlier steps: it runs them again, and gets the recorded answers to its calls.

use std::sync::atomic::Ordering;

use serde_json::Value;
use store_core::{Error, ErrorCategory, Result};
use store_vmimage::Snapshot;

use super::CaseRunner;
use super::cursor::{BranchCursor, BranchEnd};
use super::queue::StartGuard;
use crate::capacity::BranchPermit;
use crate::case_tree::{SETUP_CASE, SETUP_STEP};
use crate::context::TestContext;
use crate::flakiness;
use crate::logs::{BranchLog, abbreviate};
use crate::network::{TestNetwork, diagnosis, reporting};
use crate::protocol::ScriptMode;
use crate::results::{BranchOutput, StepFailure};
use crate::script::IdleScript;
use crate::server::ScriptEnd;
use crate::tasks::{BranchTask, CaseRun, ForkPoint};

/// Runs one branch. A failing step is recorded in the results, so an error is a fault of the host.
pub(super) fn run(
    runner: &CaseRunner<'_>,
    mut task: BranchTask,
    start_guard: StartGuard<'_>,
) -> Result<()> {
    let context = runner.context;
    context.job.check_cancelled()?;
    while let Some(unusable) = task.fork_point.take_if(|point| !runner.can_fork_after(point.step)) {
        task.fork_point.clone_from(&unusable.previous);
    }
    let permit = context.wait_for_capacity(task.fork_point.is_some())?;
    // The permit has the branch's place in the order of `--jobs`, so the next branch may start now.
    drop(start_guard);
    // The test is aborted while this branch still has its turn, so that the next branch does not start.
    run_with_permit(runner, task, &permit).inspect_err(|error| context.job.abort(error.clone()))
}

fn run_with_permit(runner: &CaseRunner<'_>, task: BranchTask, permit: &BranchPermit) -> Result<()> {
    let context = runner.context;
    // A fork waits for its turn only when it has been restored.
    if task.fork_point.is_none() {
        context.wait_for_turn(permit)?;
    }
    let log_directory = context.job.store.scratch()?;
    let has_prompt = task.prompt_at.is_some() || context.is_interactive();
    if has_prompt {
        // A prompt may stay open for hours, and other commands must not wait for it.
        permit.memory.lock().release();
    }
    if !has_prompt && context.elapsed() > context.global_timeout {
        // These cases have had no chance to run, so they have not failed.
        runner.has_skipped_task.store(true, Ordering::Relaxed);
        return Ok(());
    }
    let progress = context.job.progress.clone();
    let log =
        BranchLog::new(progress, &context.label, log_directory.path(), context.settings.verbose);
    let mode = script_mode(context, &task);
    // The machines' processes and Python all start at the same time, unless they are waiting already.
    if !context.settings.cold {
        context.start_spare_machines();
    }
    let script = runner.take_script(mode)?.attach(&log)?;
    let mut network = TestNetwork::new(context, &log, Some(permit))?;
    // A fork starts the spares for the next branch later, when they no longer compete with its restore.
    if task.fork_point.is_none() && runner.expects_forks(&task) {
        network.expects_forks = true;
        runner.start_spare_script()?;
    }
    if context.settings.capture {
        network.start_capture();
    }
    if mode == ScriptMode::Prompt {
        network.watchdog.clear_failure_and_timeouts();
    }

    let first_fork_point = task.fork_point.clone();
    let mut cursor = BranchCursor::new(runner, &network, &script, permit, task);
    let lint_steps: &[_] = if context.tree.has_cases() { &[] } else { &[SETUP_STEP] };
    let replay_up_to = first_fork_point.as_ref().map(|point| point.step);
    let script_end = cursor.restore().and_then(|()| {
        script.serve(&network, lint_steps, replay_up_to, &mut |obstacle| cursor.advance(obstacle))
    });
    let end = cursor.finish();
    let saved_files = script.saved_files_directory();
    let _script_directory = script.stop();

    let has_timed_out = context.elapsed() >= context.global_timeout;
    if !end.has_begun_step {
        // The cases of this fork have had no chance to run, so an interrupt or a timeout does not fail them.
        context.job.check_cancelled()?;
        if has_timed_out && !has_prompt {
            runner.has_skipped_task.store(true, Ordering::Relaxed);
            return network.stop();
        }
    }
    let script_end = match script_end {
        Err(error) if has_timed_out => Ok(ScriptEnd::Failed { error, line: None }),
        script_end => script_end,
    };
    if let Some(fork_point) = &first_fork_point {
        match &script_end {
            Ok(ScriptEnd::ReplayDiverged { depth, reason }) => {
                return retry_after_divergence(runner, end.task, fork_point, *depth, reason);
            }
            Err(error) | Ok(ScriptEnd::Failed { error, .. })
                if !end.was_running && !has_timed_out =>
            {
                return retry_without_snapshot(runner, end.task, fork_point, error);
            }
            _ => {}
        }
    }
    let failure = match script_end? {
        ScriptEnd::Failed { error, line } | ScriptEnd::LintFailed { error, line, .. } => {
            Some(examine_failure(&network, &end, error, line)?)
        }
        _ => None,
    };

    let stop_result = network.stop();
    let BranchEnd { task, mut output, .. } = end;
    if task.prompt_at.is_none() {
        let failure = failure.map(|failure| failure.with_fork_point(task.fork_point));
        output.report = reporting::report(&network);
        output
            .move_in_saved_files(context, &saved_files)
            .and_then(|()| runner.results.add(&task.runs, &output, failure))
            .map_err(|error| error.with_category(ErrorCategory::Host))?;
    }
    stop_result
}

/// Has Python look for mistakes in the steps of `runs` before any machine boots.
///
/// Returns `true` if there is no mistake. Otherwise the mistake has become the test's result.
pub(super) fn lint(runner: &CaseRunner<'_>, runs: &[CaseRun]) -> Result<bool> {
    let context = runner.context;
    let tree = &context.tree;
    let log_directory = context.job.store.scratch()?;
    let mut cases = vec![SETUP_CASE];
    cases.extend(runs.iter().filter(|run| run.attempt == 0).map(|run| run.case));
    let last_steps: Vec<_> = cases.iter().map(|&case| tree.cases[case].last_step).collect();

    let log =
        BranchLog::new(context.job.progress.clone(), &context.label, log_directory.path(), false);
    let script = IdleScript::start(context, ScriptMode::Check)?.attach(&log)?;
    let network = TestNetwork::new(context, &log, None)?;
    let script_end = script.serve(&network, &last_steps, None, &mut |_| Ok(Value::Null))?;
    script.stop();
    match script_end {
        ScriptEnd::LintFailed { error, line, position } => {
            let case = cases[position.min(cases.len() - 1)];
            let mut failure = StepFailure::new(tree, tree.cases[case].last_step, error, line);
            let last_step = tree.cases[case].last_step;
            failure.details.location =
                line.and_then(|line| context.locate_line(Some(case), last_step, line));
            if case != SETUP_CASE {
                failure.details.case = Some(tree.cases[case].name.clone());
            }
            let output = BranchOutput::new(log_directory.path(), reporting::report(&network));
            runner.results.add_lint_failure(runs, output, failure)?;
            Ok(false)
        }
        ScriptEnd::Failed { error, .. } => Err(error),
        _ => Ok(true),
    }
}

fn script_mode(context: &TestContext<'_>, task: &BranchTask) -> ScriptMode {
    if context.is_interactive() {
        ScriptMode::Prompt
    } else if context.settings.debug && (task.fork_point.is_none() || task.prompt_at.is_some()) {
        ScriptMode::Debug
    } else {
        ScriptMode::Run
    }
}

/// Records a failure in the store's history of failed tests, and adds to its message whatever in
/// the machines' logs may explain it. The machines must not have been stopped yet.
fn examine_failure(
    network: &TestNetwork<'_>,
    end: &BranchEnd,
    error: Error,
    line: Option<usize>,
) -> Result<StepFailure> {
    let context = network.context;
    if error.category == ErrorCategory::Host {
        context.job.abort(error.clone());
    }
    if end.task.prompt_at.is_none() {
        flakiness::record_failure(
            context,
            &end.task.runs,
            end.is_step_to_blame.then_some(end.step),
        )?;
    }
    if context.tree.has_cases() {
        // The complete message is shown only after all other cases have ended.
        network.log.show(&format!("failed: {}", abbreviate(&error.message)));
    }
    // An error in collecting the coverage counters or the hits of the script's breakpoints must not
    // prevent the report of this failure.
    if context.job.should_continue()
        && let Err(problem) = reporting::collect_measurements(network, end.step)
    {
        network.log.show(&format!("warning: {}", problem.message));
    }
    let message = diagnosis::diagnose(network, &error);
    let failure = StepFailure::new(&context.tree, end.step, Error { message, ..error }, line);
    Ok(if end.is_step_to_blame { failure } else { failure.blaming_only_the_case() })
}

/// Removes a snapshot that could not be restored, and queues the task again, to start from the
/// previous snapshot.
fn retry_without_snapshot(
    runner: &CaseRunner<'_>,
    task: BranchTask,
    fork_point: &ForkPoint,
    cause: &Error,
) -> Result<()> {
    let TestContext { job, tree, .. } = runner.context;
    job.check_cancelled()?;
    let step_name = tree.describe_step(fork_point.step);
    runner.context.show(&format!("the snapshot after {step_name} is dropped: {}", cause.message));
    Snapshot::revoke(job.store, &tree.steps[fork_point.step].keys.snapshot)?;
    if !fork_point.is_cached {
        // This run has taken the snapshot itself, so taking it again would not help.
        runner.mark_unreplayable(fork_point.step);
    }
    runner.queue.add(BranchTask { fork_point: fork_point.previous.clone(), ..task });
    Ok(())
}

/// Queues a task again after its replay has made other calls than the original run did. `depth` is
/// the position of the diverging step among the steps that lead to the fork point. The task will
/// start before the diverging step.
fn retry_after_divergence(
    runner: &CaseRunner<'_>,
    task: BranchTask,
    fork_point: &ForkPoint,
    depth: usize,
    reason: &str,
) -> Result<()> {
    let TestContext { job, tree, .. } = runner.context;
    let step = *tree.steps[fork_point.step].path.get(depth).unwrap_or(&fork_point.step);
    if runner.mark_unreplayable(step) {
        let step_name = tree.describe_step(step);
        let line = format!("each case runs {step_name} for itself: when it was replayed, {reason}");
        runner.context.show(&line);
    }
    Snapshot::revoke(job.store, &tree.steps[fork_point.step].keys.snapshot)?;
    runner.queue.add(task);
    Ok(())
}
