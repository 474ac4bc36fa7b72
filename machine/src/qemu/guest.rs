//! One QEMU that was started.

use std::io::{PipeReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use serde_json::{Value, json};
use store_core::{Context, Error, Result, Scratch};
use store_fuse::VirtioFs;
use store_sandbox::{Process, Sandbox};

use super::arguments::{FIRST_PORT_FD, MACHINE};
use super::monitor::Monitor;
use super::{keys, sandbox_error};
use crate::{Agent, End, Machine, Observer, held};

/// A machine that is going off may lose its agent so long before.
const LAST_BREATH: Duration = Duration::from_secs(3);
const SCREENSHOT: &str = "screen.png";
const SCREENSHOT_LIMIT: u64 = 256 << 20;

/// Our ends of what QEMU is handed.
pub(super) struct Lines {
    pub agent: UnixStream,
    pub monitor: UnixStream,
    /// The serial console's input.
    pub keyboard: UnixStream,
    pub console: PipeReader,
}

/// The root and the disks, which a trial does without.
pub(super) type Storage = Option<(VirtioFs, Arc<Scratch>)>;

pub(super) struct Guest {
    process: Process,
    agent: Agent,
    monitor: Monitor,
    keyboard: UnixStream,
    console: Mutex<Option<JoinHandle<()>>>,
    camera: Mutex<()>,
    storage: Storage,
    /// A system on a disk stops its agent like any service.
    pub needs_agent: bool,
}

impl Guest {
    pub(super) fn start(
        sandbox: Sandbox,
        lines: Lines,
        storage: Storage,
        observer: Arc<dyn Observer>,
    ) -> Result<Self> {
        let Lines { agent, monitor, keyboard, console } = lines;
        keyboard.set_write_timeout(Some(Duration::from_secs(10))).to("create a socket")?;
        let process = sandbox.spawn().map_err(sandbox_error)?;
        let (agent, monitor) =
            (Agent::connect(agent, observer.clone())?, Monitor::connect(monitor)?);
        let console = Mutex::new(Some(thread::spawn(move || relay(console, observer.as_ref()))));
        Ok(Self {
            process,
            agent,
            monitor,
            keyboard,
            console,
            camera: Mutex::default(),
            storage,
            needs_agent: true,
        })
    }

    fn finish_console(&self) {
        held(&self.console).take().map(JoinHandle::join);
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
            return Some(End::Fault(format!("the host cannot serve its files: {fault}")));
        }
        let Some(status) = self.process.wait_timeout(Duration::ZERO) else {
            let is_gone = self.needs_agent && self.monitor.port_closed()?.elapsed() > LAST_BREATH;
            return is_gone.then(|| End::Fault("something in it has killed its agent".into()));
        };
        self.finish_console();
        Some(match self.monitor.last_words().as_deref() {
            Some("guest-reset") => End::Reset,
            Some("guest-shutdown" | "host-qmp-quit") => End::PoweredOff,
            Some("host-signal") => End::Fault("QEMU was ended by a signal".into()),
            _ => End::Fault(format!("QEMU ended with {status}")),
        })
    }

    fn kill(&self) {
        self.process.kill();
        self.process.wait();
        self.finish_console();
    }

    fn set_paused(&self, paused: bool) -> Result<()> {
        self.monitor.execute(if paused { "stop" } else { "cont" }, json!({})).map(drop)
    }

    fn set_link(&self, up: bool) -> Result<()> {
        let card = format!("card{FIRST_PORT_FD}");
        self.monitor.execute("set_link", json!({ "name": card, "up": up })).map(drop)
    }

    fn type_on_console(&self, bytes: &[u8]) -> Result<()> {
        (&self.keyboard).write_all(bytes).map_err(|_| Error::work("its console takes no input"))
    }

    fn press(&self, keys: &str) -> Result<()> {
        self.monitor.execute("input-send-event", json!({ "events": keys::events(keys)? })).map(drop)
    }

    fn screenshot(&self) -> Result<Vec<u8>> {
        let (_, folder) = self.storage.as_ref().ok_or_else(|| Error::work("it has no screen"))?;
        let (_alone, file) = (held(&self.camera), folder.join(SCREENSHOT));
        let filename = format!("{MACHINE}/{SCREENSHOT}");
        self.monitor.execute("screendump", json!({ "filename": filename, "format": "png" }))?;
        // A link would lead to the host's files.
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let picture =
            std::fs::File::from(rustix::fs::open(&file, flags, Mode::empty()).at("read", &file)?);
        let mut bytes = Vec::new();
        picture.take(SCREENSHOT_LIMIT).read_to_end(&mut bytes).at("read", &file).map(|_| bytes)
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

fn relay(mut console: PipeReader, observer: &dyn Observer) {
    let mut buffer = [0; 4096];
    while let Ok(length @ 1..) = console.read(&mut buffer) {
        observer.console(&buffer[..length]);
    }
}
