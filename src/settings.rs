//! Settings, from flags, then the environment, then `config.toml`.

use std::env;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use store_builder::Limits;
use store_core::{Error, Result, files};

use crate::limits::LimitSettings;
use crate::own_key;

const DEFAULT_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

#[derive(clap::Args)]
#[command(next_help_heading = "Settings")]
pub(crate) struct Flags {
    /// The folder of the store [env: STORE_ROOT] [default: $XDG_DATA_HOME/store]
    #[arg(long, global = true, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Debian mirrors to try in turn [env: STORE_MIRRORS] [default: those of the host's apt]
    #[arg(long, global = true, value_name = "URL,…")]
    mirrors: Vec<String>,
    /// The keys that sign Debian's archive [env: STORE_KEYRING]
    #[arg(long, global = true, value_name = "FILE")]
    keyring: Option<PathBuf>,
    /// A cache to ask before building or testing; may be given several times [env: STORE_SUBSTITUTERS]
    #[arg(long = "substituter", alias = "substituters", global = true, value_name = "URL")]
    substituters: Vec<String>,
    /// A public key whose signature is believed; may be given several times [env: STORE_TRUSTED_KEYS]
    #[arg(long = "trusted-key", alias = "trusted-keys", global = true, value_name = "KEY")]
    trusted_keys: Vec<String>,
    /// The key that `push` and `serve` sign with [env: STORE_SECRET_KEY] [default: the store's own]
    #[arg(long, global = true, value_name = "FILE")]
    secret_key: Option<PathBuf>,
    /// Refuse to change store.lock
    #[arg(long, global = true)]
    locked: bool,
    /// Use no network
    #[arg(long, global = true)]
    offline: bool,
}

#[derive(Clone)]
pub(crate) struct Settings {
    pub root: PathBuf,
    /// Whether `root` is from `--root`, rather than the user's working store.
    pub has_root_flag: bool,
    pub mirrors: Vec<String>,
    pub keyring: PathBuf,
    pub substituters: Vec<String>,
    pub trusted_keys: Vec<String>,
    pub secret_key: Option<PathBuf>,
    pub locked: bool,
    pub offline: bool,
    pub limits: Limits,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct File {
    root: Option<PathBuf>,
    mirrors: Vec<String>,
    keyring: Option<PathBuf>,
    substituters: Vec<String>,
    trusted_keys: Vec<String>,
    secret_key: Option<PathBuf>,
    limits: LimitSettings,
}

impl Settings {
    pub(crate) fn load(flags: Flags) -> Result<Self> {
        let config = base_folder("XDG_CONFIG_HOME", ".config").map(|base| base.join("store"));
        let file = config.map_or_else(|| Ok(File::default()), |folder| File::read(&folder))?;
        let has_root_flag = flags.root.is_some();
        let root = (flags.root.or(variable("STORE_ROOT")).or(file.root))
            .or_else(|| Some(base_folder("XDG_DATA_HOME", ".local/share")?.join("store")))
            .ok_or_else(|| Error::host("HOME is not set").hint("set HOME or STORE_ROOT"))?;
        let keyring = flags.keyring.or(variable("STORE_KEYRING")).or(file.keyring);
        let secret_key = flags.secret_key.or(variable("STORE_SECRET_KEY")).or(file.secret_key);
        own_key::move_out_of_root(&root, secret_key.as_deref());
        Ok(Self {
            root,
            has_root_flag,
            mirrors: list(flags.mirrors, "STORE_MIRRORS", file.mirrors),
            substituters: list(
                whole(flags.substituters),
                "STORE_SUBSTITUTERS",
                whole(file.substituters),
            ),
            trusted_keys: list(flags.trusted_keys, "STORE_TRUSTED_KEYS", file.trusted_keys),
            secret_key,
            keyring: keyring.unwrap_or_else(|| DEFAULT_KEYRING.into()),
            locked: flags.locked,
            offline: flags.offline,
            limits: LimitSettings::from_environment()?.over(file.limits.over(Limits::default())),
        })
    }

    /// The store that `store serve` serves. Its clients can make any test pass in that store, and
    /// its size limit evicts objects, so it is the working store only if `--root` names that.
    pub(crate) fn served_root(&self) -> Result<PathBuf> {
        if self.has_root_flag {
            return Ok(self.root.clone());
        }
        let data = base_folder("XDG_DATA_HOME", ".local/share")
            .ok_or_else(|| Error::host("HOME is not set").hint("set HOME, or give --root"))?;
        Ok(data.join("store-server"))
    }
}

/// The folder for the secrets that `store` generates. It is outside every store's root.
pub(crate) fn state_folder() -> Result<PathBuf> {
    let base = base_folder("XDG_STATE_HOME", ".local/state")
        .ok_or_else(|| Error::host("HOME is not set").hint("set HOME or XDG_STATE_HOME"))?;
    Ok(base.join("store"))
}

impl File {
    fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.toml");
        // A home that is another user's, as under `su`, has no settings for this one.
        if !path.exists() {
            return Ok(Self::default());
        }
        let text = files::read_optional(&path)?.unwrap_or_default();
        let wrong = |why: &str| Error::input(format!("cannot read {}: {why}", path.display()));
        let text = str::from_utf8(&text).map_err(|_| wrong("save it as UTF-8"))?;
        let file: Self =
            toml::from_str(text).map_err(|error| wrong(error.to_string().trim_end()))?;
        for given in [&file.root, &file.keyring, &file.secret_key].into_iter().flatten() {
            match given.as_os_str().as_encoded_bytes() {
                [] => return Err(wrong("a path in it is empty; leave that line out")),
                // Somebody may have a folder of that name already.
                [b'$', ..] if !folder.join(given).exists() => {
                    return Err(wrong("no variable is expanded in it; `~/` is the home folder"));
                }
                _ => {}
            }
        }
        let place = |path: PathBuf| match (path.strip_prefix("~"), variable("HOME")) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => folder.join(path),
        };
        let [root, keyring, secret_key] =
            [file.root, file.keyring, file.secret_key].map(|it| it.map(place));
        Ok(Self { root, keyring, secret_key, ..file })
    }
}

/// The words of the first of the three that has any.
fn list(flags: Vec<String>, variable: &str, file: Vec<String>) -> Vec<String> {
    let lists = [flags, env::var(variable).into_iter().collect(), file].map(|list| {
        let words = list.iter().flat_map(|text| text.split([',', ' ', '\t', '\n', '\r']));
        words.filter(|word| !word.is_empty()).map(str::to_owned).collect::<Vec<_>>()
    });
    lists.into_iter().find(|list| !list.is_empty()).unwrap_or_default()
}

/// Keeps a folder whose name has a space or a comma from being taken for several.
fn whole(urls: Vec<String>) -> Vec<String> {
    let is_one_folder = |url: &str| url.starts_with("file:") && url.matches(":/").count() == 1;
    let escape = |url: String| {
        if is_one_folder(&url) { url.replace(' ', "%20").replace(',', "%2C") } else { url }
    };
    urls.into_iter().map(escape).collect()
}

/// An empty variable is not set.
fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// As the XDG Base Directory Specification finds it.
fn base_folder(name: &str, in_home: &str) -> Option<PathBuf> {
    variable(name)
        .filter(|path| path.is_absolute())
        .or_else(|| Some(variable("HOME")?.join(in_home)))
}
