//! `store worker`: the command of an action on a cluster.

use std::io::{self, Write};
use std::sync::Arc;

use store_builder::{Progress, Task, sandbox_error};
use store_core::{CancellationToken, Error};
use store_packages::{Debian, DebianSettings};

use crate::failure::Result;
use crate::interrupt::Grace;
use crate::session::AGENT;
use crate::{interrupt, ui};

/// A build's log goes to standard output, and notes go to standard error.
struct Streams;

pub(crate) fn run() -> Result {
    let host = store_sandbox::check_in_container().map_err(sandbox_error);
    // Some clusters send SIGTERM at an action's timeout, and keep the files that it then writes.
    let cancelled = CancellationToken::new();
    let _grace = Grace::cancelling(cancelled.clone());
    let may_cache = store_remote::work(host, &cancelled, |store, order| {
        interrupt::guard(store.clone())?;
        // An order has been resolved, so it needs neither a lock nor a mirror.
        let (mirrors, keyring, lock_file) = Default::default();
        let debian = DebianSettings {
            mirrors,
            keyring,
            lock_file,
            locked: true,
            offline: true,
            keep_lock: true,
        };
        let debian = Arc::new(Debian::new(store.clone(), debian, Arc::new(Streams)));
        let mut builder = store_packages::new_builder(store.clone(), debian, Arc::new(Streams));
        if let Some(sent) = &order.settings {
            crate::unfinished::test_has_started();
            let jobs = std::thread::available_parallelism().map_or(1, usize::from);
            let settings = store_driver::Settings { agent: AGENT, jobs, ..Default::default() };
            store_driver::add_builtins(
                &mut builder,
                store.clone(),
                settings.on_worker(&order.path()?, sent)?,
            );
        }
        builder.fulfil(order, &cancelled)
    })?;
    // The result says why. The status keeps the cluster from remembering it.
    if may_cache { Ok(()) } else { Err(Error::failure("").into()) }
}

impl Progress for Streams {
    fn queued(&self, _: &Task) {}
    fn started(&self, _: &Task) {}
    fn finished(&self, _: &Task) {}

    fn printed(&self, _: &Task, lines: &str) {
        let _ = io::stdout().write_all(lines.as_bytes()).and_then(|()| io::stdout().flush());
    }

    fn note(&self, line: &str) {
        ui::say(line);
    }
}
