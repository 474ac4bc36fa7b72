//! Finds the tests in an expression.

use store_core::{Error, StorePath};
use store_eval::{Kind, Value};

use crate::expression::{Evaluation, Expression};
use crate::failure::Result;
use crate::primitives;
use crate::script::{self, Source};

/// The name of a test that has given itself none.
const UNNAMED: &str = "test";

pub(super) struct Test {
    /// Its own, or else that of its attribute or its file.
    pub name: String,
    pub derivation: StorePath,
    pub is_prompt: bool,
    script: Option<Source>,
    pub cases: Vec<String>,
    /// Where their steps may be written.
    steps: Vec<Source>,
}

impl Test {
    /// Where the line of a failure is written, such as "default.nix:12".
    pub(super) fn place(&self, failure: &store_driver::Failure) -> Option<String> {
        let steps = self.steps.iter().filter(|_| failure.case.is_some());
        script::line(failure, steps.chain(&self.script))
    }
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
        // What is not plainly several is taken for specs all the same, whose mistakes are then named.
        let members = match evaluation.specs_in(name, *value)? {
            Some(members) => members,
            None => {
                let items = evaluation.nix.as_list(*value).ok().filter(|items| !items.is_empty());
                items.unwrap_or(vec![*value]).into_iter().map(|it| (name.to_owned(), it)).collect()
            }
        };
        for (name, spec) in members {
            tests.push(test(evaluation, name, spec, interactive)?);
        }
    }
    evaluation.host.flush()?;
    Ok(tests)
}

fn test(evaluation: &Evaluation, name: String, spec: Value, interactive: bool) -> Result<Test> {
    let nix = &evaluation.nix;
    let test = evaluation.only_test(spec)?;
    let has_script = nix.required_attr(test, "hasScript")?;
    let is_prompt = interactive || !nix.as_bool(has_script)?;
    if !nix.as_bool(has_script)? && nix.attr_names(nix.required_attr(test, "nodes")?)?.is_empty() {
        let problem = Error::input("the spec has neither nodes nor a testScript");
        return Err(problem.hint("`store init` writes one to start from").into());
    }
    let chosen = if is_prompt { nix.required_attr(test, "driverInteractive")? } else { test };
    let derivation = evaluation.derivation(chosen)?;
    let own = nix.as_str(nix.required_attr(test, "testName")?)?;

    let strings = |name| primitives::strings(nix, nix.required_attr(test, name)?);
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
