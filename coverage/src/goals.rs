//! The lines or the branches of one of gcc's units, as a list of goals that a run has reached or not.

use crate::unit::Point;
use crate::{Parsed, Reached, gcov};

#[derive(Clone, Copy, PartialEq)]
pub enum Measure {
    Lines,
    Branches,
}

pub struct Goals {
    notes: gcov::Notes,
    measure: Measure,
    /// Whether each of the unit's files counts.
    counts: Vec<bool>,
}

impl Goals {
    /// `map` has a line of name and number of counters for each function, as a run has them. With
    /// `only`, the other files have no goals.
    pub fn new(notes: &[u8], map: &[u8], measure: Measure, only: Option<&str>) -> Parsed<Self> {
        let notes = gcov::Notes::read(notes, Some(map))?;
        let counts = notes
            .files
            .iter()
            .map(|file| only.is_none_or(|it| file.rsplit('/').next() == Some(it)));
        Ok(Self { counts: counts.collect(), notes, measure })
    }

    /// How many counters a run has.
    pub fn counters(&self) -> usize {
        self.notes.size
    }

    /// The line of each goal.
    pub fn lines(&self) -> Vec<u32> {
        self.hits(&vec![0; self.notes.size]).into_iter().map(|(line, _)| line).collect()
    }

    pub fn reached(&self, running: &[i64]) -> Reached {
        let hits = self.notes.arrange(running).map_or(Vec::new(), |it| self.hits(&it));
        Reached::of(&Vec::from_iter(hits.into_iter().map(|(_, is_hit)| u64::from(is_hit))))
    }

    fn hits(&self, counters: &[i64]) -> Vec<(u32, bool)> {
        let (mut hits, mut last) = (Vec::<(u32, bool)>::new(), None);
        self.notes.visit(counters, &mut |file, point, count| match (point, self.measure) {
            _ if !self.counts[file] => {}
            // Functions that start on one line each have that line.
            (Point::Line(line), Measure::Lines)
                if last.replace((file, line)) == Some((file, line)) =>
            {
                hits.last_mut().into_iter().for_each(|it| it.1 |= count > 0);
            }
            (Point::Line(line), Measure::Lines)
            | (Point::Branch { line, .. }, Measure::Branches) => {
                hits.push((line, count > 0));
            }
            _ => {}
        });
        hits
    }
}
