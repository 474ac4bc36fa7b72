//! A report as JUnit XML and as a page. Every text goes through [`escape`].

use super::{Failure, Report, Step};

const STYLE: &str = "
:root { color-scheme: light dark; font-family: system-ui, sans-serif; }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; width: 100%; }
th, td { padding: .3rem .6rem; text-align: left; vertical-align: top; border-bottom: 1px solid #8884; }
.time { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
pre, code { white-space: pre-wrap; overflow-wrap: anywhere; }
pre { padding: .8rem; background: #8882; }
.passed { color: #2a8a3e; } .failed { color: #d33; }
";

pub(super) fn junit(report: &Report) -> String {
    let (name, seconds, failures) =
        (escape(&report.name), report.seconds, u8::from(!report.passed));
    let failure = report.failure.as_ref().map_or_else(String::new, |failure| {
        let summary = escape(failure.message.lines().next().unwrap_or(""));
        format!("<failure message=\"{summary}\">{}</failure>", escape(&explain(failure)))
    });
    let counts = format!("tests=\"1\" failures=\"{failures}\" time=\"{seconds:.3}\"");
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {counts}>\n  \
         <testsuite name=\"{name}\" {counts}>\n    \
         <testcase classname=\"{name}\" name=\"testScript\" time=\"{seconds:.3}\">{failure}</testcase>\n  \
         </testsuite>\n</testsuites>\n"
    )
}

/// `logs` are the paths of the files beside the page.
pub(super) fn html(report: &Report, logs: &[String]) -> String {
    let (name, verdict) = (escape(&report.name), verdict(report.passed));
    let (seconds, machines) = (report.seconds, escape(&report.machines.join(", ")));
    let accelerator = escape(&report.accelerator);
    let failure = report.failure.iter().map(|f| format!("<pre>{}</pre>\n", escape(&explain(f))));
    let failure: String = failure.collect();
    let steps: String = report.steps.iter().map(row).collect();
    let link = |log: &String| format!("<li><a href=\"./{0}\">{0}</a></li>\n", escape(log));
    let logs: String = logs.iter().map(link).collect();
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width\">\n\
         <title>{name}: {verdict}</title>\n<style>{STYLE}</style>\n\
         <h1>{name}: <span class=\"{verdict}\">{verdict}</span></h1>\n\
         <p>{seconds:.1} s on {machines} ({accelerator})</p>\n{failure}\
         <h2>Steps</h2>\n<table>\n<tr><th class=\"time\">At<th class=\"time\">Took\
         <th>Machine<th>Call<th></tr>\n{steps}</table>\n<h2>Logs</h2>\n<ul>\n{logs}</ul>\n</html>\n"
    )
}

fn row(step: &Step) -> String {
    let Step { start, seconds, .. } = step;
    let [machine, call, subject] =
        [&step.machine, &step.call, &step.subject].map(|text| escape(text));
    format!(
        "<tr><td class=\"time\">{start:.2} s<td class=\"time\">{seconds:.2} s<td>{machine}\
         <td class=\"{}\">{call}<td><code>{subject}</code></tr>\n",
        verdict(step.passed)
    )
}

fn verdict(passed: bool) -> &'static str {
    if passed { "passed" } else { "failed" }
}

fn explain(failure: &Failure) -> String {
    match (failure.line, &failure.text) {
        (Some(line), Some(text)) => {
            format!("{}\nat line {line} of the script: {text}", failure.message)
        }
        _ => failure.message.clone(),
    }
}

/// For text and attributes alike. XML cannot hold most control characters in any form.
fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '<' | '>' | '&' | '"' | '\'' => escaped += &format!("&#{};", u32::from(character)),
            '\n' | '\t' => escaped.push(character),
            '\0'..' ' | '\u{fffe}' | '\u{ffff}' => escaped.push(char::REPLACEMENT_CHARACTER),
            _ => escaped.push(character),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text() {
        let text = "<i a=\"b\">&\x1b";
        let report = Report {
            name: text.into(),
            passed: false,
            seconds: 1.0,
            accelerator: text.into(),
            failure: Some(Failure { message: text.into(), line: Some(1), text: Some(text.into()) }),
            machines: vec![text.into()],
            steps: vec![Step {
                machine: text.into(),
                call: text.into(),
                subject: text.into(),
                start: 0.0,
                seconds: 1.0,
                passed: false,
            }],
        };
        for page in [junit(&report), html(&report, &[text.into()])] {
            assert!(page.contains("&#60;i a=&#34;b&#34;&#62;&#38;\u{fffd}"), "{page}");
            assert!(!page.contains("<i ") && !page.contains('\x1b'), "{page}");
        }
    }
}
