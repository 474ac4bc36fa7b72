//! Closures as one file: a tar archive, compressed with zstd. docs/formats.md has its layout.

mod export;
mod import;

pub use self::import::Imported;

/// The first member, and what it holds.
const MARK: &str = "store-export";
const VERSION: &str = "1\n";
