//! Moves objects between stores, in two formats.
//!
//! - A NAR contains one object. Binary caches and remote execution use NARs: see [`write_nar`],
//!   [`unpack_nar`] and [`register_unpacked`].
//! - An *export* contains whole closures, and the *realisations* that say which derivations
//!   produced them. It is a tar archive compressed with zstd: see [`export`] and [`import`].
//!   docs/reference/formats.md describes its layout.

mod claim;
mod export;
mod import;
mod nar_stream;

pub use self::claim::{ClaimedInfo, group_topologically};
pub use self::export::export;
pub use self::import::{ImportSummary, import};
pub use self::nar_stream::{UnpackedNar, register_unpacked, unpack_nar, write_nar};
use crate::{Context, Error, ErrorKind, Result, Store};

/// The name of the first member of an export. That member contains [`EXPORT_VERSION`].
const VERSION_MEMBER: &str = "store-export";
const EXPORT_VERSION: &str = "1\n";

/// Returns the free space on the store's file system, in bytes.
fn free_space(store: &Store) -> Result<u64> {
    let statistics =
        rustix::fs::statvfs(store.directory()).path_context("read", store.directory())?;
    Ok(statistics.f_bavail.saturating_mul(statistics.f_frsize))
}

fn no_space_error() -> Error {
    Error::host("the disk has no room for its unpacked contents").with_kind(ErrorKind::DiskFull)
}
