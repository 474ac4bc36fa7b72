//! A request that is being served, as other requests see it.

use std::fs::File;
use std::io::Write;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use rustix::process::{Pid, Signal};

use crate::{Context, Result};

pub(crate) const ENDED: &str = "it has ended";

#[derive(Default)]
pub(crate) struct Open {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    cancelled: bool,
    /// The process group that works on it.
    group: Option<Pid>,
    /// A command's input, or a connection.
    stream: Option<Arc<File>>,
    /// No stream is to come.
    closed: bool,
}

impl Open {
    pub(crate) fn cancel(&self) {
        self.change(|state| state.cancelled = true);
    }

    pub(crate) fn set_group(&self, group: Pid) {
        self.change(|state| state.group = Some(group));
    }

    pub(crate) fn set_stream(&self, stream: File) {
        self.change(|state| state.stream = Some(stream.into()));
    }

    pub(crate) fn close(&self) {
        self.change(|state| (state.group, state.stream, state.closed) = (None, None, true));
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.state.lock().unwrap().cancelled
    }

    /// Sleeps, and says whether the request is still wanted.
    pub(crate) fn pause(&self, time: Duration) -> bool {
        let state = self.state.lock().unwrap();
        !self.changed.wait_timeout_while(state, time, |it| !it.cancelled).unwrap().0.cancelled
    }

    /// Waits for it, since requests start in no order.
    pub(crate) fn stream(&self) -> Result<Arc<File>> {
        let is_pending = |state: &mut State| state.stream.is_none() && !state.closed;
        let state = self.changed.wait_while(self.state.lock().unwrap(), is_pending).unwrap();
        state.stream.clone().ok_or_else(|| ENDED.into())
    }

    /// No bytes are the end.
    pub(crate) fn write(&self, bytes: &[u8]) -> Result<()> {
        let stream = self.stream()?;
        // A connection has to stay open for its answer.
        if bytes.is_empty() && rustix::net::shutdown(&stream, rustix::net::Shutdown::Write).is_err()
        {
            self.change(|state| (state.stream, state.closed) = (None, true));
        }
        (&*stream).write_all(bytes).to("write")
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock().unwrap();
        change(&mut state);
        if let Some(group) = state.group.filter(|_| state.cancelled) {
            // It fails only if the group is gone already.
            let _ = rustix::process::kill_process_group(group, Signal::KILL);
        }
        self.changed.notify_all();
    }
}
