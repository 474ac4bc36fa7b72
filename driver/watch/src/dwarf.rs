//! Navigates DWARF's tree of debugging information entries (DIEs), and indexes the entries for
//! functions, global variables and types.
//!
//! The data may be malformed. Anything that cannot be read is treated as absent.

use std::convert::Infallible;
use std::ops::Range;

use gimli::{
    AttributeValue, DebuggingInformationEntry, DwAt, DwTag, Reader as _, UnitOffset, UnitRef,
};

use crate::elf::{self, Elf, SectionReader};

/// The longest chain of references between entries that is followed. A longer chain is assumed to
/// be a cycle.
pub(crate) const MAX_DEPTH: usize = 32;
/// The most ancestors that the index records for one entry.
const MAX_ANCESTORS: usize = 8 * MAX_DEPTH;

/// The debug information of one binary.
pub(crate) struct Dwarf {
    sections: gimli::Dwarf<SectionReader>,
    /// The compilation units. There are none if the binary has no debug information.
    pub units: Vec<gimli::Unit<SectionReader>>,
    /// Pairs of an indexed entry and its parent, sorted. Entries at the top level of a unit are
    /// absent.
    parents: Vec<(DieId, DieId)>,
    /// Every copy of every function. An inlined copy comes after the copy that contains it.
    pub instances: Vec<FunctionInstance>,
    /// The variables with static storage and the enumerators, sorted.
    globals: Vec<DieId>,
    /// The definitions of types.
    types: Vec<DieId>,
}

/// Identifies a debugging information entry.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct DieId {
    /// An index into [`Dwarf::units`].
    pub unit: usize,
    /// The entry's offset within the unit.
    offset: usize,
}

/// One copy of a function's machine code, either out of line or inlined into another function.
pub(crate) struct FunctionInstance {
    pub id: DieId,
    /// The address of the first instruction that runs.
    pub entry: u64,
    pub ranges: Vec<Range<u64>>,
    pub is_inlined: bool,
}

/// A debugging information entry, with the means to follow its references.
#[derive(Clone)]
pub(crate) struct Die<'a> {
    pub dwarf: &'a Dwarf,
    pub id: DieId,
    pub entry: DebuggingInformationEntry<SectionReader>,
}

impl Dwarf {
    /// Reads and indexes the debug information in `bytes`, which is the binary `elf` or its
    /// separate debug file.
    pub(crate) fn new(bytes: &[u8], elf: &Elf) -> Self {
        let file = elf::parse(bytes).expect("`Elf::new` has already parsed the file");
        let Ok(sections) =
            gimli::Dwarf::load(|id| Ok::<_, Infallible>(elf::read_section(&file, id.name())));
        let headers = sections.units().map_while(Result::ok);
        let units = headers.filter_map(|header| sections.unit(header).ok()).collect();
        let mut dwarf = Self {
            sections,
            units,
            parents: Vec::new(),
            instances: Vec::new(),
            globals: Vec::new(),
            types: Vec::new(),
        };
        for unit in 0..dwarf.units.len() {
            dwarf.index_unit(unit, elf);
        }
        dwarf
    }

    pub(crate) fn die(&self, id: DieId) -> Option<Die<'_>> {
        let entry = self.units[id.unit].entry(UnitOffset(id.offset)).ok()?;
        Some(Die { dwarf: self, id, entry })
    }

    /// Returns the variables with static storage, and the enumerators.
    pub(crate) fn globals(&self) -> impl Iterator<Item = Die<'_>> {
        self.globals.iter().filter_map(|id| self.die(*id))
    }

    pub(crate) fn is_global(&self, id: DieId) -> bool {
        self.globals.binary_search(&id).is_ok()
    }

    pub(crate) fn types(&self) -> impl Iterator<Item = Die<'_>> {
        self.types.iter().filter_map(|id| self.die(*id))
    }

    pub(crate) fn unit(&self, index: usize) -> UnitRef<'_, SectionReader> {
        self.units[index].unit_ref(&self.sections)
    }

    /// Adds one unit's functions, globals and types to the index, with the parent of each.
    fn index_unit(&mut self, unit_index: usize, elf: &Elf) {
        let unit = self.units[unit_index].unit_ref(&self.sections);
        let mut entries = unit.entries();
        // The indexed entries that enclose the current one, each with its depth in the tree.
        let mut ancestors: Vec<(isize, DieId)> = Vec::new();
        while let Ok(Some(entry)) = entries.next_dfs() {
            let id = DieId { unit: unit_index, offset: entry.offset().0 };
            match entry.tag() {
                gimli::DW_TAG_subprogram | gimli::DW_TAG_inlined_subroutine => {
                    if let Some(instance) = function_instance(unit, entry, id, elf) {
                        self.instances.push(instance);
                    }
                }
                gimli::DW_TAG_variable if has_static_storage(entry) => self.globals.push(id),
                gimli::DW_TAG_enumerator => self.globals.push(id),
                tag if is_type(tag) && !entry.has_attr(gimli::DW_AT_declaration) => {
                    self.types.push(id);
                }
                // The following entries only get a parent, because qualified names pass through
                // them.
                gimli::DW_TAG_variable | gimli::DW_TAG_member
                    if entry.has_attr(gimli::DW_AT_declaration) => {}
                gimli::DW_TAG_namespace | gimli::DW_TAG_lexical_block => {}
                tag if is_type(tag) => {}
                _ => continue,
            }
            ancestors.retain(|(depth, _)| *depth < entry.depth());
            if let Some(&(_, parent)) = ancestors.last() {
                self.parents.push((id, parent));
            }
            if entry.has_children() && ancestors.len() < MAX_ANCESTORS {
                ancestors.push((entry.depth(), id));
            }
        }
    }
}

impl<'a> Die<'a> {
    pub(crate) fn tag(&self) -> DwTag {
        self.entry.tag()
    }

    pub(crate) fn unit(&self) -> UnitRef<'a, SectionReader> {
        self.dwarf.unit(self.id.unit)
    }

    /// Returns this entry and those that it inherits attributes from: the abstract entry that it
    /// is an instance of, and the declaration that it defines.
    pub(crate) fn origins(&self) -> impl Iterator<Item = Self> + use<'a> {
        let next = |die: &Self| {
            die.follow(gimli::DW_AT_abstract_origin)
                .or_else(|| die.follow(gimli::DW_AT_specification))
        };
        std::iter::successors(Some(self.clone()), next).take(MAX_DEPTH)
    }

    /// Returns the first of [`Self::origins`] that has the attribute.
    pub(crate) fn origin_with(&self, attribute: DwAt) -> Option<Self> {
        self.origins().find(|die| die.entry.has_attr(attribute))
    }

    /// Returns the entry that one of this entry's own attributes refers to.
    pub(crate) fn follow(&self, attribute: DwAt) -> Option<Self> {
        let id = match self.entry.attr_value(attribute)? {
            AttributeValue::UnitRef(offset) => DieId { unit: self.id.unit, offset: offset.0 },
            AttributeValue::DebugInfoRef(offset) => {
                let units = &self.dwarf.units;
                let unit = units
                    .partition_point(|unit| unit.header.offset().0 <= offset.0)
                    .checked_sub(1)?;
                DieId { unit, offset: offset.to_unit_offset(&units[unit].header)?.0 }
            }
            _ => return None,
        };
        self.dwarf.die(id)
    }

    /// Returns a string attribute, which may be inherited.
    pub(crate) fn string(&self, attribute: DwAt) -> Option<String> {
        let die = self.origin_with(attribute)?;
        read_string(die.unit(), die.entry.attr_value(attribute)?)
    }

    /// Returns an unsigned integer attribute, which may be inherited.
    pub(crate) fn number(&self, attribute: DwAt) -> Option<u64> {
        self.origin_with(attribute)?.entry.attr(attribute)?.udata_value()
    }

    pub(crate) fn name(&self) -> Option<String> {
        self.string(gimli::DW_AT_name)
    }

    /// Returns the entry's type, which for a function is its return type. `None` stands for `void`.
    pub(crate) fn type_die(&self) -> Option<Self> {
        self.origin_with(gimli::DW_AT_type)?.follow(gimli::DW_AT_type)
    }

    pub(crate) fn children(&self) -> Vec<Self> {
        let unit = &self.dwarf.units[self.id.unit];
        let mut found = Vec::new();
        let Ok(mut tree) = unit.entries_tree(Some(UnitOffset(self.id.offset))) else {
            return found;
        };
        let Ok(mut children) = tree.root().map(|root| root.children()) else { return found };
        while let Ok(Some(child)) = children.next() {
            let id = DieId { unit: self.id.unit, offset: child.entry().offset().0 };
            found.push(Self { dwarf: self.dwarf, id, entry: child.entry().clone() });
        }
        found
    }

    /// Returns the enclosing blocks, functions, types and namespaces, innermost first.
    pub(crate) fn ancestors(&self) -> impl Iterator<Item = Self> + use<'a> {
        let parent = |die: &Self| {
            let parents = &die.dwarf.parents;
            let index = parents.binary_search_by_key(&die.id, |(child, _)| *child).ok()?;
            let (_, parent) = parents[index];
            die.dwarf.die(parent)
        };
        std::iter::successors(parent(self), parent)
    }

    /// Returns the name with its enclosing namespaces, classes and functions, as in `a::B::c`.
    pub(crate) fn qualified_name(&self) -> Option<String> {
        let outer_names = self.origins().last()?.ancestors().filter_map(|die| die.name());
        Some(outer_names.fold(self.name()?, |inner, outer| format!("{outer}::{inner}")))
    }

    /// Returns the addresses of the entry's code.
    pub(crate) fn ranges(&self) -> Vec<Range<u64>> {
        code_ranges(self.unit(), &self.entry)
    }

    /// Returns the source language of the entry's compilation unit.
    pub(crate) fn language(&self) -> Option<gimli::DwLang> {
        let root = DieId { unit: self.id.unit, offset: self.unit().header.root_offset().0 };
        match self.dwarf.die(root)?.entry.attr_value(gimli::DW_AT_language)? {
            AttributeValue::Language(language) => Some(language),
            _ => None,
        }
    }
}

/// Reads an attribute's value as a string. Bytes that are not UTF-8 are replaced.
pub(crate) fn read_string(
    unit: UnitRef<'_, SectionReader>,
    value: AttributeValue<SectionReader>,
) -> Option<String> {
    Some(unit.attr_string(value).ok()?.to_string_lossy().ok()?.into())
}

/// Describes the code of a function's entry, or returns `None` if the binary has no code for it.
fn function_instance(
    unit: UnitRef<'_, SectionReader>,
    entry: &DebuggingInformationEntry<SectionReader>,
    id: DieId,
    elf: &Elf,
) -> Option<FunctionInstance> {
    let mut ranges = code_ranges(unit, entry);
    // A function that the linker has discarded keeps its entry, with addresses outside the code.
    ranges.retain(|range| elf.file_offset(range.start).is_some());
    let first_address = ranges.first()?.start;
    let entry_pc = entry
        .attr_value(gimli::DW_AT_entry_pc)
        .and_then(|value| unit.attr_address(value).ok()?)
        .filter(|&address| elf.file_offset(address).is_some());
    let is_inlined = entry.tag() == gimli::DW_TAG_inlined_subroutine;
    Some(FunctionInstance { id, entry: entry_pc.unwrap_or(first_address), ranges, is_inlined })
}

fn code_ranges(
    unit: UnitRef<'_, SectionReader>,
    entry: &DebuggingInformationEntry<SectionReader>,
) -> Vec<Range<u64>> {
    let Ok(mut ranges) = unit.die_ranges(entry) else { return Vec::new() };
    std::iter::from_fn(|| ranges.next().ok()?).map(|range| range.begin..range.end).collect()
}

/// Whether the tag is that of a type which can have a name of its own.
fn is_type(tag: DwTag) -> bool {
    matches!(
        tag,
        gimli::DW_TAG_structure_type
            | gimli::DW_TAG_class_type
            | gimli::DW_TAG_union_type
            | gimli::DW_TAG_enumeration_type
            | gimli::DW_TAG_typedef
            | gimli::DW_TAG_base_type
    )
}

/// Whether a variable is a global, a `static`, a thread-local variable or a top-level constant.
fn has_static_storage(entry: &DebuggingInformationEntry<SectionReader>) -> bool {
    let Some(AttributeValue::Exprloc(gimli::Expression(code))) =
        entry.attr_value(gimli::DW_AT_location)
    else {
        return entry.has_attr(gimli::DW_AT_const_value) && entry.depth() == 1;
    };
    // A thread-local variable's location starts with a constant, which is its offset.
    let address_operations =
        [gimli::DW_OP_addr, gimli::DW_OP_addrx, gimli::DW_OP_const4u, gimli::DW_OP_const8u];
    let starts_with_address =
        code.first().is_some_and(|first| address_operations.contains(&gimli::DwOp(*first)));
    // The opcode and its address take nine bytes. If `DW_OP_stack_value` follows them, the address is
    // not where the variable lives, but the value of a local pointer.
    let address_is_the_value = code.len() >= 10 && code.last() == Some(&gimli::DW_OP_stack_value.0);
    starts_with_address && !address_is_the_value
}
