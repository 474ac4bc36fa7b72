//! The host's record of one machine's watches and their events.
//!
//! A *watch* observes a function or a source line in all of a machine's processes. Each time a
//! process gets there is a *hit*, and a hit that is stored is an *event*. A watch may also *hold*
//! the process, which stays stopped until the test script resumes it. The record is kept on the
//! host, so it outlasts a crash of the machine. A snapshot of the *network*, which is all of a
//! test's machines together, includes the record.
//!
//! The hits come from the *agent*, which is our program inside the machine. It sends them in
//! batches, called *updates*.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use serde_json::json;
use store_agent::monitoring::{Hit, WatchEvent, WatchUpdate, WatchValue};
use store_watch::DebuggerStopInfo;

use crate::change_signal::ChangeSignal;
use crate::clock::NetworkClock;

/// Once the events of one watch take this much memory, further hits are only counted.
const MAX_EVENT_BYTES: usize = 128 << 20;
/// The most held processes that are tracked for one machine.
const MAX_HOLDS: usize = 4096;
/// The most paths in one watch's `programs`.
const MAX_PROGRAMS: usize = 256;
/// The offset between the machine's clock and the network's clock is estimated from this many of
/// the latest updates.
const CLOCK_SAMPLES: usize = 32;

/// The watches of one machine, shared between the script's calls and the thread that reads the
/// agent's messages.
pub(crate) struct MachineWatches {
    clock: Arc<NetworkClock>,
    /// Is notified when an event arrives or a watch ends.
    changes: ChangeSignal,
    table: Mutex<WatchTable>,
}

/// All watches that the script has set on one machine, including those that have ended.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct WatchTable {
    /// Indexed by the watch's ID.
    pub watches: Vec<TrackedWatch>,
    /// For each event whose process is still held, the number by which the agent knows that hold.
    pub holds: BTreeMap<WatchEventId, u32>,
    /// The time of the latest event. Every further event gets a later time.
    latest_time: u64,
    /// For each recent update, how many nanoseconds the network's clock was ahead of the machine's
    /// clock when the update arrived.
    #[serde(skip)]
    clock_offsets: VecDeque<i128>,
}

/// Identifies one event on a machine.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct WatchEventId {
    pub watch: u32,
    /// The index in [`TrackedWatch::events`].
    pub number: usize,
}

/// One watch, and what it has seen.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct TrackedWatch {
    /// The path of the program or library in the machine.
    pub binary: String,
    /// The function or source line, as the script has written it.
    pub place: String,
    /// The expressions whose values each event has.
    pub captures: Vec<String>,
    /// What gdb needs to know about the addresses at which the watch holds a process.
    pub stops: DebuggerStopInfo,
    /// Whether the script has given a condition that a hit must meet in order to count.
    pub has_condition: bool,
    /// Whether the watch ends at its first hit.
    pub once: bool,
    /// `None` while further events can come.
    pub end: Option<WatchEnd>,
    /// Counts all hits. Those that the agent has lost count only if the watch has no condition,
    /// because it is unknown whether the condition held for them.
    pub hit_count: u64,
    /// Counts the hits that have no event, because they came too fast or were too many.
    pub lost_count: u64,
    /// The stored hits. Their times are nanoseconds on the clock that all machines of the network
    /// share.
    pub events: Vec<Hit>,
    /// The memory that `events` takes.
    pub event_bytes: usize,
    /// How many of the events the script's waits have returned. Each event is returned once.
    pub returned_count: usize,
    /// How many of the events have been added to the timeline in the test's report, or left out of
    /// it because they were too many.
    pub reported_count: usize,
    /// The paths of the programs in which the place was reached.
    pub programs: BTreeSet<String>,
}

/// Why a watch can have no further event.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum WatchEnd {
    /// The agent did not set the watch.
    Refused,
    Removed,
    /// The watch was for one hit, and has had it.
    HitOnce,
    MachineOff,
}

impl MachineWatches {
    pub(crate) fn new(clock: Arc<NetworkClock>, changes: ChangeSignal) -> Self {
        Self { clock, changes, table: Mutex::default() }
    }

    pub(crate) fn table(&self) -> MutexGuard<'_, WatchTable> {
        self.table.lock()
    }

    /// Records an update, which is a batch of hits that the agent has sent.
    pub(crate) fn receive(&self, update: WatchUpdate) {
        let offset = self.clock.now().as_nanos().cast_signed() - i128::from(update.now);
        let mut table = self.table();
        table.clock_offsets.truncate(CLOCK_SAMPLES - 1);
        table.clock_offsets.push_front(offset);
        // The update that was delayed least gives the best estimate.
        let offset = table.clock_offsets.iter().copied().min().unwrap_or(offset);
        for (id, event) in update.events {
            table.record(id, event, offset);
        }
        drop(table);
        self.changes.notify();
    }

    /// Ends one watch, unless it has ended already, and forgets the processes that it holds.
    pub(crate) fn end(&self, id: u32, end: WatchEnd) {
        let mut table = self.table();
        table.watches[id as usize].end.get_or_insert(end);
        table.holds.retain(|event, _| event.watch != id);
        drop(table);
        self.changes.notify();
    }

    /// Does what [`Self::end`] does for all watches.
    pub(crate) fn end_all(&self, end: WatchEnd) {
        let mut table = self.table();
        for watch in &mut table.watches {
            watch.end.get_or_insert(end);
        }
        table.holds.clear();
        if end == WatchEnd::MachineOff {
            table.reset_clock_offset();
        }
        drop(table);
        self.changes.notify();
    }
}

impl WatchTable {
    /// Whether any watch can still have events.
    pub(crate) fn has_active_watch(&self) -> bool {
        self.watches.iter().any(|watch| watch.end.is_none())
    }

    /// Discards the estimate of the machine's clock. Call this when that clock has stood still.
    pub(crate) fn reset_clock_offset(&mut self) {
        self.clock_offsets.clear();
    }

    /// Returns a paragraph for each of the first few held processes, which may explain a timeout.
    pub(crate) fn describe_holds(&self, machine: &str) -> String {
        let describe = |event: &WatchEventId| {
            let TrackedWatch { binary, place, events, .. } = &self.watches[event.watch as usize];
            let pid = events[event.number].pid;
            format!("\non {machine}, a watch holds process {pid} at {place} of {binary}")
        };
        self.holds.keys().take(3).map(describe).collect()
    }

    /// Records one item of an update. Items for unknown or ended watches are ignored.
    fn record(&mut self, id: u32, event: WatchEvent, clock_offset: i128) {
        let Some(watch) = self.watches.get_mut(id as usize).filter(|watch| watch.end.is_none())
        else {
            return;
        };
        match event {
            WatchEvent::Program(path) => {
                if watch.programs.len() < MAX_PROGRAMS && !path.is_empty() {
                    watch.programs.insert(path);
                }
            }
            WatchEvent::Lost(count) => {
                watch.lost_count = watch.lost_count.saturating_add(count);
                if !watch.has_condition {
                    watch.hit_count = watch.hit_count.saturating_add(count);
                }
            }
            WatchEvent::Hit(mut hit) => {
                watch.hit_count = watch.hit_count.saturating_add(1);
                if watch.once {
                    watch.end = Some(WatchEnd::HitOnce);
                }
                if self.holds.len() >= MAX_HOLDS {
                    hit.hold = None;
                }
                // A hit that holds a process is always stored, or the script could not resume it.
                if watch.event_bytes > MAX_EVENT_BYTES && hit.hold.is_none() {
                    watch.lost_count = watch.lost_count.saturating_add(1);
                    return;
                }
                let time = u64::try_from(i128::from(hit.time) + clock_offset).unwrap_or_default();
                self.latest_time = time.max(self.latest_time.saturating_add(1));
                if let Some(hold) = hit.hold {
                    self.holds.insert(WatchEventId { watch: id, number: watch.events.len() }, hold);
                }
                watch.event_bytes += hit.size();
                watch.events.push(Hit { time: self.latest_time, ..hit });
            }
        }
    }
}

impl TrackedWatch {
    /// Returns an event in the JSON of the script's protocol.
    pub(crate) fn event_json(&self, number: usize) -> serde_json::Value {
        let Hit { time, pid, tid, values, hold } = &self.events[number];
        json!({
            "number": number,
            "time": *time as f64 / 1e9,
            "pid": pid,
            "tid": tid,
            "values": values.iter().map(value_json).collect::<Vec<_>>(),
            "held": hold.is_some(),
        })
    }

    /// Formats the captured values of a hit for the report, such as `arg0=1, arg1:string="a"`.
    pub(crate) fn describe_values(&self, hit: &Hit) -> String {
        let pairs = self.captures.iter().zip(&hit.values).map(|(name, value)| match value {
            WatchValue::Bytes(bytes) => format!("{name}=b\"{}\"", bytes.escape_ascii()),
            WatchValue::Float(number) => format!("{name}={number}"),
            value => format!("{name}={}", value_json(value)),
        });
        pairs.collect::<Vec<_>>().join(", ")
    }
}

/// Converts a captured value. JSON has no bytes and no infinite numbers, so those become tagged
/// objects.
fn value_json(value: &WatchValue) -> serde_json::Value {
    match value {
        WatchValue::None => json!(null),
        WatchValue::Bool(value) => json!(value),
        WatchValue::Int(value) => serde_json::Number::from_i128(*value).into(),
        WatchValue::Float(value) if value.is_finite() => json!(value),
        WatchValue::Float(value) => json!({ "$float": value.to_string() }),
        WatchValue::Text(bytes) => String::from_utf8_lossy(bytes).into(),
        WatchValue::Bytes(bytes) => json!({ "$bytes": BASE64_STANDARD.encode(bytes) }),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Creates the watches of a machine, with the network's clock stopped at 1000 ns.
    fn machine_with(watch: TrackedWatch) -> MachineWatches {
        let clock = NetworkClock::from_host();
        clock.stop_at(Duration::from_nanos(1000));
        let watches = MachineWatches::new(Arc::new(clock), ChangeSignal::default());
        watches.table().watches.push(watch);
        watches
    }

    fn hit(time: u64, hold: Option<u32>) -> (u32, WatchEvent) {
        (0, WatchEvent::Hit(Hit { time, pid: 7, tid: 7, values: Vec::new(), hold }))
    }

    #[test]
    fn events_get_increasing_times_on_the_clock_of_the_network() {
        let watches = machine_with(TrackedWatch::default());
        watches.receive(WatchUpdate { now: 100, events: vec![hit(90, None), hit(80, None)] });
        let times: Vec<_> =
            watches.table().watches[0].events.iter().map(|event| event.time).collect();
        assert_eq!(times, [990, 991]);
        assert_eq!(watches.changes.count(), 1);
    }

    #[test]
    fn a_watch_for_one_hit_keeps_its_hold_until_it_is_removed() {
        let watches = machine_with(TrackedWatch { once: true, ..TrackedWatch::default() });
        let unknown_watch = (9, WatchEvent::Lost(1));
        watches.receive(WatchUpdate {
            now: 0,
            events: vec![hit(0, Some(5)), hit(0, None), unknown_watch],
        });
        assert_eq!(watches.table().watches[0].hit_count, 1);
        assert!(watches.table().describe_holds("m").contains("holds process 7"));
        watches.end(0, WatchEnd::Removed);
        let table = watches.table();
        assert!(table.holds.is_empty() && table.watches[0].end == Some(WatchEnd::HitOnce));
    }
}
