//! Walks the graph, and runs on threads whatever is ready.

use std::cell::Cell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc;
use std::thread;

use store_core::{CancellationToken, Outputs, Result, StorePath};

use crate::attempt::{Finished, Line, Ready};
use crate::explain::has_history;
use crate::job::internal_error;
use crate::planner::{Goal, Next, Planner};
use crate::substitution::Inquiry;
use crate::{
    Activity, Builder, Failure, Foreseen, Options, Realised, Remains, Report, Task, Verdict,
};

const DOWNLOADS_AT_ONCE: usize = 6;
const INQUIRIES_AT_ONCE: usize = 16;
/// So many runs may have given up their slots, and be waiting for the disk together.
const REGISTERING_AT_ONCE: usize = 8;

/// What a thread tells the scheduler.
enum Event {
    /// It has no more use for its slot.
    Freed(Activity),
    Ended {
        ready: Box<Ready>,
        result: Result<Finished>,
        remains: Option<Box<Remains>>,
        holds_slot: bool,
    },
    /// Whether a cache has had it.
    Answered(Inquiry, bool),
}

/// Jobs that share a limit.
struct Pool<T = Box<Ready>> {
    queue: VecDeque<T>,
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
    /// The targets that are still to be run a second time.
    unchecked: HashSet<StorePath>,
    foreseen: Vec<Foreseen>,
    builds: Pool,
    downloads: Pool,
    delegated: Pool,
    inquiries: Pool<Inquiry>,
    failures: Vec<Failure>,
}

impl Builder {
    /// Realises derivations that are in the store, and all that they need.
    pub fn realise(&self, targets: &[StorePath], options: Options) -> Report {
        self.realise_until(targets, options, &CancellationToken::new())
    }

    /// Once `cancelled` is set, nothing more is started, and what runs is asked to end.
    pub fn realise_until(
        &self,
        targets: &[StorePath],
        options: Options,
        cancelled: &CancellationToken,
    ) -> Report {
        let mut schedule = Schedule {
            builder: self,
            options,
            planner: Planner::new(self),
            to_plan: VecDeque::new(),
            waits: HashMap::new(),
            waiters: HashMap::new(),
            inputs: HashSet::new(),
            ran: HashSet::new(),
            unchecked: targets.iter().filter(|_| options.check).cloned().collect(),
            foreseen: Vec::new(),
            builds: Pool::new(options.jobs.max(1)),
            downloads: Pool::new(DOWNLOADS_AT_ONCE),
            delegated: Pool::new(options.remote_jobs.max(1)),
            inquiries: Pool::new(INQUIRIES_AT_ONCE),
            failures: Vec::new(),
        };
        targets.iter().for_each(|target| schedule.ask_for(target));
        schedule.run(cancelled);
        match options.dry_run {
            true => schedule.foresee_the_rest(),
            false => schedule.planner.save_shortcuts(),
        }
        let realised = targets.iter().filter_map(|target| {
            let outputs = schedule.planner.realised.get(target)?.clone();
            Some((target.clone(), Realised { outputs, remembered: !schedule.ran.contains(target) }))
        });
        let (realised, Schedule { failures, foreseen, .. }) = (realised.collect(), schedule);
        Report { realised, failures, foreseen }
    }
}

impl Schedule<'_> {
    fn run(&mut self, cancelled: &CancellationToken) {
        let (builder, options) = (self.builder, self.options);
        let (sender, events) = mpsc::channel();
        thread::scope(|scope| {
            let (mut running, mut registering) = (0, 0);
            while self.failures.is_empty() || options.keep_going {
                if cancelled.is_cancelled() {
                    self.drop_queued();
                }
                if registering < REGISTERING_AT_ONCE
                    && let Some(ready) =
                        [&mut self.builds, &mut self.downloads, &mut self.delegated]
                            .into_iter()
                            .find_map(Pool::take)
                {
                    let sender = sender.clone();
                    running += 1;
                    builder.progress.started(&ready.task);
                    if options.explain && (ready.origin.is_some() || has_history(&ready.task)) {
                        let reasons = builder.reasons(&ready);
                        reasons
                            .iter()
                            .for_each(|it| builder.progress.note(&format!("  because {it}")));
                    }
                    scope.spawn(move || attend(builder, ready, options, cancelled, &sender));
                    continue;
                }
                if let Some(inquiry) = self.inquiries.take() {
                    let sender = sender.clone();
                    running += 1;
                    scope.spawn(move || {
                        let inquire = || builder.inquire(&inquiry, options.dry_run, cancelled);
                        let is_met =
                            panic::catch_unwind(AssertUnwindSafe(inquire)).unwrap_or(false);
                        sender
                            .send(Event::Answered(inquiry, is_met))
                            .expect("the receiver outlives the scope");
                    });
                    continue;
                }
                let event = match (events.try_recv(), self.to_plan.is_empty()) {
                    (Ok(event), _) => event,
                    (_, false) => {
                        self.to_plan.pop_front().into_iter().for_each(|path| self.plan(path));
                        continue;
                    }
                    _ if running > 0 => events.recv().expect("a sender is held here"),
                    _ => break,
                };
                match event {
                    Event::Freed(activity) => {
                        self.pool(activity).free += 1;
                        registering += 1;
                    }
                    Event::Ended { ready, result, remains, holds_slot } => {
                        running -= 1;
                        match holds_slot {
                            true => self.pool_of(&ready).free += 1,
                            false => registering -= 1,
                        }
                        self.conclude(*ready, result, remains.map(|remains| *remains));
                    }
                    Event::Answered(inquiry, is_met) => {
                        running -= 1;
                        self.inquiries.free += 1;
                        match is_met && options.dry_run {
                            true => self.foresee(inquiry.task(), inquiry.path, Vec::new()),
                            false => self.to_plan.push_back(inquiry.path),
                        }
                    }
                }
            }
            cancelled.cancel();
        });
    }

    fn drop_queued(&mut self) {
        self.to_plan.clear();
        self.inquiries.queue.clear();
        for pool in [&mut self.builds, &mut self.downloads, &mut self.delegated] {
            pool.queue.clear();
        }
    }

    /// Goes on from what a dry run would start with, to all that waits for it.
    fn foresee_the_rest(&mut self) {
        let mut pending: VecDeque<_> =
            self.foreseen.iter().map(|it| it.derivation.clone()).collect();
        while let Some(path) = pending.pop_front() {
            self.release_waiters(&path);
            for derivation in std::mem::take(&mut self.to_plan) {
                if let Some((task, is_sure)) = self.planner.held_up(&derivation)
                    && task.activity != Activity::Quiet
                {
                    let (derivation, reasons) = (derivation.clone(), Vec::new());
                    self.foreseen.push(Foreseen { derivation, task, is_sure, reasons });
                }
                pending.push_back(derivation);
            }
        }
    }

    fn foresee(&mut self, task: Task, derivation: StorePath, reasons: Vec<String>) {
        self.foreseen.push(Foreseen { derivation, task, is_sure: true, reasons });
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
        let goal = match self.unchecked.contains(&path) {
            _ if lock_only => Goal::Pin,
            true => Goal::Check,
            false => Goal::Realise,
        };
        match self.planner.next(&path, goal) {
            Ok(Next::Done(outputs)) => self.succeed(path, outputs),
            Ok(Next::Inquire(inquiry)) => self.inquiries.queue.push_back(inquiry),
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
            // A dry run does quick work, unless that needs a source which it has not copied.
            Ok(Next::Run(ready))
                if self.options.dry_run
                    && (ready.task.activity != Activity::Quiet
                        || self.builder.store.is_deferred(&path)) =>
            {
                let explains = self.options.explain;
                let reasons = if explains { self.builder.reasons(&ready) } else { Vec::new() };
                self.foresee(ready.task, path, reasons);
            }
            Ok(Next::Run(ready)) => {
                self.builder.progress.queued(&ready.task);
                self.pool_of(&ready).queue.push_back(ready);
            }
            Err(error) => {
                let (task, outputs, remains) = Default::default();
                self.failures.push(Failure { derivation: path, task, error, outputs, remains });
            }
        }
    }

    fn conclude(&mut self, ready: Ready, result: Result<Finished>, remains: Option<Remains>) {
        let (error, outputs) = match result {
            Ok(Finished { outputs, verdict: Verdict::Passed, remembered }) => {
                self.ran.extend((!remembered).then(|| ready.path.clone()));
                // There was nothing to compare it with, until now.
                if ready.earlier.is_none()
                    && self.unchecked.contains(&ready.path)
                    && matches!(self.builder.recall(&ready), Ok(Some(_)))
                {
                    return self.to_plan.push_back(ready.path);
                }
                return self.succeed(ready.path, outputs);
            }
            Ok(Finished { outputs, verdict: Verdict::Failed(error), .. }) => (error, Some(outputs)),
            Err(error) => (error, None),
        };
        let (derivation, task) = (ready.path, Some(ready.task));
        self.failures.push(Failure { derivation, task, error, outputs, remains });
    }

    fn succeed(&mut self, path: StorePath, outputs: Outputs) {
        self.release_waiters(&path);
        self.planner.realised.insert(path, outputs);
    }

    fn release_waiters(&mut self, path: &StorePath) {
        for waiter in self.waiters.remove(path).unwrap_or_default() {
            let count = self.waits.get_mut(&waiter).expect("a waiter was asked for");
            *count -= 1;
            if *count == 0 {
                self.to_plan.push_back(waiter);
            }
        }
    }

    fn pool_of(&mut self, ready: &Ready) -> &mut Pool {
        match self.builder.is_delegated(ready, self.options) {
            true => &mut self.delegated,
            false => self.pool(ready.task.activity),
        }
    }

    fn pool(&mut self, activity: Activity) -> &mut Pool {
        match activity {
            Activity::Download { .. } => &mut self.downloads,
            _ => &mut self.builds,
        }
    }
}

/// The whole life of a thread.
fn attend(
    builder: &Builder,
    ready: Box<Ready>,
    options: Options,
    cancelled: &CancellationToken,
    events: &mpsc::Sender<Event>,
) {
    let tell = |event| events.send(event).expect("the receiver outlives the scope");
    let (is_freed, mut remains, activity) = (Cell::new(false), None, ready.task.activity);
    let free_slot = &|| {
        if !is_freed.replace(true) {
            tell(Event::Freed(activity));
        }
    };
    let line = Line { options, cancelled, free_slot };
    let result = panic::catch_unwind(AssertUnwindSafe(|| builder.run(&ready, &line, &mut remains)));
    let result = result.unwrap_or_else(|_| Err(internal_error()));
    builder.progress.finished(&ready.task);
    let holds_slot = !is_freed.get();
    tell(Event::Ended { ready, result, remains: remains.map(Box::new), holds_slot });
}

impl<T> Pool<T> {
    fn new(free: usize) -> Self {
        Self { queue: VecDeque::new(), free }
    }

    fn take(&mut self) -> Option<T> {
        let ready = self.queue.pop_front_if(|_| self.free > 0)?;
        self.free -= 1;
        Some(ready)
    }
}
