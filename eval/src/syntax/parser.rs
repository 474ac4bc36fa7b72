//! The grammar of expressions, by recursive descent and precedence climbing.

use bstr::ByteSlice;
use bumpalo::Bump;
use hashbrown::HashMap;

use super::ast::{Bindings, Expr, Key, Kind, Operator, Select, Tree};
use super::lexer::{Lexer, Token};
use crate::error::{Error, Result};
use crate::runtime::Machine;
use crate::source::{Pos, Source};
use crate::symbol::Sym;
use crate::value::Val;

/// Parses a source whose relative paths start from `base`.
pub(crate) fn parse<'a>(
    machine: &'a Machine,
    bump: &'a Bump,
    source: &'a Source,
    base: &'a [u8],
) -> Result<Tree<'a>> {
    let mut parser = Parser {
        machine,
        bump,
        source,
        base,
        lexer: Lexer::new(&source.text),
        sets: Vec::new(),
        large_sets: HashMap::new(),
        operands: Vec::new(),
        keys: Vec::new(),
        scratch: Vec::new(),
    };
    let root = parser.expression()?;
    if parser.lexer.token != Token::End {
        return Err(parser.unexpected("the end of the expression"));
    }
    for set in &mut parser.sets {
        set.named.sort_unstable_by_key(|binding| binding.name);
    }
    Ok(Tree { root, sets: parser.sets })
}

pub(super) struct Parser<'a> {
    pub(super) machine: &'a Machine,
    pub(super) bump: &'a Bump,
    source: &'a Source,
    pub(super) base: &'a [u8],
    pub(super) lexer: Lexer<'a>,
    pub(super) sets: Vec<Bindings<'a>>,
    /// Where each name is in the sets that are too large to search.
    pub(super) large_sets: HashMap<(u32, Sym), u32>,
    /// Stacks on which sequences gather until their length is known.
    pub(super) operands: Vec<Expr<'a>>,
    keys: Vec<Key<'a>>,
    pub(super) scratch: Vec<u8>,
}

#[derive(PartialEq)]
enum Grouping {
    Left,
    Right,
    None,
}

const NOT_LEVEL: u8 = 7;
const NEGATION_LEVEL: u8 = 12;

fn precedence(token: Token) -> Option<(u8, Grouping)> {
    Some(match token {
        Token::Implies => (1, Grouping::Right),
        Token::OrElse => (2, Grouping::Left),
        Token::AndAlso => (3, Grouping::Left),
        Token::Equal | Token::NotEqual => (4, Grouping::None),
        Token::Char(b'<' | b'>') | Token::LessOrEqual | Token::GreaterOrEqual => {
            (5, Grouping::None)
        }
        Token::Update => (6, Grouping::Right),
        Token::Char(b'+' | b'-') => (8, Grouping::Left),
        Token::Char(b'*' | b'/') => (9, Grouping::Left),
        Token::Concatenate => (10, Grouping::Right),
        Token::Char(b'?') => (11, Grouping::Left),
        _ => return None,
    })
}

impl<'a> Parser<'a> {
    pub(super) fn expression(&mut self) -> Result<Expr<'a>> {
        let pos = self.descend()?;
        let kind = match self.lexer.token {
            Token::Identifier if matches!(self.lexer.next_byte(), b':' | b'@') => {
                self.function()?
            }
            Token::Char(b'{') if self.at_pattern() => self.function()?,
            Token::Assert => {
                self.lexer.advance();
                let (start, condition, end) = (self.pos(), self.expression()?, self.pos());
                self.expect(Token::Char(b';'), "';'")?;
                Kind::Assert(self.bump.alloc([condition, self.expression()?]), start, end)
            }
            Token::With => {
                self.lexer.advance();
                let set = self.expression()?;
                self.expect(Token::Char(b';'), "';'")?;
                Kind::With(self.bump.alloc([set, self.expression()?]))
            }
            Token::Let if self.lexer.next_byte() != b'{' => {
                self.lexer.advance();
                let set = self.bindings(true, Token::In)?;
                if let Some(&(pos, ..)) = self.sets[set].dynamic.first() {
                    return Err(Error::new("'let' cannot define a name that is computed").at(pos));
                }
                Kind::Let(set, self.bump.alloc(self.expression()?))
            }
            Token::If => {
                self.lexer.advance();
                let condition = self.expression()?;
                self.expect(Token::Then, "'then'")?;
                let consequence = self.expression()?;
                self.expect(Token::Else, "'else'")?;
                Kind::If(self.bump.alloc([condition, consequence, self.expression()?]))
            }
            _ => return self.operation(0),
        };
        Ok(Expr { pos, kind })
    }

    /// Parses operators that bind at least as tightly as `minimum`.
    fn operation(&mut self, minimum: u8) -> Result<Expr<'a>> {
        let pos = self.descend()?;
        let mut left = if self.accept(Token::Char(b'!')) {
            let operand = self.operation(NOT_LEVEL)?;
            self.not(pos, operand)
        } else if self.accept(Token::Char(b'-')) {
            let zero = Expr { pos, kind: Kind::Literal(Val::count(0)) };
            let operand = self.operation(NEGATION_LEVEL)?;
            self.binary(pos, Operator::Subtract, zero, operand)
        } else {
            self.application()?
        };
        while let Some((level, grouping)) = precedence(self.lexer.token).filter(|p| p.0 >= minimum)
        {
            let (pos, token) = (self.pos(), self.lexer.token);
            self.lexer.advance();
            if token == Token::Char(b'?') {
                let select = Select { subject: left, path: self.attribute_path()?, default: None };
                left = Expr { pos, kind: Kind::Has(self.bump.alloc(select)) };
                continue;
            }
            let right = self.operation(level + u8::from(grouping != Grouping::Right))?;
            left = self.infix(pos, token, left, right);
            if grouping == Grouping::None
                && precedence(self.lexer.token).is_some_and(|p| p.0 == level)
            {
                return Err(self.unexpected("parentheses, since comparisons do not chain"));
            }
        }
        Ok(left)
    }

    fn infix(&self, pos: Pos, token: Token, left: Expr<'a>, right: Expr<'a>) -> Expr<'a> {
        let operator = match token {
            Token::NotEqual => {
                return self.not(pos, self.binary(pos, Operator::Equal, left, right));
            }
            Token::Char(b'>') => return self.binary(pos, Operator::Less, right, left),
            Token::LessOrEqual => {
                return self.not(pos, self.binary(pos, Operator::Less, right, left));
            }
            Token::GreaterOrEqual => {
                return self.not(pos, self.binary(pos, Operator::Less, left, right));
            }
            Token::Implies => Operator::Implies,
            Token::OrElse => Operator::Or,
            Token::AndAlso => Operator::And,
            Token::Equal => Operator::Equal,
            Token::Update => Operator::Update,
            Token::Concatenate => Operator::Concatenate,
            Token::Char(b'<') => Operator::Less,
            Token::Char(b'+') => Operator::Add,
            Token::Char(b'-') => Operator::Subtract,
            Token::Char(b'*') => Operator::Multiply,
            _ => Operator::Divide,
        };
        self.binary(pos, operator, left, right)
    }

    fn binary(&self, pos: Pos, operator: Operator, left: Expr<'a>, right: Expr<'a>) -> Expr<'a> {
        Expr { pos, kind: Kind::Binary(operator, self.bump.alloc([left, right])) }
    }

    fn not(&self, pos: Pos, operand: Expr<'a>) -> Expr<'a> {
        Expr { pos, kind: Kind::Not(self.bump.alloc(operand)) }
    }

    fn application(&mut self) -> Result<Expr<'a>> {
        let (pos, function) = (self.pos(), self.selection()?);
        if !self.at_operand() {
            return Ok(function);
        }
        let mark = self.operands.len();
        self.operands.push(function);
        Ok(Expr { pos, kind: Kind::Call(self.selections(mark)?) })
    }

    /// Parses operands while there are any, and takes all that were gathered since `mark`.
    fn selections(&mut self, mark: usize) -> Result<&'a [Expr<'a>]> {
        while self.at_operand() {
            let operand = self.selection()?;
            self.operands.push(operand);
        }
        Ok(self.take_operands(mark))
    }

    pub(super) fn take_operands(&mut self, mark: usize) -> &'a [Expr<'a>] {
        let operands = self.bump.alloc_slice_copy(&self.operands[mark..]);
        self.operands.truncate(mark);
        operands
    }

    fn at_operand(&self) -> bool {
        use Token::*;
        match self.lexer.token {
            Identifier | Integer | Float | Uri | SearchPath | Path | Quote | IndentedQuote => true,
            Rec | Char(b'(' | b'{' | b'[') => true,
            Let => self.lexer.next_byte() == b'{',
            _ => false,
        }
    }

    fn selection(&mut self) -> Result<Expr<'a>> {
        let (pos, subject) = (self.descend()?, self.operand()?);
        if self.accept(Token::Char(b'.')) {
            let path = self.attribute_path()?;
            let default = match self.accept(Token::Or) {
                true => Some(&*self.bump.alloc(self.selection()?)),
                false => None,
            };
            let select = self.bump.alloc(Select { subject, path, default });
            return Ok(Expr { pos, kind: Kind::Select(select) });
        }
        // Nixpkgs has a function named `or`, so Nix reads `f or` as a call.
        if self.lexer.token == Token::Or {
            let argument = Expr { pos: self.pos(), kind: Kind::Variable(Sym::OR) };
            self.lexer.advance();
            return Ok(Expr { pos, kind: Kind::Call(self.bump.alloc([subject, argument])) });
        }
        Ok(subject)
    }

    fn operand(&mut self) -> Result<Expr<'a>> {
        let pos = self.pos();
        let kind = match self.lexer.token {
            Token::Identifier => Kind::Variable(self.identifier("a name")?),
            Token::Integer | Token::Float | Token::Uri | Token::SearchPath => {
                self.simple_literal()?
            }
            Token::Quote => self.string()?,
            Token::IndentedQuote => self.indented_string()?,
            Token::Path => self.path()?,
            Token::Char(b'(') => {
                self.lexer.advance();
                let inner = self.expression()?;
                self.expect(Token::Char(b')'), "')'")?;
                return Ok(inner);
            }
            Token::Char(b'[') => {
                self.lexer.advance();
                let items = self.selections(self.operands.len())?;
                self.expect(Token::Char(b']'), "a list element or ']'")?;
                Kind::List(items)
            }
            Token::Char(b'{') => self.set(false)?,
            Token::Rec => {
                self.lexer.advance();
                self.set(true)?
            }
            Token::Let if self.at_operand() => {
                self.lexer.advance();
                let subject = Expr { pos, kind: self.set(true)? };
                let path = self.bump.alloc([Key::Static(Sym::BODY, pos)]);
                Kind::Select(self.bump.alloc(Select { subject, path, default: None }))
            }
            _ => return Err(self.unexpected("an expression")),
        };
        Ok(Expr { pos, kind })
    }

    fn set(&mut self, recursive: bool) -> Result<Kind<'a>> {
        self.expect(Token::Char(b'{'), "'{'")?;
        self.bindings(recursive, Token::Char(b'}')).map(Kind::Set)
    }

    fn attribute_path(&mut self) -> Result<&'a [Key<'a>]> {
        let first = self.key("an attribute name")?;
        self.attribute_path_from(first)
    }

    pub(super) fn attribute_path_from(&mut self, first: Key<'a>) -> Result<&'a [Key<'a>]> {
        let mark = self.keys.len();
        self.keys.push(first);
        while self.accept(Token::Char(b'.')) {
            let key = self.key("an attribute name")?;
            self.keys.push(key);
        }
        let path = self.bump.alloc_slice_copy(&self.keys[mark..]);
        self.keys.truncate(mark);
        Ok(path)
    }

    pub(super) fn identifier(&mut self, expected: &str) -> Result<Sym> {
        let spelling = self.lexer.spelling();
        self.expect(Token::Identifier, expected)?;
        Ok(self.machine.symbols.intern(spelling))
    }

    pub(super) fn pos(&self) -> Pos {
        self.pos_at(self.lexer.start)
    }

    pub(super) fn pos_at(&self, offset: usize) -> Pos {
        Pos(self.source.start + offset as u32)
    }

    /// Checks that there is stack for one more level, and returns the position.
    pub(super) fn descend(&self) -> Result<Pos> {
        let pos = self.pos();
        self.machine.stack.check_nesting(pos).map(|()| pos)
    }

    #[inline]
    pub(super) fn accept(&mut self, token: Token) -> bool {
        let found = self.lexer.token == token;
        if found {
            self.lexer.advance();
        }
        found
    }

    #[inline]
    pub(super) fn expect(&mut self, token: Token, expected: &str) -> Result<()> {
        if self.accept(token) { Ok(()) } else { Err(self.unexpected(expected)) }
    }

    #[cold]
    pub(super) fn unexpected(&self, expected: &str) -> Error {
        let rest = &self.lexer.text[self.lexer.start..];
        let found = match (self.lexer.token, rest) {
            (Token::UnclosedComment, _) => return self.unclosed("comment", self.pos()),
            (Token::End, _) => "end of input".into(),
            (Token::Path, _) => "path".into(),
            (Token::Quote | Token::IndentedQuote, _) => "string".into(),
            (Token::Pipe, _) => "pipe operator (an experimental feature that is left out)".into(),
            (_, [0xef, 0xbb, 0xbf, ..]) => {
                "byte-order mark (only a file's start may have one)".into()
            }
            (_, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) => "UTF-16 text (save it as UTF-8)".into(),
            (Token::Char(byte), _) if !byte.is_ascii_graphic() => match bstr::decode_utf8(rest).0 {
                Some(character) => format!("character U+{:04X}", character as u32),
                None => format!("byte 0x{byte:02x}"),
            },
            _ => format!("'{}'", self.lexer.spelling().as_bstr()),
        };
        let mut error =
            Error::new(format!("syntax error: unexpected {found}, expected {expected}"));
        error.0.incomplete = self.lexer.token == Token::End && self.source.path.is_none();
        let end = self.lexer.text.trim_ascii_end().len();
        error.at(self.pos_at(self.lexer.start.min(end)))
    }

    #[cold]
    pub(super) fn unclosed(&self, what: &str, pos: Pos) -> Error {
        let mut error = Error::new(format!("syntax error: this {what} is never closed"));
        error.0.incomplete = self.source.path.is_none();
        error.at(pos)
    }
}
