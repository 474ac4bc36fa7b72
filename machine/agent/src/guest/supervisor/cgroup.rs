//! Creates and removes a container's control group. systemd does not start unless it owns a control
//! group.
//!
//! This code runs in the *supervisor*, which is the process on the host that starts each boot of
//! one container.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::Pid;
use store_agent::container::IdMapping;

use super::rootfs;
use crate::{OperationContext, Result};

/// The files whose owner must change, along with the directory's, to delegate a group. See
/// cgroups(7).
const DELEGATED_FILES: [&str; 3] = ["cgroup.procs", "cgroup.subtree_control", "cgroup.threads"];

/// The directory of a control group.
pub(super) struct Cgroup(PathBuf);

impl Cgroup {
    /// Creates a group under `parent`, and delegates it to the container's root user.
    pub(super) fn create(parent: &Path, ids: IdMapping) -> Result<Self> {
        let cgroup = Self(parent.join(format!("store-{}", std::process::id())));
        // An earlier supervisor with the same process ID may have been killed, and left its group
        // behind.
        cgroup.remove();
        fs::create_dir(&cgroup.0).context("create a control group")?;
        for file in DELEGATED_FILES {
            rootfs::chown_to_root(&cgroup.0.join(file), ids)?;
        }
        rootfs::chown_to_root(&cgroup.0, ids)?;
        Ok(cgroup)
    }

    pub(super) fn add_process(&self, process: Pid) -> Result<()> {
        fs::write(self.0.join("cgroup.procs"), process.to_string()).context("enter a control group")
    }

    /// Removes the group, and the groups that the container has created in it. They must have no
    /// processes left.
    pub(super) fn remove(&self) {
        let mut groups = vec![self.0.clone()];
        let mut next = 0;
        while let Some(directory) = groups.get(next) {
            let entries = fs::read_dir(directory).into_iter().flatten().flatten();
            groups.extend(entries.map(|entry| entry.path()).filter(|path| path.is_dir()));
            next += 1;
        }
        // The kernel removes only groups that have no children, so the deepest go first.
        for group in groups.iter().rev() {
            let _ = fs::remove_dir(group);
        }
    }
}
