//! The configuration script that `store converge` tests, as the Nix code in `lib/converge` passes it in
//! JSON. The test runs the script's actions in various orders, and checks that running an action again
//! changes nothing.
//!
//! A script either lists shell commands as its actions, or names a tool: Puppet or Ansible. A tool is slow
//! to start, so it stays loaded in the machine, inside a helper from `helpers/` that forks for each action.
//!
//! # The helper's protocol
//!
//! The helper communicates through files in a scratch directory of the agent, the program that
//! `store` runs in the machine. For each action, it:
//!
//! 1. reads a newline from the named pipe `go`;
//! 2. reads the file `input`. Its first line has the action's index and the word "first" or, for a
//!    repeated run, "again". The rest is the helper's own state, as the previous action left it;
//! 3. runs the action, and writes its new state to `output` and its messages to `log`;
//! 4. writes the exit status to the named pipe `done`.
//!
//! When it starts, the helper answers once without a request. `output` then holds the list of actions.

use std::collections::BTreeMap;

use serde::Deserialize;
use store_agent::tracking::{SCRATCH_DIR, Subject};

/// A configuration script, and the settings for testing it.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ConfigScript {
    /// This is empty if there is a `tool`, whose helper lists the actions instead.
    pub actions: Vec<ScriptAction>,
    pub tool: Option<ConfigTool>,
    /// For each kind of thing that can change, the patterns of names whose changes do not count.
    pub ignore: BTreeMap<Subject, Vec<String>>,
    /// Whether the built-in patterns in `ignore.rs` apply too.
    pub ignore_defaults: bool,
    /// The time limit for each action.
    #[serde(rename = "timeout")]
    pub timeout_seconds: u64,
    /// Whether to check each pair of actions in the shortest sequence that contains both.
    pub pairwise: bool,
    /// Whether an earlier state may be reached by rolling back the files of the running machine.
    pub reuse_machine: bool,
    /// Whether to only print the planned sequences of actions, and run no action.
    pub plan_only: bool,
}

/// The tool that runs a Puppet manifest or an Ansible playbook.
#[derive(Deserialize)]
pub(super) struct ConfigTool {
    pub name: ToolName,
    /// The shell command that starts the tool. It finds the path of the helper in `$helper`, and
    /// the scratch directory in `$desk`.
    pub command: String,
    /// Maps the store paths of the user's files to the names by which the user knows them.
    #[serde(rename = "names")]
    pub user_paths: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub(super) enum ToolName {
    Puppet,
    Ansible,
}

/// One shell command, Puppet resource or Ansible task.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ScriptAction {
    pub name: String,
    /// The file and line that define the action.
    #[serde(rename = "place")]
    pub location: Option<String>,
    /// The names of the actions that must run before this one.
    pub after: Vec<String>,
    /// The shell command, if the script has no tool.
    #[serde(rename = "run")]
    pub command: String,
    /// Whether the action sets Ansible variables. Before a later action is run again, this action is run
    /// again too, so that the variables have the values of a second run.
    pub sets_variables: bool,
    /// Whether the action runs Ansible's handlers. A handler runs only when another task has
    /// notified it, so running this action again by itself would check nothing.
    pub runs_handlers: bool,
}

impl ConfigScript {
    pub(super) fn needs_machine(&self) -> bool {
        self.tool.is_some() || !self.plan_only
    }
}

impl ConfigTool {
    /// Returns the file name of the helper in the agent's scratch directory.
    pub(super) fn helper_name(&self) -> &'static str {
        match self.name {
            ToolName::Puppet => "helper.rb",
            ToolName::Ansible => "helper.py",
        }
    }

    pub(super) fn helper_source(&self) -> &'static str {
        match self.name {
            ToolName::Puppet => include_str!("helpers/puppet.rb"),
            ToolName::Ansible => include_str!("helpers/playbook.py"),
        }
    }

    /// Returns the shell command that starts the helper in the background, and prints its list of actions.
    ///
    /// If the helper ever exits, the status 255 is written to `done` on its behalf.
    pub(super) fn start_command(&self) -> String {
        format!(
            "export desk={SCRATCH_DIR}; helper=$desk/{}; mkfifo $desk/go $desk/done; : >$desk/output\n\
             (set +e; ({}) >>$desk/log 2>&1; echo 255 >$desk/done) </dev/null >/dev/null 2>&1 &\n{}",
            self.helper_name(),
            self.command,
            read_answer_command()
        )
    }

    /// Replaces the store paths of the user's files in `text` with the user's own names for them.
    pub(super) fn restore_user_paths(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for (store_path, user_path) in &self.user_paths {
            text = text.replace(store_path, user_path);
        }
        text
    }
}

/// Returns the shell command that has the helper run the action in `input`, and prints its answer.
pub(super) fn run_action_command() -> String {
    // `<>` opens the pipe without waiting for a reader. If the helper has died, there is none, and its
    // status is already waiting in `done`.
    format!(": >{SCRATCH_DIR}/log; echo 1<>{SCRATCH_DIR}/go; {}", read_answer_command())
}

fn read_answer_command() -> String {
    format!(
        "read -r status <{SCRATCH_DIR}/done; cat {SCRATCH_DIR}/output; cat {SCRATCH_DIR}/log >&2; exit $status"
    )
}
