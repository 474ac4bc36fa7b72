//! A store root on disk: opening it, and asking what it holds. See docs/reference/formats.md for its layout.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use crate::deferred::DeferredObjects;
use crate::flusher::Flusher;
use crate::index::Index;
use crate::register::Queue;
use crate::scratch::Area;
use crate::{
    Context, Derivation, Error, ObjectInfo, Result, STORE_DIR, Scratch, StorePath, Tree, files,
    record,
};

const FORMAT: u32 = 1;

pub(crate) const OBJECTS: &str = "store";
pub(crate) const BLOBS: &str = "blobs";
pub(crate) const RECORDS: &str = "records";
pub(crate) const REALISATIONS: &str = "realisations";
/// It is created when something first fails.
pub(crate) const FAILURES: &str = "failures";
pub(crate) const CACHE: &str = "cache";
pub(crate) const DERIVED: &str = "cache/roots";
pub(crate) const SHIFTED: &str = "cache/shifted-roots";
pub(crate) const IGNORED: &str = "ignored";
pub(crate) const LINKS: &str = "links";
pub(crate) const LOCKS: &str = "locks";
pub(crate) const LOGS: &str = "logs";
pub(crate) const AREAS: &str = "tmp";
pub(crate) const FOLDERS: [&str; 9] =
    [OBJECTS, BLOBS, RECORDS, REALISATIONS, CACHE, LINKS, LOCKS, LOGS, AREAS];

/// Any number of threads and processes may use one root at once.
///
/// An object that this has found or added stays, whoever collects garbage, for as long as it lives.
pub struct Store {
    root: PathBuf,
    pub(crate) index: Index,
    pub(crate) queue: Queue,
    pub(crate) flusher: Flusher,
    /// See [`Self::stop_recording_failures`].
    pub(crate) is_exiting: AtomicBool,
    pub(crate) deferred: DeferredObjects,
    /// A store that only looks has none.
    area: Option<Area>,
}

impl Store {
    /// Opens the root, creating it if need be, and closes it to other users.
    pub fn open(root: &Path) -> Result<Self> {
        Self::new(root, true)
    }

    /// Opens the root to look at it or to collect garbage, which works on a full disk. Nothing can
    /// be added, and what is looked at is neither kept nor counted as used.
    pub fn open_to_look(root: &Path) -> Result<Self> {
        Self::new(root, false)
    }

    fn new(root: &Path, with_area: bool) -> Result<Self> {
        files::create_folder(root)
            .map_err(|e| e.hint("set STORE_ROOT to a folder you can write"))?;
        let root = root.canonicalize().path_context("open", root)?;
        let guard = lock_root(&root)?;
        check_format(&root)?;
        FOLDERS.iter().try_for_each(|folder| files::create_folder(&root.join(folder)))?;
        // A store that is read-only, or another user's, can still be looked at.
        if let Err(error) = make_private(&root)
            && with_area
        {
            return Err(error);
        }
        let abandoned = Area::abandoned(&root)?;
        drop(guard);
        // On a full disk, this may be what makes room.
        drop(abandoned);
        let area = with_area.then(|| lock_root(&root).and_then(|_guard| Area::claim(&root)));
        Ok(Self {
            index: Index::new(&root),
            queue: Queue::default(),
            flusher: Flusher::default(),
            is_exiting: AtomicBool::new(false),
            deferred: DeferredObjects::default(),
            area: area.transpose()?,
            root,
        })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Where an object lies on the host.
    pub fn real_path(&self, path: &StorePath) -> PathBuf {
        self.file(OBJECTS, path)
    }

    /// Splits a logical or real path into its object and the rest. Links are not followed.
    pub fn split_path<'a>(&self, path: &'a Path) -> Option<(StorePath, &'a Path)> {
        let inside = path.strip_prefix(STORE_DIR).or(path.strip_prefix(self.root.join(OBJECTS)));
        let mut parts = inside.ok()?.iter();
        let object = object_named(parts.next()?)?;
        Some((object, parts.as_path()))
    }

    /// A place for something that can be made again, and may be deleted while nothing runs.
    pub fn cache_path(&self, name: &str) -> PathBuf {
        self.root.join(CACHE).join(name)
    }

    /// A place for a folder that is made from an object, and goes when that does.
    pub fn derived_path(&self, path: &StorePath) -> PathBuf {
        self.file(DERIVED, path)
    }

    /// The same, for a folder whose files belong to another user.
    pub fn shifted_path(&self, path: &StorePath) -> PathBuf {
        self.file(SHIFTED, path)
    }

    pub(crate) fn derived_paths(&self, path: &StorePath) -> [PathBuf; 2] {
        [self.derived_path(path), self.shifted_path(path)]
    }

    pub fn log_path(&self, derivation: &StorePath) -> PathBuf {
        self.file(LOGS, derivation)
    }

    pub fn scratch(&self) -> Result<Scratch> {
        self.area().scratch()
    }

    /// For a process that is about to end while its threads still work: lets nothing more be
    /// registered, and removes its scratch folders.
    pub fn close(&self) {
        self.queue.close();
        self.index.close();
        self.area.iter().for_each(Area::remove);
    }

    /// Keeps these from the collector while this is open, and says of each whether it is surely here.
    pub fn keep_each(&self, paths: &[StorePath]) -> Vec<bool> {
        let is_pinned = self.pin(paths).is_ok();
        paths.iter().map(|path| is_pinned && self.is_here(path).unwrap_or(false)).collect()
    }

    /// An object that was deleted by hand is not here, and so is made again when it is wanted.
    pub fn contains(&self, path: &StorePath) -> Result<bool> {
        // A collector may act between the first look and the pin, but not after that.
        if !self.is_here(path)? {
            return Ok(self.is_deferred(path));
        }
        if !self.pin([path])? {
            return Ok(true);
        }
        self.mark_used(path);
        self.is_here(path)
    }

    /// Makes it the last that a collector takes. Says whether it has a record.
    pub fn mark_used(&self, path: &StorePath) -> bool {
        files::touch(&self.record_path(path))
    }

    /// The object whose name starts with this hash. It is found only if the index has it.
    pub fn info_by_hash(&self, hash: &str) -> Option<ObjectInfo> {
        self.index.by_hash(hash).filter(|info| self.is_here(&info.path).unwrap_or(false))
    }

    /// Gives the index the objects that it has lost.
    pub fn complete_index(&self) -> Result<()> {
        let lost = self.paths()?.into_iter().filter(|path| self.index.get(path).is_none());
        let infos = lost.filter_map(|path| Some(self.read_record(&path).ok()??.0));
        self.index.add(&Vec::from_iter(infos));
        Ok(())
    }

    pub fn info(&self, path: &StorePath) -> Result<ObjectInfo> {
        if let Some(object) = self.deferred(path) {
            return Ok(object.info.clone());
        }
        self.require(path)?;
        if let Some(info) = self.index.get(path) {
            return Ok(info);
        }
        let (info, _) = self.record(path)?;
        self.index.add([&info]);
        Ok(info)
    }

    pub fn tree(&self, path: &StorePath) -> Result<Tree> {
        if let Some(object) = self.deferred(path) {
            return Ok(object.source.tree.clone());
        }
        self.require(path)?;
        Ok(self.record(path)?.1)
    }

    /// Every object, in the order of their names.
    pub fn paths(&self) -> Result<Vec<StorePath>> {
        let mut names = self.names_in(RECORDS)?;
        names.sort_unstable();
        Ok(names.iter().filter_map(|name| object_named(name)).collect())
    }

    /// These objects and all that they refer to, however indirectly.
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
                    return Err(damaged(&path, format!("{reference}, which it needs, is missing")));
                }
                pending.push(self.info(&reference)?);
                closure.insert(reference);
            }
        }
        Ok(closure)
    }

    pub fn read_derivation(&self, path: &StorePath) -> Result<Derivation> {
        if let Some(object) = self.deferred(path)
            && let Some(text) = &object.text
        {
            return Derivation::from_aterm(path, text);
        }
        self.require(path)?;
        let real = self.real_path(path);
        let text = fs::read(&real).path_context("read", &real)?;
        let derivation = Derivation::from_aterm(path, &text);
        if !derivation.as_ref().is_ok_and(|it| it.path(&text).is_ok_and(|named| named == *path)) {
            self.check_contents(path)?;
        }
        derivation
    }

    pub(crate) fn area(&self) -> &Area {
        self.area.as_ref().expect("the store was opened only to look at it")
    }

    /// Keeps objects from collectors, whether or not they exist yet. Says whether any was new.
    pub(crate) fn pin<'a>(&self, paths: impl IntoIterator<Item = &'a StorePath>) -> Result<bool> {
        self.area.as_ref().map_or(Ok(false), |area| area.pin(paths))
    }

    /// Whether an object and its record exist at this moment.
    pub(crate) fn is_here(&self, path: &StorePath) -> Result<bool> {
        Ok(files::exists(&self.record_path(path))? && files::exists(&self.real_path(path))?)
    }

    pub(crate) fn record_path(&self, path: &StorePath) -> PathBuf {
        self.file(RECORDS, path)
    }

    pub(crate) fn file(&self, folder: &str, path: &StorePath) -> PathBuf {
        let mut file = self.root.join(folder);
        file.push(path.to_basename());
        file
    }

    /// What one of the root's folders holds. It need not exist.
    pub(crate) fn names_in(&self, folder: &str) -> Result<Vec<std::ffi::OsString>> {
        let folder = self.root.join(folder);
        match fs::read_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            entries => entries
                .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect())
                .path_context("read", &folder),
        }
    }

    pub(crate) fn record(&self, path: &StorePath) -> Result<(ObjectInfo, Tree)> {
        self.read_record(path)?.ok_or_else(|| damaged(path, "its record cannot be read"))
    }

    /// `None` if it is missing or damaged.
    pub(crate) fn read_record(&self, path: &StorePath) -> Result<Option<(ObjectInfo, Tree)>> {
        let bytes = files::read_optional(&self.record_path(path))?;
        Ok(bytes.and_then(|bytes| record::decode(&bytes)).filter(|(info, _)| info.path == *path))
    }

    /// What an object's record says that it refers to: nothing, if that is missing or damaged.
    pub(crate) fn recorded_references(&self, path: &StorePath) -> Result<BTreeSet<StorePath>> {
        Ok(self.read_record(path)?.map(|(info, _)| info.references).unwrap_or_default())
    }

    fn require(&self, path: &StorePath) -> Result<()> {
        match self.contains(path)? {
            true => Ok(()),
            false if self.record_path(path).exists() => Err(damaged(path, "it was deleted")),
            false => Err(Error::input(format!("{path} is not in the store"))),
        }
    }
}

pub(crate) fn object_named(name: &OsStr) -> Option<StorePath> {
    StorePath::from_basename(name.as_bytes()).ok()
}

pub(crate) fn damaged(path: &StorePath, problem: impl std::fmt::Display) -> Error {
    Error::host(format!("{path} is damaged: {problem}")).hint("run `store verify --repair`")
}

/// While this is held, no process opens the root.
pub(crate) fn lock_root(root: &Path) -> Result<File> {
    let guard = File::open(root).path_context("open", root)?;
    guard.lock().path_context("lock", root)?;
    Ok(guard)
}

/// Keeps other users out of the store. Objects have Nix's modes, which let everybody read them,
/// although they include copies of private files and guests' RAM.
///
/// This runs on every opening, since an older release or an unpacked archive leaves the root open.
fn make_private(root: &Path) -> Result<()> {
    if restrict_to_owner(root)? {
        return Ok(());
    }
    // The root is another user's folder that we may write to, such as a container's volume.
    for folder in FOLDERS {
        if !restrict_to_owner(&root.join(folder))? {
            let problem = format!("the store at {} belongs to another user", root.display());
            return Err(Error::host(problem)
                .hint("run as that user, take it over with `chown -R`, or set STORE_ROOT"));
        }
    }
    Ok(())
}

/// Returns false, and changes nothing, if `folder` is another user's. Even root must leave such a
/// folder open: a sandbox's user namespace has no privileges over the files of unmapped users.
fn restrict_to_owner(folder: &Path) -> Result<bool> {
    let metadata = folder.metadata().path_context("read", folder)?;
    if metadata.uid() != rustix::process::geteuid().as_raw() {
        return Ok(false);
    }
    if metadata.mode() & 0o077 != 0 {
        files::set_mode(folder, metadata.mode() & 0o7700)?;
    }
    Ok(true)
}

fn check_format(root: &Path) -> Result<()> {
    let file = root.join("format");
    let lost = || {
        Error::host(format!("the store at {} has lost its format's version", root.display())).hint(
            format!(
                "unless a newer release has used it, run `echo {FORMAT} > '{}'`",
                file.display()
            ),
        )
    };
    let Some(text) = files::read_optional(&file)? else {
        if [BLOBS, OBJECTS, RECORDS].iter().all(|folder| root.join(folder).is_dir()) {
            return Err(lost());
        }
        // `tmp` is swept, so a folder that is in use for something else must not become a root.
        let is_leftover =
            |name: &OsStr| name == "lost+found" || name.as_bytes().starts_with(b".tmp");
        let mut entries = fs::read_dir(root).path_context("read", root)?.flatten();
        if entries.any(|entry| !is_leftover(&entry.file_name())) {
            return Err(Error::input(format!("{} is not a store, nor empty", root.display()))
                .hint("set STORE_ROOT to a new or empty folder"));
        }
        files::write_atomically(&file, format!("{FORMAT}\n").as_bytes())?;
        FOLDERS.iter().try_for_each(|folder| files::create_folder(&root.join(folder)))?;
        return files::sync(root);
    };
    match String::from_utf8_lossy(&text).trim() {
        found if found == FORMAT.to_string() => Ok(()),
        found if !found.starts_with(|first: char| first.is_ascii_digit()) => Err(lost()),
        found => Err(Error::host(format!(
            "the store at {} has format '{found}', and this release reads format {FORMAT}",
            root.display()
        ))
        .hint("upgrade store, or set STORE_ROOT to another folder")),
    }
}
