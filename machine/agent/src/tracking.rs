//! The protocol for tracking changes to a machine, and for rolling them back. `store converge` uses
//! it to see what each run of a configuration script changes.
//!
//! The *agent*, our program inside the machine, does the tracking. A *scan* captures the machine's
//! state, and a *checkpoint* is a scan that is kept so that the machine can be rolled back to it.

use serde::{Deserialize, Serialize};

/// A directory in the machine for the host's helper files. Changes in it are not tracked.
pub const SCRATCH_DIR: &str = "/run/store/desk";

/// A request from the host to the agent's change tracker.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum TrackingRequest {
    /// Writes a file with this name and these contents in [`SCRATCH_DIR`].
    WriteScratchFile(String, #[serde(with = "serde_bytes")] Vec<u8>),
    /// Starts tracking with a first scan, which becomes checkpoint 0. Changes that match one of the
    /// rules are never reported.
    Begin(Vec<IgnoreRule>),
    /// Scans the machine, and outputs the encoded [`ChangeSet`] since the previous scan.
    Scan,
    /// Makes the latest scan the checkpoint with this number, and discards all later checkpoints.
    Checkpoint(usize),
    /// Rolls the machine back to the checkpoint with this number. The status is 0 on success, and 1
    /// if that is not possible.
    RollBack(usize),
}

/// A rule that excludes irrelevant changes, such as those to log files, from the report.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct IgnoreRule {
    pub subject: Subject,
    /// The names to which the rule applies, as a pattern for [`glob_matches`].
    pub pattern: String,
    pub scope: IgnoreScope,
}

/// Which changes to the matching names a rule ignores.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum IgnoreScope {
    Everything,
    /// Ignores files that are added, removed or modified. Changes of permissions are still
    /// reported. An added or removed directory is also still reported, unless its parent matches
    /// the pattern too.
    Contents,
    /// Ignores only files that are written again with the same bytes.
    Rewrites,
}

/// The differences between two consecutive scans of a machine.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ChangeSet {
    pub changes: Vec<Change>,
    /// The number of changes that did not fit into `changes`.
    pub omitted: usize,
    /// Whether nothing changed at all, not even an ignored file.
    pub is_same: bool,
    /// Whether any process is running that no rule ignores.
    pub has_programs: bool,
    /// Whether such a process has started since the previous scan. A daemon's new child does not
    /// count.
    pub has_new_program: bool,
}

/// One change to a machine. Reports contain it as JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub subject: Subject,
    /// Identifies what changed, such as a file's path or a process's command line.
    pub name: String,
    pub how: ChangeKind,
    /// Details for the user, such as "0644 → 0600" or the lines that differ.
    pub detail: Option<String>,
}

/// The kind of thing that changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Subject {
    File,
    Unit,
    Process,
    Port,
    Mount,
    Route,
    Interface,
    Address,
    Sysctl,
    Hostname,
    Firewall,
    /// A rule of policy routing.
    Rule,
    Neighbour,
    /// A qdisc, a class or a filter of traffic control.
    Traffic,
    Module,
    /// A block device, or a swap area.
    Device,
    /// A System V message queue, semaphore set or shared memory segment.
    Ipc,
}

/// The way in which a thing changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    Added,
    Removed,
    /// A different thing now has the same name.
    Replaced,
    Content,
    /// A file was written again with the same bytes.
    Rewritten,
    Mode,
    Owner,
    /// A symbolic link points somewhere else.
    Target,
    /// Extended attributes changed, such as capabilities or ACLs.
    Attributes,
}

impl IgnoreRule {
    /// Returns whether the rule ignores a change. `is_directory` says that the change is the
    /// addition or removal of a directory.
    pub fn covers(&self, change: &Change, is_directory: bool) -> bool {
        if change.subject != self.subject || !glob_matches(&self.pattern, &change.name) {
            return false;
        }
        match self.scope {
            IgnoreScope::Everything => true,
            IgnoreScope::Rewrites => change.how == ChangeKind::Rewritten,
            IgnoreScope::Contents if is_directory => change
                .name
                .rsplit_once('/')
                .is_some_and(|(parent, _)| glob_matches(&self.pattern, parent)),
            IgnoreScope::Contents => {
                !matches!(change.how, ChangeKind::Mode | ChangeKind::Owner | ChangeKind::Attributes)
            }
        }
    }
}

/// Returns whether a name matches a pattern. `*` matches any text, including `/`, and `?` matches
/// any one character.
pub fn glob_matches(pattern: &str, name: &str) -> bool {
    let mut pattern = pattern.chars();
    let mut name = name.chars();
    // The rest of the pattern after the latest `*`, and the rest of the name after what it matched.
    let mut last_star = None;
    loop {
        let mut name_rest = name.clone();
        match (pattern.next(), name_rest.next()) {
            (Some('*'), _) => last_star = Some((pattern.clone(), name.clone())),
            (None, None) => return true,
            (Some(wanted), Some(found)) if wanted == '?' || wanted == found => name = name_rest,
            // On a mismatch, backtrack and let the latest `*` match one more character.
            _ => match &mut last_star {
                Some((star_pattern, star_name)) if !star_name.as_str().is_empty() => {
                    star_name.next();
                    pattern = star_pattern.clone();
                    name = star_name.clone();
                }
                _ => return false,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_matches_any_text_and_a_question_mark_one_character() {
        for (pattern, name) in [("*", ""), ("/var/*.log", "/var/a/b.log.log"), ("caf?", "café")] {
            assert!(glob_matches(pattern, name), "{pattern}");
        }
        for (pattern, name) in [("", "a"), ("*.log", "a.logs"), ("a?", "a")] {
            assert!(!glob_matches(pattern, name), "{pattern}");
        }
    }

    #[test]
    fn ignoring_contents_still_reports_permissions_and_top_directories() {
        let rule = IgnoreRule {
            subject: Subject::File,
            pattern: "/var/log/*".into(),
            scope: IgnoreScope::Contents,
        };
        let change = |name: &str, how| Change {
            subject: Subject::File,
            name: name.into(),
            how,
            detail: None,
        };
        assert!(rule.covers(&change("/var/log/a", ChangeKind::Content), false));
        assert!(!rule.covers(&change("/var/log/a", ChangeKind::Mode), false));
        assert!(!rule.covers(&change("/var/log/app", ChangeKind::Added), true));
        assert!(rule.covers(&change("/var/log/app/old", ChangeKind::Added), true));
        assert!(!rule.covers(&change("/etc/a", ChangeKind::Content), false));
    }
}
