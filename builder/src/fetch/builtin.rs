//! Nix's `builtin:fetchurl`, the builder behind `<nix/fetchurl.nix>` and `pkgs.fetchurl`.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use store_core::{Context, Derivation, DerivationOutput, Error, Result, files};
use store_http::redact_credentials;

use super::tree_writer::{TreeWriter, damaged_error};
use super::{nar, url};
use crate::compression::{decompress, expansion_limit};
use crate::{Activity, BuildJob, Builtin, ProgressTask, Verdict};

/// Downloads the output of a fixed-output derivation. It reads these attributes:
///
/// - `url` is tried first, and then each of `urls`, until one download succeeds.
/// - `unpack` says that the download is a NAR, compressed with xz if its URL ends in `.xz`.
/// - `executable` makes the output executable.
pub struct FetchUrl {
    /// Do not use the network, so that only `file` URLs work.
    pub offline: bool,
}

impl Builtin for FetchUrl {
    fn task(&self, derivation: &Derivation) -> ProgressTask {
        ProgressTask { activity: Activity::Download { bytes: 0 }, name: derivation.name.clone() }
    }

    fn run(&self, job: &BuildJob<'_>) -> Result<Verdict> {
        if !matches!(job.derivation.outputs.get("out"), Some(DerivationOutput::Fixed(_))) {
            return Err(Error::input("a download needs a hash"));
        }
        let first_url = job.attribute("url")?;
        let target = job.output("out")?;
        // `<nix/fetchurl.nix>` copies `url` to `urls`. That URL may contain a space, so it is not split.
        let other_urls = job.attribute("urls").ok().filter(|urls| *urls != first_url).unwrap_or("");
        let mut result = self.download(job, first_url, &target);
        for url in other_urls.split_whitespace().filter(|url| *url != first_url) {
            let Err(earlier_error) = result else { break };
            job.check_cancelled()?;
            files::remove(&target)?;
            result = self.download(job, url, &target).map_err(|error| Error {
                message: format!("{}\n  {}", earlier_error.message, error.message),
                ..error
            });
        }
        job.check_cancelled()?;
        result?;
        // Changing the mode of a symbolic link would change the mode of the link's target.
        if is_flag_set(job, "executable") && !target.is_symlink() {
            files::set_mode(&target, 0o755)?;
        }
        Ok(Verdict::Passed)
    }
}

impl FetchUrl {
    fn download(&self, job: &BuildJob<'_>, url: &str, target: &Path) -> Result<()> {
        let mut body = url::open(url, self.offline, job.cancellation())?;
        if !is_flag_set(job, "unpack") {
            return url::save(url, &mut body, target);
        }
        let scratch = job.store.scratch()?;
        let archive = scratch.join("archive");
        url::save(url, &mut body, &archive)?;
        let compression = if url.ends_with(".xz") { ".xz" } else { "" };
        unpack_nar(&archive, compression, target)
            .map_err(|error| error.during(format!("cannot unpack {}", redact_credentials(url))))
    }
}

/// Whether an attribute is `true`, which Nix passes to a builder as "1".
fn is_flag_set(job: &BuildJob<'_>, attribute: &str) -> bool {
    job.derivation.variable(attribute) == Some(b"1")
}

fn unpack_nar(archive: &Path, compression: &str, target: &Path) -> Result<()> {
    let mut file = File::open(archive).path_context("read", archive)?;
    let limit = expansion_limit(file.metadata().path_context("read", archive)?.len());
    let stream = BufReader::new(decompress(compression, &mut file).map_err(damaged_error)?);
    nar::unpack(stream, &mut TreeWriter::new(target, limit))
}
