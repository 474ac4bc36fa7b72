//! The process that carries out watches. It is apart from the agent, whose waiting for all children
//! would take the stops of the threads that are traced.
//!
//! A watch that only looks is a set of [uprobes]. One that suspends takes the [tracer]. Both hand
//! their hits to the [tally].

mod deny;
mod doorbell;
mod holds;
mod passing;
mod programs;
mod ring;
mod tally;
mod tracee;
mod tracepoint;
mod tracer;
mod uprobes;

use std::convert::Infallible;
use std::fs::File;
use std::rc::Rc;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::time::ClockId;
use store_agent::monitoring::{Bulletin, News, Order, Watch};
use store_agent::{CHUNK, Command, Event, Request, Stream};

use self::holds::Answer;
use self::tally::Tally;
use self::tracer::Tracer;
use self::uprobes::Uprobes;
use crate::{Context, Result, link};

/// The argument with which the agent's program is the monitor.
pub(crate) const WORD: &str = "monitor";
/// How often the uprobes' hits are read.
const ROUND: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// The host sets its clock by bulletins, so one comes at least this often, in nanoseconds.
const HEARTBEAT: u64 = 100_000_000;

struct Monitor {
    socket: File,
    tally: Tally,
    uprobes: Uprobes,
    tracer: Tracer,
    last_told: u64,
}

pub(crate) fn run() -> Result<Infallible> {
    // It has to keep up with the programs that it watches.
    rustix::process::setpriority_process(None, -20).to("raise the monitor's priority")?;
    let (socket, tracer) = (link::inherited_port()?, Tracer::new()?);
    let (tally, uprobes) = Default::default();
    let mut monitor = Monitor { socket, tally, uprobes, tracer, last_told: 0 };
    loop {
        monitor.turn()?;
    }
}

impl Monitor {
    fn turn(&mut self) -> Result<()> {
        let mut sources = vec![PollFd::new(&self.socket, PollFlags::IN)];
        let others = self.tracer.sources().chain(self.uprobes.sources());
        sources.extend(others.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)));
        let _ = rustix::event::poll(&mut sources, (!self.tally.is_empty()).then_some(&ROUND));
        let has_request = !sources[0].revents().is_empty();

        self.catch_up(false)?;
        if has_request {
            let Request { id, command } =
                store_agent::receive(&mut self.socket).to("hear the agent")?;
            let Command::Monitor(order) = command else { return Ok(()) };
            match self.serve(id, order) {
                Ok(Answer::Later) => {}
                Ok(Answer::Done) => self.finish(id, Ok(0))?,
                Ok(Answer::Bytes(bytes)) => {
                    for bytes in bytes.chunks(CHUNK).map(Vec::from) {
                        self.send(&Event::Output { id, stream: Stream::Stdout, bytes })?;
                    }
                    self.finish(id, Ok(0))?
                }
                Err(why) => self.finish(id, Err(why))?,
            }
            // Going on from a hold may have let a waiting hit through.
            self.catch_up(false)?;
        }
        Ok(())
    }

    fn serve(&mut self, id: u32, order: Order) -> Result<Answer> {
        match order {
            Order::Add(watch) => self.add(Rc::from(watch))?,
            Order::Remove(watch) => self.catch_up(true).map(|()| self.remove(watch))?,
            Order::RemoveAll => {
                self.catch_up(true)?;
                self.tally.ids().into_iter().for_each(|watch| self.remove(watch));
            }
            Order::Flush => self.catch_up(true)?,
            Order::Held(hold, touch) => return self.tracer.touch(id, hold, touch, &mut self.tally),
        }
        Ok(Answer::Done)
    }

    fn add(&mut self, watch: Rc<Watch>) -> Result<()> {
        self.tally.add(watch.clone())?;
        let added = match watch.plan.is_traced {
            true => self.tracer.add(watch.clone(), &self.tally),
            false => self.uprobes.add(watch.clone()),
        };
        added.inspect_err(|_| self.remove(watch.id))
    }

    fn remove(&mut self, watch: u32) {
        self.tally.remove(watch);
        self.uprobes.remove(watch);
        self.tracer.remove(watch);
        self.tracer.release(|hold| hold.watch == watch, &mut self.tally);
    }

    /// With `is_whole`, the losses are told too, however recent they are.
    fn catch_up(&mut self, is_whole: bool) -> Result<()> {
        self.tracer.attend(&mut self.tally);
        self.uprobes.drain(&mut self.tally);
        let is_due = !self.tally.is_empty() && now() >= self.last_told + HEARTBEAT;
        if is_whole || is_due {
            self.uprobes.count_losses(&mut self.tally);
        }
        let (mut batch, mut size) = (Vec::new(), 0);
        for news in self.tally.take_news() {
            size += match &news.1 {
                News::Hit(hit) => hit.size(),
                News::Program(path) => path.len(),
                News::Lost(_) => size_of::<News>(),
            };
            batch.push(news);
            if size >= CHUNK {
                self.tell(std::mem::take(&mut batch)).map(|()| size = 0)?;
            }
        }
        if is_due || !batch.is_empty() {
            self.tell(batch)?;
        }
        for watch in self.tally.take_spent() {
            self.uprobes.remove(watch);
            self.tracer.remove(watch);
        }
        self.tracer.take_answers().into_iter().try_for_each(|(id, result)| self.finish(id, result))
    }

    fn tell(&mut self, news: Vec<(u32, News)>) -> Result<()> {
        self.last_told = now();
        self.send(&Event::Bulletin(Bulletin { now: self.last_told, news }))
    }

    fn finish(&mut self, id: u32, result: Result<i32>) -> Result<()> {
        self.send(&Event::Done { id, result })
    }

    fn send(&mut self, event: &Event) -> Result<()> {
        store_agent::send(&mut self.socket, event).to("reach the agent")
    }
}

/// In nanoseconds.
fn now() -> u64 {
    let Timespec { tv_sec, tv_nsec } = rustix::time::clock_gettime(ClockId::Monotonic);
    (tv_sec * 1_000_000_000 + tv_nsec).cast_unsigned()
}
