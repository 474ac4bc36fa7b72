//! `store build` builds the derivations in a Nix expression, links their outputs, and prints their paths.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;

use serde_json::json;
use store_builder::RealiseReport;
use store_core::{CancellationToken, Error, GcRoots, Store, StorePath};
use store_eval_host::Evaluation;

use crate::error::{CommandError, Result};
use crate::flags::build::BuildFlags;
use crate::flags::expression::ExpressionFlags;
use crate::flags::link::numbered_link;
use crate::interrupt::GracefulShutdown;
use crate::output::{self, dry_run};
use crate::session::Session;
use crate::settings::GlobalSettings;
use crate::terminal;

#[derive(clap::Args)]
pub(crate) struct BuildArguments {
    #[command(flatten)]
    expression: ExpressionFlags,
    #[command(flatten)]
    build: BuildFlags,
    /// Rebuild the requested derivations, and show how their outputs differ from the earlier ones
    #[arg(long, help_heading = None)]
    check: bool,
    /// Keep the build directory and the outputs of a build that fails
    #[arg(short = 'K', long, help_heading = None)]
    keep_failed: bool,
    /// If a build fails, open a shell in its sandbox
    #[arg(long, help_heading = None)]
    debug: bool,
}

pub(crate) fn run(arguments: &BuildArguments, settings: GlobalSettings) -> Result {
    let flags = &arguments.build;
    if let Some(link) = flags.link_path() {
        GcRoots::check_link(&link)?;
    }
    let expression = arguments.expression.to_expression();
    let mut session = Session::new(settings, &expression.directory()?);
    flags.apply_to(&mut session);
    session.build_options.check = arguments.check;
    session.build_options.keep_failed_builds = arguments.keep_failed || arguments.debug;
    // The evaluation is never dropped. The process ends right after this function, and exiting
    // frees a large evaluation faster than its destructor would.
    let evaluation = ManuallyDrop::new(session.evaluate(&expression)?);
    let targets = find_targets(&evaluation)?;

    // A target may be a test, or may depend on one, and an interrupted test should still write its report.
    let cancellation = CancellationToken::new();
    let _shutdown = GracefulShutdown::new(&cancellation);
    let report = evaluation.realise_until(&targets, &cancellation)?;
    let store = evaluation.store()?;
    if flags.dry_run {
        dry_run::print_planned_work(store, &report, flags.json)?;
        return Ok(evaluation.check(&report)?);
    }
    // Fail if somebody has modified a cached output since it was built.
    let cached = report.realised.values().filter(|realised| realised.is_cache_hit);
    let closure = store.closure(cached.flat_map(|realised| realised.outputs.values()))?;
    evaluation.builder()?.check_unmodified(&closure)?;
    link_and_print_outputs(store, flags, &targets, &report)?;

    if let Err(errors) = evaluation.check(&report) {
        // The errors are printed here, and not by `main`. If a signal has arrived, dropping
        // `_shutdown` ends the process before this function can return.
        let error = CommandError::from(errors).print();
        examine_failed_builds(store, arguments, report)?;
        return Err(error);
    }
    Ok(())
}

fn find_targets(evaluation: &Evaluation) -> Result<Vec<StorePath>> {
    let mut targets = Vec::new();
    for &value in &evaluation.values {
        let derivations = evaluation.derivations_in(value)?;
        if derivations.is_empty() {
            let hint = if evaluation.is_spec(value)? {
                "this is a test: run it with `store vm`"
            } else {
                "give a derivation, or a list or set of them"
            };
            return Err(Error::input("the expression holds nothing to build").hint(hint).into());
        }
        targets.extend(derivations);
    }
    Ok(targets)
}

fn link_and_print_outputs(
    store: &Store,
    flags: &BuildFlags,
    targets: &[StorePath],
    report: &RealiseReport,
) -> Result {
    let link = flags.link_path();
    let mut results = Vec::new();
    for (number, target) in (1..).zip(targets) {
        let Some(realised) = report.realised.get(target) else { continue };
        let mut outputs = BTreeMap::new();
        for (name, path) in &realised.outputs {
            if let Some(link) = &link {
                GcRoots::new(store).add_link(&numbered_link(link, number, name), path)?;
            }
            if !flags.json {
                terminal::print_path(&store.real_path(path))?;
            }
            outputs.insert(name, output::paths_as_json(store, path));
        }
        results.push(json!({
            "drvPath": target.to_string(),
            "outputs": outputs,
            "remembered": realised.is_cache_hit,
        }));
    }
    if flags.json {
        output::print_json(&results.into())?;
    }
    Ok(())
}

/// Carries out `--debug`, which opens a shell for the first failed build, and `--keep-failed`.
fn examine_failed_builds(
    store: &Store,
    arguments: &BuildArguments,
    report: RealiseReport,
) -> Result {
    let mut should_open_shell = arguments.debug;
    for failure in report.failures {
        let Some(sandbox) = failure.failed_build else { continue };
        let name = failure.derivation.name().trim_end_matches(".drv");
        if should_open_shell {
            should_open_shell = false;
            terminal::eprint(&format!(
                "opening a shell in the sandbox of {name}; leave it with `exit`"
            ));
            sandbox.open_shell()?;
        }
        if arguments.keep_failed {
            let directory = sandbox.keep(store, &failure.derivation)?;
            terminal::eprint(&format!("what {name} left is in {}", directory.display()));
        }
    }
    Ok(())
}
