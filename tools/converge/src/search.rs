//! Runs the plan, and plans again around each fault, so that it hides no other and is found once.

use std::time::{Duration, Instant};

use store_core::{Error, Result};

use super::diagnosis::Diagnosis;
use super::goals::Goals;
use super::order::Order;
use super::plan::Plan;
use super::script::Action;
use super::walker::{Run, Subject};

/// How often a line that stays tells how far it is.
const NEWS: Duration = Duration::from_secs(10);

pub(super) struct Search<'a> {
    pub subject: &'a mut dyn Subject,
    pub actions: &'a [Action],
    /// With what failures have shown to be missing from it.
    pub order: Order,
    pub goals: Goals,
    pub outcome: Outcome,
    /// For each action, the first path that it has passed at the end of.
    pub passed: Vec<Option<Vec<usize>>>,
    /// Is given a line, and whether that is to stay on the screen.
    pub say: &'a dyn Fn(&str, bool),
    total: usize,
    told: Instant,
}

#[derive(Default)]
pub(super) struct Outcome {
    pub faults: Vec<Fault>,
    /// What was seen once, and not on a new machine.
    pub doubts: Vec<Fault>,
    /// The actions that pass in no order, and those that have to follow them.
    pub untested: Vec<usize>,
    /// Why the search has ended early.
    pub error: Option<Error>,
}

#[derive(Clone)]
pub(super) struct Fault {
    pub kind: Kind,
    pub action: usize,
    pub by: Option<usize>,
    /// For a failure, the actions after which it passes.
    pub needs: Vec<usize>,
    /// A failure is that of its last action. Otherwise `action` is asserted after it.
    pub path: Vec<usize>,
    pub run: Run,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub(super) enum Kind {
    Idempotence,
    Preservation,
    Failure,
}

impl<'a> Search<'a> {
    pub(super) fn new(
        subject: &'a mut dyn Subject,
        actions: &'a [Action],
        order: Order,
        goals: Goals,
        say: &'a dyn Fn(&str, bool),
    ) -> Self {
        let (outcome, passed, total) =
            (Outcome::default(), vec![None; actions.len()], goals.count());
        Self { subject, actions, order, goals, outcome, passed, say, total, told: Instant::now() }
    }

    pub(super) fn run(mut self, pairwise: bool) -> Outcome {
        let error = self.rounds(pairwise).err();
        Outcome { error, ..self.outcome }
    }

    fn rounds(&mut self, mut pairwise: bool) -> Result<()> {
        'plan: while self.goals.count() > 0 {
            for path in Plan::new(&self.order, &self.goals, pairwise).paths() {
                if !self.follow(&path)? {
                    continue 'plan;
                }
            }
            // What is left was hidden by a fault. Its own smallest state may not have that.
            let (order, outcome) = (&self.order, &self.outcome);
            self.goals.close_where(|action, by| outcome.hides(action, &order.shortest(action, by)));
            pairwise = true;
        }
        Ok(())
    }

    /// Says whether the plan still stands.
    fn follow(&mut self, path: &[usize]) -> Result<bool> {
        let path = &self.without_untested(path);
        for length in 1..=path.len() {
            let (path, last) = (&path[..length], path[length - 1]);
            let is_alone = self.goals.is_alone(&self.order, path);
            let mut asserted = self.goals.at(path);
            asserted.retain(|it| !self.outcome.hides(*it, path));
            if asserted.is_empty() && !is_alone {
                continue;
            }
            self.tell(&format!("running {}", self.actions[last].name));
            if !self.arrive(path)? {
                return Ok(false);
            }
            self.goals.alone[last] &= !is_alone;
            // What has changed nothing has undone nothing.
            let has_changed = self.subject.has_changed();
            for action in asserted {
                if self.goals.is_open(action, last) && (has_changed || action == last) {
                    let (name, after) = (&self.actions[action].name, &self.actions[last].name);
                    self.tell(&format!("asserting {name} after {after}"));
                    if !self.arrive(path)? {
                        return Ok(false);
                    }
                    let run = self.assert(action, path, false)?;
                    match (!run.holds())
                        .then(|| self.diagnose_change(action, path, run))
                        .transpose()?
                    {
                        Some(Diagnosis::Hidden) => continue,
                        Some(Diagnosis::Postponed) => return Ok(false),
                        _ => {}
                    }
                }
                self.goals.close(action, last);
            }
        }
        Ok(true)
    }

    /// Says whether no action has failed.
    fn arrive(&mut self, path: &[usize]) -> Result<bool> {
        let Some((at, run)) = self.reach(path)? else { return Ok(true) };
        self.diagnose_failure(&path[..=at], run).map(|()| false)
    }

    pub(super) fn reach(&mut self, path: &[usize]) -> Result<Option<(usize, Run)>> {
        let failure = self.subject.reach(path)?;
        for length in 1..=failure.as_ref().map_or(path.len(), |(at, _)| *at) {
            self.passed[path[length - 1]].get_or_insert_with(|| path[..length].to_vec());
        }
        Ok(failure)
    }

    /// At the end of `path`, which has been reached.
    pub(super) fn assert(&mut self, action: usize, path: &[usize], on_top: bool) -> Result<Run> {
        self.subject.assert(action, on_top, &|source| self.outcome.spoils(source, path))
    }

    fn without_untested(&self, path: &[usize]) -> Vec<usize> {
        path.iter().copied().filter(|it| !self.outcome.untested.contains(it)).collect()
    }

    pub(super) fn tell(&mut self, doing: &str) {
        let done = self.total - self.goals.count().min(self.total);
        let stays = self.told.elapsed() > NEWS;
        self.told = if stays { Instant::now() } else { self.told };
        (self.say)(&format!("{done} of {} checks done; {doing}", self.total), stays);
    }
}

impl Outcome {
    /// Whether an action is known not to be satisfied before the last action of a path.
    fn hides(&self, action: usize, path: &[usize]) -> bool {
        self.spoils(action, &path[..path.len() - 1])
    }

    fn spoils(&self, action: usize, path: &[usize]) -> bool {
        self.faults.iter().filter(|it| it.action == action).any(|fault| {
            match (fault.kind, fault.by) {
                (Kind::Preservation, Some(by)) => {
                    path.iter().skip_while(|it| **it != action).any(|it| *it == by)
                }
                (kind, _) => kind == Kind::Idempotence,
            }
        })
    }
}
