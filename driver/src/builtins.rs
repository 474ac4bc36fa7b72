//! The two derivations of the library's that need this crate: a boot image, and a test.

use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use store_builder::{Activity, Builtin, Job, Task, Verdict};
use store_core::{Derivation, Error, Result, Store, files};
use store_fuse::Exporter;
use store_machine::{Accelerator, Qemu};
use store_vmimage::{BootImage, Manifest};

use crate::logs::Log;
use crate::network::Network;
use crate::script::Script;
use crate::{Report, Settings};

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
    announcement: Once,
}

impl RunTest {
    pub(crate) fn new(store: Arc<Store>, settings: Settings) -> Self {
        let exporter = Arc::new(Exporter::new(store.clone()));
        Self { store, exporter, settings, announcement: Once::new() }
    }

    fn backend(&self, job: &Job<'_>) -> Result<(Qemu, Accelerator)> {
        let real = |variable| job.input(variable).map(|path| job.store.real_path(&path));
        let (tools, boot) = (real("qemu")?, BootImage(real("bootImage")?));
        let (store, exporter) = (self.store.clone(), self.exporter.clone());
        let (qemu, choice) = Qemu::new(store, exporter, tools, boot, self.settings.accelerator)?;
        self.announcement.call_once(|| job.progress.note(&choice.line));
        Ok((qemu, choice.accelerator))
    }
}

impl Builtin for RunTest {
    fn task(&self, derivation: &Derivation) -> Task {
        let name = derivation.variable("testName").unwrap_or_default();
        Task { activity: Activity::Test, name: String::from_utf8_lossy(name).into_owned() }
    }

    fn may_recall(&self, derivation: &Derivation) -> bool {
        !self.settings.rerun && derivation.variable("cache") == Some(b"1")
    }

    fn run(&self, job: &Job<'_>) -> Result<Verdict> {
        let (name, text, out) =
            (job.text("testName")?, job.text("testScript")?, job.output("out")?);
        let limit = Duration::from_secs(job.text("globalTimeout")?.parse().map_err(Error::input)?);
        let inputs = &job.derivation.input_sources;
        let manifests = Manifest::parse_all(job.store, job.text("machines")?, text, inputs)?;
        let (backend, accelerator) = self.backend(job)?;
        files::create_folder(&out)?;

        let log = Log::new(job.progress.clone(), name, &out);
        let script = Script::start(job, text, &job.input("python")?, &log)?;
        let start = Instant::now();
        let network = Network::new(job, &backend, manifests, &log, limit)?;
        let ending = script.serve(&network);
        let (machines, steps) = network.stop();
        let (error, failure) = ending?.unzip();
        let report = Report {
            name: name.to_owned(),
            passed: failure.is_none(),
            seconds: start.elapsed().as_secs_f64(),
            accelerator: format!("{accelerator:?}").to_lowercase(),
            failure,
            machines,
            steps,
        };
        report.write(&out)?;
        Ok(error.map_or(Verdict::Passed, Verdict::Failed))
    }
}
