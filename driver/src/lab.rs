//! Machines for a tool that drives them itself, with no script.

use std::sync::Arc;
use std::time::Duration;

use store_agent::{Command, Stream};
use store_builder::{Job, Progress as Audience, Task};
use store_core::{Error, Result, Scratch};
use store_vmimage::{Draft, Snapshot};

use crate::Harness;
use crate::logs::{Log, keep_end};
use crate::network::{Network, Outcome, Patience, Progress, for_all};
use crate::plan::{Keys, Plan};
use crate::rig::Rig;

/// The most that one request may give.
const OUTPUT_LIMIT: usize = 64 << 20;

/// The machines of a derivation that has the attributes of `lib/test`. Their agents can track changes.
pub struct Lab<'a> {
    rig: Rig<'a>,
    log: Log,
    _folder: Scratch,
}

/// Those machines, running. Dropping it pulls their plugs.
pub struct Bench<'a>(Network<'a>);

/// A bench at some moment.
pub struct Saved(Snapshot);

#[derive(Default)]
pub struct Response {
    /// `None` if it has not ended in time.
    pub status: Option<i32>,
    pub stdout: Vec<u8>,
    pub end_of_stderr: Vec<u8>,
}

struct Nobody;

impl<'a> Lab<'a> {
    /// The machines see the objects that `mentions` has.
    pub fn new(harness: &'a Harness, job: &'a Job<'a>, mentions: &str) -> Result<Self> {
        let plan = |_| Plan::new("", &[], Keys::default(), |keys, _| Ok(*keys));
        let (rig, folder) = (harness.rig(job, mentions, true, plan)?, job.store.scratch()?);
        let log = Log::new(Arc::new(Nobody), &rig.label, folder.path(), false);
        Ok(Self { rig, log, _folder: folder })
    }

    pub fn can_save(&self) -> bool {
        self.rig.backends.can_save()
    }

    /// From nothing, or from that moment. There is one bench at a time.
    pub fn start(&'a self, from: Option<&Saved>) -> Result<Bench<'a>> {
        self.log.clear()?;
        let network = Network::new(&self.rig, &self.log)?;
        network.forgive();
        match from {
            Some(Saved(snapshot)) => network.restore(snapshot).and_then(|it| network.revive(it))?,
            None => for_all(&network.nodes, |node| network.start(node, None))?,
        }
        Ok(Bench(network))
    }
}

impl Bench<'_> {
    pub fn ask(&self, machine: &str, command: Command, limit: Duration) -> Result<Response> {
        let node = self.0.node(machine);
        let node = node.ok_or_else(|| Error::input(format!("there is no machine '{machine}'")))?;
        let mut response = Response::default();
        let outcome = self.0.request(node, command, Patience::of(limit), |progress| {
            match progress {
                Progress::Output(Stream::Stderr, bytes) => {
                    keep_end(&mut response.end_of_stderr, bytes)
                }
                Progress::Output(_, bytes)
                    if response.stdout.len() + bytes.len() > OUTPUT_LIMIT =>
                {
                    return Err(Error::failure(format!("{machine} has sent more than 64 MiB")));
                }
                Progress::Output(_, bytes) => response.stdout.extend_from_slice(bytes),
                _ => {}
            }
            Ok(())
        })?;
        match outcome {
            Outcome::Done(status) => Ok(Response { status: Some(status), ..response }),
            Outcome::TimedOut => Ok(response),
            Outcome::Refused(why) => Err(Error::failure(format!("{machine}: {why}"))),
            Outcome::Stopped => Err(Error::failure(format!("{machine} has gone off"))),
        }
    }

    /// Only if [`Lab::can_save`].
    pub fn save(&self) -> Result<Saved> {
        let draft = Draft::new(self.0.rig.job.store)?;
        self.0.clear_logs().and_then(|()| self.0.save(&draft))?;
        let snapshot = self.0.rig.keep_snapshot(draft, "step", None)?;
        self.0.build_on(&snapshot);
        Ok(Saved(snapshot))
    }
}

impl Drop for Bench<'_> {
    fn drop(&mut self) {
        let _ = self.0.stop();
    }
}

impl Audience for Nobody {
    fn queued(&self, _task: &Task) {}
    fn printed(&self, _task: &Task, _lines: &str) {}
    fn started(&self, _task: &Task) {}
    fn finished(&self, _task: &Task) {}
    fn note(&self, _line: &str) {}
}
