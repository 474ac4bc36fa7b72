//! Debian's packages: from names, through the lock, to the derivations of a root.
//!
//! The host's apt chooses packages and checks their signatures. What it chose is pinned by hash in
//! the lock, and from then on no apt is needed.

mod apt;
pub(crate) mod archive;
mod available;
pub(crate) mod control;
mod download;
mod index;
mod install;
mod layers;
mod listing;
mod local;
pub(crate) mod lock;
pub(crate) mod mirrors;
pub(crate) mod package;
mod recipes;
mod repository;
mod source;
mod substitutes;
mod wanted;

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use store_core::{Error, ErrorCategory, Result, Store, files};

use self::control::Controls;
use self::index::Index;
use self::lock::{Lock, Names, Packages, Request};
use self::mirrors::Mirrors;
pub(crate) use self::recipes::Recipe;
use self::repository::Repositories;
pub use self::source::SourcePackage;
pub(crate) use self::wanted::{Wanted, WantedIndex};
use crate::python::Provenance;
use crate::{Builder, Progress, held};
use store_http as http;

pub const LOCK_FILE: &str = "store.lock";
const RELEASE: &str = "trixie";
/// The code that leads from a closure and a lock to the recipe of a root. Any edit of it, even of a
/// comment, changes the key of every shortcut.
const ROOT_SOURCES: [&str; 15] = [
    RELEASE,
    install::SCRIPT,
    install::LOCAL_SCRIPT,
    install::INITRD_SCRIPT,
    install::SELECTIONS_SCRIPT,
    install::CREATOR_SOURCE,
    include_str!("debian/control.rs"),
    include_str!("debian/layers.rs"),
    include_str!("debian/local.rs"),
    include_str!("debian/lock.rs"),
    include_str!("debian/package.rs"),
    include_str!("debian/recipes.rs"),
    include_str!("debian/repository.rs"),
    include_str!("debian/substitutes.rs"),
    include_str!("debian/wanted.rs"),
];

#[derive(Clone, Debug)]
pub struct DebianSettings {
    /// Archives to try, in order. If there are none, those of the host's apt are used.
    pub mirrors: Vec<String>,
    pub keyring: PathBuf,
    /// It need not exist yet.
    pub lock_file: PathBuf,
    /// Refuse to change the lock.
    pub locked: bool,
    /// Use no network.
    pub offline: bool,
    /// Pin what is missing for this process alone, and leave the file as it is.
    pub keep_lock: bool,
}

pub struct Debian {
    pub(crate) store: Arc<Store>,
    settings: DebianSettings,
    pub(crate) progress: Arc<dyn Progress>,
    mirrors: Mirrors,
    /// Read when first needed.
    lock: Mutex<Option<Lock>>,
    /// A line of name and version for each package of the mirror.
    listing: OnceLock<String>,
    /// A line of name and source package for each package of the mirror.
    source_names: OnceLock<String>,
    roots: Mutex<HashMap<Wanted, Recipe>>,
    pub(crate) provenance: Provenance,
    began: SystemTime,
}

impl Debian {
    pub fn new(store: Arc<Store>, settings: DebianSettings, progress: Arc<dyn Progress>) -> Self {
        let mirrors = Mirrors::new(settings.mirrors.clone());
        let ((lock, listing, source_names, roots, provenance), began) =
            (Default::default(), SystemTime::now());
        Self {
            store,
            settings,
            progress,
            mirrors,
            lock,
            listing,
            source_names,
            roots,
            provenance,
            began,
        }
    }

    /// The names of the mirror's packages, sorted. The lock is read while the caller goes through them.
    pub fn offered(self: &Arc<Self>) -> Result<impl Iterator<Item = &str>> {
        let debian = self.clone();
        // Whoever needs the lock next meets its error again.
        std::thread::spawn(move || debian.with_lock(|_| Ok(())));
        Ok(listing::entries(self.listing()?).map(|(name, _)| name))
    }

    /// The names of the packages that only the lock has.
    pub fn withdrawn(&self) -> Result<Vec<String>> {
        let offered = self.listing()?;
        self.with_lock(|lock| {
            let names = lock.versions().into_keys();
            Ok(names.filter(|it| listing::find(offered, it).is_none()).map(String::from).collect())
        })
    }

    /// The one that is pinned, or else the mirror's.
    pub fn version(&self, name: &str) -> Result<Option<String>> {
        match self.with_lock(|lock| Ok(lock.package(name).map(|it| it.version.clone())))? {
            None => Ok(listing::find(self.listing()?, name).map(String::from)),
            pinned => Ok(pinned),
        }
    }

    fn listing(&self) -> Result<&str> {
        if let Some(listing) = self.listing.get() {
            return Ok(listing);
        }
        // The lock alone serves a host without apt, or without a network.
        let listing = self.index().listing().or_else(|error| {
            self.with_lock(|lock| lock.has_base().then(String::new).ok_or(error))
        })?;
        Ok(self.listing.get_or_init(|| listing))
    }

    /// Pins every set of packages in the lock to what the mirror has now, and says what changed.
    pub fn update_lock(&self) -> Result<Vec<String>> {
        self.check_unlocked("it cannot be updated")?;
        let _apt = self.store.lock("apt")?;
        let old = Lock::read(&self.settings.lock_file)?;
        let index = self.index();
        let apt = index.open(true)?;
        let mut new = Lock::default();
        new.pin(&Request::default(), Packages::new(), &apt)?;
        // Only an expression says where further repositories are. Its next use pins them anew.
        files::remove(&self.store.cache_path(repository::CACHE))?;
        for request in old.requests().filter(|request| request.repositories.is_empty()) {
            match new.pin(&request, Packages::new(), &apt) {
                // They are described as they once were. Their next use pins them as they are.
                Err(error)
                    if !request.local.is_empty() && error.category == ErrorCategory::Input =>
                {
                    let list = old.describe(&request);
                    self.progress
                        .note(&format!("{list} cannot be installed now, so is not pinned"));
                }
                result => result?,
            }
        }
        for (at, name) in old.source_names().enumerate() {
            self.pin_source(&mut new, name, at == 0)?;
        }
        for (wanted, files) in old.python_sets() {
            new.add_python(wanted.clone(), files.clone());
            held(&self.provenance.due).insert(wanted.clone());
        }
        new.write(&self.settings.lock_file)?;
        let (before, after) = (old.versions(), new.versions());
        let names: BTreeSet<_> = before.keys().chain(after.keys()).collect();
        let changes =
            names.into_iter().filter_map(|name| match (before.get(name), after.get(name)) {
                (Some(old), Some(new)) => (old != new).then(|| format!("{name} {old} -> {new}")),
                (None, Some(new)) => Some(format!("{name} {new} added")),
                (old, None) => old.map(|old| format!("{name} {old} removed")),
            });
        let changes = changes.collect();
        *held(&self.lock) = Some(new);
        Ok(changes)
    }

    /// Stands for all that decides, beside a derivation, which roots it is built in. A user's own
    /// packages are inputs of the derivation.
    pub(crate) fn fingerprint(&self) -> Result<String> {
        // Not the file: another process may have changed that, and ours may have pinned more.
        // JSON is several times quicker to write than the lock's TOML.
        let lock = self.with_lock(|it| Ok(serde_json::to_string(it).expect("it is plain data")))?;
        let mut hasher = blake3::Hasher::new();
        for part in ROOT_SOURCES.into_iter().chain([lock.as_str()]) {
            hasher.update(blake3::hash(part.as_bytes()).as_bytes());
        }
        Ok(hasher.finalize().to_string())
    }

    /// What apt, the keyring and the mirrors are, or why they will not do; one line for each.
    pub fn check(&self) -> [(&'static str, Result<String>); 3] {
        let keyring = apt::read_keyring(&self.settings.keyring);
        [
            ("apt", apt::version()),
            ("keyring", keyring.map(|_| self.settings.keyring.display().to_string())),
            ("mirror", self.check_mirror()),
        ]
    }

    /// The packages that installing `wanted` on the base leads to, the base's own included.
    fn resolve(&self, wanted: &Names) -> Result<Packages> {
        self.resolve_with(wanted, &Controls::new(), &Repositories::new())
    }

    /// The same, with the user's own packages in `local` installed too. Those are not among them.
    fn resolve_with(
        &self,
        wanted: &Names,
        local: &Controls,
        further: &Repositories,
    ) -> Result<Packages> {
        let request = &request(wanted, local, further);
        self.with_lock(|lock| {
            if let Some(packages) = lock.installs(request) {
                return Ok(packages);
            }
            self.extend_lock(lock, &lock.describe(request), |lock| {
                let apt = self.index().open(false)?;
                lock.pin(&Request::default(), Packages::new(), &apt)?;
                lock.pin(request, self.offers(further, Duration::ZERO)?, &apt)
            })?;
            Ok(lock.installs(request).expect("it was just pinned"))
        })
    }

    /// Has `pin` add `what` to the lock and to its file.
    pub(crate) fn extend_lock(
        &self,
        lock: &mut Lock,
        what: &str,
        pin: impl FnOnce(&mut Lock) -> Result<()>,
    ) -> Result<()> {
        self.check_unlocked(&format!("it does not pin {what}"))?;
        let _apt = self.store.lock("apt")?;
        // Another process may have added to it.
        let mut current = match self.settings.keep_lock {
            true => lock.clone(),
            false => Lock::read(&self.settings.lock_file)?,
        };
        self.progress.note(&format!("pinning {what}"));
        pin(&mut current)?;
        if !self.settings.keep_lock {
            current.write(&self.settings.lock_file)?;
        }
        *lock = current;
        Ok(())
    }

    pub(crate) fn with_lock<T>(&self, work: impl FnOnce(&mut Lock) -> Result<T>) -> Result<T> {
        let mut slot = held(&self.lock);
        match &mut *slot {
            Some(lock) => work(lock),
            None => work(slot.insert(Lock::read(&self.settings.lock_file)?)),
        }
    }

    pub(crate) fn check_unlocked(&self, problem: &str) -> Result<()> {
        let file = self.settings.lock_file.display();
        if self.settings.locked {
            return Err(Error::input(format!("--locked forbids changing {file}, and {problem}"))
                .hint("run once without --locked"));
        }
        Ok(())
    }

    pub(crate) fn check_online(&self, need: &str) -> Result<()> {
        http::check_online(need, self.settings.offline)
    }

    fn index(&self) -> Index<'_> {
        Index::new(self)
    }
}

pub(crate) fn add_builtins(builder: &mut Builder) {
    builder.add_builtin(wanted::BUILTIN, wanted::Describe);
    builder.add_builtin(local::BUILTIN, local::Adopt);
    builder.add_builtin(substitutes::BUILTIN, substitutes::Offer);
    builder.add_builtin(download::BUILTIN, download::Download(builder.debian.clone()));
    builder.add_builtin(archive::BUILTIN, archive::Unpack);
    builder.add_builtin(available::BUILTIN, available::Gather);
    builder.add_builtin(install::BUILTIN, install::Install);
}

fn request(names: &Names, local: &Controls, further: &Repositories) -> Request {
    Request { names: names.clone(), local: local.clone(), repositories: repository::ids(further) }
}
