//! Connects the package sources to the builder, by implementing its trait [`PackageProvider`].
//!
//! The sources are Debian, Python and container images, and `store.lock` pins (records) the exact version
//! of each package. Only Debian generates derivations while the builder plans a build. The others are
//! pinned during evaluation, and reach the builder as ordinary downloads.

use std::collections::BTreeMap;
use std::sync::Arc;

use store_builder::{
    BuildRootfs, DownloadAccess, GeneratedDerivation, PackageProvider, PackageResolver,
};
use store_core::{Derivation, Result, StorePath};

use crate::debian::recipes::{self, RecipeWriter};
use crate::debian::selection::{PackageSelection, SelectionCache};
use crate::debian::{BUILDER_PREFIX, DebianSource};
use crate::image::BLOB_BUILDER;
use crate::project::ProjectSource;

/// The hash of this crate's sources, which `build.rs` computes. The builder caches each result under a
/// second key, its *alias*, with which it finds the result without generating the derivations again. This
/// hash is part of every alias, so a release that might generate other derivations does not use the aliases
/// of an earlier release.
const SOURCE_HASH: &str = env!("PACKAGES_SOURCE_HASH");

/// Whether the builder may look up packages in the lock file when it plans `derivation`. It does so for the
/// root file system of a sandboxed build, and for the builtins that stand for a set of Debian packages.
pub fn may_ask_for_packages(derivation: &Derivation) -> bool {
    !derivation.builder.starts_with(b"builtin:") || derivation.builder.starts_with(BUILDER_PREFIX)
}

/// Provides the builder with the packages that one lock file pins.
pub(crate) struct LockedPackages {
    debian: Arc<DebianSource>,
    recipes: RecipeWriter,
    projects: Arc<ProjectSource>,
}

/// The provider's state during one call of `Builder::realise`.
struct DebianResolver<'a> {
    recipes: &'a RecipeWriter,
    selections: SelectionCache<'a>,
}

impl LockedPackages {
    pub(crate) fn new(debian: Arc<DebianSource>, projects: Arc<ProjectSource>) -> Self {
        Self { recipes: RecipeWriter::new(debian.clone()), debian, projects }
    }
}

impl PackageProvider for LockedPackages {
    fn resolver(&self) -> Box<dyn PackageResolver + '_> {
        let selections = SelectionCache::new(&self.debian.context.store);
        Box::new(DebianResolver { recipes: &self.recipes, selections })
    }

    /// Hashes what decides the generated derivations, for use in aliases. The user's own `.deb` files
    /// are not hashed here, because they are inputs of the derivation that installs them.
    fn fingerprint(&self) -> Result<String> {
        // The loaded pins are hashed, and not the file: another process may have changed the file, and
        // this process may have pins that it does not save. JSON is several times quicker to write than TOML.
        let pins = self.debian.context.with_lock_file(|lock_file| {
            Ok(serde_json::to_string(lock_file).expect("a lock file is plain data"))
        })?;
        let mut hasher = blake3::Hasher::new();
        hasher.update(SOURCE_HASH.as_bytes());
        hasher.update(blake3::hash(pins.as_bytes()).as_bytes());
        Ok(hasher.finalize().to_string())
    }

    fn has_pinned_hash(&self, derivation: &Derivation) -> bool {
        derivation.builder.starts_with(BUILDER_PREFIX) || derivation.builder == BLOB_BUILDER
    }

    /// Names the attribute in which a derivation records the root file system that it is built in.
    fn rootfs_attribute(&self) -> &str {
        "__debianRoot"
    }

    fn rootfs_packages_label(&self) -> &str {
        "Debian packages"
    }

    fn installed_versions(&self, rootfs: &StorePath) -> Option<BTreeMap<String, String>> {
        recipes::installed_versions(&self.debian.context.store, rootfs)
    }

    fn download_access(&self, derivation: &Derivation) -> Result<Option<DownloadAccess>> {
        self.projects.download_access(derivation)
    }
}

impl PackageResolver for DebianResolver<'_> {
    /// If `resolved` only describes a set of packages, returns the derivation to realise in its place.
    fn replacement(&mut self, resolved: &Derivation) -> Result<Option<GeneratedDerivation>> {
        let recipe = self.recipes.replacement(resolved, &mut self.selections)?;
        Ok(recipe.map(GeneratedDerivation::from))
    }

    fn build_rootfs(&mut self, resolved: &Derivation) -> Result<BuildRootfs> {
        let selection = self.selections.of_closure(&resolved.input_sources)?;
        Ok(BuildRootfs {
            derivation: self.recipes.rootfs(&selection)?.into(),
            is_default: selection == PackageSelection::default(),
        })
    }
}

#[cfg(test)]
mod tests;
