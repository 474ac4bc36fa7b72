//! The machines of one test: booting them, and making requests of them.
//!
//! Every wait goes through [`Network::request`], so each ends at its deadline, measured here on the
//! host, and as soon as any machine dies.

use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use store_agent::{Command, Stream};
use store_builder::Job;
use store_core::{Error, Result, Scratch};
use store_machine::{Backend, Machine, Reply, Switch, boot_sequence};
use store_vmimage::Manifest;

use crate::logs::{Log, MachineLog, held};
use crate::report::Step;

/// How soon a wait notices that the test is over.
pub(crate) const TICK: Duration = Duration::from_millis(50);
const BOOT_LIMIT: Duration = Duration::from_secs(120);
/// How long a machine has to show that it is alive, once a wait has timed out.
const PING_LIMIT: Duration = Duration::from_secs(1);

pub(crate) struct Network<'a> {
    job: &'a Job<'a>,
    backend: &'a dyn Backend,
    log: &'a Log,
    nodes: Vec<Node>,
    switch: Switch,
    began: Instant,
    limit: Duration,
    steps: Mutex<Vec<Step>>,
}

pub(crate) struct Node {
    manifest: Manifest,
    pub log: Arc<MachineLog>,
    /// `None` while it is off.
    machine: Mutex<Option<Arc<dyn Machine>>>,
    /// Its disks, from its first start on.
    folder: OnceLock<Arc<Scratch>>,
}

/// How a request ended, if the test goes on.
pub(crate) enum Outcome {
    Done(i32),
    /// The agent could not do it.
    Refused(String),
    TimedOut,
}

impl<'a> Network<'a> {
    /// Starts nothing yet. `limit` is the time for the whole test.
    pub(crate) fn new(
        job: &'a Job<'a>,
        backend: &'a dyn Backend,
        manifests: Vec<Manifest>,
        log: &'a Log,
        limit: Duration,
    ) -> Result<Self> {
        let nodes = manifests.into_iter().map(|manifest| {
            let log = Arc::new(log.machine(&manifest.name, &manifest.setup.jobs)?);
            Ok(Node { manifest, log, machine: Mutex::default(), folder: OnceLock::new() })
        });
        let nodes = nodes.collect::<Result<_>>()?;
        let (switch, steps) = Default::default();
        Ok(Self { job, backend, log, nodes, switch, began: Instant::now(), limit, steps })
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.nodes.iter().map(|node| node.name().to_owned()).collect()
    }

    pub(crate) fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.iter().find(|node| node.name() == name)
    }

    /// Boots, side by side, those of `nodes` that are off.
    pub(crate) fn start(&self, nodes: &[&Node]) -> Result<()> {
        let off = |node: &&Node| {
            node.machine().is_none() && nodes.iter().any(|wanted| std::ptr::eq(*wanted, *node))
        };
        let off: Vec<_> = self.nodes.iter().filter(off).collect();
        thread::scope(|scope| {
            let boot = |node| scope.spawn(move || self.step(node, "start", "", || self.boot(node)));
            let boots: Vec<_> = off.into_iter().map(boot).collect();
            boots.into_iter().try_for_each(|boot| boot.join().expect("a boot does not panic"))
        })
    }

    /// Does `work`, and enters it in the report and the log.
    pub(crate) fn step<T, E>(
        &self,
        node: &Node,
        call: &str,
        subject: &str,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let brief: String = subject.trim().lines().next().unwrap_or("").chars().take(160).collect();
        let more = if brief.len() < subject.trim().len() { " …" } else { "" };
        self.log.show(format!("{}: {call} {brief}{more}", node.name()).trim_end());
        let start = self.began.elapsed();
        let result = work();
        held(&self.steps).push(Step {
            machine: node.name().to_owned(),
            call: call.to_owned(),
            subject: subject.to_owned(),
            start: start.as_secs_f64(),
            seconds: (self.began.elapsed() - start).as_secs_f64(),
            passed: result.is_ok(),
        });
        result
    }

    /// Makes a request of a machine that was started, and passes its output to `output`.
    pub(crate) fn request(
        &self,
        node: &Node,
        command: Command,
        deadline: Option<Instant>,
        mut output: impl FnMut(Stream, &[u8]) -> Result<()>,
    ) -> Result<Outcome> {
        let Some(machine) = node.machine() else { return Ok(Outcome::Refused("it is off".into())) };
        let call = machine.agent().call(command);
        loop {
            let left = deadline.map_or(TICK, |end| end.saturating_duration_since(Instant::now()));
            match call.next(left.min(TICK)) {
                Some(Reply::Done(Ok(status))) => return Ok(Outcome::Done(status)),
                Some(Reply::Done(Err(problem))) => return Ok(Outcome::Refused(problem)),
                Some(Reply::Output(stream, bytes)) => output(stream, &bytes)?,
                None => {}
            }
            self.check()?;
            if left.is_zero() {
                return Ok(Outcome::TimedOut);
            }
        }
    }

    /// Whether a machine's agent still answers.
    pub(crate) fn answers(&self, node: &Node) -> Result<bool> {
        let deadline = Some(Instant::now() + PING_LIMIT);
        Ok(matches!(self.request(node, Command::Ping, deadline, |_, _| Ok(()))?, Outcome::Done(_)))
    }

    /// Fails if the test cannot go on.
    pub(crate) fn check(&self) -> Result<()> {
        self.job.check_wanted()?;
        for node in &self.nodes {
            if let Some(end) = node.machine().and_then(|machine| machine.ended()) {
                let panic =
                    node.log.panic().map(|reason| format!("its kernel panicked ({reason})"));
                let (name, cause) = (node.name(), panic.unwrap_or(end));
                return Err(Error::work(format!(
                    "{name} stopped: {cause}{}",
                    node.log.console_tail()
                )));
            }
        }
        if self.began.elapsed() > self.limit {
            return Err(Error::work(format!("it ran into its globalTimeout of {:?}", self.limit)));
        }
        Ok(())
    }

    /// Pulls every plug. Returns the machines' names, and the steps in the order of their start.
    pub(crate) fn stop(self) -> (Vec<String>, Vec<Step>) {
        let names = self.names();
        thread::scope(|scope| {
            self.nodes.into_iter().for_each(|node| drop(scope.spawn(|| drop(node))))
        });
        let mut steps = std::mem::take(&mut *held(&self.steps));
        steps.sort_by(|a, b| a.start.total_cmp(&b.start));
        (names, steps)
    }

    fn boot(&self, node: &Node) -> Result<()> {
        let folder = match node.folder.get() {
            Some(folder) => folder.clone(),
            None => Arc::new(self.backend.prepare(&node.manifest)?),
        };
        node.folder.get_or_init(|| folder.clone());
        let machine =
            self.backend.launch(&node.manifest, folder, &self.switch, node.log.clone())?;
        *held(&node.machine) = Some(machine.into());
        // Just short of the test's own limit, so that the message names the machine.
        let limit = BOOT_LIMIT.min(self.limit.saturating_sub(self.began.elapsed() + 2 * TICK));
        let deadline = Some(Instant::now() + limit);
        for command in boot_sequence(&node.manifest) {
            let problem = match self.request(node, command?, deadline, |_, _| Ok(()))? {
                Outcome::Done(_) => continue,
                Outcome::Refused(problem) => problem,
                Outcome::TimedOut => format!("it did not answer within {limit:.0?}"),
            };
            let (name, console) = (node.name(), node.log.console_tail());
            return Err(Error::work(format!("{name} did not start: {problem}{console}")));
        }
        Ok(())
    }
}

impl Node {
    pub(crate) fn name(&self) -> &str {
        &self.manifest.name
    }

    /// Pulls the plug. The disks stay as they are.
    pub(crate) fn crash(&self) {
        let machine = held(&self.machine).take();
        drop(machine);
    }

    fn machine(&self) -> Option<Arc<dyn Machine>> {
        held(&self.machine).clone()
    }
}
