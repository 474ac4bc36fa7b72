//! `store vm`

mod results;
mod selection;
mod specs;

use std::ffi::OsString;
use std::rc::Rc;
use std::thread;

use store_builder::Report;
use store_core::{CancellationToken, Error, Store};

use self::selection::Shard;
use self::specs::Test;
use super::Building;
use crate::coverage::Threshold;
use crate::expression::{Evaluation, Expression, Mode};
use crate::failure::{Failure, Result};
use crate::interrupt::Grace;
use crate::machines::MachineFlags;
use crate::session::Session;
use crate::settings::Settings;
use crate::unfinished::Placeholder;
use crate::{link, outlook, ui, variants};

#[derive(clap::Args)]
#[command(mut_arg("text", |text| text.value_name("SPEC").index(1)))]
pub(crate) struct Arguments {
    #[command(flatten)]
    expression: Expression,
    /// Further specs, to be run side by side
    #[arg(value_name = "SPEC", index = 2)]
    further: Vec<OsString>,
    #[command(flatten)]
    building: Building,
    /// Run only the cases whose names match, with `*` and `?`; may be given several times
    #[arg(long, value_name = "GLOB", conflicts_with = "interactive", help_heading = None)]
    case: Vec<String>,
    /// Run only the Kth of N equal parts of all the tests and cases, counted from 1
    #[arg(long, value_name = "K/N", conflicts_with = "interactive", help_heading = None)]
    shard: Option<Shard>,
    #[command(flatten)]
    machines: MachineFlags,
    /// Run each case N times from a fork, and say how often it fails
    #[arg(long, value_name = "N", conflicts_with_all = ["interactive", "debug"], help_heading = None)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=100_000))]
    repeat: Option<u32>,
    /// Give a Python prompt on the machines instead of running the script
    #[arg(short, long, conflicts_with_all = ["debug", "json"], help_heading = None)]
    interactive: bool,
    /// Give that prompt where the script fails, or before a step of a case that does
    #[arg(long, help_heading = None)]
    debug: bool,
    /// Record each VLAN in `network/vlanN.pcap` of the result; implies --rerun
    #[arg(long, help_heading = None)]
    pcap: bool,
    #[command(flatten)]
    threshold: Threshold,
}

/// The specs that share a lock.
struct Group {
    session: Rc<Session>,
    specs: Vec<(Evaluation, Vec<Test>)>,
}

pub(crate) fn run(arguments: &Arguments, settings: Settings) -> Result {
    let Arguments { building, interactive, debug, .. } = arguments;
    if let Some(link) = building.link() {
        if *interactive { Store::check_link(&link) } else { link::remove_report(&link) }?;
    }
    let mut groups = evaluate(arguments, &settings)?;
    let specs = groups.iter().flat_map(|group| &group.specs);
    let targets = |tests: &[Test]| tests.iter().map(|test| test.derivation.clone()).collect();
    variants::check(&Vec::from_iter(specs.map(|(it, tests)| (it, targets(tests)))))?;
    let is_one = selection::apply(&mut groups, &arguments.case, arguments.shard)? == 1;
    let tests = || groups.iter().flat_map(|group| &group.specs).flat_map(|(_, tests)| tests);
    let has_prompt = tests().any(|test| test.is_prompt);
    if (has_prompt || *debug) && !is_one {
        let scriptless = tests().find(|test| test.is_prompt && !interactive);
        let why = scriptless
            .map_or(String::new(), |test| format!("{} has no testScript, and ", test.name));
        return Err(Error::input(format!("{why}a prompt is for one test at a time")).into());
    }
    let cancelled = CancellationToken::new();
    let is_attended = has_prompt || *debug;
    is_attended.then(ui::keep_plain);
    let _grace = (!is_attended).then(|| Grace::cancelling(cancelled.clone()));
    if let Some(link) = building.link().filter(|_| !has_prompt) {
        let store = groups[0].session.store()?.clone();
        let test_names = tests().map(|test| test.name.clone()).collect();
        Placeholder { store, link, test_names }.register();
    }

    let reports = realise(&groups, !is_one, &cancelled)?;
    if building.dry_run {
        let mut whole = Report::default();
        for report in reports {
            whole.foreseen.extend(report.foreseen);
            whole.failures.extend(report.failures);
        }
        outlook::print(groups[0].session.store()?, &whole, building.json)?;
        return groups[0].specs[0].0.check(&whole);
    }
    results::conclude(building, &arguments.threshold, &groups, &reports, is_one)
}

/// Fails if anything in `report` did, with the line of a script's failure in its spec.
pub(super) fn check(evaluation: &Evaluation, expression: &Expression, report: &Report) -> Result {
    let Some(failure) = report.failures.iter().find(|it| crate::realise::is_test(it)) else {
        return evaluation.check(report);
    };
    let own = crate::script::report(evaluation.host.session.store()?, failure).unwrap_or_default();
    let tests = specs::find(evaluation, expression, false)?;
    Err(Failure(results::errors_of_test(&tests[0], failure, own)))
}

fn evaluate(arguments: &Arguments, settings: &Settings) -> Result<Vec<Group>> {
    let Arguments { expression, further, interactive, .. } = arguments;
    let others = further.iter().map(|text| expression.with_text(text));
    let mut groups: Vec<Group> = Vec::new();
    for expression in [expression.clone()].into_iter().chain(others) {
        let mut session = arguments.session(Session::new(settings.clone(), &expression.folder()?));
        let known = groups.iter().position(|it| it.session.lock_file() == session.lock_file());
        if known.is_none() {
            groups.first().map(|first| session.share_store(&first.session)).transpose()?;
            groups.push(Group { session: Rc::new(session), specs: Vec::new() });
        }
        let at = known.unwrap_or(groups.len() - 1);
        let evaluation = expression.evaluate_in(groups[at].session.clone(), Mode::default())?;
        let tests = specs::find(&evaluation, &expression, *interactive)?;
        groups[at].specs.push((evaluation, tests));
    }
    Ok(groups)
}

/// One report for each group. They run side by side; the driver keeps their tests within bounds.
fn realise(
    groups: &[Group],
    are_several: bool,
    cancelled: &CancellationToken,
) -> Result<Vec<Report>> {
    let work = groups.iter().map(|Group { session, specs }| {
        let targets: Vec<_> =
            specs.iter().flat_map(|(_, it)| it).map(|it| it.derivation.clone()).collect();
        let mut options = session.options;
        options.keep_going |= are_several;
        if let (true, Ok(mut labels)) = (are_several, session.tests.labels.lock()) {
            let tests = specs.iter().flat_map(|(_, tests)| tests);
            labels.extend(tests.map(|test| (test.derivation.clone(), test.name.clone())));
        }
        Ok((session.builder()?, targets, options))
    });
    let work = work.collect::<Result<Vec<_>>>()?;
    Ok(thread::scope(|scope| {
        let runs = work.iter().map(|(builder, targets, options)| {
            // A failure cancels the rest of its own group only.
            scope.spawn(|| builder.realise_until(targets, *options, &cancelled.child()))
        });
        let runs: Vec<_> = runs.collect();
        runs.into_iter().map(|run| run.join().expect("scheduling does not panic")).collect()
    }))
}

impl Arguments {
    fn session(&self, mut session: Session) -> Session {
        self.building.configure(&mut session);
        self.machines.configure(&mut session);
        let tests = &mut session.tests;
        (tests.debug, tests.capture, tests.repeat) = (self.debug, self.pcap, self.repeat);
        tests.verbose = self.building.print_build_logs;
        session
    }
}
