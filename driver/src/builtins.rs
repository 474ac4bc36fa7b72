//! The two derivations of the library's that need this crate: a boot image, and a test.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use store_builder::{Activity, Builtin, Job, Task, Verdict};
use store_core::{Derivation, Error, Result, Store, StorePath};
use store_fuse::Exporter;
use store_vmimage::{BootImage, Key, Manifest};

use crate::backends::Backends;
use crate::measures::Measures;
use crate::plan::{Keys, Plan, Written};
use crate::rig::Rig;
use crate::{Settings, explore, forks, held};

pub(crate) struct MakeBootImage {
    pub agent: &'static [u8],
}

impl Builtin for MakeBootImage {
    /// Another host's compiler has given another agent, and its snapshots fit only that.
    fn is_worth_fetching(&self, _derivation: &Derivation) -> bool {
        true
    }

    fn run(&self, job: &Job<'_>) -> Result<Verdict> {
        let kernel = job.store.real_path(&job.input("kernel")?);
        BootImage(job.output("out")?).create(&kernel, self.agent).map(|()| Verdict::Passed)
    }
}

/// What gives a derivation its machines.
pub struct Harness {
    store: Arc<Store>,
    exporter: Arc<Exporter>,
    settings: Settings,
}

impl Harness {
    pub fn new(store: Arc<Store>, settings: Settings) -> Self {
        let exporter = Arc::new(Exporter::new(store.clone()));
        Self { store, exporter, settings }
    }

    /// Its machines see the objects that `mentions` has. `plan` is told what snapshots have to fit.
    pub(crate) fn rig<'a>(
        &'a self,
        job: &'a Job<'a>,
        mentions: &str,
        tracked: bool,
        plan: impl FnOnce(Key) -> Result<Plan>,
    ) -> Result<Rig<'a>> {
        let (Self { store, exporter, settings }, name) = (self, job.text("testName")?);
        let inputs = &job.derivation.input_sources;
        let mut manifests = Manifest::parse_all(store, job.text("machines")?, mentions, inputs)?;
        manifests.iter_mut().for_each(|it| it.tracked = tracked);
        let backends = Backends::new(job, (store, exporter), settings, &manifests)?;
        let host = Key::default().with(&(job.text("harness")?, backends.fingerprint()));
        let label = held(&settings.labels).get(job.path).cloned();
        Ok(Rig {
            job,
            settings,
            backends,
            name,
            label: label.unwrap_or_else(|| name.to_owned()),
            measures: Measures::of(job, &manifests)?,
            manifests: manifests.into_iter().map(Arc::new).collect(),
            plan: plan(host)?,
            binaries: Default::default(),
            client: None,
            host,
            limit: Duration::from_secs(job.text("globalTimeout")?.parse().map_err(Error::input)?),
            prepared: OnceLock::new(),
            began: OnceLock::new(),
        })
    }
}

impl Builtin for Harness {
    fn task(&self, derivation: &Derivation) -> Task {
        let name = derivation.variable("testName").unwrap_or_default();
        Task { activity: Activity::Test, name: String::from_utf8_lossy(name).into_owned() }
    }

    fn may_recall(&self, derivation: &Derivation) -> bool {
        let Settings { rerun, capture, repeat, .. } = self.settings;
        let is_cached = derivation.variable("cache") == Some(b"1");
        is_cached && !rerun && !capture && repeat.is_none()
    }

    fn for_worker(&self, path: &StorePath, derivation: &Derivation) -> Option<String> {
        self.settings.for_worker(path).filter(|_| derivation.flag("interactive") != Some(true))
    }

    fn is_partial(&self, path: &StorePath) -> bool {
        self.settings.forks.is_some() || held(&self.settings.parts).contains_key(path)
    }

    fn run(&self, job: &Job<'_>) -> Result<Verdict> {
        let all = [job.text("testScript")?, job.text("cases")?].concat();
        let rig =
            self.rig(job, &all, false, |host| plan(job, host, self.settings.forks.is_some()))?;
        let rig = Rig { client: Some(job.store.real_path(&crate::client::compile(job)?)), ..rig };
        self.settings.forks.as_ref().map_or_else(|| explore::run(&rig), |it| forks::run(&rig, it))
    }
}

fn plan(job: &Job<'_>, host: Key, is_for_forks: bool) -> Result<Plan> {
    let written: Vec<Written> = if is_for_forks { Vec::new() } else { Rig::parse(job, "cases")? };
    let script = Some(job.text("testScript")?).filter(|it| !is_for_forks || !it.trim().is_empty());
    let after = |keys: &Keys, text: &str| {
        // Without cases, nothing is kept under these.
        if written.is_empty() && !is_for_forks {
            return Ok(*keys);
        }
        let state = keys.state.with_contents(job.store, &job.derivation.input_sources, text)?;
        Ok(Keys { verdict: keys.verdict.with(text), state })
    };
    let given = ["harness", "machines", "python", "qemu", "scriptOptions"].map(|it| job.text(it));
    let given = given.into_iter().collect::<Result<Vec<_>>>()?.join("\n");
    let start = after(&Keys { verdict: Key::default(), state: host }, &given)?;
    Plan::new(script.unwrap_or("start_all()"), &written, start, after)
}
