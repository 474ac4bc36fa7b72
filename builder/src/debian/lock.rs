//! `store.lock`: which packages each set of names leads to, and the one version of each.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use store_core::{Blame, Error, Result, files};

use super::RELEASE;
use super::apt::Apt;
use super::package::{Package, is_name, listing};

const VERSION: u32 = 1;
const HEADER: &str = "# Written by store. Commit it; `store lock --update` renews it.\n";

pub(crate) type Names = BTreeSet<String>;

#[derive(Debug, Serialize, Deserialize)]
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

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Set {
    /// Without what the base has.
    wanted: Names,
    /// Likewise.
    installs: Names,
}

impl Default for Lock {
    fn default() -> Self {
        Self { version: VERSION, release: RELEASE.into(), sets: vec![], packages: BTreeMap::new() }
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
        let text = toml::to_string_pretty(self).expect("a lock is plain data");
        // A lock that is a link to a shared one stays so.
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        files::write_atomically(&path, format!("{HEADER}{text}").as_bytes())
    }

    /// What installing `wanted` on the base leads to, with the base, if that is pinned.
    pub(crate) fn installs(&self, wanted: &Names) -> Option<BTreeMap<String, Package>> {
        let base = self.set(&Names::new())?;
        let names = base.union(self.set(&(wanted - base))?);
        Some(names.map(|name| (name.clone(), self.packages[name].clone())).collect())
    }

    /// Has apt choose the packages for `wanted`, keeping every version that is pinned already. The
    /// base, which wants nothing, comes first.
    pub(crate) fn pin(&mut self, wanted: &Names, apt: &Apt) -> Result<()> {
        if self.installs(wanted).is_some() {
            return Ok(());
        }
        let base = self.set(&Names::new()).cloned().unwrap_or_default();
        let chosen = apt.choose(&(wanted | &base), &self.packages)?;
        let installs = chosen.keys().filter(|name| !base.contains(*name)).cloned().collect();
        self.sets.push(Set { wanted: wanted - &base, installs });
        self.sets.sort_by(|a, b| a.wanted.cmp(&b.wanted));
        self.packages.extend(chosen);
        Ok(())
    }

    /// For a message: what `wanted` has beyond the base.
    pub(crate) fn describe(&self, wanted: &Names) -> String {
        let base = self.set(&Names::new());
        let names = wanted.iter().filter(|name| base.is_none_or(|base| !base.contains(*name)));
        let names: Vec<_> = names.map(String::as_str).collect();
        if names.is_empty() { "Debian's base".into() } else { names.join(", ") }
    }

    pub(crate) fn wanted(&self) -> impl Iterator<Item = &Names> {
        self.sets.iter().map(|set| &set.wanted)
    }

    pub(crate) fn versions(&self) -> BTreeMap<&str, &str> {
        self.packages.iter().map(|(name, pinned)| (&**name, &*pinned.version)).collect()
    }

    pub(crate) fn listing(&self) -> String {
        listing(&self.versions())
    }

    fn set(&self, wanted: &Names) -> Option<&Names> {
        self.sets.iter().find(|set| set.wanted == *wanted).map(|set| &set.installs)
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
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
        if let Some(version) = version.filter(|version| *version != VERSION) {
            let message = format!("it has version {version}; this release reads version {VERSION}");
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
            let installs = |wanted| lock.installs(&names(wanted)).map(|p| p.into_keys().collect());
            assert_eq!(installs(&["dash"]), Some(names(&["dash"])));
            assert_eq!(installs(&["curl", "dash"]), Some(names(&["curl", "dash"])));
            assert_eq!(installs(&["curl", "jq"]), None);
        }
    }

    #[test]
    fn damage_is_named() {
        let cases = [
            ("version = 1", "version = 2\nnovelty = 1", "it has version 2"),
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
