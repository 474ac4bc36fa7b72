//! The store: Nix's names and formats over BLAKE3 contents.
//!
//! [`Store`] is the entry point. The formats ([`Derivation`], [`Tree`], [`Root`]) stand apart from
//! it. This crate knows nothing of the language or of building.

mod blobs;
mod cancellation;
mod deferred;
mod derivation;
mod difference;
mod draft;
mod error;
mod failures;
pub mod files;
mod flusher;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod gc;
mod hasher;
mod ignored;
mod index;
mod ingest;
mod links;
mod locks;
pub mod nar;
mod notes;
mod outcomes;
mod output;
mod realisations;
mod record;
mod references;
mod register;
mod repair;
mod rewrite;
mod root;
mod scratch;
mod source;
mod store;
mod structured;
mod trail;
mod transfer;
mod tree;
mod verify;

pub use cancellation::{CancelCallback, CancellationToken};
pub use derivation::{Derivation, Modulo, Output, Outputs, own_placeholder, upstream_placeholder};
pub use difference::{Change, Difference};
pub use error::{Context, Error, ErrorCategory, ErrorKind, Result};
pub use failures::{FailureHistory, HistoryKey, REQUIRED_PASSES};
pub use gc::{Collected, Collection, Holder};
pub use hasher::Hasher;
pub use ignored::IgnoredFiles;
pub use ingest::Text;
pub use nix_derivation::store_path::{STORE_DIR, build_ca_path, build_text_path, output_path_name};
pub use nix_derivation::{
    CAHash, ContentAddressMethod, HashAlgorithm, NixHash, StorePath, hash_bytes, nixbase32,
};
pub use notes::Notes;
pub use outcomes::{Outcome, shortcut_key};
pub use output::{Built, CompressedReferences};
pub use record::ObjectInfo;
pub use references::Scanner;
pub use repair::{Lost, Repair};
pub use root::{Attributes, Layer, Root};
pub use scratch::Scratch;
pub use source::{FileType, Filter, Listing, Source, hash_file};
pub use store::Store;
pub use trail::Trail;
pub use transfer::{Arrival, Claim, Imported, in_layers};
pub use tree::{Digest, Entry, Kind, Tree};
pub use verify::Damage;

fn held<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
