//! Reads the configuration of the host's own apt: its Debian mirrors, and the proxies, passwords and TLS
//! settings with which it reaches them.
//!
//! The host's apt never downloads anything for `store`. It is only asked to print its configuration.

mod config;
mod mirrors;
mod passwords;
mod proxy;
mod sources;
mod tls;

use std::env;
use std::sync::{Arc, OnceLock};

use store_core::{Error, Result};
use store_http::{
    Credentials, HttpClient, ProxyChoice, TlsSettings, Url, UrlSettings, strip_credentials,
};

use self::config::AptConfig;
use self::passwords::Passwords;
use self::proxy::ProxyChooser;
use self::sources::Source;

/// The configuration of the host's apt. Each part is read when it is first needed, and only once. A host
/// without apt has no settings.
#[derive(Default)]
pub(crate) struct HostApt {
    settings: Arc<Settings>,
    sources: OnceLock<Vec<Source>>,
    mirrors: OnceLock<Vec<HostMirror>>,
}

/// A mirror of Debian that the host's apt uses.
pub(crate) struct HostMirror {
    /// An `http://`, `https://` or `file://` URL without a trailing slash. It may contain a password.
    pub url: String,
    /// Whether this mirrors Debian's security updates, which are a separate archive.
    pub is_security: bool,
}

/// The part of [`HostApt`] that HTTP clients share.
#[derive(Default)]
struct Settings {
    config: OnceLock<Result<AptConfig>>,
    passwords: OnceLock<Passwords>,
    proxies: ProxyChooser,
}

impl HostApt {
    /// Returns the mirrors of Debian among the host's sources, in the order in which apt reads them.
    pub(crate) fn debian_mirrors(&self) -> &[HostMirror] {
        self.mirrors.get_or_init(|| {
            let lists =
                self.settings.config().ok().and_then(|config| config.path("Dir::State::lists"));
            mirrors::find_debian_mirrors(self.sources(), lists.as_deref())
        })
    }

    /// Adds apt's proxies, credentials and TLS settings to `client`. If apt rejects its own configuration,
    /// every request of the client fails with apt's message, so that no request bypasses a proxy.
    pub(crate) fn configure(&self, client: HttpClient) -> HttpClient {
        client.with_url_settings(self.settings.clone())
    }

    /// Whether `url` is one of the host's own apt sources, and the host's apt is told not to check
    /// `Valid-Until` for it. If the host takes several suites from `url`, the check must be off for each.
    pub(crate) fn accepts_expired_lists(&self, url: &str) -> bool {
        let Ok(config) = self.settings.config() else { return false };
        accepts_expired_lists(self.sources(), config, url)
    }

    fn sources(&self) -> &[Source] {
        self.sources
            .get_or_init(|| self.settings.config().map(sources::read_all).unwrap_or_default())
    }
}

fn accepts_expired_lists(sources: &[Source], config: &AptConfig, url: &str) -> bool {
    let Some(url) = sources::normalise_url(url) else { return false };
    let url = strip_credentials(&url);
    let mut matching = sources
        .iter()
        .filter(|source| source.urls.iter().any(|own| strip_credentials(own) == url))
        .peekable();
    matching.peek().is_some() && matching.all(|source| !source.checks_valid_until(config))
}

impl Settings {
    fn config(&self) -> Result<&AptConfig> {
        self.config.get_or_init(AptConfig::read).as_ref().map_err(Error::clone)
    }

    fn passwords(&self) -> &Passwords {
        self.passwords.get_or_init(|| self.config().map(Passwords::read).unwrap_or_default())
    }
}

impl UrlSettings for Settings {
    fn proxy(&self, url: &Url) -> Result<ProxyChoice> {
        self.proxies.choose(self.config()?, url, &env::var("no_proxy").unwrap_or_default())
    }

    fn credentials(&self, url: &Url) -> Option<Credentials> {
        self.passwords().find(url)
    }

    fn access_denied_hint(&self, url: &Url) -> Option<String> {
        self.passwords().access_denied_hint(url)
    }

    fn tls(&self, url: &Url) -> Result<TlsSettings> {
        Ok(tls::settings_for(self.config()?, url))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expired_lists_are_accepted_only_from_a_source_that_apt_does_not_check() {
        let no_check = "Acquire::Check-Valid-Until=false";
        for (dump, options, url, expected) in [
            ("", "", "http://a/debian", false),
            (no_check, "", "http://a/debian/", true),
            (no_check, "", "http://b/debian", false),
            (no_check, "", "http://a/debian-security", false),
            (no_check, "check-valid-until=yes", "http://a/debian", false),
            ("", "check-valid-until=no", "http://me:secret@a/debian", true),
            ("Acquire::Check-Date=0", "", "http://a/debian", true),
            ("", "check-date=no check-valid-until=yes", "http://a/debian", true),
        ] {
            let sources =
                sources::parse_lines(&format!("deb [{options}] http://ada:x@a/debian/ sid main"));
            let accepts = accepts_expired_lists(&sources, &AptConfig::parse(dump), url);
            assert_eq!(accepts, expected, "{url} with {dump} and [{options}]");
        }
    }

    #[test]
    fn an_exception_for_one_suite_does_not_cover_the_whole_mirror() {
        let sources = sources::parse_lines(
            "deb http://a/debian trixie main\n\
             deb [check-valid-until=no] http://a/debian bullseye-backports main",
        );
        assert!(!accepts_expired_lists(&sources, &AptConfig::default(), "http://a/debian"));
    }
}
