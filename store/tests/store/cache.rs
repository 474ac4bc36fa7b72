//! Tests of the result cache: how aliases follow realisations, and what invalidates them.

use std::collections::BTreeSet;
use std::fs;

use store_core::{
    CachedResult, GarbageCollector, GcOptions, Outputs, Store, StorePath, TextObject, alias_key,
};

use crate::TemporaryStore;

fn cache_key() -> StorePath {
    StorePath::from_parts([1; 20], "a.drv").unwrap()
}

/// Adds an object, and returns it as the output `out`.
fn add_output(store: &Store, contents: &str) -> Outputs {
    let text = TextObject::new("output", contents.into(), BTreeSet::new()).unwrap();
    store.add_texts([&text]).unwrap();
    Outputs::from([("out".into(), text.path().clone())])
}

#[test]
fn an_alias_follows_its_realisation_until_either_is_invalidated() {
    let store = TemporaryStore::new();
    let cache = store.cache();
    let key = cache_key();
    let alias = alias_key(&key, "lock file");
    let result = CachedResult { outputs: add_output(&store, "old"), via: Some(key.clone()) };
    for invalidated in [&key, &alias] {
        cache.add_result(&alias, &result).unwrap();
        assert_eq!(cache.result(&alias).unwrap().as_ref(), Some(&result));
        assert_eq!(
            cache.provenance(&result.outputs["out"]).alias_keys,
            std::slice::from_ref(&alias)
        );

        let new_outputs = add_output(&store, "new");
        cache.add_realisation(&key, &new_outputs).unwrap();
        assert_eq!(cache.result(&alias).unwrap().unwrap().outputs, new_outputs);

        cache.invalidate(invalidated).unwrap();
        assert_eq!(cache.result(&alias).unwrap(), None);
        assert_eq!(cache.realisation(&key).unwrap(), None);
    }
}

#[test]
fn a_key_stays_revoked_until_it_gets_a_new_realisation() {
    let store = TemporaryStore::new();
    let cache = store.cache();
    let key = cache_key();
    let outputs = add_output(&store, "snapshot");
    cache.add_realisation(&key, &outputs).unwrap();
    cache.revoke(&key).unwrap();
    assert!(cache.is_revoked(&key) && cache.object(&key).unwrap().is_none());
    cache.add_object(&key, &outputs["out"]).unwrap();
    assert!(!cache.is_revoked(&key) && cache.object(&key).unwrap().is_some());
}

#[test]
fn a_realisation_is_garbage_collected_with_its_output() {
    let store = TemporaryStore::new();
    let command = Store::open(store.directory()).unwrap();
    command.cache().add_realisation(&cache_key(), &add_output(&command, "garbage")).unwrap();
    drop(command);
    GarbageCollector::new(&store).collect(GcOptions::default()).unwrap();
    assert!(store.cache().realisations().unwrap().is_empty());
}

#[test]
fn an_entry_in_the_format_of_the_previous_release_is_read() {
    let store = TemporaryStore::new();
    let key_hash = blake3::hash(format!("revoked\0{}", cache_key().to_basename()).as_bytes());
    let directory = store.cache_path("notes");
    fs::create_dir(&directory).unwrap();
    let checksum = blake3::keyed_hash(key_hash.as_bytes(), b"");
    fs::write(directory.join(format!("revoked-{key_hash}")), checksum.as_bytes()).unwrap();
    assert!(store.cache().is_revoked(&cache_key()));
}
