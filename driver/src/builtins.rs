//! The two derivations of the library's that need this crate: a boot image, and a test.

use std::sync::{Arc, Once, OnceLock};
use std::time::Duration;

use store_builder::{Activity, Builtin, Job, Task, Verdict};
use store_core::{Derivation, Error, Result, Store, StorePath};
use store_fuse::Exporter;
use store_machine::{Accelerator, Backend, Qemu};
use store_vmimage::{BootImage, Key, Manifest};

use crate::measures::Measures;
use crate::plan::{Keys, Plan, Written};
use crate::rig::Rig;
use crate::{Settings, explore, forks, held};

static ANNOUNCEMENT: Once = Once::new();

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

pub(crate) struct RunTest {
    store: Arc<Store>,
    exporter: Arc<Exporter>,
    settings: Settings,
}

impl RunTest {
    pub(crate) fn new(store: Arc<Store>, settings: Settings) -> Self {
        let exporter = Arc::new(Exporter::new(store.clone()));
        Self { store, exporter, settings }
    }

    fn backend(&self, job: &Job<'_>) -> Result<(Qemu, Accelerator)> {
        let (tools, boot) = (job.store.real_path(&job.input("qemu")?), job.input("bootImage")?);
        let (store, exporter) = (self.store.clone(), self.exporter.clone());
        let (qemu, choice) = Qemu::new(store, exporter, tools, &boot, self.settings.accelerator)?;
        ANNOUNCEMENT.call_once(|| job.progress.note(&choice.line));
        Ok((qemu, choice.accelerator))
    }
}

impl Builtin for RunTest {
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
        let (name, script) = (job.text("testName")?, job.text("testScript")?);
        let limit = Duration::from_secs(job.text("globalTimeout")?.parse().map_err(Error::input)?);
        let (inputs, all) = (&job.derivation.input_sources, [script, job.text("cases")?].concat());
        let manifests = Manifest::parse_all(job.store, job.text("machines")?, &all, inputs)?;
        let (backend, accelerator) = self.backend(job)?;
        let host = Key::default().with(&(job.text("harness")?, backend.fingerprint()));
        let label = held(&self.settings.labels).get(job.path).cloned();
        let rig = Rig {
            job,
            settings: &self.settings,
            backend: &backend,
            accelerator: format!("{accelerator:?}").to_lowercase(),
            name,
            label: label.unwrap_or_else(|| name.to_owned()),
            measures: Measures::of(job, &manifests)?,
            manifests: manifests.into_iter().map(Arc::new).collect(),
            plan: plan(job, host, self.settings.forks.is_some())?,
            client: crate::client::compile(job)?,
            host,
            limit,
            prepared: OnceLock::new(),
            began: OnceLock::new(),
        };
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
