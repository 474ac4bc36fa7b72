//! Runs one test of a suite in a sandbox of its own, or takes its result from the cache. A *test* is a list
//! of inputs for a C program whose coverage `store suite` measures.
//!
//! The sandbox runs `helpers/launcher.c`, which starts the instrumented program, measures it, and
//! reports through a socket. The program reads the test's inputs from stdin, and keeps its coverage
//! counters in a file that this process reads afterwards. A *goal* is one thing that the suite
//! should cover, such as a branch.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::net::Shutdown;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, SealFlags};
use serde::{Deserialize, Serialize};
use store_builder::{log_tail, sandbox_error};
use store_core::{CacheEntry, Context, Result, ResultCache, Store};
use store_coverage::PointSet;
use store_sandbox::{ExceededLimit, Mount, Sandbox, SandboxProcess, SandboxRootfs};

use crate::assembly::HEADER_SIZE;
use crate::program::CompiledProgram;
use crate::{SuiteObserver, SuiteOptions, TestLimits};

/// How often a test's memory and processes are checked. Without cgroups, the kernel has no event for those.
const POLL_INTERVAL: Duration = Duration::from_millis(15);
/// How long the launcher gets to end a test that has exceeded a limit, and to report on it.
const LAUNCHER_STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// The line of verbose output about a test quotes at most this many bytes of the test's own output.
const OUTPUT_TAIL_SIZE: u64 = 4096;

// The file descriptors that the C helpers expect.
const COUNTERS_FD: i32 = 3;
const LAUNCHER_SOCKET_FD: i32 = 4;

// The values that `helpers/inputs.c` writes to the first byte of the counter file when it ends the program.
const STOPPED_WITHOUT_INPUTS: u8 = 1;
const STOPPED_AT_BAD_INPUT: u8 = 2;

/// The result of one test.
pub(super) struct TestRun {
    pub execution: Execution,
    /// The goals that the test reached.
    pub reached: PointSet,
    pub is_cached: bool,
}

/// Caches how a test ended and which goals it reached. The key consists of the program, the limits and
/// the test's inputs, so a test keeps its result when it is renamed.
struct CachedTestResult;

impl CacheEntry for CachedTestResult {
    const KIND: &str = "suite-test";
    type Key = [u8];
    type Value = (Execution, PointSet);
}

/// How a test ended, and what it used. This is cached with postcard, so the order of the fields is fixed.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Execution {
    pub termination: Termination,
    /// The exit status, or the negated number of the signal that killed the program.
    pub return_code: i32,
    pub cpu_seconds: f64,
    pub wall_seconds: f64,
    /// The peak memory of the test's largest process, in bytes.
    pub peak_memory: u64,
}

/// Why a test ended. This is cached with postcard, so the order of the variants is fixed.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Termination {
    Exit,
    /// The program asked for more inputs than the test has.
    NoMoreInputs,
    /// An input could not be parsed as the type that the program asked for.
    BadInput,
    Signal(i32),
    TimeLimit,
    MemoryLimit,
    ProcessLimit,
    OutputLimit,
    DiskLimit,
}

/// What the launcher reports, as a JSON array in the order of these fields.
#[derive(Deserialize)]
struct LauncherReport {
    /// The `errno` with which the program could not be executed, or 0.
    exec_errno: i32,
    /// The status as `wait` returns it.
    wait_status: i32,
    cpu_seconds: f64,
    wall_seconds: f64,
    peak_memory: u64,
}

/// Runs the tests of one program. Several threads may use it at once.
pub(super) struct TestRunner<'a> {
    program: &'a CompiledProgram,
    /// The directory that contains the program and the launcher.
    program_directory: PathBuf,
    options: &'a SuiteOptions,
    cache: ResultCache<'a>,
    /// Everything that a result depends on, except for the test's inputs.
    cache_key_prefix: String,
}

impl<'a> TestRunner<'a> {
    pub(super) fn new(
        store: &'a Store,
        program: &'a CompiledProgram,
        options: &'a SuiteOptions,
    ) -> Self {
        Self {
            program,
            program_directory: store.real_path(&program.object),
            options,
            cache: store.cache(),
            cache_key_prefix: format!("{} {:?}\n", program.cache_key, options.limits),
        }
    }

    /// Runs the test `name`. `worker` is the index of the calling thread, which decides the test's CPU cores.
    pub(super) fn run(
        &self,
        inputs: &[u8],
        worker: usize,
        name: &str,
        observer: &dyn SuiteObserver,
    ) -> Result<TestRun> {
        let cache_key = [self.cache_key_prefix.as_bytes(), inputs].concat();
        if !self.options.rerun
            && let Some((execution, reached)) = self.cache.get::<CachedTestResult>(&cache_key)
        {
            return Ok(TestRun { execution, reached, is_cached: true });
        }

        let counter_file = memory_file(&[], self.program.counter_file_size)?;
        let output = memory_file(&[], 0)?;
        // If the test could shorten the file, reading the counters afterwards would fail.
        rustix::fs::fcntl_add_seals(&counter_file, SealFlags::SHRINK).context("seal a file")?;
        let (socket, launcher_socket) = UnixStream::pair().context("create a socket")?;
        let duplicate = |file: &File| file.try_clone().context("copy a descriptor");
        let mut sandbox = self.sandbox(worker);
        sandbox
            .descriptor(0, memory_file(inputs, inputs.len())?)
            .descriptor(COUNTERS_FD, duplicate(&counter_file)?)
            .descriptor(LAUNCHER_SOCKET_FD, launcher_socket);
        sandbox.output(duplicate(&output)?).map_err(sandbox_error)?;
        let process = sandbox.spawn().map_err(sandbox_error)?;
        let start = Instant::now();
        let enforced_limit = self.supervise(&process, &socket);
        drop(process);

        let report = LauncherReport::receive(&socket, start)?;
        let mut counter_bytes = vec![0; self.program.counter_file_size];
        counter_file.read_exact_at(&mut counter_bytes, 0).context("read the counters")?;
        let output_size = output.metadata().context("read a test's output")?.len();
        let status = ExitStatus::from_raw(report.wait_status);
        let return_code = status.code().or(status.signal().map(|signal| -signal)).unwrap_or(0);
        let execution = Execution {
            termination: enforced_limit.unwrap_or_else(|| {
                classify(&self.options.limits, &report, output_size, counter_bytes[0])
            }),
            return_code,
            cpu_seconds: report.cpu_seconds,
            wall_seconds: report.wall_seconds,
            peak_memory: report.peak_memory,
        };
        // gcov's counts only add up if the program ended in a call, such as `exit` or `abort`.
        let ended_in_call = return_code >= 0 || return_code == -libc::SIGABRT;
        let reached = self.program.reached_goals(&counter_bytes[HEADER_SIZE..], ended_in_call);
        let result = (execution, reached);
        // A test that ran out of wall time may only have been waiting for a core, so it is not cached.
        if enforced_limit != Some(Termination::TimeLimit) {
            self.cache.put::<CachedTestResult>(&cache_key, &result);
        }
        let (execution, reached) = result;

        let tail_size = output_size.min(OUTPUT_TAIL_SIZE);
        let mut output_tail = vec![0; tail_size as usize];
        output
            .read_exact_at(&mut output_tail, output_size - tail_size)
            .context("read a test's output")?;
        observer.detail(&format!(
            "{name}: {}, status {return_code}, {} goals{}",
            execution.termination.describe(),
            reached.count(),
            log_tail(&output_tail)
        ));
        Ok(TestRun { execution, reached, is_cached: false })
    }

    /// Returns the sandbox for a test. It has the `/usr` that the program was compiled with, and an empty
    /// `/tmp` to work in.
    fn sandbox(&self, worker: usize) -> Sandbox {
        let limits = self.options.limits;
        let mut sandbox = Sandbox::new(SandboxRootfs::Empty, "/test/launcher");
        for name in ["usr", "bin", "lib", "lib32", "lib64"] {
            sandbox.mount(format!("/{name}"), Mount::ReadOnly(self.program.rootfs.join(name)));
        }
        sandbox.mount("/test", Mount::ReadOnly(self.program_directory.clone())).current_dir("/tmp");
        let first_core = worker * limits.cores;
        let launcher_arguments =
            [limits.cpu_seconds, limits.disk_bytes, first_core as u64, limits.cores as u64];
        sandbox.args(launcher_arguments.map(|number| number.to_string())).args(["/test/program"]);
        sandbox.limit(store_sandbox::SandboxLimits {
            memory: limits.memory,
            // The launcher is one more process.
            processes: Some(limits.processes + 1),
            tmpfs_size: Some(limits.disk_bytes),
        });
        sandbox.user(1000, 1000).drop_root_user().env("PATH", "/usr/bin").env("HOME", "/tmp");
        sandbox
    }

    /// Waits for a test to end. If it exceeds a limit first, this stops it and returns that limit.
    fn supervise(&self, process: &SandboxProcess, socket: &UnixStream) -> Option<Termination> {
        let start = Instant::now();
        let cpu_seconds = self.options.limits.cpu_seconds;
        // The kernel limits CPU time, but a test may also sleep. It gets twice as much wall time, because
        // it may have to wait for a core.
        let is_late =
            || cpu_seconds > 0 && start.elapsed().as_secs() > cpu_seconds.saturating_mul(2);
        while process.wait_timeout(POLL_INTERVAL).is_none() {
            let limit = match process.exceeded_limit() {
                Some(ExceededLimit::Memory(_)) => Termination::MemoryLimit,
                Some(ExceededLimit::Processes(_)) => Termination::ProcessLimit,
                None if is_late() => Termination::TimeLimit,
                None => continue,
            };
            // The end of the stream tells the launcher to kill the test.
            let _ = socket.shutdown(Shutdown::Write);
            process.wait_timeout(LAUNCHER_STOP_TIMEOUT);
            return Some(limit);
        }
        None
    }
}

impl LauncherReport {
    /// Reads the report of a launcher that has ended. Fails if the program could not be executed.
    fn receive(socket: &UnixStream, start: Instant) -> Result<Self> {
        let mut json = String::new();
        let _ = socket.take(1024).read_to_string(&mut json);
        // There is no report if the test has killed its launcher.
        let report = serde_json::from_str(&json).unwrap_or(Self {
            exec_errno: 0,
            wait_status: libc::SIGKILL,
            cpu_seconds: 0.0,
            wall_seconds: start.elapsed().as_secs_f64(),
            peak_memory: 0,
        });
        if report.exec_errno != 0 {
            return Err(io::Error::from_raw_os_error(report.exec_errno))
                .context("execute the program")
                .map_err(|error| error.hint("if this kernel runs no 32-bit programs, give -64"));
        }
        Ok(report)
    }
}

/// Works out why a test ended by itself. `stop_reason` is the first byte of its counter file.
fn classify(
    limits: &TestLimits,
    report: &LauncherReport,
    output_size: u64,
    stop_reason: u8,
) -> Termination {
    let signal = ExitStatus::from_raw(report.wait_status).signal();
    let has_used_up_time = limits.cpu_seconds > 0 && report.cpu_seconds > limits.cpu_seconds as f64;
    if signal == Some(libc::SIGXCPU) || has_used_up_time {
        Termination::TimeLimit
    } else if limits.memory.is_some_and(|limit| report.peak_memory > limit) {
        Termination::MemoryLimit
    } else if output_size >= limits.disk_bytes {
        Termination::OutputLimit
    } else if signal == Some(libc::SIGXFSZ) {
        Termination::DiskLimit
    } else if stop_reason == STOPPED_WITHOUT_INPUTS {
        Termination::NoMoreInputs
    } else if stop_reason == STOPPED_AT_BAD_INPUT {
        Termination::BadInput
    } else {
        signal.map_or(Termination::Exit, Termination::Signal)
    }
}

impl Termination {
    pub(super) fn is_limit(self) -> bool {
        !matches!(self, Self::Exit | Self::NoMoreInputs | Self::BadInput | Self::Signal(_))
    }

    /// Returns the text for the column `Termination` of the results table.
    pub(super) fn describe(self) -> String {
        let text = match self {
            Self::Exit => "exit",
            Self::NoMoreInputs => "inputs ran out",
            Self::BadInput => "bad input",
            Self::Signal(libc::SIGABRT) => "abort",
            Self::Signal(number) => {
                // The standard library names a signal only in a text such as "signal: 11 (SIGSEGV)".
                let status = ExitStatus::from_raw(number).to_string();
                return format!("crash {}", status.rsplit(' ').next().unwrap_or_default());
            }
            Self::TimeLimit => "timeout",
            Self::MemoryLimit => "memory limit",
            Self::ProcessLimit => "process limit",
            Self::OutputLimit => "output limit",
            Self::DiskLimit => "disk limit",
        };
        text.into()
    }
}

/// Creates an anonymous file of `size` bytes that starts with `contents`. Its position is at the start.
fn memory_file(contents: &[u8], size: usize) -> Result<File> {
    let create = || -> io::Result<File> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let mut file = File::from(rustix::fs::memfd_create("test", flags)?);
        file.set_len(size as u64)?;
        file.write_all(contents)?;
        file.rewind()?;
        Ok(file)
    };
    create().context("create a file in memory")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_takes_precedence_over_other_reasons_for_the_end() {
        let limits = TestLimits {
            cpu_seconds: 3,
            memory: Some(100),
            cores: 1,
            processes: 1,
            disk_bytes: 10,
        };
        let describe = |launcher_json: &str, output_size, stop_reason| {
            let report = serde_json::from_str(launcher_json).unwrap();
            classify(&limits, &report, output_size, stop_reason).describe()
        };
        assert_eq!(describe("[0, 0, 0.1, 0.1, 1]", 0, 0), "exit");
        assert_eq!(describe("[0, 11, 0.1, 0.1, 1]", 0, 0), "crash (SIGSEGV)");
        assert_eq!(describe("[0, 6, 0.1, 0.1, 1]", 0, STOPPED_AT_BAD_INPUT), "bad input");
        assert_eq!(describe("[0, 6, 3.5, 3.5, 1]", 0, STOPPED_AT_BAD_INPUT), "timeout");
        assert_eq!(describe("[0, 0, 0.1, 0.1, 101]", 0, 0), "memory limit");
        // Both of these die of SIGXFSZ.
        assert_eq!(describe("[0, 25, 0.1, 0.1, 1]", 10, 0), "output limit");
        assert_eq!(describe("[0, 25, 0.1, 0.1, 1]", 0, 0), "disk limit");
    }
}
