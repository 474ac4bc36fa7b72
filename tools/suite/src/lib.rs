//! The engine of `store suite`, which measures how well a test suite covers a C program.
//!
//! The suite is in the format of Test-Comp, the competition on software testing: each test is an XML file
//! with the values that the program's input functions return. The options and the output files are those of
//! TestCov, the competition's own validator. A *goal* is one thing to cover, such as a branch.
//!
//! `test_suite` reads the suite, `program` compiles the program with instrumentation, `execution` runs each
//! test in a sandbox of its own, and `output` writes the results and a reduced suite.

mod assembly;
mod c_source;
mod c_tokens;
mod execution;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod goal;
mod harness;
mod instrument;
mod options;
mod output;
mod program;
mod reduction;
mod results;
mod test_suite;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::mpsc;
use std::thread;

use parking_lot::Mutex;
use store_core::{CancellationToken, Result, Store};

use self::execution::{Termination, TestRun, TestRunner};
pub use self::goal::CoverageGoal;
pub use self::options::{SuiteOptions, TableFormat, TestLimits};
pub use self::output::clear_output;
use self::program::CompiledProgram;
pub use self::program::SuiteToolchain;
pub use self::reduction::ReductionStrategy;
pub use self::results::SuiteResults;
use self::test_suite::TestSuite;

/// Receives messages and progress while a suite runs.
pub trait SuiteObserver: Sync {
    fn warn(&self, text: &str);
    /// Receives a line about one test, which is meant for verbose output only.
    fn detail(&self, text: &str);
    fn progress(&self, finished_tests: usize, total_tests: usize);
}

/// Compiles the program, runs the suite, and writes the output files.
///
/// `results` is filled as the run goes, so that it is useful even after an error.
pub fn run(
    store: &Store,
    toolchain: &SuiteToolchain<'_>,
    options: &SuiteOptions,
    observer: &dyn SuiteObserver,
    results: &mut SuiteResults,
) -> Result<()> {
    let mut suite = TestSuite::open(&options.suite, observer)?;
    results.suite_size = suite.len();
    let bits = options.bits.unwrap_or(suite.bits());
    if bits != suite.bits()
        && let Some(architecture) = suite.architecture()
    {
        observer.warn(&format!("the suite is for '{architecture:.20}', and is run with -{bits}"));
    }
    let program = CompiledProgram::build(store, toolchain, bits, options)?;
    if suite.len() == 0 {
        observer.warn(&format!("{} has no test case", options.suite.display()));
    } else {
        results.goal_count = Some(program.goal_positions.len());
    }
    let runner = TestRunner::new(store, &program, options);
    let ran = run_tests(&runner, &mut suite, options, observer, results);
    // The files are written even after an error, for the tests that ran before it.
    let written = output::write(results, &mut suite, &program, options);
    ran.and(written)
}

/// The tests that no worker thread has taken yet.
struct TestQueue<'a> {
    remaining: Range<usize>,
    suite: &'a mut TestSuite,
}

struct QueuedTest {
    /// The position of the test in the suite.
    index: usize,
    name: String,
    inputs: Result<Vec<u8>>,
}

impl TestQueue<'_> {
    fn take(&mut self, cancellation: &CancellationToken) -> Option<QueuedTest> {
        if cancellation.is_cancelled() {
            return None;
        }
        let index = self.remaining.next()?;
        let name = self.suite.name(index).to_owned();
        Some(QueuedTest { index, name, inputs: self.suite.read_inputs(index) })
    }
}

/// Runs the tests in parallel. The results are the same as if they had run one after another.
fn run_tests(
    runner: &TestRunner<'_>,
    suite: &mut TestSuite,
    options: &SuiteOptions,
    observer: &dyn SuiteObserver,
    results: &mut SuiteResults,
) -> Result<()> {
    let test_count = suite.len();
    let queue = Mutex::new(TestQueue { remaining: 0..test_count, suite });
    let cancellation = CancellationToken::new();
    // As a closure, this releases the lock before the test runs.
    let take_test = || queue.lock().take(&cancellation);
    let (sender, receiver) = mpsc::channel();
    thread::scope(|scope| {
        for worker in 0..options.jobs.min(test_count) {
            let sender = sender.clone();
            scope.spawn(move || {
                while let Some(QueuedTest { index, name, inputs }) = take_test() {
                    let run =
                        inputs.and_then(|inputs| runner.run(&inputs, worker, &name, observer));
                    if run
                        .as_ref()
                        .is_ok_and(|run| run.execution.termination == Termination::BadInput)
                    {
                        observer.warn(&format!(
                            "{name} has an input that is not a valid value of its type"
                        ));
                    }
                    // The receiver is gone if the run has stopped early.
                    let _ = sender.send((index, run.map_err(|error| error.during(name))));
                }
            });
        }
        drop(sender);
        let collected = collect_in_order(receiver, options, observer, results);
        cancellation.cancel();
        collected
    })
}

/// Adds the finished tests to `results` in the suite's order. Returns early at the first error, and when
/// all goals have been reached if the options ask for that.
fn collect_in_order(
    finished: mpsc::Receiver<(usize, Result<TestRun>)>,
    options: &SuiteOptions,
    observer: &dyn SuiteObserver,
    results: &mut SuiteResults,
) -> Result<()> {
    let mut out_of_order = BTreeMap::new();
    for (index, run) in finished {
        out_of_order.insert(index, run);
        while let Some(run) = out_of_order.remove(&results.tests.len()) {
            results.push(run?);
            observer.progress(results.tests.len(), results.suite_size);
            if options.stops_on_success && results.has_reached_all_goals() {
                return Ok(());
            }
        }
    }
    Ok(())
}
