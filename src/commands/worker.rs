//! `store worker` is the command that a remote execution cluster runs for each action. An action is
//! one build or test, which another `store` process (the client) has submitted. The cluster puts
//! the action's description and inputs into the current directory.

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
    // The client learns of a failure from the action's output files. The only purpose of a failing
    // exit status is to keep the cluster from caching the action.
    if is_cacheable {
        Ok(())
    } else {
        Err(CommandError::Printed { category: ErrorCategory::Failure, ran_out_of_space: false })
    }
}

fn new_builder(store: &Arc<Store>, job: &WorkerRequest) -> store_core::Result<Builder> {
    // The client has already chosen and uploaded all packages, so the worker needs no lock file and
    // no mirror.
    let debian_settings = PackageSettings {
        mirrors: Vec::new(),
        archive: None,
        keyring: None,
        registry_mirror: None,
        image_builder: None,
        lock_file: PathBuf::new(),
        locked: true,
        offline: true,
        pin_in_memory: true,
    };
    let debian =
        Arc::new(PackageSources::new(store.clone(), debian_settings, Arc::new(WorkerProgress)));
    let mut builder = store_packages::new_builder(store.clone(), debian, Arc::new(WorkerProgress));
    // The client sends settings for a test, and none for a build.
    if let Some(client_settings) = &job.settings {
        // `GracefulShutdown` handles a signal only once a test has been recorded as started.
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
