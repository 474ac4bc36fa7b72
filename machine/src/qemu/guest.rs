//! Implements [`Machine`] for one running QEMU process.
//!
//! The *agent* is our program inside each machine, which carries out the host's requests. QMP is
//! QEMU's control protocol.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use store_core::{Context, Error, Result};
use store_vmimage::{ChangedVolume, Volume};

use super::arguments::{self, MACHINE_DIR};
use super::migration::{self, DeviceState, SavedMachine};
use super::process::{KILLED, QemuConnections, QemuProcess};
use super::qmp::QmpClient;
use super::{keys, output_file};
use crate::agent::SavedConnection;
use crate::console::Console;
use crate::disks::NbdServer;
use crate::{AgentClient, Machine, Observer, StopReason};

const SCREENSHOT: &str = "screen.png";

/// A guest that a test is connected to. Dropping it kills QEMU.
pub(super) struct QemuGuest {
    process: QemuProcess,
    agent: AgentClient,
    agent_peer: UnixStream,
    monitor: QmpClient,
    keyboard: UnixStream,
    console: Console,
    /// The ID of the next request to the agent at the latest [`Machine::capture`]. It is `None` if QEMU had
    /// not read all earlier requests by then.
    request_id_at_capture: Mutex<Option<u32>>,
    /// Is set if the RAM has been lost, because it could not be mapped again after a snapshot.
    ram_fault: OnceLock<String>,
    /// Serialises screenshots, which all use the same file.
    screenshot_lock: Mutex<()>,
    /// Whether losing the agent is a fault. This is false for a system that was booted from a disk,
    /// because such a system stops its agent like any other service.
    pub needs_agent: bool,
}

impl QemuGuest {
    /// Connects to a new QEMU. `connection` comes from a snapshot, or is the default value for a guest
    /// that is booting.
    pub(super) fn connect(
        process: QemuProcess,
        connections: QemuConnections,
        connection: SavedConnection,
        observer: Arc<dyn Observer>,
    ) -> Result<Self> {
        let QemuConnections { agent, agent_peer, monitor, keyboard, console, .. } = connections;
        keyboard.set_write_timeout(Some(Duration::from_secs(10))).context("create a socket")?;
        let agent = AgentClient::connect(agent, connection, observer.clone())?;
        let monitor = QmpClient::connect(monitor, observer.clone())?;
        let console = Console::listen(console, observer);
        Ok(Self {
            process,
            agent,
            agent_peer,
            monitor,
            keyboard,
            console,
            request_id_at_capture: Mutex::default(),
            ram_fault: OnceLock::new(),
            screenshot_lock: Mutex::default(),
            needs_agent: true,
        })
    }

    /// Loads the saved RAM and devices into a QEMU that waits for them.
    pub(super) fn load(&self, ram: Volume, devices: DeviceState) -> Result<()> {
        // The first step also waits until QEMU has finished starting, and so has set up the RAM.
        let result =
            migration::configure(&self.monitor).and_then(|()| self.process.ram.map(ram)).and_then(
                |()| migration::load(&self.monitor, &self.process.machine_directory(), devices),
            );
        result.map_err(|error| {
            // QEMU exits if the state does not fit its devices.
            match self.process.sandbox.wait_timeout(Duration::from_millis(100)) {
                Some(status) if status.signal() == Some(libc::SIGKILL) => Error::host(KILLED),
                Some(status) => Error::failure(format!(
                    "QEMU rejects the saved device state, and exits with {status}"
                )),
                None => error,
            }
        })
    }
}

impl Machine for QemuGuest {
    fn agent(&self) -> &AgentClient {
        &self.agent
    }

    fn ended(&self) -> Option<StopReason> {
        if let Some(fault) = self.agent.fault() {
            return Some(StopReason::Fault(fault.to_owned()));
        }
        if let Some(fault) = self.process.file_server.first_error() {
            return Some(StopReason::HostFault(format!(
                "the host cannot serve its files: {fault}"
            )));
        }
        let disk_fault = self.process.disk_servers.iter().find_map(NbdServer::first_error);
        if let Some(fault) = disk_fault.or(self.ram_fault.get().map(String::as_str)) {
            return Some(StopReason::HostFault(fault.to_owned()));
        }
        let Some(status) = self.process.sandbox.wait_timeout(Duration::ZERO) else {
            if let Some(cause) = self.monitor.unrequested_pause() {
                return Some(StopReason::HostFault(cause));
            }
            if !self.needs_agent {
                return None;
            }
            return StopReason::without_agent(self.monitor.port_closed()?);
        };
        self.console.finish();
        Some(match self.monitor.wait_for_shutdown_reason().as_deref() {
            Some("guest-reset") => StopReason::Reset,
            Some("guest-shutdown" | "host-qmp-quit") => StopReason::PoweredOff,
            Some("host-signal") => StopReason::HostFault("QEMU was ended by a signal".into()),
            _ if status.signal() == Some(libc::SIGKILL) => StopReason::HostFault(KILLED.into()),
            _ => StopReason::Fault(format!("QEMU ended with {status}")),
        })
    }

    fn kill(&self) {
        self.process.sandbox.kill();
        self.process.sandbox.wait();
        for server in &self.process.disk_servers {
            server.stop();
        }
        self.console.finish();
    }

    fn set_paused(&self, paused: bool) -> Result<()> {
        self.monitor.execute(if paused { "stop" } else { "cont" }, json!({})).map(drop)
    }

    fn set_frozen(&self, frozen: bool) -> Result<()> {
        self.monitor.freeze(frozen)
    }

    fn capture(&self) -> Result<Vec<u8>> {
        let request_id = self.agent.next_request_id();
        // QEMU may still hold output for the agent's socket, and writes it as soon as there is
        // room. So the connection is drained both before and after the devices are saved.
        let undelivered = self.agent.save_state(&self.agent_peer)?.undelivered;
        migration::configure(&self.monitor)?;
        let devices = migration::save(&self.monitor, &self.process.machine_directory())?;
        self.console.drain()?;
        let connection = self.agent.save_state(&self.agent_peer)?;
        // If QEMU has read request bytes meanwhile, it is unknown whether the saved devices contain
        // them.
        if !connection.undelivered.starts_with(&undelivered) {
            return Err(Error::failure(
                "QEMU has read requests to an agent while it was being saved",
            ));
        }
        *self.request_id_at_capture.lock() = undelivered.is_empty().then_some(request_id);
        Ok(SavedMachine { connection, devices }.encode())
    }

    fn changed_ram(&self) -> Result<ChangedVolume<'_>> {
        self.process.ram.changes()
    }

    fn rebase_ram(&self, saved: Volume) -> Result<()> {
        // QEMU copies requests for the agent into the RAM even while the guest is paused. If it may have
        // done so since the guest was saved, the guest keeps its own pages.
        let request_id = self.request_id_at_capture.lock().take();
        let Some(_held_requests) = request_id.and_then(|id| self.agent.hold_requests(id)) else {
            return Ok(());
        };
        self.process.ram.map(saved).inspect_err(|error| {
            if self.process.ram.is_lost() {
                let _ = self.ram_fault.set(error.message.clone());
                self.kill();
            }
        })
    }

    fn private_memory(&self) -> u64 {
        self.process.ram.private_bytes()
    }

    fn set_link(&self, up: bool) -> Result<()> {
        let interface = arguments::interface_id(0);
        self.monitor.execute("set_link", json!({ "name": interface, "up": up })).map(drop)
    }

    fn type_on_console(&self, bytes: &[u8]) -> Result<()> {
        (&self.keyboard).write_all(bytes).map_err(|_| Error::failure("its console takes no input"))
    }

    fn press(&self, keys: &str) -> Result<()> {
        self.monitor.execute("input-send-event", json!({ "events": keys::events(keys)? })).map(drop)
    }

    fn screenshot(&self) -> Result<Vec<u8>> {
        let _guard = self.screenshot_lock.lock();
        let filename = format!("{MACHINE_DIR}/{SCREENSHOT}");
        self.monitor.execute("screendump", json!({ "filename": filename, "format": "png" }))?;
        output_file::read(&self.process.machine_directory().join(SCREENSHOT))
    }

    fn monitor(&self, command: &str) -> Result<String> {
        let output =
            self.monitor.execute("human-monitor-command", json!({ "command-line": command }));
        Ok(output?.as_str().unwrap_or_default().to_owned())
    }

    fn next_event(&self) -> Option<Value> {
        self.monitor.next_event()
    }
}

impl Drop for QemuGuest {
    fn drop(&mut self) {
        self.kill();
    }
}
