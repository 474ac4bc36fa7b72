//! The SQLite index of objects and realisations. It can be deleted: the records say the same.

use std::path::Path;
use std::time::Duration;

use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Row, TransactionBehavior, params};

use crate::{ObjectInfo, Outputs, StorePath};

const SCHEMA: &str = "
    CREATE TABLE objects (
        path TEXT PRIMARY KEY,
        digest TEXT NOT NULL,
        nar_hash TEXT NOT NULL,
        nar_size INTEGER NOT NULL,
        content_address TEXT,
        deriver TEXT,
        registered INTEGER NOT NULL
    ) WITHOUT ROWID;
    CREATE TABLE refs (
        referrer TEXT NOT NULL,
        reference TEXT NOT NULL,
        PRIMARY KEY (referrer, reference)
    ) WITHOUT ROWID;
    CREATE TABLE realisations (
        derivation TEXT NOT NULL,
        output TEXT NOT NULL,
        path TEXT NOT NULL,
        PRIMARY KEY (derivation, output)
    ) WITHOUT ROWID;
";

pub(crate) struct Database(Connection);

impl Database {
    /// Opens the index, and says whether it has been filled.
    pub(crate) fn open(path: &Path) -> rusqlite::Result<(Self, bool)> {
        let connection = Connection::open(path)?;
        connection.busy_timeout(Duration::from_secs(600))?;
        // A power cut may lose the last commits. Their records are found again when asked for.
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")?;
        let version: i64 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        Ok((Self(connection), version != 0))
    }

    /// Creates the tables and fills them, all or nothing.
    pub(crate) fn fill(
        &mut self,
        objects: impl Iterator<Item = ObjectInfo>,
        realisations: impl Iterator<Item = (StorePath, Outputs)>,
    ) -> rusqlite::Result<()> {
        self.write(|db| {
            db.execute_batch(SCHEMA)?;
            objects.into_iter().try_for_each(|info| insert_object(db, &info))?;
            for (derivation, outputs) in realisations {
                insert_realisation(db, &derivation, &outputs)?;
            }
            db.pragma_update(None, "user_version", 1)
        })
    }

    pub(crate) fn add_objects<'a>(
        &mut self,
        objects: impl IntoIterator<Item = &'a ObjectInfo>,
    ) -> rusqlite::Result<()> {
        self.write(|db| objects.into_iter().try_for_each(|info| insert_object(db, info)))
    }

    pub(crate) fn add_realisation(
        &mut self,
        derivation: &StorePath,
        outputs: &Outputs,
    ) -> rusqlite::Result<()> {
        self.write(|db| insert_realisation(db, derivation, outputs))
    }

    pub(crate) fn remove_realisation(&self, derivation: &StorePath) -> rusqlite::Result<()> {
        let statement = "DELETE FROM realisations WHERE derivation = ?";
        self.0.execute(statement, [derivation.to_basename()]).map(drop)
    }

    pub(crate) fn contains(&self, path: &StorePath) -> rusqlite::Result<bool> {
        self.0.prepare_cached("SELECT 1 FROM objects WHERE path = ?")?.exists([path.to_basename()])
    }

    pub(crate) fn info(&self, path: &StorePath) -> rusqlite::Result<Option<ObjectInfo>> {
        let mut query = self.0.prepare_cached(
            "SELECT digest, nar_hash, nar_size, content_address, deriver, registered
             FROM objects WHERE path = ?",
        )?;
        let mut references =
            self.0.prepare_cached("SELECT reference FROM refs WHERE referrer = ?")?;
        let key = [path.to_basename()];
        let info = query.query_row(key.clone(), |row| {
            let has_deriver = row.get_ref(4)?.data_type() != Type::Null;
            Ok(ObjectInfo {
                path: path.clone(),
                digest: row.get(0)?,
                nar_hash: row.get(1)?,
                nar_size: row.get::<_, i64>(2)? as u64,
                references: references
                    .query_map(key, |row| store_path(row, 0))?
                    .collect::<Result<_, _>>()?,
                content_address: row.get(3)?,
                deriver: has_deriver.then(|| store_path(row, 4)).transpose()?,
                registered: row.get::<_, i64>(5)? as u64,
            })
        });
        info.optional()
    }

    /// Empty if the derivation was not realised.
    pub(crate) fn realisation(&self, derivation: &StorePath) -> rusqlite::Result<Outputs> {
        self.0
            .prepare_cached("SELECT output, path FROM realisations WHERE derivation = ?")?
            .query_map([derivation.to_basename()], |row| Ok((row.get(0)?, store_path(row, 1)?)))?
            .collect()
    }

    pub(crate) fn paths(&self) -> rusqlite::Result<Vec<StorePath>> {
        let mut query = self.0.prepare_cached("SELECT path FROM objects ORDER BY path")?;
        query.query_map([], |row| store_path(row, 0))?.collect()
    }

    fn write(
        &mut self,
        change: impl FnOnce(&Connection) -> rusqlite::Result<()>,
    ) -> rusqlite::Result<()> {
        let transaction = self.0.transaction_with_behavior(TransactionBehavior::Immediate)?;
        change(&transaction)?;
        transaction.commit()
    }
}

fn insert_object(db: &Connection, info: &ObjectInfo) -> rusqlite::Result<()> {
    let path = info.path.to_basename();
    db.prepare_cached("INSERT OR REPLACE INTO objects VALUES (?, ?, ?, ?, ?, ?, ?)")?.execute(
        params![
            path,
            info.digest,
            info.nar_hash,
            info.nar_size as i64,
            info.content_address,
            info.deriver.as_ref().map(StorePath::to_basename),
            info.registered as i64,
        ],
    )?;
    let mut insert = db.prepare_cached("INSERT OR IGNORE INTO refs VALUES (?, ?)")?;
    let mut references = info.references.iter();
    references.try_for_each(|reference| insert.execute([&path, &reference.to_basename()]).map(drop))
}

fn insert_realisation(
    db: &Connection,
    derivation: &StorePath,
    outputs: &Outputs,
) -> rusqlite::Result<()> {
    let mut insert = db.prepare_cached("INSERT OR REPLACE INTO realisations VALUES (?, ?, ?)")?;
    outputs.iter().try_for_each(|(output, path)| {
        insert.execute([&derivation.to_basename(), output, &path.to_basename()]).map(drop)
    })
}

fn store_path(row: &Row<'_>, column: usize) -> rusqlite::Result<StorePath> {
    StorePath::from_basename(row.get_ref(column)?.as_bytes()?).map_err(|error| {
        rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.into())
    })
}
