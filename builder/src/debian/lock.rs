//! `store.lock`: which packages each set of names leads to, and the one version of each.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use store_core::{Blame, Error, Result, files};

use super::RELEASE;
use super::apt::Apt;
use super::control::{self, Controls};
use super::package::{Package, is_name, listing};

/// The version that has the user's own packages. A lock without any stays at 1.
const VERSION: u32 = 2;
const HEADER: &str = "# Written by store. Commit it; `store lock --update` renews it.\n";

pub(crate) type Names = BTreeSet<String>;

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
}

impl Default for Lock {
    fn default() -> Self {
        Self { version: 1, release: RELEASE.into(), sets: vec![], packages: BTreeMap::new() }
    }
}

impl Lock {
    /// A missing file is an empty lock.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        match files::read_optional(path).map_err(|error| error.blaming(Blame::Input))? {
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

    /// What installing `wanted` on the base leads to, with the base, if that is pinned.
    pub(crate) fn installs(
        &self,
        wanted: &Names,
        local: &Controls,
    ) -> Option<BTreeMap<String, Package>> {
        let base = self.base()?;
        let names = base.union(self.set(&self.further(wanted, local), local)?);
        Some(names.map(|name| (name.clone(), self.packages[name].clone())).collect())
    }

    /// Has apt choose the packages for `wanted`, keeping every version that is pinned already. The
    /// base, which wants nothing, comes first.
    pub(crate) fn pin(&mut self, wanted: &Names, local: &Controls, apt: &Apt) -> Result<()> {
        if self.installs(wanted, local).is_some() {
            return Ok(());
        }
        let base = self.base().cloned().unwrap_or_default();
        let chosen = apt.choose(&(wanted | &base), local, &self.packages)?;
        let installs = chosen.keys().filter(|name| !base.contains(*name)).cloned().collect();
        self.sets.push(Set { wanted: self.further(wanted, local), installs, local: local.clone() });
        self.sets.sort_by(|a, b| (&a.wanted, &a.local).cmp(&(&b.wanted, &b.local)));
        if !local.is_empty() {
            self.version = VERSION;
        }
        self.packages.extend(chosen);
        Ok(())
    }

    /// For a message: what `wanted` has beyond the base.
    pub(crate) fn describe(&self, wanted: &Names, local: &Controls) -> String {
        let further = self.further(wanted, local);
        let names: Vec<_> = local.keys().chain(&further).map(String::as_str).collect();
        if names.is_empty() { "Debian's base".into() } else { names.join(", ") }
    }

    pub(crate) fn wanted(&self) -> impl Iterator<Item = (&Names, &Controls)> {
        self.sets.iter().map(|set| (&set.wanted, &set.local))
    }

    pub(crate) fn versions(&self) -> BTreeMap<&str, &str> {
        self.packages.iter().map(|(name, pinned)| (&**name, &*pinned.version)).collect()
    }

    pub(crate) fn listing(&self) -> String {
        listing(&self.versions())
    }

    fn base(&self) -> Option<&Names> {
        self.set(&Names::new(), &Controls::new())
    }

    /// `wanted` without what the base has and what `local` replaces.
    fn further(&self, wanted: &Names, local: &Controls) -> Names {
        let base = self.base();
        let is_there = |name| local.contains_key(name) || base.is_some_and(|b| b.contains(name));
        wanted.iter().filter(|name| !is_there(*name)).cloned().collect()
    }

    fn set(&self, wanted: &Names, local: &Controls) -> Option<&Names> {
        let demands = control::demands(local);
        let is_it = |set: &&Set| set.wanted == *wanted && control::demands(&set.local) == demands;
        self.sets.iter().find(is_it).map(|set| &set.installs)
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let damaged = |problem: String| {
            Error::input(problem).hint("restore it from version control, or delete it to pin anew")
        };
        let parsed = toml::from_slice::<Self>(bytes);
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
        for (name, package) in &self.packages {
            if let Some(field) = package.invalid_field().or((!is_name(name)).then_some("name")) {
                return Some(format!("the package '{name}' has an invalid '{field}'"));
            }
        }
        for (name, control) in self.sets.iter().flat_map(|set| &set.local) {
            if let Some(field) = control.invalid_field().or((!is_name(name)).then_some("name")) {
                return Some(format!("the local package '{name}' has an invalid '{field}'"));
            }
        }
        let mut names = self.sets.iter().flat_map(|set| set.installs.iter().chain(&set.wanted));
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

    #[test]
    fn a_set_is_found_however_the_file_was_saved() {
        for text in [sample(), sample().replace('\n', "\r\n"), format!("\u{feff}{}", sample())] {
            let lock = Lock::parse(text.as_bytes()).unwrap();
            let installs = |wanted| {
                lock.installs(&names(wanted), &Controls::new()).map(|p| p.into_keys().collect())
            };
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
            lock.installs(&names(&["mine"]), &local).map(|packages| packages.into_keys().collect())
        };
        assert_eq!(installs("curl"), Some(names(&["curl", "dash"])));
        assert_eq!(installs("curl, jq"), None);
    }

    #[test]
    fn damage_is_named() {
        let cases = [
            ("version = 1", "version = 3\nnovelty = 1", "it has version 3"),
            ("trixie", "forky", "it is for Debian 'forky'"),
            ("[[sets]]\nwanted = []", "<<<<<<< HEAD\n[[sets]]\nwanted = []", "line 3"),
            ("pool/curl", "../curl", "'curl' has an invalid 'file'"),
            ("x | y", "x\\nPackage: y", "'curl' has an invalid 'depends'"),
            ("[packages.dash]", "[packages.bash]", "a set has 'dash'"),
        ];
        for (from, to, expected) in cases {
            let error = Lock::parse(sample().replace(from, to).as_bytes()).unwrap_err();
            assert!(error.message.contains(expected), "{error}");
            assert_eq!(error.blame, Blame::Input);
        }
    }
}
