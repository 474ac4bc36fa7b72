//! From a capture such as `request->path:string` to the loads that read it.

use store_agent::monitoring::{Base, Number, Operand, Read, Word};

use crate::Result;
use crate::location::{ARGUMENTS, Location, XMM0};
use crate::object::{Extent, Object};
use crate::scope::{Problem, Scope};
use crate::syntax::{Capture, Format, Length, Path, Step};
use crate::types::Shape;

/// The kernel's parser takes no longer chain.
const LOAD_LIMIT: usize = 6;

impl<'a> Scope<'a> {
    pub(crate) fn read(&self, capture: &Capture) -> Result<Read, Problem> {
        let object = self.object(&capture.path)?;
        let read = match &capture.format {
            Format::Own => Read::Word(object.unwrapped()?.word(None)?),
            Format::Number(number, size) => {
                let object = if *number == Number::Float { as_float(object) } else { object };
                Read::Word(object.unwrapped()?.word(Some((*number, *size)))?)
            }
            Format::Block { is_text, length } => self.block(object, *is_text, length.as_ref())?,
        };
        let is_short = read.operands().all(|it| it.loads.len() < LOAD_LIMIT);
        if is_short { Ok(read) } else { Err("it goes through too many pointers".into()) }
    }

    fn block(
        &self,
        object: Object<'a>,
        is_text: bool,
        length: Option<&Length>,
    ) -> Result<Read, Problem> {
        let (address, extent) = object.block(is_text)?;
        let (length, unit, is_terminated) = match (length, extent) {
            (Some(Length::Fixed(length)), _) => (Some(constant(*length)), 1, false),
            (Some(Length::Of(path)), _) => {
                (Some(self.object(path)?.unwrapped()?.word(None)?), 1, false)
            }
            (None, Extent::Counted(count, size)) => (Some(count), size, false),
            (None, Extent::Open(None)) if !is_text => {
                return Err("say how many bytes, as in `:bytes(16)` or `:bytes(arg2)`".into());
            }
            (None, Extent::Open(limit)) => (limit.map(constant), 1, is_text),
        };
        Ok(Read::Block { address, length, unit, is_terminated, is_text })
    }

    fn object(&self, path: &Path) -> Result<Object<'a>, Problem> {
        path.steps.iter().try_fold(self.find(&path.name)?, |object, step| match step {
            Step::Follow if let Shape::Reference(kind) = &object.shape => {
                object.target(Shape::of(kind.clone()))
            }
            Step::Follow => object.element(0),
            Step::Index(index) => object.referent()?.element(*index),
            Step::Member(name) => {
                self.binary.need_dwarf("a member's name")?;
                object.record()?.member(name)
            }
        })
    }
}

/// An argument or a result whose type is not known has been taken for an integer.
fn as_float(object: Object<'_>) -> Object<'_> {
    let (Shape::Opaque, Location::Value(Operand { base: Base::Register(number), .. })) =
        (&object.shape, &object.location)
    else {
        return object;
    };
    let position = ARGUMENTS.iter().position(|it| it == number).unwrap_or(0);
    Object::new(Location::register(XMM0 + position as u16), Shape::Opaque)
}

fn constant(value: u64) -> Word {
    let operand = Operand::new(Base::Zero, value.cast_signed());
    Word { operand, shift: 0, bits: 64, number: Number::Unsigned }
}
