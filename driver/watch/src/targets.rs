//! Finds the instructions at which a watch on a function or a source line begins. A *watch* is a
//! breakpoint that a test script sets. It has one such instruction, called a *target*, for each
//! copy of the code that the compiler has made.

use std::collections::BTreeMap;

use crate::functions::{CopyKind, FunctionCopy};
use crate::lines::DeclarationSite;
use crate::{Binary, Result};

/// The first watched instruction in one copy of the code.
pub(crate) struct WatchTarget<'a> {
    pub address: u64,
    /// The copy (*instance*) of a function that contains the instruction, as an index into
    /// `Dwarf::instances`.
    pub instance: Option<usize>,
    /// The function that starts here, if `kind` is `FunctionEntry`.
    pub function: Option<&'a FunctionCopy>,
    pub kind: TargetKind,
}

/// What a target's instruction is the start of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TargetKind {
    /// The first instruction of a function that is not inlined.
    FunctionEntry,
    /// The first instruction of an inlined copy of a function.
    InlinedEntry,
    /// The first instruction of a line inside a function.
    Line,
}

impl Binary {
    /// Returns the targets for `place`, which is a function's name or `FILE:LINE`.
    pub(crate) fn find_targets(&self, place: &str) -> Result<Vec<WatchTarget<'_>>> {
        let mut targets = if let Some((file, line)) = place.rsplit_once(':')
            && let Ok(line) = line.parse()
        {
            self.line_targets(file, line)?
        } else {
            self.function_targets(place)?
        };
        targets.retain(|target| self.elf.file_offset(target.address).is_some());
        // Of several targets at one address, keep the function's entry.
        targets.sort_by_key(|target| (target.address, target.kind != TargetKind::FunctionEntry));
        targets.dedup_by_key(|target| target.address);
        Ok(targets)
    }

    fn function_targets(&self, name: &str) -> Result<Vec<WatchTarget<'_>>> {
        let copies = self.find_functions(name)?;
        let Self { name: binary, rebuild_hint, .. } = self;
        if copies.iter().any(|copy| copy.kind == CopyKind::Resolver) {
            return Err(format!(
                "{binary} chooses the code of {name} as it is loaded (it is an IFUNC); watch a caller, \
                 or the variant that it chooses, which functions() lists if there are debug symbols"
            ));
        }
        if copies.iter().all(|copy| copy.kind == CopyKind::Inlined) {
            return Err(format!(
                "{name} is inlined wherever {binary} uses it, and so is never called; watch one of \
                 its lines, or {rebuild_hint}"
            ));
        }
        Ok(copies.into_iter().map(WatchTarget::at_entry_of).collect())
    }

    /// Returns the line's first instruction in each copy of its function, as gdb's breakpoints do.
    fn line_targets(&self, file: &str, line: u64) -> Result<Vec<WatchTarget<'_>>> {
        let (path, addresses) = self.find_line(file, line)?;
        let mut first_address_by_instance = BTreeMap::new();
        for address in addresses {
            let instance = self.instance_of_line(address, &path, line);
            first_address_by_instance.entry(instance).or_insert(address);
        }
        let targets = first_address_by_instance
            .into_iter()
            .map(|(instance, address)| self.line_target(instance, address));
        Ok(targets.collect())
    }

    /// Returns the index of the function instance that a line at `address` belongs to.
    ///
    /// That is not always the innermost instance at the address, because a line that starts with an
    /// inlined call shares its address with the callee. So this prefers the function whose
    /// declaration is closest before the line in the same file.
    fn instance_of_line(&self, address: u64, path: &str, line: u64) -> Option<usize> {
        let instances = &self.dwarf.instances;
        let innermost_first: Vec<usize> = (0..instances.len())
            .rev()
            .filter(|&index| instances[index].ranges.iter().any(|range| range.contains(&address)))
            .collect();
        let declared_before = |&index: &usize| {
            let die = self.instance_die(Some(index))?;
            let DeclarationSite { file, line: declared_at } = die.declaration_site();
            let declared_at = declared_at?;
            let is_callee = die.number(gimli::DW_AT_call_line) == Some(line) && declared_at != line;
            let contains_line = declared_at <= line && !is_callee && file.as_deref() == Some(path);
            contains_line.then_some((declared_at, index))
        };
        let closest = innermost_first.iter().filter_map(declared_before).max();
        closest.map(|(_, index)| index).or(innermost_first.first().copied())
    }

    fn line_target(&self, instance: Option<usize>, address: u64) -> WatchTarget<'_> {
        // A line that starts a prologue is watched as the function's entry, because the parameters
        // are not yet where the debug information says they are.
        let starts_here = |copy: &&FunctionCopy| {
            copy.address == address && copy.instance == instance && copy.kind == CopyKind::OutOfLine
        };
        if let Some(index) = instance
            && let Some(function) = self.all_functions().iter().find(starts_here)
            && self.prologue_end(&self.dwarf.instances[index]) != address
        {
            return WatchTarget::at_entry_of(function);
        }
        WatchTarget { address, instance, function: None, kind: TargetKind::Line }
    }
}

impl<'a> WatchTarget<'a> {
    fn at_entry_of(copy: &'a FunctionCopy) -> Self {
        let is_inlined = copy.kind == CopyKind::Inlined;
        Self {
            address: copy.address,
            instance: copy.instance,
            function: if is_inlined { None } else { Some(copy) },
            kind: if is_inlined { TargetKind::InlinedEntry } else { TargetKind::FunctionEntry },
        }
    }
}
