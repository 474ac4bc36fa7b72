//! Runs one test in a sandbox of its own, or recalls how it went.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::net::Shutdown;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, SealFlags};
use serde::{Deserialize, Serialize};
use store_builder::{sandbox_error, tail};
use store_core::{Context, Error, Notes, Result, Store};
use store_coverage::Reached;
use store_sandbox::{Excess, Mount, Process, Root, Sandbox};

use super::build::{HEADER, Program};
use super::{Audience, Options};

/// How often the memory and the processes of a test are looked at.
const GLANCE: Duration = Duration::from_millis(15);
/// For the launcher, once it is to stop.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Of CPU time. 0 is none.
    pub seconds: u64,
    pub memory: Option<u64>,
    pub cores: usize,
    pub processes: u64,
    /// In bytes, for its output and for its files.
    pub files: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Execution {
    pub end: End,
    /// Its status, or a signal's number below zero.
    pub code: i32,
    pub cpu: f64,
    pub wall: f64,
    /// The peak of its largest process, in bytes.
    pub memory: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum End {
    Exit,
    NoMoreInputs,
    BadInput,
    Signal(i32),
    Time,
    Memory,
    Processes,
    Output,
    Disk,
}

pub(super) struct Ran {
    pub execution: Execution,
    pub reached: Reached,
    pub is_remembered: bool,
}

pub(super) struct Runner<'a> {
    program: &'a Program,
    folder: PathBuf,
    options: &'a Options,
    notes: Notes,
    /// All that a result depends on beside the inputs.
    key: String,
}

impl<'a> Runner<'a> {
    pub(super) fn new(store: &Store, program: &'a Program, options: &'a Options) -> Self {
        let (folder, key) =
            (store.real_path(&program.object), format!("{} {:?}\n", program.key, options.limits));
        Self { program, folder, options, notes: store.notes("suite-test"), key }
    }

    /// Tests with other numbers of `worker` keep to other cores.
    pub(super) fn run(
        &self,
        inputs: &[u8],
        worker: usize,
        name: &str,
        audience: &dyn Audience,
    ) -> Result<Ran> {
        let subject = [self.key.as_bytes(), inputs].concat();
        if let Some((execution, reached)) =
            self.notes.read(&subject).filter(|_| !self.options.rerun)
        {
            return Ok(Ran { execution, reached, is_remembered: true });
        }
        let (counters, output) = (in_memory(&[], self.program.size)?, in_memory(&[], 0)?);
        // Reading a file that has been cut short would fail.
        rustix::fs::fcntl_add_seals(&counters, SealFlags::SHRINK).context("seal a file")?;
        let (line, theirs) = UnixStream::pair().context("create a socket")?;
        let mut sandbox = self.sandbox(worker);
        let copy = |file: &File| file.try_clone().context("copy a descriptor");
        sandbox
            .descriptor(0, in_memory(inputs, inputs.len())?)
            .descriptor(3, copy(&counters)?)
            .descriptor(4, theirs);
        sandbox.output(copy(&output)?).map_err(sandbox_error)?;
        let process = sandbox.spawn().map_err(sandbox_error)?;
        let (began, limit) = (Instant::now(), self.supervise(&process, &line));
        drop(process);

        let (mut told, mut shared) = (String::new(), vec![0; self.program.size]);
        let _ = (&line).take(1024).read_to_string(&mut told);
        // A test may have killed its launcher.
        let killed = (0, libc::SIGKILL, 0.0, began.elapsed().as_secs_f64(), 0);
        let (refusal, status, cpu, wall, memory) = serde_json::from_str(&told).unwrap_or(killed);
        if refusal != 0 {
            let problem = format!(
                "cannot execute the program: {}",
                std::io::Error::from_raw_os_error(refusal)
            );
            return Err(
                Error::host(problem).hint("if this kernel runs no 32-bit programs, give -64")
            );
        }
        counters.read_exact_at(&mut shared, 0).context("read the counters")?;
        let (status, printed) = (
            ExitStatus::from_raw(status),
            output.metadata().context("read a test's output")?.len(),
        );
        let Limits { seconds, files, memory: most, .. } = self.options.limits;
        let end = limit.unwrap_or(match (status.signal(), shared[0]) {
            (Some(libc::SIGXCPU), _) => End::Time,
            _ if seconds > 0 && cpu > seconds as f64 => End::Time,
            _ if most.is_some_and(|most| memory > most) => End::Memory,
            _ if printed >= files => End::Output,
            (Some(libc::SIGXFSZ), _) => End::Disk,
            (_, 1) => End::NoMoreInputs,
            (_, 2) => End::BadInput,
            (signal, _) => signal.map_or(End::Exit, End::Signal),
        });
        let code = status.code().or(status.signal().map(|it| -it)).unwrap_or(0);
        let execution = Execution { end, code, cpu, wall, memory };
        let reached = self.program.reached(&shared[HEADER..], code >= 0 || code == -libc::SIGABRT);
        // What the clock has ended may only have been waiting for a core.
        if limit != Some(End::Time) {
            self.notes.write(&subject, &(execution, &reached));
        }

        let mut last = vec![0; printed.min(4096) as usize];
        let start = printed - last.len() as u64;
        output.read_exact_at(&mut last, start).context("read a test's output")?;
        audience.detail(&format!(
            "{name}: {}, status {code}, {} goals{}",
            end.describe(),
            reached.count(),
            tail(&last)
        ));
        Ok(Ran { execution, reached, is_remembered: false })
    }

    /// It has the compiler's `/usr`, and an empty `/tmp` to work in.
    fn sandbox(&self, worker: usize) -> Sandbox {
        let Limits { seconds, memory, cores, processes, files } = self.options.limits;
        let mut sandbox = Sandbox::new(Root::Empty, "/test/launcher");
        for name in ["usr", "bin", "lib", "lib32", "lib64"] {
            sandbox.mount(format!("/{name}"), Mount::ReadOnly(self.program.root.join(name)));
        }
        sandbox.mount("/test", Mount::ReadOnly(self.folder.clone())).current_dir("/tmp");
        sandbox
            .args([seconds, files, (worker * cores) as u64, cores as u64].map(|it| it.to_string()))
            .args(["/test/program"]);
        // The launcher is one more.
        sandbox.limit(store_sandbox::Limits {
            memory,
            processes: Some(processes + 1),
            files: Some(files),
        });
        sandbox.user(1000, 1000).leave_root().env("PATH", "/usr/bin").env("HOME", "/tmp");
        sandbox
    }

    /// Waits for its end, and gives the limit that has brought that about.
    fn supervise(&self, process: &Process, line: &UnixStream) -> Option<End> {
        // It may be sleeping, or waiting for a core.
        let (began, seconds) = (Instant::now(), self.options.limits.seconds);
        let is_late = || seconds > 0 && began.elapsed().as_secs() > seconds.saturating_mul(2);
        while process.wait_timeout(GLANCE).is_none() {
            let limit = match process.excess() {
                Some(Excess::Memory(_)) => End::Memory,
                Some(Excess::Processes(_)) => End::Processes,
                None if is_late() => End::Time,
                None => continue,
            };
            let _ = line.shutdown(Shutdown::Write);
            process.wait_timeout(PATIENCE);
            return Some(limit);
        }
        None
    }
}

impl End {
    pub(super) fn is_limit(self) -> bool {
        matches!(self, Self::Time | Self::Memory | Self::Processes | Self::Output | Self::Disk)
    }

    pub(super) fn describe(self) -> String {
        match self {
            Self::Exit => "exit",
            Self::NoMoreInputs => "inputs ran out",
            Self::BadInput => "bad input",
            Self::Signal(libc::SIGABRT) => "abort",
            Self::Signal(number) => {
                let status = ExitStatus::from_raw(number).to_string();
                return format!("crash {}", status.rsplit(' ').next().unwrap_or_default());
            }
            Self::Time => "timeout",
            Self::Memory => "memory limit",
            Self::Processes => "process limit",
            Self::Output => "output limit",
            Self::Disk => "disk limit",
        }
        .into()
    }
}

/// At its start.
fn in_memory(bytes: &[u8], size: usize) -> Result<File> {
    let create = || {
        let mut file = File::from(rustix::fs::memfd_create(
            "test",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?);
        file.set_len(size as u64).and_then(|()| file.write_all(bytes))?;
        file.rewind().map(|()| file)
    };
    create().context("create a file in memory")
}
