//! Reports as JUnit's XML.

use std::collections::BTreeMap;

use store_markup::escape;

use super::{Case, Flakiness, Outcome, Report};
use crate::logs::brief;
use crate::timeline::SUBTEST;

/// Each report is a suite, with a case for each subtest and each of its cases, and one for the rest of
/// its script. Each file that it has imported is a further suite.
pub(super) fn write(reports: &[&Report]) -> String {
    let (mut suites, mut tests, mut failures) = (String::new(), 0, 0);
    for report in reports {
        let script = Case {
            suite: None,
            case: None,
            class: None,
            name: "testScript".into(),
            seconds: (report.time_of_script() - time_in_subtests(report)).max(0.0),
            outcome: match (report.own_failure().is_none(), report.interactive) {
                (false, _) => Outcome::Failed,
                (true, true) => Outcome::Skipped,
                (true, false) => Outcome::Passed,
            },
            message: report.own_failure().map_or(String::new(), |failure| failure.explain()),
        };
        let own = report.cases_as_tests();
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        // If any case is flaky, the mark goes on that case and not on `testScript`.
        let has_flaky_case = own.iter().any(|(_, flakiness)| flakiness.is_flaky());
        let script_flakiness = if has_flaky_case { Flakiness::default() } else { report.flakiness };
        groups.entry(&script.suite).or_default().push((&script, script_flakiness));
        for (case, flakiness) in &own {
            groups.entry(&case.suite).or_default().push((case, *flakiness));
        }
        for case in &report.tests {
            groups.entry(&case.suite).or_default().push((case, Flakiness::default()));
        }
        for (suite, cases) in groups {
            let count = |outcome| cases.iter().filter(|(case, _)| case.outcome == outcome).count();
            let (name, seconds) = match suite {
                Some(suite) => (
                    format!("{}: {suite}", report.name),
                    cases.iter().map(|(it, _)| it.seconds).sum(),
                ),
                None => (report.name.clone(), report.seconds),
            };
            suites += &format!(
                "  <testsuite name=\"{}\" tests=\"{}\" failures=\"{}\" errors=\"0\" skipped=\"{}\" \
                 time=\"{seconds:.3}\">\n{}  </testsuite>\n",
                escape(&name),
                cases.len(),
                count(Outcome::Failed),
                count(Outcome::Skipped),
                cases
                    .iter()
                    .map(|(case, flakiness)| case.element(&report.name, *flakiness))
                    .collect::<String>(),
            );
            (tests, failures) = (tests + cases.len(), failures + count(Outcome::Failed));
        }
    }
    let seconds: f64 = reports.iter().map(|report| report.seconds).sum();
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n\
         <testsuites tests=\"{tests}\" failures=\"{failures}\" time=\"{seconds:.3}\">\n{suites}</testsuites>\n"
    )
}

/// Where one lies within another, it counts once.
fn time_in_subtests(report: &Report) -> f64 {
    let subtests = report.steps.iter().filter(|step| step.call == SUBTEST);
    let add = |(sum, covered): (f64, f64), (start, end): (f64, f64)| {
        (sum + (end - start.max(covered)).max(0.0), end.max(covered))
    };
    subtests.map(|step| (step.start, step.start + step.seconds)).fold((0.0, 0.0), add).0
}

impl Case {
    fn element(&self, default_class: &str, flakiness: Flakiness) -> String {
        let (summary, message) = (escape(&brief(&self.message)), escape(&self.message));
        let inside = match self.outcome {
            Outcome::Passed => flakiness.junit_element(),
            Outcome::Failed => format!("<failure message=\"{summary}\">{message}</failure>"),
            Outcome::Skipped => format!("<skipped message=\"{summary}\"/>"),
        };
        let class = [self.class.as_deref().unwrap_or(default_class)].into_iter();
        let class = escape(&class.chain(self.case.as_deref()).collect::<Vec<_>>().join("."));
        let name = escape(&self.name);
        format!(
            "    <testcase classname=\"{class}\" name=\"{name}\" time=\"{:.3}\">{inside}</testcase>\n",
            self.seconds
        )
    }
}
