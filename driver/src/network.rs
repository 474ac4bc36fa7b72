//! The machines of one test: switching them on and off, and making requests of them.
//!
//! Every wait goes through [`Network::wait`], so each ends at its deadline, measured here on the
//! host, and as soon as any machine dies.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use store_agent::{Command, Stream};
use store_builder::Job;
use store_core::{Error, Result};
use store_machine::{Backend, Launch, Machine, Reply, Switch, boot_sequence};
use store_vmimage::Manifest;

use crate::forward::Forwards;
use crate::logs::Log;
use crate::node::Node;
use crate::report::{CAPTURES, Card, Report};
use crate::timeline::Timeline;
use crate::{capacity, held};

/// How soon a wait notices that the test is over.
pub(crate) const TICK: Duration = Duration::from_millis(50);
/// How often a wait looks at what the host alone knows.
pub(crate) const GLANCE: Duration = Duration::from_millis(5);
/// For a boot, and for a shutdown.
const SWITCH_LIMIT: Duration = Duration::from_secs(300);
/// How long a machine has to show that it is alive, once a wait has timed out.
const PING_LIMIT: Duration = Duration::from_millis(500);

pub(crate) struct Network<'a> {
    job: &'a Job<'a>,
    backend: &'a dyn Backend,
    pub log: &'a Log,
    pub nodes: Vec<Arc<Node>>,
    pub switch: Switch,
    pub forwards: Forwards,
    pub timeline: Timeline<'a>,
    fate: Mutex<Fate>,
}

struct Fate {
    /// The time for the whole test.
    limit: Option<Duration>,
    /// Why it cannot go on.
    end: Option<Error>,
    /// When the machines were last looked at.
    looked: Instant,
}

/// How long a wait may last.
#[derive(Clone, Copy, Default)]
pub(crate) struct Patience<'a> {
    pub deadline: Option<Instant>,
    /// Ends it as its deadline would.
    pub cancelled: Option<&'a AtomicBool>,
}

/// How a request ended, if the test goes on.
pub(crate) enum Outcome {
    Done(i32),
    /// The agent could not do it.
    Refused(String),
    TimedOut,
    /// The machine went off meanwhile.
    Stopped,
}

/// What a request tells while it is under way.
pub(crate) enum Progress<'a> {
    /// Under this ID.
    Made(u32),
    Output(Stream, &'a [u8]),
    Silence,
}

impl Patience<'_> {
    pub(crate) fn of(time: Duration) -> Self {
        Self { deadline: Instant::now().checked_add(time), cancelled: None }
    }
}

impl<'a> Network<'a> {
    /// Starts nothing yet. `limit` is the time for the whole test.
    pub(crate) fn new(
        job: &'a Job<'a>,
        backend: &'a dyn Backend,
        manifests: Vec<Manifest>,
        log: &'a Log,
        limit: Option<Duration>,
    ) -> Result<Self> {
        let (switch, forwards): (Switch, _) = Default::default();
        let nodes = manifests.into_iter().enumerate().map(|(station, manifest)| {
            let addresses = manifest.setup.interfaces.iter().flat_map(|it| it.ip_addresses());
            addresses.for_each(|address| switch.assign(address, station));
            Node::new(station, manifest, log).map(Arc::new)
        });
        let nodes = nodes.collect::<Result<_>>()?;
        let fate = Mutex::new(Fate { limit, end: None, looked: Instant::now() });
        Ok(Self { job, backend, log, nodes, switch, forwards, timeline: Timeline::new(log), fate })
    }

    pub(crate) fn node(&self, name: &str) -> Option<&Arc<Node>> {
        self.nodes.iter().find(|node| node.name() == name)
    }

    pub(crate) fn capture(&self) {
        self.switch.capture(&self.log.folder.join(CAPTURES));
    }

    /// Boots a machine, unless it is on.
    pub(crate) fn start(&self, node: &Arc<Node>, line: Option<usize>) -> Result<()> {
        let _switching = held(&node.switching);
        if node.machine().is_some() {
            return Ok(());
        }
        let _turn = capacity::boot(|| self.check())?;
        let step = self.timeline.begin(node.name(), "start", "", line);
        let result = self.boot(node).inspect_err(|_| node.crash());
        self.timeline.end(step, result.as_ref().err().map(|error| &*error.message));
        result
    }

    /// Says whether it has gone off in time.
    pub(crate) fn shut_down(&self, node: &Node, patience: Patience<'_>) -> Result<bool> {
        let _switching = held(&node.switching);
        if let Some(machine) = node.machine() {
            node.state().is_stopping = true;
            if std::mem::take(&mut node.state().is_paused) {
                machine.set_paused(false)?;
            }
            machine.agent().tell(Command::PowerOff);
        }
        let deadline = patience.deadline.or(Patience::of(SWITCH_LIMIT).deadline);
        self.wait_until_off(node, Patience { deadline, ..patience })
    }

    pub(crate) fn wait_until_off(&self, node: &Node, patience: Patience<'_>) -> Result<bool> {
        let is_off = self.poll(patience, || Ok(node.machine().is_none().then_some(())))?.is_some();
        node.state().halt.take_if(|_| is_off);
        Ok(is_off)
    }

    /// Calls `attempt` until that gives something. It is told how long it may block.
    pub(crate) fn wait<T>(
        &self,
        patience: Patience<'_>,
        mut attempt: impl FnMut(Duration) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        loop {
            let left =
                patience.deadline.map_or(TICK, |end| end.saturating_duration_since(Instant::now()));
            if let Some(result) = attempt(left.min(TICK))? {
                return Ok(Some(result));
            }
            self.check()?;
            if left.is_zero() || patience.cancelled.is_some_and(|it| it.load(Ordering::Relaxed)) {
                return Ok(None);
            }
        }
    }

    /// Like [`Self::wait`], for what cannot block.
    pub(crate) fn poll<T>(
        &self,
        patience: Patience<'_>,
        mut look: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.wait(patience, |time| {
            look().inspect(|found| {
                thread::sleep(if found.is_some() { Duration::ZERO } else { time.min(GLANCE) })
            })
        })
    }

    pub(crate) fn request(
        &self,
        node: &Node,
        command: Command,
        patience: Patience<'_>,
        mut tell: impl FnMut(Progress<'_>) -> Result<()>,
    ) -> Result<Outcome> {
        let Some(machine) = node.machine() else { return Ok(Outcome::Stopped) };
        let call = machine.agent().call(command);
        tell(Progress::Made(call.id()))?;
        let is_off = || node.machine().is_none_or(|now| !Arc::ptr_eq(&now, &machine));
        let outcome = self.wait(patience, |time| match call.next(time) {
            Some(Reply::Done(result)) => {
                Ok(Some(result.map_or_else(Outcome::Refused, Outcome::Done)))
            }
            Some(Reply::Output(stream, bytes)) => {
                tell(Progress::Output(stream, &bytes)).map(|()| None)
            }
            None if is_off() => self.check().map(|()| Some(Outcome::Stopped)),
            None => tell(Progress::Silence).map(|()| None),
        });
        Ok(outcome?.unwrap_or(Outcome::TimedOut))
    }

    /// Whether a machine's agent still answers.
    pub(crate) fn answers(&self, node: &Node) -> Result<bool> {
        let outcome = self.request(node, Command::Ping, Patience::of(PING_LIMIT), |_| Ok(()))?;
        Ok(matches!(outcome, Outcome::Done(_)))
    }

    /// Fails if the test cannot go on, and from then on.
    pub(crate) fn check(&self) -> Result<()> {
        self.job.check_wanted()?;
        let fate = &mut *held(&self.fate);
        if fate.end.is_none() && fate.looked.elapsed() >= GLANCE {
            fate.looked = Instant::now();
            let late = fate.limit.filter(|limit| self.timeline.began.elapsed() > *limit);
            let late =
                late.map(|it| Error::work(format!("it ran into its globalTimeout of {it:?}")));
            fate.end = self.nodes.iter().find_map(|node| node.look(self.log).err()).or(late);
        }
        fate.end.clone().map_or(Ok(()), Err)
    }

    /// Ends every wait.
    pub(crate) fn abort(&self) {
        held(&self.fate).end.get_or_insert_with(|| Error::work("the test has ended"));
    }

    /// Lets a person go on after what would have ended the test, for as long as they like.
    pub(crate) fn forgive(&self) {
        let mut fate = held(&self.fate);
        (fate.end, fate.limit) = (None, None);
    }

    /// For the end of a failure's message: the journal of the machine that was used last, and what
    /// has died anywhere.
    pub(crate) fn circumstances(&self) -> String {
        let last =
            self.timeline.last().and_then(|(name, subject)| Some((self.node(&name)?, subject)));
        let deaths: String = self.nodes.iter().flat_map(|node| node.log.deaths()).take(5).collect();
        let journal =
            last.map(|(node, subject)| node.log.journal_tail(&subject)).unwrap_or_default();
        let is_told = journal.lines().last().is_some_and(|line| deaths.contains(line));
        if is_told { deaths } else { journal + &deaths }
    }

    /// Pulls every plug, and returns a report that has no verdict yet.
    pub(crate) fn stop(self, name: &str) -> Result<Report> {
        drop(self.forwards);
        thread::scope(|scope| {
            self.nodes.iter().for_each(|node| drop(scope.spawn(|| node.crash())))
        });
        self.switch.finish_capture()?;
        let seconds = self.timeline.began.elapsed().as_secs_f64();
        let (steps, tests) = self.timeline.finish();
        Ok(Report {
            name: name.to_owned(),
            seconds,
            machines: self.nodes.iter().map(|node| node.name().to_owned()).collect(),
            network: self.nodes.iter().flat_map(|node| Card::all(&node.manifest)).collect(),
            steps,
            tests,
            ..Report::default()
        })
    }

    fn boot(&self, node: &Arc<Node>) -> Result<()> {
        let Node { manifest, station, log, .. } = &**node;
        let (known, disk) = {
            let state = node.state();
            (state.folder.clone(), state.disk)
        };
        let folder =
            known.clone().map_or_else(|| self.backend.prepare(manifest).map(Arc::new), Ok)?;
        log.begin_boot();
        let (switch, station, observer) = (&self.switch, *station, log.clone());
        let launch = Launch { manifest, folder: folder.clone(), disk, switch, station, observer };
        let machine: Arc<dyn Machine> = self.backend.launch(launch)?.into();
        let first = {
            let state = &mut *node.state();
            (state.machine, state.folder, state.halt) = (Some(machine.clone()), Some(folder), None);
            (state.is_paused, state.is_stopping, state.wants_start) = (false, false, false);
            !state.is_configured
        };
        for forward in manifest.forwards.iter().filter(|_| known.is_none()) {
            self.forwards.add(node, forward, self.log)?;
        }
        if disk.is_some() {
            // Such a system may never start an agent, so only a command waits for one.
            machine.agent().tell(Command::SetEnvironment(manifest.environment.clone()));
            return Ok(());
        }

        // Just short of the test's own limit, so that the message names the machine.
        let left = held(&self.fate).limit.unwrap_or(Duration::MAX);
        let limit = SWITCH_LIMIT.min(left.saturating_sub(self.timeline.began.elapsed() + 2 * TICK));
        let patience = Patience::of(limit);
        for command in boot_sequence(manifest, first) {
            let problem = match self.request(node, command?, patience, |_| Ok(()))? {
                Outcome::Done(_) => continue,
                Outcome::Refused(problem) => problem,
                Outcome::TimedOut => format!("it did not answer within {limit:.0?}"),
                Outcome::Stopped => "it went off".into(),
            };
            let (name, console) = (node.name(), log.console_tail());
            return Err(Error::work(format!("{name} did not start: {problem}{console}")));
        }
        node.state().is_configured = true;
        Ok(())
    }
}
