//! The text of captures and of conditions. docs/guides/watches.md has the grammar.

use store_agent::monitoring::{Formula, Number, Operator, Value};

use crate::Result;

/// In bytes. It bounds the depth of a formula too.
const TEXT_LIMIT: usize = 1000;
/// Each with how tightly it binds, as in Python. A longer spelling comes before its start.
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
const COMPARISON: u8 = 4;
const UNARY: u8 = 11;

#[derive(Clone, PartialEq)]
pub(crate) struct Capture {
    /// As it was written.
    pub text: String,
    pub path: Path,
    pub format: Format,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Path {
    pub name: String,
    pub steps: Vec<Step>,
}

#[derive(Clone, PartialEq)]
pub(crate) enum Step {
    Follow,
    Member(String),
    Index(u64),
}

#[derive(Clone, PartialEq)]
pub(crate) enum Format {
    /// That of its type.
    Own,
    /// Its size is in bytes.
    Number(Number, u64),
    Block {
        is_text: bool,
        length: Option<Length>,
    },
}

#[derive(Clone, PartialEq)]
pub(crate) enum Length {
    Fixed(u64),
    Of(Path),
}

struct Parser<'a> {
    rest: &'a str,
    slots: &'a mut Vec<Capture>,
}

pub(crate) fn capture(text: &str) -> Result<Capture> {
    whole(text, &mut Vec::new(), Parser::capture).map(|it| Capture { text: text.into(), ..it })
}

/// Adds to `slots` what it reads beyond those.
pub(crate) fn condition(text: &str, slots: &mut Vec<Capture>) -> Result<Formula> {
    whole(text, slots, |parser| parser.formula(0))
}

fn whole<'a, T>(
    text: &'a str,
    slots: &'a mut Vec<Capture>,
    parse: impl FnOnce(&mut Parser<'a>) -> Result<T>,
) -> Result<T> {
    if text.len() > TEXT_LIMIT {
        return Err(format!("a capture or a condition may have up to {TEXT_LIMIT} bytes"));
    }
    let mut parser = Parser { rest: text.trim(), slots };
    let parsed = parse(&mut parser)
        .and_then(|it| if parser.rest.is_empty() { Ok(it) } else { parser.expected("its end") });
    parsed.map_err(|why| format!("cannot read `{text}`: {why}"))
}

impl<'a> Parser<'a> {
    fn formula(&mut self, least: u8) -> Result<Formula> {
        let (mut left, mut is_comparison) = (self.operand()?, false);
        while let Some(&(spelling, operator, power)) = OPERATORS.iter().find(|it| self.sees(it.0)) {
            if power <= least {
                break;
            }
            if std::mem::replace(&mut is_comparison, power == COMPARISON) && is_comparison {
                return Err("comparisons do not chain; join them with `and`".into());
            }
            self.skip(spelling.len());
            let right = self.formula(power)?;
            left = self.join(operator, power, [left, right])?;
        }
        Ok(left)
    }

    fn join(&self, operator: Operator, power: u8, mut both: [Formula; 2]) -> Result<Formula> {
        let is_text = |it: &Formula| match it {
            Formula::Slot(slot) => Some(matches!(self.slots[*slot].format, Format::Block { .. })),
            Formula::Constant(Value::None) => None,
            other => Some(matches!(other, Formula::Constant(Value::Text(_)))),
        };
        for at in [0, 1] {
            // A character, as C has it.
            if let (Formula::Constant(Value::Text(text)), Some(false)) =
                (&both[at], is_text(&both[1 - at]))
                && let [letter] = text[..]
                && operator != Operator::In
            {
                both[at] = Formula::Constant(Value::Int(letter.into()));
            }
        }
        match both.each_ref().map(is_text) {
            [Some(a), Some(b)]
                if power == COMPARISON && (a != b || operator == Operator::In && !a) =>
            {
                Err("it takes a number for a text; a pointer's text is `NAME:string`".into())
            }
            [Some(true), _] | [_, Some(true)] if power > COMPARISON => {
                Err("it calculates with a text".into())
            }
            _ => Ok(Formula::Binary(operator, both.into())),
        }
    }

    fn operand(&mut self) -> Result<Formula> {
        let constants = [
            (["true", "True"], Value::Bool(true)),
            (["false", "False"], Value::Bool(false)),
            (["NULL", "nullptr"], Value::Int(0)),
            (["None"; 2], Value::None),
        ];
        let start = self.rest;
        if let Some((_, value)) =
            constants.into_iter().find(|it| it.0.iter().any(|it| self.take(it)))
        {
            Ok(Formula::Constant(value))
        } else if let Some((_, power)) =
            [("not", COMPARISON - 1), ("!", UNARY)].iter().find(|it| self.take(it.0))
        {
            Ok(Formula::Not(self.formula(*power)?.into()))
        } else if self.take("-") {
            let both = [Formula::Constant(Value::Int(0)), self.formula(UNARY)?];
            self.join(Operator::Subtract, UNARY, both)
        } else if self.rest.starts_with(['"', '\'']) {
            self.text().map(|text| Formula::Constant(Value::Text(text)))
        } else if self.rest.starts_with(|it: char| it.is_ascii_digit()) {
            self.number().map(Formula::Constant)
        } else if self.take("(") {
            let inner = self.formula(0)?;
            self.need(")").map(|()| inner)
        } else {
            let capture = self.capture()?;
            let known = self
                .slots
                .iter()
                .position(|it| it.path == capture.path && it.format == capture.format);
            Ok(Formula::Slot(known.unwrap_or_else(|| {
                let text = start[..start.len() - self.rest.len()].trim().into();
                self.slots.push(Capture { text, ..capture });
                self.slots.len() - 1
            })))
        }
    }

    fn capture(&mut self) -> Result<Capture> {
        let path = self.path()?;
        let format = if self.take(":") { self.format()? } else { Format::Own };
        Ok(Capture { text: String::new(), path, format })
    }

    fn path(&mut self) -> Result<Path> {
        if self.take("*") {
            return self
                .path()
                .map(|it| Path { steps: [it.steps, vec![Step::Follow]].concat(), ..it });
        }
        let mut path = Path { name: self.word("a name")?.into(), steps: Vec::new() };
        while self.take("::") {
            path.name = format!("{}::{}", path.name, self.word("a name")?);
        }
        loop {
            if self.take(".") || self.take("->") {
                path.steps.push(Step::Member(self.word("a member")?.into()));
            } else if self.take("[") {
                path.steps.push(Step::Index(self.count()?));
                self.need("]")?;
            } else {
                return Ok(path);
            }
        }
    }

    fn format(&mut self) -> Result<Format> {
        let word = self.word("a format")?;
        let size = word
            .get(1..)
            .and_then(|it| it.parse::<u64>().ok())
            .filter(|it| [8, 16, 32, 64].contains(it));
        Ok(match (word, word.chars().next(), size) {
            ("string" | "bytes", ..) => {
                let length = self.take("(").then(|| {
                    let length = match self.rest.starts_with(|it: char| it.is_ascii_digit()) {
                        true => Length::Fixed(self.count()?),
                        false => Length::Of(self.path()?),
                    };
                    self.need(")").map(|()| length)
                });
                Format::Block { is_text: word == "string", length: length.transpose()? }
            }
            ("bool", ..) => Format::Number(Number::Bool, 1),
            (_, Some('i'), Some(bits)) => Format::Number(Number::Signed, bits / 8),
            (_, Some('u'), Some(bits)) => Format::Number(Number::Unsigned, bits / 8),
            (_, Some('f'), Some(bits @ 32..)) => Format::Number(Number::Float, bits / 8),
            _ => {
                return Err(format!(
                    "'{word}' is not string, bytes, bool, i8 to i64, u8 to u64, f32 or f64"
                ));
            }
        })
    }

    fn number(&mut self) -> Result<Value> {
        let length =
            self.rest.find(|it: char| !is_letter(it) && it != '.').unwrap_or(self.rest.len());
        let text = self.rest[..length].replace('_', "");
        let radix =
            [("0x", 16), ("0o", 8), ("0b", 2)].into_iter().find(|it| text.starts_with(it.0));
        let value = match radix {
            Some((_, radix)) => i128::from_str_radix(&text[2..], radix).ok().map(Value::Int),
            None if text.contains(['.', 'e']) => text.parse().ok().map(Value::Float),
            // C would read it as octal, and Python not at all.
            None if text.starts_with('0') && text.len() > 1 => None,
            None => text.parse().ok().map(Value::Int),
        };
        value
            .map_or_else(|| self.expected("a number such as 12, 0x1f, 0o17 or 1.5"), Ok)
            .inspect(|_| self.skip(length))
    }

    fn count(&mut self) -> Result<u64> {
        match self.number()? {
            Value::Int(count) if let Ok(count) = count.try_into() => Ok(count),
            _ => Err("an index or a length is a whole number".into()),
        }
    }

    fn text(&mut self) -> Result<Vec<u8>> {
        let (mut bytes, mut text) = (self.rest.bytes().enumerate(), Vec::new());
        let quote = bytes.next().map(|it| it.1);
        while let Some((at, byte)) = bytes.next() {
            text.push(match byte {
                _ if Some(byte) == quote => {
                    self.skip(at + 1);
                    return Ok(text);
                }
                b'\\' => match bytes.next().map(|it| it.1) {
                    Some(b'n') => b'\n',
                    Some(b'r') => b'\r',
                    Some(b't') => b'\t',
                    Some(b'0') => 0,
                    Some(same @ (b'\\' | b'"' | b'\'')) => same,
                    _ => return Err(r#"the escapes are \n, \r, \t, \0, \\, \" and \'"#.into()),
                },
                _ => byte,
            });
        }
        Err("a text has no closing quote".into())
    }

    fn word(&mut self, what: &str) -> Result<&'a str> {
        match self.rest.split(|it| !is_letter(it)).next().unwrap_or_default() {
            "" => self.expected(what),
            word => Ok(word).inspect(|_| self.skip(word.len())),
        }
    }

    fn sees(&self, token: &str) -> bool {
        let after = self.rest.strip_prefix(token);
        after.is_some_and(|after| !(token.ends_with(is_letter) && after.starts_with(is_letter)))
    }

    fn take(&mut self, token: &str) -> bool {
        self.sees(token).then(|| self.skip(token.len())).is_some()
    }

    fn need(&mut self, token: &str) -> Result<()> {
        if self.take(token) { Ok(()) } else { self.expected(&format!("'{token}'")) }
    }

    fn skip(&mut self, length: usize) {
        self.rest = self.rest[length..].trim_start();
    }

    fn expected<T>(&self, what: &str) -> Result<T> {
        match self.rest {
            "" => Err(format!("{what} has to follow")),
            rest => Err(format!("{what} has to come in the place of `{rest}`")),
        }
    }
}

fn is_letter(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}
