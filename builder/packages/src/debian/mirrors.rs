//! Finds the Debian mirrors to download from: those in the setting `mirrors`, or else those that the
//! host's own apt uses.

use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use store_core::{Error, Result};

use super::apt;

/// One of the host's apt sources is assumed to be a Debian mirror if its suite is one of these.
const DEBIAN_SUITES: [&str; 11] = [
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

/// The hint for an error that says that no mirror could be reached.
pub(super) const MIRROR_HINT: &str = "check the network, or set STORE_MIRRORS (or `mirrors` in \
                               config.toml) to the URL of a Debian mirror";

/// The mirrors of one process. They are looked up when they are first needed.
pub(super) struct Mirrors {
    /// The URLs in the user's setting.
    configured_urls: Vec<String>,
    mirrors: OnceLock<Result<Vec<Mirror>>>,
}

/// A server or local directory that has a copy of a Debian archive, or of a third-party repository.
pub(crate) struct Mirror {
    /// The URL, without a trailing slash. It may contain a password, which `Display` leaves out.
    pub url: String,
    /// Whether this mirrors Debian's security updates, which are a separate archive.
    pub is_security: bool,
    /// How many requests to this mirror have failed in this process.
    failures: AtomicU32,
}

impl Mirrors {
    pub(super) fn new(configured_urls: Vec<String>) -> Self {
        Self { configured_urls, mirrors: OnceLock::new() }
    }

    /// Returns the mirrors in their configured order. At least one of them has the main archive.
    pub(super) fn all(&self) -> Result<&[Mirror]> {
        self.mirrors.get_or_init(|| self.find()).as_deref().map_err(Error::clone)
    }

    /// Returns the mirrors to try for the file at `path`, those with the fewest failures first. The path
    /// shows whether the file is in the main archive or in the security archive. If no mirror has that
    /// archive, all mirrors are returned.
    pub(super) fn for_file(&self, path: &str) -> Result<Vec<&Mirror>> {
        let is_security = path.starts_with("pool/updates/");
        let all = self.all()?;
        let mut mirrors: Vec<_> =
            all.iter().filter(|mirror| mirror.is_security == is_security).collect();
        if mirrors.is_empty() {
            mirrors.extend(all);
        }
        mirrors.sort_by_cached_key(|mirror| mirror.failures.load(Ordering::Relaxed));
        Ok(mirrors)
    }

    fn find(&self) -> Result<Vec<Mirror>> {
        let uses_host_sources = self.configured_urls.is_empty();
        let mirrors = if uses_host_sources {
            parse_host_sources(&apt::host_sources().unwrap_or_default())
        } else {
            self.configured_urls
                .iter()
                .map(|url| parse_configured_url(url))
                .collect::<Result<_>>()?
        };
        if mirrors.iter().any(|mirror| !mirror.is_security) {
            return Ok(mirrors);
        }
        let problem = if uses_host_sources {
            "this host's apt has no Debian source to take a mirror from"
        } else {
            "the mirrors are all for security updates"
        };
        Err(Error::host(problem).hint(
            "set STORE_MIRRORS (or `mirrors` in config.toml) to the URL of a Debian mirror: \
             the directory that holds dists/ and pool/",
        ))
    }
}

impl Mirror {
    /// Creates a mirror of a main archive.
    pub(super) fn new(url: &str) -> Self {
        Self {
            url: url.trim_end_matches('/').to_owned(),
            is_security: false,
            failures: AtomicU32::new(0),
        }
    }

    pub(super) fn record_failure(&self) {
        self.failures.fetch_add(1, Ordering::Relaxed);
    }

    /// Removes this mirror's user name and password from a message.
    pub(crate) fn redact(&self, message: &str) -> String {
        if let Some((_, rest)) = self.url.split_once("://")
            && let Some(authority) = rest.split('/').next()
            && let Some(at_sign) = authority.rfind('@')
        {
            return message.replace(&authority[..=at_sign], "");
        }
        message.to_owned()
    }
}

impl fmt::Display for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.redact(&self.url))
    }
}

fn parse_configured_url(url: &str) -> Result<Mirror> {
    let mirror = Mirror { is_security: url.contains("debian-security"), ..Mirror::new(url) };
    if !(url.contains("://") || url.contains("file:/")) || url.contains(char::is_whitespace) {
        return Err(Error::input(format!("the mirror '{mirror}' is not a URL"))
            .hint("start it with http://, https:// or file://, and write a space as %20"));
    }
    Ok(mirror)
}

/// Picks the Debian mirrors out of the host's apt sources, which are lines of "URL SUITE COMPONENT".
pub(crate) fn parse_host_sources(sources: &str) -> Vec<Mirror> {
    let mut mirrors: Vec<Mirror> = Vec::new();
    for line in sources.lines() {
        let [url, suite, "main"] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
        let release = suite.strip_suffix("-security").unwrap_or(suite);
        let mirror = Mirror { is_security: release != suite, ..Mirror::new(url) };
        if DEBIAN_SUITES.contains(&release) && mirrors.iter().all(|known| known.url != mirror.url) {
            mirrors.push(mirror);
        }
    }
    // Other publishers name their suites after Debian's too. Such a source fails the signature check, so
    // the URLs that look like Debian's are tried first.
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
        let found: Vec<_> = parse_host_sources(sources)
            .iter()
            .map(|mirror| (mirror.to_string(), mirror.is_security))
            .collect();
        let expected = [
            ("http://a.example/debian", false),
            ("http://b.example/debian-security", true),
            ("http://vendor.example/apt", false),
        ];
        assert_eq!(found, expected.map(|(url, security)| (url.to_owned(), security)));
    }
}
