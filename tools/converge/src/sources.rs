//! Works out which of the user's files a playbook or a Hiera configuration needs.
//!
//! A script may lie in a folder that also holds private files, such as a home folder. So only the
//! files that are chosen here are copied into the store.

mod playbook;
#[cfg(test)]
mod tests;
mod yaml;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Component, Path, PathBuf};

use store_agent::tracking::matches;

pub use self::playbook::of_playbook;
use self::yaml::Yaml;

/// A larger file is copied, but not searched for the names of further files.
const TEXT_LIMIT: u64 = 1 << 20;

/// The files and whole folders that have been chosen under one top folder.
struct Selection {
    top: PathBuf,
    chosen: BTreeSet<PathBuf>,
    /// The chosen files, including those in chosen folders, that the caller has not read yet.
    unread: Vec<PathBuf>,
}

/// The paths that a `hiera.yaml` needs: itself, its data, and the keys that decrypt the data.
pub fn of_hiera(config: &Path) -> BTreeSet<PathBuf> {
    let top = config.parent().unwrap_or(config);
    let mut selection = Selection::new(top);
    selection.add(config);
    let document = Yaml::parse(&read_text(config).unwrap_or_default());
    let values = document.values("");
    // Version 3 of the format starts each key with a colon.
    let values_of = |keys: &[&str]| {
        let own = values.iter().filter(|it| keys.contains(&it.key.trim_start_matches(':')));
        Vec::from_iter(own.map(|it| with_wildcards(&it.text)))
    };
    let mut patterns = values_of(&["pkcs7_private_key", "pkcs7_public_key"]);
    for folder in values_of(&["datadir"]).into_iter().chain(["data".into()]) {
        if normalise(&top.join(&folder)) == top {
            patterns.extend(values_of(&["path", "paths", "glob", "globs", "mapped_paths"]));
            patterns.extend(values_of(&["hierarchy"]).into_iter().map(|level| level + ".*"));
        } else {
            patterns.push(folder);
        }
    }
    for pattern in patterns {
        for path in selection.find(top, &pattern) {
            selection.add(&path);
        }
    }
    selection.chosen
}

/// Replaces each of Hiera's `%{variable}`, and each `{a,b}` of a glob, with `*`.
fn with_wildcards(text: &str) -> String {
    let (mut pattern, mut rest) = (String::new(), text);
    while let Some((before, inside)) = rest.split_once('{')
        && let Some((_, after)) = inside.split_once('}')
    {
        pattern += before.trim_end_matches('%');
        pattern.push('*');
        rest = after;
    }
    pattern + rest
}

impl Selection {
    fn new(top: &Path) -> Self {
        Self { top: top.to_owned(), chosen: BTreeSet::new(), unread: Vec::new() }
    }

    /// Chooses a file or a whole folder, and whatever its links lead to under the top folder.
    fn add(&mut self, path: &Path) {
        let is_known = path.ancestors().any(|above| self.chosen.contains(above));
        if is_known || !path.starts_with(&self.top) || path.symlink_metadata().is_err() {
            return;
        }
        let inside = path.ancestors().skip(1).take_while(|above| *above != self.top);
        if let Some(link) =
            inside.filter(|above| above.starts_with(&self.top) && above.is_symlink()).last()
        {
            // The path leads through a link. Copy the link, and the file at its real place.
            self.chosen.insert(link.to_owned());
            if let (Ok(real), Ok(top)) = (path.canonicalize(), self.top.canonicalize())
                && let Ok(relative) = real.strip_prefix(top)
            {
                self.add(&self.top.join(relative));
            }
            return;
        }
        self.chosen.insert(path.to_owned());
        let mut pending = vec![path.to_owned()];
        while let Some(path) = pending.pop() {
            if let Ok(target) = path.read_link() {
                let target = normalise(&path.with_file_name(target));
                // A link to a folder above it would bring in everything.
                if !path.starts_with(&target) {
                    self.add(&target);
                }
            } else if path.is_dir() {
                pending.extend(entries(&path).filter(|entry| !entry.ends_with(".git")));
            } else if path.is_file() {
                self.unread.push(path);
            }
        }
    }

    /// The existing paths under the top folder that a relative pattern matches. As in a shell, a
    /// wildcard does not match a hidden name. An absolute path is one in the machine.
    fn find(&self, base: &Path, pattern: &str) -> Vec<PathBuf> {
        let is_only_wildcards = pattern.contains('*') && !pattern.contains(char::is_alphanumeric);
        if pattern.is_empty() || pattern.starts_with('/') || is_only_wildcards {
            return Vec::new();
        }
        let mut found = vec![base.to_owned()];
        for part in pattern.split('/') {
            if !part.contains(['*', '?']) {
                found = found.iter().map(|folder| normalise(&folder.join(part))).collect();
                continue;
            }
            let folders = found.iter().filter(|folder| folder.starts_with(&self.top));
            let matching = folders.flat_map(|folder| entries(folder)).filter(|entry| {
                let name = entry.file_name().unwrap_or_default().to_string_lossy();
                matches(part, &name) && (!name.starts_with('.') || part.starts_with('.'))
            });
            found = matching.collect();
        }
        found.retain(|path| path.starts_with(&self.top) && path.symlink_metadata().is_ok());
        found
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Removes `.` and `..` without following links.
fn normalise(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            normal.pop();
        } else {
            normal.push(part);
        }
    }
    normal
}

fn read_text(file: &Path) -> Option<String> {
    if !file.metadata().is_ok_and(|it| it.is_file() && it.len() <= TEXT_LIMIT) {
        return None;
    }
    Some(fs::read_to_string(file).ok()?.trim_start_matches('\u{feff}').to_owned())
}
