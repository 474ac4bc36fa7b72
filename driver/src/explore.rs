//! Runs the tree of a test's steps, as branches that go side by side.
//!
//! A branch is one network and one script. It follows one way down the tree, and wherever its cases
//! part, it leaves a [`Task`] for each other way.

mod queue;

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use store_builder::Verdict;
use store_core::Result;
use store_vmimage::Snapshot;

use self::queue::Queue;
use crate::network::timed_out;
use crate::plan::ROOT;
use crate::results::Results;
use crate::rig::Rig;
use crate::{branch, flakiness, held};

/// One run of one case.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Goal {
    pub case: usize,
    /// From 0, for `--repeat`.
    pub attempt: u32,
}

/// A snapshot after a step.
pub(crate) struct Fork {
    pub step: usize,
    pub snapshot: Snapshot,
    /// An earlier run has made it.
    pub is_old: bool,
    /// Where to start if this one cannot be used.
    pub before: Option<Arc<Fork>>,
}

#[derive(Default)]
pub(crate) struct Task {
    /// `None` to start from nothing.
    pub from: Option<Arc<Fork>>,
    /// Each has steps after that.
    pub goals: Vec<Goal>,
    /// Give a prompt in the place of this step, and report nothing.
    pub prompt_at: Option<usize>,
}

pub(crate) struct Explorer<'a> {
    pub rig: &'a Rig<'a>,
    pub results: Results<'a>,
    queue: Queue<Task>,
    /// The steps that a replay does not get through.
    unreplayable: Mutex<HashSet<usize>>,
    /// Some task was dropped, because `globalTimeout` had passed before it could start.
    has_late_task: AtomicBool,
}

/// Creates the test's output.
pub(crate) fn run(rig: &Rig<'_>) -> Result<Verdict> {
    let explorer = Explorer {
        rig,
        results: Results::new(rig),
        queue: Queue::default(),
        unreplayable: Mutex::default(),
        has_late_task: AtomicBool::new(false),
    };
    let goals = explorer.goals()?;
    if !goals.is_empty() && (!rig.plan.has_cases() || branch::check(&explorer, &goals)?) {
        let workers = if rig.settings.debug { 1 } else { rig.settings.jobs.clamp(1, goals.len()) };
        if !rig.backends.can_save() && goals.iter().filter(|it| it.case != ROOT).count() > 1 {
            rig.note(
                "a container cannot fork, so each case runs the steps that it shares for itself",
            );
        }
        explorer.start(&goals)?;
        thread::scope(|scope| {
            for _ in 0..workers {
                scope.spawn(|| explorer.work());
            }
            // Python is starting meanwhile.
            rig.manifests.iter().for_each(|manifest| rig.backends.of(manifest).warm_up(manifest));
        });
    }
    if rig.settings.debug && rig.job.is_wanted() {
        explorer.debug()?;
    }
    if let Err(why) = rig.job.check_wanted() {
        explorer.results.cut_short(&goals, why);
    } else if explorer.has_late_task.load(Ordering::Relaxed) {
        explorer.results.cut_short(&goals, timed_out("globalTimeout", rig.limit));
    }
    explorer.results.assemble(&rig.job.output("out")?)
}

impl Explorer<'_> {
    pub(crate) fn add(&self, task: Task) {
        self.queue.add(task);
    }

    pub(crate) fn note_late_task(&self) {
        self.has_late_task.store(true, Ordering::Relaxed);
    }

    /// Says whether that is news.
    pub(crate) fn give_up_replaying(&self, step: usize) -> bool {
        held(&self.unreplayable).insert(step)
    }

    pub(crate) fn can_replay(&self, step: usize) -> bool {
        let unreplayable = held(&self.unreplayable);
        self.rig.backends.can_save()
            && self.rig.plan.steps[step].path.iter().all(|step| !unreplayable.contains(step))
    }

    /// What is selected, and has no result yet.
    fn goals(&self) -> Result<Vec<Goal>> {
        let Rig { plan, settings, .. } = self.rig;
        let mut goals = Vec::new();
        for (case, it) in plan.cases.iter().enumerate() {
            let is_setup = case == ROOT && plan.has_cases();
            if case != ROOT && (self.rig.is_prompt() || !self.rig.is_chosen(&it.name)) {
                continue;
            }
            let repeat = settings.repeat.filter(|_| !is_setup);
            let may_recall = plan.has_cases() && self.rig.may_resume() && repeat.is_none();
            if !(may_recall && (self.recall_pass(case)? || self.recall_failure(case)?)) {
                goals.extend((0..repeat.unwrap_or(1)).map(|attempt| Goal { case, attempt }));
            }
        }
        Ok(goals)
    }

    /// Takes an earlier pass for the case's result, unless the case has failed since.
    fn recall_pass(&self, case: usize) -> Result<bool> {
        Ok(flakiness::passes_since_failure(self.rig, case)?.is_none()
            && self.results.recall(case)?)
    }

    /// `--debug` need not wait for a step to fail again.
    fn recall_failure(&self, case: usize) -> Result<bool> {
        Ok(self.rig.settings.debug && self.results.recall_failure(case)?)
    }

    /// One task for each snapshot that is the nearest to some goal.
    fn start(&self, goals: &[Goal]) -> Result<()> {
        let mut tasks: BTreeMap<_, Task> = BTreeMap::new();
        for &goal in goals {
            let path = self.rig.plan.path_of(goal.case);
            // Each run of a case has all its steps to itself.
            let shared = if self.rig.settings.repeat.is_some() { 1 } else { usize::MAX };
            let resumable = flakiness::resumable_steps(self.rig, goal.case)?;
            let from = self.find_fork(&path[..shared.min(resumable).min(path.len() - 1)])?;
            let own = if self.rig.plan.has_cases() { 0 } else { goal.attempt };
            let task = tasks.entry((from.as_ref().map(|it| it.step), own));
            task.or_insert(Task { from, ..Task::default() }).goals.push(goal);
        }
        tasks.into_values().rev().for_each(|task| self.add(task));
        Ok(())
    }

    /// The latest snapshot after any of these steps.
    fn find_fork(&self, path: &[usize]) -> Result<Option<Arc<Fork>>> {
        let mut before = None;
        for &step in path.iter().filter(|_| self.rig.may_resume()) {
            let key = self.rig.plan.steps[step].keys.state;
            if let Some(snapshot) = self.rig.find_snapshot(&key)? {
                before = Some(Arc::new(Fork { step, snapshot, is_old: true, before }));
            }
        }
        Ok(before)
    }

    /// Runs tasks until none is left. An error in one branch is no verdict on the test, and ends them all.
    fn work(&self) {
        self.queue.work(|task| branch::run(self, task), |error| self.rig.job.abort(error));
    }

    /// Gives a prompt before the first step of a case that has failed.
    fn debug(&self) -> Result<()> {
        let Some((case, step, fork)) = self.results.first_failed_step() else { return Ok(()) };
        let path = &self.rig.plan.steps[step].path;
        let from =
            fork.map_or_else(|| self.find_fork(&path[..path.len() - 1]), |it| Ok(Some(it)))?;
        self.add(Task { from, goals: vec![Goal { case, attempt: 0 }], prompt_at: Some(step) });
        self.work();
        Ok(())
    }
}
