//! From a capture such as `request->path:string` to the loads that read it.

use store_agent::monitoring::{Base, Number, Operand, Read, Word};

use crate::dwarf::DEPTH;
use crate::location::Location;
use crate::scope::{Problem, Scope};
use crate::syntax::{Capture, Format, Length, Path, Step};
use crate::types::{Member, Shape};
use crate::{Result, names};

/// What the strings, slices and vectors of C++ and Rust call their lengths.
const LENGTHS: [&str; 4] = ["length", "len", "_M_string_length", "_M_len"];
/// How many members a search of one record looks at.
const SEARCH_LIMIT: usize = 4096;
/// The kernel's parser takes no longer chain.
const LOAD_LIMIT: usize = 6;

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

impl<'a> Scope<'a> {
    pub(crate) fn read(&self, capture: &Capture) -> Result<Read, Problem> {
        let object = self.object(&capture.path)?;
        let read = match &capture.format {
            Format::Own => Read::Word(object.unwrapped()?.word(None)?),
            Format::Number(number, size) => {
                Read::Word(object.unwrapped()?.word(Some((*number, *size)))?)
            }
            Format::Block { is_text, length } => {
                let (address, own, is_counted) = object.block()?;
                let length = match length {
                    Some(Length::Fixed(length)) => Some(constant(*length)),
                    Some(Length::Of(path)) => Some(self.object(path)?.unwrapped()?.word(None)?),
                    None if *is_text || own.is_some() => None,
                    None => {
                        return Err(wrong(
                            "say how many bytes, as in `:bytes(16)` or `:bytes(arg2)`",
                        ));
                    }
                };
                let is_terminated = *is_text && length.is_none() && !is_counted;
                Read::Block { address, length: length.or(own), is_terminated, is_text: *is_text }
            }
        };
        let is_short = read.operands().all(|it| it.loads.len() < LOAD_LIMIT);
        if is_short { Ok(read) } else { Err(wrong("it goes through too many pointers")) }
    }

    fn object(&self, path: &Path) -> Result<Object<'a>, Problem> {
        path.steps.iter().try_fold(self.find(&path.name)?, |object, step| match step {
            Step::Follow => object.referent()?.element(0),
            Step::Index(index) => object.referent()?.element(*index),
            Step::Member(name) => {
                self.binary.need_dwarf("a member's name")?;
                object.record()?.member(name)
            }
        })
    }
}

impl<'a> Object<'a> {
    pub(crate) fn new(location: Location, shape: Shape<'a>) -> Self {
        Self { location, offset: 0, bits: None, shape, is_array: false }
    }

    /// What a reference of C++ stands for.
    fn referent(self) -> Result<Self, Problem> {
        match &self.shape {
            Shape::Reference(kind) => self.target(Shape::of(kind.clone())),
            _ => Ok(self),
        }
    }

    /// What a pointer points at.
    fn target(&self, shape: Shape<'a>) -> Result<Self, Problem> {
        let word = self.word(Some((Number::Unsigned, 8)))?;
        Ok(Self::new(Location::Memory(word.operand), shape))
    }

    fn element(self, index: u64) -> Result<Self, Problem> {
        let first = match &self.shape {
            Shape::Pointer(kind) => self.target(Shape::of(kind.clone()))?,
            Shape::Opaque if !self.is_array => self.target(Shape::Opaque)?,
            Shape::Opaque => Self { is_array: false, ..self },
            Shape::Array(kind, lengths) if lengths.len() > 1 => {
                Self { shape: Shape::Array(kind.clone(), lengths[1..].into()), ..self }
            }
            Shape::Array(kind, _) => Self { shape: Shape::of(Some(kind.clone())), ..self },
            // A smart pointer, a slice or a vector.
            Shape::Record(_) if let Some(pointer) = self.pointer() => {
                return pointer.element(index);
            }
            _ => return Err(wrong("that is not a pointer or an array")),
        };
        let size = first.shape.size().unwrap_or(8);
        let offset =
            size.checked_mul(index).and_then(|it| it.checked_mul(8)?.checked_add(first.offset));
        Ok(Self { offset: offset.ok_or_else(|| wrong("that index is too large"))?, ..first })
    }

    /// Itself, or what it points at.
    fn record(mut self) -> Result<Self, Problem> {
        for _ in 0..LOAD_LIMIT {
            match &self.shape {
                Shape::Pointer(kind) | Shape::Reference(kind) => {
                    self = self.target(Shape::of(kind.clone()))?
                }
                Shape::Record(_) => return Ok(self),
                _ => break,
            }
        }
        Err(wrong("that has no members"))
    }

    fn member(self, name: &str) -> Result<Self, Problem> {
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
            let members =
                if let Shape::Record(die) = &whole.shape { die.members() } else { Vec::new() };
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

    /// The first within a record, but for that to its virtual functions.
    fn pointer(&self) -> Option<Self> {
        let mut parts = self
            .parts(|_| true)
            .filter(|(name, _)| !name.as_ref().is_some_and(|it| it.starts_with("_vptr")));
        parts.find(|(_, part)| matches!(part.shape, Shape::Pointer(_))).map(|(_, part)| part)
    }

    /// The one number in an atomic, a cell, or another such wrapper.
    fn unwrapped(self) -> Result<Self, Problem> {
        let whole = self.referent()?;
        if !matches!(whole.shape, Shape::Record(_)) {
            return Ok(whole);
        }
        let leaves = whole.parts(|_| true).filter(|(_, it)| !matches!(it.shape, Shape::Record(_)));
        let mut leaves: Vec<_> = leaves.take(DEPTH).collect();
        leaves
            .pop()
            .filter(|(_, it)| leaves.is_empty() && it.shape.size() == whole.shape.size())
            .map(|it| it.1)
            .ok_or_else(|| {
                let known =
                    names::some(whole.parts(|member| member.name.is_none()).filter_map(|it| it.0));
                format!("it is not a number; add `:string`, or name one of its members: {known}")
                    .into()
            })
    }

    fn word(&self, format: Option<(Number, u64)>) -> Result<Word, Problem> {
        let (number, size) = match (format, &self.shape) {
            (Some(format), _) => format,
            (_, Shape::Scalar(number, size)) => (*number, *size),
            (_, Shape::Pointer(_) | Shape::Reference(_)) => (Number::Unsigned, 8),
            (_, Shape::Opaque) => (Number::Signed, 8),
            _ => return Err(wrong("it is an array; give an index, `:string` or `:bytes`")),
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
            _ => Err(wrong("a watch reads numbers of up to 64 bits")),
        }
    }

    /// Where its bytes are, how many there are at most, and whether all of those count.
    fn block(self) -> Result<(Operand, Option<Word>, bool), Problem> {
        let whole = self.referent()?;
        let here = || match whole.location.at(whole.offset) {
            Some((Location::Memory(address), offset)) => {
                Ok(address.clone().plus((offset / 8) as i64))
            }
            _ => Err(Problem::OptimisedOut),
        };
        let address =
            |pointer: &Self| pointer.word(Some((Number::Unsigned, 8))).map(|word| word.operand);
        let record = whole.clone().record().ok();
        let length = record.as_ref().and_then(|it| {
            it.parts(|_| true)
                .find(|(name, _)| name.as_deref().is_some_and(|it| LENGTHS.contains(&it)))
        });
        match (&whole.shape, record.and_then(|it| it.pointer()).zip(length)) {
            (_, Some((pointer, (_, length)))) => {
                Ok((address(&pointer)?, Some(length.word(None)?), true))
            }
            (Shape::Array(..) | Shape::Record(_), _) => {
                Ok((here()?, whole.shape.size().map(constant), false))
            }
            _ if whole.is_array => Ok((here()?, None, false)),
            (Shape::Pointer(_) | Shape::Opaque | Shape::Scalar(_, 8), _) => {
                Ok((address(&whole)?, None, false))
            }
            _ => Err(wrong("that is not a pointer or an array")),
        }
    }
}

fn constant(value: u64) -> Word {
    let operand = Operand::new(Base::Zero, value.cast_signed());
    Word { operand, shift: 0, bits: 64, number: Number::Unsigned }
}

fn wrong(why: &str) -> Problem {
    Problem::Wrong(why.into())
}
