//! Connects a command in a virtual machine to files, pipes or a terminal of the host. The bytes pass through the
//! *agent*, which is our program inside the machine.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::thread;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use store_agent::{AgentCommand, CommandInput, Stream, TerminalSize};
use store_core::{Context, Error, Result};
use store_driver::{RequestEvent, RunningMachines};
use store_sandbox::{RawTerminal, is_in_foreground};

use super::shell::MACHINE;

/// The most input that one request to the agent carries.
const CHUNK_SIZE: usize = 1 << 20;
/// How often the size of the terminal is checked. The only event for a resize would be a signal.
const RESIZE_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
/// The status with which a shell reports a program that SIGPIPE has killed.
const BROKEN_PIPE_STATUS: i32 = 141;

/// The host's ends of a command's standard streams.
pub(crate) struct GuestStreams {
    /// Without this, the command's input is empty.
    pub stdin: Option<File>,
    pub stdout: File,
    /// Without this, the command's errors go to `stdout`, in the order in which it has printed them.
    pub stderr: Option<File>,
    /// Whether all three are the user's terminal. The command then gets a terminal too.
    pub is_terminal: bool,
}

impl GuestStreams {
    pub(crate) fn of_this_process() -> Result<Self> {
        fn copy(stream: impl AsFd) -> Result<File> {
            stream.as_fd().try_clone_to_owned().map(File::from).context("copy a descriptor")
        }
        let may_read = !io::stdin().is_terminal() || is_in_foreground();
        Ok(Self {
            stdin: if may_read { Some(copy(io::stdin())?) } else { None },
            stdout: copy(io::stdout())?,
            stderr: if crate::streams::are_joined() { None } else { Some(copy(io::stderr())?) },
            is_terminal: is_in_foreground()
                && io::stdout().is_terminal()
                && io::stderr().is_terminal(),
        })
    }
}

/// Runs a bash command line in the machine, and returns its exit status.
pub(super) fn run(
    guest: &RunningMachines<'_>,
    mut line: String,
    streams: &GuestStreams,
) -> Result<i32> {
    let mut _raw_terminal = None;
    let mut input =
        if streams.stdin.is_some() { CommandInput::Pipe } else { CommandInput::Nothing };
    if streams.is_terminal {
        // In raw mode, Ctrl-C is only a key, which the machine's terminal turns into a signal for the command.
        _raw_terminal = Some(RawTerminal::enable().context("set the terminal up")?);
        input = CommandInput::Terminal(terminal_size());
    }
    if streams.stderr.is_none() {
        line.insert_str(0, "exec 2>&1; ");
    }
    // Closing this pipe tells the thread that relays the input that the command has ended.
    let (end_reader, end_writer) = io::pipe().context("create a pipe")?;
    let mut has_lost_reader = false;
    let result = thread::scope(|scope| {
        let _end_writer = end_writer;
        guest.stream(MACHINE, AgentCommand::Execute { line, input }, None, |event| {
            match event {
                RequestEvent::Sent(request_id) => {
                    if let Some(source) = &streams.stdin {
                        let relay = InputRelay { guest, request_id, source, end: &end_reader };
                        scope.spawn(move || relay.run(streams.is_terminal));
                    }
                }
                RequestEvent::Output(stream, bytes) => {
                    let mut file = streams
                        .stderr
                        .as_ref()
                        .filter(|_| stream == Stream::Stderr)
                        .unwrap_or(&streams.stdout);
                    let written = file.write_all(bytes);
                    has_lost_reader =
                        written.as_ref().is_err_and(|error| error.kind() == ErrorKind::BrokenPipe);
                    written.context("write the command's output")?;
                }
                RequestEvent::Idle => {}
            }
            Ok(())
        })
    });
    if has_lost_reader {
        return Ok(BROKEN_PIPE_STATUS);
    }
    Ok(result?.expect("the request has no timeout"))
}

/// Copies a file of the host to the input of a command in the machine.
struct InputRelay<'a> {
    guest: &'a RunningMachines<'a>,
    /// The ID of the request that runs the command.
    request_id: u32,
    source: &'a File,
    /// Becomes readable when the command has ended.
    end: &'a PipeReader,
}

impl InputRelay<'_> {
    /// Copies until the input or the command ends. A failure only means that the command takes no more input.
    fn run(mut self, is_terminal: bool) -> Result<()> {
        let mut size = terminal_size();
        let mut buffer = vec![0; CHUNK_SIZE];
        loop {
            let mut watched =
                [PollFd::new(self.end, PollFlags::IN), PollFd::new(self.source, PollFlags::IN)];
            let _ = poll(&mut watched, is_terminal.then_some(&RESIZE_INTERVAL));
            let [has_ended, has_input] = watched.map(|descriptor| !descriptor.revents().is_empty());
            if has_ended {
                return Ok(());
            }
            if is_terminal && size != terminal_size() {
                size = terminal_size();
                self.send(AgentCommand::Resize(self.request_id, size))?;
            }
            if has_input {
                let length = self.source.read(&mut buffer).unwrap_or(0);
                self.send(AgentCommand::Write {
                    to: self.request_id,
                    bytes: buffer[..length].into(),
                })?;
                if length == 0 {
                    return Ok(());
                }
            }
        }
    }

    /// Sends a request, but stops waiting for it when the command ends. A background process of the command could
    /// otherwise block a write for ever.
    fn send(&self, command: AgentCommand) -> Result<()> {
        let check_running = |_: RequestEvent<'_>| match poll(
            &mut [PollFd::new(self.end, PollFlags::IN)],
            Some(&Timespec::default()),
        ) {
            Ok(0) => Ok(()),
            _ => Err(Error::failure("the command has ended")),
        };
        self.guest.stream(MACHINE, command, None, check_running).map(drop)
    }
}

fn terminal_size() -> TerminalSize {
    match rustix::termios::tcgetwinsize(io::stdin()) {
        Ok(size) => TerminalSize { rows: size.ws_row, columns: size.ws_col },
        Err(_) => TerminalSize { rows: 24, columns: 80 },
    }
}
