//! The server behind `store forks`, which lets other test tools, such as pytest, use a test's
//! machines.
//!
//! The test's setup script, `testScript`, prepares a network of machines once. Each client that
//! connects to the server's socket then gets its own *fork*, which is a copy of that network,
//! restored from a snapshot. The client controls its fork with the same protocol as a test script
//! does.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use store_builder::Verdict;
use store_core::{Context, Result, files};
use store_vmimage::{CacheKey, Snapshot};

use crate::accept::next_connection;
use crate::case_tree::SETUP_CASE;
use crate::context::TestContext;
use crate::deadline::HEALTH_CHECK_INTERVAL;
use crate::logs::BranchLog;
use crate::network::{TestNetwork, diagnosis, reporting, snapshot};
use crate::protocol::ScriptMode;
use crate::report::ScriptFailure;
use crate::script::IdleScript;
use crate::settings::ForkServerSettings;
use crate::{case_runner, coverage, flakiness, server};

/// A write to a client is given up if the client reads nothing for this long.
const CLIENT_WRITE_TIMEOUT: Duration = Duration::from_secs(60);

/// Prepares the network, and then serves clients until the process ends. Returns only after a
/// failure.
pub(crate) fn run(context: &TestContext<'_>, settings: &ForkServerSettings) -> Result<Verdict> {
    let key = context.prepared_network_key();
    let mut lock = None;
    let mut prepared = None;
    if context.may_use_cache() {
        // A test tool may start a server in each of its workers. The lock makes only one of those
        // servers run `testScript`.
        lock = Some(context.job.store.lock(&key.path().to_basename())?);
        if flakiness::restorable_steps(context, SETUP_CASE)? > 0 {
            prepared = context.find_snapshot(&key)?;
        }
    }
    if prepared.is_none() {
        if let failed @ Verdict::Failed(_) = case_runner::run(context)? {
            return Ok(failed);
        }
        prepared = context.prepared_network.get().cloned();
    }
    drop(lock);
    context.start_spare_machines();

    (settings.on_ready)(context.manifests.iter().map(|manifest| &*manifest.name).collect());
    let prepared = prepared.as_ref();
    thread::scope(|scope| {
        let mut fork_number = 0_u64;
        loop {
            let (socket, _) =
                next_connection(|| settings.listener.accept()).context("accept a client")?;
            fork_number += 1;
            let directory = settings.directory.join(fork_number.to_string());
            scope.spawn(move || {
                let failure = serve_client(context, prepared, &socket, &directory, fork_number)
                    .unwrap_or_else(|error| Some(error.to_string()));
                send_last_message(&socket, failure.as_deref(), &directory);
            });
        }
    })
}

/// Runs one fork until its client is done, and writes the fork's logs and report into `directory`.
/// Returns the message with which the fork has failed, if it has.
fn serve_client(
    context: &TestContext<'_>,
    prepared: Option<&Snapshot>,
    socket: &UnixStream,
    directory: &Path,
    fork_number: u64,
) -> Result<Option<String>> {
    socket.set_read_timeout(Some(HEALTH_CHECK_INTERVAL)).context("set up a socket")?;
    socket.set_write_timeout(Some(CLIENT_WRITE_TIMEOUT)).context("set up a socket")?;
    let permit = context.wait_for_capacity(prepared.is_some())?;
    files::create_directory(directory)?;
    let label = format!("{}#{fork_number}", context.label);
    let log =
        BranchLog::new(context.job.progress.clone(), &label, directory, context.settings.verbose);
    let mut network = TestNetwork::new(context, &log, Some(&permit))?;
    network.expects_forks = true;
    // A test tool has its own timeouts, and a person may be debugging.
    network.watchdog.clear_failure_and_timeouts();
    let preparation = match prepared {
        Some(prepared) => restore_network(&network, prepared),
        None => run_test_script(&network),
    };
    if let Err(error) = preparation {
        network.stop()?;
        return Err(error);
    }

    let manifests = &context.manifests;
    let description = json!({
        "machines": manifests.iter().map(|manifest| &manifest.name).collect::<Vec<_>>(),
        "vlans": manifests.iter().flat_map(|manifest| &manifest.hardware.vlans).collect::<Vec<_>>(),
        "mode": ScriptMode::Fork,
    });
    let end =
        server::serve(&network, socket, ScriptMode::Fork, description, &mut |_| Ok(Value::Null));
    let failure = end.into_error().map(|error| diagnosis::diagnose(&network, &error));
    // The forks of several servers may go into one coverage report, so the step's name has to be unique.
    let step = CacheKey::default().with(&(directory, SystemTime::now())).short_hex();
    reporting::save_counters(&network, &step)?;
    network.stop()?;
    coverage::write_fork_data(context, directory, network.fork_name.get().unwrap_or(&label), step)?;

    let mut report = reporting::report(&network);
    report.name = label;
    report.passed = failure.is_none();
    report.failure =
        failure.clone().map(|message| ScriptFailure { message, ..ScriptFailure::default() });
    report.write(directory)?;
    Ok(failure)
}

/// Tells a client how its fork has ended, and where the fork's logs are.
fn send_last_message(mut socket: &UnixStream, failure: Option<&str>, directory: &Path) {
    let directory = directory.exists().then_some(directory.to_string_lossy());
    let message = json!({ "end": { "failure": failure, "folder": directory } });
    // The client may have gone already.
    let _ = socket.write_all(format!("{message}\n").as_bytes());
}

/// Restores the prepared network. If that fails, the snapshot is removed from the cache.
fn restore_network(network: &TestNetwork<'_>, prepared: &Snapshot) -> Result<()> {
    let Err(error) = snapshot::restore(network, prepared).and_then(|frozen| frozen.resume(network))
    else {
        return Ok(());
    };
    Snapshot::revoke(network.context.job.store, &network.context.prepared_network_key())?;
    Err(error
        .during("the prepared network cannot be restored")
        .hint("the next run prepares it again"))
}

/// Prepares the network of one fork by running `testScript` again. This is for machines of which
/// no snapshot could be taken, such as containers.
fn run_test_script(network: &TestNetwork<'_>) -> Result<()> {
    let script = IdleScript::start(network.context, ScriptMode::Run)?.attach(network.log)?;
    let end = script.serve(network, &[], None, &mut |_| Ok(Value::Null));
    script.stop();
    // The end of a script marks its network as failed, to end all waits. The client has yet to use
    // this network, so the mark is removed.
    network.watchdog.clear_failure_and_timeouts();
    match end?.into_error() {
        Some(error) => Err(error.during("testScript failed")),
        None => Ok(()),
    }
}
