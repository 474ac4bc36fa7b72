//! What a branch does between two steps: it concludes cases, takes a snapshot, and forks.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use store_core::Result;
use store_vmimage::Draft;

use crate::explore::{Explorer, Fork, Goal, Task};
use crate::flakiness;
use crate::network::{Frozen, Network, timed_out};
use crate::plan::{Plan, ROOT};
use crate::results::{Failed, Inherited, Trace};
use crate::script::Script;
use crate::timeline::History;

const INHERITED: &str = "inherited";
/// A line names so many of the cases that it is for.
const NAMES_SHOWN: usize = 3;

pub(super) struct Walk<'a> {
    explorer: &'a Explorer<'a>,
    plan: &'a Plan,
    network: &'a Network<'a>,
    script: &'a Script,
    /// With the latest snapshot, and the goals that are still this branch's own.
    task: Task,
    /// The one that runs, or that has been restored.
    step: usize,
    frozen: Option<Frozen>,
    /// It is past its restore.
    is_running: bool,
    /// `step` has run to its end without a failure.
    has_step_passed: bool,
    /// From when on its work would have to be done again.
    unsaved: Instant,
    inherited: Inherited,
    resumed: Option<String>,
}

/// Where a branch has stopped.
pub(super) struct Stop {
    /// The goals that were still this branch's own, and the latest snapshot.
    pub task: Task,
    pub step: usize,
    /// The branch got past its restore.
    pub is_running: bool,
    /// If the branch has failed, then `step` has. Otherwise only its cases have: they ran out of time
    /// before the step began or within their own timeout, or a machine was off at their end.
    pub is_step_to_blame: bool,
    pub trace: Trace,
}

impl<'a> Walk<'a> {
    pub(super) fn new(
        explorer: &'a Explorer<'a>,
        network: &'a Network<'a>,
        script: &'a Script,
        task: Task,
    ) -> Self {
        let plan = &explorer.rig.plan;
        let forks = std::iter::successors(task.from.as_ref(), |fork| fork.before.as_ref());
        let resumed = forks.filter(|it| it.is_old).map(|it| plan.describe(it.step)).next();
        let walk = Self {
            explorer,
            plan,
            network,
            script,
            step: task.from.as_ref().map_or(ROOT, |fork| fork.step),
            is_running: task.from.is_none(),
            has_step_passed: false,
            task,
            frozen: None,
            unsaved: Instant::now(),
            inherited: Inherited::new(),
            resumed,
        };
        if !walk.is_running || !plan.has_cases() {
            walk.set_label();
        }
        if let (false, attempt @ 1..) = (plan.has_cases(), walk.task.goals[0].attempt) {
            network.switch.shuffle(attempt.into());
        }
        walk
    }

    pub(super) fn restore(&mut self) -> Result<()> {
        let Some(fork) = &self.task.from else { return Ok(()) };
        self.network.check()?;
        let (snapshot, step) = (&fork.snapshot, self.plan.describe(fork.step));
        let verb = if fork.is_old { "resuming from the snapshot" } else { "forked" };
        self.network.log.show(&format!("{verb} after {step}"));
        self.script.restore_journal(snapshot, self.depth())?;
        self.inherited = snapshot.read(INHERITED)?;
        self.frozen = Some(self.network.restore(snapshot)?);
        Ok(())
    }

    /// Answers the script, which has run a step or replayed all so far.
    pub(super) fn next(&mut self, obstacle: Option<String>) -> Result<Value> {
        let goes_on = match self.frozen.take() {
            Some(frozen) => {
                self.network.revive(frozen)?;
                (self.is_running, self.unsaved) = (true, Instant::now());
                true
            }
            None => self.end_step(obstacle)?,
        };
        if !goes_on {
            return Ok(Value::Null);
        }
        self.fork();
        let text = &self.plan.steps[self.step].text;
        if self.task.prompt_at == Some(self.step) {
            self.network.forgive();
            self.network.log.show(&self.explorer.results.explain(self.task.goals[0].case));
            let prompt = format!("This is the state before {}.", self.plan.describe(self.step));
            return Ok(json!({ "text": text, "prompt": prompt }));
        }
        self.network.set_timeout(self.timeout());
        Ok(json!({ "text": text }))
    }

    pub(super) fn end(self) -> Stop {
        let elapsed = self.network.timeline.elapsed();
        let is_late = self.step != ROOT && self.timeout().is_some_and(|limit| elapsed > limit);
        Stop {
            trace: self.trace(),
            step: self.step,
            is_running: self.is_running,
            is_step_to_blame: self.is_running && !self.has_step_passed && !is_late,
            task: self.task,
        }
    }

    /// Returns the longest timeout of this branch's cases, or `None` if one of them has no timeout.
    fn timeout(&self) -> Option<Duration> {
        let timeouts = self.task.goals.iter().map(|goal| self.plan.cases[goal.case].timeout);
        timeouts.collect::<Option<Vec<_>>>()?.into_iter().max()
    }

    /// Says whether any goal has a further step. If none has, they are concluded once the machines
    /// have stopped.
    fn end_step(&mut self, obstacle: Option<String>) -> Result<bool> {
        let (network, is_prompt) = (self.network, self.task.prompt_at.is_some());
        network.end_step(self.step)?;
        self.has_step_passed = true;
        if !is_prompt {
            flakiness::record_pass(self.explorer.rig, &self.plan.step_part(self.step))?;
        }
        if !self.plan.has_cases() {
            self.explorer.rig.settings.forks.iter().try_for_each(|_| self.save_for_clients())?;
            return Ok(false);
        }
        let mut elapsed = network.timeline.elapsed();
        network.set_timeout(None);
        self.script.flush();
        self.explorer.results.note_pass(self.step);
        if !is_prompt {
            self.drop_late(elapsed)?;
        }
        let ends_here = |goal: &mut Goal| self.plan.cases[goal.case].last == self.step;
        let goes_on = !self.task.goals.iter_mut().all(ends_here);
        if goes_on {
            let ended: Vec<_> = self.task.goals.extract_if(.., ends_here).collect();
            self.conclude(&ended)?;
        }
        if goes_on && self.step == ROOT {
            // A case's result has only what the case has done.
            self.inherited = self.trace().copy(self.explorer.rig, &self.script.saved())?.1;
            network.clear_logs()?;
            network.timeline.go_on_from(History::default());
            elapsed = Duration::ZERO;
        }
        match obstacle {
            Some(why)
                if goes_on
                    && self.is_fork()
                    && network.rig.backends.can_save()
                    && self.explorer.give_up_replaying(self.step) =>
            {
                let step = self.plan.describe(self.step);
                network.log.show(&format!("each case runs {step} for itself: at its end, {why}"));
            }
            None if (goes_on || self.step != ROOT) && self.wants_snapshot(goes_on) => {
                network.timeline.set_elapsed(elapsed);
                if let Err(error) = self.save() {
                    let step = self.plan.describe(self.step);
                    network
                        .log
                        .show(&format!("no snapshot is kept after {step}: {}", error.message));
                }
            }
            _ => {}
        }
        network.timeline.set_elapsed(elapsed);
        Ok(goes_on)
    }

    /// A step that cases share may take as long as the most patient of them allows.
    fn drop_late(&mut self, elapsed: Duration) -> Result<()> {
        let timeout = |goal: &Goal| self.plan.cases[goal.case].timeout.filter(|it| *it < elapsed);
        for goal in self.task.goals.clone().iter().filter(|_| self.step != ROOT) {
            let Some(timeout) = timeout(goal) else { continue };
            self.task.goals.retain(|other| other != goal);
            let failed = Failed::new(self.plan, self.step, timed_out("timeout", timeout), None);
            self.conclude_with(&[*goal], Some(failed.alone()))?;
        }
        Ok(())
    }

    /// For cases whose last step others go on from.
    fn conclude(&self, goals: &[Goal]) -> Result<()> {
        let halt = self.network.nodes.iter().find_map(|node| node.check_running().err());
        let halt = halt.filter(|_| self.step != ROOT);
        self.conclude_with(
            goals,
            halt.map(|it| Failed::new(self.plan, self.step, it, None).alone()),
        )
    }

    fn conclude_with(&self, goals: &[Goal], failed: Option<Failed>) -> Result<()> {
        if goals.is_empty() {
            return Ok(());
        }
        if failed.is_some() {
            self.explorer.results.record_failure(goals, None)?;
        }
        self.network.switch.flush_capture();
        let (trace, _) = self.trace().copy(self.explorer.rig, &self.script.saved())?;
        self.explorer.results.conclude(goals, &trace, failed)
    }

    fn trace(&self) -> Trace {
        let mut trace = Trace::new(&self.network.log.folder, self.network);
        (trace.inherited, trace.resumed) = (self.inherited.clone(), self.resumed.clone());
        trace
    }

    /// The goals by the way that they take from here.
    fn ways(&self) -> BTreeMap<(u32, usize), Vec<Goal>> {
        let mut ways: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for &goal in &self.task.goals {
            if let Some(next) = self.plan.next(goal.case, self.step) {
                ways.entry((goal.attempt, next)).or_default().push(goal);
            }
        }
        ways
    }

    fn is_fork(&self) -> bool {
        self.ways().len() > 1
    }

    fn wants_snapshot(&self, goes_on: bool) -> bool {
        let is_for_now = self.is_fork() || goes_on && self.explorer.rig.settings.debug;
        // Cases that do not run today may part here too.
        let is_for_later = || {
            self.plan.steps[self.step].children > 1
                || self.unsaved.elapsed() > self.network.cost_of_snapshot()
        };
        self.explorer.can_replay(self.step) && (is_for_now || self.is_kept() && is_for_later())
    }

    /// Whether later runs could find a snapshot of this step.
    fn is_kept(&self) -> bool {
        let rig = self.explorer.rig;
        rig.is_cached() && (rig.settings.repeat.is_none() || self.step == ROOT)
    }

    fn save(&mut self) -> Result<()> {
        let draft = Draft::new(self.explorer.rig.job.store)?;
        self.script.save_journal(&draft, self.depth())?;
        draft.add(INHERITED, &self.inherited)?;
        self.network.save(&draft)?;
        let key = self.is_kept().then_some(&self.plan.steps[self.step].keys.state);
        let snapshot = self.explorer.rig.keep_snapshot(draft, "step", key)?;
        self.network.build_on(&snapshot);
        let (step, before) = (self.step, self.task.from.take());
        self.task.from = Some(Arc::new(Fork { step, snapshot, is_old: false, before }));
        self.unsaved = Instant::now();
        Ok(())
    }

    fn save_for_clients(&self) -> Result<()> {
        let (rig, network) = (self.explorer.rig, self.network);
        if !rig.backends.can_save() {
            return Ok(());
        }
        self.script.flush();
        network.clear_logs()?;
        network.timeline.go_on_from(History::default());
        let (draft, key) = (Draft::new(rig.job.store)?, crate::forks::key(rig));
        if let Err(error) = network.save(&draft) {
            let why = error.message;
            network.log.show(&format!("no snapshot is kept, so each fork runs testScript: {why}"));
            return network.check();
        }
        let _ =
            rig.prepared.set(rig.keep_snapshot(draft, "step", rig.is_cached().then_some(&key))?);
        Ok(())
    }

    /// Takes the first way on, and leaves the others to branches of their own.
    fn fork(&mut self) {
        let mut ways = self.ways();
        let ((attempt, next), own) = ways.pop_first().expect("a goal has a further step");
        for goals in ways.into_values().rev() {
            self.explorer.add(Task { from: self.task.from.clone(), goals, prompt_at: None });
        }
        if self.step == ROOT && attempt > 0 {
            self.network.switch.shuffle(attempt.into());
        }
        (self.step, self.task.goals) = (next, own);
        self.has_step_passed = false;
        self.set_label();
    }

    fn set_label(&self) {
        let (rig, goals) = (self.explorer.rig, &self.task.goals);
        let mut cases: Vec<_> = goals.iter().map(|it| it.case).filter(|it| *it != ROOT).collect();
        cases.dedup();
        let names = cases.iter().take(NAMES_SHOWN).map(|&case| &*self.plan.cases[case].name);
        let mut label = rig.label.clone();
        if !cases.is_empty() {
            label += &format!("/{}", names.collect::<Vec<_>>().join(","));
        }
        if cases.len() > NAMES_SHOWN {
            label += &format!(",+{}", cases.len() - NAMES_SHOWN);
        }
        if rig.settings.repeat.is_some() && goals.iter().all(|it| it.attempt == goals[0].attempt) {
            label += &format!("#{}", goals[0].attempt + 1);
        }
        self.network.log.set_label(label);
    }

    /// How many steps have run.
    fn depth(&self) -> usize {
        self.plan.steps[self.step].path.len()
    }
}
