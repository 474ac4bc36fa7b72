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
    /// A command that may pause the guest is under way.
    may_pause: bool,
    /// The guest has been paused although no command asked for that.
    has_paused_itself: bool,
    /// The first I/O error of the host for which QEMU has paused the guest.
    disk_error: Option<String>,
    reason_for_end: Option<String>,
    /// Since when nothing in the guest has had the agent's port open.
    port_closed: Option<Instant>,
}

impl Monitor {
    pub(super) fn connect(mut socket: UnixStream) -> Result<Self> {
        // No event is sent before this. If QEMU has ended already, its status says why.
        let _ = socket.write_all(b"{\"execute\": \"qmp_capabilities\"}\n");
        socket.set_write_timeout(Some(PATIENCE)).context("create a socket")?;
        let (reader, heard) =
            (socket.try_clone().context("copy a socket")?, Arc::<Mutex<Heard>>::default());
        let ((sender, answers), shared) = (mpsc::channel(), heard.clone());
        let listener = Mutex::new(Some(thread::spawn(move || listen(reader, &sender, &shared))));
        Ok(Self { socket, answers: Mutex::new((answers, 0)), heard, listener })
    }

    pub(super) fn execute(&self, command: &str, arguments: Value) -> Result<Value> {
        let (answers, id) = &mut *held(&self.answers);
        *id += 1;
        let request = json!({ "execute": command, "arguments": arguments, "id": id });
        // QEMU sends the event STOP before it answers the command that has caused the event.
        held(&self.heard).may_pause = matches!(command, "stop" | "human-monitor-command");
        let _ = (&self.socket).write_all(format!("{request}\n").as_bytes());
        let end = Instant::now() + PATIENCE;
        let mut all = std::iter::from_fn(|| {
            answers.recv_timeout(end.saturating_duration_since(Instant::now())).ok()
        });
        let answer = all.find(|answer| answer["id"] == *id);
        let mut answer = answer.ok_or_else(|| Error::failure("QEMU does not answer"))?;
        match answer["error"]["desc"].as_str() {
            Some(problem) => Err(Error::failure(problem)),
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

    /// Why QEMU has paused the guest without being asked to, if it has.
    pub(super) fn unrequested_pause(&self) -> Option<String> {
        let heard = held(&self.heard);
        if heard.disk_error.is_some() || !heard.has_paused_itself {
            return heard.disk_error.clone();
        }
        drop(heard);
        let answer = self.execute("query-status", json!({})).unwrap_or_default();
        Some(format!(
            "QEMU has paused it, in the state '{}'",
            answer["status"].as_str().unwrap_or("unknown")
        ))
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
            held(heard).may_pause = false;
            let _ = answers.send(message);
        } else if let Some(name) = message.get("event") {
            let mut heard = held(heard);
            if name == "SHUTDOWN" {
                heard.reason_for_end = message["data"]["reason"].as_str().map(str::to_owned);
            }
            if name == "STOP" && !heard.may_pause {
                heard.has_paused_itself = true;
            }
            if name == "BLOCK_IO_ERROR" && message["data"]["action"] == "stop" {
                heard.disk_error.get_or_insert_with(|| describe_disk_error(&message["data"]));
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

/// `data` is that of the event BLOCK_IO_ERROR.
fn describe_disk_error(data: &Value) -> String {
    let [operation, reason] = ["operation", "reason"].map(|key| data[key].as_str().unwrap_or("?"));
    format!("the host cannot {operation} its disk image, which is in the store's folder: {reason}")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stands in for a QEMU that sends `events` before it answers each command, and is in the state
    /// "internal-error".
    fn monitor(events: &'static str) -> Monitor {
        let (ours, theirs) = UnixStream::pair().unwrap();
        thread::spawn(move || {
            for line in BufReader::new(&theirs).lines().map_while(|line| line.ok()).skip(1) {
                let id = &serde_json::from_str::<Value>(&line).unwrap()["id"];
                let answer = json!({ "id": id, "return": { "status": "internal-error" } });
                writeln!(&theirs, "{events}\n{answer}").unwrap();
            }
        });
        Monitor::connect(ours).unwrap()
    }

    #[test]
    fn only_a_pause_that_no_command_has_asked_for_is_a_fault() {
        let monitor = monitor(r#"{"event": "STOP"}"#);
        for command in ["stop", "human-monitor-command"] {
            monitor.execute(command, json!({})).unwrap();
            assert_eq!(monitor.unrequested_pause(), None);
        }
        monitor.execute("set_link", json!({})).unwrap();
        assert!(monitor.unrequested_pause().unwrap().contains("'internal-error'"));
    }

    #[test]
    fn a_full_disk_is_a_fault_even_during_a_requested_pause() {
        let monitor = monitor(
            r#"{"event": "BLOCK_IO_ERROR", "data": {"action": "stop", "operation": "write", "reason": "No space left on device"}}"#,
        );
        monitor.freeze(true).unwrap();
        assert!(monitor.unrequested_pause().unwrap().ends_with("No space left on device"));
    }
}
