//! From values to derivations, and from a failed derivation back to where it is written.

use std::path::Path;

use store_builder::{Activity, Options, Report};
use store_core::{Error, StorePath};
use store_eval::{Evaluator, Kind, Value};

use crate::expression::{Evaluation, is_spec};
use crate::failure::{Failure, Result};
use crate::session::Session;
use crate::{library, script, ui, variants};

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

    /// What a function of `pkgs` makes of a spec, unless that is a derivation already.
    pub(crate) fn call_helper(&self, helper: &str, spec: Value) -> Result<Value> {
        if self.nix.is_derivation(spec)? {
            return Ok(spec);
        }
        let library = self.nix.eval_file(Path::new(library::FOLDER))?;
        let pkgs = self.nix.call(library, &[self.nix.set(&[])])?;
        Ok(self.nix.call(self.nix.required_attr(pkgs, helper)?, &[spec])?)
    }

    pub(crate) fn realise(&self, targets: &[StorePath]) -> Result<Report> {
        let session = &self.host.session;
        variants::check(&[(self, targets.to_vec())])?;
        self.host.flush()?;
        Ok(session.builder()?.realise(targets, session.options))
    }

    /// Fails if anything in `report` did.
    pub(crate) fn check(&self, report: &Report) -> Result {
        let errors = report.failures.iter().map(|failure| self.error(failure));
        let errors: Vec<_> = errors.collect();
        if errors.is_empty() { Ok(()) } else { Err(Failure(errors)) }
    }

    /// With where the derivation is written, or else the line at which its script has failed.
    pub(crate) fn error(&self, failure: &store_builder::Failure) -> Error {
        let place = match is_test(failure) {
            true => {
                let store = self.host.session.store().ok();
                let own = store.and_then(|store| script::report(store, failure)?.failure);
                own.and_then(|own| {
                    let case = own.case.iter().map(|case| format!("case {case}"));
                    case.chain(script::line(&own, []))
                        .reduce(|case, line| format!("{case}, {line}"))
                })
            }
            false => self.written_at(&failure.derivation),
        };
        place.into_iter().fold(explain(failure), Error::during)
    }

    pub(crate) fn derivation(&self, value: Value) -> Result<StorePath> {
        let path = self.nix.as_str(self.nix.required_attr(value, "drvPath")?)?;
        Ok(path.parse().map_err(|cause| Error::input(format!("drvPath is '{path}': {cause}")))?)
    }

    /// The first line of the user's own that gave the derivation an attribute.
    fn written_at(&self, derivation: &StorePath) -> Option<String> {
        let locations = self.nix.derivation_locations(derivation).into_values();
        let first = locations.filter(|location| !location.in_library).min_by_key(|l| l.line)?;
        Some(format!("{}:{}", first.file, first.line))
    }
}

/// Builds what an expression imports or reads.
pub(crate) fn for_evaluation(
    session: &Session,
    outputs: &[(StorePath, String)],
) -> store_core::Result<Vec<StorePath>> {
    let targets: Vec<_> = outputs.iter().map(|(derivation, _)| derivation.clone()).collect();
    let Options { jobs, remote_jobs, keep_going, explain: explains, limits, .. } = session.options;
    let options =
        Options { jobs, remote_jobs, keep_going, explain: explains, limits, ..Options::default() };
    let report = session.builder()?.realise(&targets, options);
    if let Some(failure) = report.failures.first() {
        return Err(explain(failure));
    }
    let paths = outputs.iter().map(|(derivation, output)| {
        let path = report.realised[derivation].outputs.get(output).cloned();
        path.ok_or_else(|| Error::input(format!("{derivation} has no output '{output}'")))
    });
    paths.collect()
}

pub(crate) fn explain(failure: &store_builder::Failure) -> Error {
    let name = failure.derivation.name().trim_end_matches(".drv");
    let what = failure.task.as_ref().map(|task| format!("{} failed", ui::describe(task)));
    failure.error.clone().during(what.unwrap_or_else(|| format!("cannot build {name}")))
}

pub(crate) fn is_test(failure: &store_builder::Failure) -> bool {
    failure.task.as_ref().is_some_and(|task| task.activity == Activity::Test)
}

fn is_true(nix: &Evaluator, value: Value, name: &str) -> Result<bool> {
    let attribute = if nix.kind(value)? == Kind::Set { nix.attr(value, name)? } else { None };
    Ok(attribute.map_or(Ok(false), |attribute| nix.as_bool(attribute))?)
}
