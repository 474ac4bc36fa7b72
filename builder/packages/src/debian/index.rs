//! Downloads Debian's *indexes*, verifies them, and caches them in the store's cache directory.
//!
//! An index is a signed release file together with the lists of binary and source packages that it names.
//! The cache has these entries:
//!
//! | Entry | Contents |
//! |---|---|
//! | `indexes/ID/` | One index: `InRelease`, `Packages`, and `Sources` if that has been needed. The ID is a hash of `InRelease` |
//! | `current` | Which of those indexes the mirrors had when they were last asked |
//! | `dates/ARCHIVE-DATE` | Which of those indexes Debian's snapshot service has supplied for that date. The archive is `debian` (the main one) or `debian-security` |
//! | `listing`, `source-names` | The version and the source package of each current package, in the format of [`listing`] |
//! | `keyring` | Debian's keyring, as the package `debian-archive-keyring` has it |
//!
//! Only a process that holds [`SourceContext::lock_pinning`] may change the cache.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use store_core::{Context, Error, ErrorKind, Result, Store, files};

use super::archive::{Archive, IndexDate, RELEASE, Timestamp};
use super::mirror::Mirror;
use super::mirrors::{Failures, MirrorGroup, Mirrors, SnapshotUse};
use super::package_list::{self, PackageList};
use super::release::{Release, ReleaseLocation};
use super::{keys, listing};
use crate::context::SourceContext;

/// The mirrors are asked again after this time, so that a package that is new to the lock file `store.lock`
/// does not get an outdated version.
const MAX_AGE: Duration = Duration::from_secs(6 * 3600);
/// How long an index that is not current is kept after it was last downloaded.
const RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);

const CURRENT_FILE: &str = "current";
const KEYRING_FILE: &str = "keyring";
const RELEASE_FILE: &str = "InRelease";
pub(super) const VERSION_LISTING_FILE: &str = "listing";
pub(super) const SOURCE_LISTING_FILE: &str = "source-names";

/// Whether a list has binary packages or source packages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ListKind {
    Binary,
    Source,
}

/// Whether an index is what the mirrors have now, or is the snapshot service's index for an earlier date.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Age {
    Current,
    Earlier,
}

/// The cache of indexes, with the mirrors that fill it.
#[derive(Clone, Copy)]
pub(super) struct IndexCache<'a> {
    pub context: &'a SourceContext,
    pub mirrors: &'a Mirrors,
}

/// A verified index in the cache.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Index {
    #[serde(flatten)]
    pub date: IndexDate,
    /// The URL from which this process has downloaded it, without any password, or else empty.
    #[serde(skip)]
    pub mirror: String,
    /// The name of its directory.
    id: String,
}

/// The contents of the file `current`. Its modification time says when the mirrors were asked.
#[derive(Serialize, Deserialize)]
struct Current {
    /// The [fingerprint](Mirrors::fingerprint) of the mirrors.
    mirrors: String,
    /// The hash of the file that the setting `keyring` names, if the indexes were verified with such a file.
    keyring: Option<String>,
    /// The main archive comes first.
    indexes: Vec<Index>,
}

/// The contents of a file in `dates/`.
#[derive(Serialize, Deserialize)]
struct Dated {
    /// This has the same meaning as [`Current::keyring`].
    keyring: Option<String>,
    index: Index,
}

/// Returns the directory of the cache that this module describes. apt is kept there too.
pub(super) fn cache_directory(store: &Store) -> PathBuf {
    store.use_cache_directory(&format!("debian-{RELEASE}"))
}

impl IndexCache<'_> {
    /// Returns the current indexes with their lists of the given kind. Asks the mirrors first, unless the
    /// cached answer is recent.
    ///
    /// Debian eventually removes a whole release from the mirrors. `lock_dates` are the dates of the
    /// indexes that the lock file names. The newest of those indexes for each archive then counts as current.
    pub(super) fn current(
        &self,
        kind: ListKind,
        lock_dates: &BTreeSet<IndexDate>,
    ) -> Result<Vec<Index>> {
        if let Some(indexes) = self.usable_current(kind)? {
            return Ok(indexes);
        }
        match self.refresh(kind) {
            Err(error)
                if error.kind == ErrorKind::NotFound
                    && !lock_dates.is_empty()
                    && self.mirrors.snapshot_service().is_some() =>
            {
                self.context.progress.note(&format!(
                    "warning: {}\nnew packages get the versions that Debian had at the dates in the lock file",
                    error.message
                ));
                let newest =
                    BTreeMap::from_iter(lock_dates.iter().map(|date| (date.archive, *date)));
                let indexes: Vec<_> = newest
                    .into_values()
                    .map(|date| self.at_date(kind, date))
                    .collect::<Result<_>>()?;
                self.write_listings(&indexes)?;
                Ok(indexes)
            }
            result => result,
        }
    }

    /// Asks the mirrors for the current indexes: that of the main archive, and that of the security archive
    /// if there is a mirror of it.
    pub(super) fn refresh(&self, kind: ListKind) -> Result<Vec<Index>> {
        self.context.check_online(kind.description())?;
        let groups = self.mirrors.for_lists()?;
        let own_keyring = self.own_keyring_hash()?;
        self.context.progress.note(&format!("downloading {}", kind.description()));

        let mut failures = Failures::default();
        let mut indexes = Vec::new();
        let mut remaining = groups.as_slice();
        while indexes.is_empty() {
            let Some(group) = remaining.first() else {
                return Err(self.download_error(kind, failures));
            };
            indexes.extend(self.first_index(group, Archive::Main, kind, &mut failures)?);
            if indexes.is_empty() {
                remaining = &remaining[1..];
            }
        }
        // A group is the mirrors from one origin, such as the host's apt. If the group that supplied the main
        // index has no mirror of the security archive, the user is taken not to want security updates. If it
        // has such mirrors and they fail, those of the later groups are tried.
        if !remaining[0].security.is_empty() {
            let mut failures = Failures::default();
            let mut results = remaining
                .iter()
                .map(|group| self.first_index(group, Archive::Security, kind, &mut failures));
            match results.find_map(Result::transpose) {
                Some(security) => indexes.push(security?),
                None => return Err(self.download_error(kind, failures)),
            }
        }

        self.write_listings(&indexes)?;
        let current =
            Current { mirrors: self.mirrors.fingerprint()?, keyring: own_keyring, indexes };
        write_json(&self.path(CURRENT_FILE), &current)?;
        self.remove_old_indexes(&current.indexes)?;
        Ok(current.indexes)
    }

    /// Returns the index with the date `wanted`, from the cache or from the snapshot service.
    ///
    /// The service does not import every index. So the result is the first index that is found with that
    /// date or a later one.
    pub(super) fn at_date(&self, kind: ListKind, wanted: IndexDate) -> Result<Index> {
        let path = self.path("dates").join(format!("{}-{}", wanted.archive.name(), wanted.date));
        let keyring = self.own_keyring_hash()?;
        if let Some(dated) = read_json::<Dated>(&path)?
            && dated.keyring == keyring
            && self.has_lists(&dated.index, kind)
        {
            return Ok(dated.index);
        }

        let description = format!("{} of {}", kind.description(), wanted.date);
        let Some(service) = self.mirrors.snapshot_service() else {
            return Err(Error::host(format!(
                "only Debian's snapshot service has {description}, and an empty STORE_ARCHIVE (or \
                 `archive`) has turned the service off"
            )));
        };
        self.context.check_online(&description)?;
        self.mirrors.note_snapshot_service(SnapshotUse::DroppedVersion)?;
        self.context.progress.note(&format!("downloading {description}"));
        let index = self
            .first_index_since(wanted, &service.mirrors_after(wanted), kind)
            .map_err(|error| error.during(format!("cannot get {description}")))?;
        // An older index is only a stand-in until the service has imported the right one.
        if index.date >= wanted {
            files::create_directory(&self.path("dates"))?;
            write_json(&path, &Dated { keyring, index: index.clone() })?;
        }
        Ok(index)
    }

    /// Reads the list of the given kind from each of `indexes`.
    pub(super) fn read_lists(&self, indexes: &[Index], kind: ListKind) -> Result<Vec<PackageList>> {
        let mut lists = Vec::new();
        for index in indexes {
            let mut list = PackageList::read(&self.list_path(&index.id, kind), index.date)?;
            // A cached index is only used with the keyring that has verified it.
            list.own_keyring = self.context.settings.keyring.is_some();
            lists.push(list);
        }
        Ok(lists)
    }

    /// Returns the contents of [`VERSION_LISTING_FILE`] or [`SOURCE_LISTING_FILE`], however old they are.
    /// Returns `None` if the file has not been written yet.
    pub(super) fn read_listing(&self, file_name: &str) -> Result<Option<String>> {
        let bytes = files::read_optional(&self.path(file_name))?;
        Ok(bytes.and_then(|bytes| String::from_utf8(bytes).ok()))
    }

    pub(super) fn write_listings(&self, indexes: &[Index]) -> Result<()> {
        let lists = self.read_lists(indexes, ListKind::Binary)?;
        let summaries = package_list::summarise(&lists);
        let versions = summaries.iter().map(|(name, summary)| (*name, summary.version)).collect();
        let sources = summaries.iter().map(|(name, summary)| (*name, summary.source)).collect();
        for (file, values) in [(VERSION_LISTING_FILE, versions), (SOURCE_LISTING_FILE, sources)] {
            files::write_atomically(&self.path(file), listing::format(&values).as_bytes())?;
        }
        Ok(())
    }

    /// Returns the indexes that the file `current` names, unless they are incomplete, too old, or were
    /// downloaded with other settings. Under `--offline`, their age and their mirrors do not matter.
    fn usable_current(&self, kind: ListKind) -> Result<Option<Vec<Index>>> {
        let path = self.path(CURRENT_FILE);
        let is_recent = self.context.settings.offline || is_younger_than(&path, MAX_AGE);
        if is_recent { self.last_current(kind) } else { Ok(None) }
    }

    /// Like [`Self::usable_current`], whatever the age of the indexes.
    fn last_current(&self, kind: ListKind) -> Result<Option<Vec<Index>>> {
        let Some(current) = read_json::<Current>(&self.path(CURRENT_FILE))? else {
            return Ok(None);
        };
        let is_usable = current.indexes.iter().all(|index| self.has_lists(index, kind))
            && current.keyring == self.own_keyring_hash()?
            && (self.context.settings.offline || current.mirrors == self.mirrors.fingerprint()?);
        Ok(is_usable.then_some(current.indexes))
    }

    fn has_lists(&self, index: &Index, kind: ListKind) -> bool {
        [ListKind::Binary, kind].iter().all(|kind| self.list_path(&index.id, *kind).exists())
    }

    /// Returns the index of `archive` from the first mirror in `group` that works. Adds the errors of the
    /// mirrors before that one to `failures`.
    fn first_index(
        &self,
        group: &MirrorGroup,
        archive: Archive,
        kind: ListKind,
        failures: &mut Failures,
    ) -> Result<Option<Index>> {
        if group.is_snapshot_service {
            self.mirrors.note_snapshot_service(SnapshotUse::NoWorkingMirror)?;
        }
        for mirror in if archive == Archive::Main { &group.main } else { &group.security } {
            match self.current_index_of(mirror, archive, kind) {
                Ok(index) => return Ok(Some(index)),
                Err(error) => failures.add(error)?,
            }
        }
        Ok(None)
    }

    fn current_index_of(&self, mirror: &Mirror, archive: Archive, kind: ListKind) -> Result<Index> {
        let location = ReleaseLocation::new(&self.context.store, mirror, &archive.suite());
        let release = location.download_release()?;
        // The main archive's index has no expiry date, so only this check keeps a mirror from replacing the
        // cached index with an older one.
        if archive == Archive::Main
            && let Some(known) = self.last_current(kind)?.into_iter().flatten().next()
            && release_date(&release)? < known.date.date
        {
            return Ok(Index { mirror: mirror.to_string(), ..known });
        }
        self.add_index(release, archive, kind, Age::Current)
    }

    /// Returns the first index on `mirrors` that is no older than `wanted`, or else the last that exists.
    fn first_index_since(
        &self,
        wanted: IndexDate,
        mirrors: &[Mirror],
        kind: ListKind,
    ) -> Result<Index> {
        let mut best = Err(Error::host("the snapshot service was not asked"));
        for mirror in mirrors {
            let location =
                ReleaseLocation::new(&self.context.store, mirror, &wanted.archive.suite());
            match location.download_release() {
                Ok(release) if release_date(&release)? >= wanted.date => {
                    return self.add_index(release, wanted.archive, kind, Age::Earlier);
                }
                Ok(older) => best = Ok(older),
                Err(error) if error.kind == ErrorKind::NotFound => best = best.or(Err(error)),
                Err(error) => return Err(error),
            }
        }
        self.add_index(best?, wanted.archive, kind, Age::Earlier)
    }

    /// Verifies `release`, and adds it to the cache with its list of binary packages and its list of `kind`.
    fn add_index(
        &self,
        mut release: Release<'_>,
        archive: Archive,
        kind: ListKind,
        age: Age,
    ) -> Result<Index> {
        let id = blake3::hash(&release.file).to_string();
        let directory = self.path("indexes").join(&id);
        let scratch = self.context.store.scratch()?;
        // A list that is needed in order to find the keys waits here until the release has been verified.
        let unverified_list = scratch.join("Packages");
        // Each new index of the main archive renews Debian's keyring, in which keys may have been revoked.
        let renews_keyring = archive == Archive::Main && age == Age::Current && !directory.exists();
        if let Some(keyring) = keys::read_own_keyring(self.context)? {
            keys::verify_with_own_keyring(&mut release, &keyring)?;
        } else if !renews_keyring
            && let Some(keyring) = files::read_optional(&self.path(KEYRING_FILE))?
        {
            keys::verify_with_debian_keys(&mut release, &keyring)?;
        } else {
            release.download_list(ListKind::Binary.path_in_release(), &unverified_list)?;
            let list = PackageList::read(
                &unverified_list,
                IndexDate { archive, date: release_date(&release)? },
            )?;
            let keyring = keys::download_keyring(release.location(), &list, scratch.path())?;
            keys::verify_with_debian_keys(&mut release, &keyring)?;
            files::create_directory(&cache_directory(&self.context.store))?;
            files::write_atomically(&self.path(KEYRING_FILE), &keyring)?;
        }
        // Debian signs all its releases with the same keys, so a mirror could pass off another release.
        let suite = archive.suite();
        if !["Suite", "Codename"].iter().any(|name| release.field(name) == Some(&suite)) {
            let actual = release.field("Codename").unwrap_or("another release");
            let error =
                Error::host(format!("its release file is for {actual}, and not for {suite}"));
            return Err(release.location().describe(error));
        }
        release.check_expiry()?;

        let date = IndexDate { archive, date: release_date(&release)? };

        files::create_directory(&directory)?;
        if unverified_list.exists() {
            let path = self.list_path(&id, ListKind::Binary);
            fs::rename(&unverified_list, &path).path_context("create", &path)?;
        }
        for kind in [ListKind::Binary, kind] {
            let path = self.list_path(&id, kind);
            if !path.exists() {
                release.download_list(kind.path_in_release(), &path)?;
            }
        }
        files::write_atomically(&directory.join(RELEASE_FILE), &release.file)?;
        Ok(Index { date, mirror: release.location().mirror.to_string(), id })
    }

    fn own_keyring_hash(&self) -> Result<Option<String>> {
        Ok(keys::read_own_keyring(self.context)?.map(|keyring| blake3::hash(&keyring).to_string()))
    }

    fn download_error(&self, kind: ListKind, failures: Failures) -> Error {
        let is_signature_error = failures.any(ErrorKind::Signature);
        let hint = if is_signature_error {
            keys::signature_hint(self.context).to_owned()
        } else {
            failures.network_hint()
        };
        let error = failures.into_error(&format!("cannot get {}", kind.description())).hint(hint);
        if is_signature_error { error.with_kind(ErrorKind::Signature) } else { error }
    }

    fn remove_old_indexes(&self, current: &[Index]) -> Result<()> {
        let directory = self.path("indexes");
        for entry in fs::read_dir(&directory).path_context("list", &directory)?.flatten() {
            let is_current = current.iter().any(|index| entry.file_name() == *index.id);
            if !is_current && !is_younger_than(&entry.path().join(RELEASE_FILE), RETENTION) {
                files::remove(&entry.path())?;
            }
        }
        Ok(())
    }

    fn list_path(&self, id: &str, kind: ListKind) -> PathBuf {
        let file_name = if kind == ListKind::Binary { "Packages" } else { "Sources" };
        self.path("indexes").join(id).join(file_name)
    }

    fn path(&self, name: &str) -> PathBuf {
        cache_directory(&self.context.store).join(name)
    }
}

impl ListKind {
    fn description(self) -> &'static str {
        match self {
            Self::Binary => "Debian's list of packages",
            Self::Source => "Debian's list of source packages",
        }
    }

    fn path_in_release(self) -> &'static str {
        match self {
            Self::Binary => "main/binary-amd64/Packages",
            Self::Source => "main/source/Sources",
        }
    }
}

fn release_date(release: &Release<'_>) -> Result<Timestamp> {
    let date = release.field("Date").and_then(Timestamp::from_release_field);
    date.ok_or_else(|| {
        release.location().describe(Error::host("its release file has no valid Date"))
    })
}

/// A missing or damaged file gives `None`.
fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    Ok(files::read_optional(path)?.and_then(|json| serde_json::from_slice(&json).ok()))
}

fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    files::write_atomically(path, &serde_json::to_vec(value).expect("it is plain data"))
}

fn is_younger_than(path: &Path, max_age: Duration) -> bool {
    let modified = path.metadata().and_then(|metadata| metadata.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < max_age))
}
