//! One machine of a test's network, through all its boots.
//!
//! A [`NetworkNode`] exists for as long as its network does, whether the machine is on or off. Each
//! boot gives it a new [`Machine`], which is the running virtual machine or container.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use store_agent::{AgentCommand, Dependency, JobId, JobProgress};
use store_core::{Error, ErrorCategory, Result};
use store_machine::{Disks, Machine, MachineId, StopReason};
use store_vmimage::Manifest;

use crate::logs::{BranchLog, MachineLog};
use crate::watches::WatchEnd;

/// A machine's place in a network, with its description (the manifest), its logs and its power
/// state.
pub(crate) struct NetworkNode {
    /// The node's index in its network, by which the virtual switch knows it too.
    pub machine_id: MachineId,
    pub manifest: Arc<Manifest>,
    pub log: Arc<MachineLog>,
    /// Is held while the machine is started, shut down or saved.
    pub power_lock: Mutex<()>,
    state: Mutex<NetworkNodeState>,
}

/// The changing state of a node. A snapshot of the network holds the fields that serde does not
/// skip.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct NetworkNodeState {
    /// `None` while the machine is off.
    #[serde(skip)]
    pub machine: Option<Arc<dyn Machine>>,
    /// How the machine has stopped by itself. It is cleared when the script shows that it expected
    /// the stop, such as with `wait_for_shutdown()`.
    pub unexpected_end: Option<StopReason>,
    pub is_paused: bool,
    /// Whether the script has asked the machine to shut down.
    pub is_shutting_down: bool,
    /// Whether the machine is started again when it reboots itself (`allow_reboot`).
    pub may_reboot: bool,
    /// Whether the machine has rebooted itself, and is yet to be started again.
    pub needs_restart: bool,
    /// `None` until the machine is first started. The disks outlast its boots.
    #[serde(skip)]
    pub disks: Option<Arc<Disks>>,
    /// Whether a boot has completed, and has so set up the users and the files on the machine's
    /// disk.
    pub has_booted_before: bool,
    /// The index of the extra disk from which the machine boots, or `None` if it boots normally,
    /// from the store.
    pub boot_disk: Option<usize>,
    /// What the running machine has been told by [`relay_progress`].
    #[serde(skip)]
    pub relayed_progress: HashMap<JobId, JobProgress>,
}

impl NetworkNode {
    pub(crate) fn new(machine_id: MachineId, manifest: Arc<Manifest>, log: MachineLog) -> Self {
        Self {
            machine_id,
            manifest,
            log: Arc::new(log),
            power_lock: Mutex::default(),
            state: Mutex::default(),
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.manifest.name
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, NetworkNodeState> {
        self.state.lock()
    }

    /// Returns the running machine, or `None` if it is off.
    pub(crate) fn machine(&self) -> Option<Arc<dyn Machine>> {
        self.state().machine.clone()
    }

    pub(crate) fn is_on(&self) -> bool {
        self.state().machine.is_some()
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.state().is_paused
    }

    /// A system that boots from its own disk is assumed to run systemd.
    pub(crate) fn has_systemd(&self) -> bool {
        self.manifest.systemd || self.state().boot_disk.is_some()
    }

    /// A system that boots from its own disk always has a screen, for its firmware and boot loader.
    pub(crate) fn has_screen(&self) -> bool {
        self.manifest.hardware.graphics || self.state().boot_disk.is_some()
    }

    /// Cuts the machine's power. Its disks stay as they are.
    pub(crate) fn kill(&self) {
        let mut state = self.state();
        if let Some(machine) = state.machine.take() {
            machine.kill();
        }
        state.unexpected_end = None;
        state.needs_restart = false;
        self.end_measurements();
    }

    /// Updates the state if the machine has stopped. Fails if it has crashed, if a oneshot job has
    /// failed, or if a sanitizer has reported a bug. It is not an error here if the machine has switched
    /// itself off. [`Self::check_expected_stop`] reports that.
    pub(crate) fn check_health(&self, log: &BranchLog) -> Result<()> {
        self.log.check_sanitizers()?;
        self.log.jobs.check_oneshot_jobs()?;
        let mut state = self.state();
        let Some(machine) = &state.machine else { return Ok(()) };
        let end = match machine.ended() {
            Some(end) => end,
            None if self.log.has_hung_in_panic() => StopReason::Reset,
            None => return Ok(()),
        };
        if self.log.counters.lock().expects_dump {
            // The machine's final coverage counters may still be on their way.
            machine.agent().drain();
            let mut counters = self.log.counters.lock();
            if counters.expects_dump {
                counters.record_loss("it has gone off without shutting down");
            }
        }
        self.end_measurements();
        if let Some(machine) = state.machine.take() {
            machine.kill();
        }

        // A kernel restarts the machine when it panics.
        if end == StopReason::Reset
            && let Some(reason) = self.log.panic_reason()
        {
            return Err(self.stop_error(&format!("its kernel panicked ({reason})")));
        }
        match end {
            StopReason::HostFault(fault) => {
                // QEMU reports the cause of a failed disk write only as text.
                let kind = store_builder::error_kind_in_log(fault.as_bytes());
                return Err(self
                    .stop_error(&fault)
                    .with_category(ErrorCategory::Host)
                    .with_kind(kind));
            }
            StopReason::Fault(fault) => return Err(self.stop_error(&fault)),
            _ if state.is_shutting_down => {}
            StopReason::Reset if state.may_reboot => state.needs_restart = true,
            end => {
                log.show(&format!("{}: {}", self.name(), describe_end(&end)));
                state.unexpected_end = Some(end);
            }
        }
        self.log.check_sanitizers()
    }

    /// Fails, once, if the machine has stopped by itself and the script has not waited for that.
    pub(crate) fn check_expected_stop(&self) -> Result<()> {
        let Some(error) = self.unexpected_stop() else { return Ok(()) };
        self.state().unexpected_end = None;
        Err(error)
    }

    /// Returns the error that [`Self::check_expected_stop`] would return. The stop stays recorded,
    /// so the script can still wait for it.
    pub(crate) fn unexpected_stop(&self) -> Option<Error> {
        let end = self.state().unexpected_end.clone()?;
        let hint = match end {
            StopReason::Reset => {
                "if it is meant to, start it with allow_reboot=True, or call reboot()"
            }
            _ => "if it is meant to, call wait_for_shutdown()",
        };
        Some(self.stop_error(describe_end(&end)).hint(hint))
    }

    /// Stops waiting for coverage counters and for the hits of the script's breakpoints (watches),
    /// because the machine is off.
    fn end_measurements(&self) {
        self.log.counters.lock().stop_expecting();
        self.log.watches.end_all(WatchEnd::MachineOff);
    }

    fn stop_error(&self, cause: &str) -> Error {
        Error::failure(format!("{} stopped: {cause}{}", self.name(), self.log.quote_console()))
    }
}

/// Tells each running machine about any change in the other machines' jobs that its own jobs wait for. A
/// job is a background program from a machine's option `jobs`.
pub(crate) fn relay_progress(nodes: &[Arc<NetworkNode>]) {
    for node in nodes {
        for dependency in node.manifest.setup.jobs.iter().flat_map(|job| &job.after) {
            let Dependency::Job { id, .. } = dependency else { continue };
            let Some(owner) = nodes.iter().find(|other| Some(other.name()) == id.node.as_deref())
            else {
                continue;
            };
            // The lock is taken while the machine boots or is being saved. A later call then tries again.
            let Some(_power_lock) = node.power_lock.try_lock() else { break };
            let progress = match owner.log.jobs.progress(&id.job) {
                _ if !owner.is_on() => JobProgress::Idle,
                // The texts change often, and do not matter to the waiting job.
                JobProgress::Waiting(_) => JobProgress::Idle,
                JobProgress::Started(_) => JobProgress::Started(String::new()),
                progress => progress,
            };
            let mut state = node.state();
            let Some(machine) = state.machine.clone() else { break };
            if state.relayed_progress.insert(id.clone(), progress.clone()).as_ref()
                != Some(&progress)
            {
                machine
                    .agent()
                    .send_without_reply(AgentCommand::SetRemoteProgress(id.clone(), progress));
            }
        }
    }
}

fn describe_end(end: &StopReason) -> &'static str {
    if *end == StopReason::Reset { "it has restarted itself" } else { "it has switched itself off" }
}
