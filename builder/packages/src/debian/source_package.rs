//! Describes a Debian source package, as apt's source lists and the lock file `store.lock` have it.
//!
//! `pkgs.fromSource` rebuilds a package from these files. Its build dependencies are reduced here to a
//! plain set of package names, for a build on amd64 that runs no tests.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use super::package::{
    BinaryPackage, PackageNames, is_archive_path, is_package_name, is_sha256, is_version,
};

/// One version of a source package. The field names are keys in the lock file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct SourcePackage {
    pub version: String,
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
    /// Parses the stanzas that `apt-cache showsrc` prints, and skips any that is incomplete or invalid.
    /// `providers` comes from [`providers`].
    pub(super) fn parse_all(text: &str, providers: &HashMap<&str, &str>) -> Vec<Self> {
        text.split("\n\n")
            .filter_map(|stanza| Self::parse(stanza, providers))
            .filter(|source| source.invalid_field().is_none())
            .collect()
    }

    fn parse(stanza: &str, providers: &HashMap<&str, &str>) -> Option<Self> {
        // A line that starts with a space continues the previous line.
        let stanza = stanza.replace("\n ", " ");
        let fields: BTreeMap<_, _> =
            stanza.lines().filter_map(|line| line.split_once(':')).collect();
        let field = |name: &str| fields.get(name).map(|value| value.trim());
        let dependencies =
            |name: &str| choose_dependencies(field(name).unwrap_or_default(), providers);

        let checksums: Vec<_> = field("Checksums-Sha256")?.split_whitespace().collect();
        let mut files = Vec::new();
        for [sha256, size, name] in checksums.as_chunks().0 {
            let file = format!("{}/{name}", field("Directory")?);
            files.push(SourceFile { file, size: size.parse().ok()?, sha256: sha256.to_string() });
        }
        let mut build_depends = dependencies("Build-Depends");
        build_depends.extend(dependencies("Build-Depends-Arch"));
        // Every build needs these two, so source packages do not list them.
        build_depends.extend(["build-essential", "fakeroot"].map(String::from));
        Some(Self {
            version: field("Version")?.into(),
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
            ("build-depends", dependencies.all(|name| is_package_name(name))),
            ("files", !self.files.is_empty() && self.files.iter().all(is_valid_file)),
        ];
        checks.into_iter().find(|(_, is_valid)| !is_valid).map(|(name, _)| name)
    }
}

/// Picks one of the `versions` of a source package. It goes through `binaries` in order, and takes the
/// first version from which one of them was built. If there is no such version, it takes the last of
/// `versions`.
pub(super) fn choose_version<'a>(
    mut versions: Vec<SourcePackage>,
    binaries: impl Iterator<Item = &'a BinaryPackage>,
) -> Option<SourcePackage> {
    for binary in binaries {
        let wanted = comparable_version(&binary.version);
        if let Some(index) =
            versions.iter().position(|source| comparable_version(&source.version) == wanted)
        {
            return Some(versions.swap_remove(index));
        }
    }
    versions.pop()
}

/// Maps each name that can be depended on to a real package. A real package's name maps to itself, and a
/// virtual package's name to its first provider in `available`.
pub(super) fn providers<'a>(available: &'a [(&str, BinaryPackage)]) -> HashMap<&'a str, &'a str> {
    let mut providers: HashMap<_, _> = available.iter().map(|(name, _)| (*name, *name)).collect();
    for (name, package) in available {
        for provided in package.provided_names() {
            providers.entry(provided).or_insert(name);
        }
    }
    providers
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
fn choose_dependencies(field: &str, providers: &HashMap<&str, &str>) -> PackageNames {
    let mut chosen = PackageNames::new();
    for clause in field.split(',') {
        if let Some(package) =
            clause.split('|').filter_map(applicable_name).find_map(|name| providers.get(name))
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

    #[test]
    fn build_dependencies_are_chosen_for_amd64_without_tests() {
        let text = format!(
            "Package: x\nVersion: 1:2-3\nArchitecture: any all\nDirectory: pool/main/x/x\n\
             Build-Depends: compat (= 13), a:native (<< 2) [linux-any], b [!amd64 !i386] | c,\n \
             d <!nocheck>, e <!nodoc> <cross>, f <cross>, g [hurd-any], gone | h (>> 1)\n\
             Build-Depends-Indep: d\nChecksums-Sha256:\n {0} 1 x_2-3.dsc\n {0} 2 x_2.orig.tar.gz\n",
            "0".repeat(64)
        );
        let real = ["a", "b", "c", "d", "e", "f", "g", "h"].map(|name| (name, name));
        let found = SourcePackage::parse_all(
            &text,
            &real.into_iter().chain([("compat", "helper")]).collect(),
        );
        let names = Vec::from_iter(&found[0].build_depends);
        assert_eq!(names, ["a", "build-essential", "c", "e", "fakeroot", "h", "helper"]);
        assert_eq!(found[0].files[1].file, "pool/main/x/x/x_2.orig.tar.gz");
        assert_eq!(comparable_version(&found[0].version), comparable_version("2-3+b1"));
    }
}
