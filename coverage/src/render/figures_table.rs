//! The HTML table of line, function and branch coverage that the pages of a coverage report share.

use askama::Template;

use crate::summary::CoverageFigures;

#[derive(Template)]
#[template(path = "figures_table.html")]
pub(super) struct FiguresTable<'a> {
    /// The heading of the column that holds the names.
    heading: &'static str,
    rows: Vec<FiguresRow<'a>>,
}

struct FiguresRow<'a> {
    figures: &'a CoverageFigures,
    /// The relative path of the file that the row's name links to.
    link: Option<String>,
}

impl<'a> FiguresTable<'a> {
    pub(super) fn new(
        heading: &'static str,
        rows: impl IntoIterator<Item = &'a CoverageFigures>,
    ) -> Self {
        let rows = rows.into_iter().map(|figures| FiguresRow { figures, link: None }).collect();
        Self { heading, rows }
    }

    /// Links the name in each row to the corresponding one of `paths`.
    pub(super) fn with_links(mut self, paths: impl IntoIterator<Item = String>) -> Self {
        for (row, path) in self.rows.iter_mut().zip(paths) {
            row.link = Some(path);
        }
        self
    }
}
