//! Navigates from a variable to its members, its elements and what it points to.
//!
//! A *watch* reports each time that a program in a virtual machine (the *guest*) reaches a function
//! or a line. Its *captures* are the expressions whose values it reports. A capture that ends in
//! `:string` or `:bytes` reads text or raw bytes instead of a number. A *record* is a struct, a
//! class or a union.
//!
//! No memory is read here. Each step uses the variable's type to extend the chain of offsets and
//! loads that the guest will perform when the watch is hit.
//!
//! Some errors refer the user to a probe, which evaluates an expression with gdb while the program
//! is suspended.

use store_agent::monitoring::{NumberKind, Operand, Word};

use crate::dwarf::MAX_DEPTH;
use crate::error::CaptureError;
use crate::location::VariableLocation;
use crate::types::{RecordMember, TypeLayout};
use crate::{Result, names};

/// The name prefixes of the C++ and Rust container types whose first pointer member points to their
/// elements.
const CONTAINER_PREFIXES: [&str; 14] = [
    "basic_string<",
    "basic_string_view<",
    "vector<",
    "unique_ptr<",
    "shared_ptr<",
    "span<",
    "&str",
    "&mut str",
    "&[",
    "&mut [",
    "alloc::boxed::Box<str",
    "alloc::boxed::Box<[",
    "alloc::vec::Vec<",
    "alloc::string::String",
];
/// The names of the members in which those containers keep their length.
const LENGTH_MEMBERS: [&str; 4] = ["length", "len", "_M_string_length", "_M_len"];
/// The most members, nested ones included, that a search of one record visits.
const MAX_SEARCHED_MEMBERS: usize = 4096;
const NOT_INDEXABLE: &str = "the value is not a pointer or an array";

/// A variable or a part of one: where it is stored, and what type it has.
#[derive(Clone)]
pub(crate) struct TypedLocation<'a> {
    pub location: VariableLocation,
    /// The offset of the value from the start of `location`.
    pub bit_offset: u64,
    /// The width of the value, if it is a bit-field.
    pub bit_width: Option<u64>,
    /// The value's type. It is [`TypeLayout::Opaque`] if the type is not known.
    pub layout: TypeLayout<'a>,
    /// Set for a variable that is known only by its symbol, and whose size rules out a pointer.
    /// Indexing then applies to the variable's own bytes.
    pub is_array: bool,
}

/// How far a string or a block of bytes extends in memory.
pub(crate) enum BlockExtent {
    /// No length is stored. Text ends at a NUL byte. `limit` is the type's size, if that is known.
    Uncounted { limit: Option<u64> },
    /// The program stores the number of elements, which `count` reads.
    Counted { count: Word, element_size: u64 },
}

/// A member that a search of a record has found.
struct FoundMember<'a> {
    name: Option<String>,
    value: TypedLocation<'a>,
    /// Whether the search continues into this member's own members.
    is_expanded: bool,
}

impl<'a> TypedLocation<'a> {
    pub(crate) fn new(location: VariableLocation, layout: TypeLayout<'a>) -> Self {
        Self { location, bit_offset: 0, bit_width: None, layout, is_array: false }
    }

    /// Follows C++ and Rust references until the value is not a reference.
    pub(crate) fn follow_references(mut self) -> Result<Self, CaptureError> {
        for _ in 0..MAX_DEPTH {
            let TypeLayout::Reference(target) = &self.layout else { break };
            self = self.dereference(TypeLayout::of(target.clone()))?;
        }
        Ok(self)
    }

    /// Treats the value as a pointer, and returns what it points to, which has the given layout.
    pub(crate) fn dereference(&self, layout: TypeLayout<'a>) -> Result<Self, CaptureError> {
        let pointer = self.read_number(Some((NumberKind::Unsigned, 8)))?;
        Ok(Self::new(VariableLocation::Memory(pointer.operand), layout))
    }

    /// Indexes a pointer, an array or a known container. Elements of unknown size count as 8 bytes.
    pub(crate) fn element(self, index: u64) -> Result<Self, CaptureError> {
        let first = match &self.layout {
            TypeLayout::Pointer(target) => self.dereference(TypeLayout::of(target.clone()))?,
            TypeLayout::Opaque if !self.is_array => self.dereference(TypeLayout::Opaque)?,
            TypeLayout::Opaque => Self { is_array: false, ..self },
            TypeLayout::Array(element, lengths) if lengths.len() > 1 => {
                Self { layout: TypeLayout::Array(element.clone(), lengths[1..].into()), ..self }
            }
            TypeLayout::Array(element, _) => {
                Self { layout: TypeLayout::of(Some(element.clone())), ..self }
            }
            TypeLayout::Record(_) => self
                .first_element()?
                .ok_or("a watch cannot find the elements of that type; a probe can")?,
            _ => return Err(NOT_INDEXABLE.into()),
        };
        let element_size = first.layout.size().unwrap_or(8);
        let bit_offset = element_size
            .checked_mul(index)
            .and_then(|bytes| bytes.checked_mul(8)?.checked_add(first.bit_offset))
            .ok_or("the index is too large")?;
        Ok(Self { bit_offset, ..first })
    }

    /// Follows pointers and references until it reaches a struct, a class or a union.
    pub(crate) fn follow_to_record(mut self) -> Result<Self, CaptureError> {
        for _ in 0..MAX_DEPTH {
            match &self.layout {
                TypeLayout::Pointer(target) | TypeLayout::Reference(target) => {
                    self = self.dereference(TypeLayout::of(target.clone()))?;
                }
                TypeLayout::Record(_) => return Ok(self),
                _ => break,
            }
        }
        Err("the value is not a struct, a class or a union, so it has no members".into())
    }

    /// Selects a member of a record. The member may belong to a base class or an anonymous union.
    pub(crate) fn member(self, name: &str) -> Result<Self, CaptureError> {
        // Rust names the fields of a tuple `__0`, `__1` and so on.
        let is_wanted =
            |candidate: &str| candidate == name || candidate.strip_prefix("__") == Some(name);
        match self.visible_members().find(|member| member.name.as_deref().is_some_and(is_wanted)) {
            Some(member) => Ok(member.value),
            None => {
                Err(format!("there is no member '{name}' there, only: {}", self.member_names())
                    .into())
            }
        }
    }

    /// If the value is a wrapper of a single number, such as an atomic or a cell, returns that
    /// number. A reference to any other record is returned as it is, so that its address is read.
    pub(crate) fn unwrap_number(self) -> Result<Self, CaptureError> {
        let whole = self.clone().follow_references()?;
        if !matches!(whole.layout, TypeLayout::Record(_)) {
            return Ok(whole);
        }
        let leaves: Vec<_> = whole
            .nested_members()
            .map(|member| member.value)
            .filter(|value| !matches!(value.layout, TypeLayout::Record(_)))
            .take(2)
            .collect();
        match &leaves[..] {
            [only] if only.layout.size() == whole.layout.size() => Ok(only.clone()),
            _ if matches!(self.layout, TypeLayout::Reference(_)) => Ok(self),
            [] => Err("a watch cannot read that type; a probe can".into()),
            _ => {
                let members = whole.member_names();
                Err(format!(
                    "it is not a number; add `:string`, or name one of its members: {members}"
                )
                .into())
            }
        }
    }

    /// Returns how to read the value as a number. `format` is the kind of number and its size in
    /// bytes. Without a format, the value's type decides.
    pub(crate) fn read_number(
        &self,
        format: Option<(NumberKind, u64)>,
    ) -> Result<Word, CaptureError> {
        let (number, size) = match (format, &self.layout) {
            (Some(format), _) => format,
            (_, TypeLayout::Scalar(number, size)) => (*number, *size),
            (_, TypeLayout::Pointer(_) | TypeLayout::Reference(_)) => (NumberKind::Unsigned, 8),
            (_, TypeLayout::Opaque) => (NumberKind::Signed, 8),
            _ => return Err("it is an array; give an index, `:string` or `:bytes`".into()),
        };
        let (operand, shift) = match self.location.piece_at(self.bit_offset) {
            Some((VariableLocation::Memory(address), offset)) => {
                (address.clone().plus((offset / 8) as i64).load(), offset % 8)
            }
            Some((VariableLocation::Value(value), offset)) => (value.clone(), offset),
            _ => return Err(CaptureError::OptimisedOut),
        };
        match self.bit_width.unwrap_or(size.saturating_mul(8)) {
            bits @ 1..=64 if shift <= 64 - bits => {
                Ok(Word { operand, shift: shift as u8, bits: bits as u8, number })
            }
            _ => Err("a watch reads numbers of up to 64 bits".into()),
        }
    }

    /// Returns the address and the extent of the data that `:string` or `:bytes` reads.
    pub(crate) fn contents(self, is_text: bool) -> Result<(Operand, BlockExtent), CaptureError> {
        let whole = self.follow_references()?;
        if let Ok(container) = whole.clone().follow_to_record()
            && let Some(first) = container.first_element()?
        {
            let length = container.nested_members().find(|member| {
                member.name.as_deref().is_some_and(|name| LENGTH_MEMBERS.contains(&name))
            });
            let extent = if let Some(length) = length
                && let Some(element_size) = first.layout.size()
            {
                BlockExtent::Counted { count: length.value.read_number(None)?, element_size }
            } else if is_text {
                return Err("its type does not store a length; give one, as in `:bytes(16)`".into());
            } else {
                BlockExtent::Uncounted { limit: None }
            };
            return Ok((first.address()?, extent));
        }
        match &whole.layout {
            TypeLayout::Record(_) if is_text => {
                Err("a watch cannot find the text in that type; a probe can".into())
            }
            TypeLayout::Array(..) | TypeLayout::Record(_) => {
                Ok((whole.address()?, BlockExtent::Uncounted { limit: whole.layout.size() }))
            }
            _ if whole.is_array => Ok((whole.address()?, BlockExtent::Uncounted { limit: None })),
            TypeLayout::Pointer(_) | TypeLayout::Opaque | TypeLayout::Scalar(_, 8) => {
                let address = whole.dereference(TypeLayout::Opaque)?.address()?;
                Ok((address, BlockExtent::Uncounted { limit: None }))
            }
            _ => Err(NOT_INDEXABLE.into()),
        }
    }

    /// Returns the first element of a string, a slice, a vector or a smart pointer. Returns `None`
    /// for any other type.
    fn first_element(&self) -> Result<Option<Self>, CaptureError> {
        let TypeLayout::Record(record) = &self.layout else { return Ok(None) };
        let name = record.qualified_name().unwrap_or_default();
        let name = name.trim_start_matches("std::").trim_start_matches("__cxx11::");
        // `vector<bool>` packs its elements into bits.
        if !CONTAINER_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            || name.starts_with("vector<bool,")
        {
            return Ok(None);
        }
        // The pointer in a Rust `Vec` points to bytes, so the type parameter gives the element
        // type.
        let mut element_type = None;
        if name.starts_with("alloc::vec::") {
            let mut children = record.children().into_iter();
            let parameter =
                children.find(|child| child.tag() == gimli::DW_TAG_template_type_parameter);
            element_type = parameter.and_then(|parameter| parameter.type_die());
        }
        for FoundMember { value, .. } in self.nested_members() {
            if let TypeLayout::Pointer(target) = &value.layout {
                let layout = TypeLayout::of(element_type.or(target.clone()));
                return value.dereference(layout).map(Some);
            }
        }
        Ok(None)
    }

    /// Returns the members that source code can name directly: the record's own, and those of its
    /// base classes and anonymous members.
    fn visible_members(&self) -> impl Iterator<Item = FoundMember<'a>> {
        self.search_members(|member| member.name.is_none())
    }

    /// Returns the members at every level of nesting.
    fn nested_members(&self) -> impl Iterator<Item = FoundMember<'a>> {
        self.search_members(|_| true)
    }

    /// Lists the names of the visible members, for an error message.
    fn member_names(&self) -> String {
        names::short_list(self.visible_members().filter_map(|member| member.name))
    }

    /// Visits a record's members depth first. A member for which `should_expand` holds is followed
    /// by its own members.
    fn search_members(
        &self,
        should_expand: fn(&RecordMember<'_>) -> bool,
    ) -> impl Iterator<Item = FoundMember<'a>> {
        let mut stack = Vec::new();
        self.push_members(&mut stack, should_expand);
        let members = std::iter::from_fn(move || {
            let member = stack.pop()?;
            if member.is_expanded {
                member.value.push_members(&mut stack, should_expand);
            }
            Some(member)
        });
        members.take(MAX_SEARCHED_MEMBERS)
    }

    /// Pushes a record's direct members so that the first one is on top of the stack.
    fn push_members(
        &self,
        stack: &mut Vec<FoundMember<'a>>,
        should_expand: fn(&RecordMember<'_>) -> bool,
    ) {
        let TypeLayout::Record(record) = &self.layout else { return };
        let mut members = record.members();
        // Named members come first, because they hide the members of base classes.
        members.sort_by_key(|member| member.name.is_none());
        for member in members.into_iter().rev() {
            let is_expanded = should_expand(&member);
            let value = Self {
                bit_offset: self.bit_offset.saturating_add(member.bit_offset),
                bit_width: member.bit_width,
                layout: TypeLayout::of(member.type_die),
                ..self.clone()
            };
            stack.push(FoundMember { name: member.name, value, is_expanded });
        }
    }

    /// Returns the value's address. It fails for a value that is not in memory.
    fn address(&self) -> Result<Operand, CaptureError> {
        match self.location.piece_at(self.bit_offset) {
            Some((VariableLocation::Memory(address), offset)) => {
                Ok(address.clone().plus((offset / 8) as i64))
            }
            _ => Err(CaptureError::OptimisedOut),
        }
    }
}
