//! The machines of one branch of a test: switching them on and off, and making requests of them.
//!
//! Every wait goes through [`Network::wait`], so each ends at its deadline, measured here on the
//! host, and as soon as any machine dies.

mod boot;
mod clock;
mod diagnosis;
mod fork;
mod harvest;
mod neighbours;
mod watching;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use store_agent::{Command, Stream};
use store_core::{CancellationToken, Error, Result};
use store_machine::{Call, Machine, Reply, Switch};

pub(crate) use self::clock::Clock;
pub(crate) use self::fork::Frozen;
use crate::forward::Forwards;
use crate::logs::Log;
use crate::node::Node;
use crate::report::{CAPTURES, Card, Report};
use crate::rig::Rig;
use crate::timeline::{History, Timeline};
use crate::watches::End;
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
    pub rig: &'a Rig<'a>,
    pub log: &'a Log,
    pub nodes: Vec<Arc<Node>>,
    pub switch: Switch,
    pub forwards: Forwards,
    pub timeline: Timeline<'a>,
    /// The script has done more to some machine than to start it, and to wait.
    pub is_touched: AtomicBool,
    clock: Arc<Clock>,
    fate: Mutex<Fate>,
}

struct Fate {
    /// The time for the whole test.
    limit: Option<Duration>,
    /// The time for the steps of a case.
    timeout: Option<Duration>,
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
    pub cancelled: Option<&'a CancellationToken>,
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
    /// Starts nothing yet.
    pub(crate) fn new(rig: &'a Rig<'a>, log: &'a Log) -> Result<Self> {
        let (switch, forwards, is_touched, clock): (Switch, _, _, Arc<Clock>) = Default::default();
        let nodes = rig.manifests.iter().cloned().enumerate().map(|(station, manifest)| {
            let addresses = manifest.setup.interfaces.iter().flat_map(|it| it.ip_addresses());
            addresses.for_each(|address| switch.assign(address, station));
            Node::new(station, manifest, log, clock.clone()).map(Arc::new)
        });
        let nodes = nodes.collect::<Result<_>>()?;
        let (limit, timeline) = (Some(rig.limit), Timeline::new(log));
        let fate = Mutex::new(Fate { limit, timeout: None, end: None, looked: Instant::now() });
        Ok(Self { rig, log, nodes, switch, forwards, timeline, is_touched, clock, fate })
    }

    pub(crate) fn node(&self, name: &str) -> Option<&Arc<Node>> {
        self.nodes.iter().find(|node| node.name() == name)
    }

    pub(crate) fn capture(&self) {
        self.switch.capture(&self.log.folder.join(CAPTURES));
    }

    /// Empties the files of the logs and of the capture, which go on.
    pub(crate) fn clear_logs(&self) -> Result<()> {
        let is_capturing = self.switch.flush_capture();
        self.switch.finish_capture().and_then(|()| self.log.clear())?;
        is_capturing.then(|| self.capture());
        Ok(())
    }

    /// Boots a machine, unless it is on.
    pub(crate) fn start(&self, node: &Arc<Node>, line: Option<usize>) -> Result<()> {
        let _switching = held(&node.switching);
        if node.machine().is_some() {
            return Ok(());
        }
        let _turn = capacity::boot(|| self.check())?;
        let mut step = self.timeline.begin(node.name(), "start", "", line);
        let result = boot::run(self, node).inspect_err(|_| node.crash());
        step.subject = result.as_ref().map_or(String::new(), String::clone);
        self.timeline.end(step, result.as_ref().err().map(|error| &*error.message));
        result.map(drop)
    }

    /// Says whether it has gone off in time.
    pub(crate) fn shut_down(&self, node: &Node, patience: Patience<'_>) -> Result<bool> {
        let _switching = held(&node.switching);
        if let Some(machine) = node.machine() {
            node.state().is_stopping = true;
            if std::mem::take(&mut node.state().is_paused) {
                machine.set_paused(false)?;
                self.switch.release(&[node.station]);
            }
            // A process that is held could not end in order.
            self.remove_watches(node, End::Off)?;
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
            if left.is_zero() || patience.cancelled.is_some_and(CancellationToken::is_cancelled) {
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
        if matches!(command, Command::Execute { .. } | Command::Job(..)) {
            self.is_touched.store(true, Ordering::Relaxed);
        }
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
        self.rig.job.check_wanted()?;
        let fate = &mut *held(&self.fate);
        if fate.end.is_none() && fate.looked.elapsed() >= GLANCE {
            fate.looked = Instant::now();
            let limits = [
                ("globalTimeout", fate.limit, self.rig.elapsed()),
                ("timeout", fate.timeout, self.timeline.elapsed()),
            ];
            let late = limits.into_iter().find_map(|(name, limit, elapsed)| {
                limit.filter(|limit| elapsed > *limit).map(|limit| timed_out(name, limit))
            });
            fate.end = self.nodes.iter().find_map(|node| node.look(self.log).err()).or(late);
        }
        fate.end.clone().map_or(Ok(()), Err)
    }

    /// The hook at the end of every step that has passed. The machines still run, and no snapshot
    /// has been taken, so what is collected from them here belongs to this step alone.
    pub(crate) fn end_step(&self, step: usize) -> Result<()> {
        self.gather(step).and_then(|()| self.check_step())
    }

    /// Brings what the machines have measured and watched during a step to the host.
    pub(crate) fn gather(&self, step: usize) -> Result<()> {
        self.nodes.iter().try_for_each(|node| self.flush_watches(node))?;
        self.mark_events();
        self.keep_shares(step)
    }

    /// Fails if a step that has raised nothing has not passed.
    pub(crate) fn check_step(&self) -> Result<()> {
        self.check_now().and_then(|()| self.timeline.check_imported())
    }

    fn check_now(&self) -> Result<()> {
        held(&self.fate).looked -= GLANCE;
        self.check()
    }

    pub(crate) fn set_timeout(&self, timeout: Option<Duration>) {
        held(&self.fate).timeout = timeout;
    }

    /// Ends every wait.
    pub(crate) fn abort(&self) {
        held(&self.fate).end.get_or_insert_with(|| Error::failure("the test has ended"));
    }

    /// Lets a person go on after what would have ended the test, for as long as they like.
    pub(crate) fn forgive(&self) {
        let mut fate = held(&self.fate);
        (fate.end, fate.limit, fate.timeout) = (None, None, None);
    }

    /// Pulls every plug.
    pub(crate) fn stop(&self) -> Result<()> {
        thread::scope(|scope| {
            self.nodes.iter().for_each(|node| drop(scope.spawn(|| node.crash())))
        });
        self.switch.finish_capture()
    }

    /// What has happened so far, with no verdict yet.
    pub(crate) fn report(&self) -> Report {
        self.mark_events();
        let History { elapsed, steps, cases, marks } = self.timeline.history();
        Report {
            seconds: elapsed.as_secs_f64(),
            accelerator: self.rig.backends.accelerator(),
            machines: self.nodes.iter().map(|node| node.name().to_owned()).collect(),
            network: self.nodes.iter().flat_map(|node| Card::all(&node.manifest)).collect(),
            steps,
            tests: cases,
            watches: self.watched(),
            events: marks,
            ..Report::default()
        }
    }

    /// Whether a call is done in time, on a machine whose end would not be that of the test.
    fn is_done(&self, machine: &dyn Machine, call: &Call<'_>, limit: Duration) -> Result<bool> {
        let began = Instant::now();
        while began.elapsed() < limit && machine.ended().is_none() {
            self.rig.job.check_wanted()?;
            if let Some(Reply::Done(result)) = call.next(TICK) {
                return Ok(result.is_ok());
            }
        }
        Ok(false)
    }
}

pub(crate) fn timed_out(option: &str, limit: Duration) -> Error {
    Error::failure(format!("it ran into its {option} of {limit:?}"))
}

/// Does `work` for all items side by side. The error is that of the first that has failed.
pub(crate) fn for_all<T: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        let results = threads.into_iter().map(|it| it.join().expect("the work does not panic"));
        results.collect::<Vec<_>>().into_iter().collect()
    })
}
