//! Runs a command of the test script, and streams its output to the host.

use std::io::{self, PipeReader, Read};
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};
use store_agent::{CHUNK, Event, Stream};

use crate::children::Child;
use crate::{Agent, Context, Open, Result};

pub(crate) fn execute(agent: &Agent, id: u32, line: &str, open: &Open) -> Result<i32> {
    let (stdout, stderr) = (io::pipe().to("make a pipe")?, io::pipe().to("make a pipe")?);
    let mut command = agent.command("/bin/bash");
    command.args(["-euo", "pipefail", "-c", "--", line]).stdout(stdout.1).stderr(stderr.1);
    let child = agent.children.spawn(command).to("start bash")?;
    open.group.get_or_init(|| child.pid);
    if open.is_cancelled() {
        open.cancel();
    }
    let pipes = vec![(stdout.0, Stream::Stdout), (stderr.0, Stream::Stderr)];
    let (status, still_open) = relay(child, pipes, |stream, bytes| {
        agent.link.send(&Event::Output { id, stream, bytes });
    });
    for (mut pipe, _) in still_open {
        // What runs on in the background would die of SIGPIPE if nobody read.
        let _ = thread::Builder::new().spawn(move || io::copy(&mut pipe, &mut io::sink()));
    }
    Ok(status)
}

/// Passes on all that `child` writes to `pipes`. Returns its status, and the pipes that something
/// it left behind still holds.
pub(crate) fn relay<T: Copy>(
    child: Child,
    mut pipes: Vec<(PipeReader, T)>,
    mut pass: impl FnMut(T, Vec<u8>),
) -> (i32, Vec<(PipeReader, T)>) {
    loop {
        let readers = pipes.iter().map(|(pipe, _)| pipe).chain([&child.end]);
        let mut watched: Vec<_> = readers.map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
        let _ = poll(&mut watched, None);
        let mut events: Vec<_> = watched.iter().map(PollFd::revents).collect();
        let has_ended = events.pop().is_some_and(|events| !events.is_empty());
        let mut events = events.into_iter();
        pipes.retain_mut(|(pipe, tag)| {
            let is_closed = events.next().is_some_and(|events| events.contains(PollFlags::HUP));
            // Exactly what is there now: after the child's end, that is the last of its output.
            let mut bytes = vec![0; rustix::io::ioctl_fionread(&pipe).unwrap_or(0) as usize];
            if !bytes.is_empty() && pipe.read_exact(&mut bytes).is_ok() {
                bytes.chunks(CHUNK).for_each(|chunk| pass(*tag, chunk.to_vec()));
            }
            !is_closed
        });
        if has_ended {
            return (child.wait(), pipes);
        }
    }
}
