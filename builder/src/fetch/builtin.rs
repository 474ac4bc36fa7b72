//! Nix's `builtin:fetchurl`, the builder behind `<nix/fetchurl.nix>` and `pkgs.fetchurl`.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use store_core::{Context, Derivation, Error, Output, Result, files};

use super::layout::{Layout, damaged, expansion_limit};
use super::{nar, url};
use crate::compression::decompress;
use crate::{Activity, Builtin, Job, Task, Verdict};

/// Downloads `url`, or else the first of `urls` that answers. With `unpack` that is a NAR, or one
/// compressed with xz.
pub struct FetchUrl {
    /// Use no network.
    pub offline: bool,
}

impl Builtin for FetchUrl {
    fn task(&self, derivation: &Derivation) -> Task {
        Task { activity: Activity::Download { bytes: 0 }, name: derivation.name.clone() }
    }

    fn run(&self, job: &Job<'_>) -> Result<Verdict> {
        if !matches!(job.derivation.outputs.get("out"), Some(Output::Fixed(_))) {
            return Err(Error::input("a download needs a hash"));
        }
        let (first, target) = (job.text("url")?, job.output("out")?);
        // `<nix/fetchurl.nix>` repeats `url` here, and that may hold a space.
        let others = job.text("urls").ok().filter(|urls| *urls != first).unwrap_or("");
        let mut result = self.download(job, first, &target);
        for url in others.split_whitespace().filter(|url| *url != first) {
            let Err(earlier) = result else { break };
            job.check_wanted()?;
            files::remove(&target)?;
            result = self.download(job, url, &target).map_err(|error| Error {
                message: format!("{}\n  {}", earlier.message, error.message),
                ..error
            });
        }
        result?;
        // Changing the mode of a link would change that of whatever it leads to.
        if is_set(job, "executable") && !target.is_symlink() {
            files::set_mode(&target, 0o755)?;
        }
        Ok(Verdict::Passed)
    }
}

impl FetchUrl {
    fn download(&self, job: &Job<'_>, url: &str, target: &Path) -> Result<()> {
        let mut body = url::open(url, self.offline)?;
        if !is_set(job, "unpack") {
            return url::save(url, &mut body, target);
        }
        let scratch = job.store.scratch()?;
        let archive = scratch.join("archive");
        url::save(url, &mut body, &archive)?;
        unpack(&archive, if url.ends_with(".xz") { ".xz" } else { "" }, target).map_err(|error| {
            error.during(format!("cannot unpack {}", store_http::redact_credentials(url)))
        })
    }
}

fn is_set(job: &Job<'_>, name: &str) -> bool {
    job.derivation.variable(name) == Some(b"1")
}

fn unpack(archive: &Path, suffix: &str, target: &Path) -> Result<()> {
    let mut file = File::open(archive).path_context("read", archive)?;
    let limit = expansion_limit(file.metadata().path_context("read", archive)?.len());
    let stream = BufReader::new(decompress(suffix, &mut file).map_err(damaged)?);
    nar::unpack(stream, &mut Layout::new(target, limit))
}
