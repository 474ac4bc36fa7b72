//! One machine of a test, through all its boots.

use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};
use store_core::{Error, ErrorCategory, Result};
use store_machine::{Disks, End, Machine, Station};
use store_vmimage::{Image, Manifest};

use crate::held;
use crate::logs::{Log, MachineLog};
use crate::network::Clock;
use crate::watches;

pub(crate) struct Node {
    pub station: Station,
    pub manifest: Arc<Manifest>,
    pub log: Arc<MachineLog>,
    /// Held while it is started or shut down.
    pub switching: Mutex<()>,
    state: Mutex<State>,
}

/// A step snapshot has what is not skipped, beside the machine's image.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct State {
    /// `None` while it is off.
    #[serde(skip)]
    pub machine: Option<Arc<dyn Machine>>,
    /// How it has stopped by itself, until the script shows that it expected that.
    pub halt: Option<End>,
    pub is_paused: bool,
    /// Its stop was asked for.
    pub is_stopping: bool,
    /// It is started again if it restarts itself.
    pub may_restart: bool,
    pub wants_start: bool,
    /// Its disks, from its first start on.
    #[serde(skip)]
    pub disks: Option<Arc<Disks>>,
    /// What it was last restored from or saved to. The next image stores only what differs.
    #[serde(skip)]
    pub image: Option<Image>,
    pub is_configured: bool,
    /// Which of its further disks it boots from.
    pub disk: Option<usize>,
}

impl Node {
    pub(crate) fn new(
        station: Station,
        manifest: Arc<Manifest>,
        log: &Log,
        clock: Arc<Clock>,
    ) -> Result<Self> {
        let (log, (switching, state)) =
            (Arc::new(MachineLog::new(log, &manifest, clock)?), Default::default());
        Ok(Self { station, manifest, log, switching, state })
    }

    pub(crate) fn name(&self) -> &str {
        &self.manifest.name
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        held(&self.state)
    }

    pub(crate) fn machine(&self) -> Option<Arc<dyn Machine>> {
        self.state().machine.clone()
    }

    pub(crate) fn has_systemd(&self) -> bool {
        self.manifest.systemd || self.state().disk.is_some()
    }

    pub(crate) fn has_screen(&self) -> bool {
        self.manifest.hardware.graphics || self.state().disk.is_some()
    }

    /// Pulls the plug. The disks stay as they are.
    pub(crate) fn crash(&self) {
        let mut state = self.state();
        state.machine.take().inspect(|machine| machine.kill());
        (state.halt, state.wants_start) = (None, false);
        self.log.end_harvests();
        self.log.watches.ledger().end(None, watches::End::Off);
    }

    /// Notices whether it has stopped, and fails if that was not in order.
    pub(crate) fn look(&self, log: &Log) -> Result<()> {
        self.log.check_findings()?;
        let mut state = self.state();
        let Some(machine) = &state.machine else { return Ok(()) };
        let hung = || self.log.has_hung_in_panic().then_some(End::Reset);
        let Some(end) = machine.ended().or_else(hung) else { return Ok(()) };
        self.log.is_harvest_due().then(|| machine.agent().drain());
        if self.log.is_harvest_due() {
            self.log.note_loss("it has gone off without shutting down");
        }
        self.log.end_harvests();
        self.log.watches.ledger().end(None, watches::End::Off);
        state.machine.take().inspect(|machine| machine.kill());
        match (end, self.log.panic()) {
            (End::HostFault(fault), _) => {
                return Err(self.stopped(&fault).with_category(ErrorCategory::Host));
            }
            (End::Reset, Some(why)) => {
                return Err(self.stopped(&format!("its kernel panicked ({why})")));
            }
            (End::Fault(fault), _) => return Err(self.stopped(&fault)),
            _ if state.is_stopping => {}
            (End::Reset, _) if state.may_restart => state.wants_start = true,
            (end, _) => {
                log.show(&format!("{}: {}", self.name(), describe(&end)));
                state.halt = Some(end);
            }
        }
        self.log.check_findings()
    }

    /// Fails if it has stopped by itself, and the script did not expect that.
    pub(crate) fn check_expected(&self) -> Result<()> {
        self.check_running().inspect_err(|_| self.state().halt = None)
    }

    /// The same, but the script can still show that it did.
    pub(crate) fn check_running(&self) -> Result<()> {
        let Some(end) = self.state().halt.clone() else { return Ok(()) };
        Err(self.stopped(describe(&end)).hint(match end {
            End::Reset => "if it is meant to, start it with allow_reboot=True, or call reboot()",
            _ => "if it is meant to, call wait_for_shutdown()",
        }))
    }

    fn stopped(&self, cause: &str) -> Error {
        Error::failure(format!("{} stopped: {cause}{}", self.name(), self.log.console_tail()))
    }
}

fn describe(end: &End) -> &'static str {
    if *end == End::Reset { "it has restarted itself" } else { "it has switched itself off" }
}
