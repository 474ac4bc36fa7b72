//! The report of `store converge`, and the files in which a test's result presents it.
//!
//! The report is stored as `report.json`, which `docs/guides/converge.md` describes for users. An
//! *action* is one shell command, Puppet resource or Ansible task of the script under test, and the
//! report refers to it by its name. A *finding* is a fault of the script. The *plan* lists the
//! sequences of actions to run, which are called *cases*.

mod graph;
mod junit;
mod page;
#[cfg(test)]
mod tests;
mod text;

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use store_agent::tracking::Change;
use store_core::{Context, Error, Result, files};
use store_driver::Flakiness;

use self::graph::StateGraph;
use crate::order::DependencyOrder;
use crate::plan::{CheckPlan, PlannedStep};
use crate::runner::RunCounts;
use crate::script::ScriptAction;
use crate::search::{FaultKind, ScriptFault, SearchResult};

const JSON_FILE: &str = "report.json";

/// The plan and the findings of one test of a configuration script.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ConvergeReport {
    pub name: String,
    pub passed: bool,
    #[serde(flatten)]
    pub flakiness: Flakiness,
    pub seconds: f64,
    /// Whether the user asked only for the plan, so that no action was run.
    #[serde(rename = "isPlan")]
    is_plan_only: bool,
    /// The faults that were reproduced on a new machine.
    findings: Vec<ConvergeFinding>,
    /// The faults that were seen once, but could not be reproduced.
    unconfirmed: Vec<ConvergeFinding>,
    /// The actions that fail in every order that was tried, and the actions that depend on them.
    untested: Vec<String>,
    /// The error that ended the run early.
    pub error: Option<String>,
    actions: Vec<ActionEntry>,
    /// The sequences of the first plan. After a finding, the search follows other sequences.
    cases: Vec<Vec<CaseStep>>,
    counts: RunCounts,
}

/// A fault of the script.
#[derive(Serialize, Deserialize)]
struct ConvergeFinding {
    /// Whether the fault was reproduced on a new machine.
    confirmed: bool,
    kind: FaultKind,
    action: String,
    /// The other action that undoes `action`, or that makes it fail.
    #[serde(rename = "by")]
    culprit: Option<String>,
    /// What `action` changed when it was run again.
    changes: Vec<Change>,
    /// The number of further changes, which did not fit into `changes`.
    #[serde(rename = "omitted")]
    omitted_changes: usize,
    /// The exit status of `action`.
    status: i32,
    /// The end of what `action` printed.
    output: String,
    /// The actions to run to see the fault.
    #[serde(rename = "order")]
    sequence: Vec<String>,
    /// For a failure, the actions that `action` needs in order to succeed, but does not declare as
    /// dependencies.
    #[serde(rename = "needs")]
    missing_dependencies: Vec<String>,
    /// The file and line that define `action`.
    #[serde(rename = "place")]
    location: Option<String>,
}

/// One action of the script.
#[derive(Serialize, Deserialize)]
struct ActionEntry {
    name: String,
    /// The file and line that define the action.
    #[serde(rename = "place")]
    location: Option<String>,
    /// The action's direct dependencies.
    after: Vec<String>,
}

/// One step of a planned sequence.
#[derive(Serialize, Deserialize)]
struct CaseStep {
    /// The action to run.
    run: String,
    /// The actions to run again afterwards, to check that they then change nothing.
    assert: Vec<String>,
    /// Whether an earlier case already has this step.
    shared: bool,
}

impl ConvergeReport {
    /// Creates a report that has the plan, and no findings yet.
    pub(super) fn new(
        name: &str,
        actions: &[ScriptAction],
        order: &DependencyOrder,
        plan: &CheckPlan,
        is_plan_only: bool,
    ) -> Self {
        let names =
            |indices: &[usize]| indices.iter().map(|index| actions[*index].name.clone()).collect();
        let entries = actions.iter().enumerate().map(|(index, action)| ActionEntry {
            name: action.name.clone(),
            location: action.location.clone(),
            after: names(order.dependencies(index)),
        });
        let to_case_step = |step: &PlannedStep| CaseStep {
            run: actions[step.action].name.clone(),
            assert: names(&step.asserted),
            shared: step.is_shared,
        };
        Self {
            name: name.to_owned(),
            passed: true,
            flakiness: Flakiness::default(),
            seconds: 0.0,
            is_plan_only,
            findings: Vec::new(),
            unconfirmed: Vec::new(),
            untested: Vec::new(),
            error: None,
            actions: entries.collect(),
            cases: plan.cases.iter().map(|case| case.iter().map(to_case_step).collect()).collect(),
            counts: RunCounts::default(),
        }
    }

    /// Enters what the search has found, and decides whether the test has passed.
    pub(super) fn set_result(&mut self, result: SearchResult, counts: RunCounts) {
        let SearchResult { mut faults, unconfirmed, untested, error } = result;
        faults.sort_by_key(ScriptFault::identity);
        self.findings = faults.into_iter().map(|fault| self.to_finding(fault, true)).collect();
        self.unconfirmed =
            unconfirmed.into_iter().map(|fault| self.to_finding(fault, false)).collect();
        self.untested = self.names_of(&untested);
        self.error = error.map(|error| error.to_string());
        self.counts = counts;
        self.passed = !self.has_findings() && self.error.is_none();
    }

    /// Reads the report in a test's result directory.
    pub fn read(result: &Path) -> Result<Self> {
        let bytes = fs::read(result.join(JSON_FILE)).path_context("read", result)?;
        serde_json::from_slice(&bytes)
            .map_err(|cause| Error::failure(&cause).with_source(cause).during(JSON_FILE))
    }

    /// Creates the result directory with all its files.
    pub(super) fn write(&self, directory: &Path, plan: &CheckPlan) -> Result<()> {
        files::create_directory(directory)?;
        let graph = StateGraph::new(self, plan);
        let graph_svg = graph.to_svg();
        let contents = [
            (JSON_FILE, serde_json::to_string_pretty(self).expect("a report is plain data")),
            ("junit.xml", junit::render(self)),
            ("index.html", page::render(self, &graph_svg)),
            ("graph.dot", graph.to_dot()),
            ("graph.svg", graph_svg),
        ];
        for (name, text) in contents {
            fs::write(directory.join(name), text).path_context("write in", directory)?;
        }
        Ok(())
    }

    pub(super) fn has_findings(&self) -> bool {
        self.all_findings().next().is_some()
    }

    /// Returns the confirmed findings, and then the unconfirmed ones. Both kinds fail the test.
    fn all_findings(&self) -> impl Iterator<Item = &ConvergeFinding> {
        self.findings.iter().chain(&self.unconfirmed)
    }

    /// Whether some checks of an action may not have been made.
    fn is_incompletely_tested(&self, action: &String) -> bool {
        self.is_plan_only || self.error.is_some() || self.untested.contains(action)
    }

    fn to_finding(&self, fault: ScriptFault, confirmed: bool) -> ConvergeFinding {
        let action = &self.actions[fault.action];
        ConvergeFinding {
            confirmed,
            kind: fault.kind,
            action: action.name.clone(),
            culprit: fault.culprit.map(|index| self.actions[index].name.clone()),
            changes: fault.result.changes,
            omitted_changes: fault.result.omitted_changes,
            status: fault.result.status,
            output: fault.result.output,
            sequence: self.names_of(&fault.sequence),
            missing_dependencies: self.names_of(&fault.missing_dependencies),
            location: action.location.clone(),
        }
    }

    fn names_of(&self, indices: &[usize]) -> Vec<String> {
        indices.iter().map(|index| self.actions[*index].name.clone()).collect()
    }
}
