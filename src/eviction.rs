//! Keeps the store within the setting `max-size`, and its disk from filling up, by *evicting* what
//! can be made again. The crate `store-core` does the work. This file decides when to ask for it,
//! says which downloads can be repeated, and tells the user what has happened.
//!
//! The disk is checked before the store is opened, and then regularly. The size of the store is
//! checked when the subcommand has finished, while everything that it has used is still
//! protected from eviction.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use store_builder::format_size;
use store_core::{
    Derivation, EvictionPolicy, EvictionReport, Evictor, Occasion, Result, Shortage, SpaceHolders,
    Store,
};

use crate::settings::GlobalSettings;
use crate::terminal;

/// How often the disk is checked while a subcommand runs.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// The name prefixes of the items in the store's `cache/` that are never evicted.
///
/// The clones of Git repositories stay, and so do the entries that map a commit, a branch or a URL to
/// the store object fetched from it. Without them, a download would need its server again. `suite/` has
/// the `store.lock` (the package versions) of the subcommand `store suite`.
const IRREPLACEABLE_CACHES: [&str; 3] = ["git-", "unpinned-sources-", "suite/"];
/// Like [`IRREPLACEABLE_CACHES`], for the package lists, which stay under `--offline`.
const PACKAGE_LIST_CACHES: [&str; 2] = ["debian-", "apt-repositories/"];

/// This is `Some` from [`open_store`] until [`finish`]. It is locked while an eviction runs.
static WATCHED_STORE: Mutex<Option<WatchedStore>> = Mutex::new(None);

struct WatchedStore {
    store: Arc<Store>,
    evictor: Evictor,
    max_size: u64,
}

/// Opens the store. Unless eviction is turned off, this first makes room if the disk is nearly full,
/// and keeps doing so until [`finish`] is called.
pub(crate) fn open_store(settings: &GlobalSettings) -> Result<Arc<Store>> {
    let Some(max_size) = settings.max_size else {
        return Ok(Arc::new(Store::open(&settings.store_directory)?));
    };
    let evictor = Evictor::new(&settings.store_directory, policy(settings, max_size));
    // Opening the store needs a little space itself.
    print_outcome(evictor.run(Occasion::Working), max_size);
    let store = Arc::new(Store::open(&settings.store_directory)?);
    *WATCHED_STORE.lock() = Some(WatchedStore { store: store.clone(), evictor, max_size });
    thread::spawn(watch_disk);
    Ok(store)
}

/// Evicts if the subcommand has left the store too large, or the disk nearly full. Call this before the
/// store is closed. `ran_out_of_space` says whether the subcommand has failed for that reason.
pub(crate) fn finish(ran_out_of_space: bool) {
    if let Some(watched) = WATCHED_STORE.lock().take() {
        watched.evict_after_work(ran_out_of_space);
    }
}

/// Like [`finish`], but keeps watching the disk. This is for a subcommand that has built all that it
/// needs, and will now run until it is stopped.
pub(crate) fn finish_building() {
    if let Some(watched) = WATCHED_STORE.lock().as_ref() {
        watched.evict_after_work(false);
    }
}

impl WatchedStore {
    fn evict_after_work(&self, ran_out_of_space: bool) {
        let occasion = Occasion::Finished { store: &self.store, ran_out_of_space };
        print_outcome(self.evictor.run(occasion), self.max_size);
    }
}

fn policy(settings: &GlobalSettings, max_size: u64) -> EvictionPolicy {
    let mut policy = EvictionPolicy {
        max_size,
        can_download_again: None,
        irreplaceable_caches: IRREPLACEABLE_CACHES.to_vec(),
    };
    if settings.offline {
        policy.irreplaceable_caches.extend(PACKAGE_LIST_CACHES);
    } else if settings.archive.is_some() && settings.keyring.is_none() {
        // `archive` is the URL of Debian's snapshot service, which keeps every published package.
        // A mirror that needs its own keyring may have packages that Debian has never published.
        policy.can_download_again = Some(is_in_debian_archive);
    }
    policy
}

fn watch_disk() {
    loop {
        thread::sleep(POLL_INTERVAL);
        let guard = WATCHED_STORE.lock();
        let Some(watched) = guard.as_ref() else { return };
        print_outcome(watched.evictor.run(Occasion::Working), watched.max_size);
    }
}

/// Returns whether a derivation downloads a file that Debian's snapshot service keeps for good.
/// Finding the file there needs the derivation's attribute `date`. Only a download from a repository
/// other than Debian's has the attribute `url`. The attribute `ownKeyring` marks a file that was pinned
/// from a mirror with keys of its own, and that Debian may never have published.
fn is_in_debian_archive(derivation: &Derivation) -> bool {
    derivation.builder == "builtin:debian-download"
        && derivation.variable("date").is_some_and(|date| !date.is_empty())
        && derivation.variable("url").is_none()
        && derivation.variable("ownKeyring").is_none()
}

/// Prints what an eviction has done. A failed eviction does not fail the subcommand.
fn print_outcome(outcome: Result<EvictionReport>, max_size: u64) {
    let report = match outcome {
        Ok(report) => report,
        Err(error) => {
            terminal::eprint(&format!("warning: cannot keep the store within max-size: {error}"));
            return;
        }
    };
    let mut evicted = Vec::new();
    for (count, noun) in [(report.removed.len(), "object"), (report.removed_caches, "cache item")] {
        if count > 0 {
            evicted.push(terminal::pluralise(count, noun));
        }
    }
    if !evicted.is_empty() {
        let reason = if report.was_too_large {
            format!("the store was larger than max-size ({})", format_size(max_size))
        } else {
            "the disk was nearly full (max-size = 0 turns this off)".to_owned()
        };
        terminal::eprint(&format!(
            "evicted {} and freed {}, because {reason}",
            evicted.join(" and "),
            format_size(report.freed)
        ));
    }
    if let Some((shortage, holders)) = report.new_shortage {
        terminal::eprint(&describe_shortage(shortage, holders, report.size, max_size));
    }
}

/// Returns the warning about a shortage that eviction cannot end. `size` is the size of the store.
fn describe_shortage(
    shortage: Shortage,
    holders: SpaceHolders,
    size: u64,
    max_size: u64,
) -> String {
    let SpaceHolders { protected, linked, in_use } = holders;
    let rest = size.saturating_sub(protected + linked + in_use);
    let mut parts = Vec::new();
    for (bytes, holder) in [
        (protected, "that you added or that might not be available again"),
        (linked, "kept by links such as result"),
        (in_use, "in use by running commands"),
        (rest, "of caches and recent work"),
    ] {
        if bytes > 0 {
            parts.push(format!("{} {holder}", format_size(bytes)));
        }
    }
    let (problem, remedy) = match shortage {
        Shortage::Size => (
            format!("the store stays larger than max-size ({})", format_size(max_size)),
            "raise max-size (STORE_MAX_SIZE)",
        ),
        Shortage::Disk { free } => (
            format!("the store's disk is nearly full ({} free)", format_size(free)),
            "free some space or move the store (STORE_ROOT)",
        ),
    };
    format!(
        "warning: {problem}; the store has {}\n\
         hint: {remedy}, or see what `store gc --dry-run` would remove; `store gc --print-roots` lists the links",
        parts.join(", ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_dated_download_from_debian_is_in_the_archive() {
        let check = |builder: &str, attributes: &[&str]| {
            let env = attributes.iter().map(|name| ((*name).into(), "value".into())).collect();
            is_in_debian_archive(&Derivation {
                builder: builder.into(),
                env,
                ..Derivation::default()
            })
        };
        assert!(check("builtin:debian-download", &["date"]));
        assert!(!check("builtin:debian-download", &[]));
        assert!(!check("builtin:debian-download", &["date", "url"]));
        assert!(!check("builtin:debian-download", &["date", "ownKeyring"]));
        assert!(!check("builtin:fetchurl", &["date"]));
    }
}
