//! Why a sandbox did not start and, where the host forbids it, how to change that.

use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

#[derive(Debug)]
pub enum Error {
    /// The host does not allow what a sandbox needs.
    Forbidden {
        step: String,
        cause: io::Error,
    },
    Setup {
        step: String,
        cause: io::Error,
    },
    /// The sandbox works, but its command could not be executed.
    Execute {
        program: PathBuf,
        cause: io::Error,
    },
}

/// Kernel settings that forbid sandboxes: the name, the value that forbids, and the fix.
const SETTINGS: [(&str, &str, &str); 3] = [
    ("user.max_user_namespaces", "0", "16384"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
];

impl Error {
    pub(crate) fn setup(step: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        Self::Setup { step: step.into(), cause: cause.into() }
    }

    /// What would mend the host.
    pub fn hint(&self) -> Option<String> {
        let Self::Forbidden { cause, .. } = self else { return None };
        if cause.raw_os_error() == Some(libc::ENOSYS) {
            return Some("sandboxes need Linux 5.12 or later".into());
        }
        let forbidding = SETTINGS.iter().find(|(name, forbids, _)| {
            let file = Path::new("/proc/sys").join(name.replace('.', "/"));
            fs::read_to_string(file).is_ok_and(|value| value.trim() == *forbids)
        });
        Some(match forbidding {
            Some((name, forbids, allows)) => {
                format!(
                    "{name} is {forbids} on this host; as root, run `sysctl -w {name}={allows}`"
                )
            }
            None => "allow user namespaces on this host; a Docker container needs `--security-opt \
                     seccomp=unconfined --security-opt apparmor=unconfined --security-opt \
                     systempaths=unconfined`, and a chroot cannot have them"
                .into(),
        })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Forbidden { step, cause } => {
                write!(f, "this host forbids the sandbox: cannot {step}: {cause}")
            }
            Self::Setup { step, cause } => {
                write!(f, "cannot set up the sandbox: cannot {step}: {cause}")
            }
            Self::Execute { program, cause } => {
                write!(f, "cannot execute {}: {cause}", program.display())
            }
        }
    }
}

impl std::error::Error for Error {}
