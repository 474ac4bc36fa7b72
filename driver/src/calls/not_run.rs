//! Distinguishes a command that has really failed from a command that could not be run at all.
//!
//! A test script that expects `curl` to fail has checked nothing if the machine has no curl. The
//! exit status alone does not show that: even with `pipefail`, `curl x | grep y` ends with grep's
//! status. So the command gets a prelude that makes bash report such problems, and this module
//! examines the command's error messages.

use std::fmt::{self, Display};

use store_agent::RUN_FALLBACK_PROGRAM;

/// The end of bash's function `command_not_found_handle`. It reports a missing program even if the command
/// redirects its standard error, of which the variable `_stderr` has a copy.
const REPORT_MISSING: &str = r#"echo "bash: $1: command not found" >&$_stderr; return 127"#;
/// Makes the status 126 or 127 of any stage the status of a failed pipeline.
const CHECK_PIPELINES: &str = r#"set -E; trap 'for _status in "${PIPESTATUS[@]}"; do case $_status in 126|127) exit $_status; esac; done' ERR EXIT"#;

/// The text before and after a program's name in the messages of tools that start other programs.
const MISSING_PROGRAM_MESSAGES: [(&str, &str); 6] = [
    // bash and sudo
    (": ", ": command not found"),
    // timeout, nohup, chroot and stdbuf
    (": failed to run command ", ": No such file or directory"),
    // runuser, setpriv, nsenter and unshare
    (": failed to execute ", ": No such file or directory"),
    // ip netns exec
    ("exec of ", " failed: No such file or directory"),
    ("env: ", ": No such file or directory"),
    ("xargs: ", ": No such file or directory"),
];

/// Debian's packages with the programs that tests often use. A package is listed without programs
/// if it has only a program of its own name.
const PACKAGES: &[(&str, &[&str])] = &[
    ("apache2-utils", &["ab", "htpasswd"]),
    ("bind9-dnsutils", &["dig", "nslookup"]),
    ("bind9-host", &["host"]),
    ("curl", &[]),
    ("fping", &[]),
    ("git", &[]),
    ("iproute2", &["bridge", "ip", "ss", "tc"]),
    ("iptables", &["ip6tables", "iptables"]),
    ("iputils-ping", &["ping", "ping6"]),
    ("jq", &[]),
    ("lsof", &[]),
    ("mariadb-client", &["mariadb"]),
    ("mount", &["losetup", "mount", "swapon", "umount"]),
    ("ncat", &[]),
    ("net-tools", &["arp", "ifconfig", "netstat", "route"]),
    ("netcat-openbsd", &["nc", "netcat"]),
    ("nftables", &["nft"]),
    ("nmap", &[]),
    ("openssh-client", &["scp", "sftp", "ssh", "ssh-keygen", "ssh-keyscan"]),
    ("openssl", &[]),
    ("postgresql-client", &["pg_isready", "psql"]),
    ("procps", &["free", "pgrep", "pkill", "ps", "sysctl"]),
    ("psmisc", &["fuser", "killall"]),
    ("python3", &[]),
    ("redis-tools", &["redis-cli"]),
    ("rsync", &[]),
    ("socat", &[]),
    ("sudo", &[]),
    ("tcpdump", &[]),
    ("traceroute", &[]),
    ("wget", &[]),
];

/// Why a command, or a part of it, did not run.
#[derive(Debug, PartialEq)]
pub(super) enum NotRunReason {
    /// An error message names this program as missing.
    MissingProgram(String),
    /// Status 127, with no message that names the program.
    NotFound,
    /// Status 126.
    NotExecutable,
    /// A syntax error, or a variable that is not set.
    RejectedByBash,
}

/// Returns `command` with a first line that makes bash reveal what [`NotRunReason::detect`] looks
/// for.
pub(super) fn with_detection(command: &str) -> String {
    let prelude = format!(
        "exec {{_stderr}}>&2; command_not_found_handle() {{ {RUN_FALLBACK_PROGRAM}; {REPORT_MISSING}; }}"
    );
    // Add the trap only for pipelines, because a trap stops bash from replacing itself with the
    // last command. If bash stays alive, `pgrep -f NAME` matches bash's own command line.
    if has_pipeline(command) {
        format!("{prelude}; {CHECK_PIPELINES}\n{command}")
    } else {
        format!("{prelude}\n{command}")
    }
}

/// Whether `command` has a `|` that is neither quoted nor a part of `||`.
fn has_pipeline(command: &str) -> bool {
    let mut characters = command.chars().peekable();
    let mut open_quote = None;
    while let Some(character) = characters.next() {
        match (character, open_quote) {
            ('\\', None | Some('"')) => {
                // A backslash escapes the next character.
                characters.next();
            }
            ('\'' | '"', None) => open_quote = Some(character),
            ('|', None) if characters.next_if_eq(&'|').is_none() => return true,
            _ if open_quote == Some(character) => open_quote = None,
            _ => {}
        }
    }
    false
}

impl NotRunReason {
    /// Examines a failed command's status and its error messages. Returns `None` if the command has
    /// really run.
    pub(super) fn detect(status: i32, messages: &str) -> Option<Self> {
        if let Some(program) = messages.lines().find_map(missing_program) {
            return Some(Self::MissingProgram(program.to_owned()));
        }
        if messages.lines().any(is_rejection_by_bash) {
            return Some(Self::RejectedByBash);
        }
        match status {
            126 => Some(Self::NotExecutable),
            127 => Some(Self::NotFound),
            _ => None,
        }
    }
}

/// Returns the program that one line of error messages reports as missing.
fn missing_program(line: &str) -> Option<&str> {
    let between = |(before, after): &(&str, &str)| {
        line.strip_suffix(after)?.rsplit_once(before).map(|(_, program)| program)
    };
    let program = MISSING_PROGRAM_MESSAGES.iter().find_map(between).or_else(|| {
        // dash writes "sh: 1: curl: not found".
        let (place, program) = line.strip_suffix(": not found")?.rsplit_once(": ")?;
        place.rsplit_once(": ")?.1.parse::<u32>().ok().map(|_| program)
    });
    program.map(|program| program.trim_matches(['\'', '"', '‘', '’']))
}

/// Whether a line is bash's message about a syntax error, or about a variable that is not set.
fn is_rejection_by_bash(line: &str) -> bool {
    let Some(message) = line.strip_prefix("/bin/bash: ") else { return false };
    message.starts_with("-c: line ") || message.ends_with(": unbound variable")
}

/// Returns the Debian package that has a program, if it is one of the well-known [`PACKAGES`].
fn package_of(program: &str) -> Option<&'static str> {
    let name = program.rsplit('/').next()?;
    let has_program = |(package, programs): &&(&str, &[&str])| {
        programs.contains(&name) || (programs.is_empty() && *package == name)
    };
    PACKAGES.iter().find(has_program).map(|(package, _)| *package)
}

impl NotRunReason {
    /// Describes the reason for a machine that runs a container image, to which no package can be added.
    pub(super) fn describe_for_image(&self) -> String {
        match self {
            Self::MissingProgram(program) => format!("the image has no {program}"),
            Self::NotFound => "a program was not found in the image (status 127)".into(),
            other => other.to_string(),
        }
    }
}

impl Display for NotRunReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const OPTION: &str = "environment.systemPackages";
        match self {
            Self::MissingProgram(program) => match package_of(program) {
                Some(package) => {
                    write!(f, "{program} was not found; add pkgs.{package} to {OPTION}")
                }
                None => write!(
                    f,
                    "{program} was not found; add its package to {OPTION} \
                     (`apt-file search bin/{}` names the package)",
                    program.rsplit('/').next().unwrap_or(program)
                ),
            },
            Self::NotFound => {
                write!(f, "a program was not found (status 127); add its package to {OPTION}")
            }
            Self::NotExecutable => write!(f, "a program could not be executed (status 126)"),
            Self::RejectedByBash => write!(f, "bash has rejected it"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// Runs a failing command with the host's bash, with the options that a machine uses, and
    /// checks what is detected.
    #[track_caller]
    fn check(command: &str, expected: Option<NotRunReason>) {
        let mut bash = Command::new("/bin/bash");
        bash.env_clear().env("PATH", "/usr/bin:/bin");
        let line = with_detection(command);
        let output = bash.args(["-euo", "pipefail", "-c", "--", &line]).output().unwrap();
        let status = output.status.code().unwrap();
        let messages = String::from_utf8(output.stderr).unwrap();
        assert_ne!(status, 0, "{command}");
        assert_eq!(NotRunReason::detect(status, &messages), expected, "{command}");
    }

    #[test]
    fn a_missing_program_is_named_whatever_the_status_is() {
        for command in [
            "nosuch",
            "nosuch 2>/dev/null",
            "nosuch | grep -q z",
            "nosuch 2>&1 | grep -q z",
            "{ test \"$(nosuch)\" = z; } 2>/dev/null",
            "if nosuch; then true; else false; fi",
            "sh -c 'nosuch | grep -q z'",
            "bash -c 'nosuch | grep -q z'",
            "timeout 60 nosuch || false",
            "env nosuch || false",
        ] {
            check(command, Some(NotRunReason::MissingProgram("nosuch".into())));
        }
    }

    #[test]
    fn other_commands_that_do_not_run_are_detected() {
        check("/no/such", Some(NotRunReason::NotFound));
        check("/no/such | grep -q z && true", Some(NotRunReason::NotFound));
        check("(timeout 60 nosuch 2>/dev/null | grep -q z)", Some(NotRunReason::NotFound));
        check("/etc/passwd", Some(NotRunReason::NotExecutable));
        check("/etc/passwd | grep -q z", Some(NotRunReason::NotExecutable));
        check("if then", Some(NotRunReason::RejectedByBash));
        check("echo 'open", Some(NotRunReason::RejectedByBash));
        check("test -e $UNSET", Some(NotRunReason::RejectedByBash));
    }

    #[test]
    fn a_real_failure_is_a_failure() {
        for command in [
            "false | true",
            "true | grep z",
            "command -v nosuch",
            "type nosuch",
            "cat /no/such",
            "cat </no/such",
            "echo 'key: not found' >&2; exit 3",
            // It succeeds if bash is still there as the parent of grep.
            "grep -qE 'bash|dash' /proc/$$/comm",
        ] {
            check(command, None);
        }
    }

    #[test]
    fn the_package_is_named() {
        let message = |program: &str| NotRunReason::MissingProgram(program.into()).to_string();
        assert!(message("curl").contains("add pkgs.curl to"));
        assert!(message("/usr/bin/ping").contains("add pkgs.iputils-ping to"));
        assert!(message("procps").contains("apt-file search bin/procps"));
    }
}
