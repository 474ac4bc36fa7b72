//! The settings that go with a test to a worker on another host.

use std::collections::{BTreeSet, HashSet};

use serde::{Deserialize, Serialize};
use store_core::{Error, Result, StorePath};
use store_machine::Accelerator;

use crate::{Settings, TestSelection, held};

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
    pub(crate) fn for_worker(
        &self,
        cases: Option<BTreeSet<String>>,
        label: Option<String>,
    ) -> Option<String> {
        let Self { accelerator, rerun, cold, repeat, capture, verbose, .. } = *self;
        let travelling =
            Travelling { accelerator, rerun, cold, cases, repeat, capture, verbose, label };
        serde_json::to_string(&travelling).ok().filter(|_| !self.debug && self.forks.is_none())
    }

    /// On a worker, applies the settings that the client has sent for the test at `path`.
    pub fn with_remote_settings(
        self,
        path: &StorePath,
        sent: &str,
    ) -> Result<(Self, TestSelection)> {
        let Travelling { accelerator, rerun, cold, cases, repeat, capture, verbose, label } =
            serde_json::from_str(sent).map_err(Error::input)?;
        let mut selection = TestSelection::default();
        selection.cases.extend(cases.map(|cases| (path.clone(), cases)));
        selection.labels.extend(label.map(|label| (path.clone(), label)));
        Ok((Self { accelerator, rerun, cold, repeat, capture, verbose, ..self }, selection))
    }

    #[deprecated(
        note = "call `with_remote_settings`, and pass both results to `register_builtins`"
    )]
    #[allow(deprecated)]
    pub fn on_worker(self, path: &StorePath, sent: &str) -> Result<Self> {
        let (settings, TestSelection { cases, labels }) = self.with_remote_settings(path, sent)?;
        let cases = cases.into_iter().map(|(test, cases)| (test, HashSet::from_iter(cases)));
        held(&settings.parts).extend(cases);
        held(&settings.labels).extend(labels);
        Ok(settings)
    }
}
