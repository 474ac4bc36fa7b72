//! Tests that render whole reports as HTML and as JUnit XML.
//!
//! A *case* is one scenario of a test, and consists of *steps*, which are pieces of Python.

use super::*;

/// Text from a user or a machine. It would break a page or an XML file unless it were escaped.
const HOSTILE: &str = "<i a=\"b\">&\x1b";

/// Returns a report that has [`HOSTILE`] in each of its strings, except that it has no cases.
fn hostile_report() -> TestReport {
    let text = || HOSTILE.to_owned();
    let call = |method: &str, start, seconds| CallRecord {
        location: None,
        machine: text(),
        call: method.into(),
        subject: text(),
        line: None,
        start,
        seconds,
        passed: false,
    };
    TestReport {
        name: text(),
        seconds: 3.0,
        accelerator: text(),
        failure: Some(ScriptFailure {
            message: text(),
            line: Some(1),
            source_line: Some(text()),
            ..ScriptFailure::default()
        }),
        resumed_after: Some(text()),
        machines: vec![text()],
        network: vec![InterfaceRecord {
            machine: text(),
            interface: text(),
            vlan: 1,
            addresses: vec![text()],
        }],
        calls: vec![
            call(HOSTILE, 0.0, 1.0),
            call(SUBTEST_CALL, 0.0, 2.0),
            call(SUBTEST_CALL, 0.5, 1.0),
        ],
        subtests: vec![SubtestResult {
            suite: Some(text()),
            case: Some(text()),
            class: Some(text()),
            name: text(),
            seconds: 1.0,
            outcome: TestOutcome::Failed,
            message: text(),
        }],
        watches: vec![WatchRecord {
            case: Some(text()),
            machine: text(),
            binary: text(),
            place: text(),
            count: 1,
            lost: 1,
            programs: vec![text() + "2"],
        }],
        events: vec![WatchEventRecord {
            machine: text(),
            place: text(),
            time: 1.0,
            pid: 1,
            values: text(),
            held: true,
        }],
        files: vec![text()],
        ..TestReport::default()
    }
}

/// Returns the result of a case. If `failed_step` is given, that step has a failure.
fn case(name: &str, outcome: TestOutcome, failed_step: Option<&str>) -> CaseResult {
    CaseResult {
        name: name.into(),
        outcome,
        flakiness: Flakiness::default(),
        cached: false,
        resumed_after: None,
        seconds: 1.0,
        step: failed_step.map(String::from),
        failure: failed_step.map(|step| ScriptFailure {
            message: format!("{step} broke"),
            case: Some(name.into()),
            ..ScriptFailure::default()
        }),
        runs: None,
        directory: Some(format!("cases/{name}")),
    }
}

fn render_page(report: &TestReport) -> String {
    page::render(report, Path::new("/nonexistent"))
}

/// Writes the report as JUnit XML, and parses that again.
fn junit_entries(report: &TestReport) -> Vec<SubtestResult> {
    SubtestResult::import("", junit_export::render(&[report]).as_bytes()).unwrap()
}

#[test]
fn text_from_users_never_becomes_markup() {
    let mut report = hostile_report();
    report.cases = vec![case(HOSTILE, TestOutcome::Skipped, Some(HOSTILE))];
    let mut combined = CombinedReport::default();
    combined.add(HOSTILE, report.clone(), None, false);

    let html_escaped = "&#60;i a=&#34;b&#34;&#62;&#38;\u{fffd}";
    let xml_escaped = "&lt;i a=&quot;b&quot;&gt;&amp;\u{fffd}";
    for (document, escaped) in [
        (render_page(&report), html_escaped),
        (combined.render_page(), html_escaped),
        (junit_export::render(&[&report]), xml_escaped),
    ] {
        assert!(document.contains(escaped), "{document}");
        assert!(!document.contains("<i ") && !document.contains('\x1b'), "{document}");
        assert!(!document.contains("&#38;#"), "text was escaped twice: {document}");
    }
}

#[test]
fn junit_does_not_count_the_time_of_subtests_twice() {
    let entries = junit_entries(&hostile_report());
    let actual: Vec<_> =
        entries.iter().map(|entry| (&*entry.name, entry.seconds, entry.outcome)).collect();
    let name = HOSTILE.replace('\x1b', "\u{fffd}");
    assert_eq!(
        actual,
        [("testScript", 1.0, TestOutcome::Failed), (&name, 1.0, TestOutcome::Failed)]
    );
}

#[test]
fn a_failed_shared_step_is_reported_once() {
    let cases = vec![
        case("a", TestOutcome::Skipped, Some("shared")),
        case("b", TestOutcome::Skipped, Some("shared")),
        case("c", TestOutcome::Skipped, Some("last of d")),
        case("d", TestOutcome::Failed, Some("last of d")),
    ];
    let report = TestReport { cases, ..TestReport::default() };
    let entries = junit_entries(&report);
    let failed = entries.iter().filter(|entry| entry.outcome == TestOutcome::Failed);
    assert_eq!(failed.map(|entry| &*entry.name).collect::<Vec<_>>(), ["d", "shared"]);

    let page = render_page(&report);
    assert_eq!(page.matches("shared broke").count(), 1, "{page}");
    assert!(page.contains(r#"href="./cases/d/index.html""#), "{page}");
}

#[test]
fn a_flaky_case_takes_the_junit_mark_from_the_script() {
    let flakiness = Flakiness::new(Some(1));
    let mut report = TestReport { passed: true, flakiness, ..TestReport::default() };
    let marks =
        |report: &TestReport| junit_export::render(&[report]).matches("<flakyFailure ").count();
    assert_eq!(marks(&report), 1);
    assert!(render_page(&report).contains("<p class=\"flaky\">Flaky: "));

    report.cases = vec![CaseResult { flakiness, ..case("a", TestOutcome::Passed, None) }];
    assert_eq!(marks(&report), 1);
    assert!(render_page(&report).contains("<span class=\"flaky\">"));
}

#[test]
fn a_long_script_shows_only_its_first_and_last_calls() {
    let mut report = hostile_report();
    report.calls = vec![report.calls[0].clone(); 2003];
    let page = render_page(&report);
    let has_row = |index: usize| page.contains(&format!("<tr id=\"step-{index}\""));
    assert_eq!([999, 1000, 1002, 1003].map(has_row), [true, false, false, true]);
    assert!(page.contains("report.json has 3 more steps."));
}

#[test]
fn combined_tests_get_safe_and_unique_directories() {
    let mut combined = CombinedReport::default();
    for name in ["../a b", "good", "good", "index.html", ".."] {
        combined.add(name, TestReport::default(), None, false);
    }
    let directories: Vec<_> = combined.tests.iter().map(|test| &*test.directory).collect();
    assert_eq!(directories, ["-a-b", "good", "good-2", "index.html-2", "-2"]);
}
