//! The streams of a command that is remembered: what it reads, and a record of what it prints.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, IsTerminal, Read, Write};
use std::path::Path;
use std::process::ExitStatus;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread;

use store_builder::{sandbox_error, size};
use store_core::{Context, Digest, Error, Result, files};
use store_sandbox::Sandbox;

use crate::ui;

const STREAMS: [&str; 2] = ["stdout", "stderr"];
/// For each piece, four bytes: twice its length, plus the index of its stream.
const ORDER: &str = "order";

struct Recording {
    streams: [File; 2],
    order: File,
    bytes: u64,
    limit: u64,
}

/// If it `is_given`, copies all of standard input to `path`, and opens that for the command.
pub(super) fn input(is_given: bool, path: &Path) -> Result<Option<(File, Digest)>> {
    if !is_given {
        if !io::stdin().is_terminal()
            && rustix::io::ioctl_fionread(io::stdin()).is_ok_and(|it| it > 0)
        {
            ui::say("warning: with --cache, the command gets standard input only with `--input -`");
        }
        return Ok(None);
    }
    let mut copy = File::create_new(path).path_context("create", path)?;
    io::copy(&mut io::stdin().lock(), &mut copy).context("read standard input")?;
    let digest = files::digest(path)?;
    Ok(Some((File::open(path).path_context("read", path)?, digest)))
}

/// Whether our two streams lead to one place. Only one pipe keeps the order of what is written there.
pub(super) fn are_joined() -> bool {
    let place = |it: rustix::io::Result<rustix::fs::Stat>| it.ok().map(|it| (it.st_dev, it.st_ino));
    place(rustix::fs::fstat(io::stdout())) == place(rustix::fs::fstat(io::stderr()))
}

/// How a recorded command has ended.
pub(super) struct Recorded {
    pub status: ExitStatus,
    /// Whoever read our output went away, as `head` does. The command may have failed of that alone.
    pub lost_reader: bool,
    /// An error says why the record is not whole.
    pub is_whole: Result<()>,
}

/// Runs the command, and records its output in `folder`.
pub(super) fn record(mut sandbox: Sandbox, folder: &Path, limit: Option<u64>) -> Result<Recorded> {
    let create = |name| File::create_new(folder.join(name)).path_context("write in", folder);
    let (streams, order) = ([create(STREAMS[0])?, create(STREAMS[1])?], create(ORDER)?);
    let recording =
        Mutex::new(Ok(Recording { streams, order, bytes: 0, limit: limit.unwrap_or(u64::MAX) }));
    let (ours, theirs) = io::pipe().context("create a pipe")?;
    let mut pipes = vec![ours];
    if are_joined() {
        sandbox.output(theirs).map_err(sandbox_error)?;
    } else {
        let (second, errors) = io::pipe().context("create a pipe")?;
        sandbox.descriptor(1, theirs).descriptor(2, errors);
        pipes.push(second);
    }
    let lost = &OnceLock::new();
    let process = sandbox.spawn().map_err(sandbox_error)?;
    let status = thread::scope(|scope| {
        for (stream, mut pipe) in pipes.into_iter().enumerate() {
            let recording = &recording;
            scope.spawn(move || {
                let mut buffer = vec![0; 64 << 10];
                while let Ok(length @ 1..) = pipe.read(&mut buffer) {
                    let mut recording = recording.lock().unwrap_or_else(PoisonError::into_inner);
                    if let Ok(Err(error)) =
                        recording.as_mut().map(|it| it.add(stream, &buffer[..length]))
                    {
                        *recording = Err(error);
                    }
                    // Once nobody reads, the command is to find that out as it would without us.
                    if let Err(cause) = print(stream, &buffer[..length]) {
                        *recording =
                            Err(Error::host(format!("its output was not all read: {cause}")));
                        let _ = lost.set(cause);
                        return;
                    }
                }
            });
        }
        process.wait()
    });
    if let Some(cause) = lost.get().filter(|cause| cause.kind() != ErrorKind::BrokenPipe) {
        return Err(unwritten(cause));
    }
    let is_whole = recording.into_inner().unwrap_or_else(PoisonError::into_inner).map(drop);
    Ok(Recorded { status, lost_reader: lost.get().is_some(), is_whole })
}

pub(super) fn replay(folder: &Path) -> Result<()> {
    let open =
        |name| File::open(folder.join(name)).map(BufReader::new).path_context("read", folder);
    let (mut streams, mut order) = ([open(STREAMS[0])?, open(STREAMS[1])?], open(ORDER)?);
    let (mut entry, mut piece) = ([0; 4], Vec::new());
    while order.read_exact(&mut entry).is_ok() {
        let (length, stream) = (u32::from_le_bytes(entry) / 2, usize::from(entry[0] % 2));
        piece.clear();
        streams[stream]
            .by_ref()
            .take(length.into())
            .read_to_end(&mut piece)
            .path_context("read", folder)?;
        match print(stream, &piece) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            printed => printed.map_err(|cause| unwritten(&cause))?,
        }
    }
    Ok(())
}

impl Recording {
    fn add(&mut self, stream: usize, bytes: &[u8]) -> Result<()> {
        self.bytes += bytes.len() as u64;
        if self.bytes > self.limit {
            return Err(Error::failure(format!("it has printed more than {}", size(self.limit))));
        }
        let entry = (bytes.len() * 2 + stream) as u32;
        let written = self.streams[stream].write_all(bytes);
        written
            .and_then(|()| self.order.write_all(&entry.to_le_bytes()))
            .context("record its output")
    }
}

fn print(stream: usize, bytes: &[u8]) -> io::Result<()> {
    match stream {
        0 => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
        _ => io::stderr().write_all(bytes),
    }
}

fn unwritten(cause: &io::Error) -> Error {
    Error::failure(format!("cannot write the command's output: {}", cause.kind()))
}
