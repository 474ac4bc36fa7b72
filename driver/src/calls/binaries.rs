//! Gives the host access to a machine's programs and libraries, and answers the test script's calls
//! that list their functions, variables, types and source lines.
//!
//! A binary and its debug information are parsed on the host, so a machine needs no debugger. A
//! file is read from the store if it is there, and is otherwise copied out of the machine.
//!
//! The files are found and copied by the *agent*, which is our program inside the machine.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;
use store_agent::AgentCommand;
use store_core::{Context, Error};
use store_watch::{Binary, ElfHeader};

use super::machine_call::MachineCall;
use super::{CallError, CallResult};
use crate::binaries::{CopiedFileKey, ParsedBinaryKey};
use crate::network::agent::RequestEvent;
use crate::protocol::call::ListingParameters;

/// The size limit for a file that has to be copied out of a machine.
const MAX_COPY_BYTES: usize = 2 << 30;
/// The size limit for the output of a request that is kept in memory.
const MAX_OUTPUT_BYTES: usize = 16 << 20;
/// The name of a copied file within its scratch directory.
const COPY_NAME: &str = "copy";

pub(super) fn list_functions(call: &MachineCall<'_>, parameters: &ListingParameters) -> CallResult {
    let (binary, _) = load_binary(call, &parameters.binary)?;
    Ok(json!(binary.functions(pattern(parameters))))
}

pub(super) fn list_variables(call: &MachineCall<'_>, parameters: &ListingParameters) -> CallResult {
    let (binary, _) = load_binary(call, &parameters.binary)?;
    Ok(json!(binary.variables(pattern(parameters))))
}

pub(super) fn list_types(call: &MachineCall<'_>, parameters: &ListingParameters) -> CallResult {
    let (binary, _) = load_binary(call, &parameters.binary)?;
    let types = binary.types(pattern(parameters)).map_err(|reason| call.machine_error(&reason))?;
    serde_json::to_value(types).map_err(|cause| call.machine_error(&cause.to_string()))
}

pub(super) fn list_lines(call: &MachineCall<'_>, parameters: &ListingParameters) -> CallResult {
    let (binary, _) = load_binary(call, &parameters.binary)?;
    Ok(json!(binary.lines(pattern(parameters)).map_err(|reason| call.machine_error(&reason))?))
}

fn pattern(parameters: &ListingParameters) -> &str {
    parameters.pattern.as_deref().unwrap_or("*")
}

/// Parses a machine's binary, unless the test has done so before. Also returns its path in the
/// machine.
///
/// `name` is a path, or the name of a program or a library.
pub(super) fn load_binary(call: &MachineCall<'_>, name: &str) -> CallResult<(Arc<Binary>, String)> {
    let context = call.network.context;
    let MachineFile { machine_path, host_path, debug_path, .. } = find_file(call, name)?;
    let key = ParsedBinaryKey { machine_path: machine_path.clone(), host_path, debug_path };
    if let Some(binary) = context.binaries.parsed.lock().get(&key) {
        return Ok((binary.clone(), machine_path));
    }
    let read = |path: &Path| fs::read(path).path_context("read", path);
    let bytes = read(&key.host_path)?;
    let debug_bytes = key.debug_path.as_deref().map(read).transpose()?;
    let package =
        context.binaries.package_of(context.job.store, &call.node.manifest, &machine_path);
    let binary = Binary::new(&machine_path, bytes, debug_bytes.as_deref(), package.as_deref())
        .map_err(|reason| call.machine_error(&reason))?;
    let binary = Arc::new(binary);
    context.binaries.parsed.lock().insert(key, binary.clone());
    Ok((binary, machine_path))
}

/// A file of a machine, and where the host can read it.
pub(super) struct MachineFile {
    /// The path in the machine, with symbolic links resolved.
    pub machine_path: String,
    pub host_path: PathBuf,
    /// `None` unless the file is a program or a library.
    pub header: Option<ElfHeader>,
    /// The host's path of the file with the separate debug information, if the machine has that.
    pub debug_path: Option<PathBuf>,
}

/// Makes a machine's file and its debug information readable on the host. `name` is a path, or the
/// name of a program or a library.
pub(super) fn find_file(call: &MachineCall<'_>, name: &str) -> CallResult<MachineFile> {
    let (machine_path, host_path) = locate(call, name)?;
    let header = ElfHeader::read(File::open(&host_path).path_context("read", &host_path)?);
    let mut debug_path = None;
    if let Some(debug_file) = header.as_ref().and_then(|header| header.debug_file.as_ref()) {
        match locate(call, &format!("/usr/lib/debug/{debug_file}")) {
            Ok((_, host_path)) => debug_path = Some(host_path),
            // The debug information is not installed.
            Err(CallError::Machine(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(MachineFile { machine_path, host_path, header, debug_path })
}

/// Sends a request to the agent, and returns its status and its output.
pub(super) fn request_output(
    call: &MachineCall<'_>,
    command: AgentCommand,
) -> CallResult<(i32, Vec<u8>)> {
    let mut output = Vec::new();
    let status = write_output(call, command, MAX_OUTPUT_BYTES, &mut output)?;
    Ok((status, output))
}

/// Returns the path of a file in the machine, and the path of the same contents on the host.
fn locate(call: &MachineCall<'_>, name: &str) -> CallResult<(String, PathBuf)> {
    let context = call.network.context;
    let store = context.job.store;
    let (_, reply) = request_output(call, AgentCommand::Locate(name.into()))?;
    let reply = String::from_utf8_lossy(&reply);
    let (change_time, path) = reply.split_once(' ').unwrap_or_default();
    if let Some(host_path) =
        context.binaries.find_in_store(store, &call.node.manifest, path, change_time)?
    {
        return Ok((path.into(), host_path));
    }

    let copies = &context.binaries.copies;
    let key = CopiedFileKey {
        machine: call.node.name().into(),
        path: path.into(),
        change_time: change_time.into(),
    };
    if !copies.lock().contains_key(&key) {
        let scratch = store.scratch()?;
        let mut copy =
            File::create(scratch.join(COPY_NAME)).path_context("write", scratch.path())?;
        write_output(call, AgentCommand::Fetch(path.into()), MAX_COPY_BYTES, &mut copy)?;
        // Another call may have copied the file meanwhile, and may be using its own copy.
        copies.lock().entry(key.clone()).or_insert(scratch);
    }
    Ok((path.into(), copies.lock()[&key].join(COPY_NAME)))
}

/// Sends a request to the agent, writes its output to `writer`, and returns its status.
fn write_output(
    call: &MachineCall<'_>,
    command: AgentCommand,
    max_bytes: usize,
    writer: &mut impl Write,
) -> CallResult<i32> {
    let mut size = 0;
    let status = call.request_status(command, |event| {
        let RequestEvent::Output(_, bytes) = event else { return Ok(()) };
        size += bytes.len();
        if size > max_bytes {
            let name = call.node.name();
            return Err(Error::failure(format!("{name} sent more than {} MiB", max_bytes >> 20)));
        }
        writer.write_all(bytes).context("copy a machine's file")
    })?;
    status.ok_or_else(|| call.unfinished_error())
}
