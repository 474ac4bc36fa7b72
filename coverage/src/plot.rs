//! Draws how coverage grows from test to test, as SVG.
//!
//! Both `growth.svg` of a coverage report and `coverage.svg` of `store suite` are such plots. The markup is
//! in `templates/plot.svg`. All lengths are in pixels.

use std::fmt::Write;

use askama::Template;

const LEFT: f64 = 110.0;
const TOP: f64 = 56.0;
const WIDTH: f64 = 680.0;
const HEIGHT: f64 = 220.0;
const LEGEND_SPACING: f64 = 130.0;
/// If there are more columns, only some of them get a label.
const MAX_LABELS: usize = 30;
/// A label is cut to this many characters.
const MAX_LABEL_LENGTH: usize = 20;
/// The part of its column's width that a bar fills.
const BAR_WIDTH_FRACTION: f64 = 0.7;

/// A plot with one column for each test, and percentages on its vertical axis.
pub struct CoveragePlot<'a> {
    pub title: String,
    /// The percentage at the top of the vertical axis.
    pub max_percent: f64,
    pub columns: Vec<PlotColumn>,
    pub curves: Vec<PlotCurve<'a>>,
}

/// One test, or one group of tests.
pub struct PlotColumn {
    pub label: String,
    /// Whether the label is set in bold.
    pub is_highlighted: bool,
    /// The test's own coverage, which is drawn as a bar.
    pub bar_percent: Option<f64>,
}

/// A line that shows accumulated coverage.
pub struct PlotCurve<'a> {
    /// The name in the legend.
    pub name: &'a str,
    /// A CSS colour.
    pub colour: &'a str,
    /// One value for each column.
    pub values: Vec<PlotValue>,
}

pub struct PlotValue {
    pub percent: f64,
    /// If this is set, the value is marked with a dot that shows this text when it is pointed at.
    pub tooltip: Option<String>,
}

impl CoveragePlot<'_> {
    /// Returns the plot as an `<svg>` element, which can be a file of its own or part of a page.
    pub fn to_svg(&self) -> String {
        store_markup::render(&PlotSvg {
            title: &self.title,
            grid_lines: [0.0, 0.25, 0.5, 0.75, 1.0].map(|fraction| {
                let percent = fraction * self.max_percent;
                GridLine { percent, y: self.y(percent) }
            }),
            bars: self.bars(),
            curves: self
                .curves
                .iter()
                .enumerate()
                .map(|(index, curve)| self.trace(index, curve))
                .collect(),
            labels: self.labels(),
        })
    }

    fn column_width(&self) -> f64 {
        WIDTH / self.columns.len().max(1) as f64
    }

    /// Returns the horizontal position of a column's centre.
    fn x(&self, column: usize) -> f64 {
        LEFT + self.column_width() * (column as f64 + 0.5)
    }

    fn y(&self, percent: f64) -> f64 {
        TOP + HEIGHT * (1.0 - percent / self.max_percent)
    }

    fn bars(&self) -> Vec<BarShape> {
        let width = BAR_WIDTH_FRACTION * self.column_width();
        let mut bars = Vec::new();
        for (index, column) in self.columns.iter().enumerate() {
            if let Some(percent) = column.bar_percent {
                bars.push(BarShape { x: self.x(index), top: self.y(percent), width });
            }
        }
        bars
    }

    fn trace<'a>(&self, curve_index: usize, curve: &'a PlotCurve<'_>) -> CurveShape<'a> {
        let mut path = format!("M{LEFT} {}", self.y(0.0));
        let mut dots = Vec::new();
        for (column, value) in curve.values.iter().enumerate() {
            let x = self.x(column);
            let y = self.y(value.percent);
            let _ = write!(path, "L{x:.1} {y:.1}");
            if let Some(tooltip) = &value.tooltip {
                dots.push(DotShape { x, y, tooltip });
            }
        }
        let legend_x = LEFT + LEGEND_SPACING * curve_index as f64;
        CurveShape { name: curve.name, colour: curve.colour, path, dots, legend_x }
    }

    fn labels(&self) -> Vec<AxisLabel> {
        let stride = self.columns.len().div_ceil(MAX_LABELS).max(1);
        let labelled = self.columns.iter().enumerate().step_by(stride);
        labelled
            .map(|(index, column)| AxisLabel {
                x: self.x(index),
                text: column.label.chars().take(MAX_LABEL_LENGTH).collect(),
                is_bold: column.is_highlighted,
            })
            .collect()
    }
}

#[derive(Template)]
#[template(path = "plot.svg", escape = "html")]
struct PlotSvg<'a> {
    title: &'a str,
    grid_lines: [GridLine; 5],
    bars: Vec<BarShape>,
    curves: Vec<CurveShape<'a>>,
    labels: Vec<AxisLabel>,
}

struct GridLine {
    percent: f64,
    y: f64,
}

struct BarShape {
    /// The centre of the bar.
    x: f64,
    top: f64,
    width: f64,
}

struct CurveShape<'a> {
    name: &'a str,
    colour: &'a str,
    /// SVG path data.
    path: String,
    dots: Vec<DotShape<'a>>,
    legend_x: f64,
}

struct DotShape<'a> {
    x: f64,
    y: f64,
    tooltip: &'a str,
}

struct AxisLabel {
    x: f64,
    text: String,
    is_bold: bool,
}
