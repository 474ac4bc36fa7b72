//! Remembers which servers have asked for a pause with `Retry-After`. A server limits the rate of a whole
//! client, so such a pause holds back all of this process's requests to that server.

use std::cell::Cell;
use std::collections::HashMap;
use std::pin::pin;
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use url::{Origin, Url};

use crate::error::{HttpError, HttpErrorKind};
use crate::retry::Backoff;

/// A longer pause is cut to this length, so that one bad header cannot block a server for good.
const MAX_PAUSE: Duration = Duration::from_secs(3600);
/// The user is told about a pause that is longer than this.
const MAX_SILENT_PAUSE: Duration = Duration::from_secs(5);

/// The function that was passed to [`report_pauses_with`].
static PRINT_LINE: OnceLock<fn(&str)> = OnceLock::new();
/// The end of the last pause that the user has been told about, for each server.
static REPORTED_UNTIL: LazyLock<Mutex<HashMap<Origin, Instant>>> = LazyLock::new(Mutex::default);
/// The pause of each server that has asked for one, by the server's scheme, host and port.
static PAUSES: LazyLock<Mutex<HashMap<Origin, Pause>>> = LazyLock::new(Mutex::default);

tokio::task_local! {
    /// The pauses that the enclosing [`timeout_excluding_pauses`] has yet to add to its limit.
    static TIME_PAUSED: Cell<Duration>;
}

#[derive(Clone, Copy)]
struct Pause {
    end: Instant,
    /// The status of the response that asked for the pause.
    status: u16,
}

/// Records that the server of `url` has answered with `status`, and has asked for a pause of `length`.
/// Only the statuses 429 and 503 are about the whole server. A pause is never shortened.
pub(crate) fn record_pause(url: &Url, status: u16, length: Duration) {
    if !matches!(status, 429 | 503) {
        return;
    }
    let end = Instant::now() + length.min(MAX_PAUSE);
    let mut pauses = PAUSES.lock();
    if pauses.get(&url.origin()).is_none_or(|pause| pause.end < end) {
        pauses.insert(url.origin(), Pause { end, status });
    }
}

/// Waits until the server of `url` may be asked again. The wait is deducted from the time that `backoff`
/// allows for such pauses, but does not use up a retry. Fails at once if too little of that time is left.
pub(crate) async fn wait_for_server(url: &Url, backoff: &mut Backoff) -> Result<(), HttpError> {
    // The response to another request may extend the pause in the meantime.
    loop {
        let Some(pause) = PAUSES.lock().get(&url.origin()).copied() else { return Ok(()) };
        let remaining = pause.end.saturating_duration_since(Instant::now());
        if remaining.is_zero() {
            return Ok(());
        }
        if !backoff.take_requested_time(remaining) {
            let message = format!(
                "the server answers {}, and wants no request for another {} s",
                pause.status,
                remaining.as_secs_f64().ceil()
            );
            return Err(HttpError::new(HttpErrorKind::Status(pause.status), message));
        }
        report_pause(url, remaining);
        sleep_as_requested(remaining).await;
    }
}

/// Sets the function that tells the user about long pauses. Only the first call has an effect.
pub fn report_pauses_with(print_line: fn(&str)) {
    let _ = PRINT_LINE.set(print_line);
}

/// Tells the user that a request to `url` is about to wait for `length`, if that is long.
pub(crate) fn report_pause(url: &Url, length: Duration) {
    if let Some(print_line) = PRINT_LINE.get()
        && let Some(line) = pause_message(url, length, Instant::now())
    {
        print_line(&line);
    }
}

/// Returns the line about a pause that starts at `now`. Returns `None` if the pause is short, or if it ends
/// at about the same time as one that has been reported, so that parallel requests share one line.
fn pause_message(url: &Url, length: Duration, now: Instant) -> Option<String> {
    let mut reported_until = REPORTED_UNTIL.lock();
    let silent_from = reported_until.get(&url.origin()).map_or(now, |end| now.max(*end));
    if now + length <= silent_from + MAX_SILENT_PAUSE {
        return None;
    }
    reported_until.insert(url.origin(), now + length);
    let server = url.origin().ascii_serialization();
    Some(format!("waiting {} s, because {server} asks for a pause", length.as_secs_f64().ceil()))
}

/// Sleeps for a pause that a server has asked for, and extends any `timeout_excluding_pauses` by as much.
pub(crate) async fn sleep_as_requested(length: Duration) {
    let _ = TIME_PAUSED.try_with(|total| total.set(total.get() + length));
    tokio::time::sleep(length).await;
}

/// Runs `future`, and returns `None` if it takes longer than `limit`. The time in which its requests pause
/// because a server has asked for that does not count.
pub async fn timeout_excluding_pauses<T>(
    limit: Duration,
    future: impl Future<Output = T>,
) -> Option<T> {
    let limited = async {
        let mut future = pin!(future);
        let mut time_left = limit;
        while !time_left.is_zero() {
            if let Ok(output) = tokio::time::timeout(time_left, &mut future).await {
                return Some(output);
            }
            time_left = TIME_PAUSED.with(Cell::take);
        }
        None
    };
    TIME_PAUSED.scope(Cell::new(Duration::ZERO), limited).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RUNTIME;

    #[test]
    fn a_long_pause_is_reported_once() {
        let url = Url::parse("https://me:secret@busy.example/file").unwrap();
        let start = Instant::now();
        let message = |after, length| {
            pause_message(&url, Duration::from_secs(length), start + Duration::from_secs(after))
        };
        assert_eq!(message(0, 5), None);
        assert_eq!(
            message(0, 60).unwrap(),
            "waiting 60 s, because https://busy.example asks for a pause"
        );
        assert_eq!(message(1, 60), None);
        assert!(message(60, 60).is_some());
    }

    #[test]
    fn only_a_requested_pause_extends_a_timeout() {
        let limit = Duration::from_millis(1);
        let paused = timeout_excluding_pauses(limit, sleep_as_requested(limit * 50));
        assert!(RUNTIME.block_on(paused).is_some());
        let stalled = timeout_excluding_pauses(limit, std::future::pending::<()>());
        assert!(RUNTIME.block_on(stalled).is_none());
    }
}
