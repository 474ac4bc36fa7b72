//! Objects on their way to and from other stores: each as Nix's archive, or closures as one tar
//! archive, compressed with zstd. docs/reference/formats.md has the layout of that.

mod archive;
mod claim;
mod export;
mod import;

pub use self::archive::Arrival;
pub(crate) use self::claim::leads_to;
pub use self::claim::{Claim, in_layers};
pub use self::import::Imported;
use crate::{Context, Error, Result, Store};

/// The first member, and what it holds.
const MARK: &str = "store-export";
const VERSION: &str = "1\n";

/// How many more bytes the store's disk takes.
fn room(store: &Store) -> Result<u64> {
    let disk = rustix::fs::statvfs(store.root()).path_context("read", store.root())?;
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
}

fn no_room() -> Error {
    Error::host("it expands to more than the disk has room for").hint("run `store gc`")
}
