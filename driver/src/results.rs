//! Collects what became of each case, remembers the passes, and puts the test's result together.

mod assembly;
mod trace;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::{Arc, Mutex};

use store_core::{Context, Error, ErrorCategory, Result, Scratch, Source, Store};
use store_vmimage::Snapshot;

pub(crate) use self::trace::{Inherited, Trace};
use crate::explore::{Fork, Goal};
use crate::plan::{Plan, ROOT};
use crate::report::{Failure, Flakiness, Report, Runs};
use crate::rig::Rig;
use crate::{flakiness, held};

/// Notes how a step has failed, if it did so when it last ran.
const FAILURES: &str = "failed-step";
/// In the scratch folder of a case.
const FOLDER: &str = "result";

pub(crate) struct Results<'a> {
    rig: &'a Rig<'a>,
    store: &'a Store,
    cases: Mutex<BTreeMap<usize, Ended>>,
}

/// Of a case's runs, the first that has failed, or else the first.
#[derive(Default)]
struct Ended {
    report: Report,
    folder: Option<Scratch>,
    failed: Option<Failed>,
    /// The step that has failed is not its own, or an interrupt has come before it ran.
    is_skipped: bool,
    is_remembered: bool,
    runs: Runs,
}

#[derive(Clone)]
pub(crate) struct Failed {
    pub error: Error,
    pub failure: Failure,
    step: usize,
    /// Only the case has failed. The step may be fine for other cases.
    is_alone: bool,
    /// The latest snapshot before the step.
    fork: Option<Arc<Fork>>,
}

impl Failed {
    /// `line` is counted through all the steps up to this one.
    pub(crate) fn new(plan: &Plan, step: usize, error: Error, line: Option<usize>) -> Self {
        let texts = plan.texts(step);
        let mut lines = texts.iter().flat_map(|text| (1..).zip(text.split('\n')));
        let (line_in_step, text) = line.and_then(|line| lines.nth(line.checked_sub(1)?)).unzip();
        let (message, text) = (error.message.clone(), text.map(|it| it.trim().to_owned()));
        let failure = Failure { message, line, line_in_step, text, ..Failure::default() };
        Self { error, failure, step, is_alone: false, fork: None }
    }

    pub(crate) fn alone(self) -> Self {
        Self { is_alone: true, ..self }
    }

    pub(crate) fn after(self, fork: Option<Arc<Fork>>) -> Self {
        Self { fork: fork.filter(|fork| fork.step != self.step), ..self }
    }
}

impl<'a> Results<'a> {
    pub(crate) fn new(rig: &'a Rig<'a>) -> Self {
        Self { rig, store: rig.job.store, cases: Mutex::default() }
    }

    /// Takes an earlier pass for the case's result, and says whether there was one.
    pub(crate) fn recall(&self, case: usize) -> Result<bool> {
        let Rig { job, plan, .. } = self.rig;
        let found =
            job.recall(&plan.key_of(case).path(), &format!("the case {}", plan.cases[case].name))?;
        let Some(path) = found else { return Ok(false) };
        let (real, folder) = (self.store.real_path(&path), self.store.scratch()?);
        let Ok(report) = Report::read(&real) else { return Ok(false) };
        trace::copy_folder(&real, &folder.join(FOLDER))?;
        let ended = Ended { report, folder: Some(folder), is_remembered: true, ..Ended::default() };
        held(&self.cases).insert(case, ended);
        Ok(true)
    }

    /// Likewise for the failure that one of its steps had when it last ran.
    pub(crate) fn recall_failure(&self, case: usize) -> Result<bool> {
        let noted = self.rig.plan.path_of(case)[1..].iter().find_map(|&step| {
            let (message, line) =
                self.store.notes(FAILURES).read::<Option<(String, _)>>(self.subject(step))??;
            Some(Failed::new(&self.rig.plan, step, Error::failure(message), line))
        });
        let Some(mut failed) = noted else { return Ok(false) };
        failed.failure.case = Some(self.rig.plan.cases[case].name.clone());
        let ended = Ended { failed: Some(failed), is_remembered: true, ..Ended::default() };
        held(&self.cases).insert(case, ended);
        Ok(true)
    }

    pub(crate) fn note_pass(&self, step: usize) {
        let (notes, subject) = (self.store.notes(FAILURES), self.subject(step));
        if notes.read::<Option<(String, Option<usize>)>>(&subject).flatten().is_some() {
            notes.write(&subject, &None::<()>);
        }
    }

    /// A mistake in the script has been found before anything ran.
    pub(crate) fn refuse(&self, goals: &[Goal], trace: Trace, failed: Failed) -> Result<()> {
        let mut cases = held(&self.cases);
        for goal in goals {
            let failed = Some(Failed { step: ROOT, ..failed.clone() });
            cases.insert(goal.case, Ended { failed, is_skipped: true, ..Ended::default() });
        }
        let failed = Some(Failed { step: ROOT, ..failed });
        let folder = Some(self.keep(&trace)?);
        cases.insert(ROOT, Ended { report: trace.report, folder, failed, ..Ended::default() });
        Ok(())
    }

    /// Completes the results of a test that an interrupt or a host fault has ended early.
    pub(crate) fn cut_short(&self, goals: &[Goal], why: Error) {
        let mut cases = held(&self.cases);
        let mut failures = cases.values().filter_map(|ended| ended.failed.as_ref());
        // A host fault has to be reported even if a case has failed before it.
        let is_reported = failures.any(|failed| {
            why.category != ErrorCategory::Host || failed.error.category == ErrorCategory::Host
        });
        let top = cases.entry(ROOT).or_default();
        if !is_reported {
            top.failed.get_or_insert_with(|| Failed::new(&self.rig.plan, ROOT, why, None));
        }
        for goal in goals {
            cases.entry(goal.case).or_insert(Ended { is_skipped: true, ..Ended::default() });
        }
    }

    /// Records that `step` has failed, or without a step, that the cases of `goals` have. An interrupt,
    /// a host fault and a prompt say nothing about the test, so after those nothing is recorded.
    pub(crate) fn record_failure(&self, goals: &[Goal], step: Option<usize>) -> Result<()> {
        let Rig { job, plan, .. } = self.rig;
        if !job.is_wanted() || self.rig.is_prompt() {
            return Ok(());
        }
        if let Some(step) = step {
            return job.recorder().record_failure(&plan.step_part(step));
        }
        for goal in goals {
            job.recorder().record_failure(&plan.case_part(goal.case))?;
        }
        Ok(())
    }

    /// These goals have come to their end together, or to a step that has failed.
    pub(crate) fn conclude(
        &self,
        goals: &[Goal],
        trace: &Trace,
        failed: Option<Failed>,
    ) -> Result<()> {
        let plan = &self.rig.plan;
        let cases: BTreeSet<_> = goals.iter().map(|goal| goal.case).collect();
        // A step that was interrupted has contradicted nothing.
        if let Some(failed) = failed.as_ref().filter(|_| self.rig.job.is_wanted()) {
            self.forget(&cases, failed)?;
        }
        for &Goal { case, .. } in goals {
            let (name, last) = (&plan.cases[case].name, plan.cases[case].last);
            let is_shared = |step| step != last && (step == ROOT || cases.len() > 1);
            let is_skipped = failed.as_ref().is_some_and(|it| is_shared(it.step));
            let mut failed = failed.clone();
            if let Some(Failed { failure, step: 1.., .. }) = &mut failed {
                failure.case = Some(name.clone());
            }
            let mut report = trace.report.clone();
            (report.name, report.resumed) =
                (format!("{}/{name}", self.rig.name), trace.resumed.clone());
            (report.passed, report.failure) =
                (failed.is_none(), failed.as_ref().map(|it| it.failure.clone()));
            if failed.is_none() {
                flakiness::record_pass(self.rig, &plan.case_part(case))?;
                report.flakiness = Flakiness::new(flakiness::passes_since_failure(self.rig, case)?);
            }

            let mut all = held(&self.cases);
            let known = all.remove(&case);
            let mut runs = known.as_ref().map_or_else(Runs::default, |it| it.runs);
            runs.total += u32::from(!is_skipped);
            runs.failed += u32::from(!is_skipped && failed.is_some());
            let ended = match known.filter(|it| it.failed.is_some() || failed.is_none()) {
                Some(known) => known,
                None if failed.as_ref().is_some_and(|it| it.step == ROOT && case != ROOT) => {
                    Ended { failed, is_skipped, ..Ended::default() }
                }
                None => {
                    let folder = self.keep(trace)?;
                    if plan.has_cases() {
                        report.write(&folder.join(FOLDER))?;
                    }
                    if failed.is_none() && !report.flakiness.is_flaky() {
                        self.remember(case, &folder)?;
                    }
                    Ended { report, folder: Some(folder), failed, is_skipped, ..Ended::default() }
                }
            };
            all.insert(case, Ended { runs, ..ended });
        }
        Ok(())
    }

    /// The case, its step, and the latest snapshot before that.
    pub(crate) fn first_failed_step(&self) -> Option<(usize, usize, Option<Arc<Fork>>)> {
        held(&self.cases).iter().find_map(|(case, ended)| {
            let failed = ended.failed.as_ref().filter(|it| it.step != ROOT)?;
            Some((*case, failed.step, failed.fork.clone()))
        })
    }

    /// How a case has failed.
    pub(crate) fn explain(&self, case: usize) -> String {
        let cases = held(&self.cases);
        let failed = cases.get(&case).and_then(|ended| ended.failed.as_ref());
        failed.map_or(String::new(), |it| it.failure.explain())
    }

    /// Nothing writes to a trace any more, so its files can be shared.
    fn keep(&self, trace: &Trace) -> Result<Scratch> {
        let scratch = self.store.scratch()?;
        let (tree, top) = (Source::read(&trace.folder, None)?.tree, scratch.join(FOLDER));
        tree.create(&top, |at, path, _, _| {
            fs::hard_link(trace.folder.join(tree.path(at)), path).path_context("create", path)
        })?;
        Ok(scratch)
    }

    fn remember(&self, case: usize, folder: &Scratch) -> Result<()> {
        let Rig { plan, settings, .. } = self.rig;
        // One pass of many says little.
        if !plan.has_cases() || !self.rig.is_cached() || settings.repeat.is_some() && case != ROOT {
            return Ok(());
        }
        let path = self.store.add_source("vm-case", Source::read(&folder.join(FOLDER), None)?)?;
        self.rig.job.remember(&plan.key_of(case).path(), &path)
    }

    /// Drops the passes and the snapshots that a failure contradicts, so that they are not pushed.
    fn forget(&self, cases: &BTreeSet<usize>, failed: &Failed) -> Result<()> {
        let (plan, Failed { step, failure, is_alone, .. }) = (&self.rig.plan, failed);
        if !plan.has_cases() {
            return Ok(());
        }
        let is_below = |other: usize| !is_alone && plan.steps[other].path.contains(step);
        for case in 0..plan.cases.len() {
            if cases.contains(&case) || is_below(plan.cases[case].last) {
                self.store.remove_realisation(&plan.key_of(case).path())?;
            }
        }
        for step in (0..plan.steps.len()).filter(|step| is_below(*step)) {
            Snapshot::forget(self.store, &plan.steps[step].keys.state)?;
        }
        if !is_alone {
            self.store
                .notes(FAILURES)
                .write(self.subject(*step), &Some((&failure.message, failure.line)));
        }
        Ok(())
    }

    fn subject(&self, step: usize) -> String {
        self.rig.plan.steps[step].keys.verdict.path().to_string()
    }
}
