//! Tests that write the files of a `store converge` report for a script with two independent actions.

use super::*;
use crate::checks::PendingChecks;
use crate::runner::ActionResult;

/// Writes the report on a search with this `result`, and returns a function that reads the report's files.
fn write_report(names: [&str; 2], result: SearchResult) -> impl Fn(&str) -> String {
    let actions = names.map(|name| ScriptAction {
        name: name.into(),
        location: Some(format!("{name}.nix:1")),
        ..ScriptAction::default()
    });
    let order = DependencyOrder::new(&actions).unwrap();
    let plan = CheckPlan::new(&order, &PendingChecks::new(&order, &actions), false);
    let mut report = ConvergeReport::new(names[0], &actions, &order, &plan, false);
    report.set_result(result, RunCounts::default());
    let directory = tempfile::tempdir().unwrap();
    report.write(directory.path(), &plan).unwrap();
    move |name| fs::read_to_string(directory.path().join(name)).unwrap()
}

/// Returns a result in which the second action undoes the first.
fn preservation_fault(output: &str) -> SearchResult {
    let fault = ScriptFault {
        kind: FaultKind::Preservation,
        action: 0,
        culprit: Some(1),
        missing_dependencies: Vec::new(),
        sequence: vec![0, 1],
        result: ActionResult { output: output.into(), ..ActionResult::default() },
    };
    SearchResult { faults: vec![fault], ..SearchResult::default() }
}

#[test]
fn a_finding_has_the_json_keys_that_the_manual_shows() {
    let read = write_report(["fetch", "clean"], preservation_fault(""));
    let json: serde_json::Value = serde_json::from_str(&read("report.json")).unwrap();
    let expected = serde_json::json!({
        "confirmed": true, "kind": "preservation", "action": "fetch", "by": "clean", "changes": [],
        "omitted": 0, "order": ["fetch", "clean"], "needs": [], "status": 0, "output": "",
        "place": "fetch.nix:1",
    });
    assert_eq!(json["findings"][0], expected);
    assert_eq!(json["isPlan"], false);
    assert!(read("junit.xml").contains(r#"<failure message="preservation: clean undoes fetch">"#));
    assert_eq!(read("graph.dot").matches("->").count(), 4);
}

#[test]
fn no_action_has_passed_in_a_run_that_ended_early() {
    let complete = write_report(["hang", "other"], SearchResult::default());
    assert!(complete("index.html").contains("<td class=\"passed\">hang"));

    let error = Some(Error::failure("it did not end within 3 s"));
    let stopped =
        write_report(["hang", "other"], SearchResult { error, ..SearchResult::default() });
    assert!(stopped("index.html").contains("<td class=\"skipped\">hang"));
    assert!(stopped("junit.xml").contains(r#"tests="3" skipped="2" failures="0" errors="1""#));
}

#[test]
fn names_and_output_never_become_markup() {
    let hostile = "<i a=\"b\">&\x1b";
    let result = SearchResult {
        untested: vec![0],
        error: Some(Error::failure(hostile)),
        ..preservation_fault(hostile)
    };
    let read = write_report([hostile, "other"], result);
    for name in ["index.html", "graph.svg", "junit.xml"] {
        let text = read(name);
        assert!(text.contains('\u{fffd}'), "{name}: {text}");
        assert!(!text.contains("<i ") && !text.contains('\x1b'), "{name}: {text}");
        assert!(!text.contains("&#38;#"), "{name} was escaped twice: {text}");
    }
}
