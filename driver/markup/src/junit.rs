//! Writes test results as JUnit XML, the format that CI systems display.
//!
//! `quick-junit` produces the XML and counts the results. This module decides how an outcome is
//! spelled, so that `store vm` and `store converge` write the same dialect.

use std::time::Duration;

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestRerun, TestSuite};

use crate::replace_forbidden_characters;

/// Returns the contents of a `junit.xml`. `seconds` is the duration of the whole run.
pub fn render(suites: Vec<JunitSuite>, seconds: f64) -> String {
    let mut report = quick_junit::Report::unnamed();
    report.set_time(duration(seconds));
    for suite in suites {
        let mut element = TestSuite::new(printable(suite.name));
        element.set_time(duration(suite.seconds));
        element.add_test_cases(suite.cases.into_iter().map(JunitCase::into_element));
        report.add_test_suite(element);
    }
    report.to_string().expect("writing to memory cannot fail")
}

/// A `<testsuite>` element.
pub struct JunitSuite {
    pub name: String,
    pub seconds: f64,
    pub cases: Vec<JunitCase>,
}

/// A `<testcase>` element.
pub struct JunitCase {
    /// CI systems group test cases by this name.
    pub class_name: String,
    pub name: String,
    /// `None` if the test case was not timed.
    pub seconds: Option<f64>,
    pub status: JunitStatus,
}

/// How a test case ended. A `message` is one line, and `details` may have many.
pub enum JunitStatus {
    Passed,
    /// The test passed, but has failed before. It gets the `<flakyFailure>` element that Maven Surefire
    /// introduced, which CI systems show as flaky and not as failed.
    Flaky {
        message: String,
    },
    /// The test found a fault.
    Failed {
        message: String,
        details: String,
    },
    /// The test could not be completed.
    Error {
        message: String,
        details: String,
    },
    Skipped {
        message: String,
    },
}

impl JunitCase {
    fn into_element(self) -> TestCase {
        let mut element = TestCase::new(printable(self.name), self.status.into_element());
        element.set_classname(printable(self.class_name));
        element.time = self.seconds.map(duration);
        element
    }
}

impl JunitStatus {
    /// Returns the status of a test that passed. `flaky_message` is `None` unless the pass is flaky.
    pub fn pass(flaky_message: Option<String>) -> Self {
        flaky_message.map_or(Self::Passed, |message| Self::Flaky { message })
    }

    fn into_element(self) -> TestCaseStatus {
        let unsuccessful = |kind, message, details| {
            let mut status = TestCaseStatus::non_success(kind);
            status.set_message(printable(message)).set_description(printable(details));
            status
        };
        match self {
            Self::Passed => TestCaseStatus::success(),
            Self::Flaky { message } => {
                let mut earlier_run = TestRerun::new(NonSuccessKind::Failure);
                earlier_run.set_type("flaky").set_message(printable(format!("flaky: {message}")));
                TestCaseStatus::Success { flaky_runs: vec![earlier_run] }
            }
            Self::Failed { message, details } => {
                unsuccessful(NonSuccessKind::Failure, message, details)
            }
            Self::Error { message, details } => {
                unsuccessful(NonSuccessKind::Error, message, details)
            }
            Self::Skipped { message } => {
                let mut status = TestCaseStatus::skipped();
                status.set_message(printable(message));
                status
            }
        }
    }
}

/// Prepares text for `quick-junit`, which would silently drop tabs and other control characters, and
/// would keep U+FFFE and U+FFFF although XML forbids them.
fn printable(text: String) -> String {
    replace_forbidden_characters(text).replace('\t', "    ")
}

/// Converts seconds to a duration. A negative or otherwise invalid number becomes zero.
fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render_statuses(statuses: impl IntoIterator<Item = JunitStatus>) -> String {
        let case =
            |status| JunitCase { class_name: "c".into(), name: "n".into(), seconds: None, status };
        let cases = statuses.into_iter().map(case).collect();
        render(vec![JunitSuite { name: "suite".into(), seconds: f64::NAN, cases }], 1.5)
    }

    #[test]
    fn a_flaky_pass_is_marked_but_not_counted_as_a_failure() {
        let xml = render_statuses([
            JunitStatus::pass(None),
            JunitStatus::pass(Some("why".into())),
            JunitStatus::Skipped { message: "later".into() },
            JunitStatus::Error { message: "ended".into(), details: String::new() },
        ]);
        let totals = r#"<testsuites tests="4" skipped="1" failures="0" errors="1" time="1.500">"#;
        assert!(xml.contains(totals), "{xml}");
        assert!(xml.contains(r#"<flakyFailure message="flaky: why" type="flaky">"#), "{xml}");
    }

    #[test]
    fn control_characters_are_replaced_and_not_dropped() {
        let details = "<a>\tb\x1b[1m\u{ffff}\r\nc".into();
        let xml = render_statuses([JunitStatus::Failed { message: String::new(), details }]);
        assert!(xml.contains(">&lt;a&gt;    b\u{fffd}[1m\u{fffd}\nc</failure>"), "{xml}");
    }
}
