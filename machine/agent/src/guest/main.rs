//! The guest's first process: it brings the machine up, and serves the host. It then supervises the
//! jobs itself, or hands over to systemd and goes on beside that.
//!
//! It is linked statically, and does all that it can without starting a program, which is slow
//! under emulation. It knows nothing of the host but the protocol, except as the `keeper` of a container.
//! The same program is also the `monitor`, which carries out watches.

mod accounts;
mod binaries;
mod boot;
mod bus;
mod children;
mod configure;
mod container;
mod execute;
mod fanotify;
mod files;
mod jobs;
mod journal;
mod keeper;
mod link;
mod memory;
mod monitor;
mod netlink;
mod network;
mod observe;
mod open;
mod power;
mod relay;
mod startup;
mod streams;
mod system;
mod timers;
mod track;
mod units;
mod users;
mod waits;

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::fs::File;
use std::io::BufReader;
use std::sync::{Arc, Mutex};
use std::thread;

use store_agent::container::KEEPER;
use store_agent::{BESIDE, Command, Event, Request};

use crate::children::Children;
use crate::jobs::Jobs;
use crate::link::Link;
use crate::observe::Observer;
use crate::open::Open;
use crate::relay::Relay;
use crate::timers::Timers;
use crate::track::Tracker;
use crate::units::Units;

/// An error is a sentence for the host to show.
type Result<T> = std::result::Result<T, String>;

trait Context<T> {
    /// "cannot WHAT: cause"
    fn to(self, what: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: std::fmt::Display> Context<T> for std::result::Result<T, E> {
    fn to(self, what: impl std::fmt::Display) -> Result<T> {
        self.map_err(|cause| format!("cannot {what}: {cause}"))
    }
}

struct Agent {
    link: Link,
    children: Children,
    jobs: Jobs,
    units: Units,
    timers: Timers,
    observer: Observer,
    tracker: Tracker,
    relay: Relay,
    /// For every command and job.
    environment: Mutex<BTreeMap<String, String>>,
    open: Mutex<HashMap<u32, Arc<Open>>>,
}

fn main() {
    let Err(error) = run();
    // The kernel panics when its first process ends, and the host shows the console.
    eprintln!("agent: {error}");
    std::process::exit(1);
}

fn run() -> Result<Infallible> {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let is_first = std::process::id() == 1;
    let (port, greeting) = match &words[..] {
        [word] if word == KEEPER => return keeper::run(),
        [word] if word == monitor::WORD => return monitor::run(),
        _ if is_first && container::is_inside() => (link::inherited_port()?, Event::Hello),
        _ if is_first => (boot::prepare().and_then(|()| link::find_port())?, Event::Hello),
        [word] if word == BESIDE => (link::find_port()?, Event::Hello),
        [word, id] if word == BESIDE => {
            let id = id.parse().to("read the request's number")?;
            (link::inherited_port()?, Event::Done { id, result: Ok(0) })
        }
        _ => return Err("this is the init of store's guests, and is not to be run by hand".into()),
    };
    let link = Link::new(&port)?;
    let (children, jobs, units, timers, observer, tracker, relay, environment, open) =
        Default::default();
    let agent =
        Agent { link, children, jobs, units, timers, observer, tracker, relay, environment, open };
    let agent: &'static Agent = Box::leak(Box::new(agent));
    thread::spawn(|| agent.children.reap());
    if !is_first {
        journal::listen(agent)?;
    }
    if !container::is_inside() {
        memory::start_watchdog();
    }
    agent.link.send(&greeting);
    agent.listen(&port)
}

impl Agent {
    fn listen(&'static self, port: &File) -> Result<Infallible> {
        let mut requests = BufReader::new(port);
        loop {
            let Request { id, command } =
                store_agent::receive(&mut requests).to("hear the host")?;
            let open = Arc::new(Open::default());
            self.open.lock().unwrap().insert(id, open.clone());
            // The next request may count on these, and after the last it is not ours to read.
            if matches!(
                command,
                Command::Ping
                    | Command::SetEnvironment(_)
                    | Command::Cancel(_)
                    | Command::Reseed(_)
                    | Command::SkipTime { .. }
                    | Command::StartSystemd { .. }
            ) {
                self.finish(id, self.serve(id, command, &open));
                continue;
            }
            let serve = move || self.finish(id, self.serve(id, command, &open));
            if let Err(error) = thread::Builder::new().spawn(serve).to("start a thread") {
                self.finish(id, Err(error));
            }
        }
    }

    fn serve(&'static self, id: u32, command: Command, open: &Open) -> Result<i32> {
        match command {
            Command::Execute { line, input } => {
                return execute::execute(self, id, &line, input, open);
            }
            Command::FinishBoot => return startup::finish(self, open),
            Command::Track(request) => return self.tracker.serve(self, id, request),
            Command::Monitor(order) => return self.relay.ask(self, id, order),
            Command::Ping => {}
            Command::Reseed(entropy) => system::reseed(entropy)?,
            Command::SkipTime { from, to } => self.timers.skip(from, to)?,
            Command::SetClock(now) => system::set_clock(now)?,
            Command::EnterRoot { shows_layers } => match container::is_inside() {
                true => container::enter_root(shows_layers)?,
                false => boot::enter_root(shows_layers)?,
            },
            Command::Introduce(neighbours) => network::introduce(&neighbours)?,
            Command::SetEnvironment(variables) => *self.environment.lock().unwrap() = variables,
            Command::Configure { setup, first } => configure::apply(self, *setup, first)?,
            Command::StartSystemd { only } => match boot::start_systemd(self, id, only)? {},
            Command::FinishEarlyBoot(services) => startup::finish_early(self, &services, open)?,
            Command::StartServices { changed, reload } => startup::go_on(&changed, reload)?,
            Command::StartJobs(jobs) => {
                jobs.into_iter().try_for_each(|job| self.jobs.add(self, job))?
            }
            Command::Connect { hosts, port } => streams::connect(self, id, &hosts, port, open)?,
            Command::Read(from) => streams::read(self, id, &*self.find(from)?)?,
            Command::Write { to, bytes } => self.find(to)?.write(&bytes)?,
            Command::Resize(other, window) => streams::resize(&*self.find(other)?, window)?,
            Command::Wait(condition) => waits::wait(self, &condition, open)?,
            Command::Job(name, action) => self.jobs.act(self, &name, action)?,
            Command::Observe(probes) => self.observer.start(self, probes)?,
            Command::Harvest => self.observer.harvest(self, false),
            Command::Locate(name) => binaries::locate(self, id, &name)?,
            Command::Fetch(path) => binaries::fetch(self, id, &path, open)?,
            Command::PowerOff => power::off(self)?,
            Command::Cancel(other) => self.find(other).iter().for_each(|other| other.cancel()),
        }
        Ok(0)
    }

    fn find(&self, id: u32) -> Result<Arc<Open>> {
        self.open.lock().unwrap().get(&id).cloned().ok_or_else(|| open::ENDED.into())
    }

    fn finish(&self, id: u32, result: Result<i32>) {
        self.open.lock().unwrap().remove(&id).inspect(|open| open.close());
        self.link.send(&Event::Done { id, result });
    }

    /// A program with the machine's environment, and no input.
    fn command(&self, program: &str) -> std::process::Command {
        let mut command = std::process::Command::new(program);
        command.env_clear().envs(&*self.environment.lock().unwrap());
        command.stdin(std::process::Stdio::null());
        command
    }
}
