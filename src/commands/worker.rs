//! `store worker` is the command that a remote execution cluster runs for each action. It performs one
//! build or test, whose description and inputs the cluster has put into the current directory.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use store_builder::{Builder, Progress, ProgressTask, WorkerRequest, sandbox_error};
use store_core::{CancellationToken, ErrorCategory, Store};
use store_packages::{PackageSettings, PackageSources};

use crate::error::{CommandError, Result};
use crate::interrupt::{self, GracefulShutdown};
use crate::session::{AGENT_BINARY, core_count};
use crate::{placeholder_report, terminal};

pub(crate) fn run() -> Result {
    let sandbox_check = store_sandbox::check_in_container().map_err(sandbox_error);
    // Some clusters send SIGTERM at an action's timeout, and keep the files that the action then writes.
    let cancellation = CancellationToken::new();
    let _shutdown = GracefulShutdown::new(&cancellation);
    let is_cacheable = store_remote::run_worker(sandbox_check, &cancellation, |store, job| {
        interrupt::install_handler(store.clone())?;
        new_builder(store, job)?.run_request(job, &cancellation)
    })?;
    // The client learns of a failure from the action's output files. The exit status only keeps the
    // cluster from caching the action.
    if is_cacheable { Ok(()) } else { Err(CommandError::Printed(ErrorCategory::Failure)) }
}

fn new_builder(store: &Arc<Store>, job: &WorkerRequest) -> store_core::Result<Builder> {
    // The client has already resolved the derivation, so the worker needs no lock file and no mirror.
    let debian_settings = PackageSettings {
        mirrors: Vec::new(),
        keyring: PathBuf::new(),
        lock_file: PathBuf::new(),
        locked: true,
        offline: true,
        pin_in_memory: true,
    };
    let debian =
        Arc::new(PackageSources::new(store.clone(), debian_settings, Arc::new(WorkerProgress)));
    let mut builder = store_packages::new_builder(store.clone(), debian, Arc::new(WorkerProgress));
    // Only a test comes with settings.
    if let Some(client_settings) = &job.settings {
        // This enables the graceful shutdown.
        placeholder_report::on_test_start();
        let defaults = store_driver::TestSettings {
            agent: AGENT_BINARY,
            jobs: core_count(),
            ..store_driver::TestSettings::default()
        };
        let (settings, selection) = defaults.with_remote_settings(&job.path()?, client_settings)?;
        store_driver::register_builtins(&mut builder, store.clone(), settings, selection);
    }
    Ok(builder)
}

/// Writes a build's log to standard output and other messages to standard error. The client reads both.
struct WorkerProgress;

impl Progress for WorkerProgress {
    fn queued(&self, _: &ProgressTask) {}
    fn started(&self, _: &ProgressTask) {}
    fn finished(&self, _: &ProgressTask) {}

    fn printed(&self, _: &ProgressTask, lines: &str) {
        let _ = io::stdout().write_all(lines.as_bytes()).and_then(|()| io::stdout().flush());
    }

    fn note(&self, line: &str) {
        terminal::eprint(line);
    }
}
