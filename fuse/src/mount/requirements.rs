//! Checks whether the current user can mount FUSE file systems on this host, and suggests a fix if
//! not.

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

/// Fails if the host lacks something that a [`FuseMount`](super::FuseMount) needs. The error's hint
/// says how to fix it.
pub fn check_fuse() -> Result<()> {
    // Even `fusermount3` opens the device with its caller's permissions.
    if let Err(cause) = File::options().read(true).write(true).open(DEVICE) {
        let hint = match cause.raw_os_error().map(rustix::io::Errno::from_raw_os_error) {
            Some(rustix::io::Errno::ACCESS) => "as root, run `chmod 666 /dev/fuse`",
            _ => "as root, run `modprobe fuse`, or start your container with `--device /dev/fuse`",
        };
        return Err(Error::host(format!("cannot open {DEVICE}: {cause}"))
            .with_source(cause)
            .hint(hint));
    }
    if has_cap_sys_admin() || HELPERS.iter().any(|helper| is_installed(helper)) {
        return Ok(());
    }
    Err(Error::host("mounting without privileges needs fusermount3, which is not installed")
        .hint("as root, run `apt-get install fuse3`"))
}

/// Creates the error for a mount that failed although [`check_fuse`] had succeeded.
pub(super) fn mount_error(directory: &Path, cause: &io::Error) -> Error {
    let message = format!("cannot mount on {}: {}", directory.display(), cause.to_string().trim());
    if !has_cap_sys_admin() && rustix::fs::access(directory, Access::WRITE_OK).is_err() {
        Error::input(message).hint("choose a directory that you can write to")
    } else if cause.kind() == ErrorKind::NotFound {
        Error::host(message).hint("as root, run `apt-get install fuse3`")
    } else {
        Error::host(message).hint(
            "fusermount3 must be setuid root, and AppArmor may confine it to home directories and \
             /tmp; if this is a container, start it with `--cap-add SYS_ADMIN`",
        )
    }
}

/// Returns whether this process may call `mount` itself, without a setuid helper.
fn has_cap_sys_admin() -> bool {
    let capabilities = rustix::thread::capabilities(None);
    capabilities.is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}

fn is_installed(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut directories = env::split_paths(&path).chain(["/sbin", "/bin"].map(PathBuf::from));
    directories
        .any(|directory| rustix::fs::access(directory.join(program), Access::EXEC_OK).is_ok())
}
