//! Starts a shell process that removes a FUSE mount if this process dies without unmounting it.
//!
//! The kernel leaves a FUSE mount in place when its server dies. The mount option `auto_unmount`
//! solves the same problem, but it needs `fusermount3` even for the root user, and
//! `user_allow_other` in `/etc/fuse.conf` for everyone else.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use store_core::{Context, Result};

/// The script does three things:
///
/// - It ignores signals, and closes its stdout to tell this process that it is ready.
/// - It waits in `read` until this process closes the pipe or dies.
/// - It unmounts if `stat -f` fails. The kernel never caches that call, so it fails on a mount
///   whose server has died. If the mount is already gone, or another has replaced it, `stat -f`
///   succeeds and nothing is unmounted.
const SCRIPT: &str = r#"
trap '' HUP INT QUIT TERM
exec >/dev/null
read -r _
stat -f "$1" || umount -c -l "$1" || fusermount3 -uz "$1" || fusermount -uz "$1"
"#;

/// The running script. Dropping this value makes the script finish, and waits for it.
pub(super) struct CleanupProcess(Child);

impl CleanupProcess {
    /// Starts the script for the absolute path `mount_point`. Returns once the script ignores the
    /// signals that could otherwise kill it together with this process.
    pub(super) fn start(mount_point: &Path) -> Result<Self> {
        let mut path = OsString::new();
        if let Some(inherited) = env::var_os("PATH") {
            path.push(inherited);
            path.push(":");
        }
        path.push("/usr/bin:/bin:/usr/sbin:/sbin");
        let mut command = Command::new("/bin/sh");
        command.args(["-c", SCRIPT, "unmount"]).arg(mount_point).env("PATH", path).current_dir("/");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        // In its own process group, the script survives a SIGKILL that is sent to this process's
        // group.
        let mut process =
            Self(command.process_group(0).spawn().path_context("run", Path::new("/bin/sh"))?);
        let mut stdout = process.0.stdout.take().expect("stdout was piped");
        std::io::copy(&mut stdout, &mut std::io::sink())
            .context("start the mount's cleanup process")?;
        Ok(process)
    }
}

impl Drop for CleanupProcess {
    fn drop(&mut self) {
        // `wait` first closes the script's stdin, which ends its `read`.
        let _ = self.0.wait();
    }
}
