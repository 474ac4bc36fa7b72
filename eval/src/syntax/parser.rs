//! Parses Nix expressions by recursive descent, with precedence climbing for the operators.

use bstr::ByteSlice;
use bumpalo::Bump;
use hashbrown::HashMap;

use super::ast::{AttrKey, BinaryOperator, Bindings, Expr, ExprKind, Select, SyntaxTree};
use super::lexer::{Lexer, Token};
use crate::Interpreter;
use crate::error::{Error, Result};
use crate::source::{Pos, SourceText};
use crate::symbol::Symbol;
use crate::value::RawValue;

/// Parses a source into a tree that is allocated in `bump`. Relative paths start from the directory
/// `base`.
pub(crate) fn parse<'a>(
    interp: &'a Interpreter,
    bump: &'a Bump,
    source: &'a SourceText,
    base: &'a [u8],
) -> Result<SyntaxTree<'a>> {
    let mut parser = NixParser {
        interp,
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
    Ok(SyntaxTree { root, sets: parser.sets })
}

/// The state of parsing one source.
pub(super) struct NixParser<'a> {
    pub(super) interp: &'a Interpreter,
    pub(super) bump: &'a Bump,
    source: &'a SourceText,
    /// The directory that relative paths start from.
    pub(super) base: &'a [u8],
    pub(super) lexer: Lexer<'a>,
    /// The bodies of the sets and `let`s so far.
    pub(super) sets: Vec<Bindings<'a>>,
    /// For large sets, maps a set's index and a name to the index of that name's binding.
    pub(super) large_sets: HashMap<(u32, Symbol), u32>,
    /// A stack on which list items, call arguments and string parts gather until their number is
    /// known.
    pub(super) operands: Vec<Expr<'a>>,
    /// A stack on which the names of an attribute path gather.
    keys: Vec<AttrKey<'a>>,
    /// The literal text of the string that is being parsed.
    pub(super) scratch: Vec<u8>,
}

/// How a chain of operators of one precedence groups. With `None`, a chain is a syntax error.
#[derive(PartialEq)]
enum Associativity {
    Left,
    Right,
    None,
}

/// The precedence of the prefix operator `!`.
const NOT_PRECEDENCE: u8 = 7;
/// The precedence of the prefix operator `-`.
const NEGATION_PRECEDENCE: u8 = 12;

/// Returns the precedence and associativity of an infix operator. A higher precedence binds more
/// tightly.
fn precedence(token: Token) -> Option<(u8, Associativity)> {
    Some(match token {
        Token::Implies => (1, Associativity::Right),
        Token::OrElse => (2, Associativity::Left),
        Token::AndAlso => (3, Associativity::Left),
        Token::Equal | Token::NotEqual => (4, Associativity::None),
        Token::Char(b'<' | b'>') | Token::LessOrEqual | Token::GreaterOrEqual => {
            (5, Associativity::None)
        }
        Token::Update => (6, Associativity::Right),
        Token::Char(b'+' | b'-') => (8, Associativity::Left),
        Token::Char(b'*' | b'/') => (9, Associativity::Left),
        Token::Concatenate => (10, Associativity::Right),
        Token::Char(b'?') => (11, Associativity::Left),
        _ => return None,
    })
}

impl<'a> NixParser<'a> {
    /// Parses a complete expression.
    pub(super) fn expression(&mut self) -> Result<Expr<'a>> {
        let pos = self.check_depth()?;
        let kind = match self.lexer.token {
            Token::Identifier if matches!(self.lexer.next_byte(), b':' | b'@') => {
                self.function()?
            }
            Token::Char(b'{') if self.at_pattern() => self.function()?,
            Token::Assert => {
                self.lexer.advance();
                let condition_start = self.pos();
                let condition = self.expression()?;
                let condition_end = self.pos();
                self.expect(Token::Char(b';'), "';'")?;
                let parts = self.bump.alloc([condition, self.expression()?]);
                ExprKind::Assert { parts, condition_start, condition_end }
            }
            Token::With => {
                self.lexer.advance();
                let set = self.expression()?;
                self.expect(Token::Char(b';'), "';'")?;
                ExprKind::With(self.bump.alloc([set, self.expression()?]))
            }
            Token::Let if self.lexer.next_byte() != b'{' => {
                self.lexer.advance();
                let set = self.bindings(true, Token::In)?;
                if let Some(binding) = self.sets[set].dynamic.first() {
                    let error = Error::new("'let' cannot define a name that is computed");
                    return Err(error.at(binding.pos));
                }
                ExprKind::Let(set, self.bump.alloc(self.expression()?))
            }
            Token::If => {
                self.lexer.advance();
                let condition = self.expression()?;
                self.expect(Token::Then, "'then'")?;
                let consequence = self.expression()?;
                self.expect(Token::Else, "'else'")?;
                ExprKind::If(self.bump.alloc([condition, consequence, self.expression()?]))
            }
            _ => return self.operation(0),
        };
        Ok(Expr { pos, kind })
    }

    /// Parses an expression whose operators have at least the precedence `minimum`.
    fn operation(&mut self, minimum: u8) -> Result<Expr<'a>> {
        let pos = self.check_depth()?;
        let mut left = if self.accept(Token::Char(b'!')) {
            let operand = self.operation(NOT_PRECEDENCE)?;
            self.not(pos, operand)
        } else if self.accept(Token::Char(b'-')) {
            let zero = Expr { pos, kind: ExprKind::Literal(RawValue::from_usize(0)) };
            let operand = self.operation(NEGATION_PRECEDENCE)?;
            self.binary(pos, BinaryOperator::Subtract, zero, operand)
        } else {
            self.application()?
        };
        while let Some((level, associativity)) = precedence(self.lexer.token)
            && level >= minimum
        {
            let pos = self.pos();
            let token = self.lexer.token;
            self.lexer.advance();
            if token == Token::Char(b'?') {
                let select = Select { subject: left, path: self.attribute_path()?, default: None };
                left = Expr { pos, kind: ExprKind::HasAttr(self.bump.alloc(select)) };
                continue;
            }
            let right = self.operation(level + u8::from(associativity != Associativity::Right))?;
            left = self.infix(pos, token, left, right);
            if associativity == Associativity::None
                && precedence(self.lexer.token).is_some_and(|(next_level, _)| next_level == level)
            {
                return Err(self.unexpected("parentheses, since comparisons do not chain"));
            }
        }
        Ok(left)
    }

    /// Builds the node for an infix operator. As in Nix, `!=`, `>`, `<=` and `>=` are rewritten in
    /// terms of `==`, `<` and `!`.
    fn infix(&self, pos: Pos, token: Token, left: Expr<'a>, right: Expr<'a>) -> Expr<'a> {
        let operator = match token {
            Token::NotEqual => {
                return self.not(pos, self.binary(pos, BinaryOperator::Equal, left, right));
            }
            Token::Char(b'>') => return self.binary(pos, BinaryOperator::Less, right, left),
            Token::LessOrEqual => {
                return self.not(pos, self.binary(pos, BinaryOperator::Less, right, left));
            }
            Token::GreaterOrEqual => {
                return self.not(pos, self.binary(pos, BinaryOperator::Less, left, right));
            }
            Token::Implies => BinaryOperator::Implies,
            Token::OrElse => BinaryOperator::Or,
            Token::AndAlso => BinaryOperator::And,
            Token::Equal => BinaryOperator::Equal,
            Token::Update => BinaryOperator::Update,
            Token::Concatenate => BinaryOperator::Concatenate,
            Token::Char(b'<') => BinaryOperator::Less,
            Token::Char(b'+') => BinaryOperator::Add,
            Token::Char(b'-') => BinaryOperator::Subtract,
            Token::Char(b'*') => BinaryOperator::Multiply,
            _ => BinaryOperator::Divide,
        };
        self.binary(pos, operator, left, right)
    }

    fn binary(
        &self,
        pos: Pos,
        operator: BinaryOperator,
        left: Expr<'a>,
        right: Expr<'a>,
    ) -> Expr<'a> {
        Expr { pos, kind: ExprKind::Binary(operator, self.bump.alloc([left, right])) }
    }

    fn not(&self, pos: Pos, operand: Expr<'a>) -> Expr<'a> {
        Expr { pos, kind: ExprKind::Not(self.bump.alloc(operand)) }
    }

    /// Parses a function call, or a single operand if no argument follows.
    fn application(&mut self) -> Result<Expr<'a>> {
        let pos = self.pos();
        let function = self.selection()?;
        if !self.at_operand() {
            return Ok(function);
        }
        let first_index = self.operands.len();
        self.operands.push(function);
        Ok(Expr { pos, kind: ExprKind::Call(self.selections(first_index)?) })
    }

    /// Parses operands for as long as there are any. Returns the stacked operands from
    /// `first_index` on.
    fn selections(&mut self, first_index: usize) -> Result<&'a [Expr<'a>]> {
        while self.at_operand() {
            let operand = self.selection()?;
            self.operands.push(operand);
        }
        Ok(self.take_operands(first_index))
    }

    /// Moves the stacked operands from `first_index` on into the tree.
    pub(super) fn take_operands(&mut self, first_index: usize) -> &'a [Expr<'a>] {
        let operands = self.bump.alloc_slice_copy(&self.operands[first_index..]);
        self.operands.truncate(first_index);
        operands
    }

    /// Whether the current token can start a function argument or a list item.
    fn at_operand(&self) -> bool {
        use Token::*;
        match self.lexer.token {
            Identifier | Integer | Float | Uri | SearchPath | Path | Quote | IndentedQuote => true,
            Rec | Char(b'(' | b'{' | b'[') => true,
            Let => self.lexer.next_byte() == b'{',
            _ => false,
        }
    }

    /// Parses an operand and an optional `.path or default`.
    fn selection(&mut self) -> Result<Expr<'a>> {
        let pos = self.check_depth()?;
        let subject = self.operand()?;
        if self.accept(Token::Char(b'.')) {
            let path = self.attribute_path()?;
            let default = if self.accept(Token::Or) {
                Some(&*self.bump.alloc(self.selection()?))
            } else {
                None
            };
            let select = self.bump.alloc(Select { subject, path, default });
            return Ok(Expr { pos, kind: ExprKind::Select(select) });
        }
        // Nixpkgs has a function named `or`, so Nix reads `f or` as a call.
        if self.lexer.token == Token::Or {
            let argument = Expr { pos: self.pos(), kind: ExprKind::Variable(Symbol::OR) };
            self.lexer.advance();
            return Ok(Expr { pos, kind: ExprKind::Call(self.bump.alloc([subject, argument])) });
        }
        Ok(subject)
    }

    /// Parses a variable, a literal or a bracketed expression.
    fn operand(&mut self) -> Result<Expr<'a>> {
        let pos = self.pos();
        let kind = match self.lexer.token {
            Token::Identifier => ExprKind::Variable(self.identifier("a name")?),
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
                ExprKind::List(items)
            }
            Token::Char(b'{') => self.set(false)?,
            Token::Rec => {
                self.lexer.advance();
                self.set(true)?
            }
            // The old form `let { … }` means `rec { … }.body`.
            Token::Let if self.at_operand() => {
                self.lexer.advance();
                let subject = Expr { pos, kind: self.set(true)? };
                let path = self.bump.alloc([AttrKey::Static(Symbol::BODY, pos)]);
                ExprKind::Select(self.bump.alloc(Select { subject, path, default: None }))
            }
            _ => return Err(self.unexpected("an expression")),
        };
        Ok(Expr { pos, kind })
    }

    fn set(&mut self, recursive: bool) -> Result<ExprKind<'a>> {
        self.expect(Token::Char(b'{'), "'{'")?;
        self.bindings(recursive, Token::Char(b'}')).map(ExprKind::Set)
    }

    fn attribute_path(&mut self) -> Result<&'a [AttrKey<'a>]> {
        let first = self.key("an attribute name")?;
        self.attribute_path_from(first)
    }

    /// Parses the rest of an attribute path whose first name has been read.
    pub(super) fn attribute_path_from(&mut self, first: AttrKey<'a>) -> Result<&'a [AttrKey<'a>]> {
        let first_index = self.keys.len();
        self.keys.push(first);
        while self.accept(Token::Char(b'.')) {
            let key = self.key("an attribute name")?;
            self.keys.push(key);
        }
        let path = self.bump.alloc_slice_copy(&self.keys[first_index..]);
        self.keys.truncate(first_index);
        Ok(path)
    }

    pub(super) fn identifier(&mut self, expected: &str) -> Result<Symbol> {
        let spelling = self.lexer.spelling();
        self.expect(Token::Identifier, expected)?;
        Ok(self.interp.symbols.intern(spelling))
    }

    pub(super) fn pos(&self) -> Pos {
        self.pos_at(self.lexer.start)
    }

    pub(super) fn pos_at(&self, offset: usize) -> Pos {
        Pos(self.source.start + offset as u32)
    }

    /// Checks that the stack has room for one more level of nesting, and returns the current
    /// position.
    pub(super) fn check_depth(&self) -> Result<Pos> {
        let pos = self.pos();
        self.interp.stack.check_nesting(pos)?;
        Ok(pos)
    }

    /// Consumes the current token if it is `token`.
    #[inline]
    pub(super) fn accept(&mut self, token: Token) -> bool {
        let found = self.lexer.token == token;
        if found {
            self.lexer.advance();
        }
        found
    }

    /// Consumes `token`, or fails with a syntax error that says what was `expected`.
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
            (Token::Pipe, _) => {
                "pipe operator (an experimental feature of Nix that is not supported)".into()
            }
            (_, [0xef, 0xbb, 0xbf, ..]) => {
                "byte-order mark (allowed only at the start of a file)".into()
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
        error.details.incomplete = self.lexer.token == Token::End && self.source.path.is_none();
        let end = self.lexer.text.trim_ascii_end().len();
        error.at(self.pos_at(self.lexer.start.min(end)))
    }

    #[cold]
    pub(super) fn unclosed(&self, what: &str, pos: Pos) -> Error {
        let mut error = Error::new(format!("syntax error: this {what} is never closed"));
        error.details.incomplete = self.source.path.is_none();
        error.at(pos)
    }
}
