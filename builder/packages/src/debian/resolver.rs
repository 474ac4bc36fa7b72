//! Chooses the Debian packages to install for a set of names, without changing any version that the lock
//! file `store.lock` has *pinned* (recorded).
//!
//! An *index* is a signed release file with the package lists that it names. A pin's *date* is that of the
//! index that listed it. *Local* packages, or "the user's own", are `.deb` files that the user supplies.
//!
//! apt does the choosing, in up to three stages:
//!
//! 1. It takes the newest version of each package that is not pinned.
//! 2. It takes any version that the mirrors have. For example, the security archive's `libc6-dev` needs a
//!    newer `libc6` than the pinned one, but the main archive may still have the matching version.
//! 3. It also takes the versions that Debian had at the dates of the pins. Their lists come from Debian's
//!    slow snapshot service, so they are added one at a time until there is a solution.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use store_core::{Error, ErrorKind, Result};

use super::apt::{Apt, Solver};
use super::archive::IndexDate;
use super::control::LocalPackages;
use super::index::{Index, IndexCache, ListKind};
use super::package::{BinaryPackage, PackageMap, PackageNames};
use super::package_list::{self, PackageList};
use super::stanza::Stanza;
use crate::lock::PackageChooser;

/// Resolves dependencies against the current lists. The caller must hold the index cache's lock.
pub(super) struct Resolver<'a> {
    cache: IndexCache<'a>,
    /// The current lists of binary packages. That of the main archive comes first.
    lists: Vec<PackageList>,
    apt: OnceCell<Apt<'a>>,
}

/// One call of [`PackageChooser::choose_packages`].
struct Request<'a> {
    /// The packages to install, including the user's own.
    names: BTreeSet<&'a str>,
    local: &'a LocalPackages,
    pinned: &'a PackageMap,
}

/// The packages from which apt may choose for one request.
#[derive(Default)]
struct Candidates {
    /// The package list for apt.
    stanzas: String,
    /// The packages in that list by name and version, except for the user's own.
    packages: BTreeMap<(String, String), BinaryPackage>,
}

impl<'a> Resolver<'a> {
    pub(super) fn new(cache: IndexCache<'a>, current: &[Index]) -> Result<Self> {
        Ok(Self {
            cache,
            lists: cache.read_lists(current, ListKind::Binary)?,
            apt: OnceCell::new(),
        })
    }

    pub(super) fn apt(&self) -> Result<&Apt<'a>> {
        if let Some(apt) = self.apt.get() {
            return Ok(apt);
        }
        let apt = Apt::get(self.cache, &self.lists)?;
        Ok(self.apt.get_or_init(|| apt))
    }

    /// Returns the entry of the current lists that has exactly the file of `package`, if there is one.
    pub(super) fn find_listed(&self, name: &str, package: &BinaryPackage) -> Option<BinaryPackage> {
        let (listed, _) = package_list::find_file(&self.lists, name, package)?;
        Some(listed)
    }

    /// Runs apt once. The inner error says why `candidates` have no solution.
    fn attempt(
        &self,
        request: &Request<'_>,
        candidates: &Candidates,
        solver: Solver,
    ) -> Result<Result<PackageMap, String>> {
        let names = Vec::from_iter(request.names.iter().copied());
        let solution = self.apt()?.resolve(&candidates.stanzas, &names, solver)?;
        Ok(solution.and_then(|versions| {
            let mut chosen = PackageMap::new();
            for key in versions {
                if let Some(package) = candidates.packages.get(&key) {
                    chosen.insert(key.0, package.clone());
                } else if !request.local.contains_key(&key.0) {
                    return Err(format!("apt has chosen {} {}, which no list has", key.0, key.1));
                }
            }
            // apt may satisfy a name with another package that provides it.
            let is_missing =
                |name: &&str| !chosen.contains_key(*name) && !request.local.contains_key(*name);
            match names.into_iter().find(is_missing) {
                Some(name) => Err(format!("{name} cannot be installed")),
                None => Ok(chosen),
            }
        }))
    }

    /// Returns the dates of the pins that the current lists no longer have, with the latest date first.
    /// The other pins need no older lists, because the versions that go with them are still current.
    fn dates_of_dropped_pins(&self, pinned: &PackageMap) -> Vec<IndexDate> {
        let dropped =
            pinned.iter().filter(|(name, package)| self.find_listed(name, package).is_none());
        let mut dates: Vec<_> = dropped.filter_map(|(_, package)| package.index()).collect();
        dates.sort_by_key(|index| Reverse((index.date, index.archive)));
        dates.dedup();
        dates
    }
}

impl PackageChooser for Resolver<'_> {
    fn choose_packages(
        &self,
        names: &PackageNames,
        local: &LocalPackages,
        pinned: &PackageMap,
    ) -> Result<PackageMap> {
        let mut request = Request {
            names: names.iter().chain(local.keys()).map(String::as_str).collect(),
            local,
            pinned,
        };
        if names.is_empty() {
            request.names.extend(self.lists.iter().flat_map(PackageList::essential_names));
            request.names.insert("apt");
        }
        let candidates = Candidates::collect(&request, &Vec::from_iter(&self.lists));
        let explanation = match self.attempt(&request, &candidates, Solver::Classic)? {
            Ok(chosen) => return Ok(chosen),
            Err(explanation) => explanation,
        };
        if let Ok(chosen) = self.attempt(&request, &candidates, Solver::Backtracking)? {
            return Ok(chosen);
        }

        let mut earlier_lists = Vec::new();
        let mut download_error = None;
        for date in self.dates_of_dropped_pins(pinned) {
            match self.cache.at_date(ListKind::Binary, date) {
                Ok(index) => {
                    earlier_lists.extend(self.cache.read_lists(&[index], ListKind::Binary)?);
                }
                Err(error) if error.kind == ErrorKind::DiskFull => return Err(error),
                // The service may lack one date, but any other problem would affect all dates.
                Err(error) if error.kind == ErrorKind::NotFound => {
                    download_error = Some(error);
                    continue;
                }
                Err(error) => {
                    download_error = Some(error);
                    break;
                }
            }
            let lists = Vec::from_iter(self.lists.iter().chain(&earlier_lists));
            let candidates = Candidates::collect(&request, &lists);
            if let Ok(chosen) = self.attempt(&request, &candidates, Solver::Backtracking)? {
                return Ok(chosen);
            }
        }

        let mut message = format!("apt cannot install these packages together: {explanation}");
        if let Some(error) = download_error {
            message += &format!("\nolder versions might fit, but {}", error.message);
        }
        let hint = if local.is_empty() {
            "if the pinned versions are too old for a new package, run `store lock --update`"
        } else {
            "also pass to localDeb any dependency that Debian 13 lacks; if the pinned versions are too old, \
             run `store lock --update`"
        };
        Err(Error::input(message).hint(hint))
    }
}

impl Candidates {
    /// Collects the pinned packages, the user's own, and every version in `lists` of what they or the
    /// requested names may depend on. Leaving out the rest of Debian makes apt many times faster.
    ///
    /// A pinned package, or one of the user's own, hides all other versions of its name. That is what keeps
    /// apt from changing it.
    fn collect(request: &Request<'_>, lists: &[&PackageList]) -> Self {
        let mut candidates = Self::default();
        let mut pending: Vec<String> = request.names.iter().map(ToString::to_string).collect();
        for (name, control) in request.local {
            candidates.add_stanza(&control.stanza(name), &mut pending);
        }
        for (name, package) in request.pinned {
            if request.local.contains_key(name) {
                continue;
            }
            // A list's stanza also has the priority, which apt uses to choose among alternatives.
            match package_list::find_file(lists.iter().copied(), name, package) {
                Some((_, stanza)) => candidates.add_stanza(stanza, &mut pending),
                None => candidates.add_stanza(&package.stanza(name), &mut pending),
            }
            candidates.packages.insert((name.clone(), package.version.clone()), package.clone());
        }

        let mut visited = BTreeSet::new();
        while let Some(name) = pending.pop() {
            if !visited.insert(name.clone()) {
                continue;
            }
            pending.extend(lists.iter().flat_map(|list| list.providers(&name)).cloned());
            if request.pinned.contains_key(&name) || request.local.contains_key(&name) {
                continue;
            }
            for (package, stanza) in lists.iter().flat_map(|list| list.versions(&name)) {
                let key = (name.clone(), package.version.clone());
                if !candidates.packages.contains_key(&key) {
                    candidates.add_stanza(stanza, &mut pending);
                    candidates.packages.insert(key, package);
                }
            }
        }
        candidates
    }

    /// Adds a stanza to apt's list, and the names that it depends on to `pending`.
    fn add_stanza(&mut self, stanza: &str, pending: &mut Vec<String>) {
        self.stanzas += stanza.trim_end();
        self.stanzas += "\n\n";
        pending.extend(Stanza::parse(stanza).dependency_names().map(String::from));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::debian::archive::Archive;
    use crate::debian::package_list::tests::list;

    #[test]
    fn candidates_follow_dependencies_and_providers_and_a_pin_hides_other_versions() {
        let main = list(
            Archive::Main,
            &[
                ("app", "1", "Depends: lib (>= 1), mailer | other"),
                ("lib", "1", ""),
                ("postman", "1", "Provides: mailer\nPre-Depends: bag"),
                ("bag", "1", ""),
                ("unrelated", "1", "Depends: app"),
            ],
        );
        let security = list(Archive::Security, &[("app", "2", ""), ("lib", "2", "")]);
        let pinned = PackageMap::from([("lib".into(), main.versions("lib").next().unwrap().0)]);
        let request =
            Request { names: ["app"].into(), local: &LocalPackages::new(), pinned: &pinned };
        let candidates = Candidates::collect(&request, &[&main, &security]);
        let found = candidates.packages.keys().map(|(name, version)| format!("{name}={version}"));
        assert_eq!(Vec::from_iter(found), ["app=1", "app=2", "bag=1", "lib=1", "postman=1"]);
        assert_eq!(candidates.stanzas.matches("Package: ").count(), 5);
    }
}
