//! From something that has gone wrong once to a finding: seen again on a new machine, in the shortest
//! order that shows it.

use store_core::Result;

use super::search::{Fault, Kind, Search};
use super::walker::Run;

/// An action that fails so often, though never in a trial, fails by chance.
const DOUBTS: usize = 3;

enum Trial {
    Shows(Fault),
    Passes,
    /// The last action of this path has failed, before the trial got to its point.
    Stumbles(Vec<usize>, Run),
}

/// What has become of an assertion that has failed.
pub(super) enum Diagnosis {
    Settled,
    /// An earlier action of the path has undone it, and so hides what the last one does.
    Hidden,
    /// Another fault was in the way, and has changed the plan.
    Postponed,
}

impl Search<'_> {
    /// For an assertion that has failed at the end of `path`.
    pub(super) fn diagnose_change(
        &mut self,
        action: usize,
        path: &[usize],
        seen: Run,
    ) -> Result<Diagnosis> {
        let last = path[path.len() - 1];
        self.tell(&format!("confirming a finding about {}", self.actions[action].name));
        let shortest = Some(self.order.shortest(action, last)).filter(|it| it.len() < path.len());
        let shortest = shortest.unwrap_or_else(|| path.into());
        let kind = if action == last { Kind::Idempotence } else { Kind::Preservation };
        let by = (action != last).then_some(last);
        let seen = Fault { by, ..Fault::new(kind, action, path, seen) };
        let found =
            match self.confirm(&shortest, &seen, |it, path| it.try_asserting(action, path))? {
                Trial::Stumbles(path, run) => {
                    return self.diagnose_failure(&path, run).map(|()| Diagnosis::Postponed);
                }
                trial => trial.fault(),
            };
        let Some(fault) = found else {
            self.subject.distrust();
            self.outcome.doubts.push(seen);
            return Ok(Diagnosis::Settled);
        };
        match fault.by {
            Some(by) => self.goals.close(action, by),
            None => self.goals.close_where(|it, _| it == action),
        }
        let is_other = fault.by.is_some_and(|by| by != last);
        Ok(if self.record(fault) && is_other { Diagnosis::Hidden } else { Diagnosis::Settled })
    }

    /// For the last action of `path`. Afterwards the order leads around the failure, or nothing that
    /// needs the action is tested.
    pub(super) fn diagnose_failure(&mut self, path: &[usize], run: Run) -> Result<()> {
        let action = path[path.len() - 1];
        self.tell(&format!("confirming the failure of {}", self.actions[action].name));
        let alone = self.order.leading_to([action]);
        let seen = Fault::new(Kind::Failure, action, path, run);
        let found = match self.confirm(&alone, &seen, Self::try_running)? {
            Trial::Stumbles(path, run) => return self.diagnose_failure(&path, run),
            trial => trial.fault(),
        };
        let doubts =
            self.outcome.doubts.iter().filter(|it| (it.kind, it.action) == (Kind::Failure, action));
        let is_confirmed = found.is_some();
        let Some(mut fault) =
            found.or_else(|| (doubts.count() + 1 >= DOUBTS).then(|| seen.clone()))
        else {
            self.subject.distrust();
            self.outcome.doubts.push(seen);
            return Ok(());
        };
        fault.by = fault
            .path
            .iter()
            .copied()
            .rfind(|it| *it != action && !self.order.is_ancestor(*it, action));
        fault.by.take_if(|_| !is_confirmed);
        if is_confirmed && fault.by.is_none() {
            match self.find_needs(action) {
                Ok(needs) => fault.needs = needs,
                Err(error) => {
                    self.record(fault);
                    return Err(error);
                }
            }
        }
        let mut is_avoided = fault.by.is_some_and(|by| self.order.require(action, by));
        fault.needs.iter().for_each(|need| is_avoided |= self.order.require(*need, action));
        let Self { order, goals, outcome, .. } = self;
        if !is_avoided {
            let lost =
                (0..order.len()).filter(|it| *it == action || order.is_ancestor(action, *it));
            let lost = Vec::from_iter(lost.filter(|it| !outcome.untested.contains(it)));
            outcome.untested.extend(lost);
        }
        outcome.untested.iter().for_each(|it| goals.alone[*it] = false);
        goals.close_where(|it, by| {
            order.is_ancestor(by, it)
                || outcome.untested.contains(&it)
                || outcome.untested.contains(&by)
        });
        self.record(fault);
        Ok(())
    }

    /// Says whether it is new.
    fn record(&mut self, fault: Fault) -> bool {
        let key = |it: &Fault| (it.kind, it.action, it.by);
        let is_new = self.outcome.faults.iter().all(|it| key(it) != key(&fault));
        if is_new {
            let kind = format!("{:?}", fault.kind).to_lowercase();
            (self.say)(&format!("found: {kind} of {}", self.actions[fault.action].name), true);
            self.outcome.faults.push(fault);
        }
        is_new
    }

    /// The first step of `path` after which `action` does not hold.
    fn try_asserting(&mut self, action: usize, path: &[usize]) -> Result<Trial> {
        let starts = (1..=path.len()).map(|length| &path[..length]);
        for path in starts.filter(|it| it.contains(&action)) {
            if let Some((at, run)) = self.reach(path)? {
                return Ok(Trial::Stumbles(path[..=at].into(), run));
            }
            let (run, last) = (self.assert(action, path, false)?, path[path.len() - 1]);
            if run.holds() {
                continue;
            }
            // What changes something each time has not been undone, and only needed this state.
            let is_restless =
                last == action || run.status == 0 && !self.assert(action, path, true)?.holds();
            let (kind, by) = if is_restless {
                (Kind::Idempotence, None)
            } else {
                (Kind::Preservation, Some(last))
            };
            return Ok(Trial::Shows(Fault { by, ..Fault::new(kind, action, path, run) }));
        }
        Ok(Trial::Passes)
    }

    /// The failure of the last action of `path`.
    fn try_running(&mut self, path: &[usize]) -> Result<Trial> {
        Ok(match self.reach(path)? {
            Some((at, run)) if at + 1 == path.len() => {
                Trial::Shows(Fault::new(Kind::Failure, path[at], path, run))
            }
            Some((at, run)) => Trial::Stumbles(path[..=at].into(), run),
            None => Trial::Passes,
        })
    }

    /// Tries to see a fault again. If an error ends the run meanwhile, the fault stays unconfirmed.
    fn confirm(
        &mut self,
        shortest: &[usize],
        seen: &Fault,
        attempt: impl Fn(&mut Self, &[usize]) -> Result<Trial>,
    ) -> Result<Trial> {
        let trial = self.reproduce(shortest, &seen.path, attempt);
        if trial.is_err() {
            self.outcome.doubts.push(seen.clone());
        }
        trial
    }

    /// Tries the shortest path there is. Failing that, it tries the one that was `seen` to show the fault,
    /// and leaves out each action that it shows without.
    fn reproduce(
        &mut self,
        shortest: &[usize],
        seen: &[usize],
        attempt: impl Fn(&mut Self, &[usize]) -> Result<Trial>,
    ) -> Result<Trial> {
        let trial = |search: &mut Self, path: &[usize]| {
            search.subject.begin_trial();
            attempt(search, path).inspect(|_| search.subject.end_trial())
        };
        let mut fault = match trial(self, shortest)? {
            Trial::Passes if shortest != seen => match trial(self, seen)? {
                Trial::Shows(fault) => fault,
                _ => return Ok(Trial::Passes),
            },
            outcome => return Ok(outcome),
        };
        for spare in fault.path.clone().into_iter().rev().skip(1) {
            let is_needed = spare == fault.action
                || fault.path.iter().any(|it| self.order.is_ancestor(spare, *it));
            if !is_needed && fault.path.contains(&spare) {
                let shorter = Vec::from_iter(fault.path.iter().copied().filter(|it| *it != spare));
                fault = trial(self, &shorter)?.fault().unwrap_or(fault);
            }
        }
        Ok(Trial::Shows(fault))
    }

    /// For an action that fails after its ancestors alone: the further actions that make it pass.
    fn find_needs(&mut self, action: usize) -> Result<Vec<usize>> {
        let known = self.passed[action]
            .clone()
            .filter(|path| path.iter().all(|it| !self.order.is_ancestor(action, *it)));
        let Some(mut path) = known.map_or_else(|| self.run_late(action), |it| Ok(Some(it)))? else {
            return Ok(Vec::new());
        };
        let mut needs = Vec::new();
        // The shortest start of that path which is enough ends with one, and so on.
        path.retain(|it| *it != action && !self.order.is_ancestor(*it, action));
        while !path.is_empty() {
            let (mut fails, mut passes) = (None::<usize>, path.len());
            while fails.map_or(passes > 0, |fails| passes > fails + 1) {
                let length = fails.map_or(0, |fails| (fails + passes) / 2);
                let tried = self.order.leading_to(
                    path[..length].iter().chain(needs.iter().rev()).copied().chain([action]),
                );
                // With none, it is known to fail.
                match (length > 0 || !needs.is_empty()) && self.reach(&tried)?.is_none() {
                    true => passes = length,
                    false => fails = Some(length),
                }
            }
            path.truncate(passes);
            needs.extend(path.pop());
        }
        Ok(needs)
    }

    /// A path at whose end `action` passes, after all else that can be run.
    fn run_late(&mut self, action: usize) -> Result<Option<Vec<usize>>> {
        let mut others = self.order.leading_to(0..self.order.len());
        others.retain(|it| {
            *it != action
                && !self.order.is_ancestor(action, *it)
                && !self.outcome.untested.contains(it)
        });
        let mut path = Vec::new();
        loop {
            let before = path.len();
            for &next in &others {
                if !path.contains(&next)
                    && self.order.after(next).iter().all(|it| path.contains(it))
                {
                    path.push(next);
                    self.reach(&path)?.into_iter().for_each(|(at, _)| path.truncate(at));
                }
            }
            let is_ready = self.order.after(action).iter().all(|it| path.contains(it));
            let is_news = path.iter().any(|it| !self.order.is_ancestor(*it, action));
            if path.len() <= before || !is_ready || !is_news {
                return Ok(None);
            }
            let whole = [&path[..], &[action]].concat();
            if self.reach(&whole)?.is_none() {
                return Ok(Some(whole));
            }
        }
    }
}

impl Trial {
    fn fault(self) -> Option<Fault> {
        if let Self::Shows(fault) = self { Some(fault) } else { None }
    }
}

impl Fault {
    fn new(kind: Kind, action: usize, path: &[usize], run: Run) -> Self {
        Self { kind, action, by: None, needs: Vec::new(), path: path.into(), run }
    }
}
