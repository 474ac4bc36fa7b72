//! Numbers the lines or the branches of one gcc translation unit, and says which of them a run reached.
//!
//! Such a line or branch is a *goal*. `store suite`, which measures how well a test suite covers a C
//! program, scores each test by the goals that it reaches.

use crate::gcov::GcovNotes;
use crate::point::Point;
use crate::{ParseResult, PointSet};

/// What counts as a goal.
#[derive(Clone, Copy, PartialEq)]
pub enum GcovGoalKind {
    Lines,
    Branches,
}

/// The goals of one translation unit, in a fixed order.
pub struct GcovGoals {
    notes: GcovNotes,
    kind: GcovGoalKind,
    /// For each source file of the unit, whether it has goals.
    is_file_included: Vec<bool>,
}

struct GoalState {
    line: u32,
    is_reached: bool,
}

impl GcovGoals {
    /// Parses the unit's `.gcno` file. If `only_file` is given, only source files of that name have goals.
    ///
    /// `counter_map` has a line "NAME COUNT" for each function, in the order in which the running
    /// program has the functions' counters.
    pub fn new(
        gcno: &[u8],
        counter_map: &[u8],
        kind: GcovGoalKind,
        only_file: Option<&str>,
    ) -> ParseResult<Self> {
        let notes = GcovNotes::parse(gcno, Some(counter_map))?;
        let is_included =
            |path: &String| only_file.is_none() || path.rsplit('/').next() == only_file;
        let is_file_included = notes.files.iter().map(is_included).collect();
        Ok(Self { notes, kind, is_file_included })
    }

    /// Returns the number of counters that the running program has.
    pub fn counter_count(&self) -> usize {
        self.notes.counter_count
    }

    /// Returns the source line of each goal.
    pub fn lines(&self) -> Vec<u32> {
        self.evaluate(&vec![0; self.counter_count()]).iter().map(|goal| goal.line).collect()
    }

    /// Returns the goals that a run reached. `counters` are in the order of the running program.
    pub fn reached(&self, counters: &[i64]) -> PointSet {
        let Some(counters) = self.notes.reorder_from_memory(counters) else {
            return PointSet::default();
        };
        let goals = self.evaluate(&counters);
        PointSet::from_hits(
            &goals.iter().map(|goal| u64::from(goal.is_reached)).collect::<Vec<_>>(),
        )
    }

    fn evaluate(&self, counters: &[i64]) -> Vec<GoalState> {
        let mut goals: Vec<GoalState> = Vec::new();
        let mut previous_line = None;
        self.notes.visit_points(counters, &mut |file, point, count| {
            if !self.is_file_included[file] {
                return;
            }
            let is_reached = count > 0;
            match (self.kind, point) {
                (GcovGoalKind::Lines, Point::Line(line)) => {
                    // Functions that start on the same line each report that line. It is one goal.
                    let is_repeated = previous_line.replace((file, line)) == Some((file, line));
                    match goals.last_mut() {
                        Some(goal) if is_repeated => goal.is_reached |= is_reached,
                        _ => goals.push(GoalState { line, is_reached }),
                    }
                }
                (GcovGoalKind::Branches, Point::Branch { line, .. }) => {
                    goals.push(GoalState { line, is_reached });
                }
                _ => {}
            }
        });
        goals
    }
}
