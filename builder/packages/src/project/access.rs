//! Collects what a package manager needs from the host in order to download: proxies, certificate
//! authorities, and the credentials for registries and Git servers.
//!
//! The package manager runs in a sandbox, in which the host's paths do not exist. So each file that a setting
//! names is mounted at a new path, and the setting is rewritten.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use store_builder::DownloadAccess;
use store_sandbox::Mount;

/// The home directory in a download's sandbox. The build user's entry in `/etc/passwd` names it too.
const SANDBOX_HOME: &str = "/build";
/// The directory of the sandbox in which the host's files are mounted.
const MOUNT_DIRECTORY: &str = "/download";
/// The file of the sandbox that has the certificate authorities which `store` trusts.
pub(super) const AUTHORITIES_FILE: &str = "/download/authorities.pem";
const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"];
/// The variables through which OpenSSL, Go, Git, Node.js and Python find certificate authorities.
const AUTHORITY_VARIABLES: [&str; 4] =
    ["SSL_CERT_FILE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE"];

/// The access of one download, while it is being put together.
pub(super) struct AccessBuilder {
    host_variables: BTreeMap<String, String>,
    access: DownloadAccess,
    /// Git's settings, as pairs of a key and a value.
    git_settings: Vec<(String, String)>,
    uses_ssh: bool,
}

impl AccessBuilder {
    /// Starts with the settings that all ecosystems share. `git_urls` are the repositories to be cloned.
    pub(super) fn new(
        host_variables: impl Iterator<Item = (OsString, OsString)>,
        git_urls: &BTreeSet<String>,
    ) -> Self {
        let as_text = |(name, value): (OsString, OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        let mut builder = Self {
            host_variables: host_variables.filter_map(as_text).collect(),
            access: DownloadAccess::default(),
            // A repository that is mounted from the host may belong to another user.
            git_settings: vec![("safe.directory".into(), "*".into())],
            uses_ssh: git_urls.iter().any(|url| url.starts_with("ssh:")),
        };
        builder.set_variable("HOME", SANDBOX_HOME);
        builder.set_variable("GIT_TERMINAL_PROMPT", "0");
        builder.pass_variables(|name| PROXY_VARIABLES.contains(&&*name.to_ascii_lowercase()));
        builder.add_authorities();
        builder.pass_variables(|name| AUTHORITY_VARIABLES.contains(&name));
        let netrc = builder.variable("NETRC").map_or(builder.home().join(".netrc"), PathBuf::from);
        builder.add_credentials(&netrc, ".netrc");
        for url in git_urls.iter().filter(|url| url.starts_with("file:")) {
            let relocated = builder.relocate(url);
            builder.git_settings.push((format!("url.{relocated}.insteadOf"), url.clone()));
        }
        if !git_urls.is_empty() {
            builder.add_git_settings();
        }
        builder
    }

    pub(super) fn finish(mut self) -> DownloadAccess {
        if self.uses_ssh {
            self.pass_variables(|name| name == "SSH_AUTH_SOCK");
            if let Ok(directory) = self.home().join(".ssh").canonicalize() {
                self.access
                    .mounts
                    .push((Path::new(SANDBOX_HOME).join(".ssh"), Mount::ReadOnly(directory)));
            }
        }
        self.set_variable("GIT_CONFIG_COUNT", &self.git_settings.len().to_string());
        for (index, (key, value)) in self.git_settings.into_iter().enumerate() {
            self.access.variables.insert(format!("GIT_CONFIG_KEY_{index}"), key);
            self.access.variables.insert(format!("GIT_CONFIG_VALUE_{index}"), value);
        }
        self.access
    }

    /// Returns the value of one of the host's variables, unless it is unset or empty.
    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        self.host_variables.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Returns the user's home directory on the host.
    pub(super) fn home(&self) -> PathBuf {
        self.variable("HOME").unwrap_or("/nonexistent").into()
    }

    /// Returns the directory of the user's settings on the host, which is usually `~/.config`.
    pub(super) fn config_home(&self) -> PathBuf {
        self.variable("XDG_CONFIG_HOME").map_or(self.home().join(".config"), PathBuf::from)
    }

    pub(super) fn set_variable(&mut self, name: &str, value: &str) {
        self.access.variables.insert(name.to_owned(), value.to_owned());
    }

    /// Passes on each of the host's variables whose name `is_wanted` accepts.
    pub(super) fn pass_variables(&mut self, is_wanted: impl Fn(&str) -> bool) {
        for (name, value) in self.host_variables.clone() {
            if is_wanted(&name) {
                let value = self.relocate(&value);
                self.set_variable(&name, &value);
            }
        }
    }

    /// Adds a file of settings to the sandbox's home directory, together with the files that it names.
    pub(super) fn add_settings(&mut self, name: &str, text: &str) {
        let text = self.relocate(text);
        self.access.mounts.push((Path::new(SANDBOX_HOME).join(name), Mount::Text(text.into())));
    }

    /// Copies the host's `file`, if it exists, to `name` in the sandbox's home directory.
    pub(super) fn add_credentials(&mut self, file: &Path, name: &str) {
        if let Ok(bytes) = fs::read(file) {
            self.access.mounts.push((Path::new(SANDBOX_HOME).join(name), Mount::Text(bytes)));
        }
    }

    /// Passes on the user's Git settings for URLs and HTTP, and the passwords in `~/.git-credentials`. Other
    /// credential helpers are programs of the host, which cannot run in the sandbox.
    pub(super) fn add_git_settings(&mut self) {
        let mut git = Command::new("git");
        git.args(["-C", "/", "config", "--null", "--get-regexp", r"^(url|http)\."]);
        let listing = git.output().map(|output| output.stdout).unwrap_or_default();
        for entry in String::from_utf8_lossy(&listing).split('\0') {
            let Some((mut key, value)) =
                entry.split_once('\n').map(|(key, value)| (key.to_owned(), value))
            else {
                continue;
            };
            if let Some((url, setting)) =
                key.strip_prefix("url.").and_then(|rest| rest.rsplit_once('.'))
            {
                self.uses_ssh |= url.starts_with("ssh:") || url.starts_with("git@");
                key = format!("url.{}.{setting}", self.relocate(url));
            }
            let value =
                if key.starts_with("http.") { self.relocate(value) } else { value.to_owned() };
            self.git_settings.push((key, value));
        }
        self.add_credentials(&self.home().join(".git-credentials"), ".git-credentials");
        self.git_settings.push(("credential.helper".into(), "store".into()));
    }

    /// Makes all tools trust the certificate authorities that `store` itself trusts.
    fn add_authorities(&mut self) {
        let mut bundle = String::new();
        for certificate in store_http::default_authorities() {
            let encoded = data_encoding::BASE64_MIME.encode(&certificate);
            bundle += &format!("-----BEGIN CERTIFICATE-----\n{encoded}-----END CERTIFICATE-----\n");
        }
        self.access.mounts.push((AUTHORITIES_FILE.into(), Mount::Text(bundle.into())));
        for name in AUTHORITY_VARIABLES {
            self.set_variable(name, AUTHORITIES_FILE);
        }
    }

    /// Mounts each of the host's files and directories that `text` names by an absolute path or a `file://`
    /// URL, and returns the text with the new paths.
    fn relocate(&mut self, text: &str) -> String {
        let is_separator = |character: char| "\n\"'=,|".contains(character);
        let mut relocated = String::new();
        for piece in text.split_inclusive(is_separator) {
            let word = piece.trim_end_matches(is_separator).trim();
            let path_start = word.find("file:///").map_or(0, |start| start + "file://".len());
            let path = word[path_start..].trim_end_matches('/');
            let decoded = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
            // In npm's settings, a key that starts with "//" names a registry.
            if path.starts_with('/')
                && !path.starts_with("//")
                && let Ok(host_path) = Path::new(&*decoded).canonicalize()
            {
                let inside = format!("{MOUNT_DIRECTORY}/{}", self.access.mounts.len());
                relocated += &piece.replacen(path, &inside, 1);
                self.access.mounts.push((inside.into(), Mount::ReadOnly(host_path)));
            } else {
                relocated += piece;
            }
        }
        relocated
    }
}
