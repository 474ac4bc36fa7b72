//! The network faults that a test injects between machines, and their effect on each Ethernet frame
//! that the virtual switch forwards.

use std::collections::HashMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::MachineId;

/// A fault on the path from one machine to another.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Fault {
    /// All frames are lost.
    Cut,
    /// Each frame is delayed by `time`, plus or minus a random amount of up to `jitter`.
    Delay { time: Duration, jitter: Duration },
    /// Each frame is lost with this probability, from 0 to 1.
    Loss(f64),
}

/// All current faults of a switch.
pub(super) struct Faults {
    /// The faults of each path, by its sender and its receiver. Several faults on one path add up.
    pub paths: HashMap<(MachineId, MachineId), Vec<Fault>>,
    /// Has a fixed seed, so that the random effects depend only on the order of the frames.
    pub rng: fastrand::Rng,
}

impl Default for Faults {
    fn default() -> Self {
        Self { paths: HashMap::new(), rng: fastrand::Rng::with_seed(1) }
    }
}

impl Faults {
    pub(super) fn add(&mut self, from: MachineId, to: MachineId, fault: Fault) {
        self.paths.entry((from, to)).or_default().push(fault);
    }

    pub(super) fn clear(&mut self) {
        self.paths.clear();
    }

    pub(super) fn is_cut(&self, from: MachineId, to: MachineId) -> bool {
        self.paths.get(&(from, to)).into_iter().flatten().any(|fault| matches!(fault, Fault::Cut))
    }

    /// Applies the faults of a path to one frame. Returns the frame's delay, or `None` if the frame
    /// is lost.
    pub(super) fn pass(&mut self, from: MachineId, to: MachineId) -> Option<Duration> {
        let mut delay = Duration::ZERO;
        for fault in self.paths.get(&(from, to)).into_iter().flatten() {
            match *fault {
                Fault::Cut => return None,
                Fault::Loss(probability) => {
                    if self.rng.f64() < probability {
                        return None;
                    }
                }
                Fault::Delay { time, jitter } => {
                    delay += (time + jitter.mul_f64(2.0 * self.rng.f64())).saturating_sub(jitter);
                }
            }
        }
        Some(delay)
    }
}
