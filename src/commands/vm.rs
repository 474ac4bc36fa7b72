//! `store vm`

use serde_json::json;
use store_core::{Error, Store, files};
use store_driver::{Accelerator, Report};
use store_eval::Kind;

use super::Building;
use crate::expression::{Expression, Mode};
use crate::failure::Result;
use crate::session::Session;
use crate::settings::Settings;
use crate::{outlook, ui};

#[derive(clap::Args)]
#[command(mut_arg("text", |text| text.value_name("SPEC")))]
pub(crate) struct Arguments {
    #[command(flatten)]
    expression: Expression,
    #[command(flatten)]
    building: Building,
    /// Run the test even if it has passed before
    #[arg(long)]
    rerun: bool,
    /// How to run guests; `auto` takes KVM where a trial shows that it works
    #[arg(long, value_enum, default_value_t)]
    accel: Accel,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Accel {
    #[default]
    Auto,
    Kvm,
    Tcg,
}

pub(crate) fn run(arguments: &Arguments, settings: Settings) -> Result {
    let Arguments { expression, building, rerun, accel } = arguments;
    // However this run ends, an earlier run's report must not pass for its own.
    if let Some(link) = building.link("") {
        Store::check_link(&link)?;
        if link.join("junit.xml").exists() {
            files::remove(&link)?;
        }
    }
    let mut session = Session::new(settings, &expression.folder()?);
    building.configure(&mut session);
    session.rerun = *rerun;
    session.accelerator = match accel {
        Accel::Auto => None,
        Accel::Kvm => Some(Accelerator::Kvm),
        Accel::Tcg => Some(Accelerator::Tcg),
    };
    let evaluation = expression.evaluate(session, Mode::default())?;
    let (nix, store) = (&evaluation.nix, evaluation.host.session.store()?);
    let [spec] = evaluation.values[..] else {
        return Err(Error::input("`store vm` runs one test; give -A once").into());
    };
    let test = evaluation.test(spec)?;
    evaluation.host.flush()?;
    if store.read_derivation(&test)?.builder != "builtin:vm-test" {
        let problem = Error::input("the expression is a package, not a test");
        return Err(problem.hint("build it with `store build`").into());
    }

    let outcome = evaluation.realise(std::slice::from_ref(&test))?;
    if building.dry_run {
        outlook::print(&outcome, building.json)?;
        return evaluation.check(&outcome, None);
    }
    let passed = outcome.realised.get(&test);
    let failed = outcome.failures.iter().find(|failure| failure.derivation == test);
    let outputs = passed.map(|passed| &passed.outputs).or_else(|| failed?.outputs.as_ref());
    if let Some(result) = outputs.and_then(|outputs| outputs.get("out")) {
        let (real, link) = (store.real_path(result), building.link(""));
        link.as_ref().map(|link| store.link(link, result)).transpose()?;
        let report = Report::read(&real)?;
        let remembered = passed.is_some_and(|passed| passed.remembered);
        ui::print(if building.json {
            let mut json = json!(report);
            json["remembered"] = remembered.into();
            json["result"] = real.to_string_lossy().into();
            json.to_string()
        } else {
            let verdict = if report.passed { "passed" } else { "failed" };
            let when = if remembered {
                "(remembered)".into()
            } else {
                format!("in {:.1} s", report.seconds)
            };
            let page = link.unwrap_or(real).join("index.html");
            format!("{}: {verdict} {when}; see {}", report.name, page.display())
        })?;
    }
    let script =
        if nix.kind(spec)? == Kind::Set { nix.attr_location(spec, "testScript")? } else { None };
    evaluation.check(&outcome, script.filter(|location| !location.in_library).as_ref())
}
