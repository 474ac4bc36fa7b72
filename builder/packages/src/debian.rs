//! Debian as a *source* of packages (not to be confused with Debian's source packages): from package names,
//! through the lock file `store.lock`, to root file systems.
//!
//! 1. In Nix, `pkgs.NAME` is a small *marker* object that names a package (`marker`). A build or a machine
//!    gets the packages of all markers in its closure (`selection`).
//! 2. The host's apt chooses versions and dependencies for that set of names, and checks their signatures
//!    (`apt`, `index`). Its choice is pinned by hash in the lock file, after which apt is not needed.
//! 3. `recipes` generates the derivations that download the pinned packages (`download`) and install them
//!    in layers (`install`).
//!
//! This file has [`DebianSource`], which does the second step and answers questions about packages.

pub(crate) mod apt;
pub(crate) mod control;
pub(crate) mod deb_file;
mod download;
mod index;
pub(crate) mod install;
mod layers;
mod listing;
mod local;
mod marker;
pub(crate) mod mirrors;
mod offline_repository;
pub(crate) mod package;
pub(crate) mod recipes;
mod repository;
pub(crate) mod selection;
pub(crate) mod source_package;
mod unpack;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use store_builder::Builder;
use store_core::{Error, ErrorCategory, Result};

use self::control::LocalPackages;
use self::index::{IndexKind, PackageIndex};
use self::mirrors::Mirrors;
use self::package::{BinaryPackage, PackageMap, PackageNames, is_package_name};
use self::repository::Repositories;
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
            mirrors: Mirrors::new(context.settings.mirrors.clone()),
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
        self.context.with_lock_file(|lock_file| {
            if let Some(packages) = lock_file.pinned_packages(request) {
                return Ok(packages);
            }
            self.context.add_pins(lock_file, &lock_file.describe(request), |lock_file| {
                let apt = self.index(IndexKind::Binary).open()?;
                lock_file.pin_base(&apt)?;
                let offered =
                    repository::offered_packages(&self.context, repositories, Duration::ZERO)?;
                lock_file.pin(request, offered, &apt)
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
        let apt = self.index(IndexKind::Binary).refresh()?;
        new.pin_base(&apt)?;
        // Only an expression knows the URLs of third-party repositories. So the sets of packages that use
        // such a repository are dropped, and are pinned again on their next use.
        repository::clear_cache(&self.context.store)?;
        for request in old.requests().filter(|request| request.repositories.is_empty()) {
            match new.pin(&request, PackageMap::new(), &apt) {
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
        for (index, name) in old.source_names().enumerate() {
            let refresh_lists = index == 0;
            self.pin_source_package(new, name, refresh_lists)?;
        }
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
        let source = self.context.with_lock_file(|lock_file| {
            if lock_file.source(&name).is_none() {
                self.context.add_pins(
                    lock_file,
                    &format!("the source of {name}"),
                    |lock_file| self.pin_source_package(lock_file, &name, false),
                )?;
            }
            Ok(lock_file.source(&name).cloned().expect("it was just pinned"))
        })?;
        Ok((name, source))
    }

    /// Returns the source packages among `sources` that have a binary package which installing the packages
    /// `names` may bring in. Unpinned names are resolved in a copy of the lock file, which is not saved.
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
            let apt = self.index(IndexKind::Binary).open()?;
            lock_file.pin_base(&apt)?;
            let mut pin = |names: PackageNames| {
                lock_file.pin(
                    &InstallRequest { names, ..InstallRequest::default() },
                    PackageMap::new(),
                    &apt,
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

    /// Returns the version of each package that the repositories in the list `json` offer, or that is
    /// pinned from them. A pinned version takes precedence.
    pub(crate) fn repository_versions(&self, json: &str) -> Result<BTreeMap<String, String>> {
        let repositories = repository::parse_list(json)?;
        let ids = repository::ids(&repositories);
        let pinned =
            self.context.with_lock_file(|lock_file| Ok(lock_file.third_party_versions(&ids)))?;
        let max_age = if pinned.is_empty() { Duration::ZERO } else { repository::MAX_LIST_AGE };
        let offered = match repository::offered_packages(&self.context, &repositories, max_age) {
            Ok(offered) => offered,
            // The pins are enough for a host that has no apt or no network.
            Err(_) if !pinned.is_empty() => PackageMap::new(),
            Err(error) => return Err(error),
        };
        Ok(offered
            .into_iter()
            .map(|(name, package)| (name, package.version))
            .chain(pinned)
            .collect())
    }

    /// Checks that apt, the keyring and a mirror are usable. Returns the name and result of each check.
    pub(crate) fn check_host(&self) -> [(&'static str, Result<String>); 3] {
        let keyring_path = &self.context.settings.keyring;
        let keyring = apt::read_keyring(keyring_path).map(|_| keyring_path.display().to_string());
        [
            ("apt", apt::version()),
            ("keyring", keyring),
            ("mirror", download::find_working_mirror(self)),
        ]
    }

    /// Adds the source package `name` to `lock_file`. The caller holds [`SourceContext::lock_pinning`].
    fn pin_source_package(
        &self,
        lock_file: &mut LockFile,
        name: &str,
        refresh_lists: bool,
    ) -> Result<()> {
        let unknown_error =
            || Error::input(format!("Debian has no package or source package '{name}'"));
        if !is_package_name(name) {
            return Err(unknown_error());
        }
        let binary_stanzas = self.index(IndexKind::Binary).open()?.available_stanzas()?;
        let available: Vec<_> = BinaryPackage::parse_all(&binary_stanzas).collect();
        let source_index = self.index(IndexKind::Source);
        let apt = if refresh_lists { source_index.refresh()? } else { source_index.open()? };
        let versions = SourcePackage::parse_all(
            &apt.source_stanzas(name)?,
            &source_package::providers(&available),
        );
        // A rebuilt package has to have the same version as the other binary packages of its source, which
        // might still come from Debian. So the pinned versions are preferred to those on the mirror.
        let binaries = lock_file
            .packages()
            .values()
            .chain(available.iter().map(|(_, package)| package))
            .filter(|package| package.source_name() == name);
        let source =
            source_package::choose_version(versions, binaries).ok_or_else(unknown_error)?;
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
        let listing = match self.index(IndexKind::Binary).version_listing() {
            Ok(listing) => listing,
            // The pins are enough for a host that has no apt or no network.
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
            .get_or_init(|| self.index(IndexKind::Binary).source_listing().unwrap_or_default())
    }

    fn index(&self, kind: IndexKind) -> PackageIndex<'_> {
        PackageIndex::new(&self.context, &self.mirrors, kind)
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
