//! Where Debian's archives are: the `mirrors` setting, or else the host's own Debian sources.

use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use store_core::{Error, Result};

use super::apt;

/// A source of the host is taken for Debian's if its suite is one of these.
const SUITES: [&str; 11] = [
    "buster",
    "bullseye",
    "bookworm",
    "trixie",
    "forky",
    "duke",
    "sid",
    "oldstable",
    "stable",
    "testing",
    "unstable",
];

pub(crate) const HINT: &str = "check the network, or set STORE_MIRRORS (or `mirrors` in \
                               config.toml) to the URL of a Debian mirror";

pub(crate) struct Mirror {
    /// Without a slash at the end. It may hold a password; `Display` leaves that out.
    pub url: String,
    /// Security updates are an archive of their own.
    pub security: bool,
    failures: AtomicU32,
}

pub(crate) struct Mirrors {
    setting: Vec<String>,
    found: OnceLock<Result<Vec<Mirror>>>,
}

impl Mirrors {
    pub(crate) fn new(setting: Vec<String>) -> Self {
        Self { setting, found: OnceLock::new() }
    }

    /// In the order given. At least one is not for security updates.
    pub(crate) fn all(&self) -> Result<&[Mirror]> {
        self.found.get_or_init(|| self.find()).as_deref().map_err(Error::clone)
    }

    /// In the order in which to ask for a file. Those that have failed least come first.
    pub(crate) fn for_file(&self, file: &str) -> Result<Vec<&Mirror>> {
        let security = file.starts_with("pool/updates/");
        let all = self.all()?;
        let has_kind = all.iter().any(|mirror| mirror.security == security);
        let mut mirrors: Vec<_> =
            all.iter().filter(|m| !has_kind || m.security == security).collect();
        mirrors.sort_by_cached_key(|mirror| mirror.failures.load(Ordering::Relaxed));
        Ok(mirrors)
    }

    fn find(&self) -> Result<Vec<Mirror>> {
        let (mirrors, problem): (Vec<_>, _) = if self.setting.is_empty() {
            let sources = apt::host_sources().unwrap_or_default();
            (from_sources(&sources), "this host's apt has no Debian source to take a mirror from")
        } else {
            let mirrors = self.setting.iter().map(|url| from_setting(url));
            (mirrors.collect::<Result<_>>()?, "the mirrors are all for security updates")
        };
        if mirrors.iter().all(|mirror| mirror.security) {
            return Err(Error::host(problem).hint(
                "set STORE_MIRRORS (or `mirrors` in config.toml) to the URL of a Debian mirror: \
                 the folder that holds dists/ and pool/",
            ));
        }
        Ok(mirrors)
    }
}

impl Mirror {
    pub(crate) fn new(url: &str, security: bool) -> Self {
        Self { url: url.trim_end_matches('/').to_owned(), security, failures: AtomicU32::new(0) }
    }

    pub(crate) fn count_failure(&self) {
        self.failures.fetch_add(1, Ordering::Relaxed);
    }

    /// Takes this mirror's user and password out of a message.
    pub(crate) fn redact(&self, text: &str) -> String {
        let authority = self.url.split_once("://").and_then(|(_, rest)| rest.split('/').next());
        match authority.and_then(|authority| authority.rfind('@').map(|at| &authority[..=at])) {
            Some(credentials) => text.replace(credentials, ""),
            None => text.to_owned(),
        }
    }
}

impl fmt::Display for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.redact(&self.url))
    }
}

fn from_setting(url: &str) -> Result<Mirror> {
    let mirror = Mirror::new(url, url.contains("debian-security"));
    if !(url.contains("://") || url.contains("file:/")) || url.contains(char::is_whitespace) {
        return Err(Error::input(format!("the mirror '{mirror}' is not a URL"))
            .hint("it starts with http://, https:// or file://, and has %20 for a space"));
    }
    Ok(mirror)
}

/// `sources` has a line of URL, suite and component for each source.
pub(crate) fn from_sources(sources: &str) -> Vec<Mirror> {
    let mut mirrors: Vec<Mirror> = Vec::new();
    for line in sources.lines() {
        let [url, suite, "main"] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
        let release = suite.strip_suffix("-security");
        let mirror = Mirror::new(url, release.is_some());
        if SUITES.contains(&release.unwrap_or(suite)) && mirrors.iter().all(|m| m.url != mirror.url)
        {
            mirrors.push(mirror);
        }
    }
    // Other publishers name their suites after Debian's too. They fail the signature check.
    mirrors.sort_by_key(|mirror| !mirror.url.contains("debian"));
    mirrors
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_debians_sources_are_taken_and_passwords_are_not_shown() {
        let sources = "http://vendor.example/apt/ bookworm main\n\
                       http://me:secret@a.example/debian/ bookworm main\n\
                       http://me:secret@a.example/debian/ bookworm-updates main\n\
                       http://b.example/debian-security/ bookworm-security main\n\
                       http://c.example/ubuntu/ noble main\n\
                       http://d.example/debian/ bookworm stable\n";
        let found: Vec<_> =
            from_sources(sources).iter().map(|m| (m.to_string(), m.security)).collect();
        let expected = [
            ("http://a.example/debian", false),
            ("http://b.example/debian-security", true),
            ("http://vendor.example/apt", false),
        ];
        assert_eq!(found, expected.map(|(url, security)| (url.to_owned(), security)));
    }
}
