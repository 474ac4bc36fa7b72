//! Waits for the events of watches on any machines. Each event is given to one wait.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::{Answer, Call, Raised};
use crate::node::Node;
use crate::watches::{End, Watch};

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Any,
    All,
    Ordered,
}

/// One event that is waited for.
struct Wanted<'a> {
    node: &'a Arc<Node>,
    id: usize,
    /// How many others of the same watch come before it.
    skip: usize,
}

/// Its number, and its time.
type Sighting = Option<(usize, u64)>;

pub(super) fn answer(call: &Call<'_>) -> Answer {
    let (named, mode): (Vec<(String, usize)>, Mode) = (call.param("watches")?, call.param("mode")?);
    let all = named.iter().enumerate().map(|(at, it @ (machine, id))| {
        let (node, skip) =
            (call.node(machine)?, named[..at].iter().filter(|other| *other == it).count());
        let is_known = *id < node.log.watches.ledger().watches.len();
        is_known
            .then_some(Wanted { node, id: *id, skip })
            .ok_or_else(|| Raised::Machine(format!("{machine} has no watch {id}")))
    });
    let all = all.collect::<Answer<Vec<_>>>()?;
    let machine = match &all[..] {
        [] => return Err(Raised::Machine("there is no watch to wait for".into())),
        [only] => only.node.name(),
        _ => "",
    };
    let subject = all
        .iter()
        .map(|it| if machine.is_empty() { it.name() } else { it.with(|it| it.place.clone()) });
    let subject = subject.collect::<Vec<_>>().join([" or ", " and ", ", then "][mode as usize]);
    let (timeout, patience) = call.patience()?;
    call.step(machine, &subject, || {
        let settled = call.network.poll(patience, || {
            if all.len() > 1 && settle(&all, mode).is_some() {
                // An earlier event may still be on its way from another machine.
                all.iter().try_for_each(|it| call.network.flush_watches(it.node))?;
            }
            Ok(settle(&all, mode).and_then(|chosen| chosen.map(|it| take(&all, &it)).transpose()))
        })?;
        settled.unwrap_or_else(|| {
            let missing = all.iter().filter(|it| it.sighting().is_none()).map(Wanted::explain);
            let missing = missing.collect::<Vec<_>>().join("; nor at ");
            Err(Raised::Assertion(format!(
                "no event came within {:?} at {missing}",
                timeout.unwrap_or_default()
            )))
        })
    })
}

/// The positions in `all` and the numbers of the events that end the wait, once it is over.
fn settle(all: &[Wanted<'_>], mode: Mode) -> Option<Answer<Vec<(usize, usize)>>> {
    let ends: Vec<_> = all.iter().map(|it| it.with(|watch| watch.end)).collect();
    let seen: Vec<_> = all.iter().map(Wanted::sighting).collect();
    let mut hopeless =
        (0..all.len()).filter_map(|at| Some((at, ends[at].filter(|_| seen[at].is_none())?)));
    let never = |(at, end): (usize, End)| {
        let why = match end {
            End::Refused | End::Removed => "the watch has been removed",
            End::Spent => "the watch was for one hit",
            End::Off => "the machine has gone off, and the watch has ended with that",
        };
        Err(Raised::Assertion(format!("no further event can come at {}: {why}", all[at].name())))
    };
    let came =
        seen.iter().enumerate().filter_map(|(at, it)| it.map(|(number, time)| (time, at, number)));
    if mode == Mode::Any {
        let first = came.min().map(|(_, at, number)| Ok(vec![(at, number)]));
        return first
            .or_else(|| hopeless.clone().nth(all.len() - 1).and(hopeless.next()).map(never));
    }
    let is_early =
        |&(time, at, _): &(u64, usize, usize)| at > 0 && seen[at - 1].is_none_or(|it| it.1 > time);
    if let Some((_, at, _)) = came.clone().find(is_early).filter(|_| mode == Mode::Ordered) {
        let (early, late) = (all[at].name(), all[at - 1].name());
        return Some(Err(Raised::Assertion(format!(
            "the event at {early} came before one at {late}"
        ))));
    }
    let chosen: Vec<_> = came.map(|(_, at, number)| (at, number)).collect();
    if chosen.len() == all.len() { Some(Ok(chosen)) } else { hopeless.next().map(never) }
}

/// `None` if another thread's wait has been quicker.
fn take(all: &[Wanted<'_>], chosen: &[(usize, usize)]) -> Option<Value> {
    let events = chosen.iter().map(|&(at, number)| {
        all[at].with(|watch| {
            (watch.awaited == number).then_some(())?;
            watch.awaited += 1;
            let mut event = watch.event(number);
            event["position"] = at.into();
            Some(event)
        })
    });
    events.collect()
}

impl Wanted<'_> {
    fn with<T>(&self, look: impl FnOnce(&mut Watch) -> T) -> T {
        look(&mut self.node.log.watches.ledger().watches[self.id])
    }

    fn sighting(&self) -> Sighting {
        self.with(|watch| {
            Some(watch.awaited + self.skip).and_then(|at| Some((at, watch.events.get(at)?.time)))
        })
    }

    fn name(&self) -> String {
        self.with(|watch| format!("{} on {}", watch.place, self.node.name()))
    }

    fn explain(&self) -> String {
        let state = self.with(|watch| match (watch.count, watch.lost, watch.programs.is_empty()) {
            (0, 0, true) => format!("no process has passed that place in {}", watch.binary),
            (0, 0, false) => "its condition has never held".into(),
            (count, 0, _) => format!("earlier hits: {count}"),
            (count, lost, _) => format!("earlier hits: {count}; lost events: {lost}"),
        });
        format!("{} ({state})", self.name())
    }
}
