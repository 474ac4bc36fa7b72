//! The state of a request that the agent is serving. Other requests use it to cancel that request,
//! or to reach its input or connection.
//!
//! This module is part of the *agent*, our program that runs inside each machine of a test and
//! carries out the host's requests.

use std::fs::File;
use std::io::Write;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use rustix::process::{Pid, Signal};

use crate::{OperationContext, Result};

/// The error for a request that refers to another request which has already ended.
pub(crate) const ENDED: &str = "the command or connection has ended";

/// A request that the agent is serving.
#[derive(Default)]
pub(crate) struct ActiveRequest {
    state: Mutex<RequestState>,
    changed: Condvar,
}

#[derive(Default)]
struct RequestState {
    cancelled: bool,
    /// The process group that runs the request's command.
    group: Option<Pid>,
    /// The input of the request's command, or the request's connection.
    stream: Option<Arc<File>>,
    /// Whether the stream is closed, or the request has ended without one.
    closed: bool,
}

impl ActiveRequest {
    /// Cancels the request, which kills its process group and wakes its thread.
    pub(crate) fn cancel(&self) {
        self.update(|state| state.cancelled = true);
    }

    /// Registers the request's process group. The group is killed at once if the request is already
    /// cancelled.
    pub(crate) fn set_group(&self, group: Pid) {
        self.update(|state| state.group = Some(group));
    }

    pub(crate) fn set_stream(&self, stream: File) {
        self.update(|state| state.stream = Some(stream.into()));
    }

    /// Marks the request as ended.
    pub(crate) fn close(&self) {
        self.update(|state| {
            state.group = None;
            state.stream = None;
            state.closed = true;
        });
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.state.lock().unwrap().cancelled
    }

    /// Sleeps for `duration`. Returns false, and wakes early, if the request is cancelled.
    pub(crate) fn sleep(&self, duration: Duration) -> bool {
        let state = self.state.lock().unwrap();
        let (state, _) =
            self.changed.wait_timeout_while(state, duration, |state| !state.cancelled).unwrap();
        !state.cancelled
    }

    /// Returns the request's stream. This waits for the stream to be created, because each request
    /// has its own thread, and a later request may run first.
    pub(crate) fn stream(&self) -> Result<Arc<File>> {
        let is_pending = |state: &mut RequestState| state.stream.is_none() && !state.closed;
        let state = self.changed.wait_while(self.state.lock().unwrap(), is_pending).unwrap();
        state.stream.clone().ok_or_else(|| ENDED.into())
    }

    /// Writes to the request's stream. Empty `bytes` signal the end of the input.
    pub(crate) fn write(&self, bytes: &[u8]) -> Result<()> {
        let stream = self.stream()?;
        // A socket is only shut down for writing, because the peer may still reply. `shutdown`
        // fails for any other stream, which is then closed.
        if bytes.is_empty() && rustix::net::shutdown(&stream, rustix::net::Shutdown::Write).is_err()
        {
            self.update(|state| {
                state.stream = None;
                state.closed = true;
            });
        }
        (&*stream).write_all(bytes).context("write")
    }

    /// Modifies the state, kills the process group if the request is cancelled, and wakes all
    /// waiting threads.
    fn update(&self, update: impl FnOnce(&mut RequestState)) {
        let mut state = self.state.lock().unwrap();
        update(&mut state);
        if state.cancelled
            && let Some(group) = state.group
        {
            // This fails only if the group no longer exists.
            let _ = rustix::process::kill_process_group(group, Signal::KILL);
        }
        self.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::OwnedFd;

    use super::*;

    #[test]
    fn an_empty_write_closes_a_pipe() {
        let (mut reader, writer) = std::io::pipe().unwrap();
        let request = ActiveRequest::default();
        request.set_stream(OwnedFd::from(writer).into());
        request.write(b"input").unwrap();
        request.write(b"").unwrap();
        let mut text = String::new();
        reader.read_to_string(&mut text).unwrap();
        assert_eq!(text, "input");
        assert_eq!(request.write(b"more"), Err(ENDED.into()));
    }

    #[test]
    fn a_cancelled_request_does_not_sleep() {
        let request = ActiveRequest::default();
        request.cancel();
        assert!(!request.sleep(Duration::from_secs(3600)));
    }
}
