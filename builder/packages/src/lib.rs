//! Package sources: Debian packages, Python packages, container images, and the lock file `store.lock` that
//! pins them. To *pin* a package is to record its exact version and hash in the lock file. A *set* is the
//! combination of Debian packages that one build or test machine asks for, and has its own entry in the
//! lock file.
//!
//! The module `project` supports projects whose dependencies are pinned by a lock file of their own, such as
//! `Cargo.lock`.
//!
//! The crate has two users. The Nix evaluator asks [`PackageSources`] which packages exist, and has it pin
//! new ones. The builder, which [`new_builder`] creates, asks through the trait
//! [`PackageProvider`](store_builder::PackageProvider) for the derivations that download and install them.
//!
//! Each source is a module with its own builtins (builders that run inside `store`), and its own tables in
//! the lock file. To add a source, give it a field in [`PackageSources`], and register its builtins in
//! [`new_builder`].

mod context;
mod debian;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod image;
mod lock;
mod project;
mod provider;
mod python;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use store_builder::{Builder, Progress};
use store_core::{ErrorCategory, Result, Store, StorePath};

pub use crate::context::PackageSettings;
use crate::context::SourceContext;
use crate::debian::DebianSource;
pub use crate::debian::source_package::SourcePackage;
use crate::image::ImageSource;
pub use crate::image::build_program::ImageBuilder;
pub use crate::image::{BuildRequest, ResolvedImage};
use crate::lock::LockFile;
pub use crate::lock::changes::LockChanges;
use crate::project::ProjectSource;
pub use crate::project::{Ecosystem, ProjectDescription, ProjectRequest, ProjectSummary};
use crate::provider::LockedPackages;
pub use crate::provider::may_ask_for_packages;
use crate::python::PythonSource;
pub use crate::python::distribution::{PythonFiles, distribution_object_name};
pub use crate::python::requirements::Requirements;

/// The name of the lock file in a project's directory.
pub const LOCK_FILE: &str = "store.lock";

/// Creates a builder that can download and install the packages of all `sources`.
pub fn new_builder(
    store: Arc<Store>,
    sources: Arc<PackageSources>,
    progress: Arc<dyn Progress>,
) -> Builder {
    let mut builder = Builder::new(
        store,
        LockedPackages::new(sources.debian.clone(), sources.projects.clone()),
        progress,
    );
    debian::register_builtins(&mut builder, &sources.debian);
    python::register_builtins(&mut builder, &sources.python);
    image::register_builtins(&mut builder, &sources.images);
    builder
}

/// All package sources of one project, which share that project's lock file.
pub struct PackageSources {
    context: Arc<SourceContext>,
    debian: Arc<DebianSource>,
    python: Arc<PythonSource>,
    images: Arc<ImageSource>,
    projects: Arc<ProjectSource>,
}

/// The contents of the lock file at one moment.
pub struct LockSnapshot(LockFile);

impl PackageSources {
    /// Creates the sources. Neither the lock file nor a mirror is read until it is needed.
    pub fn new(store: Arc<Store>, settings: PackageSettings, progress: Arc<dyn Progress>) -> Self {
        let context = Arc::new(SourceContext::new(store, settings, progress));
        Self {
            debian: Arc::new(DebianSource::new(context.clone())),
            python: Arc::new(PythonSource::new(context.clone())),
            images: Arc::new(ImageSource::new(context.clone())),
            projects: Arc::new(ProjectSource::new(context.clone())),
            context,
        }
    }

    /// Pins everything in the lock file again, to the mirror's current versions, and saves the file.
    ///
    /// Python packages, container images and packages from third-party repositories are pinned again only
    /// when a Nix expression next uses them, so that nothing is asked of a server that no expression needs
    /// any more.
    pub fn update_lock(&self) -> Result<()> {
        self.context.check_lock_may_change("it cannot be updated")?;
        let pinning = self.context.lock_pinning()?;
        let path = &self.context.settings.lock_file;
        let old = LockFile::read(path)?;
        let mut new = LockFile::default();
        self.debian.pin_again(&old, &mut new)?;
        self.python.carry_over_as_outdated(&old, &mut new);
        self.images.carry_over_as_outdated(&old, &mut new);
        new.write_if_changed(&old, path)?;
        drop(pinning);
        self.context.replace_lock_file(new);
        Ok(())
    }

    /// Like [`Self::update_lock`], but saves nothing, and pins each set of Debian packages again only when
    /// an expression uses it. So a set that nothing uses does not have to be installable any more.
    pub fn update_lock_on_use(&self) -> Result<()> {
        self.context.check_lock_may_change("it cannot be updated")?;
        let old = self.context.with_lock_file(|lock_file| Ok(lock_file.without_sets()))?;
        let mut new = LockFile::default();
        let pinning = self.context.lock_pinning()?;
        match self.debian.pin_again(&old, &mut new) {
            // `old` has no sets, and the base system (the essential packages and apt) has been pinned. So
            // the error is about a source package that Debian has removed. If an expression uses that source
            // package, the error comes again.
            Err(error) if error.category == ErrorCategory::Input && new.has_base() => {}
            result => result?,
        }
        drop(pinning);
        self.python.carry_over_as_outdated(&old, &mut new);
        self.images.carry_over_as_outdated(&old, &mut new);
        self.context.replace_lock_file(new);
        Ok(())
    }

    /// Returns the pins as this process has them now.
    pub fn lock_snapshot(&self) -> Result<LockSnapshot> {
        self.context.with_lock_file(|lock_file| Ok(LockSnapshot(lock_file.clone())))
    }

    /// Compares the lock file on disk with `before`.
    pub fn lock_changes_since(&self, before: &LockSnapshot) -> Result<LockChanges> {
        Ok(LockChanges::between(&before.0, &LockFile::read(&self.context.settings.lock_file)?))
    }

    /// From now on, refuses to pin any set of Debian packages, source package, Python environment or image that
    /// `snapshot` does not have. The error's category is [`ErrorCategory::Input`].
    pub fn pin_only_entries_of(&self, snapshot: &LockSnapshot) {
        self.context.pin_only_entries_of(snapshot.0.clone());
    }

    /// Saves the lock file with only the entries that this process has looked up or pinned. Fails if the
    /// file on disk no longer equals `before`, so use this with [`PackageSettings::pin_in_memory`].
    pub fn save_pruned_lock(&self, before: &LockSnapshot) -> Result<()> {
        self.context.save_pruned(&before.0)
    }

    /// Returns the names of the Debian packages that the mirror has, in sorted order.
    pub fn available_names(&self) -> Result<impl Iterator<Item = &str>> {
        // The lock file will be needed next, so it is parsed while the caller goes through the names. An
        // error is ignored here, because the next reader gets the same error.
        let context = self.context.clone();
        std::thread::spawn(move || context.with_lock_file(|_| Ok(())));
        self.debian.mirror_names()
    }

    /// Returns the names of the Debian packages that are pinned, but that the mirror no longer has.
    pub fn withdrawn_names(&self) -> Result<Vec<String>> {
        self.debian.withdrawn_names()
    }

    /// Returns the pinned version of a Debian package or, if it is not pinned, the mirror's version.
    pub fn version(&self, name: &str) -> Result<Option<String>> {
        self.debian.version(name)
    }

    /// Returns the name of the source package from which Debian builds the binary package `name`. Returns
    /// `None` if there is no such package, or if it is not pinned and the mirror cannot be reached.
    pub fn source_name(&self, name: &str) -> Result<Option<String>> {
        self.debian.source_name(name)
    }

    /// Pins a Debian source package, and returns its name and its entry in the lock file. `name` is the
    /// name of that source package or of one of its binary packages.
    pub fn source_package(&self, name: &str) -> Result<(String, SourcePackage)> {
        self.debian.source_package(name)
    }

    /// Returns the source packages among `sources` that have a binary package which installing the packages
    /// `names` may bring in. This pins nothing.
    pub fn sources_installed_with(
        &self,
        sources: &BTreeSet<String>,
        names: &BTreeSet<String>,
    ) -> Result<BTreeSet<String>> {
        self.debian.sources_installed_with(sources, names)
    }

    /// Returns the version of each package that the given third-party apt repositories offer, or that is
    /// pinned from them. `json` is the list of repositories, as the Nix code in `lib/` writes it.
    pub fn repository_versions(&self, json: &str) -> Result<BTreeMap<String, String>> {
        self.debian.repository_versions(json)
    }

    /// Returns the files that are pinned for pip's `requirements`, and pins them first if necessary.
    ///
    /// The two callbacks are called only in order to pin. `build_pip` returns a directory with the unpacked
    /// files of Debian's pip. `inspect_archive` gets the file name and the SHA-256 of a source archive that
    /// is in the store. The callback must run pip on that archive in a sandbox, and return the store object
    /// that holds pip's report.
    pub fn python_files(
        &self,
        requirements: &Requirements,
        build_pip: impl FnOnce() -> Result<PathBuf>,
        inspect_archive: impl FnMut(&str, &str) -> Result<StorePath>,
    ) -> Result<PythonFiles> {
        self.python.pinned_files(requirements, build_pip, inspect_archive)
    }

    /// Describes the container image that a reference such as `postgres:16` stands for, and pins the
    /// reference first if necessary.
    pub fn image_in_registry(&self, reference: &str) -> Result<ResolvedImage> {
        self.images.resolve_reference(reference)
    }

    /// Describes the container image in an OCI layout, an OCI archive, or the output of `docker save`.
    pub fn image_in_archive(&self, path: &Path) -> Result<ResolvedImage> {
        self.images.resolve_archive(path)
    }

    /// Has the user's image builder build a container image, and describes that image.
    pub fn built_image(&self, request: &BuildRequest) -> Result<ResolvedImage> {
        self.images.build(request)
    }

    /// Reads the manifests of a Cargo, npm, Go or Python project, which has a lock file of its own.
    pub fn describe_project(&self, request: &ProjectRequest) -> Result<ProjectDescription> {
        self.projects.describe(request)
    }

    /// Checks apt, the keyring and the mirrors for `store doctor`. Returns the name of each check, with a
    /// description of what was found or an error.
    pub fn check_host(&self) -> [(&'static str, Result<String>); 3] {
        self.debian.check_host()
    }
}
