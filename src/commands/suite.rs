//! `store suite` runs a Test-Comp test suite against a C program and measures its coverage.
//! Test-Comp is the competition on software testing, and defines a format for test suites. The
//! command has the same flags and output files as TestCov, the competition's own tool. The work is
//! done by the crate `store-suite`.

use std::fs::File;
use std::io::Write;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use indicatif::ProgressBar;
use parking_lot::Mutex;
use store_core::{Context, ErrorCategory, StorePath, files};
use store_eval_host::{Evaluation, Expression, HostServices, enclosing_repository};
use store_suite::{
    CoverageGoal, ReductionStrategy, SuiteObserver, SuiteOptions, SuiteResults, SuiteToolchain,
    TableFormat, TestLimits,
};

use crate::error::{CommandError, Result};
use crate::flags::amounts::{ByteSize, parse_jobs};
use crate::session::{SOURCE_HASH, Session, core_count};
use crate::settings::GlobalSettings;
use crate::terminal;

const LIMITS_HEADING: &str = "Limits on each test";

#[derive(clap::Args)]
#[command(infer_long_args = true, args_override_self = true, version, disable_version_flag = true)]
pub(crate) struct SuiteArguments {
    /// The C program to test, as a `.c` or `.i` file
    #[arg(value_name = "PROGRAM")]
    file: PathBuf,
    /// The test suite, as a zip file or a directory
    #[arg(long, value_name = "SUITE")]
    test_suite: PathBuf,
    /// A Test-Comp property file that names the coverage goal [default: branch coverage]
    #[arg(long, value_name = "FILE")]
    goal: Option<PathBuf>,
    /// Compile for 32 bits, whatever the suite's metadata says; -32 works too
    #[arg(long = "32", conflicts_with = "is_64_bit")]
    is_32_bit: bool,
    /// Compile for 64 bits, whatever the suite's metadata says; -64 works too
    #[arg(long = "64")]
    is_64_bit: bool,
    /// The directory to write the results into
    #[arg(long, value_name = "DIR", default_value = "output")]
    output: PathBuf,
    /// The format of the table that has the result of each test
    #[arg(long, value_name = "FORMAT", default_value = "json", value_parser = ["json", "csv"])]
    results_format: String,
    /// How to choose the reduced suite, a subset of the tests with the same coverage; BY_ORDER keeps each test that adds coverage, DIFF starts from the test that covers most, SMALLEST takes the smallest result of several methods, and NONE writes no reduced suite
    #[arg(long, value_name = "WAY", default_value = "BY_ORDER", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(["NONE", "BY_ORDER", "DIFF", "SMALLEST"]).map(parse_reduction))]
    reduction: ReductionStrategy,
    /// The name of the reduced suite in the output directory; a name without .zip gives a directory
    #[arg(long, value_name = "NAME", default_value = "reduced-suite.zip")]
    reduction_output: PathBuf,
    /// Run the remaining tests even after coverage is complete, or after a test has called the error function, if the --goal file names one
    #[arg(long)]
    no_stop_on_success: bool,
    /// Report only the coverage of all tests together, and do not write a reduced suite
    #[arg(long)]
    no_individual_test_coverage: bool,
    /// Do not write coverage.svg
    #[arg(long)]
    no_plots: bool,
    /// Count branches as gcov does; implies --no-plots and --no-individual-test-coverage
    #[arg(long)]
    use_gcov: bool,
    /// Count a test that is killed by a signal as a success, as this flag does in TestCov; tests still run in a sandbox
    #[arg(long)]
    no_isolation: bool,
    /// The same as --no-isolation
    #[arg(long)]
    no_runexec: bool,
    /// Show how each test ends, and the end of its output
    #[arg(long)]
    verbose: bool,
    /// Run the tests even if their results are cached
    #[arg(long)]
    rerun: bool,
    /// How many tests to run at once [default: the number of cores divided by --cpu-cores]
    #[arg(short, long, value_name = "N", value_parser = parse_jobs)]
    jobs: Option<usize>,
    /// Print the version
    #[arg(short, long, action = clap::ArgAction::Version)]
    version: (),
    /// The CPU time that a test may use, or 0 for no limit; the limit on elapsed time is 2 * SECONDS + 1
    #[arg(long, value_name = "SECONDS", default_value_t = 3, help_heading = LIMITS_HEADING)]
    timelimit_per_run: u64,
    /// The memory that a test may use, or 0 for no limit
    #[arg(long, value_name = "SIZE", default_value = "2GB", help_heading = LIMITS_HEADING)]
    memlimit: ByteSize,
    /// The number of cores that a test may use
    #[arg(long, value_name = "N", default_value = "1", help_heading = LIMITS_HEADING)]
    cpu_cores: NonZero<usize>,
    /// The number of processes and threads that a test may have
    #[arg(long, value_name = "N", default_value = "256", help_heading = LIMITS_HEADING)]
    max_processes: NonZero<u32>,
    /// The disk space that a test's output and files may take
    #[arg(long, value_name = "SIZE", default_value = "64M", help_heading = LIMITS_HEADING)]
    max_disk: ByteSize,
}

pub(crate) fn run(arguments: &SuiteArguments, settings: GlobalSettings) -> Result {
    let options = arguments.to_options()?;
    store_suite::clear_output(&options)?;
    let log_path = options.output.join("testcov.log");
    let log = SuiteLog {
        file: Mutex::new(File::create(&log_path).path_context("create", &log_path)?),
        bar: terminal::progress_bar("testing", 0),
        is_verbose: arguments.verbose,
    };
    let (evaluation, compiler) = build_compiler(settings)?;

    let mut results = SuiteResults::default();
    let toolchain = SuiteToolchain { compiler: &compiler, source_hash: SOURCE_HASH };
    let finished = store_suite::run(evaluation.store()?, &toolchain, &options, &log, &mut results);
    log.bar.finish_and_clear();
    let finished = finished.map_err(|mut error| {
        log.write_to_file(&format!("error: {error}"));
        // TestCov exits with the status 1 if it cannot use the program or the suite.
        if error.category == ErrorCategory::Input {
            error.category = ErrorCategory::Failure;
        }
        CommandError::from(error).print()
    });
    if finished.is_ok() {
        log.write(&results.statistics());
    }
    terminal::print(format!("\n{}", results.summary(&options.goal, finished.is_err())))?;
    finished
}

/// Builds the root file system that has the C compiler, and returns it with its evaluation.
fn build_compiler(settings: GlobalSettings) -> Result<(Evaluation, StorePath)> {
    // An existing `store.lock`, which pins the versions of Debian packages, is used. If there is
    // none, the new lock file goes into the store's cache directory, so that it does not litter the
    // directory of the program under test.
    let lock_directory = settings.store_directory.join("cache/suite");
    let mut session = Session::in_current_directory(settings.clone())?;
    if !session.lock_file().exists() {
        session = Session::new(settings, &lock_directory);
    }
    // The store has to be initialised before anything else is put in its directory.
    session.store()?;
    files::create_directory(&lock_directory)?;
    let evaluation = session.evaluate(&Expression::new("import <store/suite.nix>"))?;
    let targets = evaluation.targets()?;
    let report = evaluation.realise(&targets)?;
    evaluation.check(&report)?;
    let compiler = report.realised[&targets[0]].outputs["out"].clone();
    Ok((evaluation, compiler))
}

/// Converts a value of `--reduction` that clap has already validated.
fn parse_reduction(name: String) -> ReductionStrategy {
    match name.to_ascii_uppercase().as_str() {
        "NONE" => ReductionStrategy::None,
        "DIFF" => ReductionStrategy::Diff,
        "SMALLEST" => ReductionStrategy::Smallest,
        _ => ReductionStrategy::ByOrder,
    }
}

impl SuiteArguments {
    fn to_options(&self) -> Result<SuiteOptions> {
        let resolve = |path: &Path| {
            path.canonicalize()
                .path_context("read", path)
                .map_err(|error| error.with_category(ErrorCategory::Input))
        };
        let program = resolve(&self.file)?;
        resolve(&self.test_suite)?;
        let goal =
            match self.goal.as_deref().map_or(Ok(CoverageGoal::Branches), CoverageGoal::read)? {
                // What gcov calls a branch is the outcome of one condition.
                CoverageGoal::Branches if self.use_gcov => CoverageGoal::Conditions,
                goal => goal,
            };
        let program_directory = program.parent().unwrap_or(&program);
        let host_cores = core_count();
        let cores_per_test = self.cpu_cores.get();
        Ok(SuiteOptions {
            sources: enclosing_repository(program_directory).unwrap_or(program_directory).into(),
            program,
            suite: self.test_suite.clone(),
            goal,
            bits: self.is_64_bit.then_some(64).or(self.is_32_bit.then_some(32)),
            fails_on_signal: !(self.no_isolation || self.no_runexec || self.use_gcov),
            limits: TestLimits {
                cpu_seconds: self.timelimit_per_run,
                memory: Some(self.memlimit.0).filter(|bytes| *bytes > 0),
                cores: cores_per_test.min(host_cores),
                processes: self.max_processes.get().into(),
                // The limit becomes the size of a tmpfs, which has at least one page.
                disk_bytes: self.max_disk.0.max(4096),
            },
            jobs: self.jobs.unwrap_or((host_cores / cores_per_test).max(1)),
            stops_on_success: !self.no_stop_on_success,
            rerun: self.rerun,
            output: self.output.clone(),
            format: if self.results_format == "csv" { TableFormat::Csv } else { TableFormat::Json },
            reports_individual_coverage: !self.no_individual_test_coverage && !self.use_gcov,
            reduction: self.reduction,
            reduced_suite: self.reduction_output.clone(),
            draws_plot: !self.no_plots && !self.use_gcov,
        })
    }
}

/// Writes the messages of a run both to the terminal and to `testcov.log`, and shows a progress bar.
struct SuiteLog {
    file: Mutex<File>,
    bar: ProgressBar,
    is_verbose: bool,
}

impl SuiteLog {
    fn write(&self, text: &str) {
        self.bar.suspend(|| terminal::eprint(text));
        self.write_to_file(text);
    }

    fn write_to_file(&self, text: &str) {
        // A failure to write the log must not stop the run.
        let _ = writeln!(self.file.lock(), "{}", terminal::sanitise(text));
    }
}

impl SuiteObserver for SuiteLog {
    fn warn(&self, text: &str) {
        self.write(&format!("warning: {text}"));
    }

    fn detail(&self, text: &str) {
        if self.is_verbose {
            self.write(text);
        }
    }

    fn progress(&self, done: usize, total: usize) {
        self.bar.set_length(total as u64);
        self.bar.set_position(done as u64);
    }
}
