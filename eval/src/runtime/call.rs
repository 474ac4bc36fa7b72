//! The core of evaluation: forcing thunks and calling functions.
//!
//! These are the evaluator's hottest paths. The common cases are inlined into their callers, and
//! the rare cases and the errors are kept out of line.
//!
//! A *formal* is one name in a set pattern such as `{ a, b ? 1 }`. A *symbol* is the number that a
//! name gets when it is interned. A *plain* parameter is one without a set pattern. The curried
//! form `a: b: body` is compiled as one function with two plain parameters.

use hashbrown::HashSet;

use crate::Interpreter;
use crate::error::{Error, FrameKind, Result, ValuePathStep};
use crate::source::Pos;
use crate::suggest::{did_you_mean, similar_names};
use crate::symbol::Symbol;
use crate::value::{
    Attrs, BuiltinBody, Closure, Env, Formal, Lambda, MAX_ARITY, NixBuiltin, Pattern, RawValue,
    Thunk, ThunkWork, ValueView,
};

impl Interpreter {
    /// Evaluates a value to weak head normal form, so the members of a set or list stay lazy.
    #[inline(always)]
    pub(crate) fn force(&self, value: RawValue) -> Result<RawValue> {
        self.force_at(value, &Pos::NONE)
    }

    /// Like [`Self::force`], but an error that has no position gets `pos`.
    #[inline(always)]
    pub(crate) fn force_at(&self, value: RawValue, pos: &Pos) -> Result<RawValue> {
        let Some(thunk) = value.as_thunk() else { return Ok(value) };
        thunk.result().map_or_else(|| self.run_thunk(thunk, pos), Ok)
    }

    /// Runs a thunk that has no result yet, and stores the result in the thunk.
    #[inline(never)]
    fn run_thunk(&self, thunk: Thunk, pos: &Pos) -> Result<RawValue> {
        self.stack.check().map_err(|error| error.at(*pos))?;
        let (saved_state, work) = thunk.start();
        let result = match work {
            ThunkWork::Run(code, env) => code.run(self, env),
            ThunkWork::Apply(function, argument) => self.force_and_call([argument], function),
            ThunkWork::ApplyToNameAndValue(function, name, argument) => {
                self.force_and_call([self.symbols.string(name).into(), argument], function)
            }
            ThunkWork::ApplyToName(function, name) => {
                self.force_and_call([self.symbols.string(name).into()], function)
            }
            ThunkWork::Cycle => Err(infinite_recursion()),
        };
        match result {
            Ok(value) => {
                thunk.finish(value);
                Ok(value)
            }
            Err(error) => {
                thunk.abandon(saved_state);
                Err(error.at(*pos))
            }
        }
    }

    #[inline(never)]
    fn force_and_call<const N: usize>(
        &self,
        arguments: [RawValue; N],
        function: RawValue,
    ) -> Result<RawValue> {
        self.call(self.force(function)?, arguments)
    }

    /// Evaluates a value and everything that it contains, as `deepSeq` does.
    pub(crate) fn force_deeply(&self, value: RawValue) -> Result<RawValue> {
        let value = self.force(value)?;
        self.force_members(value, &mut HashSet::new())?;
        // Keep `value` alive until here. If the collector freed an object in `seen`, a new object
        // could get the same address and be skipped.
        Ok(std::hint::black_box(value))
    }

    fn force_members(&self, value: RawValue, seen: &mut HashSet<RawValue>) -> Result<()> {
        let value = self.force(value)?;
        match value.view() {
            ValueView::Attrs(set) if seen.insert(value) => {
                self.stack.check()?;
                for attr in set.entries() {
                    self.force_members(attr.value, seen).map_err(|error| {
                        error.in_member(ValuePathStep::Name(attr.name), attr.pos)
                    })?;
                }
            }
            ValueView::List(list) if seen.insert(value) => {
                self.stack.check()?;
                for (index, &item) in list.items().iter().enumerate() {
                    self.force_members(item, seen)
                        .map_err(|error| error.in_member(ValuePathStep::Index(index), Pos::NONE))?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Calls a function, which may still be a thunk. A closure that takes exactly `N` plain
    /// parameters is the fast path.
    #[inline(always)]
    pub(crate) fn call<const N: usize>(
        &self,
        function: RawValue,
        arguments: [RawValue; N],
    ) -> Result<RawValue> {
        let Some(closure) = function.as_closure().filter(|closure| closure.lambda().arity == N)
        else {
            return self.call_at(function, &arguments, Pos::NONE);
        };
        let env = closure.env().child(&self.heap, N);
        for (slot, argument) in arguments.into_iter().enumerate() {
            env.set(slot, argument);
        }
        self.run_body(closure.lambda(), env, &closure.lambda().pos)
    }

    /// Runs the body of a function in an environment that already holds its arguments.
    #[inline(always)]
    pub(crate) fn run_body(&self, lambda: &Lambda, env: Env, pos: &Pos) -> Result<RawValue> {
        let result = self.stack.check().and_then(|()| lambda.body.run(self, env));
        result.map_err(|error| error.in_call(*pos, lambda.name))
    }

    /// Calls any callable value with any number of arguments. Too few arguments give a partial
    /// application, and surplus arguments are passed to the result.
    pub(crate) fn call_at(
        &self,
        mut function: RawValue,
        mut arguments: &[RawValue],
        pos: Pos,
    ) -> Result<RawValue> {
        function = self.force_at(function, &pos)?;
        while !arguments.is_empty() {
            // The arguments that a partial application has already received.
            let mut earlier: &[RawValue] = &[];
            if let ValueView::PartialCall(partial) = function.view() {
                function = partial.function();
                earlier = partial.arguments();
            }
            let arity = match function.view() {
                ValueView::Closure(closure) => closure.lambda().arity.max(1),
                ValueView::Builtin(builtin) => builtin.arity,
                _ => 1,
            };
            let Some((current, remaining)) = arguments.split_at_checked(arity - earlier.len())
            else {
                return Ok(RawValue::partial(&self.heap, function, earlier, arguments));
            };
            function = match function.view() {
                ValueView::Closure(closure) => self.call_closure(closure, earlier, current, pos)?,
                ValueView::Builtin(builtin) => self.call_builtin(builtin, earlier, current, pos)?,
                _ => self.call_functor(function, current[0], pos)?,
            };
            arguments = remaining;
        }
        Ok(function)
    }

    /// Calls a closure with all its arguments: the `earlier` ones of a partial application,
    /// followed by the `current` ones.
    #[inline(always)]
    fn call_closure(
        &self,
        closure: Closure,
        earlier: &[RawValue],
        current: &[RawValue],
        pos: Pos,
    ) -> Result<RawValue> {
        let lambda = closure.lambda();
        let pos = if pos == Pos::NONE { lambda.pos } else { pos };
        if let Some(pattern) = lambda.pattern {
            let argument =
                self.force(current[0]).map_err(|error| error.in_call(pos, lambda.name))?;
            return self.call_with_pattern(closure, pattern, argument, pos);
        }
        let env = closure.env().child(&self.heap, lambda.arity);
        for (slot, &argument) in earlier.iter().chain(current).enumerate() {
            env.set(slot, argument);
        }
        self.run_body(lambda, env, &pos)
    }

    /// Like [`Self::call_closure`], for a builtin. It forces the strict arguments first.
    #[inline(always)]
    fn call_builtin(
        &self,
        builtin: &'static NixBuiltin,
        earlier: &[RawValue],
        current: &[RawValue],
        pos: Pos,
    ) -> Result<RawValue> {
        self.stack.check().map_err(|error| error.at(pos))?;
        let mut values = [RawValue::NULL; MAX_ARITY];
        for (index, &argument) in earlier.iter().chain(current).enumerate() {
            values[index] =
                if builtin.is_strict(index) { self.force_at(argument, &pos)? } else { argument };
        }
        self.run_builtin(builtin, &values[..builtin.arity], &pos)
    }

    /// Calls a set through its `__functor`. Any other value is a type error.
    #[inline(never)]
    fn call_functor(&self, set: RawValue, argument: RawValue, pos: Pos) -> Result<RawValue> {
        let functor = set.as_attrs().and_then(|set| set.get(Symbol::FUNCTOR));
        let functor = functor.ok_or_else(|| self.type_error("a function", set).at(pos))?;
        self.stack.check().map_err(|error| error.at(pos))?;
        self.call_at(functor, &[set, argument], pos)
    }

    /// Runs a builtin. The caller has already evaluated its strict arguments.
    #[inline(always)]
    pub(crate) fn run_builtin(
        &self,
        builtin: &'static NixBuiltin,
        arguments: &[RawValue],
        pos: &Pos,
    ) -> Result<RawValue> {
        let result = match builtin.body {
            BuiltinBody::Function(function) => function(self, arguments),
            BuiltinBody::Extension(index) => crate::api::run_extension(self, index, arguments),
        };
        // Builtins rely on the garbage collector seeing their arguments until they return. This use
        // stops the optimiser from discarding the arguments earlier.
        std::hint::black_box(arguments.as_ptr());
        result.map_err(|error| add_builtin_frame(error, builtin, *pos))
    }

    /// Calls a function that has a set pattern. The argument must already be evaluated.
    pub(crate) fn call_with_pattern(
        &self,
        closure: Closure,
        pattern: &Pattern,
        argument: RawValue,
        pos: Pos,
    ) -> Result<RawValue> {
        let lambda = closure.lambda();
        let Some(set) = argument.as_attrs() else {
            let expected = format!("a set as the argument of {}", self.describe_function(lambda));
            return Err(self.type_error(&expected, argument).at(pos));
        };
        let slots = pattern.formals.len() + usize::from(pattern.whole.is_some());
        let env = closure.env().child(&self.heap, slots);
        if pattern.whole.is_some() {
            env.set(pattern.formals.len(), argument);
        }
        // The formals and the attributes are both sorted by symbol, so one pass matches them.
        let mut rest = set.entries();
        let mut used = 0;
        for (slot, formal) in pattern.formals.iter().enumerate() {
            if rest.first().is_some_and(|attr| attr.name < formal.name) {
                rest = &rest[rest.partition_point(|attr| attr.name < formal.name)..];
            }
            match (rest, &formal.default) {
                ([attr, others @ ..], _) if attr.name == formal.name => {
                    env.set(slot, attr.value);
                    rest = others;
                    used += 1;
                }
                (_, Some(default)) => env.set(slot, default.delay(self, env)),
                (_, None) => return Err(self.missing_argument(lambda, formal, set).at(pos)),
            }
        }
        if !pattern.ellipsis && used < set.len() {
            return Err(self.unexpected_argument(lambda, pattern, set, pos));
        }
        self.run_body(lambda, env, &pos)
    }

    fn describe_function(&self, lambda: &Lambda) -> String {
        match lambda.name {
            Symbol::EMPTY => "the function".into(),
            name => format!("the function '{}'", self.symbol_text(name)),
        }
    }

    #[cold]
    fn missing_argument(&self, lambda: &Lambda, formal: &Formal, set: Attrs) -> Error {
        let name = self.symbol_text(formal.name);
        let given = set
            .entries()
            .iter()
            .filter(|attr| lambda.pattern.is_some_and(|pattern| !pattern.has(attr.name)));
        let similar = similar_names(name, given.map(|attr| self.symbol_text(attr.name)));
        let hint = similar.map(|names| format!("is it misspelled as {names}?"));
        let message =
            format!("{} was called without its argument '{name}'", self.describe_function(lambda));
        let mut error =
            Error::new(message).hint(hint).with_note(formal.pos, "the argument is declared".into());
        // `with_note` has set the error's position to the declaration. Clear it, so that the caller
        // can set it to the position of the call.
        error.details.pos = Pos::NONE;
        error
    }

    #[cold]
    fn unexpected_argument(
        &self,
        lambda: &Lambda,
        pattern: &Pattern,
        set: Attrs,
        pos: Pos,
    ) -> Error {
        let extra = set
            .entries()
            .iter()
            .find(|attr| !pattern.has(attr.name))
            .expect("an attribute matched no formal");
        let name = self.symbol_text(extra.name);
        let hint =
            did_you_mean(name, pattern.formals.iter().map(|formal| self.symbol_text(formal.name)));
        let message = format!(
            "{} was called with the unexpected argument '{name}'",
            self.describe_function(lambda)
        );
        Error::new(message).hint(hint).at(extra.pos).in_call(pos, lambda.name)
    }
}

#[cold]
#[inline(never)]
fn infinite_recursion() -> Error {
    Error::new("infinite recursion: this value is needed to compute itself")
}

#[cold]
#[inline(never)]
fn add_builtin_frame(error: Error, builtin: &NixBuiltin, pos: Pos) -> Error {
    error.with_frame(pos, FrameKind::Builtin(builtin.name))
}
