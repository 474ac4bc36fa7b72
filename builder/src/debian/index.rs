//! The cached copy of the mirror's package lists.

use std::path::{Path, PathBuf};
use std::time::Duration;

use store_core::{Error, Result, files};

use super::apt::{self, Apt};
use super::mirrors::{HINT, Mirror};
use super::{Debian, RELEASE};

/// Debian drops a version soon after the next, so nothing new is pinned from older lists than this.
const LIFETIME: Duration = Duration::from_secs(6 * 3600);
const LISTINGS: [&str; 2] = ["listing", "source-names"];

pub(crate) struct Index<'a> {
    debian: &'a Debian,
    folder: PathBuf,
    /// It has the lists of source packages instead.
    is_of_sources: bool,
}

impl<'a> Index<'a> {
    pub(crate) fn new(debian: &'a Debian) -> Self {
        let folder = debian.store.cache_path(&format!("apt-{RELEASE}"));
        Self { debian, folder, is_of_sources: false }
    }

    pub(crate) fn of_sources(debian: &'a Debian) -> Self {
        let folder = debian.store.cache_path(&format!("apt-{RELEASE}-sources"));
        Self { debian, folder, is_of_sources: true }
    }

    /// A line of name and version for each package, of whatever age.
    pub(crate) fn listing(&self) -> Result<String> {
        self.read(LISTINGS[0])
    }

    /// Likewise, of name and source package.
    pub(crate) fn source_names(&self) -> Result<String> {
        self.read(LISTINGS[1])
    }

    fn read(&self, name: &str) -> Result<String> {
        let file = self.folder.join(name);
        if !file.exists() {
            let _apt = self.debian.store.lock("apt")?;
            let apt = self.open(false)?;
            (!file.exists()).then(|| self.write_listings(&apt)).transpose()?;
        }
        text_or_empty(&file)
    }

    /// An apt that has the lists. The caller holds the store's lock `apt`.
    pub(crate) fn open(&self, refresh: bool) -> Result<Apt> {
        let Debian { store, settings, progress, mirrors, .. } = self.debian;
        apt::version()?;
        let apt = Apt::new(store, &self.folder)?;
        let keyring = apt::read_keyring(&settings.keyring)?;
        // It has a line for each mirror that the lists came from, and is there only if they did.
        let stamp = self.folder.join("stamp");
        let mark = |mirror: &Mirror| {
            blake3::Hasher::new()
                .update(mirror.url.as_bytes())
                .update(&keyring)
                .finalize()
                .to_string()
        };
        let marks = text_or_empty(&stamp)?;
        let all = mirrors.all()?;
        let used: Vec<_> = all.iter().filter(|mirror| marks.contains(&mark(mirror))).collect();
        let age = stamp.metadata().and_then(|m| m.modified()).ok().and_then(|t| t.elapsed().ok());
        let fresh = settings.offline || age.is_some_and(|age| age < LIFETIME);
        let has = |list: &[&Mirror], security| list.iter().any(|m| m.security == security);
        let kinds =
            [false, true].into_iter().filter(|&kind| all.iter().any(|m| m.security == kind));
        let complete = used.len() == marks.lines().count() && kinds.clone().all(|k| has(&used, k));
        if !refresh && fresh && complete {
            return apt.use_mirrors(&used, self.is_of_sources).map(|()| apt);
        }

        let list = if self.is_of_sources { "source packages" } else { "packages" };
        self.debian.check_online(&format!("Debian's list of {list}"))?;
        progress.note(&format!("downloading Debian's list of {list}"));
        files::remove(&stamp)?;
        let mut used = Vec::new();
        for security in kinds {
            let candidates = all.iter().filter(|mirror| mirror.security == security);
            used.push(first_that_works(candidates, |mirror| {
                apt.use_mirrors(&[used.as_slice(), &[mirror]].concat(), self.is_of_sources)?;
                apt.update(&keyring)
            })?);
        }
        if !self.is_of_sources {
            self.write_listings(&apt)?;
        }
        let marks: String = used.iter().map(|mirror| mark(mirror) + "\n").collect();
        files::write_atomically(&stamp, marks.as_bytes()).map(|()| apt)
    }

    fn write_listings(&self, apt: &Apt) -> Result<()> {
        let mut all = LISTINGS.iter().zip(apt.listings()?);
        all.try_for_each(|(name, it)| {
            files::write_atomically(&self.folder.join(name), it.as_bytes())
        })
    }
}

fn text_or_empty(file: &Path) -> Result<String> {
    Ok(String::from_utf8(files::read_optional(file)?.unwrap_or_default()).unwrap_or_default())
}

fn first_that_works<'m>(
    mirrors: impl Iterator<Item = &'m Mirror>,
    mut update: impl FnMut(&'m Mirror) -> Result<()>,
) -> Result<&'m Mirror> {
    let mut problems = String::new();
    for mirror in mirrors {
        match update(mirror) {
            Ok(()) => return Ok(mirror),
            Err(error) => problems += &mirror.redact(&format!("\n  {}", error.message)),
        }
        mirror.count_failure();
    }
    let keys = "the keyring must have Debian 13's archive keys: update debian-archive-keyring, or \
                set STORE_KEYRING to a newer copy";
    let hint = if apt::lacks_key(&problems) { keys } else { HINT };
    Err(Error::host(format!("cannot get Debian's list of packages:{problems}")).hint(hint))
}
