//! The interface through which the search for faults runs the actions of a configuration script.
//!
//! `machine_runner` implements it with a real machine, and the tests implement it with a small
//! model. An action is a shell command, a Puppet resource or an Ansible task, and is identified by
//! its index in the script. An *assertion* runs an action again, and holds if the action succeeds
//! and changes nothing. A *sequence* is a list of actions to run in order, and the *current
//! sequence* is the one that the machine has just run.

use serde::{Deserialize, Serialize};
use store_agent::tracking::Change;
use store_core::Result;

/// Runs actions, and observes what they change.
pub(super) trait ActionRunner {
    /// Brings the machine into the state after `sequence`. Stops at an action that fails, and returns it.
    fn run_sequence(&mut self, sequence: &[usize]) -> Result<Option<FailedAction>>;

    /// Runs `action`, which is in the current sequence, a second time.
    ///
    /// The earlier actions that set Ansible variables are run again first, so that the variables
    /// have the values of a second run. An earlier action for which `is_faulty` is true is not
    /// repeated, because it would itself change the machine.
    fn assert(
        &mut self,
        action: usize,
        start: AssertionStart,
        is_faulty: &dyn Fn(usize) -> bool,
    ) -> Result<ActionResult>;

    /// Whether the last action of the current sequence changed anything when it first ran.
    fn last_action_made_changes(&self) -> bool;

    /// Starts an attempt to reproduce a fault. The next sequence runs on a new machine, and daemons get
    /// extra time to start.
    fn begin_trial(&mut self);

    fn end_trial(&mut self);

    /// Makes the runner no longer roll back files as a way to return to an earlier state. The
    /// search calls this when a fault cannot be reproduced, because a change that is not tracked
    /// may have survived a rollback and caused the fault.
    fn disable_rollback(&mut self);
}

/// The state in which an assertion starts.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum AssertionStart {
    /// The state after the current sequence, without the changes of any earlier assertion.
    Clean,
    /// The state that the previous assertion has left.
    AfterPrevious,
}

/// An action that failed when it first ran.
pub(super) struct FailedAction {
    /// The position of the action in its sequence.
    pub position: usize,
    pub result: ActionResult,
}

/// What happened when an action ran.
#[derive(Clone, Default)]
pub(super) struct ActionResult {
    /// The exit status.
    pub status: i32,
    /// The end of what the action printed.
    pub output: String,
    /// For an assertion, what the action changed.
    pub changes: Vec<Change>,
    /// The number of further changes, which did not fit into `changes`.
    pub omitted_changes: usize,
}

impl ActionResult {
    /// Whether the action succeeded and changed nothing, which is what an assertion requires.
    pub(super) fn is_no_op(&self) -> bool {
        self.status == 0 && self.changes.is_empty() && self.omitted_changes == 0
    }
}

/// How much work a test took. This is `counts` in `report.json`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct RunCounts {
    /// Runs of an action that extended the current sequence to one that had never been run.
    pub runs: usize,
    /// Repetitions of such runs, to return to a state or to confirm a finding.
    pub replays: usize,
    pub assertions: usize,
    /// Boots of the machine, and restores from a snapshot.
    pub starts: usize,
}
