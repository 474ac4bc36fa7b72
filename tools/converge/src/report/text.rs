//! A report in words, for the terminal, the page and JUnit alike.

use store_agent::tracking::{Change, How, Subject};
use store_builder::tail;

use super::{Finding, Kind, Report, Step};

/// The JSON has all.
const CHANGES_SHOWN: usize = 12;
const UNCONFIRMED: &str = "this was seen once, and not again on a new machine
hint: the action may depend on chance or on timing. If a daemon made the change, add it to `ignore`. \
If the script keeps state that is not observed, set `reuseMachine = false`";
/// What a script says when it looks for something that the machine lacks, and the way out.
const HINTS: [(&[&str], &str); 3] = [
    (
        &["Could not find or access"],
        "only the files that a playbook names are copied; set `ansible.folder` to copy a whole folder",
    ),
    (
        &["Unable to locate package", "No package matching", "has no installation candidate"],
        "the machine has no network; list the package in `machine.apt.available`",
    ),
    (
        &["Could not resolve host", "unable to resolve host", "failure in name resolution"],
        "the machine has no network; pin the URL in `downloads`",
    ),
];

impl Report {
    /// All but the last line of what the terminal shows.
    pub fn details(&self) -> String {
        if self.is_plan {
            return self.case_list();
        }
        let findings = self
            .all_findings()
            .map(|it| format!("{}\n{}\n\n", it.title(), indented(&it.body(), 2)));
        findings.chain(self.note().map(|note| note + "\n")).collect()
    }

    pub fn verdict(&self) -> String {
        let (actions, cases) =
            (count(self.actions.len(), "action"), count(self.cases.len(), "case"));
        let assertions: usize = self.cases.iter().flatten().map(|it| it.assert.len()).sum();
        match (self.all_findings().count(), &self.error) {
            _ if self.is_plan => format!("{actions}, {cases}, {}", count(assertions, "assertion")),
            (found, Some(_)) => format!("stopped with {}", count(found, "finding")),
            (0, None) => format!(
                "converges: {actions}, {cases}, {}",
                count(self.counts.assertions, "assertion")
            ),
            (found, None) => format!("{} in {actions}", count(found, "finding")),
        }
    }

    pub(super) fn case_list(&self) -> String {
        let case = |(number, steps): (usize, &Vec<Step>)| {
            let (shared, own) = steps.split_at(steps.iter().take_while(|it| it.shared).count());
            let shared = Vec::from_iter(shared.iter().map(|it| &*it.run)).join(", ");
            let lines = own.iter().map(|step| match step.assert.is_empty() {
                true => format!("  run {}\n", step.run),
                false => format!("  run {}; assert {}\n", step.run, step.assert.join(", ")),
            });
            let start = if shared.is_empty() { shared } else { format!(", after {shared}") };
            format!("case {}{start}:\n{}", number + 1, lines.collect::<String>())
        };
        self.cases.iter().enumerate().map(case).collect()
    }

    pub(super) fn note(&self) -> Option<String> {
        if self.untested.is_empty() {
            return None;
        }
        Some(format!(
            "not tested, since they fail or follow a failure: {}",
            self.untested.join(", ")
        ))
    }
}

impl Finding {
    pub(super) fn title(&self) -> String {
        let suffix = if self.confirmed { "" } else { " (unconfirmed)" };
        self.claim() + suffix
    }

    fn claim(&self) -> String {
        let Self { action, by, needs, .. } = self;
        match (self.kind, by) {
            (Kind::Preservation, Some(by)) => format!("preservation: {by} undoes {action}"),
            (Kind::Failure, Some(by)) => format!("failure: {action} fails after {by}"),
            (Kind::Failure, None) if needs.is_empty() => format!("failure: {action} fails"),
            (Kind::Failure, None) => {
                format!("failure: {action} fails unless it comes after {}", needs.join(" and "))
            }
            _ if self.status != 0 => format!("idempotence: {action} fails when it is run again"),
            _ => format!("idempotence: {action} changes something when it is run again"),
        }
    }

    pub(super) fn body(&self) -> String {
        let again = if self.kind == Kind::Failure {
            String::new()
        } else {
            format!(", then {} again", self.action)
        };
        let mut lines = Vec::from_iter(self.place.iter().map(|place| format!("at {place}")));
        lines.push(format!("order: {}{again}", self.order.join(", ")));
        lines.extend(self.changes.iter().take(CHANGES_SHOWN).map(describe));
        let more = self.changes.len().saturating_sub(CHANGES_SHOWN) + self.omitted;
        lines.extend((more > 0).then(|| format!("and {}", count(more, "more change"))));
        if self.status != 0 {
            lines.push(format!("status {}{}", self.status, tail(self.output.as_bytes())));
            let hints =
                HINTS.iter().filter(|(signs, _)| signs.iter().any(|it| self.output.contains(it)));
            lines.extend(hints.map(|(_, hint)| format!("hint: {hint}")));
        }
        if !self.confirmed {
            lines.push(UNCONFIRMED.into());
        }
        lines.join("\n")
    }
}

fn describe(change: &Change) -> String {
    let Change { subject, name, how, detail } = change;
    let runs = matches!(subject, Subject::Unit | Subject::Process);
    let what = match (how, subject) {
        (How::Added, _) if runs => "started",
        (How::Removed, _) if runs => "stopped",
        (How::Replaced, _) if runs => "restarted",
        (How::Added, Subject::Port) => "opened",
        (How::Removed, Subject::Port) => "closed",
        (How::Replaced, Subject::Port) => "opened anew",
        (How::Replaced, Subject::Firewall | Subject::Interface | Subject::Device) => "changed",
        (How::Added, _) => "added",
        (How::Removed, _) => "removed",
        (How::Replaced, _) => "replaced",
        (How::Content, _) => "other contents",
        (How::Rewritten, _) => "rewritten or touched, with the same bytes",
        (How::Mode, _) => "mode",
        (How::Owner, _) => "owner",
        (How::Target, _) => "target",
        (How::Attributes, _) => "other extended attributes or flags",
    };
    let detail = detail.as_ref().map_or(String::new(), |it| match it.starts_with(['+', '-']) {
        true => format!("\n{}", indented(it, 2)),
        false => format!(", {it}"),
    });
    format!("{} {name}: {what}{detail}", format!("{subject:?}").to_lowercase())
}

fn indented(text: &str, width: usize) -> String {
    Vec::from_iter(text.lines().map(|line| format!("{:width$}{line}", ""))).join("\n")
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
