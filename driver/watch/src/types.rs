//! Interprets DWARF's types: how a value of a type is laid out in memory, and how the type's name
//! is written.

use gimli::AttributeValue;
use store_agent::monitoring::NumberKind;

use crate::dwarf::{Die, MAX_DEPTH};

/// The layout of a type, with typedefs and qualifiers such as `const` removed.
#[derive(Clone)]
pub(crate) enum TypeLayout<'a> {
    /// A kind of number, and its size in bytes.
    Scalar(NumberKind, u64),
    /// A pointer to the given type. `None` stands for `void`.
    Pointer(Option<Die<'a>>),
    /// A C++ or Rust reference to the given type.
    Reference(Option<Die<'a>>),
    /// An array's element type, and the length of each dimension if it is known.
    Array(Die<'a>, Vec<Option<u64>>),
    /// A struct, a class or a union.
    Record(Die<'a>),
    /// `void`, a function, or a type that is not known.
    Opaque,
}

/// A data member or a base class of a record.
pub(crate) struct RecordMember<'a> {
    /// `None` for a base class and for an anonymous member.
    pub name: Option<String>,
    pub type_die: Option<Die<'a>>,
    /// The offset from the start of the record.
    pub bit_offset: u64,
    /// The width of the member, if it is a bit-field.
    pub bit_width: Option<u64>,
}

impl<'a> TypeLayout<'a> {
    /// Returns the layout of a type. `None` stands for `void`.
    pub(crate) fn of(type_die: Option<Die<'a>>) -> Self {
        let mut chain = std::iter::successors(type_die, Die::type_die).take(MAX_DEPTH);
        chain.find_map(|die| Self::defined_by(&die)).unwrap_or(Self::Opaque)
    }

    /// Returns the layout that an entry itself defines. Returns `None` for an entry, such as a
    /// typedef, that has the layout of the type which it refers to.
    fn defined_by(die: &Die<'a>) -> Option<Self> {
        let size = die.number(gimli::DW_AT_byte_size);
        Some(match die.tag() {
            gimli::DW_TAG_base_type => Self::Scalar(number_kind(die), size?),
            gimli::DW_TAG_enumeration_type if die.type_die().is_none() => {
                Self::Scalar(NumberKind::Signed, size?)
            }
            // rustc describes a reference as a pointer whose name starts with `&`.
            gimli::DW_TAG_pointer_type if die.name().is_some_and(|name| name.starts_with('&')) => {
                Self::Reference(die.type_die())
            }
            gimli::DW_TAG_pointer_type => Self::Pointer(die.type_die()),
            gimli::DW_TAG_reference_type | gimli::DW_TAG_rvalue_reference_type => {
                Self::Reference(die.type_die())
            }
            gimli::DW_TAG_array_type => Self::Array(die.type_die()?, dimensions(die)),
            gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type | gimli::DW_TAG_union_type => {
                Self::Record(die.definition())
            }
            gimli::DW_TAG_subroutine_type => Self::Opaque,
            _ => return None,
        })
    }

    /// Returns the size in bytes, if it is known.
    pub(crate) fn size(&self) -> Option<u64> {
        let mut layout = self.clone();
        let mut count = 1u64;
        for _ in 0..MAX_DEPTH {
            match layout {
                Self::Scalar(_, size) => return count.checked_mul(size),
                Self::Pointer(_) | Self::Reference(_) => return count.checked_mul(8),
                Self::Record(die) => return count.checked_mul(die.number(gimli::DW_AT_byte_size)?),
                Self::Array(element, lengths) => {
                    for length in lengths {
                        count = count.checked_mul(length?)?;
                    }
                    layout = Self::of(Some(element));
                }
                Self::Opaque => break,
            }
        }
        None
    }
}

impl<'a> Die<'a> {
    /// Returns the data members and the base classes of a record. Static members are left out.
    pub(crate) fn members(&self) -> Vec<RecordMember<'a>> {
        self.children()
            .iter()
            .filter(|child| matches!(child.tag(), gimli::DW_TAG_member | gimli::DW_TAG_inheritance))
            .filter(|child| !child.entry.has_attr(gimli::DW_AT_declaration))
            .filter_map(Self::as_member)
            .collect()
    }

    /// Returns the value of an enumerator or of a constant.
    pub(crate) fn constant_value(&self) -> Option<i128> {
        let origin = self.origin_with(gimli::DW_AT_const_value)?;
        let value = origin.entry.attr_value(gimli::DW_AT_const_value)?;
        value.udata_value().map(i128::from).or(value.sdata_value().map(i128::from))
    }

    /// Returns the entry that lists a record's members. A compilation unit that uses a record only
    /// through pointers merely declares it, so the definition may be in another unit.
    fn definition(&self) -> Self {
        if !self.entry.has_attr(gimli::DW_AT_declaration) {
            return self.clone();
        }
        let name = self.name();
        let qualified_name = self.qualified_name();
        let is_definition = |candidate: &Self| {
            candidate.tag() != gimli::DW_TAG_typedef
                && candidate.name() == name
                && candidate.qualified_name() == qualified_name
        };
        self.dwarf.types().find(is_definition).unwrap_or_else(|| self.clone())
    }

    /// Reads a member's entry. Returns `None` if its offset is not a constant.
    fn as_member(&self) -> Option<RecordMember<'a>> {
        let mut bit_offset = if self.entry.has_attr(gimli::DW_AT_data_member_location) {
            self.number(gimli::DW_AT_data_member_location)?.checked_mul(8)?
        } else {
            self.number(gimli::DW_AT_data_bit_offset).unwrap_or(0)
        };
        let bit_width = self.number(gimli::DW_AT_bit_size);
        // Before DWARF 5, a bit-field's offset is counted from the most significant bit of its
        // word.
        if let Some(bits_above) = self.number(gimli::DW_AT_bit_offset) {
            let word_bits = self.number(gimli::DW_AT_byte_size)?.checked_mul(8)?;
            let bits_below = word_bits.checked_sub(bits_above.checked_add(bit_width?)?)?;
            bit_offset = bit_offset.checked_add(bits_below)?;
        }
        Some(RecordMember { name: self.name(), type_die: self.type_die(), bit_offset, bit_width })
    }
}

/// Writes a type's name in the style of C, such as `const char * const`. `None` stands for `void`.
pub(crate) fn type_name(type_die: Option<Die<'_>>) -> String {
    // Follow the unnamed types, such as pointers and qualifiers, to the first type that has a name.
    let mut modifiers = Vec::new();
    let mut base_name = "void".to_owned();
    for die in std::iter::successors(type_die, Die::type_die).take(MAX_DEPTH) {
        if let Some(name) = die.qualified_name() {
            base_name = name;
            break;
        }
        if die.tag() == gimli::DW_TAG_enumeration_type {
            base_name = "enum {…}".into();
            break;
        }
        modifiers.push(die);
    }
    modifiers.iter().rev().fold(base_name, apply_modifier)
}

/// Returns the name of the unnamed type `die`, given the name of the type that it refers to.
fn apply_modifier(inner: String, die: &Die<'_>) -> String {
    let qualified = |qualifier| {
        if inner.ends_with('*') {
            format!("{inner} {qualifier}")
        } else {
            format!("{qualifier} {inner}")
        }
    };
    match die.tag() {
        gimli::DW_TAG_pointer_type if inner.ends_with('*') => inner + "*",
        gimli::DW_TAG_pointer_type => inner + " *",
        gimli::DW_TAG_reference_type => inner + " &",
        gimli::DW_TAG_rvalue_reference_type => inner + " &&",
        gimli::DW_TAG_const_type => qualified("const"),
        gimli::DW_TAG_volatile_type => qualified("volatile"),
        gimli::DW_TAG_atomic_type => qualified("_Atomic"),
        gimli::DW_TAG_array_type => {
            dimensions(die).iter().fold(inner, |name, length| match length {
                Some(length) => format!("{name}[{length}]"),
                None => name + "[]",
            })
        }
        gimli::DW_TAG_subroutine_type => inner + " (…)",
        gimli::DW_TAG_union_type => "union {…}".into(),
        gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type => "struct {…}".into(),
        _ => inner,
    }
}

fn number_kind(base_type: &Die<'_>) -> NumberKind {
    match base_type.entry.attr_value(gimli::DW_AT_encoding) {
        Some(AttributeValue::Encoding(gimli::DW_ATE_signed | gimli::DW_ATE_signed_char)) => {
            NumberKind::Signed
        }
        Some(AttributeValue::Encoding(gimli::DW_ATE_boolean)) => NumberKind::Bool,
        Some(AttributeValue::Encoding(gimli::DW_ATE_float)) => NumberKind::Float,
        _ => NumberKind::Unsigned,
    }
}

/// Returns the length of each dimension of an array type.
fn dimensions(array: &Die<'_>) -> Vec<Option<u64>> {
    let length = |dimension: &Die<'_>| {
        dimension
            .number(gimli::DW_AT_count)
            .or_else(|| dimension.number(gimli::DW_AT_upper_bound)?.checked_add(1))
    };
    array.children().iter().map(length).collect()
}
