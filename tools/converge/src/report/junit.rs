//! A report as JUnit's XML: a test for each action, which fails with each finding about it.

use store_markup::escape;

use super::Report;

pub(super) fn write(report: &Report) -> String {
    let (name, mut cases, mut failures, mut skipped) = (escape(&report.name), String::new(), 0, 0);
    let mut add = |test: &str, inside: String| {
        cases += &format!(
            "    <testcase classname=\"{name}\" name=\"{}\">{inside}</testcase>\n",
            escape(test)
        );
    };
    for action in report.actions.iter().map(|it| &it.name) {
        let own = Vec::from_iter(report.all_findings().filter(|it| it.action == *action));
        if let Some(first) = own.first() {
            let all = Vec::from_iter(own.iter().map(|it| format!("{}\n{}", it.title(), it.body())));
            failures += 1;
            add(
                action,
                format!(
                    "<failure message=\"{}\">{}</failure>",
                    escape(&first.title()),
                    escape(&all.join("\n\n"))
                ),
            );
        } else if report.is_skipped(action) {
            skipped += 1;
            add(action, "<skipped message=\"not tested to the end\"/>".into());
        } else {
            add(action, report.flakiness.junit_element());
        }
    }
    if let Some(error) = &report.error {
        add("the run", format!("<error message=\"it has ended early\">{}</error>", escape(error)));
    }
    let errors = usize::from(report.error.is_some());
    let (tests, seconds) = (report.actions.len() + errors, report.seconds);
    let totals = format!(
        "tests=\"{tests}\" failures=\"{failures}\" errors=\"{errors}\" time=\"{seconds:.3}\""
    );
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {totals}>\n  \
         <testsuite name=\"{name}\" {totals} skipped=\"{skipped}\">\n{cases}  </testsuite>\n</testsuites>\n"
    )
}
