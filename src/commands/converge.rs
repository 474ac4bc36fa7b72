//! `store converge` checks that a configuration script, such as a Puppet manifest or an Ansible
//! playbook, is idempotent and converges. It converges if no part of it undoes another part, in any
//! order that it allows. The check is a derivation, which the crate `store-converge` runs.
//!
//! A *converge spec* is a Nix attribute set that names the script and describes the machine to run
//! it on.

use std::path::Path;
use std::rc::Rc;
use std::slice;

use serde_json::json;
use store_converge::ConvergeReport;
use store_core::{CancellationToken, Context, Error, ErrorCategory, GcRoots};
use store_eval::NixValue;
use store_eval_host::{EvalMode, Evaluation, Expression, is_test_failure};

use crate::error::{CommandError, Result};
use crate::flags::expression::ExpressionFlags;
use crate::flags::link::{LinkFlags, remove_old_report};
use crate::flags::machines::MachineFlags;
use crate::interrupt::GracefulShutdown;
use crate::placeholder_report::{self, PlaceholderReport};
use crate::session::Session;
use crate::settings::GlobalSettings;
use crate::{output, terminal};

#[derive(clap::Args)]
#[command(mut_arg("text", |text| text.value_name("SPEC").help(
    "A Puppet manifest (.pp), an Ansible playbook (.yml), or a Nix file that describes the check (a spec) [default: ./default.nix]"
)))]
#[command(mut_arg("rerun", |rerun| rerun.help("Run the check even if a pass is cached")))]
pub(crate) struct ConvergeArguments {
    #[command(flatten)]
    expression: ExpressionFlags,
    /// Only list and draw the orders in which the script's actions (resources, tasks or commands) would run
    #[arg(long)]
    plan: bool,
    /// For each pair of actions, run only the pair and its dependencies to check whether one undoes the other; this takes much longer
    #[arg(long)]
    pairwise: bool,
    #[command(flatten)]
    machines: MachineFlags,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    link: LinkFlags,
    /// Show each step of the check, and the output of builds
    #[arg(short = 'L', long)]
    print_build_logs: bool,
}

pub(crate) fn run(arguments: &ConvergeArguments, settings: GlobalSettings) -> Result {
    let link = arguments.link.path();
    if let Some(link) = link {
        remove_old_report(link)?;
    }
    terminal::show_build_logs(arguments.print_build_logs);
    let expression = arguments.expression.to_expression();
    let mut session = Session::new(settings, &expression.directory()?);
    arguments.machines.apply_to(&mut session);

    let (evaluation, spec) = evaluate_spec(&expression, session)?;
    let with_flags = with_flags_function(&evaluation, spec)?;
    // Without an argument, the check is named after the current directory.
    let name =
        if expression.text.is_some() { expression.name() } else { Expression::new(".").name() };
    let name = name.unwrap_or("converge".into());
    let store = evaluation.store()?;
    // Once the check starts, `link` points at a report which says that the check has not finished.
    if let Some(link) = link {
        PlaceholderReport {
            store: store.clone(),
            link: link.to_owned(),
            test_names: vec![name.clone()],
        }
        .register();
    }
    let evaluator = &evaluation.evaluator;
    let flags = evaluator.set(&[
        ("name", evaluator.string(name)),
        ("planOnly", evaluator.bool(arguments.plan)),
        ("pairwise", evaluator.bool(arguments.pairwise)),
    ]);
    let derivation = evaluation.derivation_path(evaluator.call(with_flags, &[flags])?)?;

    // From here on, errors are printed at once, and not by `main`. If a signal has arrived,
    // dropping `_shutdown` ends the process before this function can return.
    let cancellation = CancellationToken::new();
    let _shutdown = GracefulShutdown::new(&cancellation);
    let build_report = evaluation.realise_until(slice::from_ref(&derivation), &cancellation)?;
    let realised = build_report.realised.get(&derivation);
    let mut failures = build_report.failures.iter();
    let failure =
        failures.find(|failure| failure.derivation == derivation && is_test_failure(failure));
    let outputs = if let Some(realised) = realised {
        &realised.outputs
    } else if let Some(failure) = failure {
        let Some(outputs) = &failure.outputs else {
            placeholder_report::write_with_message(&failure.error.message);
            return Err(CommandError::from(failure.error.clone()).print());
        };
        outputs
    } else {
        // The check did not start, because something that it needs could not be built.
        return Ok(evaluation.check(&build_report)?);
    };

    let result = &outputs["out"];
    if let Some(link) = link {
        GcRoots::new(store).add_link(link, result)?;
    }
    let real_path = store.real_path(result);
    let report = ConvergeReport::read(&real_path)?;
    print_report(
        arguments,
        &report,
        &real_path,
        realised.is_some_and(|realised| realised.is_cache_hit),
    )?;
    if let Some(failure) = failure {
        let error = Error::new(failure.error.category, report.error.unwrap_or_default());
        return Err(CommandError::from(error).print());
    }
    Ok(())
}

/// Evaluates the argument to a converge spec. If the argument is a Puppet manifest or an Ansible
/// playbook, this creates a spec that only names that file.
fn evaluate_spec(expression: &Expression, session: Session) -> Result<(Evaluation, NixValue)> {
    if let Some(file) = expression.as_path()
        && let Some(SpecOption { tool, option }) = option_for_file(file)
    {
        let file = file
            .canonicalize()
            .path_context("read", file)
            .map_err(|error| error.with_category(ErrorCategory::Input))?;
        let evaluation =
            Evaluation::without_values(expression, Rc::new(session), EvalMode::default())?;
        let evaluator = &evaluation.evaluator;
        let spec = evaluator.set(&[(tool, evaluator.set(&[(option, evaluator.path(&file))]))]);
        return Ok((evaluation, spec));
    }
    let evaluation = session.evaluate(expression)?;
    let [spec] = evaluation.values[..] else {
        return Err(Error::input("converge takes one spec at a time").into());
    };
    Ok((evaluation, spec))
}

/// The option `TOOL.OPTION` of a converge spec, such as `puppet.manifest`.
struct SpecOption {
    tool: &'static str,
    option: &'static str,
}

/// Returns the spec's option that takes a file of this type.
fn option_for_file(file: &Path) -> Option<SpecOption> {
    match file.extension()?.to_ascii_lowercase().to_str()? {
        "pp" => Some(SpecOption { tool: "puppet", option: "manifest" }),
        "yml" | "yaml" => Some(SpecOption { tool: "ansible", option: "playbook" }),
        _ => None,
    }
}

/// Returns the Nix function that takes the command line's flags and gives the derivation of the check.
fn with_flags_function(evaluation: &Evaluation, spec: NixValue) -> Result<NixValue> {
    let evaluator = &evaluation.evaluator;
    if !evaluator.is_derivation(spec)? && evaluation.is_spec(spec)? {
        let error = Error::input("the expression is a test, not a configuration script");
        return Err(error.hint("run it with `store vm`").into());
    }
    match evaluator.attr(evaluation.instantiate("runConverge", spec)?, "withFlags")? {
        Some(function) => Ok(function),
        None => {
            Err(Error::input("the expression is a package or a test, not a configuration script")
                .into())
        }
    }
}

fn print_report(
    arguments: &ConvergeArguments,
    report: &ConvergeReport,
    real_path: &Path,
    is_cached: bool,
) -> Result {
    if arguments.json {
        let mut json = json!(report);
        json["result"] = real_path.to_string_lossy().into();
        json["remembered"] = is_cached.into();
        return Ok(output::print_json(&json)?);
    }
    let timing = if arguments.plan {
        String::new()
    } else if is_cached {
        " (remembered)".into()
    } else {
        format!(" ({:.1} s)", report.seconds)
    };
    let file_name = if arguments.plan { "graph.svg" } else { "index.html" };
    let text = format!(
        "{}{}: {}{timing}{}; see {}",
        report.details(),
        report.name,
        report.verdict(),
        report.flakiness.suffix(),
        arguments.link.path().unwrap_or(real_path).join(file_name).display()
    );
    Ok(terminal::print(terminal::sanitise(&text))?)
}
