//! The host's end of the line to a guest's agent. No call here waits for the guest without a limit.

use std::collections::HashMap;
use std::io::{BufReader, ErrorKind};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread;
use std::time::Duration;

use store_agent::{Command, Event, Request, Stream};
use store_core::{Context, Result};

use crate::{Observer, held};

/// How many replies may wait for one call before the guest has to.
const BACKLOG: usize = 16;

pub struct Agent {
    socket: UnixStream,
    requests: Sender<Request>,
    shared: Arc<Shared>,
    next_id: AtomicU32,
}

#[derive(Default)]
struct Shared {
    calls: Mutex<HashMap<u32, SyncSender<Reply>>>,
    /// Set if the guest broke the protocol, or a request could not be sent.
    fault: OnceLock<String>,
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
    pub(crate) fn connect(socket: UnixStream, observer: Arc<dyn Observer>) -> Result<Self> {
        let copy = || socket.try_clone().to("copy a socket");
        let (reader, mut writer) = (copy()?, copy()?);
        let (requests, queue) = mpsc::channel::<Request>();
        let (greet, greeting) = mpsc::channel();
        let shared = Arc::new(Shared::default());
        let (reading, writing) = (shared.clone(), shared.clone());
        thread::spawn(move || reading.listen(reader, &greet, observer.as_ref()));
        thread::spawn(move || {
            // The guest's driver drops what arrives before the agent has opened the port.
            for request in greeting.recv().into_iter().flat_map(|()| &queue) {
                if let Err(error) = store_agent::send(&mut writer, &request) {
                    return writing.note("a request could not be sent", &error);
                }
            }
        });
        Ok(Self { socket, requests, shared, next_id: AtomicU32::new(0) })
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
        // If the machine is gone, `Machine::ended` says so.
        let _ = self.requests.send(Request { id, command });
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl Shared {
    fn listen(&self, socket: UnixStream, greet: &Sender<()>, observer: &dyn Observer) {
        let mut socket = BufReader::new(socket);
        let mut greet = Some(greet);
        loop {
            // Replies to calls that were dropped, or never made, go nowhere.
            let (call, reply) = match store_agent::receive(&mut socket) {
                Err(error) => return self.note("its agent sent nonsense", &error),
                Ok(Event::Output { id, stream, bytes }) => {
                    (self.calls().get(&id).cloned(), Reply::Output(stream, bytes))
                }
                Ok(Event::Done { id, result }) => (self.calls().remove(&id), Reply::Done(result)),
                Ok(Event::Hello) => {
                    greet.take().map(|greet| greet.send(()));
                    continue;
                }
                Ok(Event::Journal(entry)) => {
                    observer.journal(&entry);
                    continue;
                }
                Ok(Event::JobOutput { job, bytes }) => {
                    observer.job_output(&job, &bytes);
                    continue;
                }
                Ok(Event::JobEnded { job, status }) => {
                    observer.job_ended(&job, status);
                    continue;
                }
            };
            call.map(|call| call.send(reply));
        }
    }

    fn note(&self, what: &str, error: &std::io::Error) {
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
