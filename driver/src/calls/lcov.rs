//! Answers the call `import_lcov`, which adds a tracefile on a machine to the test's coverage report. A tracefile
//! has the results of a coverage tool, in the format of lcov.

use std::path::Path;

use serde_json::Value;
use store_agent::AgentCommand;
use store_core::STORE_DIR;
use store_coverage::{ImportedSource, ImportedTracefile};

use super::CallResult;
use super::commands::{CommandRunner, ExpectedStatus, shell_quote};
use super::machine_call::MachineCall;
use crate::network::agent::{RequestEnd, RequestEvent};

/// The name under which the report lists the code of all imported tracefiles.
const PACKAGE_NAME: &str = "imported";
/// A larger source file is counted without its text.
const MAX_SOURCE_BYTES: usize = 16 << 20;

/// `source_directory` is the machine's directory from which the report's paths start, if the script has named it.
pub(super) fn import(
    call: &MachineCall<'_>,
    path: &str,
    source_directory: Option<&str>,
) -> CallResult {
    let command = format!("cat -- {}", shell_quote(path));
    let run = CommandRunner::new(call).hidden().run_expecting(&command, ExpectedStatus::Success)?;
    let tracefile = ImportedTracefile::parse(&run.stdout)
        .map_err(|reason| call.machine_error(&format!("cannot import {path}: {reason}")))?;
    // A tool writes its tracefile in the project's directory or below it, and paths start from that directory.
    let directories: Vec<_> = match source_directory {
        Some(directory) => vec![Path::new(directory)],
        None => Path::new(path).ancestors().skip(1).collect(),
    };
    let mut sources = Vec::new();
    for name in tracefile.source_paths() {
        let mut text = None;
        for directory in &directories {
            if text.is_none() {
                text = fetch_file(call, &directory.join(name))?;
            }
        }
        sources.push(ImportedSource { name: report_name(name, source_directory), text });
    }
    call.node.log.counters.lock().add_files(tracefile.into_counter_files(PACKAGE_NAME, sources));
    Ok(Value::Null)
}

/// Returns the contents of a file on the machine, or `None` if it cannot be read.
fn fetch_file(call: &MachineCall<'_>, path: &Path) -> CallResult<Option<Vec<u8>>> {
    let mut contents = Vec::new();
    let end = call.request(AgentCommand::Fetch(path.to_string_lossy().into()), |event| {
        if let RequestEvent::Output(_, bytes) = event
            && contents.len() <= MAX_SOURCE_BYTES
        {
            contents.extend_from_slice(bytes);
        }
        Ok(())
    })?;
    match end {
        RequestEnd::Done(_) if contents.len() <= MAX_SOURCE_BYTES => Ok(Some(contents)),
        RequestEnd::Done(_) | RequestEnd::Refused(_) => Ok(None),
        RequestEnd::TimedOut | RequestEnd::MachineOff => Err(call.unfinished_error()),
    }
}

/// Returns the report's name for a source file. `/nix/store/HASH-NAME/PATH` becomes `NAME/PATH`.
fn report_name(path: &str, source_directory: Option<&str>) -> String {
    if let Some(relative) =
        source_directory.and_then(|directory| Path::new(path).strip_prefix(directory).ok())
    {
        return relative.to_string_lossy().into_owned();
    }
    path.strip_prefix(STORE_DIR)
        .and_then(|rest| rest.split_once('-'))
        .map_or(path, |(_, rest)| rest)
        .to_owned()
}
