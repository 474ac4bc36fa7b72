//! The interface through which the builder uses package sources without knowing any of them.
//!
//! A sandboxed build runs in a root file system that holds the packages which its inputs ask for.
//! The version of each package is *pinned* (recorded) in a lock file, which the derivation does not
//! mention. So the derivations that download and install the packages are not written in Nix. A
//! [`PackageProvider`] generates them while the build is being planned. The crate `store-packages`
//! has the implementation.

use std::collections::BTreeMap;
use std::path::PathBuf;

use store_core::{Derivation, Result, StorePath};
use store_sandbox::Mount;

/// The package sources of a builder, together with the lock file that pins their packages.
pub trait PackageProvider: Send + Sync {
    /// Creates the resolver for one call of [`Builder::realise`](crate::Builder::realise).
    fn resolver(&self) -> Box<dyn PackageResolver + '_>;

    /// Returns a hash of everything, apart from a derivation and its inputs, that decides what the
    /// resolver generates for that derivation. It is part of cache keys, and changes as packages are pinned.
    fn fingerprint(&self) -> Result<String>;

    /// Whether the hash of this fixed-output derivation comes from the lock file and not from a person.
    /// Such a hash cannot be left stale by an edit of the URL.
    fn has_pinned_hash(&self, derivation: &Derivation) -> bool;

    /// Returns the name of the attribute in which a resolved derivation records its root file system.
    fn rootfs_attribute(&self) -> &str;

    /// Returns what messages call the packages of a root file system. It fits in "its … changed".
    fn rootfs_packages_label(&self) -> &str;

    /// Returns the version of each package in the root file system at `rootfs`. Returns `None` if that
    /// object is not a root file system, or if its derivations have been garbage-collected.
    fn installed_versions(&self, rootfs: &StorePath) -> Option<BTreeMap<String, String>>;

    /// If `derivation` runs a package manager to download a project's dependencies, returns the user's
    /// settings and credentials for that package manager. Such a build also gets the host's network.
    fn download_access(&self, _derivation: &Derivation) -> Result<Option<DownloadAccess>> {
        Ok(None)
    }
}

/// What a download's sandbox gets from the host. None of it is part of a cache key, or enters the store.
#[derive(Default)]
pub struct DownloadAccess {
    pub variables: BTreeMap<String, String>,
    /// Pairs of a path inside the sandbox and what to mount there.
    pub mounts: Vec<(PathBuf, Mount)>,
}

/// Generates the derivations that provide packages, adds them to the store, and pins new packages.
///
/// Both methods take a resolved derivation: one whose input derivations have been built, and
/// replaced by the paths of their outputs.
pub trait PackageResolver {
    /// If `resolved` only describes a set of packages, such as a machine's root file system, returns the
    /// derivation to realise in its place. Returns `None` for any other derivation.
    fn replacement(&mut self, resolved: &Derivation) -> Result<Option<GeneratedDerivation>>;

    /// Returns the root file system in which the builder program of `resolved` runs.
    fn build_rootfs(&mut self, resolved: &Derivation) -> Result<BuildRootfs>;
}

/// A derivation that a [`PackageResolver`] has added to the store. It has one output, `out`.
#[derive(Clone)]
pub struct GeneratedDerivation {
    /// The path of the `.drv` file.
    pub path: StorePath,
    /// The path of the output, which is input-addressed and so is known before the build.
    pub output: StorePath,
}

/// The root file system of a sandboxed build.
pub struct BuildRootfs {
    pub derivation: GeneratedDerivation,
    /// Whether this is the base system, which a build gets when its inputs ask for no packages.
    pub is_default: bool,
}
