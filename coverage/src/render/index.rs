//! The first page of a report.

use std::fmt::Write;

use store_markup::{document, escape, href};

use super::{plot, source};
use crate::merge::{Merged, Scope};
use crate::summary::{Figures, Summary};

/// `files` has the figures of each source.
pub(super) fn page(merged: &Merged<'_>, summary: &Summary, files: &[Figures]) -> String {
    let mut body = String::from(
        "<h1>Coverage</h1>\n<p class=\"note\">Also as <a href=\"lcov.info\">lcov.info</a>, \
         <a href=\"cobertura.xml\">cobertura.xml</a> and <a href=\"coverage.json\">coverage.json</a></p>\n",
    );
    if !summary.warnings.is_empty() {
        let _ =
            writeln!(body, "<pre class=\"failure\">{}</pre>", escape(&summary.warnings.join("\n")));
    }
    body += &table("Package", summary.packages.iter().chain([&summary.total]).map(|it| (it, None)));
    let scopes = |title, figures: &[Figures], scopes: &[Scope]| {
        table(
            title,
            figures.iter().zip(scopes.iter().map(|it| Some(href(&format!("{}.info", it.file))))),
        )
    };
    body += &scopes("Machine", &summary.machines, &merged.machines);
    if summary.cases.len() > 1 {
        let _ = writeln!(
            body,
            "{}<h2>Gained case by case</h2>\n<div class=\"drawing\">{}</div>\n\
             <p>The smallest set found that reaches the same has {} of the {} cases: <b>{}</b></p>",
            scopes("Case", &summary.cases, &merged.cases),
            plot::draw(summary),
            summary.smallest_set.len(),
            summary.cases.len(),
            escape(&summary.smallest_set.join(", ")),
        );
    }
    let links = merged.model.sources.iter().map(|it| Some(href(&source::path(it))));
    body += &table("File", files.iter().zip(links));
    document("Coverage", &body)
}

/// Each row may have a link.
pub(super) fn table<'a>(
    title: &str,
    rows: impl Iterator<Item = (&'a Figures, Option<String>)>,
) -> String {
    let mut text = format!(
        "<table class=\"figures\">\n<tr><th>{title}<th class=\"number\">Lines<th class=\"number\">Functions<th class=\"number\">Branches</tr>\n"
    );
    for (figures, link) in rows {
        let name = escape(&figures.name);
        text += &link
            .map_or(format!("<tr><td>{name}"), |it| format!("<tr><td><a href=\"{it}\">{name}</a>"));
        for count in figures.counts() {
            let _ = write!(text, "<td class=\"number\">{count}");
            if count.found > 0 {
                let _ = write!(
                    text,
                    " <span class=\"bar\"><span style=\"width:{:.0}%\"></span></span>",
                    count.percent()
                );
            }
        }
        text += "</tr>\n";
    }
    text + "</table>\n"
}
