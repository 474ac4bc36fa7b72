//! Connects the package sources to the builder, by implementing its trait [`PackageProvider`].
//!
//! Only Debian generates derivations during planning. Python packages are pinned during evaluation, and
//! reach the builder as ordinary downloads.

use std::collections::BTreeMap;
use std::sync::Arc;

use store_builder::{BuildRootfs, GeneratedDerivation, PackageProvider, PackageResolver};
use store_core::{Derivation, Result, StorePath};

use crate::debian::package::RELEASE;
use crate::debian::recipes::{self, RecipeWriter};
use crate::debian::selection::{PackageSelection, SelectionCache};
use crate::debian::{BUILDER_PREFIX, DebianSource, install};

/// Identifies the logic that turns a closure and a lock file into generated derivations. It is part of
/// every alias key, under which a result is found without generating those derivations again.
///
/// **Add an entry whenever the same inputs would give other derivations**, or outdated results will be
/// used. The entries are arbitrary 32-byte values in hexadecimal, such as the hash of a description of
/// the change. The test `generated_derivations_keep_their_paths` catches most such changes.
const GENERATOR_VERSION: [&str; 9] = [
    "78e510c8f6ce7a2caa1ef90041db782aee5e6a4a8a2f4b8d08e03668837b5a83",
    "419ea3c26d389709851337c4181da950e9b0449d3f7b6144c41b357ae341e79b",
    "21814c74dee3d5625ff415cb5fefc3c764ceaed05b61625f584eb5764098ff40",
    "b482af22fa2000699215dce9394bf29874d9a4d2e3aca86067864f6c5ee255fb",
    "91a33f0910116e16ce17c7f203847434f643e627bae0217a1049e8be95e1fcac",
    "50f1b875f8b01111f3405f2998b1a3d95fe022a6a54a10620122a83e683c406d",
    "9611e8ac9e5c73c2c74bf27a05b57b37b91dedd83a10cbc2eff0fb3764fef6a2",
    "6c6d22b162c62e27137f35e6a52266ce478a33f3a383e43d7dda8530361be904",
    "a1cc0e3ce7dbf948545325d8c706edada3c905d890bcd9a7e09ab39cb2fddf3f",
];

/// The constant texts that the generated derivations depend on. Editing one changes every alias key.
const GENERATOR_TEXTS: [&str; 6] = [
    RELEASE,
    install::SCRIPT,
    install::ALLOW_REPLACING_SCRIPT,
    install::ENABLE_INITRD_SCRIPT,
    install::DEBCONF_SCRIPT,
    install::CREATOR_SOURCE,
];

/// Provides the builder with the packages that one lock file pins.
pub(crate) struct LockedPackages {
    debian: Arc<DebianSource>,
    recipes: RecipeWriter,
}

/// The provider's state during one call of `Builder::realise`.
struct DebianResolver<'a> {
    recipes: &'a RecipeWriter,
    selections: SelectionCache<'a>,
}

impl LockedPackages {
    pub(crate) fn new(debian: Arc<DebianSource>) -> Self {
        Self { recipes: RecipeWriter::new(debian.clone()), debian }
    }
}

impl PackageProvider for LockedPackages {
    fn resolver(&self) -> Box<dyn PackageResolver + '_> {
        let selections = SelectionCache::new(&self.debian.context.store);
        Box::new(DebianResolver { recipes: &self.recipes, selections })
    }

    /// The user's own `.deb` files are not hashed here, because they are inputs of the derivation.
    fn fingerprint(&self) -> Result<String> {
        // The loaded pins are hashed, and not the file: another process may have changed the file, and
        // this process may have pins that it does not save. JSON is several times quicker to write than TOML.
        let pins = self.debian.context.with_lock_file(|lock_file| {
            Ok(serde_json::to_string(lock_file).expect("a lock file is plain data"))
        })?;
        let mut hasher = blake3::Hasher::new();
        for text in GENERATOR_TEXTS {
            hasher.update(blake3::hash(text.as_bytes()).as_bytes());
        }
        for entry in GENERATOR_VERSION {
            hasher.update(
                blake3::Hash::from_hex(entry).expect("it has 64 hexadecimal digits").as_bytes(),
            );
        }
        hasher.update(blake3::hash(pins.as_bytes()).as_bytes());
        Ok(hasher.finalize().to_string())
    }

    fn has_pinned_hash(&self, derivation: &Derivation) -> bool {
        derivation.builder.starts_with(BUILDER_PREFIX)
    }

    fn rootfs_attribute(&self) -> &str {
        "__debianRoot"
    }

    fn rootfs_packages_label(&self) -> &str {
        "Debian packages"
    }

    fn installed_versions(&self, rootfs: &StorePath) -> Option<BTreeMap<String, String>> {
        recipes::installed_versions(&self.debian.context.store, rootfs)
    }
}

impl PackageResolver for DebianResolver<'_> {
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
