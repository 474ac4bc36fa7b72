//! Equality and order.

use super::Machine;
use crate::error::{Result, bail};
use crate::symbol::Sym;
use crate::value::{Attrs, Val, View};

impl Machine {
    /// The operator `==`, on evaluated values.
    #[inline(always)]
    pub(crate) fn equal(&self, left: Val, right: Val) -> Result<bool> {
        if left.is_immediate() && right.is_immediate() {
            return Ok(left == right);
        }
        self.equal_objects(left, right)
    }

    /// Equality of the members of lists and sets. As in Nix, a member always equals itself, even if
    /// it is a function.
    #[inline]
    pub(crate) fn equal_members(&self, left: Val, right: Val) -> Result<bool> {
        let (a, b) = (self.force(left)?, self.force(right)?);
        Ok(left == right || self.equal(a, b)?)
    }

    #[inline(never)]
    fn equal_objects(&self, left: Val, right: Val) -> Result<bool> {
        if let (Some(a), Some(b)) = (left.as_str(), right.as_str()) {
            return Ok(a.same_text(b));
        }
        Ok(match (left.view(), right.view()) {
            (View::Int(a), View::Int(b)) => a == b,
            (View::Float(a), View::Float(b)) => a == b,
            (View::Int(a), View::Float(b)) | (View::Float(b), View::Int(a)) => a as f64 == b,
            (View::Path(a), View::Path(b)) => a.same_text(b),
            (View::List(a), View::List(b)) => {
                a.items().len() == b.items().len() && self.equal_lists(a.items(), b.items())?
            }
            (View::Attrs(a), View::Attrs(b)) => self.equal_sets(a, b)?,
            _ => false,
        })
    }

    #[inline(never)]
    fn equal_lists(&self, left: &[Val], right: &[Val]) -> Result<bool> {
        self.stack.check()?;
        for (&a, &b) in left.iter().zip(right) {
            if !self.equal_members(a, b)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    #[inline(never)]
    fn equal_sets(&self, left: Attrs, right: Attrs) -> Result<bool> {
        self.stack.check()?;
        if self.is_derivation(left)?
            && self.is_derivation(right)?
            && let (Some(a), Some(b)) = (left.get(Sym::OUT_PATH), right.get(Sym::OUT_PATH))
        {
            return self.equal_members(a, b);
        }
        if left.len() != right.len() {
            return Ok(false);
        }
        for (a, b) in left.entries().iter().zip(right.entries()) {
            if a.name != b.name || !self.equal_members(a.value, b.value)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The operator `<`, on evaluated values.
    #[inline(always)]
    pub(crate) fn less(&self, left: Val, right: Val) -> Result<bool> {
        match (left.as_small(), right.as_small()) {
            (Some(a), Some(b)) => Ok(a < b),
            _ => self.less_objects(left, right),
        }
    }

    #[inline(never)]
    fn less_objects(&self, left: Val, right: Val) -> Result<bool> {
        Ok(match (left.view(), right.view()) {
            (View::Int(a), View::Int(b)) => a < b,
            (View::Float(a), View::Float(b)) => a < b,
            (View::Int(a), View::Float(b)) => (a as f64) < b,
            (View::Float(a), View::Int(b)) => a < b as f64,
            (View::Str(a), View::Str(b)) | (View::Path(a), View::Path(b)) => a.bytes() < b.bytes(),
            (View::List(a), View::List(b)) => {
                self.stack.check()?;
                for (&a, &b) in a.items().iter().zip(b.items()) {
                    if !self.equal_members(a, b)? {
                        return self.less(self.force(a)?, self.force(b)?);
                    }
                }
                a.items().len() < b.items().len()
            }
            _ => bail!("cannot compare {} with {}", left.type_phrase(), right.type_phrase()),
        })
    }
}
