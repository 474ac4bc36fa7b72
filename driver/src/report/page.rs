//! A report as one page that needs no other file.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use store_markup::{document, escape, href, verdict};

use super::{Case, Report, Step, cases, drawing, watches};
use crate::logs::brief;
use crate::timeline::SUBTEST;

/// The page has the first and the last of the steps, so many of each.
const STEPS_SHOWN: usize = 1000;
/// Of the end of one log, and of all logs together.
const LOG_LIMIT: u64 = 256 << 10;
const LOGS_LIMIT: u64 = 8 << 20;
const PICTURES_LIMIT: u64 = 32 << 20;
const FILES_SHOWN: usize = 1000;

/// `folder` holds the report's files.
pub(super) fn write(report: &Report, folder: &Path) -> String {
    let verdict = if report.interactive { "interactive" } else { verdict(report.passed) };
    let name = escape(&report.name);
    let hardware = match &*report.accelerator {
        "kvm" => "with KVM",
        crate::backends::NO_ACCELERATOR => "with no guest",
        _ => "emulated",
    };
    let plural = if report.machines.len() == 1 { "" } else { "s" };
    let mut body = format!("<h1>{name}: <span class=\"{verdict}\">{verdict}</span></h1>\n");
    // The accelerator is unknown if the test ended before it had a network.
    if !report.accelerator.is_empty() {
        body += &format!(
            "<p class=\"note\">{:.1} s on {} machine{plural}, {hardware}</p>\n",
            report.seconds,
            report.machines.len(),
        );
    }
    body += &report.flakiness.html_paragraph();
    body.extend(
        report
            .own_failure()
            .map(|it| format!("<pre class=\"failure\">{}</pre>\n", escape(&it.explain()))),
    );
    let resumed = report.resumed.iter().map(|step| format!("resumed after {step}"));
    let notes = resumed.chain(report.runs.map(|runs| runs.to_string()));
    body.extend(notes.map(|note| format!("<p class=\"note\">{}</p>\n", escape(&note))));
    let count = report.steps.len();
    let is_shown = |(at, _): &(usize, _)| *at < STEPS_SHOWN || at + STEPS_SHOWN >= count;
    let steps: Vec<_> = report.steps.iter().enumerate().filter(is_shown).collect();
    let sections = [
        ("Cases", cases::table(report)),
        ("Coverage", report.coverage.iter().map(coverage).collect()),
        ("Network", drawing::network(report)),
        ("Timeline", timeline(report, &steps)),
        ("Watches", watches::table(report)),
        ("Tests", tests(&report.tests)),
        ("Screenshots", pictures(report, folder)),
        ("Steps", table(&steps, count)),
        ("Logs", logs(report, folder)),
        ("Files", files(report)),
    ];
    for (title, section) in sections.iter().filter(|(_, section)| !section.is_empty()) {
        body += &format!("<h2>{title}</h2>\n{section}");
    }
    document(&format!("{}: {verdict}", report.name), &body)
}

fn timeline(report: &Report, steps: &[(usize, &Step)]) -> String {
    let total = report.time_of_script().max(0.001);
    let lane = |title: &str, is_in: &dyn Fn(&Step) -> bool| {
        let bars = steps.iter().filter(|(_, step)| is_in(step)).map(|(at, step)| {
            let kind = match step.call.as_str() {
                _ if !step.passed => "failed",
                "start" => "start",
                call if call.starts_with("wait_") => "wait",
                _ => "",
            };
            let call = if step.call == SUBTEST { "" } else { &step.call };
            let text = escape(format!("{call} {}", brief(&step.subject)).trim());
            let [left, width] = [step.start, step.seconds].map(|seconds| 100.0 * seconds / total);
            let label = if width < 4.0 { "" } else { &text };
            format!(
                "<a href=\"#step-{at}\" class=\"{kind}\" title=\"{text} ({:.2} s)\" \
                 style=\"left:{left:.2}%;width:{width:.2}%\">{label}</a>",
                step.seconds
            )
        });
        (escape(title), bars.collect::<String>())
    };
    let own = [
        lane("Subtests", &|step| step.call == SUBTEST),
        lane("Script", &|step| step.machine.is_empty() && step.call != SUBTEST),
    ];
    let machines = report.machines.iter().flat_map(|name| {
        [lane(name, &|step| step.machine == *name)]
            .into_iter()
            .chain(watches::lanes(report, name, total))
    });
    let lanes = own.into_iter().filter(|(_, bars)| !bars.is_empty()).chain(machines);
    let lanes: String = lanes
        .map(|(title, bars)| format!("<div>{title}</div><div class=\"lane\">{bars}</div>\n"))
        .collect();
    let marks: String =
        (0..=4).map(|it| format!("<span>{:.1} s</span>", total * f64::from(it) / 4.0)).collect();
    match steps.is_empty() {
        true => String::new(),
        false => format!(
            "<div class=\"timeline\">\n{lanes}<div></div><div class=\"axis note\">{marks}</div></div>\n"
        ),
    }
}

fn tests(cases: &[Case]) -> String {
    let rows = cases.iter().map(|Case { suite, case, class, name, seconds, outcome, message }| {
        let outcome = format!("{outcome:?}").to_lowercase();
        let name = escape(&case.iter().chain(class).chain([name]).cloned().collect::<Vec<_>>().join("."));
        let message = if message.is_empty() { String::new() } else { format!("<pre>{}</pre>", escape(message)) };
        let suite = escape(suite.as_deref().unwrap_or_default());
        format!("<tr><td class=\"{outcome}\">{outcome}<td>{name}{message}<td>{suite}<td class=\"number\">{seconds:.2} s</tr>\n")
    });
    wrap("<table>\n", rows.collect(), "</table>\n")
}

fn table(steps: &[(usize, &Step)], count: usize) -> String {
    let rows = steps.iter().map(|(at, step)| {
        let Step { start, seconds, line, .. } = step;
        let [machine, call, subject] =
            [&step.machine, &step.call, &step.subject].map(|it| escape(it));
        let (line, verdict) =
            (line.map_or(String::new(), |it| it.to_string()), verdict(step.passed));
        let class = if step.call == SUBTEST { SUBTEST } else { "" };
        format!(
            "<tr id=\"step-{at}\" class=\"{class}\"><td class=\"number\">{start:.2} s\
             <td class=\"number\">{seconds:.2} s<td class=\"number\">{line}<td>{machine}\
             <td class=\"{verdict}\">{call}<td><code>{subject}</code></tr>\n"
        )
    });
    let head = "<table>\n<tr><th class=\"number\">At<th class=\"number\">Took<th class=\"number\">Line\
                <th>Machine<th>Call<th></tr>\n";
    wrap(head, rows.collect(), "</table>\n") + &more(count - steps.len(), "steps")
}

fn pictures(report: &Report, folder: &Path) -> String {
    let mut room = PICTURES_LIMIT;
    let figures = report.files.iter().filter(|file| file.ends_with(".png")).filter_map(|file| {
        let (bytes, _) = end_of(&folder.join(file), room).filter(|(_, is_whole)| *is_whole)?;
        room -= bytes.len() as u64;
        let (name, data) = (escape(file), BASE64_STANDARD.encode(bytes));
        Some(format!(
            "<figure><img alt=\"{name}\" src=\"data:image/png;base64,{data}\"><figcaption>{name}</figcaption></figure>\n"
        ))
    });
    wrap("<div class=\"pictures\">\n", figures.collect(), "</div>\n")
}

fn logs(report: &Report, folder: &Path) -> String {
    let is_log = |file: &&String| {
        *file == "script.log" || file.starts_with("machines/") && file.ends_with(".log")
    };
    let logs: Vec<_> = report.files.iter().filter(is_log).collect();
    let limit = LOG_LIMIT.min(LOGS_LIMIT / logs.len().max(1) as u64);
    let sections = logs.into_iter().filter_map(|file| {
        let (bytes, is_whole) = end_of(&folder.join(file), limit).filter(|it| !it.0.is_empty())?;
        let note = if is_whole { "" } else { " <span class=\"note\">(its end)</span>" };
        let (name, text) = (escape(file), escape(&String::from_utf8_lossy(&bytes)));
        Some(format!("<details><summary>{name}{note}</summary><pre>{text}</pre></details>\n"))
    });
    sections.collect()
}

fn files(report: &Report) -> String {
    let link =
        |file: &String| format!("<li><a href=\"{}\">{}</a></li>\n", href(file), escape(file));
    let links = report.files.iter().take(FILES_SHOWN).map(link);
    wrap("<ul>\n", links.collect(), "</ul>\n")
        + &more(report.files.len().saturating_sub(FILES_SHOWN), "files")
}

pub(super) fn wrap(before: &str, inside: String, after: &str) -> String {
    if inside.is_empty() { inside } else { [before, &inside, after].concat() }
}

fn more(count: usize, what: &str) -> String {
    if count == 0 {
        String::new()
    } else {
        format!("<p class=\"note\">report.json has {count} more {what}.</p>\n")
    }
}

/// At most so many bytes, and whether those are the whole file.
fn end_of(path: &Path, limit: u64) -> Option<(Vec<u8>, bool)> {
    let (mut file, mut bytes) = (File::open(path).ok()?, Vec::new());
    let start = file.metadata().ok()?.len().saturating_sub(limit);
    file.seek(SeekFrom::Start(start)).and_then(|_| file.read_to_end(&mut bytes)).ok()?;
    Some((bytes, start == 0))
}

/// A paragraph that leads to the report.
pub(super) fn coverage(summary: &store_coverage::Summary) -> String {
    let store_coverage::Figures { lines, functions, branches, .. } = summary.total;
    format!(
        "<p><a href=\"{}/{}\">Lines {lines}, functions {functions}, branches {branches}</a></p>\n",
        store_coverage::FOLDER,
        super::PAGE
    )
}
