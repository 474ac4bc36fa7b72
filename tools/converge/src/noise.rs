//! The changes that count for nothing unless a spec says so. docs/guides/converge.md has the same list.

use store_agent::tracking::{DESK, Ignore, Scope, Subject};

use super::script::Script;

pub(super) const DEFAULTS: [(Subject, Scope, &[&str]); 7] = [
    (
        Subject::File,
        Scope::Everything,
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
    (Subject::File, Scope::Contents, &["/var/log/*", "/var/cache/*", "/run/lock/*"]),
    (Subject::File, Scope::Rewrites, &["/var/lib/apt/extended_states", "/var/lib/systemd/*"]),
    (
        Subject::Unit,
        Scope::Everything,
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
        Scope::Everything,
        &[
            "/usr/lib/systemd/systemd*",
            "(sd-*",
            "(udev-worker)",
            "/usr/bin/dbus-daemon * --systemd-activation*",
        ],
    ),
    (Subject::Mount, Scope::Everything, &["/run/user/*", "/run/credentials/*"]),
    // Listing sockets loads these.
    (Subject::Module, Scope::Everything, &["*_diag"]),
];

pub(super) fn of(script: &Script) -> Vec<Ignore> {
    let mut all = Vec::new();
    let mut add = |subject, scope, pattern: String| all.push(Ignore { subject, scope, pattern });
    for (subject, scope, patterns) in DEFAULTS.into_iter().filter(|_| script.ignore_defaults) {
        for pattern in patterns {
            add(subject, scope, pattern.to_string());
        }
    }
    for (&subject, patterns) in &script.ignore {
        for pattern in patterns {
            if subject == Subject::File {
                // A folder stands for all that it holds.
                let path = pattern.trim_end_matches('/');
                add(subject, Scope::Everything, path.to_owned());
                add(subject, Scope::Everything, format!("{path}/*"));
            } else {
                add(subject, Scope::Everything, pattern.clone());
            }
        }
    }
    add(Subject::Process, Scope::Everything, format!("*{DESK}*"));
    all
}
