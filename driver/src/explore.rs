//! Runs the tree of a test's steps, as branches that go side by side.
//!
//! A branch is one network and one script. It follows one way down the tree, and wherever its cases
//! part, it leaves a [`Task`] for each other way.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;

use store_builder::Verdict;
use store_core::{Error, Result};
use store_vmimage::Snapshot;

use crate::plan::ROOT;
use crate::results::Results;
use crate::rig::Rig;
use crate::{branch, held};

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
    queue: Mutex<Queue>,
    changed: Condvar,
    /// The steps that a replay does not get through.
    unreplayable: Mutex<HashSet<usize>>,
}

#[derive(Default)]
struct Queue {
    /// The last is taken first.
    tasks: Vec<Task>,
    running: usize,
    /// One of the host's, after which nothing more is started.
    error: Option<Error>,
}

/// Creates the test's output.
pub(crate) fn run(rig: &Rig<'_>) -> Result<Verdict> {
    let (queue, changed, unreplayable) = Default::default();
    let explorer = Explorer { rig, results: Results::new(rig), queue, changed, unreplayable };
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
            (0..workers).for_each(|_| drop(scope.spawn(|| explorer.work())));
            // Python is starting meanwhile.
            rig.manifests.iter().for_each(|manifest| rig.backends.of(manifest).warm_up(manifest));
        });
        match rig.job.check_wanted() {
            Ok(()) => explorer.take_error()?,
            Err(why) => explorer.results.cut_short(&goals, why)?,
        }
    }
    if rig.settings.debug {
        explorer.debug()?;
    }
    explorer.results.assemble(&rig.job.output("out")?)
}

impl Explorer<'_> {
    pub(crate) fn add(&self, task: Task) {
        held(&self.queue).tasks.push(task);
        self.changed.notify_one();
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
            if !(may_recall && (self.results.recall(case)? || self.recall_failure(case)?)) {
                goals.extend((0..repeat.unwrap_or(1)).map(|attempt| Goal { case, attempt }));
            }
        }
        Ok(goals)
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
            let from = self.find_fork(&path[..shared.min(path.len() - 1)])?;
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

    fn work(&self) {
        let mut queue = held(&self.queue);
        while queue.error.is_none() && queue.running + queue.tasks.len() > 0 {
            let Some(task) = queue.tasks.pop() else {
                queue = self.changed.wait(queue).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            queue.running += 1;
            drop(queue);
            let result = branch::run(self, task);
            queue = held(&self.queue);
            queue.running -= 1;
            queue.error = queue.error.take().or(result.err());
            self.changed.notify_all();
        }
    }

    /// Gives a prompt before the first step of a case that has failed.
    fn debug(&self) -> Result<()> {
        let Some((case, step, fork)) = self.results.first_failed_step() else { return Ok(()) };
        let path = &self.rig.plan.steps[step].path;
        let from =
            fork.map_or_else(|| self.find_fork(&path[..path.len() - 1]), |it| Ok(Some(it)))?;
        self.add(Task { from, goals: vec![Goal { case, attempt: 0 }], prompt_at: Some(step) });
        self.work();
        self.take_error()
    }

    fn take_error(&self) -> Result<()> {
        held(&self.queue).error.take().map_or(Ok(()), Err)
    }
}
