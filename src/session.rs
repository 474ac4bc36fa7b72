//! Connects the crates for one subcommand. A [`Session`] opens the store, the Debian package source
//! and the builder, each when it is first needed.
//!
//! The *entry file* is the Nix file that the user has named on the command line. The *lock file*,
//! `store.lock`, pins the versions of a project's Debian packages.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::thread;

use store_builder::{Builder, FetchUrl, Progress, RealiseOptions};
use store_converge::ConvergeBuiltin;
use store_core::{Result, Store};
use store_driver::TestSelection;
use store_eval_host::{
    ErrorList, EvalMode, Evaluation, Expression, HostServices, HostSettings, Variants,
    current_directory, enclosing_repository,
};
use store_packages::{LOCK_FILE, PackageSettings, PackageSources};
use store_remote::{BinaryCache, Cluster, Substituters};

use crate::flags::cluster::ClusterFlags;
use crate::progress::TerminalProgress;
use crate::settings::GlobalSettings;
use crate::{eviction, interrupt, terminal};

/// The agent: a statically linked program that runs inside each test machine and executes commands
/// there. `build.rs` builds it.
pub(crate) const AGENT_BINARY: &[u8] = include_bytes!(env!("STORE_AGENT"));
/// The hash of the sources of `store`, from `build.rs`. Cache keys include it, so that another version
/// of `store` never uses this version's cached results.
pub(crate) const SOURCE_HASH: &str = env!("STORE_HARNESS");

/// The state of one subcommand. Set the public fields before anything is evaluated or built.
///
/// The store and the builder are reached through the trait [`HostServices`].
pub(crate) struct Session {
    settings: GlobalSettings,
    /// The directory of the entry file. The search for `store.lock` starts here.
    directory: PathBuf,
    pub build_options: RealiseOptions,
    pub test_settings: store_driver::TestSettings,
    /// The packages that the flags ask to build in another way, such as with coverage, or to replace.
    pub variants: Variants,
    /// The default for the machine option `virtualisation.backend`.
    pub backend: Option<&'static str>,
    /// The flags that send builds and tests to remote workers.
    pub cluster: ClusterFlags,
    /// Whether to leave `store.lock` unchanged. The versions of new packages are then kept only in
    /// memory.
    pub keep_lock_file: bool,
    /// Runs the command of `store run --vm`.
    pub guest_runner: Option<store_run::GuestRunner>,
    store: OnceCell<Arc<Store>>,
    debian: OnceCell<Arc<PackageSources>>,
    substituters: OnceCell<Option<Substituters>>,
    builder: OnceCell<Builder>,
}

impl Session {
    /// Creates a session for an entry file in `directory`.
    pub(crate) fn new(settings: GlobalSettings, directory: &Path) -> Self {
        Self {
            directory: directory.to_owned(),
            build_options: RealiseOptions {
                jobs: core_count(),
                limits: settings.limits,
                ..RealiseOptions::default()
            },
            test_settings: store_driver::TestSettings {
                agent: AGENT_BINARY,
                ..store_driver::TestSettings::default()
            },
            variants: Variants::default(),
            backend: None,
            cluster: ClusterFlags::default(),
            keep_lock_file: false,
            guest_runner: None,
            store: OnceCell::new(),
            debian: OnceCell::new(),
            substituters: OnceCell::new(),
            builder: OnceCell::new(),
            settings,
        }
    }

    /// Creates a session for a subcommand that has no entry file.
    pub(crate) fn in_current_directory(settings: GlobalSettings) -> Result<Self> {
        Ok(Self::new(settings, &current_directory()?))
    }

    /// Evaluates `expression` in the default mode. The evaluation takes over the session.
    pub(crate) fn evaluate(self, expression: &Expression) -> Result<Evaluation, ErrorList> {
        Evaluation::new(expression, Rc::new(self), EvalMode::default())
    }

    /// Makes this session use the open store of `other`, instead of opening the store a second time.
    pub(crate) fn share_store(&mut self, other: &Self) -> Result<()> {
        self.store = other.store()?.clone().into();
        Ok(())
    }

    /// Returns the nearest `store.lock` at or above the entry file, within its Git repository. If there
    /// is none, returns the path at which to create one beside the entry file.
    pub(crate) fn lock_file(&self) -> PathBuf {
        let repository = self.repository();
        self.directory
            .ancestors()
            .take_while(|directory| directory.starts_with(repository))
            .map(|directory| directory.join(LOCK_FILE))
            .find(|file| file.exists())
            .unwrap_or_else(|| self.directory.join(LOCK_FILE))
    }

    /// Returns the binary caches to download from, or `None` if there are none. With `--offline`, only
    /// caches in local directories are used.
    pub(crate) fn substituters(&self) -> Result<Option<&Substituters>> {
        let substituters = get_or_try_init(&self.substituters, || {
            let urls = self.settings.substituters.iter();
            let mut caches = urls.map(|url| BinaryCache::new(url)).collect::<Result<Vec<_>>>()?;
            caches.retain(|cache| cache.is_local() || !self.settings.offline);
            if caches.is_empty() {
                return Ok(None);
            }
            let store = self.store()?;
            let trusted_keys = self.settings.trusted_keys(store)?;
            Ok(Some(Substituters::new(store.clone(), caches, trusted_keys, self.progress())))
        })?;
        Ok(substituters.as_ref())
    }

    /// Creates a builder that runs only those cases (named scenarios of a test) that are in
    /// `selection`. The session's own builder runs all cases.
    pub(crate) fn new_builder(&self, selection: TestSelection) -> Result<Builder> {
        let store = self.store()?;
        let mut builder =
            store_packages::new_builder(store.clone(), self.debian()?.clone(), self.progress());
        builder.add_builtin("fetchurl", FetchUrl { offline: self.settings.offline });
        let settings = store_driver::TestSettings {
            jobs: self.build_options.jobs,
            ..self.test_settings.clone()
        };
        let harness = store_driver::MachineHarness::new(store.clone(), settings.clone());
        builder.add_builtin("converge", ConvergeBuiltin { harness, rerun: settings.rerun });
        if let Some(runner) = &self.guest_runner {
            runner.register(
                &mut builder,
                store_driver::MachineHarness::new(store.clone(), settings.clone()),
            );
        }
        store_driver::register_builtins(&mut builder, store.clone(), settings, selection);
        if let Some(substituters) = self.substituters()? {
            builder.set_substituter(substituters.clone());
        }
        if let Some(cluster) = self.cluster.to_settings(self.settings.offline)? {
            builder.set_executor(Cluster::new(store.clone(), cluster, self.progress())?);
        }
        Ok(builder)
    }
}

impl HostServices for Session {
    fn host_settings(&self) -> HostSettings {
        HostSettings {
            build_options: self.build_options,
            offline: self.settings.offline,
            variants: self.variants.clone(),
            backend: self.backend,
            accelerator: self.test_settings.accelerator,
            cluster_fingerprint: self.cluster.fingerprint(),
            source_hash: SOURCE_HASH,
        }
    }

    fn store(&self) -> Result<&Arc<Store>> {
        get_or_try_init(&self.store, || {
            let settings = self.settings.clone().without_eviction_if(self.build_options.dry_run);
            let store = eviction::open_store(&settings)?;
            interrupt::install_handler(store.clone())?;
            Ok(store)
        })
    }

    fn debian(&self) -> Result<&Arc<PackageSources>> {
        get_or_try_init(&self.debian, || {
            let settings = PackageSettings {
                mirrors: self.settings.mirrors.clone(),
                archive: self.settings.archive.clone(),
                keyring: self.settings.keyring.clone(),
                registry_mirror: self.settings.registry_mirror.clone(),
                image_builder: self.settings.image_builder,
                lock_file: self.lock_file(),
                locked: self.settings.locked,
                offline: self.settings.offline,
                pin_in_memory: self.keep_lock_file,
            };
            Ok(Arc::new(PackageSources::new(self.store()?.clone(), settings, self.progress())))
        })
    }

    fn builder(&self) -> Result<&Builder> {
        get_or_try_init(&self.builder, || self.new_builder(TestSelection::default()))
    }

    fn progress(&self) -> Arc<dyn Progress> {
        Arc::new(TerminalProgress)
    }

    fn repository(&self) -> &Path {
        enclosing_repository(&self.directory).unwrap_or(&self.directory)
    }

    fn print_message(&self, text: &str) {
        terminal::eprint(text);
    }
}

/// Returns the number of cores that this process may use.
pub(crate) fn core_count() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Stands in for `OnceCell::get_or_try_init`, which is not stable yet.
fn get_or_try_init<T>(cell: &OnceCell<T>, create: impl FnOnce() -> Result<T>) -> Result<&T> {
    if let Some(value) = cell.get() {
        return Ok(value);
    }
    let value = create()?;
    Ok(cell.get_or_init(|| value))
}
