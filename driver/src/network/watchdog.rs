//! Decides whether a network's test can go on, and provides the waits that end when it cannot.
//!
//! A test cannot go on after an interrupt, after a machine has crashed, or once a timeout has
//! passed. The test's waits all go through the [`NetworkWatchdog`], so a call that waits for one
//! machine fails as soon as any other machine dies.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use store_core::{CancelCallback, CancellationToken, Error, Result};

use crate::capacity::BranchPermit;
use crate::change_signal::ChangeSignal;
use crate::context::TestContext;
use crate::deadline::{Deadline, HEALTH_CHECK_INTERVAL, POLL_INTERVAL, timeout_error};
use crate::logs::BranchLog;
use crate::node::{NetworkNode, relay_progress};
use crate::timeline::Timeline;

/// Watches over the machines and the timeouts of one network. It has no thread of its own: the
/// checks are made by the threads that wait. Each check also tells the machines how far the other machines'
/// background programs (jobs) have started.
pub(crate) struct NetworkWatchdog<'a> {
    context: &'a TestContext<'a>,
    log: &'a BranchLog,
    nodes: Vec<Arc<NetworkNode>>,
    /// Keeps the time that counts towards a case's timeout.
    timeline: Arc<Timeline<'a>>,
    /// Wakes the threads in [`Self::wait_for_change`], [`Self::poll`] and [`Self::sleep`].
    pub changes: ChangeSignal,
    /// Has the host's memory that is reserved for the machines, which follows what they use.
    permit: Option<&'a BranchPermit>,
    state: Mutex<WatchdogState>,
    _wake_on_interrupt: CancelCallback,
}

struct WatchdogState {
    /// The time limit of the whole test.
    global_timeout: Option<Duration>,
    /// The time limit of the current *case*, which is one scenario of the test.
    case_timeout: Option<Duration>,
    /// Why the test cannot go on.
    failure: Option<Error>,
    /// Wakes the waits of [`NetworkWatchdog::wake_on_cancel`]. It is cancelled when `failure` is
    /// set, and replaced when `failure` is cleared.
    failure_token: CancellationToken,
    /// When the machines and the timeouts were last checked.
    checked_at: Instant,
}

impl<'a> NetworkWatchdog<'a> {
    pub(super) fn new(
        context: &'a TestContext<'a>,
        log: &'a BranchLog,
        nodes: Vec<Arc<NetworkNode>>,
        timeline: Arc<Timeline<'a>>,
        changes: ChangeSignal,
        permit: Option<&'a BranchPermit>,
    ) -> Self {
        let state = Mutex::new(WatchdogState {
            global_timeout: Some(context.global_timeout),
            case_timeout: None,
            failure: None,
            failure_token: CancellationToken::new(),
            checked_at: Instant::now(),
        });
        let _wake_on_interrupt = changes.notify_on_cancel(context.job.cancellation());
        Self { context, log, nodes, timeline, changes, permit, state, _wake_on_interrupt }
    }

    /// Fails if the test cannot go on, and keeps failing from then on.
    ///
    /// This is cheap enough to call often, because it does not examine the machines again if that
    /// was done within the last few milliseconds.
    pub(crate) fn check(&self) -> Result<()> {
        self.check_unless_checked_within(POLL_INTERVAL)
    }

    /// Like [`Self::check`], but always examines the machines.
    pub(crate) fn check_now(&self) -> Result<()> {
        self.check_unless_checked_within(Duration::ZERO)
    }

    fn check_unless_checked_within(&self, interval: Duration) -> Result<()> {
        self.context.job.check_cancelled()?;
        let mut state = self.state.lock();
        if state.failure.is_none() && state.checked_at.elapsed() >= interval {
            state.checked_at = Instant::now();
            let timeout = state.exceeded_timeout(self.context.elapsed(), self.timeline.elapsed());
            let crash = self.nodes.iter().find_map(|node| node.check_health(self.log).err());
            state.failure = crash.or(timeout);
            relay_progress(&self.nodes);
            if let Some(permit) = self.permit {
                permit.memory.lock().update_if_due(|| self.used_memory_mib());
            }
            if state.failure.is_some() {
                state.failure_token.cancel();
                self.changes.notify();
            }
        }
        state.failure.clone().map_or(Ok(()), Err)
    }

    /// Measures the machines' memory once more before they are stopped. Even a branch that was too short
    /// for the regular measurements then shows how much the test's next branches will need.
    pub(super) fn measure_memory(&self) {
        if let Some(permit) = self.permit {
            permit.memory.lock().update(self.used_memory_mib());
        }
    }

    fn used_memory_mib(&self) -> u64 {
        let machines = self.nodes.iter().filter_map(|node| node.machine());
        machines.map(|machine| machine.private_memory() >> 20).sum()
    }

    /// Calls `attempt` until it returns a value. `attempt` may block for the duration that it is
    /// given.
    ///
    /// Returns `None` at the deadline, after at least one attempt. Fails if the test cannot go on.
    pub(crate) fn wait<T>(
        &self,
        deadline: Deadline<'_>,
        mut attempt: impl FnMut(Duration) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        loop {
            let remaining = deadline.remaining();
            if let Some(value) = attempt(remaining.min(HEALTH_CHECK_INTERVAL))? {
                return Ok(Some(value));
            }
            self.check()?;
            if remaining.is_zero() || deadline.is_cancelled() {
                return Ok(None);
            }
        }
    }

    /// Calls `wake` as soon as `deadline` is cancelled, the user interrupts, or the test fails.
    /// `wake` should end the blocking call of an attempt in [`Self::wait`], and must not block.
    /// Dropping the result unregisters `wake`.
    ///
    /// A cancellation or a failure from before this call does not call `wake`. So a request that
    /// cleans up after a failure still gets one whole attempt.
    #[must_use]
    pub(crate) fn wake_on_cancel(
        &self,
        deadline: Deadline<'_>,
        wake: impl Fn() + Clone + Send + 'static,
    ) -> Vec<CancelCallback> {
        let failure_token = self.state.lock().failure_token.clone();
        let tokens =
            [deadline.cancellation, Some(self.context.job.cancellation()), Some(&failure_token)];
        let mut callbacks = Vec::new();
        for token in tokens.into_iter().flatten() {
            if !token.is_cancelled() {
                callbacks.push(token.on_cancel(wake.clone()));
            }
        }
        callbacks
    }

    /// Like [`Self::wait`], for a state whose changes are announced through [`Self::changes`].
    /// `look` reads the state, and must not block.
    pub(crate) fn wait_for_change<T>(
        &self,
        deadline: Deadline<'_>,
        look: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.look_repeatedly(deadline, Duration::MAX, look)
    }

    /// Like [`Self::wait_for_change`], for a state that has no event and is read every few
    /// milliseconds.
    pub(crate) fn poll<T>(
        &self,
        deadline: Deadline<'_>,
        look: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.look_repeatedly(deadline, POLL_INTERVAL, look)
    }

    /// Sleeps until the deadline. Fails early if the test cannot go on.
    pub(crate) fn sleep(&self, deadline: Deadline<'_>) -> Result<()> {
        self.wait_for_change(deadline, || Ok(None::<()>))?;
        Ok(())
    }

    fn look_repeatedly<T>(
        &self,
        deadline: Deadline<'_>,
        max_pause: Duration,
        mut look: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut seen_changes = self.changes.count();
        let _wake_on_cancel =
            deadline.cancellation.map(|token| self.changes.notify_on_cancel(token));
        self.wait(deadline, |timeout| {
            let value = look()?;
            if value.is_none() {
                seen_changes = self.changes.wait(seen_changes, timeout.min(max_pause));
            }
            Ok(value)
        })
    }

    /// Ends every wait, because the script has ended.
    pub(crate) fn abort(&self) {
        let mut state = self.state.lock();
        state.failure.get_or_insert_with(|| Error::failure("the test has ended"));
        state.failure_token.cancel();
        self.changes.notify();
    }

    /// Lets a person or another tool use the machines without a time limit, even if the test has
    /// already failed.
    pub(crate) fn clear_failure_and_timeouts(&self) {
        let mut state = self.state.lock();
        if state.failure.take().is_some() {
            state.failure_token = CancellationToken::new();
        }
        state.global_timeout = None;
        state.case_timeout = None;
    }

    pub(crate) fn set_case_timeout(&self, timeout: Option<Duration>) {
        self.state.lock().case_timeout = timeout;
    }

    /// Returns the time until the global timeout ends the test.
    pub(super) fn remaining_global_time(&self) -> Duration {
        let timeout = self.state.lock().global_timeout.unwrap_or(Duration::MAX);
        timeout.saturating_sub(self.context.elapsed())
    }

    /// Returns why the test cannot go on, if an earlier check has found that.
    pub(super) fn failure(&self) -> Option<Error> {
        self.state.lock().failure.clone()
    }
}

impl WatchdogState {
    /// Returns the error for a timeout that has passed. The global timeout takes precedence.
    fn exceeded_timeout(&self, test_elapsed: Duration, case_elapsed: Duration) -> Option<Error> {
        if let Some(timeout) = self.global_timeout
            && test_elapsed > timeout
        {
            return Some(timeout_error("globalTimeout", timeout));
        }
        let timeout = self.case_timeout.filter(|timeout| case_elapsed > *timeout)?;
        Some(timeout_error("timeout", timeout))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_timeout_has_its_own_clock_and_the_global_one_comes_first() {
        let seconds = Duration::from_secs;
        let state = WatchdogState {
            global_timeout: Some(seconds(60)),
            case_timeout: Some(seconds(5)),
            failure: None,
            failure_token: CancellationToken::new(),
            checked_at: Instant::now(),
        };
        let message = |test, case| {
            state.exceeded_timeout(seconds(test), seconds(case)).map(|error| error.message)
        };
        assert_eq!(message(60, 5), None);
        assert_eq!(message(10, 6).unwrap(), "it ran into its timeout of 5s");
        assert_eq!(message(61, 6).unwrap(), "it ran into its globalTimeout of 60s");
    }
}
