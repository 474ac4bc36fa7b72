//! Handles the standard streams of a command under `store run --cache`. Standard input is saved so that
//! it can be hashed. Standard output and standard error are recorded so that they can be replayed.
//!
//! A recording consists of one file for each of the two output streams, and a third file that says in
//! which order their chunks arrived.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal, PipeReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::process::ExitStatus;
use std::sync::OnceLock;
use std::thread;

use parking_lot::Mutex;
use store_builder::format_size;
use store_core::{Context, Digest, Error, Result, files};
use store_eval_host::ErrorList;

/// The file of a recording that lists its chunks. Each entry is a little-endian `u32`, which is twice the
/// chunk's length plus the number of its [`OutputStream`].
const ORDER_FILE: &str = "order";
const CHUNK_SIZE: usize = 64 << 10;

#[derive(Clone, Copy)]
enum OutputStream {
    Stdout = 0,
    Stderr = 1,
}

/// How a recorded command has ended.
pub(crate) struct RecordedRun {
    pub status: ExitStatus,
    /// Whether the pipe to which `store` writes the output was closed, as `head` does. That alone
    /// may have made the command fail.
    pub lost_reader: bool,
    /// If the recording is incomplete, this is an error that says why.
    pub recording_complete: Result<()>,
}

/// Runs the command, passes its output on, and records the output in `directory`. The recording is
/// abandoned if it would exceed `limit` bytes.
///
/// `run` runs the command with the given standard output and standard error, and closes both. If there is no
/// standard error, the command has to use its standard output for both.
pub(crate) fn run_and_record(
    run: impl FnOnce(OwnedFd, Option<OwnedFd>) -> Result<ExitStatus, ErrorList>,
    directory: &Path,
    limit: Option<u64>,
) -> Result<RecordedRun, ErrorList> {
    let recorder = Mutex::new(Ok(Recorder::create(directory, limit.unwrap_or(u64::MAX))?));
    let (stdout_reader, stdout_writer) = io::pipe().context("create a pipe")?;
    let mut pipes = vec![(OutputStream::Stdout, stdout_reader)];
    let mut stderr = None;
    if !are_joined() {
        let (stderr_reader, stderr_writer) = io::pipe().context("create a pipe")?;
        stderr = Some(stderr_writer.into());
        pipes.push((OutputStream::Stderr, stderr_reader));
    }

    let write_error = OnceLock::new();
    let status = thread::scope(|scope| {
        for (stream, pipe) in pipes {
            let recorder = &recorder;
            let write_error = &write_error;
            scope.spawn(move || {
                if let Err(error) = forward(pipe, stream, recorder) {
                    let _ = write_error.set(error);
                }
            });
        }
        run(stdout_writer.into(), stderr)
    })?;
    let lost_reader = match write_error.into_inner() {
        None => false,
        Some(error) if error.kind() == io::ErrorKind::BrokenPipe => true,
        Some(error) => return Err(output_error(error).into()),
    };
    Ok(RecordedRun { status, lost_reader, recording_complete: recorder.into_inner().map(drop) })
}

/// Copies from one of the command's pipes to our own stream and to the recording. After a failure to
/// record, `recorder` holds the error, and the copying continues.
///
/// If our own stream cannot be written, this returns and closes the pipe. The command then gets the
/// SIGPIPE that it would have got without the recording.
fn forward(
    mut pipe: PipeReader,
    stream: OutputStream,
    recorder: &Mutex<Result<Recorder>>,
) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK_SIZE];
    while let Ok(length @ 1..) = pipe.read(&mut buffer) {
        let chunk = &buffer[..length];
        // The lock is held while printing too, so that the recorded order is the order that the user sees.
        let mut recorder = recorder.lock();
        if let Ok(active) = &mut *recorder
            && let Err(error) = active.record(stream, chunk)
        {
            *recorder = Err(error);
        }
        if let Err(cause) = stream.write(chunk) {
            *recorder = Err(Error::host(format!("its output was not all read: {cause}")));
            return Err(cause);
        }
    }
    Ok(())
}

/// Writes the recording in `directory` to our own streams.
pub(crate) fn replay(directory: &Path) -> Result<()> {
    let open =
        |name| File::open(directory.join(name)).map(BufReader::new).path_context("read", directory);
    let mut stdout = open(OutputStream::Stdout.file_name())?;
    let mut stderr = open(OutputStream::Stderr.file_name())?;
    let mut order = open(ORDER_FILE)?;
    let mut entry = [0; 4];
    let mut chunk = Vec::new();
    while order.read_exact(&mut entry).is_ok() {
        let entry = u32::from_le_bytes(entry);
        let (stream, file) = match entry % 2 {
            0 => (OutputStream::Stdout, &mut stdout),
            _ => (OutputStream::Stderr, &mut stderr),
        };
        chunk.clear();
        file.take((entry / 2).into()).read_to_end(&mut chunk).path_context("read", directory)?;
        if let Err(error) = stream.write(&chunk)
            && error.kind() != io::ErrorKind::BrokenPipe
        {
            return Err(output_error(error));
        }
    }
    Ok(())
}

/// Copies all of standard input to a new file at `path`. Returns the open file and its digest.
pub(crate) fn save_stdin(path: &Path) -> Result<(File, Digest)> {
    let mut copy = File::create_new(path).path_context("create", path)?;
    io::copy(&mut io::stdin().lock(), &mut copy).context("read standard input")?;
    let digest = files::digest(path)?;
    Ok((File::open(path).path_context("read", path)?, digest))
}

/// Returns whether standard input is a pipe or a file that has data waiting to be read.
pub(crate) fn stdin_has_data() -> bool {
    !io::stdin().is_terminal()
        && rustix::io::ioctl_fionread(io::stdin()).is_ok_and(|bytes| bytes > 0)
}

/// Returns whether our standard output and standard error are the same file or terminal. If so, the
/// command must get a single pipe for both, because two pipes would not preserve the order of its writes.
pub(crate) fn are_joined() -> bool {
    fn identity(stream: impl AsFd) -> Option<(u64, u64)> {
        rustix::fs::fstat(stream).ok().map(|stat| (stat.st_dev, stat.st_ino))
    }
    identity(io::stdout()) == identity(io::stderr())
}

/// The open files of a recording.
struct Recorder {
    stdout: File,
    stderr: File,
    order: File,
    recorded_bytes: u64,
    max_bytes: u64,
}

impl Recorder {
    fn create(directory: &Path, max_bytes: u64) -> Result<Self> {
        let create =
            |name| File::create_new(directory.join(name)).path_context("write in", directory);
        Ok(Self {
            stdout: create(OutputStream::Stdout.file_name())?,
            stderr: create(OutputStream::Stderr.file_name())?,
            order: create(ORDER_FILE)?,
            recorded_bytes: 0,
            max_bytes,
        })
    }

    fn record(&mut self, stream: OutputStream, chunk: &[u8]) -> Result<()> {
        self.recorded_bytes += chunk.len() as u64;
        if self.recorded_bytes > self.max_bytes {
            return Err(Error::failure(format!(
                "it has printed more than {}",
                format_size(self.max_bytes)
            )));
        }
        let file = match stream {
            OutputStream::Stdout => &mut self.stdout,
            OutputStream::Stderr => &mut self.stderr,
        };
        file.write_all(chunk).context("record its output")?;
        let entry = chunk.len() as u32 * 2 + stream as u32;
        self.order.write_all(&entry.to_le_bytes()).context("record its output")
    }
}

impl OutputStream {
    /// Returns the name of this stream's file in a recording.
    fn file_name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }

    /// Writes to this process's own stream, without buffering.
    fn write(self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
            Self::Stderr => io::stderr().write_all(bytes),
        }
    }
}

fn output_error(cause: io::Error) -> Error {
    Error::failure(format!("cannot write the command's output: {}", cause.kind()))
        .with_source(cause)
}
