//! Settings, from flags, then the environment, then `config.toml`.

use std::env;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use store_builder::Limits;
use store_core::{Blame, Context, Error, Result, files};

use crate::limits::LimitSettings;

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
    pub mirrors: Vec<String>,
    pub keyring: PathBuf,
    pub locked: bool,
    pub offline: bool,
    pub limits: Limits,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    root: Option<PathBuf>,
    #[serde(default)]
    mirrors: Vec<String>,
    keyring: Option<PathBuf>,
    #[serde(default)]
    limits: LimitSettings,
}

impl Settings {
    pub(crate) fn load(flags: Flags) -> Result<Self> {
        let config = base_folder("XDG_CONFIG_HOME", ".config").map(|base| base.join("store"));
        let file = config.map_or_else(|| Ok(File::default()), |folder| File::read(&folder))?;
        let root = (flags.root.or(variable("STORE_ROOT")).or(file.root))
            .or_else(|| Some(base_folder("XDG_DATA_HOME", ".local/share")?.join("store")))
            .ok_or_else(|| Error::host("HOME is not set").hint("set HOME or STORE_ROOT"))?;
        let keyring = flags.keyring.or(variable("STORE_KEYRING")).or(file.keyring);
        let from_environment = env::var("STORE_MIRRORS").into_iter().collect();
        let lists = [flags.mirrors, from_environment, file.mirrors].map(|list: Vec<String>| {
            let words = list.iter().flat_map(|urls| urls.split([',', ' ', '\t', '\n']));
            words.filter(|url| !url.is_empty()).map(str::to_owned).collect::<Vec<_>>()
        });
        Ok(Self {
            root,
            mirrors: lists.into_iter().find(|list| !list.is_empty()).unwrap_or_default(),
            keyring: keyring.unwrap_or_else(|| DEFAULT_KEYRING.into()),
            locked: flags.locked,
            offline: flags.offline,
            limits: LimitSettings::from_environment()?.over(file.limits.over(Limits::default())),
        })
    }
}

impl File {
    fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.toml");
        // A home that is another user's, as under `su`, has no settings for this one.
        if !path.exists() {
            return Ok(Self::default());
        }
        let text = files::read_optional(&path)?.unwrap_or_default();
        let parsed =
            toml::from_slice(&text).map_err(|error| error.to_string().trim_end().to_owned());
        let file: Self = parsed.at("read", &path).map_err(|error| error.blaming(Blame::Input))?;
        let place = |path: PathBuf| match (path.strip_prefix("~"), variable("HOME")) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => folder.join(path),
        };
        Ok(Self { root: file.root.map(place), keyring: file.keyring.map(place), ..file })
    }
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
