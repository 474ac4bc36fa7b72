//! Entry points for the fuzz targets. Each says whether the input was taken.

use std::collections::BTreeMap;

use crate::CounterFile;
use crate::counters::Decoder;
use crate::unit::Unit;

/// The input is a letter for the kind of notes, their length in two bytes, the notes, and a counter file.
pub fn counters(input: &[u8]) -> bool {
    let Some((&[kind, low, high], rest)) = input.split_first_chunk() else { return false };
    let Some((notes, bytes)) = rest.split_at_checked(u16::from_le_bytes([low, high]).into()) else {
        return false;
    };
    let name = match kind {
        b'g' => "unit.covmeta",
        b'l' => "unit.llvm",
        _ => "unit.gcno",
    };
    let Ok(Some(unit)) = Unit::read(name, &BTreeMap::from([(name.into(), notes.into())])) else {
        return false;
    };
    let (units, file) =
        ([unit], CounterFile { name: name.into(), bytes: bytes.into(), earlier: vec![] });
    let Ok(found) = Decoder::new(&units).decode(&file) else { return false };
    let points = |counters: &[i64]| {
        let mut all = Vec::new();
        units[0].visit(counters, &mut |file, point, _| all.push((&units[0].files()[file], point)));
        all
    };
    for (_, counters) in found {
        assert!(points(&counters) == points(&vec![0; units[0].size()]), "counts decide no point");
    }
    true
}
