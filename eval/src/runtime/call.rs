//! Forcing thunks and calling functions.

use hashbrown::HashSet;

use super::Machine;
use crate::error::{Activity, Error, Result, Step};
use crate::source::Pos;
use crate::suggest::did_you_mean;
use crate::symbol::Sym;
use crate::value::{
    Attrs, Builtin, Closure, Env, Formal, Lambda, Native, Pattern, Thunk, Val, View, Work,
};

/// The most arguments that a builtin or an extension takes.
pub(crate) const MAX_ARITY: usize = 4;

impl Machine {
    /// Evaluates a value as far as its outermost constructor.
    #[inline(always)]
    pub(crate) fn force(&self, value: Val) -> Result<Val> {
        self.force_at(value, &Pos::NONE)
    }

    /// Like [`Self::force`]. An error without a position gets this one.
    #[inline(always)]
    pub(crate) fn force_at(&self, value: Val, pos: &Pos) -> Result<Val> {
        let Some(thunk) = value.as_thunk() else { return Ok(value) };
        thunk.result().map_or_else(|| self.run_thunk(thunk, pos), Ok)
    }

    #[inline(never)]
    fn run_thunk(&self, thunk: Thunk, pos: &Pos) -> Result<Val> {
        self.stack.check().map_err(|error| error.at(*pos))?;
        let (started, work) = thunk.start();
        let result = match work {
            Work::Run(code, env) => code.run(self, env),
            Work::Apply(function, argument) => self.call_delayed([argument], function),
            Work::ApplyNamed(function, name, argument) => {
                self.call_delayed([self.symbols.string(name).into(), argument], function)
            }
            Work::ApplyToName(function, name) => {
                self.call_delayed([self.symbols.string(name).into()], function)
            }
            Work::Cycle => Err(cycle()),
        };
        match result {
            Ok(value) => {
                thunk.finish(value);
                Ok(value)
            }
            Err(error) => {
                thunk.abandon(started);
                Err(error.at(*pos))
            }
        }
    }

    #[inline(never)]
    fn call_delayed<const N: usize>(&self, arguments: [Val; N], function: Val) -> Result<Val> {
        self.call(self.force(function)?, arguments)
    }

    /// Evaluates everything that a value contains.
    pub(crate) fn force_deeply(&self, value: Val) -> Result<Val> {
        let value = self.force(value)?;
        self.force_parts(value, &mut HashSet::new())?;
        // The addresses that were seen must not be reused meanwhile.
        Ok(std::hint::black_box(value))
    }

    fn force_parts(&self, value: Val, seen: &mut HashSet<Val>) -> Result<()> {
        let value = self.force(value)?;
        match value.view() {
            View::Attrs(set) if seen.insert(value) => {
                self.stack.check()?;
                for attr in set.entries() {
                    self.force_parts(attr.value, seen)
                        .map_err(|error| error.below(Step::Name(attr.name), attr.pos))?;
                }
            }
            View::List(list) if seen.insert(value) => {
                self.stack.check()?;
                for (index, &item) in list.items().iter().enumerate() {
                    self.force_parts(item, seen)
                        .map_err(|error| error.below(Step::Index(index), Pos::NONE))?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Calls a function, which may still be a thunk.
    #[inline(always)]
    pub(crate) fn call<const N: usize>(&self, function: Val, arguments: [Val; N]) -> Result<Val> {
        let Some(closure) = function.as_closure().filter(|closure| closure.lambda().arity == N)
        else {
            return self.call_at(function, &arguments, Pos::NONE);
        };
        let env = closure.env().child(&self.heap, N);
        for (slot, argument) in arguments.into_iter().enumerate() {
            env.set(slot, argument);
        }
        self.enter(closure.lambda(), env, &closure.lambda().pos)
    }

    /// Runs the body of a function in an environment that holds its arguments.
    #[inline(always)]
    pub(crate) fn enter(&self, lambda: &Lambda, env: Env, pos: &Pos) -> Result<Val> {
        let result = self.stack.check().and_then(|()| lambda.body.run(self, env));
        result.map_err(|error| error.in_call(*pos, lambda.name))
    }

    /// Calls any function with any number of arguments.
    pub(crate) fn call_at(
        &self,
        mut function: Val,
        mut arguments: &[Val],
        pos: Pos,
    ) -> Result<Val> {
        function = self.force_at(function, &pos)?;
        while !arguments.is_empty() {
            let mut earlier: &[Val] = &[];
            if let View::Partial(partial) = function.view() {
                (function, earlier) = (partial.function(), partial.arguments());
            }
            let arity = match function.view() {
                View::Closure(closure) => closure.lambda().arity.max(1),
                View::Builtin(builtin) => builtin.arity,
                _ => 1,
            };
            let Some((now, later)) = arguments.split_at_checked(arity - earlier.len()) else {
                return Ok(Val::partial(&self.heap, function, earlier, arguments));
            };
            function = match function.view() {
                View::Closure(closure) => self.call_closure(closure, earlier, now, pos)?,
                View::Builtin(builtin) => self.call_builtin(builtin, earlier, now, pos)?,
                _ => self.call_functor(function, now[0], pos)?,
            };
            arguments = later;
        }
        Ok(function)
    }

    #[inline(always)]
    fn call_closure(
        &self,
        closure: Closure,
        earlier: &[Val],
        now: &[Val],
        pos: Pos,
    ) -> Result<Val> {
        let lambda = closure.lambda();
        let pos = if pos == Pos::NONE { lambda.pos } else { pos };
        if let Some(pattern) = lambda.pattern {
            let argument = self.force(now[0]).map_err(|error| error.in_call(pos, lambda.name))?;
            return self.call_with_pattern(closure, pattern, argument, pos);
        }
        let env = closure.env().child(&self.heap, lambda.arity);
        for (slot, &argument) in earlier.iter().chain(now).enumerate() {
            env.set(slot, argument);
        }
        self.enter(lambda, env, &pos)
    }

    #[inline(always)]
    fn call_builtin(
        &self,
        builtin: &'static Builtin,
        earlier: &[Val],
        now: &[Val],
        pos: Pos,
    ) -> Result<Val> {
        self.stack.check().map_err(|error| error.at(pos))?;
        let mut values = [Val::NULL; MAX_ARITY];
        for (index, &argument) in earlier.iter().chain(now).enumerate() {
            values[index] = match builtin.strict >> index & 1 {
                0 => argument,
                _ => self.force_at(argument, &pos)?,
            };
        }
        self.run_builtin(builtin, &values[..builtin.arity], &pos)
    }

    #[inline(never)]
    fn call_functor(&self, set: Val, argument: Val, pos: Pos) -> Result<Val> {
        let functor = set.as_attrs().and_then(|set| set.get(Sym::FUNCTOR));
        let functor = functor.ok_or_else(|| self.mismatch("a function", set).at(pos))?;
        self.stack.check().map_err(|error| error.at(pos))?;
        self.call_at(functor, &[set, argument], pos)
    }

    /// Runs a builtin whose strict arguments are evaluated.
    #[inline(always)]
    pub(crate) fn run_builtin(
        &self,
        builtin: &'static Builtin,
        arguments: &[Val],
        pos: &Pos,
    ) -> Result<Val> {
        let result = match builtin.native {
            Native::Function(function) => function(self, arguments),
            Native::Extension(index) => crate::api::run_extension(self, index, arguments),
        };
        // Builtins count on their arguments staying visible to the collector until they return.
        std::hint::black_box(arguments.as_ptr());
        result.map_err(|error| in_builtin(error, builtin, *pos))
    }

    /// Calls a function that takes a set with an evaluated argument.
    pub(crate) fn call_with_pattern(
        &self,
        closure: Closure,
        pattern: &Pattern,
        argument: Val,
        pos: Pos,
    ) -> Result<Val> {
        let lambda = closure.lambda();
        let Some(set) = argument.as_attrs() else {
            return Err(self
                .mismatch(&format!("a set as the argument of {}", self.title(lambda)), argument)
                .at(pos));
        };
        let env = closure
            .env()
            .child(&self.heap, pattern.formals.len() + usize::from(pattern.whole.is_some()));
        if pattern.whole.is_some() {
            env.set(pattern.formals.len(), argument);
        }
        let (mut rest, mut used) = (set.entries(), 0);
        for (slot, formal) in pattern.formals.iter().enumerate() {
            if rest.first().is_some_and(|attr| attr.name < formal.name) {
                rest = &rest[rest.partition_point(|attr| attr.name < formal.name)..];
            }
            match (rest, &formal.default) {
                ([attr, others @ ..], _) if attr.name == formal.name => {
                    env.set(slot, attr.value);
                    (rest, used) = (others, used + 1);
                }
                (_, Some(default)) => env.set(slot, default.delay(self, env)),
                (_, None) => return Err(self.missing_argument(lambda, formal, set).at(pos)),
            }
        }
        if !pattern.ellipsis && used < set.len() {
            return Err(self.unexpected_argument(lambda, pattern, set, pos));
        }
        self.enter(lambda, env, &pos)
    }

    fn title(&self, lambda: &Lambda) -> String {
        match lambda.name {
            Sym::EMPTY => "the function".into(),
            name => format!("the function '{}'", self.name(name)),
        }
    }

    #[cold]
    fn missing_argument(&self, lambda: &Lambda, formal: &Formal, set: Attrs) -> Error {
        let name = self.name(formal.name);
        let given = set
            .entries()
            .iter()
            .filter(|attr| lambda.pattern.is_some_and(|pattern| !pattern.has(attr.name)));
        let typo = did_you_mean(name, given.map(|attr| self.name(attr.name)));
        let hint = typo.map(|typo| typo.replace("did you mean", "is it misspelled as"));
        let message = format!("{} was called without its argument '{name}'", self.title(lambda));
        let mut error =
            Error::new(message).hint(hint).note(formal.pos, "the argument is declared".into());
        error.0.pos = Pos::NONE;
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
        let extra =
            set.entries().iter().find(|attr| !pattern.has(attr.name)).expect("one was not used");
        let name = self.name(extra.name);
        let hint = did_you_mean(name, pattern.formals.iter().map(|formal| self.name(formal.name)));
        let message =
            format!("{} was called with the unexpected argument '{name}'", self.title(lambda));
        Error::new(message).hint(hint).at(extra.pos).in_call(pos, lambda.name)
    }
}

#[cold]
#[inline(never)]
fn cycle() -> Error {
    Error::new("infinite recursion: this value is needed to compute itself")
}

#[cold]
#[inline(never)]
fn in_builtin(error: Error, builtin: &Builtin, pos: Pos) -> Error {
    error.during(pos, Activity::Builtin(builtin.name))
}
