//! Implements the option `monitoring.deny`, which lists programs and libraries that must not be
//! watched. An entry is a path, a file name, or `deb:` and the name of a Debian package.
//!
//! A *watch* is a breakpoint that a test script sets on a function or a source line of a program.

use std::fs;

use store_agent::tracking::glob_matches;

/// The prefix of an entry that names a Debian package.
const PACKAGE_PREFIX: &str = "deb:";

/// The denied files, as patterns that match their whole canonical paths.
pub(super) struct DenyList(Vec<String>);

impl DenyList {
    /// Resolves the option's entries against this machine's files. A directory denies everything
    /// under it.
    pub(super) fn new(entries: &[String]) -> Self {
        let patterns = entries.iter().flat_map(|entry| match entry.strip_prefix(PACKAGE_PREFIX) {
            Some(package) => files_of_package(package),
            None if !entry.contains('/') => patterns_for_name(entry),
            None => {
                let path = canonical_path(entry).unwrap_or_else(|| entry.clone());
                vec![format!("{path}/*"), path]
            }
        });
        Self(patterns.collect())
    }

    pub(super) fn contains_path(&self, path: &str) -> bool {
        self.0.iter().any(|pattern| glob_matches(pattern, path))
    }
}

/// Returns patterns for all files with this name. A program such as `python3` is a symbolic link,
/// so the link's target is denied too.
fn patterns_for_name(name: &str) -> Vec<String> {
    let directories = ["/usr/local/bin", "/usr/local/sbin", "/usr/bin", "/usr/sbin"];
    let targets =
        directories.iter().filter_map(|directory| canonical_path(&format!("{directory}/{name}")));
    targets.chain([format!("*/{name}")]).collect()
}

/// Returns the files that dpkg has installed for a package.
fn files_of_package(package: &str) -> Vec<String> {
    let read = |suffix| fs::read_to_string(format!("/var/lib/dpkg/info/{package}{suffix}.list"));
    let list = read("").or_else(|_| read(":amd64")).unwrap_or_default();
    list.lines().map(str::to_owned).collect()
}

fn canonical_path(path: &str) -> Option<String> {
    fs::canonicalize(path).ok()?.into_os_string().into_string().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_matches_anywhere_and_a_directory_matches_its_contents() {
        let denied = DenyList::new(&["secret-tool".into(), "/nonexistent/bin".into()]);
        assert!(
            denied.contains_path("/opt/secret-tool") && denied.contains_path("/nonexistent/bin/a")
        );
        assert!(
            !denied.contains_path("/opt/my-secret-tool")
                && !denied.contains_path("/nonexistent/binary")
        );
    }
}
