//! Puts the results of a test's cases together, around that of its `testScript`.

use std::fs;
use std::path::Path;

use store_builder::Verdict;
use store_core::{Context, Error, Result, files};

use super::{Ended, FOLDER, Failed, Results};
use crate::builtins::input_history;
use crate::plan::ROOT;
use crate::report::{CASES, Case, CaseResult, Flakiness, History, Outcome, Report, Watched};
use crate::{flakiness, held};

impl Results<'_> {
    /// Creates the folder `out`.
    pub(crate) fn assemble(&self, out: &Path) -> Result<Verdict> {
        let (rig, mut cases) = (self.rig, std::mem::take(&mut *held(&self.cases)));
        let top = cases.remove(&ROOT).ok_or_else(|| Error::failure("testScript has no result"))?;
        let Ended { mut report, folder, failed, runs, .. } = top;
        let place =
            |from: &Path, to: &Path| fs::rename(from.join(FOLDER), to).path_context("create", to);
        folder.map_or_else(|| files::create_folder(out), |folder| place(folder.path(), out))?;
        Report::remove(out)?;
        let is_repeated = rig.settings.repeat.is_some();
        (report.name, report.interactive) = (rig.name.to_owned(), rig.is_prompt());
        report.script_seconds = report.seconds;
        report.runs = Some(runs).filter(|_| is_repeated && !rig.plan.has_cases());
        if rig.plan.has_cases() || is_repeated {
            report.seconds = rig.elapsed().as_secs_f64();
        }

        let all_cases = [ROOT].into_iter().chain(cases.keys().copied());
        let parts: Vec<_> = all_cases.flat_map(|case| rig.plan.parts_of_case(case)).collect();
        let (mut first, mut placed) = (failed, Vec::new());
        for (case, ended) in cases {
            let Ended { report: own, folder, failed, is_skipped, is_remembered, runs } = ended;
            let name = rig.plan.cases[case].name.clone();
            if let Some(folder) = &folder {
                files::create_folder(&out.join(CASES))?;
                place(folder.path(), &out.join(CASES).join(&name))?;
                placed.push((case, out.join(CASES).join(&name)));
            }
            let within = |test: Case| Case { case: Some(name.clone()), ..test };
            report.tests.extend(own.tests.into_iter().map(within));
            report.watches.extend(
                own.watches.into_iter().map(|it| Watched { case: Some(name.clone()), ..it }),
            );
            let mut flakiness = Flakiness::default();
            if failed.is_none() && !is_skipped && !is_remembered {
                flakiness = Flakiness::new(flakiness::passes_since_failure(rig, case)?);
            }
            report.cases.push(CaseResult {
                flakiness,
                outcome: match &failed {
                    _ if is_skipped => Outcome::Skipped,
                    None => Outcome::Passed,
                    Some(_) => Outcome::Failed,
                },
                remembered: is_remembered,
                resumed: own.resumed.filter(|_| !is_remembered),
                seconds: own.seconds,
                step: failed.as_ref().map(|it| rig.plan.describe(it.step)),
                failure: failed.as_ref().map(|it| it.failure.clone()),
                runs: Some(runs).filter(|_| is_repeated),
                folder: folder.map(|_| format!("{CASES}/{name}")),
                name,
            });
            first = first.or(failed);
        }
        if let Some(measures) = rig.measures.as_ref().filter(|_| rig.job.is_wanted()) {
            match measures.report(rig, out, &placed) {
                Ok(coverage) => report.coverage = coverage,
                // The rest of the report is still worth having.
                Err(error) if first.is_some() => rig.note(&format!("no coverage: {error}")),
                Err(error) => first = Some(Failed::new(&rig.plan, ROOT, error, None)),
            }
        }
        (report.passed, report.failure) =
            (first.is_none(), first.as_ref().map(|it| it.failure.clone()));
        report.flakiness = Flakiness::default();
        if report.passed && !rig.is_prompt() {
            report.flakiness = Flakiness::new(rig.job.recorder().passes_since_failure(&parts)?);
            report.history = Some(History {
                key: input_history(&rig.job.derivation).path().to_basename(),
                parts: parts.into_iter().map(|part| part.hash).collect(),
            });
        }
        report.write(out)?;
        Ok(first.map_or(Verdict::Passed, |failed| Verdict::Failed(failed.error)))
    }
}
