//! What a type's values are made of, and what it is called.

use gimli::AttributeValue;
use store_agent::monitoring::Number;

use crate::dwarf::{DEPTH, Die};

/// A type without its other names and its qualifiers.
#[derive(Clone)]
pub(crate) enum Shape<'a> {
    /// Its size is in bytes.
    Scalar(Number, u64),
    /// To `void`, for `None`.
    Pointer(Option<Die<'a>>),
    Reference(Option<Die<'a>>),
    /// Of elements of that type, with the length of each dimension.
    Array(Die<'a>, Vec<Option<u64>>),
    Record(Die<'a>),
    /// `void`, and a function.
    Opaque,
}

pub(crate) struct Member<'a> {
    pub name: Option<String>,
    pub kind: Option<Die<'a>>,
    /// In bits.
    pub offset: u64,
    /// For a bit-field.
    pub bits: Option<u64>,
}

impl<'a> Shape<'a> {
    pub(crate) fn of(kind: Option<Die<'a>>) -> Self {
        let mut chain = std::iter::successors(kind, Die::kind).take(DEPTH);
        chain.find_map(|die| Self::own(&die)).unwrap_or(Self::Opaque)
    }

    /// `None` if it is that of the type which it refers to.
    fn own(die: &Die<'a>) -> Option<Self> {
        let size = die.number(gimli::DW_AT_byte_size);
        Some(match die.tag() {
            gimli::DW_TAG_base_type => Self::Scalar(number(die), size?),
            gimli::DW_TAG_enumeration_type if die.kind().is_none() => {
                Self::Scalar(Number::Signed, size?)
            }
            gimli::DW_TAG_pointer_type if die.name().is_some_and(|it| it.starts_with('&')) => {
                Self::Reference(die.kind())
            }
            gimli::DW_TAG_pointer_type => Self::Pointer(die.kind()),
            gimli::DW_TAG_reference_type | gimli::DW_TAG_rvalue_reference_type => {
                Self::Reference(die.kind())
            }
            gimli::DW_TAG_array_type => Self::Array(die.kind()?, dimensions(die)),
            gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type | gimli::DW_TAG_union_type => {
                Self::Record(die.definition())
            }
            gimli::DW_TAG_subroutine_type => Self::Opaque,
            _ => return None,
        })
    }

    /// In bytes.
    pub(crate) fn size(&self) -> Option<u64> {
        let (mut shape, mut count) = (self.clone(), 1u64);
        for _ in 0..DEPTH {
            match shape {
                Self::Scalar(_, size) => return count.checked_mul(size),
                Self::Pointer(_) | Self::Reference(_) => return count.checked_mul(8),
                Self::Record(die) => return count.checked_mul(die.number(gimli::DW_AT_byte_size)?),
                Self::Array(element, lengths) => {
                    count =
                        lengths.iter().try_fold(count, |count, it| count.checked_mul((*it)?))?;
                    shape = Self::of(Some(element));
                }
                Self::Opaque => break,
            }
        }
        None
    }
}

impl<'a> Die<'a> {
    /// A unit that uses a record only through pointers leaves its members to another.
    fn definition(&self) -> Self {
        if !self.entry.has_attr(gimli::DW_AT_declaration) {
            return self.clone();
        }
        let (name, full) = (self.name(), self.full_name());
        let is_it = |it: &Self| {
            it.tag() != gimli::DW_TAG_typedef && it.name() == name && it.full_name() == full
        };
        self.dwarf.types().find(is_it).unwrap_or_else(|| self.clone())
    }

    /// A record's, with its bases, which have no name.
    pub(crate) fn members(&self) -> Vec<Member<'a>> {
        let is_member =
            |die: &Self| [gimli::DW_TAG_member, gimli::DW_TAG_inheritance].contains(&die.tag());
        let members = self.children().into_iter().filter(is_member);
        let members = members.filter(|die| !die.entry.has_attr(gimli::DW_AT_declaration));
        let members = members.filter_map(|die| {
            let start = match die.entry.has_attr(gimli::DW_AT_data_member_location) {
                true => die.number(gimli::DW_AT_data_member_location)?.checked_mul(8)?,
                false => die.number(gimli::DW_AT_data_bit_offset).unwrap_or(0),
            };
            let bits = die.number(gimli::DW_AT_bit_size);
            // Before DWARF 5, a bit-field is counted from the top of its word.
            let within = match die.number(gimli::DW_AT_bit_offset) {
                Some(top) => die
                    .number(gimli::DW_AT_byte_size)?
                    .checked_mul(8)?
                    .checked_sub(top.checked_add(bits?)?)?,
                None => 0,
            };
            Some(Member {
                name: die.name(),
                kind: die.kind(),
                offset: start.checked_add(within)?,
                bits,
            })
        });
        members.collect()
    }

    /// The value of an enumerator, or of a constant.
    pub(crate) fn constant(&self) -> Option<i128> {
        let value =
            self.with(gimli::DW_AT_const_value)?.entry.attr_value(gimli::DW_AT_const_value)?;
        value.udata_value().map(i128::from).or(value.sdata_value().map(i128::from))
    }
}

/// In the manner of C, with each qualifier after what it qualifies if that is a pointer.
pub(crate) fn name(kind: Option<Die<'_>>) -> String {
    let mut chain = Vec::new();
    let mut name = "void".to_owned();
    for die in std::iter::successors(kind, Die::kind).take(DEPTH) {
        match die.full_name() {
            Some(own) => name = own,
            None if die.tag() == gimli::DW_TAG_enumeration_type => name = "enum {…}".into(),
            None => {
                chain.push(die);
                continue;
            }
        }
        break;
    }
    chain.iter().rev().fold(name, |inner, die| {
        let qualified = |word| {
            if inner.ends_with('*') { format!("{inner} {word}") } else { format!("{word} {inner}") }
        };
        match die.tag() {
            gimli::DW_TAG_pointer_type if inner.ends_with('*') => inner + "*",
            gimli::DW_TAG_pointer_type => inner + " *",
            gimli::DW_TAG_reference_type => inner + " &",
            gimli::DW_TAG_rvalue_reference_type => inner + " &&",
            gimli::DW_TAG_const_type => qualified("const"),
            gimli::DW_TAG_volatile_type => qualified("volatile"),
            gimli::DW_TAG_atomic_type => qualified("_Atomic"),
            gimli::DW_TAG_array_type => dimensions(die).iter().fold(inner, |name, length| {
                format!("{name}[{}]", length.map(|it| it.to_string()).unwrap_or_default())
            }),
            gimli::DW_TAG_subroutine_type => inner + " (…)",
            gimli::DW_TAG_union_type => "union {…}".into(),
            gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type => "struct {…}".into(),
            _ => inner,
        }
    })
}

fn number(die: &Die<'_>) -> Number {
    match die.entry.attr_value(gimli::DW_AT_encoding) {
        Some(AttributeValue::Encoding(gimli::DW_ATE_signed | gimli::DW_ATE_signed_char)) => {
            Number::Signed
        }
        Some(AttributeValue::Encoding(gimli::DW_ATE_boolean)) => Number::Bool,
        Some(AttributeValue::Encoding(gimli::DW_ATE_float)) => Number::Float,
        _ => Number::Unsigned,
    }
}

fn dimensions(array: &Die<'_>) -> Vec<Option<u64>> {
    let last = |it: &Die<'_>| it.number(gimli::DW_AT_upper_bound)?.checked_add(1);
    array.children().iter().map(|it| it.number(gimli::DW_AT_count).or_else(|| last(it))).collect()
}
