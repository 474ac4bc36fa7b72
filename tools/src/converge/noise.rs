//! The changes that count for nothing unless a spec says so. docs/converge.md has the same list.

use store_agent::tracking::{DESK, Subject};

use super::script::Script;

pub(super) const DEFAULTS: [(Subject, &[&str]); 4] = [
    (
        Subject::File,
        &[
            "/var/log/*",
            "/var/cache/*",
            "/var/lib/apt/lists/*",
            "/var/lib/apt/extended_states",
            "/var/lib/dpkg/lock*",
            "/var/lib/dpkg/triggers/Lock",
            "/var/lib/systemd/*",
            "/etc/.pwd.lock",
            "/run/lock/*",
            "/run/mount*",
            "/run/sudo*",
            "/run/utmp",
            "/tmp/systemd-private-*",
            "/var/tmp/systemd-private-*",
            "*/__pycache__*",
            "*/.ansible",
            "*/.ansible/*",
            "*/.wget-hsts",
        ],
    ),
    (
        Subject::Unit,
        &[
            "user*",
            "session-*",
            "run-*",
            "systemd-*named.service",
            "systemd-timedated.service",
            "systemd-localed.service",
        ],
    ),
    (
        Subject::Process,
        &["/usr/lib/systemd/systemd*", "(sd-*", "(udev-worker)", "/usr/bin/dbus-daemon *"],
    ),
    (Subject::Mount, &["/run/user/*", "/run/credentials/*"]),
];

pub(super) fn of(script: &Script) -> Vec<(Subject, String)> {
    let defaults = DEFAULTS.iter().filter(|_| script.ignore_defaults);
    let defaults =
        defaults.flat_map(|(subject, all)| all.iter().map(|it| (*subject, it.to_string())));
    let own = script.ignore.iter().flat_map(|(subject, all)| {
        // A folder stands for all that it holds.
        let names = all
            .iter()
            .map(|it| if *subject == Subject::File { it.trim_end_matches('/') } else { it });
        let inside =
            names.clone().filter(|_| *subject == Subject::File).map(|it| format!("{it}/*"));
        names.map(str::to_owned).chain(inside).map(|it| (*subject, it))
    });
    defaults.chain(own).chain([(Subject::Process, format!("*{DESK}*"))]).collect()
}
