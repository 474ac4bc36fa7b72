//! The settings that go with a test to a worker on another host.

use std::collections::{BTreeSet, HashSet};

use serde::{Deserialize, Serialize};
use store_core::{Error, Result, StorePath};
use store_machine::Accelerator;

use crate::{Settings, held};

#[derive(Serialize, Deserialize)]
struct Travelling {
    accelerator: Option<Accelerator>,
    rerun: bool,
    cold: bool,
    cases: Option<BTreeSet<String>>,
    repeat: Option<u32>,
    capture: bool,
    verbose: bool,
    label: Option<String>,
}

impl Settings {
    /// For the test at `path`. `None` if somebody here is to have its machines.
    pub(crate) fn for_worker(&self, path: &StorePath) -> Option<String> {
        let Self { accelerator, rerun, cold, repeat, capture, verbose, .. } = *self;
        let cases = held(&self.parts).get(path).map(|it| it.iter().cloned().collect());
        let label = held(&self.labels).get(path).cloned();
        let travelling =
            Travelling { accelerator, rerun, cold, cases, repeat, capture, verbose, label };
        serde_json::to_string(&travelling).ok().filter(|_| !self.debug && self.forks.is_none())
    }

    /// With what another host has sent for the test at `path`.
    pub fn on_worker(self, path: &StorePath, sent: &str) -> Result<Self> {
        let Travelling { accelerator, rerun, cold, cases, repeat, capture, verbose, label } =
            serde_json::from_str(sent).map_err(Error::input)?;
        held(&self.parts).extend(cases.map(|it| (path.clone(), HashSet::from_iter(it))));
        held(&self.labels).extend(label.map(|it| (path.clone(), it)));
        Ok(Self { accelerator, rerun, cold, repeat, capture, verbose, ..self })
    }
}
