//! A report as a page.

use store_markup::{document, escape, verdict};

use super::Report;

/// A larger picture is only linked to.
const PICTURE_LIMIT: usize = 1 << 20;

pub(super) fn write(report: &Report, picture: &str) -> String {
    let class = if report.is_plan { "note" } else { verdict(report.passed) };
    let mut body = format!(
        "<h1>{}: <span class=\"{class}\">{}</span></h1>\n",
        escape(&report.name),
        escape(&report.verdict())
    );
    let super::Counts { runs, replays, assertions, starts } = report.counts;
    if !report.is_plan {
        body += &format!(
            "<p class=\"note\">{:.1} s; runs: {runs}, replays: {replays}, assertions: {assertions}, starts: {starts}</p>\n",
            report.seconds
        );
    }
    body += &report.flakiness.html_paragraph();
    body.extend(
        report.error.iter().map(|it| format!("<pre class=\"failure\">{}</pre>\n", escape(it))),
    );
    for finding in report.all_findings() {
        body += &format!(
            "<h2>{}</h2>\n<pre class=\"failure\">{}</pre>\n",
            escape(&finding.title()),
            escape(&finding.body())
        );
        if finding.status == 0 && !finding.output.trim().is_empty() {
            body += &format!(
                "<details><summary>What it printed</summary><pre>{}</pre></details>\n",
                escape(&finding.output)
            );
        }
    }
    body.extend(report.note().iter().map(|it| format!("<p>{}</p>\n", escape(it))));
    body += "<h2>Actions</h2>\n<table>\n<tr><th>Action<th>After<th>Written at\n";
    for action in &report.actions {
        let class = match report.all_findings().any(|it| it.action == action.name) {
            true => "failed",
            false if report.is_skipped(&action.name) => "skipped",
            false => "passed",
        };
        let [name, after, place] =
            [&action.name, &action.after.join(", "), action.place.as_deref().unwrap_or_default()]
                .map(escape);
        body += &format!("<tr><td class=\"{class}\">{name}<td>{after}<td>{place}\n");
    }
    body += "</table>\n<h2>The plan</h2>\n<p class=\"note\">Each dot is a state, and each edge runs an action. \
             Point at an edge for what is asserted after it. Also as <a href=\"graph.svg\">SVG</a> and <a href=\"graph.dot\">DOT</a>.</p>\n";
    if picture.len() <= PICTURE_LIMIT {
        body += &format!("<div class=\"drawing\">{picture}</div>\n");
    }
    body += &format!(
        "<details><summary>The cases</summary><pre>{}</pre></details>\n",
        escape(&report.case_list())
    );
    document(&report.name, &body)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::order::Order;
    use crate::plan::Plan;
    use crate::script::Action;

    #[test]
    fn no_action_has_passed_in_a_run_that_has_ended_early() {
        let actions = [Action { name: "hang".into(), ..Action::default() }];
        let (order, plan) = (Order::new(&actions).unwrap(), Plan { cases: Vec::new() });
        let mut report = Report::new("it", &actions, &order, &plan, false);
        assert!(write(&report, "").contains("<td class=\"passed\">hang"));
        report.error = Some("it did not end within 3 s".into());
        assert!(write(&report, "").contains("<td class=\"skipped\">hang"));
    }
}
