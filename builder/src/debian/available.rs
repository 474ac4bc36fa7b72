//! Makes an apt repository, from which a guest installs packages without a network.

use std::fs;

use store_core::{Context, HashAlgorithm, Result, files, hash_file};

use super::control::Control;
use super::{archive, local};
use crate::{Builtin, Job, Verdict};

pub(crate) const BUILTIN: &str = "debian-gather";

/// Copies the packages that a job has in `debs` and `local` into one folder, and lists them.
pub(crate) struct Gather;

impl Builtin for Gather {
    fn run(&self, job: &Job<'_>) -> Result<Verdict> {
        let (out, mut list) = (job.output("out")?, String::new());
        files::create_folder(&out)?;
        for (name, deb) in local::all_files(job)? {
            let (control, copy) = (archive::control(&deb)?, out.join(&name));
            let size = fs::copy(&deb, &copy).path_context("copy", &deb)?;
            files::set_mode(&copy, 0o644)?;
            let hash = hash_file(&copy, HashAlgorithm::Sha256)?.to_nix_base16_string();
            let hash = hash.trim_start_matches("sha256:");
            list += &format!(
                "{}Filename: ./{name}\nSize: {size}\nSHA256: {hash}\n\n",
                Control::for_index(&control)
            );
        }
        fs::write(out.join("Packages"), list).path_context("write", &out).map(|()| Verdict::Passed)
    }
}
