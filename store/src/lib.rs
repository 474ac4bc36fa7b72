//! The store: Nix's names and formats over BLAKE3 contents.
//!
//! [`Store`] is the entry point. The formats ([`Derivation`], [`Tree`], [`Root`]) stand apart from
//! it. This crate knows nothing of the language or of building.

mod database;
mod derivation;
mod error;
pub mod files;
mod ingest;
mod nar;
mod output;
mod record;
mod references;
mod register;
mod rewrite;
mod root;
mod scratch;
mod source;
mod store;
mod structured;
mod tree;

pub use derivation::{Derivation, Modulo, Output, Outputs, own_placeholder, upstream_placeholder};
pub use error::{Blame, Context, Error, Result};
pub use ingest::Text;
pub use nix_derivation::store_path::{STORE_DIR, build_ca_path, build_text_path, output_path_name};
pub use nix_derivation::{
    CAHash, ContentAddressMethod, HashAlgorithm, NixHash, NixHasher, StorePath, hash_bytes,
    nixbase32,
};
pub use output::Built;
pub use record::ObjectInfo;
pub use root::{Attributes, Layer, Root};
pub use scratch::Scratch;
pub use source::{FileType, Filter, Source, hash_file};
pub use store::Store;
pub use tree::{Digest, Entry, Kind, Tree};
