//! The script's calls `probe`, `backtrace` and `force_return`, which examine or change a stopped
//! process in a machine.
//!
//! A *watch* is a breakpoint that the script sets on a function or a source line. A watch can
//! *hold* a thread that gets there, which keeps the thread stopped until the script resumes it. A
//! *probe* is one gdb session on a held thread. The *agent*, our program inside the machine, reads
//! and writes the thread's registers and memory.
//!
//! Each call runs gdb once. gdb runs on the host, where it is fast, in a sandbox with the same root
//! file system as the script's Python. gdb executes `probes/probe.py`, and reaches the held thread
//! through a [`gdb_stub`].

mod gdb_stub;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use store_agent::AgentCommand;
use store_agent::monitoring::{HoldRequest, Mapping, MonitorRequest};
use store_builder::{log_tail, sandbox_error};
use store_core::{Context, Result};
use store_sandbox::{Mount, Sandbox, SandboxProcess};

use super::binaries::{self, MachineFile};
use super::machine_call::MachineCall;
use super::{CallError, CallResult, watches};
use crate::deadline::Deadline;
use crate::protocol::call::ProbeParameters;
use crate::python;
use crate::watches::WatchEventId;

/// How long the agent may take to end a probe, and to put the thread back as it was.
const END_TIMEOUT: Duration = Duration::from_secs(10);
/// gdb is given at most this many of the files that the process has mapped.
const MAX_MAPPED_FILES: usize = 1024;
/// The size limit for gdb's answer and for its log.
const MAX_ANSWER_BYTES: u64 = 64 << 20;

/// Answers any of the three calls. `probe.py` tells them apart by the method's name.
pub(super) fn run(call: &MachineCall<'_>, parameters: &ProbeParameters) -> CallResult {
    if !call.network.context.has_script_option("probes")? {
        return Err(call.machine_error("a probe needs `enableProbes = true` in the spec"));
    }
    let event = WatchEventId { watch: parameters.watch, number: parameters.event };
    let Some(hold) = watches::find_hold(call, event)? else {
        return Err(call.machine_error("that process is no longer held"));
    };
    let request = {
        let watch = &call.node.log.watches.table().watches[event.watch as usize];
        json!({
            "method": call.context.method,
            "expression": parameters.expression,
            "frame": parameters.frame,
            "binary": watch.binary,
            "stops": watch.stops,
        })
    };
    let thread = HeldThread { call, hold };
    let (_, memory_map) = thread.request(HoldRequest::Begin)?;
    let answer = run_gdb(thread, &String::from_utf8_lossy(&memory_map), request);
    // Ending the probe has a deadline of its own, because the call's deadline may have passed.
    let end = AgentCommand::Monitor(MonitorRequest::Hold(
        hold,
        HoldRequest::End { undo: answer.is_err() },
    ));
    call.network.agent(call.node).send(end, Deadline::after(END_TIMEOUT))?;
    answer
}

/// A thread in a machine that a watch has stopped.
#[derive(Clone, Copy)]
struct HeldThread<'a> {
    call: &'a MachineCall<'a>,
    /// The number by which the machine's agent knows the thread.
    hold: u32,
}

impl HeldThread<'_> {
    /// Has the agent do something to the thread, and returns the status and the output.
    fn request(self, operation: HoldRequest) -> CallResult<(i32, Vec<u8>)> {
        binaries::request_output(
            self.call,
            AgentCommand::Monitor(MonitorRequest::Hold(self.hold, operation)),
        )
    }
}

/// Runs `probe.py` in gdb, and returns its result. `memory_map` is the process's `/proc/PID/maps`.
fn run_gdb(thread: HeldThread<'_>, memory_map: &str, mut request: Value) -> CallResult {
    let call = thread.call;
    let job = call.network.context.job;
    // This directory holds gdb's socket, its log and its answer.
    let exchange = job.store.scratch()?;
    let mut sandbox = python::script_sandbox(job, "/usr/bin/gdb")?;
    request["files"] = mount_binaries(&mut sandbox, find_mapped_files(call, memory_map)?);
    sandbox.mount("/request", Mount::Text(request.to_string().into()));
    sandbox.mount("/probe.py", Mount::Text(include_bytes!("probes/probe.py").into()));
    sandbox.mount("/exchange", Mount::Writable(exchange.path().into()));
    sandbox.args(["--nx", "--batch", "--command=/probe.py"]).env("LC_ALL", "C.UTF-8");
    let log_path = exchange.join("log");
    sandbox
        .output(File::create(&log_path).path_context("create", &log_path)?)
        .map_err(sandbox_error)?;

    let listener = listen_in(exchange.path())?;
    let gdb = sandbox.spawn().map_err(sandbox_error)?;
    if let Some(socket) = accept_gdb(call, &listener, &gdb)? {
        gdb_stub::serve(thread, socket)?;
    }
    let status =
        call.network.watchdog.wait(call.deadline, |timeout| Ok(gdb.wait_timeout(timeout)))?;
    if status.is_none() {
        return Err(call.unfinished_error());
    }

    let answer = read_regular_file(&exchange.join("answer")).unwrap_or_default();
    let Ok(mut answer) = serde_json::from_slice::<Value>(&answer) else {
        let log = read_regular_file(&log_path).unwrap_or_default();
        return Err(call.machine_error(&format!("gdb has failed:{}", log_tail(&log))));
    };
    match answer["error"].as_str() {
        Some(error) => Err(call.machine_error(error)),
        None => Ok(answer["result"].take()),
    }
}

/// Returns each file of which a process has mapped code, with the address of the file's first
/// mapping.
fn find_mapped_files(
    call: &MachineCall<'_>,
    memory_map: &str,
) -> CallResult<Vec<(u64, MachineFile)>> {
    let mut files = Vec::new();
    // The first mapping of the current file, until a mapping with that file's code is found.
    let mut first_mapping = None;
    for mapping in memory_map.lines().filter_map(Mapping::parse) {
        if !mapping.path.starts_with('/') {
            continue;
        }
        if mapping.offset == 0 {
            first_mapping = Some((mapping.path, mapping.addresses.start));
        }
        if mapping.is_code
            && files.len() < MAX_MAPPED_FILES
            && let Some((path, start)) = first_mapping.take_if(|(path, _)| *path == mapping.path)
        {
            match binaries::find_file(call, path) {
                Ok(file) => files.push((start, file)),
                // The file has been deleted, or the path never named a file.
                Err(CallError::Machine(_)) => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(files)
}

/// Mounts the binaries among `files` and their debug information in gdb's sandbox. Returns the list
/// that tells `probe.py` where each binary is, and at which address it is loaded.
fn mount_binaries(sandbox: &mut Sandbox, files: Vec<(u64, MachineFile)>) -> Value {
    let mut list = Vec::new();
    for (number, (start, file)) in files.into_iter().enumerate() {
        let Some(header) = file.header else { continue };
        let sandbox_path = format!("/files/{number}");
        sandbox.mount(&sandbox_path, Mount::ReadOnly(file.host_path));
        if let Some((debug_name, debug_path)) = header.debug_file.zip(file.debug_path) {
            sandbox.mount(format!("/debug/{debug_name}"), Mount::ReadOnly(debug_path));
        }
        list.push(json!({
            "sandbox_path": sandbox_path,
            "machine_path": file.machine_path,
            "start": start,
            "load_offset": start.wrapping_sub(header.first_address),
        }));
    }
    list.into()
}

/// Creates a non-blocking listener at `directory/socket`.
fn listen_in(directory: &Path) -> Result<UnixListener> {
    // The directory's own path may be too long for a socket's address.
    let handle = File::open(directory).path_context("open", directory)?;
    let address = format!("/proc/self/fd/{}/socket", handle.as_raw_fd());
    let listener = UnixListener::bind(address).context("listen for gdb")?;
    listener.set_nonblocking(true).context("listen for gdb")?;
    Ok(listener)
}

/// Waits for gdb to connect. Returns `None` if gdb exits first.
fn accept_gdb(
    call: &MachineCall<'_>,
    listener: &UnixListener,
    gdb: &SandboxProcess,
) -> CallResult<Option<UnixStream>> {
    let mut socket = None;
    // gdb is another process, and `SandboxProcess` has no way to wait for its exit and for a
    // connection at once. So both are polled.
    let is_settled = call.network.watchdog.poll(call.deadline, || match listener.accept() {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            Ok(gdb.wait_timeout(Duration::ZERO).map(drop))
        }
        accepted => {
            socket = Some(accepted.context("accept gdb's connection")?.0);
            Ok(Some(()))
        }
    })?;
    is_settled.ok_or_else(|| call.unfinished_error())?;
    Ok(socket)
}

/// Reads a file that gdb has written. Anything but a regular file counts as empty, because a
/// symbolic link could lead to the host's own files.
fn read_regular_file(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if fs::symlink_metadata(path)?.is_file() {
        File::open(path)?.take(MAX_ANSWER_BYTES).read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}
