//! Runs a test's script in a sandbox, with a Python from the store.
//!
//! The script makes its calls on a socket, where [`crate::server`] answers them.
//!
//! A *step* is one piece of a test's Python: its setup script `testScript`, or a part of one of the
//! scenarios (*cases*) that follow it. For each step, the script also writes a *replay record* of
//! its calls and their answers. A snapshot holds the machines and those records, but not the Python
//! process. After a restore, a new Python process *replays* the earlier steps: it runs them again
//! with the recorded answers. That rebuilds its variables without touching the machines.
//!
//! A *branch* is one running copy of the test's machines, with its own Python process. A new branch
//! starts where cases continue differently.

use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, Read};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::fs::OFlags;
use serde_json::{Map, Value, json};
use store_builder::sandbox_error;
use store_core::{Context, Error, Result, ScratchDirectory, files};
use store_machine::DrainableReader;
use store_sandbox::{Mount, SandboxProcess, TerminalAttachment};
use store_vmimage::{Snapshot, SnapshotWriter};

use crate::case_tree::SETUP_STEP;
use crate::context::{TestContext, parse_attribute};
use crate::deadline::HEALTH_CHECK_INTERVAL;
use crate::logs::{BranchLog, LogFile};
use crate::network::TestNetwork;
use crate::protocol::ScriptMode;
use crate::python;
use crate::server::{self, NextStepHandler, ScriptEnd};

/// The directory at the top of the sandbox in which the script saves files for the test's result.
const SAVED_FILES_DIRECTORY: &str = "out";
/// The directory at the top of the sandbox that holds the replay records, each named by its step's
/// *depth*, which is the number of steps before that step.
const REPLAY_DIRECTORY: &str = "journal";
/// The descriptor on which the script finds its socket to this process.
const CONNECTION_FD: i32 = 3;
/// The descriptors on which a script that may open an interactive Python prompt finds the user's
/// standard input, output and error.
const TERMINAL_FDS: [i32; 3] = [0, 4, 5];
/// A longer line of the script's output is split.
const MAX_LINE_BYTES: u64 = 1 << 20;
/// How long to wait for the exit status of a Python that has closed its socket too early.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

/// A Python process that has been started, and that no branch of the test is using yet.
pub(crate) struct IdleScript {
    mode: ScriptMode,
    /// The thread that sets up the sandbox. Its result is dropped with this value, which kills Python.
    starter: JoinHandle<Result<(SandboxProcess, Option<TerminalAttachment>)>>,
    connection: UnixStream,
    output: PipeReader,
    scratch: ScratchDirectory,
}

/// A Python process that runs a test's script.
pub(crate) struct ScriptProcess {
    mode: ScriptMode,
    process: SandboxProcess,
    /// Connects the process to the user's terminal, if the script may open a prompt.
    terminal: Option<TerminalAttachment>,
    connection: UnixStream,
    /// Copies the script's output to the log.
    output_thread: JoinHandle<()>,
    output: DrainableReader,
    /// Holds the directories that the script can write to.
    scratch: ScratchDirectory,
}

impl IdleScript {
    /// Starts Python in the background. Python then waits for [`ScriptProcess::serve`]. It can read the
    /// store objects whose paths occur in the script.
    pub(crate) fn start(context: &TestContext<'_>, mode: ScriptMode) -> Result<Self> {
        let job = context.job;
        let (connection, script_connection) = UnixStream::pair().context("create a socket")?;
        connection.set_read_timeout(Some(HEALTH_CHECK_INTERVAL)).context("create a socket")?;
        let (output, output_writer) = io::pipe().context("create a pipe")?;
        let scratch = job.store.scratch()?;

        let mut sandbox = python::client_sandbox(context)?;
        sandbox.args(["-B", "-u", "-m", "store_driver"]).current_dir("/tmp");
        sandbox.env("PATH", "/usr/bin").env("HOME", "/tmp");
        sandbox.env("out", format!("/{SAVED_FILES_DIRECTORY}"));
        sandbox.descriptor(CONNECTION_FD, script_connection);
        sandbox.output(output_writer).map_err(sandbox_error)?;
        // A replay has to iterate over sets in the same order as the original run.
        sandbox.env("PYTHONHASHSEED", "0");
        sandbox.env("STORE_SCRIPT", "1");
        if context.tree.has_cases() && mode == ScriptMode::Run {
            sandbox.env("STORE_HAS_CASES", "1");
        }
        for name in [SAVED_FILES_DIRECTORY, REPLAY_DIRECTORY] {
            files::create_directory(&scratch.join(name))?;
            sandbox.mount(format!("/{name}"), Mount::Writable(scratch.join(name)));
        }
        let script_text = [
            job.attribute("testScript")?,
            job.attribute("cases")?,
            job.attribute("scriptOptions")?,
        ]
        .concat();
        let mentioned =
            store_vmimage::mentioned_objects(&script_text, &job.derivation.input_sources);
        for object in job.store.closure(mentioned)? {
            sandbox.mount(object.to_string(), Mount::ReadOnly(job.store.real_path(&object)));
        }

        let starter = thread::spawn(move || {
            if matches!(mode, ScriptMode::Run | ScriptMode::Check) {
                return Ok((sandbox.spawn().map_err(sandbox_error)?, None));
            }
            sandbox.env("TERM", std::env::var_os("TERM").unwrap_or("dumb".into()));
            let (process, terminal) =
                sandbox.spawn_attached(TERMINAL_FDS).map_err(sandbox_error)?;
            Ok((process, Some(terminal)))
        });
        Ok(Self { mode, starter, connection, output, scratch })
    }

    /// Gives the process to the branch that has this log.
    pub(crate) fn attach(self, log: &BranchLog) -> Result<ScriptProcess> {
        let Self { mode, starter, connection, output, scratch } = self;
        let (process, terminal) = starter.join().expect("starting a sandbox does not panic")?;
        let log_file = log.open_file("script.log")?;
        let output = DrainableReader::new(output);
        let output_thread = thread::spawn({
            let output = output.clone();
            let log = log.clone();
            move || log_output(output, log_file, &log)
        });
        Ok(ScriptProcess { mode, process, terminal, connection, output_thread, output, scratch })
    }
}

impl ScriptProcess {
    /// Answers the script's calls until the script ends.
    ///
    /// Python first looks for mistakes in each step of `lint_steps` and the steps before it,
    /// without running them. It then replays all steps up to and including `replay_up_to`, or runs
    /// `testScript` if `replay_up_to` is `None`.
    pub(crate) fn serve(
        &self,
        network: &TestNetwork<'_>,
        lint_steps: &[usize],
        replay_up_to: Option<usize>,
        next_step: NextStepHandler<'_>,
    ) -> Result<ScriptEnd> {
        let description = self.describe_test(network.context, lint_steps, replay_up_to)?;
        let end = server::serve(network, &self.connection, self.mode, description, next_step);
        if !matches!(end, ScriptEnd::Disconnected) {
            return Ok(end);
        }
        let status = self.process.wait_timeout(EXIT_TIMEOUT);
        let status = status.map_or("it is still running".into(), |status| status.to_string());
        let error =
            Error::failure(format!("Python disconnected before the script's end ({status})"));
        Ok(ScriptEnd::Failed { error, line: None })
    }

    /// Waits until all that the script has printed so far is in the log.
    pub(crate) fn flush_output(&self) {
        self.output.drain();
    }

    /// Returns the host's path of the directory in which the script saves files.
    pub(crate) fn saved_files_directory(&self) -> PathBuf {
        self.scratch.join(SAVED_FILES_DIRECTORY)
    }

    /// Kills Python. The script's saved files exist until the returned directory is dropped.
    pub(crate) fn stop(self) -> ScratchDirectory {
        drop(self.process);
        drop(self.terminal);
        self.output_thread.join().expect("logging does not panic");
        self.scratch
    }

    /// Adds the replay records of the first `step_count` steps to a snapshot.
    pub(crate) fn save_replay_records(
        &self,
        writer: &SnapshotWriter<'_>,
        step_count: usize,
    ) -> Result<()> {
        for depth in 0..step_count {
            // The script could have made a symbolic link that leads to the host's own files.
            let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let path = self.replay_record_path(depth);
            let file = rustix::fs::open(&path, flags, 0.into()).path_context("read", &path)?;
            writer.add_file(&format!("journal-{depth}"), File::from(file))?;
        }
        Ok(())
    }

    /// Extracts the replay records of the first `step_count` steps from a snapshot. The script does
    /// not read them before [`Self::serve`] is called.
    pub(crate) fn restore_replay_records(
        &self,
        snapshot: &Snapshot,
        step_count: usize,
    ) -> Result<()> {
        for depth in 0..step_count {
            let path = self.replay_record_path(depth);
            let file = File::create_new(&path).path_context("create", &path)?;
            snapshot.extract(&format!("journal-{depth}"), file)?;
        }
        Ok(())
    }

    fn replay_record_path(&self, depth: usize) -> PathBuf {
        self.scratch.join(REPLAY_DIRECTORY).join(depth.to_string())
    }

    /// Returns the answer to `describe`, which is the script's first call.
    fn describe_test(
        &self,
        context: &TestContext<'_>,
        lint_steps: &[usize],
        replay_up_to: Option<usize>,
    ) -> Result<Value> {
        let TestContext { manifests, tree, .. } = context;
        let mut forwards = Vec::new();
        for manifest in manifests {
            for forward in &manifest.forwards {
                forwards.push(json!([manifest.name, forward.host, forward.guest, forward.address]));
            }
        }
        // `tree.cases[0]` is a placeholder that runs only `testScript`, and every real case starts with
        // `testScript`. Both are skipped.
        let cases: Map<_, _> = tree.cases[1..]
            .iter()
            .map(|case| (case.name.clone(), json!(tree.texts_up_to(case.last_step)[1..])))
            .collect();
        Ok(json!({
            "script": tree.steps[SETUP_STEP].text,
            "cases": cases,
            "check": lint_steps.iter().map(|&step| tree.texts_up_to(step)).collect::<Vec<_>>(),
            "replay": replay_up_to.map_or(Vec::new(), |step| tree.texts_up_to(step)),
            "machines": manifests.iter().map(|manifest| &manifest.name).collect::<Vec<_>>(),
            "vlans": manifests.iter().flat_map(|manifest| &manifest.hardware.vlans).collect::<Vec<_>>(),
            "forwards": forwards,
            "mode": self.mode,
            "options": parse_attribute::<Value>(context.job, "scriptOptions")?,
        }))
    }
}

/// Shows each line of the script's output, and appends it to `file`, until the output ends.
fn log_output(output: DrainableReader, mut file: LogFile, log: &BranchLog) {
    let mut output = BufReader::new(output);
    let mut line = Vec::new();
    while let Ok(1..) = output.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line) {
        file.append(&line);
        log.show(String::from_utf8_lossy(&line).trim_end_matches('\n'));
        line.clear();
    }
}
