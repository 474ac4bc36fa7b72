//! A project's *skeleton*: the few files that decide what its dependencies are, and the facts that were read
//! from them. All paths here are relative to the top of the project's sources.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path, PathBuf};

use serde::Serialize;
use serde_json::Value;
use store_core::{Context, Error, HashedFiles, Result, Store, StorePath, files};

/// A skeleton that the module of one ecosystem fills in.
#[derive(Default)]
pub(super) struct Skeleton {
    /// The canonical path of the sources on the host.
    source: PathBuf,
    pub files: BTreeMap<PathBuf, Vec<u8>>,
    /// The directories that the dependencies need in full. They are not in `files`.
    pub whole_directories: BTreeSet<PathBuf>,
    pub has_downloads: bool,
    /// The URLs of the Git repositories that the lock file names.
    pub git_urls: BTreeSet<String>,
    pub details: BTreeMap<&'static str, Value>,
    /// The project's name and the command that starts it, for `store init`.
    pub name: Option<String>,
    pub command: Option<String>,
}

impl Skeleton {
    pub(super) fn new(source: &Path) -> Result<Self> {
        Ok(Self { source: source.canonicalize().path_context("read", source)?, ..Self::default() })
    }

    /// Joins `path`, which a manifest in `directory` has named, to that directory. Fails if the result lies
    /// outside the sources.
    pub(super) fn resolve(&self, directory: &Path, path: &str) -> Result<PathBuf> {
        let mut resolved = directory.to_owned();
        for component in Path::new(path).components() {
            match component {
                Component::Normal(name) => resolved.push(name),
                Component::CurDir => {}
                Component::ParentDir if resolved.pop() => {}
                _ => {
                    return Err(Error::input(format!("it needs {path}, which is outside its sources")).hint(
                        "give a directory that contains both as the sources, and name the project's own \
                         subdirectory in cargoRoot, npmRoot, modRoot or projectRoot",
                    ));
                }
            }
        }
        Ok(resolved)
    }

    pub(super) fn has_file(&self, path: &Path) -> bool {
        self.source.join(path).is_file()
    }

    pub(super) fn is_link(&self, path: &Path) -> bool {
        self.source.join(path).is_symlink()
    }

    /// Returns the sorted paths below `directory` that match the glob `pattern`.
    pub(super) fn glob(&self, directory: &Path, pattern: &str) -> Result<Vec<PathBuf>> {
        let base = glob::Pattern::escape(&self.source.join(directory).to_string_lossy());
        let matches = glob::glob(&format!("{base}/{pattern}")).map_err(|cause| {
            Error::input(format!("the pattern '{pattern}' is invalid: {}", cause.msg))
        })?;
        let mut paths = Vec::new();
        for path in matches.flatten() {
            let relative = path.strip_prefix(&self.source).unwrap_or(&path);
            paths.push(self.resolve(Path::new(""), &relative.to_string_lossy())?);
        }
        Ok(paths)
    }

    pub(super) fn read(&self, path: &Path) -> Result<Vec<u8>> {
        let file = self.source.join(path).canonicalize().path_context("read", path)?;
        if !file.starts_with(&self.source) {
            return Err(Error::input(format!(
                "{} is a link that leads out of the sources",
                path.display()
            )));
        }
        fs::read(file).path_context("read", path)
    }

    /// Reads a text file, without its byte order mark.
    pub(super) fn read_text(&self, path: &Path) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.read(path)?).trim_start_matches('\u{feff}').to_owned())
    }

    /// Parses a TOML file into a JSON value, in which indexing with a missing key gives null.
    pub(super) fn read_toml(&self, path: &Path) -> Result<Value> {
        toml::from_str(&self.read_text(path)?).path_context("parse", path)
    }

    pub(super) fn read_json(&self, path: &Path) -> Result<Value> {
        serde_json::from_str(&self.read_text(path)?).path_context("parse", path)
    }

    /// Puts a file of the sources into the skeleton, if it exists.
    pub(super) fn copy(&mut self, path: &Path) -> Result<()> {
        if self.has_file(path) {
            self.files.insert(path.to_owned(), self.read(path)?);
        }
        Ok(())
    }

    pub(super) fn set_detail(&mut self, name: &'static str, value: impl Serialize) {
        self.details.insert(name, serde_json::to_value(value).expect("a detail is plain data"));
    }

    /// Records a Git URL as a lock file writes it, without the branch and the commit.
    pub(super) fn add_git_url(&mut self, url: &str) {
        self.git_urls.extend(url.split(['?', '#']).next().map(str::to_owned));
    }

    pub(super) fn add_to_store(&self, store: &Store) -> Result<StorePath> {
        let scratch = store.scratch()?;
        let top = scratch.join("skeleton");
        for (path, contents) in &self.files {
            let file = top.join(path);
            files::create_directory(file.parent().unwrap_or(&top))?;
            fs::write(&file, contents).path_context("write", &file)?;
        }
        store.move_source("manifests", HashedFiles::read(&top, None)?)
    }
}

/// Returns the entries of a table, and none for any other value.
pub(super) fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// Returns the items of a list, and none for any other value.
pub(super) fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Returns the items of a list that are strings.
pub(super) fn strings(value: &Value) -> impl Iterator<Item = &str> {
    items(value).filter_map(Value::as_str)
}

/// Returns a table with only those entries of `value` whose names are in `keys`.
pub(super) fn select(value: &Value, keys: &[&str]) -> Value {
    let wanted = entries(value).filter(|(key, _)| keys.contains(&key.as_str()));
    Value::Object(wanted.map(|(key, value)| (key.clone(), value.clone())).collect())
}

/// The error for a project that has no lock file. `command` creates that file.
pub(super) fn no_lock_error(file: &str, command: &str) -> Error {
    Error::input(format!("it has no {file}"))
        .hint(format!("run `{command}`, and see that Git does not ignore that file"))
}
