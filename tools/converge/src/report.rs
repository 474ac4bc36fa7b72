//! What a run has found, as its result holds it. docs/guides/converge.md describes the JSON.

mod graph;
mod junit;
mod page;
mod text;

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use store_agent::tracking::Change;
use store_core::{Context, Error, Result, files};
use store_driver::Flakiness;

use super::order::Order;
use super::plan::Plan;
use super::script::Action;
use super::search::{Fault, Kind, Outcome};
use super::walker::Counts;

const FILE: &str = "report.json";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub name: String,
    pub passed: bool,
    #[serde(flatten)]
    pub flakiness: Flakiness,
    pub seconds: f64,
    /// Nothing has been run.
    is_plan: bool,
    findings: Vec<Finding>,
    /// What was seen once, and not on a new machine.
    unconfirmed: Vec<Finding>,
    untested: Vec<String>,
    /// Why the run has ended early.
    pub error: Option<String>,
    actions: Vec<Listed>,
    /// As they were planned. A finding changes the rest of the plan.
    cases: Vec<Vec<Step>>,
    counts: Counts,
}

#[derive(Serialize, Deserialize)]
struct Finding {
    /// Whether it was seen again on a new machine.
    confirmed: bool,
    kind: Kind,
    action: String,
    by: Option<String>,
    changes: Vec<Change>,
    /// How many more changes there are.
    omitted: usize,
    status: i32,
    output: String,
    order: Vec<String>,
    needs: Vec<String>,
    place: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Listed {
    name: String,
    place: Option<String>,
    after: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Step {
    run: String,
    assert: Vec<String>,
    /// An earlier case has run it.
    shared: bool,
}

impl Report {
    pub(super) fn new(
        name: &str,
        actions: &[Action],
        order: &Order,
        plan: &Plan,
        is_plan: bool,
    ) -> Self {
        let names = |all: &[usize]| Vec::from_iter(all.iter().map(|it| actions[*it].name.clone()));
        let listed = actions.iter().enumerate().map(|(number, it)| Listed {
            name: it.name.clone(),
            place: it.place.clone(),
            after: names(order.after(number)),
        });
        let cases = plan.cases.iter().map(|case| {
            let steps = case.iter().map(|it| Step {
                run: actions[it.action].name.clone(),
                assert: names(&it.asserted),
                shared: it.is_shared,
            });
            steps.collect()
        });
        Self {
            name: name.to_owned(),
            passed: true,
            flakiness: Flakiness::default(),
            seconds: 0.0,
            is_plan,
            findings: Vec::new(),
            unconfirmed: Vec::new(),
            untested: Vec::new(),
            error: None,
            actions: listed.collect(),
            cases: cases.collect(),
            counts: Counts::default(),
        }
    }

    pub(super) fn conclude(&mut self, outcome: Outcome, counts: Counts) {
        let Outcome { mut faults, doubts, untested, error } = outcome;
        faults.sort_by_key(|it| (it.action, it.kind, it.by));
        let name = |number: usize| self.actions[number].name.clone();
        let finding = |Fault { kind, action, by, needs, path, run }, confirmed| Finding {
            confirmed,
            kind,
            action: name(action),
            by: by.map(name),
            changes: run.changes,
            omitted: run.omitted,
            status: run.status,
            output: run.output,
            order: path.into_iter().map(name).collect(),
            needs: needs.into_iter().map(name).collect(),
            place: self.actions[action].place.clone(),
        };
        self.untested = untested.into_iter().map(name).collect();
        [self.findings, self.unconfirmed] = [(faults, true), (doubts, false)]
            .map(|(all, confirmed)| all.into_iter().map(|it| finding(it, confirmed)).collect());
        (self.error, self.counts) = (error.map(|it| it.to_string()), counts);
        self.passed = !self.has_findings() && self.error.is_none();
    }

    pub(super) fn has_findings(&self) -> bool {
        self.all_findings().next().is_some()
    }

    /// The confirmed findings, and then the unconfirmed ones. Both kinds fail the run.
    fn all_findings(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().chain(&self.unconfirmed)
    }

    /// Whether its checks may not all have been made.
    fn is_skipped(&self, action: &String) -> bool {
        self.is_plan || self.error.is_some() || self.untested.contains(action)
    }

    pub fn read(result: &Path) -> Result<Self> {
        let bytes = fs::read(result.join(FILE)).path_context("read", result)?;
        serde_json::from_slice(&bytes).map_err(|cause| Error::failure(cause).during(FILE))
    }

    pub(super) fn write(&self, folder: &Path, plan: &Plan) -> Result<()> {
        files::create_folder(folder)?;
        let graph = graph::Graph::new(self, plan);
        let picture = graph.svg();
        let all = [
            (FILE, serde_json::to_string_pretty(self).expect("a report is plain data")),
            ("junit.xml", junit::write(self)),
            ("index.html", page::write(self, &picture)),
            ("graph.dot", graph.dot()),
            ("graph.svg", picture),
        ];
        all.iter().try_for_each(|(name, text)| {
            fs::write(folder.join(name), text).path_context("write in", folder)
        })
    }
}
