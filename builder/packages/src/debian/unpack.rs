//! The built-in builder `debian-unpack`, which extracts the files of Debian packages without installing
//! them.

use store_builder::{Activity, BuildJob, Builtin, ProgressTask, Verdict};
use store_core::{Derivation, Result};

use super::{deb_file, local};

pub(super) const BUILTIN: &str = "debian-unpack";

/// Extracts the derivation's [input packages](local::input_debs) into its output directory. None of their
/// maintainer scripts runs.
pub(super) struct UnpackDebs;

impl Builtin for UnpackDebs {
    fn task(&self, derivation: &Derivation) -> ProgressTask {
        ProgressTask { activity: Activity::Unpack, name: derivation.name.clone() }
    }

    fn run(&self, job: &BuildJob<'_>) -> Result<Verdict> {
        let debs: Vec<_> = local::input_debs(job)?.into_iter().map(|deb| deb.path).collect();
        deb_file::extract_all(&debs, &job.output("out")?)?;
        Ok(Verdict::Passed)
    }
}
