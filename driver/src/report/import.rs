//! Reads the JUnit files that guests write.

use roxmltree::{Document, Node};
use store_markup::decode;

use super::{Case, Outcome};

const MESSAGE_LIMIT: usize = 16 << 10;
const SIZE_LIMIT: usize = 128 << 20;
const FAILURE_TAGS: [&str; 2] = ["failure", "error"];

impl Case {
    pub(crate) fn import(suite: &str, xml: &[u8]) -> Result<Vec<Self>, String> {
        if xml.len() > SIZE_LIMIT {
            return Err("it is larger than 128 MiB".into());
        }
        let text = decode(xml);
        let document = Document::parse(text.trim_start()).map_err(|cause| cause.to_string())?;
        let top = document.root_element().tag_name().name();
        if !["testsuites", "testsuite"].contains(&top) {
            return Err(format!("it starts with <{top}>, not with <testsuites> or <testsuite>"));
        }
        let mut cases = Vec::new();
        for node in document.descendants() {
            match node.tag_name().name() {
                "testcase" => cases.push(read(suite, node)),
                "testsuite" | "testsuites" => cases.extend(suite_failure(suite, node)),
                _ => {}
            }
        }
        Ok(cases)
    }
}

/// A failed case for a suite that has failed outside its tests, for example in its set-up. Tools
/// report that with an element directly in the suite, or only in the suite's counts.
fn suite_failure(suite: &str, node: Node<'_, '_>) -> Option<Case> {
    let mut case = read(suite, node);
    if case.outcome != Outcome::Failed {
        let is_explained = |inner| is_failure(inner) || counted_failures(inner).is_some();
        let counts = counted_failures(node)?;
        if node.descendants().skip(1).any(is_explained) {
            return None;
        }
        let stderr = node.children().find(|child| child.tag_name().name() == "system-err");
        let stderr = stderr.and_then(|stderr| stderr.text()).unwrap_or_default();
        let message = format!("the suite has {counts}, but lists no failed test\n{stderr}");
        case.outcome = Outcome::Failed;
        case.message = message.trim().chars().take(MESSAGE_LIMIT).collect();
    }
    if case.name.is_empty() {
        case.name = node.tag_name().name().to_owned();
    }
    // The suite's time is mostly that of its tests, which are imported too.
    Some(Case { seconds: 0.0, ..case })
}

fn is_failure(node: Node<'_, '_>) -> bool {
    FAILURE_TAGS.contains(&node.tag_name().name())
}

/// The attribute in which a suite counts errors or failures, such as `errors="2"`, unless all are zero.
fn counted_failures(node: Node<'_, '_>) -> Option<String> {
    if !["testsuite", "testsuites"].contains(&node.tag_name().name()) {
        return None;
    }
    ["errors", "failures"].into_iter().find_map(|name| {
        let count: u64 = node.attribute(name)?.trim().parse().ok()?;
        (count > 0).then(|| format!("{name}=\"{count}\""))
    })
}

fn read(suite: &str, case: Node<'_, '_>) -> Case {
    let child = |names: &[&str]| case.children().find(|it| names.contains(&it.tag_name().name()));
    let (outcome, why) = match (child(&FAILURE_TAGS), child(&["skipped"])) {
        (Some(failure), _) => (Outcome::Failed, Some(failure)),
        (None, Some(skipped)) => (Outcome::Skipped, Some(skipped)),
        // GoogleTest marks a disabled test only in this way.
        (None, None) if case.attribute("status") == Some("notrun") => (Outcome::Skipped, None),
        (None, None) => (Outcome::Passed, None),
    };
    let parts = why.into_iter().flat_map(|why| [why.attribute("message"), why.text()]).flatten();
    let message = parts.collect::<Vec<_>>().join("\n");
    let seconds = case.attribute("time").and_then(|time| time.replace(',', "").parse().ok());
    Case {
        suite: Some(suite.to_owned()),
        case: None,
        class: case.attribute("classname").map(str::to_owned),
        name: case.attribute("name").unwrap_or_default().to_owned(),
        seconds: seconds.filter(|seconds| (0.0..1e9).contains(seconds)).unwrap_or(0.0),
        outcome,
        message: message.trim().chars().take(MESSAGE_LIMIT).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `expected` has the name and the message of each failed case.
    #[track_caller]
    fn check(xml: &str, expected: &[(&str, &str)]) {
        let cases = Case::import("", xml.as_bytes()).unwrap();
        let failed = cases.iter().filter(|case| case.outcome == Outcome::Failed);
        assert_eq!(failed.map(|case| (&*case.name, &*case.message)).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_suite_can_fail_outside_its_tests() {
        check(
            "<testsuite name='db'><testcase name='a'/><error message='no server'/></testsuite>",
            &[("db", "no server")],
        );
        check("<testsuites><failure>crashed</failure></testsuites>", &[("testsuites", "crashed")]);
        check(
            "<testsuites errors='1'><testsuite name='db' errors='1'><testcase name='a'/>\
             <system-err>killed</system-err></testsuite></testsuites>",
            &[("db", "the suite has errors=\"1\", but lists no failed test\nkilled")],
        );
    }

    #[test]
    fn the_counts_add_nothing_to_the_failures_that_are_listed() {
        check("<testsuite errors='0' failures=''><testcase name='a'/></testsuite>", &[]);
        check(
            "<testsuites failures='1'><testsuite failures='1'>\
             <testcase name='a'><failure>wrong</failure></testcase></testsuite></testsuites>",
            &[("a", "wrong")],
        );
    }

    #[test]
    fn a_test_that_was_not_run_has_not_passed() {
        let cases =
            Case::import("", b"<testsuite><testcase status='notrun'/></testsuite>").unwrap();
        assert_eq!(cases[0].outcome, Outcome::Skipped);
    }
}
