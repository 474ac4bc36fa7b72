//! The figures of a report, for JSON and for a terminal.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::merge::{Merged, Scope};
use crate::model::Model;
use crate::reduce::{self, Reached};

/// A terminal gets so many rows of each kind.
const ROWS_SHOWN: usize = 20;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub total: Figures,
    pub packages: Vec<Figures>,
    pub machines: Vec<Figures>,
    pub cases: Vec<Figures>,
    /// For each case, what it and those before it reach together.
    pub growth: Vec<Figures>,
    /// Cases that together reach all that any does.
    pub smallest_set: Vec<String>,
    /// What is lost or left out.
    pub warnings: Vec<String>,
    /// The warnings about code that is missing from the total, which may therefore be too high.
    #[serde(default)]
    pub unmeasured: Vec<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Figures {
    pub name: String,
    pub lines: Count,
    pub functions: Count,
    pub branches: Count,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Count {
    pub hit: usize,
    pub found: usize,
}

impl Summary {
    pub(crate) fn new(merged: &Merged<'_>, warnings: Vec<String>) -> Self {
        let (model, total) = (merged.model, Reached::of(&merged.total));
        let whole = |name: &str, reached: &Reached| {
            Figures::of(name, model, 0..model.points.len(), reached)
        };
        let each =
            |scopes: &[Scope]| scopes.iter().map(|it| whole(&it.name, &it.reached)).collect();
        let mut packages: Vec<_> =
            model.packages.iter().map(|it| Figures::of(it, model, 0..0, &total)).collect();
        for source in &model.sources {
            for &package in &source.packages {
                packages[package].count(model, source.points.clone(), &total);
            }
        }
        let mut so_far = Reached::default();
        let growth = merged.cases.iter().map(|case| {
            so_far.add(&case.reached);
            whole(&case.name, &so_far)
        });
        let chosen = reduce::smallest(&Vec::from_iter(merged.cases.iter().map(|it| &it.reached)));
        Self {
            total: whole("total", &total),
            packages,
            machines: each(&merged.machines),
            cases: each(&merged.cases),
            growth: growth.collect(),
            smallest_set: chosen.into_iter().map(|at| merged.cases[at].name.clone()).collect(),
            warnings,
            unmeasured: model.unmeasured.clone(),
        }
    }

    /// Without the warnings.
    pub fn table(&self) -> Vec<String> {
        let mut rows = vec![["coverage", "lines", "functions", "branches"].map(String::from)];
        let kinds =
            [("package", &self.packages), ("machine", &self.machines), ("case", &self.cases)];
        let row = |name, it: &Figures| {
            [name, it.lines.to_string(), it.functions.to_string(), it.branches.to_string()]
        };
        for (kind, all) in kinds.into_iter().filter(|(_, all)| all.len() > 1) {
            rows.extend(
                all.iter().take(ROWS_SHOWN).map(|it| row(format!("  {kind} {}", it.name), it)),
            );
            if all.len() > ROWS_SHOWN {
                rows.push([
                    format!("  and {} more", all.len() - ROWS_SHOWN),
                    "".into(),
                    "".into(),
                    "".into(),
                ]);
            }
        }
        rows.push(row("  total".into(), &self.total));
        let [first, second, third, fourth] = [0, 1, 2, 3]
            .map(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
        let lines = rows
            .iter()
            .map(|[a, b, c, d]| format!("{a:first$}  {b:>second$}  {c:>third$}  {d:>fourth$}"));
        let mut lines: Vec<_> = lines.map(|line| line.trim_end().to_owned()).collect();
        let (few, all) = (&self.smallest_set, self.cases.len());
        if (1..all).contains(&few.len()) {
            let names = if few.len() <= ROWS_SHOWN {
                format!(": {}", few.join(", "))
            } else {
                String::new()
            };
            lines.push(format!("the same total with {} of the {all} cases{names}", few.len()));
        }
        lines
    }
}

impl Figures {
    pub(crate) fn of(name: &str, model: &Model, points: Range<usize>, reached: &Reached) -> Self {
        let mut figures = Self { name: name.to_owned(), ..Self::default() };
        figures.count(model, points, reached);
        figures
    }

    fn count(&mut self, model: &Model, points: Range<usize>, reached: &Reached) {
        let all = [&mut self.lines, &mut self.functions, &mut self.branches];
        for point in points {
            let measure = model.points[point].measure();
            all[measure].found += 1;
            all[measure].hit += usize::from(reached.has(point));
        }
    }

    pub(crate) fn counts(&self) -> [Count; 3] {
        [self.lines, self.functions, self.branches]
    }
}

impl Count {
    /// Nothing of nothing is 0.
    pub fn percent(self) -> f64 {
        100.0 * self.hit as f64 / self.found.max(1) as f64
    }
}

impl fmt::Display for Count {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Only none is 0%, and only all is 100%.
        let percent = match self.hit {
            _ if self.found == 0 => return write!(formatter, "-"),
            hit if hit == 0 || hit == self.found => self.percent(),
            _ => self.percent().clamp(0.1, 99.9),
        };
        write!(formatter, "{}/{} {percent:5.1}%", self.hit, self.found)
    }
}
