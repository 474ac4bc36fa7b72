//! `store vm`

mod results;
mod specs;

use std::ffi::OsString;
use std::rc::Rc;
use std::thread;

use store_builder::Report;
use store_core::{Error, Store, files};
use store_driver::{Accelerator, matches};

use self::specs::Test;
use super::Building;
use crate::coverage::Threshold;
use crate::expression::{Evaluation, Expression, Mode};
use crate::failure::Result;
use crate::session::Session;
use crate::settings::Settings;
use crate::{outlook, ui, variants};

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
    /// Ignore remembered results and step snapshots
    #[arg(long, help_heading = None)]
    rerun: bool,
    /// Ignore boot snapshots too, and make them again
    #[arg(long, help_heading = None)]
    cold: bool,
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
    /// How to run guests; `auto` takes KVM where a trial shows that it works
    #[arg(long, value_enum, default_value_t, help_heading = None)]
    accel: Accel,
    /// What runs the machines
    #[arg(long, value_parser = ["qemu"], default_value = "qemu", help_heading = None)]
    backend: String,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Accel {
    #[default]
    Auto,
    Kvm,
    Tcg,
}

/// The specs that share a lock.
struct Group {
    session: Rc<Session>,
    specs: Vec<(Evaluation, Vec<Test>)>,
}

pub(crate) fn run(arguments: &Arguments, settings: Settings) -> Result {
    let Arguments { building, interactive, debug, .. } = arguments;
    // However this run ends, an earlier run's report must not pass for its own.
    if let Some(link) = building.link("") {
        Store::check_link(&link)?;
        if link.join("junit.xml").exists() && !interactive {
            files::remove(&link)?;
        }
    }
    let mut groups = evaluate(arguments, &settings)?;
    let specs = groups.iter().flat_map(|group| &group.specs);
    let targets = |tests: &[Test]| tests.iter().map(|test| test.derivation.clone()).collect();
    variants::check(&Vec::from_iter(specs.map(|(it, tests)| (it, targets(tests)))))?;
    select(&mut groups, &arguments.case)?;
    let tests = || groups.iter().flat_map(|group| &group.specs).flat_map(|(_, tests)| tests);
    let (is_one, has_prompt) = (tests().count() == 1, tests().any(|test| test.is_prompt));
    if (has_prompt || *debug) && !is_one {
        let scriptless = tests().find(|test| test.is_prompt && !interactive);
        let why = scriptless
            .map_or(String::new(), |test| format!("{} has no testScript, and ", test.name));
        return Err(Error::input(format!("{why}a prompt is for one test at a time")).into());
    }
    if has_prompt || *debug {
        ui::keep_plain();
    }

    let reports = realise(&groups, !is_one)?;
    if building.dry_run {
        let mut whole = Report::default();
        for report in reports {
            whole.foreseen.extend(report.foreseen);
            whole.failures.extend(report.failures);
        }
        outlook::print(groups[0].session.store()?, &whole, building.json)?;
        return groups[0].specs[0].0.check(&whole);
    }
    results::conclude(building, &arguments.threshold, &groups, &reports)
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

/// Leaves out the tests that have no case which is asked for.
fn select(groups: &mut [Group], patterns: &[String]) -> Result {
    let mut tests: Vec<_> =
        groups.iter_mut().flat_map(|it| &mut it.specs).map(|it| &mut it.1).collect();
    let all = tests.iter().flat_map(|tests| tests.iter()).flat_map(|test| &test.cases);
    let names: Vec<_> = all.map(String::as_str).collect();
    if let Some(pattern) = patterns.iter().find(|it| !names.iter().any(|name| matches(it, name))) {
        let error = Error::input(format!("no case matches '{pattern}'"));
        return Err(match names.is_empty() {
            true => error.hint("the spec has no `cases`"),
            false => error.hint(format!("there are: {}", names.join(", "))),
        }
        .into());
    }
    let is_wanted = |name: &String| patterns.iter().any(|pattern| matches(pattern, name));
    for tests in tests.iter_mut().filter(|_| !patterns.is_empty()) {
        tests.retain(|test| test.cases.iter().any(is_wanted));
    }
    Ok(())
}

/// One report for each group. They run side by side; the driver keeps their tests within bounds.
fn realise(groups: &[Group], are_several: bool) -> Result<Vec<Report>> {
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
        let runs = work
            .iter()
            .map(|(builder, targets, options)| scope.spawn(|| builder.realise(targets, *options)));
        let runs: Vec<_> = runs.collect();
        runs.into_iter().map(|run| run.join().expect("scheduling does not panic")).collect()
    }))
}

impl Arguments {
    fn session(&self, mut session: Session) -> Session {
        self.building.configure(&mut session);
        let tests = &mut session.tests;
        (tests.rerun, tests.cold) = (self.rerun || self.cold, self.cold);
        (tests.debug, tests.capture, tests.repeat) = (self.debug, self.pcap, self.repeat);
        tests.cases.clone_from(&self.case);
        tests.verbose = self.building.print_build_logs;
        tests.accelerator = match self.accel {
            Accel::Auto => None,
            Accel::Kvm => Some(Accelerator::Kvm),
            Accel::Tcg => Some(Accelerator::Tcg),
        };
        session
    }
}
