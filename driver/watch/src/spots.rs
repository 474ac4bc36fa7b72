//! The instructions at which a watch on a function or on a line begins.

use std::collections::BTreeMap;

use crate::functions::{Function, Kind};
use crate::{Binary, Result};

pub(crate) struct Spot<'a> {
    pub address: u64,
    /// The copy of a function that it is in, among the DWARF's.
    pub instance: Option<usize>,
    /// For one that is called.
    pub function: Option<&'a Function>,
    pub kind: SpotKind,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SpotKind {
    Call,
    /// The start of a copy that is inlined.
    Inlined,
    Line,
}

impl Binary {
    /// `place` is a function's name, or `FILE:LINE`.
    pub(crate) fn spots(&self, place: &str) -> Result<Vec<Spot<'_>>> {
        let line = place.rsplit_once(':').and_then(|(file, line)| Some((file, line.parse().ok()?)));
        let mut spots = match line {
            Some((file, line)) => self.spots_of_line(file, line)?,
            None => self.spots_of_function(place)?,
        };
        spots.retain(|spot| self.elf.offset(spot.address).is_some());
        spots.sort_by_key(|spot| (spot.address, spot.kind != SpotKind::Call));
        spots.dedup_by_key(|spot| spot.address);
        Ok(spots)
    }

    fn spots_of_function(&self, name: &str) -> Result<Vec<Spot<'_>>> {
        let (found, Self { name: binary, remedy, .. }) = (self.find_functions(name)?, self);
        if found.iter().any(|it| it.kind == Kind::Resolver) {
            return Err(format!(
                "{binary} chooses the code of {name} as it is loaded (it is an IFUNC); watch a caller, \
                 or the variant that it chooses, which functions() lists if there are debug symbols"
            ));
        }
        if found.iter().all(|it| it.kind == Kind::Inlined) {
            return Err(format!(
                "{name} is inlined wherever {binary} uses it, and so is never called; watch one of \
                 its lines, or {remedy}"
            ));
        }
        Ok(found.into_iter().map(Spot::at_start).collect())
    }

    /// As in gdb, each copy of a function has one, at the first instruction of that line.
    fn spots_of_line(&self, file: &str, line: u64) -> Result<Vec<Spot<'_>>> {
        let (path, addresses) = self.find_line(file, line)?;
        let mut first = BTreeMap::new();
        for address in addresses {
            let all = self.dwarf.instances.iter().enumerate().rev();
            let around =
                all.filter(|(_, it)| it.ranges.iter().any(|range| range.contains(&address)));
            let around: Vec<_> = around.map(|(at, _)| at).collect();
            // A line that starts with an inlined call shares its address with that.
            let start_before = |at: &usize| {
                let die = self.die_of(Some(*at))?;
                let (file, start) = die.source();
                let is_called =
                    die.number(gimli::DW_AT_call_line) == Some(line) && start != Some(line);
                Some((
                    start.filter(|it| *it <= line && !is_called && file.as_ref() == Some(&path))?,
                    *at,
                ))
            };
            let own = around.iter().filter_map(start_before).max().map(|(_, at)| at);
            first.entry(own.or(around.first().copied())).or_insert(address);
        }
        let spots = first.into_iter().map(|(instance, address)| {
            let is_start = |it: &&Function| {
                (it.address, it.instance, it.kind) == (address, instance, Kind::Called)
            };
            // On a prologue, parameters are not in their places yet.
            let has_prologue =
                instance.is_some_and(|it| self.body(&self.dwarf.instances[it]) != address);
            let start = self
                .all_functions()
                .iter()
                .find(is_start)
                .filter(|_| has_prologue)
                .map(Spot::at_start);
            start.unwrap_or(Spot { address, instance, function: None, kind: SpotKind::Line })
        });
        Ok(spots.collect())
    }
}

impl<'a> Spot<'a> {
    fn at_start(function: &'a Function) -> Self {
        let kind = if function.kind == Kind::Inlined { SpotKind::Inlined } else { SpotKind::Call };
        let called = Some(function).filter(|_| kind == SpotKind::Call);
        Self { address: function.address, instance: function.instance, function: called, kind }
    }
}
