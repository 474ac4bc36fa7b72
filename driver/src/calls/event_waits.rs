//! The script's call `wait_for_events`, which waits for the events of one or more watches.
//!
//! A *watch* is a breakpoint on a function or a source line (its *place*) in a program on a
//! machine. A watch may have a condition. Each time that a process gets there while the condition
//! holds is a *hit*, and an *event* is the record of one hit.
//! The watches of one wait may be on different machines. Each event is returned by only one
//! wait.

use std::time::Duration;

use serde_json::Value;
use store_core::Result;

use super::{CallContext, CallError, CallResult};
use crate::network::{TestNetwork, measurements};
use crate::node::NetworkNode;
use crate::protocol::call::EventWaitMode;
use crate::watches::{TrackedWatch, WatchEnd};

/// Waits until `watches`, each a machine's name and a watch's ID, have the events that `mode` asks
/// for.
pub(super) fn wait_for_events(
    context: &CallContext<'_>,
    watches: &[(String, usize)],
    mode: EventWaitMode,
    timeout: Option<Duration>,
) -> CallResult {
    let mut awaited = Vec::new();
    for (position, watch @ (machine, id)) in watches.iter().enumerate() {
        let node = context.node(machine)?;
        if *id >= node.log.watches.table().watches.len() {
            return Err(CallError::Machine(format!("{machine} has no watch {id}")));
        }
        let events_to_skip = watches[..position].iter().filter(|earlier| *earlier == watch).count();
        awaited.push(AwaitedEvent { node, watch_id: *id, events_to_skip });
    }
    let (machine, subject) = match &awaited[..] {
        [] => return Err(CallError::Machine("there is no watch to wait for".into())),
        [only] => (only.node.name(), only.with_watch(|watch| watch.place.clone())),
        several => {
            let separator = match mode {
                EventWaitMode::Any => " or ",
                EventWaitMode::All => " and ",
                EventWaitMode::Ordered => ", then ",
            };
            ("", several.iter().map(AwaitedEvent::name).collect::<Vec<_>>().join(separator))
        }
    };
    let deadline = context.deadline(timeout);
    context.record(machine, &subject, || {
        let network = context.network;
        let answer =
            network.watchdog.wait_for_change(deadline, || try_answer(network, &awaited, mode))?;
        answer.unwrap_or_else(|| Err(timeout_error(&awaited, timeout.unwrap_or_default())))
    })
}

/// Returns the call's result, or `None` if the wait has to go on.
fn try_answer(
    network: &TestNetwork<'_>,
    awaited: &[AwaitedEvent<'_>],
    mode: EventWaitMode,
) -> Result<Option<CallResult>> {
    let decide_now = || decide(&awaited.iter().map(AwaitedEvent::state).collect::<Vec<_>>(), mode);
    loop {
        if awaited.len() > 1 && decide_now() != WaitDecision::KeepWaiting {
            // An earlier event may still be on its way from another machine.
            for event in awaited {
                measurements::flush_watches(network, event.node)?;
            }
        }
        let problem = match decide_now() {
            WaitDecision::KeepWaiting => return Ok(None),
            WaitDecision::Take(chosen) => match take_events(awaited, &chosen) {
                Some(events) => return Ok(Some(Ok(events))),
                // A wait on another thread has taken one of the events, so look for later ones.
                None => continue,
            },
            WaitDecision::WatchEnded { position, end } => {
                let reason = match end {
                    WatchEnd::Refused | WatchEnd::Removed => "the watch has been removed",
                    WatchEnd::HitOnce => "the watch was for one hit",
                    WatchEnd::MachineOff => "the machine has gone off, which has ended the watch",
                };
                format!("no further event can come at {}: {reason}", awaited[position].name())
            }
            WaitDecision::OutOfOrder { position } => {
                let early = awaited[position].name();
                format!("the event at {early} came before one at {}", awaited[position - 1].name())
            }
        };
        return Ok(Some(Err(CallError::Assertion(problem))));
    }
}

/// The state of one awaited event.
#[derive(Clone, Copy)]
enum AwaitedEventState {
    Pending,
    /// `number` is the event's index among the events of its watch. `time` is in nanoseconds, on a
    /// clock that all machines share.
    Arrived {
        number: usize,
        time: u64,
    },
    /// The watch has ended without the event.
    Impossible(WatchEnd),
}

/// What a wait does next. A `position` is an index into the list of awaited events.
#[derive(Debug, PartialEq)]
enum WaitDecision {
    KeepWaiting,
    /// Return these events, each given as its position and its number.
    Take(Vec<(usize, usize)>),
    WatchEnded {
        position: usize,
        end: WatchEnd,
    },
    /// This event has arrived before the one that is listed ahead of it.
    OutOfOrder {
        position: usize,
    },
}

fn decide(states: &[AwaitedEventState], mode: EventWaitMode) -> WaitDecision {
    let mut arrived = Vec::new();
    let mut impossible = Vec::new();
    for (position, state) in states.iter().enumerate() {
        match *state {
            AwaitedEventState::Pending => {}
            AwaitedEventState::Arrived { number, time } => arrived.push((time, position, number)),
            AwaitedEventState::Impossible(end) => {
                impossible.push(WaitDecision::WatchEnded { position, end });
            }
        }
    }
    if mode == EventWaitMode::Any {
        if let Some(&(_, position, number)) = arrived.iter().min() {
            return WaitDecision::Take(vec![(position, number)]);
        }
        if impossible.len() < states.len() {
            return WaitDecision::KeepWaiting;
        }
    }
    if mode == EventWaitMode::Ordered {
        for &(time, position, _) in &arrived {
            if position == 0 {
                continue;
            }
            let is_in_order = match states[position - 1] {
                AwaitedEventState::Arrived { time: previous_time, .. } => previous_time <= time,
                _ => false,
            };
            if !is_in_order {
                return WaitDecision::OutOfOrder { position };
            }
        }
    }
    if arrived.len() == states.len() {
        return WaitDecision::Take(
            arrived.iter().map(|&(_, position, number)| (position, number)).collect(),
        );
    }
    impossible.into_iter().next().unwrap_or(WaitDecision::KeepWaiting)
}

/// Marks the chosen events as returned, and converts them to JSON. Returns `None` if another wait
/// has taken one of them first.
fn take_events(awaited: &[AwaitedEvent<'_>], chosen: &[(usize, usize)]) -> Option<Value> {
    let mut events = Vec::new();
    for &(position, number) in chosen {
        let mut event = awaited[position].with_watch(|watch| {
            if watch.returned_count != number {
                return None;
            }
            watch.returned_count += 1;
            Some(watch.event_json(number))
        })?;
        event["position"] = position.into();
        events.push(event);
    }
    Some(events.into())
}

fn timeout_error(awaited: &[AwaitedEvent<'_>], timeout: Duration) -> CallError {
    let missing =
        awaited.iter().filter(|event| !matches!(event.state(), AwaitedEventState::Arrived { .. }));
    let missing: Vec<_> = missing.map(AwaitedEvent::explain_absence).collect();
    CallError::Assertion(format!(
        "no event came within {timeout:?} at {}",
        missing.join("; nor at ")
    ))
}

/// One event that a wait asks for.
struct AwaitedEvent<'a> {
    node: &'a NetworkNode,
    watch_id: usize,
    /// A wait may list a watch several times. This counts the earlier entries for the same watch.
    events_to_skip: usize,
}

impl AwaitedEvent<'_> {
    fn with_watch<T>(&self, work: impl FnOnce(&mut TrackedWatch) -> T) -> T {
        work(&mut self.node.log.watches.table().watches[self.watch_id])
    }

    fn state(&self) -> AwaitedEventState {
        self.with_watch(|watch| {
            let number = watch.returned_count + self.events_to_skip;
            match watch.events.get(number) {
                Some(event) => AwaitedEventState::Arrived { number, time: event.time },
                None => watch.end.map_or(AwaitedEventState::Pending, AwaitedEventState::Impossible),
            }
        })
    }

    /// Names the watch for a message, such as "main on server".
    fn name(&self) -> String {
        self.with_watch(|watch| format!("{} on {}", watch.place, self.node.name()))
    }

    /// Names the watch, and says what the watch has seen so far, to explain why the event is
    /// missing.
    fn explain_absence(&self) -> String {
        let seen = self.with_watch(|watch| {
            if watch.lost_count > 0 {
                format!("earlier hits: {}; lost events: {}", watch.hit_count, watch.lost_count)
            } else if watch.hit_count > 0 {
                format!("earlier hits: {}", watch.hit_count)
            } else if watch.programs.is_empty() {
                // `programs` lists those that have reached the place, whether or not the condition held.
                format!("no process has passed that place in {}", watch.binary)
            } else {
                "its condition has never held".into()
            }
        });
        format!("{} ({seen})", self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::AwaitedEventState::Pending;
    use super::WaitDecision::{KeepWaiting, OutOfOrder, Take, WatchEnded};
    use super::*;

    const REMOVED: AwaitedEventState = AwaitedEventState::Impossible(WatchEnd::Removed);

    fn at(time: u64) -> AwaitedEventState {
        AwaitedEventState::Arrived { number: 7, time }
    }

    #[test]
    fn any_takes_the_earliest_event_and_fails_only_when_all_watches_have_ended() {
        let decide = |states: &[_]| decide(states, EventWaitMode::Any);
        assert_eq!(decide(&[at(2), at(1), REMOVED]), Take(vec![(1, 7)]));
        assert_eq!(decide(&[REMOVED, Pending]), KeepWaiting);
        assert_eq!(decide(&[REMOVED, REMOVED]), WatchEnded { position: 0, end: WatchEnd::Removed });
    }

    #[test]
    fn all_takes_every_event_and_fails_when_one_watch_has_ended() {
        let decide = |states: &[_]| decide(states, EventWaitMode::All);
        assert_eq!(decide(&[at(2), at(1)]), Take(vec![(0, 7), (1, 7)]));
        assert_eq!(decide(&[Pending, at(1)]), KeepWaiting);
        assert_eq!(decide(&[Pending, REMOVED]), WatchEnded { position: 1, end: WatchEnd::Removed });
    }

    #[test]
    fn ordered_fails_as_soon_as_an_event_is_early() {
        let decide = |states: &[_]| decide(states, EventWaitMode::Ordered);
        assert_eq!(decide(&[at(1), at(2)]), Take(vec![(0, 7), (1, 7)]));
        assert_eq!(decide(&[at(1), Pending]), KeepWaiting);
        assert_eq!(decide(&[at(2), at(1)]), OutOfOrder { position: 1 });
        assert_eq!(decide(&[Pending, at(1)]), OutOfOrder { position: 1 });
    }
}
