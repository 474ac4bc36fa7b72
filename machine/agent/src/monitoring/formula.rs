//! Evaluates the condition of a watch, which decides from the values read at a hit whether the hit
//! is reported.
//!
//! A *watch* is a breakpoint that a test script sets on a function or a source line of a program in
//! a machine. Each time that a thread gets there is a *hit*. The values are in an array, and a
//! *slot* is an index into it.
//!
//! Integers do not wrap. An operation that has no result, such as an overflow or a division by
//! zero, yields `None`. That value is false, and equals only another `None`.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use super::WatchValue;

/// An expression over the values that were read at a hit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Formula {
    /// The value with this index.
    Slot(usize),
    Constant(WatchValue),
    Not(Box<Formula>),
    Binary(Operator, Box<[Formula; 2]>),
}

/// An operator with two operands.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Operator {
    Or,
    And,
    Equal,
    Unequal,
    Less,
    AtMost,
    Greater,
    AtLeast,
    /// The left text is a substring of the right text.
    In,
    BitOr,
    BitXor,
    BitAnd,
    ShiftLeft,
    ShiftRight,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

impl Formula {
    /// Returns whether the formula yields a non-zero number or a non-empty text.
    pub fn holds(&self, slots: &[WatchValue]) -> bool {
        match self.value(slots) {
            WatchValue::Text(bytes) | WatchValue::Bytes(bytes) => !bytes.is_empty(),
            value => value.float().is_some_and(|number| number != 0.0),
        }
    }

    fn value(&self, slots: &[WatchValue]) -> WatchValue {
        match self {
            Self::Slot(slot) => slots.get(*slot).cloned().unwrap_or(WatchValue::None),
            Self::Constant(value) => value.clone(),
            Self::Not(inner) => WatchValue::Bool(!inner.holds(slots)),
            Self::Binary(Operator::Or, operands) => {
                WatchValue::Bool(operands.iter().any(|operand| operand.holds(slots)))
            }
            Self::Binary(Operator::And, operands) => {
                WatchValue::Bool(operands.iter().all(|operand| operand.holds(slots)))
            }
            Self::Binary(operator, operands) => operator
                .apply(&operands[0].value(slots), &operands[1].value(slots))
                .unwrap_or(WatchValue::None),
        }
    }
}

impl Operator {
    /// Applies any operator except `Or` and `And`, which [`Formula::value`] short-circuits.
    fn apply(self, left: &WatchValue, right: &WatchValue) -> Option<WatchValue> {
        let order = || match (left, right) {
            (WatchValue::None, WatchValue::None) => Some(Ordering::Equal),
            _ if let Some((left, right)) = left.bytes().zip(right.bytes()) => Some(left.cmp(right)),
            _ if let Some((left, right)) = left.int().zip(right.int()) => Some(left.cmp(&right)),
            _ => left.float()?.partial_cmp(&right.float()?),
        };
        Some(WatchValue::Bool(match self {
            Self::Equal => order() == Some(Ordering::Equal),
            Self::Unequal => order() != Some(Ordering::Equal),
            Self::Less => order()?.is_lt(),
            Self::AtMost => order()?.is_le(),
            Self::Greater => order()?.is_gt(),
            Self::AtLeast => order()?.is_ge(),
            Self::In => {
                let part = left.bytes()?;
                let whole = right.bytes()?;
                part.is_empty() || whole.windows(part.len()).any(|window| window == part)
            }
            _ if let Some((left, right)) = left.int().zip(right.int()) => {
                return self.on_ints(left, right).map(WatchValue::Int);
            }
            _ => return self.on_floats(left.float()?, right.float()?).map(WatchValue::Float),
        }))
    }

    fn on_ints(self, left: i128, right: i128) -> Option<i128> {
        match self {
            Self::BitOr => Some(left | right),
            Self::BitXor => Some(left ^ right),
            Self::BitAnd => Some(left & right),
            // `checked_shl` checks only the shift distance, so shifting back detects lost bits.
            Self::ShiftLeft => {
                left.checked_shl(right.try_into().ok()?).filter(|shifted| shifted >> right == left)
            }
            Self::ShiftRight => left.checked_shr(right.try_into().ok()?),
            Self::Add => left.checked_add(right),
            Self::Subtract => left.checked_sub(right),
            Self::Multiply => left.checked_mul(right),
            Self::Divide => left.checked_div(right),
            Self::Remainder => left.checked_rem(right),
            _ => None,
        }
    }

    fn on_floats(self, left: f64, right: f64) -> Option<f64> {
        match self {
            Self::Add => Some(left + right),
            Self::Subtract => Some(left - right),
            Self::Multiply => Some(left * right),
            Self::Divide => Some(left / right),
            _ => None,
        }
    }
}

impl WatchValue {
    fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Text(bytes) | Self::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }

    fn int(&self) -> Option<i128> {
        match *self {
            Self::Bool(value) => Some(value.into()),
            Self::Int(value) => Some(value),
            _ => None,
        }
    }

    fn float(&self) -> Option<f64> {
        match *self {
            Self::Float(value) => Some(value),
            _ => self.int().map(|value| value as f64),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(left: WatchValue, operator: Operator, right: WatchValue, expected: WatchValue) {
        let formula =
            Formula::Binary(operator, Box::new([Formula::Slot(0), Formula::Constant(right)]));
        assert_eq!(formula.value(&[left]), expected);
    }

    #[test]
    fn arithmetic_without_a_result_yields_none() {
        check(WatchValue::Int(i128::MAX), Operator::Add, WatchValue::Int(1), WatchValue::None);
        check(WatchValue::Int(1), Operator::Divide, WatchValue::Int(0), WatchValue::None);
        check(WatchValue::Int(3), Operator::ShiftLeft, WatchValue::Int(127), WatchValue::None);
        check(WatchValue::Float(1.0), Operator::BitOr, WatchValue::Int(1), WatchValue::None);
    }

    #[test]
    fn none_equals_only_none() {
        check(WatchValue::None, Operator::Equal, WatchValue::None, WatchValue::Bool(true));
        check(WatchValue::None, Operator::Unequal, WatchValue::Int(0), WatchValue::Bool(true));
        check(WatchValue::None, Operator::Less, WatchValue::Int(1), WatchValue::None);
        assert!(!Formula::Slot(7).holds(&[]));
    }

    #[test]
    fn booleans_integers_and_floats_mix() {
        check(WatchValue::Bool(true), Operator::Add, WatchValue::Int(2), WatchValue::Int(3));
        check(WatchValue::Int(1), Operator::Divide, WatchValue::Float(2.0), WatchValue::Float(0.5));
    }

    #[test]
    fn in_searches_for_a_substring() {
        for (part, is_found) in [("ell", true), ("", true), ("hello!", false)] {
            check(
                WatchValue::Text(part.into()),
                Operator::In,
                WatchValue::Bytes("hello".into()),
                WatchValue::Bool(is_found),
            );
        }
    }
}
