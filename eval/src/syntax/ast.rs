//! The syntax tree of a Nix source. Its nodes live in a bump allocator that is dropped after
//! compilation.
//!
//! A *symbol* is the number that a name gets when it is interned.

use bumpalo::collections::Vec;

use crate::source::Pos;
use crate::symbol::Symbol;
use crate::value::RawValue;

/// A parsed source.
pub(crate) struct SyntaxTree<'a> {
    pub(crate) root: Expr<'a>,
    /// The bodies of all sets and `let`s. They are kept outside the tree and referred to by index,
    /// because a later definition such as `a.b = 1;` can add to an earlier set.
    pub(crate) sets: std::vec::Vec<Bindings<'a>>,
}

/// An expression, and the position that errors in it are reported at.
#[derive(Clone, Copy)]
pub(crate) struct Expr<'a> {
    pub(crate) pos: Pos,
    pub(crate) kind: ExprKind<'a>,
}

/// The forms of expression.
#[derive(Clone, Copy)]
pub(crate) enum ExprKind<'a> {
    /// A number, a string or a path. The value is allocated outside the garbage-collected heap, so
    /// it is never freed.
    Literal(RawValue),
    Variable(Symbol),
    Select(&'a Select<'a>),
    /// `subject ? path`
    HasAttr(&'a Select<'a>),
    /// A set literal, as an index into [`SyntaxTree::sets`].
    Set(usize),
    /// The bindings as an index into [`SyntaxTree::sets`], and the body.
    Let(usize, &'a Expr<'a>),
    List(&'a [Expr<'a>]),
    Function(&'a LambdaDefinition<'a>),
    /// The function, followed by its arguments.
    Call(&'a [Expr<'a>]),
    /// The set and the body.
    With(&'a [Expr<'a>; 2]),
    /// The condition and the two branches.
    If(&'a [Expr<'a>; 3]),
    /// `parts` has the condition and the body. The positions delimit the condition's source text.
    Assert {
        parts: &'a [Expr<'a>; 2],
        condition_start: Pos,
        condition_end: Pos,
    },
    Not(&'a Expr<'a>),
    Binary(BinaryOperator, &'a [Expr<'a>; 2]),
    InterpolatedString(&'a [Expr<'a>]),
    InterpolatedPath(&'a [Expr<'a>]),
}

/// A binary operator. The parser rewrites `!=`, `>`, `<=` and `>=` in terms of `Equal`, `Less` and
/// negation.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BinaryOperator {
    Implies,
    Or,
    And,
    Equal,
    Less,
    /// `//`
    Update,
    Add,
    Subtract,
    Multiply,
    Divide,
    /// `++`
    Concatenate,
}

/// `subject.path or default`, or the operands of `subject ? path`.
pub(crate) struct Select<'a> {
    pub(crate) subject: Expr<'a>,
    pub(crate) path: &'a [AttrKey<'a>],
    pub(crate) default: Option<&'a Expr<'a>>,
}

/// One name in an attribute path. A dynamic name is computed at run time.
#[derive(Clone, Copy)]
pub(crate) enum AttrKey<'a> {
    Static(Symbol, Pos),
    Dynamic(&'a Expr<'a>),
}

/// A function definition.
pub(crate) struct LambdaDefinition<'a> {
    /// The plain parameter, or the name that `@` binds to the whole argument.
    pub(crate) parameter: Option<Symbol>,
    /// The names of the set pattern, if there is one, sorted by symbol.
    pub(crate) formals: Option<&'a [FormalDefinition<'a>]>,
    pub(crate) ellipsis: bool,
    pub(crate) body: Expr<'a>,
}

/// One name in a set pattern.
#[derive(Clone, Copy)]
pub(crate) struct FormalDefinition<'a> {
    pub(crate) name: Symbol,
    pub(crate) pos: Pos,
    pub(crate) default: Option<&'a Expr<'a>>,
}

/// The definitions in a set or a `let`.
pub(crate) struct Bindings<'a> {
    pub(crate) recursive: bool,
    /// The definitions with static names. They are sorted by symbol once the whole source is
    /// parsed.
    pub(crate) named: Vec<'a, Binding<'a>>,
    /// The definitions whose names are computed.
    pub(crate) dynamic: Vec<'a, DynamicBinding<'a>>,
    /// The `source` of each `inherit (source) …;`.
    pub(crate) inherit_sources: Vec<'a, Expr<'a>>,
}

/// A definition whose name is known at compile time.
#[derive(Clone, Copy)]
pub(crate) struct Binding<'a> {
    pub(crate) name: Symbol,
    pub(crate) pos: Pos,
    pub(crate) definition: Definition<'a>,
}

/// A definition whose name is computed, as in `${name} = value;`.
pub(crate) struct DynamicBinding<'a> {
    pub(crate) pos: Pos,
    pub(crate) name: Expr<'a>,
    pub(crate) value: Expr<'a>,
}

/// Where a binding gets its value from.
#[derive(Clone, Copy)]
pub(crate) enum Definition<'a> {
    /// `name = value;`
    Plain(Expr<'a>),
    /// `inherit name;`
    Inherited,
    /// `inherit (source) name;`, with the source's index in [`Bindings::inherit_sources`].
    InheritedFrom(usize),
}
