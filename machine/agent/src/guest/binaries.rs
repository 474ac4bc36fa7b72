//! Finds programs and libraries in the machine, and sends them to the host, which reads their
//! symbols to find the addresses for *watches*, the breakpoints that a test script sets.
//!
//! This module is part of the *agent*, our program that runs inside each machine of a test and
//! carries out the host's requests.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use store_agent::MAX_CHUNK_SIZE;

use crate::request::ActiveRequest;
use crate::{Agent, OperationContext, Result};

const LIBRARY_DIRS: [&str; 3] = ["/usr/local/lib", "/usr/lib/x86_64-linux-gnu", "/usr/lib"];

/// Serves [`store_agent::AgentCommand::Locate`]. A name without a slash is searched for in `PATH`,
/// and then in the library directories.
pub(crate) fn locate(agent: &Agent, id: u32, name: &str) -> Result<()> {
    let path = agent.environment.lock().unwrap().variables.get("PATH").cloned().unwrap_or_default();
    let found = if name.contains('/') {
        PathBuf::from(name)
    } else {
        let directories = path.split(':').chain(LIBRARY_DIRS);
        let mut candidates = directories.map(|directory| Path::new(directory).join(name));
        candidates.find(|file| file.is_file()).ok_or_else(|| not_found_message(name))?
    };
    let found = fs::canonicalize(found).context(format_args!("find {name}"))?;
    let file = found.metadata().ok().filter(|metadata| metadata.is_file());
    let file = file.ok_or_else(|| format!("{name} is not a file"))?;
    let bytes = format!("{}.{} {}", file.ctime(), file.ctime_nsec(), found.display()).into();
    agent.host.output(id, bytes);
    Ok(())
}

/// Builds the error for a name that was not found, and suggests a versioned library name. The name
/// without a version, such as `libz.so`, exists only if the development package is installed.
fn not_found_message(name: &str) -> String {
    let entries = LIBRARY_DIRS.iter().flat_map(fs::read_dir).flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let versioned = names.filter(|candidate| {
        candidate.starts_with(&format!("{name}.")) && candidate.contains(".so")
    });
    let hint = versioned
        .min()
        .map(|candidate| format!("; did you mean '{candidate}'?"))
        .unwrap_or_default();
    format!("there is no '{name}' on its PATH, nor among its libraries{hint}")
}

/// Sends the contents of a file as the output of the request `id`.
pub(crate) fn fetch(agent: &Agent, id: u32, path: &str, request: &ActiveRequest) -> Result<()> {
    let file = File::open(path).context(format_args!("open {path}"))?;
    while !request.is_cancelled() {
        let mut bytes = Vec::with_capacity(MAX_CHUNK_SIZE);
        let mut chunk = (&file).take(MAX_CHUNK_SIZE as u64);
        if chunk.read_to_end(&mut bytes).context(format_args!("read {path}"))? == 0 {
            break;
        }
        agent.host.output(id, bytes);
    }
    Ok(())
}
