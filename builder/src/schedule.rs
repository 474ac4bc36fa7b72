//! Walks the graph, and runs on threads whatever is ready.

use std::collections::{HashMap, HashSet, VecDeque};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;

use store_core::{Error, Outputs, Result, StorePath};

use crate::job::{Finished, Ready};
use crate::planner::{Next, Planner};
use crate::{Activity, Builder, Options, Task, Verdict};

const DOWNLOADS_AT_ONCE: usize = 6;

/// What came of a call of [`Builder::realise`].
#[derive(Default)]
pub struct Report {
    /// The targets that were realised.
    pub realised: HashMap<StorePath, Realised>,
    /// The derivations that failed by their own fault, in the order in which they did.
    pub failures: Vec<Failure>,
}

pub struct Realised {
    pub outputs: Outputs,
    /// It did not have to be run.
    pub remembered: bool,
}

pub struct Failure {
    pub derivation: StorePath,
    /// `None` if it failed before it could be run.
    pub task: Option<Task>,
    pub error: Error,
    /// What a run with a [`Verdict::Failed`] left.
    pub outputs: Option<Outputs>,
}

/// Jobs that share a limit.
struct Pool {
    queue: VecDeque<Box<Ready>>,
    free: usize,
}

struct Schedule<'a> {
    builder: &'a Builder,
    options: Options,
    planner: Planner<'a>,
    to_plan: VecDeque<StorePath>,
    /// For each derivation that was asked for, how many others it waits for.
    waits: HashMap<StorePath, usize>,
    waiters: HashMap<StorePath, Vec<StorePath>>,
    /// Those whose outputs another derivation needs.
    inputs: HashSet<StorePath>,
    ran: HashSet<StorePath>,
    builds: Pool,
    downloads: Pool,
    failures: Vec<Failure>,
}

impl Builder {
    /// Realises derivations that are in the store, and all that they need.
    pub fn realise(&self, targets: &[StorePath], options: Options) -> Report {
        let pool = |free| Pool { queue: VecDeque::new(), free };
        let mut schedule = Schedule {
            builder: self,
            options,
            planner: Planner::new(self),
            to_plan: VecDeque::new(),
            waits: HashMap::new(),
            waiters: HashMap::new(),
            inputs: HashSet::new(),
            ran: HashSet::new(),
            builds: pool(options.jobs.max(1)),
            downloads: pool(DOWNLOADS_AT_ONCE),
            failures: Vec::new(),
        };
        targets.iter().for_each(|target| schedule.ask_for(target));
        schedule.run();
        let realised = targets.iter().filter_map(|target| {
            let outputs = schedule.planner.realised.get(target)?.clone();
            Some((target.clone(), Realised { outputs, remembered: !schedule.ran.contains(target) }))
        });
        Report { realised: realised.collect(), failures: schedule.failures }
    }
}

impl Schedule<'_> {
    fn run(&mut self) {
        let builder = self.builder;
        let cancelled = &AtomicBool::new(false);
        let (sender, results) = mpsc::channel();
        thread::scope(|scope| {
            let mut running = 0;
            while self.failures.is_empty() || self.options.keep_going {
                if let Some(path) = self.to_plan.pop_front() {
                    self.plan(path);
                } else if let Some(ready) = self.builds.take().or_else(|| self.downloads.take()) {
                    let sender = sender.clone();
                    running += 1;
                    builder.progress.started(&ready.task);
                    scope.spawn(move || {
                        let run = AssertUnwindSafe(|| builder.run(&ready, cancelled));
                        let result = panic::catch_unwind(run);
                        builder.progress.finished(&ready.task);
                        sender.send((ready, result)).expect("the receiver outlives the scope");
                    });
                } else if running > 0 {
                    let (ready, result) = results.recv().expect("a sender is held here");
                    running -= 1;
                    let fault = |_| Err(Error::work("store itself failed; please report this"));
                    self.conclude(*ready, result.unwrap_or_else(fault));
                } else {
                    break;
                }
            }
            cancelled.store(true, Ordering::Relaxed);
        });
    }

    fn ask_for(&mut self, path: &StorePath) {
        if !self.waits.contains_key(path) {
            self.waits.insert(path.clone(), 0);
            self.to_plan.push_back(path.clone());
        }
    }

    fn plan(&mut self, path: StorePath) {
        // Which packages a root needs shows only in the outputs of the inputs, so those are built.
        let lock_only = self.options.lock_only && !self.inputs.contains(&path);
        match self.planner.next(&path, lock_only) {
            Ok(Next::Done(outputs)) => self.succeed(path, outputs),
            // It is planned again if it turns out to be another's input.
            Ok(Next::Pinned) => drop(self.waits.remove(&path)),
            Ok(Next::Wait(inputs)) => {
                self.waits.insert(path.clone(), inputs.len());
                for input in inputs {
                    self.ask_for(&input);
                    self.inputs.insert(input.clone());
                    self.waiters.entry(input).or_default().push(path.clone());
                }
            }
            Ok(Next::Run(ready)) => {
                self.builder.progress.queued(&ready.task);
                self.pool(&ready.task).queue.push_back(ready);
            }
            Err(error) => {
                self.failures.push(Failure { derivation: path, task: None, error, outputs: None });
            }
        }
    }

    fn conclude(&mut self, ready: Ready, result: Result<Finished>) {
        self.pool(&ready.task).free += 1;
        let (error, outputs) = match result {
            Ok(Finished { outputs, verdict: Verdict::Passed, remembered }) => {
                self.ran.extend((!remembered).then(|| ready.path.clone()));
                return self.succeed(ready.path, outputs);
            }
            Ok(Finished { outputs, verdict: Verdict::Failed(error), .. }) => (error, Some(outputs)),
            Err(error) => (error, None),
        };
        let (derivation, task) = (ready.path, Some(ready.task));
        self.failures.push(Failure { derivation, task, error, outputs });
    }

    fn succeed(&mut self, path: StorePath, outputs: Outputs) {
        for waiter in self.waiters.remove(&path).unwrap_or_default() {
            let count = self.waits.get_mut(&waiter).expect("a waiter was asked for");
            *count -= 1;
            if *count == 0 {
                self.to_plan.push_back(waiter);
            }
        }
        self.planner.realised.insert(path, outputs);
    }

    fn pool(&mut self, task: &Task) -> &mut Pool {
        match task.activity {
            Activity::Download { .. } => &mut self.downloads,
            _ => &mut self.builds,
        }
    }
}

impl Pool {
    fn take(&mut self) -> Option<Box<Ready>> {
        let ready = self.queue.pop_front_if(|_| self.free > 0)?;
        self.free -= 1;
        Some(ready)
    }
}
