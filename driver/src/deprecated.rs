//! The former way to select cases, through maps that the caller shares with the settings.
#![allow(deprecated)]

use std::collections::HashSet;
use std::sync::Arc;

use store_builder::Builder;
use store_core::{Result, Store, StorePath};

use crate::{Settings, TestSelection};

#[deprecated(note = "call `register_builtins` with a `TestSelection`")]
pub fn add_builtins(builder: &mut Builder, store: Arc<Store>, settings: Settings) {
    crate::register_builtins(builder, store, settings, TestSelection::default());
}

impl Settings {
    #[deprecated(
        note = "call `with_remote_settings`, and pass both results to `register_builtins`"
    )]
    pub fn on_worker(self, test: &StorePath, json: &str) -> Result<Self> {
        let (settings, TestSelection { cases, labels }) = self.with_remote_settings(test, json)?;
        let cases = cases.into_iter().map(|(test, cases)| (test, HashSet::from_iter(cases)));
        settings.parts.lock().unwrap().extend(cases);
        settings.labels.lock().unwrap().extend(labels);
        Ok(settings)
    }

    /// Adds the contents of the shared maps to `selection`.
    pub(crate) fn merged(&self, selection: &TestSelection) -> TestSelection {
        let mut merged = selection.clone();
        for (test, cases) in &*self.parts.lock().unwrap() {
            merged.cases.insert(test.clone(), cases.iter().cloned().collect());
        }
        merged.labels.extend(self.labels.lock().unwrap().clone());
        merged
    }
}
