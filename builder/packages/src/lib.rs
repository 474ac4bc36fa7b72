//! Package sources: Debian packages, Python packages and the lock file that pins them.

use std::sync::Arc;

#[cfg(feature = "fuzzing")]
pub use store_builder::fuzzing;
use store_builder::{Builder, Progress};
pub use store_builder::{
    Debian, DebianSettings, LOCK_FILE, PythonFiles, Requirements, SourcePackage, object_name,
};
use store_core::Store;

/// Creates a builder that can realise Debian and Python packages.
pub fn new_builder(store: Arc<Store>, debian: Arc<Debian>, progress: Arc<dyn Progress>) -> Builder {
    Builder::new(store, debian, progress)
}
