//! The rules for changes to a machine that do not count as changes made by an action.
//!
//! Package managers, systemd and the tools under test touch locks, caches and logs on every run.
//! Without these rules, `store converge` would report every action (a shell command, Puppet
//! resource or Ansible task) as not idempotent. The rules are applied by the agent, the program
//! that `store` runs in the machine.

use store_agent::tracking::{IgnoreRule, IgnoreScope, SCRATCH_DIR, Subject};

use crate::script::ConfigScript;

/// What is ignored unless the user sets `ignore.defaults = false`. Each entry has the kind of
/// thing, the kind of change, and the patterns of names. A test checks that the manual lists the
/// same patterns.
///
/// `Contents` ignores added, removed and modified files, but not changed permissions. `Rewrites`
/// ignores only files that are written again with the same bytes.
pub(super) const DEFAULT_PATTERNS: [(Subject, IgnoreScope, &[&str]); 7] = [
    (
        Subject::File,
        IgnoreScope::Everything,
        &[
            "/var/lib/apt/lists/*",
            "/var/lib/dpkg/lock*",
            "/var/lib/dpkg/triggers/Lock",
            "/var/lib/systemd/catalog/*",
            "/var/lib/systemd/random-seed",
            "/var/lib/systemd/timers/*",
            "/var/lib/systemd/timesync/*",
            "/etc/.pwd.lock",
            "/run/mount",
            "/run/mount/*",
            "/run/sudo",
            "/run/sudo/*",
            "/run/utmp",
            "/run/xtables.lock",
            "/tmp/systemd-private-*",
            "/var/tmp/systemd-private-*",
            "*/__pycache__",
            "*/__pycache__/*",
            "*/.ansible",
            "*/.ansible/galaxy_*",
            "*/.ansible/tmp",
            "*/.ansible/tmp/*",
            "*/.wget-hsts",
        ],
    ),
    (Subject::File, IgnoreScope::Contents, &["/var/log/*", "/var/cache/*", "/run/lock/*"]),
    (Subject::File, IgnoreScope::Rewrites, &["/var/lib/apt/extended_states", "/var/lib/systemd/*"]),
    (
        Subject::Unit,
        IgnoreScope::Everything,
        &[
            "user@*.service",
            "user-runtime-dir@*.service",
            "session-*.scope",
            "run-user-*.mount",
            "run-credentials-*.mount",
            "systemd-hostnamed.service",
            "systemd-timedated.service",
            "systemd-localed.service",
        ],
    ),
    (
        Subject::Process,
        IgnoreScope::Everything,
        &[
            "/usr/lib/systemd/systemd*",
            "(sd-*",
            "(udev-worker)",
            "/usr/bin/dbus-daemon * --systemd-activation*",
        ],
    ),
    (Subject::Mount, IgnoreScope::Everything, &["/run/user/*", "/run/credentials/*"]),
    // The agent itself loads these kernel modules when it lists sockets.
    (Subject::Module, IgnoreScope::Everything, &["*_diag"]),
];

/// Returns the rules that the machine's agent applies while it tracks changes for `script`.
pub(super) fn rules_for(script: &ConfigScript) -> Vec<IgnoreRule> {
    let mut rules = Vec::new();
    let mut add =
        |subject, scope, pattern: String| rules.push(IgnoreRule { subject, scope, pattern });
    if script.ignore_defaults {
        for (subject, scope, patterns) in DEFAULT_PATTERNS {
            for pattern in patterns {
                add(subject, scope, pattern.to_string());
            }
        }
    }
    for (&subject, patterns) in &script.ignore {
        for pattern in patterns {
            if subject == Subject::File {
                // The pattern may name a directory, which includes everything in it.
                let path = pattern.trim_end_matches('/');
                add(subject, IgnoreScope::Everything, path.to_owned());
                add(subject, IgnoreScope::Everything, format!("{path}/*"));
            } else {
                add(subject, IgnoreScope::Everything, pattern.clone());
            }
        }
    }
    // Puppet and Ansible run inside the scripts in `helpers/`, whose processes must not count as
    // changes. Their command lines name the scratch directory, where `store` puts those scripts.
    add(Subject::Process, IgnoreScope::Everything, format!("*{SCRATCH_DIR}*"));
    rules
}
