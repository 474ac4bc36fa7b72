//! Turns the report of `store converge`, which checks that a configuration script is idempotent and
//! converges, into a `junit.xml`.
//!
//! Each action (a shell command, Puppet resource or Ansible task) is a test case, which fails if
//! the report has a *finding*, which is a fault of the script, about that action. An error that
//! ended the run early is a further test case.

use store_markup::junit::{self, JunitCase, JunitStatus, JunitSuite};

use super::ConvergeReport;

pub(super) fn render(report: &ConvergeReport) -> String {
    let test_case = |name: &str, status| JunitCase {
        class_name: report.name.clone(),
        name: name.to_owned(),
        seconds: None,
        status,
    };
    let mut cases = Vec::new();
    for action in &report.actions {
        cases.push(test_case(&action.name, action_status(report, &action.name)));
    }
    if let Some(error) = &report.error {
        let status =
            JunitStatus::Error { message: "it has ended early".into(), details: error.clone() };
        cases.push(test_case("the run", status));
    }
    let suite = JunitSuite { name: report.name.clone(), seconds: report.seconds, cases };
    junit::render(vec![suite], report.seconds)
}

fn action_status(report: &ConvergeReport, action: &String) -> JunitStatus {
    let findings: Vec<_> =
        report.all_findings().filter(|finding| finding.action == *action).collect();
    if let Some(first) = findings.first() {
        let texts: Vec<_> = findings
            .iter()
            .map(|finding| format!("{}\n{}", finding.title(), finding.body()))
            .collect();
        JunitStatus::Failed { message: first.title(), details: texts.join("\n\n") }
    } else if report.is_incompletely_tested(action) {
        JunitStatus::Skipped { message: "not all checks of this action were made".into() }
    } else {
        JunitStatus::pass(report.flakiness.message())
    }
}
