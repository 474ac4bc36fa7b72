//! Compiles a watch's capture, such as `request->path:string`, to the register reads and memory
//! loads with which the guest fetches its value.
//!
//! A *watch* reports each time that a program in a virtual machine (the *guest*) reaches a function
//! or a line. Its *captures* are the expressions whose values it reports.

use store_agent::monitoring::{Base, NumberKind, Operand, ValueSource, Word};

use crate::Result;
use crate::error::CaptureError;
use crate::location::{ARGUMENT_REGISTERS, VariableLocation, XMM0};
use crate::scope::VariableScope;
use crate::syntax::{AccessPath, AccessStep, CaptureExpression, CaptureFormat, CaptureLength};
use crate::typed_location::{BlockExtent, TypedLocation};
use crate::types::TypeLayout;

/// The kernel's parser of uprobe definitions limits the nesting of memory loads. A capture must
/// have fewer loads than this.
const LOAD_LIMIT: usize = 6;

impl<'a> VariableScope<'a> {
    /// Returns how to read a capture at this scope's instruction.
    pub(crate) fn plan_read(
        &self,
        capture: &CaptureExpression,
    ) -> Result<ValueSource, CaptureError> {
        let mut value = self.resolve_path(&capture.path)?;
        let read = match &capture.format {
            CaptureFormat::FromType => ValueSource::Word(value.unwrap_number()?.read_number(None)?),
            CaptureFormat::Number(number, size) => {
                if *number == NumberKind::Float {
                    value = move_to_float_register(value);
                }
                ValueSource::Word(value.unwrap_number()?.read_number(Some((*number, *size)))?)
            }
            CaptureFormat::Block { is_text, length } => {
                self.plan_block_read(value, *is_text, length.as_ref())?
            }
        };
        if read.operands().any(|operand| operand.loads.len() >= LOAD_LIMIT) {
            return Err("it goes through too many pointers".into());
        }
        Ok(read)
    }

    /// Plans the read for `:string` or `:bytes`. An explicit `length` overrides the type's own.
    fn plan_block_read(
        &self,
        value: TypedLocation<'a>,
        is_text: bool,
        length: Option<&CaptureLength>,
    ) -> Result<ValueSource, CaptureError> {
        let (address, extent) = value.contents(is_text)?;
        let mut unit = 1;
        let mut is_terminated = false;
        let length = match (length, extent) {
            (Some(CaptureLength::Fixed(length)), _) => Some(constant(*length)),
            (Some(CaptureLength::Variable(path)), _) => {
                Some(self.resolve_path(path)?.unwrap_number()?.read_number(None)?)
            }
            (None, BlockExtent::Counted { count, element_size }) => {
                unit = element_size;
                Some(count)
            }
            (None, BlockExtent::Uncounted { limit: None }) if !is_text => {
                return Err("say how many bytes, as in `:bytes(16)` or `:bytes(arg2)`".into());
            }
            (None, BlockExtent::Uncounted { limit }) => {
                is_terminated = is_text;
                limit.map(constant)
            }
        };
        Ok(ValueSource::Block { address, length, unit, is_terminated, is_text })
    }

    /// Finds the path's variable, and applies each dereference, index and member access to it.
    fn resolve_path(&self, path: &AccessPath) -> Result<TypedLocation<'a>, CaptureError> {
        let mut value = self.find(&path.name)?;
        for step in &path.steps {
            value = match step {
                AccessStep::Dereference if let TypeLayout::Reference(target) = &value.layout => {
                    value.dereference(TypeLayout::of(target.clone()))?
                }
                AccessStep::Dereference => value.element(0)?,
                AccessStep::Index(index) => value.follow_references()?.element(*index)?,
                AccessStep::Member(name) => {
                    self.binary.require_dwarf("a member's name")?;
                    value.follow_to_record()?.member(name)?
                }
            };
        }
        Ok(value)
    }
}

/// Corrects the location of an untyped argument or result that the capture reads as a float.
///
/// Without debug information, such a value is assumed to be in an integer register. A float is in
/// the XMM register with the same position instead. Any other value is returned unchanged.
fn move_to_float_register(value: TypedLocation<'_>) -> TypedLocation<'_> {
    if let TypeLayout::Opaque = value.layout
        && let VariableLocation::Value(Operand { base: Base::Register(number), .. }) =
            &value.location
    {
        let position =
            ARGUMENT_REGISTERS.iter().position(|register| register == number).unwrap_or(0);
        return TypedLocation::new(
            VariableLocation::register(XMM0 + position as u16),
            TypeLayout::Opaque,
        );
    }
    value
}

fn constant(value: u64) -> Word {
    let operand = Operand::new(Base::Zero, value.cast_signed());
    Word { operand, shift: 0, bits: 64, number: NumberKind::Unsigned }
}
