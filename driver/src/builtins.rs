//! The two derivations of the library's that need this crate: a boot image, and a test.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use store_builder::{Activity, Builtin, Job, PassedParts, Task, Verdict};
use store_core::{Derivation, Error, HistoryKey, Outputs, Result, Store, StorePath};
use store_fuse::Exporter;
use store_vmimage::{BootImage, Key, Manifest};

use crate::backends::Backends;
use crate::measures::Measures;
use crate::plan::{Keys, Plan, Written, tidy};
use crate::report::Report;
use crate::rig::Rig;
use crate::{Settings, TestSelection, explore, forks, held};

/// The attributes of a test's derivation that [`shared_attributes`] leaves out. The script and the cases
/// enter the keys step by step, and the others cannot change a verdict.
const NOT_SHARED: [&str; 7] =
    ["testScript", "cases", "name", "testName", "out", "cache", "interactive"];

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
    selection: TestSelection,
}

impl Harness {
    pub fn new(store: Arc<Store>, settings: Settings) -> Self {
        let exporter = Arc::new(Exporter::new(store.clone()));
        Self { store, exporter, settings, selection: TestSelection::default() }
    }

    pub(crate) fn with_selection(self, selection: TestSelection) -> Self {
        Self { selection, ..self }
    }

    #[allow(deprecated)]
    fn selected_cases(&self, test: &StorePath) -> Option<BTreeSet<String>> {
        let old = || Some(held(&self.settings.parts).get(test)?.iter().cloned().collect());
        self.selection.cases.get(test).cloned().or_else(old)
    }

    #[allow(deprecated)]
    fn label(&self, test: &StorePath) -> Option<String> {
        let old = || held(&self.settings.labels).get(test).cloned();
        self.selection.labels.get(test).cloned().or_else(old)
    }

    /// Its machines see the objects that `mentions` has. `plan` is told what snapshots have to fit.
    pub(crate) fn rig<'a>(
        &'a self,
        job: &'a Job<'a>,
        mentions: &str,
        tracked: bool,
        plan: impl FnOnce(Key) -> Result<Plan>,
    ) -> Result<Rig<'a>> {
        let (Self { store, exporter, settings, .. }, name) = (self, job.text("testName")?);
        let inputs = &job.derivation.input_sources;
        let mut manifests = Manifest::parse_all(store, job.text("machines")?, mentions, inputs)?;
        manifests.iter_mut().for_each(|it| it.tracked = tracked);
        let backends = Backends::new(job, (store, exporter), settings, &manifests)?;
        let host = Key::default().with(&(job.text("harness")?, backends.fingerprint()));
        let label = self.label(job.path);
        Ok(Rig {
            job,
            settings,
            selected_cases: self.selected_cases(job.path),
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
        self.settings
            .for_worker(self.selected_cases(path), self.label(path))
            .filter(|_| derivation.flag("interactive") != Some(true))
    }

    fn is_partial(&self, path: &StorePath) -> bool {
        self.settings.forks.is_some() || self.selected_cases(path).is_some()
    }

    fn input_history(&self, resolved: &Derivation) -> Option<HistoryKey> {
        Some(input_history(resolved))
    }

    fn passed_parts(&self, pass: &Outputs) -> Result<Option<PassedParts>> {
        let result = pass.get("out").ok_or_else(|| Error::input("a test has no output 'out'"))?;
        Report::read_passed_parts(&self.store.real_path(result))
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
        let verdict = keys.verdict.with(text);
        // A test without cases keeps no snapshot of a step.
        if written.is_empty() && !is_for_forks {
            return Ok(Keys { verdict, ..*keys });
        }
        let state = keys.state.with_contents(job.store, &job.derivation.input_sources, text)?;
        Ok(Keys { verdict, state })
    };
    let shared = shared_attributes(&job.derivation);
    let start = after(&Keys { verdict: Key::default(), state: host }, &shared)?;
    Plan::new(script.unwrap_or("start_all()"), &written, start, after)
}

/// Returns, as one text, the attributes that every step of a test depends on. A new attribute is
/// included unless it is added to [`NOT_SHARED`].
fn shared_attributes(test: &Derivation) -> String {
    let shared = test.env.iter().filter(|(name, _)| NOT_SHARED.iter().all(|other| *name != other));
    shared.map(|(name, value)| format!("{name}={value:?}\n")).collect()
}

/// Tests that have the same machines and the same `testScript` can share cases, and so share a history.
pub(crate) fn input_history(test: &Derivation) -> HistoryKey {
    let script = String::from_utf8_lossy(test.variable("testScript").unwrap_or_default());
    HistoryKey::of(&Key::default().with(&(shared_attributes(test), tidy(&script))).path())
}
