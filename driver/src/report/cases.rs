//! The cases of a test, in its reports.

use serde::{Deserialize, Serialize};
use store_markup::{escape, href};

use super::{Case, Failure, Flakiness, Outcome, PAGE, Report};

#[derive(Clone, Serialize, Deserialize)]
pub struct CaseResult {
    pub name: String,
    pub outcome: Outcome,
    #[serde(flatten)]
    pub flakiness: Flakiness,
    /// It has not run this time.
    pub remembered: bool,
    /// The step after which it has taken up an earlier run's snapshot.
    pub resumed: Option<String>,
    /// Of its own steps, without `testScript`.
    pub seconds: f64,
    /// The step that has failed. For a case that was skipped, it is one that others share.
    pub step: Option<String>,
    pub failure: Option<Failure>,
    /// With `--repeat`.
    pub runs: Option<Runs>,
    /// Where its own result is, if it has one.
    pub folder: Option<String>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Runs {
    pub total: u32,
    pub failed: u32,
}

impl std::fmt::Display for Runs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let share = 100.0 * f64::from(self.failed) / f64::from(self.total.max(1));
        write!(f, "failed in {} of {} runs ({share:.0}%)", self.failed, self.total)
    }
}

impl CaseResult {
    /// Such as "passed in 1.5 s".
    pub fn verdict(&self) -> String {
        let step = self.step.as_deref().unwrap_or_default();
        let resumed = self.resumed.iter().map(|step| format!(", resumed after {step}"));
        let verdict = match (self.outcome, self.runs) {
            (Outcome::Skipped, _) if self.step.is_none() => {
                "skipped, since the test ended early".into()
            }
            (Outcome::Skipped, _) => format!("skipped, since {step} has failed"),
            (Outcome::Passed, Some(runs)) => format!("passed in all {} runs", runs.total),
            (Outcome::Failed, Some(runs)) => runs.to_string(),
            (Outcome::Passed, None) if self.remembered => "passed (remembered)".into(),
            (Outcome::Passed, None) => {
                format!("passed in {:.1} s{}", self.seconds, resumed.collect::<String>())
            }
            (Outcome::Failed, None) if self.remembered => {
                format!("failed at {step} when it last ran")
            }
            (Outcome::Failed, None) => format!("failed at {step}{}", resumed.collect::<String>()),
        };
        verdict + &self.flakiness.suffix()
    }
}

impl Report {
    /// One case for each step that has failed.
    pub fn failed_steps(&self) -> Vec<&CaseResult> {
        let is_own = |case: &&CaseResult| case.failure.as_ref().is_some_and(|it| it.case.is_some());
        let mut failed: Vec<_> = self.cases.iter().filter(is_own).collect();
        failed.sort_by_key(|case| case.outcome == Outcome::Skipped);
        let message = |case: &CaseResult| Some((case.step.clone(), case.failure.clone()?.message));
        let mut seen = std::collections::HashSet::new();
        failed.retain(|case| seen.insert(message(case)) || case.outcome == Outcome::Failed);
        failed
    }

    /// For JUnit: each case, and each shared step that has failed where no case ends.
    pub(super) fn cases_as_tests(&self) -> Vec<(Case, Flakiness)> {
        let test = |case: &CaseResult, name, outcome, message| {
            let (suite, class, seconds) =
                (None, None, if case.remembered { 0.0 } else { case.seconds });
            (Case { suite, case: None, class, name, seconds, outcome, message }, case.flakiness)
        };
        let explain =
            |case: &CaseResult| case.failure.iter().map(Failure::explain).collect::<String>();
        let cases = self.cases.iter().map(|case| {
            let message = match case.outcome {
                Outcome::Failed if case.runs.is_none() => explain(case),
                Outcome::Failed => format!("{}: {}", case.verdict(), explain(case)),
                _ => case.verdict(),
            };
            test(case, case.name.clone(), case.outcome, message)
        });
        let shared = self.failed_steps().into_iter().filter(|it| it.outcome == Outcome::Skipped);
        let shared = shared
            .map(|it| test(it, it.step.clone().unwrap_or_default(), Outcome::Failed, explain(it)));
        cases.chain(shared).collect()
    }
}

/// A table, or nothing.
pub(super) fn table(report: &Report) -> String {
    let failed = report.failed_steps();
    let rows = report.cases.iter().map(|case| {
        let (name, outcome) = (escape(&case.name), format!("{:?}", case.outcome).to_lowercase());
        let outcome = if case.flakiness.is_flaky() { "flaky" } else { &outcome };
        let link = |folder| format!("<a href=\"{}\">{name}</a>", href(&format!("{folder}/{PAGE}")));
        let is_told = failed.iter().any(|it| it.name == case.name);
        let failure = case.failure.iter().filter(|_| is_told).map(|it| escape(&it.explain()));
        format!(
            "<tr><td>{}<td><span class=\"{outcome}\">{}</span>{}</tr>\n",
            case.folder.as_ref().map_or(name.clone(), link),
            escape(&case.verdict()),
            failure.map(|text| format!("<pre class=\"failure\">{text}</pre>")).collect::<String>(),
        )
    });
    match report.cases.is_empty() {
        true => String::new(),
        false => format!("<table>\n{}</table>\n", rows.collect::<String>()),
    }
}
