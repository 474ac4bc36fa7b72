//! The two built-in builders that this crate provides: `builtin:vm-test`, which runs a test, and
//! `builtin:boot-image`, which makes the kernel and initramfs that guests (QEMU machines) boot.
//!
//! A *built-in builder* is Rust code that builds a derivation inside this process. To *realise* a
//! derivation is to build it or to find its cached result, and a `BuildJob` is one such build. The
//! *agent* is our program inside each machine, which carries out the host's requests.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use store_builder::{Activity, BuildJob, Builder, Builtin, PassedParts, ProgressTask, Verdict};
use store_core::{Derivation, Error, HistoryKey, Outputs, Result, Store, StorePath};
use store_fuse::Exporter;
use store_vmimage::{BootImage, CacheKey, Manifest};

use crate::backends::Backends;
use crate::binaries::MachineBinaries;
use crate::case_tree::CaseTree;
use crate::context::TestContext;
use crate::instrumentation::TestInstrumentation;
use crate::report::TestReport;
use crate::settings::{TestSelection, TestSettings};
use crate::stopwatch::Stopwatch;
use crate::{cache_keys, case_runner, fork_server, python};

/// Lets `builder` realise tests and their boot images.
pub fn register_builtins(
    builder: &mut Builder,
    store: Arc<Store>,
    settings: TestSettings,
    selection: TestSelection,
) {
    builder.add_builtin("boot-image", BootImageBuiltin { agent: settings.agent });
    builder.add_builtin(
        "vm-test",
        VmTestBuiltin { harness: MachineHarness::new(store, settings), selection },
    );
}

/// Holds what a built-in builder needs in order to run machines.
pub struct MachineHarness {
    store: Arc<Store>,
    /// The file system server through which guests read the store.
    exporter: Arc<Exporter>,
    settings: TestSettings,
}

/// Says whether the agents of a derivation's machines can report which files and processes change.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ChangeTracking {
    Enabled,
    Disabled,
}

impl MachineHarness {
    pub fn new(store: Arc<Store>, settings: TestSettings) -> Self {
        let exporter = Arc::new(Exporter::new(store.clone()));
        Self { store, exporter, settings }
    }

    /// Reads the machines of the derivation that `job` realises, and sets up the back ends (QEMU or
    /// containers) that will run them.
    ///
    /// The machines can read the store objects whose paths occur in `script_text`. `build_tree`
    /// creates the tree of the test's scenarios (cases) and their pieces of Python (steps), and is
    /// given [`TestContext::host_key`], the cache key for what every snapshot depends on.
    pub(crate) fn create_context<'a>(
        &'a self,
        job: &'a BuildJob<'a>,
        script_text: &str,
        tracking: ChangeTracking,
        build_tree: impl FnOnce(CacheKey) -> Result<CaseTree>,
    ) -> Result<TestContext<'a>> {
        let Self { store, exporter, settings } = self;
        let name = job.attribute("testName")?;
        let inputs = &job.derivation.input_sources;
        let mut manifests =
            Manifest::parse_all(store, job.attribute("machines")?, script_text, inputs)?;
        for manifest in &mut manifests {
            manifest.tracks_changes = tracking == ChangeTracking::Enabled;
        }
        let backends = Backends::new(job, store, exporter, settings, &manifests)?;
        // The attribute `harness` is the hash of the sources of `store` itself.
        let host_key =
            CacheKey::default().with(&(job.attribute("harness")?, backends.fingerprint()));
        let instrumentation = TestInstrumentation::find(job, &manifests)?;
        let tree = build_tree(host_key)?;
        let timeout_seconds = job.attribute("globalTimeout")?.parse().map_err(Error::input)?;
        Ok(TestContext {
            job,
            settings,
            selected_cases: None,
            line_locator: None,
            backends,
            name,
            label: name.to_owned(),
            manifests: manifests.into_iter().map(Arc::new).collect(),
            tree,
            instrumentation,
            binaries: MachineBinaries::default(),
            python_client: None,
            host_key,
            global_timeout: Duration::from_secs(timeout_seconds),
            prepared_network: OnceLock::new(),
            stopwatch: Stopwatch::default(),
            fork_history: Arc::default(),
        })
    }
}

/// The builder `builtin:vm-test`.
struct VmTestBuiltin {
    harness: MachineHarness,
    selection: TestSelection,
}

impl Builtin for VmTestBuiltin {
    fn run(&self, job: &BuildJob<'_>) -> Result<Verdict> {
        let fork_settings = &self.harness.settings.forks;
        let script_text = [job.attribute("testScript")?, job.attribute("cases")?].concat();
        let build_tree =
            |host_key| cache_keys::build_case_tree(job, host_key, fork_settings.is_some());
        let mut context =
            self.harness.create_context(job, &script_text, ChangeTracking::Disabled, build_tree)?;
        context.python_client = Some(job.store.real_path(&python::compile_client(job)?));
        context.selected_cases = self.selection.cases.get(job.path);
        context.line_locator = self.selection.line_locators.get(job.path);
        if let Some(label) = self.selection.labels.get(job.path) {
            context.label.clone_from(label);
        }
        match fork_settings {
            Some(fork_settings) => fork_server::run(&context, fork_settings),
            None => case_runner::run(&context),
        }
    }

    fn task(&self, derivation: &Derivation) -> ProgressTask {
        let name = derivation.variable("testName").unwrap_or_default();
        ProgressTask { activity: Activity::Test, name: String::from_utf8_lossy(name).into_owned() }
    }

    fn may_use_cache(&self, derivation: &Derivation) -> bool {
        let TestSettings { rerun, capture, repeat, .. } = self.harness.settings;
        let is_cacheable = derivation.variable("cache") == Some(b"1");
        is_cacheable && !rerun && !capture && repeat.is_none()
    }

    fn worker_settings(&self, path: &StorePath, derivation: &Derivation) -> Option<String> {
        if derivation.flag("interactive") == Some(true) {
            return None;
        }
        self.harness.settings.for_worker(path, derivation, &self.selection)
    }

    fn is_partial(&self, path: &StorePath) -> bool {
        self.harness.settings.forks.is_some() || self.selection.cases.contains_key(path)
    }

    fn input_history(&self, resolved: &Derivation) -> Option<HistoryKey> {
        Some(cache_keys::input_history(resolved))
    }

    fn passed_parts(&self, pass: &Outputs) -> Result<Option<PassedParts>> {
        let result = pass.get("out").ok_or_else(|| Error::input("a test has no output 'out'"))?;
        TestReport::read_passed_parts(&self.harness.store.real_path(result))
    }
}

/// The builder `builtin:boot-image`.
struct BootImageBuiltin {
    /// The executable of the agent, which becomes the init of the initramfs.
    agent: &'static [u8],
}

impl Builtin for BootImageBuiltin {
    fn run(&self, job: &BuildJob<'_>) -> Result<Verdict> {
        let kernel = job.store.real_path(&job.input("kernel")?);
        BootImage(job.output("out")?).create(&kernel, self.agent)?;
        Ok(Verdict::Passed)
    }

    /// A boot image is cheap to make, but is still downloaded if possible. Another host's compiler
    /// produces a different agent, and so a different boot image. The snapshots that such a host
    /// has shared can be restored only with that host's boot image.
    fn is_worth_substituting(&self, _derivation: &Derivation) -> bool {
        true
    }
}
