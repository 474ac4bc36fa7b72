//! Objects on their way to and from other stores: each as Nix's archive, or closures as one tar
//! archive, compressed with zstd. docs/formats.md has the layout of that.

mod archive;
mod claim;
mod export;
mod import;

pub use self::archive::Arrival;
pub(crate) use self::claim::leads_to;
pub use self::claim::{Claim, in_layers};
pub use self::import::Imported;

/// The first member, and what it holds.
const MARK: &str = "store-export";
const VERSION: &str = "1\n";
