//! What all the branches of one test share.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use store_builder::Job;
use store_core::{Error, Result};
use store_sandbox::Mount;
use store_vmimage::{Draft, Key, Manifest, Snapshot};

use crate::backends::Backends;
use crate::binaries::Binaries;
use crate::measures::Measures;
use crate::plan::Plan;
use crate::{Settings, capacity};

pub(crate) struct Rig<'a> {
    pub job: &'a Job<'a>,
    pub settings: &'a Settings,
    pub selected_cases: Option<std::collections::BTreeSet<String>>,
    pub backends: Backends,
    pub name: &'a str,
    /// What its lines start with.
    pub label: String,
    pub manifests: Vec<Arc<Manifest>>,
    pub plan: Plan,
    pub measures: Option<Measures>,
    pub binaries: Binaries,
    /// The folder that [`crate::client::compile`] gives, if there is a script.
    pub client: Option<PathBuf>,
    /// What every snapshot depends on: this release, QEMU, the accelerator and the processor.
    pub host: Key,
    /// `globalTimeout`
    pub limit: Duration,
    /// The network after `testScript`, if forks of that are to be served.
    pub prepared: OnceLock<Snapshot>,
    /// When its first branch got room to run.
    pub began: OnceLock<Instant>,
}

impl Rig<'_> {
    /// Whether what earlier runs have left may stand for a step or a case.
    pub(crate) fn may_resume(&self) -> bool {
        let Settings { rerun, capture, .. } = self.settings;
        !rerun && !capture && !self.job.is_check && self.is_cached()
    }

    /// Whether later runs may use what this one leaves.
    pub(crate) fn is_cached(&self) -> bool {
        self.job.derivation.variable("cache") == Some(b"1")
    }

    /// Whether a person has the machines, in the place of the script.
    pub(crate) fn is_prompt(&self) -> bool {
        self.job.derivation.variable("interactive") == Some(b"1")
    }

    pub(crate) fn find_snapshot(&self, key: &Key) -> Result<Option<Snapshot>> {
        let path = self.job.recall(&key.path(), "a snapshot")?;
        Ok(path.map(|path| Snapshot::at(self.job.store, path)))
    }

    pub(crate) fn keep_snapshot(
        &self,
        draft: Draft<'_>,
        kind: &str,
        key: Option<&Key>,
    ) -> Result<Snapshot> {
        draft.finish(kind, key).inspect(|it| key.iter().for_each(|_| self.job.mention(&it.path)))
    }

    pub(crate) fn client(&self) -> Mount {
        Mount::ReadOnly(self.client.clone().expect("only a script needs it"))
    }

    /// Whether a case is to be run.
    pub(crate) fn is_chosen(&self, case: &str) -> bool {
        self.selected_cases.as_ref().is_none_or(|cases| cases.contains(case))
    }

    /// Waits until the host has room for one more branch.
    pub(crate) fn make_room(&self) -> Result<[capacity::Share; 2]> {
        let memory = self.manifests.iter().map(|it| match it.is_container() {
            true => capacity::CONTAINER,
            false => it.hardware.memory_size + capacity::OVERHEAD,
        });
        // A client may want several forks at once, and would wait for itself.
        let jobs = if self.settings.forks.is_some() { usize::MAX } else { self.settings.jobs };
        let room = capacity::test(memory.sum(), jobs, || self.job.check_wanted())?;
        self.began.get_or_init(Instant::now);
        Ok(room)
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.began.get().map_or(Duration::ZERO, Instant::elapsed)
    }

    pub(crate) fn note(&self, line: &str) {
        self.job.progress.note(&format!("{}> {line}", self.label));
    }

    /// The JSON in one of the derivation's attributes.
    pub(crate) fn parse<T: serde::de::DeserializeOwned>(job: &Job<'_>, name: &str) -> Result<T> {
        serde_json::from_str(job.text(name)?).map_err(Error::input)
    }
}
