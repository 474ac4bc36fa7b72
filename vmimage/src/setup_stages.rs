//! Splits a machine's set-up (its files, users, jobs and so on) at the points where its boot is
//! snapshotted.
//!
//! The *agent*, which `store` runs inside the machine, applies the set-up. A *job* is a background
//! program that the machine declares. The *system snapshot* is taken after systemd's early boot, in
//! which only systemd's own units run. The *ready snapshot* is taken when the boot has finished.
//!
//! A snapshot's cache key covers only the stages before it. So the later a piece of set-up is
//! applied, the more snapshots can still be used after that piece is edited.
//! docs/concepts/snapshots.md describes the snapshots.

use std::collections::BTreeSet;
use std::mem;

use store_agent::{DeclaredFile, Job, Setup};

use crate::{EarlyBoot, Manifest};

const SYSTEMD_UNIT_DIRECTORIES: [&str; 3] =
    ["/etc/systemd/system/", "/usr/local/lib/systemd/system/", "/usr/lib/systemd/system/"];

/// A machine's set-up, in the order in which the agent applies it.
pub struct SetupStages {
    /// What systemd's early boot needs, which is applied before the system snapshot. This is empty
    /// for a machine that has no system snapshot.
    pub early: Setup,
    /// Everything else except the jobs, which is applied before the ready snapshot.
    pub late: Setup,
    /// The jobs, which the agent starts after the ready snapshot.
    pub jobs: Vec<Job>,
}

impl SetupStages {
    /// Splits the set-up of `manifest`. Pass `None` for a machine that has no system snapshot.
    pub fn new(manifest: &Manifest, early_boot: Option<&EarlyBoot>) -> Self {
        let mut early = Setup::default();
        let mut late = manifest.setup.clone();
        if let Some(early_boot) = early_boot {
            // A file with an owner must wait, because that user may not exist yet.
            let is_early = |file: &mut DeclaredFile| {
                file.owner.is_none()
                    && early_boot.reads.iter().any(|prefix| file.path.starts_with(prefix))
            };
            early.files = late.files.extract_if(.., is_early).collect();
            early.modules = mem::take(&mut late.modules);
            early.host_name = late.host_name.clone();
            early.modprobe = late.modprobe.clone();
        }
        let jobs = mem::take(&mut late.jobs);
        Self { early, late, jobs }
    }

    /// Returns the sorted names of the systemd units that the files in `late` define or extend.
    pub fn late_units(&self) -> Vec<String> {
        let units: BTreeSet<_> =
            self.late.files.iter().filter_map(|file| unit_of_file(&file.path)).collect();
        units.into_iter().map(str::to_owned).collect()
    }
}

/// Returns the unit that the file at `path` defines, or extends from a directory such as `UNIT.d/`
/// or `UNIT.wants/`.
fn unit_of_file(path: &str) -> Option<&str> {
    let relative =
        SYSTEMD_UNIT_DIRECTORIES.iter().find_map(|directory| path.strip_prefix(directory))?;
    let Some((subdirectory, _)) = relative.split_once('/') else { return Some(relative) };
    let (unit, _) = subdirectory.rsplit_once('.')?;
    Some(unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unit_files_and_drop_ins_are_attributed_to_their_unit() {
        for (path, unit) in [
            ("/etc/systemd/system/a.service", Some("a.service")),
            ("/usr/lib/systemd/system/a.service.d/10.conf", Some("a.service")),
            ("/etc/systemd/system/b.target.wants/a.service", Some("b.target")),
            ("/etc/systemd/journald.conf", None),
        ] {
            assert_eq!(unit_of_file(path), unit, "{path}");
        }
    }
}
