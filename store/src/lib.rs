//! The store: a directory of immutable objects that have Nix's store paths.
//!
//! Paths, derivations and NAR hashes are exactly Nix's. Underneath, each distinct file content is
//! stored once, under its BLAKE3 hash. This crate knows nothing about the Nix language or about
//! running builds.
//!
//! [`Store`] is the entry point. It looks objects up and adds them. Each other job has a type that
//! borrows a `Store`:
//!
//! | Type | Job |
//! |---|---|
//! | [`ResultCache`] | Caches the results of builds, tests and downloads |
//! | [`GarbageCollector`], [`GcRoots`] | Delete unused objects, and keep used ones alive |
//! | [`Evictor`] | Keeps the store within a size limit, and its disk from filling up |
//! | [`Verifier`], [`Repair`] | Find and repair damaged objects |
//! | [`transfer`] | Moves objects between stores |
//! | [`DeferredObjects`] | Lets a dry run use objects without storing them |
//! | [`IgnoredFilesTable`] | Records which sources contain files that Git ignores |
//!
//! The data formats ([`Derivation`], [`Tree`], [`nar`]) can be used without a `Store`.

mod add;
mod blobs;
mod cache;
mod cancellation;
mod commit_queue;
mod content_address;
mod deferred;
mod derivation;
mod difference;
mod draft;
mod error;
pub mod files;
mod flusher;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod gc;
mod hasher;
mod ignored;
mod layout;
mod locks;
pub mod nar;
mod output;
mod path_index;
mod process_directory;
mod record;
mod references;
mod registration;
mod repair;
mod rewrite;
mod rootfs;
mod source;
mod store;
mod text;
pub mod transfer;
mod tree;
mod verify;

pub use cache::{
    CacheEntry, CachedResult, EntryKey, FailureHistory, HistoryKey, Provenance, REQUIRED_PASSES,
    ResultCache, alias_key,
};
pub use cancellation::{CancelCallback, CancellationToken};
pub use deferred::DeferredObjects;
pub use derivation::{
    Derivation, DerivationOutput, HashModulo, Outputs, own_placeholder, upstream_placeholder,
};
pub use difference::{EntryChange, TreeDifference};
pub use error::{Context, Error, ErrorCategory, ErrorKind, Result};
pub use gc::{
    EvictionPolicy, EvictionReport, Evictor, GarbageCollector, GcOptions, GcRoot, GcRoots,
    GcSummary, Occasion, Shortage, SpaceHolders, count_added_bytes,
};
pub use hasher::Hasher;
pub use ignored::{IgnoredFiles, IgnoredFilesTable, PRIVATE_MARKER_NAME};
pub use nix_derivation::store_path::{STORE_DIR, build_ca_path, build_text_path, output_path_name};
pub use nix_derivation::{
    CAHash, ContentAddressMethod, HashAlgorithm, NixHash, StorePath, hash_bytes, nixbase32,
};
pub use output::{CompressedReferences, FinishedBuild};
pub use process_directory::ScratchDirectory;
pub use record::ObjectInfo;
pub use references::{ReferenceScanner, find_mentions};
pub use repair::{LostObject, Repair};
pub use rootfs::{FileAttributes, Rootfs, RootfsEntries, RootfsLayer};
pub use source::{EntryFilter, FileListing, FileType, HashedFiles, hash_file};
pub use store::Store;
pub use text::TextObject;
pub use transfer::{ClaimedInfo, ImportSummary, UnpackedNar, group_topologically};
pub use tree::{Digest, EntryKind, Tree, TreeEntry};
pub use verify::{DamagedObject, Verifier};
