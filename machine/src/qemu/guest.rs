//! One QEMU that was started.

use std::fs::File;
use std::io::{PipeReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use serde_json::{Value, json};
use store_core::{Context, Error, Result, Scratch};
use store_fuse::VirtioFs;
use store_sandbox::{Process, Sandbox};

use super::arguments::{FIRST_PORT_FD, MACHINE};
use super::keys;
use super::migration::{self, Devices, Saved};
use super::monitor::Monitor;
use crate::agent::Line;
use crate::console::Console;
use crate::{Agent, Disks, End, Machine, Observer, held, sandbox_error};

const SCREENSHOT: &str = "screen.png";
/// For a file that QEMU has written.
const FILE_LIMIT: u64 = 256 << 20;

/// Our ends of what QEMU is handed.
pub(super) struct Lines {
    pub agent: UnixStream,
    /// A copy of QEMU's end of that socket, in which a snapshot finds what QEMU has not read.
    pub agent_peer: UnixStream,
    pub monitor: UnixStream,
    /// The serial console's input.
    pub keyboard: UnixStream,
    pub console: PipeReader,
    pub ram: File,
}

/// The root and the disks, which a trial does without.
type Storage = Option<(VirtioFs, Arc<Disks>)>;

pub(super) struct Guest {
    process: Process,
    agent: Agent,
    agent_peer: UnixStream,
    monitor: Monitor,
    keyboard: UnixStream,
    console: Console,
    ram: File,
    camera: Mutex<()>,
    storage: Storage,
    /// A system on a disk stops its agent like any service.
    pub needs_agent: bool,
}

impl Guest {
    pub(super) fn start(
        sandbox: Sandbox,
        lines: Lines,
        line: Line,
        storage: Storage,
        observer: Arc<dyn Observer>,
    ) -> Result<Self> {
        let Lines { agent, agent_peer, monitor, keyboard, console, ram } = lines;
        keyboard.set_write_timeout(Some(Duration::from_secs(10))).context("create a socket")?;
        let process = sandbox.spawn().map_err(sandbox_error)?;
        let (agent, monitor) =
            (Agent::connect(agent, line, observer.clone())?, Monitor::connect(monitor)?);
        let console = Console::listen(console, observer);
        Ok(Self {
            process,
            agent,
            agent_peer,
            monitor,
            keyboard,
            console,
            ram,
            camera: Mutex::default(),
            storage,
            needs_agent: true,
        })
    }

    /// For a QEMU that waits for a migration, once its RAM is filled.
    pub(super) fn load(&self, devices: Devices) -> Result<()> {
        migration::load(&self.monitor, self.folder()?, devices).map_err(|error| {
            // It ends if the state does not fit.
            match self.process.wait_timeout(Duration::from_millis(100)) {
                Some(status) => Error::failure(format!("QEMU refuses it, and ends with {status}")),
                None => error,
            }
        })
    }

    fn folder(&self) -> Result<&Scratch> {
        self.storage
            .as_ref()
            .map(|it| &it.1.folder)
            .ok_or_else(|| Error::failure("it has no disks"))
    }
}

impl Machine for Guest {
    fn agent(&self) -> &Agent {
        &self.agent
    }

    fn ended(&self) -> Option<End> {
        if let Some(fault) = self.agent.fault() {
            return Some(End::Fault(fault.to_owned()));
        }
        if let Some(fault) = self.storage.as_ref().and_then(|(files, _)| files.fault()) {
            return Some(End::HostFault(format!("the host cannot serve its files: {fault}")));
        }
        let Some(status) = self.process.wait_timeout(Duration::ZERO) else {
            if let Some(cause) = self.monitor.unrequested_pause() {
                return Some(End::HostFault(cause));
            }
            let since = self.needs_agent.then(|| self.monitor.port_closed())??;
            return End::without_agent(since);
        };
        self.console.finish();
        Some(match self.monitor.last_words().as_deref() {
            Some("guest-reset") => End::Reset,
            Some("guest-shutdown" | "host-qmp-quit") => End::PoweredOff,
            Some("host-signal") => End::HostFault("QEMU was ended by a signal".into()),
            _ if status.signal() == Some(libc::SIGKILL) => {
                End::HostFault("QEMU was killed, perhaps because the host is out of memory".into())
            }
            _ => End::Fault(format!("QEMU ended with {status}")),
        })
    }

    fn kill(&self) {
        self.process.kill();
        self.process.wait();
        self.console.finish();
    }

    fn set_paused(&self, paused: bool) -> Result<()> {
        self.monitor.execute(if paused { "stop" } else { "cont" }, json!({})).map(drop)
    }

    fn set_frozen(&self, frozen: bool) -> Result<()> {
        self.monitor.freeze(frozen)
    }

    fn capture(&self) -> Result<Vec<u8>> {
        // What QEMU still holds for the agent's socket, it writes as soon as there is room.
        let undelivered = self.agent.line(&self.agent_peer)?.undelivered;
        let devices = migration::save(&self.monitor, self.folder()?)?;
        self.console.drain()?;
        let line = self.agent.line(&self.agent_peer)?;
        // Bytes that QEMU has taken meanwhile may or may not be in the state of its devices.
        if !line.undelivered.starts_with(&undelivered) {
            return Err(Error::failure(
                "QEMU has read requests to an agent while it was being saved",
            ));
        }
        Ok(Saved { line, devices }.encode())
    }

    fn ram(&self) -> Option<&File> {
        Some(&self.ram)
    }

    fn set_link(&self, up: bool) -> Result<()> {
        let card = format!("card{FIRST_PORT_FD}");
        self.monitor.execute("set_link", json!({ "name": card, "up": up })).map(drop)
    }

    fn type_on_console(&self, bytes: &[u8]) -> Result<()> {
        (&self.keyboard).write_all(bytes).map_err(|_| Error::failure("its console takes no input"))
    }

    fn press(&self, keys: &str) -> Result<()> {
        self.monitor.execute("input-send-event", json!({ "events": keys::events(keys)? })).map(drop)
    }

    fn screenshot(&self) -> Result<Vec<u8>> {
        let _alone = held(&self.camera);
        let filename = format!("{MACHINE}/{SCREENSHOT}");
        self.monitor.execute("screendump", json!({ "filename": filename, "format": "png" }))?;
        read_left_file(&self.folder()?.join(SCREENSHOT))
    }

    fn monitor(&self, command: &str) -> Result<String> {
        let answer =
            self.monitor.execute("human-monitor-command", json!({ "command-line": command }));
        Ok(answer?.as_str().unwrap_or_default().to_owned())
    }

    fn next_event(&self) -> Option<Value> {
        self.monitor.next_event()
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.kill();
        // Only now may the exporter and the disks go.
        self.storage.take();
    }
}

/// Reads a file that QEMU has written. A link would lead to the host's files.
pub(super) fn read_left_file(path: &Path) -> Result<Vec<u8>> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty()).path_context("read", path)?);
    let mut bytes = Vec::new();
    file.take(FILE_LIMIT).read_to_end(&mut bytes).path_context("read", path).map(|_| bytes)
}
