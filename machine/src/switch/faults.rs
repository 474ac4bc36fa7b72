//! What is wrong on the way from one station to another.

use std::collections::HashMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Station;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Fault {
    Cut,
    /// Each frame takes this long, give or take up to the jitter.
    Delay {
        time: Duration,
        jitter: Duration,
    },
    /// This share of the frames is lost.
    Loss(f64),
}

pub(super) struct Faults {
    pub ways: HashMap<(Station, Station), Vec<Fault>>,
    /// Seeded, so that a run owes its luck to nothing but the order of its frames.
    pub dice: fastrand::Rng,
}

impl Default for Faults {
    fn default() -> Self {
        Self { ways: HashMap::new(), dice: fastrand::Rng::with_seed(1) }
    }
}

impl Faults {
    pub(super) fn add(&mut self, from: Station, to: Station, fault: Fault) {
        self.ways.entry((from, to)).or_default().push(fault);
    }

    pub(super) fn clear(&mut self) {
        self.ways.clear();
    }

    pub(super) fn is_cut(&self, from: Station, to: Station) -> bool {
        self.ways.get(&(from, to)).into_iter().flatten().any(|fault| matches!(fault, Fault::Cut))
    }

    /// How long one frame takes, or `None` if it is lost.
    pub(super) fn pass(&mut self, from: Station, to: Station) -> Option<Duration> {
        let mut faults = self.ways.get(&(from, to)).into_iter().flatten();
        faults.try_fold(Duration::ZERO, |sum, fault| match *fault {
            Fault::Cut => None,
            Fault::Loss(share) => (self.dice.f64() >= share).then_some(sum),
            Fault::Delay { time, jitter } => {
                Some(sum + (time + jitter.mul_f64(2.0 * self.dice.f64())).saturating_sub(jitter))
            }
        })
    }
}
