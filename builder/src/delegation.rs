//! Has a run made on another host, and makes one for another. How orders get there is left to the caller.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use store_core::{
    CancellationToken, Context, Derivation, Error, FailureHistory, Output, Outputs, Result,
    StorePath, files, shortcut_key,
};

use crate::attempt::{Finished, Line, Ready};
use crate::log::WHOLE_LOG;
use crate::{Activity, Builder, Limits, Options, Verdict, held};

pub trait Executor: Send + Sync {
    /// Has [`Builder::fulfil`] called elsewhere, and adds its outputs to the store. An error says
    /// that this could not be done.
    fn execute(&self, commission: &Commission<'_>) -> Result<Fulfilment>;
}

/// All that a worker is told.
#[derive(Serialize, Deserialize)]
pub struct Order {
    /// Of the derivation as it was written, and as it is resolved.
    path: String,
    key: String,
    resolved: Vec<u8>,
    root: Option<String>,
    limits: Limits,
    /// For a test, its spec history and its input history. They keep the worker from using a cached
    /// pass that has been contradicted, and they change the action, so that the cluster does not either.
    histories: Vec<FailureHistory>,
    /// What [`crate::Builtin::for_worker`] has given.
    pub settings: Option<String>,
}

pub struct Commission<'a> {
    pub order: Order,
    /// All that the run can see.
    pub inputs: BTreeSet<StorePath>,
    /// Whether the cluster may answer from its action cache, and may add to that cache.
    pub may_cache: bool,
    pub cancelled: &'a CancellationToken,
    /// Each gets whole lines: of the build's log, and of the worker's notes.
    pub printed: &'a (dyn Fn(&[u8]) + Sync),
    pub noted: &'a (dyn Fn(&[u8]) + Sync),
}

/// A test that has failed has both.
pub struct Fulfilment {
    pub outputs: Outputs,
    pub failure: Option<Error>,
    pub is_remembered: bool,
    /// The histories of the order, as they are after the run.
    pub histories: Vec<FailureHistory>,
    /// It is a pass of a flaky test, which the cluster must not cache.
    pub is_flaky: bool,
}

impl Fulfilment {
    /// Of a run that has left no outputs.
    pub fn failed(error: Error) -> Self {
        Self {
            outputs: Outputs::new(),
            failure: Some(error),
            is_remembered: false,
            histories: Vec::new(),
            is_flaky: false,
        }
    }
}

impl Order {
    pub fn path(&self) -> Result<StorePath> {
        self.path.parse().map_err(Error::input)
    }
}

impl Builder {
    /// A download stays here, where its credentials are, and so does what a person will look into.
    pub(crate) fn is_delegated(&self, ready: &Ready, options: Options) -> bool {
        let derivation = &ready.resolved;
        let travels = || match self.builtin(derivation) {
            Ok(Some(builtin)) => builtin.for_worker(&ready.path, derivation).is_some(),
            _ => !derivation.outputs.values().any(|it| matches!(it, Output::Fixed(_))),
        };
        self.executor.is_some()
            && ready.earlier.is_none()
            && !options.keep_remains
            && derivation.flag("preferLocalBuild") != Some(true)
            && travels()
    }

    pub(crate) fn delegate(
        &self,
        executor: &dyn Executor,
        ready: &Ready,
        line: &Line<'_>,
    ) -> Result<Finished> {
        let Ready { path, resolved, key, root, task, .. } = ready;
        let inputs = self.store.closure(resolved.input_sources.iter().chain(root))?;
        self.inspect(&inputs)?;
        let log_path = self.store.log_path(path);
        files::remove(&log_path)?;
        let log = Mutex::new(File::create(&log_path).path_context("create", &log_path)?);
        let printed = &|lines: &[u8]| {
            let _ = held(&log).write_all(lines);
            self.progress.printed(task, &String::from_utf8_lossy(lines));
        };
        let noted = &|lines: &[u8]| self.progress.note(String::from_utf8_lossy(lines).trim_end());
        let order = Order {
            path: path.to_string(),
            key: key.to_string(),
            resolved: resolved.to_aterm(),
            root: root.as_ref().map(StorePath::to_string),
            limits: line.options.limits,
            histories: self.read_histories(ready)?,
            settings: self.builtin(resolved)?.and_then(|it| it.for_worker(path, resolved)),
        };
        let (may_cache, cancelled) = (self.may_recall(path, resolved), line.cancelled);
        let commission = Commission { order, inputs, may_cache, cancelled, printed, noted };
        let Fulfilment { outputs, mut failure, is_remembered, histories, .. } =
            executor.execute(&commission)?;
        self.merge_histories(ready, &histories)?;
        if !cancelled.is_cancelled() {
            self.note_run(ready, failure.is_none());
        }
        if let Some(Error { hint: Some(hint), .. }) = &mut failure
            && hint.starts_with(WHOLE_LOG)
        {
            *hint = format!("{WHOLE_LOG} {}", log_path.display());
        }
        let verdict = match failure {
            Some(error) if outputs.is_empty() => return Err(error),
            _ if !outputs.keys().eq(resolved.outputs.keys()) => {
                return Err(Error::host(
                    "the worker has sent other outputs than the derivation has",
                ));
            }
            failure => failure.map_or(Verdict::Passed, Verdict::Failed),
        };
        self.remember(ready, &outputs, &verdict, BTreeSet::new())?;
        Ok(Finished { outputs, verdict, remembered: is_remembered })
    }

    /// Runs what another host has ordered. Its inputs are in the store. Setting `cancelled` ends a
    /// test early, with a report.
    pub fn fulfil(&self, order: &Order, cancelled: &CancellationToken) -> Result<Fulfilment> {
        let (path, key) = (order.path()?, order.key.parse().map_err(Error::input)?);
        let resolved = Derivation::from_aterm(&key, &order.resolved)?;
        let root = order.root.as_deref().map(str::parse).transpose().map_err(Error::input)?;
        let task = self.task(&resolved)?;
        // A worker has no lock, so it keeps the spec history under a key of its own.
        let is_test = task.activity == Activity::Test;
        let shortcut = is_test.then(|| shortcut_key(&path, &order.key));
        let ready = Ready {
            path,
            resolved,
            key,
            root,
            task,
            origin: None,
            earlier: None,
            is_check: false,
            shortcut,
        };
        self.merge_histories(&ready, &order.histories)?;

        let options = Options { limits: order.limits, ..Options::default() };
        let line = Line { options, cancelled, free_slot: &|| () };
        let fulfilment = match self.run(&ready, &line, &mut None) {
            Ok(Finished { outputs, verdict: Verdict::Passed, remembered }) => Fulfilment {
                is_flaky: !self.may_cache(&ready, &outputs)?,
                outputs,
                failure: None,
                is_remembered: remembered,
                histories: Vec::new(),
            },
            Ok(Finished { outputs, verdict: Verdict::Failed(error), .. }) => {
                Fulfilment { outputs, ..Fulfilment::failed(error) }
            }
            Err(error) => Fulfilment::failed(error),
        };
        Ok(Fulfilment { histories: self.read_histories(&ready)?, ..fulfilment })
    }

    fn read_histories(&self, ready: &Ready) -> Result<Vec<FailureHistory>> {
        let keys = self.history_keys_of(ready)?.into_iter().flatten();
        keys.map(|key| self.store.failure_history(&key)).collect()
    }

    /// Takes in what [`Self::read_histories`] has returned on another host.
    fn merge_histories(&self, ready: &Ready, histories: &[FailureHistory]) -> Result<()> {
        for (key, other) in self.history_keys_of(ready)?.into_iter().flatten().zip(histories) {
            self.store.update_failure_history(&key, |history| history.merge(other))?;
        }
        Ok(())
    }
}
