//! A configuration script, as `lib/converge` describes it, and the lines of bash that run its parts.
//!
//! Puppet and Ansible stay loaded in a helper, which forks for each action. It reads a byte from the pipe
//! `go`, and then the file `input`: a line such as "3 first" or "3 again", and its memory of the run so
//! far. It writes `output` and `log`, and then a status to the pipe `done`. Its first output, for which
//! it is not asked, is the list of actions.

use std::collections::BTreeMap;

use serde::Deserialize;
use store_agent::tracking::{DESK, Subject};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Script {
    /// Empty if there is a tool, which is asked for them.
    pub actions: Vec<Action>,
    pub tool: Option<Tool>,
    pub ignore: BTreeMap<Subject, Vec<String>>,
    pub ignore_defaults: bool,
    /// In seconds, for each action.
    pub timeout: u64,
    pub pairwise: bool,
    /// Whether an earlier state may be reached by putting the files back in the same machine.
    pub reuse_machine: bool,
    pub plan_only: bool,
}

#[derive(Deserialize)]
pub(super) struct Tool {
    pub name: ToolName,
    /// A line of bash that starts it, with its helper in `$helper`.
    pub command: String,
    /// What the user calls the store's copies of their files.
    pub names: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub(super) enum ToolName {
    Puppet,
    Ansible,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Action {
    pub name: String,
    /// The file and line that have it.
    pub place: Option<String>,
    pub after: Vec<String>,
    /// Bash, for a plain action.
    pub run: String,
    /// It sets variables. So a later action is run again only after this one has been.
    pub is_source: bool,
    /// It does only what other actions have asked for, and so cannot be run again by itself.
    pub is_consequence: bool,
}

impl Script {
    pub(super) fn needs_machine(&self) -> bool {
        self.tool.is_some() || !self.plan_only
    }
}

impl Tool {
    /// Its name in [`DESK`], and its text.
    pub(super) fn helper(&self) -> (&'static str, &'static str) {
        match self.name {
            ToolName::Puppet => ("helper.rb", include_str!("helpers/puppet.rb")),
            ToolName::Ansible => ("helper.py", include_str!("helpers/playbook.py")),
        }
    }

    pub(super) fn start_line(&self) -> String {
        let (helper, command) = (self.helper().0, &self.command);
        format!(
            "export desk={DESK}; helper=$desk/{helper}; mkfifo $desk/go $desk/done; : >$desk/output\n\
             (set +e; ({command}) >>$desk/log 2>&1; echo 255 >$desk/done) </dev/null >/dev/null 2>&1 &\n{}",
            answer()
        )
    }

    /// With the user's names for their files.
    pub(super) fn translate(&self, text: &str) -> String {
        self.names.iter().fold(text.to_owned(), |text, (copy, name)| text.replace(copy, name))
    }
}

/// It does not wait to be read, since a helper that has died has left its status.
pub(super) fn step_line() -> String {
    format!(": >{DESK}/log; echo 1<>{DESK}/go; {}", answer())
}

fn answer() -> String {
    format!("read -r status <{DESK}/done; cat {DESK}/output; cat {DESK}/log >&2; exit $status")
}
