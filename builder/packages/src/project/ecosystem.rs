//! The ecosystems whose projects `store` can build, and the files by which each is recognised.

use std::path::Path;

use serde::Deserialize;
use store_core::{Error, Result};

/// A language, together with its package manager.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ecosystem {
    Cargo,
    Npm,
    Go,
    Python,
}

/// The lock files of the package managers that are not supported, each with that package manager's name.
const OTHER_JAVASCRIPT_LOCKS: &[(&str, &str)] = &[
    ("yarn.lock", "Yarn"),
    ("pnpm-lock.yaml", "pnpm"),
    ("bun.lock", "Bun"),
    ("bun.lockb", "Bun"),
    ("deno.lock", "Deno"),
];
const OTHER_PYTHON_LOCKS: &[(&str, &str)] = &[
    ("poetry.lock", "Poetry"),
    ("pdm.lock", "PDM"),
    ("Pipfile.lock", "Pipenv"),
    ("pixi.lock", "Pixi"),
];

impl Ecosystem {
    /// Returns the ecosystem whose manifest is in `directory`. Projects in other languages often have a
    /// `package.json` for their web pages, and a Python project may have a `Cargo.toml` for an extension.
    pub(super) fn of_directory(directory: &Path) -> Option<Self> {
        let has = |name: &&str| directory.join(name).is_file();
        [Self::Python, Self::Cargo, Self::Go, Self::Npm]
            .into_iter()
            .find(|kind| kind.manifests().iter().any(has))
    }

    fn manifests(self) -> &'static [&'static str] {
        match self {
            Self::Cargo => &["Cargo.toml"],
            Self::Npm => &["package.json"],
            Self::Go => &["go.mod", "go.work"],
            Self::Python => &["pyproject.toml"],
        }
    }

    /// Fails if `directory` has no manifest, or has only the lock file of another package manager. Ignoring
    /// that file would test other versions of the dependencies than the project uses.
    pub(super) fn check_files(self, directory: &Path) -> Result<()> {
        let has = |name: &&str| directory.join(name).is_file();
        let (own_locks, other_locks, hint): (&[&str], _, _) = match self {
            Self::Npm => (
                &["package-lock.json", "npm-shrinkwrap.json"],
                OTHER_JAVASCRIPT_LOCKS,
                "run `npm install --package-lock-only` to create package-lock.json",
            ),
            Self::Python => (
                &["uv.lock"],
                OTHER_PYTHON_LOCKS,
                "run `uv lock`, or export the pins to a file and give that to pythonEnv as `requirements`",
            ),
            Self::Cargo | Self::Go => (&[], &[][..], ""),
        };
        if !own_locks.iter().any(has)
            && let Some((file, tool)) = other_locks.iter().find(|(file, _)| has(file))
        {
            return Err(Error::input(format!(
                "it has {file}, and the lock files of {tool} are not supported"
            ))
            .hint(hint));
        }
        if !self.manifests().iter().any(has) {
            return Err(Error::input(format!("it has no {}", self.manifests()[0])));
        }
        Ok(())
    }
}
