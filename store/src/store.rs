//! Opens a store directory, and looks up the objects in it.
//!
//! The methods that add objects are in `add.rs`. docs/reference/formats.md describes the layout of
//! the directory.
//!
//! An object's *record* is the file in `records/` with its metadata and its list of files. A *blob*
//! is the store's single copy of one file content, to which the files of objects are hard links.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::fmt::Display;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;

use crate::blobs::{self, BlobStore};
use crate::commit_queue::CommitQueue;
use crate::flusher::Flusher;
use crate::layout::{
    self, CACHE, LOGS, OBJECTS, OTHER_OWNER_ROOTFS_COPIES, RECORDS, ROOTFS_COPIES,
    UNPACKED_SNAPSHOTS,
};
use crate::locks::StoreLocks;
use crate::path_index::PathIndex;
use crate::process_directory::ProcessDirectory;
use crate::{
    Context, Derivation, Digest, Error, ErrorKind, HashedFiles, ObjectInfo, Result, STORE_DIR,
    ScratchDirectory, StorePath, Tree, TreeDifference, files, record,
};

/// The most symlinks that the kernel follows in one path lookup.
const MAX_SYMLINKS: usize = 40;

/// An open store. Any number of threads and processes may use one store directory at once.
///
/// Every object that a `Store` finds or adds is *pinned*: no garbage collector, in any process,
/// removes the object until the `Store` is dropped.
pub struct Store {
    directory: PathBuf,
    pub(crate) blobs: BlobStore,
    pub(crate) locks: StoreLocks,
    pub(crate) commit_queue: CommitQueue,
    pub(crate) flusher: Flusher,
    path_index: Mutex<PathIndex>,
    /// Set by
    /// [`ResultCache::stop_recording_failures`](crate::ResultCache::stop_recording_failures).
    pub(crate) failure_histories_are_frozen: AtomicBool,
    pub(crate) deferred_objects: Mutex<HashMap<StorePath, Arc<DeferredObject>>>,
    /// Temporary copies of the deferred objects whose files had to be read.
    pub(crate) deferred_copies: Mutex<HashMap<StorePath, ScratchDirectory>>,
    /// This is `None` if the store was opened with [`Self::open_unpinned`].
    process_directory: Option<ProcessDirectory>,
}

/// An object that this process treats as stored, although it has not been written to the store.
/// See [`DeferredObjects`](crate::DeferredObjects).
pub(crate) struct DeferredObject {
    pub info: ObjectInfo,
    pub contents: HashedFiles,
    /// The bytes of a text object, which has no file on disk.
    pub text: Option<Vec<u8>>,
}

impl Store {
    /// Opens the store in `directory`, and makes it inaccessible to other users. A missing or empty
    /// directory becomes a new store.
    pub fn open(directory: &Path) -> Result<Self> {
        let mut store = Self::open_directory(directory, layout::make_private)?;
        let _lock = layout::lock_store_directory(&store.directory)?;
        store.process_directory = Some(ProcessDirectory::create(&store.directory, &store.locks)?);
        Ok(store)
    }

    /// Opens the store for reading or for garbage collection. This works on a full disk.
    ///
    /// The returned `Store` cannot add objects. Its lookups do not pin objects or mark them as
    /// used.
    pub fn open_unpinned(directory: &Path) -> Result<Self> {
        Self::open_directory(directory, |directory| {
            // A store that is read-only, or belongs to another user, can still be read.
            let _ = layout::make_private(directory);
            Ok(())
        })
    }

    fn open_directory(directory: &Path, make_private: fn(&Path) -> Result<()>) -> Result<Self> {
        files::create_directory(directory)
            .map_err(|error| error.hint("set STORE_ROOT to a directory that you can write to"))?;
        let directory = directory.canonicalize().path_context("open", directory)?;
        let lock = layout::lock_store_directory(&directory)?;
        layout::check_format(&directory)?;
        layout::create_subdirectories(&directory)?;
        make_private(&directory)?;
        let abandoned = ProcessDirectory::find_abandoned(&directory)?;
        drop(lock);
        // This deletes the files of dead processes. On a full disk, that may free the space that
        // this process needs for its own directory.
        drop(abandoned);
        Ok(Self {
            blobs: BlobStore::new(&directory),
            locks: StoreLocks::new(&directory),
            commit_queue: CommitQueue::default(),
            flusher: Flusher::default(),
            path_index: Mutex::new(PathIndex::new(directory.join(RECORDS))),
            failure_histories_are_frozen: AtomicBool::new(false),
            deferred_objects: Mutex::default(),
            deferred_copies: Mutex::default(),
            process_directory: None,
            directory,
        })
    }

    /// Prepares for the process to exit while other threads are still working. Any later attempt to
    /// add an object blocks forever, and the directories from [`Self::scratch`] are removed.
    pub fn close(&self) {
        self.commit_queue.close();
        if let Some(process_directory) = &self.process_directory {
            process_directory.remove();
        }
    }

    /// Creates a temporary directory on the store's file system.
    pub fn scratch(&self) -> Result<ScratchDirectory> {
        self.process_directory().create_scratch()
    }

    /// Waits until no other thread or process holds the lock called `name`, and takes it. The lock
    /// is released when the file is dropped.
    pub fn lock(&self, name: &str) -> Result<File> {
        self.locks.lock_named(name)
    }

    /// Like [`Self::lock`], but returns `None` instead of waiting.
    pub fn try_lock(&self, name: &str) -> Result<Option<File>> {
        self.locks.try_lock_named(name)
    }

    pub(crate) fn process_directory(&self) -> &ProcessDirectory {
        self.process_directory.as_ref().expect("a store that was opened unpinned cannot be written")
    }
}

/// Looking up objects.
impl Store {
    /// Returns whether the store has an object. If it does, the object is pinned and marked as
    /// used.
    ///
    /// An object whose files were deleted by hand counts as missing, so that it is built again.
    pub fn contains(&self, path: &StorePath) -> Result<bool> {
        // One look at the disk is enough only if the pin is older than that look. Another thread may
        // pin the object at any moment, so this question has to come first.
        let needs_pin = self.process_directory.as_ref().is_some_and(|own| !own.has_pinned(path));
        if !self.is_on_disk(path)? {
            return Ok(self.is_deferred(path));
        }
        if !needs_pin {
            return Ok(true);
        }
        self.pin([path])?;
        self.mark_used(path);
        // The garbage collector may have removed the object just before it was pinned.
        self.is_on_disk(path)
    }

    /// Calls [`Self::contains`] for each path, and stops at the first one that is missing.
    pub fn contains_all<'a>(&self, paths: impl IntoIterator<Item = &'a StorePath>) -> Result<bool> {
        for path in paths {
            if !self.contains(path)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Pins all of `paths` at once, which is faster than calling [`Self::contains`] for each, and
    /// returns for each whether it is in the store. An error gives `false`.
    pub fn pin_all(&self, paths: &[StorePath]) -> Vec<bool> {
        let are_pinned = self.pin(paths).is_ok();
        paths.iter().map(|path| are_pinned && self.is_on_disk(path).unwrap_or(false)).collect()
    }

    /// Sets the time of an object's last use to now. The garbage collector removes the least
    /// recently used objects first. Returns false if the object has no record.
    pub fn mark_used(&self, path: &StorePath) -> bool {
        files::touch(&self.record_path(path))
    }

    /// Returns whether an object was added through [`DeferredObjects`](crate::DeferredObjects), and
    /// has not been written to the store.
    pub fn is_deferred(&self, path: &StorePath) -> bool {
        self.deferred_objects.lock().contains_key(path)
    }

    /// Returns an object's metadata. Fails if the store does not have the object.
    pub fn info(&self, path: &StorePath) -> Result<ObjectInfo> {
        if let Some(object) = self.deferred_object(path) {
            return Ok(object.info.clone());
        }
        self.require(path)?;
        match self.read_info(path) {
            Some(info) => Ok(info),
            // Reading the whole record tells an I/O error apart from a damaged record.
            None => Ok(self.record(path)?.0),
        }
    }

    /// Returns the metadata of the object whose path has the given hash part, without pinning it.
    /// The first call lists the whole store, so this is meant for servers.
    pub fn info_by_hash(&self, hash_part: &str) -> Option<ObjectInfo> {
        let path = self.path_index.lock().find(hash_part)?;
        self.read_info(&path).filter(|_| self.is_on_disk(&path).unwrap_or(false))
    }

    /// Returns the listing of an object's files. Fails if the store does not have the object.
    pub fn tree(&self, path: &StorePath) -> Result<Tree> {
        if let Some(object) = self.deferred_object(path) {
            return Ok(object.contents.tree.clone());
        }
        self.require(path)?;
        Ok(self.record(path)?.1)
    }

    /// Returns the path of every object that has a record, sorted by `HASH-NAME`.
    pub fn paths(&self) -> Result<Vec<StorePath>> {
        let mut names = self.list(RECORDS)?;
        names.sort_unstable();
        Ok(names.iter().filter_map(|name| layout::parse_basename(name)).collect())
    }

    /// Returns `paths` and every object that they refer to, directly or indirectly.
    pub fn closure<'a>(
        &self,
        paths: impl IntoIterator<Item = &'a StorePath>,
    ) -> Result<BTreeSet<StorePath>> {
        let mut closure: BTreeSet<_> = paths.into_iter().cloned().collect();
        let mut pending = closure.iter().map(|path| self.info(path)).collect::<Result<Vec<_>>>()?;
        while let Some(ObjectInfo { path, references, .. }) = pending.pop() {
            for reference in references {
                if closure.contains(&reference) {
                    continue;
                }
                if !self.contains(&reference)? {
                    let problem = format!("{reference}, which it needs, is missing");
                    return Err(damaged_object_error(&path, problem));
                }
                pending.push(self.info(&reference)?);
                closure.insert(reference);
            }
        }
        Ok(closure)
    }

    /// Reads and parses a `.drv` file.
    pub fn read_derivation(&self, path: &StorePath) -> Result<Derivation> {
        if let Some(object) = self.deferred_object(path)
            && let Some(text) = &object.text
        {
            return Derivation::from_aterm(path, text);
        }
        self.require(path)?;
        let file = self.real_path(path);
        let text = fs::read(&file).path_context("read", &file)?;
        let parsed = Derivation::from_aterm(path, &text);
        let hashes_to_its_path = parsed
            .as_ref()
            .is_ok_and(|derivation| derivation.path(&text).is_ok_and(|hashed| hashed == *path));
        if !hashes_to_its_path {
            // If the file was modified in the store, report that instead of a parse error.
            self.check_contents(path)?;
        }
        parsed
    }

    /// Pins `paths`, whether or not they exist yet.
    pub(crate) fn pin<'a>(&self, paths: impl IntoIterator<Item = &'a StorePath>) -> Result<()> {
        match &self.process_directory {
            Some(process_directory) => process_directory.pin(paths),
            None => Ok(()),
        }
    }

    /// Returns whether an object and its record exist at this moment. This pins nothing.
    pub(crate) fn is_on_disk(&self, path: &StorePath) -> Result<bool> {
        Ok(files::exists(&self.record_path(path))? && files::exists(&self.real_path(path))?)
    }

    pub(crate) fn has_record(&self, path: &StorePath) -> bool {
        self.record_path(path).exists()
    }

    pub(crate) fn deferred_object(&self, path: &StorePath) -> Option<Arc<DeferredObject>> {
        self.deferred_objects.lock().get(path).cloned()
    }

    /// Reads the first line of an object's record. Returns `None` if that is missing or damaged.
    pub(crate) fn read_info(&self, path: &StorePath) -> Option<ObjectInfo> {
        record::read_info(&self.record_path(path)).filter(|info| info.path == *path)
    }

    /// Reads an object's whole record. Returns `None` if the record is missing or damaged.
    pub(crate) fn try_record(&self, path: &StorePath) -> Result<Option<(ObjectInfo, Tree)>> {
        let Some(bytes) = files::read_optional(&self.record_path(path))? else { return Ok(None) };
        Ok(record::decode(&bytes).filter(|(info, _)| info.path == *path))
    }

    /// Like [`Self::try_record`], but a missing or damaged record is an error.
    pub(crate) fn record(&self, path: &StorePath) -> Result<(ObjectInfo, Tree)> {
        let record = self.try_record(path)?;
        record.ok_or_else(|| damaged_object_error(path, "its record cannot be read"))
    }

    /// Returns the references in an object's record, or none if the record is missing or damaged.
    pub(crate) fn recorded_references(&self, path: &StorePath) -> Result<BTreeSet<StorePath>> {
        Ok(self.try_record(path)?.map(|(info, _)| info.references).unwrap_or_default())
    }

    /// Hashes an object's files, and fails if they differ from its record.
    pub(crate) fn check_contents(&self, path: &StorePath) -> Result<()> {
        let (_, tree) = self.record(path)?;
        self.hash_contents(path, &tree).map_err(|problem| damaged_object_error(path, problem))?;
        Ok(())
    }

    /// Hashes an object's files. If they differ from `expected`, the error describes how.
    pub(crate) fn hash_contents(
        &self,
        path: &StorePath,
        expected: &Tree,
    ) -> Result<HashedFiles, String> {
        let location = self.real_path(path);
        if location.symlink_metadata().is_err() {
            return Err("it was deleted".into());
        }
        let contents = HashedFiles::read(&location, None).map_err(|error| error.message)?;
        if contents.tree != *expected {
            return Err(TreeDifference::summary(&expected.differences(&contents.tree)));
        }
        Ok(contents)
    }

    /// Pins an object, and fails if the store does not have it.
    fn require(&self, path: &StorePath) -> Result<()> {
        if self.contains(path)? {
            Ok(())
        } else if self.has_record(path) {
            Err(damaged_object_error(path, "it was deleted"))
        } else {
            Err(Error::input(format!("{path} is not in the store")).with_kind(ErrorKind::NotFound))
        }
    }
}

/// Translating between store paths and paths on the host.
impl Store {
    /// Returns the canonical path of the store directory.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Returns the location of an object on the host. Only builds, VMs and containers see the
    /// object under `/nix/store`.
    pub fn real_path(&self, path: &StorePath) -> PathBuf {
        self.path_in(OBJECTS, path)
    }

    /// Splits a path under `/nix/store`, or under its location on the host, into the object and the
    /// path inside the object. Symlinks are not followed.
    pub fn split_path<'a>(&self, path: &'a Path) -> Option<(StorePath, &'a Path)> {
        let objects_directory = self.directory.join(OBJECTS);
        let relative =
            path.strip_prefix(STORE_DIR).or(path.strip_prefix(objects_directory)).ok()?;
        let mut components = relative.iter();
        let object = layout::parse_basename(components.next()?)?;
        Some((object, components.as_path()))
    }

    /// Like [`Self::split_path`], but follows symlinks such as `result` until they reach the store,
    /// and returns only the object. The object need not exist.
    pub fn object_at(&self, path: &Path) -> Option<StorePath> {
        let containing_object = |path: &Path| self.split_path(path).map(|(object, _)| object);
        // Collecting the components removes a trailing slash, with which `read_link` would fail.
        let mut current: PathBuf = path.components().collect();
        for _ in 0..MAX_SYMLINKS {
            if let Some(object) = containing_object(&current) {
                return Some(object);
            }
            if let Ok(parent) = current.with_file_name(".").canonicalize()
                && let Some(name) = current.file_name()
                && let Some(object) = containing_object(&parent.join(name))
            {
                return Some(object);
            }
            let (Some(parent), Ok(target)) = (current.parent(), current.read_link()) else { break };
            current = parent.join(target);
        }
        containing_object(&path.canonicalize().ok()?)
    }

    /// Returns the location of the blob with the given contents. Every file of an object has a
    /// blob, unless the file is empty.
    pub fn blob_path(&self, digest: &Digest, executable: bool) -> PathBuf {
        self.blobs.directory().join(blobs::file_name(digest, executable))
    }

    /// Returns a location for data that can be recomputed. The data may be deleted whenever no
    /// command is running.
    pub fn cache_path(&self, name: &str) -> PathBuf {
        self.directory.join(CACHE).join(name)
    }

    /// Like [`Self::cache_path`], for a directory that is about to be used. This marks the directory
    /// as used, which merely reading its files would not, so that it is among the last to be removed.
    pub fn use_cache_directory(&self, name: &str) -> PathBuf {
        let directory = self.cache_path(name);
        files::touch(&directory);
        directory
    }

    /// Returns the location for a copy of the root file system `rootfs`. A root file system is
    /// stored as a chain of layers, but a build sandbox needs one directory in which they are
    /// merged. The copy is removed together with the object `rootfs`.
    pub fn rootfs_copy_path(&self, rootfs: &StorePath) -> PathBuf {
        self.path_in(ROOTFS_COPIES, rootfs)
    }

    /// Like [`Self::rootfs_copy_path`], for a copy whose files belong to another user.
    pub fn shifted_rootfs_copy_path(&self, rootfs: &StorePath) -> PathBuf {
        self.path_in(OTHER_OWNER_ROOTFS_COPIES, rootfs)
    }

    /// Returns the location for the uncompressed pages of a VM snapshot. They are removed together
    /// with the object `snapshot`.
    pub fn unpacked_snapshot_path(&self, snapshot: &StorePath) -> PathBuf {
        self.path_in(UNPACKED_SNAPSHOTS, snapshot)
    }

    /// Returns the location of the log of a derivation's last build.
    pub fn log_path(&self, derivation: &StorePath) -> PathBuf {
        self.path_in(LOGS, derivation)
    }

    pub(crate) fn rootfs_copy_paths(&self, rootfs: &StorePath) -> [PathBuf; 2] {
        [self.rootfs_copy_path(rootfs), self.shifted_rootfs_copy_path(rootfs)]
    }

    pub(crate) fn record_path(&self, path: &StorePath) -> PathBuf {
        self.path_in(RECORDS, path)
    }

    /// Returns `SUBDIRECTORY/HASH-NAME` in the store directory.
    pub(crate) fn path_in(&self, subdirectory: &str, path: &StorePath) -> PathBuf {
        let mut file = self.directory.join(subdirectory);
        file.push(path.to_basename());
        file
    }

    /// Returns the names in a subdirectory of the store directory, which need not exist.
    pub(crate) fn list(&self, subdirectory: &str) -> Result<Vec<OsString>> {
        files::list_directory(&self.directory.join(subdirectory))
    }
}

pub(crate) fn damaged_object_error(path: &StorePath, problem: impl Display) -> Error {
    Error::host(format!("{path} is damaged: {problem}")).hint("run `store verify --repair`")
}
