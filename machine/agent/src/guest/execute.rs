//! Runs shell commands for the test script and streams their output to the host. Also runs the
//! helper programs that the agent itself needs.
//!
//! This module is part of the *agent*, our program that runs inside each machine of a test and
//! carries out the host's requests.

use std::fs::File;
use std::io::{self, PipeReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};
use store_agent::{
    CommandInput, Event, ImageEnvironment, MAX_CHUNK_SIZE, RUN_FALLBACK_PROGRAM, Stream,
    TOOLS_VARIABLE, TerminalSize,
};

use crate::children::Child;
use crate::request::ActiveRequest;
use crate::{Agent, OperationContext, Result, streams};

/// Serves [`store_agent::AgentCommand::Execute`], and returns the command's exit status.
pub(crate) fn execute(
    agent: &Agent,
    id: u32,
    command_line: &str,
    input: CommandInput,
    request: &ActiveRequest,
) -> Result<i32> {
    let mut command = bash(agent, command_line);
    let pipes = match input {
        CommandInput::Terminal(window) => attach_terminal(&mut command, window, request)?,
        _ => attach_pipes(&mut command, input == CommandInput::Pipe, request)?,
    };
    let child = agent.children.spawn(command).context("start bash")?;
    request.set_group(child.pid);
    let (status, still_open) = forward_output(child, pipes, |stream, bytes| {
        agent.host.send(&Event::Output { id, stream, bytes });
    });
    for (pipe, _) in still_open {
        discard_in_background(pipe);
    }
    Ok(status)
}

/// Prepares to run a command line in bash, which stops at the first error. In a container image, that is
/// our own bash, and a program that the image lacks is taken from BusyBox.
pub(crate) fn bash(agent: &Agent, command_line: &str) -> Command {
    const FLAGS: [&str; 4] = ["-euo", "pipefail", "-c", "--"];
    let image = agent.environment.lock().unwrap().image.clone();
    let Some(ImageEnvironment { tools, directory }) = image else {
        let mut command = agent.command("/bin/bash");
        command.args(FLAGS).arg(command_line);
        return command;
    };
    let mut command = agent.command(&format!("{tools}/bash"));
    // The host recognises bash's own error messages by this name.
    command.arg0("/bin/bash").args(FLAGS);
    // This stays on the command's first line, so that bash's messages have the right line numbers.
    command.arg(format!(
        "{TOOLS_VARIABLE}={tools}; command_not_found_handle() {{ {RUN_FALLBACK_PROGRAM}; \
         echo \"bash: $1: command not found\" >&2; return 127; }}; {command_line}"
    ));
    // Without `SHELL`, bash looks up the user's shell. That could load the image's NSS modules, which do not
    // fit the C library that is linked into bash.
    if command.get_envs().all(|(name, _)| name != "SHELL") {
        command.env("SHELL", format!("{tools}/bash"));
    }
    if Path::new(&directory).is_dir() {
        command.current_dir(directory);
    }
    command
}

/// Runs a program, and returns the last 4 KiB of its output. Fails unless the program succeeds.
pub(crate) fn output(agent: &Agent, mut command: Command) -> Result<String> {
    let (reader, writer) = io::pipe().context("make a pipe")?;
    command.stdout(writer.try_clone().context("make a pipe")?).stderr(writer);
    let program = command.get_program().display().to_string();
    let child = agent.children.spawn(command).context(format_args!("start {program}"))?;
    let mut printed = Vec::new();
    let (status, still_open) =
        forward_output(child, vec![(reader, ())], |(), bytes| printed.extend(bytes));
    for (pipe, ()) in still_open {
        discard_in_background(pipe);
    }
    let end = &printed[printed.len().saturating_sub(4096)..];
    let text = String::from_utf8_lossy(end).trim_end().to_owned();
    if status == 0 { Ok(text) } else { Err(format!("status {status}: {text}")) }
}

/// The reading ends of a command's output, each with the stream that it represents.
type OutputPipes = Vec<(PipeReader, Stream)>;

/// Connects the command's standard streams to pipes, and gives it its own process group.
fn attach_pipes(
    command: &mut Command,
    has_input: bool,
    request: &ActiveRequest,
) -> Result<OutputPipes> {
    let pipe = || io::pipe().context("make a pipe");
    let (stdout, stdout_writer) = pipe()?;
    let (stderr, stderr_writer) = pipe()?;
    for writer in [&stdout_writer, &stderr_writer] {
        // The command may switch to another user and then open `/dev/stdout`, for which the kernel
        // checks the pipe's permissions.
        rustix::fs::fchmod(writer, 0o666.into()).context("make a pipe")?;
    }
    if has_input {
        let (theirs, ours) = pipe()?;
        command.stdin(theirs);
        request.set_stream(File::from(OwnedFd::from(ours)));
    }
    command.process_group(0).stdout(stdout_writer).stderr(stderr_writer);
    Ok(vec![(stdout, Stream::Stdout), (stderr, Stream::Stderr)])
}

/// Connects the command's standard streams to a new pseudo-terminal.
fn attach_terminal(
    command: &mut Command,
    window: TerminalSize,
    request: &ActiveRequest,
) -> Result<OutputPipes> {
    let (ours, theirs) = streams::terminal(window)?;
    let copy = || theirs.try_clone().context("open a terminal");
    command.stdin(copy()?).stdout(copy()?).stderr(copy()?);
    // Only the leader of a new session can make a terminal its controlling terminal.
    //
    // SAFETY: the closure only makes two system calls, which is safe between fork and exec.
    unsafe {
        command.pre_exec(|| {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
        })
    };
    request.set_stream(ours.try_clone().context("open a terminal")?);
    Ok(vec![(OwnedFd::from(ours).into(), Stream::Stdout)])
}

/// Keeps reading a pipe that background processes still write to. They would die of SIGPIPE if it
/// were closed.
fn discard_in_background(mut pipe: PipeReader) {
    let _ = thread::Builder::new().spawn(move || io::copy(&mut pipe, &mut io::sink()));
}

/// Calls `on_output` with everything that `child` writes to `pipes`, until the child exits. Each
/// pipe comes with a tag of the caller's choice, which is passed to `on_output` too. Returns the
/// exit status, and the pipes that background processes still hold open.
pub(crate) fn forward_output<T: Copy>(
    child: Child,
    mut pipes: Vec<(PipeReader, T)>,
    mut on_output: impl FnMut(T, Vec<u8>),
) -> (i32, Vec<(PipeReader, T)>) {
    loop {
        let readers = pipes.iter().map(|(pipe, _)| pipe).chain([&child.exit_pipe]);
        let mut watched: Vec<_> = readers.map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
        let _ = poll(&mut watched, None);
        let mut events: Vec<_> = watched.iter().map(PollFd::revents).collect();
        let has_ended = events.pop().is_some_and(|events| !events.is_empty());
        let mut events = events.into_iter();
        pipes.retain_mut(|(pipe, tag)| {
            let is_closed = events.next().is_some_and(|events| events.contains(PollFlags::HUP));
            // Only the bytes that are already there are read, so a background process cannot delay
            // the end. A closed pipe is read to its end, because FIONREAD reports at most 4,095
            // bytes for a terminal. A terminal signals its end with an error.
            let available = rustix::io::ioctl_fionread(&pipe).unwrap_or(0);
            let mut bytes = Vec::with_capacity(available as usize);
            let _ = pipe.take(if is_closed { u64::MAX } else { available }).read_to_end(&mut bytes);
            for chunk in bytes.chunks(MAX_CHUNK_SIZE) {
                on_output(*tag, chunk.to_vec());
            }
            !is_closed
        });
        if has_ended {
            return (child.wait(), pipes);
        }
    }
}
