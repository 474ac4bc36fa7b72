//! The syntax tree.

use bumpalo::collections::Vec;

use crate::source::Pos;
use crate::symbol::Sym;
use crate::value::Val;

pub(crate) struct Tree<'a> {
    pub(crate) root: Expr<'a>,
    /// The bodies of sets and `let`s. They stand apart, since later definitions add to them.
    pub(crate) sets: std::vec::Vec<Bindings<'a>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Expr<'a> {
    pub(crate) pos: Pos,
    pub(crate) kind: Kind<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Kind<'a> {
    /// A number, string or path, in the evaluator's arena.
    Literal(Val),
    Variable(Sym),
    Select(&'a Select<'a>),
    /// The operator `?`.
    Has(&'a Select<'a>),
    Set(usize),
    Let(usize, &'a Expr<'a>),
    List(&'a [Expr<'a>]),
    Function(&'a Function<'a>),
    /// The function, then its arguments.
    Call(&'a [Expr<'a>]),
    With(&'a [Expr<'a>; 2]),
    If(&'a [Expr<'a>; 3]),
    /// The condition and the body, and where the condition's text starts and ends.
    Assert(&'a [Expr<'a>; 2], Pos, Pos),
    Not(&'a Expr<'a>),
    Binary(Operator, &'a [Expr<'a>; 2]),
    InterpolatedString(&'a [Expr<'a>]),
    InterpolatedPath(&'a [Expr<'a>]),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Operator {
    Implies,
    Or,
    And,
    Equal,
    Less,
    Update,
    Add,
    Subtract,
    Multiply,
    Divide,
    Concatenate,
}

pub(crate) struct Select<'a> {
    pub(crate) subject: Expr<'a>,
    pub(crate) path: &'a [Key<'a>],
    pub(crate) default: Option<&'a Expr<'a>>,
}

#[derive(Clone, Copy)]
pub(crate) enum Key<'a> {
    Static(Sym, Pos),
    Dynamic(&'a Expr<'a>),
}

pub(crate) struct Function<'a> {
    pub(crate) parameter: Option<Sym>,
    /// Sorted by name.
    pub(crate) formals: Option<&'a [Formal<'a>]>,
    pub(crate) ellipsis: bool,
    pub(crate) body: Expr<'a>,
}

#[derive(Clone, Copy)]
pub(crate) struct Formal<'a> {
    pub(crate) name: Sym,
    pub(crate) pos: Pos,
    pub(crate) default: Option<&'a Expr<'a>>,
}

pub(crate) struct Bindings<'a> {
    pub(crate) recursive: bool,
    /// Sorted by name, once the whole text is parsed.
    pub(crate) named: Vec<'a, Binding<'a>>,
    /// The name and the value of each attribute whose name is computed.
    pub(crate) dynamic: Vec<'a, (Pos, Expr<'a>, Expr<'a>)>,
    /// The `e` of each `inherit (e)`.
    pub(crate) sources: Vec<'a, Expr<'a>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Binding<'a> {
    pub(crate) name: Sym,
    pub(crate) pos: Pos,
    pub(crate) definition: Definition<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Definition<'a> {
    Plain(Expr<'a>),
    Inherited,
    /// An index into [`Bindings::sources`].
    InheritedFrom(usize),
}
