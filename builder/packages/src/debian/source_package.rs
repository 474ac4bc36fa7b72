//! Describes a Debian source package, as apt's source lists and the lock file `store.lock` have it.
//!
//! The Nix function `pkgs.fromSource` rebuilds a source package. The build dependencies are reduced here to
//! a plain set of package names, for a build on amd64 that runs no tests.

use serde::{Deserialize, Serialize};

use super::archive::{Archive, IndexDate, Timestamp};
use super::package::{
    BinaryPackage, PackageNames, is_archive_path, is_package_name, is_sha256, is_version,
};
use super::package_list::PackageList;
use super::stanza::Stanza;
use super::version;

/// One version of a source package. The field names are keys in the lock file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct SourcePackage {
    pub version: String,
    /// The Debian archive (main or security) whose *index*, or signed package list, had this version. This
    /// and `date` are `None` if the lock file's format is older than version 6.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub archive: Option<Archive>,
    /// The date of that index.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub date: Option<Timestamp>,
    /// Whether that index was verified with the setting `keyring` instead of Debian's keys. If so, Debian
    /// may never have published the files, so downloads of them must not be evicted from the store.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub own_keyring: bool,
    /// Whether all its binary packages are architecture-independent.
    pub independent: bool,
    /// The packages that a build needs. Each alternative or virtual dependency is one real package here.
    pub build_depends: PackageNames,
    /// The further packages that are needed to build its architecture-independent binary packages.
    pub build_depends_indep: PackageNames,
    pub files: Vec<SourceFile>,
}

/// One file of a source package, such as its `.dsc` file or its upstream archive.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SourceFile {
    /// The path of the file, relative to the mirror's URL.
    pub file: String,
    pub size: u64,
    /// The hash of the file, in hexadecimal.
    pub sha256: String,
}

impl SourcePackage {
    /// Returns the valid versions of the source package `name` in `source_lists`, from the oldest to the
    /// newest. The build dependencies are chosen among the packages of `binary_lists`.
    pub(super) fn versions(
        name: &str,
        source_lists: &[PackageList],
        binary_lists: &[PackageList],
    ) -> Vec<Self> {
        let mut versions = Vec::new();
        for list in source_lists {
            let stanzas = list.stanzas(name);
            versions.extend(stanzas.filter_map(|text| Self::parse(text, list, binary_lists)));
        }
        versions.retain(|source| source.invalid_field().is_none());
        versions.sort_by(|left, right| version::compare(&left.version, &right.version));
        versions.dedup_by(|later, earlier| later.version == earlier.version);
        versions
    }

    /// Returns the index that listed the package, if that is known.
    pub(crate) fn index(&self) -> Option<IndexDate> {
        Some(IndexDate { archive: self.archive?, date: self.date? })
    }

    /// Whether `binary` was built from this version.
    pub(super) fn has_built(&self, binary: &BinaryPackage) -> bool {
        comparable_version(&self.version) == comparable_version(&binary.version)
    }

    fn parse(stanza: &str, list: &PackageList, binary_lists: &[PackageList]) -> Option<Self> {
        let stanza = Stanza::parse(stanza);
        let field = |name: &str| stanza.get(name);
        let dependencies =
            |name: &str| choose_dependencies(field(name).unwrap_or_default(), binary_lists);

        let mut files = Vec::new();
        for (sha256, size, name) in stanza.checksums("Checksums-Sha256")? {
            let file = format!("{}/{name}", field("Directory")?);
            files.push(SourceFile { file, size, sha256: sha256.to_owned() });
        }
        let mut build_depends = dependencies("Build-Depends");
        build_depends.extend(dependencies("Build-Depends-Arch"));
        // Every build needs these two, so source packages do not list them.
        build_depends.extend(["build-essential", "fakeroot"].map(String::from));
        Some(Self {
            version: field("Version")?.into(),
            archive: Some(list.index.archive),
            date: Some(list.index.date),
            own_keyring: list.own_keyring,
            independent: field("Architecture")? == "all",
            build_depends,
            build_depends_indep: dependencies("Build-Depends-Indep"),
            files,
        })
    }

    /// Returns the name of the first field whose value is unsafe to put in a URL or to pass to apt.
    pub(crate) fn invalid_field(&self) -> Option<&str> {
        let mut dependencies = self.build_depends.iter().chain(&self.build_depends_indep);
        let is_valid_file =
            |file: &SourceFile| is_archive_path(&file.file) && is_sha256(&file.sha256);
        let checks = [
            ("version", is_version(&self.version)),
            ("date", self.archive.is_some() == self.date.is_some()),
            ("build-depends", dependencies.all(|name| is_package_name(name))),
            ("files", !self.files.is_empty() && self.files.iter().all(is_valid_file)),
        ];
        checks.into_iter().find(|(_, is_valid)| !is_valid).map(|(name, _)| name)
    }
}

/// Returns `name` if a list has a binary package of that name, or else the first package that provides it.
fn real_package<'a>(name: &'a str, lists: &'a [PackageList]) -> Option<&'a str> {
    if lists.iter().any(|list| list.stanzas(name).next().is_some()) {
        return Some(name);
    }
    lists.iter().find_map(|list| Some(list.providers(name).first()?.as_str()))
}

/// Removes the parts in which the versions of a binary package and of its source can differ: the epoch,
/// and the suffix "+bN" of a binary-only rebuild.
fn comparable_version(version: &str) -> &str {
    let version = version.split_once(':').map_or(version, |(_epoch, rest)| rest);
    match version.rsplit_once("+b") {
        Some((source_version, rebuild)) if rebuild.parse::<u32>().is_ok() => source_version,
        _ => version,
    }
}

/// Picks one real package for each clause of a build dependency field: the first alternative that applies
/// to our build and that the mirror has.
fn choose_dependencies(field: &str, binary_lists: &[PackageList]) -> PackageNames {
    let mut chosen = PackageNames::new();
    for clause in field.split(',') {
        if let Some(package) = clause
            .split('|')
            .filter_map(applicable_name)
            .find_map(|name| real_package(name, binary_lists))
        {
            chosen.insert(package.to_string());
        }
    }
    chosen
}

/// Returns the name in an alternative "NAME (VERSION) [ARCHITECTURES] <PROFILES>…", if the alternative
/// applies to a build for amd64 with the build profile `nocheck`.
fn applicable_name(alternative: &str) -> Option<&str> {
    // A version constraint can contain "<" too, so the profiles are looked for after it.
    let after_version = alternative.find(')').unwrap_or(0);
    let profiles_start = alternative[after_version..]
        .find('<')
        .map_or(alternative.len(), |index| after_version + index);
    let (dependency, profiles) = alternative.split_at(profiles_start);
    if !matches_profiles(profiles) {
        return None;
    }
    if let Some((_, architectures)) = dependency.split_once('[')
        && !matches_architectures(architectures)
    {
        return None;
    }
    dependency.trim().split([' ', '(', ':', '[']).next()
}

/// Evaluates a build profile formula like "<!nocheck> <cross !nodoc>", with only `nocheck` active. The
/// formula holds if it is empty, or if all terms of one bracketed group hold.
fn matches_profiles(formula: &str) -> bool {
    let term_holds = |term: &str| {
        let is_active = term.trim_start_matches('!') == "nocheck";
        if term.starts_with('!') { !is_active } else { is_active }
    };
    let groups: Vec<_> =
        formula.split(['<', '>']).filter(|group| !group.trim().is_empty()).collect();
    groups.is_empty() || groups.iter().any(|group| group.split_whitespace().all(term_holds))
}

/// Evaluates an architecture list like "linux-any i386]" or "!amd64]" for amd64. Debian's policy has
/// either all entries of a list negated or none.
fn matches_architectures(list: &str) -> bool {
    let matches_amd64 = |pattern: &str| {
        pattern.split('-').all(|part| ["any", "amd64", "linux", "gnu", "base"].contains(&part))
    };
    let is_listed = list.split([' ', '!', ']']).any(matches_amd64);
    if list.contains('!') { !is_listed } else { is_listed }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::debian::package_list::tests::list;

    #[test]
    fn build_dependencies_are_chosen_for_amd64_without_tests() {
        let text = format!(
            "Package: x\nVersion: 1:2-3\nArchitecture: any all\nDirectory: pool/main/x/x\n\
             Build-Depends: compat (= 13), a:native (<< 2) [linux-any], b [!amd64 !i386] | c,\n \
             d <!nocheck>, e <!nodoc> <cross>, f <cross>, g [hurd-any], gone | h (>> 1)\n\
             Build-Depends-Indep: d\nChecksums-Sha256:\n {0} 1 x_2-3.dsc\n {0} 2 x_2.orig.tar.gz\n",
            "0".repeat(64)
        );
        let real = ["a", "b", "c", "d", "e", "f", "g", "h"].map(|name| (name, "1", ""));
        let packages = [&real[..], &[("helper", "1", "Provides: compat (= 13)")]].concat();
        let binaries = list(Archive::Main, &packages);
        let sources = PackageList::new(text, binaries.index);
        let found = SourcePackage::versions("x", &[sources], &[binaries]);
        let names = Vec::from_iter(&found[0].build_depends);
        assert_eq!(names, ["a", "build-essential", "c", "e", "fakeroot", "h", "helper"]);
        assert_eq!(found[0].files[1].file, "pool/main/x/x/x_2.orig.tar.gz");
        assert_eq!(comparable_version(&found[0].version), comparable_version("2-3+b1"));
    }
}
