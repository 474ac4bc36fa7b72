//! `store vm` evaluates specs, runs their tests on virtual machines or containers, and reports the
//! results.
//!
//! A *spec* is a Nix file that describes a test: its machines, its Python test script, and
//! optionally *cases*. A case is a named scenario that starts from the state in which the script
//! left the machines. It consists of pieces of Python, which are called *steps*.

use std::ffi::OsString;
use std::path::Path;
use std::rc::Rc;
use std::{iter, thread};

use store_builder::RealiseReport;
use store_core::{CancellationToken, Error, GcRoots};
use store_driver::TestSelection;
use store_eval_host::{
    CaseSelector, EvalMode, Evaluation, Expression, HostServices, Shard, SpecTest,
    check_variant_names, find_tests,
};

use crate::error::{CommandError, Result};
use crate::flags::build::BuildFlags;
use crate::flags::coverage::CoverageThreshold;
use crate::flags::expression::ExpressionFlags;
use crate::flags::link::remove_old_report;
use crate::flags::machines::MachineFlags;
use crate::interrupt::GracefulShutdown;
use crate::output::test_results::{EvaluatedSpec, TestResults};
use crate::output::{coverage, dry_run};
use crate::placeholder_report::PlaceholderReport;
use crate::session::Session;
use crate::settings::GlobalSettings;
use crate::terminal;

#[derive(clap::Args)]
#[command(mut_arg("text", |text| text.value_name("SPEC").index(1).help(
    "The test's spec: a Nix file, a directory that has default.nix, or a Nix expression [default: ./default.nix]"
)))]
pub(crate) struct VmArguments {
    #[command(flatten)]
    expression: ExpressionFlags,
    /// More specs, whose tests run in parallel with the first spec's
    #[arg(value_name = "SPEC", index = 2)]
    more_specs: Vec<OsString>,
    #[command(flatten)]
    build: BuildFlags,
    /// Run only the cases (the scenarios under `cases` in a spec) whose names match this pattern, which may use `*` and `?`; may be repeated
    #[arg(long, value_name = "GLOB", conflicts_with = "interactive", help_heading = None)]
    case: Vec<String>,
    /// Split all tests and cases into N equal parts, and run only part K, counted from 1
    #[arg(long, value_name = "K/N", conflicts_with = "interactive", help_heading = None)]
    shard: Option<Shard>,
    #[command(flatten)]
    machines: MachineFlags,
    /// Run each case N times from the same saved state of the machines, and report how often it fails
    #[arg(long, value_name = "N", conflicts_with_all = ["interactive", "debug"], help_heading = None)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=100_000))]
    repeat: Option<u32>,
    /// Open a Python prompt that controls the machines, instead of running the test script
    #[arg(short, long, conflicts_with_all = ["debug", "json"], help_heading = None)]
    interactive: bool,
    /// Open a Python prompt where the test script fails, or just before the step at which a case fails
    #[arg(long, help_heading = None)]
    debug: bool,
    /// Capture the packets of each VLAN in `network/vlanN.pcap` in the result; implies --rerun
    #[arg(long, help_heading = None)]
    pcap: bool,
    #[command(flatten)]
    threshold: CoverageThreshold,
}

/// The specs that use the same `store.lock`, the file that pins their packages. They share one
/// [`Session`] and one *builder*, which schedules and runs their builds and tests.
struct SpecGroup {
    session: Rc<Session>,
    specs: Vec<EvaluatedSpec>,
    /// For each test that `--case` or `--shard` selects only in part, the cases to run.
    selection: TestSelection,
}

pub(crate) fn run(arguments: &VmArguments, settings: &GlobalSettings) -> Result {
    let link = arguments.build.link_path();
    match &link {
        Some(link) if arguments.interactive => GcRoots::check_link(link)?,
        Some(link) => remove_old_report(link)?,
        None => {}
    }
    let mut groups = evaluate_specs(arguments, settings)?;
    let is_single_test = select_tests(arguments, &mut groups)? == 1;

    let interactive_test = all_tests(&groups).find(|test| test.is_interactive);
    let may_prompt = interactive_test.is_some() || arguments.debug;
    if may_prompt && !is_single_test {
        let reason = match interactive_test {
            Some(test) if !arguments.interactive => {
                format!("{} has no testScript, and ", test.name)
            }
            _ => String::new(),
        };
        return Err(Error::input(format!(
            "{reason}a Python prompt can be opened for only one test at a time"
        ))
        .into());
    }
    let cancellation = CancellationToken::new();
    let _shutdown = if may_prompt {
        terminal::disable_status_line();
        None
    } else {
        Some(GracefulShutdown::new(&cancellation))
    };
    let store = groups[0].session.store()?;
    if let Some(link) = &link
        && interactive_test.is_none()
    {
        let test_names = all_tests(&groups).map(|test| test.name.clone()).collect();
        PlaceholderReport { store: store.clone(), link: link.clone(), test_names }.register();
    }

    let reports = run_groups(&groups, is_single_test, &cancellation)?;
    if arguments.build.dry_run {
        let mut merged = RealiseReport::default();
        for report in reports {
            merged.skipped.extend(report.skipped);
            merged.failures.extend(report.failures);
        }
        dry_run::print_planned_work(store, &merged, arguments.build.json)?;
        return Ok(groups[0].specs[0].evaluation.check(&merged)?);
    }
    let mut results = TestResults::new(store, is_single_test);
    for (group, report) in groups.iter().zip(&reports) {
        results.add(&group.specs, report)?;
    }
    let result = results.save(link.as_deref()).unwrap_or_else(|error| {
        // If the disk is full, the errors of the tests matter more than the failure to save the report.
        results.errors.push(error);
        None
    });
    print_results(arguments, results, result.map(|result| store.real_path(&result)).as_deref())
}

/// Evaluates each spec argument, and groups the specs by their lock files.
fn evaluate_specs(arguments: &VmArguments, settings: &GlobalSettings) -> Result<Vec<SpecGroup>> {
    let first = arguments.expression.to_expression();
    let others = arguments
        .more_specs
        .iter()
        .map(|text| Expression { text: Some(text.clone()), ..first.clone() });
    let mut groups: Vec<SpecGroup> = Vec::new();
    for expression in iter::once(first.clone()).chain(others) {
        let mut session = arguments.new_session(settings, &expression.directory()?);
        let lock_file = session.lock_file();
        let index = match groups.iter().position(|group| group.session.lock_file() == lock_file) {
            Some(index) => index,
            None => {
                if let Some(first_group) = groups.first() {
                    session.share_store(&first_group.session)?;
                }
                let selection = TestSelection::default();
                groups.push(SpecGroup { session: Rc::new(session), specs: Vec::new(), selection });
                groups.len() - 1
            }
        };
        let evaluation =
            Evaluation::new(&expression, groups[index].session.clone(), EvalMode::default())?;
        let tests = find_tests(&evaluation, &expression, arguments.interactive)?;
        groups[index].specs.push(EvaluatedSpec { evaluation, tests });
    }

    let mut evaluations = Vec::new();
    for spec in groups.iter().flat_map(|group| &group.specs) {
        evaluations.push((
            &spec.evaluation,
            spec.tests.iter().map(|test| test.derivation.clone()).collect(),
        ));
    }
    check_variant_names(&evaluations)?;
    Ok(groups)
}

/// Applies `--case` and `--shard`. Returns the number of tests that `--case` matches, including the
/// tests that `--shard` leaves to other runs.
fn select_tests(arguments: &VmArguments, groups: &mut [SpecGroup]) -> Result<usize> {
    let tests: Vec<_> = all_tests(groups).collect();
    let mut selector = CaseSelector::new(&tests, &arguments.case, arguments.shard)?;
    for group in groups {
        group.selection = selector.select(group.specs.iter_mut().map(|spec| &mut spec.tests));
    }
    Ok(selector.matching_tests)
}

/// Runs the groups in parallel, and returns the builder's report for each. The crate `store-driver`
/// limits how many tests run at once across all groups.
fn run_groups(
    groups: &[SpecGroup],
    is_single_test: bool,
    cancellation: &CancellationToken,
) -> Result<Vec<RealiseReport>> {
    let directory = store_eval_host::current_directory()?;
    let mut jobs = Vec::new();
    for group in groups {
        let targets: Vec<_> = group.tests().map(|test| test.derivation.clone()).collect();
        let mut options = group.session.build_options;
        let mut selection = group.selection.clone();
        for test in group.tests() {
            selection.line_locators.insert(test.derivation.clone(), test.line_locator(&directory));
        }
        if !is_single_test {
            options.keep_going = true;
            selection
                .labels
                .extend(group.tests().map(|test| (test.derivation.clone(), test.name.clone())));
        }
        jobs.push((group.session.new_builder(selection)?, targets, options));
    }
    Ok(thread::scope(|scope| {
        let mut threads = Vec::new();
        for (builder, targets, options) in &jobs {
            // A builder cancels its token at a failure. Each group gets a child token, so that a
            // failure does not cancel the other groups.
            threads.push(
                scope.spawn(|| builder.realise_until(targets, *options, &cancellation.child())),
            );
        }
        threads
            .into_iter()
            .map(|thread| thread.join().expect("the scheduler does not panic"))
            .collect()
    }))
}

/// Prints the errors, and then whether each test has passed. That comes last because a person reads
/// the end of the output first. `result` is the host directory with the saved report, if there is
/// one.
fn print_results(
    arguments: &VmArguments,
    mut results: TestResults<'_>,
    result: Option<&Path>,
) -> Result {
    if let Some(summary) = results.coverage() {
        coverage::print_warnings(summary);
    }
    let errors = std::mem::take(&mut results.errors);
    let failure =
        if errors.is_empty() { None } else { Some(CommandError::Unprinted(errors).print()) };
    match result {
        Some(result) if arguments.build.json => results.print_json(result)?,
        Some(result) => {
            results.print_text(arguments.build.link_path().as_deref().unwrap_or(result))?;
        }
        None => {}
    }
    if let Some(failure) = failure {
        return Err(failure);
    }
    if !results.is_empty() {
        arguments.threshold.check(results.coverage())?;
    }
    Ok(())
}

fn all_tests(groups: &[SpecGroup]) -> impl Iterator<Item = &SpecTest> {
    groups.iter().flat_map(SpecGroup::tests)
}

impl SpecGroup {
    fn tests(&self) -> impl Iterator<Item = &SpecTest> {
        self.specs.iter().flat_map(|spec| &spec.tests)
    }
}

impl VmArguments {
    fn new_session(&self, settings: &GlobalSettings, directory: &Path) -> Session {
        let mut session = Session::new(settings.clone(), directory);
        self.build.apply_to(&mut session);
        self.machines.apply_to(&mut session);
        session.test_settings.debug = self.debug;
        session.test_settings.capture = self.pcap;
        session.test_settings.repeat = self.repeat;
        session.test_settings.verbose = self.build.print_build_logs;
        session
    }
}
