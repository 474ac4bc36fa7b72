//! `store.lock`: which packages each set of names leads to, and the one version of each.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use store_core::{Error, ErrorCategory, Result, files};

use super::RELEASE;
use super::apt::Apt;
use super::control::{self, Controls};
use super::package::{Package, is_name, is_sha256};
use super::source::SourcePackage;
use crate::python::{PythonFiles, is_python_file};

/// A lock has the lowest version that can hold it: 2 with the user's own packages, 3 with
/// further repositories, 4 with source packages, and 5 with Python's.
const VERSION: u32 = 5;
const HEADER: &str = "# Written by store. Commit it; `store lock --update` renews it.\n";

pub(crate) type Names = BTreeSet<String>;
pub(crate) type Packages = BTreeMap<String, Package>;

/// What is to be installed on the base.
#[derive(Clone, Default)]
pub(crate) struct Request {
    pub names: Names,
    /// The user's own packages.
    pub local: Controls,
    /// The IDs of the further repositories.
    pub repositories: Names,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Lock {
    version: u32,
    release: String,
    /// Sorted. The first wants nothing, and is the base.
    #[serde(default)]
    sets: Vec<Set>,
    #[serde(default)]
    packages: BTreeMap<String, Package>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    sources: BTreeMap<String, SourcePackage>,
    /// Sorted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    python: Vec<PythonSet>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct PythonSet {
    /// The lines of pip's requirements.
    wanted: Vec<String>,
    files: PythonFiles,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Set {
    /// Without what the base has.
    wanted: Names,
    /// Likewise.
    installs: Names,
    /// The user's own packages that are installed with them, as they were when this was pinned.
    #[serde(default, skip_serializing_if = "Controls::is_empty")]
    local: Controls,
    #[serde(default, skip_serializing_if = "Names::is_empty")]
    repositories: Names,
    /// The packages from those, which count for this set alone.
    #[serde(default, skip_serializing_if = "Packages::is_empty")]
    foreign: Packages,
}

impl Default for Lock {
    fn default() -> Self {
        let (sets, packages, sources, python) = Default::default();
        Self { version: 1, release: RELEASE.into(), sets, packages, sources, python }
    }
}

impl Lock {
    /// A missing file is an empty lock.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        match files::read_optional(path)
            .map_err(|error| error.with_category(ErrorCategory::Input))?
        {
            Some(bytes) => Self::parse(&bytes).map_err(|error| error.during(path.display())),
            None => Ok(Self::default()),
        }
    }

    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        // A lock that is a link to a shared one stays so.
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        files::write_atomically(&path, self.text().as_bytes())
    }

    pub(crate) fn text(&self) -> String {
        HEADER.to_owned() + &toml::to_string_pretty(self).expect("a lock is plain data")
    }

    /// What the request leads to, with the base, if that is pinned.
    pub(crate) fn installs(&self, request: &Request) -> Option<Packages> {
        let (base, set) = (self.base()?, self.set(&self.further(request), request)?);
        let debians = base.union(&set.installs).map(|name| (name, &self.packages[name]));
        Some(debians.chain(&set.foreign).map(|(name, it)| (name.clone(), it.clone())).collect())
    }

    /// Has apt choose the packages, keeping every version that is pinned already. The base, which
    /// wants nothing, comes first. `offers` is what the request's repositories have.
    pub(crate) fn pin(&mut self, request: &Request, mut offers: Packages, apt: &Apt) -> Result<()> {
        if self.installs(request).is_some() {
            return Ok(());
        }
        let Request { names, local, repositories } = request.clone();
        let base = self.base().cloned().unwrap_or_default();
        offers.extend(self.foreign(&repositories).map(|(name, it)| (name.clone(), it.clone())));
        let known = self.packages.clone().into_iter().chain(offers).collect();
        let chosen = apt.choose(&(&names | &base), &local, &known)?;
        let (foreign, chosen): (Packages, Packages) =
            chosen.into_iter().partition(|(_, package)| package.repository.is_some());
        let installs = chosen.keys().filter(|name| !base.contains(*name)).cloned().collect();
        let needed = if !repositories.is_empty() {
            3
        } else if !local.is_empty() {
            2
        } else {
            1
        };
        self.sets.push(Set {
            wanted: self.further(request),
            installs,
            local,
            repositories,
            foreign,
        });
        self.sets.sort_by_cached_key(|it| {
            (it.wanted.clone(), it.local.clone(), it.repositories.clone())
        });
        self.version = self.version.max(needed);
        self.packages.extend(chosen);
        Ok(())
    }

    pub(crate) fn package(&self, name: &str) -> Option<&Package> {
        self.packages.get(name)
    }

    pub(crate) fn packages(&self) -> impl Iterator<Item = &Package> {
        self.packages.values()
    }

    /// The base, and the pinned packages that `names` may depend on.
    pub(crate) fn reach(&self, names: &Names) -> BTreeMap<&str, &Package> {
        let mut providers: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        for (name, package) in &self.packages {
            for provided in package.clauses("provides").flatten().chain([name.as_str()]) {
                providers.entry(provided).or_default().push((name.as_str(), package));
            }
        }
        let tops = self.base().into_iter().flatten().chain(names);
        let (mut found, mut pending) = (BTreeMap::new(), Vec::from_iter(tops.map(String::as_str)));
        while let Some(wanted) = pending.pop() {
            for (name, package) in providers.remove(wanted).unwrap_or_default() {
                found.insert(name, package);
                pending.extend(
                    package.clauses("pre-depends").chain(package.clauses("depends")).flatten(),
                );
            }
        }
        found
    }

    pub(crate) fn has_base(&self) -> bool {
        self.base().is_some()
    }

    pub(crate) fn source(&self, name: &str) -> Option<&SourcePackage> {
        self.sources.get(name)
    }

    pub(crate) fn source_names(&self) -> impl Iterator<Item = &String> {
        self.sources.keys()
    }

    pub(crate) fn add_source(&mut self, name: &str, source: SourcePackage) {
        self.sources.entry(name.to_owned()).or_insert(source);
        self.version = self.version.max(4);
    }

    pub(crate) fn python(&self, wanted: &[String]) -> Option<&PythonFiles> {
        self.python.iter().find(|set| set.wanted == wanted).map(|set| &set.files)
    }

    pub(crate) fn python_sets(&self) -> impl Iterator<Item = (&Vec<String>, &PythonFiles)> {
        self.python.iter().map(|set| (&set.wanted, &set.files))
    }

    pub(crate) fn add_python(&mut self, wanted: Vec<String>, files: PythonFiles) {
        self.python.retain(|set| set.wanted != wanted);
        self.python.push(PythonSet { wanted, files });
        self.python.sort_by(|a, b| a.wanted.cmp(&b.wanted));
        self.version = self.version.max(5);
    }

    /// For a message: what the request has beyond the base.
    pub(crate) fn describe(&self, request: &Request) -> String {
        let further = self.further(request);
        let names: Vec<_> = request.local.keys().chain(&further).map(String::as_str).collect();
        if names.is_empty() { "Debian's base".into() } else { names.join(", ") }
    }

    pub(crate) fn requests(&self) -> impl Iterator<Item = Request> {
        let sets = self.sets.iter().cloned();
        sets.map(|Set { wanted, local, repositories, .. }| Request {
            names: wanted,
            local,
            repositories,
        })
    }

    pub(crate) fn foreign_versions(&self, repositories: &Names) -> BTreeMap<String, String> {
        self.foreign(repositories).map(|(name, it)| (name.clone(), it.version.clone())).collect()
    }

    fn foreign(&self, repositories: &Names) -> impl Iterator<Item = (&String, &Package)> {
        self.sets
            .iter()
            .filter(move |set| set.repositories == *repositories)
            .flat_map(|set| &set.foreign)
    }

    pub(crate) fn versions(&self) -> BTreeMap<&str, &str> {
        self.packages.iter().map(|(name, pinned)| (&**name, &*pinned.version)).collect()
    }

    fn base(&self) -> Option<&Names> {
        self.set(&Names::new(), &Request::default()).map(|set| &set.installs)
    }

    /// The request's names, without what the base has and what the user's own packages replace.
    fn further(&self, Request { names, local, .. }: &Request) -> Names {
        let base = self.base();
        let is_there = |name| local.contains_key(name) || base.is_some_and(|b| b.contains(name));
        names.iter().filter(|name| !is_there(*name)).cloned().collect()
    }

    fn set(&self, wanted: &Names, request: &Request) -> Option<&Set> {
        let demands = control::demands(&request.local);
        self.sets.iter().find(|set| {
            (&set.wanted, &set.repositories) == (wanted, &request.repositories)
                && control::demands(&set.local) == demands
        })
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let damaged = |problem: String| {
            Error::input(problem).hint("restore it from version control, or delete it to pin anew")
        };
        let text = str::from_utf8(bytes).map_err(|_| damaged("it is not saved as UTF-8".into()))?;
        if let Some(at) = text.lines().position(|line| line.starts_with("<<<<<<< ")) {
            let problem = Error::input(format!("it has a merge conflict at line {}", at + 1));
            return Err(
                problem.hint("take either side whole, and `store lock` adds what that lacks")
            );
        }
        let parsed = toml::from_str::<Self>(text);
        let version = parsed.as_ref().map(|lock| lock.version).ok();
        let version = version.or_else(|| Some(toml::from_slice::<Header>(bytes).ok()?.version));
        if let Some(version) = version.filter(|version| !(1..=VERSION).contains(version)) {
            let message = format!("it has version {version}; this release reads up to {VERSION}");
            return Err(Error::input(message).hint("upgrade store"));
        }
        let lock = parsed.map_err(|error| damaged(error.to_string().trim_end().to_owned()))?;
        lock.problem().map_or(Ok(lock), |problem| Err(damaged(problem)))
    }

    fn problem(&self) -> Option<String> {
        if self.release != RELEASE {
            return Some(format!(
                "it is for Debian '{}'; only {RELEASE} is supported",
                self.release
            ));
        }
        for (name, package) in
            self.packages.iter().chain(self.sets.iter().flat_map(|it| &it.foreign))
        {
            if let Some(field) = package.invalid_field().or((!is_name(name)).then_some("name")) {
                return Some(format!("the package '{name}' has an invalid '{field}'"));
            }
        }
        for (name, control) in self.sets.iter().flat_map(|set| &set.local) {
            if let Some(field) = control.invalid_field().or((!is_name(name)).then_some("name")) {
                return Some(format!("the local package '{name}' has an invalid '{field}'"));
            }
        }
        for (name, source) in &self.sources {
            if let Some(field) = source.invalid_field().or((!is_name(name)).then_some("name")) {
                return Some(format!("the source package '{name}' has an invalid '{field}'"));
            }
        }
        let mut files = self.python.iter().flat_map(|set| &set.files);
        if let Some((file, _)) =
            files.find(|(file, hash)| !is_python_file(file) || !is_sha256(hash))
        {
            return Some(format!("the Python package '{file}' has an invalid name or hash"));
        }
        let mut names = self.sets.iter().flat_map(|set| {
            set.installs.iter().chain(set.wanted.iter().filter(|it| !set.foreign.contains_key(*it)))
        });
        let unpinned = names.find(|name| !self.packages.contains_key(*name))?;
        Some(format!("a set has '{unpinned}', which is not among the packages"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> String {
        let package = |name: &str| {
            format!(
                "[packages.{name}]\nversion = \"1:2~3\"\narchitecture = \"all\"\n\
                 file = \"pool/{name}.deb\"\nsize = 1\nsha256 = \"{}\"\ndepends = \"x | y\"\n",
                "0".repeat(64)
            )
        };
        let sets = "[[sets]]\nwanted = []\ninstalls = [\"dash\"]\n\
                    [[sets]]\nwanted = [\"curl\"]\ninstalls = [\"curl\"]\n";
        format!("version = 1\nrelease = \"trixie\"\n{sets}{}{}", package("curl"), package("dash"))
    }

    fn names(names: &[&str]) -> Names {
        names.iter().map(|name| name.to_string()).collect()
    }

    fn request(wanted: &[&str]) -> Request {
        Request { names: names(wanted), ..Request::default() }
    }

    #[test]
    fn a_set_is_found_however_the_file_was_saved() {
        for text in [sample(), sample().replace('\n', "\r\n"), format!("\u{feff}{}", sample())] {
            let lock = Lock::parse(text.as_bytes()).unwrap();
            let installs =
                |wanted| lock.installs(&request(wanted)).map(|p| p.into_keys().collect());
            assert_eq!(installs(&["dash"]), Some(names(&["dash"])));
            assert_eq!(installs(&["curl", "dash"]), Some(names(&["curl", "dash"])));
            assert_eq!(installs(&["curl", "jq"]), None);
        }
    }

    #[test]
    fn a_set_with_a_local_package_is_found_at_any_version_of_that() {
        let set = "[[sets]]\nwanted = []\ninstalls = [\"curl\"]\n\
                   [sets.local.mine]\nversion = \"1\"\narchitecture = \"all\"\ndepends = \"curl\"\n";
        let lock = Lock::parse((sample().replace("version = 1", "version = 2") + set).as_bytes());
        let lock = Lock::parse(lock.unwrap().text().as_bytes()).unwrap();
        let installs = |depends: &str| {
            let text = format!("Package: mine\nVersion: 2\nArchitecture: all\nDepends: {depends}");
            let local = [control::Control::parse(&text).unwrap()].into();
            let request = Request { local, ..request(&["mine"]) };
            lock.installs(&request).map(|packages| packages.into_keys().collect())
        };
        assert_eq!(installs("curl"), Some(names(&["curl", "dash"])));
        assert_eq!(installs("curl, jq"), None);
    }

    #[test]
    fn damage_is_named() {
        let cases = [
            ("version = 1", "version = 99\nnovelty = 1", "it has version 99"),
            ("trixie", "forky", "it is for Debian 'forky'"),
            ("[[sets]]\nwanted = []", "<<<<<<< HEAD\n[[sets]]\nwanted = []", "line 3"),
            ("pool/curl", "../curl", "'curl' has an invalid 'file'"),
            ("x | y", "x\\nPackage: y", "'curl' has an invalid 'depends'"),
            ("[packages.dash]", "[packages.bash]", "a set has 'dash'"),
        ];
        for (from, to, expected) in cases {
            let error = Lock::parse(sample().replace(from, to).as_bytes()).unwrap_err();
            assert!(error.message.contains(expected), "{error}");
            assert_eq!(error.category, ErrorCategory::Input);
        }
    }
}
