//! Compiles a syntax tree to executable code.
//!
//! The compiler resolves each variable to a slot in an environment, and creates a specialised Rust
//! closure for each expression. Those closures live in the *arena*, an allocator whose data lasts
//! as long as the evaluator. The garbage collector does not scan the arena, so a closure may
//! capture only constants and values that `Heap::pin` keeps alive.

mod calls;
mod operators;
mod scope;
mod select;
mod sets;

use bstr::ByteSlice;

use crate::Interpreter;
use crate::error::{Error, Result};
use crate::source::{Pos, SourceText};
use crate::symbol::Symbol;
use crate::syntax::ast::{Bindings, Expr, ExprKind};
use crate::syntax::parse;
use crate::value::{Attr, CompiledCode, CompiledExpr, Env, HeapBuffer, List, RawValue};
use calls::TailContext;
use scope::LexicalScope;

/// Compiled code checks for a stack overflow at least once in this many levels of nested
/// expressions.
const STACK_CHECK_INTERVAL: u32 = 64;

/// Dense source text needs about this many times its size for the syntax tree, and as much again
/// for the code.
const MEMORY_PER_SOURCE_BYTE: usize = 10;

/// Parses, compiles and evaluates a source. Relative paths start from the directory `base`, and
/// `variables` are in scope.
pub(crate) fn evaluate_source(
    interp: &Interpreter,
    source: &SourceText,
    base: &[u8],
    variables: &[Attr],
) -> Result<RawValue> {
    let code = {
        let bump = bumpalo::Bump::new();
        crate::arena::prepare(&bump, MEMORY_PER_SOURCE_BYTE * source.text.len());
        interp.arena.prepare(MEMORY_PER_SOURCE_BYTE * source.text.len());
        let tree = parse(interp, &bump, source, base)?;
        let scope = LexicalScope::default();
        let in_library = source.in_library;
        let mut compiler = NixCompiler {
            interp,
            sets: &tree.sets,
            scope,
            in_library,
            nesting: 0,
            function_depth: 0,
        };
        compiler.scope.enter(variables.iter().map(|variable| variable.name));
        compiler.compile_strict(&tree.root)?
    };
    let env = Env::NONE.child(&interp.heap, variables.len());
    for (slot, variable) in variables.iter().enumerate() {
        env.set(slot, variable.value);
    }
    code.eval(interp, env)
}

/// The state of compiling one source.
struct NixCompiler<'a> {
    interp: &'a Interpreter,
    /// The bodies of the source's sets and `let`s, which the syntax tree refers to by index.
    sets: &'a [Bindings<'a>],
    scope: LexicalScope,
    /// Whether the source is part of the Nix library that is built into `store`, and so sees the
    /// functions that were added with `Evaluator::register`.
    in_library: bool,
    /// How many expressions enclose the current one.
    nesting: u32,
    /// How many functions enclose the current expression. If there are none, it runs at most once.
    function_depth: u32,
}

impl NixCompiler<'_> {
    /// Compiles an expression that is evaluated as soon as it is reached.
    fn compile_strict(&mut self, expr: &Expr) -> Result<CompiledExpr> {
        self.compile_tail(expr, None)
    }

    /// Compiles an expression that is evaluated only when it is needed. If the expression is a
    /// function, `name` becomes its name in messages.
    ///
    /// Two things avoid a thunk. `Cheap` code cannot fail, and runs at once. The code from a
    /// `speculate_` method runs at once if its operands turn out to be evaluated already.
    fn compile_lazy(&mut self, expr: &Expr, name: Symbol) -> Result<CompiledExpr> {
        match expr.kind {
            ExprKind::Function(function) => {
                self.function(expr.pos, function, name).map(CompiledExpr::Cheap)
            }
            ExprKind::Binary(operator, operands) => {
                let compiled = self.compile_strict(expr)?;
                Ok(self.speculate_arithmetic(compiled, operator, operands))
            }
            ExprKind::Select(select) => {
                let compiled = self.compile_strict(expr)?;
                Ok(match compiled {
                    // In Nix, two functions in lists are equal only if they are the same object,
                    // and each selection creates a new thunk. So
                    // `[ builtins.map ] == [ builtins.map ]` is false, and even this constant needs
                    // a thunk of its own.
                    CompiledExpr::Constant(_) => CompiledExpr::Code(self.as_code(compiled)),
                    _ => self.speculate_selection(compiled, select),
                })
            }
            _ => self.compile_strict(expr),
        }
    }

    /// Compiles an expression that is evaluated at once. If `tail` is given, the expression is in
    /// the tail position of that function.
    fn compile_tail(&mut self, expr: &Expr, tail: Option<&TailContext>) -> Result<CompiledExpr> {
        self.interp.stack.check_nesting(expr.pos)?;
        self.nesting += 1;
        let compiled = self.expression(expr, tail)?;
        self.nesting -= 1;
        if self.nesting % STACK_CHECK_INTERVAL != STACK_CHECK_INTERVAL - 1
            || !matches!(compiled, CompiledExpr::Code(_))
        {
            return Ok(compiled);
        }
        let pos = expr.pos;
        Ok(self.emit(move |interp, env| {
            interp.stack.check().map_err(|error| error.at(pos))?;
            compiled.eval(interp, env)
        }))
    }

    /// Chooses the code for each kind of expression.
    fn expression(&mut self, expr: &Expr, tail: Option<&TailContext>) -> Result<CompiledExpr> {
        let pos = expr.pos;
        match expr.kind {
            ExprKind::Literal(value) => Ok(CompiledExpr::Constant(value)),
            ExprKind::Variable(Symbol::CUR_POS) => {
                Ok(self.emit(move |interp, _| Ok(interp.position_value(pos))))
            }
            ExprKind::Variable(name) => self.variable(name, pos),
            ExprKind::Select(select) => self.select(pos, select),
            ExprKind::HasAttr(select) => self.has_attr(select),
            ExprKind::Set(set) => self.set(&self.sets[set]),
            ExprKind::Let(set, body) => self.let_in(&self.sets[set], body, tail),
            ExprKind::List(items) => self.list(items),
            ExprKind::Function(function) => {
                self.function(pos, function, Symbol::EMPTY).map(CompiledExpr::Code)
            }
            ExprKind::Call(call) => self.call(pos, &call[0], &call[1..], tail),
            ExprKind::With([set, body]) => self.with(set, body, tail),
            ExprKind::If([condition, then_branch, else_branch]) => {
                self.conditional(condition, then_branch, else_branch, tail)
            }
            ExprKind::Assert { parts, condition_start, condition_end } => {
                self.assert(pos, parts, condition_start..condition_end, tail)
            }
            ExprKind::Not(operand) => self.not(operand),
            ExprKind::Binary(operator, [left, right]) => self.binary(pos, operator, left, right),
            ExprKind::InterpolatedString(parts) => self.interpolated_string(pos, parts),
            ExprKind::InterpolatedPath(parts) => self.interpolated_path(parts),
        }
    }

    /// Moves a closure into the arena as executable code.
    fn emit_code(
        &self,
        body: impl Fn(&Interpreter, Env) -> Result<RawValue> + 'static,
    ) -> CompiledCode {
        CompiledCode::new(&self.interp.arena, body)
    }

    /// Moves a closure that returns an evaluated value into the arena, as a compiled expression.
    fn emit(&self, body: impl Fn(&Interpreter, Env) -> Result<RawValue> + 'static) -> CompiledExpr {
        CompiledExpr::Code(self.emit_code(body))
    }

    /// Returns code that evaluates a compiled expression.
    fn as_code(&self, compiled: CompiledExpr) -> CompiledCode {
        match compiled {
            CompiledExpr::Code(code) => code,
            CompiledExpr::Constant(value) => self.emit_code(move |_, _| Ok(value)),
            CompiledExpr::Variable(variable) => {
                self.emit_code(move |interp, env| interp.force_at(variable.get(env), &variable.pos))
            }
            CompiledExpr::Cheap(_) => self.emit_code(move |interp, env| compiled.eval(interp, env)),
        }
    }

    /// Moves the items into the arena.
    fn alloc_slice<T>(&self, items: Vec<T>) -> &'static [T] {
        self.interp.arena.alloc_slice(items.into_iter())
    }

    /// Returns the value of a constant, if the list or set that contains it may be built at compile
    /// time.
    ///
    /// A list or set inside a function may not be built early. All calls would share one object,
    /// and printing would show the results of later calls as `«repeated»`.
    fn as_shared_constant(&self, compiled: &CompiledExpr) -> Option<RawValue> {
        match compiled {
            CompiledExpr::Constant(value) if self.function_depth == 0 => Some(*value),
            _ => None,
        }
    }

    fn list(&mut self, items: &[Expr]) -> Result<CompiledExpr> {
        let items = items
            .iter()
            .map(|item| self.compile_lazy(item, Symbol::EMPTY))
            .collect::<Result<Vec<_>>>()?;
        if let Some(values) = items
            .iter()
            .map(|compiled| self.as_shared_constant(compiled))
            .collect::<Option<Vec<_>>>()
        {
            return Ok(CompiledExpr::Constant(List::constant(&self.interp.arena, &values).into()));
        }
        let items = self.alloc_slice(items);
        Ok(self.emit(move |interp, env| {
            let mut list = HeapBuffer::with_capacity(&interp.heap, items.len());
            for item in items {
                list.push(item.delay(interp, env));
            }
            Ok(list.into_list().into())
        }))
    }

    /// Compiles `with set; body`. The set goes, unevaluated, into an environment of one slot.
    fn with(
        &mut self,
        set: &Expr,
        body: &Expr,
        tail: Option<&TailContext>,
    ) -> Result<CompiledExpr> {
        let compiled = self.compile_lazy(set, Symbol::EMPTY)?;
        let saved_scope = self.scope.enter_with(set.pos);
        let body = self.compile_tail(body, tail)?;
        self.scope.leave(saved_scope);
        Ok(self.emit(move |interp, env| {
            let inner = env.child(&interp.heap, 1);
            inner.set(0, compiled.delay(interp, env));
            body.eval(interp, inner)
        }))
    }

    /// Compiles `assert condition; body`. `span` is the source range of the condition.
    fn assert(
        &mut self,
        pos: Pos,
        [condition, body]: &[Expr; 2],
        span: std::ops::Range<Pos>,
        tail: Option<&TailContext>,
    ) -> Result<CompiledExpr> {
        let condition = self.compile_strict(condition)?;
        let body = self.compile_tail(body, tail)?;
        Ok(self.emit(move |interp, env| {
            if interp.expect_bool(condition.eval(interp, env)?, &span.start)? {
                body.eval(interp, env)
            } else {
                Err(failed_assertion(interp, &span).at(pos))
            }
        }))
    }
}

/// Creates the error for a failed assertion. It quotes the condition's source text on one line.
#[cold]
#[inline(never)]
fn failed_assertion(interp: &Interpreter, span: &std::ops::Range<Pos>) -> Error {
    const MAX_QUOTED_BYTES: usize = 200;
    let source = interp.sources.containing(span.start).expect("code has a source");
    let text =
        &source.text[(span.start.0 - source.start) as usize..(span.end.0 - source.start) as usize];
    let words: Vec<&[u8]> =
        text[..text.len().min(MAX_QUOTED_BYTES)].fields_with(char::is_whitespace).collect();
    let more = if text.len() > MAX_QUOTED_BYTES { "…" } else { "" };
    Error::new(format!("assertion '{}{more}' failed", words.join(&b' ').as_bstr())).catchable()
}
