//! What a name stands for at one instruction.

use std::collections::BTreeSet;

use gimli::AttributeValue;
use object::elf::STT_TLS;
use store_agent::monitoring::{Base, Number, Operand};

use crate::dwarf::{DEPTH, Die};
use crate::location::{ARGUMENTS, Location, RSP, XMM0};
use crate::object::Object;
use crate::spots::{Spot, SpotKind};
use crate::types::Shape;
use crate::{Binary, Result, names};

pub(crate) struct Scope<'a> {
    pub binary: &'a Binary,
    pub spot: &'a Spot<'a>,
    pub address: u64,
    pub moment: Moment,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Moment {
    /// The first instruction of a function that is called.
    Entry,
    Inside,
    Return,
}

/// Why a capture cannot be read.
pub(crate) enum Problem {
    /// It cannot be anywhere.
    Wrong(String),
    OptimisedOut,
    /// It is a parameter, which the prologue has yet to put in its place.
    TooEarly,
    /// It is a parameter at the return, or the result before that.
    OtherMoment,
}

impl From<String> for Problem {
    fn from(why: String) -> Self {
        Self::Wrong(why)
    }
}

impl From<&str> for Problem {
    fn from(why: &str) -> Self {
        Self::Wrong(why.into())
    }
}

impl<'a> Scope<'a> {
    pub(crate) fn function(&self) -> Option<Die<'a>> {
        self.binary.die_of(self.spot.instance)
    }

    /// The assembler describes a function too, and knows nothing of its types.
    pub(crate) fn typed_function(&self) -> Option<Die<'a>> {
        self.function().filter(|it| it.language() != Some(gimli::DW_LANG_Mips_Assembler))
    }

    pub(crate) fn find(&self, name: &str) -> Result<Object<'a>, Problem> {
        if name == "return" {
            return self.result();
        }
        let parameters = self.function().map(|it| parameters(&it)).unwrap_or_default();
        let local = self.function().and_then(|it| self.local(&it, name, DEPTH));
        let named = parameters.iter().position(|it| it.name().is_some_and(|it| it == name));
        let number = name.strip_prefix("arg").and_then(|it| it.parse::<u16>().ok());
        match (local, named.or(number.map(usize::from))) {
            (Some(local), _) if self.binary.dwarf.is_global(local.id) => self.variable(&local),
            (Some(local), _) if self.spot.kind == SpotKind::Line => self.variable(&local),
            (_, Some(number)) => self.parameter(&parameters, number),
            (local, None) => self.global(name).map_err(|problem| match local {
                Some(_) => {
                    format!("{name} is a local variable, which a watch on a line can read").into()
                }
                None => problem,
            }),
        }
    }

    /// Whether a debugger would find nonsense in a parameter here.
    pub(crate) fn is_too_early(&self) -> bool {
        self.function().is_some_and(|it| parameters(&it).iter().any(|it| self.is_unset(it)))
    }

    fn is_unset(&self, parameter: &Die<'_>) -> bool {
        let is_fixed = matches!(
            parameter.entry.attr_value(gimli::DW_AT_location),
            Some(AttributeValue::Exprloc(_))
        );
        // A frame's base may be a register that the prologue is going to change.
        let has_frame = || {
            self.function().is_some_and(|it| {
                let base =
                    it.entry.attr_value(gimli::DW_AT_frame_base).and_then(|it| it.exprloc_value());
                base.is_some_and(|it| *it.0 != [gimli::DW_OP_call_frame_cfa.0])
            })
        };
        let is_in_frame =
            |it: &Location| matches!(it, Location::Memory(it) if it.base == Base::Register(RSP));
        self.moment == Moment::Entry
            && is_fixed
            && self
                .location(parameter)
                .is_some_and(|it| !it.is_set_at_entry() || is_in_frame(&it) && has_frame())
    }

    fn variable(&self, die: &Die<'a>) -> Result<Object<'a>, Problem> {
        let code = die.entry.attr_value(gimli::DW_AT_location).and_then(|it| it.exprloc_value());
        let marks = [gimli::DW_OP_form_tls_address.0, gimli::DW_OP_GNU_push_tls_address.0];
        let shape = match die.tag() {
            gimli::DW_TAG_enumerator => Shape::Scalar(Number::Signed, 8),
            _ => Shape::of(die.kind()),
        };
        match self.location(die) {
            Some(location) => Ok(Object::new(location, shape)),
            None if code.is_some_and(|it| it.0.last().is_some_and(|last| marks.contains(last))) => {
                Err(thread_local())
            }
            None => Err(Problem::OptimisedOut),
        }
    }

    fn parameter(&self, all: &[Die<'a>], number: usize) -> Result<Object<'a>, Problem> {
        if self.moment == Moment::Return {
            return Err(Problem::OtherMoment);
        }
        let Some(function) = self.typed_function() else {
            let location =
                self.by_convention(&vec![false; number + 1]).filter(|_| !self.is_reshaped());
            let location = location.ok_or(Problem::OptimisedOut)?;
            return Ok(Object::new(location, Shape::Opaque));
        };
        let Some(parameter) = all.get(number) else {
            let names = names::some(all.iter().map(|it| it.name().unwrap_or("_".into())));
            let name = function.name().unwrap_or_default();
            return Err(format!(
                "there is no arg{number} in {name}({names}); they count from arg0"
            )
            .into());
        };
        let is_float = |die: &Die<'_>| match Shape::of(die.kind()) {
            Shape::Scalar(number, ..=8) => Some(number == Number::Float),
            Shape::Pointer(_) | Shape::Reference(_) => Some(false),
            _ => None,
        };
        // Only a function that others may call is bound to the convention, and Rust has its own.
        let is_bound = function.with(gimli::DW_AT_external).is_some()
            && !self.is_reshaped()
            && !matches!(Shape::of(function.kind()), Shape::Record(_))
            && function.language() != Some(gimli::DW_LANG_Rust)
            && !self.binary.elf.is_go;
        let floats =
            all[..=number].iter().map(is_float).collect::<Option<Vec<_>>>().filter(|_| is_bound);
        let usual = floats.as_deref().and_then(|floats| self.by_convention(floats));
        let usual = usual.map(|location| Object::new(location, Shape::of(parameter.kind())));
        match self.is_unset(parameter) {
            // A uprobe can read a floating-point number only once that is in memory.
            true => usual.filter(|_| is_float(parameter) == Some(false)).ok_or(Problem::TooEarly),
            false => self.variable(parameter).or_else(|problem| usual.ok_or(problem)),
        }
    }

    /// Whether the compiler may have dropped parameters, or the result, since it knows all callers.
    pub(crate) fn is_reshaped(&self) -> bool {
        let convention =
            self.function().and_then(|it| it.entry.attr_value(gimli::DW_AT_calling_convention));
        let is_clone =
            |symbol: &str| [".isra.", ".constprop."].iter().any(|it| symbol.contains(it));
        matches!(convention, Some(AttributeValue::CallingConvention(gimli::DW_CC_nocall)))
            || self.spot.function.is_some_and(|it| is_clone(&it.symbol))
    }

    /// For the last of some scalar parameters, of which those that are `true` are floating-point.
    fn by_convention(&self, floats: &[bool]) -> Option<Location> {
        let (mut integers, mut vectors) = (ARGUMENTS.into_iter(), XMM0..XMM0 + 8);
        let mut stack = (1..).map(|slot| Operand::new(Base::Register(RSP), 8 * slot));
        let all = floats.iter().map(|is_float| {
            match if *is_float { vectors.next() } else { integers.next() } {
                Some(register) => Some(Location::register(register)),
                None => stack.next().map(Location::Memory),
            }
        });
        all.fold(None, |_, last| last).filter(|_| self.moment == Moment::Entry)
    }

    fn result(&self) -> Result<Object<'a>, Problem> {
        if self.moment != Moment::Return {
            return Err(Problem::OtherMoment);
        }
        if self.is_reshaped() {
            return Err(Problem::OptimisedOut);
        }
        let Some(function) = self.typed_function() else {
            return Ok(Object::new(Location::register(0), Shape::Opaque));
        };
        let (kind, name) =
            (crate::types::name(function.kind()), function.name().unwrap_or_default());
        let shape = Shape::of(function.kind());
        let location = match &shape {
            Shape::Scalar(Number::Float, _) => Location::register(XMM0),
            Shape::Scalar(..) | Shape::Pointer(_) | Shape::Reference(_) => Location::register(0),
            Shape::Record(_) if kind == "&str" || kind.starts_with("&[") => {
                Location::Pieces([0, 1].map(|it| (64, Some(Location::register(it)))).into())
            }
            // The caller has made room for it, and gets that address back.
            Shape::Record(_) if shape.size() > Some(16) => {
                Location::Memory(Operand::new(Base::Register(0), 0))
            }
            Shape::Opaque => {
                return Err(format!(
                    "{name} returns nothing; at=\"return\" watches its return all the same"
                )
                .into());
            }
            _ => {
                return Err(format!(
                    "{name} returns a {kind}, which is in registers that its type does not tell"
                )
                .into());
            }
        };
        Ok(Object::new(location, shape))
    }

    /// The innermost.
    fn local(&self, block: &Die<'a>, name: &str, depth: usize) -> Option<Die<'a>> {
        let children = block.children();
        let is_around = |it: &&Die<'_>| {
            it.tag() == gimli::DW_TAG_lexical_block
                && it.ranges().iter().any(|range| range.contains(&self.address))
        };
        let mut inner = children.iter().filter(is_around).filter(|_| depth > 0);
        let is_it = |it: &&Die<'_>| {
            it.tag() == gimli::DW_TAG_variable && it.name().is_some_and(|it| it == name)
        };
        let own = || {
            children.iter().rfind(is_it).filter(|it| !it.entry.has_attr(gimli::DW_AT_declaration))
        };
        inner.find_map(|it| self.local(it, name, depth - 1)).or_else(|| own().cloned())
    }

    fn global(&self, name: &str) -> Result<Object<'a>, Problem> {
        let (dwarf, last) = (&self.binary.dwarf, name.rsplit("::").next());
        let all = dwarf.globals().filter(|it| it.name().as_deref() == last);
        let all = all
            .filter_map(|die| Some((die.full_name()?, die)))
            .filter(|it| names::ends_with(&it.0, name));
        let unit = self.function().map(|it| it.id.0);
        let rank = |(full, die): &(String, Die<'_>)| {
            let is_external = die.with(gimli::DW_AT_external).is_some();
            let is_seen = Some(die.id.0) == unit || is_external;
            (!is_seen, full != name, Some(die.id.0) != unit)
        };
        let mut found: Vec<_> = all.collect();
        let best = found.iter().map(rank).min();
        found.retain(|it| Some(rank(it)) == best);
        let distinct: BTreeSet<_> = found.iter().map(|(full, die)| (full, die.source())).collect();
        if distinct.len() > 1 {
            let all = distinct
                .iter()
                .map(|(full, (file, _))| format!("{full} in {}", file.as_deref().unwrap_or("?")));
            return Err(format!("'{name}' may be any of these: {}", names::some(all)).into());
        }
        found.first().map_or_else(|| self.symbol(name), |(_, die)| self.variable(die))
    }

    fn symbol(&self, name: &str) -> Result<Object<'a>, Problem> {
        let Binary { name: binary, elf, .. } = self.binary;
        match elf.variables().find(|it| names::ends_with(&names::plain(&it.name), name)) {
            Some(symbol) if symbol.kind == STT_TLS => Err(thread_local()),
            Some(symbol) => {
                let shape = if symbol.size < 8 {
                    Shape::Scalar(Number::Signed, symbol.size)
                } else {
                    Shape::Opaque
                };
                let object = Object::new(Location::Memory(self.address(symbol.address)), shape);
                Ok(Object { is_array: symbol.size != 8, ..object })
            }
            None if self.function().is_none() => {
                let need =
                    self.binary.need_dwarf("a parameter's name").err().map(|it| format!("\n{it}"));
                Err(format!(
                    "{binary} has no variable '{name}'; its parameters are arg0, arg1, …{}",
                    need.unwrap_or_default()
                )
                .into())
            }
            None => {
                let near = self.function().into_iter().flat_map(|it| it.children());
                let globals = self.binary.dwarf.globals();
                let known: Vec<_> = near.chain(globals).filter_map(|it| it.name()).collect();
                let suggestion = names::suggestion(name, known.iter().map(String::as_str));
                Err(format!("there is no variable '{name}' there{suggestion}").into())
            }
        }
    }
}

/// In the order of the source, even where the compiler has dropped some.
pub(crate) fn parameters<'a>(function: &Die<'a>) -> Vec<Die<'a>> {
    let own = |die: &Die<'a>| -> Vec<_> {
        let is_pack = |it: &Die<'_>| it.tag() == gimli::DW_TAG_GNU_formal_parameter_pack;
        let all = die
            .children()
            .into_iter()
            .flat_map(|it| if is_pack(&it) { it.children() } else { vec![it] });
        all.filter(|it| it.tag() == gimli::DW_TAG_formal_parameter).collect()
    };
    let (concrete, origin) = (own(function), function.follow(gimli::DW_AT_abstract_origin));
    let Some(written) = origin.as_ref().map(own).filter(|it| !it.is_empty()) else {
        return concrete;
    };
    let instance = |written: Die<'a>| {
        concrete
            .iter()
            .find(|it| it.lineage().any(|it| it.id == written.id))
            .cloned()
            .unwrap_or(written)
    };
    written.into_iter().map(instance).collect()
}

fn thread_local() -> Problem {
    "it is a thread's own variable, which a watch cannot read".into()
}
