//! Keeps a copy of the Debian mirror's package lists in the store's cache directory, for apt to work on.
//!
//! Beside apt's own files, the directory has two compact listings, which give the version and the source
//! package of each package without running apt. It also has a stamp file that records when and from which
//! mirrors the lists were downloaded.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use store_core::{Error, ErrorKind, Result, files};

use super::apt::{self, Apt};
use super::listing;
use super::mirrors::{MIRROR_HINT, Mirror, Mirrors};
use super::package::RELEASE;
use crate::context::SourceContext;

/// Older lists are downloaded again before a package's version is pinned in `store.lock`, because Debian
/// drops a version soon after publishing the next.
const MAX_AGE: Duration = Duration::from_secs(6 * 3600);
const VERSION_LISTING_FILE: &str = "listing";
const SOURCE_LISTING_FILE: &str = "source-names";
/// This file exists only after a complete download. It has one [`stamp_line`] for each mirror used.
const STAMP_FILE: &str = "stamp";

/// Whether an index lists binary packages or source packages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IndexKind {
    Binary,
    Source,
}

/// The cached package lists of one kind.
pub(super) struct PackageIndex<'a> {
    context: &'a SourceContext,
    mirrors: &'a Mirrors,
    kind: IndexKind,
    directory: PathBuf,
}

impl<'a> PackageIndex<'a> {
    pub(super) fn new(context: &'a SourceContext, mirrors: &'a Mirrors, kind: IndexKind) -> Self {
        let name = match kind {
            IndexKind::Binary => format!("apt-{RELEASE}"),
            IndexKind::Source => format!("apt-{RELEASE}-sources"),
        };
        Self { context, mirrors, kind, directory: context.store.cache_path(&name) }
    }

    /// Returns an apt that uses these lists, and downloads them first if they are missing or outdated.
    /// The caller holds [`SourceContext::lock_pinning`], the store-wide mutex for running apt on them.
    pub(super) fn open(&self) -> Result<Apt> {
        let (apt, keyring) = self.prepare_apt()?;
        match self.mirrors_of_usable_lists(&keyring)? {
            Some(mirrors) => apt.set_sources(&self.sources_list(&mirrors))?,
            None => self.download_lists(&apt, &keyring)?,
        }
        Ok(apt)
    }

    /// Like [`Self::open`], but always downloads the lists.
    pub(super) fn refresh(&self) -> Result<Apt> {
        let (apt, keyring) = self.prepare_apt()?;
        self.download_lists(&apt, &keyring)?;
        Ok(apt)
    }

    /// Returns the [`listing`] of each package's version, however old the lists are.
    pub(super) fn version_listing(&self) -> Result<String> {
        self.read_listing(VERSION_LISTING_FILE)
    }

    /// Returns the [`listing`] of each package's source package, however old the lists are.
    pub(super) fn source_listing(&self) -> Result<String> {
        self.read_listing(SOURCE_LISTING_FILE)
    }

    /// Returns an apt for this directory, and the contents of Debian's keyring.
    fn prepare_apt(&self) -> Result<(Apt, Vec<u8>)> {
        // This check comes first, so that a host without apt is told about apt and not about its keyring.
        apt::version()?;
        let apt = Apt::new(&self.context.store, &self.directory)?;
        Ok((apt, apt::read_keyring(&self.context.settings.keyring)?))
    }

    /// Returns the mirrors that the cached lists came from. Returns `None` if the lists are missing or
    /// too old, or were downloaded with other mirrors or keys than are configured now.
    fn mirrors_of_usable_lists(&self, keyring: &[u8]) -> Result<Option<Vec<&'a Mirror>>> {
        let stamp_path = self.directory.join(STAMP_FILE);
        let stamp = read_or_empty(&stamp_path)?;
        let configured = self.mirrors.all()?;
        let used: Vec<_> = configured
            .iter()
            .filter(|mirror| stamp.contains(&stamp_line(mirror, keyring)))
            .collect();
        let covers_all_archives = configured
            .iter()
            .all(|mirror| used.iter().any(|used| used.is_security == mirror.is_security));
        let modified = stamp_path.metadata().and_then(|metadata| metadata.modified());
        let is_recent = modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < MAX_AGE));
        let is_usable = (is_recent || self.context.settings.offline)
            && used.len() == stamp.lines().count()
            && covers_all_archives;
        Ok(is_usable.then_some(used))
    }

    /// Downloads the lists from one mirror of the main archive, and from one of the security archive if
    /// any such mirror is configured.
    fn download_lists(&self, apt: &Apt, keyring: &[u8]) -> Result<()> {
        let configured = self.mirrors.all()?;
        let description = match self.kind {
            IndexKind::Binary => "Debian's list of packages",
            IndexKind::Source => "Debian's list of source packages",
        };
        self.context.check_online(description)?;
        self.context.progress.note(&format!("downloading {description}"));
        let stamp_path = self.directory.join(STAMP_FILE);
        files::remove(&stamp_path)?;
        let mut used = Vec::new();
        for is_security in [false, true] {
            let candidates: Vec<_> =
                configured.iter().filter(|mirror| mirror.is_security == is_security).collect();
            if candidates.is_empty() {
                continue;
            }
            let mirror = first_working_mirror(&candidates, |candidate| {
                apt.set_sources(&self.sources_list(&[used.as_slice(), &[candidate]].concat()))?;
                apt.update(keyring)
            })?;
            used.push(mirror);
        }
        if self.kind == IndexKind::Binary {
            self.write_listings(apt)?;
        }
        let stamp: String = used.iter().map(|mirror| stamp_line(mirror, keyring) + "\n").collect();
        files::write_atomically(&stamp_path, stamp.as_bytes())
    }

    /// Returns the contents of a sources.list(5) for `mirrors`.
    fn sources_list(&self, mirrors: &[&Mirror]) -> String {
        let entry_type = match self.kind {
            IndexKind::Binary => "deb [target=Packages]",
            IndexKind::Source => "deb-src [target=Sources]",
        };
        let mut list = String::new();
        for mirror in mirrors {
            let suffix = if mirror.is_security { "-security" } else { "" };
            list += &format!("{entry_type} {} {RELEASE}{suffix} main\n", mirror.url);
        }
        list
    }

    fn read_listing(&self, file_name: &str) -> Result<String> {
        let file = self.directory.join(file_name);
        if !file.exists() {
            let _pinning = self.context.lock_pinning()?;
            let apt = self.open()?;
            // If `open` had to download the lists, it has written the listings too.
            if !file.exists() {
                self.write_listings(&apt)?;
            }
        }
        read_or_empty(&file)
    }

    fn write_listings(&self, apt: &Apt) -> Result<()> {
        let stanzas = apt.available_stanzas()?;
        let mut versions = BTreeMap::new();
        let mut sources = BTreeMap::new();
        for stanza in stanzas.split("\n\n") {
            let field = |prefix| stanza.lines().find_map(|line| line.strip_prefix(prefix));
            let (Some(name), Some(version)) = (field("Package: "), field("Version: ")) else {
                continue;
            };
            versions.insert(name, version);
            // The field is "NAME" or "NAME (VERSION)". It is omitted if it would repeat the package's name.
            let source = field("Source: ").and_then(|value| value.split(' ').next());
            sources.insert(name, source.unwrap_or(name));
        }
        for (file_name, values) in
            [(VERSION_LISTING_FILE, versions), (SOURCE_LISTING_FILE, sources)]
        {
            files::write_atomically(
                &self.directory.join(file_name),
                listing::format(&values).as_bytes(),
            )?;
        }
        Ok(())
    }
}

/// Identifies a mirror together with the keys that its lists were verified with.
fn stamp_line(mirror: &Mirror, keyring: &[u8]) -> String {
    blake3::Hasher::new().update(mirror.url.as_bytes()).update(keyring).finalize().to_string()
}

/// A file that is missing, or is not UTF-8, counts as empty.
fn read_or_empty(file: &Path) -> Result<String> {
    Ok(String::from_utf8(files::read_optional(file)?.unwrap_or_default()).unwrap_or_default())
}

/// Returns the first of `mirrors` for which `download` succeeds. The error lists each mirror's problem.
fn first_working_mirror<'m>(
    mirrors: &[&'m Mirror],
    mut download: impl FnMut(&'m Mirror) -> Result<()>,
) -> Result<&'m Mirror> {
    let mut problems = String::new();
    let mut hint = MIRROR_HINT;
    for mirror in mirrors {
        let Err(error) = download(mirror) else { return Ok(mirror) };
        if error.kind == ErrorKind::DiskFull {
            return Err(error);
        }
        mirror.record_failure();
        problems += &format!("\n  {}", mirror.redact(&error.message));
        if error.kind == ErrorKind::Signature {
            hint = "the keyring must have Debian 13's archive keys: update debian-archive-keyring, or \
                    set STORE_KEYRING to a newer copy";
        }
    }
    Err(Error::host(format!("cannot get Debian's list of packages:{problems}")).hint(hint))
}
