//! Runs the actions of a configuration script on a real machine: a QEMU guest or a container.
//!
//! An *action* is a shell command, a Puppet resource or an Ansible task. An *assertion* runs an
//! action again, and holds if the action succeeds and changes nothing. The *agent*, a program that
//! `store` runs in the machine, tracks what changes. Puppet and Ansible stay loaded inside a
//! *helper* script; see the module `script`.
//!
//! The module `search` looks for *faults*: actions that fail, and assertions that do not hold. It
//! asks for many sequences of actions, so the machine often has to return to an earlier state.
//! Usually the agent can roll back the files. That is not enough for a state in which programs that
//! the script has started are running: a guest is then restored from a snapshot, and a container is
//! started again and repeats the sequence. An assertion that holds changes nothing, so it needs no
//! rollback afterwards.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use store_agent::tracking::{Change, ChangeSet, Subject, TrackingRequest};
use store_agent::{AgentCommand, CommandInput};
use store_builder::{BuildJob, log_tail};
use store_core::{Error, Result};
use store_driver::{AgentResponse, MachinePool, PoolSnapshot, RunningMachines};

use crate::ignore;
use crate::runner::{ActionResult, ActionRunner, AssertionStart, FailedAction, RunCounts};
use crate::script::{self, ConfigScript, ConfigTool, ScriptAction};

/// The name that `lib/converge` gives to the machine under test.
const MACHINE_NAME: &str = "machine";
/// The time limit for the agent's own work, and for Puppet or Ansible to load the script.
const AGENT_TIMEOUT: Duration = Duration::from_secs(900);
/// How long a daemon gets to finish what an action has asked of it.
const SETTLE_TIME: Duration = Duration::from_millis(600);
/// The least time for which an idle machine is observed, to learn what its daemons change by themselves.
const IDLE_OBSERVATION_TIME: Duration = Duration::from_secs(4);
/// This is long enough for a clock that counts whole seconds to advance.
const CLOCK_ADVANCE_TIME: Duration = Duration::from_millis(1100);
/// A longer command is passed in a file, because Linux limits one argument to 128 KiB.
const MAX_INLINE_COMMAND_LENGTH: usize = 100_000;

pub(super) struct MachineRunner<'a> {
    job: &'a BuildJob<'a>,
    launcher: &'a MachinePool<'a>,
    script: &'a ConfigScript,
    actions: Vec<ScriptAction>,
    /// The running machines, if they have been started.
    machines: Option<RunningMachines<'a>>,
    /// The actions that have run since the machine booted.
    sequence: Vec<usize>,
    /// The state after the boot, and the state after each action of `sequence`.
    checkpoints: Vec<StateCheckpoint>,
    /// Whether the machine has changed since the last of `checkpoints`.
    is_dirty: bool,
    /// Whether the search is trying to reproduce a fault on a new machine.
    is_in_trial: bool,
    can_roll_back: bool,
    /// The progress of the assertions at the end of `sequence`, if there have been any.
    second_run: Option<SecondRun>,
    /// The files, processes and other things that were seen to change while no action ran.
    changing_when_idle: HashSet<(Subject, String)>,
    /// Every sequence that has been run, to tell first runs from replays.
    known_sequences: HashSet<Vec<usize>>,
    counts: RunCounts,
}

/// What is needed to return to the state after some action.
#[derive(Default)]
struct StateCheckpoint {
    /// What the Puppet or Ansible helper carries from one action to the next, such as Ansible's
    /// variables. Only the helper understands these bytes.
    helper_state: Vec<u8>,
    /// Whether the action that led to this state changed anything.
    has_changes: bool,
    /// A snapshot of the machine. It exists only for a guest, and only for the state after the boot
    /// and for states that a rollback of files could not restore.
    snapshot: Option<PoolSnapshot>,
}

/// The assertions at the end of one sequence, which together act like a second run of the script.
struct SecondRun {
    /// The helper's state after those assertions.
    helper_state: Vec<u8>,
    /// The actions that have been run again.
    repeated_actions: HashSet<usize>,
}

/// Whether an action runs for the first time in its sequence, or again as an assertion.
#[derive(Clone, Copy, PartialEq)]
enum Turn {
    First,
    Again,
}

impl ActionRunner for MachineRunner<'_> {
    fn run_sequence(&mut self, sequence: &[usize]) -> Result<Option<FailedAction>> {
        if self.sequence != sequence {
            self.second_run = None;
        }
        let common_length = self.sequence.iter().zip(sequence).take_while(|(a, b)| a == b).count();
        self.return_to(common_length)?;
        while let Some(&action) = sequence.get(self.sequence.len()) {
            if let Some(failed) = self.append_action(action)? {
                return Ok(Some(failed));
            }
        }
        Ok(None)
    }

    fn assert(
        &mut self,
        action: usize,
        start: AssertionStart,
        is_faulty: &dyn Fn(usize) -> bool,
    ) -> Result<ActionResult> {
        let sequence = self.sequence.clone();
        for &earlier in sequence.iter().take_while(|earlier| **earlier != action) {
            let is_repeated =
                self.second_run.as_ref().is_some_and(|run| run.repeated_actions.contains(&earlier));
            if self.actions[earlier].sets_variables && !is_repeated && !is_faulty(earlier) {
                self.prepare_assertion(&sequence, start)?;
                self.run_again(earlier)?;
            }
        }
        self.prepare_assertion(&sequence, start)?;
        let result = self.run_again(action)?;
        self.counts.assertions += 1;
        Ok(result)
    }

    fn last_action_made_changes(&self) -> bool {
        self.current_checkpoint().has_changes
    }

    fn begin_trial(&mut self) {
        self.machines = None;
        self.second_run = None;
        self.is_in_trial = true;
        self.sequence.clear();
    }

    fn end_trial(&mut self) {
        self.is_in_trial = false;
    }

    fn disable_rollback(&mut self) {
        self.can_roll_back = false;
    }
}

impl<'a> MachineRunner<'a> {
    pub(super) fn new(
        job: &'a BuildJob<'a>,
        launcher: &'a MachinePool<'a>,
        script: &'a ConfigScript,
    ) -> Self {
        Self {
            job,
            launcher,
            script,
            actions: script.actions.clone(),
            machines: None,
            sequence: Vec::new(),
            checkpoints: Vec::new(),
            is_dirty: false,
            is_in_trial: false,
            can_roll_back: script.reuse_machine,
            second_run: None,
            changing_when_idle: HashSet::new(),
            known_sequences: HashSet::new(),
            counts: RunCounts::default(),
        }
    }

    /// Returns the script's actions. If its *tool* is Puppet or Ansible, this boots the machine to ask it.
    pub(super) fn list_actions(&mut self) -> Result<Vec<ScriptAction>> {
        if self.script.tool.is_some() {
            self.actions = self.boot()?;
        }
        Ok(self.actions.clone())
    }

    pub(super) fn counts(&self) -> RunCounts {
        self.counts
    }

    fn current_checkpoint(&self) -> &StateCheckpoint {
        &self.checkpoints[self.sequence.len()]
    }

    /// Boots a new machine, and starts tracking its changes. Returns the actions that the tool lists, if
    /// the script has a tool.
    fn boot(&mut self) -> Result<Vec<ScriptAction>> {
        self.start_machines(None)?;
        let actions = match &self.script.tool {
            Some(tool) => self.start_helper(tool)?,
            None => Vec::new(),
        };
        self.track(TrackingRequest::Begin(ignore::rules_for(self.script)))?;
        let snapshot = self.take_snapshot()?;
        self.sequence.clear();
        self.checkpoints = vec![StateCheckpoint { snapshot, ..StateCheckpoint::default() }];
        Ok(actions)
    }

    /// Starts the machines, from the snapshot of a checkpoint if the index of one is given.
    fn start_machines(&mut self, checkpoint: Option<usize>) -> Result<()> {
        // The old machines must stop before the new ones start.
        self.machines = None;
        let snapshot = checkpoint.and_then(|index| self.checkpoints[index].snapshot.as_ref());
        self.machines = Some(self.launcher.start(snapshot)?);
        self.counts.starts += 1;
        Ok(())
    }

    /// Starts Puppet or Ansible inside our helper, and returns the actions that the helper lists.
    fn start_helper(&self, tool: &ConfigTool) -> Result<Vec<ScriptAction>> {
        self.track(TrackingRequest::WriteScratchFile(
            tool.helper_name().into(),
            tool.helper_source().into(),
        ))?;
        let response = self.execute(tool.start_command(), AGENT_TIMEOUT)?;
        let to_text = |bytes| tool.restore_user_paths(&String::from_utf8_lossy(bytes));
        if response.status == Some(0)
            && let Ok(actions) = serde_json::from_str(&to_text(&response.stdout))
        {
            return Ok(actions);
        }
        let messages = log_tail(to_text(&response.stderr_tail).as_bytes());
        Err(Error::input(format!("{:?} does not take the script:{messages}", tool.name)))
    }

    /// Returns to the state after the first `length` actions of the current sequence. If that is not
    /// possible, this returns to an earlier state, and shortens the sequence further.
    fn return_to(&mut self, mut length: usize) -> Result<()> {
        let is_running = self.machines.is_some();
        if is_running && !self.is_dirty && length == self.sequence.len() {
            return Ok(());
        }
        let has_rolled_back = is_running
            && self.can_roll_back
            && self.track(TrackingRequest::RollBack(length))?.status == Some(0);
        if !has_rolled_back {
            let mut candidates = self.checkpoints.iter().take(length + 1);
            if let Some(index) = candidates.rposition(|checkpoint| checkpoint.snapshot.is_some()) {
                self.start_machines(Some(index))?;
                length = index;
            } else {
                self.boot()?;
                length = 0;
            }
        }
        self.sequence.truncate(length);
        self.checkpoints.truncate(length + 1);
        self.is_dirty = false;
        Ok(())
    }

    /// Runs `action` for the first time. If it succeeds, it joins the sequence and gets a checkpoint.
    fn append_action(&mut self, action: usize) -> Result<Option<FailedAction>> {
        let helper_state = self.current_checkpoint().helper_state.clone();
        let (result, helper_state) = self.run_action(action, Turn::First, &helper_state)?;
        if self.known_sequences.insert([&self.sequence[..], &[action]].concat()) {
            self.counts.runs += 1;
        } else {
            self.counts.replays += 1;
        }
        if result.status != 0 {
            return Ok(Some(FailedAction { position: self.sequence.len(), result }));
        }

        let scan = self.scan()?;
        let has_changes = !scan.is_same;
        let may_affect_programs = scan.has_programs && has_changes;
        // What a daemon does while it starts must not be blamed on the next assertion.
        if scan.has_new_program || self.is_in_trial && may_affect_programs {
            self.scan_after(2 * SETTLE_TIME)?;
        }
        self.sequence.push(action);
        self.track(TrackingRequest::Checkpoint(self.sequence.len()))?;
        let snapshot = if may_affect_programs { self.take_snapshot()? } else { None };
        self.checkpoints.push(StateCheckpoint { helper_state, has_changes, snapshot });
        self.is_dirty = false;
        Ok(None)
    }

    /// Gets the machine ready for running an action of `sequence` again.
    fn prepare_assertion(&mut self, sequence: &[usize], start: AssertionStart) -> Result<()> {
        if start == AssertionStart::AfterPrevious {
            // Let the clock advance, so that an action which writes the current time makes a
            // visible change again.
            return self.sleep(CLOCK_ADVANCE_TIME);
        }
        let Some(failed) = self.run_sequence(sequence)? else { return Ok(()) };
        let name = &self.actions[sequence[failed.position]].name;
        let messages = log_tail(failed.result.output.as_bytes());
        Err(Error::failure(format!(
            "{name} has failed, although it succeeded earlier after the same actions{messages}"
        )))
    }

    /// Runs `action` a second time, and finds out what it has changed.
    fn run_again(&mut self, action: usize) -> Result<ActionResult> {
        let mut second_run = self.second_run.take().unwrap_or_else(|| SecondRun {
            helper_state: self.current_checkpoint().helper_state.clone(),
            repeated_actions: HashSet::new(),
        });
        let was_dirty = self.is_dirty;
        let start = Instant::now();
        let (mut result, helper_state) =
            self.run_action(action, Turn::Again, &second_run.helper_state)?;

        let scan = self.scan()?;
        if scan.has_programs && !scan.changes.iter().all(|change| self.happens_when_idle(change)) {
            // A daemon may have made the changes, so see what changes while no action runs.
            let duration = IDLE_OBSERVATION_TIME.max(2 * start.elapsed());
            self.scan_after(SETTLE_TIME)?;
            let idle = self.scan_after(duration)?;
            // Changes on the idle machine are normally a daemon's, and are ignored from now on. The
            // exception is an action that has started a background program, which may be making
            // them. But if the idle machine starts programs too, the new program need not be the
            // action's.
            if !scan.has_new_program || idle.has_new_program {
                let changed = idle.changes.into_iter().map(|change| (change.subject, change.name));
                self.changing_when_idle.extend(changed);
            }
        }
        result.changes = scan.changes;
        result.changes.retain(|change| !self.happens_when_idle(change));
        result.omitted_changes = scan.omitted;

        second_run.repeated_actions.insert(action);
        if result.status == 0 {
            second_run.helper_state = helper_state;
        }
        self.second_run = Some(second_run);
        self.is_dirty = was_dirty || !result.is_no_op();
        Ok(result)
    }

    fn happens_when_idle(&self, change: &Change) -> bool {
        self.changing_when_idle.contains(&(change.subject, change.name.clone()))
    }

    /// Runs one action. Returns its result, without its changes, and the helper's new state.
    fn run_action(
        &mut self,
        action: usize,
        turn: Turn,
        helper_state: &[u8],
    ) -> Result<(ActionResult, Vec<u8>)> {
        let command = if self.script.tool.is_some() {
            let word = if turn == Turn::Again { "again" } else { "first" };
            let input = [format!("{action} {word}\n").as_bytes(), helper_state].concat();
            self.track(TrackingRequest::WriteScratchFile("input".into(), input))?;
            script::run_action_command()
        } else {
            self.prepare_shell_action(&self.actions[action].command)?
        };
        self.is_dirty = true;
        let seconds = self.script.timeout_seconds;
        let response = self
            .execute(command, Duration::from_secs(seconds))
            .map_err(|error| error.during(self.describe_run(action, turn)))?;

        let mut output = String::from_utf8_lossy(&response.stderr_tail).into_owned();
        if let Some(tool) = &self.script.tool {
            output = tool.restore_user_paths(&output);
        }
        let Some(status) = response.status else {
            let message =
                format!("it did not end within {seconds} s{}", log_tail(output.as_bytes()));
            return Err(Error::failure(message)
                .during(self.describe_run(action, turn))
                .hint("if it needs longer, raise `timeout` in the spec"));
        };
        Ok((ActionResult { status, output, ..ActionResult::default() }, response.stdout))
    }

    /// Returns a phrase such as "install was run again after fetch, install", for an error message.
    fn describe_run(&self, action: usize, turn: Turn) -> String {
        let name = &self.actions[action].name;
        let again = if turn == Turn::Again { " again" } else { "" };
        let earlier: Vec<_> =
            self.sequence.iter().map(|earlier| &*self.actions[*earlier].name).collect();
        if earlier.is_empty() {
            format!("{name} was run{again} first")
        } else {
            format!("{name} was run{again} after {}", earlier.join(", "))
        }
    }

    /// Returns the command line for an action that is a shell script. A script that is long, or that has
    /// a `#!` line, is first written to a file in the machine.
    fn prepare_shell_action(&self, source: &str) -> Result<String> {
        let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let has_shebang = source.starts_with("#!");
        if source.len() < MAX_INLINE_COMMAND_LENGTH && !has_shebang {
            return Ok(format!("exec >&2; {source}"));
        }
        // The file goes beside the agent's scratch directory, which holds the helper. A process whose
        // command line names that directory would be ignored as one of our helpers.
        self.track(TrackingRequest::WriteScratchFile("../action".into(), source.into()))?;
        let run_file = if has_shebang { "chmod +x $file; exec $file" } else { ". $file" };
        Ok(format!("exec >&2; file=/run/store/action; {run_file}"))
    }

    /// Asks the agent what has changed since the previous scan.
    fn scan(&self) -> Result<ChangeSet> {
        postcard::from_bytes(&self.track(TrackingRequest::Scan)?.stdout)
            .map_err(|cause| Error::failure(&cause).with_source(cause))
    }

    fn scan_after(&self, delay: Duration) -> Result<ChangeSet> {
        self.sleep(delay)?;
        self.scan()
    }

    /// Sleeps for `duration`, but fails as soon as the test is cancelled.
    fn sleep(&self, duration: Duration) -> Result<()> {
        // The job's own error says why it was cancelled, which the token's error does not.
        let _ = self.job.cancellation().sleep(duration);
        self.job.check_cancelled()
    }

    /// Returns `None` if the machine is a container, which has no snapshots.
    fn take_snapshot(&self) -> Result<Option<PoolSnapshot>> {
        match &self.machines {
            Some(machines) if self.launcher.supports_snapshots() => machines.save().map(Some),
            _ => Ok(None),
        }
    }

    /// Sends a request to the agent's change tracker.
    fn track(&self, request: TrackingRequest) -> Result<AgentResponse> {
        let response = self.send(AgentCommand::Track(request), AGENT_TIMEOUT)?;
        if response.status.is_none() {
            return Err(Error::failure("the machine does not answer"));
        }
        Ok(response)
    }

    /// Runs a shell command in the machine.
    fn execute(&self, line: String, timeout: Duration) -> Result<AgentResponse> {
        self.send(AgentCommand::Execute { line, input: CommandInput::Nothing }, timeout)
    }

    fn send(&self, command: AgentCommand, timeout: Duration) -> Result<AgentResponse> {
        self.job.check_cancelled()?;
        self.machines.as_ref().expect("the machines are running").request(
            MACHINE_NAME,
            command,
            timeout,
        )
    }
}
