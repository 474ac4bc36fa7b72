//! What all the branches of one test share.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use store_builder::Job;
use store_core::{Error, Result, StorePath};
use store_machine::Backend;
use store_vmimage::{Key, Manifest};

use crate::measures::Measures;
use crate::plan::Plan;
use crate::{Settings, capacity};

pub(crate) struct Rig<'a> {
    pub job: &'a Job<'a>,
    pub settings: &'a Settings,
    pub backend: &'a dyn Backend,
    pub accelerator: String,
    pub name: &'a str,
    /// What its lines start with.
    pub label: String,
    pub manifests: Vec<Arc<Manifest>>,
    pub plan: Plan,
    pub measures: Option<Measures>,
    /// What [`crate::client::compile`] gives.
    pub client: StorePath,
    /// What every snapshot depends on: this release, QEMU, the accelerator and the processor.
    pub host: Key,
    /// `globalTimeout`
    pub limit: Duration,
    /// When its first branch got room to run.
    pub began: OnceLock<Instant>,
}

impl Rig<'_> {
    /// Whether what earlier runs have left may stand for a step or a case.
    pub(crate) fn may_resume(&self) -> bool {
        !self.settings.rerun && !self.settings.capture && self.is_cached()
    }

    /// Whether later runs may use what this one leaves.
    pub(crate) fn is_cached(&self) -> bool {
        self.job.derivation.variable("cache") == Some(b"1")
    }

    /// Whether a person has the machines, in the place of the script.
    pub(crate) fn is_prompt(&self) -> bool {
        self.job.derivation.variable("interactive") == Some(b"1")
    }

    /// Waits until the host has room for one more branch.
    pub(crate) fn make_room(&self) -> Result<[capacity::Share; 2]> {
        let memory = self.manifests.iter().map(|it| it.hardware.memory_size + capacity::OVERHEAD);
        let room = capacity::test(memory.sum(), self.settings.jobs, || self.job.check_wanted())?;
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
