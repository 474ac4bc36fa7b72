//! Arithmetic, `+` on strings and paths, and joining lists.

use super::{Coercion, Machine};
use crate::error::{Result, bail};
use crate::value::{Buffer, List, MAX_LENGTH, MAX_STRING, Str, Val, View};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
}

impl Arithmetic {
    #[inline(always)]
    pub(crate) fn on_integers(self, a: i64, b: i64) -> Option<i64> {
        match self {
            Self::Add => a.checked_add(b),
            Self::Subtract => a.checked_sub(b),
            Self::Multiply => a.checked_mul(b),
            Self::Divide => a.checked_div(b),
        }
    }

    fn on_floats(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::Divide => a / b,
        }
    }

    fn sign(self) -> char {
        ['+', '-', '*', '/'][self as usize]
    }
}

impl Machine {
    /// An infix operator, on evaluated values.
    #[inline(never)]
    pub(crate) fn operate(&self, operator: Arithmetic, left: Val, right: Val) -> Result<Val> {
        if operator != Arithmetic::Add {
            return self.arithmetic(operator, left, right);
        }
        if let (Some(a), Some(b)) = (left.as_str(), right.as_str())
            && (a.context().is_none() || b.context().is_none())
            && a.bytes().len() + b.bytes().len() <= MAX_STRING
        {
            let joined = Str::joined(&self.heap, &[a.bytes(), b.bytes()]);
            return Ok(joined.with_context(&self.heap, a.context().or(b.context())).into());
        }
        self.add(left, right)
    }

    #[inline(never)]
    fn add(&self, left: Val, right: Val) -> Result<Val> {
        let is_number = |value: Val| matches!(value.view(), View::Int(_) | View::Float(_));
        if is_number(left) {
            if !is_number(right) {
                bail!("cannot add {} to {}", right.type_phrase(), left.type_phrase());
            }
            return self.arithmetic(Arithmetic::Add, left, right);
        }
        let coercion =
            if left.as_str().is_some() { Coercion::INTERPOLATE } else { Coercion::KEEP_PATHS };
        let mut text = self.text();
        self.coerce_into(&mut text, left, coercion)?;
        self.coerce_into(&mut text, right, coercion)?;
        match left.view() {
            View::Path(_) => self.finish_path(text),
            _ => self.finish(text).map(Val::from),
        }
    }

    /// Arithmetic on evaluated values, which must be numbers.
    pub(crate) fn arithmetic(&self, operator: Arithmetic, left: Val, right: Val) -> Result<Val> {
        let (a, b) = (self.number(left)?, self.number(right)?);
        if operator == Arithmetic::Divide && b == 0.0 {
            bail!("division by zero");
        }
        let (View::Int(a), View::Int(b)) = (left.view(), right.view()) else {
            return Ok(Val::float(&self.heap, operator.on_floats(a, b)));
        };
        match operator.on_integers(a, b) {
            Some(result) => Ok(Val::int(&self.heap, result)),
            None => bail!("integer overflow in {a} {} {b}", operator.sign()),
        }
    }

    pub(crate) fn concatenate(&self, lists: &[List]) -> Result<Val> {
        let length: usize = lists.iter().map(|list| list.items().len()).sum();
        if let Some(&only) = lists.iter().find(|list| list.items().len() == length) {
            return Ok(only.into());
        }
        let mut joined = self.long_list(length)?;
        for list in lists {
            joined.extend(list.items());
        }
        Ok(joined.into_list().into())
    }

    /// Room for a list whose length the program chose.
    #[inline]
    pub(crate) fn long_list(&self, length: usize) -> Result<Buffer<'_, Val>> {
        if length > MAX_LENGTH {
            bail!("cannot make a list of {length} elements: the limit is {MAX_LENGTH}");
        }
        Ok(Buffer::with_capacity(&self.heap, length))
    }
}
