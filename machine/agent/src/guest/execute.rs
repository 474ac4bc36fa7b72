//! Runs a command of the test script, and streams its output to the host.

use std::fs::File;
use std::io::{self, PipeReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};
use store_agent::{CHUNK, Event, Input, Stream, Window};

use crate::children::Child;
use crate::open::Open;
use crate::{Agent, Context, Result, streams};

pub(crate) fn execute(
    agent: &Agent,
    id: u32,
    line: &str,
    input: Input,
    open: &Open,
) -> Result<i32> {
    let mut command = bash(agent, line);
    let pipes = match input {
        Input::Terminal(window) => on_terminal(&mut command, window, open)?,
        _ => on_pipes(&mut command, input == Input::Pipe, open)?,
    };
    let child = agent.children.spawn(command).to("start bash")?;
    open.set_group(child.pid);
    let (status, still_open) = relay(child, pipes, |stream, bytes| {
        agent.link.send(&Event::Output { id, stream, bytes });
    });
    still_open.into_iter().for_each(|(pipe, _)| drain(pipe));
    Ok(status)
}

pub(crate) fn bash(agent: &Agent, line: &str) -> Command {
    let mut command = agent.command("/bin/bash");
    command.args(["-euo", "pipefail", "-c", "--", line]);
    command
}

/// Runs a program that has to succeed, and returns all that it printed.
pub(crate) fn output(agent: &Agent, mut command: Command) -> Result<String> {
    let (reader, writer) = io::pipe().to("make a pipe")?;
    command.stdout(writer.try_clone().to("make a pipe")?).stderr(writer);
    let program = command.get_program().display().to_string();
    let child = agent.children.spawn(command).to(format_args!("start {program}"))?;
    let mut printed = Vec::new();
    let (status, still_open) = relay(child, vec![(reader, ())], |(), bytes| printed.extend(bytes));
    still_open.into_iter().for_each(|(pipe, ())| drain(pipe));
    let end = &printed[printed.len().saturating_sub(4096)..];
    let text = String::from_utf8_lossy(end).trim_end().to_owned();
    if status == 0 { Ok(text) } else { Err(format!("status {status}: {text}")) }
}

type Outputs = Vec<(PipeReader, Stream)>;

fn on_pipes(command: &mut Command, has_input: bool, open: &Open) -> Result<Outputs> {
    let pipe = || io::pipe().to("make a pipe");
    let (stdout, stderr) = (pipe()?, pipe()?);
    for (_, writer) in [&stdout, &stderr] {
        // Whoever the command becomes may open /dev/stdout again.
        rustix::fs::fchmod(writer, 0o666.into()).to("make a pipe")?;
    }
    if has_input {
        let (theirs, ours) = pipe()?;
        command.stdin(theirs);
        open.set_stream(File::from(OwnedFd::from(ours)));
    }
    command.process_group(0).stdout(stdout.1).stderr(stderr.1);
    Ok(vec![(stdout.0, Stream::Stdout), (stderr.0, Stream::Stderr)])
}

fn on_terminal(command: &mut Command, window: Window, open: &Open) -> Result<Outputs> {
    let (ours, theirs) = streams::terminal(window)?;
    let copy = || theirs.try_clone().to("open a terminal");
    command.stdin(copy()?).stdout(copy()?).stderr(copy()?);
    // SAFETY: between fork and exec this makes two system calls.
    unsafe {
        command.pre_exec(|| {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
        })
    };
    open.set_stream(ours.try_clone().to("open a terminal")?);
    Ok(vec![(OwnedFd::from(ours).into(), Stream::Stdout)])
}

/// What runs on in the background would die of SIGPIPE if nobody read.
fn drain(mut pipe: PipeReader) {
    let _ = thread::Builder::new().spawn(move || io::copy(&mut pipe, &mut io::sink()));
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
            // After the child's end, what is there now is the last of its output. A terminal tells
            // of 4,095 bytes at most, and ends with an error.
            let there = rustix::io::ioctl_fionread(&pipe).unwrap_or(0);
            let mut bytes = Vec::with_capacity(there as usize);
            let _ = pipe.take(if is_closed { u64::MAX } else { there }).read_to_end(&mut bytes);
            bytes.chunks(CHUNK).for_each(|chunk| pass(*tag, chunk.to_vec()));
            !is_closed
        });
        if has_ended {
            return (child.wait(), pipes);
        }
    }
}
