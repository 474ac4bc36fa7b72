//! Shares store objects and cached results with other hosts and other tools.
//!
//! - A [`BinaryCache`] is a directory, an HTTP server or an S3 bucket with Nix's layout. [`push()`] uploads
//!   to one, and [`Substituters`] downloads from several.
//! - [`CacheServer`] is an HTTP binary cache that also speaks the protocols of Bazel, sccache and ccache.
//! - [`Cluster`] runs builds and tests through Bazel's Remote Execution API, and [`run_worker`] is the part
//!   that runs on the cluster's workers.
//!
//! A *cached result* says which store objects a build, a test or a command has produced from given inputs.
//! This crate knows nothing about the Nix language.

mod cache;
mod default_key;
mod execution;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod keys;
mod nar;
mod narinfo;
mod push;
mod serve;
mod signed_failures;
mod signed_result;
mod substitute;
#[cfg(test)]
mod test_support;

use std::sync::LazyLock;

pub use cache::BinaryCache;
pub use default_key::DefaultKey;
pub use execution::{Cluster, ClusterSettings, cancel_all_actions, run_worker};
pub use keys::{PublicKey, SecretKey};
pub use push::{PushOptions, PushSummary, push};
use rayon::prelude::*;
pub use serve::{AccessTokens, CacheServer, ServerSettings, default_token_file};
pub use store_http::ClientIdentity;
pub use substitute::Substituters;

/// A request mostly waits for the network, so this limit does not depend on the number of cores.
const MAX_PARALLEL_REQUESTS: usize = 16;

/// Calls `work` on several items at a time, and returns the results in order. Once a call has failed, no
/// more are started.
fn map_in_parallel<T: Sync, R: Send, E: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    static POOL: LazyLock<rayon::ThreadPool> = LazyLock::new(|| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(MAX_PARALLEL_REQUESTS).build();
        pool.expect("threads can be started")
    });
    if items.len() <= 1 {
        return items.iter().map(work).collect();
    }
    POOL.install(|| items.par_iter().with_max_len(1).map(&work).collect())
}
