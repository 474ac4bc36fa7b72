//! `store converge`

use std::path::Path;
use std::rc::Rc;

use serde_json::json;
use store_converge::Report;
use store_core::{CancellationToken, Context, Error};
use store_eval::Value;

use crate::expression::{Evaluation, Expression, Mode};
use crate::failure::{Failure, Result};
use crate::interrupt::Grace;
use crate::link::{self, LinkFlags};
use crate::machines::MachineFlags;
use crate::session::Session;
use crate::settings::Settings;
use crate::unfinished::Placeholder;
use crate::{realise, ui};

#[derive(clap::Args)]
#[command(mut_arg("text", |text| text.value_name("SPEC").help(
    "A Puppet manifest (.pp), an Ansible playbook (.yml), or a spec [default: ./default.nix]"
)))]
#[command(mut_arg("rerun", |rerun| rerun.help("Ignore a remembered pass")))]
pub(crate) struct Arguments {
    #[command(flatten)]
    expression: Expression,
    /// Print the cases and draw the graph, and run no action
    #[arg(long)]
    plan: bool,
    /// Check each pair of actions in the smallest state that has it, which takes many more cases
    #[arg(long)]
    pairwise: bool,
    #[command(flatten)]
    machines: MachineFlags,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    link: LinkFlags,
    /// Show each step, and all that builds print
    #[arg(short = 'L', long)]
    print_build_logs: bool,
}

pub(crate) fn run(arguments: &Arguments, settings: Settings) -> Result {
    let (expression, link) = (&arguments.expression, arguments.link.path());
    link.map(link::remove_report).transpose()?;
    ui::show_logs(arguments.print_build_logs);
    let mut session = Session::new(settings, &expression.folder()?);
    arguments.machines.configure(&mut session);

    let (evaluation, spec) = evaluate(expression, Rc::new(session))?;
    let nix = &evaluation.nix;
    if !nix.is_derivation(spec)? && evaluation.is_spec(spec)? {
        let problem = Error::input("the expression is a test, not a configuration script");
        return Err(problem.hint("run it with `store vm`").into());
    }
    let Some(with_flags) = nix.attr(evaluation.call_helper("runConverge", spec)?, "withFlags")?
    else {
        return Err(Error::input(
            "the expression is a package or a test, not a configuration script",
        )
        .into());
    };
    let here = || Expression::of(".").name().filter(|_| !expression.is_given());
    let name = expression.name().or_else(here).unwrap_or("converge".into());
    if let Some(link) = link {
        let (store, test_names) = (evaluation.host.session.store()?.clone(), vec![name.clone()]);
        Placeholder { store, link: link.to_owned(), test_names }.register();
    }
    let flags = nix.set(&[
        ("name", nix.string(name)),
        ("planOnly", nix.bool(arguments.plan)),
        ("pairwise", nix.bool(arguments.pairwise)),
    ]);
    let derivation = evaluation.derivation(nix.call(with_flags, &[flags])?)?;
    let cancelled = CancellationToken::new();
    let _grace = Grace::cancelling(cancelled.clone());
    let outcome = evaluation.realise_until(std::slice::from_ref(&derivation), &cancelled)?;
    let passed = outcome.realised.get(&derivation);
    let failed =
        outcome.failures.iter().find(|it| it.derivation == derivation && realise::is_test(it));
    let result = match (passed, failed) {
        (Some(passed), _) => &passed.outputs["out"],
        (_, Some(store_builder::Failure { outputs: Some(outputs), .. })) => &outputs["out"],
        (_, Some(failed)) => {
            crate::unfinished::link_placeholder(&failed.error.message);
            return Err(Failure::from(failed.error.clone()).said());
        }
        _ => return evaluation.check(&outcome),
    };

    let store = evaluation.host.session.store()?;
    link.map(|link| store.link(link, result)).transpose()?;
    let (real, remembered) = (store.real_path(result), passed.is_some_and(|it| it.remembered));
    let report = Report::read(&real)?;
    let failure = failed.map(|failed| {
        let error = Error::failure(report.error.as_deref().unwrap_or(""));
        Failure::from(error.with_category(failed.error.category))
    });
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
            "{details}{name}: {verdict}{how}{}; see {}",
            report.flakiness.suffix(),
            file.display()
        )))?;
    }
    // After an interrupt, the process ends as soon as `_grace` is dropped.
    failure.map_or(Ok(()), |failure| Err(failure.said()))
}

/// A manifest or a playbook stands for the spec that names it.
fn evaluate(expression: &Expression, session: Rc<Session>) -> Result<(Evaluation, Value)> {
    let extension =
        expression.as_path().and_then(Path::extension).map(|it| it.to_ascii_lowercase());
    let option = match extension.as_ref().and_then(|it| it.to_str()) {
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
    let file =
        file.canonicalize().path_context("read", file).map_err(|it| Error::input(it.message))?;
    let evaluation = expression.start(session, Mode::default())?;
    let nix = &evaluation.nix;
    let spec = nix.set(&[(tool, nix.set(&[(option, nix.path(&file))]))]);
    Ok((evaluation, spec))
}
