//! Downloads objects and cached results from binary caches, so that they need not be built. A *cached
//! result* names the outputs that belong to the cache key of a build, a test or a command.
//!
//! A cache that misbehaves never fails a build. The cache causes one warning, and the caller then does the
//! work itself.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Read};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Condvar, Mutex};
use store_builder::{Progress, SubstituteOptions, SubstituteRequest, Substituter, compression};
use store_core::{
    CancellationToken, Error, HistoryKey, Outputs, Result, Store, StorePath, UnpackedNar, transfer,
};

use crate::cache::{BinaryCache, brotli_decoder};
use crate::keys::{PublicKey, signer_name};
use crate::map_in_parallel;
use crate::narinfo::{NarInfo, absolute_url};

const SUPPORTED_COMPRESSIONS: [&str; 6] = ["none", "zstd", "xz", "bzip2", "gzip", "br"];
const READ_BUFFER_SIZE: usize = 128 << 10;

/// The binary caches that a command downloads from. Clones share their state.
#[derive(Clone)]
pub struct Substituters {
    store: Arc<Store>,
    caches: Arc<[CacheState]>,
    trusted_keys: Vec<PublicKey>,
    progress: Arc<dyn Progress>,
    active_downloads: Arc<ActiveDownloads>,
}

/// A binary cache, and what this process has learnt about its health.
struct CacheState {
    cache: BinaryCache,
    /// Whether the cache's `nix-cache-info` has been checked. The lock is held during that check.
    is_checked: Mutex<bool>,
    /// A cache is disabled after its first error, and then gets no more requests.
    is_disabled: AtomicBool,
    has_warned: AtomicBool,
}

/// An object that a cache has, with a narinfo that we trust.
struct AvailableObject<'a> {
    cache: &'a CacheState,
    narinfo: NarInfo,
}

/// Why a closure was not downloaded.
enum DownloadFailure<'a> {
    /// Some object of the closure is in none of the caches, or the download was cancelled.
    Unavailable,
    /// A NAR from this cache was missing or damaged. Another cache may have a good one.
    BadNar(&'a CacheState),
}

impl Substituter for Substituters {
    fn fetch(&self, request: &SubstituteRequest, options: &SubstituteOptions<'_>) -> bool {
        match request {
            SubstituteRequest::Objects { outputs, deriver } => {
                self.fetch_outputs(outputs, deriver.as_ref(), options)
            }
            SubstituteRequest::CachedResult(key) => {
                // A cache key is revoked if its result is a VM snapshot that this host has failed to restore.
                !self.store.cache().is_revoked(key)
                    && self.caches.iter().any(|cache| self.fetch_result(cache, key, options))
            }
        }
    }

    /// Merges the test failures that other hosts have recorded under `key` into the store's own history.
    fn fetch_failures(&self, key: &HistoryKey) {
        for cache in self.caches.iter() {
            let Some(file) =
                self.query(cache, &CancellationToken::new(), |cache| cache.failure_histories(key))
            else {
                continue;
            };
            let trusted = file.merge_trusted(key, &self.trusted_keys);
            if trusted.is_empty() {
                self.warn_untrusted(cache, "a failure", file.signatures().min());
            } else {
                self.succeeded(
                    self.store
                        .cache()
                        .update_failure_history(key, |history| history.merge(&trusted)),
                );
            }
        }
    }
}

impl Substituters {
    /// The caches are queried in the given order, and there must be at least one.
    pub fn new(
        store: Arc<Store>,
        caches: Vec<BinaryCache>,
        trusted_keys: Vec<PublicKey>,
        progress: Arc<dyn Progress>,
    ) -> Self {
        let caches = caches.into_iter().map(|cache| CacheState {
            cache,
            is_checked: Mutex::new(false),
            is_disabled: AtomicBool::new(false),
            has_warned: AtomicBool::new(false),
        });
        Self {
            store,
            caches: caches.collect(),
            trusted_keys,
            progress,
            active_downloads: Arc::default(),
        }
    }

    /// Downloads the closures of `objects`. Fails at the first object whose closure is not available.
    pub fn download_closures(&self, objects: &[StorePath]) -> Result<()> {
        let options = SubstituteOptions {
            dry_run: false,
            cancellation: &CancellationToken::new(),
            on_download_start: &|| (),
        };
        let fetch = |objects: &[StorePath]| {
            let outputs =
                objects.iter().map(|object| (object.to_basename(), object.clone())).collect();
            self.fetch_outputs(&outputs, None, &options)
        };
        // One request for all objects is fastest, but downloads nothing if any object is unavailable.
        fetch(objects);
        for object in objects {
            if !self.store.contains(object)? && !fetch(std::slice::from_ref(object)) {
                return Err(Error::failure(format!(
                    "no cache has a usable copy of {object} and of everything that it refers to"
                )));
            }
        }
        Ok(())
    }

    /// Downloads the result for a cache key from one cache, and its outputs from any. Returns whether that
    /// has succeeded or, in a dry run, would succeed.
    fn fetch_result(
        &self,
        cache: &CacheState,
        key: &StorePath,
        options: &SubstituteOptions<'_>,
    ) -> bool {
        let cancellation = options.cancellation;
        let Some(signed) = self.query(cache, cancellation, |cache| cache.result(key, cancellation))
        else {
            return false;
        };
        if !signed.is_trusted(&self.trusted_keys) {
            self.warn_untrusted(cache, "a result", signed.signatures.first());
            return false;
        }
        if !self.fetch_outputs(&signed.result.outputs, None, options) {
            return false;
        }
        options.dry_run || self.succeeded(self.store.cache().add_result(key, &signed.result))
    }

    /// Downloads the closure of `outputs`. Returns whether that has succeeded or, in a dry run, would succeed.
    fn fetch_outputs(
        &self,
        outputs: &Outputs,
        deriver: Option<&StorePath>,
        options: &SubstituteOptions<'_>,
    ) -> bool {
        let mut caches: Vec<_> = self.caches.iter().collect();
        loop {
            match self.try_fetch_outputs(&caches, outputs, deriver, options) {
                Ok(()) => return true,
                Err(DownloadFailure::Unavailable) => return false,
                Err(DownloadFailure::BadNar(bad_cache)) => {
                    caches.retain(|cache| !ptr::eq(*cache, bad_cache));
                }
            }
        }
    }

    fn try_fetch_outputs<'a>(
        &self,
        caches: &[&'a CacheState],
        outputs: &Outputs,
        deriver: Option<&StorePath>,
        options: &SubstituteOptions<'_>,
    ) -> Result<(), DownloadFailure<'a>> {
        let mut objects = self
            .find_closure(caches, outputs, deriver, options.cancellation)
            .ok_or(DownloadFailure::Unavailable)?;
        if options.dry_run || objects.is_empty() {
            return Ok(());
        }
        (options.on_download_start)();
        let _reservation = self.reserve(&mut objects);
        // The largest download starts first, so that it does not run alone at the end.
        objects.sort_by_key(|object| Reverse(object.narinfo.claim.nar_size));
        let unpacked =
            map_in_parallel(&objects, |object| self.download(object, options.cancellation))?;
        // Nothing is registered until everything has arrived, so all the objects share their disk syncs.
        if self.succeeded(transfer::register_unpacked(&self.store, unpacked)) {
            Ok(())
        } else {
            Err(DownloadFailure::Unavailable)
        }
    }

    /// Looks up the objects in the closure of `outputs` that the store lacks. Returns `None` if any of them
    /// is unavailable. Also returns `None` if `deriver` is given and another derivation has built one of
    /// the outputs.
    fn find_closure<'a>(
        &self,
        caches: &[&'a CacheState],
        outputs: &Outputs,
        deriver: Option<&StorePath>,
        cancellation: &CancellationToken,
    ) -> Option<Vec<AvailableObject<'a>>> {
        let has_other_deriver = |object: &AvailableObject| {
            deriver
                .zip(object.narinfo.claim.deriver.as_ref())
                .is_some_and(|(expected, actual)| expected != actual)
        };
        let mut seen = HashSet::new();
        let mut objects = Vec::new();
        // The search is breadth-first, and looks up each level in parallel. The first level is the outputs.
        let mut level: Vec<_> = outputs.values().cloned().collect();
        while !level.is_empty() {
            level.retain(|path| seen.insert(path.clone()) && !self.is_in_store(path));
            let found = map_in_parallel(&level, |path| {
                self.find_object(caches, path, cancellation).ok_or(())
            })
            .ok()?;
            if objects.is_empty() && found.iter().any(has_other_deriver) {
                return None;
            }
            level =
                found.iter().flat_map(|object| object.narinfo.claim.references.clone()).collect();
            objects.extend(found);
        }
        Some(objects)
    }

    /// Returns the first usable narinfo for an object.
    fn find_object<'a>(
        &self,
        caches: &[&'a CacheState],
        path: &StorePath,
        cancellation: &CancellationToken,
    ) -> Option<AvailableObject<'a>> {
        for &cache in caches {
            let Some(narinfo) =
                self.query(cache, cancellation, |cache| cache.narinfo(path, cancellation))
            else {
                continue;
            };
            if !narinfo.is_trusted(&self.trusted_keys) {
                self.warn_untrusted(cache, path.name(), narinfo.signatures.first());
            } else if !SUPPORTED_COMPRESSIONS.contains(&narinfo.compression.as_str()) {
                let message = format!(
                    "{} is skipped, because its compression '{:.20}' is not supported",
                    path.name(),
                    narinfo.compression
                );
                self.warn(cache, &Error::failure(message));
            } else {
                return Some(AvailableObject { cache, narinfo });
            }
        }
        None
    }

    /// Waits until no other thread is downloading any of `objects`, and then reserves them for this thread.
    /// The objects that have reached the store meanwhile are removed from the list.
    fn reserve(&self, objects: &mut Vec<AvailableObject<'_>>) -> Reservation<'_> {
        let downloads = &*self.active_downloads;
        let mut active = downloads.paths.lock();
        while objects.iter().any(|object| active.contains(&object.narinfo.claim.path)) {
            downloads.released.wait(&mut active);
        }
        objects.retain(|object| !self.is_in_store(&object.narinfo.claim.path));
        let paths: Vec<_> =
            objects.iter().map(|object| object.narinfo.claim.path.clone()).collect();
        active.extend(paths.iter().cloned());
        Reservation { downloads, paths }
    }

    /// Downloads and unpacks one NAR, and checks it against its narinfo.
    fn download<'a>(
        &self,
        object: &AvailableObject<'a>,
        cancellation: &CancellationToken,
    ) -> Result<UnpackedNar, DownloadFailure<'a>> {
        let NarInfo { claim, url, .. } = &object.narinfo;
        let name = claim.path.name();
        let unpacked = self.query(object.cache, cancellation, |cache| {
            let Some(body) = cache.get_nar(url, cancellation)? else {
                // The NAR may have been evicted from the cache, which is no reason to disable the cache.
                self.warn(object.cache, &missing_nar_error(name, url));
                return Ok(None);
            };
            let mut body = BufReader::with_capacity(
                READ_BUFFER_SIZE,
                CancellableReader { body, cancellation },
            );
            let unpacked = decompress_nar(&object.narinfo, &mut body)
                .map_err(|cause| Error::failure(&cause).with_source(cause))
                .and_then(|nar| transfer::unpack_nar(&self.store, claim, nar));
            if cancellation.is_cancelled() {
                return Ok(None);
            }
            unpacked.map(Some).map_err(|error| error.during(name))
        });
        match unpacked {
            Some(unpacked) => Ok(unpacked),
            None if cancellation.is_cancelled() => Err(DownloadFailure::Unavailable),
            None => Err(DownloadFailure::BadNar(object.cache)),
        }
    }

    /// Makes a request to a cache unless the cache is disabled. If the request fails, disables the cache,
    /// unless `cancellation` may have caused the failure.
    fn query<T>(
        &self,
        state: &CacheState,
        cancellation: &CancellationToken,
        request: impl FnOnce(&BinaryCache) -> Result<Option<T>>,
    ) -> Option<T> {
        let mut is_checked = state.is_checked.lock();
        if !*is_checked {
            match state.cache.is_initialised(cancellation) {
                Ok(true) => {}
                Ok(false) => self.disable(state, Error::failure("nothing has been pushed to it")),
                Err(_) if cancellation.is_cancelled() => return None,
                Err(error) => self.disable(state, error),
            }
            *is_checked = true;
        }
        drop(is_checked);
        if state.is_disabled.load(Ordering::Relaxed) {
            return None;
        }
        request(&state.cache).unwrap_or_else(|error| {
            if !cancellation.is_cancelled() {
                self.disable(state, error);
            }
            None
        })
    }

    fn disable(&self, cache: &CacheState, mut error: Error) {
        cache.is_disabled.store(true, Ordering::Relaxed);
        error.message += "; going on without it";
        self.warn(cache, &error);
    }

    /// Warns that `subject` has no trusted signature. `signature` is one of the subject's untrusted
    /// signatures.
    fn warn_untrusted(&self, cache: &CacheState, subject: &str, signature: Option<&String>) {
        let hint = match signature {
            Some(signature) => format!(
                "if you trust '{:.100}', give its public key as --trusted-key",
                signer_name(signature)
            ),
            None => "`store push` signs what it sends".into(),
        };
        let message =
            format!("{subject} is passed over: it has no valid signature by a trusted key");
        self.warn(cache, &Error::failure(message).hint(hint));
    }

    /// Shows only the first warning about each cache.
    fn warn(&self, state: &CacheState, error: &Error) {
        if !state.has_warned.swap(true, Ordering::Relaxed) {
            self.progress.note(&format!("warning: the cache {}: {error}", state.cache.name()));
        }
    }

    /// Returns whether a write to the local store has succeeded. A failure gets only a warning, because the
    /// build that follows will most likely hit the same problem and report it.
    fn succeeded(&self, result: Result<()>) -> bool {
        result.inspect_err(|error| self.warn(&self.caches[0], error)).is_ok()
    }

    fn is_in_store(&self, path: &StorePath) -> bool {
        self.store.contains(path).unwrap_or(false)
    }
}

/// `url` is the narinfo's field `URL`. Only its server is quoted, because the rest may hold a secret.
fn missing_nar_error(name: &str, url: &str) -> Error {
    Error::failure(match absolute_url(url) {
        Some(url) => {
            let server = url.origin().ascii_serialization();
            format!("the NAR of {name} is missing from {server}, where its narinfo points")
        }
        None => format!("the NAR of {name} is missing"),
    })
}

/// Returns a reader of a decompressed NAR. The format is recognised from the first bytes, except for Brotli,
/// which has no magic number.
fn decompress_nar<'a>(
    narinfo: &NarInfo,
    body: &'a mut impl BufRead,
) -> io::Result<Box<dyn Read + 'a>> {
    if narinfo.compression == "br" {
        return Ok(Box::new(brotli_decoder(body)));
    }
    let suffix = compression::suffix_of(body.fill_buf()?);
    compression::decompress(suffix, body)
}

/// The objects that some thread is downloading.
#[derive(Default)]
struct ActiveDownloads {
    paths: Mutex<HashSet<StorePath>>,
    /// Notified whenever paths are removed.
    released: Condvar,
}

/// Keeps other threads from downloading some objects, until it is dropped.
struct Reservation<'a> {
    downloads: &'a ActiveDownloads,
    paths: Vec<StorePath>,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut active = self.downloads.paths.lock();
        for path in &self.paths {
            active.remove(path);
        }
        self.downloads.released.notify_all();
    }
}

/// The body of a response, which fails to read once the token is cancelled.
struct CancellableReader<'a> {
    body: Box<dyn Read>,
    cancellation: &'a CancellationToken,
}

impl Read for CancellableReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.cancellation.check().map_err(io::Error::other)?;
        self.body.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use std::slice;

    use super::*;
    use crate::test_support::{TestStore, store_path};

    fn fetch_result(substituters: &Substituters, key: &StorePath) -> bool {
        let options = SubstituteOptions {
            dry_run: false,
            cancellation: &CancellationToken::new(),
            on_download_start: &|| (),
        };
        substituters.fetch(&SubstituteRequest::CachedResult(key.clone()), &options)
    }

    #[test]
    fn a_result_and_its_closure_are_downloaded_only_with_a_trusted_signature() {
        let sender = TestStore::new();
        let library = sender.add_built("library", "code", &[], &[]);
        let app = sender.add_built("app", "", &[&library], &[]);
        let key = store_path("key");
        sender.cache().add_object(&key, &app).unwrap();
        let url = sender.new_cache_url();
        assert_eq!(sender.push(&url, slice::from_ref(&app), "sender").new_objects, 2);
        assert_eq!(sender.push(&url, slice::from_ref(&app), "sender").new_objects, 0);

        let receiver = TestStore::new();
        let distrustful = receiver.substituters(&[&url], "somebody-else");
        assert!(!fetch_result(&distrustful, &key));
        assert!(distrustful.download_closures(slice::from_ref(&app)).is_err());
        assert_eq!(receiver.messages().len(), 1);
        assert!(fetch_result(&receiver.substituters(&[&url], "sender"), &key));
        assert_eq!(receiver.cache().object(&key).unwrap(), Some(app));
        assert!(receiver.contains(&library).unwrap());
    }

    #[test]
    fn a_missing_nar_names_its_server_but_no_secret() {
        assert_eq!(missing_nar_error("a", "nar/a.nar").message, "the NAR of a is missing");
        assert_eq!(
            missing_nar_error("a", "https://me:secret@host:8443/a.nar?secret").message,
            "the NAR of a is missing from https://host:8443, where its narinfo points"
        );
    }

    #[test]
    fn a_damaged_nar_is_replaced_from_the_next_cache() {
        let sender = TestStore::new();
        let objects = [sender.add_built("app", "code", &[], &[])];
        let urls = [sender.new_cache_url(), sender.new_cache_url()];
        for url in &urls {
            sender.push(url, &objects, "sender");
        }
        let first = BinaryCache::new(&urls[0]).unwrap();
        first
            .put(
                &first.narinfo(&objects[0], &CancellationToken::new()).unwrap().unwrap().url,
                b"damaged",
            )
            .unwrap();

        let receiver = TestStore::new();
        receiver.substituters(&[&urls[0], &urls[1]], "sender").download_closures(&objects).unwrap();
        assert!(
            matches!(&receiver.messages()[..], [warning] if warning.contains("going on without it"))
        );
    }
}
