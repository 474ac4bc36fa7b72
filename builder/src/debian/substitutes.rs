//! Packages that take the place of Debian's, in a root that would have those.
//!
//! `pkgs.fromSource` is an object like that of `pkgs.NAME`, which also holds all that its source
//! package has built.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use store_core::{Context, Error, Result, StorePath};

use super::{Debian, Wanted, local, wanted};
use crate::{Builtin, Job, Verdict};

pub(crate) const BUILTIN: &str = "debian-rebuilt";
/// It holds NAME.deb for each package.
pub(super) const FOLDER: &str = "nix-support/substitutes";
/// An object that has this file gives way to another with the same package.
const FALLBACK: &str = "nix-support/fallback";

/// Makes the object that names `packages`, and holds those in `debs`.
pub(crate) struct Offer;

impl Builtin for Offer {
    fn may_refer_to(&self, job: &Job<'_>) -> Result<BTreeSet<StorePath>> {
        Ok(runtime_inputs(job)?.into_iter().collect())
    }

    fn run(&self, job: &Job<'_>) -> Result<Verdict> {
        wanted::Describe.run(job)?;
        let out = job.output("out")?;
        local::copy_in(job, &out.join(FOLDER))?;
        if job.derivation.variable("isFallback") == Some(b"1") {
            fs::write(out.join(FALLBACK), "").path_context("write", &out)?;
        }
        let inputs: String = runtime_inputs(job)?.iter().map(|it| format!("{it}\n")).collect();
        fs::write(out.join("nix-support/runtime-inputs"), inputs).path_context("write", &out)?;
        Ok(Verdict::Passed)
    }
}

fn runtime_inputs(job: &Job<'_>) -> Result<Vec<StorePath>> {
    job.derivation.variable("runtimeInputs").map_or(Ok(vec![]), |_| job.inputs("runtimeInputs"))
}

impl Debian {
    /// Chooses among the substitutes in `wanted`: those for which Debian's would be installed.
    pub(super) fn substitute(&self, mut wanted: Wanted) -> Result<Wanted> {
        let objects = std::mem::take(&mut wanted.substitutes);
        if objects.is_empty() {
            return Ok(wanted);
        }
        let installed = self.packages_of(&wanted.names(), &wanted)?;
        let mut best = BTreeMap::new();
        for object in objects {
            let is_fallback = self.store.real_path(&object).join(FALLBACK).exists();
            for (file, digest) in local::files(&self.store, &object, FOLDER)? {
                let name = file.trim_end_matches(".deb");
                match best.get(&file) {
                    _ if !installed.contains_key(name) => continue,
                    Some(&(rank, other)) if rank == is_fallback && other != digest => {
                        return Err(Error::input(format!(
                            "'{name}' is rebuilt in two ways, and a root can have only one"
                        )));
                    }
                    Some(&(rank, _)) if rank <= is_fallback => continue,
                    _ => best.insert(file.clone(), (is_fallback, digest)),
                };
                wanted.chosen.insert(file, object.clone());
            }
        }
        Ok(wanted)
    }
}
