//! Parses the two kinds of expression in a *watch*, which is a breakpoint that a test script sets
//! on a function or a source line.
//!
//! A *capture*, such as `request->path:string`, names a value to read.
//!
//! A *condition*, such as `size > 10 and not done`, decides whether a *hit* (one pass through the
//! watched code) counts. Each value that the watch reads has an index, called its *slot*.
//!
//! `docs/guides/watches.md` has the grammar.

use store_agent::monitoring::{Formula, NumberKind, Operator, WatchValue};

use crate::Result;

/// The longest expression, in bytes. The limit also bounds the parser's recursion.
const MAX_TEXT_LENGTH: usize = 1000;
/// The spelling, meaning and precedence of each binary operator. The precedences are Python's, and
/// a higher one binds more tightly. The first match wins, so `<<` has to come before `<`.
const OPERATORS: [(&str, Operator, u8); 21] = [
    ("||", Operator::Or, 1),
    ("or", Operator::Or, 1),
    ("&&", Operator::And, 2),
    ("and", Operator::And, 2),
    ("<<", Operator::ShiftLeft, 8),
    (">>", Operator::ShiftRight, 8),
    ("==", Operator::Equal, COMPARISON),
    ("!=", Operator::Unequal, COMPARISON),
    ("<=", Operator::AtMost, COMPARISON),
    (">=", Operator::AtLeast, COMPARISON),
    ("<", Operator::Less, COMPARISON),
    (">", Operator::Greater, COMPARISON),
    ("in", Operator::In, COMPARISON),
    ("|", Operator::BitOr, 5),
    ("^", Operator::BitXor, 6),
    ("&", Operator::BitAnd, 7),
    ("+", Operator::Add, 9),
    ("-", Operator::Subtract, 9),
    ("*", Operator::Multiply, 10),
    ("/", Operator::Divide, 10),
    ("%", Operator::Remainder, 10),
];
/// The precedence of the comparison operators.
const COMPARISON: u8 = 4;
/// The precedence of the prefix operators `!` and `-`.
const UNARY: u8 = 11;

/// A value that a watch reads, and the format in which it is read.
#[derive(Clone, PartialEq)]
pub(crate) struct CaptureExpression {
    /// The capture as the user wrote it, for error messages.
    pub text: String,
    pub path: AccessPath,
    pub format: CaptureFormat,
}

/// A variable's name, and the steps from that variable to the captured value.
#[derive(Clone, PartialEq)]
pub(crate) struct AccessPath {
    pub name: String,
    pub steps: Vec<AccessStep>,
}

/// One step from a value to a part of it, or to what it points to.
#[derive(Clone, PartialEq)]
pub(crate) enum AccessStep {
    /// `*value`
    Dereference,
    /// `value.name` or `value->name`, which mean the same.
    Member(String),
    /// `value[index]`
    Index(u64),
}

/// The part of a capture after the colon.
#[derive(Clone, PartialEq)]
pub(crate) enum CaptureFormat {
    /// No format was given, so the value's type decides.
    FromType,
    /// A kind of number and its size in bytes, as in `:u32`.
    Number(NumberKind, u64),
    /// `:string` or `:bytes`, with an optional length in parentheses.
    Block { is_text: bool, length: Option<CaptureLength> },
}

/// The explicit length of a `:string` or `:bytes`.
#[derive(Clone, PartialEq)]
pub(crate) enum CaptureLength {
    Fixed(u64),
    /// The length is read from the program, as in `:bytes(arg2)`.
    Variable(AccessPath),
}

/// The type of an operand in a condition, as far as the parser checks it.
#[derive(Clone, Copy, PartialEq)]
enum OperandType {
    Number,
    Text,
    /// The constant `None`, which may be compared with anything.
    Any,
}

pub(crate) fn parse_capture(text: &str) -> Result<CaptureExpression> {
    let capture = parse_whole(text, &mut Vec::new(), ExpressionParser::capture)?;
    Ok(CaptureExpression { text: text.into(), ..capture })
}

/// Parses a condition. The formula refers to values by their index in `slots`, and any value that
/// is not there yet is appended.
pub(crate) fn parse_condition(text: &str, slots: &mut Vec<CaptureExpression>) -> Result<Formula> {
    parse_whole(text, slots, |parser| parser.formula(0))
}

/// Runs `parse`, and checks that it has consumed all of `text`.
fn parse_whole<'a, T>(
    text: &'a str,
    slots: &'a mut Vec<CaptureExpression>,
    parse: impl FnOnce(&mut ExpressionParser<'a>) -> Result<T>,
) -> Result<T> {
    if text.len() > MAX_TEXT_LENGTH {
        return Err(format!("a capture or a condition may have up to {MAX_TEXT_LENGTH} bytes"));
    }
    let mut parser = ExpressionParser { rest: text.trim(), slots };
    let reason = match parse(&mut parser) {
        Ok(parsed) if parser.rest.is_empty() => return Ok(parsed),
        Ok(_) => parser.expected("the end of the expression"),
        Err(reason) => reason,
    };
    Err(format!("cannot read `{text}`: {reason}"))
}

/// A recursive descent parser for captures and conditions.
struct ExpressionParser<'a> {
    /// The text that is not parsed yet. It never starts with white space.
    rest: &'a str,
    /// The values that the watch reads.
    slots: &'a mut Vec<CaptureExpression>,
}

impl<'a> ExpressionParser<'a> {
    /// Parses an expression whose operators all have a precedence above `outer_precedence`.
    fn formula(&mut self, outer_precedence: u8) -> Result<Formula> {
        let mut left = self.operand()?;
        let mut left_is_comparison = false;
        while let Some(&(spelling, operator, precedence)) =
            OPERATORS.iter().find(|(spelling, ..)| self.is_at(spelling))
            && precedence > outer_precedence
        {
            if left_is_comparison && precedence == COMPARISON {
                return Err("comparisons do not chain; join them with `and`".into());
            }
            left_is_comparison = precedence == COMPARISON;
            self.advance(spelling.len());
            let right = self.formula(precedence)?;
            left = self.binary(operator, precedence, [left, right])?;
        }
        Ok(left)
    }

    /// Checks the types of a binary operator's operands, and builds its formula.
    fn binary(
        &self,
        operator: Operator,
        precedence: u8,
        mut operands: [Formula; 2],
    ) -> Result<Formula> {
        // As in C, a single character that is combined with a number stands for its code.
        for (side, other_side) in [(0, 1), (1, 0)] {
            if let Formula::Constant(WatchValue::Text(text)) = &operands[side]
                && let [character] = text[..]
                && self.type_of(&operands[other_side]) == OperandType::Number
                && operator != Operator::In
            {
                operands[side] = Formula::Constant(WatchValue::Int(character.into()));
            }
        }
        let types = operands.each_ref().map(|operand| self.type_of(operand));
        let needs_text = operator == Operator::In || types.contains(&OperandType::Text);
        if precedence == COMPARISON
            && needs_text
            && types.contains(&OperandType::Number)
            && !types.contains(&OperandType::Any)
        {
            return Err("a number is used as a string; to read the string at a pointer, write `NAME:string`".into());
        }
        if precedence > COMPARISON && types.contains(&OperandType::Text) {
            return Err("a string cannot be used in arithmetic".into());
        }
        Ok(Formula::Binary(operator, operands.into()))
    }

    fn type_of(&self, operand: &Formula) -> OperandType {
        match operand {
            Formula::Slot(slot)
                if matches!(self.slots[*slot].format, CaptureFormat::Block { .. }) =>
            {
                OperandType::Text
            }
            Formula::Constant(WatchValue::Text(_)) => OperandType::Text,
            Formula::Constant(WatchValue::None) => OperandType::Any,
            _ => OperandType::Number,
        }
    }

    /// Parses a prefix operator with its operand, an expression in parentheses, or an atom.
    fn operand(&mut self) -> Result<Formula> {
        if self.accept("(") {
            let inner = self.formula(0)?;
            self.expect(")")?;
            Ok(inner)
        } else if self.accept("not") {
            self.logical_not(COMPARISON - 1)
        } else if self.accept("!") {
            self.logical_not(UNARY)
        } else if self.accept("-") {
            self.negation()
        } else {
            self.atom()
        }
    }

    fn logical_not(&mut self, precedence: u8) -> Result<Formula> {
        Ok(Formula::Not(self.formula(precedence)?.into()))
    }

    fn negation(&mut self) -> Result<Formula> {
        let operands = [Formula::Constant(WatchValue::Int(0)), self.formula(UNARY)?];
        self.binary(Operator::Subtract, UNARY, operands)
    }

    /// Parses a constant or a capture.
    fn atom(&mut self) -> Result<Formula> {
        let constant = if self.accept("true") || self.accept("True") {
            WatchValue::Bool(true)
        } else if self.accept("false") || self.accept("False") {
            WatchValue::Bool(false)
        } else if self.accept("NULL") || self.accept("nullptr") {
            WatchValue::Int(0)
        } else if self.accept("None") {
            WatchValue::None
        } else if self.rest.starts_with(['"', '\'']) {
            WatchValue::Text(self.string_literal()?)
        } else if self.is_at_digit() {
            self.number()?
        } else {
            return Ok(Formula::Slot(self.capture_slot()?));
        };
        Ok(Formula::Constant(constant))
    }

    /// Parses a capture inside a condition, and returns its slot. Equal captures share a slot.
    fn capture_slot(&mut self) -> Result<usize> {
        let start = self.rest;
        let capture = self.capture()?;
        let is_same =
            |slot: &CaptureExpression| slot.path == capture.path && slot.format == capture.format;
        if let Some(index) = self.slots.iter().position(is_same) {
            return Ok(index);
        }
        let text = start[..start.len() - self.rest.len()].trim().into();
        self.slots.push(CaptureExpression { text, ..capture });
        Ok(self.slots.len() - 1)
    }

    /// Parses `path` or `path:format`. The caller fills in the capture's `text`.
    fn capture(&mut self) -> Result<CaptureExpression> {
        let path = self.path()?;
        let format = if self.accept(":") { self.format()? } else { CaptureFormat::FromType };
        Ok(CaptureExpression { text: String::new(), path, format })
    }

    fn path(&mut self) -> Result<AccessPath> {
        if self.accept("*") {
            let mut path = self.path()?;
            path.steps.push(AccessStep::Dereference);
            return Ok(path);
        }
        let mut path = AccessPath { name: self.word("a name")?.into(), steps: Vec::new() };
        while self.accept("::") {
            path.name = format!("{}::{}", path.name, self.word("a name")?);
        }
        loop {
            if self.accept(".") || self.accept("->") {
                path.steps.push(AccessStep::Member(self.word("a member")?.into()));
            } else if self.accept("[") {
                path.steps.push(AccessStep::Index(self.unsigned_integer()?));
                self.expect("]")?;
            } else {
                return Ok(path);
            }
        }
    }

    fn format(&mut self) -> Result<CaptureFormat> {
        let word = self.word("a format")?;
        match word {
            "string" => return Ok(CaptureFormat::Block { is_text: true, length: self.length()? }),
            "bytes" => return Ok(CaptureFormat::Block { is_text: false, length: self.length()? }),
            "bool" => return Ok(CaptureFormat::Number(NumberKind::Bool, 1)),
            _ => {}
        }
        let bits = word.get(1..).and_then(|digits| digits.parse::<u64>().ok());
        match (word.chars().next(), bits) {
            (Some('i'), Some(bits @ (8 | 16 | 32 | 64))) => {
                Ok(CaptureFormat::Number(NumberKind::Signed, bits / 8))
            }
            (Some('u'), Some(bits @ (8 | 16 | 32 | 64))) => {
                Ok(CaptureFormat::Number(NumberKind::Unsigned, bits / 8))
            }
            (Some('f'), Some(bits @ (32 | 64))) => {
                Ok(CaptureFormat::Number(NumberKind::Float, bits / 8))
            }
            _ => Err(format!(
                "'{word}' is not string, bytes, bool, i8 to i64, u8 to u64, f32 or f64"
            )),
        }
    }

    /// Parses the optional length in parentheses after `:string` or `:bytes`.
    fn length(&mut self) -> Result<Option<CaptureLength>> {
        if !self.accept("(") {
            return Ok(None);
        }
        let length = if self.is_at_digit() {
            CaptureLength::Fixed(self.unsigned_integer()?)
        } else {
            CaptureLength::Variable(self.path()?)
        };
        self.expect(")")?;
        Ok(Some(length))
    }

    fn number(&mut self) -> Result<WatchValue> {
        let length = self
            .rest
            .find(|character| !is_word_character(character) && character != '.')
            .unwrap_or(self.rest.len());
        let text = self.rest[..length].replace('_', "");
        let radix = [("0x", 16), ("0o", 8), ("0b", 2)]
            .into_iter()
            .find(|(prefix, _)| text.starts_with(prefix));
        let value = match radix {
            Some((_, radix)) => i128::from_str_radix(&text[2..], radix).ok().map(WatchValue::Int),
            None if text.contains(['.', 'e']) => text.parse().ok().map(WatchValue::Float),
            // A leading zero is ambiguous: C reads the number as octal, and Python rejects it.
            None if text.starts_with('0') && text.len() > 1 => None,
            None => text.parse().ok().map(WatchValue::Int),
        };
        let value = value.ok_or_else(|| self.expected("a number such as 12, 0x1f, 0o17 or 1.5"))?;
        self.advance(length);
        Ok(value)
    }

    fn unsigned_integer(&mut self) -> Result<u64> {
        match self.number()? {
            WatchValue::Int(number) if let Ok(number) = number.try_into() => Ok(number),
            _ => Err("an index or a length must be a whole number".into()),
        }
    }

    /// Parses a string in single or double quotes.
    fn string_literal(&mut self) -> Result<Vec<u8>> {
        let mut bytes = self.rest.bytes().enumerate();
        let quote = bytes.next().map(|(_, byte)| byte);
        let mut text = Vec::new();
        while let Some((index, byte)) = bytes.next() {
            if Some(byte) == quote {
                self.advance(index + 1);
                return Ok(text);
            }
            if byte != b'\\' {
                text.push(byte);
                continue;
            }
            text.push(match bytes.next().map(|(_, escaped)| escaped) {
                Some(b'n') => b'\n',
                Some(b'r') => b'\r',
                Some(b't') => b'\t',
                Some(b'0') => 0,
                Some(literal @ (b'\\' | b'"' | b'\'')) => literal,
                _ => return Err(r#"the escapes are \n, \r, \t, \0, \\, \" and \'"#.into()),
            });
        }
        Err("a string has no closing quote".into())
    }

    /// Parses an identifier. `description` says what it stands for, in case it is missing.
    fn word(&mut self, description: &str) -> Result<&'a str> {
        let word =
            self.rest.split(|character| !is_word_character(character)).next().unwrap_or_default();
        if word.is_empty() {
            return Err(self.expected(description));
        }
        self.advance(word.len());
        Ok(word)
    }

    /// Whether `token` comes next. A keyword does not match the start of a longer word.
    fn is_at(&self, token: &str) -> bool {
        let Some(after) = self.rest.strip_prefix(token) else { return false };
        !(token.ends_with(is_word_character) && after.starts_with(is_word_character))
    }

    fn is_at_digit(&self) -> bool {
        self.rest.starts_with(|character: char| character.is_ascii_digit())
    }

    /// Consumes `token` if it comes next.
    fn accept(&mut self, token: &str) -> bool {
        let found = self.is_at(token);
        if found {
            self.advance(token.len());
        }
        found
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        if self.accept(token) { Ok(()) } else { Err(self.expected(&format!("'{token}'"))) }
    }

    /// Consumes `length` bytes and the white space after them.
    fn advance(&mut self, length: usize) {
        self.rest = self.rest[length..].trim_start();
    }

    /// Returns the message for a syntax error at the current position.
    fn expected(&self, description: &str) -> String {
        match self.rest {
            "" => format!("expected {description} at the end"),
            rest => format!("expected {description}, but found `{rest}`"),
        }
    }
}

fn is_word_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}
