//! Resolves a name in a watch's capture to a variable, as seen from one instruction.
//!
//! A *watch* reports each time that a program in a virtual machine (the *guest*) reaches a function
//! or a line. Its *captures* are the expressions whose values it reports.
//!
//! A name may be a local variable, a parameter, a global, `argN` for the parameter at position N,
//! or `return` for the function's result. Where the debug information does not locate a value, the
//! System V calling convention and the symbol table are used instead.

use std::collections::BTreeSet;

use gimli::AttributeValue;
use object::elf::STT_TLS;
use store_agent::monitoring::{Base, NumberKind, Operand};

use crate::dwarf::{Die, MAX_DEPTH};
use crate::error::CaptureError;
use crate::location::{ARGUMENT_REGISTERS, Piece, RAX, RDX, RSP, VariableLocation, XMM0};
use crate::targets::{TargetKind, WatchTarget};
use crate::typed_location::TypedLocation;
use crate::types::{TypeLayout, type_name};
use crate::{Binary, Result, names};

const THREAD_LOCAL_ERROR: &str = "it is a thread-local variable, which a watch cannot read";

/// The variables that are visible at one instruction of a watched function.
pub(crate) struct VariableScope<'a> {
    pub binary: &'a Binary,
    pub target: &'a WatchTarget<'a>,
    /// The instruction for which locations are looked up. In the phase `Return`, it is the
    /// function's entry.
    pub address: u64,
    pub phase: CallPhase,
}

/// How far a call has got when a value is read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CallPhase {
    /// At the first instruction of a function that is not inlined.
    Entry,
    Inside,
    Return,
}

/// The kind of register in which the calling convention passes a scalar.
#[derive(Clone, Copy, PartialEq)]
enum RegisterClass {
    Integer,
    Float,
}

impl<'a> VariableScope<'a> {
    /// Finds the variable that `name` refers to.
    pub(crate) fn find(&self, name: &str) -> Result<TypedLocation<'a>, CaptureError> {
        if name == "return" {
            return self.result();
        }
        let local =
            self.function().and_then(|function| self.find_local(&function, name, MAX_DEPTH));
        // At a function's entry or return, only its `static` locals have a value.
        if let Some(local) = &local
            && (self.binary.dwarf.is_global(local.id) || self.target.kind == TargetKind::Line)
        {
            return self.variable(local);
        }
        let parameters = self.function().map(|function| parameters(&function)).unwrap_or_default();
        let by_name =
            parameters.iter().position(|parameter| parameter.name().as_deref() == Some(name));
        let by_number = name.strip_prefix("arg").and_then(|digits| digits.parse::<u16>().ok());
        if let Some(index) = by_name.or(by_number.map(usize::from)) {
            return self.parameter(&parameters, index);
        }
        match self.global(name) {
            Err(_) if local.is_some() => {
                Err(format!("{name} is a local variable, which a watch on a line can read").into())
            }
            result => result,
        }
    }

    /// Returns the debugging entry of the watched function, if it has one.
    pub(crate) fn function(&self) -> Option<Die<'a>> {
        self.binary.instance_die(self.target.instance)
    }

    /// Like [`Self::function`], but ignores an entry that the assembler wrote, which has no types.
    pub(crate) fn typed_function(&self) -> Option<Die<'a>> {
        // Assemblers use this language code on every architecture.
        self.function()
            .filter(|function| function.language() != Some(gimli::DW_LANG_Mips_Assembler))
    }

    /// Whether a debugger would read a wrong value for some parameter here, because the prologue
    /// has not yet stored it where the debug information says it is.
    pub(crate) fn has_unstored_parameter(&self) -> bool {
        let Some(function) = self.function() else { return false };
        parameters(&function).iter().any(|parameter| self.is_unstored(parameter))
    }

    /// Whether the compiler may have removed parameters or the result. It may do so when it knows
    /// all callers of the function.
    pub(crate) fn has_changed_signature(&self) -> bool {
        let convention = self
            .function()
            .and_then(|function| function.entry.attr_value(gimli::DW_AT_calling_convention));
        let is_clone = |symbol: &str| symbol.contains(".isra.") || symbol.contains(".constprop.");
        matches!(convention, Some(AttributeValue::CallingConvention(gimli::DW_CC_nocall)))
            || self.target.function.is_some_and(|function| is_clone(&function.symbol))
    }

    /// Whether the parameter's location becomes valid only after the prologue.
    fn is_unstored(&self, parameter: &Die<'_>) -> bool {
        // A location list is accurate at every instruction. A single expression may not be.
        let has_single_location = matches!(
            parameter.entry.attr_value(gimli::DW_AT_location),
            Some(AttributeValue::Exprloc(_))
        );
        if self.phase != CallPhase::Entry || !has_single_location {
            return false;
        }
        let Some(location) = self.location_of(parameter) else { return false };
        let is_on_stack = matches!(&location, VariableLocation::Memory(address) if address.base == Base::Register(RSP));
        !location.is_valid_at_entry() || (is_on_stack && self.frame_base_is_a_register())
    }

    /// Whether the function's frame base is a register, which the prologue may be about to change.
    fn frame_base_is_a_register(&self) -> bool {
        let base = self.function().and_then(|function| {
            function.entry.attr_value(gimli::DW_AT_frame_base)?.exprloc_value()
        });
        base.is_some_and(|gimli::Expression(code)| *code != [gimli::DW_OP_call_frame_cfa.0])
    }

    /// Locates a variable, a parameter or an enumerator from its debugging entry.
    fn variable(&self, die: &Die<'a>) -> Result<TypedLocation<'a>, CaptureError> {
        let layout = match die.tag() {
            gimli::DW_TAG_enumerator => TypeLayout::Scalar(NumberKind::Signed, 8),
            _ => TypeLayout::of(die.type_die()),
        };
        match self.location_of(die) {
            Some(location) => Ok(TypedLocation::new(location, layout)),
            None if is_thread_local(die) => Err(THREAD_LOCAL_ERROR.into()),
            None => Err(CaptureError::OptimisedOut),
        }
    }

    /// Locates the parameter at position `index` among the function's `parameters`.
    fn parameter(
        &self,
        parameters: &[Die<'a>],
        index: usize,
    ) -> Result<TypedLocation<'a>, CaptureError> {
        if self.phase == CallPhase::Return {
            return Err(CaptureError::WrongPhase);
        }
        let Some(function) = self.typed_function() else {
            // Without types, assume that every parameter is an integer.
            return match self.location_by_convention(&vec![RegisterClass::Integer; index + 1]) {
                Some(location) if !self.has_changed_signature() => {
                    Ok(TypedLocation::new(location, TypeLayout::Opaque))
                }
                _ => Err(CaptureError::OptimisedOut),
            };
        };
        let Some(parameter) = parameters.get(index) else {
            let names = names::short_list(
                parameters.iter().map(|parameter| parameter.name().unwrap_or("_".into())),
            );
            let name = function.name().unwrap_or_default();
            return Err(
                format!("there is no arg{index} in {name}({names}); they count from arg0").into()
            );
        };
        let mut by_convention = None;
        if self.follows_calling_convention(&function)
            && let Some(classes) =
                parameters[..=index].iter().map(register_class).collect::<Option<Vec<_>>>()
            && let Some(location) = self.location_by_convention(&classes)
        {
            by_convention =
                Some(TypedLocation::new(location, TypeLayout::of(parameter.type_die())));
        }
        if !self.is_unstored(parameter) {
            return self.variable(parameter).or_else(|error| by_convention.ok_or(error));
        }
        // A uprobe cannot read a floating-point register, so a float is read after the prologue has
        // stored it in memory.
        match by_convention {
            Some(value) if register_class(parameter) == Some(RegisterClass::Integer) => Ok(value),
            _ => Err(CaptureError::BeforePrologue),
        }
    }

    /// Whether the function's arguments are certain to be in the usual registers. Only a function
    /// that other units may call has to follow the convention. Rust and Go have their own
    /// conventions, and a function that returns a struct may take a hidden first argument.
    fn follows_calling_convention(&self, function: &Die<'_>) -> bool {
        function.origin_with(gimli::DW_AT_external).is_some()
            && !self.has_changed_signature()
            && !matches!(TypeLayout::of(function.type_die()), TypeLayout::Record(_))
            && function.language() != Some(gimli::DW_LANG_Rust)
            && !self.binary.elf.is_go
    }

    /// Returns where the calling convention puts the last of some scalar parameters. The answer
    /// holds only at the function's entry, and is `None` in any other phase.
    fn location_by_convention(&self, classes: &[RegisterClass]) -> Option<VariableLocation> {
        if self.phase != CallPhase::Entry {
            return None;
        }
        let mut integer_registers = ARGUMENT_REGISTERS.into_iter();
        let mut float_registers = XMM0..XMM0 + 8;
        // The return address is at offset 0, and the stack's arguments follow it.
        let mut stack_offset = 0;
        let mut location = None;
        for class in classes {
            let register = match class {
                RegisterClass::Integer => integer_registers.next(),
                RegisterClass::Float => float_registers.next(),
            };
            location = Some(match register {
                Some(register) => VariableLocation::register(register),
                None => {
                    stack_offset += 8;
                    VariableLocation::Memory(Operand::new(Base::Register(RSP), stack_offset))
                }
            });
        }
        location
    }

    /// Locates the function's return value.
    fn result(&self) -> Result<TypedLocation<'a>, CaptureError> {
        if self.phase != CallPhase::Return {
            return Err(CaptureError::WrongPhase);
        }
        if self.has_changed_signature() {
            return Err(CaptureError::OptimisedOut);
        }
        let Some(function) = self.typed_function() else {
            return Ok(TypedLocation::new(VariableLocation::register(RAX), TypeLayout::Opaque));
        };
        let name = function.name().unwrap_or_default();
        let return_type = type_name(function.type_die());
        let layout = TypeLayout::of(function.type_die());
        let location = match &layout {
            TypeLayout::Scalar(NumberKind::Float, _) => VariableLocation::register(XMM0),
            TypeLayout::Scalar(..) | TypeLayout::Pointer(_) | TypeLayout::Reference(_) => {
                VariableLocation::register(RAX)
            }
            // A Rust slice is returned as a pointer and a length.
            TypeLayout::Record(_) if return_type == "&str" || return_type.starts_with("&[") => {
                let piece = |register| Piece {
                    size_in_bits: 64,
                    location: Some(VariableLocation::register(register)),
                };
                VariableLocation::Pieces(vec![piece(RAX), piece(RDX)])
            }
            // The caller provides the memory for a large record, and gets its address back.
            TypeLayout::Record(_) if layout.size() > Some(16) => {
                VariableLocation::Memory(Operand::new(Base::Register(RAX), 0))
            }
            TypeLayout::Opaque => {
                return Err(format!(
                    "{name} returns nothing; to watch its return without a value, use at=\"return\""
                )
                .into());
            }
            _ => {
                return Err(format!("{name} returns a {return_type}, and a watch cannot tell which registers hold that type").into());
            }
        };
        Ok(TypedLocation::new(location, layout))
    }

    /// Finds the innermost local variable with this name that is in scope. At most `max_depth`
    /// levels of blocks inside `block` are searched.
    fn find_local(&self, block: &Die<'a>, name: &str, max_depth: usize) -> Option<Die<'a>> {
        let children = block.children();
        for child in &children {
            if max_depth > 0
                && child.tag() == gimli::DW_TAG_lexical_block
                && child.ranges().iter().any(|range| range.contains(&self.address))
                && let Some(found) = self.find_local(child, name, max_depth - 1)
            {
                return Some(found);
            }
        }
        children
            .into_iter()
            .rfind(|child| {
                child.tag() == gimli::DW_TAG_variable && child.name().as_deref() == Some(name)
            })
            .filter(|variable| !variable.entry.has_attr(gimli::DW_AT_declaration))
    }

    /// Locates a global variable or an enumerator. `name` may leave out leading namespaces.
    fn global(&self, name: &str) -> Result<TypedLocation<'a>, CaptureError> {
        let last_component = name.rsplit("::").next();
        let mut candidates: Vec<_> = self
            .binary
            .dwarf
            .globals()
            .filter(|die| die.name().as_deref() == last_component)
            .filter_map(|die| Some((die.qualified_name()?, die)))
            .filter(|(qualified, _)| names::has_suffix(qualified, name))
            .collect();
        // Prefer a variable that the watched function can see, then an exact match of the name, and
        // then a variable in the function's own compilation unit. The lowest rank is the best.
        let own_unit = self.function().map(|function| function.id.unit);
        let rank = |(qualified, die): &(String, Die<'_>)| {
            let is_in_own_unit = Some(die.id.unit) == own_unit;
            let is_visible = is_in_own_unit || die.origin_with(gimli::DW_AT_external).is_some();
            (!is_visible, qualified != name, !is_in_own_unit)
        };
        let best = candidates.iter().map(rank).min();
        candidates.retain(|candidate| Some(rank(candidate)) == best);

        let distinct: BTreeSet<_> =
            candidates.iter().map(|(qualified, die)| (qualified, die.declaration_site())).collect();
        if distinct.len() > 1 {
            let choices = distinct.iter().map(|(qualified, site)| {
                format!("{qualified} in {}", site.file.as_deref().unwrap_or("?"))
            });
            return Err(
                format!("'{name}' may be any of these: {}", names::short_list(choices)).into()
            );
        }
        match candidates.first() {
            Some((_, die)) => self.variable(die),
            None => self.global_from_symbol(name),
        }
    }

    /// Locates a global variable that only the symbol table knows. Its type is guessed from its
    /// size.
    fn global_from_symbol(&self, name: &str) -> Result<TypedLocation<'a>, CaptureError> {
        let mut symbols = self.binary.elf.variables();
        let Some(symbol) =
            symbols.find(|symbol| names::has_suffix(&names::source_name(&symbol.name), name))
        else {
            return Err(self.unknown_variable_message(name).into());
        };
        if symbol.kind == STT_TLS {
            return Err(THREAD_LOCAL_ERROR.into());
        }
        let layout = if symbol.size < 8 {
            TypeLayout::Scalar(NumberKind::Signed, symbol.size)
        } else {
            TypeLayout::Opaque
        };
        let location = VariableLocation::Memory(self.global_address(symbol.address));
        // Only a symbol of 8 bytes can be a pointer. If any other symbol is indexed or read as a string,
        // its own bytes are used, as for an array.
        Ok(TypedLocation { is_array: symbol.size != 8, ..TypedLocation::new(location, layout) })
    }

    fn unknown_variable_message(&self, name: &str) -> String {
        let Some(function) = self.function() else {
            let mut message = format!(
                "{} has no variable '{name}'; its parameters are arg0, arg1, …",
                self.binary.name
            );
            if let Err(advice) = self.binary.require_dwarf("a parameter's name") {
                message += &format!("\n{advice}");
            }
            return message;
        };
        let visible = function.children().into_iter().chain(self.binary.dwarf.globals());
        let known: Vec<_> = visible.filter_map(|die| die.name()).collect();
        let suggestion = names::suggestion(name, known.iter().map(String::as_str));
        format!("there is no variable '{name}' there{suggestion}")
    }
}

/// Returns a function's parameters in source order, including those that the compiler has removed
/// from this copy of the function.
pub(crate) fn parameters<'a>(function: &Die<'a>) -> Vec<Die<'a>> {
    let concrete = own_parameters(function);
    let origin = function.follow(gimli::DW_AT_abstract_origin);
    let declared = origin.as_ref().map(own_parameters).unwrap_or_default();
    if declared.is_empty() {
        return concrete;
    }
    // Only the entries of the concrete copy have locations, so use them where they exist.
    let concrete_for = |declared: Die<'a>| {
        let found = concrete
            .iter()
            .find(|parameter| parameter.origins().any(|origin| origin.id == declared.id));
        found.cloned().unwrap_or(declared)
    };
    declared.into_iter().map(concrete_for).collect()
}

/// Returns the parameters among an entry's children. C++ parameter packs are expanded.
fn own_parameters<'a>(function: &Die<'a>) -> Vec<Die<'a>> {
    let mut parameters = Vec::new();
    for child in function.children() {
        if child.tag() == gimli::DW_TAG_GNU_formal_parameter_pack {
            parameters.extend(child.children());
        } else {
            parameters.push(child);
        }
    }
    parameters.retain(|die| die.tag() == gimli::DW_TAG_formal_parameter);
    parameters
}

/// Returns `None` for a parameter that is not passed in a single register.
fn register_class(parameter: &Die<'_>) -> Option<RegisterClass> {
    match TypeLayout::of(parameter.type_die()) {
        TypeLayout::Scalar(NumberKind::Float, ..=8) => Some(RegisterClass::Float),
        TypeLayout::Scalar(_, ..=8) | TypeLayout::Pointer(_) | TypeLayout::Reference(_) => {
            Some(RegisterClass::Integer)
        }
        _ => None,
    }
}

fn is_thread_local(variable: &Die<'_>) -> bool {
    let Some(gimli::Expression(code)) =
        variable.entry.attr_value(gimli::DW_AT_location).and_then(|value| value.exprloc_value())
    else {
        return false;
    };
    let tls_operations = [gimli::DW_OP_form_tls_address.0, gimli::DW_OP_GNU_push_tls_address.0];
    code.last().is_some_and(|last| tls_operations.contains(last))
}
