//! Puts the report of `store converge` into words. The terminal, the HTML page and JUnit share
//! these texts.
//!
//! `store converge` tests whether a configuration script is idempotent. The script consists of
//! *actions*: shell commands, Puppet resources or Ansible tasks. To *assert* an action is to run it
//! again, expecting it to succeed and change nothing. A *case* is one planned sequence of actions.
//! A *finding* is a fault of the script.

use store_agent::tracking::{Change, ChangeKind, Subject};
use store_builder::log_tail;

use super::{ConvergeFinding, ConvergeReport};
use crate::search::FaultKind;

/// The text of a finding lists this many changes. `report.json` has more.
const CHANGES_SHOWN: usize = 12;
const UNCONFIRMED_EXPLANATION: &str = "this was seen once, and not again on a new machine
hint: the action may depend on chance or on timing. If a daemon made the change, add it to `ignore`. \
If the script keeps state that `store` cannot see, and so cannot undo between cases, set `reuseMachine = false`";

/// Advice for an action that fails because the test's machine lacks something.
struct FailureHint {
    /// The hint applies if the action's output contains one of these messages of Ansible, apt or a downloader.
    symptoms: &'static [&'static str],
    advice: &'static str,
}

const FAILURE_HINTS: [FailureHint; 3] = [
    FailureHint {
        symptoms: &["Could not find or access"],
        advice: "only the files that a playbook names are copied; set `ansible.folder` to copy a whole directory",
    },
    FailureHint {
        symptoms: &[
            "Unable to locate package",
            "No package matching",
            "has no installation candidate",
        ],
        advice: "the machine has no network; list the package in `machine.apt.available`",
    },
    FailureHint {
        symptoms: &[
            "Could not resolve host",
            "unable to resolve host",
            "failure in name resolution",
        ],
        advice: "the machine has no network; pin the URL in `downloads`",
    },
];

impl ConvergeReport {
    /// Returns the one-line summary, such as "2 findings in 5 actions".
    pub fn verdict(&self) -> String {
        let actions = count(self.actions.len(), "action");
        let cases = count(self.cases.len(), "case");
        let findings = count(self.all_findings().count(), "finding");
        if self.is_plan_only {
            let planned = self.cases.iter().flatten().map(|step| step.assert.len()).sum();
            format!("{actions}, {cases}, {}", count(planned, "assertion"))
        } else if self.error.is_some() {
            format!("stopped with {findings}")
        } else if self.has_findings() {
            format!("{findings} in {actions}")
        } else {
            format!("converges: {actions}, {cases}, {}", count(self.counts.assertions, "assertion"))
        }
    }

    /// Returns the text that the terminal shows above the verdict: the findings, or else the plan.
    pub fn details(&self) -> String {
        if self.is_plan_only {
            return self.describe_cases();
        }
        let mut text = String::new();
        for finding in self.all_findings() {
            text += &format!("{}\n{}\n\n", finding.title(), indent(&finding.body()));
        }
        if let Some(note) = self.describe_untested() {
            text += &format!("{note}\n");
        }
        text
    }

    /// Lists the planned sequences. The steps that a case shares with an earlier case are only named.
    pub(super) fn describe_cases(&self) -> String {
        let mut text = String::new();
        for (number, steps) in (1..).zip(&self.cases) {
            let shared: Vec<_> =
                steps.iter().take_while(|step| step.shared).map(|step| &*step.run).collect();
            text += &format!("case {number}");
            if !shared.is_empty() {
                text += &format!(", after {}", shared.join(", "));
            }
            text += ":\n";
            for step in &steps[shared.len()..] {
                text += &format!("  run {}", step.run);
                if !step.assert.is_empty() {
                    text += &format!("; assert {}", step.assert.join(", "));
                }
                text += "\n";
            }
        }
        text
    }

    pub(super) fn describe_untested(&self) -> Option<String> {
        if self.untested.is_empty() {
            return None;
        }
        Some(format!(
            "not tested, since they fail or follow a failure: {}",
            self.untested.join(", ")
        ))
    }
}

impl ConvergeFinding {
    /// Returns one line, such as "preservation: clean undoes fetch".
    pub(super) fn title(&self) -> String {
        let action = &self.action;
        let claim = match (self.kind, &self.culprit) {
            (FaultKind::Preservation, Some(culprit)) => {
                format!("preservation: {culprit} undoes {action}")
            }
            (FaultKind::Failure, Some(culprit)) => {
                format!("failure: {action} fails after {culprit}")
            }
            (FaultKind::Failure, None) if self.missing_dependencies.is_empty() => {
                format!("failure: {action} fails")
            }
            (FaultKind::Failure, None) => {
                let missing = self.missing_dependencies.join(" and ");
                format!("failure: {action} fails unless it comes after {missing}")
            }
            _ if self.status != 0 => format!("idempotence: {action} fails when it is run again"),
            _ => format!("idempotence: {action} changes something when it is run again"),
        };
        if self.confirmed { claim } else { claim + " (unconfirmed)" }
    }

    /// Returns the lines below the title: how to see the fault, what changed, and any hints.
    pub(super) fn body(&self) -> String {
        let mut lines = Vec::new();
        if let Some(location) = &self.location {
            lines.push(format!("at {location}"));
        }
        let sequence = self.sequence.join(", ");
        if self.kind == FaultKind::Failure {
            lines.push(format!("order: {sequence}"));
        } else {
            lines.push(format!("order: {sequence}, then {} again", self.action));
        }
        lines.extend(self.changes.iter().take(CHANGES_SHOWN).map(describe_change));
        let not_shown = self.changes.len().saturating_sub(CHANGES_SHOWN) + self.omitted_changes;
        if not_shown > 0 {
            lines.push(format!("and {}", count(not_shown, "more change")));
        }
        if self.status != 0 {
            lines.push(format!("status {}{}", self.status, log_tail(self.output.as_bytes())));
            for hint in &FAILURE_HINTS {
                if hint.symptoms.iter().any(|symptom| self.output.contains(symptom)) {
                    lines.push(format!("hint: {}", hint.advice));
                }
            }
        }
        if !self.confirmed {
            lines.push(UNCONFIRMED_EXPLANATION.into());
        }
        lines.join("\n")
    }
}

/// Returns a text such as "file /etc/motd: mode, 0644 → 0600".
fn describe_change(change: &Change) -> String {
    let Change { subject, name, how, detail } = change;
    let description = match (how, subject) {
        (ChangeKind::Added, Subject::Unit | Subject::Process) => "started",
        (ChangeKind::Removed, Subject::Unit | Subject::Process) => "stopped",
        (ChangeKind::Replaced, Subject::Unit | Subject::Process) => "restarted",
        (ChangeKind::Added, Subject::Port) => "opened",
        (ChangeKind::Removed, Subject::Port) => "closed",
        (ChangeKind::Replaced, Subject::Port) => "closed and opened again",
        (ChangeKind::Replaced, Subject::Firewall | Subject::Interface | Subject::Device) => {
            "changed"
        }
        (ChangeKind::Added, _) => "added",
        (ChangeKind::Removed, _) => "removed",
        (ChangeKind::Replaced, _) => "replaced",
        (ChangeKind::Content, _) => "other contents",
        (ChangeKind::Rewritten, _) => "rewritten or touched, with the same bytes",
        (ChangeKind::Mode, _) => "mode",
        (ChangeKind::Owner, _) => "owner",
        (ChangeKind::Target, _) => "target",
        (ChangeKind::Attributes, _) => "other extended attributes or flags",
    };
    let detail = match detail {
        Some(diff) if diff.starts_with(['+', '-']) => format!("\n{}", indent(diff)),
        Some(detail) => format!(", {detail}"),
        None => String::new(),
    };
    let subject = format!("{subject:?}").to_lowercase();
    format!("{subject} {name}: {description}{detail}")
}

fn indent(text: &str) -> String {
    text.lines().map(|line| format!("  {line}")).collect::<Vec<_>>().join("\n")
}

/// Returns a phrase such as "1 action" or "2 actions".
fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
