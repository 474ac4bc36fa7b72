//! The settings that every subcommand takes. A flag overrides an environment variable, and an
//! environment variable overrides `config.toml`.

use std::env;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use store_builder::BuildLimits;
use store_core::{Error, Result, Store, files};
use store_packages::ImageBuilder;
use store_remote::{DefaultKey, PublicKey, SecretKey};

use crate::flags::amounts::ByteSize;
use crate::flags::limits::{LimitFlags, parse_variable};
use crate::terminal;

/// Debian's snapshot service, which keeps the package versions that the mirrors have dropped.
const DEFAULT_ARCHIVE: &str = "https://snapshot.debian.org";
/// The default of `max-size`. It leaves room for the packages and VM snapshots of several projects.
const DEFAULT_MAX_SIZE: u64 = 20 << 30;

#[derive(clap::Args)]
#[command(next_help_heading = "Settings")]
pub(crate) struct GlobalFlags {
    /// The directory that holds the store [env: STORE_ROOT] [default: $XDG_DATA_HOME/store]
    #[arg(long, global = true, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Debian mirrors to try, in order [env: STORE_MIRRORS] [default: those of the host's apt, if it has any]
    #[arg(long, global = true, value_name = "URL,…")]
    mirrors: Vec<String>,
    /// The snapshot service for packages that no mirror has; "" turns it off [env: STORE_ARCHIVE] [default: Debian's]
    #[arg(long, global = true, value_name = "URL")]
    archive: Option<String>,
    /// The keyring with which to verify package lists [env: STORE_KEYRING] [default: Debian's keys]
    #[arg(long, global = true, value_name = "FILE")]
    keyring: Option<PathBuf>,
    /// A registry to ask for every container image, in place of the one in the image's name [env: STORE_REGISTRY_MIRROR]
    #[arg(long, global = true, value_name = "URL")]
    registry_mirror: Option<String>,
    /// docker, podman or buildah: the program that builds the images of Compose services, outside the sandbox [env: STORE_IMAGE_BUILDER]
    #[arg(long, global = true, value_name = "PROGRAM")]
    image_builder: Option<ImageBuilder>,
    /// A binary cache to query before building or testing; may be repeated [env: STORE_SUBSTITUTERS]
    #[arg(long = "substituter", alias = "substituters", global = true, value_name = "URL")]
    substituters: Vec<String>,
    /// A public key whose signatures in binary caches are trusted; may be repeated [env: STORE_TRUSTED_KEYS]
    #[arg(long = "trusted-key", alias = "trusted-keys", global = true, value_name = "KEY")]
    trusted_keys: Vec<String>,
    /// The signing key for `push` and `serve` [env: STORE_SECRET_KEY] [default: a key generated for this store]
    #[arg(long, global = true, value_name = "FILE")]
    secret_key: Option<PathBuf>,
    /// Fail instead of changing store.lock, the file that records the version of each package
    #[arg(long, global = true)]
    locked: bool,
    /// Do not use the network
    #[arg(long, global = true)]
    offline: bool,
}

/// The effective settings, after flags, environment variables and `config.toml` have been combined.
#[derive(Clone)]
pub(crate) struct GlobalSettings {
    pub store_directory: PathBuf,
    /// Whether `store_directory` comes from the flag `--root`.
    has_root_flag: bool,
    /// The size in bytes above which the store evicts what it can make again. With `None`, nothing
    /// is evicted, even if the disk is nearly full.
    pub max_size: Option<u64>,
    pub mirrors: Vec<String>,
    /// The base URL of Debian's snapshot service, or `None` if the user has turned it off.
    pub archive: Option<String>,
    pub keyring: Option<PathBuf>,
    pub registry_mirror: Option<String>,
    pub image_builder: Option<ImageBuilder>,
    /// The URLs of the binary caches to download from.
    pub substituters: Vec<String>,
    trusted_keys: Vec<String>,
    /// The file of the signing key, if the user has named one.
    secret_key: Option<PathBuf>,
    pub locked: bool,
    pub offline: bool,
    pub limits: BuildLimits,
}

impl GlobalSettings {
    pub(crate) fn load(flags: GlobalFlags) -> Result<Self> {
        let config = match xdg_directory("XDG_CONFIG_HOME", ".config") {
            Some(base) => ConfigFile::read(&base.join("store"))?,
            None => ConfigFile::default(),
        };
        let has_root_flag = flags.root.is_some();
        let store_directory = flags
            .root
            .or(path_variable("STORE_ROOT"))
            .or(config.root)
            .or_else(|| Some(data_home()?.join("store")))
            .ok_or_else(|| Error::host("HOME is not set").hint("set HOME or STORE_ROOT"))?;
        // Unlike the other variables, STORE_ARCHIVE has a meaning when it is empty.
        let archive = flags
            .archive
            .or_else(|| Some(env::var_os("STORE_ARCHIVE")?.to_string_lossy().into_owned()))
            .or(config.archive)
            .unwrap_or_else(|| DEFAULT_ARCHIVE.into());
        let max_size = parse_variable::<ByteSize>("STORE_MAX_SIZE")?
            .or(config.max_size)
            .map_or(DEFAULT_MAX_SIZE, |size| size.0);
        let keyring = flags.keyring.or(path_variable("STORE_KEYRING")).or(config.keyring);
        let secret_key =
            flags.secret_key.or(path_variable("STORE_SECRET_KEY")).or(config.secret_key);
        // If `store` 0.1.0 has left the default signing key in the store directory, move it out.
        // Every subcommand does this, so that the key is gone before a CI job saves that directory
        // in its cache.
        default_key(&store_directory).move_out_of_store(secret_key.as_deref());
        let configured_limits = config.limits.override_limits(BuildLimits::default());
        Ok(Self {
            store_directory,
            has_root_flag,
            max_size: (max_size > 0).then_some(max_size),
            mirrors: list_setting(flags.mirrors, "STORE_MIRRORS", config.mirrors),
            archive: Some(archive.trim().to_owned()).filter(|url| !url.is_empty()),
            keyring,
            registry_mirror: flags
                .registry_mirror
                .or(env::var("STORE_REGISTRY_MIRROR").ok().filter(|url| !url.is_empty()))
                .or(config.registry_mirror)
                .map(|url| url.trim().to_owned())
                .filter(|url| !url.is_empty()),
            image_builder: flags
                .image_builder
                .or(parse_variable("STORE_IMAGE_BUILDER")?)
                .or(config.image_builder),
            substituters: list_setting(
                escape_file_urls(flags.substituters),
                "STORE_SUBSTITUTERS",
                escape_file_urls(config.substituters),
            ),
            trusted_keys: list_setting(
                flags.trusted_keys,
                "STORE_TRUSTED_KEYS",
                config.trusted_keys,
            ),
            secret_key,
            locked: flags.locked,
            offline: flags.offline,
            limits: LimitFlags::from_environment()?.override_limits(configured_limits),
        })
    }

    /// Turns eviction off if `condition` is true.
    pub(crate) fn without_eviction_if(mut self, condition: bool) -> Self {
        if condition {
            self.max_size = None;
        }
        self
    }

    /// Returns the store directory for `store serve`, the binary cache server. Unless `--root` is given,
    /// this is not the directory that other subcommands use, for two reasons: a client can upload a
    /// forged result that makes any test count as passed, and the server evicts objects to stay under
    /// its size limit.
    pub(crate) fn server_store_directory(&self) -> Result<PathBuf> {
        if self.has_root_flag {
            return Ok(self.store_directory.clone());
        }
        let data_home = data_home()
            .ok_or_else(|| Error::host("HOME is not set").hint("set HOME, or give --root"))?;
        Ok(data_home.join("store-server"))
    }

    /// Returns the key that `--secret-key` names, which must exist. Without that setting, returns the
    /// store's default key, which is created on first use.
    pub(crate) fn signing_key(&self, store: &Store) -> Result<SecretKey> {
        match self.secret_key_file()? {
            Some(file) => SecretKey::read(file),
            None => default_key(store.directory()).read_or_create(),
        }
    }

    /// Works like [`signing_key`](Self::signing_key), but also creates the key that `--secret-key` names.
    pub(crate) fn signing_key_or_create(&self, store: &Store) -> Result<SecretKey> {
        match self.secret_key_file()? {
            Some(file) => SecretKey::read_or_create(file),
            None => self.signing_key(store),
        }
    }

    /// Returns the keys from `--trusted-key`, and the public half of the signing key if that exists.
    pub(crate) fn trusted_keys(&self, store: &Store) -> Result<Vec<PublicKey>> {
        let signing_key = match self.secret_key_file()? {
            Some(file) => Some(SecretKey::read(file)?),
            None => default_key(store.directory()).read()?,
        };
        let mut keys =
            self.trusted_keys.iter().map(|text| text.parse()).collect::<Result<Vec<_>>>()?;
        keys.extend(signing_key.map(|key| key.public().clone()));
        Ok(keys)
    }

    fn secret_key_file(&self) -> Result<Option<&Path>> {
        // If the user has given the key itself, an error about a missing file would quote the key,
        // perhaps in a public log. A key in base 64 ends in `==`.
        if let Some(file) = &self.secret_key
            && !file.exists()
            && file.to_string_lossy().trim_end().ends_with("==")
        {
            return Err(Error::input(
                "--secret-key and STORE_SECRET_KEY name a file, and not the key itself",
            ));
        }
        Ok(self.secret_key.as_deref())
    }
}

/// Returns the directory for the secrets that `store` generates. It is outside every store directory.
pub(crate) fn state_directory() -> Result<PathBuf> {
    let base = xdg_directory("XDG_STATE_HOME", ".local/state")
        .ok_or_else(|| Error::host("HOME is not set").hint("set HOME or XDG_STATE_HOME"))?;
    Ok(base.join("store"))
}

fn default_key(store_directory: &Path) -> DefaultKey<'_> {
    DefaultKey::new(store_directory, state_directory(), &terminal::eprint)
}

/// The contents of `config.toml`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct ConfigFile {
    root: Option<PathBuf>,
    max_size: Option<ByteSize>,
    mirrors: Vec<String>,
    archive: Option<String>,
    keyring: Option<PathBuf>,
    registry_mirror: Option<String>,
    image_builder: Option<ImageBuilder>,
    substituters: Vec<String>,
    trusted_keys: Vec<String>,
    secret_key: Option<PathBuf>,
    limits: LimitFlags,
}

impl ConfigFile {
    /// Reads `config.toml` in `directory`, and resolves the paths in it against that directory.
    fn read(directory: &Path) -> Result<Self> {
        let file = directory.join("config.toml");
        // `exists` is also false if HOME belongs to another user and cannot be read, as can happen
        // under `su`. The defaults apply then too.
        if !file.exists() {
            return Ok(Self::default());
        }
        let invalid =
            |problem: &str| Error::input(format!("cannot read {}: {problem}", file.display()));
        let bytes = files::read_optional(&file)?.unwrap_or_default();
        let text = str::from_utf8(&bytes).map_err(|_| invalid("save it as UTF-8"))?;
        let mut config: Self =
            toml::from_str(text).map_err(|cause| invalid(cause.to_string().trim_end()))?;
        for path in
            [&mut config.root, &mut config.keyring, &mut config.secret_key].into_iter().flatten()
        {
            let bytes = path.as_os_str().as_encoded_bytes();
            if bytes.is_empty() {
                return Err(invalid("a setting is an empty path; remove that line"));
            }
            // A name that starts with `$` is accepted only if such a file really exists.
            if bytes.starts_with(b"$") && !directory.join(&path).exists() {
                return Err(invalid(
                    "no variable is expanded in a path; write `~/` for the home directory",
                ));
            }
            if let Ok(relative) = path.strip_prefix("~")
                && let Some(home) = path_variable("HOME")
            {
                *path = home.join(relative);
            } else {
                *path = directory.join(&path);
            }
        }
        Ok(config)
    }
}

/// Returns a list from the first of its three sources that is not empty. In each source, items are
/// separated by commas or white space.
fn list_setting(from_flags: Vec<String>, variable: &str, from_config: Vec<String>) -> Vec<String> {
    let from_environment = env::var(variable).into_iter().collect();
    for texts in [from_flags, from_environment, from_config] {
        let items = texts.iter().flat_map(|text| text.split([',', ' ', '\t', '\n', '\r']));
        let items: Vec<_> = items.filter(|item| !item.is_empty()).map(str::to_owned).collect();
        if !items.is_empty() {
            return items;
        }
    }
    Vec::new()
}

/// Percent-encodes the spaces and commas in each text that is a single `file:` URL, so that
/// [`list_setting`] does not split the name of a directory.
fn escape_file_urls(mut texts: Vec<String>) -> Vec<String> {
    for text in &mut texts {
        if text.starts_with("file:") && text.matches(":/").count() == 1 {
            *text = text.replace(' ', "%20").replace(',', "%2C");
        }
    }
    texts
}

/// Returns the value of an environment variable. An empty variable counts as not set.
fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn data_home() -> Option<PathBuf> {
    xdg_directory("XDG_DATA_HOME", ".local/share")
}

/// Finds a base directory by the rules of the XDG Base Directory Specification.
fn xdg_directory(variable: &str, default_in_home: &str) -> Option<PathBuf> {
    path_variable(variable)
        .filter(|path| path.is_absolute())
        .or_else(|| Some(path_variable("HOME")?.join(default_in_home)))
}
