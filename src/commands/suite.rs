//! `store suite`

use std::fs::File;
use std::io::Write;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Mutex;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use indicatif::ProgressBar;
use store_core::{Context, Error};
use store_suite::{self as suite, Audience, Format, Goal, Limits, Options, Reduction, Results};

use crate::amounts::Size;
use crate::expression::{Expression, Mode};
use crate::failure::{Failure, Result};
use crate::session::Session;
use crate::settings::Settings;
use crate::ui;

const REDUCTIONS: [(&str, Reduction); 4] = [
    ("NONE", Reduction::None),
    ("BY_ORDER", Reduction::ByOrder),
    ("DIFF", Reduction::Diff),
    ("SMALLEST", Reduction::Smallest),
];

#[derive(clap::Args)]
#[command(infer_long_args = true, args_override_self = true, version, disable_version_flag = true)]
pub(crate) struct Arguments {
    /// The program, as `.c` or `.i`
    #[arg(value_name = "PROGRAM")]
    file: PathBuf,
    /// A zip or a folder of tests
    #[arg(long, value_name = "SUITE")]
    test_suite: PathBuf,
    /// A property file that names the goal [default: branches]
    #[arg(long, value_name = "FILE")]
    goal: Option<PathBuf>,
    /// Compile for 32 bits, whatever the suite's metadata says; also -32
    #[arg(long = "32", conflicts_with = "is_64")]
    is_32: bool,
    /// Compile for 64 bits, whatever the suite's metadata says; also -64
    #[arg(long = "64")]
    is_64: bool,
    /// Where to write the results
    #[arg(long, value_name = "DIR", default_value = "output")]
    output: PathBuf,
    /// The form of the table of tests
    #[arg(long, value_name = "FORMAT", default_value = "json", value_parser = ["json", "csv"])]
    results_format: String,
    /// How to choose the reduced suite; SMALLEST never gives a larger one than the others
    #[arg(long, value_name = "WAY", default_value = "BY_ORDER", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(REDUCTIONS.map(|it| it.0)).map(reduction))]
    reduction: Reduction,
    /// Its name in DIR: a zip, or else a folder
    #[arg(long, value_name = "NAME", default_value = "reduced-suite.zip")]
    reduction_output: PathBuf,
    /// Go on after full coverage, or after the error has been reached
    #[arg(long)]
    no_stop_on_success: bool,
    /// Tell only the accumulated coverage, and reduce nothing
    #[arg(long)]
    no_individual_test_coverage: bool,
    /// Draw no coverage.svg
    #[arg(long)]
    no_plots: bool,
    /// Count gcov's branches for the goal of branches, with no plot and no individual coverage
    #[arg(long)]
    use_gcov: bool,
    /// As in TestCov, a test that dies by a signal is then a success; each test is still isolated
    #[arg(long)]
    no_isolation: bool,
    /// The same as --no-isolation
    #[arg(long)]
    no_runexec: bool,
    /// Show how each test ends, and what it has printed last
    #[arg(long)]
    verbose: bool,
    /// Ignore remembered results
    #[arg(long)]
    rerun: bool,
    /// How many tests to run at once [default: as many as there are cores for]
    #[arg(short, long, value_name = "N", value_parser = super::jobs)]
    jobs: Option<usize>,
    /// Print the version
    #[arg(short, long, action = clap::ArgAction::Version)]
    version: (),
    /// Seconds of CPU time, or 0 for any; it may take twice that and a second on the clock
    #[arg(long, value_name = "SECONDS", default_value_t = 3, help_heading = "Limits on each test")]
    timelimit_per_run: u64,
    /// Memory, or 0 for any
    #[arg(long, value_name = "SIZE", default_value = "2GB", help_heading = "Limits on each test")]
    memlimit: Size,
    /// Cores
    #[arg(long, value_name = "N", default_value = "1", help_heading = "Limits on each test")]
    cpu_cores: NonZero<usize>,
    /// Processes and threads
    #[arg(long, value_name = "N", default_value = "256", help_heading = "Limits on each test")]
    max_processes: NonZero<u32>,
    /// Its output, and its files
    #[arg(long, value_name = "SIZE", default_value = "64M", help_heading = "Limits on each test")]
    max_disk: Size,
}

/// The terminal, and `testcov.log`.
struct Listeners {
    bar: ProgressBar,
    log: Mutex<File>,
    is_verbose: bool,
}

pub(crate) fn run(arguments: &Arguments, settings: Settings) -> Result {
    let options = arguments.options(&settings)?;
    suite::clear(&options)?;
    let log = options.output.join("testcov.log");
    let (log, bar) =
        (Mutex::new(File::create(&log).path_context("create", &log)?), ui::bar("testing", 0));
    let (listeners, mut results) =
        (Listeners { bar, log, is_verbose: arguments.verbose }, Results::default());

    // A benchmark's folder is no place for a lock that nobody has asked for.
    let (own, session) = (settings.root.join("cache/suite"), Session::here(settings.clone())?);
    let session = if session.lock_file().exists() { session } else { Session::new(settings, &own) };
    session.store().and_then(|_| store_core::files::create_folder(&own))?;
    let evaluation = Expression::of("import <store/suite.nix>")
        .evaluate_in(Rc::new(session), Mode::default())?;
    let targets = evaluation.targets()?;
    let report = evaluation.realise(&targets)?;
    evaluation.check(&report)?;
    let (store, compiler) =
        (evaluation.host.session.store()?, &report.realised[&targets[0]].outputs["out"]);

    let outcome =
        suite::run(store, (compiler, env!("STORE_HARNESS")), &options, &listeners, &mut results);
    listeners.bar.finish_and_clear();
    // TestCov has the status 1 for a program or a suite that it cannot use.
    let failure = outcome.err().map(|error| {
        listeners.write(&format!("error: {error}"));
        let blame = if error.category == store_core::ErrorCategory::Input {
            store_core::ErrorCategory::Failure
        } else {
            error.category
        };
        Failure::from(error.with_category(blame)).said()
    });
    if failure.is_none() {
        listeners.say(&results.account());
    }
    ui::print(format!("\n{}", results.summary(&options.goal, failure.is_some())))?;
    failure.map_or(Ok(()), Err)
}

fn reduction(name: String) -> Reduction {
    REDUCTIONS
        .iter()
        .find(|it| it.0.eq_ignore_ascii_case(&name))
        .map_or(Reduction::ByOrder, |it| it.1)
}

impl Arguments {
    fn options(&self, settings: &Settings) -> Result<Options> {
        let find = |path: &Path| {
            path.canonicalize().path_context("read", path).map_err(|it| Error::input(it.message))
        };
        let (program, _) = (find(&self.file)?, find(&self.test_suite)?);
        let goal = match self.goal.as_deref().map_or(Ok(Goal::Branches), Goal::read)? {
            Goal::Branches if self.use_gcov => Goal::Conditions,
            goal => goal,
        };
        let folder = Session::new(settings.clone(), program.parent().unwrap_or(&program));
        let (cores, own) =
            (std::thread::available_parallelism().map_or(1, usize::from), self.cpu_cores.get());
        Ok(Options {
            sources: folder.repository().into(),
            program,
            suite: self.test_suite.clone(),
            goal,
            bits: self.is_64.then_some(64).or(self.is_32.then_some(32)),
            fails_on_signal: !(self.no_isolation || self.no_runexec || self.use_gcov),
            limits: Limits {
                seconds: self.timelimit_per_run,
                memory: Some(self.memlimit.0).filter(|it| *it > 0),
                cores: own.min(cores),
                processes: self.max_processes.get().into(),
                files: self.max_disk.0.max(4096),
            },
            jobs: self.jobs.unwrap_or((cores / own).max(1)),
            stops_on_success: !self.no_stop_on_success,
            rerun: self.rerun,
            output: self.output.clone(),
            format: if self.results_format == "csv" { Format::Csv } else { Format::Json },
            is_individual: !self.no_individual_test_coverage && !self.use_gcov,
            reduction: self.reduction,
            reduced: self.reduction_output.clone(),
            has_plot: !self.no_plots && !self.use_gcov,
        })
    }
}

impl Listeners {
    fn say(&self, text: &str) {
        self.bar.suspend(|| ui::say(text));
        self.write(text);
    }

    fn write(&self, text: &str) {
        // The results matter more than their log.
        let _ = self.log.lock().map(|mut log| writeln!(log, "{}", ui::harmless(text)));
    }
}

impl Audience for Listeners {
    fn warn(&self, text: &str) {
        self.say(&format!("warning: {text}"));
    }

    fn detail(&self, text: &str) {
        self.is_verbose.then(|| self.say(text));
    }

    fn progress(&self, done: usize, all: usize) {
        self.bar.set_length(all as u64);
        self.bar.set_position(done as u64);
    }
}
