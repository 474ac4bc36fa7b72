//! The tree of debugging entries, and an index of those that stand for code, variables and types.
//! What cannot be read counts as absent.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;

use gimli::{
    AttributeValue, DebuggingInformationEntry, DwAt, DwTag, Reader as _, UnitOffset, UnitRef,
};
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection};

use crate::elf::{self, Elf};

pub(crate) type Reader = gimli::EndianArcSlice<gimli::LittleEndian>;
/// A chain of references that is longer is taken for a cycle.
pub(crate) const DEPTH: usize = 32;
/// No section is unpacked to more than so many times its size.
const EXPANSION: u64 = 200;

pub(crate) struct Dwarf {
    sections: gimli::Dwarf<Reader>,
    pub units: Vec<gimli::Unit<Reader>>,
    /// Sorted. An entry at the top of its unit has none.
    parents: Vec<(Id, Id)>,
    /// Each after the one that it is inlined in.
    pub instances: Vec<Instance>,
    /// Sorted. With enumerators.
    globals: Vec<Id>,
    types: Vec<Id>,
}

/// The number of its unit, and its offset in that.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Id(pub usize, usize);

/// One copy of a function's code.
pub(crate) struct Instance {
    pub id: Id,
    pub entry: u64,
    pub ranges: Vec<Range<u64>>,
    pub is_inlined: bool,
}

#[derive(Clone)]
pub(crate) struct Die<'a> {
    pub dwarf: &'a Dwarf,
    pub id: Id,
    pub entry: DebuggingInformationEntry<Reader>,
}

pub(crate) fn section(file: &ElfFile64<'_>, name: &str) -> Reader {
    let packed = file.section_by_name(name).and_then(|it| it.compressed_data().ok());
    let packed = packed.filter(|it| it.uncompressed_size / EXPANSION <= it.data.len() as u64);
    let bytes = packed.and_then(|it| it.decompress().ok()).unwrap_or_default();
    Reader::new(Arc::from(&*bytes), gimli::LittleEndian)
}

impl Dwarf {
    pub(crate) fn new(bytes: &[u8], elf: &Elf) -> Self {
        let file = elf::parse(bytes).expect("it has been parsed before");
        let Ok(sections) = gimli::Dwarf::load(|id| Ok::<_, Infallible>(section(&file, id.name())));
        let headers = sections.units().map_while(Result::ok);
        let units = headers.filter_map(|header| sections.unit(header).ok()).collect();
        let (parents, instances, globals, types) = Default::default();
        let mut dwarf = Self { sections, units, parents, instances, globals, types };
        (0..dwarf.units.len()).for_each(|unit| dwarf.index(unit, elf));
        dwarf
    }

    pub(crate) fn die(&self, id: Id) -> Option<Die<'_>> {
        Some(Die { dwarf: self, id, entry: self.units[id.0].entry(UnitOffset(id.1)).ok()? })
    }

    pub(crate) fn globals(&self) -> impl Iterator<Item = Die<'_>> {
        self.globals.iter().filter_map(|id| self.die(*id))
    }

    pub(crate) fn is_global(&self, id: Id) -> bool {
        self.globals.binary_search(&id).is_ok()
    }

    pub(crate) fn types(&self) -> impl Iterator<Item = Die<'_>> {
        self.types.iter().filter_map(|id| self.die(*id))
    }

    pub(crate) fn unit(&self, number: usize) -> UnitRef<'_, Reader> {
        self.units[number].unit_ref(&self.sections)
    }

    fn index(&mut self, number: usize, elf: &Elf) {
        let unit = self.units[number].unit_ref(&self.sections);
        let (mut entries, mut path) = (unit.entries(), Vec::<(isize, Id)>::new());
        while let Ok(Some(entry)) = entries.next_dfs() {
            let id = Id(number, entry.offset().0);
            match entry.tag() {
                tag @ (gimli::DW_TAG_subprogram | gimli::DW_TAG_inlined_subroutine) => {
                    let mut ranges = ranges(unit, entry);
                    // What the linker has dropped keeps its entry.
                    ranges.retain(|range| elf.offset(range.start).is_some());
                    let named = entry.attr_value(gimli::DW_AT_entry_pc);
                    let named = named.and_then(|it| unit.attr_address(it).ok()?);
                    if let Some(first) = ranges.first() {
                        let entry =
                            named.filter(|it| elf.offset(*it).is_some()).unwrap_or(first.start);
                        let is_inlined = tag == gimli::DW_TAG_inlined_subroutine;
                        self.instances.push(Instance { id, entry, ranges, is_inlined });
                    }
                }
                gimli::DW_TAG_variable if is_static(entry) => self.globals.push(id),
                gimli::DW_TAG_enumerator => self.globals.push(id),
                tag if is_type(tag) && !entry.has_attr(gimli::DW_AT_declaration) => {
                    self.types.push(id)
                }
                gimli::DW_TAG_variable | gimli::DW_TAG_member
                    if entry.has_attr(gimli::DW_AT_declaration) => {}
                gimli::DW_TAG_namespace | gimli::DW_TAG_lexical_block => {}
                tag if is_type(tag) => {}
                _ => continue,
            }
            path.retain(|(depth, _)| *depth < entry.depth());
            self.parents.extend(path.last().map(|(_, parent)| (id, *parent)));
            if entry.has_children() && path.len() < 8 * DEPTH {
                path.push((entry.depth(), id));
            }
        }
    }
}

impl<'a> Die<'a> {
    pub(crate) fn tag(&self) -> DwTag {
        self.entry.tag()
    }

    pub(crate) fn unit(&self) -> UnitRef<'a, Reader> {
        self.dwarf.unit(self.id.0)
    }

    /// Itself, what it is an instance of, and what declares that.
    pub(crate) fn lineage(&self) -> impl Iterator<Item = Self> + use<'a> {
        let next = |die: &Self| {
            die.follow(gimli::DW_AT_abstract_origin)
                .or_else(|| die.follow(gimli::DW_AT_specification))
        };
        std::iter::successors(Some(self.clone()), next).take(DEPTH)
    }

    /// The first of its lineage that has this attribute.
    pub(crate) fn with(&self, name: DwAt) -> Option<Self> {
        self.lineage().find(|die| die.entry.has_attr(name))
    }

    pub(crate) fn follow(&self, name: DwAt) -> Option<Self> {
        let id = match self.entry.attr_value(name)? {
            AttributeValue::UnitRef(offset) => Id(self.id.0, offset.0),
            AttributeValue::DebugInfoRef(offset) => {
                let units = &self.dwarf.units;
                let unit =
                    units.partition_point(|it| it.header.offset().0 <= offset.0).checked_sub(1)?;
                Id(unit, offset.to_unit_offset(&units[unit].header)?.0)
            }
            _ => return None,
        };
        self.dwarf.die(id)
    }

    pub(crate) fn text(&self, name: DwAt) -> Option<String> {
        let die = self.with(name)?;
        text(die.unit(), die.entry.attr_value(name)?)
    }

    pub(crate) fn number(&self, name: DwAt) -> Option<u64> {
        self.with(name)?.entry.attr(name)?.udata_value()
    }

    pub(crate) fn name(&self) -> Option<String> {
        self.text(gimli::DW_AT_name)
    }

    /// `None` for `void`.
    pub(crate) fn kind(&self) -> Option<Self> {
        self.with(gimli::DW_AT_type)?.follow(gimli::DW_AT_type)
    }

    pub(crate) fn children(&self) -> Vec<Self> {
        let (unit, mut found) = (&self.dwarf.units[self.id.0], Vec::new());
        let Ok(mut tree) = unit.entries_tree(Some(UnitOffset(self.id.1))) else { return found };
        let Ok(mut children) = tree.root().map(|root| root.children()) else { return found };
        while let Ok(Some(child)) = children.next() {
            let (id, entry) = (Id(self.id.0, child.entry().offset().0), child.entry().clone());
            found.push(Self { dwarf: self.dwarf, id, entry });
        }
        found
    }

    pub(crate) fn ancestors(&self) -> impl Iterator<Item = Self> + use<'a> {
        let parent = |die: &Self| {
            let at = die.dwarf.parents.binary_search_by_key(&die.id, |(id, _)| *id).ok()?;
            die.dwarf.die(die.dwarf.parents[at].1)
        };
        std::iter::successors(parent(self), parent)
    }

    /// With its namespaces, classes and functions.
    pub(crate) fn full_name(&self) -> Option<String> {
        let outer = self.lineage().last()?.ancestors().filter_map(|die| die.name());
        Some(outer.fold(self.name()?, |inner, outer| format!("{outer}::{inner}")))
    }

    pub(crate) fn ranges(&self) -> Vec<Range<u64>> {
        ranges(self.unit(), &self.entry)
    }

    pub(crate) fn language(&self) -> Option<gimli::DwLang> {
        let top = self.dwarf.die(Id(self.id.0, self.unit().header.root_offset().0))?;
        match top.entry.attr_value(gimli::DW_AT_language)? {
            AttributeValue::Language(language) => Some(language),
            _ => None,
        }
    }
}

pub(crate) fn text(unit: UnitRef<'_, Reader>, value: AttributeValue<Reader>) -> Option<String> {
    Some(unit.attr_string(value).ok()?.to_string_lossy().ok()?.into())
}

fn ranges(unit: UnitRef<'_, Reader>, entry: &DebuggingInformationEntry<Reader>) -> Vec<Range<u64>> {
    let Ok(mut ranges) = unit.die_ranges(entry) else { return Vec::new() };
    std::iter::from_fn(|| ranges.next().ok()?).map(|it| it.begin..it.end).collect()
}

fn is_type(tag: DwTag) -> bool {
    use gimli::*;
    let records = [DW_TAG_structure_type, DW_TAG_class_type, DW_TAG_union_type];
    records.contains(&tag)
        || [DW_TAG_enumeration_type, DW_TAG_typedef, DW_TAG_base_type].contains(&tag)
}

/// A variable that is a thread's own counts too.
fn is_static(entry: &DebuggingInformationEntry<Reader>) -> bool {
    let Some(AttributeValue::Exprloc(code)) = entry.attr_value(gimli::DW_AT_location) else {
        return entry.has_attr(gimli::DW_AT_const_value) && entry.depth() == 1;
    };
    let starts =
        [gimli::DW_OP_addr, gimli::DW_OP_addrx, gimli::DW_OP_const4u, gimli::DW_OP_const8u];
    let is_start = code.0.first().is_some_and(|first| starts.contains(&gimli::DwOp(*first)));
    is_start && (code.0.len() < 10 || code.0.last() != Some(&gimli::DW_OP_stack_value.0))
}
