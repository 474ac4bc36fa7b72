//! Renders the report of `store converge` as `index.html`. The markup is in `templates/report_page.html`.

use askama::Template;

use super::{ActionEntry, ConvergeReport};

/// A graph of more bytes than this is not embedded in the page, which then only links to it.
const MAX_EMBEDDED_GRAPH_SIZE: usize = 1 << 20;

/// Renders the page. `graph_svg` shows the orders in which the tested configuration script's actions
/// are run. An action is a shell command, a Puppet resource or an Ansible task.
pub(super) fn render(report: &ConvergeReport, graph_svg: &str) -> String {
    let page = ReportPage {
        report,
        verdict_class: if report.is_plan_only {
            "note"
        } else {
            store_markup::verdict(report.passed)
        },
        graph_svg: (graph_svg.len() <= MAX_EMBEDDED_GRAPH_SIZE).then_some(graph_svg),
    };
    store_markup::render_page(&report.name, &page)
}

#[derive(Template)]
#[template(path = "report_page.html")]
struct ReportPage<'a> {
    report: &'a ConvergeReport,
    verdict_class: &'static str,
    graph_svg: Option<&'a str>,
}

impl ReportPage<'_> {
    /// Returns the CSS class that colours an action's name.
    fn action_class(&self, action: &ActionEntry) -> &'static str {
        if self.report.all_findings().any(|finding| finding.action == action.name) {
            "failed"
        } else if self.report.is_incompletely_tested(&action.name) {
            "skipped"
        } else {
            "passed"
        }
    }
}
