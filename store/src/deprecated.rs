//! Forwarders from the old API, until every caller has migrated.
#![allow(deprecated)]

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{
    Arrival, Built, CachedResult, Claim, Damage, DeferredObjects, Digest, FailureHistory,
    GarbageCollector, GcOptions, GcRoots, GcSummary, HistoryKey, Holder, IgnoredFiles,
    IgnoredFilesTable, Imported, Listing, Outputs, Repair, Result, Source, Store, StorePath,
    Verifier, alias_key, files, find_mentions, transfer,
};

#[deprecated(note = "use `CachedResult`")]
pub type Outcome = CachedResult;
#[deprecated(note = "use `GcOptions`")]
pub type Collection = GcOptions;
#[deprecated(note = "use `GcSummary`")]
pub type Collected = GcSummary;

#[deprecated(note = "use `alias_key`")]
pub fn shortcut_key(derivation: &StorePath, environment: &str) -> StorePath {
    alias_key(derivation, environment)
}

pub struct Trail {
    pub inputs: Vec<StorePath>,
    pub shortcuts: Vec<StorePath>,
}

#[deprecated(note = "implement `CacheEntry`, and keep a `ResultCache` or the `Store`")]
pub struct Notes {
    folder: PathBuf,
    kind: &'static str,
}

impl Notes {
    pub fn read<T: DeserializeOwned>(&self, subject: impl AsRef<[u8]>) -> Option<T> {
        let (file, key) = self.place(subject.as_ref());
        let bytes = fs::read(&file).ok()?;
        files::touch(&file);
        let (checksum, value) = bytes.split_first_chunk::<32>()?;
        if blake3::keyed_hash(&key, value) != *checksum {
            return None;
        }
        postcard::from_bytes(value).ok()
    }

    pub fn write(&self, subject: impl AsRef<[u8]>, value: &impl Serialize) {
        let (file, key) = self.place(subject.as_ref());
        let value = postcard::to_stdvec(value).expect("a note is plain data");
        let bytes = [blake3::keyed_hash(&key, &value).as_bytes(), &value[..]].concat();
        let _ = fs::remove_file(&file);
        let _ = fs::write(&file, &bytes)
            .or_else(|_| fs::create_dir_all(&self.folder).and_then(|()| fs::write(&file, &bytes)));
    }

    fn place(&self, subject: &[u8]) -> (PathBuf, [u8; 32]) {
        let key = blake3::hash(&[self.kind.as_bytes(), subject].join(&0));
        (self.folder.join(format!("{}-{key}", self.kind)), key.into())
    }
}

impl Store {
    #[deprecated(
        note = "implement `CacheEntry` for a unit struct `E` with this `KIND`, and use `store.cache().get::<E>(key)` and `.put::<E>(key, &value)`"
    )]
    pub fn notes(&self, kind: &'static str) -> Notes {
        Notes { folder: self.root().join(crate::layout::CACHE_ENTRIES), kind }
    }

    #[deprecated(
        note = "use `store.cache().provenance(object)`, whose `alias_keys` were `shortcuts`"
    )]
    pub fn trail(&self, object: &StorePath) -> Trail {
        let provenance = self.cache().provenance(object);
        Trail { inputs: provenance.inputs, shortcuts: provenance.alias_keys }
    }

    #[deprecated(note = "use `store.contains_all(outputs.values())`")]
    pub fn if_here(&self, outputs: Option<Outputs>) -> Result<Option<Outputs>> {
        let Some(outputs) = outputs else { return Ok(None) };
        Ok(self.contains_all(outputs.values())?.then_some(outputs))
    }

    #[deprecated(note = "delete the call: `info_by_hash` finds every object")]
    pub fn complete_index(&self) -> Result<()> {
        Ok(())
    }

    #[deprecated(note = "use `store.cache().realisation(key)`")]
    pub fn realisation(&self, key: &StorePath) -> Result<Option<Outputs>> {
        self.cache().realisation(key)
    }

    #[deprecated(note = "use `store.cache().add_realisation(key, outputs)`")]
    pub fn add_realisation(&self, key: &StorePath, outputs: &Outputs) -> Result<()> {
        self.cache().add_realisation(key, outputs)
    }

    #[deprecated(note = "use `store.cache().invalidate(key)`")]
    pub fn remove_realisation(&self, key: &StorePath) -> Result<()> {
        self.cache().invalidate(key)
    }

    #[deprecated(note = "use `store.cache().realisation_unchecked(key)`")]
    pub fn read_realisation(&self, key: &StorePath) -> Option<Outputs> {
        self.cache().realisation_unchecked(key)
    }

    #[deprecated(note = "use `store.cache().realisations()`")]
    pub fn realisations(&self) -> Result<BTreeMap<StorePath, Outputs>> {
        self.cache().realisations()
    }

    #[deprecated(note = "use `store.cache().result(key)`")]
    pub fn outcome(&self, key: &StorePath) -> Result<Option<CachedResult>> {
        self.cache().result(key)
    }

    #[deprecated(note = "use `store.cache().add_result(key, result)`")]
    pub fn add_outcome(&self, key: &StorePath, result: &CachedResult) -> Result<()> {
        self.cache().add_result(key, result)
    }

    #[deprecated(note = "use `store.cache().add_alias(key, result)`")]
    pub fn add_shortcut(&self, key: &StorePath, result: &CachedResult) {
        self.cache().add_alias(key, result);
    }

    #[deprecated(note = "use `store.cache().revoke(key)`")]
    pub fn revoke(&self, key: &StorePath) -> Result<()> {
        self.cache().revoke(key)
    }

    #[deprecated(note = "use `store.cache().is_revoked(key)`")]
    pub fn is_revoked(&self, key: &StorePath) -> bool {
        self.cache().is_revoked(key)
    }

    #[deprecated(note = "use `store.cache().set_inputs(object, inputs)`")]
    pub fn note_inputs(&self, object: &StorePath, inputs: Vec<StorePath>) {
        self.cache().set_inputs(object, inputs);
    }

    #[deprecated(note = "use `store.cache().failure_history(key)`")]
    pub fn failure_history(&self, key: &HistoryKey) -> Result<FailureHistory> {
        self.cache().failure_history(key)
    }

    #[deprecated(note = "use `store.cache().update_failure_history(key, change)`")]
    pub fn update_failure_history(
        &self,
        key: &HistoryKey,
        change: impl FnOnce(&mut FailureHistory),
    ) -> Result<()> {
        self.cache().update_failure_history(key, change)
    }

    #[deprecated(note = "use `store.cache().stop_recording_failures()`")]
    pub fn stop_recording_failures(&self) {
        self.cache().stop_recording_failures();
    }

    #[deprecated(note = "use `store.cache().failure_history_keys()`")]
    pub fn failure_history_keys(&self) -> Result<Vec<HistoryKey>> {
        self.cache().failure_history_keys()
    }

    #[deprecated(note = "use `store.cache().tree_digest(listing)`")]
    pub fn digest_of(&self, listing: &Listing) -> Result<Digest> {
        self.cache().tree_digest(listing)
    }

    #[deprecated(note = "use `GarbageCollector::new(&store).collect(options)`")]
    pub fn collect_garbage(&self, options: GcOptions) -> Result<GcSummary> {
        GarbageCollector::new(self).collect(options)
    }

    #[deprecated(note = "use `GcRoots::new(&store).list()`")]
    pub fn roots(&self) -> Result<BTreeMap<StorePath, Vec<Holder>>> {
        GcRoots::new(self).list()
    }

    #[deprecated(note = "use `GcRoots::new(&store).add_link(link, path)`")]
    pub fn link(&self, link: &Path, path: &StorePath) -> Result<()> {
        GcRoots::new(self).add_link(link, path)
    }

    #[deprecated(note = "use `GcRoots::check_link(link)`")]
    pub fn check_link(link: &Path) -> Result<()> {
        GcRoots::check_link(link)
    }

    #[deprecated(note = "use `Verifier::new(&store).verify(paths, done)`")]
    pub fn verify(&self, paths: &[StorePath], done: impl Fn() + Sync) -> Result<Vec<Damage>> {
        Verifier::new(self).verify(paths, done)
    }

    #[deprecated(note = "use `Verifier::new(&store).verify_rootfs_copies(paths, discard)`")]
    pub fn verify_layouts(&self, paths: &[StorePath], discard: bool) -> Result<Vec<Damage>> {
        Verifier::new(self).verify_rootfs_copies(paths, discard)
    }

    #[deprecated(note = "use `Verifier::new(&store).recorded_closure(paths)`")]
    pub fn recorded_closure(&self, paths: &[StorePath]) -> Result<Vec<StorePath>> {
        Verifier::new(self).recorded_closure(paths)
    }

    #[deprecated(note = "use `Verifier::new(&store).check_quickly(path)`")]
    pub fn check_quickly(&self, path: &StorePath) -> Result<()> {
        Verifier::new(self).check_quickly(path)
    }

    #[deprecated(note = "use `Repair::start(&store, paths, done)`")]
    pub fn repair(&self, paths: &[StorePath], done: impl Fn() + Sync) -> Result<Repair<'_>> {
        Repair::start(self, paths, done)
    }

    #[deprecated(note = "use `transfer::export(&store, paths, output)`")]
    pub fn export(&self, paths: &[StorePath], output: impl Write) -> Result<usize> {
        transfer::export(self, paths, output)
    }

    #[deprecated(note = "use `transfer::import(&store, input)`")]
    pub fn import(&self, input: impl Read) -> Result<Imported> {
        transfer::import(self, input)
    }

    #[deprecated(note = "use `transfer::write_nar(&store, path, output)`")]
    pub fn write_nar(&self, path: &StorePath, output: impl Write) -> Result<()> {
        transfer::write_nar(self, path, output)
    }

    #[deprecated(note = "use `transfer::unpack_nar(&store, claim, input)`")]
    pub fn unpack(&self, claim: &Claim, input: impl Read) -> Result<Arrival> {
        transfer::unpack_nar(self, claim, input)
    }

    #[deprecated(note = "use `transfer::register_unpacked(&store, unpacked)`")]
    pub fn admit(&self, unpacked: Vec<Arrival>) -> Result<()> {
        transfer::register_unpacked(self, unpacked)
    }

    #[deprecated(note = "use `DeferredObjects::new(&store).add_listed(name, listing)`")]
    pub fn defer_listed(&self, name: &str, listing: Listing) -> Result<StorePath> {
        DeferredObjects::new(self).add_listed(name, listing)
    }

    #[deprecated(note = "use `DeferredObjects::new(&store).add_source(name, source)`")]
    pub fn defer_source(&self, name: &str, source: Source) -> Result<StorePath> {
        DeferredObjects::new(self).add_source(name, source)
    }

    #[deprecated(note = "use `DeferredObjects::new(&store).add_file(name, file)`")]
    pub fn defer_file(&self, name: &str, file: &Path) -> Result<StorePath> {
        DeferredObjects::new(self).add_file(name, file)
    }

    #[deprecated(note = "use `DeferredObjects::new(&store).readable_path(path)`")]
    pub fn readable_path(&self, path: &StorePath) -> Result<PathBuf> {
        DeferredObjects::new(self).readable_path(path)
    }

    #[deprecated(note = "use `DeferredObjects::new(&store).write_to_store(path)`")]
    pub fn write_deferred(&self, path: &StorePath) -> Result<()> {
        DeferredObjects::new(self).write_to_store(path)
    }

    #[deprecated(note = "use `IgnoredFilesTable::new(&store).get(source)`")]
    pub fn ignored_files(&self, source: &StorePath) -> Result<Option<IgnoredFiles>> {
        IgnoredFilesTable::new(self).get(source)
    }

    #[deprecated(note = "use `IgnoredFilesTable::new(&store).all()`")]
    pub fn all_ignored_files(&self) -> Result<BTreeMap<StorePath, IgnoredFiles>> {
        IgnoredFilesTable::new(self).all()
    }

    #[deprecated(note = "use `IgnoredFilesTable::new(&store).set(source, ignored)`")]
    pub fn set_ignored_files(&self, source: &StorePath, ignored: &IgnoredFiles) -> Result<()> {
        IgnoredFilesTable::new(self).set(source, ignored)
    }

    #[deprecated(note = "use `IgnoredFilesTable::new(&store).clear(source)`")]
    pub fn clear_ignored_files(&self, source: &StorePath) -> Result<()> {
        IgnoredFilesTable::new(self).clear(source)
    }

    #[deprecated(note = "use `built.register(&store)`")]
    pub fn add_outputs(&self, built: &Built<'_>) -> Result<Outputs> {
        built.register(self)
    }

    #[deprecated(note = "use `built.compare_with(&store, earlier)`")]
    pub fn compare_outputs(&self, built: &Built<'_>, earlier: &Outputs) -> Result<Outputs> {
        built.compare_with(self, earlier)
    }

    #[deprecated(note = "use `find_mentions(&store, object, reference)`")]
    pub fn mentions(&self, object: &StorePath, reference: &StorePath) -> Result<Vec<PathBuf>> {
        find_mentions(self, object, reference)
    }
}
