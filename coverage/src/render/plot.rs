//! The coverage that is gained case by case, as SVG.

use std::fmt::Write;

use store_markup::escape;

use crate::summary::Summary;

const MEASURES: [(&str, &str); 3] =
    [("lines", "#2a8a3e"), ("functions", "#48c"), ("branches", "#c80")];
const LEFT: f64 = 110.0;
const TOP: f64 = 34.0;
const WIDTH: f64 = 680.0;
const HEIGHT: f64 = 200.0;
/// With more cases, only some are named.
const NAMES_SHOWN: usize = 30;

pub(super) fn draw(summary: &Summary) -> String {
    let highest = summary.total.counts().map(|it| it.percent()).into_iter().fold(1.0, f64::max);
    let top = (highest / 20.0).ceil() * 20.0;
    let x = |at: usize| LEFT + WIDTH * at as f64 / summary.growth.len().max(1) as f64;
    let y = |percent: f64| TOP + HEIGHT * (1.0 - percent / top);
    let mut text = String::from(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"820\" height=\"340\" role=\"img\" \
         font-family=\"sans-serif\" font-size=\"13\"><title>Coverage gained case by case</title>\n",
    );
    for percent in (0..=4).map(|step| top * f64::from(step) / 4.0) {
        let (y, end) = (y(percent), LEFT - 8.0);
        let _ = writeln!(
            text,
            "<path d=\"M{LEFT} {y}h{WIDTH}\" stroke=\"#8885\"/><text x=\"{end}\" y=\"{y}\" dy=\"4\" text-anchor=\"end\">{percent}%</text>"
        );
    }
    for (measure, (name, colour)) in MEASURES.into_iter().enumerate() {
        if summary.total.counts()[measure].found == 0 {
            continue;
        }
        let (mut path, key) = (format!("M{LEFT} {}", y(0.0)), LEFT + 110.0 * measure as f64);
        for (at, figures) in (1..).zip(&summary.growth) {
            let count = figures.counts()[measure];
            let (x, y, case) = (x(at), y(count.percent()), escape(&figures.name));
            let _ = write!(path, "L{x:.1} {y:.1}");
            let _ = writeln!(
                text,
                "<path d=\"M{x:.1} {y:.1}h0\" stroke=\"{colour}\" stroke-width=\"7\" stroke-linecap=\"round\"><title>{case}: {count} of {name}</title></path>"
            );
        }
        let _ = writeln!(
            text,
            "<path d=\"{path}M{key} 12h18\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"2\"/><text x=\"{}\" y=\"16\">{name}</text>",
            key + 24.0
        );
    }
    let step = summary.growth.len().div_ceil(NAMES_SHOWN).max(1);
    for (at, figures) in (1..).zip(&summary.growth).step_by(step) {
        let name = escape(&String::from_iter(figures.name.chars().take(20)));
        let weight = if summary.smallest_set.contains(&figures.name) { "bold" } else { "normal" };
        let _ = writeln!(
            text,
            "<text transform=\"translate({:.1} {}) rotate(-35)\" text-anchor=\"end\" font-weight=\"{weight}\">{name}</text>",
            x(at),
            TOP + HEIGHT + 16.0
        );
    }
    text + "</svg>\n"
}
