//! An SQLite index of the records, which spares reading one whole for its first line.
//!
//! It never says whether an object exists, and it may lack any row. So nothing here can fail: an
//! index that is damaged is thrown away, and one that cannot be used is done without.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OptionalExtension, TransactionBehavior};

use crate::{ObjectInfo, StorePath, files, held, locks, nixbase32};

const SHORT_LOG: u64 = 256 << 10;
pub(crate) const FILES: [&str; 3] = ["index.sqlite", "index.sqlite-wal", "index.sqlite-shm"];
const VERSION: i64 = 2;

pub(crate) struct Index {
    root: PathBuf,
    state: Mutex<State>,
}

enum State {
    Closed,
    Open(Connection),
    Useless,
}

impl Index {
    pub(crate) fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), state: Mutex::new(State::Closed) }
    }

    pub(crate) fn get(&self, path: &StorePath) -> Option<ObjectInfo> {
        let row: Option<String> = self.with(|db| {
            let mut query = db.prepare_cached("SELECT info FROM objects WHERE path = ?")?;
            query.query_row([path.to_basename()], |row| row.get(0)).optional()
        })?;
        serde_json::from_str(&row?).ok().filter(|info: &ObjectInfo| info.path == *path)
    }

    pub(crate) fn by_hash(&self, hash: &str) -> Option<ObjectInfo> {
        let row: Option<String> = self.with(|db| {
            // A full stop is the character after a hyphen.
            let text = "SELECT info FROM objects WHERE path > ?1 || '-' AND path < ?1 || '.'";
            db.prepare_cached(text)?.query_row([hash], |row| row.get(0)).optional()
        })?;
        let is_wanted = |info: &ObjectInfo| nixbase32::encode(info.path.digest()) == hash;
        serde_json::from_str(&row?).ok().filter(is_wanted)
    }

    pub(crate) fn add<'a>(&self, objects: impl IntoIterator<Item = &'a ObjectInfo>) {
        self.with(|db| {
            let change = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            for info in objects {
                let json = serde_json::to_string(info).expect("a record holds only plain data");
                let mut insert = change.prepare_cached("REPLACE INTO objects VALUES (?, ?)")?;
                insert.execute([info.path.to_basename(), json])?;
            }
            change.commit()
        });
    }

    /// No row of these is left afterwards, even on a full disk or after a power cut: it would be
    /// taken for that of the next object at its path.
    pub(crate) fn remove(&self, paths: &[StorePath]) {
        if paths.is_empty() || !self.root.join(FILES[0]).exists() {
            return;
        }
        let removed = self.with(|db| {
            db.pragma_update(None, "synchronous", "FULL")?;
            let change = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            for path in paths {
                let mut delete = change.prepare_cached("DELETE FROM objects WHERE path = ?")?;
                delete.execute([path.to_basename()])?;
            }
            change.commit()?;
            db.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA wal_checkpoint(TRUNCATE)")
        });
        if removed.is_none() {
            self.discard();
        }
    }

    /// Folds a long log into the file. A short one costs the next command less to read than the four
    /// syncs that folding it and starting another take.
    pub(crate) fn close(&self) {
        if let Ok(mut state) = self.state.try_lock() {
            let log = self.root.join(FILES[1]).metadata();
            if let (State::Open(db), true) = (&*state, log.is_ok_and(|log| log.len() < SHORT_LOG)) {
                let _ = db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true);
            }
            *state = State::Useless;
        }
    }

    /// Starts again from nothing.
    pub(crate) fn discard(&self) {
        *held(&self.state) = State::Closed;
        let _lock = locks::take(&self.root, "index");
        self.delete_files();
    }

    fn with<T>(&self, work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Option<T> {
        let mut state = held(&self.state);
        if matches!(*state, State::Closed) {
            *state = self.open().map_or(State::Useless, State::Open);
        }
        let State::Open(connection) = &mut *state else { return None };
        let error = match work(connection) {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        *state = State::Useless;
        drop(state);
        if is_damage(&error) {
            self.discard();
        }
        None
    }

    fn open(&self) -> Option<Connection> {
        let _lock = locks::take(&self.root, "index").ok()?;
        let file = self.root.join(FILES[0]);
        match connect(&file) {
            Ok(Some(connection)) => Some(connection),
            Err(error) if !is_damage(&error) => None,
            _ => {
                self.delete_files();
                connect(&file).ok()?
            }
        }
    }

    fn delete_files(&self) {
        FILES.iter().for_each(|name| drop(files::remove(&self.root.join(name))));
    }
}

/// `None` if it has another version.
fn connect(file: &Path) -> rusqlite::Result<Option<Connection>> {
    let connection = Connection::open(file)?;
    connection.busy_timeout(Duration::from_secs(60))?;
    connection.pragma_update(None, "synchronous", "NORMAL")?;
    match connection.pragma_query_value(None, "user_version", |row| row.get(0))? {
        VERSION => {}
        0 => connection.execute_batch(&format!(
            "PRAGMA auto_vacuum = FULL;
             PRAGMA journal_mode = WAL;
             BEGIN;
             CREATE TABLE objects (path TEXT PRIMARY KEY, info TEXT NOT NULL);
             PRAGMA user_version = {VERSION};
             COMMIT"
        ))?,
        _ => return Ok(None),
    }
    Ok(Some(connection))
}

/// Whether the index is at fault, and not the host.
fn is_damage(error: &rusqlite::Error) -> bool {
    use ErrorCode::{CannotOpen, DatabaseBusy, DiskFull, OutOfMemory, ReadOnly, SystemIoFailure};
    !matches!(
        error.sqlite_error_code(),
        Some(CannotOpen | DatabaseBusy | DiskFull | OutOfMemory | ReadOnly | SystemIoFailure)
    )
}
