//! The host's end of the line to a guest's agent. No call here waits for the guest without a limit.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread;
use std::time::Duration;

use rustix::net::RecvFlags;
use serde::{Deserialize, Serialize};
use store_agent::{CHUNK, Command, Event, Request, Stream};
use store_core::{Context, Error, Result};

use crate::tap::{SNAPSHOT_TIMEOUT, wait_until};
use crate::{Observer, Tap, held};

/// How many replies may wait for one call before the guest has to.
const BACKLOG: usize = 16;

pub struct Agent {
    socket: UnixStream,
    tap: Tap,
    requests: Sender<Request>,
    shared: Arc<Shared>,
    next_id: AtomicU32,
}

#[derive(Default)]
struct Shared {
    calls: Mutex<HashMap<u32, SyncSender<Reply>>>,
    /// Set if the guest broke the protocol, or a request could not be sent.
    fault: OnceLock<String>,
    /// The start of a message whose end has not come yet.
    unread: Mutex<Vec<u8>>,
    /// How many requests are not yet completely in the socket.
    unsent: AtomicUsize,
    has_greeted: AtomicBool,
    has_hung_up: AtomicBool,
}

/// Where a conversation stands, for a copy of the machine to go on from.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Line {
    /// The bytes of requests that the guest has not taken from the socket, as when it is paused.
    pub undelivered: Vec<u8>,
    unread: Vec<u8>,
    has_greeted: bool,
    next_id: u32,
    /// The requests that are under way. In a copy, nobody waits for them.
    open: Vec<u32>,
}

/// A request that was made. If it is dropped before it is done, the guest is told to stop.
pub struct Call<'a> {
    agent: &'a Agent,
    id: u32,
    replies: Receiver<Reply>,
}

pub enum Reply {
    Output(Stream, Vec<u8>),
    /// A status, or why the guest could not do it.
    Done(Result<i32, String>),
}

impl Agent {
    pub(crate) fn connect(
        socket: UnixStream,
        line: Line,
        observer: Arc<dyn Observer>,
    ) -> Result<Self> {
        let copy = || socket.try_clone().context("copy a socket");
        let (tap, mut writer) = (Tap::new(copy()?), copy()?);
        let (requests, queue) = mpsc::channel::<Request>();
        let (greet, greeting) = mpsc::channel();
        let Line { undelivered, unread, has_greeted, next_id, open } = line;
        // They have fitted into such a socket before, so this does not block.
        writer.write_all(&undelivered).context("send the requests to an agent")?;
        has_greeted.then(|| greet.send(()));
        let (unread, has_greeted) = (unread.into(), has_greeted.into());
        let shared = Arc::new(Shared { unread, has_greeted, ..Shared::default() });
        let (reading, writing, reader) = (shared.clone(), shared.clone(), tap.clone());
        thread::spawn(move || reading.listen(reader, &greet, observer.as_ref()));
        thread::spawn(move || {
            // The guest's driver drops what arrives before the agent has opened the port.
            for request in greeting.recv().into_iter().flat_map(|()| &queue) {
                if let Err(error) = store_agent::send(&mut writer, &request) {
                    return writing.note("a request could not be sent", &error);
                }
                writing.unsent.fetch_sub(1, Ordering::SeqCst);
            }
        });
        let agent = Self { socket, tap, requests, shared, next_id: next_id.into() };
        open.into_iter().for_each(|id| agent.tell(Command::Cancel(id)));
        Ok(agent)
    }

    /// For a frozen machine: waits until the line is at rest, and returns where it stands.
    /// `guests_end` is a copy of the other end of the socket.
    ///
    /// A copy of the machine gets a new socket. Every byte therefore has to be in the guest, in the
    /// result or dealt with, or else the copy would lose its place in the stream.
    pub(crate) fn line(&self, guests_end: &UnixStream) -> Result<Line> {
        // No request is written before the greeting.
        let is_written = || !self.has_greeted() || self.shared.unsent.load(Ordering::SeqCst) == 0;
        if !wait_until(SNAPSHOT_TIMEOUT, is_written) {
            return Err(Error::failure("an agent has not read the requests that were sent to it"));
        }
        if !self.tap.drain_within(SNAPSHOT_TIMEOUT) {
            return Err(Error::failure("the messages of an agent are still being read"));
        }
        Ok(Line {
            undelivered: peek(guests_end).context("read the requests to an agent")?,
            unread: held(&self.shared.unread).clone(),
            has_greeted: self.has_greeted(),
            next_id: self.next_id.load(Ordering::Relaxed),
            open: self.shared.calls().keys().copied().collect(),
        })
    }

    /// Waits until the observer has heard all that a machine which is off or frozen has said.
    pub fn drain(&self) {
        self.tap.drain();
    }

    /// Whether the guest has started its agent.
    pub fn has_greeted(&self) -> bool {
        self.shared.has_greeted.load(Ordering::Relaxed)
    }

    pub(crate) fn has_hung_up(&self) -> bool {
        self.shared.has_hung_up.load(Ordering::Relaxed)
    }

    pub fn call(&self, command: Command) -> Call<'_> {
        let (sender, replies) = mpsc::sync_channel(BACKLOG);
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.shared.calls().insert(id, sender);
        self.send(id, command);
        Call { agent: self, id, replies }
    }

    /// Makes a request whose answer does not matter.
    pub fn tell(&self, command: Command) {
        self.send(self.next_id.fetch_add(1, Ordering::Relaxed), command);
    }

    /// Why the line can no longer be used, if the machine's end is not the cause.
    pub(crate) fn fault(&self) -> Option<&str> {
        self.shared.fault.get().map(String::as_str)
    }

    fn send(&self, id: u32, command: Command) {
        self.shared.unsent.fetch_add(1, Ordering::SeqCst);
        // If the machine is gone, `Machine::ended` says so.
        let _ = self.requests.send(Request { id, command });
    }
}

/// All that can be read from a socket, which keeps it.
fn peek(socket: &UnixStream) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; rustix::io::ioctl_fionread(socket)? as usize];
    if !bytes.is_empty() {
        let (length, _) =
            rustix::net::recv(socket, &mut bytes[..], RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
        bytes.truncate(length);
    }
    Ok(bytes)
}

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl Shared {
    fn listen(&self, mut tap: Tap, greet: &Sender<()>, observer: &dyn Observer) {
        let mut buffer = vec![0; 2 * CHUNK];
        while let Ok(length @ 1..) = tap.read(&mut buffer) {
            let (events, outcome) = self.complete(&buffer[..length]);
            events.into_iter().for_each(|event| self.pass_on(event, greet, observer));
            if let Err(error) = outcome {
                return self.note("its agent sent nonsense", &error);
            }
        }
        self.has_hung_up.store(true, Ordering::Relaxed);
    }

    /// The events that are whole with these further bytes.
    fn complete(&self, bytes: &[u8]) -> (Vec<Event>, io::Result<()>) {
        let (unread, mut events) = (&mut *held(&self.unread), Vec::new());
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

    fn pass_on(&self, event: Event, greet: &Sender<()>, observer: &dyn Observer) {
        // Replies to calls that were dropped, or never made, go nowhere.
        let (call, reply) = match event {
            Event::Output { id, stream, bytes } => {
                (self.calls().get(&id).cloned(), Reply::Output(stream, bytes))
            }
            Event::Done { id, result } => (self.calls().remove(&id), Reply::Done(result)),
            Event::Hello if self.has_greeted.swap(true, Ordering::Relaxed) => return,
            Event::Hello => return greet.send(()).unwrap_or(()),
            Event::Journal(entry) => return observer.journal(&entry),
            Event::Harvest(bytes) => return observer.harvest(&bytes),
            Event::Finding(text) => return observer.finding(&text),
            Event::Bulletin(bulletin) => return observer.bulletin(bulletin),
            Event::JobOutput { job, bytes } => return observer.job_output(&job, &bytes),
            Event::JobEnded { job, status } => return observer.job_ended(&job, status),
        };
        call.map(|call| call.send(reply));
    }

    fn note(&self, what: &str, error: &io::Error) {
        if error.kind() == ErrorKind::InvalidData {
            self.fault.get_or_init(|| format!("{what}: {error}"));
        }
    }

    fn calls(&self) -> MutexGuard<'_, HashMap<u32, SyncSender<Reply>>> {
        held(&self.calls)
    }
}

impl Call<'_> {
    /// By which other requests name it.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// The next reply, if one comes in time.
    pub fn next(&self, timeout: Duration) -> Option<Reply> {
        match self.replies.recv_timeout(timeout) {
            Err(RecvTimeoutError::Disconnected) => Some(Reply::Done(Err("it has ended".into()))),
            reply => reply.ok(),
        }
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        if self.agent.shared.calls().remove(&self.id).is_some() {
            self.agent.tell(Command::Cancel(self.id));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Deaf;
    impl Observer for Deaf {}

    /// An agent that has greeted, and the guest's end of its socket.
    fn connect(line: Line) -> (Agent, UnixStream) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let line = Line { has_greeted: true, ..line };
        (Agent::connect(ours, line, Arc::new(Deaf)).unwrap(), theirs)
    }

    #[test]
    fn a_copy_gets_the_requests_that_the_guest_has_not_read() {
        let (agent, mut guest) = connect(Line::default());
        agent.tell(Command::Ping);
        agent.tell(Command::PowerOff);
        let mut start = [0; 3];
        guest.read_exact(&mut start).unwrap();
        let (_copy, copys_guest) = connect(agent.line(&guest).unwrap());
        for rest in [guest, copys_guest] {
            let mut stream = start.chain(rest);
            for command in [Command::Ping, Command::PowerOff] {
                assert_eq!(store_agent::receive::<Request>(&mut stream).unwrap().command, command);
            }
        }
    }

    #[test]
    fn the_line_is_not_saved_while_a_request_is_half_written() {
        let (agent, guest) = connect(Line::default());
        agent.tell(Command::Write { to: 0, bytes: vec![0; 32 << 20] });
        assert!(agent.line(&guest).err().unwrap().message.contains("has not read the requests"));
    }

    #[test]
    fn the_line_is_not_saved_while_a_reply_is_in_flight() {
        let (agent, mut guest) = connect(Line::default());
        let call = agent.call(Command::Ping);
        let Request { id, .. } = store_agent::receive(&mut guest).unwrap();
        let output = Event::Output { id, stream: Stream::Stdout, bytes: vec![1] };
        for _ in 0..=BACKLOG {
            store_agent::send(&mut guest, &output).unwrap();
        }
        assert!(agent.line(&guest).err().unwrap().message.contains("still being read"));
        assert!(call.next(Duration::from_secs(60)).is_some());
        assert_eq!(agent.line(&guest).unwrap().open, [id]);
    }
}
