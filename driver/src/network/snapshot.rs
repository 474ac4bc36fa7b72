//! Saves a whole *network* in a snapshot, and restores it. A network is a test's machines and what
//! they share, such as the virtual Ethernet switch.
//!
//! Such a snapshot is taken between two *steps*, which are pieces of a test's Python, so that
//! several scenarios (*cases*) can go on from the same state. It holds every machine at one moment,
//! the frames in the switch, the forwarded ports, the machines' shared wall clock and the logs. The
//! snapshot consists of named files, called *entries*. A machine's *image* is the contents of its RAM
//! and disks.
//!
//! A machine is *frozen* while it is stopped for a snapshot. That is separate from the script's
//! `pause()`, and a machine that the script has paused is still paused afterwards.
//!
//! A *node* is a machine's place in the network, and lasts through all of that machine's boots. The
//! *agent* is our program inside each machine, which carries out the host's requests.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use store_agent::AgentCommand;
use store_core::{Context, Error, Result};
use store_machine::{InFlight, MachineId, SwitchSnapshot, reseed};
use store_vmimage::{CacheKey, PortForward, Snapshot, SnapshotWriter};

use super::agent::wait_for_success;
use super::{TestNetwork, run_in_parallel};
use crate::logs::SavedMachineLog;
use crate::node::{NetworkNode, NetworkNodeState};
use crate::timeline::TimelineRecord;

/// The entry of the snapshot that holds a [`SavedNetwork`].
const NETWORK_ENTRY: &str = "network";
/// How long an agent may take to answer before a snapshot. A machine that hangs is saved as it is.
const PING_TIMEOUT: Duration = Duration::from_secs(2);
/// The longest wait for a machine to become idle before a snapshot.
const SETTLING_TIMEOUT: Duration = Duration::from_millis(500);
/// How long an agent may take to answer after a restore.
const RESUME_TIMEOUT: Duration = Duration::from_secs(60);
/// Saving and restoring a network together take about this long, plus the time for its bytes.
const FIXED_COST: Duration = Duration::from_millis(400);
/// The speed at which the changed pages of RAM and disks are saved.
const BYTES_PER_SECOND: f64 = 400e6;

/// All of a network except the machines' images and the log files.
#[derive(Serialize, Deserialize)]
struct SavedNetwork {
    nodes: Vec<SavedNode>,
    traffic: SwitchSnapshot,
    port_forwards: Vec<(MachineId, PortForward)>,
    clock: Duration,
    /// What has happened when, for the test's report.
    timeline: TimelineRecord,
    /// Whether the traffic is being recorded in pcap files.
    is_capturing: bool,
    /// Whether the script has asked to see the consoles.
    shows_consoles: bool,
    /// The relative paths of the log files. The snapshot's entry `log-N` holds the Nth.
    log_files: Vec<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct SavedNode {
    state: NetworkNodeState,
    /// Whether the machine has ever been started, and so has an image in the snapshot.
    has_disks: bool,
    is_on: bool,
    /// Whether the agent answered just before the snapshot.
    was_responsive: bool,
    log: SavedMachineLog,
}

/// Adds the network to the snapshot that `writer` is writing, and finishes that snapshot. With a `key`,
/// later runs can find it. No call of the script may be in progress. The machines run on afterwards,
/// even if this fails.
pub(crate) fn save(
    network: &TestNetwork<'_>,
    writer: SnapshotWriter<'_>,
    key: Option<&CacheKey>,
) -> Result<Snapshot> {
    let _power_locks: Vec<_> = network.nodes.iter().map(|node| node.power_lock.lock()).collect();
    // An answer shows that the agent has read all earlier requests.
    let responsive = ask_agents(network, || AgentCommand::Ping)?;
    let save_frozen = || {
        freeze(network)?;
        write_frozen(network, &writer, &responsive)?;
        let snapshot = network.context.add_snapshot(writer, "step", key)?;
        rebase(network, &snapshot)?;
        Ok(snapshot)
    };
    let saved = save_frozen();
    let thawed = thaw(network);
    saved.and_then(|snapshot| thawed.map(|()| snapshot))
}

/// Gives the machines a moment to finish what they are doing. Whatever is unfinished in a snapshot is done
/// again by every network that is restored from that snapshot.
pub(crate) fn let_machines_settle(network: &TestNetwork<'_>) -> Result<()> {
    ask_agents(network, || AgentCommand::WaitUntilIdle(SETTLING_TIMEOUT)).map(drop)
}

/// Loads a snapshot into a network that has not started any machine. The machines stay frozen.
pub(crate) fn restore(network: &TestNetwork<'_>, snapshot: &Snapshot) -> Result<FrozenNetwork> {
    let saved: SavedNetwork = snapshot.read(NETWORK_ENTRY)?;
    network.log.shows_consoles.fetch_or(saved.shows_consoles, Ordering::Relaxed);
    if saved.is_capturing {
        network.start_capture();
    }
    for (number, path) in saved.log_files.iter().enumerate() {
        snapshot.extract(&format!("log-{number}"), network.log.open_unbounded(path)?)?;
    }
    let responsive = (0..saved.nodes.len())
        .filter(|&machine_id| saved.nodes[machine_id].was_responsive)
        .collect();
    run_in_parallel(network.nodes.iter().zip(saved.nodes), |(node, saved_node)| {
        restore_node(network, node, saved_node, snapshot)
    })?;
    network.has_run_commands.store(true, Ordering::Relaxed);
    network.switch.restore(saved.traffic);
    network.clock.stop_at(saved.clock);
    let elapsed = saved.timeline.elapsed;
    network.timeline.restore(TimelineRecord { elapsed: Duration::ZERO, ..saved.timeline });
    Ok(FrozenNetwork { responsive, elapsed, port_forwards: saved.port_forwards, has_run: false })
}

/// Makes the frozen machines share their RAM and disks with the snapshot that has just been taken of them.
fn rebase(network: &TestNetwork<'_>, snapshot: &Snapshot) -> Result<()> {
    run_in_parallel(&network.nodes, |node| {
        let NetworkNodeState { machine, disks, .. } = node.state().clone();
        let Some(disks) = disks else { return Ok(()) };
        disks.rebase(
            machine.as_deref(),
            network.context.job.store,
            &snapshot.image(&image_entry(node)),
        )
    })
}

/// Estimates how long it would take to save the network and to restore it.
pub(crate) fn estimate_cost(network: &TestNetwork<'_>) -> Duration {
    let mut bytes = 0;
    for node in &network.nodes {
        let NetworkNodeState { machine, disks, .. } = node.state().clone();
        if let Some(disks) = disks {
            bytes += disks.changed_bytes(machine.as_deref());
        }
    }
    FIXED_COST + Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND)
}

/// What is needed to resume a network that has been restored and is still frozen.
pub(crate) struct FrozenNetwork {
    /// The machines whose agents answered just before the snapshot, and so have to answer again.
    responsive: Vec<MachineId>,
    /// The time on the timeline at which the snapshot was taken.
    elapsed: Duration,
    /// These ports are opened only when the network resumes, because another copy of the network may be
    /// listening on them until then.
    port_forwards: Vec<(MachineId, PortForward)>,
    /// Whether [`Self::warm_up`] has been called.
    has_run: bool,
}

impl FrozenNetwork {
    /// Lets the machines run only until their agents have answered, so that [`Self::resume`] has nothing
    /// left to wait for. Under emulation that first answer is slow, because QEMU has to translate the
    /// guest's code again.
    pub(crate) fn warm_up(&mut self, network: &TestNetwork<'_>) -> Result<()> {
        self.run_and_reseed(network)?;
        self.has_run = true;
        freeze(network)
    }

    /// Lets the machines run.
    pub(crate) fn resume(self, network: &TestNetwork<'_>) -> Result<()> {
        for (machine_id, forward) in &self.port_forwards {
            network.port_forwards.add(&network.nodes[*machine_id], forward, network.log)?;
        }
        if self.has_run {
            thaw(network)?;
        } else {
            self.run_and_reseed(network)?;
        }
        network.timeline.set_elapsed(self.elapsed);
        Ok(())
    }

    /// Lets the machines run for the first time since the restore. Each gets a new random seed, so that
    /// networks which are restored from the same snapshot do not draw the same numbers.
    fn run_and_reseed(&self, network: &TestNetwork<'_>) -> Result<()> {
        let machines: Vec<_> =
            network.nodes.iter().filter_map(|node| Some((node, node.machine()?))).collect();
        // The requests are sent first, so that they are waiting by the time that the guests run.
        let mut pending = Vec::new();
        for (node, machine) in &machines {
            let agent = machine.agent();
            if !agent.has_greeted() {
                agent.send_without_reply(AgentCommand::SetEnvironment(
                    node.manifest.environment.clone(),
                ));
            }
            if self.responsive.contains(&node.machine_id) {
                pending.push((node, machine, agent.call(reseed()?)));
            } else {
                agent.send_without_reply(reseed()?);
            }
        }
        thaw(network)?;
        for (node, machine, request) in pending {
            if !wait_for_success(network.context, &**machine, &request, RESUME_TIMEOUT)? {
                return Err(Error::failure(format!("{} does not answer", node.name())));
            }
        }
        Ok(())
    }
}

/// Sends a request to the agent of each machine that runs, and returns the machines whose agents answer.
fn ask_agents(
    network: &TestNetwork<'_>,
    command: impl Fn() -> AgentCommand,
) -> Result<Vec<MachineId>> {
    let machines: Vec<_> = running_nodes(network)
        .filter(|node| !node.is_paused())
        .filter_map(|node| Some((node.machine_id, node.machine()?)))
        .collect();
    let mut pings = Vec::new();
    for (machine_id, machine) in &machines {
        if machine.agent().has_greeted() {
            pings.push((*machine_id, machine, machine.agent().call(command())));
        }
    }
    let mut responsive = Vec::new();
    for (machine_id, machine, ping) in pings {
        if wait_for_success(network.context, &**machine, &ping, PING_TIMEOUT)? {
            responsive.push(machine_id);
        }
    }
    Ok(responsive)
}

/// Writes the snapshot's entries while all machines are frozen.
fn write_frozen(
    network: &TestNetwork<'_>,
    writer: &SnapshotWriter<'_>,
    responsive: &[MachineId],
) -> Result<()> {
    let TestNetwork { log, nodes, switch, .. } = network;
    let timeline = network.timeline.record();
    let traffic = switch.save().map_err(|frames| match frames {
        InFlight::To(machine_id) => {
            let name = nodes[machine_id].name();
            Error::failure(format!("{name} has not read the frames that were sent to it"))
        }
        InFlight::From(machine_id) => {
            let name = nodes[machine_id].name();
            Error::failure(format!("the switch has not read the frames that {name} has sent"))
        }
    })?;
    run_in_parallel(nodes, |node| {
        let NetworkNodeState { machine, disks, .. } = node.state().clone();
        let Some(disks) = disks else { return Ok(()) };
        disks.save(machine.as_deref(), writer, &image_entry(node))
    })?;
    let saved_nodes = nodes.iter().map(|node| {
        let state = node.state().clone();
        SavedNode {
            has_disks: state.disks.is_some(),
            is_on: state.machine.is_some(),
            was_responsive: responsive.contains(&node.machine_id),
            log: node.log.save(),
            state,
        }
    });
    let has_contents =
        |path: &PathBuf| log.directory.join(path).metadata().is_ok_and(|file| file.len() > 0);
    let saved = SavedNetwork {
        nodes: saved_nodes.collect(),
        traffic,
        port_forwards: network.port_forwards.list(),
        clock: network.clock.now(),
        timeline,
        is_capturing: switch.flush_capture(),
        // The command-line option `-L` shows the consoles too, but must not carry over to a later
        // run.
        shows_consoles: log.shows_consoles.load(Ordering::Relaxed) && !log.verbose,
        log_files: log.list_files()?.into_iter().filter(has_contents).collect(),
    };
    for (number, path) in saved.log_files.iter().enumerate() {
        let path = log.directory.join(path);
        writer
            .add_file(&format!("log-{number}"), File::open(&path).path_context("read", &path)?)?;
    }
    writer.add(NETWORK_ENTRY, &saved)
}

fn restore_node(
    network: &TestNetwork<'_>,
    node: &NetworkNode,
    saved: SavedNode,
    snapshot: &Snapshot,
) -> Result<()> {
    node.log.restore(saved.log);
    *node.state() = saved.state;
    if !saved.has_disks {
        return Ok(());
    }
    let image = snapshot.image(&image_entry(node));
    let backend = network.context.backends.for_machine(&node.manifest);
    let disks = Arc::new(backend.prepare(&node.manifest, Some(&image))?);
    let machine =
        if saved.is_on { Some(network.launch(node, disks.clone(), Some(&image))?) } else { None };
    let mut state = node.state();
    state.machine = machine;
    state.disks = Some(disks);
    Ok(())
}

/// Stops the switch, the clock and the machines.
fn freeze(network: &TestNetwork<'_>) -> Result<()> {
    network.switch.hold(&unpaused_machine_ids(network));
    network.clock.stop_at(network.clock.now());
    run_in_parallel(running_nodes(network), |node| set_frozen(node, true))
}

/// Lets the machines, the clock and the switch run again.
fn thaw(network: &TestNetwork<'_>) -> Result<()> {
    let thawed = run_in_parallel(running_nodes(network), |node| {
        node.log.watches.table().reset_clock_offset();
        // Even a paused guest runs for a moment, because QEMU refuses to save a guest that has not
        // run since it was last saved.
        set_frozen(node, false)?;
        if node.is_paused() {
            set_frozen(node, true)?;
        }
        Ok(())
    });
    network.clock.start();
    network.switch.release(&unpaused_machine_ids(network));
    thawed
}

fn set_frozen(node: &NetworkNode, frozen: bool) -> Result<()> {
    node.machine().map_or(Ok(()), |machine| machine.set_frozen(frozen))
}

fn running_nodes<'a>(network: &'a TestNetwork<'_>) -> impl Iterator<Item = &'a Arc<NetworkNode>> {
    network.nodes.iter().filter(|node| node.is_on())
}

/// Returns the machines that are on, and that the script has not paused.
fn unpaused_machine_ids(network: &TestNetwork<'_>) -> Vec<MachineId> {
    running_nodes(network).filter(|node| !node.is_paused()).map(|node| node.machine_id).collect()
}

/// Returns the name of the snapshot's entry that holds a machine's RAM, devices and disks.
fn image_entry(node: &NetworkNode) -> String {
    format!("machine-{}", node.name())
}
