//! `store converge`

use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde_json::json;
use store_core::{Context, Error, Store, files};
use store_eval::Value;
use store_tools::converge::Report;

use super::vm::Accel;
use crate::backend::BackendFlag;
use crate::expression::{Evaluation, Expression, Mode};
use crate::failure::{Failure, Result};
use crate::session::Session;
use crate::settings::Settings;
use crate::{realise, ui};

#[derive(clap::Args)]
#[command(mut_arg("text", |text| text.value_name("SPEC").help(
    "A Puppet manifest (.pp), an Ansible playbook (.yml), or a spec [default: ./default.nix]"
)))]
pub(crate) struct Arguments {
    #[command(flatten)]
    expression: Expression,
    /// Print the cases and draw the graph, and run no action
    #[arg(long)]
    plan: bool,
    /// Check each pair of actions in the smallest state that has it, which takes many more cases
    #[arg(long)]
    pairwise: bool,
    /// Ignore a remembered pass
    #[arg(long)]
    rerun: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// The link to the result
    #[arg(short, long, value_name = "LINK", default_value = "result")]
    out_link: PathBuf,
    /// Make no link
    #[arg(long, conflicts_with = "out_link")]
    no_link: bool,
    /// Show each step, and all that builds print
    #[arg(short = 'L', long)]
    print_build_logs: bool,
    #[command(flatten)]
    backend: BackendFlag,
    /// How to run a guest; `auto` takes KVM where a trial shows that it works
    #[arg(long, value_enum, default_value_t)]
    accel: Accel,
}

pub(crate) fn run(arguments: &Arguments, settings: Settings) -> Result {
    let Arguments { expression, out_link, .. } = arguments;
    let link = (!arguments.no_link).then_some(&**out_link);
    // However this run ends, an earlier run's report must not pass for its own.
    link.map(Store::check_link).transpose()?;
    link.filter(|it| it.join("junit.xml").exists()).map(files::remove).transpose()?;
    ui::show_logs(arguments.print_build_logs);
    let mut session = Session::new(settings, &expression.folder()?);
    (session.tests.rerun, session.tests.accelerator) =
        (arguments.rerun, arguments.accel.accelerator());
    session.backend = arguments.backend.backend;

    let (evaluation, spec) = evaluate(expression, Rc::new(session))?;
    let nix = &evaluation.nix;
    let Some(with_flags) = nix.attr(evaluation.call_helper("runConverge", spec)?, "withFlags")?
    else {
        return Err(Error::input(
            "the expression is a package or a test, not a configuration script",
        )
        .into());
    };
    let here = || Expression::of(".").name().filter(|_| !expression.is_given());
    let name = expression.name().or_else(here).unwrap_or("converge".into());
    let flags = nix.set(&[
        ("name", nix.string(name)),
        ("planOnly", nix.bool(arguments.plan)),
        ("pairwise", nix.bool(arguments.pairwise)),
    ]);
    let derivation = evaluation.derivation(nix.call(with_flags, &[flags])?)?;
    let outcome = evaluation.realise(std::slice::from_ref(&derivation))?;
    let passed = outcome.realised.get(&derivation);
    let failed =
        outcome.failures.iter().find(|it| it.derivation == derivation && realise::is_test(it));
    let result = match (passed, failed) {
        (Some(passed), _) => &passed.outputs["out"],
        (_, Some(failed)) => &failed.outputs.as_ref().ok_or_else(|| failed.error.clone())?["out"],
        _ => return evaluation.check(&outcome),
    };

    let store = evaluation.host.session.store()?;
    link.map(|link| store.link(link, result)).transpose()?;
    let (real, remembered) = (store.real_path(result), passed.is_some_and(|it| it.remembered));
    let report = Report::read(&real)?;
    let failure =
        (!report.passed).then(|| Failure::from(Error::work(report.error.as_deref().unwrap_or(""))));
    if arguments.json {
        let mut json = json!(report);
        (json["result"], json["remembered"]) = (real.to_string_lossy().into(), remembered.into());
        ui::print(json.to_string())?;
    } else {
        let how = match (arguments.plan, remembered) {
            (true, _) => String::new(),
            (_, true) => " (remembered)".into(),
            _ => format!(" ({:.1} s)", report.seconds),
        };
        let file =
            link.unwrap_or(&real).join(if arguments.plan { "graph.svg" } else { "index.html" });
        let (details, name, verdict) = (report.details(), &report.name, report.verdict());
        ui::print(ui::harmless(&format!(
            "{details}{name}: {verdict}{how}; see {}",
            file.display()
        )))?;
    }
    failure.map_or(Ok(()), Err)
}

/// A manifest or a playbook stands for the spec that names it.
fn evaluate(expression: &Expression, session: Rc<Session>) -> Result<(Evaluation, Value)> {
    let option = match expression.as_path().and_then(Path::extension).and_then(|it| it.to_str()) {
        Some("pp") => Some(("puppet", "manifest")),
        Some("yml" | "yaml") => Some(("ansible", "playbook")),
        _ => None,
    };
    let Some(((tool, option), file)) = option.zip(expression.as_path()) else {
        let evaluation = expression.evaluate_in(session, Mode::default())?;
        let [spec] = evaluation.values[..] else {
            return Err(Error::input("converge takes one spec at a time").into());
        };
        return Ok((evaluation, spec));
    };
    let file = file.canonicalize().at("read", file).map_err(|it| Error::input(it.message))?;
    let evaluation = expression.start(session, Mode::default())?;
    let nix = &evaluation.nix;
    let spec = nix.set(&[(tool, nix.set(&[(option, nix.path(&file))]))]);
    Ok((evaluation, spec))
}
