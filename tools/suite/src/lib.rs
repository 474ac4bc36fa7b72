//! Runs a test suite in Test-Comp's format against a C program, each test in a sandbox of its own, and
//! measures what each has covered. Its options and its files are TestCov's.

mod build;
mod cases;
mod execution;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod goal;
mod harness;
mod labels;
mod output;
mod reduction;
mod source;
mod tokens;

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread;

use store_core::{Error, Result, Store, StorePath};
use store_coverage::Reached;

use self::build::Program;
use self::cases::Suite;
pub use self::execution::Limits;
use self::execution::{Execution, Runner};
pub use self::goal::Goal;
pub use self::output::{Format, clear};
pub use self::reduction::Reduction;

pub struct Options {
    pub program: PathBuf,
    /// The folder that its headers are in, at some depth.
    pub sources: PathBuf,
    pub suite: PathBuf,
    pub goal: Goal,
    /// 32 or 64, if the user has chosen. Otherwise the suite's metadata decides.
    pub bits: Option<u32>,
    /// Whether a test that dies by a signal has no success, as when TestCov runs it with `runexec`.
    pub fails_on_signal: bool,
    pub limits: Limits,
    pub jobs: usize,
    /// At full coverage, or at the first call of the error function.
    pub stops_on_success: bool,
    pub rerun: bool,
    pub output: PathBuf,
    pub format: Format,
    /// Whether each test's own coverage is told, and the suite reduced by that.
    pub is_individual: bool,
    pub reduction: Reduction,
    /// Within `output`.
    pub reduced: PathBuf,
    pub has_plot: bool,
}

/// Hears how a run goes.
pub trait Audience: Sync {
    fn warn(&self, text: &str);
    /// A line about one test, which few want to see.
    fn detail(&self, text: &str);
    fn progress(&self, done: usize, all: usize);
}

/// It is filled as the run goes, so that one which fails has still something to show.
#[derive(Default)]
pub struct Results {
    rows: Vec<Row>,
    in_suite: usize,
    /// How many there are, once the program is built and there is a test.
    goals: Option<usize>,
    reached: Reached,
}

struct Row {
    /// Its position in the suite.
    case: usize,
    execution: Execution,
    /// Tests that reach the same share this.
    reached: Arc<Reached>,
    /// How many goals it and all before it have reached.
    accumulated: u32,
    is_remembered: bool,
}

/// `compiler` is the root that has gcc, and `release` changes with this code.
pub fn run(
    store: &Store,
    (compiler, release): (&StorePath, &str),
    options: &Options,
    audience: &dyn Audience,
    results: &mut Results,
) -> Result<()> {
    let mut suite = Suite::open(&options.suite, audience)?;
    results.in_suite = suite.len();
    let bits = options.bits.unwrap_or(suite.bits());
    if let Some(written) = suite.architecture().filter(|_| bits != suite.bits()) {
        audience.warn(&format!("the suite is for '{written:.20}', and is run with -{bits}"));
    }
    let program = Program::build(store, compiler, release, bits, options)?;
    let runner = Runner::new(store, &program, options);
    results.goals = (suite.len() > 0).then_some(program.goals.len());
    let outcome = results.execute(&runner, &mut suite, options, audience);
    if suite.len() == 0 {
        audience.warn(&format!("{} has no test case", options.suite.display()));
    }
    outcome.and(output::write(results, &mut suite, &program, options))
}

impl Results {
    /// Side by side, and with the result of one after another.
    fn execute(
        &mut self,
        runner: &Runner<'_>,
        suite: &mut Suite,
        options: &Options,
        audience: &dyn Audience,
    ) -> Result<()> {
        let (count, is_over) = (suite.len(), AtomicBool::new(false));
        let (queue, (sender, finished)) = (Mutex::new((0..count, suite)), mpsc::channel());
        let next = || {
            let (cases, suite) = &mut *queue.lock().unwrap_or_else(PoisonError::into_inner);
            let case = cases.next().filter(|_| !is_over.load(Ordering::Relaxed))?;
            Some((case, suite.name(case).to_owned(), suite.inputs(case)))
        };
        thread::scope(|scope| {
            for worker in 0..options.jobs.min(count) {
                let sender = sender.clone();
                scope.spawn(move || {
                    while let Some((case, name, inputs)) = next() {
                        let ran = inputs
                            .map_err(Error::input)
                            .and_then(|it| runner.run(&it, worker, &name, audience));
                        if ran.as_ref().is_ok_and(|it| it.execution.end == execution::End::BadInput)
                        {
                            audience
                                .warn(&format!("{name} has an input that is no value of its type"));
                        }
                        let _ = sender.send((case, ran.map_err(|it| it.during(name))));
                    }
                });
            }
            drop(sender);
            let outcome = self.collect(finished, options, audience);
            is_over.store(true, Ordering::Relaxed);
            outcome
        })
    }

    fn collect(
        &mut self,
        finished: mpsc::Receiver<(usize, Result<execution::Ran>)>,
        options: &Options,
        audience: &dyn Audience,
    ) -> Result<()> {
        let (mut early, mut known) = (BTreeMap::new(), HashSet::<Arc<Reached>>::new());
        for (case, ran) in finished {
            early.insert(case, ran);
            while let Some(ran) = early.remove(&self.rows.len()) {
                let execution::Ran { execution, reached, is_remembered } = ran?;
                self.reached.add(&reached);
                let reached = known.get(&reached).cloned().unwrap_or_else(|| Arc::new(reached));
                known.insert(reached.clone());
                let (case, accumulated) = (self.rows.len(), self.reached.count());
                self.rows.push(Row { case, execution, reached, accumulated, is_remembered });
                audience.progress(self.rows.len(), self.in_suite);
                if options.stops_on_success && accumulated as usize == self.goal_count() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    fn goal_count(&self) -> usize {
        self.goals.unwrap_or(0)
    }

    /// To two places.
    fn percent(&self, reached: u32) -> f64 {
        match self.goal_count() {
            0 => 100.0,
            all => format!("{:.2}", f64::from(reached) / all as f64 * 100.0).parse().unwrap_or(0.0),
        }
    }

    /// How many tests were run and remembered, and how many have ended in each way that is not in order.
    pub fn account(&self) -> String {
        let mut ends = BTreeMap::<_, usize>::new();
        let unusual = self.rows.iter().filter(|it| it.execution.end != execution::End::Exit);
        unusual.for_each(|it| *ends.entry(it.execution.end.describe()).or_default() += 1);
        let remembered = self.rows.iter().filter(|it| it.is_remembered).count();
        let ends: String = ends.iter().map(|(end, count)| format!("; {end}: {count}")).collect();
        format!("executed: {}; remembered: {remembered}{ends}", self.rows.len() - remembered)
    }

    /// TestCov's closing lines.
    pub fn summary(&self, goal: &Goal, has_failed: bool) -> String {
        let coverage = match (self.goals, self.rows.len()) {
            (None, _) | (_, 0) => "No coverage information available".into(),
            (Some(0), _) => "Coverage: 100%\nNumber of goals: 0".into(),
            (Some(goals), _) => format!(
                "Coverage: {:?}%\nNumber of goals: {goals}",
                self.percent(self.reached.count())
            ),
        };
        let verdict = match (goal, has_failed) {
            (Goal::Call(_), true) if self.reached.count() > 0 => "ERROR (TRUE)",
            (_, true) => "ERROR",
            (Goal::Call(_), _) if self.reached.count() > 0 => "TRUE",
            (Goal::Call(_), _) => "UNKNOWN",
            _ if self.rows.iter().any(|it| it.execution.end.is_limit()) => "UNKNOWN",
            _ => "DONE",
        };
        let (run, all) = (self.rows.len(), self.in_suite);
        format!(
            "---Results---\nTests run: {run}\nTests in suite: {all}\n{coverage}\nResult: {verdict}"
        )
    }
}
