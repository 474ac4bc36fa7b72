//! What one machine's watches have seen. It is kept on the host, so it outlasts a crash, and a step
//! snapshot carries it to each fork.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::json;
use store_agent::monitoring::{Bulletin, Hit, News, Value};
use store_watch::Stops;

use crate::held;
use crate::network::Clock;

/// The bytes that the events of one watch may take. Later ones are only counted.
const SIZE_LIMIT: usize = 128 << 20;
const HOLD_LIMIT: usize = 4096;
const PROGRAM_LIMIT: usize = 256;
/// The guest's clock is set against ours by the fastest of so many bulletins.
const SAMPLES: usize = 32;

pub(crate) struct Watches {
    clock: Arc<Clock>,
    ledger: Mutex<Ledger>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Ledger {
    /// By their IDs.
    pub watches: Vec<Watch>,
    /// By the watch and the number of the event, what the guest calls each hold that still lasts.
    pub holds: BTreeMap<(u32, usize), u32>,
    /// The time of the last event.
    latest: u64,
    /// How far our clock was ahead as each bulletin came.
    #[serde(skip)]
    leads: VecDeque<i128>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Watch {
    pub binary: String,
    pub place: String,
    pub captures: Vec<String>,
    pub stops: Stops,
    pub has_condition: bool,
    pub once: bool,
    /// Why no further event can come.
    pub end: Option<End>,
    pub count: u64,
    pub lost: u64,
    /// Their times are the network's.
    pub events: Vec<Hit>,
    pub size: usize,
    /// How many of them a wait has given, and how many the timeline has been offered.
    pub awaited: usize,
    pub marked: usize,
    pub programs: BTreeSet<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum End {
    Refused,
    Removed,
    Spent,
    Off,
}

impl Watches {
    pub(crate) fn new(clock: Arc<Clock>) -> Self {
        Self { clock, ledger: Mutex::default() }
    }

    pub(crate) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        held(&self.ledger)
    }

    pub(crate) fn hear(&self, bulletin: Bulletin) {
        let lead = self.clock.now().as_nanos().cast_signed() - i128::from(bulletin.now);
        let ledger = &mut *self.ledger();
        ledger.leads.truncate(SAMPLES - 1);
        ledger.leads.push_front(lead);
        let lead = ledger.leads.iter().copied().min().unwrap_or(lead);
        bulletin.news.into_iter().for_each(|(id, news)| ledger.enter(id, news, lead));
    }
}

impl Ledger {
    /// Whether the guest may have something to tell.
    pub(crate) fn is_active(&self) -> bool {
        self.watches.iter().any(|watch| watch.end.is_none())
    }

    /// After the guest's clock has stood still.
    pub(crate) fn forget_clock(&mut self) {
        self.leads.clear();
    }

    /// Ends one watch, or all of them.
    pub(crate) fn end(&mut self, id: Option<u32>, end: End) {
        let is_meant = |other| id.is_none_or(|id| id == other);
        for (_, watch) in (0..).zip(&mut self.watches).filter(|(id, _)| is_meant(*id)) {
            watch.end.get_or_insert(end);
        }
        self.holds.retain(|(id, _), _| !is_meant(*id));
        (end == End::Off).then(|| self.forget_clock());
    }

    /// A paragraph for each process that is held, since that may be why something has timed out.
    pub(crate) fn describe_holds(&self, machine: &str) -> Vec<String> {
        let describe = |&(id, number): &(u32, usize)| {
            let Watch { binary, place, events, .. } = &self.watches[id as usize];
            format!(
                "\non {machine}, a watch holds process {} at {place} of {binary}",
                events[number].pid
            )
        };
        self.holds.keys().take(3).map(describe).collect()
    }

    fn enter(&mut self, id: u32, news: News, lead: i128) {
        let Some(watch) = self.watches.get_mut(id as usize).filter(|it| it.end.is_none()) else {
            return;
        };
        match news {
            News::Program(path) if watch.programs.len() < PROGRAM_LIMIT && !path.is_empty() => {
                watch.programs.insert(path);
            }
            News::Program(_) => {}
            News::Lost(count) => {
                watch.lost = watch.lost.saturating_add(count);
                watch.count =
                    watch.count.saturating_add(if watch.has_condition { 0 } else { count });
            }
            News::Hit(mut hit) => {
                watch.count = watch.count.saturating_add(1);
                watch.end = watch.once.then_some(End::Spent);
                hit.hold.take_if(|_| self.holds.len() >= HOLD_LIMIT);
                if watch.size > SIZE_LIMIT && hit.hold.is_none() {
                    watch.lost = watch.lost.saturating_add(1);
                    return;
                }
                let time = u64::try_from(i128::from(hit.time) + lead).unwrap_or_default();
                self.latest = time.max(self.latest.saturating_add(1));
                self.holds.extend(hit.hold.map(|hold| ((id, watch.events.len()), hold)));
                watch.size += hit.size();
                watch.events.push(Hit { time: self.latest, ..hit });
            }
        }
    }
}

impl Watch {
    /// For a script.
    pub(crate) fn event(&self, number: usize) -> serde_json::Value {
        let Hit { time, pid, tid, values, hold } = &self.events[number];
        let (time, values) = (*time as f64 / 1e9, values.iter().map(to_json).collect::<Vec<_>>());
        json!({ "number": number, "time": time, "pid": pid, "tid": tid, "values": values, "held": hold.is_some() })
    }

    /// Such as `arg0=1, arg1:string="a"`.
    pub(crate) fn describe_values(&self, hit: &Hit) -> String {
        let pairs = self.captures.iter().zip(&hit.values).map(|(name, value)| match value {
            Value::Bytes(bytes) => format!("{name}=b\"{}\"", bytes.escape_ascii()),
            Value::Float(number) => format!("{name}={number}"),
            value => format!("{name}={}", to_json(value)),
        });
        pairs.collect::<Vec<_>>().join(", ")
    }
}

fn to_json(value: &Value) -> serde_json::Value {
    match value {
        Value::None => json!(null),
        Value::Bool(value) => json!(value),
        Value::Int(value) => serde_json::Number::from_i128(*value).into(),
        Value::Float(value) if value.is_finite() => json!(value),
        Value::Float(value) => json!({ "$float": value.to_string() }),
        Value::Text(bytes) => String::from_utf8_lossy(bytes).into(),
        Value::Bytes(bytes) => json!({ "$bytes": BASE64_STANDARD.encode(bytes) }),
    }
}
