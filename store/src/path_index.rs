//! Finds a store path from its hash part alone, which is all that a request for `HASH.narinfo` has.
//!
//! The store has one metadata file, a *record*, for each object, named `records/HASH-NAME`. Listing
//! a large `records/` directory for every request would be too slow. So the names of the records
//! are listed once and kept in memory, and inotify reports the changes that any process makes
//! afterwards. The kernel queues an event before the rename or unlink returns, so a lookup that
//! first reads the queue never misses a registered object.

use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::ops::Bound;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use crate::{StorePath, files};

/// The names of a store's records. It does no work until the first lookup.
pub(crate) struct PathIndex {
    records_directory: PathBuf,
    names: BTreeSet<String>,
    /// Reports the changes since `names` was listed. While it is `None`, as when the user's limit
    /// on inotify instances is reached, each lookup lists the directory again.
    inotify: Option<OwnedFd>,
}

impl PathIndex {
    pub(crate) fn new(records_directory: PathBuf) -> Self {
        Self { records_directory, names: BTreeSet::new(), inotify: None }
    }

    /// Returns the path that has a record and the given hash part, in Nix's base 32.
    pub(crate) fn find(&mut self, hash_part: &str) -> Option<StorePath> {
        if !self.apply_events() {
            self.reload();
        }
        let prefix = format!("{hash_part}-");
        let from_prefix = (Bound::Included(prefix.as_str()), Bound::Unbounded);
        let name = self.names.range::<str, _>(from_prefix).next()?;
        // An invalid `hash_part` such as `HASH-a` would otherwise find `HASH-a-b`.
        if name.split_once('-')?.0 != hash_part {
            return None;
        }
        StorePath::from_basename(name.as_bytes()).ok()
    }

    /// Applies the queued inotify events. Returns false if `names` may still be out of date.
    fn apply_events(&mut self) -> bool {
        let Some(inotify) = &self.inotify else { return false };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        loop {
            let event = match events.next() {
                Ok(event) => event,
                Err(error) => return error == Errno::AGAIN,
            };
            // An event without a name means that the queue overflowed, or that the watch has ended.
            let Some(name) = event.file_name() else { return false };
            let name = name.to_string_lossy();
            if event.events().intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
                self.names.insert(name.into_owned());
            } else {
                self.names.remove(name.as_ref());
            }
        }
    }

    fn reload(&mut self) {
        // The watch starts first, so that it reports any change that the listing misses.
        self.inotify = self.watch().ok();
        match files::list_directory(&self.records_directory) {
            Ok(names) => {
                self.names = names.into_iter().filter_map(|name| name.into_string().ok()).collect();
            }
            Err(_) => self.inotify = None,
        }
    }

    fn watch(&self) -> rustix::io::Result<OwnedFd> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let changes =
            WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::DELETE | WatchFlags::MOVED_FROM;
        inotify::add_watch(&inotify, &self.records_directory, changes)?;
        Ok(inotify)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::nixbase32;

    #[test]
    fn lookups_follow_changes_to_the_directory() {
        let directory = tempfile::tempdir().unwrap();
        let [old, new] = [1, 2].map(|byte| StorePath::from_parts([byte; 20], "a-b").unwrap());
        let file = |path: &StorePath| directory.path().join(path.to_basename());
        let hash_part = |path: &StorePath| nixbase32::encode(path.digest());
        fs::write(file(&old), "").unwrap();

        let mut index = PathIndex::new(directory.path().to_owned());
        assert_eq!(index.find(&hash_part(&old)), Some(old.clone()));
        assert_eq!(index.find(&format!("{}-a", hash_part(&old))), None);
        assert_eq!(index.find(&hash_part(&new)), None);

        fs::rename(file(&old), file(&new)).unwrap();
        assert_eq!(index.find(&hash_part(&old)), None);
        assert_eq!(index.find(&hash_part(&new)), Some(new));
    }
}
