//! Reads the JUnit files that guests write.

use roxmltree::{Document, Node};
use store_markup::decode;

use super::{Case, Outcome};

const MESSAGE_LIMIT: usize = 16 << 10;
const SIZE_LIMIT: usize = 128 << 20;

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
        let cases = document.descendants().filter(|node| node.tag_name().name() == "testcase");
        Ok(cases.map(|case| read(suite, case)).collect())
    }
}

fn read(suite: &str, case: Node<'_, '_>) -> Case {
    let child = |names: &[&str]| case.children().find(|it| names.contains(&it.tag_name().name()));
    let (outcome, why) = match (child(&["failure", "error"]), child(&["skipped"])) {
        (Some(failure), _) => (Outcome::Failed, Some(failure)),
        (None, Some(skipped)) => (Outcome::Skipped, Some(skipped)),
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
