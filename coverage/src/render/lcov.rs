//! The tracefile of geninfo(1), in the form that lcov 1 and 2 both read.

use std::collections::HashSet;
use std::fmt::Write;

use crate::model::Model;
use crate::unit::Point;

pub(super) fn tracefile(model: &Model, hits: &[u64]) -> String {
    let mut text = String::new();
    for source in &model.sources {
        let points = || source.points.clone().map(|at| (&model.points[at], hits[at]));
        let reached = points().filter(|(point, hits)| point.measure() == 0 && *hits > 0);
        let reached: HashSet<_> = reached.map(|(point, _)| point.line()).collect();
        // Lines, functions and branches: their records, and how many are found and hit.
        let mut parts: [(String, usize, usize); 3] = Default::default();
        let mut names = HashSet::new();
        let _ = write!(text, "TN:\nSF:{}\n", source.name);
        for (point, hits) in points() {
            let (records, found, hit) = &mut parts[point.measure()];
            (*found, *hit) = (*found + 1, *hit + usize::from(hits > 0));
            let _ = match point {
                Point::Line(line) => writeln!(records, "DA:{line},{hits}"),
                Point::Function { line, name, .. } => {
                    // Records find a function by its name, and several may have one.
                    let mut name = name.replace(char::is_control, "?");
                    if !names.insert(name.clone()) {
                        name += &format!("@{line}");
                    }
                    let _ = writeln!(text, "FN:{line},{name}");
                    writeln!(records, "FNDA:{hits},{name}")
                }
                Point::Branch { line, number, .. } if hits == 0 && !reached.contains(line) => {
                    writeln!(records, "BRDA:{line},0,{number},-")
                }
                Point::Branch { line, number, .. } => {
                    writeln!(records, "BRDA:{line},0,{number},{hits}")
                }
            };
        }
        for (at, tag) in [(1, "FN"), (2, "BR"), (0, "L")] {
            let (records, found, hit) = &parts[at];
            let _ = write!(text, "{records}{tag}F:{found}\n{tag}H:{hit}\n");
        }
        text += "end_of_record\n";
    }
    text
}
