//! Debian as a *source* of packages (not to be confused with Debian's source packages): from package names,
//! through the lock file `store.lock`, to root file systems.
//!
//! 1. In Nix, `pkgs.NAME` is a small *marker* object that names a package (`marker`). A build or a test's
//!    machine gets the packages of all markers in its closure (`selection`).
//! 2. Debian's signed lists of packages are downloaded (`index`), and a sandboxed apt chooses versions and
//!    dependencies from them for that set of names (`resolver`). The choice is pinned by hash in the lock
//!    file, after which neither the lists nor apt are needed. In the code, an *index* is one signed
//!    release file with the lists that it names.
//! 3. `recipes` generates the derivations that download the pinned packages (`download`) and install them
//!    in layers (`install`).
//!
//! This file has [`DebianSource`], which does the second step and answers questions about packages.

mod apt;
pub(crate) mod archive;
pub(crate) mod control;
pub(crate) mod deb_file;
mod download;
mod host_apt;
mod index;
pub(crate) mod install;
mod keys;
mod layers;
mod listing;
mod local;
mod marker;
mod mirror;
mod mirrors;
mod offline_repository;
pub(crate) mod package;
mod package_list;
pub(crate) mod recipes;
mod release;
mod repository;
mod resolver;
pub(crate) mod selection;
mod signature;
mod snapshot;
pub(crate) mod source_package;
mod stanza;
mod unpack;
mod version;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use store_builder::Builder;
use store_core::{Error, ErrorCategory, ErrorKind, Result};

use self::control::LocalPackages;
use self::index::{IndexCache, ListKind, SOURCE_LISTING_FILE, VERSION_LISTING_FILE};
use self::mirrors::Mirrors;
use self::package::{BinaryPackage, PackageMap, PackageNames, is_package_name};
use self::repository::Repositories;
use self::resolver::Resolver;
use self::source_package::SourcePackage;
use crate::context::SourceContext;
use crate::lock::{InstallRequest, LockFile};

/// The `builder` attribute of all this source's derivations starts with this.
pub(crate) const BUILDER_PREFIX: &[u8] = b"builtin:debian-";

pub(crate) fn register_builtins(builder: &mut Builder, debian: &Arc<DebianSource>) {
    builder.add_builtin("debian-package", marker::NamedPackagesMarker);
    builder.add_builtin("debian-local", marker::LocalPackagesMarker);
    builder.add_builtin("debian-rebuilt", marker::RebuiltPackagesMarker);
    builder.add_builtin(download::BUILTIN, download::DownloadDeb(debian.clone()));
    builder.add_builtin(unpack::BUILTIN, unpack::UnpackDebs);
    builder.add_builtin(offline_repository::BUILTIN, offline_repository::CreateRepository);
    builder.add_builtin(install::BUILTIN, install::InstallLayer);
}

/// Looks Debian packages up in the lock file and on the mirror, and pins them.
pub(crate) struct DebianSource {
    pub context: Arc<SourceContext>,
    mirrors: Mirrors,
    /// The version of each package on the mirror, in the format of [`listing`].
    version_listing: OnceLock<String>,
    /// The source package of each package on the mirror, in the format of [`listing`].
    source_listing: OnceLock<String>,
}

impl DebianSource {
    pub(crate) fn new(context: Arc<SourceContext>) -> Self {
        Self {
            mirrors: Mirrors::new(context.clone()),
            context,
            version_listing: OnceLock::new(),
            source_listing: OnceLock::new(),
        }
    }

    /// Returns all packages of a system on which `names` and the user's own packages `local` are installed.
    /// The result includes the base system, but not `local` itself. The set is pinned first if necessary.
    fn resolve(
        &self,
        names: &PackageNames,
        local: &LocalPackages,
        repositories: &Repositories,
    ) -> Result<PackageMap> {
        let request = &install_request(names, local, repositories);
        self.context.record_set_use(request)?;
        self.context.with_lock_file(|lock_file| {
            if let Some(packages) = lock_file.pinned_packages(request) {
                return Ok(packages);
            }
            self.context.add_pins(lock_file, &lock_file.describe(request), |lock_file| {
                let resolver = self.resolver(lock_file)?;
                lock_file.add_missing_dates(|name, package| resolver.find_listed(name, package));
                lock_file.pin_base(&resolver)?;
                let offered =
                    repository::offered_packages(&self.context, repositories, Duration::ZERO)?;
                lock_file.pin(request, offered, &resolver)
            })?;
            Ok(lock_file.pinned_packages(request).expect("it was just pinned"))
        })
    }

    /// Like [`Self::resolve`], for packages that all come from Debian.
    fn resolve_names(&self, names: &PackageNames) -> Result<PackageMap> {
        self.resolve(names, &LocalPackages::new(), &Repositories::new())
    }

    /// Returns the packages of the base system: the essential ones and apt, with their dependencies.
    fn base_packages(&self) -> Result<PackageMap> {
        self.resolve_names(&PackageNames::new())
    }

    /// Downloads the current package lists, and pins in `new` what `old` pins. The caller holds
    /// [`SourceContext::lock_pinning`].
    pub(crate) fn pin_again(&self, old: &LockFile, new: &mut LockFile) -> Result<()> {
        let has_sources = old.source_names().next().is_some();
        if !has_sources && old.requests().next().is_none() && !old.images.is_empty() {
            // The project uses only container images, so Debian's package lists are not needed.
            return Ok(());
        }
        let kind = if has_sources { ListKind::Source } else { ListKind::Binary };
        let resolver = Resolver::new(self.indexes(), &self.indexes().refresh(kind)?)?;
        new.pin_base(&resolver)?;
        // The URLs of third-party repositories are only in Nix code, not in the lock file. So the sets of
        // packages that use such a repository are dropped, and are pinned again on their next use.
        repository::clear_cache(&self.context.store)?;
        for request in old.requests().filter(|request| request.repositories.is_empty()) {
            match new.pin(&request, PackageMap::new(), &resolver) {
                // The lock file describes the user's own packages as they once were, which may no longer be
                // installable. The set is then dropped, and its next use pins it with the current packages.
                Err(error)
                    if !request.local.is_empty() && error.category == ErrorCategory::Input =>
                {
                    let names = old.describe(&request);
                    self.context
                        .progress
                        .note(&format!("{names} cannot be installed now, so is not pinned"));
                }
                result => result?,
            }
        }
        for name in old.source_names() {
            self.pin_source_package(new, name)?;
        }
        new.keep_dates_of(old);
        Ok(())
    }

    /// Returns the names of the packages on the mirror, in sorted order.
    pub(crate) fn mirror_names(&self) -> Result<impl Iterator<Item = &str>> {
        Ok(listing::entries(self.version_listing()?).map(|(name, _)| name))
    }

    /// Returns the names of the pinned packages that the mirror no longer has.
    pub(crate) fn withdrawn_names(&self) -> Result<Vec<String>> {
        let on_mirror = self.version_listing()?;
        self.context.with_lock_file(|lock_file| {
            let pinned = lock_file.packages().keys();
            Ok(pinned.filter(|name| listing::find(on_mirror, name).is_none()).cloned().collect())
        })
    }

    /// Returns the pinned version of a package, or else the mirror's version.
    pub(crate) fn version(&self, name: &str) -> Result<Option<String>> {
        if let Some(version) = self.with_pinned_package(name, |package| package.version.clone())? {
            return Ok(Some(version));
        }
        Ok(listing::find(self.version_listing()?, name).map(String::from))
    }

    /// Returns the name of the source package of the binary package `name`, if that is known.
    pub(crate) fn source_name(&self, name: &str) -> Result<Option<String>> {
        if let Some(source) = self.with_pinned_package(name, BinaryPackage::source_name)? {
            return Ok(Some(source));
        }
        Ok(listing::find(self.source_listing(), name).map(String::from))
    }

    /// Pins the source package that is called `name`, or that builds the binary package `name`. Returns
    /// the source package's name and its entry in the lock file.
    pub(crate) fn source_package(&self, name: &str) -> Result<(String, SourcePackage)> {
        let name = self.source_name(name)?.unwrap_or_else(|| name.to_owned());
        self.context.record_source_use(&name)?;
        let source = self.context.with_lock_file(|lock_file| {
            if lock_file.source(&name).is_none() {
                self.context.add_pins(
                    lock_file,
                    &format!("the source of {name}"),
                    |lock_file| self.pin_source_package(lock_file, &name),
                )?;
            }
            Ok(lock_file.source(&name).cloned().expect("it was just pinned"))
        })?;
        Ok((name, source))
    }

    /// Finds the binary packages that installing `names` may bring in, and returns those of their source
    /// packages that are in `sources`. Unpinned names are resolved in an unsaved copy of the lock file.
    pub(crate) fn sources_installed_with(
        &self,
        sources: &PackageNames,
        names: &PackageNames,
    ) -> Result<PackageNames> {
        let mut lock_file = self.context.with_lock_file(|lock_file| Ok(lock_file.clone()))?;
        let unpinned: PackageNames = names
            .iter()
            .filter(|name| !lock_file.packages().contains_key(*name))
            .cloned()
            .collect();
        let needs_apt = !unpinned.is_empty() || !lock_file.has_base();
        if needs_apt
            && listing::entries(self.source_listing()).any(|(_, source)| sources.contains(source))
        {
            let _pinning = self.context.lock_pinning()?;
            let resolver = self.resolver(&lock_file)?;
            lock_file.pin_base(&resolver)?;
            let mut pin = |names: PackageNames| {
                lock_file.pin(
                    &InstallRequest { names, ..InstallRequest::default() },
                    PackageMap::new(),
                    &resolver,
                )
            };
            // The packages may be meant for different machines and conflict. In that case, each is tried by
            // itself.
            if pin(unpinned.clone()).is_err() {
                for name in unpinned {
                    let _ = pin([name].into());
                }
            }
        }
        let installed = lock_file.possible_dependencies(names).into_values();
        Ok(installed
            .map(BinaryPackage::source_name)
            .filter(|source| sources.contains(source))
            .collect())
    }

    /// Returns the version of each package that the third-party repositories in the list `json` offer, or
    /// that is pinned from them. A pinned version takes precedence.
    pub(crate) fn repository_versions(&self, json: &str) -> Result<BTreeMap<String, String>> {
        let repositories = repository::parse_list(json)?;
        let ids = repository::ids(&repositories);
        let pinned =
            self.context.with_lock_file(|lock_file| Ok(lock_file.third_party_versions(&ids)))?;
        let max_age = if pinned.is_empty() { Duration::ZERO } else { repository::MAX_LIST_AGE };
        let offered = match repository::offered_packages(&self.context, &repositories, max_age) {
            Ok(offered) => offered,
            // The pins are enough for a host that has no network.
            Err(_) if !pinned.is_empty() => PackageMap::new(),
            Err(error) => return Err(error),
        };
        Ok(offered
            .into_iter()
            .map(|(name, package)| (name, package.version))
            .chain(pinned)
            .collect())
    }

    /// Checks that a mirror works, that its lists are properly signed, and that apt runs. Returns the name
    /// and result of each check.
    pub(crate) fn check_host(&self) -> [(&'static str, Result<String>); 3] {
        let not_checked = |cause| Err(Error::host(format!("not checked, because of the {cause}")));
        let refreshed = self
            .context
            .lock_pinning()
            .and_then(|pinning| Ok((pinning, self.indexes().refresh(ListKind::Binary)?)));
        let (mirror, keyring, apt) = match refreshed {
            Ok((_pinning, indexes)) => {
                let keys = match &self.context.settings.keyring {
                    Some(file) => file.display().to_string(),
                    None => "Debian's keys".into(),
                };
                let apt = Resolver::new(self.indexes(), &indexes)
                    .and_then(|resolver| resolver.apt()?.version());
                let mirrors = Vec::from_iter(indexes.iter().map(|index| index.mirror.as_str()));
                (Ok(mirrors.join(" ")), Ok(format!("the lists are signed with {keys}")), apt)
            }
            Err(error) if error.kind == ErrorKind::Signature => {
                (Ok("a mirror answers".into()), Err(error), not_checked("keyring"))
            }
            Err(error) => (Err(error), not_checked("mirror"), not_checked("mirror")),
        };
        [("mirror", mirror), ("keyring", keyring), ("apt", apt)]
    }

    /// Adds the source package `name` to `lock_file`. The caller holds [`SourceContext::lock_pinning`].
    fn pin_source_package(&self, lock_file: &mut LockFile, name: &str) -> Result<()> {
        let unknown_error =
            || Error::input(format!("Debian has no package or source package '{name}'"));
        if !is_package_name(name) {
            return Err(unknown_error());
        }
        let cache = self.indexes();
        let current = cache.current(ListKind::Source, &lock_file.index_dates())?;
        let binary_lists = cache.read_lists(&current, ListKind::Binary)?;
        let versions_in = |indexes| -> Result<_> {
            let source_lists = cache.read_lists(indexes, ListKind::Source)?;
            Ok(SourcePackage::versions(name, &source_lists, &binary_lists))
        };
        let mut versions = versions_in(&current)?;

        // A package that `store` rebuilds from this source has to have the same version as the source's
        // other binary packages, which might still come from Debian. So the source of the pinned versions
        // is preferred to the newest.
        let pinned: Vec<_> = lock_file
            .packages()
            .iter()
            .filter(|(_, package)| package.source_name() == name)
            .collect();
        let is_pinned =
            |source: &SourcePackage| pinned.iter().any(|(_, binary)| source.has_built(binary));
        if !versions.iter().any(is_pinned) && self.mirrors.snapshot_service().is_some() {
            let dropped = pinned.iter().filter(|(name, binary)| {
                package_list::find_file(&binary_lists, name, binary).is_none()
            });
            let dates: BTreeSet<_> = dropped.filter_map(|(_, binary)| binary.index()).collect();
            let mut earlier = Vec::new();
            for date in dates {
                earlier.push(cache.at_date(ListKind::Source, date).map_err(|error| {
                    error.hint(format!(
                        "the mirrors have dropped the pinned version of {name}: try again later, or run \
                         `store lock --update`"
                    ))
                })?);
            }
            versions.extend(versions_in(&earlier)?.into_iter().filter(is_pinned));
        }
        let source = versions.iter().find(|source| is_pinned(source)).or(versions.last());
        let source = source.cloned().ok_or_else(unknown_error)?;
        lock_file.add_source(name, source);
        Ok(())
    }

    /// Applies `read` to the package `name`, if that is pinned.
    fn with_pinned_package<T>(
        &self,
        name: &str,
        read: impl FnOnce(&BinaryPackage) -> T,
    ) -> Result<Option<T>> {
        self.context.with_lock_file(|lock_file| Ok(lock_file.packages().get(name).map(read)))
    }

    fn version_listing(&self) -> Result<&str> {
        if let Some(listing) = self.version_listing.get() {
            return Ok(listing);
        }
        let listing = match self.read_listing(VERSION_LISTING_FILE) {
            Ok(listing) => listing,
            // The pins are enough for a host that has no network.
            Err(_) if self.context.with_lock_file(|lock_file| Ok(lock_file.has_base()))? => {
                String::new()
            }
            Err(error) => return Err(error),
        };
        Ok(self.version_listing.get_or_init(|| listing))
    }

    /// Returns the source package of each package on the mirror. The listing is empty if the mirror cannot
    /// be reached.
    fn source_listing(&self) -> &str {
        self.source_listing
            .get_or_init(|| self.read_listing(SOURCE_LISTING_FILE).unwrap_or_default())
    }

    /// Returns the contents of a listing, however old it is. Downloads the lists if there is no listing yet.
    fn read_listing(&self, file_name: &str) -> Result<String> {
        let cache = self.indexes();
        if let Some(listing) = cache.read_listing(file_name)? {
            return Ok(listing);
        }
        let lock_dates = self.context.with_lock_file(|lock_file| Ok(lock_file.index_dates()))?;
        let _pinning = self.context.lock_pinning()?;
        let indexes = cache.current(ListKind::Binary, &lock_dates)?;
        // If the lists have just been downloaded, the listings have been written too.
        if cache.read_listing(file_name)?.is_none() {
            cache.write_listings(&indexes)?;
        }
        Ok(cache.read_listing(file_name)?.unwrap_or_default())
    }

    /// Returns a resolver for adding to `lock_file`. The caller holds [`SourceContext::lock_pinning`].
    fn resolver(&self, lock_file: &LockFile) -> Result<Resolver<'_>> {
        let current = self.indexes().current(ListKind::Binary, &lock_file.index_dates())?;
        Resolver::new(self.indexes(), &current)
    }

    fn indexes(&self) -> IndexCache<'_> {
        IndexCache { context: &self.context, mirrors: &self.mirrors }
    }
}

fn install_request(
    names: &PackageNames,
    local: &LocalPackages,
    repositories: &Repositories,
) -> InstallRequest {
    InstallRequest {
        names: names.clone(),
        local: local.clone(),
        repositories: repository::ids(repositories),
    }
}
