//! Nix's operators `==` and `<`. The other comparison operators are built from these two.

use crate::Interpreter;
use crate::error::{Result, bail};
use crate::symbol::Symbol;
use crate::value::{Attrs, RawValue, ValueView};

impl Interpreter {
    /// Implements `==` on evaluated values.
    #[inline(always)]
    pub(crate) fn equal(&self, left: RawValue, right: RawValue) -> Result<bool> {
        if left.is_immediate() && right.is_immediate() {
            return Ok(left == right);
        }
        self.equal_slow_path(left, right)
    }

    /// Forces and compares two members of lists or sets. As in Nix, a member always equals itself,
    /// even if it is a function.
    #[inline]
    pub(crate) fn equal_members(&self, left: RawValue, right: RawValue) -> Result<bool> {
        let a = self.force(left)?;
        let b = self.force(right)?;
        Ok(left == right || self.equal(a, b)?)
    }

    #[inline(never)]
    fn equal_slow_path(&self, left: RawValue, right: RawValue) -> Result<bool> {
        if let (Some(a), Some(b)) = (left.as_str(), right.as_str()) {
            return Ok(a.same_text(b));
        }
        Ok(match (left.view(), right.view()) {
            (ValueView::Int(a), ValueView::Int(b)) => a == b,
            (ValueView::Float(a), ValueView::Float(b)) => a == b,
            (ValueView::Int(a), ValueView::Float(b)) | (ValueView::Float(b), ValueView::Int(a)) => {
                a as f64 == b
            }
            (ValueView::Path(a), ValueView::Path(b)) => a.same_text(b),
            (ValueView::List(a), ValueView::List(b)) => {
                a.items().len() == b.items().len() && self.equal_lists(a.items(), b.items())?
            }
            (ValueView::Attrs(a), ValueView::Attrs(b)) => self.equal_sets(a, b)?,
            _ => false,
        })
    }

    /// Compares the items of two lists that have the same length.
    #[inline(never)]
    fn equal_lists(&self, left: &[RawValue], right: &[RawValue]) -> Result<bool> {
        self.stack.check()?;
        for (&a, &b) in left.iter().zip(right) {
            if !self.equal_members(a, b)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Compares two sets. As in Nix, two derivations are compared only by their `outPath`.
    #[inline(never)]
    fn equal_sets(&self, left: Attrs, right: Attrs) -> Result<bool> {
        self.stack.check()?;
        if self.is_derivation(left)?
            && self.is_derivation(right)?
            && let (Some(a), Some(b)) = (left.get(Symbol::OUT_PATH), right.get(Symbol::OUT_PATH))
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

    /// Implements `<` on evaluated values. Lists are compared lexicographically.
    #[inline(always)]
    pub(crate) fn less_than(&self, left: RawValue, right: RawValue) -> Result<bool> {
        match (left.as_small_int(), right.as_small_int()) {
            (Some(a), Some(b)) => Ok(a < b),
            _ => self.less_than_slow_path(left, right),
        }
    }

    #[inline(never)]
    fn less_than_slow_path(&self, left: RawValue, right: RawValue) -> Result<bool> {
        Ok(match (left.view(), right.view()) {
            (ValueView::Int(a), ValueView::Int(b)) => a < b,
            (ValueView::Float(a), ValueView::Float(b)) => a < b,
            (ValueView::Int(a), ValueView::Float(b)) => (a as f64) < b,
            (ValueView::Float(a), ValueView::Int(b)) => a < b as f64,
            (ValueView::NixString(a), ValueView::NixString(b))
            | (ValueView::Path(a), ValueView::Path(b)) => a.bytes() < b.bytes(),
            (ValueView::List(a), ValueView::List(b)) => {
                self.stack.check()?;
                for (&a, &b) in a.items().iter().zip(b.items()) {
                    if !self.equal_members(a, b)? {
                        return self.less_than(self.force(a)?, self.force(b)?);
                    }
                }
                a.items().len() < b.items().len()
            }
            _ => bail!(
                "cannot compare {} with {}",
                left.type_description(),
                right.type_description()
            ),
        })
    }
}
