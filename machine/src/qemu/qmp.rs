//! A client for the QEMU Machine Protocol (QMP), in which each command, reply and event is a line
//! of JSON.
//!
//! A thread reads QEMU's messages. It passes replies to the waiting command, queues events for the
//! test script, and notes the events that show why a guest has stopped.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::{Value, json};
use store_core::{Context, Error, Result};

use crate::Observer;

const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_LINE_LENGTH: u64 = 16 << 20;
/// A guest can cause any number of events, so only the latest are kept.
const MAX_QUEUED_EVENTS: usize = 1024;

/// The QMP connection to one QEMU process.
pub(super) struct QmpClient {
    socket: UnixStream,
    /// The channel of replies, and the ID of the latest command. The lock is held for a whole
    /// command.
    replies: Mutex<(Receiver<Value>, u64)>,
    state: Arc<Mutex<EventState>>,
    listener: Mutex<Option<JoinHandle<()>>>,
}

/// What QEMU's events have reported so far.
#[derive(Default)]
struct EventState {
    /// The events that the test script has not taken yet.
    events: VecDeque<Value>,
    /// The name of an event to leave out of `events` for now, because a snapshot causes the event.
    suppressed_event: Option<&'static str>,
    /// Whether a command that may pause the guest is in progress.
    may_pause: bool,
    /// Whether the guest was paused although no command asked for that.
    has_paused_itself: bool,
    /// The reason in the `SHUTDOWN` event, such as "guest-reset".
    shutdown_reason: Option<String>,
    /// When the guest closed the virtio-serial port of the agent, which is our program inside the
    /// guest. It is `None` while the port is open.
    port_closed: Option<Instant>,
}

impl QmpClient {
    /// Starts the reading thread, which tells `observer` of each event that it queues.
    pub(super) fn connect(mut socket: UnixStream, observer: Arc<dyn Observer>) -> Result<Self> {
        // QEMU sends no events before this command. The write fails if QEMU has already exited,
        // which its exit status explains better.
        let _ = socket.write_all(b"{\"execute\": \"qmp_capabilities\"}\n");
        socket.set_write_timeout(Some(REPLY_TIMEOUT)).context("create a socket")?;
        let reader = socket.try_clone().context("copy a socket")?;
        let state = Arc::<Mutex<EventState>>::default();
        let shared = state.clone();
        let (sender, replies) = mpsc::channel();
        let listener = thread::spawn(move || listen(reader, &sender, &shared, observer.as_ref()));
        let listener = Mutex::new(Some(listener));
        Ok(Self { socket, replies: Mutex::new((replies, 0)), state, listener })
    }

    /// Runs a QMP command, and returns the value of its reply.
    pub(super) fn execute(&self, command: &str, arguments: Value) -> Result<Value> {
        let (replies, id) = &mut *self.replies.lock();
        *id += 1;
        let request = json!({ "execute": command, "arguments": arguments, "id": id });
        // QEMU sends the event STOP before it answers the command that has caused the event.
        self.state.lock().may_pause = matches!(command, "stop" | "human-monitor-command");
        let _ = (&self.socket).write_all(format!("{request}\n").as_bytes());
        let deadline = Instant::now() + REPLY_TIMEOUT;
        let mut reply = loop {
            match replies.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(reply) if reply["id"] == *id => break reply,
                // This is the late reply to a command that has timed out.
                Ok(_) => {}
                Err(_) => return Err(Error::failure("QEMU does not answer")),
            }
        };
        match reply["error"]["desc"].as_str() {
            Some(description) => Err(Error::failure(description)),
            None => Ok(reply["return"].take()),
        }
    }

    pub(super) fn next_event(&self) -> Option<Value> {
        self.state.lock().events.pop_front()
    }

    /// Returns the queued events, without taking them.
    pub(super) fn events(&self) -> VecDeque<Value> {
        self.state.lock().events.clone()
    }

    /// Replaces the queued events with those from a snapshot.
    pub(super) fn set_events(&self, events: VecDeque<Value>) {
        self.state.lock().events = events;
    }

    /// Pauses or resumes the guest, and hides the resulting event from the test script.
    pub(super) fn freeze(&self, frozen: bool) -> Result<()> {
        let (command, event) = if frozen { ("stop", "STOP") } else { ("cont", "RESUME") };
        self.state.lock().suppressed_event = Some(event);
        let result = self.execute(command, json!({}));
        self.state.lock().suppressed_event = None;
        result.map(drop)
    }

    /// Returns the reason if QEMU has paused the guest without being asked to.
    pub(super) fn unrequested_pause(&self) -> Option<String> {
        if !self.state.lock().has_paused_itself {
            return None;
        }
        let reply = self.execute("query-status", json!({})).unwrap_or_default();
        Some(format!(
            "QEMU has paused it, in the state '{}'",
            reply["status"].as_str().unwrap_or("unknown")
        ))
    }

    /// Returns since when the agent's port has been closed in the guest, if it is closed.
    pub(super) fn port_closed(&self) -> Option<Instant> {
        self.state.lock().port_closed
    }

    /// Returns the reason that QEMU gave for its shutdown. QEMU must have exited, because this
    /// waits for the end of its messages.
    pub(super) fn wait_for_shutdown_reason(&self) -> Option<String> {
        if let Some(listener) = self.listener.lock().take() {
            let _ = listener.join();
        }
        self.state.lock().shutdown_reason.clone()
    }
}

/// Reads QEMU's messages until the socket closes.
fn listen(
    socket: UnixStream,
    replies: &Sender<Value>,
    state: &Mutex<EventState>,
    observer: &dyn Observer,
) {
    let mut socket = BufReader::new(socket);
    let mut line = Vec::new();
    while let Ok(1..) = socket.by_ref().take(MAX_LINE_LENGTH).read_until(b'\n', &mut line) {
        let message: Value = serde_json::from_slice(&std::mem::take(&mut line)).unwrap_or_default();
        if message.get("id").is_some() {
            state.lock().may_pause = false;
            let _ = replies.send(message);
        } else if let Some(name) = message.get("event") {
            let mut state = state.lock();
            if name == "SHUTDOWN" {
                state.shutdown_reason = message["data"]["reason"].as_str().map(str::to_owned);
            }
            if name == "STOP" && !state.may_pause {
                state.has_paused_itself = true;
            }
            if name == "VSERPORT_CHANGE" {
                let is_closed = message["data"]["open"] == false;
                state.port_closed = if is_closed { Some(Instant::now()) } else { None };
            }
            if state.suppressed_event == name.as_str() {
                continue;
            }
            if state.events.len() == MAX_QUEUED_EVENTS {
                state.events.pop_front();
            }
            state.events.push_back(message);
            drop(state);
            observer.qmp_event_queued();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stands in for a QEMU that sends `events` before it answers each command, and is in the state
    /// "internal-error".
    fn monitor(events: &'static str) -> QmpClient {
        let (ours, theirs) = UnixStream::pair().unwrap();
        thread::spawn(move || {
            for line in BufReader::new(&theirs).lines().map_while(|line| line.ok()).skip(1) {
                let id = &serde_json::from_str::<Value>(&line).unwrap()["id"];
                let reply = json!({ "id": id, "return": { "status": "internal-error" } });
                writeln!(&theirs, "{events}\n{reply}").unwrap();
            }
        });
        QmpClient::connect(ours, Arc::new(crate::NullObserver)).unwrap()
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
}
