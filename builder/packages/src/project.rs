//! Projects that have a lock file of their own: Cargo, npm, Go and Python.
//!
//! The ecosystem's own tool downloads and builds such a project's dependencies, in derivations that
//! `lib/pkgs/projects/` defines. This module gives those derivations two things:
//!
//! - The project's *skeleton*, which is a copy of only its manifests and its lock file. The dependencies are
//!   derived from the skeleton, so an edit to the project's code leaves them as they are.
//! - The user's registry settings and credentials, which the download needs and which never enter the store.

mod access;
mod cargo;
mod ecosystem;
mod go;
mod npm;
mod python;
mod skeleton;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use store_builder::DownloadAccess;
use store_core::{Derivation, Error, ErrorCategory, Result};

use self::access::AccessBuilder;
pub use self::ecosystem::Ecosystem;
use self::skeleton::Skeleton;
use crate::context::SourceContext;

/// The attribute that marks a derivation as a download. Its value is [`ProjectDescription::download_id`].
const DOWNLOAD_ATTRIBUTE: &str = "__downloadsFor";

/// Says where a project is.
pub struct ProjectRequest {
    pub ecosystem: Ecosystem,
    /// The host's path of the store's copy of the sources, which lacks the files that Git ignores.
    pub source: PathBuf,
    /// The directory that those sources were copied from. Its settings may hold credentials.
    pub origin: PathBuf,
    /// The project's directory, relative to the sources.
    pub root: PathBuf,
}

/// What `lib/pkgs/projects/` needs to know about a project. It gets this as JSON.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ProjectDescription {
    /// The store path of the skeleton.
    skeleton: String,
    /// The directories of the sources that the dependencies need in full, such as Go's `vendor`.
    whole_directories: BTreeSet<PathBuf>,
    /// Identifies the project's download. It is `None` if there is nothing to download.
    download_id: Option<String>,
    needs_git: bool,
    /// Facts that only one ecosystem has. The module of that ecosystem describes them.
    details: BTreeMap<&'static str, serde_json::Value>,
}

/// What `store init` needs to know about a project.
pub struct ProjectSummary {
    pub ecosystem: Ecosystem,
    pub name: String,
    /// The command that starts the project. Its first word is a program in the built package's `bin`.
    pub command: Option<String>,
}

impl ProjectSummary {
    /// Looks for a project in `directory`. Returns `None` if there is no manifest of a supported ecosystem.
    pub fn find(directory: &Path) -> Result<Option<Self>> {
        let Some(ecosystem) = Ecosystem::of_directory(directory) else { return Ok(None) };
        let skeleton = read_skeleton(ecosystem, directory, directory, Path::new(""))?;
        Ok(Some(Self {
            ecosystem,
            name: skeleton.name.unwrap_or("app".into()),
            command: skeleton.command,
        }))
    }
}

/// Describes projects, and remembers where their settings are until their downloads run.
pub(crate) struct ProjectSource {
    context: Arc<SourceContext>,
    /// The projects that this process has described, by their download IDs. A derivation does not name the
    /// project's directory, so that every checkout of the project gives the same derivation.
    downloads: Mutex<HashMap<String, PendingDownload>>,
}

#[derive(Clone)]
struct PendingDownload {
    ecosystem: Ecosystem,
    /// The project's own directory on the host.
    directory: PathBuf,
    git_urls: BTreeSet<String>,
}

impl ProjectSource {
    pub(crate) fn new(context: Arc<SourceContext>) -> Self {
        Self { context, downloads: Mutex::default() }
    }

    pub(crate) fn describe(&self, request: &ProjectRequest) -> Result<ProjectDescription> {
        let ProjectRequest { ecosystem, source, origin, root } = request;
        let skeleton = read_skeleton(*ecosystem, source, origin, root)?;
        let path = skeleton.add_to_store(&self.context.store)?;
        let needs_git = !skeleton.git_urls.is_empty();
        let mut download_id = None;
        if skeleton.has_downloads {
            let id = format!("{ecosystem:?}-{}", data_encoding::HEXLOWER.encode(path.digest()));
            let download = PendingDownload {
                ecosystem: *ecosystem,
                directory: origin.join(root),
                git_urls: skeleton.git_urls,
            };
            self.downloads.lock().insert(id.clone(), download);
            download_id = Some(id);
        }
        Ok(ProjectDescription {
            skeleton: path.to_string(),
            whole_directories: skeleton.whole_directories,
            download_id,
            needs_git,
            details: skeleton.details,
        })
    }

    /// If `derivation` is the download of a project, returns what its sandbox gets from the host.
    pub(crate) fn download_access(
        &self,
        derivation: &Derivation,
    ) -> Result<Option<DownloadAccess>> {
        let Some(id) = derivation.variable(DOWNLOAD_ATTRIBUTE) else { return Ok(None) };
        self.context.check_online("it")?;
        let Some(download) = self.downloads.lock().get(&*String::from_utf8_lossy(id)).cloned()
        else {
            return Err(Error::input("the project of this download is not known").hint(
                "build the Nix expression that names the project, instead of its derivation",
            ));
        };
        let mut access = AccessBuilder::new(std::env::vars_os(), &download.git_urls);
        match download.ecosystem {
            Ecosystem::Cargo => cargo::add_settings(&mut access, &download.directory)?,
            Ecosystem::Npm => npm::add_settings(&mut access, &download.directory),
            Ecosystem::Go => go::add_settings(&mut access),
            Ecosystem::Python => python::add_settings(&mut access),
        }
        Ok(Some(access.finish()))
    }
}

/// Reads the manifests of the project in the directory `root` of `source`. [`ProjectRequest`] explains
/// the arguments.
fn read_skeleton(
    ecosystem: Ecosystem,
    source: &Path,
    origin: &Path,
    root: &Path,
) -> Result<Skeleton> {
    let read = || {
        let mut skeleton = Skeleton::new(source)?;
        let root = skeleton.resolve(Path::new(""), &root.to_string_lossy())?;
        ecosystem.check_files(&source.join(&root))?;
        match ecosystem {
            Ecosystem::Cargo => cargo::read(&mut skeleton, &root)?,
            Ecosystem::Npm => {
                let settings =
                    std::fs::read_to_string(origin.join(&root).join(".npmrc")).unwrap_or_default();
                npm::read(&mut skeleton, &root, &settings)?;
            }
            Ecosystem::Go => go::read(&mut skeleton, &root)?,
            Ecosystem::Python => python::read(&mut skeleton, &root)?,
        }
        Ok(skeleton)
    };
    read().map_err(|error: Error| error.with_category(ErrorCategory::Input))
}
