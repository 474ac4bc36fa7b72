//! Reads, validates and writes `store.lock`, the TOML file that pins a project's packages: it records their
//! exact versions and hashes.
//!
//! For each set of Debian package names that has been asked for, the file lists the packages that get
//! installed. All sets share one version of each Debian package. Each set is installed on top of the *base
//! system*, which is Debian's essential packages and apt. The file also pins Debian source packages, the
//! files that Python requirements resolve to, and container images. The names of the serialised fields are
//! part of the format, which `docs/reference/formats.md` describes.

pub(crate) mod changes;
pub(crate) mod prune;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use store_core::{Error, ErrorCategory, Result, files};

use crate::debian::archive::{IndexDate, RELEASE};
use crate::debian::control::{self, LocalPackages};
use crate::debian::package::{BinaryPackage, PackageMap, PackageNames, is_package_name, is_sha256};
use crate::debian::source_package::SourcePackage;
use crate::image::reference::Sha256;
use crate::python::distribution::{PythonFiles, is_distribution_name};

/// The format version that is written. Each version has only added optional keys to the one before, so
/// the same types read all of them.
const CURRENT_VERSION: u32 = 6;
const OLDEST_VERSION: u32 = 1;
const HEADER: &str = "# Written by store. Commit it; `store lock --update` renews it.\n";

/// The contents of a lock file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LockFile {
    /// The format version of the file on disk. It changes only when the file is written.
    version: u32,
    /// The code name of the Debian release.
    release: String,
    /// The sets are sorted. The first asks for no packages, and describes the base system.
    #[serde(default)]
    sets: Vec<PinnedSet>,
    /// Every Debian package that a set installs.
    #[serde(default)]
    packages: PackageMap,
    /// The Debian source packages, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    sources: BTreeMap<String, SourcePackage>,
    /// The Python environments, sorted by their requirements.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    python: Vec<PythonSet>,
    /// The digest of each container image, by `REGISTRY/PATH:TAG`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub images: BTreeMap<String, Sha256>,
}

/// A set of Debian packages that was asked for, and what apt chose to install for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct PinnedSet {
    /// The names that were asked for, without those that the base system has.
    wanted: PackageNames,
    /// The Debian packages that get installed, without those that the base system has.
    installs: PackageNames,
    /// The user's own `.deb` packages that are installed too, as they were when the set was pinned.
    #[serde(default, skip_serializing_if = "LocalPackages::is_empty")]
    local: LocalPackages,
    /// The IDs of the third-party repositories that apt could choose from.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    repositories: BTreeSet<String>,
    /// The packages that get installed from those repositories. Other sets do not share these versions.
    #[serde(rename = "foreign", default, skip_serializing_if = "PackageMap::is_empty")]
    third_party: PackageMap,
}

/// A list of pip's requirements, and the files that pip chose for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct PythonSet {
    /// The lines of the requirements, sorted and without URLs.
    wanted: Vec<String>,
    files: PythonFiles,
}

/// Debian packages to install on top of the base system. The default value asks for the base alone.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct InstallRequest {
    pub names: PackageNames,
    /// The user's own `.deb` packages.
    pub local: LocalPackages,
    /// The IDs of the third-party repositories to use.
    pub repositories: BTreeSet<String>,
}

/// Resolves dependencies. The lock file only records the result.
pub(crate) trait PackageChooser {
    /// Returns what to install on an empty system for the packages `names`. If `names` is empty, returns
    /// the base system.
    ///
    /// `pinned` has the versions that must be kept. The user's own packages in `local` are installed too,
    /// in place of Debian's packages of the same names, but are not returned.
    fn choose_packages(
        &self,
        names: &PackageNames,
        local: &LocalPackages,
        pinned: &PackageMap,
    ) -> Result<PackageMap>;
}

/// An empty lock file, which also stands for a missing one.
impl Default for LockFile {
    fn default() -> Self {
        Self {
            // The version is hashed into cache keys. Using the oldest version here keeps the cache keys
            // of a project without a lock file the same when a new format is added.
            version: OLDEST_VERSION,
            release: RELEASE.into(),
            sets: Vec::new(),
            packages: PackageMap::new(),
            sources: BTreeMap::new(),
            python: Vec::new(),
            images: BTreeMap::new(),
        }
    }
}

impl LockFile {
    /// Reads and validates the lock file at `path`. A missing file counts as an empty one.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let bytes = files::read_optional(path)
            .map_err(|error| error.with_category(ErrorCategory::Input))?;
        match bytes {
            Some(bytes) => Self::parse(&bytes).map_err(|error| error.during(path.display())),
            None => Ok(Self::default()),
        }
    }

    /// Writes the file at `path` in the current format, unless the pins are the same as in `on_disk`, which
    /// was read from that path. An unchanged file keeps its bytes, and so its format version too.
    pub(crate) fn write_if_changed(&mut self, on_disk: &Self, path: &Path) -> Result<()> {
        self.version = on_disk.version;
        if self == on_disk {
            return Ok(());
        }
        self.version = CURRENT_VERSION;
        // If the path is a symbolic link to a shared lock file, that file is replaced and the link stays.
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        files::write_atomically(&path, self.to_toml().as_bytes())
    }

    /// Parses and validates a lock file. In error messages, "it" is the file, which the caller names.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        /// Reads the version of a file whose other keys are unknown.
        #[derive(Deserialize)]
        struct VersionOnly {
            version: u32,
        }
        let damaged_error = |problem: &str| {
            Error::input(problem)
                .hint("restore it from version control, or delete it to pin all packages again")
        };
        let text = str::from_utf8(bytes)
            .map_err(|cause| damaged_error("it is not saved as UTF-8").with_source(cause))?;
        if let Some(index) = text.lines().position(|line| line.starts_with("<<<<<<< ")) {
            return Err(Error::input(format!("it has a merge conflict at line {}", index + 1))
                .hint("keep one side of the conflict, and run `store lock` to add the missing packages"));
        }
        let parsed = toml::from_str::<Self>(text);
        let version = match &parsed {
            Ok(lock_file) => Some(lock_file.version),
            Err(_) => toml::from_str::<VersionOnly>(text).ok().map(|file| file.version),
        };
        if let Some(version) = version
            && !(OLDEST_VERSION..=CURRENT_VERSION).contains(&version)
        {
            let message =
                format!("it has version {version}; this release reads up to {CURRENT_VERSION}");
            return Err(Error::input(message).hint("upgrade store"));
        }
        let lock_file = parsed
            .map_err(|cause| damaged_error(cause.to_string().trim_end()).with_source(cause))?;
        lock_file.validate().map_err(|problem| damaged_error(&problem))?;
        Ok(lock_file)
    }

    pub(crate) fn to_toml(&self) -> String {
        HEADER.to_owned() + &toml::to_string_pretty(self).expect("a lock file is plain data")
    }

    /// Returns the packages that `request` installs, including the base system's, if `request` is pinned.
    pub(crate) fn pinned_packages(&self, request: &InstallRequest) -> Option<PackageMap> {
        let base = self.base()?;
        let set = self.find_set(&self.names_beyond_base(request), request)?;
        let from_debian = base.union(&set.installs).map(|name| (name, &self.packages[name]));
        Some(
            from_debian
                .chain(&set.third_party)
                .map(|(name, package)| (name.clone(), package.clone()))
                .collect(),
        )
    }

    /// Pins the base system, unless it is pinned already. This has to be done before [`Self::pin`].
    pub(crate) fn pin_base(&mut self, chooser: &dyn PackageChooser) -> Result<()> {
        self.pin(&InstallRequest::default(), PackageMap::new(), chooser)
    }

    /// Has `chooser` choose the packages for `request`, unless it is pinned already. Every version that is
    /// pinned stays as it is. `offered` has the packages of the request's third-party repositories.
    pub(crate) fn pin(
        &mut self,
        request: &InstallRequest,
        offered: PackageMap,
        chooser: &dyn PackageChooser,
    ) -> Result<()> {
        if self.pinned_packages(request).is_some() {
            return Ok(());
        }
        let base = self.base().cloned().unwrap_or_default();
        // A third-party package replaces Debian's package of the same name. A third-party package that is
        // already pinned replaces both.
        let mut preferred = self.packages.clone();
        preferred.extend(offered);
        for (name, package) in self.third_party_packages(&request.repositories) {
            preferred.insert(name.clone(), package.clone());
        }
        let chosen =
            chooser.choose_packages(&(&request.names | &base), &request.local, &preferred)?;
        let (third_party, from_debian): (PackageMap, PackageMap) =
            chosen.into_iter().partition(|(_, package)| package.repository.is_some());
        self.sets.push(PinnedSet {
            wanted: self.names_beyond_base(request),
            installs: from_debian.keys().filter(|name| !base.contains(*name)).cloned().collect(),
            local: request.local.clone(),
            repositories: request.repositories.clone(),
            third_party,
        });
        self.sets.sort_by_cached_key(|set| {
            (set.wanted.clone(), set.local.clone(), set.repositories.clone())
        });
        self.packages.extend(from_debian);
        Ok(())
    }

    /// Returns the indexes (Debian's signed lists of packages) in which the pinned packages were found.
    pub(crate) fn index_dates(&self) -> BTreeSet<IndexDate> {
        self.packages.values().filter_map(BinaryPackage::index).collect()
    }

    /// A package's *date* is that of the index in which it was found. For each package without a date, asks
    /// `find_listed` for the package's entry in an index, and records the index of any answer.
    pub(crate) fn add_missing_dates(
        &mut self,
        find_listed: impl Fn(&str, &BinaryPackage) -> Option<BinaryPackage>,
    ) {
        for (name, package) in &mut self.packages {
            if package.index().is_none()
                && let Some(listed) = find_listed(name, package)
            {
                package.copy_index_from(&listed);
            }
        }
    }

    /// Gives each unchanged package the date that it has in `old`. Debian publishes new indexes every day,
    /// so without this, every update would change every date. But a date that Debian's keys vouch for replaces
    /// one that only the user's own keyring has vouched for.
    pub(crate) fn keep_dates_of(&mut self, old: &Self) {
        for (name, package) in &mut self.packages {
            if let Some(before) = old.packages.get(name)
                && before.is_same_file(package)
                && before.index().is_some()
                && (package.own_keyring || !before.own_keyring)
            {
                package.copy_index_from(before);
            }
        }
        for (name, source) in &mut self.sources {
            if let Some(before) = old.sources.get(name)
                && before.files == source.files
                && before.index().is_some()
                && (source.own_keyring || !before.own_keyring)
            {
                source.own_keyring = before.own_keyring;
                source.archive = before.archive;
                source.date = before.date;
            }
        }
    }

    /// Returns the request for each pinned set.
    pub(crate) fn requests(&self) -> impl Iterator<Item = InstallRequest> {
        self.sets.iter().map(|set| InstallRequest {
            names: set.wanted.clone(),
            local: set.local.clone(),
            repositories: set.repositories.clone(),
        })
    }

    /// Lists what `request` adds to the base system, for a message.
    pub(crate) fn describe(&self, request: &InstallRequest) -> String {
        let from_repositories = self.names_beyond_base(request);
        let names: Vec<_> =
            request.local.keys().chain(&from_repositories).map(String::as_str).collect();
        if names.is_empty() { "Debian's base".into() } else { names.join(", ") }
    }

    /// Returns all pinned Debian packages.
    pub(crate) fn packages(&self) -> &PackageMap {
        &self.packages
    }

    /// Whether the base system is pinned.
    pub(crate) fn has_base(&self) -> bool {
        self.base().is_some()
    }

    /// Returns the pinned packages that can be reached from the base system and from `names` through
    /// dependencies. Every alternative of a dependency is followed.
    pub(crate) fn possible_dependencies(
        &self,
        names: &PackageNames,
    ) -> BTreeMap<&str, &BinaryPackage> {
        let mut providers: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        for (name, package) in &self.packages {
            for provided in package.provided_names().chain([name.as_str()]) {
                providers.entry(provided).or_default().push((name.as_str(), package));
            }
        }
        let mut pending: Vec<_> = names.iter().map(String::as_str).collect();
        if let Some(base) = self.base() {
            pending.extend(base.iter().map(String::as_str));
        }
        let mut reached = BTreeMap::new();
        while let Some(dependency) = pending.pop() {
            for (name, package) in providers.remove(dependency).unwrap_or_default() {
                reached.insert(name, package);
                pending.extend(package.dependencies().flatten());
            }
        }
        reached
    }

    /// Returns the version of each package that is pinned from exactly these third-party repositories.
    pub(crate) fn third_party_versions(
        &self,
        repositories: &BTreeSet<String>,
    ) -> BTreeMap<String, String> {
        self.third_party_packages(repositories)
            .map(|(name, package)| (name.clone(), package.version.clone()))
            .collect()
    }

    /// Returns the pinned Debian source package `name`.
    pub(crate) fn source(&self, name: &str) -> Option<&SourcePackage> {
        self.sources.get(name)
    }

    pub(crate) fn source_names(&self) -> impl Iterator<Item = &String> {
        self.sources.keys()
    }

    /// Pins a Debian source package, unless one of that name is pinned already.
    pub(crate) fn add_source(&mut self, name: &str, source: SourcePackage) {
        self.sources.entry(name.to_owned()).or_insert(source);
    }

    /// Returns the files that are pinned for these lines of pip's requirements.
    pub(crate) fn python_files(&self, requirements: &[String]) -> Option<&PythonFiles> {
        self.python.iter().find(|set| set.wanted == requirements).map(|set| &set.files)
    }

    /// Returns the requirements and the files of each pinned Python environment.
    pub(crate) fn python_sets(&self) -> impl Iterator<Item = (&Vec<String>, &PythonFiles)> {
        self.python.iter().map(|set| (&set.wanted, &set.files))
    }

    /// Pins `files` for these lines of pip's requirements, in place of any earlier pin.
    pub(crate) fn set_python_files(&mut self, requirements: Vec<String>, files: PythonFiles) {
        self.python.retain(|set| set.wanted != requirements);
        self.python.push(PythonSet { wanted: requirements, files });
        self.python.sort_by(|left, right| left.wanted.cmp(&right.wanted));
    }

    fn third_party_packages(
        &self,
        repositories: &BTreeSet<String>,
    ) -> impl Iterator<Item = (&String, &BinaryPackage)> {
        self.sets
            .iter()
            .filter(move |set| set.repositories == *repositories)
            .flat_map(|set| &set.third_party)
    }

    /// Returns the names of the base system's packages, if that is pinned.
    fn base(&self) -> Option<&PackageNames> {
        Some(&self.find_set(&PackageNames::new(), &InstallRequest::default())?.installs)
    }

    /// Returns the request's names without those that the base system or the user's own packages cover.
    fn names_beyond_base(&self, request: &InstallRequest) -> PackageNames {
        let base = self.base();
        let is_covered =
            |name| request.local.contains_key(name) || base.is_some_and(|base| base.contains(name));
        request.names.iter().filter(|name| !is_covered(*name)).cloned().collect()
    }

    /// Finds the set for `wanted` with the repositories and local packages of `request`. A local package
    /// matches at any version, as long as its relations to Debian's packages are the same.
    fn find_set(&self, wanted: &PackageNames, request: &InstallRequest) -> Option<&PinnedSet> {
        let relations = control::external_relations(&request.local);
        self.sets.iter().find(|set| {
            set.wanted == *wanted
                && set.repositories == request.repositories
                && control::external_relations(&set.local) == relations
        })
    }

    /// Validates the values that parsing has accepted. The values end up in URLs, paths and apt's input
    /// files, and a lock file may come from a stranger. The error describes the first problem.
    fn validate(&self) -> Result<(), String> {
        if self.release != RELEASE {
            return Err(format!(
                "it is for Debian '{}'; only {RELEASE} is supported",
                self.release
            ));
        }
        let third_party = self.sets.iter().flat_map(|set| &set.third_party);
        for (name, package) in self.packages.iter().chain(third_party) {
            validate_entry("package", name, package.invalid_field())?;
        }
        for (name, control) in self.sets.iter().flat_map(|set| &set.local) {
            validate_entry("local package", name, control.invalid_field())?;
        }
        for (name, source) in &self.sources {
            validate_entry("source package", name, source.invalid_field())?;
        }
        for (file, hash) in self.python.iter().flat_map(|set| &set.files) {
            if !is_distribution_name(file) || !is_sha256(hash) {
                return Err(format!("the Python package '{file}' has an invalid name or hash"));
            }
        }
        for set in &self.sets {
            let wanted_from_debian =
                set.wanted.iter().filter(|name| !set.third_party.contains_key(*name));
            for name in set.installs.iter().chain(wanted_from_debian) {
                if !self.packages.contains_key(name) {
                    return Err(format!("a set has '{name}', which is not among the packages"));
                }
            }
        }
        Ok(())
    }
}

/// Fails if an entry of the given `kind` has an invalid field or an invalid name.
fn validate_entry(kind: &str, name: &str, invalid_field: Option<&str>) -> Result<(), String> {
    let field = match invalid_field {
        Some(field) => field,
        None if !is_package_name(name) => "name",
        None => return Ok(()),
    };
    Err(format!("the {kind} '{name}' has an invalid '{field}'"))
}

#[cfg(test)]
mod tests;
