//! `store stubs` writes the Python package `store_driver` with its type stubs, so that an editor or
//! a type checker understands test scripts. A test script is the Python code that controls the
//! machines of a test, and a *spec* is the Nix file that describes a test.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use store_core::files;
use store_eval_host::Expression;

use crate::error::Result;
use crate::flags::expression::ExpressionFlags;
use crate::session::Session;
use crate::settings::GlobalSettings;
use crate::terminal;

#[derive(clap::Args)]
#[command(mut_arg("text", |text| text.value_name("SPEC").help(
    "A test's spec; the stubs declare a variable for each of its machines [default: ./default.nix, if it exists]"
)))]
pub(crate) struct StubsArguments {
    #[command(flatten)]
    expression: ExpressionFlags,
    /// The directory to write the Python package `store_driver` into
    #[arg(short, long, alias = "out", value_name = "DIR", default_value = "typings")]
    output: PathBuf,
}

pub(crate) fn run(arguments: &StubsArguments, settings: GlobalSettings) -> Result {
    let variables = machine_variables(&arguments.expression.to_expression(), settings)?;
    let package = arguments.output.join("store_driver");
    files::create_directory(&package)?;
    for (name, contents) in store_driver::python_client_files() {
        if name.ends_with("__main__.py") {
            continue;
        }
        let mut contents = contents.to_vec();
        if name.ends_with("prelude.pyi") {
            contents.push(b'\n');
            for variable in &variables {
                contents.extend(format!("{variable}: Machine\n").bytes());
            }
        }
        files::write_atomically(&package.join(name), &contents)?;
    }
    Ok(terminal::print_path(&package)?)
}

/// Returns the names of the global variables through which a test script reaches its machines.
fn machine_variables(
    expression: &Expression,
    settings: GlobalSettings,
) -> Result<BTreeSet<String>> {
    let mut variables = BTreeSet::from(["machine".to_owned()]);
    if expression.text.is_some() || Path::new("default.nix").exists() {
        let evaluation = Session::new(settings, &expression.directory()?).evaluate(expression)?;
        for &spec in &evaluation.values {
            let nodes =
                evaluation.evaluator.required_attr(evaluation.require_test(spec)?, "nodes")?;
            let names = evaluation.evaluator.attr_names(nodes)?;
            variables.extend(names.iter().map(|name| name.replace('-', "_")));
        }
    }
    // A Python identifier cannot start with a digit.
    variables.retain(|name| !name.starts_with(|first: char| first.is_ascii_digit()));
    Ok(variables)
}
