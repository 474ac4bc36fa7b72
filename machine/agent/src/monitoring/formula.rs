//! A watch's condition. Integers do not wrap, and what has no value equals only `None`.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use super::Value;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Formula {
    Slot(usize),
    Constant(Value),
    Not(Box<Formula>),
    Binary(Operator, Box<[Formula; 2]>),
}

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
    /// The one text is a part of the other.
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
    pub fn holds(&self, slots: &[Value]) -> bool {
        match self.value(slots) {
            Value::Text(bytes) | Value::Bytes(bytes) => !bytes.is_empty(),
            value => value.float().is_some_and(|number| number != 0.0),
        }
    }

    fn value(&self, slots: &[Value]) -> Value {
        match self {
            Self::Slot(slot) => slots.get(*slot).cloned().unwrap_or(Value::None),
            Self::Constant(value) => value.clone(),
            Self::Not(inner) => Value::Bool(!inner.holds(slots)),
            Self::Binary(Operator::Or, both) => Value::Bool(both.iter().any(|it| it.holds(slots))),
            Self::Binary(Operator::And, both) => Value::Bool(both.iter().all(|it| it.holds(slots))),
            Self::Binary(operator, both) => {
                operator.apply(&both[0].value(slots), &both[1].value(slots)).unwrap_or(Value::None)
            }
        }
    }
}

impl Operator {
    fn apply(self, a: &Value, b: &Value) -> Option<Value> {
        let order = || match (a, b) {
            (Value::None, Value::None) => Some(Ordering::Equal),
            _ if let Some((a, b)) = a.bytes().zip(b.bytes()) => Some(a.cmp(b)),
            _ if let Some((a, b)) = a.int().zip(b.int()) => Some(a.cmp(&b)),
            _ => a.float()?.partial_cmp(&b.float()?),
        };
        Some(Value::Bool(match self {
            Self::Equal => order() == Some(Ordering::Equal),
            Self::Unequal => order() != Some(Ordering::Equal),
            Self::Less => order()?.is_lt(),
            Self::AtMost => order()?.is_le(),
            Self::Greater => order()?.is_gt(),
            Self::AtLeast => order()?.is_ge(),
            Self::In => {
                let (part, whole) = (a.bytes()?, b.bytes()?);
                part.is_empty() || whole.windows(part.len()).any(|it| it == part)
            }
            _ if let Some((a, b)) = a.int().zip(b.int()) => {
                return self.on_ints(a, b).map(Value::Int);
            }
            _ => return self.on_floats(a.float()?, b.float()?).map(Value::Float),
        }))
    }

    fn on_ints(self, a: i128, b: i128) -> Option<i128> {
        match self {
            Self::BitOr => Some(a | b),
            Self::BitXor => Some(a ^ b),
            Self::BitAnd => Some(a & b),
            // `checked_shl` checks only the distance, and not the bits that fall off.
            Self::ShiftLeft => a.checked_shl(b.try_into().ok()?).filter(|it| it >> b == a),
            Self::ShiftRight => a.checked_shr(b.try_into().ok()?),
            Self::Add => a.checked_add(b),
            Self::Subtract => a.checked_sub(b),
            Self::Multiply => a.checked_mul(b),
            Self::Divide => a.checked_div(b),
            Self::Remainder => a.checked_rem(b),
            _ => None,
        }
    }

    fn on_floats(self, a: f64, b: f64) -> Option<f64> {
        match self {
            Self::Add => Some(a + b),
            Self::Subtract => Some(a - b),
            Self::Multiply => Some(a * b),
            Self::Divide => Some(a / b),
            _ => None,
        }
    }
}

impl Value {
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
