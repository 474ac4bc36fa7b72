//! Runs the tree of a test's cases, and creates the test's output.
//!
//! A test runs its Python setup script, `testScript`, and then its *cases*. A case is one scenario,
//! written as a list of *steps*, each of which is a piece of Python. Cases that begin with the same
//! steps share them, so the steps form a tree. `SETUP_CASE` is an implicit case that every test
//! has, and consists only of `testScript`.
//!
//! The tree is run as *branches*, several at a time. A branch is one network of machines and one
//! Python process, and follows one path down the tree. Where its cases go on with different steps,
//! the branch takes a snapshot, continues with one of those steps, and queues a [`BranchTask`] for
//! each other step.
//!
//! A snapshot holds the machines but not the Python process. A branch that starts from a snapshot
//! therefore *replays* the earlier steps: Python runs them again, and gets recorded answers to its
//! calls. Starting a branch from a snapshot is called *forking*, and that snapshot is the branch's
//! *fork point*.

mod branch;
mod cursor;
mod queue;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use parking_lot::Mutex;
use store_builder::Verdict;
use store_core::Result;

use self::queue::TaskQueue;
use crate::case_tree::SETUP_CASE;
use crate::context::TestContext;
use crate::deadline::timeout_error;
use crate::flakiness;
use crate::protocol::ScriptMode;
use crate::results::ResultCollector;
use crate::script::IdleScript;
use crate::tasks::{BranchTask, CaseRun, ForkPoint, needs_several_branches};

/// Runs the selected cases that have no cached result, and creates the test's output.
pub(crate) fn run(context: &TestContext<'_>) -> Result<Verdict> {
    let mut runner = CaseRunner {
        context,
        results: ResultCollector::new(context),
        queue: TaskQueue::default(),
        unreplayable_steps: Mutex::default(),
        has_skipped_task: AtomicBool::new(false),
        spare_script: Mutex::default(),
        runs_one_case: false,
    };
    let runs = runner.pending_runs()?;
    runner.runs_one_case = runs.iter().filter(|run| run.case != SETUP_CASE).count() == 1;
    // The script of a test without cases is checked for mistakes (linted) by its only branch, which
    // saves starting Python twice.
    if !runs.is_empty() && (!context.tree.has_cases() || branch::lint(&runner, &runs)?) {
        runner.run_branches(&runs)?;
    }
    if context.settings.debug && context.job.should_continue() {
        runner.debug_first_failure()?;
    }
    if let Err(reason) = context.job.check_cancelled() {
        runner.results.skip_unfinished(&runs, reason);
    } else if runner.has_skipped_task.load(Ordering::Relaxed) {
        runner
            .results
            .skip_unfinished(&runs, timeout_error("globalTimeout", context.global_timeout));
    }
    runner.results.assemble(&context.job.output("out")?)
}

/// Schedules the branches of one test.
struct CaseRunner<'a> {
    context: &'a TestContext<'a>,
    results: ResultCollector<'a>,
    queue: TaskQueue<BranchTask>,
    /// The steps that cannot be replayed. No branch can start from a snapshot at or after such a
    /// step.
    unreplayable_steps: Mutex<HashSet<usize>>,
    /// Whether a task was dropped because the test's option `globalTimeout` had passed before it
    /// could start.
    has_skipped_task: AtomicBool,
    /// A Python process that has been started ahead of need, for the next branch.
    spare_script: Mutex<Option<IdleScript>>,
    /// Whether all cases but one are cached or not selected.
    runs_one_case: bool,
}

impl CaseRunner<'_> {
    /// Loads the cached results of the selected cases, and returns the runs that are needed for the
    /// selected cases which have none. A case has one run, or several with `--repeat`.
    fn pending_runs(&self) -> Result<Vec<CaseRun>> {
        let context = self.context;
        let tree = &context.tree;
        let mut runs = Vec::new();
        for case in 0..tree.cases.len() {
            let is_selected = case == SETUP_CASE
                || (!context.is_interactive() && context.is_case_selected(&tree.cases[case].name));
            if !is_selected {
                continue;
            }
            // `--repeat` repeats the cases, but not the setup that they share.
            let is_shared_setup = case == SETUP_CASE && tree.has_cases();
            let repeat = if is_shared_setup { None } else { context.settings.repeat };
            let may_use_cache = tree.has_cases() && context.may_use_cache() && repeat.is_none();
            if may_use_cache && self.load_cached_result(case)? {
                continue;
            }
            runs.extend((0..repeat.unwrap_or(1)).map(|attempt| CaseRun { case, attempt }));
        }
        Ok(runs)
    }

    /// Takes an earlier result as the result of a case, and returns whether there was a usable
    /// result. A case that has failed recently is *flaky*, and its cached pass is not used.
    fn load_cached_result(&self, case: usize) -> Result<bool> {
        let is_flaky = flakiness::passes_since_failure(self.context, case)?.is_some();
        if !is_flaky && self.results.load_cached_pass(case)? {
            return Ok(true);
        }
        // `--debug` opens its prompt without waiting for the step to fail again.
        Ok(self.context.settings.debug && self.results.load_cached_failure(case))
    }

    /// Runs branches until all of `runs` have ended.
    fn run_branches(&self, runs: &[CaseRun]) -> Result<()> {
        let context = self.context;
        let settings = context.settings;
        // The extra worker restores the next fork while the others run theirs.
        let worker_count =
            if settings.debug { 1 } else { runs.len().min(settings.jobs.saturating_add(1)) };
        let case_count = runs.iter().filter(|run| run.case != SETUP_CASE).count();
        if !context.backends.supports_snapshots() && case_count > 1 {
            context.show("a container cannot fork, so each case runs the shared steps for itself");
        }
        self.queue_first_tasks(runs)?;
        thread::scope(|scope| {
            for _ in 0..worker_count {
                scope.spawn(|| self.work());
            }
        });
        Ok(())
    }

    /// Finds the latest usable snapshot for each run, and queues one task for each such snapshot.
    fn queue_first_tasks(&self, runs: &[CaseRun]) -> Result<()> {
        let context = self.context;
        let mut tasks: BTreeMap<_, BranchTask> = BTreeMap::new();
        for &run in runs {
            let steps = context.tree.steps_of(run.case);
            // The last step of a case always runs.
            let mut restorable =
                flakiness::restorable_steps(context, run.case)?.min(steps.len() - 1);
            if context.settings.repeat.is_some() {
                // The repeated runs of a case share only `testScript`.
                restorable = restorable.min(1);
            }
            let fork_point = self.find_cached_fork_point(&steps[..restorable])?;
            // The repeated runs of a test without cases share nothing, so each needs its own task.
            let separate_attempt = if context.tree.has_cases() { 0 } else { run.attempt };
            let fork_step = fork_point.as_ref().map(|fork_point| fork_point.step);
            let task = tasks
                .entry((fork_step, separate_attempt))
                .or_insert(BranchTask { fork_point, ..BranchTask::default() });
            task.runs.push(run);
        }
        // The queue hands out the task that was added last.
        for task in tasks.into_values().rev() {
            self.queue.add(task);
        }
        Ok(())
    }

    /// Returns the latest snapshot that an earlier invocation of `store` has taken after any of
    /// `steps`.
    fn find_cached_fork_point(&self, steps: &[usize]) -> Result<Option<Arc<ForkPoint>>> {
        if !self.context.may_use_cache() {
            return Ok(None);
        }
        let mut latest = None;
        for &step in steps {
            let key = self.context.tree.steps[step].keys.snapshot;
            if let Some(snapshot) = self.context.find_snapshot(&key)? {
                latest =
                    Some(Arc::new(ForkPoint { step, snapshot, is_cached: true, previous: latest }));
            }
        }
        Ok(latest)
    }

    /// Runs tasks until none is left. A step that fails is not an error here. An error in a branch
    /// is a fault of the host, and ends all branches.
    fn work(&self) {
        self.queue.work(
            |task, start_guard| branch::run(self, task, start_guard),
            |error| self.context.job.abort(error),
        );
    }

    /// Returns whether another branch is going to start after the branch that has `task`.
    fn expects_forks(&self, task: &BranchTask) -> bool {
        !self.queue.is_empty() || needs_several_branches(&self.context.tree, &task.runs)
    }

    /// Starts a Python process for the next branch, unless one is waiting already.
    fn start_spare_script(&self) -> Result<()> {
        let mut spare = self.spare_script.lock();
        if spare.is_none() {
            *spare = Some(IdleScript::start(self.context, ScriptMode::Run)?);
        }
        Ok(())
    }

    /// Returns a Python process for a new branch, which is the spare process if that is suitable.
    fn take_script(&self, mode: ScriptMode) -> Result<IdleScript> {
        let spare = self.spare_script.lock().take_if(|_| mode == ScriptMode::Run);
        spare.map_or_else(|| IdleScript::start(self.context, mode), Ok)
    }

    /// If a step of a case has failed, opens a prompt in the state before that step.
    fn debug_first_failure(&self) -> Result<()> {
        let Some((case, failure)) = self.results.first_failed_case() else { return Ok(()) };
        let mut fork_point = failure.fork_point;
        if fork_point.is_none() {
            let steps = &self.context.tree.steps[failure.step].path;
            fork_point = self.find_cached_fork_point(&steps[..steps.len() - 1])?;
        }
        let runs = vec![CaseRun { case, attempt: 0 }];
        self.queue.add(BranchTask { fork_point, runs, prompt_at: Some(failure.step) });
        self.work();
        Ok(())
    }

    /// Records that a step cannot be replayed. Returns `false` if that was already known.
    fn mark_unreplayable(&self, step: usize) -> bool {
        self.unreplayable_steps.lock().insert(step)
    }

    /// Whether a branch could start from a snapshot that is taken after `step`.
    fn can_fork_after(&self, step: usize) -> bool {
        let unreplayable = self.unreplayable_steps.lock();
        self.context.backends.supports_snapshots()
            && self.context.tree.steps[step].path.iter().all(|step| !unreplayable.contains(step))
    }
}
