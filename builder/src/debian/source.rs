//! Debian's source packages, as apt's index and the lock describe them.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};
use store_core::{Error, Result};

use super::index::Index;
use super::lock::{Lock, Names, Packages, Request};
use super::package::{Package, is_archive_path, is_name, is_sha256, is_word};
use super::{Debian, listing};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct SourcePackage {
    pub version: String,
    /// All its packages are for any architecture.
    pub independent: bool,
    /// One real package for each that it asks for.
    pub build_depends: Names,
    /// What its packages for any architecture need besides.
    pub build_depends_indep: Names,
    pub files: Vec<SourceFile>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SourceFile {
    /// From the top of the archive.
    pub file: String,
    pub size: u64,
    pub sha256: String,
}

impl Debian {
    /// The name of the source package of a package. `None` if Debian has no such package, or if it is
    /// not pinned and the mirror cannot be asked.
    pub fn source_of(&self, name: &str) -> Result<Option<String>> {
        let pinned = self.with_lock(|lock| Ok(lock.package(name).map(Package::source)))?;
        Ok(pinned.or_else(|| {
            let found = self.offered_sources().find(|(known, _)| *known == name);
            found.map(|(_, source)| source.to_owned())
        }))
    }

    /// The source package of this name, or of the package of this name, which is then pinned.
    pub fn source(&self, name: &str) -> Result<(String, SourcePackage)> {
        let name = self.source_of(name)?.unwrap_or_else(|| name.to_owned());
        if let Some(source) = self.with_lock(|lock| Ok(lock.source(&name).cloned()))? {
            return Ok((name, source));
        }
        let what = format!("the source of {name}");
        let source = self.with_lock(|lock| {
            self.extend_lock(lock, &what, |lock| self.pin_source(lock, &name, false))?;
            Ok(lock.source(&name).cloned().expect("it was just pinned"))
        })?;
        Ok((name, source))
    }

    /// Those of the source packages `sources` of which installing `names` brings some package.
    /// It pins nothing.
    pub fn brought(&self, sources: &Names, names: &Names) -> Result<Names> {
        let mut lock = self.with_lock(|lock| Ok(lock.clone()))?;
        let unpinned: Vec<_> = names.iter().filter(|it| lock.package(it).is_none()).collect();
        let is_offered = || self.offered_sources().any(|(_, source)| sources.contains(source));
        if (!unpinned.is_empty() || !lock.has_base()) && is_offered() {
            let _apt = self.store.lock("apt")?;
            let apt = self.index().open(false)?;
            lock.pin(&Request::default(), Packages::new(), &apt)?;
            let mut pin = |names: Names| {
                lock.pin(&Request { names, ..Request::default() }, Packages::new(), &apt).is_ok()
            };
            // They may be on different machines, and conflict.
            if !pin(unpinned.iter().map(|it| it.to_string()).collect()) {
                unpinned.iter().for_each(|name| _ = pin([name.to_string()].into()));
            }
        }
        Ok(&lock.reach(names).into_values().map(Package::source).collect::<Names>() & sources)
    }

    /// Each package of the mirror, with its source package. It is empty if the mirror cannot be asked.
    fn offered_sources(&self) -> impl Iterator<Item = (&str, &str)> {
        let table = || self.index().source_names().unwrap_or_default();
        listing::entries(self.source_names.get_or_init(table))
    }

    /// The caller holds the store's lock `apt`.
    pub(super) fn pin_source(&self, lock: &mut Lock, name: &str, refresh: bool) -> Result<()> {
        let unknown = || Error::input(format!("Debian has no package or source package '{name}'"));
        if !is_name(name) {
            return Err(unknown());
        }
        let available = self.index().open(false)?.available()?;
        let available: Vec<_> = Package::parse_all(&available).collect();
        let stanzas = Index::of_sources(self).open(refresh)?.sources(name)?;
        let mut all = parse_all(&stanzas, &providers(&available));
        // Rebuilt packages have to fit those that stay as they are.
        let offered = available.iter().map(|(_, package)| package);
        let binaries = lock.packages().chain(offered).filter(|it| it.source() == name);
        let fitting = binaries
            .map(|it| upstream(&it.version))
            .find_map(|version| all.iter().position(|source| upstream(&source.version) == version));
        let source = fitting.or(all.len().checked_sub(1)).map(|at| all.swap_remove(at));
        lock.add_source(name, source.ok_or_else(unknown)?);
        Ok(())
    }
}

impl SourcePackage {
    /// The first field that holds something which it must not.
    pub(super) fn invalid_field(&self) -> Option<&str> {
        let mut names = self.build_depends.iter().chain(&self.build_depends_indep);
        let is_file = |it: &SourceFile| is_archive_path(&it.file) && is_sha256(&it.sha256);
        let checks = [
            ("version", is_word(&self.version, "+-.~:")),
            ("build-depends", names.all(|name| is_name(name))),
            ("files", !self.files.is_empty() && self.files.iter().all(is_file)),
        ];
        checks.into_iter().find(|(_, valid)| !valid).map(|(name, _)| name)
    }
}

/// A version without its epoch, and without the mark of a rebuild by Debian.
fn upstream(version: &str) -> &str {
    let version = version.split_once(':').map_or(version, |(_, rest)| rest);
    let rebuilt = version.rsplit_once("+b").filter(|(_, it)| it.parse::<u32>().is_ok());
    rebuilt.map_or(version, |(start, _)| start)
}

/// The real package for each name that can be depended on.
fn providers<'a>(available: &'a [(&str, Package)]) -> HashMap<&'a str, &'a str> {
    let provided = available.iter().rev().flat_map(|(name, package)| {
        package.clauses("provides").flatten().map(move |provided| (provided, *name))
    });
    provided.chain(available.iter().map(|(name, _)| (*name, *name))).collect()
}

/// Reads what `apt-cache showsrc` prints. A stanza that lacks a field is left out.
fn parse_all(text: &str, providers: &HashMap<&str, &str>) -> Vec<SourcePackage> {
    let stanzas = text.split("\n\n").filter_map(|stanza| {
        let stanza = stanza.replace("\n ", " ");
        let fields: BTreeMap<_, _> = stanza.lines().filter_map(|l| l.split_once(':')).collect();
        let field = |name: &str| fields.get(name).map(|value| value.trim());
        let needs = |names: &[&str]| -> Names {
            let clauses = names.iter().filter_map(|it| field(it)).flat_map(|it| it.split(','));
            let first = |clause: &str| {
                let names = clause.split('|').filter_map(applying);
                names.filter_map(|name| providers.get(name)).map(|it| it.to_string()).next()
            };
            clauses.filter_map(first).collect()
        };
        let words: Vec<_> = field("Checksums-Sha256")?.split_whitespace().collect();
        let files = words.chunks_exact(3).map(|words| {
            let file = format!("{}/{}", field("Directory")?, words[2]);
            Some(SourceFile { file, size: words[1].parse().ok()?, sha256: words[0].into() })
        });
        let mut build_depends = needs(&["Build-Depends", "Build-Depends-Arch"]);
        build_depends.extend(["build-essential", "fakeroot"].map(String::from));
        Some(SourcePackage {
            version: field("Version")?.into(),
            independent: field("Architecture")? == "all",
            build_depends,
            build_depends_indep: needs(&["Build-Depends-Indep"]),
            files: files.collect::<Option<_>>()?,
        })
    });
    stanzas.filter(|source| source.invalid_field().is_none()).collect()
}

/// The name in "NAME (VERSION) [ARCHITECTURES] <PROFILES>…", if it applies to a build for amd64 with
/// the profile `nocheck`.
fn applying(reference: &str) -> Option<&str> {
    let (reference, profiles) = reference.split_at(profiles_start(reference));
    let holds = |term: &str| term.starts_with('!') != (term.trim_start_matches('!') == "nocheck");
    let mut formulas = profiles.split(['<', '>']).filter(|it| !it.trim().is_empty()).peekable();
    if formulas.peek().is_some() && !formulas.any(|it| it.split_whitespace().all(holds)) {
        return None;
    }
    if let Some((_, list)) = reference.split_once('[') {
        let is_ours = |word: &str| {
            word.split('-').all(|it| ["any", "amd64", "linux", "gnu", "base"].contains(&it))
        };
        if list.split([' ', '!', ']']).any(is_ours) == list.contains('!') {
            return None;
        }
    }
    reference.trim().split([' ', '(', ':', '[']).next()
}

/// A version's bound has angle brackets too.
fn profiles_start(reference: &str) -> usize {
    let from = reference.find(')').unwrap_or(0);
    reference[from..].find('<').map_or(reference.len(), |at| from + at)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_build_gets_what_applies_to_amd64_without_tests() {
        let text = format!(
            "Package: x\nVersion: 1:2-3\nArchitecture: any all\nDirectory: pool/main/x/x\n\
             Build-Depends: compat (= 13), a:native (<< 2) [linux-any], b [!amd64 !i386] | c,\n \
             d <!nocheck>, e <!nodoc> <cross>, f <cross>, g [hurd-any], gone | h (>> 1)\n\
             Build-Depends-Indep: d\nChecksums-Sha256:\n {0} 1 x_2-3.dsc\n {0} 2 x_2.orig.tar.gz\n",
            "0".repeat(64)
        );
        let real = ["a", "b", "c", "d", "e", "f", "g", "h"].map(|name| (name, name));
        let found = parse_all(&text, &real.into_iter().chain([("compat", "helper")]).collect());
        let names = Vec::from_iter(&found[0].build_depends);
        assert_eq!(names, ["a", "build-essential", "c", "e", "fakeroot", "h", "helper"]);
        assert_eq!(found[0].files[1].file, "pool/main/x/x/x_2.orig.tar.gz");
        assert_eq!(upstream(&found[0].version), upstream("2-3+b1"));
    }
}
