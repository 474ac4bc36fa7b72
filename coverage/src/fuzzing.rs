//! The entry point through which `tests/fuzz` fuzzes the parsers of counter files and of notes.
//! Notes are the compiler's description of what each counter stands for.

use std::collections::BTreeMap;

use crate::CounterFile;
use crate::counters::CounterDecoder;
use crate::point::Point;
use crate::unit::CoverageUnit;

/// Parses notes and a counter file, and returns whether both were accepted.
///
/// `input` consists of a letter for the compiler (`g` for Go, `l` for LLVM, any other for gcc), the length
/// of the notes in two bytes, the notes, and the counter file.
pub fn counters(input: &[u8]) -> bool {
    let Some((&[compiler, low, high], rest)) = input.split_first_chunk() else { return false };
    let notes_length = u16::from_le_bytes([low, high]).into();
    let Some((notes, counter_bytes)) = rest.split_at_checked(notes_length) else { return false };
    let name = match compiler {
        b'g' => "unit.covmeta",
        b'l' => "unit.llvm",
        _ => "unit.gcno",
    };
    let note_files = BTreeMap::from([(name.into(), notes.into())]);
    let Ok(Some(unit)) = CoverageUnit::parse(name, &note_files) else { return false };
    let file = CounterFile { name: name.into(), bytes: counter_bytes.into(), earlier: Vec::new() };
    let Ok(decoded) = CounterDecoder::new(std::slice::from_ref(&unit)).decode(&file) else {
        return false;
    };
    for entry in decoded {
        let zeros = vec![0; unit.counter_count()];
        let is_same = list_points(&unit, &entry.counters) == list_points(&unit, &zeros);
        assert!(is_same, "a unit's points must not depend on its counters");
    }
    true
}

/// Lists the *points* (lines, functions and branches) of a *unit*, which is the code that one array of
/// counters measures. Each point comes with the name of its source file.
fn list_points<'a>(unit: &'a CoverageUnit, counters: &[i64]) -> Vec<(&'a String, Point<&'a str>)> {
    let mut points = Vec::new();
    unit.visit_points(counters, &mut |file, point, _| points.push((&unit.files()[file], point)));
    points
}
