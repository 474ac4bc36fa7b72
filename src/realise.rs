//! Realises derivations, and leads from one that has failed back to where it is written.

use store_builder::{Activity, Options, Report};
use store_core::{CancellationToken, Error, StorePath};

use crate::expression::Evaluation;
use crate::failure::{Failure, Result};
use crate::session::Session;
use crate::{script, ui, variants};

impl Evaluation {
    pub(crate) fn realise(&self, targets: &[StorePath]) -> Result<Report> {
        self.realise_until(targets, &CancellationToken::new())
    }

    /// Once `cancelled` is set, nothing more is started, and running work is asked to end.
    pub(crate) fn realise_until(
        &self,
        targets: &[StorePath],
        cancelled: &CancellationToken,
    ) -> Result<Report> {
        let session = &self.host.session;
        variants::check(&[(self, targets.to_vec())])?;
        self.host.flush()?;
        Ok(session.builder()?.realise_until(targets, session.options, cancelled))
    }

    /// Fails if anything in `report` did.
    pub(crate) fn check(&self, report: &Report) -> Result {
        let errors = report.failures.iter().map(|failure| self.error(failure));
        let errors: Vec<_> = errors.collect();
        if errors.is_empty() { Ok(()) } else { Err(Failure(errors)) }
    }

    /// With where the derivation is written, or else the line at which its script has failed.
    pub(crate) fn error(&self, failure: &store_builder::Failure) -> Error {
        let place = match is_test(failure) {
            true => {
                let store = self.host.session.store().ok();
                let own = store.and_then(|store| script::report(store, failure)?.failure);
                own.and_then(|own| {
                    let case = own.case.iter().map(|case| format!("case {case}"));
                    case.chain(script::line(&own, []))
                        .reduce(|case, line| format!("{case}, {line}"))
                })
            }
            false => self.written_at(&failure.derivation),
        };
        let mut error = place.into_iter().fold(explain(failure), Error::during);
        let result = failure.outputs.as_ref().and_then(|outputs| outputs.get("out"));
        if let (Some(result), Ok(store)) = (result, self.host.session.store()) {
            let page = store.real_path(result).join("index.html");
            error.hint.get_or_insert_with(|| format!("its report is {}", page.display()));
        }
        error
    }

    /// The first line of the user's own that gave the derivation an attribute.
    fn written_at(&self, derivation: &StorePath) -> Option<String> {
        let locations = self.nix.derivation_locations(derivation).into_values();
        let first = locations.filter(|location| !location.in_library).min_by_key(|l| l.line)?;
        Some(format!("{}:{}", first.file, first.line))
    }
}

/// Builds what an expression imports or reads.
pub(crate) fn for_evaluation(
    session: &Session,
    outputs: &[(StorePath, String)],
) -> store_core::Result<Vec<StorePath>> {
    let targets: Vec<_> = outputs.iter().map(|(derivation, _)| derivation.clone()).collect();
    let Options { jobs, remote_jobs, keep_going, explain: explains, limits, .. } = session.options;
    let options =
        Options { jobs, remote_jobs, keep_going, explain: explains, limits, ..Options::default() };
    let report = session.builder()?.realise(&targets, options);
    if let Some(failure) = report.failures.first() {
        return Err(explain(failure));
    }
    let paths = outputs.iter().map(|(derivation, output)| {
        let path = report.realised[derivation].outputs.get(output).cloned();
        path.ok_or_else(|| Error::input(format!("{derivation} has no output '{output}'")))
    });
    paths.collect()
}

pub(crate) fn explain(failure: &store_builder::Failure) -> Error {
    let name = failure.derivation.name().trim_end_matches(".drv");
    let what = failure.task.as_ref().map(|task| format!("{} failed", ui::describe(task)));
    failure.error.clone().during(what.unwrap_or_else(|| format!("cannot build {name}")))
}

pub(crate) fn is_test(failure: &store_builder::Failure) -> bool {
    failure.task.as_ref().is_some_and(|task| task.activity == Activity::Test)
}
