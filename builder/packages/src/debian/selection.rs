//! Collects the Debian packages that a closure of store objects asks for.
//!
//! A closure asks for packages through *markers*, the small objects that `pkgs.NAME`, `pkgs.localDeb`
//! and `pkgs.fromSource` evaluate to. See [`marker`].

use std::collections::{BTreeMap, BTreeSet, HashMap};

use store_core::{ObjectInfo, Result, Store, StorePath};

use super::local::{self, LOCAL_DIRECTORY, REBUILT_DIRECTORY};
use super::package::PackageNames;
use super::repository::{self, Repositories};
use super::{BUILDER_PREFIX, marker};

/// What is to be installed on top of the base system, which has only Debian's essential packages.
/// Dependencies are not resolved yet.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct PackageSelection {
    /// The names of the packages to take from repositories. The names in one marker form one group.
    pub(super) groups: BTreeSet<PackageNames>,
    /// The markers that hold the user's own `.deb` files, from `pkgs.localDeb`.
    pub(super) local_markers: BTreeSet<StorePath>,
    /// The markers that hold rebuilt packages. A rebuilt package is one that `pkgs.fromSource` has
    /// compiled. Which of these packages are needed is not known yet.
    pub(super) rebuilt_markers: BTreeSet<StorePath>,
    /// The rebuilt packages that turned out to be needed: each file name, with the marker that holds it.
    /// Filling this in empties `rebuilt_markers`.
    pub(super) rebuilt_files: BTreeMap<String, StorePath>,
    pub(super) repositories: Repositories,
    /// Answers for debconf, in the format of `debconf-set-selections`.
    pub(super) debconf_answers: String,
}

impl PackageSelection {
    /// Creates the selection of one group of packages and nothing else.
    pub(super) fn of_group(names: PackageNames) -> Self {
        Self { groups: BTreeSet::from([names]), ..Self::default() }
    }

    /// Whether installing this selection would leave the base system as it is.
    pub(super) fn is_empty(&self) -> bool {
        self.groups.is_empty() && !self.has_deb_files() && self.debconf_answers.is_empty()
    }

    /// Whether any package comes from a marker's `.deb` files instead of from a repository.
    pub(super) fn has_deb_files(&self) -> bool {
        !self.local_markers.is_empty() || !self.rebuilt_files.is_empty()
    }

    /// Whether the selection consists of one group and nothing else.
    pub(super) fn is_single_group(&self) -> bool {
        self.groups.first().is_some_and(|group| *self == Self::of_group(group.clone()))
    }

    /// Returns the names in all groups.
    pub(super) fn names(&self) -> PackageNames {
        self.groups.iter().flatten().cloned().collect()
    }

    /// Returns the group to install in a lower layer of the root file system, which other root file systems
    /// can then share. This is the largest group with several names, such as the compilers that every
    /// build has.
    pub(super) fn shareable_group(&self) -> Option<&PackageNames> {
        if self.is_single_group() {
            return None;
        }
        self.groups.iter().filter(|group| group.len() > 1).max_by_key(|group| group.len())
    }
}

/// Finds the selections of closures. It caches the result for each object, so that each is visited once.
pub(crate) struct SelectionCache<'a> {
    store: &'a Store,
    /// The selection of each visited object's closure.
    by_object: HashMap<StorePath, PackageSelection>,
}

impl<'a> SelectionCache<'a> {
    pub(crate) fn new(store: &'a Store) -> Self {
        Self { store, by_object: HashMap::new() }
    }

    /// Returns what all markers in the closure of `objects` ask for.
    pub(crate) fn of_closure(&mut self, objects: &BTreeSet<StorePath>) -> Result<PackageSelection> {
        // This is a depth-first search. An object stays on the stack until its references are done.
        let mut stack: Vec<_> = objects.iter().cloned().collect();
        while let Some(object) = stack.last().cloned() {
            if self.by_object.contains_key(&object) {
                stack.pop();
                continue;
            }
            let ObjectInfo { mut references, deriver, .. } = self.store.info(&object)?;
            references.remove(&object);
            let old_length = stack.len();
            stack.extend(
                references
                    .iter()
                    .filter(|reference| !self.by_object.contains_key(reference))
                    .cloned(),
            );
            if stack.len() == old_length {
                let mut selection = self.union(&references);
                self.add_packages(&mut selection, &object)?;
                self.add_repositories(&mut selection, &object, deriver.as_ref())?;
                self.by_object.insert(object, selection);
            }
        }
        Ok(self.union(objects))
    }

    /// Adds the packages of `object` to `selection`, if that object is a marker.
    fn add_packages(&self, selection: &mut PackageSelection, object: &StorePath) -> Result<()> {
        let Some(names) = marker::read_names(self.store, object)? else { return Ok(()) };
        if !local::list_debs(self.store, object, LOCAL_DIRECTORY)?.is_empty() {
            selection.local_markers.insert(object.clone());
        } else if !local::list_debs(self.store, object, REBUILT_DIRECTORY)?.is_empty() {
            selection.rebuilt_markers.insert(object.clone());
            if !names.is_empty() {
                selection.groups.insert(names);
            }
        } else {
            selection.groups.insert(names);
        }
        Ok(())
    }

    /// Adds the third-party repositories that `object` lists to `selection`.
    fn add_repositories(
        &self,
        selection: &mut PackageSelection,
        object: &StorePath,
        deriver: Option<&StorePath>,
    ) -> Result<()> {
        let Some(json) = marker::read_repositories(self.store, object)? else { return Ok(()) };
        let Some(deriver) = deriver else { return Ok(()) };
        // A sandboxed build has no network. A list that such a build has written is therefore ignored,
        // because otherwise the build could make the host's apt contact any server.
        if let Ok(derivation) = self.store.read_derivation(deriver)
            && !derivation.builder.starts_with(BUILDER_PREFIX)
        {
            return Ok(());
        }
        selection.repositories.extend(repository::parse_list(&json)?);
        Ok(())
    }

    /// Merges the selections of objects that have all been visited.
    fn union(&self, objects: &BTreeSet<StorePath>) -> PackageSelection {
        let mut union = PackageSelection::default();
        for object in objects {
            let selection = &self.by_object[object];
            union.groups.extend(selection.groups.iter().cloned());
            union.local_markers.extend(selection.local_markers.iter().cloned());
            union.rebuilt_markers.extend(selection.rebuilt_markers.iter().cloned());
            union.repositories.extend(selection.repositories.iter().cloned());
        }
        union
    }
}

#[cfg(test)]
impl PackageSelection {
    /// Creates a selection of `groups`, each of which is a list of names with spaces between them.
    pub(crate) fn for_test(groups: &[&str], debconf_answers: &str) -> Self {
        Self {
            groups: groups.iter().map(|names| marker::parse_names(names).unwrap()).collect(),
            debconf_answers: debconf_answers.into(),
            ..Self::default()
        }
    }
}
