//! The page of one source file: each line with its count, and with who has reached it.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;

use store_markup::{document, escape};
use store_watch::demangle;

use super::index::table;
use crate::merge::{Merged, Scope};
use crate::model::Source;
use crate::summary::Figures;
use crate::unit::Point;

/// Longer lists of names stand once, at the end of the page.
const LIST_LIMIT: usize = 40;

#[derive(Default)]
struct Line {
    point: Option<usize>,
    branches: Vec<(u64, bool)>,
}

/// The cells that say who has reached a line.
#[derive(Default)]
struct Lists {
    cells: HashMap<(&'static str, Vec<usize>), String>,
    long: String,
}

/// From the report's folder.
pub(super) fn path(source: &Source) -> String {
    format!("files/{}.html", source.name)
}

pub(super) fn page(merged: &Merged<'_>, source: &Source, figures: &Figures) -> String {
    let (mut lines, mut functions) = (BTreeMap::<u32, Line>::new(), String::new());
    for at in source.points.clone() {
        let hits = merged.total[at];
        match &merged.model.points[at] {
            Point::Line(line) => lines.entry(*line).or_default().point = Some(at),
            Point::Branch { line, is_exception, .. } => {
                lines.entry(*line).or_default().branches.push((hits, *is_exception));
            }
            Point::Function { line, name, .. } => {
                let (class, name) =
                    (if hits > 0 { "hit" } else { "missed" }, escape(&demangle(name)));
                let _ = writeln!(
                    functions,
                    "<tr class=\"{class}\"><td><a href=\"#{line}\"><code>{name}</code></a><td class=\"number\">{hits}</tr>"
                );
            }
        }
    }
    let own = |scopes: &[Scope]| {
        let all = scopes
            .iter()
            .map(|it| Figures::of(&it.name, merged.model, source.points.clone(), &it.reached));
        Vec::from_iter(all.filter(|it| it.lines.hit > 0))
    };
    let mut body = format!(
        "<p><a href=\"{}index.html\">Coverage</a></p>\n<h1>{}</h1>\n{}",
        "../".repeat(source.name.split('/').count()),
        escape(&source.name),
        table(
            "Reached by",
            own(&merged.machines)
                .iter()
                .chain([&Figures { name: "total".into(), ..figures.clone() }])
                .map(|it| (it, None))
        ),
    );
    if merged.cases.len() > 1 {
        let cases = table("Case", own(&merged.cases).iter().map(|it| (it, None)));
        let _ = writeln!(body, "<details><summary>Cases</summary>\n{cases}</details>");
    }
    let _ = writeln!(
        body,
        "<details><summary>Functions</summary><table>\n{functions}</table></details>"
    );
    if source.text.is_none() {
        body += "<p class=\"note\">The compiler named this file, but it was not among the sources.</p>\n";
    }
    body += &listing(merged, source, &lines);
    document(&source.name, &body)
}

fn listing(merged: &Merged<'_>, source: &Source, lines: &BTreeMap<u32, Line>) -> String {
    let mut text = String::from(
        "<table class=\"source\">\n<tr><th>Line<th>Count<th>Branches<th><th>Machines<th>Cases</tr>\n",
    );
    let code = String::from_utf8_lossy(source.text.as_deref().unwrap_or_default());
    let mut rows = Vec::from_iter((1..).zip(code.trim_start_matches('\u{feff}').lines()));
    // A `#line` may put code beyond the end of a file, or in a file that is missing.
    rows.extend(lines.range(rows.len() as u32 + 1..).map(|(number, _)| (*number, "")));
    let mut lists = Lists::default();
    for (number, code) in rows {
        let (code, line) = (escape(&code.replace('\x0c', "")), lines.get(&number));
        let Some((point, branches)) = line.and_then(|it| Some((it.point?, &it.branches))) else {
            let _ =
                writeln!(text, "<tr id=\"{number}\"><td>{number}<td><td><td>{code}<td><td></tr>");
            continue;
        };
        let (hits, taken) = (merged.total[point], branches.iter().filter(|it| it.0 > 0).count());
        let class = match hits {
            0 => "missed",
            _ if taken < branches.len() => "partial",
            _ => "hit",
        };
        let _ = write!(text, "<tr id=\"{number}\" class=\"{class}\"><td>{number}<td>{hits}");
        let counts = branches.iter().map(|(hits, is_exception)| {
            format!("{hits}{}", if *is_exception { " (exception)" } else { "" })
        });
        let _ = match Vec::from_iter(counts).join(", ") {
            none if none.is_empty() => write!(text, "<td>"),
            counts => write!(text, "<td title=\"taken {counts}\">{taken}/{}", branches.len()),
        };
        let _ = write!(text, "<td>{code}<td>{}", lists.cell("machines", &merged.machines, point));
        let _ = writeln!(text, "<td>{}</tr>", lists.cell("cases", &merged.cases, point));
    }
    text + "</table>\n" + &lists.long
}

impl Lists {
    fn cell(&mut self, kind: &'static str, scopes: &[Scope], point: usize) -> &str {
        let reaching =
            Vec::from_iter((0..scopes.len()).filter(|at| scopes[*at].reached.has(point)));
        let id = self.cells.len();
        self.cells.entry((kind, reaching)).or_insert_with_key(|(_, reaching)| {
            let names = Vec::from_iter(reaching.iter().map(|at| &*scopes[*at].name)).join(", ");
            if names.len() <= LIST_LIMIT {
                return escape(&names);
            }
            let label = format!("{} of {} {kind}", reaching.len(), scopes.len());
            let _ = writeln!(self.long, "<p id=\"list-{id}\">{label}: {}</p>", escape(&names));
            format!("<a href=\"#list-{id}\">{label}</a>")
        })
    }
}
