//! Shares objects and results with other hosts and other tools.
//!
//! [`Cache::push`] writes to a binary cache, [`Substituters`] reads from some, and [`Server`] is one.
//! [`Cluster`] has work done elsewhere, by [`work`]. This crate knows nothing of the language.

mod archive;
mod cache;
mod execution;
mod failures;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod keys;
mod narinfo;
mod push;
mod results;
mod serve;
mod substitute;

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

pub use cache::Cache;
pub use execution::{Cluster, ClusterSettings, cancel_all, work};
pub use keys::{PublicKey, SecretKey, random_token};
pub use push::{Pushed, Selection};
use rayon::prelude::*;
pub use serve::{ServeSettings, Server, Tokens};
pub use substitute::Substituters;

/// Most of a request is waiting, so there are more of them at once than cores.
const REQUESTS_AT_ONCE: usize = 16;

/// Maps `items`, several at a time, and begins no more once one has failed.
fn in_parallel<T: Sync, R: Send, E: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    static POOL: LazyLock<rayon::ThreadPool> = LazyLock::new(|| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(REQUESTS_AT_ONCE).build();
        pool.expect("threads can be started")
    });
    match items {
        [] | [_] => items.iter().map(work).collect(),
        _ => POOL.install(|| items.par_iter().with_max_len(1).map(&work).collect()),
    }
}

/// For the libraries that take the process's own.
fn choose_cryptography() {
    #[expect(deprecated, reason = "its successor, aws-lc, takes minutes to compile")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// The message of the cause at the bottom of a library's error.
fn innermost(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |it| it.source()).last().unwrap_or(error).to_string()
}

fn held<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
