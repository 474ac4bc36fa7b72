//! From values to the derivations, specs and tests in them.

use std::path::Path;

use store_core::{Error, StorePath};
use store_eval::{Evaluator, Kind, Value};

use crate::expression::{Evaluation, is_spec};
use crate::failure::{Failure, Result};
use crate::library;

/// What a spec itself may set to a file or a function, though it has neither nodes nor a script.
const FUNCTION_OPTIONS: [&str; 2] = ["defaults", "extraPythonPackages"];

impl Evaluation {
    /// The derivations in a value, found as `nix-build` finds them.
    pub(crate) fn derivations(&self, value: Value) -> Result<Vec<StorePath>> {
        let nix = &self.nix;
        let members = match nix.kind(value)? {
            _ if nix.is_derivation(value)? => return Ok(vec![self.derivation(value)?]),
            Kind::List => {
                let items = nix.as_list(value)?.into_iter().enumerate();
                let found = items.map(|(index, item)| match self.derivations(item)? {
                    found if found.is_empty() => {
                        Err(Error::input(format!("item {index} of the list is not a derivation"))
                            .into())
                    }
                    found => Ok(found),
                });
                return Ok(found.collect::<Result<Vec<_>>>()?.concat());
            }
            Kind::Set => nix.attrs(value)?.into_iter().map(|(_, member)| member).collect(),
            _ => Vec::new(),
        };
        let mut found = Vec::new();
        for member in members {
            if nix.is_derivation(member)? || is_true(nix, member, "recurseForDerivations")? {
                found.extend(self.derivations(member)?);
            }
        }
        Ok(found)
    }

    /// The derivations of all the values, which may be specs.
    pub(crate) fn targets(&self) -> Result<Vec<StorePath>> {
        let mut targets = Vec::new();
        for &value in &self.values {
            match self.is_spec(value)? {
                true => targets.push(self.derivation(self.test(value)?)?),
                false if self.is_configuration(value)? => {
                    targets.push(self.derivation(self.call_helper("runConverge", value)?)?);
                }
                false if let Some(specs) = self.specs_in("", value)? => {
                    for (_, spec) in specs {
                        targets.push(self.derivation(self.test(spec)?)?);
                    }
                }
                false => targets.extend(self.derivations(value)?),
            }
        }
        self.host.flush()?;
        Ok(targets)
    }

    pub(crate) fn is_spec(&self, value: Value) -> Result<bool> {
        is_spec(&self.nix, value)
    }

    /// The members of a list or a set, if they are all specs or their files. Those of a list get `name`.
    pub(crate) fn specs_in(
        &self,
        name: &str,
        value: Value,
    ) -> Result<Option<Vec<(String, Value)>>> {
        let nix = &self.nix;
        let members: Vec<_> = match nix.kind(value)? {
            Kind::List => nix.as_list(value)?.into_iter().map(|it| (name.to_owned(), it)).collect(),
            Kind::Set if !nix.is_derivation(value)? && !self.is_spec(value)? => nix.attrs(value)?,
            _ => Vec::new(),
        };
        for (name, member) in &members {
            let is_spec = match nix.kind(*member)? {
                Kind::Path | Kind::Function => !FUNCTION_OPTIONS.contains(&&**name),
                _ => self.is_spec(*member)?,
            };
            if !is_spec {
                return Ok(None);
            }
        }
        Ok(Some(members).filter(|members| !members.is_empty()))
    }

    /// Whether it is a spec of `store converge`.
    fn is_configuration(&self, value: Value) -> Result<bool> {
        let nix = &self.nix;
        let is_plain =
            |value| Ok::<_, Failure>(nix.kind(value)? == Kind::Set && !nix.is_derivation(value)?);
        if !is_plain(value)? {
            return Ok(false);
        }
        let parts = ["actions", "ansible", "puppet"].into_iter().map(|name| nix.attr(value, name));
        parts
            .collect::<Result<Vec<_>, _>>()?
            .into_iter()
            .flatten()
            .next()
            .map_or(Ok(false), is_plain)
    }

    /// The derivation of a spec, which may be the result of `pkgs.runTest` already.
    pub(crate) fn test(&self, spec: Value) -> Result<Value> {
        self.call_helper("runTest", spec)
    }

    /// The same, but a package or a configuration script is refused.
    pub(crate) fn only_test(&self, spec: Value) -> Result<Value> {
        if !self.is_spec(spec)? && self.is_configuration(spec)? {
            let problem = Error::input("the expression is a configuration script, not a test");
            return Err(problem.hint("run it with `store converge`").into());
        }
        let test = self.test(spec)?;
        if self.nix.attr(test, "hasScript")?.is_none() {
            let problem = Error::input("the expression is a package, not a test");
            return Err(problem.hint("build it with `store build`").into());
        }
        Ok(test)
    }

    /// What a function of `pkgs` makes of a spec, unless that is a derivation already.
    pub(crate) fn call_helper(&self, helper: &str, spec: Value) -> Result<Value> {
        if self.nix.is_derivation(spec)? {
            return Ok(spec);
        }
        let library = self.nix.eval_file(Path::new(library::FOLDER))?;
        let pkgs = self.nix.call(library, &[self.nix.set(&[])])?;
        Ok(self.nix.call(self.nix.required_attr(pkgs, helper)?, &[spec])?)
    }

    pub(crate) fn derivation(&self, value: Value) -> Result<StorePath> {
        let path = self.nix.as_str(self.nix.required_attr(value, "drvPath")?)?;
        Ok(path.parse().map_err(|cause| Error::input(format!("drvPath is '{path}': {cause}")))?)
    }
}

fn is_true(nix: &Evaluator, value: Value, name: &str) -> Result<bool> {
    let attribute = if nix.kind(value)? == Kind::Set { nix.attr(value, name)? } else { None };
    Ok(attribute.map_or(Ok(false), |attribute| nix.as_bool(attribute))?)
}
