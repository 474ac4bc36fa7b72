//! Finds out whether a configuration script is idempotent, and converges.
//!
//! The method is that of Hanappi, Hummer and Dustdar: a script converges if each action, once it has
//! run, is left satisfied by itself, by its descendants and by the actions unrelated to it.

mod diagnosis;
mod goals;
mod noise;
mod order;
mod plan;
mod report;
mod script;
mod search;
#[cfg(test)]
mod tests;
mod walker;

use std::time::Instant;

use store_builder::{Activity, Builtin, Job, Task, Verdict};
use store_core::{Derivation, Error, Result};
use store_driver::{Harness, Lab};

use self::goals::Goals;
use self::order::Order;
use self::plan::Plan;
pub use self::report::Report;
use self::script::Script;
use self::search::Search;
use self::walker::Walker;

/// Realises `builtin:converge`, which `lib/converge` writes.
pub struct Converge {
    pub harness: Harness,
    /// Ignore a remembered result.
    pub rerun: bool,
}

impl Builtin for Converge {
    fn task(&self, derivation: &Derivation) -> Task {
        let name = derivation.variable("testName").unwrap_or_default();
        Task { activity: Activity::Test, name: String::from_utf8_lossy(name).into_owned() }
    }

    fn may_recall(&self, _derivation: &Derivation) -> bool {
        !self.rerun
    }

    fn run(&self, job: &Job<'_>) -> Result<Verdict> {
        let (began, text) = (Instant::now(), job.text("script")?);
        let script: Script = serde_json::from_str(text).map_err(Error::input)?;
        let lab = script.needs_machine().then(|| Lab::new(&self.harness, job, text)).transpose()?;
        if lab.is_some() && script.actions.is_empty() {
            job.progress.note(&format!(
                "{}> starting the machine, to list the actions",
                job.text("testName")?
            ));
        }
        let mut walker = lab.as_ref().map(|lab| Walker::new(lab, &script));
        let actions = match &mut walker {
            Some(walker) => walker.list()?,
            None => script.actions.clone(),
        };
        let order = Order::new(&actions)?;
        let goals = Goals::new(&order, &actions);
        let plan = Plan::new(&order, &goals, script.pairwise);
        let mut report =
            Report::new(job.text("testName")?, &actions, &order, &plan, script.plan_only);
        if let Some(walker) = walker.as_mut().filter(|_| !script.plan_only) {
            let say = |line: &str, stays: bool| match stays {
                true => job.progress.note(&format!("{}> {line}", report.name)),
                false => job.tell(line),
            };
            let outcome = Search::new(walker, &actions, order, goals, &say).run(script.pairwise);
            job.check_wanted()?;
            report.conclude(outcome, walker.counts())?;
        }
        report.seconds = began.elapsed().as_secs_f64();
        report.write(&job.output("out")?, &plan)?;
        Ok(match report.passed {
            true => Verdict::Passed,
            false => Verdict::Failed(Error::work(report.verdict())),
        })
    }
}
