//! Whether this host lets this user mount FUSE file systems, and what to do if not.

use std::env;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use rustix::thread::CapabilitySet;
use store_core::{Error, Result};

const DEVICE: &str = "/dev/fuse";

/// The setuid programs that mount for ordinary users, in the order in which `fuser` tries them.
const HELPERS: [&str; 2] = ["fusermount3", "fusermount"];

/// Fails, naming the fix, if the host lacks something that a [`Mount`](super::Mount) needs.
pub fn check_fuse() -> Result<()> {
    // Even `fusermount3` opens the device with its caller's rights.
    if let Err(cause) = File::options().read(true).write(true).open(DEVICE) {
        let hint = match cause.raw_os_error().map(rustix::io::Errno::from_raw_os_error) {
            Some(rustix::io::Errno::ACCESS) => "as root, run `chmod 666 /dev/fuse`",
            _ => "as root, run `modprobe fuse`; give a container `--device /dev/fuse`",
        };
        return Err(Error::host(format!("cannot open {DEVICE}: {cause}")).hint(hint));
    }
    if may_mount() || HELPERS.iter().any(|helper| is_installed(helper)) {
        return Ok(());
    }
    Err(Error::host("mounting without privileges needs fusermount3, which is not installed")
        .hint("as root, run `apt-get install fuse3`"))
}

/// Explains a mount that failed although [`check_fuse`] had passed.
pub(super) fn refusal(folder: &Path, cause: &io::Error) -> Error {
    let message = format!("cannot mount on {}: {}", folder.display(), cause.to_string().trim());
    if !may_mount() && rustix::fs::access(folder, Access::WRITE_OK).is_err() {
        Error::input(message).hint("choose a folder that you can write")
    } else if cause.kind() == ErrorKind::NotFound {
        Error::host(message).hint("as root, run `apt-get install fuse3`")
    } else {
        Error::host(message).hint(
            "fusermount3 must be setuid root, and AppArmor may confine it to home folders and \
             /tmp; give a container `--cap-add SYS_ADMIN`",
        )
    }
}

fn may_mount() -> bool {
    let capabilities = rustix::thread::capabilities(None);
    capabilities.is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}

fn is_installed(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut folders = env::split_paths(&path).chain(["/sbin", "/bin"].map(PathBuf::from));
    folders.any(|folder| rustix::fs::access(folder.join(program), Access::EXEC_OK).is_ok())
}
