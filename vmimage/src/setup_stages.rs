//! Splits a machine's set-up (its files, users, jobs and so on) at the points where its boot is
//! snapshotted.
//!
//! The *agent*, a program that the `store` command runs inside the machine, applies the set-up. A
//! *job* is a background program that the machine declares. The *system snapshot* is taken after
//! systemd's early boot, in which only systemd's own units run. The *services snapshot* is taken when
//! systemd has started everything but the jobs. The *ready snapshot* is taken when the boot has
//! finished.
//!
//! A snapshot's cache key covers only the stages before it. So the later a piece of set-up is
//! applied, the more snapshots can still be used after that piece is edited.
//! docs/concepts/snapshots.md describes the snapshots.

use std::collections::BTreeSet;
use std::mem;

use store_agent::{DeclaredFile, FileContent, Job, JobStarter, Setup};

use crate::{EarlyBoot, Manifest};

const SYSTEMD_UNIT_DIRECTORIES: [&str; 3] =
    ["/etc/systemd/system/", "/usr/local/lib/systemd/system/", "/usr/lib/systemd/system/"];

/// A machine's set-up, in the order in which the agent applies it.
pub struct SetupStages {
    /// What systemd's early boot needs, which is applied before the system snapshot. This is empty
    /// for a machine that has no system snapshot.
    pub early: Setup,
    /// The rest of the set-up, except the jobs. It is applied before the services snapshot, or before
    /// the ready snapshot if the machine has no services snapshot.
    pub late: Setup,
    /// The unit files of a systemd machine's jobs, in the order in which the jobs start. They are created
    /// after the services snapshot. If this is empty, the machine has no services snapshot, and any unit
    /// files of jobs are in `late`.
    pub job_units: Vec<DeclaredFile>,
    /// The jobs that the agent is told about after the ready snapshot.
    pub jobs: Vec<Job>,
}

impl SetupStages {
    /// Splits the set-up of `manifest`. `early_boot` is `None` for a machine without a system snapshot.
    pub fn new(manifest: &Manifest, early_boot: Option<&EarlyBoot>) -> Self {
        let mut early = Setup::default();
        let mut late = manifest.setup.clone();
        let mut job_units = Vec::new();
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
            // The held units are all started together, which is wrong for a job that has to wait.
            let starts_later = |name: &String| {
                late.jobs
                    .iter()
                    .any(|job| job.name == *name && job.started_by != JobStarter::Systemd)
            };
            if !manifest.jobs.iter().any(starts_later) {
                job_units = take_job_units(&mut late, &manifest.jobs);
            }
        }
        let jobs = mem::take(&mut late.jobs);
        Self { early, late, job_units, jobs }
    }

    /// Returns the sorted names of the systemd units that the files in `late` define or extend.
    pub fn late_units(&self) -> Vec<String> {
        unit_names(&self.late.files)
    }

    /// Returns the sorted names of the units in `job_units`.
    pub fn job_unit_names(&self) -> Vec<String> {
        unit_names(&self.job_units)
    }
}

fn unit_names(files: &[DeclaredFile]) -> Vec<String> {
    let units: BTreeSet<_> = files.iter().filter_map(|file| unit_of_file(&file.path)).collect();
    units.into_iter().map(str::to_owned).collect()
}

/// Removes the unit files of the jobs called `names` from `setup`, and returns them. Takes nothing if any
/// of those jobs may be needed before the machine's other services have started.
fn take_job_units(setup: &mut Setup, names: &[String]) -> Vec<DeclaredFile> {
    let unit_path = |name: &String| format!("/etc/systemd/system/{name}.service");
    let mut units = Vec::new();
    for (position, name) in names.iter().enumerate() {
        let Some(unit) = setup.files.iter().find(|file| file.path == unit_path(name)) else {
            return Vec::new();
        };
        let FileContent::Text { text, .. } = &unit.content else { return Vec::new() };
        // The jobs are started one by one, so none may refer to a later job.
        let needs_later_job =
            names[position + 1..].iter().any(|later| has_word(text, &format!("{later}.service")));
        if text.contains("\nBefore=") || needs_later_job || name.contains(['@', ':', '\\']) {
            return Vec::new();
        }
        units.push(unit.clone());
    }

    let is_read_by_systemd =
        |file: &&DeclaredFile| file.path.starts_with("/etc/systemd/") || file.path == "/etc/fstab";
    let other_files =
        setup.files.iter().filter(is_read_by_systemd).filter(|file| !units.contains(file));
    let file_texts = other_files.filter_map(|file| match &file.content {
        FileContent::Text { text, .. } | FileContent::Unit(text) => Some(text),
        _ => None,
    });
    let mut texts = file_texts.chain(setup.scripts.iter().map(|script| &script.text));
    if texts.any(|text| names.iter().any(|name| has_word(text, name))) {
        return Vec::new();
    }
    setup.files.retain(|file| !units.contains(file));
    units
}

/// Returns whether `word` occurs in `text` with no letter or digit next to it.
fn has_word(text: &str, word: &str) -> bool {
    text.match_indices(word).any(|(start, _)| {
        !text[..start].ends_with(char::is_alphanumeric)
            && !text[start + word.len()..].starts_with(char::is_alphanumeric)
    })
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
    fn jobs_stay_in_the_boot_if_it_may_need_them() {
        let unit = |name: &str, text: &str| DeclaredFile {
            path: format!("/etc/systemd/system/{name}.service"),
            content: FileContent::Text { text: text.into(), mode: 0o644 },
            owner: None,
        };
        let names = ["b".into(), "a".into()];
        let files = vec![unit("a", "[Unit]\nAfter=b.service\n"), unit("b", ""), unit("other", "")];
        let mut setup = Setup { files: files.clone(), ..Setup::default() };
        assert_eq!(take_job_units(&mut setup, &names), [files[1].clone(), files[0].clone()]);
        assert_eq!(setup.files, files[2..]);

        for [a, b, other] in [
            ["[Unit]\nBefore=other.service\n", "", ""],
            ["", "[Unit]\nAfter=a.service\n", ""],
            ["", "", "[Service]\nExecStart=systemctl start b\n"],
        ] {
            setup.files = vec![unit("a", a), unit("b", b), unit("other", other)];
            assert_eq!((take_job_units(&mut setup, &names).len(), setup.files.len()), (0, 3));
        }
    }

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
