//! What a caller learns from [`crate::Builder::realise`].

use std::collections::HashMap;

use store_core::{Error, Outputs, StorePath};

use crate::{Remains, Task};

#[derive(Default)]
pub struct Report {
    /// The targets that were realised.
    pub realised: HashMap<StorePath, Realised>,
    /// The derivations that failed by their own fault, in the order in which they did.
    pub failures: Vec<Failure>,
    /// What a dry run left undone, each after what it waits for.
    pub foreseen: Vec<Foreseen>,
}

pub struct Foreseen {
    pub derivation: StorePath,
    pub task: Task,
    /// If not, it is needed only if one of its inputs turns out to be new.
    pub is_sure: bool,
    /// With [`crate::Options::explain`].
    pub reasons: Vec<String>,
}

pub struct Realised {
    pub outputs: Outputs,
    /// It did not have to be run.
    pub remembered: bool,
}

pub struct Failure {
    pub derivation: StorePath,
    /// `None` if it failed before it could be run.
    pub task: Option<Task>,
    pub error: Error,
    /// What a run with a [`crate::Verdict::Failed`] left.
    pub outputs: Option<Outputs>,
    /// With [`crate::Options::keep_remains`].
    pub remains: Option<Remains>,
}
