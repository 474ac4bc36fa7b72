//! Reads a JUnit file that a test tool wrote inside a machine, when the test script calls
//! `import_junit`.
//!
//! JUnit XML has no single specification, so this reader accepts the variations of common tools. It
//! takes care to notice every way in which a file can report a failure.

use roxmltree::{Document, Node};
use store_markup::decode_xml;

use super::{SubtestResult, TestOutcome};

/// A longer message is cut to this many characters.
const MAX_MESSAGE_LENGTH: usize = 16 << 10;
const MAX_FILE_SIZE: usize = 128 << 20;
const SUITE_TAGS: [&str; 2] = ["testsuites", "testsuite"];
const FAILURE_TAGS: [&str; 2] = ["failure", "error"];

impl SubtestResult {
    /// Returns the tests in a JUnit file. `origin` names the machine and the file, for the report.
    ///
    /// An error is a clause that says what is wrong with the file.
    pub(crate) fn import(origin: &str, xml: &[u8]) -> Result<Vec<Self>, String> {
        if xml.len() > MAX_FILE_SIZE {
            return Err("it is larger than 128 MiB".into());
        }
        let text = decode_xml(xml);
        let document = Document::parse(text.trim_start()).map_err(|cause| cause.to_string())?;
        let root_tag = document.root_element().tag_name().name();
        if !SUITE_TAGS.contains(&root_tag) {
            return Err(format!(
                "it starts with <{root_tag}>, not with <testsuites> or <testsuite>"
            ));
        }
        let mut results = Vec::new();
        for node in document.descendants() {
            if has_tag(node, &["testcase"]) {
                results.push(read_result(origin, node));
            } else if has_tag(node, &SUITE_TAGS) {
                results.extend(read_suite_failure(origin, node));
            }
        }
        Ok(results)
    }
}

/// Reads the name, duration and outcome of a `<testcase>` or of a suite.
fn read_result(origin: &str, element: Node<'_, '_>) -> SubtestResult {
    let failure = find_child(element, &FAILURE_TAGS);
    let skipped = find_child(element, &["skipped"]);
    // GoogleTest marks a disabled test only with this attribute.
    let is_disabled = element.attribute("status") == Some("notrun");
    let outcome = if failure.is_some() {
        TestOutcome::Failed
    } else if skipped.is_some() || is_disabled {
        TestOutcome::Skipped
    } else {
        TestOutcome::Passed
    };

    let mut message_parts = Vec::new();
    if let Some(reason) = failure.or(skipped) {
        message_parts.extend(reason.attribute("message"));
        message_parts.extend(reason.text());
    }
    // Some tools write a comma between thousands.
    let seconds = element.attribute("time").and_then(|time| time.replace(',', "").parse().ok());
    SubtestResult {
        suite: Some(origin.to_owned()),
        case: None,
        class: element.attribute("classname").map(str::to_owned),
        name: element.attribute("name").unwrap_or_default().to_owned(),
        seconds: seconds.filter(|seconds| (0.0..1e9).contains(seconds)).unwrap_or(0.0),
        outcome,
        message: truncate(&message_parts.join("\n")),
    }
}

/// Returns a failed result if the suite failed outside its tests, for example in its set-up.
///
/// Tools report such a failure with an element directly in the suite, or only in the suite's counts.
fn read_suite_failure(origin: &str, suite: Node<'_, '_>) -> Option<SubtestResult> {
    let mut result = read_result(origin, suite);
    if result.outcome != TestOutcome::Failed {
        let count = nonzero_failure_count(suite)?;
        let explains_count =
            |node| has_tag(node, &FAILURE_TAGS) || nonzero_failure_count(node).is_some();
        if suite.descendants().skip(1).any(explains_count) {
            return None;
        }
        let stderr = find_child(suite, &["system-err"]).and_then(|stderr| stderr.text());
        let stderr = stderr.unwrap_or_default();
        result.outcome = TestOutcome::Failed;
        result.message =
            truncate(&format!("the suite has {count}, but lists no failed test\n{stderr}"));
    }
    if result.name.is_empty() {
        result.name = suite.tag_name().name().to_owned();
    }
    // The suite's duration mostly consists of its tests, which are imported too.
    result.seconds = 0.0;
    Some(result)
}

/// If `node` is a suite that counts errors or failures, returns that attribute, such as `errors="2"`.
fn nonzero_failure_count(node: Node<'_, '_>) -> Option<String> {
    if !has_tag(node, &SUITE_TAGS) {
        return None;
    }
    for name in ["errors", "failures"] {
        if let Some(value) = node.attribute(name)
            && let Ok(count @ 1..) = value.trim().parse::<u64>()
        {
            return Some(format!("{name}=\"{count}\""));
        }
    }
    None
}

fn has_tag(node: Node<'_, '_>, tags: &[&str]) -> bool {
    tags.contains(&node.tag_name().name())
}

fn find_child<'a, 'input>(parent: Node<'a, 'input>, tags: &[&str]) -> Option<Node<'a, 'input>> {
    parent.children().find(|child| has_tag(*child, tags))
}

fn truncate(message: &str) -> String {
    message.trim().chars().take(MAX_MESSAGE_LENGTH).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `expected` lists the name and the message of each failed test.
    #[track_caller]
    fn check_failures(xml: &str, expected: &[(&str, &str)]) {
        let results = SubtestResult::import("", xml.as_bytes()).unwrap();
        let failed = results.iter().filter(|result| result.outcome == TestOutcome::Failed);
        let actual: Vec<_> = failed.map(|result| (&*result.name, &*result.message)).collect();
        assert_eq!(actual, expected);
    }

    #[test]
    fn a_suite_can_fail_outside_its_tests() {
        check_failures(
            "<testsuite name='db'><testcase name='a'/><error message='no server'/></testsuite>",
            &[("db", "no server")],
        );
        check_failures(
            "<testsuites><failure>crashed</failure></testsuites>",
            &[("testsuites", "crashed")],
        );
        check_failures(
            "<testsuites errors='1'><testsuite name='db' errors='1'><testcase name='a'/>\
             <system-err>killed</system-err></testsuite></testsuites>",
            &[("db", "the suite has errors=\"1\", but lists no failed test\nkilled")],
        );
    }

    #[test]
    fn a_failure_that_is_both_listed_and_counted_is_imported_once() {
        check_failures("<testsuite errors='0' failures=''><testcase name='a'/></testsuite>", &[]);
        check_failures(
            "<testsuites failures='1'><testsuite failures='1'>\
             <testcase name='a'><failure>wrong</failure></testcase></testsuite></testsuites>",
            &[("a", "wrong")],
        );
    }

    #[test]
    fn a_disabled_googletest_test_is_skipped() {
        let xml = b"<testsuite><testcase status='notrun'/></testsuite>";
        assert_eq!(SubtestResult::import("", xml).unwrap()[0].outcome, TestOutcome::Skipped);
    }

    #[test]
    fn latin_1_control_characters_and_odd_durations_are_accepted() {
        let xml = b"<?xml version='1.0'?>\r\n<testsuite><testcase name='\xe9' time='1,000.5'/>\
            <testcase time='NaN'><skipped/></testcase><testcase><error>\x1b</error></testcase></testsuite>";
        let results = SubtestResult::import("", xml).unwrap();
        let actual: Vec<_> =
            results.iter().map(|result| (&*result.name, result.seconds, result.outcome)).collect();
        let expected = [
            ("é", 1000.5, TestOutcome::Passed),
            ("", 0.0, TestOutcome::Skipped),
            ("", 0.0, TestOutcome::Failed),
        ];
        assert_eq!(actual, expected);
    }

    #[test]
    fn other_documents_and_entity_definitions_are_refused() {
        let documents = [
            ("<html/>", "<html>"),
            ("<!DOCTYPE a [<!ENTITY b 'c'>]><testsuite/>", "DTD"),
            ("", "root"),
        ];
        for (xml, expected) in documents {
            let error = SubtestResult::import("", xml.as_bytes()).err().unwrap();
            assert!(error.contains(expected), "{error}");
        }
    }
}
