//! What an evaluation needs from the program that runs it.
//!
//! The *entry file* is the Nix file that the command line names. The *builder* runs downloads,
//! builds and tests.

use std::path::Path;
use std::sync::Arc;

use store_builder::{Builder, Progress, RealiseOptions};
use store_core::{Result, Store};
use store_driver::Accelerator;
use store_packages::PackageSources;

use crate::variants::Variants;

/// Gives an evaluation access to the store, the builder and the user.
///
/// Many expressions need neither a store nor a builder, so an implementation should open each on first use.
pub trait HostServices {
    /// Returns the settings. An evaluation calls this once, when it starts.
    fn host_settings(&self) -> HostSettings;

    fn store(&self) -> Result<&Arc<Store>>;

    /// Returns the source of Debian and Python packages. It pins their versions in `store.lock`.
    fn debian(&self) -> Result<&Arc<PackageSources>>;

    fn builder(&self) -> Result<&Builder>;

    /// Returns the receiver for the progress of downloads.
    fn progress(&self) -> Arc<dyn Progress>;

    /// Returns the top directory of the Git repository that contains the entry file. Outside a
    /// repository, this is the directory of the entry file.
    fn repository(&self) -> &Path;

    /// Shows a warning or a trace to the user.
    fn print_message(&self, text: &str);
}

/// The user's choices that affect an evaluation. The Nix code in `lib/` reads most of them through
/// the built-in functions in `primitives.rs`.
pub struct HostSettings {
    /// How to build derivations.
    pub build_options: RealiseOptions,
    /// Forbids network access.
    pub offline: bool,
    /// The packages to build in another way, such as with a sanitizer, or to replace.
    pub variants: Variants,
    /// The default for the machine option `virtualisation.backend` (QEMU or a container), if the user
    /// has chosen one.
    pub backend: Option<&'static str>,
    /// The QEMU accelerator, if the user has chosen one.
    pub accelerator: Option<Accelerator>,
    /// Identifies the remote execution cluster that runs the tests, and is empty if they run on
    /// this host. It is part of the cache key of tests with containers, because containers use the
    /// kernel of their host.
    pub cluster_fingerprint: String,
    /// The hash of the sources of `store` itself. It is part of the cache key of every test, and of
    /// every command that `store run` caches.
    pub source_hash: &'static str,
}
