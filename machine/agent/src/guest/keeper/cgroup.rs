//! The control group of a container, without which systemd does not start.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::Pid;
use store_agent::container::Ids;

use super::stage;
use crate::{Context, Result};

/// What cgroups(7) has a group's new owner get, beside its folder.
const DELEGATED: [&str; 3] = ["cgroup.procs", "cgroup.subtree_control", "cgroup.threads"];

pub(super) struct Cgroup(PathBuf);

impl Cgroup {
    pub(super) fn create(parent: &Path, ids: Ids) -> Result<Self> {
        let cgroup = Self(parent.join(format!("store-{}", std::process::id())));
        // A keeper of this number may have been killed.
        cgroup.remove();
        fs::create_dir(&cgroup.0).to("create a control group")?;
        DELEGATED.iter().chain(&[""]).try_for_each(|it| stage::give(&cgroup.0.join(it), ids))?;
        Ok(cgroup)
    }

    pub(super) fn admit(&self, process: Pid) -> Result<()> {
        fs::write(self.0.join("cgroup.procs"), process.to_string()).to("enter a control group")
    }

    /// With those that the container has made in it. None of them has a process.
    pub(super) fn remove(&self) {
        let (mut all, mut next) = (vec![self.0.clone()], 0);
        while let Some(folder) = all.get(next) {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            all.extend(entries.map(|entry| entry.path()).filter(|path| path.is_dir()));
            next += 1;
        }
        all.iter().rev().for_each(|folder| _ = fs::remove_dir(folder));
    }
}
