//! A store root on disk: opening it, and asking what it holds. See docs/formats.md for its layout.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use rusqlite::ErrorCode;

use crate::database::Database;
use crate::scratch::Area;
use crate::{
    Context, Derivation, Digest, Error, ObjectInfo, Outputs, Result, STORE_DIR, Scratch, StorePath,
    Tree, files, record,
};

const FORMAT: u32 = 1;

pub(crate) const OBJECTS: &str = "store";
pub(crate) const BLOBS: &str = "blobs";
pub(crate) const RECORDS: &str = "records";
const REALISATIONS: &str = "realisations";
const FOLDERS: [&str; 9] =
    [OBJECTS, BLOBS, RECORDS, REALISATIONS, "cache", "links", "locks", "logs", "tmp"];
const DATABASE: &str = "index.sqlite";

/// Any number of threads and processes may use one root at once.
pub struct Store {
    root: PathBuf,
    database: Mutex<Database>,
    area: Area,
}

impl Store {
    /// Opens the root, creating it if need be.
    pub fn open(root: &Path) -> Result<Self> {
        files::create_folder(root)
            .map_err(|e| e.hint("set STORE_ROOT to a folder you can write"))?;
        let root = root.canonicalize().at("open", root)?;
        let guard = File::open(&root).at("open", &root)?;
        guard.lock().at("lock", &root)?;
        check_format(&root)?;
        FOLDERS.iter().try_for_each(|folder| files::create_folder(&root.join(folder)))?;
        let database = Mutex::new(open_database(&root)?);
        Ok(Self { area: Area::claim(&root.join("tmp"), guard)?, root, database })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Where an object lies on the host.
    pub fn real_path(&self, path: &StorePath) -> PathBuf {
        self.root.join(OBJECTS).join(path.to_basename())
    }

    /// Splits a logical or real path into its object and the rest. Links are not followed.
    pub fn split_path<'a>(&self, path: &'a Path) -> Option<(StorePath, &'a Path)> {
        let inside = path.strip_prefix(STORE_DIR).or(path.strip_prefix(self.root.join(OBJECTS)));
        let mut parts = inside.ok()?.iter();
        let object = StorePath::from_basename(parts.next()?.as_bytes()).ok()?;
        Some((object, parts.as_path()))
    }

    /// The file that holds these contents. Every file of an object has one, unless it is empty.
    pub fn blob_path(&self, digest: &Digest, executable: bool) -> PathBuf {
        self.root.join(BLOBS).join(format!("{digest}{}", if executable { "x" } else { "" }))
    }

    /// A place for something that can be made again, and may be deleted while nothing runs.
    pub fn cache_path(&self, name: &str) -> PathBuf {
        self.root.join("cache").join(name)
    }

    pub fn log_path(&self, derivation: &StorePath) -> PathBuf {
        self.root.join("logs").join(derivation.to_basename())
    }

    /// Waits until no other thread or process holds the lock of this name.
    pub fn lock(&self, name: &str) -> Result<File> {
        files::lock(&self.root.join("locks").join(name))
    }

    pub fn scratch(&self) -> Result<Scratch> {
        self.area.scratch()
    }

    /// The folder that holds all of this process's [`Scratch`] folders.
    pub fn scratch_area(&self) -> &Path {
        self.area.path()
    }

    pub fn contains(&self, path: &StorePath) -> Result<bool> {
        Ok(self.query(|db| db.contains(path))? || self.adopt(path)?.is_some())
    }

    pub fn info(&self, path: &StorePath) -> Result<ObjectInfo> {
        match self.query(|db| db.info(path))? {
            Some(info) => Ok(info),
            None => self.adopt(path)?.ok_or_else(|| missing(path)),
        }
    }

    pub fn tree(&self, path: &StorePath) -> Result<Tree> {
        Ok(self.record(path)?.ok_or_else(|| missing(path))?.1)
    }

    /// Every object, in the order of their names.
    pub fn paths(&self) -> Result<Vec<StorePath>> {
        self.query(|db| db.paths())
    }

    /// These objects and all that they refer to, however indirectly.
    pub fn closure<'a>(
        &self,
        paths: impl IntoIterator<Item = &'a StorePath>,
    ) -> Result<BTreeSet<StorePath>> {
        let mut pending: Vec<_> = paths.into_iter().cloned().collect();
        let mut closure = BTreeSet::new();
        while let Some(path) = pending.pop() {
            if !closure.contains(&path) {
                pending.extend(self.info(&path)?.references);
                closure.insert(path);
            }
        }
        Ok(closure)
    }

    pub fn read_derivation(&self, path: &StorePath) -> Result<Derivation> {
        if !self.contains(path)? {
            return Err(missing(path));
        }
        let real = self.real_path(path);
        Derivation::from_aterm(path, &fs::read(&real).at("read", &real)?)
    }

    /// What a resolved derivation gave, if all of that is still here.
    pub fn realisation(&self, derivation: &StorePath) -> Result<Option<Outputs>> {
        let mut outputs = self.query(|db| db.realisation(derivation))?;
        if outputs.is_empty() {
            outputs = read_realisation(&self.root, derivation).unwrap_or_default();
        }
        for path in outputs.values() {
            if !self.contains(path)? {
                return Ok(None);
            }
        }
        Ok((!outputs.is_empty()).then_some(outputs))
    }

    /// Remembers what a resolved derivation gave, in the place of any earlier answer.
    pub fn add_realisation(&self, derivation: &StorePath, outputs: &Outputs) -> Result<()> {
        let text = serde_json::to_vec(outputs).expect("outputs are plain data");
        files::write_atomically(&realisation_path(&self.root, derivation), &text)?;
        self.query(|db| db.add_realisation(derivation, outputs))
    }

    /// Forgets what a resolved derivation gave. The objects stay.
    pub fn remove_realisation(&self, derivation: &StorePath) -> Result<()> {
        files::remove(&realisation_path(&self.root, derivation))?;
        self.query(|db| db.remove_realisation(derivation))
    }

    /// Makes `link` lead to an object, and notes it, so that the object is known to be in use.
    /// Nothing but a link is replaced.
    pub fn link(&self, link: &Path, path: &StorePath) -> Result<()> {
        let link = std::path::absolute(link).at("create", link)?.components().collect::<PathBuf>();
        Self::check_link(&link)?;
        let note =
            self.root.join("links").join(blake3::hash(link.as_os_str().as_bytes()).to_string());
        files::replace_link(&note, &link)?;
        files::replace_link(&link, &self.real_path(path))
    }

    /// Fails if [`Self::link`] would not put a link here.
    pub fn check_link(link: &Path) -> Result<()> {
        let problem = match link.symlink_metadata() {
            Ok(metadata) if !metadata.is_symlink() => "exists, and is not a link",
            Err(_) if !link.with_file_name(".").is_dir() => "is in a folder that does not exist",
            _ => return Ok(()),
        };
        Err(Error::input(format!("{} {problem}", link.display()))
            .hint("choose another name with -o"))
    }

    pub(crate) fn record_path(&self, path: &StorePath) -> PathBuf {
        self.root.join(RECORDS).join(path.to_basename())
    }

    pub(crate) fn query<T>(
        &self,
        ask: impl FnOnce(&mut Database) -> rusqlite::Result<T>,
    ) -> Result<T> {
        let mut database = self.database.lock().unwrap_or_else(PoisonError::into_inner);
        ask(&mut database).map_err(|error| database_error(&self.root, &error))
    }

    fn record(&self, path: &StorePath) -> Result<Option<(ObjectInfo, Tree)>> {
        let file = self.record_path(path);
        let damaged = || {
            Error::host(format!("the record {} is damaged", file.display()))
                .hint(format!("delete it and {DATABASE}; the object will be made again"))
        };
        let bytes = files::read_optional(&file)?;
        bytes.map(|bytes| record::decode(&bytes).ok_or_else(damaged)).transpose()
    }

    /// Indexes an object whose registration was cut short after its record was written.
    fn adopt(&self, path: &StorePath) -> Result<Option<ObjectInfo>> {
        let Some((info, _)) = self.record(path)? else { return Ok(None) };
        self.query(|db| db.add_objects([&info]))?;
        Ok(Some(info))
    }
}

fn missing(path: &StorePath) -> Error {
    Error::input(format!("{path} is not in the store"))
}

fn check_format(root: &Path) -> Result<()> {
    let file = root.join("format");
    let Some(text) = files::read_optional(&file)? else {
        // `tmp` is swept, so a folder that is in use for something else must not become a root.
        let is_leftover =
            |name: &OsStr| name == "lost+found" || name.as_bytes().starts_with(b".tmp");
        let mut entries = fs::read_dir(root).at("read", root)?.flatten();
        if entries.any(|entry| !is_leftover(&entry.file_name())) {
            return Err(Error::input(format!("{} is not a store, nor empty", root.display()))
                .hint("set STORE_ROOT to a new or empty folder"));
        }
        return files::write_atomically(&file, format!("{FORMAT}\n").as_bytes());
    };
    match String::from_utf8_lossy(&text).trim() {
        found if found == FORMAT.to_string() => Ok(()),
        found => Err(Error::host(format!(
            "the store at {} has format '{found}', and this release reads format {FORMAT}",
            root.display()
        ))
        .hint("upgrade store, or set STORE_ROOT to another folder")),
    }
}

/// Opens the index, and makes it again from the records if it is missing or unreadable.
fn open_database(root: &Path) -> Result<Database> {
    let file = root.join(DATABASE);
    let unreadable = [ErrorCode::NotADatabase, ErrorCode::DatabaseCorrupt].map(Some);
    let opened = match Database::open(&file) {
        Err(error) if unreadable.contains(&error.sqlite_error_code()) => {
            for suffix in ["", "-wal", "-shm"] {
                files::remove(&root.join(format!("{DATABASE}{suffix}")))?;
            }
            Database::open(&file)
        }
        opened => opened,
    };
    let (mut database, filled) = opened.map_err(|error| database_error(root, &error))?;
    if !filled {
        let list = |folder| fs::read_dir(root.join(folder)).at("read", &root.join(folder));
        let objects = (list(RECORDS)?.flatten())
            .filter_map(|entry| Some(record::decode(&fs::read(entry.path()).ok()?)?.0));
        let realisations = list(REALISATIONS)?.flatten().filter_map(|entry| {
            let derivation = StorePath::from_basename(entry.file_name().as_bytes()).ok()?;
            read_realisation(root, &derivation).map(|outputs| (derivation, outputs))
        });
        database.fill(objects, realisations).map_err(|error| database_error(root, &error))?;
    }
    Ok(database)
}

fn database_error(root: &Path, error: &rusqlite::Error) -> Error {
    Error::host(format!("cannot use {}: {error}", root.join(DATABASE).display()))
        .hint("if it is damaged, delete it: the next command makes it again")
}

fn realisation_path(root: &Path, derivation: &StorePath) -> PathBuf {
    root.join(REALISATIONS).join(derivation.to_basename())
}

fn read_realisation(root: &Path, derivation: &StorePath) -> Option<Outputs> {
    let text = fs::read(realisation_path(root, derivation)).ok()?;
    let outputs: BTreeMap<String, record::BaseName> = serde_json::from_slice(&text).ok()?;
    Some(outputs.into_iter().map(|(output, name)| (output, name.0)).collect())
}
