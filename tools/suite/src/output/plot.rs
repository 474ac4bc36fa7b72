//! `coverage.svg`: a bar for each test, and a line for all so far.

use std::fmt::Write;

use crate::{Goal, Options, Results};

const LEFT: f64 = 60.0;
const TOP: f64 = 40.0;
const WIDTH: f64 = 700.0;
const HEIGHT: f64 = 300.0;
/// With more tests, a bar stands for the best of several.
const BARS: usize = 700;

pub(super) fn draw(results: &Results, options: &Options) -> String {
    let measure = match options.goal {
        Goal::Branches => "Branch",
        Goal::Conditions => "Condition",
        Goal::Statements => "Line",
        Goal::Call(_) => "Error",
    };
    let (rows, y) = (&results.rows, |percent: f64| TOP + HEIGHT * (1.0 - percent / 100.0));
    let groups = rows.chunks(rows.len().div_ceil(BARS));
    let (step, bottom) = (WIDTH / groups.len() as f64, y(0.0));
    let mut text = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"800\" height=\"390\" font-family=\"sans-serif\" font-size=\"13\">\n\
         <rect width=\"800\" height=\"390\" fill=\"white\"/>\n\
         <text x=\"{LEFT}\" y=\"22\">{measure} coverage: {}% after {} tests. The line is accumulated, and the bars are individual.</text>\n",
        results.percent(results.reached.count()),
        rows.len(),
    );
    for percent in [0.0, 25.0, 50.0, 75.0, 100.0] {
        let y = y(percent);
        let _ = writeln!(
            text,
            "<path d=\"M{LEFT} {y}h{WIDTH}\" stroke=\"#ddd\"/><text x=\"52\" y=\"{y}\" dy=\"4\" text-anchor=\"end\">{percent}%</text>"
        );
    }
    let (mut line, every) = (format!("M{LEFT} {bottom}"), groups.len().div_ceil(12));
    for (number, group) in groups.enumerate() {
        let (x, last) = (LEFT + step * number as f64, &group[group.len() - 1]);
        let best =
            group.iter().map(|it| it.reached.count()).max().filter(|_| options.is_individual);
        if let Some(top) = best.map(|it| y(results.percent(it))) {
            let (x, width) = (x + 0.15 * step, 0.7 * step);
            let _ = writeln!(
                text,
                "<rect x=\"{x:.1}\" y=\"{top:.1}\" width=\"{width:.1}\" height=\"{:.1}\" fill=\"#48c\"/>",
                bottom - top
            );
        }
        let _ = write!(line, "V{:.1}h{step:.2}", y(results.percent(last.accumulated)));
        if number % every == 0 {
            let _ = writeln!(
                text,
                "<text x=\"{:.1}\" y=\"360\" text-anchor=\"middle\">{}</text>",
                x + step / 2.0,
                last.case + 1
            );
        }
    }
    format!(
        "{text}<path d=\"{line}\" fill=\"none\" stroke=\"#c80\" stroke-width=\"2\"/>\n<text x=\"410\" y=\"382\" text-anchor=\"middle\">Test</text>\n</svg>\n"
    )
}
