//! The monitor: the process in a virtual machine (a *guest*) that implements watches. A *watch* is
//! a breakpoint that a test script sets on a function or a source line. It reports a *hit* whenever
//! a thread passes that code. A watch may also *hold* the thread, which keeps it suspended.
//!
//! The *agent*, our program that is the guest's init, starts the monitor. The agent relays the
//! host's requests to the monitor, and the monitor's events to the host.
//!
//! The monitor is a separate process because the agent waits for all of its children, and would
//! consume the ptrace stops of traced threads.
//!
//! A watch that only reads values uses [`uprobes`]. A watch that suspends threads uses the
//! [`tracer`]. Both pass their hits to the collector in [`hits`].

mod calls;
mod deny;
mod hits;
mod holds;
mod open_gate;
mod programs;
mod ring;
mod tracee;
mod tracepoint;
mod tracer;
mod uprobes;

use std::convert::Infallible;
use std::fs::File;
use std::rc::Rc;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::time::ClockId;
use store_agent::monitoring::{MonitorRequest, Watch, WatchEvent, WatchUpdate};
use store_agent::{AgentCommand, AgentRequest, Event, MAX_CHUNK_SIZE, Stream};

use self::hits::HitCollector;
use self::holds::MonitorResponse;
use self::tracer::Tracer;
use self::uprobes::Uprobes;
use crate::{OperationContext, Result, connection};

/// The command-line argument that makes the agent's program run as the monitor.
pub(crate) const MONITOR_MODE: &str = "monitor";
/// How often the uprobes' ring buffers are read. The kernel signals a buffer only once it is an
/// eighth full.
const POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// While any watch exists, an *update*, which is a batch of hits, is sent at least this often, even
/// if it is empty. The host learns the guest's clock from the updates.
const HEARTBEAT_NANOS: u64 = 100_000_000;

struct Monitor {
    /// The connection to the agent.
    socket: File,
    hits: HitCollector,
    uprobes: Uprobes,
    tracer: Tracer,
    last_update_time: u64,
}

/// Serves the agent until the connection to it fails.
pub(crate) fn run() -> Result<Infallible> {
    // The monitor has to keep up with the programs that it watches.
    rustix::process::setpriority_process(None, -20).context("raise the monitor's priority")?;
    let mut monitor = Monitor {
        socket: connection::inherited_connection()?,
        tracer: Tracer::new()?,
        hits: HitCollector::default(),
        uprobes: Uprobes::default(),
        last_update_time: 0,
    };
    loop {
        monitor.run_once()?;
    }
}

impl Monitor {
    /// Waits for something to happen, processes all pending hits, and serves at most one request.
    fn run_once(&mut self) -> Result<()> {
        let mut sources = vec![PollFd::new(&self.socket, PollFlags::IN)];
        let others = self.tracer.sources().chain(self.uprobes.sources());
        sources.extend(others.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)));
        let _ =
            rustix::event::poll(&mut sources, (!self.hits.is_empty()).then_some(&POLL_INTERVAL));
        let has_request = !sources[0].revents().is_empty();

        self.process_events(false)?;
        if has_request {
            let AgentRequest { id, command } =
                store_agent::receive(&mut self.socket).context("read a request from the agent")?;
            let AgentCommand::Monitor(request) = command else { return Ok(()) };
            match self.serve(id, request) {
                Ok(MonitorResponse::Later) => {}
                Ok(MonitorResponse::Done) => self.finish(id, Ok(0))?,
                Ok(MonitorResponse::Bytes(bytes)) => {
                    for bytes in bytes.chunks(MAX_CHUNK_SIZE).map(Vec::from) {
                        self.send(&Event::Output { id, stream: Stream::Stdout, bytes })?;
                    }
                    self.finish(id, Ok(0))?;
                }
                Err(error) => self.finish(id, Err(error))?,
            }
            // Resuming a held thread may have let another thread complete a hit.
            self.process_events(false)?;
        }
        Ok(())
    }

    fn serve(&mut self, id: u32, request: MonitorRequest) -> Result<MonitorResponse> {
        match request {
            MonitorRequest::Add(watch) => self.add(Rc::from(watch))?,
            MonitorRequest::Remove(watch) => {
                self.process_events(true)?;
                self.remove(watch);
            }
            MonitorRequest::RemoveAll => {
                self.process_events(true)?;
                for watch in self.hits.ids() {
                    self.remove(watch);
                }
            }
            MonitorRequest::Flush => self.process_events(true)?,
            MonitorRequest::Hold(hold, hold_request) => {
                return self.tracer.serve_hold_request(id, hold, hold_request, &mut self.hits);
            }
        }
        Ok(MonitorResponse::Done)
    }

    fn add(&mut self, watch: Rc<Watch>) -> Result<()> {
        self.hits.add(watch.clone())?;
        let added = if watch.plan.is_traced {
            self.tracer.add(watch.clone(), &self.hits)
        } else {
            self.uprobes.add(watch.clone())
        };
        if added.is_err() {
            self.remove(watch.id);
        }
        added
    }

    fn remove(&mut self, watch: u32) {
        self.hits.remove(watch);
        self.uprobes.remove(watch);
        self.tracer.remove(watch);
        self.tracer.release(|hold| hold.watch == watch, &mut self.hits);
    }

    /// Collects new hits and sends them, removes the one-shot watches that have had their hit, and
    /// answers the requests that have completed. Hits that were lost to a full ring buffer are
    /// counted every `HEARTBEAT_NANOS`, and also whenever `is_flush` is set.
    fn process_events(&mut self, is_flush: bool) -> Result<()> {
        self.tracer.handle_events(&mut self.hits);
        self.uprobes.drain(&mut self.hits);
        let is_due = !self.hits.is_empty() && now() >= self.last_update_time + HEARTBEAT_NANOS;
        if is_flush || is_due {
            self.uprobes.count_losses(&mut self.hits);
        }
        let mut batch = Vec::new();
        let mut size = 0;
        for (watch, event) in self.hits.take_events() {
            size += match &event {
                WatchEvent::Hit(hit) => hit.size(),
                WatchEvent::Program(path) => path.len(),
                WatchEvent::Lost(_) => size_of::<WatchEvent>(),
            };
            batch.push((watch, event));
            if size >= MAX_CHUNK_SIZE {
                self.send_update(std::mem::take(&mut batch))?;
                size = 0;
            }
        }
        if is_due || !batch.is_empty() {
            self.send_update(batch)?;
        }
        for watch in self.hits.take_expired() {
            self.uprobes.remove(watch);
            self.tracer.remove(watch);
        }
        for (id, result) in self.tracer.take_completed_requests() {
            self.finish(id, result)?;
        }
        Ok(())
    }

    fn send_update(&mut self, events: Vec<(u32, WatchEvent)>) -> Result<()> {
        self.last_update_time = now();
        self.send(&Event::WatchUpdate(WatchUpdate { now: self.last_update_time, events }))
    }

    fn finish(&mut self, id: u32, result: Result<i32>) -> Result<()> {
        self.send(&Event::Done { id, result })
    }

    fn send(&mut self, event: &Event) -> Result<()> {
        store_agent::send(&mut self.socket, event).context("reach the agent")
    }
}

/// Returns the monotonic clock in nanoseconds.
fn now() -> u64 {
    let Timespec { tv_sec, tv_nsec } = rustix::time::clock_gettime(ClockId::Monotonic);
    (tv_sec * 1_000_000_000 + tv_nsec).cast_unsigned()
}
