//! Splits a machine's set-up where its snapshots are taken, so that each depends on little.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use store_agent::{File, Job, Setup};

use crate::Manifest;

const UNIT_FOLDERS: [&str; 3] =
    ["/etc/systemd/system/", "/usr/local/lib/systemd/system/", "/usr/lib/systemd/system/"];

/// What systemd does before the system snapshot. `lib/machine/early-boot.nix` decides it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EarlyBoot {
    /// Units that need no target.
    pub units: Vec<String>,
    /// Units that are started after those, without the targets that they require.
    pub services: Vec<String>,
    /// How the paths of the files start that it reads.
    pub reads: Vec<String>,
    /// Whether the rest of the set-up may change what systemd's generators have read.
    #[serde(skip_serializing)]
    pub needs_reload: bool,
}

pub struct Stages {
    /// Empty for a machine that has no early boot.
    pub early: Setup,
    /// Without the jobs.
    pub late: Setup,
    /// The agent starts these after the ready snapshot.
    pub jobs: Vec<Job>,
}

impl Stages {
    pub fn new(manifest: &Manifest, early_boot: Option<&EarlyBoot>) -> Self {
        let (mut early, mut late) = (Setup::default(), manifest.setup.clone());
        if let Some(EarlyBoot { reads, .. }) = early_boot {
            // An owner may be a user that does not exist yet.
            let is_early = |file: &mut File| {
                file.owner.is_none() && reads.iter().any(|start| file.path.starts_with(start))
            };
            early.files = late.files.extract_if(.., is_early).collect();
            early.modules = std::mem::take(&mut late.modules);
            (early.host_name, early.modprobe) = (late.host_name.clone(), late.modprobe.clone());
        }
        Self { jobs: std::mem::take(&mut late.jobs), early, late }
    }

    /// The units that the late files define or add to.
    pub fn late_units(&self) -> Vec<String> {
        let units = self.late.files.iter().filter_map(|file| {
            let inside = UNIT_FOLDERS.iter().find_map(|folder| file.path.strip_prefix(folder))?;
            Some(match inside.split_once('/') {
                Some((folder, _)) => folder.rsplit_once('.')?.0,
                None => inside,
            })
        });
        units.collect::<BTreeSet<_>>().into_iter().map(str::to_owned).collect()
    }
}
