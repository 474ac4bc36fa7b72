//! The store, Debian's packages and the builder, each opened when a command first needs it.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use store_builder::{Builder, FetchUrl, Options};
use store_converge::Converge;
use store_core::{Result, Store};
use store_packages::{Debian, DebianSettings, LOCK_FILE};
use store_remote::Cluster;

use crate::cluster::ClusterFlags;
use crate::expression::current_folder;
use crate::interrupt;
use crate::machines::Backend;
use crate::settings::Settings;
use crate::ui::Ui;
use crate::variants::Variants;

pub(crate) const AGENT: &[u8] = include_bytes!(env!("STORE_AGENT"));

pub(crate) struct Session {
    settings: Settings,
    /// The folder of the entry file, from where the lock is looked for.
    folder: PathBuf,
    pub options: Options,
    pub tests: store_driver::Settings,
    pub variants: Variants,
    pub backend: Option<Backend>,
    pub cluster: ClusterFlags,
    /// Leave `store.lock` as it is, whatever has to be pinned.
    pub keep_lock: bool,
    store: OnceCell<Arc<Store>>,
    debian: OnceCell<Arc<Debian>>,
    builder: OnceCell<Builder>,
}

impl Session {
    pub(crate) fn new(settings: Settings, folder: &Path) -> Self {
        let jobs = std::thread::available_parallelism().map_or(1, usize::from);
        let options = Options { jobs, limits: settings.limits, ..Options::default() };
        let (store, debian, builder) = Default::default();
        let folder = folder.to_owned();
        Self {
            settings,
            folder,
            options,
            tests: store_driver::Settings { agent: AGENT, ..Default::default() },
            variants: Variants::default(),
            backend: None,
            cluster: ClusterFlags::default(),
            keep_lock: false,
            store,
            debian,
            builder,
        }
    }

    /// For a command that has no entry file.
    pub(crate) fn here(settings: Settings) -> crate::failure::Result<Self> {
        Ok(Self::new(settings, &current_folder()?))
    }

    /// Has this use the store that `other` has open.
    pub(crate) fn share_store(&mut self, other: &Self) -> Result<()> {
        self.store = other.store()?.clone().into();
        Ok(())
    }

    pub(crate) fn store(&self) -> Result<&Arc<Store>> {
        once(&self.store, || {
            let store = Arc::new(Store::open(&self.settings.root)?);
            interrupt::guard(store.clone()).map(|()| store)
        })
    }

    pub(crate) fn debian(&self) -> Result<&Arc<Debian>> {
        once(&self.debian, || {
            let Settings { mirrors, keyring, locked, offline, .. } = self.settings.clone();
            let (lock_file, keep_lock) = (self.lock_file(), self.keep_lock);
            let settings =
                DebianSettings { mirrors, keyring, lock_file, locked, offline, keep_lock };
            Ok(Arc::new(Debian::new(self.store()?.clone(), settings, Arc::new(Ui))))
        })
    }

    pub(crate) fn builder(&self) -> Result<&Builder> {
        once(&self.builder, || {
            let store = self.store()?;
            let mut builder =
                store_packages::new_builder(store.clone(), self.debian()?.clone(), Arc::new(Ui));
            builder.add_builtin("fetchurl", FetchUrl { offline: self.is_offline() });
            let settings = store_driver::Settings { jobs: self.options.jobs, ..self.tests.clone() };
            let harness = store_driver::Harness::new(store.clone(), settings.clone());
            builder.add_builtin("converge", Converge { harness, rerun: settings.rerun });
            store_driver::add_builtins(&mut builder, store.clone(), settings);
            self.settings
                .substituters(store)?
                .into_iter()
                .for_each(|it| builder.set_substituter(it));
            if let Some(cluster) = self.cluster.settings(self.is_offline())? {
                builder.set_executor(Cluster::new(store.clone(), cluster, Arc::new(Ui))?);
            }
            Ok(builder)
        })
    }

    pub(crate) fn is_offline(&self) -> bool {
        self.settings.offline
    }

    /// The top of the Git repository of the entry file, or else the folder of that.
    pub(crate) fn repository(&self) -> &Path {
        self.folder.ancestors().find(|folder| folder.join(".git").exists()).unwrap_or(&self.folder)
    }

    /// The nearest lock at or above the entry file within its repository, or else one beside it.
    pub(crate) fn lock_file(&self) -> PathBuf {
        let folders = self.folder.ancestors().take_while(|it| it.starts_with(self.repository()));
        let mut locks = folders.map(|folder| folder.join(LOCK_FILE));
        locks.find(|lock| lock.exists()).unwrap_or_else(|| self.folder.join(LOCK_FILE))
    }
}

fn once<T>(cell: &OnceCell<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}
