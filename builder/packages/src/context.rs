//! The state that all package sources share: the store, the settings, and the loaded lock file.
//!
//! A package source is Debian, Python or container images. The lock file, `store.lock`, holds *pins*: the
//! exact version and hash of each package. An *entry* of that file holds the pins for one request: a set of
//! Debian packages to install, a Debian source package, a Python environment, or an image.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use store_builder::Progress;
use store_core::{Error, Result, Store};

use crate::image::build_program::ImageBuilder;
use crate::lock::changes::LockChanges;
use crate::lock::prune::PinKey;
use crate::lock::{InstallRequest, LockFile};

/// The user's settings for package sources.
#[derive(Clone, Debug)]
pub struct PackageSettings {
    /// The URLs of Debian mirrors, in the order in which to try them. If the list is empty, `store`
    /// chooses the mirrors itself.
    pub mirrors: Vec<String>,
    /// The base URL of a server that is laid out like Debian's snapshot service, which keeps every
    /// version that Debian has ever published. With `None`, no such server is used.
    pub archive: Option<String>,
    /// The file with the keys that sign Debian's archive. With `None`, Debian's own keys are downloaded.
    pub keyring: Option<PathBuf>,
    /// A container registry that is asked for every image, in place of the registry in the image's name.
    pub registry_mirror: Option<String>,
    /// The program that builds Dockerfiles. With `None`, no image may be built.
    pub image_builder: Option<ImageBuilder>,
    /// The path of the lock file, which need not exist yet.
    pub lock_file: PathBuf,
    /// Fail instead of pinning anything new.
    pub locked: bool,
    /// Do not use the network.
    pub offline: bool,
    /// Keep new pins in memory for this process, and do not write them to the lock file.
    pub pin_in_memory: bool,
}

/// What a package source needs in order to read and to add pins.
pub(crate) struct SourceContext {
    pub store: Arc<Store>,
    pub settings: PackageSettings,
    pub progress: Arc<dyn Progress>,
    /// When this context was created. A repository's package list that was downloaded after this
    /// time counts as up to date, whatever its age.
    pub start_time: SystemTime,
    /// This is `None` until the lock file is first needed.
    lock_file: Mutex<Option<LockFile>>,
    /// The keys of the lock file's entries that this process has asked for.
    used_keys: Mutex<BTreeSet<PinKey>>,
    /// If this is set, an entry may be pinned only if this earlier state of the lock file has it.
    pinnable: Mutex<Option<LockFile>>,
}

impl SourceContext {
    pub(crate) fn new(
        store: Arc<Store>,
        settings: PackageSettings,
        progress: Arc<dyn Progress>,
    ) -> Self {
        Self {
            store,
            settings,
            progress,
            start_time: SystemTime::now(),
            lock_file: Mutex::new(None),
            used_keys: Mutex::default(),
            pinnable: Mutex::new(None),
        }
    }

    /// Calls `access` with the loaded lock file. Other threads have to wait until `access` returns.
    pub(crate) fn with_lock_file<T>(
        &self,
        access: impl FnOnce(&mut LockFile) -> Result<T>,
    ) -> Result<T> {
        let mut loaded = self.lock_file.lock();
        let lock_file = match &mut *loaded {
            Some(lock_file) => lock_file,
            unloaded => unloaded.insert(LockFile::read(&self.settings.lock_file)?),
        };
        access(lock_file)
    }

    pub(crate) fn replace_lock_file(&self, lock_file: LockFile) {
        *self.lock_file.lock() = Some(lock_file);
    }

    /// Calls `pin` to add pins, and saves the result to disk and to `loaded`. `loaded` comes from
    /// [`Self::with_lock_file`]. `description` names what is being pinned, for messages.
    pub(crate) fn add_pins(
        &self,
        loaded: &mut LockFile,
        description: &str,
        pin: impl FnOnce(&mut LockFile) -> Result<()>,
    ) -> Result<()> {
        self.check_lock_may_change(&format!("it does not pin {description}"))?;
        let _pinning = self.lock_pinning()?;
        let path = &self.settings.lock_file;
        // The file is read again, because another process may have added pins since it was loaded.
        let on_disk = if self.settings.pin_in_memory { None } else { Some(LockFile::read(path)?) };
        let mut updated = on_disk.as_ref().unwrap_or(loaded).clone();
        self.progress.note(&format!("pinning {description}"));
        pin(&mut updated)?;
        if let Some(on_disk) = &on_disk {
            updated.write_if_changed(on_disk, path)?;
        }
        *loaded = updated;
        Ok(())
    }

    /// Notes that the entry for `key` is in use, so that [`Self::save_pruned`] keeps it. A package source
    /// calls this before it looks the entry up or pins it, and not inside [`Self::with_lock_file`].
    ///
    /// This fails if the entry is missing and [`Self::pin_only_entries_of`] forbids pinning it.
    pub(crate) fn record_use(&self, key: PinKey) -> Result<()> {
        let may_pin = self.pinnable.lock().as_ref().is_none_or(|earlier| earlier.has_entry(&key));
        if !may_pin && !self.with_lock_file(|lock_file| Ok(lock_file.has_entry(&key)))? {
            return Err(Error::input("it needs packages that are not pinned"));
        }
        self.used_keys.lock().insert(key);
        Ok(())
    }

    /// Calls [`Self::record_use`] for a set of Debian packages.
    pub(crate) fn record_set_use(&self, request: &InstallRequest) -> Result<()> {
        self.record_use(PinKey::Set(request.clone()))
    }

    /// Calls [`Self::record_use`] for a Debian source package.
    pub(crate) fn record_source_use(&self, name: &str) -> Result<()> {
        self.record_use(PinKey::Source(name.to_owned()))
    }

    /// From now on, allows an entry to be pinned only if `earlier` has it.
    pub(crate) fn pin_only_entries_of(&self, earlier: LockFile) {
        *self.pinnable.lock() = Some(earlier);
    }

    /// Replaces the file on disk with the loaded entries that this process has used. `before` is what the
    /// file contained when it was loaded.
    pub(crate) fn save_pruned(&self, before: &LockFile) -> Result<()> {
        let mut pruned = self.with_lock_file(|lock_file| Ok(lock_file.clone()))?;
        pruned.prune(&self.used_keys.lock());
        pruned.keep_dates_of(before);
        let changes = LockChanges::between(before, &pruned);
        if !changes.has_differences {
            return Ok(());
        }
        let lines = changes.lines().join("\n  ");
        self.check_lock_may_change(&format!("pruning would make these changes:\n  {lines}"))?;

        let path = &self.settings.lock_file;
        let pinning = self.lock_pinning()?;
        // Pins that another process has added may be for a Nix file that this process has not seen.
        if LockFile::read(path)? != *before {
            let message = format!("{} has changed while it was being pruned", path.display());
            return Err(Error::failure(message).hint("run the command again"));
        }
        pruned.write_if_changed(before, path)?;
        drop(pinning);
        self.replace_lock_file(pruned);
        Ok(())
    }

    /// Takes the store-wide mutex that a process holds while it uses the cached package lists or
    /// changes a lock file. Dropping the returned file releases the mutex.
    pub(crate) fn lock_pinning(&self) -> Result<File> {
        self.store.lock("apt")
    }

    /// Fails under `--locked`. `problem` says why the lock file would have to change.
    pub(crate) fn check_lock_may_change(&self, problem: &str) -> Result<()> {
        if self.settings.locked {
            let file = self.settings.lock_file.display();
            return Err(Error::input(format!("--locked forbids changing {file}, and {problem}"))
                .hint("run once without --locked"));
        }
        Ok(())
    }

    /// Fails under `--offline`. `download` names what would have to be downloaded.
    pub(crate) fn check_online(&self, download: &str) -> Result<()> {
        store_http::check_online(download, self.settings.offline)
    }
}
