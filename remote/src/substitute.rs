//! Gets objects and results from caches, in the place of making them.
//!
//! Nothing here fails: a cache that misbehaves costs one warning, and the caller does the work.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, BufRead, BufReader, Read};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};

use store_builder::{Errand, Progress, Substituter, Wish, compression};
use store_core::{
    Arrival, CancellationToken, Claim, Error, HistoryKey, Outputs, Result, Store, StorePath,
};

use crate::narinfo::NarInfo;
use crate::{Cache, PublicKey, held, in_parallel};

pub struct Substituters {
    store: Arc<Store>,
    sources: Vec<Source>,
    keys: Vec<PublicKey>,
    progress: Arc<dyn Progress>,
    /// The objects that some thread is fetching.
    taken: Mutex<HashSet<StorePath>>,
    released: Condvar,
}

struct Source {
    cache: Cache,
    checked: OnceLock<()>,
    is_dropped: AtomicBool,
    has_warned: AtomicBool,
}

type Offer<'a> = (&'a Source, NarInfo);

/// Objects that no other thread fetches meanwhile.
struct Reservation<'a>(&'a Substituters, Vec<StorePath>);

/// Why a wish was not met.
enum Miss<'a> {
    /// No cache has all that it takes, or it is wanted no more.
    Final,
    /// This one's archive was no good, and another's may be.
    Spoilt(&'a Source),
}

impl Substituters {
    /// The caches are asked in their order.
    pub fn new(
        store: Arc<Store>,
        caches: Vec<Cache>,
        keys: Vec<PublicKey>,
        progress: Arc<dyn Progress>,
    ) -> Self {
        let sources = caches.into_iter().map(|cache| {
            let (checked, is_dropped, has_warned) = Default::default();
            Source { cache, checked, is_dropped, has_warned }
        });
        let (sources, (taken, released)) = (sources.collect(), Default::default());
        Self { store, sources, keys, progress, taken, released }
    }

    fn outcome(&self, source: &Source, key: &StorePath, errand: &Errand<'_>) -> bool {
        let Some(signed) = self.ask(source, |cache| cache.outcome(key)) else { return false };
        if !signed.is_vouched_for(&self.keys) {
            self.distrust(source, "a result", &signed.signatures);
            return false;
        }
        let outcome = &signed.outcome;
        self.objects(&outcome.outputs, None, errand)
            && (errand.dry_run || self.attempt(self.store.add_outcome(key, outcome)).is_some())
    }

    fn objects(&self, outputs: &Outputs, deriver: Option<&StorePath>, errand: &Errand<'_>) -> bool {
        let mut sources: Vec<_> = self.sources.iter().collect();
        loop {
            match self.closure(&sources, outputs, deriver, errand) {
                Ok(()) => return true,
                Err(Miss::Final) => return false,
                Err(Miss::Spoilt(spoilt)) => sources.retain(|it| !std::ptr::eq(*it, spoilt)),
            }
        }
    }

    /// Nothing is registered until all has arrived, and that shares its syncs.
    fn closure<'a>(
        &self,
        sources: &[&'a Source],
        outputs: &Outputs,
        deriver: Option<&StorePath>,
        errand: &Errand<'_>,
    ) -> Result<(), Miss<'a>> {
        let (mut seen, mut offers) = (HashSet::new(), Vec::<Offer<'_>>::new());
        let mut wanted: Vec<_> = outputs.values().cloned().collect();
        while !wanted.is_empty() {
            wanted.retain(|path| seen.insert(path.clone()) && !self.has(path));
            let found = in_parallel(&wanted, |path| self.find(sources, path).ok_or(Miss::Final))?;
            let is_foreign =
                |it: &Claim| deriver.zip(it.deriver.as_ref()).is_some_and(|(a, b)| a != b);
            if offers.is_empty() && found.iter().any(|(_, info)| is_foreign(&info.claim)) {
                return Err(Miss::Final);
            }
            wanted = found.iter().flat_map(|(_, it)| it.claim.references.clone()).collect();
            offers.extend(found);
        }
        if errand.dry_run || offers.is_empty() {
            return Ok(());
        }
        (errand.begin)();
        let _reservation = self.reserve(&mut offers);
        // The longest must not start last.
        offers.sort_by_key(|(_, info)| std::cmp::Reverse(info.claim.nar_size));
        let arrivals = in_parallel(&offers, |offer| self.download(offer, errand))?;
        self.attempt(self.store.admit(arrivals)).ok_or(Miss::Final)
    }

    fn find<'a>(&self, sources: &[&'a Source], path: &StorePath) -> Option<Offer<'a>> {
        sources.iter().find_map(|&source| {
            let info = self.ask(source, |cache| cache.narinfo(path))?;
            if !info.is_vouched_for(&self.keys) {
                self.distrust(source, path.name(), &info.signatures);
            } else if !["none", "zstd", "xz", "bzip2", "gzip"].contains(&&*info.compression) {
                let (name, compression) = (path.name(), &info.compression);
                self.warn(
                    source,
                    Error::failure(format!(
                        "{name} is passed over: '{compression:.20}' is not supported"
                    )),
                );
            } else {
                return Some((source, info));
            }
            None
        })
    }

    /// Waits for those that other threads are fetching, and leaves out what is here by then.
    fn reserve(&self, offers: &mut Vec<Offer<'_>>) -> Reservation<'_> {
        let is_busy =
            |taken: &mut HashSet<_>| offers.iter().any(|(_, it)| taken.contains(&it.claim.path));
        let mut taken = self
            .released
            .wait_while(held(&self.taken), is_busy)
            .unwrap_or_else(PoisonError::into_inner);
        offers.retain(|(_, info)| !self.has(&info.claim.path));
        let paths: Vec<_> = offers.iter().map(|(_, info)| info.claim.path.clone()).collect();
        taken.extend(paths.iter().cloned());
        Reservation(self, paths)
    }

    fn download<'a>(
        &self,
        (source, info): &Offer<'a>,
        errand: &Errand<'_>,
    ) -> Result<Arrival, Miss<'a>> {
        let (name, is_cancelled) = (info.claim.path.name(), || errand.cancelled.is_cancelled());
        let arrival = self.ask(source, |cache| {
            let Some(body) = cache.get(&info.url)? else {
                // It may have been evicted a moment ago, which says nothing of the rest.
                self.warn(source, Error::failure(format!("the archive of {name} is missing")));
                return Ok(None);
            };
            let mut body = BufReader::with_capacity(128 << 10, Until(body, errand.cancelled));
            let start = body.fill_buf().map(compression::suffix_of);
            let archive = start.and_then(|suffix| compression::decompress(suffix, &mut body));
            match archive.map_err(Error::failure).and_then(|it| self.store.unpack(&info.claim, it))
            {
                _ if is_cancelled() => Ok(None),
                arrival => arrival.map(Some).map_err(|error| error.during(name)),
            }
        });
        arrival.ok_or(if is_cancelled() { Miss::Final } else { Miss::Spoilt(source) })
    }

    /// A cache that fails is asked no more.
    fn ask<T>(
        &self,
        source: &Source,
        request: impl FnOnce(&Cache) -> Result<Option<T>>,
    ) -> Option<T> {
        let drop = |error: Error| {
            source.is_dropped.store(true, Ordering::Relaxed);
            self.warn(
                source,
                Error { message: format!("{}; going on without it", error.message), ..error },
            );
        };
        source.checked.get_or_init(|| match source.cache.check() {
            Ok(true) => {}
            Ok(false) => drop(Error::failure("nothing has been pushed to it")),
            Err(error) => drop(error),
        });
        let is_live = !source.is_dropped.load(Ordering::Relaxed);
        is_live.then(|| request(&source.cache))?.map_err(drop).ok()?
    }

    fn distrust(&self, source: &Source, what: &str, signatures: &BTreeSet<String>) {
        let signer = signatures.first().and_then(|it| it.split(':').next());
        let hint = signer.map_or("`store push` signs what it sends".into(), |name| {
            format!("if you trust '{name:.100}', give its public key as --trusted-key")
        });
        let problem = format!("{what} is passed over: it has no valid signature by a trusted key");
        self.warn(source, Error::failure(problem).hint(hint));
    }

    fn warn(&self, source: &Source, error: Error) {
        if !source.has_warned.swap(true, Ordering::Relaxed) {
            self.progress.note(&format!("warning: the cache {}: {error}", source.cache.name()));
        }
    }

    /// For the store's own failures, which the work will most likely meet again.
    fn attempt<T>(&self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.warn(&self.sources[0], error)).ok()
    }

    fn has(&self, path: &StorePath) -> bool {
        self.store.contains(path).unwrap_or(false)
    }
}

impl Substituter for Substituters {
    fn fetch(&self, wish: &Wish, errand: &Errand<'_>) -> bool {
        match wish {
            Wish::Objects { outputs, deriver } => self.objects(outputs, deriver.as_ref(), errand),
            Wish::Outcome(key) => {
                !self.store.is_revoked(key)
                    && self.sources.iter().any(|it| self.outcome(it, key, errand))
            }
        }
    }

    fn fetch_failures(&self, key: &HistoryKey) {
        for source in &self.sources {
            let Some(file) = self.ask(source, |cache| cache.failure_histories(key)) else {
                continue;
            };
            let trusted = file.merge_trusted(key, &self.keys);
            if trusted.is_empty() {
                self.distrust(source, "a failure", &file.signatures().cloned().collect());
                continue;
            }
            self.attempt(self.store.update_failure_history(key, |history| history.merge(&trusted)));
        }
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut taken = held(&self.0.taken);
        self.1.iter().for_each(|path| _ = taken.remove(path));
        self.0.released.notify_all();
    }
}

/// A body that fails once it is wanted no more.
struct Until<'a>(Box<dyn Read>, &'a CancellationToken);

impl Read for Until<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.1.is_cancelled() {
            true => Err(io::Error::other("cancelled")),
            false => self.0.read(buffer),
        }
    }
}
