//! Works out which of the user's files an Ansible playbook or Puppet's Hiera configuration needs.
//!
//! Either may lie in a directory that also holds private files, such as a home directory. So only the
//! files that are selected here are copied into the store.

mod jinja;
mod playbook;
#[cfg(test)]
mod tests;
mod yaml;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Component, Path, PathBuf};

use store_agent::tracking::glob_matches;

pub use self::playbook::playbook_files;
use self::yaml::YamlNode;

/// A file of more bytes than this is copied, but not searched for the names of further files.
const MAX_SEARCHED_FILE_SIZE: u64 = 1 << 20;

/// Returns the paths that a `hiera.yaml` needs: itself, its data, and the keys that decrypt the data.
pub fn hiera_files(config: &Path) -> BTreeSet<PathBuf> {
    let top = config.parent().unwrap_or(config);
    let mut selection = FileSelection::new(top);
    selection.add(config);
    let scalars = YamlNode::parse(&read_text(config).unwrap_or_default()).scalars();
    let patterns_under = |keys: &[&str]| -> Vec<String> {
        // Version 3 of Hiera's format starts each key with a colon.
        let matching =
            scalars.iter().filter(|scalar| keys.contains(&scalar.key.trim_start_matches(':')));
        matching.map(|scalar| replace_braces_with_wildcards(&scalar.text)).collect()
    };
    let mut patterns = patterns_under(&["pkcs7_private_key", "pkcs7_public_key"]);
    for data_directory in patterns_under(&["datadir"]).into_iter().chain(["data".into()]) {
        if normalise(&top.join(&data_directory)) == top {
            // The data lies among the user's other files, so only the files that are named are taken.
            patterns.extend(patterns_under(&["path", "paths", "glob", "globs", "mapped_paths"]));
            patterns.extend(patterns_under(&["hierarchy"]).into_iter().map(|level| level + ".*"));
        } else {
            patterns.push(data_directory);
        }
    }
    for pattern in patterns {
        for path in selection.glob(top, &pattern) {
            selection.add(&path);
        }
    }
    selection.selected
}

/// Replaces each of Hiera's `%{variable}`, and each `{a,b}` of a glob, with `*`.
fn replace_braces_with_wildcards(text: &str) -> String {
    let mut pattern = String::new();
    let mut rest = text;
    while let Some((before, inside)) = rest.split_once('{')
        && let Some((_, after)) = inside.split_once('}')
    {
        pattern += before.trim_end_matches('%');
        pattern.push('*');
        rest = after;
    }
    pattern + rest
}

/// The files and whole directories that have been selected for copying.
struct FileSelection {
    /// Nothing outside this directory is ever selected.
    top: PathBuf,
    selected: BTreeSet<PathBuf>,
    /// The selected files, including those in selected directories, that the caller has not searched yet.
    unread: Vec<PathBuf>,
}

impl FileSelection {
    fn new(top: &Path) -> Self {
        Self { top: top.to_owned(), selected: BTreeSet::new(), unread: Vec::new() }
    }

    /// Selects a file or a whole directory, and whatever its symbolic links lead to under `top`.
    fn add(&mut self, path: &Path) {
        let is_selected = path.ancestors().any(|ancestor| self.selected.contains(ancestor));
        if is_selected || !path.starts_with(&self.top) || path.symlink_metadata().is_err() {
            return;
        }
        if let Some(link) = self.outermost_link_above(path) {
            // The path leads through a link. Copy the link, and the file at its real location.
            self.selected.insert(link.to_owned());
            if let Ok(real_path) = path.canonicalize()
                && let Ok(real_top) = self.top.canonicalize()
                && let Ok(relative) = real_path.strip_prefix(real_top)
            {
                self.add(&self.top.join(relative));
            }
            return;
        }
        self.selected.insert(path.to_owned());
        let mut pending = vec![path.to_owned()];
        while let Some(path) = pending.pop() {
            if let Ok(target) = path.read_link() {
                let target = normalise(&path.with_file_name(target));
                // A link to one of its own parent directories would bring in everything.
                if !path.starts_with(&target) {
                    self.add(&target);
                }
            } else if path.is_dir() {
                pending.extend(list_directory(&path).filter(|entry| !entry.ends_with(".git")));
            } else if path.is_file() {
                self.unread.push(path);
            }
        }
    }

    /// Returns the first symbolic link among the directories between `top` and `path`.
    fn outermost_link_above<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let parents = path.ancestors().skip(1).take_while(|parent| *parent != self.top);
        parents.filter(|parent| parent.starts_with(&self.top) && parent.is_symlink()).last()
    }

    /// Returns the existing paths under `top` that match `pattern`, which is relative to `base`.
    ///
    /// As in a shell, a wildcard does not match a hidden name. An absolute pattern matches nothing, because
    /// it refers to the machine under test. A pattern of only wildcards matches nothing either.
    fn glob(&self, base: &Path, pattern: &str) -> Vec<PathBuf> {
        let is_only_wildcards = pattern.contains('*') && !pattern.contains(char::is_alphanumeric);
        if pattern.is_empty() || pattern.starts_with('/') || is_only_wildcards {
            return Vec::new();
        }
        let mut found = vec![base.to_owned()];
        for component in pattern.split('/') {
            if !component.contains(['*', '?']) {
                found =
                    found.iter().map(|directory| normalise(&directory.join(component))).collect();
                continue;
            }
            let is_match = |entry: &PathBuf| {
                let name = entry.file_name().unwrap_or_default().to_string_lossy();
                glob_matches(component, &name)
                    && (!name.starts_with('.') || component.starts_with('.'))
            };
            let directories = found.iter().filter(|directory| directory.starts_with(&self.top));
            found = directories
                .flat_map(|directory| list_directory(directory))
                .filter(is_match)
                .collect();
        }
        found.retain(|path| path.starts_with(&self.top) && path.symlink_metadata().is_ok());
        found
    }
}

/// Returns the paths of a directory's entries, or nothing if the directory cannot be read.
fn list_directory(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Removes `.` and `..` without following links.
fn normalise(path: &Path) -> PathBuf {
    let mut normalised = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            normalised.pop();
        } else {
            normalised.push(component);
        }
    }
    normalised
}

/// Reads a file that is worth searching: a regular file in UTF-8 that is not too large.
fn read_text(file: &Path) -> Option<String> {
    let metadata = file.metadata().ok()?;
    if !metadata.is_file() || metadata.len() > MAX_SEARCHED_FILE_SIZE {
        return None;
    }
    Some(fs::read_to_string(file).ok()?.trim_start_matches('\u{feff}').to_owned())
}
