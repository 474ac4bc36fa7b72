//! Paths as text, as the compilers' notes and the reports have them.

use std::path::Path;

use store_core::{Context, Result};

/// Without `.` and `..`.
pub(crate) fn normal(path: &str) -> String {
    let mut parts = Vec::new();
    for (at, part) in path.split('/').enumerate() {
        match part {
            ".." => drop(parts.pop_if(|it: &mut &str| !it.is_empty())),
            "." => {}
            "" if at > 0 => {}
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

/// The sorted paths of the plain files under a folder whose own names are wanted.
pub(crate) fn walk(top: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<String>> {
    let (mut folders, mut found) = (vec![String::new()], Vec::new());
    while let Some(folder) = folders.pop() {
        let real = top.join(&folder);
        for entry in real.read_dir().path_context("read", &real)?.flatten() {
            let (Ok(kind), Ok(name)) = (entry.file_type(), entry.file_name().into_string()) else {
                continue;
            };
            if kind.is_dir() && name != ".git" {
                folders.push(format!("{folder}{name}/"));
            } else if kind.is_file() && is_wanted(&name) {
                found.push(format!("{folder}{name}"));
            }
        }
    }
    found.sort();
    Ok(found)
}
