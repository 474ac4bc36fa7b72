//! The two derivations of the library's that need this crate: a boot image, and a test.

use std::sync::{Arc, Once};
use std::time::Duration;

use store_builder::{Activity, Builtin, Job, Task, Verdict};
use store_core::{Derivation, Error, Result, Store, files};
use store_fuse::Exporter;
use store_machine::{Accelerator, Qemu};
use store_vmimage::{BootImage, Manifest};

use crate::logs::Log;
use crate::network::Network;
use crate::script::{Mode, Script};
use crate::{Settings, capacity, held};

static ANNOUNCEMENT: Once = Once::new();

pub(crate) struct MakeBootImage {
    pub agent: &'static [u8],
}

impl Builtin for MakeBootImage {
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
        let Settings { rerun, capture, .. } = self.settings;
        !rerun && !capture && derivation.variable("cache") == Some(b"1")
    }

    fn run(&self, job: &Job<'_>) -> Result<Verdict> {
        let (name, text, out) =
            (job.text("testName")?, job.text("testScript")?, job.output("out")?);
        let mode = match job.text("interactive")? {
            "1" => Mode::Prompt,
            _ if self.settings.debug => Mode::Debug,
            _ => Mode::Run,
        };
        let limit = Duration::from_secs(job.text("globalTimeout")?.parse().map_err(Error::input)?);
        let inputs = &job.derivation.input_sources;
        let manifests = Manifest::parse_all(job.store, job.text("machines")?, text, inputs)?;
        let (backend, accelerator) = self.backend(job)?;
        let memory = manifests.iter().map(|it| it.hardware.memory_size + capacity::OVERHEAD).sum();
        let _room = capacity::test(memory, self.settings.jobs, || job.check_wanted())?;
        files::create_folder(&out)?;

        let label = held(&self.settings.labels).get(job.path).cloned();
        let log = Log::new(
            job.progress.clone(),
            label.as_deref().unwrap_or(name),
            &out,
            self.settings.verbose,
        );
        let script = Script::start(job, text, mode, &log)?;
        let limit = (mode != Mode::Prompt).then_some(limit);
        let network = Network::new(job, &backend, manifests, &log, limit)?;
        if self.settings.capture {
            network.capture();
        }
        let ending = script.serve(&network);
        let mut report = network.stop(name)?;
        let (error, failure) = ending?.or_else(|| report.imported_failure()).unzip();
        (report.passed, report.failure) = (failure.is_none(), failure);
        report.interactive = mode == Mode::Prompt;
        report.accelerator = format!("{accelerator:?}").to_lowercase();
        report.write(&out)?;
        Ok(error.map_or(Verdict::Passed, Verdict::Failed))
    }
}
