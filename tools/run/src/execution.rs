//! The sequence of steps in `store run`, with and without `--cache`. `store run` runs a command in a
//! sandbox or a virtual machine that has the requested packages. It copies the command's *inputs*, which are files of the host,
//! into a work directory, and copies its *outputs* back afterwards.
//!
//! Each run has a scratch directory, the *run directory*. It contains the command's work directory, its
//! coverage counters and sanitizer logs, and, with `--cache`, a recording of what the command printed.
//! A cached result is a store object with the same layout, so the final steps can treat both alike.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use store_core::{
    Digest, ErrorCategory, Result, ScratchDirectory, Store, StorePath, Verifier, files,
};
use store_coverage::CoverageSummary;
use store_eval_host::{ErrorList, HostServices, current_directory};
use store_sandbox::Mount;

use crate::cache::{self, CommandCache, HostIdentity, WORK_DIRECTORY};
use crate::environment::RunEnvironment;
use crate::guest::{GuestCommand, GuestRunner};
use crate::inputs::{self, InputCopies, ListedInput};
use crate::instrumentation::RunInstrumentation;
use crate::invocation::{Invocation, MappedPath};
use crate::launcher::Launcher;
use crate::outputs::{self, OutputSource};
use crate::request::{RunFrontend, RunRequest};
use crate::streams::{self, RecordedRun};

/// The path at which the command sees its work directory.
const SANDBOX_WORK_DIRECTORY: &str = "/work";
/// The name, in the run directory, of the directory for coverage counters and sanitizer logs.
const INSTRUMENTATION_DIRECTORY: &str = "drop";
/// The inputs are hashed while the packages are built, and the user may edit them during a long
/// build. So if the hashes are older than this, the inputs are hashed again before a cache hit is
/// used.
const MAX_DIGEST_AGE: Duration = Duration::from_millis(250);

/// Runs a command in a sandbox, or replays its cached result, and returns the command's exit status.
pub fn run(
    request: &RunRequest<'_>,
    services: &Rc<dyn HostServices>,
    frontend: &dyn RunFrontend,
) -> Result<ExitStatus, ErrorList> {
    let invocation = Invocation::new(request, &current_directory()?)?;
    let mut excluded = vec![request.store_directory];
    if request.cache {
        // Outputs that are not also named as inputs are left out of the input directories. Otherwise the
        // outputs of one run would be inputs of the next, and would change its cache key.
        excluded.extend(invocation.pure_outputs());
        if invocation.secrets.is_empty() {
            return run_with_cache(request, &invocation, &excluded, services, frontend);
        }
        // A run with a secret cannot be cached safely. If the key left the secret out, a run would
        // replay the result of another secret. If the key included it, a reader of the cache could
        // test guesses against the key. The command's output may also contain the secret.
        frontend.print_message("warning: a run with --secret-env is never cached");
    }
    let environment = RunEnvironment::realise(request, &invocation, services.clone())?;
    let run =
        CommandRun::new(services.store()?, request.guest, &invocation, &environment, frontend)?;
    let (launcher, copies) =
        run.prepare(&inputs::list(&invocation.inputs, &excluded)?, request.cache)?;
    let status = launcher.run_attached()?;
    Ok(run.finish(status, &run.directory, OutputSource::Command(&copies))?)
}

/// Replays the cached result if there is one. Otherwise runs the command and caches its result.
/// `excluded` lists the host paths to leave out of input directories.
fn run_with_cache(
    request: &RunRequest<'_>,
    invocation: &Invocation<'_>,
    excluded: &[&Path],
    services: &Rc<dyn HostServices>,
    frontend: &dyn RunFrontend,
) -> Result<ExitStatus, ErrorList> {
    let store: &Store = services.store()?;
    let list_inputs = || inputs::list(&invocation.inputs, excluded);
    let hash_inputs = || -> Result<HashedInputs> {
        let digests = cache::input_digests(store, &list_inputs()?)?;
        Ok(HashedInputs { digests, hashed_at: Instant::now() })
    };
    // The inputs are hashed while the packages are evaluated and built.
    let (environment, early_digests) = thread::scope(|scope| {
        let hashing = scope.spawn(hash_inputs);
        let environment = RunEnvironment::realise(request, invocation, services.clone());
        (environment, hashing.join().expect("hashing does not panic"))
    });
    let environment = environment?;
    let run = CommandRun::new(store, request.guest, invocation, &environment, frontend)?;
    let (stdin, stdin_digest) = if invocation.reads_stdin {
        Some(streams::save_stdin(&run.scratch.join("input"))?).unzip()
    } else {
        if streams::stdin_has_data() {
            frontend.print_message(
                "warning: with --cache, the command gets standard input only with `--input -`",
            );
        }
        (None, None)
    };
    let settings = services.host_settings();
    let host = HostIdentity::current(settings.source_hash, environment.realise_guest()?);
    let cache_for = |digests: &[Digest]| {
        CommandCache::new(store, &host, &environment, invocation, digests, stdin_digest)
    };

    let HashedInputs { digests, hashed_at } = early_digests.or_else(|_| hash_inputs())?;
    let cache = cache_for(&digests);
    let builder = services.builder()?;
    cache.download_failures(builder);
    // The program that wrote the standard input may also have changed an input, just before it ended.
    let are_digests_recent = || !invocation.reads_stdin && hashed_at.elapsed() < MAX_DIGEST_AGE;
    if !request.rerun
        && let Some(result) = cache.look_up(builder)?
        && (are_digests_recent() || hash_inputs()?.digests == digests)
    {
        return Ok(run.replay(&result)?);
    }

    // The inputs may have changed meanwhile, and the cache key must describe the files that are copied.
    let inputs = list_inputs()?;
    let cache = cache_for(&cache::input_digests(store, &inputs)?);
    let output_limit = settings.build_options.limits.log;
    run.run_and_cache(&inputs, stdin, output_limit, &cache)
}

/// The digest of each input, and when the inputs had those contents.
struct HashedInputs {
    digests: Vec<Digest>,
    hashed_at: Instant,
}

/// One run of a command whose packages have been built.
struct CommandRun<'a> {
    store: &'a Store,
    /// This is `None` if the command runs in a sandbox.
    guest: Option<&'a GuestRunner>,
    invocation: &'a Invocation<'a>,
    environment: &'a RunEnvironment,
    frontend: &'a dyn RunFrontend,
    scratch: ScratchDirectory,
    /// The run directory, which is inside `scratch`. It contains everything that may be cached.
    directory: PathBuf,
    /// This is `None` if no package was built with coverage counters or a sanitizer.
    instrumentation: Option<RunInstrumentation<'a>>,
}

impl<'a> CommandRun<'a> {
    fn new(
        store: &'a Store,
        guest: Option<&'a GuestRunner>,
        invocation: &'a Invocation<'a>,
        environment: &'a RunEnvironment,
        frontend: &'a dyn RunFrontend,
    ) -> Result<Self> {
        let scratch = store.scratch()?;
        let directory = scratch.join("run");
        files::create_directory(&directory)?;
        let instrumentation = RunInstrumentation::detect(
            store,
            environment,
            directory.join(INSTRUMENTATION_DIRECTORY),
        )?;
        Ok(Self {
            store,
            guest,
            invocation,
            environment,
            frontend,
            scratch,
            directory,
            instrumentation,
        })
    }

    /// Copies the inputs into the work directory, and returns a command that is ready to start. With
    /// `normalise_inputs`, the copies get fixed modes and modification times.
    fn prepare(
        &self,
        inputs: &[ListedInput<'_>],
        normalise_inputs: bool,
    ) -> Result<(Launcher<'a>, InputCopies)> {
        let work_directory = self.directory.join(WORK_DIRECTORY);
        let copies = InputCopies::create(inputs, &work_directory, normalise_inputs)?;
        let Self { store, invocation, environment, .. } = *self;
        if let Some(runner) = self.guest {
            // A compiled test may have the absolute path of its data files. With `--cache` there is no link,
            // because that path is not part of the cache key.
            let needs_link = !inputs.is_empty() && !normalise_inputs;
            let command = GuestCommand {
                words: environment.command_line(invocation),
                variables: environment.variables(store, invocation)?,
                work_directory,
                outputs: invocation.outputs.iter().map(|output| output.relative.clone()).collect(),
                work_link: if needs_link { Some(current_directory()?) } else { None },
                counters_directory: self
                    .instrumentation
                    .as_ref()
                    .map(RunInstrumentation::create)
                    .transpose()?,
            };
            return Ok((Launcher::Guest { command, runner, environment }, copies));
        }
        let temporary_directory = self.scratch.join("tmp");
        files::create_directory(&temporary_directory)?;
        let mut sandbox = environment.sandbox(store, invocation)?;
        sandbox.mount("/tmp", Mount::Writable(temporary_directory));
        sandbox.mount(SANDBOX_WORK_DIRECTORY, Mount::Writable(work_directory));
        sandbox.current_dir(SANDBOX_WORK_DIRECTORY);
        if let Some(instrumentation) = &self.instrumentation {
            instrumentation.mount(&mut sandbox)?;
        }
        self.frontend.stop_progress();
        Ok((Launcher::Sandbox(sandbox), copies))
    }

    /// Runs the command while recording what it prints, and then records a pass or a failure in `cache`.
    /// A run that prints more than `output_limit` bytes is not cached.
    fn run_and_cache(
        &self,
        inputs: &[ListedInput<'_>],
        stdin: Option<File>,
        output_limit: Option<u64>,
        cache: &CommandCache<'_>,
    ) -> Result<ExitStatus, ErrorList> {
        let (launcher, copies) = self.prepare(inputs, true)?;
        // If an input changed while it was being copied, the copy does not match the cache key.
        let inputs_unchanged = inputs::check_unchanged(inputs);
        let run = |stdout, stderr| launcher.run_with(stdin, stdout, stderr);
        let recorded = streams::run_and_record(run, &self.directory, output_limit);
        // In a virtual machine, a kernel panic or a sanitizer's finding ends the command with such an error.
        if let Err(errors) = &recorded
            && self.guest.is_some()
            && errors.0.iter().any(|error| error.category == ErrorCategory::Failure)
        {
            cache.record_failure()?;
        }
        let RecordedRun { status, lost_reader, recording_complete } = recorded?;

        // `finish` writes more files among the coverage counters, so the result is collected before it.
        let mut result = None;
        if status.success() {
            let is_cacheable = inputs_unchanged.and(recording_complete);
            result =
                Some(is_cacheable.and_then(|()| cache.collect_result(&self.directory, &copies)));
        }
        let finished = self.finish(status, &self.directory, OutputSource::Command(&copies));

        if self.command_has_failed(status) && !lost_reader {
            cache.record_failure()?;
        } else if let Some(result) = result
            && finished.is_ok()
        {
            if let Some(message) = cache.record_pass()?.message() {
                let warning = format!("warning: the command has passed, but is flaky: {message}");
                self.frontend.print_message(&warning);
            } else if let Err(error) = result.and_then(|result| cache.store_result(result)) {
                let warning = format!("warning: this run is not cached: {}", error.message);
                self.frontend.print_message(&warning);
            }
        }
        Ok(finished?)
    }

    /// Returns whether the command itself has failed. An output that cannot be copied to the host does
    /// not count, and neither does coverage below the minimum that `--fail-under` sets.
    fn command_has_failed(&self, status: ExitStatus) -> bool {
        let work_directory = self.directory.join(WORK_DIRECTORY);
        let is_missing =
            |output: &MappedPath| work_directory.join(&output.relative).symlink_metadata().is_err();
        let has_finding =
            |instrumentation: &RunInstrumentation| instrumentation.check_sanitizers().is_err();
        !status.success()
            || self.invocation.outputs.iter().any(is_missing)
            || self.instrumentation.as_ref().is_some_and(has_finding)
    }

    /// Prints what a cached run printed, and copies its outputs to the host.
    fn replay(&self, result: &StorePath) -> Result<ExitStatus> {
        Verifier::new(self.store).check_quickly(result)?;
        let directory = self.store.real_path(result);
        if let Some(instrumentation) = &self.instrumentation {
            instrumentation.restore(&directory.join(INSTRUMENTATION_DIRECTORY))?;
        }
        self.frontend.stop_progress();
        streams::replay(&directory)?;
        // A program that reads our standard error must get exactly what the command wrote.
        if io::stderr().is_terminal() {
            self.frontend.print_message("(remembered; --rerun runs it again)");
        }
        let modes = cache::read_modes(&directory)?;
        self.finish(ExitStatus::default(), &directory, OutputSource::CachedResult(&modes))
    }

    /// Reports the coverage, and copies the outputs to the host from `directory`, which is the run
    /// directory or a cached result. A sanitizer's finding fails the run.
    fn finish(
        &self,
        status: ExitStatus,
        directory: &Path,
        source: OutputSource<'_>,
    ) -> Result<ExitStatus> {
        let coverage = self.check_instrumentation();
        let work_directory = directory.join(WORK_DIRECTORY);
        let outputs = &self.invocation.outputs;
        if status.success() && coverage.is_ok() {
            outputs::copy_back(outputs, &work_directory, source, self.frontend)?;
        } else if let OutputSource::Command(copies) = source {
            outputs::copy_back_after_failure(outputs, &work_directory, copies, self.frontend);
        }
        let coverage = coverage?;
        if status.success() {
            self.frontend.check_coverage(coverage.as_ref())?;
        }
        Ok(status)
    }

    /// Publishes the coverage report, if there is one, and fails if a sanitizer has found a bug.
    fn check_instrumentation(&self) -> Result<Option<CoverageSummary>> {
        let Some(instrumentation) = &self.instrumentation else { return Ok(None) };
        let summary = instrumentation.publish_coverage(self.frontend)?;
        instrumentation.check_sanitizers()?;
        Ok(summary)
    }
}
