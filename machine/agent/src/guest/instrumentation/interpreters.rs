//! Asks the running processes of Python and Node.js to write their coverage counts.
//!
//! Those counts are inside the interpreter, where the agent cannot read them. So each measured process listens on
//! a socket. The files `coverage_hook.py` and `coverage-hook.js` in `lib/pkgs/projects/` are the other end.

use std::fs;
use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use store_agent::{CoverageDump, INTERPRETERS_DIR};

use super::data_directory;

/// How long all processes together may take. Node.js answers only between two events, and a stopped process never does.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// Waits until each process has written its counts. A process that does not answer is noted in `dump`.
pub(super) fn request_counts(dump: &mut CoverageDump) {
    let mut connections = Vec::new();
    for entry in fs::read_dir(data_directory(INTERPRETERS_DIR)).into_iter().flatten().flatten() {
        match UnixStream::connect(entry.path()) {
            Ok(connection) => connections.push((entry.file_name(), connection)),
            // The process has ended.
            Err(_) => _ = fs::remove_file(entry.path()),
        }
    }
    let start_time = Instant::now();
    for (name, mut connection) in connections {
        let timeout =
            ANSWER_TIMEOUT.saturating_sub(start_time.elapsed()).max(Duration::from_millis(1));
        let result =
            connection.set_read_timeout(Some(timeout)).and_then(|()| connection.read(&mut [0]));
        if result.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            dump.losses.push(format!(
                "the process {} does not answer, so its latest counts are missing",
                name.display()
            ));
        }
    }
}
