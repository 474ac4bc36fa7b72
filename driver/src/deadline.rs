//! Deadlines for the waits of a test, and the intervals at which those waits poll.
//!
//! All deadlines are measured on the host, so a machine that hangs cannot extend them.

use std::time::{Duration, Instant};

use store_core::{CancellationToken, Error, ErrorKind};

/// The longest that a wait blocks before it checks whether all machines still run. That has to be
/// polled, because `Machine::ended` combines states that have no common event: the exit of a
/// process, an error of the file system server, and an agent (our program in the machine) that has
/// been gone for some seconds.
pub(crate) const HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// The pause between two checks of a state that is cheap to read and has no event, such as a file
/// lock.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Says when a wait gives up.
#[derive(Clone, Copy)]
pub(crate) struct Deadline<'a> {
    /// `None` if the wait has no time limit.
    at: Option<Instant>,
    /// Cancelling this token ends the wait as if its time had run out.
    pub cancellation: Option<&'a CancellationToken>,
}

impl<'a> Deadline<'a> {
    pub(crate) const NEVER: Self = Self { at: None, cancellation: None };

    /// Returns the deadline that is `timeout` from now. A timeout too long to represent means no
    /// limit.
    pub(crate) fn after(timeout: Duration) -> Self {
        Self { at: Instant::now().checked_add(timeout), cancellation: None }
    }

    pub(crate) fn cancelled_by(self, cancellation: &'a CancellationToken) -> Self {
        Self { cancellation: Some(cancellation), ..self }
    }

    /// Gives the deadline a time limit of `timeout` from now, unless it has a limit already.
    pub(crate) fn or_after(self, timeout: Duration) -> Self {
        Self { at: self.at.or(Self::after(timeout).at), ..self }
    }

    /// Brings the deadline forward to `timeout` from now, unless it is earlier already.
    pub(crate) fn at_most(self, timeout: Duration) -> Self {
        Self { at: self.at.into_iter().chain(Self::after(timeout).at).min(), ..self }
    }

    /// Returns the time that is left, which is `Duration::MAX` if there is no limit.
    pub(crate) fn remaining(&self) -> Duration {
        self.at.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()))
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.cancellation.is_some_and(CancellationToken::is_cancelled)
    }
}

/// Returns the error for a test, or one of its scenarios (cases), that has exceeded a time limit.
/// `option` is the name of the option, in the test's Nix file, that sets the limit.
pub(crate) fn timeout_error(option: &str, limit: Duration) -> Error {
    Error::failure(format!("it ran into its {option} of {limit:?}")).with_kind(ErrorKind::TimedOut)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn a_timeout_that_is_too_long_to_represent_is_no_limit() {
        assert_eq!(Deadline::after(Duration::MAX).remaining(), Duration::MAX);
    }

    #[test]
    fn a_default_timeout_applies_only_without_a_limit() {
        assert!(Deadline::NEVER.or_after(Duration::ZERO).remaining().is_zero());
        assert!(!Deadline::after(HOUR).or_after(Duration::ZERO).remaining().is_zero());
    }

    #[test]
    fn the_earlier_of_two_limits_applies_and_the_token_is_kept() {
        assert!(Deadline::after(Duration::ZERO).at_most(HOUR).remaining().is_zero());
        assert!(Deadline::after(HOUR).at_most(Duration::ZERO).remaining().is_zero());

        let cancellation = CancellationToken::new();
        let deadline = Deadline::NEVER.cancelled_by(&cancellation).at_most(HOUR);
        assert!(deadline.remaining() <= HOUR && !deadline.is_cancelled());
        cancellation.cancel();
        assert!(deadline.is_cancelled());
    }
}
