//! Helpers for paths that are kept as strings, as they are in `.gcno` files and in coverage reports.

use std::path::Path;

use store_core::{Context, Result};

/// Removes `.`, `..` and repeated slashes, without looking at the file system.
pub(crate) fn normalise(path: &str) -> String {
    let mut components: Vec<&str> = Vec::new();
    for (index, component) in path.split('/').enumerate() {
        match component {
            // An empty first component stands for the leading slash, which `..` must not remove.
            ".." => _ = components.pop_if(|parent| !parent.is_empty()),
            "." => {}
            "" if index > 0 => {}
            _ => components.push(component),
        }
    }
    components.join("/")
}

/// Returns the index of `path` in `paths`, and appends it first if it is missing.
pub(crate) fn intern_path(paths: &mut Vec<String>, path: &str) -> usize {
    if let Some(index) = paths.iter().rposition(|known| known == path) {
        return index;
    }
    paths.push(path.to_owned());
    paths.len() - 1
}

/// Returns the sorted relative paths of the regular files under `top` whose names pass `is_wanted`.
///
/// Symbolic links, `.git` directories and names that are not UTF-8 are skipped.
pub(crate) fn list_files(top: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<String>> {
    let mut pending_prefixes = vec![String::new()];
    let mut found = Vec::new();
    while let Some(prefix) = pending_prefixes.pop() {
        let directory = top.join(&prefix);
        for entry in directory.read_dir().path_context("read", &directory)?.flatten() {
            let Ok(file_type) = entry.file_type() else { continue };
            let Ok(name) = entry.file_name().into_string() else { continue };
            if file_type.is_dir() && name != ".git" {
                pending_prefixes.push(format!("{prefix}{name}/"));
            } else if file_type.is_file() && is_wanted(&name) {
                found.push(format!("{prefix}{name}"));
            }
        }
    }
    found.sort();
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::normalise;

    #[test]
    fn a_normalised_path_never_leads_upwards() {
        assert_eq!(normalise("/a/./b//../c"), "/a/c");
        assert_eq!(normalise("/../a"), "/a");
        assert_eq!(normalise("../../a"), "a");
    }
}
