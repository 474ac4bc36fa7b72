//! `monitoring.deny`, as it applies to the files of this machine.

use std::fs;

use store_agent::tracking::matches;

/// What a Debian package's entry starts with.
const PACKAGE: &str = "deb:";

/// Patterns for the whole path of a file, without links.
pub(super) struct Denied(Vec<String>);

impl Denied {
    pub(super) fn new(entries: &[String]) -> Self {
        let patterns = entries.iter().flat_map(|entry| match entry.strip_prefix(PACKAGE) {
            Some(package) => files_of(package),
            None if !entry.contains('/') => by_name(entry),
            None => {
                let path = resolve(entry).unwrap_or_else(|| entry.clone());
                vec![format!("{path}/*"), path]
            }
        });
        Self(patterns.collect())
    }

    pub(super) fn has(&self, path: &str) -> bool {
        self.0.iter().any(|pattern| matches(pattern, path))
    }
}

/// A name may be that of a link, as `python3` is.
fn by_name(name: &str) -> Vec<String> {
    let folders = ["/usr/local/bin", "/usr/local/sbin", "/usr/bin", "/usr/sbin"];
    let targets = folders.iter().filter_map(|folder| resolve(&format!("{folder}/{name}")));
    targets.chain([format!("*/{name}")]).collect()
}

fn files_of(package: &str) -> Vec<String> {
    let read = |suffix| fs::read_to_string(format!("/var/lib/dpkg/info/{package}{suffix}.list"));
    let list = read("").or_else(|_| read(":amd64")).unwrap_or_default();
    list.lines().map(str::to_owned).collect()
}

fn resolve(path: &str) -> Option<String> {
    fs::canonicalize(path).ok()?.into_os_string().into_string().ok()
}
