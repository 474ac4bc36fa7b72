//! Runs a job's sandbox, keeps what it prints, and quotes the end of that if it fails.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use store_core::{Context, Error, Result};
use store_sandbox::Sandbox;

use crate::{Job, sandbox_error};

const TAIL_LINES: usize = 20;
const TAIL_BYTES: usize = 8 << 10;
/// How soon a cancelled job stops.
const PATIENCE: Duration = Duration::from_millis(100);

/// Runs `sandbox` to its end. Its failure is an error.
pub(crate) fn run_logged(job: &Job<'_>, mut sandbox: Sandbox) -> Result<()> {
    let path = job.store.log_path(job.path);
    let mut log = File::create(&path).at("create", &path)?;
    let (mut output, writer) = io::pipe().to("create a pipe")?;
    sandbox.output(writer).map_err(sandbox_error)?;
    let process = sandbox.spawn().map_err(sandbox_error)?;

    let (mut end, mut buffer) = (Vec::new(), vec![0; 64 << 10]);
    let timeout = Timespec::try_from(PATIENCE).ok();
    loop {
        job.check_wanted()?;
        if poll(&mut [PollFd::new(&output, PollFlags::IN)], timeout.as_ref()) != Ok(1) {
            continue;
        }
        let length = output.read(&mut buffer).to("read a build's output")?;
        if length == 0 {
            break;
        }
        log.write_all(&buffer[..length]).at("write", &path)?;
        end.extend_from_slice(&buffer[..length]);
        end.drain(..end.len().saturating_sub(TAIL_BYTES));
    }
    let status = loop {
        match process.wait_timeout(PATIENCE) {
            Some(status) => break status,
            None => job.check_wanted()?,
        }
    };
    let what = match (status.code(), status.signal()) {
        (Some(0), _) => return Ok(()),
        (Some(code), _) => format!("exit status {code}"),
        (None, signal) => format!("killed by signal {}", signal.unwrap_or_default()),
    };
    Err(match tail(&end) {
        tail if tail.is_empty() => Error::work(format!("{what}, and nothing was printed")),
        tail => Error::work(format!("{what}; its log ends:{tail}"))
            .hint(format!("the whole log is in {}", path.display())),
    })
}

/// The last lines of a log, each after a newline and a bar, for the end of a message.
pub fn tail(log: &[u8]) -> String {
    let text = String::from_utf8_lossy(&log[log.len().saturating_sub(TAIL_BYTES)..]);
    let lines: Vec<_> = text.trim_end().lines().collect();
    let last = &lines[lines.len().saturating_sub(TAIL_LINES)..];
    last.iter().map(|line| format!("\n  | {}", line.trim_end())).collect()
}
