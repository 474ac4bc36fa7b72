//! Machines for a tool that sends requests to their agents itself, without a test script. The
//! *agent* is our program inside each machine, which carries out the host's requests.
//!
//! `store converge` uses this to run the parts of a configuration script on a machine, and to
//! return that machine to earlier states. `store run --vm` uses it to run one command.

use std::sync::Arc;
use std::time::Duration;

use store_agent::{AgentCommand, Stream};
use store_builder::{BuildJob, Progress, ProgressTask};
use store_core::{Error, Result, ScratchDirectory};
use store_coverage::CounterSample;
use store_vmimage::{Snapshot, SnapshotWriter};

use crate::builtins::{ChangeTracking, MachineHarness};
use crate::case_tree::{CaseTree, StepKeys};
use crate::context::TestContext;
use crate::deadline::Deadline;
use crate::logs::{BranchLog, append_to_tail};
use crate::network::agent::{RequestEnd, RequestEvent};
use crate::network::{TestNetwork, measurements, power, run_in_parallel, snapshot};
use crate::node::NetworkNode;

/// The most standard output that one request may produce.
const MAX_OUTPUT_BYTES: usize = 64 << 20;

/// The machines of a derivation that has the same attributes as a test (see `lib/test`).
pub struct MachinePool<'a> {
    context: TestContext<'a>,
    purpose: PoolPurpose,
    log: BranchLog,
    _log_directory: ScratchDirectory,
}

/// What a tool does with a pool.
#[derive(Clone, Copy, PartialEq)]
pub enum PoolPurpose {
    /// It asks which files, processes and settings change, and starts the machines again and again.
    TrackChanges,
    /// It starts the machines once.
    RunOnce,
}

/// The machines of a pool while they run. Dropping this value kills them.
pub struct RunningMachines<'a>(TestNetwork<'a>);

/// A snapshot of all machines of a pool.
pub struct PoolSnapshot(Snapshot);

/// The result of a request to a machine's agent.
#[derive(Default)]
pub struct AgentResponse {
    /// `None` if the request has timed out.
    pub status: Option<i32>,
    pub stdout: Vec<u8>,
    /// The last few KiB of the standard error.
    pub stderr_tail: Vec<u8>,
}

impl<'a> MachinePool<'a> {
    /// Creates the pool for the derivation that `job` builds, without starting any machine. The
    /// machines can read the store objects whose paths occur in `script_text`.
    pub fn new(
        harness: &'a MachineHarness,
        job: &'a BuildJob<'a>,
        script_text: &str,
        purpose: PoolPurpose,
    ) -> Result<Self> {
        let empty_tree = |_| CaseTree::new("", &[], StepKeys::default(), |keys, _| Ok(*keys));
        let tracking = match purpose {
            PoolPurpose::TrackChanges => ChangeTracking::Enabled,
            PoolPurpose::RunOnce => ChangeTracking::Disabled,
        };
        let context = harness.create_context(job, script_text, tracking, empty_tree)?;
        let log_directory = job.store.scratch()?;
        let log =
            BranchLog::new(Arc::new(DiscardProgress), &context.label, log_directory.path(), false);
        Ok(Self { context, purpose, log, _log_directory: log_directory })
    }

    /// Whether the machines can be saved in a snapshot. Containers cannot.
    pub fn supports_snapshots(&self) -> bool {
        self.context.backends.supports_snapshots()
    }

    /// Restores the machines from a snapshot, or boots them if there is none. The machines of an
    /// earlier call must have been dropped, because both would write to the same logs.
    pub fn start(&'a self, from: Option<&PoolSnapshot>) -> Result<RunningMachines<'a>> {
        self.log.clear()?;
        let mut network = TestNetwork::new(&self.context, &self.log, None)?;
        network.expects_forks = self.purpose == PoolPurpose::TrackChanges;
        network.watchdog.clear_failure_and_timeouts();
        match from {
            Some(PoolSnapshot(saved)) => snapshot::restore(&network, saved)?.resume(&network)?,
            None => run_in_parallel(&network.nodes, |node| power::start(&network, node, None))?,
        }
        Ok(RunningMachines(network))
    }
}

impl RunningMachines<'_> {
    /// Sends a request to the agent of the machine with this name, and waits for its result.
    pub fn request(
        &self,
        machine: &str,
        command: AgentCommand,
        timeout: Duration,
    ) -> Result<AgentResponse> {
        let mut response = AgentResponse::default();
        let status = self.stream(machine, command, Some(timeout), |event| {
            let RequestEvent::Output(stream, bytes) = event else { return Ok(()) };
            if stream == Stream::Stderr {
                append_to_tail(&mut response.stderr_tail, bytes);
            } else if response.stdout.len() + bytes.len() > MAX_OUTPUT_BYTES {
                return Err(Error::failure(format!("{machine} has sent more than 64 MiB")));
            } else {
                response.stdout.extend_from_slice(bytes);
            }
            Ok(())
        })?;
        Ok(AgentResponse { status, ..response })
    }

    /// Like [`Self::request`], but passes the output to `on_event` as it arrives. An error of `on_event` cancels
    /// the request. Returns the request's status, or `None` if it has timed out.
    pub fn stream(
        &self,
        machine: &str,
        command: AgentCommand,
        timeout: Option<Duration>,
        on_event: impl FnMut(RequestEvent<'_>) -> Result<()>,
    ) -> Result<Option<i32>> {
        let deadline = timeout.map_or(Deadline::NEVER, Deadline::after);
        match self.0.agent(self.node(machine)?).request(command, deadline, on_event)? {
            RequestEnd::Done(status) => Ok(Some(status)),
            RequestEnd::TimedOut => Ok(None),
            RequestEnd::Refused(reason) => Err(Error::failure(format!("{machine}: {reason}"))),
            RequestEnd::MachineOff => Err(Error::failure(format!("{machine} has gone off"))),
        }
    }

    /// Returns a machine's coverage counters since the last call. Fails if the machine has crashed, or if a
    /// sanitizer has found a bug.
    pub fn take_counters(&self, machine: &str) -> Result<CounterSample> {
        let node = self.node(machine)?;
        measurements::fetch_counters(&self.0, node)?;
        self.0.watchdog.check_now()?;
        Ok(node.log.counters.lock().take_sample())
    }

    fn node(&self, machine: &str) -> Result<&NetworkNode> {
        let node = self.0.node(machine).map(Arc::as_ref);
        node.ok_or_else(|| Error::input(format!("there is no machine '{machine}'")))
    }

    /// Takes a snapshot of the machines, which keep running. None of them may be a container.
    pub fn save(&self) -> Result<PoolSnapshot> {
        let network = &self.0;
        let writer = SnapshotWriter::new(network.context.job.store)?;
        network.clear_logs()?;
        snapshot::save(network, writer, None).map(PoolSnapshot)
    }
}

impl Drop for RunningMachines<'_> {
    fn drop(&mut self) {
        // Only finishing a packet capture can fail, and a pool captures nothing.
        let _ = self.0.stop();
    }
}

/// Hides the lines about booting and restoring. The tool shows its own progress.
struct DiscardProgress;

impl Progress for DiscardProgress {
    fn queued(&self, _task: &ProgressTask) {}
    fn printed(&self, _task: &ProgressTask, _lines: &str) {}
    fn started(&self, _task: &ProgressTask) {}
    fn finished(&self, _task: &ProgressTask) {}
    fn note(&self, _line: &str) {}
}
