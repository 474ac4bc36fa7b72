//! The result of a call of [`Builder::realise`](crate::Builder::realise).

use std::collections::HashMap;

use store_core::{Error, Outputs, StorePath};

use crate::{FailedBuild, ProgressTask};

/// Says which targets were realised, which derivations failed, and what a dry run would do.
#[derive(Default)]
pub struct RealiseReport {
    /// The targets that were realised, by the path of their derivation.
    pub realised: HashMap<StorePath, RealisedTarget>,
    /// The derivations that failed, in the order in which they did. Their dependants are not listed.
    pub failures: Vec<FailedDerivation>,
    /// The work that a dry run skipped. Each item comes after the items that it depends on.
    pub skipped: Vec<SkippedWork>,
}

/// A target whose outputs are in the store.
pub struct RealisedTarget {
    pub outputs: Outputs,
    /// Whether the outputs were a cache hit, so that the derivation did not have to run.
    pub is_cache_hit: bool,
}

/// A derivation that could not be realised.
pub struct FailedDerivation {
    pub derivation: StorePath,
    /// This is `None` if the derivation failed during planning, before it could run.
    pub task: Option<ProgressTask>,
    pub error: Error,
    /// The outputs of a run that ended with [`Verdict::Failed`](crate::Verdict::Failed), such as the
    /// report of a failed test.
    pub outputs: Option<Outputs>,
    /// The files of a failed sandboxed build, if the options asked to keep them.
    pub failed_build: Option<FailedBuild>,
}

/// A build, test or download that a dry run skipped.
pub struct SkippedWork {
    pub derivation: StorePath,
    pub task: ProgressTask,
    /// Whether the work is certain to be needed. Otherwise it is needed only if one of its inputs is
    /// built to new contents.
    pub is_certain: bool,
    /// Why the work is needed, if the options asked for explanations. Each reason fits after "because".
    pub reasons: Vec<String>,
}
