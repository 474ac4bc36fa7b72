//! Boots one machine, by sending its agent the requests that set the machine up. The *agent* is our
//! program inside each machine, which carries out the host's requests. A *node* is a machine's
//! place in the network, and lasts through all of that machine's boots.
//!
//! A *guest*, which is a machine under QEMU, boots in up to four [layers](BootLayer): the kernel,
//! systemd's early units, the machine's own configuration and services, and its jobs, which are the
//! background programs that it declares. A snapshot is cached
//! after each layer. A boot starts from the latest layer that has a snapshot. A *cold* boot, which
//! uses no snapshot, sends the same requests in the same order, and so gives the same machine.
//! Containers, and guests that boot from their own disk, have no boot snapshots.

mod layers;
mod neighbours;

use std::sync::Arc;
use std::time::Duration;

use store_agent::AgentCommand;
use store_core::{Error, Result};
use store_machine::{Disks, Machine, reseed};
use store_vmimage::{EarlyBoot, MachineImage, SetupStages};

use self::layers::{BootLayer, BootSnapshots};
use super::TestNetwork;
use super::agent::RequestEnd;
use crate::deadline::{Deadline, HEALTH_CHECK_INTERVAL};
use crate::node::NetworkNode;

const BOOT_TIMEOUT: Duration = Duration::from_secs(300);

/// Boots a machine that is off, and returns how it was started, such as "cold", for the report.
pub(super) fn boot(network: &TestNetwork<'_>, node: &Arc<NetworkNode>) -> Result<String> {
    // The boot times out just before the whole test would, so that the error names the machine.
    let test_time =
        network.watchdog.remaining_global_time().saturating_sub(2 * HEALTH_CHECK_INTERVAL);
    let timeout = BOOT_TIMEOUT.min(test_time);
    let has_empty_disks = node.state().disks.is_none();
    let boot =
        MachineBoot { network, node, timeout, deadline: Deadline::after(timeout), has_empty_disks };
    if has_empty_disks {
        for forward in &node.manifest.forwards {
            network.port_forwards.add(node, forward, network.log)?;
        }
    }
    let has_boot_disk = node.state().boot_disk.is_some();
    let result = if has_boot_disk {
        boot.boot_from_disk()
    } else if node.manifest.is_container() {
        boot.boot_container()
    } else {
        // Only a first boot can have a separate layer for systemd's early units. That layer's
        // snapshot includes the disks of a new machine, which a later boot no longer has.
        boot.boot_guest(node.manifest.early_boot.as_ref().filter(|_| has_empty_disks))
    };
    network.switch.end_isolation(node.machine_id);
    node.log.end_boot();
    result
}

/// One boot of one machine.
struct MachineBoot<'a> {
    network: &'a TestNetwork<'a>,
    node: &'a NetworkNode,
    /// The time limit for the whole boot, which ends at `deadline`.
    timeout: Duration,
    deadline: Deadline<'a>,
    /// Whether this is the machine's first boot in the test.
    has_empty_disks: bool,
}

impl MachineBoot<'_> {
    /// Boots a system that the test has installed on one of the machine's extra disks.
    fn boot_from_disk(&self) -> Result<String> {
        self.node.log.begin_boot();
        let launched = LaunchedMachine::launch(self.network, self.node, None)?;
        // Such a system may never start an agent, so the boot does not wait for one.
        launched.machine.agent().send_without_reply(self.set_environment());
        launched.attach_to(self.node);
        Ok("from its disk".into())
    }

    fn boot_container(&self) -> Result<String> {
        let manifest = &self.node.manifest;
        let stages = SetupStages::new(manifest, None);
        self.power_on()?;
        self.enter_root()?;
        self.start_system(None, &stages)?;
        self.finish_boot()?;
        let neighbours = neighbours::static_neighbours(&self.network.context.manifests, manifest);
        self.run(AgentCommand::AddNeighbours(neighbours))?;
        self.finish(stages)?;
        Ok("as a container".into())
    }

    /// Boots a guest in the normal way, with its kernel and root file system from the store. With
    /// `early_boot`, systemd's boot is split into two layers.
    fn boot_guest(&self, early_boot: Option<&EarlyBoot>) -> Result<String> {
        let Self { network, node, .. } = *self;
        let stages = SetupStages::new(&node.manifest, early_boot);
        let mut snapshots =
            BootSnapshots::new(network, node, self.has_empty_disks, early_boot, &stages)?;
        // A boot is *unsplittable* if, in an earlier attempt, systemd started other units along with
        // the early ones. It then gets no separate layer for the early units.
        if snapshots.is_known_as_unsplittable() {
            return self.boot_guest(None);
        }
        // A snapshot must not depend on other machines, so the virtual network switch isolates the
        // guest while it boots.
        network.switch.isolate_during_boot(node.machine_id);
        let restored_layer = snapshots.restore_latest()?;
        if restored_layer.is_none() {
            self.power_on()?;
            self.run(AgentCommand::Ping)?;
            snapshots.save(BootLayer::Kernel);
            self.run(reseed()?)?;
        }
        if restored_layer < Some(BootLayer::System) {
            self.run(AgentCommand::SetClock(network.clock.now()))?;
            self.enter_root()?;
            if let Some(early_boot) = early_boot {
                if let Some(problem) = self.run_early_boot(early_boot, &stages)? {
                    let name = node.name();
                    network.log.show(&format!(
                        "{name}: {problem}, so it boots again without a system snapshot"
                    ));
                    snapshots.mark_as_unsplittable();
                    node.kill();
                    node.state().disks = None;
                    // The next attempt takes the snapshots' locks again.
                    drop(snapshots);
                    return self.boot_guest(None);
                }
                snapshots.save(BootLayer::System);
            }
        }
        let mut are_jobs_held = restored_layer == Some(BootLayer::Services);
        if restored_layer < Some(BootLayer::Services) {
            are_jobs_held = self.start_system(early_boot, &stages)?;
            if are_jobs_held && self.has_status_zero(AgentCommand::WaitForOtherServices)? {
                snapshots.save(BootLayer::Services);
            }
        }
        if restored_layer < Some(BootLayer::Ready) {
            if are_jobs_held {
                let unit_files = stages.job_units.clone();
                self.run(AgentCommand::InstallJobs { unit_files, are_held: true })?;
            }
            let is_healthy = self.finish_boot()?;
            // A boot with a failed unit is not saved. The unit may have failed by bad luck, and the
            // snapshot would repeat that failure in every later run.
            if is_healthy && self.has_empty_disks {
                snapshots.save(BootLayer::Ready);
            }
        }
        network.switch.end_isolation(node.machine_id);
        self.finish(stages)?;
        Ok(restored_layer
            .map_or("cold".into(), |layer| format!("from the {} snapshot", layer.name())))
    }

    /// Switches the machine on without a snapshot.
    fn power_on(&self) -> Result<()> {
        self.node.log.begin_boot();
        LaunchedMachine::launch(self.network, self.node, None)?.attach_to(self.node);
        Ok(())
    }

    fn enter_root(&self) -> Result<()> {
        let manifest = &self.node.manifest;
        let keeps_run = manifest.runs_image() && !manifest.systemd;
        self.run(AgentCommand::EnterRoot { shows_layers: manifest.tracks_changes, keeps_run })
    }

    /// Has systemd start only the early units, which many machines have in common. If systemd has
    /// started more than those units, this returns the agent's description of what went wrong.
    fn run_early_boot(
        &self,
        early_boot: &EarlyBoot,
        stages: &SetupStages,
    ) -> Result<Option<String>> {
        self.run(AgentCommand::Configure { setup: Box::new(stages.early.clone()), first: true })?;
        self.run(AgentCommand::StartSystemd { only: Some(early_boot.units.clone()) })?;
        self.try_run(AgentCommand::FinishEarlyBoot(early_boot.services.clone()))
    }

    /// Gives the machine its own configuration, and has systemd start the rest of its boot, if it has
    /// systemd. Returns whether systemd holds the machine's jobs back, in which case the caller must
    /// send `InstallJobs` to start them.
    fn start_system(&self, early_boot: Option<&EarlyBoot>, stages: &SetupStages) -> Result<bool> {
        let has_systemd = self.node.manifest.systemd;
        let is_first_boot = !self.node.state().has_booted_before;
        self.run(self.set_environment())?;
        self.run(AgentCommand::Configure {
            setup: Box::new(stages.late.clone()),
            first: is_first_boot,
        })?;
        let mut are_jobs_held = false;
        if let Some(early_boot) = early_boot {
            let mut changed = stages.late_units();
            if !stages.job_units.is_empty() {
                are_jobs_held =
                    self.try_run(AgentCommand::HoldJobs(stages.job_unit_names()))?.is_none();
                if !are_jobs_held {
                    let unit_files = stages.job_units.clone();
                    self.run(AgentCommand::InstallJobs { unit_files, are_held: false })?;
                    changed.extend(stages.job_unit_names());
                }
            }
            self.run(AgentCommand::StartServices { changed, reload: early_boot.needs_reload })?;
        } else if has_systemd {
            self.run(AgentCommand::StartSystemd { only: None })?;
            self.run(self.set_environment())?;
        }
        Ok(are_jobs_held)
    }

    /// Waits for the end of systemd's boot, and returns whether no unit has failed. Such a failure is not
    /// an error here, because it may be what the script is testing.
    fn finish_boot(&self) -> Result<bool> {
        Ok(!self.node.manifest.systemd || self.has_status_zero(AgentCommand::FinishBoot)?)
    }

    /// Sends a request, and returns whether it has ended with the status 0.
    fn has_status_zero(&self, command: AgentCommand) -> Result<bool> {
        let end = self.network.agent(self.node).send(command, self.deadline)?;
        Ok(matches!(end, RequestEnd::Done(0)))
    }

    /// Does what no boot snapshot holds: it starts measuring coverage, and starts the machine's
    /// background programs (its option `jobs`) unless systemd has started them.
    fn finish(&self, stages: SetupStages) -> Result<()> {
        let node = self.node;
        node.state().has_booted_before = true;
        if let Some(instrumentation) = &self.network.context.instrumentation {
            self.run(AgentCommand::StartInstrumentation(
                instrumentation.programs_by_machine[node.machine_id].clone(),
            ))?;
            node.log.counters.lock().expects_dump = true;
        }
        if !stages.jobs.is_empty() {
            self.run(AgentCommand::StartJobs(stages.jobs))?;
        }
        Ok(())
    }

    fn set_environment(&self) -> AgentCommand {
        AgentCommand::SetEnvironment(self.node.manifest.environment.clone())
    }

    /// Sends a request that the agent has to carry out.
    fn run(&self, command: AgentCommand) -> Result<()> {
        match self.try_run(command)? {
            Some(reason) => Err(self.boot_error(&reason)),
            None => Ok(()),
        }
    }

    /// Sends a request. If the agent refuses it, returns the agent's reason.
    fn try_run(&self, command: AgentCommand) -> Result<Option<String>> {
        match self.network.agent(self.node).send(command, self.deadline)? {
            RequestEnd::Done(_) => Ok(None),
            RequestEnd::Refused(reason) => Ok(Some(reason)),
            RequestEnd::TimedOut => {
                Err(self.boot_error(&format!("it did not answer within {:.0?}", self.timeout)))
            }
            RequestEnd::MachineOff => Err(self.boot_error("it went off")),
        }
    }

    fn boot_error(&self, problem: &str) -> Error {
        let console = self.node.log.quote_console();
        Error::failure(format!("{} did not start: {problem}{console}", self.node.name()))
    }
}

/// A machine that is switched on, but that is not yet stored in its node. So the test does not fail if
/// the machine stops, and dropping this value leaves the node as it was.
struct LaunchedMachine {
    machine: Arc<dyn Machine>,
    disks: Arc<Disks>,
}

impl LaunchedMachine {
    /// Switches a machine on with the node's disks. At the first boot, the disks are created,
    /// either empty or from `image`, which is the machine's state in a snapshot. A machine that is
    /// restored from an image stays paused.
    fn launch(
        network: &TestNetwork<'_>,
        node: &NetworkNode,
        image: Option<&MachineImage>,
    ) -> Result<Self> {
        let existing_disks = node.state().disks.clone();
        let disks = match existing_disks {
            Some(disks) => disks,
            None => {
                let backend = network.context.backends.for_machine(&node.manifest);
                Arc::new(backend.prepare(&node.manifest, image)?)
            }
        };
        Ok(Self { machine: network.launch(node, disks.clone(), image)?, disks })
    }

    /// Makes this the running machine of `node`.
    fn attach_to(self, node: &NetworkNode) {
        let mut state = node.state();
        state.machine = Some(self.machine);
        state.disks = Some(self.disks);
        state.unexpected_end = None;
        state.is_paused = false;
        state.is_shutting_down = false;
        state.needs_restart = false;
        state.relayed_progress.clear();
    }
}
