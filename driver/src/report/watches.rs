//! What was watched, in a report.

use serde::{Deserialize, Serialize};
use store_markup::escape;

use super::Report;
use super::page::wrap;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Watched {
    /// `None` for `testScript`, and in a case's own report.
    pub case: Option<String>,
    pub machine: String,
    pub binary: String,
    pub place: String,
    pub count: u64,
    pub lost: u64,
    /// Those whose processes have passed the place.
    pub programs: Vec<String>,
}

/// One event, on the timeline.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Mark {
    pub machine: String,
    pub place: String,
    /// Seconds into the test.
    pub time: f64,
    pub pid: u32,
    /// What it has captured, as text.
    pub values: String,
    pub held: bool,
}

/// The titles and the contents of the timeline's lanes for one machine's events.
pub(super) fn lanes(report: &Report, machine: &str, total: f64) -> Vec<(String, String)> {
    let mut lanes: Vec<(String, String)> = Vec::new();
    for (at, mark) in report.events.iter().enumerate().filter(|(_, it)| it.machine == machine) {
        let title = format!("<span class=\"note\">↳ {}</span>", escape(&mark.place));
        let (left, text) = ((100.0 * mark.time / total).min(100.0), escape(&mark.values));
        let kind = if mark.held { "event held" } else { "event" };
        let tick = format!(
            "<a href=\"#event-{at}\" class=\"{kind}\" title=\"process {} {text}\" style=\"left:{left:.2}%\"></a>",
            mark.pid
        );
        match lanes.iter_mut().find(|(known, _)| *known == title) {
            Some((_, ticks)) => *ticks += &tick,
            None => lanes.push((title, tick)),
        }
    }
    lanes
}

pub(super) fn table(report: &Report) -> String {
    let rows = report.watches.iter().map(
        |Watched { case, machine, binary, place, count, lost, programs }| {
            let case =
                case.iter().map(|it| format!(" <span class=\"note\">in {}</span>", escape(it)));
            let others = programs.iter().filter(|it| *it != binary).map(|it| escape(it));
            let others = wrap(
                "<br><span class=\"note\">in ",
                others.collect::<Vec<_>>().join(", "),
                "</span>",
            );
            let [machine, binary, place] = [machine, binary, place].map(|it| escape(it));
            format!(
                "<tr><td>{machine}{}<td><code>{place}</code><td><code>{binary}</code>{others}\
             <td class=\"number\">{count}<td class=\"number{}\">{lost}</tr>\n",
                case.collect::<String>(),
                if *lost > 0 { " failed" } else { "" },
            )
        },
    );
    let head = "<table>\n<tr><th>Machine<th>Place<th>Binary<th class=\"number\">Hits<th class=\"number\">Lost</tr>\n";
    wrap(head, rows.collect(), "</table>\n") + &events(report)
}

fn events(report: &Report) -> String {
    let rows = report.events.iter().enumerate().map(|(at, mark)| {
        let [machine, place, values] = [&mark.machine, &mark.place, &mark.values].map(|it| escape(it));
        format!(
            "<tr id=\"event-{at}\"><td class=\"number\">{:.3} s<td>{machine}<td><code>{place}</code>\
             <td>process {}{}<td><code>{values}</code></tr>\n",
            mark.time,
            mark.pid,
            if mark.held { ", held" } else { "" },
        )
    });
    wrap("<details><summary>Events</summary><table>\n", rows.collect(), "</table></details>\n")
}
