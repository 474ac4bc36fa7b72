//! A small process that removes our mount if we die without doing so.
//!
//! The kernel leaves a FUSE mount in place when its server dies. `fusermount3`'s `auto_unmount`
//! would need that program for root too, and `user_allow_other` for everyone else.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use store_core::{Context, Result};

/// `read` returns when our end of the pipe closes, however we end. `statfs` is never cached, so it
/// fails on a dead mount, and succeeds if ours is gone and something else is there.
const SCRIPT: &str = r#"
trap '' HUP INT QUIT TERM
exec >/dev/null
read -r _
stat -f "$1" || umount -c -l "$1" || fusermount3 -uz "$1" || fusermount -uz "$1"
"#;

pub(super) struct Watcher(Child);

impl Watcher {
    /// `folder` is absolute. Returns once the watcher ignores the signals that would end us both.
    pub(super) fn start(folder: &Path) -> Result<Self> {
        let mut path = env::var_os("PATH").map_or_else(Default::default, |mut path| {
            path.push(":");
            path
        });
        path.push("/usr/bin:/bin:/usr/sbin:/sbin");
        let mut command = Command::new("/bin/sh");
        command.args(["-c", SCRIPT, "unmount"]).arg(folder).env("PATH", path).current_dir("/");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        // In a group of its own, it outlives a SIGKILL to ours.
        let mut watcher =
            Self(command.process_group(0).spawn().path_context("run", Path::new("/bin/sh"))?);
        let mut ready = watcher.0.stdout.take().expect("it was piped");
        std::io::copy(&mut ready, &mut std::io::sink()).context("start the mount's watcher")?;
        Ok(watcher)
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // `wait` closes the pipe first.
        _ = self.0.wait();
    }
}
