//! Finds the tests in an expression.

use store_core::{Error, StorePath};
use store_eval::{Kind, Value};

use crate::expression::{Evaluation, Expression};
use crate::failure::Result;
use crate::library;
use crate::script::Source;

/// The name of a test that has given itself none.
const UNNAMED: &str = "test";
/// What a spec itself may set to a file or a function, though it has neither nodes nor a script.
const FUNCTION_OPTIONS: [&str; 2] = ["defaults", "extraPythonPackages"];

pub(super) struct Test {
    /// Its own, or else that of its attribute or its file.
    pub name: String,
    pub derivation: StorePath,
    pub is_prompt: bool,
    pub script: Option<Source>,
    pub cases: Vec<String>,
    /// Where their steps may be written.
    pub steps: Vec<Source>,
}

/// A value is a spec, the result of `pkgs.runTest`, or a list or set of those or of their files.
pub(super) fn find(
    evaluation: &Evaluation,
    expression: &Expression,
    interactive: bool,
) -> Result<Vec<Test>> {
    let file = expression.name().unwrap_or(UNNAMED.into());
    let mut tests = Vec::new();
    for (at, value) in evaluation.values.iter().enumerate() {
        let name = expression.attributes().get(at).map_or(&*file, String::as_str);
        for (name, spec) in members(evaluation, name, *value)? {
            tests.push(test(evaluation, name, spec, interactive)?);
        }
    }
    evaluation.host.flush()?;
    Ok(tests)
}

fn members(evaluation: &Evaluation, name: &str, value: Value) -> Result<Vec<(String, Value)>> {
    let nix = &evaluation.nix;
    let members: Vec<_> = match nix.kind(value)? {
        Kind::List => nix.as_list(value)?.into_iter().map(|it| (name.to_owned(), it)).collect(),
        Kind::Set if !nix.is_derivation(value)? && !evaluation.is_spec(value)? => {
            nix.attrs(value)?
        }
        _ => Vec::new(),
    };
    let is_spec = |(name, member): &(String, Value)| match nix.kind(*member)? {
        Kind::Path | Kind::Function => Ok(!FUNCTION_OPTIONS.contains(&&**name)),
        _ => evaluation.is_spec(*member),
    };
    for member in &members {
        if nix.kind(value)? == Kind::Set && !is_spec(member)? {
            // It is taken for one spec, whose mistake is then named.
            return Ok(vec![(name.to_owned(), value)]);
        }
    }
    Ok(if members.is_empty() { vec![(name.to_owned(), value)] } else { members })
}

fn test(evaluation: &Evaluation, name: String, spec: Value, interactive: bool) -> Result<Test> {
    let nix = &evaluation.nix;
    let test = evaluation.test(spec)?;
    let Some(has_script) = nix.attr(test, "hasScript")? else {
        let problem = Error::input("the expression is a package, not a test");
        return Err(problem.hint("build it with `store build`").into());
    };
    let is_prompt = interactive || !nix.as_bool(has_script)?;
    if !nix.as_bool(has_script)? && nix.attr_names(nix.required_attr(test, "nodes")?)?.is_empty() {
        let problem = Error::input("the spec has neither nodes nor a testScript");
        return Err(problem.hint("`store init` writes one to start from").into());
    }
    let chosen = if is_prompt { nix.required_attr(test, "driverInteractive")? } else { test };
    let derivation = evaluation.derivation(chosen)?;
    let own = nix.as_str(nix.required_attr(test, "testName")?)?;

    let strings = |name| library::strings(nix, nix.required_attr(test, name)?);
    let whole = |path: &str| Source { path: path.into(), shown: path.to_owned(), start: 0 };
    let written = |set, name| -> Result<Option<Source>> {
        let written = nix.attr_location(nix.required_attr(test, set)?, name)?;
        let written = written.filter(|it| !it.in_library);
        Ok(written.and_then(|it| Some(Source { path: it.path?, shown: it.file, start: it.line })))
    };
    let file = nix.required_attr(test, "scriptFile")?;
    let script = match nix.kind(file)? {
        Kind::Null => written("scriptAt", "testScript")?,
        _ => Some(whole(nix.as_str(file)?)),
    };
    let files = strings("caseFiles")?.into_iter().map(whole);
    let steps = written("casesAt", "cases")?.into_iter().chain(files).collect();
    Ok(Test {
        name: if own == UNNAMED { name } else { own.to_owned() },
        derivation,
        is_prompt,
        script,
        cases: strings("caseNames")?.into_iter().map(str::to_owned).collect(),
        steps,
    })
}
