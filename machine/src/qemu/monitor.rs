//! QEMU's machine protocol, QMP: a line of JSON for each command, answer and event.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use store_core::{Context, Error, Result};

use crate::held;

const PATIENCE: Duration = Duration::from_secs(30);
const LINE_LIMIT: u64 = 16 << 20;
/// A guest can cause events without end, so only the latest are kept.
const EVENTS_KEPT: usize = 1024;

pub(super) struct Monitor {
    socket: UnixStream,
    /// The answers, and the number of the last command.
    answers: Mutex<(Receiver<Value>, u64)>,
    heard: Arc<Mutex<Heard>>,
    listener: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct Heard {
    events: VecDeque<Value>,
    unwanted: Option<&'static str>,
    reason_for_end: Option<String>,
    /// Since when nothing in the guest has had the agent's port open.
    port_closed: Option<Instant>,
}

impl Monitor {
    pub(super) fn connect(mut socket: UnixStream) -> Result<Self> {
        // No event is sent before this. If QEMU has ended already, its status says why.
        let _ = socket.write_all(b"{\"execute\": \"qmp_capabilities\"}\n");
        socket.set_write_timeout(Some(PATIENCE)).to("create a socket")?;
        let (reader, heard) =
            (socket.try_clone().to("copy a socket")?, Arc::<Mutex<Heard>>::default());
        let ((sender, answers), shared) = (mpsc::channel(), heard.clone());
        let listener = Mutex::new(Some(thread::spawn(move || listen(reader, &sender, &shared))));
        Ok(Self { socket, answers: Mutex::new((answers, 0)), heard, listener })
    }

    pub(super) fn execute(&self, command: &str, arguments: Value) -> Result<Value> {
        let (answers, id) = &mut *held(&self.answers);
        *id += 1;
        let request = json!({ "execute": command, "arguments": arguments, "id": id });
        let _ = (&self.socket).write_all(format!("{request}\n").as_bytes());
        let end = Instant::now() + PATIENCE;
        let mut all = std::iter::from_fn(|| {
            answers.recv_timeout(end.saturating_duration_since(Instant::now())).ok()
        });
        let answer = all.find(|answer| answer["id"] == *id);
        let mut answer = answer.ok_or_else(|| Error::work("QEMU does not answer"))?;
        match answer["error"]["desc"].as_str() {
            Some(problem) => Err(Error::work(problem)),
            None => Ok(answer["return"].take()),
        }
    }

    pub(super) fn next_event(&self) -> Option<Value> {
        held(&self.heard).events.pop_front()
    }

    /// Those that have not been taken.
    pub(super) fn events(&self) -> VecDeque<Value> {
        held(&self.heard).events.clone()
    }

    pub(super) fn set_events(&self, events: VecDeque<Value>) {
        held(&self.heard).events = events;
    }

    /// Stops or continues the guest, and keeps the event that says so from the script.
    pub(super) fn freeze(&self, frozen: bool) -> Result<()> {
        let (command, event) = if frozen { ("stop", "STOP") } else { ("cont", "RESUME") };
        held(&self.heard).unwanted = Some(event);
        let result = self.execute(command, json!({}));
        held(&self.heard).unwanted = None;
        result.map(drop)
    }

    pub(super) fn port_closed(&self) -> Option<Instant> {
        held(&self.heard).port_closed
    }

    /// For a QEMU that has ended: the reason that it gave.
    pub(super) fn last_words(&self) -> Option<String> {
        held(&self.listener).take().map(JoinHandle::join);
        held(&self.heard).reason_for_end.clone()
    }
}

fn listen(socket: UnixStream, answers: &Sender<Value>, heard: &Mutex<Heard>) {
    let (mut socket, mut line) = (BufReader::new(socket), Vec::new());
    while let Ok(1..) = socket.by_ref().take(LINE_LIMIT).read_until(b'\n', &mut line) {
        let message: Value = serde_json::from_slice(&std::mem::take(&mut line)).unwrap_or_default();
        if message.get("id").is_some() {
            let _ = answers.send(message);
        } else if let Some(name) = message.get("event") {
            let mut heard = held(heard);
            if name == "SHUTDOWN" {
                heard.reason_for_end = message["data"]["reason"].as_str().map(str::to_owned);
            }
            if name == "VSERPORT_CHANGE" {
                heard.port_closed = (message["data"]["open"] == false).then(Instant::now);
            }
            if heard.unwanted == name.as_str() {
                continue;
            }
            if heard.events.len() == EVENTS_KEPT {
                heard.events.pop_front();
            }
            heard.events.push_back(message);
        }
    }
}
