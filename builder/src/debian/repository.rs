//! Further apt repositories.
//!
//! A package of one refers to their description, so they count in exactly the roots that have such
//! a package. There, what they offer takes the place of Debian's package of that name.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use store_core::{Context, Error, ErrorCategory, Result, Store, StorePath, files};

use super::Debian;
use super::apt::{self, Apt};
use super::lock::Names;
use super::mirrors::Mirror;
use super::package::Package;

/// The folder of the cache that holds their lists.
pub(super) const CACHE: &str = "apt-repositories";
/// For how long a list says which names there are.
const LIFETIME: Duration = Duration::from_secs(6 * 3600);

/// In the order in which they count.
pub(crate) type Repositories = BTreeSet<(usize, Repository)>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Repository {
    /// Or the logical path of a folder in the store.
    pub url: String,
    suite: String,
    components: Vec<String>,
    /// The logical path of its signing key. Without one, it is trusted.
    key: Option<String>,
}

/// Reads the JSON list that the Nix library writes.
pub(crate) fn parse(json: &str) -> Result<Repositories> {
    let all: Vec<Repository> = serde_json::from_str(json).map_err(|cause| {
        Error::input(format!("the repositories are not described right: {cause}"))
    })?;
    all.iter().try_for_each(Repository::check)?;
    Ok(all.into_iter().enumerate().collect())
}

pub(super) fn ids(repositories: &Repositories) -> Names {
    repositories.iter().map(|(_, repository)| repository.id()).collect()
}

/// Where to get the files of the repository at `url`.
pub(super) fn mirror(store: &Store, url: &str) -> Result<Mirror> {
    let Ok(folder) = url.parse::<StorePath>() else { return Ok(Mirror::new(url, false)) };
    let real = real_path(store, &folder)?.to_string_lossy().replace(' ', "%20");
    Ok(Mirror::new(&format!("file:{real}"), false))
}

/// A link would lead to the host's files.
fn real_path(store: &Store, object: &StorePath) -> Result<PathBuf> {
    store.info(object)?;
    Some(store.readable_path(object)?)
        .filter(|path| !path.is_symlink())
        .ok_or_else(|| Error::input(format!("{object} is a link; name what it leads to")))
}

impl Repository {
    /// Stands for it in the lock, which names no host.
    pub(super) fn id(&self) -> String {
        let text = serde_json::to_vec(self).expect("a repository is plain data");
        blake3::hash(&text).to_hex()[..16].to_owned()
    }

    fn check(&self) -> Result<()> {
        let Self { url, suite, components, .. } = self;
        let authority = url.split_once("://").and_then(|(_, rest)| rest.split('/').next());
        if authority.is_some_and(|authority| authority.contains('@')) {
            return Err(Error::input(
                "a repository's URL has a password, which the store would keep",
            )
            .hint("put it into the host's /etc/apt/auth.conf.d"));
        }
        let is_url =
            ["http://", "https://", "file:/", "/nix/store/"].iter().any(|it| url.starts_with(it));
        let mut words = [url, suite].into_iter().chain(components);
        match words.find(|it| {
            it.is_empty() || it.contains(|c: char| c.is_whitespace() || "#[]\"".contains(c))
        }) {
            Some(word) => {
                Err(Error::input(format!("a repository cannot have '{word}' in its line")))
            }
            None if is_url => Ok(()),
            None => Err(Error::input(format!("the repository '{url}' is not a URL")).hint(
                "it starts with http://, https:// or file://; a folder is a path, without quotes",
            )),
        }
    }
}

impl Debian {
    /// The version of each package that the repositories in this JSON list have, or that the lock has
    /// from them.
    pub fn repository_versions(&self, json: &str) -> Result<BTreeMap<String, String>> {
        let repositories = parse(json)?;
        let pinned = self.with_lock(|lock| Ok(lock.foreign_versions(&ids(&repositories))))?;
        let lifetime = if pinned.is_empty() { Duration::ZERO } else { LIFETIME };
        let offered = match self.offers(&repositories, lifetime) {
            // The lock alone serves a host without apt, or without a network.
            Err(_) if !pinned.is_empty() => BTreeMap::new(),
            offered => offered?,
        };
        Ok(offered
            .into_iter()
            .map(|(name, package)| (name, package.version))
            .chain(pinned)
            .collect())
    }

    /// The latest version of each package, from the first repository that has it, by lists that are
    /// no older than `lifetime`.
    pub(super) fn offers(
        &self,
        all: &Repositories,
        lifetime: Duration,
    ) -> Result<BTreeMap<String, Package>> {
        let mut offers = BTreeMap::new();
        for (_, repository) in all.iter().rev() {
            let list = self
                .list(repository, lifetime)
                .map_err(|error| error.during(format!("the repository {}", repository.url)))?;
            let usable = Package::parse_all(&list).filter(|(_, it)| it.invalid_field().is_none());
            offers.extend(usable.map(|(name, mut package)| {
                package.repository = Some(repository.id());
                (name.to_owned(), package)
            }));
        }
        Ok(offers)
    }

    fn list(&self, repository: &Repository, lifetime: Duration) -> Result<String> {
        let Repository { url, suite, components, key } = repository;
        let file = self.store.cache_path(CACHE).join(repository.id());
        let modified = file.metadata().and_then(|metadata| metadata.modified()).ok();
        let is_fresh = |time: std::time::SystemTime| {
            let is_fixed =
                url.starts_with('/') || self.settings.offline && !url.starts_with("file:");
            is_fixed || time >= self.began || time.elapsed().is_ok_and(|age| age < lifetime)
        };
        if modified.is_some_and(is_fresh) {
            return std::fs::read_to_string(&file).path_context("read", &file);
        }
        if url.starts_with("http") {
            self.check_online("its list of packages")?;
            self.progress.note(&format!("downloading the list of packages of {url}"));
        }
        let key = key.as_ref().map(|key| {
            let path = real_path(&self.store, &key.parse().map_err(Error::input)?)?;
            std::fs::read(&path)
                .path_context("read", Path::new(key))
                .map_err(|error| error.with_category(ErrorCategory::Input))
        });
        let (key, state) = (key.transpose()?, self.store.scratch()?);
        let apt = Apt::new(&self.store, state.path())?;
        let trust = if key.is_some() { "" } else { " trusted=yes" };
        let place = mirror(&self.store, url)?.url;
        apt.use_sources(&format!(
            "deb [target=Packages{trust}] {place} {suite} {}\n",
            components.join(" ")
        ))?;
        apt.update(&key.unwrap_or_default()).map_err(|error| {
            match apt::lacks_key(&error.message) || error.message.contains("signature") {
                true => error
                    .with_category(ErrorCategory::Input)
                    .hint("its `key` has to be the one that it is signed with"),
                false => error.hint("check its url, its suite and its components"),
            }
        })?;
        let list = apt.available()?;
        files::create_folder(&self.store.cache_path(CACHE))?;
        files::write_atomically(&file, list.as_bytes()).map(|()| list)
    }
}
