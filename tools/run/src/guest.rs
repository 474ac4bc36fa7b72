//! Runs the command of `store run --vm` in a *guest*, which is a virtual machine like those of a test.
//!
//! Only a builtin, which is Rust code that the builder runs for a derivation, can start machines. So the guest has a
//! derivation, which `lib/pkgs/environment.nix` defines. The command is not part of that derivation, because its
//! environment variables may be secret. It reaches the builtin through a [`GuestRunner`] instead.

mod files;
mod shell;
mod streams;

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;

use parking_lot::Mutex;
use store_builder::{BuildJob, Builder, Builtin, Verdict};
use store_core::{Context, Derivation, Result, StorePath};
use store_driver::{MachineHarness, MachinePool, PoolPurpose};
use store_eval_host::ErrorList;

use self::shell::{MACHINE, shell_quote};
pub(crate) use self::streams::GuestStreams;

/// Passes one command to the builtin that runs it, and the result back.
#[derive(Clone)]
pub struct GuestRunner {
    exchange: Arc<Mutex<Exchange>>,
    /// Is called when all that the guest needs has been built, and the command's own output is about to start.
    on_start: fn(),
}

#[derive(Default)]
struct Exchange {
    pending: Option<(GuestCommand, GuestStreams)>,
    result: Option<Result<ExitStatus>>,
}

/// A command, and the files that it works on.
pub(crate) struct GuestCommand {
    pub words: Vec<OsString>,
    pub variables: Vec<(OsString, OsString)>,
    /// The host directory that is copied to `/work` in the guest.
    pub work_directory: PathBuf,
    /// The paths within that directory that are copied back afterwards.
    pub outputs: Vec<PathBuf>,
    /// A path at which the guest gets a link to `/work`, unless something is there.
    pub work_link: Option<PathBuf>,
    /// The host directory in which to save the guest's coverage counters, if it has any.
    pub counters_directory: Option<PathBuf>,
}

impl GuestRunner {
    pub fn new(on_start: fn()) -> Self {
        Self { exchange: Arc::default(), on_start }
    }

    /// Lets `builder` realise the derivation of a guest.
    pub fn register(&self, builder: &mut Builder, harness: MachineHarness) {
        builder.add_builtin("run-in-guest", GuestBuiltin { runner: self.clone(), harness });
    }

    /// Runs `command`. `realise` has to realise the guest's derivation.
    pub(crate) fn run(
        &self,
        command: GuestCommand,
        streams: GuestStreams,
        realise: impl FnOnce() -> Result<(), ErrorList>,
    ) -> Result<ExitStatus, ErrorList> {
        self.exchange.lock().pending = Some((command, streams));
        let realised = realise();
        // This closes the streams even if the guest has not started.
        let Exchange { result, .. } = std::mem::take(&mut *self.exchange.lock());
        realised?;
        Ok(result.expect("the builtin uses no cached result while a command is pending")?)
    }
}

/// The builder `builtin:run-in-guest`. It runs the pending command, if there is one. Its output is a hash of all
/// that the guest consists of, which `--cache` makes a part of the command's cache key.
struct GuestBuiltin {
    runner: GuestRunner,
    harness: MachineHarness,
}

impl Builtin for GuestBuiltin {
    fn run(&self, job: &BuildJob<'_>) -> Result<Verdict> {
        let pending = self.runner.exchange.lock().pending.take();
        if let Some((command, streams)) = pending {
            let result = self.run_command(job, &command, &streams);
            self.runner.exchange.lock().result = Some(result);
        }
        let out = job.output("out")?;
        fs::write(&out, blake3::hash(&job.derivation.to_aterm()).to_string())
            .path_context("write", &out)?;
        Ok(Verdict::Passed)
    }

    fn may_use_cache(&self, _: &Derivation) -> bool {
        self.runner.exchange.lock().pending.is_none()
    }

    fn is_partial(&self, _: &StorePath) -> bool {
        let exchange = self.runner.exchange.lock();
        exchange.pending.is_some() || exchange.result.is_some()
    }
}

impl GuestBuiltin {
    fn run_command(
        &self,
        job: &BuildJob<'_>,
        command: &GuestCommand,
        streams: &GuestStreams,
    ) -> Result<ExitStatus> {
        let pool =
            MachinePool::new(&self.harness, job, job.attribute("visible")?, PoolPurpose::RunOnce)?;
        let guest = pool.start(None)?;
        files::copy_in(&guest, &command.work_directory)?;
        (self.runner.on_start)();
        let status = streams::run(&guest, command.to_bash(), streams)?;
        let counters = guest.take_counters(MACHINE)?;
        if let Some(directory) = &command.counters_directory {
            for (index, file) in counters.files.iter().enumerate() {
                let path = directory.join(index.to_string());
                fs::write(&path, &file.bytes).path_context("write", &path)?;
            }
        }
        files::copy_out(&guest, &command.outputs, &command.work_directory)?;
        // A wait status has the exit code in its second byte.
        Ok(ExitStatus::from_raw((status & 0xff) << 8))
    }
}

impl GuestCommand {
    fn to_bash(&self) -> String {
        let mut line = String::from("cd /work; ");
        if let Some(link) = &self.work_link {
            let parent = shell_quote(link.parent().unwrap_or(link).as_os_str());
            let link = shell_quote(link.as_os_str());
            line += &format!(
                "[ -e {link} ] || {{ mkdir -p {parent} && ln -s /work {link}; }} 2>/dev/null || true; "
            );
        }
        let assignments = self
            .variables
            .iter()
            .map(|(name, value)| [name.as_os_str(), value].join(OsStr::new("=")));
        let words: Vec<_> =
            assignments.chain(self.words.iter().cloned()).map(|word| shell_quote(&word)).collect();
        // In an image, `_store_tools` is the directory of our BusyBox. `env` looks the program up in the new `PATH`.
        // Like a shell, it exits with 126 or 127 if that fails.
        line + r#"exec "${_store_tools:-/usr/bin}/env" -i -- "# + &words.join(" ")
    }
}
