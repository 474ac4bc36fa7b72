//! The built-in builder `debian-gather`, which creates an apt repository from which a machine under test
//! can install packages without a network.

use std::fs;

use store_builder::{BuildJob, Builtin, Verdict};
use store_core::{Context, HashAlgorithm, Result, files, hash_file};

use super::deb_file;
use super::local::{self, DebFile};

pub(super) const BUILTIN: &str = "debian-gather";

/// Copies the derivation's [input packages](local::input_debs) into its output directory, and lists them
/// in a `Packages` file there. apt calls that a flat repository.
pub(super) struct CreateRepository;

impl Builtin for CreateRepository {
    fn run(&self, job: &BuildJob<'_>) -> Result<Verdict> {
        let out = job.output("out")?;
        files::create_directory(&out)?;
        let mut package_list = String::new();
        for DebFile { name, path } in local::input_debs(job)? {
            let control_file = deb_file::read_control_file(&path)?;
            let copy = out.join(&name);
            let size = fs::copy(&path, &copy).path_context("copy", &path)?;
            files::set_mode(&copy, 0o644)?;
            let hash = hash_file(&copy, HashAlgorithm::Sha256)?.to_nix_base16_string();
            let hash = hash.trim_start_matches("sha256:");
            package_list += &without_file_fields(&control_file);
            package_list += &format!("Filename: ./{name}\nSize: {size}\nSHA256: {hash}\n\n");
        }
        fs::write(out.join("Packages"), package_list).path_context("write", &out)?;
        Ok(Verdict::Passed)
    }
}

/// Removes from a control file its empty lines, which would end the stanza, and the fields that the
/// package list has to supply itself.
fn without_file_fields(control_file: &str) -> String {
    let is_kept = |line: &&str| {
        let field = line.split(':').next().unwrap_or_default().to_lowercase();
        !line.trim().is_empty() && !["filename", "size", "sha256"].contains(&field.as_str())
    };
    control_file.lines().filter(is_kept).flat_map(|line| [line, "\n"]).collect()
}
