//! Finds the parts of a variable by its type.

use store_agent::monitoring::{Number, Operand, Word};

use crate::dwarf::DEPTH;
use crate::location::Location;
use crate::scope::Problem;
use crate::types::{Member, Shape};
use crate::{Result, names};

/// How the names start of the records of C++ and Rust whose first pointer leads to their elements.
const HOLDERS: [&str; 14] = [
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
/// What those call their lengths.
const LENGTHS: [&str; 4] = ["length", "len", "_M_string_length", "_M_len"];
/// How many members a search of one record looks at.
const SEARCH_LIMIT: usize = 4096;

/// Bytes in memory.
pub(crate) enum Extent {
    /// They end with a NUL, or at this limit.
    Open(Option<u64>),
    /// So many elements, of this size each.
    Counted(Word, u64),
}

/// A variable, or a part of one.
#[derive(Clone)]
pub(crate) struct Object<'a> {
    pub location: Location,
    /// From there, in bits.
    pub offset: u64,
    /// For a bit-field.
    pub bits: Option<u64>,
    /// [`Shape::Opaque`] if that is not known.
    pub shape: Shape<'a>,
    /// For one that is known by its symbol alone: it is not a pointer.
    pub is_array: bool,
}

impl<'a> Object<'a> {
    pub(crate) fn new(location: Location, shape: Shape<'a>) -> Self {
        Self { location, offset: 0, bits: None, shape, is_array: false }
    }

    /// What a reference stands for.
    pub(crate) fn referent(self) -> Result<Self, Problem> {
        (0..DEPTH).try_fold(self, |object, _| match &object.shape {
            Shape::Reference(kind) => object.target(Shape::of(kind.clone())),
            _ => Ok(object),
        })
    }

    /// What a pointer points at.
    pub(crate) fn target(&self, shape: Shape<'a>) -> Result<Self, Problem> {
        let word = self.word(Some((Number::Unsigned, 8)))?;
        Ok(Self::new(Location::Memory(word.operand), shape))
    }

    pub(crate) fn element(self, index: u64) -> Result<Self, Problem> {
        let first = match &self.shape {
            Shape::Pointer(kind) => self.target(Shape::of(kind.clone()))?,
            Shape::Opaque if !self.is_array => self.target(Shape::Opaque)?,
            Shape::Opaque => Self { is_array: false, ..self },
            Shape::Array(kind, lengths) if lengths.len() > 1 => {
                Self { shape: Shape::Array(kind.clone(), lengths[1..].into()), ..self }
            }
            Shape::Array(kind, _) => Self { shape: Shape::of(Some(kind.clone())), ..self },
            Shape::Record(_) => {
                self.first()?.ok_or("a watch cannot find the elements of that type; a probe can")?
            }
            _ => return Err("that is not a pointer or an array".into()),
        };
        let size = first.shape.size().unwrap_or(8);
        let offset =
            size.checked_mul(index).and_then(|it| it.checked_mul(8)?.checked_add(first.offset));
        Ok(Self { offset: offset.ok_or("that index is too large")?, ..first })
    }

    /// Itself, or what it points at.
    pub(crate) fn record(mut self) -> Result<Self, Problem> {
        for _ in 0..DEPTH {
            match &self.shape {
                Shape::Pointer(kind) | Shape::Reference(kind) => {
                    self = self.target(Shape::of(kind.clone()))?
                }
                Shape::Record(_) => return Ok(self),
                _ => break,
            }
        }
        Err("that has no members".into())
    }

    pub(crate) fn member(self, name: &str) -> Result<Self, Problem> {
        // Rust numbers the fields of a tuple so.
        let is_it = |it: &str| it == name || it.strip_prefix("__") == Some(name);
        let all: Vec<_> = self.parts(|member| member.name.is_none()).collect();
        let found = all.iter().find(|(name, _)| name.as_deref().is_some_and(is_it));
        found.map(|(_, it)| it.clone()).ok_or_else(|| {
            let known = names::some(all.iter().flat_map(|(name, _)| name));
            format!("there is no member '{name}' there, only: {known}").into()
        })
    }

    /// The members of a record, each with its name, and before its own if `is_opened`.
    fn parts(
        &self,
        is_opened: impl Fn(&Member<'_>) -> bool,
    ) -> impl Iterator<Item = (Option<String>, Self)> {
        let open = move |whole: &Self| {
            let mut members =
                if let Shape::Record(die) = &whole.shape { die.members() } else { Vec::new() };
            // Its own hide those of its bases.
            members.sort_by_key(|member| member.name.is_none());
            let parts = members.into_iter().rev().map(|member| {
                let (offset, shape) =
                    (whole.offset.saturating_add(member.offset), Shape::of(member.kind.clone()));
                (
                    is_opened(&member),
                    member.name,
                    Self { offset, bits: member.bits, shape, ..whole.clone() },
                )
            });
            parts.collect::<Vec<_>>()
        };
        let mut stack = open(self);
        let all = std::iter::from_fn(move || {
            let (is_opened, name, part) = stack.pop()?;
            stack.extend(is_opened.then(|| open(&part)).into_iter().flatten());
            Some((name, part))
        });
        all.take(SEARCH_LIMIT)
    }

    /// The first element of a string, a slice, a vector or a smart pointer.
    fn first(&self) -> Result<Option<Self>, Problem> {
        let Shape::Record(die) = &self.shape else { return Ok(None) };
        let name = die.full_name().unwrap_or_default();
        let name = name.trim_start_matches("std::").trim_start_matches("__cxx11::");
        let is_holder =
            HOLDERS.iter().any(|it| name.starts_with(it)) && !name.starts_with("vector<bool,");
        let pointer = self.parts(|_| true).find_map(|(_, part)| match part.shape.clone() {
            Shape::Pointer(kind) if is_holder => Some((part, kind)),
            _ => None,
        });
        // The pointer in a `Vec` is one to bytes.
        let parameter =
            die.children().into_iter().find(|it| it.tag() == gimli::DW_TAG_template_type_parameter);
        let own = parameter.filter(|_| name.starts_with("alloc::vec::")).and_then(|it| it.kind());
        pointer.map(|(pointer, kind)| pointer.target(Shape::of(own.or(kind)))).transpose()
    }

    /// The one number in an atomic, a cell, or another such wrapper. A reference to any other
    /// record is its address.
    pub(crate) fn unwrapped(self) -> Result<Self, Problem> {
        let whole = self.clone().referent()?;
        let leaves = whole.parts(|_| true).filter(|(_, it)| !matches!(it.shape, Shape::Record(_)));
        let mut leaves: Vec<_> = leaves.map(|(_, leaf)| leaf).take(2).collect();
        let known =
            || names::some(whole.parts(|member| member.name.is_none()).filter_map(|it| it.0));
        match (&whole.shape, leaves.pop()) {
            (_, Some(leaf)) if leaves.is_empty() && leaf.shape.size() == whole.shape.size() => {
                Ok(leaf)
            }
            (Shape::Record(_), _) if matches!(self.shape, Shape::Reference(_)) => Ok(self),
            (Shape::Record(_), None) => Err("a watch cannot read that type; a probe can".into()),
            (Shape::Record(_), _) => Err(format!(
                "it is not a number; add `:string`, or name one of its members: {}",
                known()
            )
            .into()),
            _ => Ok(whole),
        }
    }

    pub(crate) fn word(&self, format: Option<(Number, u64)>) -> Result<Word, Problem> {
        let (number, size) = match (format, &self.shape) {
            (Some(format), _) => format,
            (_, Shape::Scalar(number, size)) => (*number, *size),
            (_, Shape::Pointer(_) | Shape::Reference(_)) => (Number::Unsigned, 8),
            (_, Shape::Opaque) => (Number::Signed, 8),
            _ => return Err("it is an array; give an index, `:string` or `:bytes`".into()),
        };
        let (operand, shift) = match self.location.at(self.offset).ok_or(Problem::OptimisedOut)? {
            (Location::Memory(address), offset) => {
                (address.clone().plus((offset / 8) as i64).load(), offset % 8)
            }
            (Location::Value(value), offset) => (value.clone(), offset),
            _ => return Err(Problem::OptimisedOut),
        };
        match self.bits.unwrap_or(size.saturating_mul(8)) {
            bits @ 1..=64 if shift <= 64 - bits => {
                Ok(Word { operand, shift: shift as u8, bits: bits as u8, number })
            }
            _ => Err("a watch reads numbers of up to 64 bits".into()),
        }
    }

    /// Where its text or its bytes are.
    pub(crate) fn block(self, is_text: bool) -> Result<(Operand, Extent), Problem> {
        let whole = self.referent()?;
        let holder = whole.clone().record().ok();
        if let Some((holder, first)) =
            holder.as_ref().zip(holder.as_ref().map(Self::first).transpose()?.flatten())
        {
            let mut parts = holder.parts(|_| true);
            let length =
                parts.find(|(name, _)| name.as_deref().is_some_and(|it| LENGTHS.contains(&it)));
            let extent = match length.zip(first.shape.size()) {
                Some(((_, length), size)) => Extent::Counted(length.word(None)?, size),
                None if is_text => {
                    return Err("its length is not kept; give one, as in `:bytes(16)`".into());
                }
                None => Extent::Open(None),
            };
            return Ok((first.address()?, extent));
        }
        match &whole.shape {
            Shape::Record(_) if is_text => {
                Err("a watch cannot find the text in that type; a probe can".into())
            }
            Shape::Array(..) | Shape::Record(_) => {
                Ok((whole.address()?, Extent::Open(whole.shape.size())))
            }
            _ if whole.is_array => Ok((whole.address()?, Extent::Open(None))),
            Shape::Pointer(_) | Shape::Opaque | Shape::Scalar(_, 8) => {
                Ok((whole.target(Shape::Opaque)?.address()?, Extent::Open(None)))
            }
            _ => Err("that is not a pointer or an array".into()),
        }
    }

    fn address(&self) -> Result<Operand, Problem> {
        match self.location.at(self.offset) {
            Some((Location::Memory(address), offset)) => {
                Ok(address.clone().plus((offset / 8) as i64))
            }
            _ => Err(Problem::OptimisedOut),
        }
    }
}
