//! The built-in function with which the Nix library reads a Cargo, npm, Go or Python project.

use std::rc::Rc;

use serde_json::json;
use store_core::Error;
use store_eval::{Evaluator, NixValue};
use store_packages::ProjectRequest;

use super::to_eval_error;
use crate::host::StoreHost;

pub(super) fn register(evaluator: &mut Evaluator, host: &Rc<StoreHost>) {
    let host = host.clone();
    evaluator.register("__project", 1, move |evaluator, arguments| {
        project(evaluator, &host, arguments[0])
    });
}

/// `__project { where, ecosystem, source, origin, root }` returns a `ProjectDescription` as JSON. `where` starts
/// error messages, and the other attributes are the fields of a [`ProjectRequest`].
fn project(
    evaluator: &Evaluator,
    host: &StoreHost,
    arguments: NixValue,
) -> store_eval::Result<NixValue> {
    let text = |name| evaluator.as_str(evaluator.required_attr(arguments, name)?);
    let directory = |name| {
        let path = evaluator.as_path(evaluator.required_attr(arguments, name)?)?;
        host.real_path(&path).map_err(to_eval_error)
    };
    let request = ProjectRequest {
        ecosystem: serde_json::from_value(json!(text("ecosystem")?))
            .map_err(|cause| to_eval_error(Error::input(cause)))?,
        source: directory("source")?,
        origin: directory("origin")?,
        root: text("root")?.into(),
    };
    let location = text("where")?;
    let description = host.services.debian().and_then(|sources| sources.describe_project(&request));
    let description = description.map_err(|error| to_eval_error(error.during(location)))?;
    Ok(evaluator.string(json!(description).to_string()))
}
