//! Reads Docker Compose files into a plain, validated model of their services.
//!
//! Each service later becomes one machine of a test. This crate knows what such a machine cannot do,
//! and refuses the keys that need it. It knows nothing about Nix, images or builders, and it writes no
//! files. `docs/reference/compose.md` describes its behaviour for users.
//!
//! Loading has two steps. The module `files` parses the files and merges them into one tree of nodes
//! that remember their lines. Then `project` and `service` turn that tree into the model.

mod context;
mod dependencies;
mod error;
mod files;
mod model;
mod node;
mod paths;
mod project;
mod service;
mod sharing;
mod syntax;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub use error::{Error, Location};
pub use model::{
    Build, Condition, Healthcheck, Mount, MountSource, Port, Project, Restart, Service,
};

/// The names under which Docker Compose looks for a file in a directory, in order of preference.
pub const DEFAULT_FILE_NAMES: [&str; 4] =
    ["compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml"];

/// Says which Compose files to load, and with which profiles and variables.
pub struct Request<'a> {
    /// Absolute paths. Later files override earlier files. The directory of the first file is the
    /// project directory, which holds `.env` and is the base of relative paths.
    pub files: Vec<PathBuf>,
    /// Whether to also load a file such as `compose.override.yaml` from the project directory. This
    /// applies only if the first file has one of the [`DEFAULT_FILE_NAMES`].
    pub find_override: bool,
    /// The profiles to enable. If the list is empty, the variable `COMPOSE_PROFILES` applies.
    pub profiles: Vec<String>,
    /// Variables that take precedence over the process environment and over `.env`.
    pub environment: BTreeMap<String, String>,
    /// Reads the process environment. It is called only for variables that the files name, and for
    /// `HOME` if a path starts with `~`.
    pub process_variable: &'a dyn Fn(&str) -> Option<String>,
}

/// Loads the Compose files of `request`, and returns the services that its profiles enable.
pub fn load(request: &Request) -> Result<Project, Error> {
    let context = context::Context::new(request);
    let root = files::load(&context)?;
    let services = project::read_services(&context, &root)?;
    Ok(context.into_project(services))
}
