//! The host's end of the connection to a machine's agent, which is our program inside the machine.
//! The agent is the machine's first process, and carries out the host's requests.
//!
//! One thread writes the requests. Another thread reads the agent's messages, called *events*, and
//! passes each event to the pending request that it answers or to the machine's [`Observer`]. No
//! function here waits for the machine without a timeout, because the machine is not trusted.
//!
//! The comments below call the machine the *guest*, whether it is a virtual machine or a container.
//! A *frozen* machine is one that has been paused for a snapshot.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rustix::net::RecvFlags;
use serde::{Deserialize, Serialize};
use store_agent::{AgentCommand, AgentRequest, Event, MAX_CHUNK_SIZE, Stream};
use store_core::{Context, Error, Result};

use crate::drain::{SNAPSHOT_TIMEOUT, wait_until};
use crate::{DrainableReader, Observer};

/// How many replies may be queued for one request before the reading thread blocks, which in turn
/// blocks the agent.
const REPLY_BACKLOG: usize = 16;

/// Sends requests to one machine's agent.
pub struct AgentClient {
    socket: UnixStream,
    reader: DrainableReader,
    /// The queue of the writing thread.
    requests: Sender<AgentRequest>,
    shared: Arc<AgentClientState>,
    /// The ID of the next request. The lock is held until that request has been queued.
    next_id: Mutex<u32>,
}

/// The state that the client shares with its two threads.
#[derive(Default)]
struct AgentClientState {
    /// The channel for the replies to each pending request, by the request's ID. `None` in a
    /// channel carries no reply, and only wakes the waiting thread.
    calls: Mutex<HashMap<u32, SyncSender<Option<AgentReply>>>>,
    /// Set if the guest broke the protocol, or a request could not be sent.
    fault: OnceLock<String>,
    /// The bytes of a message that has arrived only in part.
    unread: Mutex<Vec<u8>>,
    /// The number of requests that have not been completely written to the socket.
    unsent: AtomicUsize,
    /// Whether the agent has sent [`Event::Hello`].
    has_greeted: AtomicBool,
    /// Whether the machine has closed its end of the socket.
    has_hung_up: AtomicBool,
}

/// The state of the connection in a snapshot, from which a restored machine continues.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct SavedConnection {
    /// The bytes of requests that the guest has not read from the socket, for example because it is
    /// paused.
    pub undelivered: Vec<u8>,
    /// The bytes of an event that has arrived only in part.
    unread: Vec<u8>,
    has_greeted: bool,
    next_id: u32,
    /// The IDs of the pending requests. A restore cancels these requests, because no thread of the
    /// new client waits for them.
    open: Vec<u32>,
}

/// A request that has been sent to the agent. Dropping it before it is done cancels the request.
pub struct PendingRequest<'a> {
    agent: &'a AgentClient,
    id: u32,
    replies: Receiver<Option<AgentReply>>,
}

/// A message from the agent about one request.
pub enum AgentReply {
    Output(Stream, Vec<u8>),
    /// The request has ended, with a status or an error message.
    Done(Result<i32, String>),
}

impl AgentClient {
    /// Starts the threads for a connection. `state` comes from a snapshot, or is the default value
    /// for a machine that is booting.
    pub(crate) fn connect(
        socket: UnixStream,
        state: SavedConnection,
        observer: Arc<dyn Observer>,
    ) -> Result<Self> {
        let clone_socket = || socket.try_clone().context("copy a socket");
        let reader = DrainableReader::new(clone_socket()?);
        let mut writer = clone_socket()?;
        let (requests, queue) = mpsc::channel::<AgentRequest>();
        let (greeting_sender, greeting_receiver) = mpsc::channel();
        let SavedConnection { undelivered, unread, has_greeted, next_id, open } = state;
        // These bytes fitted into a socket's buffer when they were saved, so the write does not
        // block.
        writer.write_all(&undelivered).context("send the requests to an agent")?;
        if has_greeted {
            let _ = greeting_sender.send(());
        }
        let shared = Arc::new(AgentClientState {
            unread: unread.into(),
            has_greeted: has_greeted.into(),
            ..AgentClientState::default()
        });
        thread::spawn({
            let shared = shared.clone();
            let reader = reader.clone();
            move || shared.listen(reader, &greeting_sender, observer.as_ref())
        });
        thread::spawn({
            let shared = shared.clone();
            move || {
                // The guest's kernel drops whatever arrives before the agent has opened its end of
                // the connection.
                if greeting_receiver.recv().is_err() {
                    return;
                }
                for request in &queue {
                    if let Err(error) = store_agent::send(&mut writer, &request) {
                        return shared.record_fault("a request could not be sent", &error);
                    }
                    shared.unsent.fetch_sub(1, Ordering::SeqCst);
                }
            }
        });
        let agent = Self { socket, reader, requests, shared, next_id: next_id.into() };
        for id in open {
            agent.send_without_reply(AgentCommand::Cancel(id));
        }
        Ok(agent)
    }

    /// Waits until no data is moving on the connection to a frozen machine, and returns the
    /// connection's state. `guest_end` is a duplicate of the other end of the socket.
    ///
    /// A restored machine gets a new socket, so the bytes in the old socket would be lost, and
    /// messages would be cut in two. Every byte must therefore have been read by the guest, have
    /// been processed by the host, or be in the returned state.
    pub(crate) fn save_state(&self, guest_end: &UnixStream) -> Result<SavedConnection> {
        // The writing thread holds all requests back until the agent has sent `Event::Hello`.
        let is_written = || !self.has_greeted() || self.shared.unsent.load(Ordering::SeqCst) == 0;
        if !wait_until(SNAPSHOT_TIMEOUT, is_written) {
            return Err(Error::failure("an agent has not read the requests that were sent to it"));
        }
        if !self.reader.drain_within(SNAPSHOT_TIMEOUT) {
            return Err(Error::failure("the messages of an agent are still being read"));
        }
        Ok(SavedConnection {
            undelivered: peek(guest_end).context("read the requests to an agent")?,
            unread: self.shared.unread.lock().clone(),
            has_greeted: self.has_greeted(),
            next_id: self.next_request_id(),
            open: self.shared.calls.lock().keys().copied().collect(),
        })
    }

    pub(crate) fn next_request_id(&self) -> u32 {
        *self.next_id.lock()
    }

    /// Blocks new requests until the result is dropped. Returns `None` instead if a request has been sent
    /// since [`Self::next_request_id`] returned `expected_id`.
    pub(crate) fn hold_requests(&self, expected_id: u32) -> Option<MutexGuard<'_, u32>> {
        let next_id = self.next_id.lock();
        (*next_id == expected_id).then_some(next_id)
    }

    /// Waits until the observer has received everything that a stopped or frozen machine has sent.
    pub fn drain(&self) {
        self.reader.drain();
    }

    /// Returns whether the machine has started its agent.
    pub fn has_greeted(&self) -> bool {
        self.shared.has_greeted.load(Ordering::Relaxed)
    }

    pub(crate) fn has_hung_up(&self) -> bool {
        self.shared.has_hung_up.load(Ordering::Relaxed)
    }

    /// Sends a request, whose replies can be read from the result.
    pub fn call(&self, command: AgentCommand) -> PendingRequest<'_> {
        let (sender, replies) = mpsc::sync_channel(REPLY_BACKLOG);
        let id = self.send(command, Some(sender));
        PendingRequest { agent: self, id, replies }
    }

    /// Sends a request and discards its replies.
    pub fn send_without_reply(&self, command: AgentCommand) {
        self.send(command, None);
    }

    /// Returns how the protocol was broken, if it was. A connection that has only closed because
    /// the machine has stopped has no fault.
    pub(crate) fn fault(&self) -> Option<&str> {
        self.shared.fault.get().map(String::as_str)
    }

    /// Queues a request whose replies go to `replies`, and returns the request's ID.
    fn send(&self, command: AgentCommand, replies: Option<SyncSender<Option<AgentReply>>>) -> u32 {
        let mut next_id = self.next_id.lock();
        let id = *next_id;
        *next_id = id.wrapping_add(1);
        if let Some(replies) = replies {
            self.shared.calls.lock().insert(id, replies);
        }
        self.shared.unsent.fetch_add(1, Ordering::SeqCst);
        // The send fails if the machine has stopped, which `Machine::ended` reports.
        let _ = self.requests.send(AgentRequest { id, command });
        id
    }
}

/// Returns all bytes that are waiting in a socket, without removing them.
fn peek(socket: &UnixStream) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; rustix::io::ioctl_fionread(socket)? as usize];
    if !bytes.is_empty() {
        let (length, _) =
            rustix::net::recv(socket, &mut bytes[..], RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
        bytes.truncate(length);
    }
    Ok(bytes)
}

impl Drop for AgentClient {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl AgentClientState {
    /// Reads and dispatches events until the connection ends.
    fn listen(
        &self,
        mut reader: DrainableReader,
        greeting_sender: &Sender<()>,
        observer: &dyn Observer,
    ) {
        let mut buffer = vec![0; 2 * MAX_CHUNK_SIZE];
        while let Ok(length @ 1..) = reader.read(&mut buffer) {
            let (events, result) = self.decode(&buffer[..length]);
            for event in events {
                self.dispatch(event, greeting_sender, observer);
            }
            if let Err(error) = result {
                return self.record_fault("its agent sent an invalid message", &error);
            }
        }
        self.has_hung_up.store(true, Ordering::Relaxed);
    }

    /// Appends `bytes` to the unread input, and returns the events that are now complete. An
    /// invalid message ends the decoding with an error.
    fn decode(&self, bytes: &[u8]) -> (Vec<Event>, io::Result<()>) {
        let unread = &mut *self.unread.lock();
        let mut events = Vec::new();
        unread.extend_from_slice(bytes);
        let mut rest = &unread[..];
        let error = loop {
            let mut after = rest;
            match store_agent::receive(&mut after) {
                Ok(event) => events.push(event),
                Err(error) => break error,
            }
            rest = after;
        };
        unread.drain(..unread.len() - rest.len());
        (events, if error.kind() == ErrorKind::UnexpectedEof { Ok(()) } else { Err(error) })
    }

    fn dispatch(&self, event: Event, greeting_sender: &Sender<()>, observer: &dyn Observer) {
        // A reply is discarded if its request was dropped, or never made.
        let (call, reply) = match event {
            Event::Output { id, stream, bytes } => {
                (self.calls.lock().get(&id).cloned(), AgentReply::Output(stream, bytes))
            }
            Event::Done { id, result } => (self.calls.lock().remove(&id), AgentReply::Done(result)),
            Event::Hello if self.has_greeted.swap(true, Ordering::Relaxed) => return,
            Event::Hello => return greeting_sender.send(()).unwrap_or(()),
            Event::Journal(entry) => return observer.journal(&entry),
            Event::CoverageChunk(bytes) => return observer.coverage_chunk(&bytes),
            Event::Finding(text) => return observer.finding(&text),
            Event::WatchUpdate(update) => return observer.watch_update(update),
            Event::JobOutput { job, bytes } => return observer.job_output(&job, &bytes),
            Event::JobProgress { job, progress } => return observer.job_progress(&job, progress),
            Event::ServiceLog { file, bytes } => return observer.service_log(&file, &bytes),
            Event::JobEnded { job, status, after_exit } => {
                return observer.job_ended(&job, status, after_exit);
            }
        };
        if let Some(call) = call {
            let _ = call.send(Some(reply));
        }
    }

    /// Records a protocol violation. Other errors only mean that the machine has stopped.
    fn record_fault(&self, operation: &str, error: &io::Error) {
        if error.kind() == ErrorKind::InvalidData {
            self.fault.get_or_init(|| format!("{operation}: {error}"));
        }
    }
}

impl PendingRequest<'_> {
    /// Returns the ID by which other requests refer to this one.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// Returns the next reply. Returns `None` if no reply arrives within the timeout, or if the
    /// request's [waker](Self::waker) is called.
    pub fn next(&self, timeout: Duration) -> Option<AgentReply> {
        match self.replies.recv_timeout(timeout) {
            Err(RecvTimeoutError::Disconnected) => {
                Some(AgentReply::Done(Err("the request has ended".into())))
            }
            reply => reply.ok().flatten(),
        }
    }

    /// Returns a function with which another thread can make [`Self::next`] return early. The
    /// function does not block, and does nothing once the request has ended.
    pub fn waker(&self) -> impl Fn() + Clone + Send + use<> {
        let shared = self.agent.shared.clone();
        let id = self.id;
        move || {
            if let Some(replies) = shared.calls.lock().get(&id) {
                // If the channel is full, `next` returns at once anyway.
                let _ = replies.try_send(None);
            }
        }
    }
}

impl Drop for PendingRequest<'_> {
    fn drop(&mut self) {
        let was_pending = self.agent.shared.calls.lock().remove(&self.id).is_some();
        if was_pending {
            self.agent.send_without_reply(AgentCommand::Cancel(self.id));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NullObserver;

    /// Returns a client whose agent has already greeted, and the guest's end of its socket.
    fn connect(state: SavedConnection) -> (AgentClient, UnixStream) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let state = SavedConnection { has_greeted: true, ..state };
        (AgentClient::connect(ours, state, Arc::new(NullObserver)).unwrap(), theirs)
    }

    #[test]
    fn a_restored_guest_gets_the_requests_that_were_not_read() {
        let (agent, mut guest) = connect(SavedConnection::default());
        agent.send_without_reply(AgentCommand::Ping);
        agent.send_without_reply(AgentCommand::PowerOff);
        let mut start = [0; 3];
        guest.read_exact(&mut start).unwrap();
        let (_copy, restored_guest) = connect(agent.save_state(&guest).unwrap());
        for rest in [guest, restored_guest] {
            let mut stream = start.chain(rest);
            for command in [AgentCommand::Ping, AgentCommand::PowerOff] {
                assert_eq!(
                    store_agent::receive::<AgentRequest>(&mut stream).unwrap().command,
                    command
                );
            }
        }
    }

    #[test]
    fn a_waker_ends_the_wait_for_a_reply() {
        let (agent, _guest) = connect(SavedConnection::default());
        let call = agent.call(AgentCommand::Ping);
        thread::spawn(call.waker());
        assert!(call.next(Duration::MAX).is_none());
    }

    #[test]
    fn saving_fails_while_a_request_is_half_written() {
        let (agent, guest) = connect(SavedConnection::default());
        agent.send_without_reply(AgentCommand::Write { to: 0, bytes: vec![0; 32 << 20] });
        assert!(
            agent.save_state(&guest).err().unwrap().message.contains("has not read the requests")
        );
    }

    #[test]
    fn saving_fails_while_a_reply_is_in_flight() {
        let (agent, mut guest) = connect(SavedConnection::default());
        let call = agent.call(AgentCommand::Ping);
        let AgentRequest { id, .. } = store_agent::receive(&mut guest).unwrap();
        let output = Event::Output { id, stream: Stream::Stdout, bytes: vec![1] };
        for _ in 0..=REPLY_BACKLOG {
            store_agent::send(&mut guest, &output).unwrap();
        }
        assert!(agent.save_state(&guest).err().unwrap().message.contains("still being read"));
        assert!(call.next(Duration::from_secs(60)).is_some());
        assert_eq!(agent.save_state(&guest).unwrap().open, [id]);
    }
}
