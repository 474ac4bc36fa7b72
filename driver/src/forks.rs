//! Gives each client of a socket its own fork of the network that `testScript` has prepared.
//!
//! The client speaks the script's protocol, so other test tools can have machines.

use std::io::Write;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use store_builder::Verdict;
use store_core::{Context, Result, files};
use store_vmimage::{Key, Snapshot};

use crate::accept::next_connection;
use crate::logs::Log;
use crate::network::{Network, TICK};
use crate::plan::ROOT;
use crate::protocol::{Ending, Server};
use crate::report::Failure;
use crate::rig::Rig;
use crate::script::{Mode, Script};
use crate::{explore, flakiness};

/// A client that reads nothing for this long gets no more.
const PATIENCE: Duration = Duration::from_secs(60);

type OnReady = Box<dyn Fn(Vec<&str>) + Send + Sync>;

pub struct Forks {
    pub listener: UnixListener,
    /// It gets a folder of logs for each fork.
    pub folder: PathBuf,
    /// Is told the machines' names, once they are prepared.
    pub on_ready: OnReady,
}

/// Under which the prepared network is kept. No replay has to lead there, unlike to a step's.
pub(crate) fn key(rig: &Rig<'_>) -> Key {
    rig.plan.steps[ROOT].keys.state.with("forks")
}

/// Returns only if the network cannot be prepared.
pub(crate) fn run(rig: &Rig<'_>, forks: &Forks) -> Result<Verdict> {
    // Several workers of one test run would else each prepare it.
    let lock =
        rig.may_resume().then(|| rig.job.store.lock(&key(rig).path().to_basename())).transpose()?;
    let mut snapshot = None;
    if rig.may_resume() && flakiness::resumable_steps(rig, ROOT)? > 0 {
        snapshot = rig.find_snapshot(&key(rig))?;
    }
    if snapshot.is_none() {
        if let failed @ Verdict::Failed(_) = explore::run(rig)? {
            return Ok(failed);
        }
        snapshot = rig.prepared.get().cloned();
    }
    drop(lock);
    (forks.on_ready)(rig.manifests.iter().map(|it| &*it.name).collect());
    thread::scope(|scope| {
        for number in 1_u64.. {
            let (socket, _) =
                next_connection(|| forks.listener.accept()).context("accept a client")?;
            let (snapshot, folder) = (snapshot.as_ref(), forks.folder.join(number.to_string()));
            scope.spawn(move || {
                let failure = attend(rig, snapshot, &socket, &folder, number)
                    .unwrap_or_else(|it| Some(it.to_string()));
                let folder = folder.exists().then(|| folder.to_string_lossy());
                let end = json!({ "end": { "failure": failure, "folder": folder } });
                let _ = { &socket }.write_all(format!("{end}\n").as_bytes());
            });
        }
        unreachable!("there are numbers enough")
    })
}

/// Says how the fork has failed, if it has.
fn attend(
    rig: &Rig<'_>,
    snapshot: Option<&Snapshot>,
    socket: &UnixStream,
    folder: &Path,
    number: u64,
) -> Result<Option<String>> {
    socket
        .set_read_timeout(Some(TICK))
        .and(socket.set_write_timeout(Some(PATIENCE)))
        .context("set a socket up")?;
    let _room = rig.make_room()?;
    files::create_folder(folder)?;
    let label = format!("{}#{number}", rig.label);
    let log = Log::new(rig.job.progress.clone(), &label, folder, rig.settings.verbose);
    let network = Network::new(rig, &log)?;
    // A test tool has its own timeouts, and a person may be debugging.
    network.forgive();
    let prepared = match snapshot {
        Some(snapshot) => restore(&network, snapshot),
        None => prepare_anew(&network),
    };
    prepared.or_else(|error| network.stop().and(Err(error)))?;
    let nodes = rig.manifests.iter();
    let description = json!({
        "machines": nodes.clone().map(|node| &node.name).collect::<Vec<_>>(),
        "vlans": nodes.flat_map(|node| &node.hardware.vlans).collect::<Vec<_>>(),
        "mode": Mode::Fork,
    });
    let failure =
        match Server::serve(&network, socket, Mode::Fork, description, &mut |_| Ok(Value::Null)) {
            Ending::Failed(error, _) | Ending::Refused(error, ..) => {
                Some(network.diagnose(&error.message))
            }
            _ => None,
        };
    network.stop()?;
    let mut report = network.report();
    (report.name, report.passed) = (label, failure.is_none());
    report.failure = failure.clone().map(|message| Failure { message, ..Failure::default() });
    report.write(folder).map(|()| failure)
}

fn restore(network: &Network<'_>, snapshot: &Snapshot) -> Result<()> {
    let Err(error) = network.restore(snapshot).and_then(|frozen| network.revive(frozen)) else {
        return Ok(());
    };
    Snapshot::forget(network.rig.job.store, &key(network.rig))?;
    Err(error
        .during("the prepared network cannot be restored")
        .hint("the next run prepares it anew"))
}

/// For a network that cannot be saved.
fn prepare_anew(network: &Network<'_>) -> Result<()> {
    let script = Script::start(network.rig, Mode::Run, network.log)?;
    let ending = script.serve(network, &[], None, &mut |_| Ok(Value::Null));
    script.stop();
    network.forgive();
    match ending? {
        Ending::Failed(error, _) | Ending::Refused(error, ..) => {
            Err(error.during("testScript failed"))
        }
        _ => Ok(()),
    }
}
