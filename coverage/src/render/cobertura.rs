//! Cobertura's XML, which CI services read.

use std::collections::BTreeMap;
use std::fmt::Write;

use store_markup::escape;
use store_watch::demangle;

use crate::merge::Merged;
use crate::model::Source;
use crate::summary::{Count, Figures, Summary};
use crate::unit::Point;

/// `files` has the figures of each source.
pub(super) fn document(merged: &Merged<'_>, summary: &Summary, files: &[Figures]) -> String {
    let Figures { lines, branches, .. } = summary.total;
    let mut text = format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<coverage {} lines-covered=\"{}\" lines-valid=\"{}\" \
         branches-covered=\"{}\" branches-valid=\"{}\" version=\"store\" timestamp=\"0\">\n\
         <sources><source>.</source></sources>\n<packages>\n",
        rates(&summary.total),
        lines.hit,
        lines.found,
        branches.hit,
        branches.found,
    );
    for (at, package) in summary.packages.iter().enumerate() {
        let _ = writeln!(
            text,
            "<package name=\"{}\" {}><classes>",
            escape(&package.name),
            rates(package)
        );
        for (source, figures) in
            merged.model.sources.iter().zip(files).filter(|it| it.0.packages[0] == at)
        {
            class(&mut text, merged, source, figures);
        }
        text += "</classes></package>\n";
    }
    text + "</packages>\n</coverage>\n"
}

fn class(text: &mut String, merged: &Merged<'_>, source: &Source, figures: &Figures) {
    let name = escape(&source.name);
    let _ =
        writeln!(text, "<class name=\"{name}\" filename=\"{name}\" {}><methods>", rates(figures));
    let mut lines: BTreeMap<u32, (u64, Count)> = BTreeMap::new();
    for at in source.points.clone() {
        let hits = merged.total[at];
        match &merged.model.points[at] {
            Point::Line(line) => lines.entry(*line).or_default().0 = hits,
            Point::Branch { line, .. } => {
                let branches = &mut lines.entry(*line).or_default().1;
                *branches =
                    Count { hit: branches.hit + usize::from(hits > 0), found: branches.found + 1 };
            }
            Point::Function { line, name, .. } => {
                let (name, rate) = (escape(&demangle(name)), hits.min(1));
                let _ = writeln!(
                    text,
                    "<method name=\"{name}\" signature=\"\" line-rate=\"{rate}\" branch-rate=\"{rate}\" \
                     complexity=\"0\"><lines><line number=\"{line}\" hits=\"{hits}\"/></lines></method>"
                );
            }
        }
    }
    *text += "</methods><lines>\n";
    for (line, (hits, Count { hit, found })) in lines {
        let _ = write!(text, "<line number=\"{line}\" hits=\"{hits}\" branch=\"{}\"", found > 0);
        if let Some(percent) = (100 * hit).checked_div(found) {
            let _ = write!(text, " condition-coverage=\"{percent}% ({hit}/{found})\"");
        }
        *text += "/>\n";
    }
    *text += "</lines></class>\n";
}

fn rates(figures: &Figures) -> String {
    let [lines, branches] = [figures.lines, figures.branches].map(|it| it.percent() / 100.0);
    format!("line-rate=\"{lines:.4}\" branch-rate=\"{branches:.4}\" complexity=\"0\"")
}
