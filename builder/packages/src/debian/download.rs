//! The built-in builder `debian-download`. It downloads one file whose hash the lock file `store.lock` has
//! pinned, from a Debian mirror, from Debian's snapshot service, or from a third-party repository.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use store_builder::{Activity, BuildJob, Builtin, ProgressTask, Verdict};
use store_core::{Derivation, DerivationOutput, Error, ErrorCategory, ErrorKind, Result};

use super::archive::IndexDate;
use super::mirror::ExpectedFile;
use super::{DebianSource, apt, repository};

pub(super) const BUILTIN: &str = "debian-download";

/// Downloads the fixed output of a derivation with these attributes:
///
/// - `file` is the path of the file below the mirror's URL, and `size` is its size in bytes.
/// - `archive` and `date`, if present, identify the *index* (Debian's signed list of packages) that listed
///   the file. The snapshot service needs them.
/// - `ownKeyring`, if present, says that the index was verified with keys other than Debian's. The snapshot
///   service may then lack the file, so the file is never evicted from the store.
/// - `url`, if present, is a third-party repository to use instead of Debian.
pub(super) struct DownloadDeb(pub Arc<DebianSource>);

impl Builtin for DownloadDeb {
    fn task(&self, derivation: &Derivation) -> ProgressTask {
        let size =
            derivation.variable("size").and_then(|size| str::from_utf8(size).ok()?.parse().ok());
        ProgressTask {
            activity: Activity::Download { bytes: size.unwrap_or(0) },
            name: derivation.name.clone(),
        }
    }

    /// Garbage collection takes a derivation's `date` to mean that the snapshot service can supply the file
    /// again. But the service may never have had the file if the mirror needs its own keyring, and so may
    /// not be Debian's, or if the user has turned the service off (`settings.archive` is `None`). The
    /// derivation does not record these settings, so a later command could not tell.
    fn are_outputs_irreplaceable(&self) -> bool {
        let settings = &self.0.context.settings;
        settings.keyring.is_some() || settings.archive.is_none()
    }

    fn run(&self, job: &BuildJob<'_>) -> Result<Verdict> {
        let Some(DerivationOutput::Fixed(address)) = job.derivation.outputs.get("out") else {
            return Err(Error::input("a download needs a hash"));
        };
        let file = ExpectedFile {
            path: job.attribute("file")?,
            size: job.attribute("size")?.parse().map_err(Error::input)?,
            hash: address.hash(),
        };
        let target = job.output("out")?;
        let result = if job.derivation.variable("url").is_some() {
            self.download_from_repository(job, &file, &target)
        } else {
            self.download_from_debian(job, &file, &target)
        };
        match result {
            Ok(()) => Ok(Verdict::Passed),
            Err(error) if error.kind == ErrorKind::HashMismatch => {
                let lock_file = self.0.context.settings.lock_file.display();
                Err(error
                    .with_category(ErrorCategory::Failure)
                    .hint(format!("either the mirror or {lock_file} has been changed")))
            }
            Err(error) => Err(error),
        }
    }
}

impl DownloadDeb {
    fn download_from_debian(
        &self,
        job: &BuildJob<'_>,
        file: &ExpectedFile<'_>,
        target: &Path,
    ) -> Result<()> {
        let sha256 = data_encoding::HEXLOWER.encode(file.hash.digest_as_bytes());
        if fs::copy(apt::kept_package_path(job.store, &sha256), target).is_ok()
            && file.matches(target)
        {
            return Ok(());
        }
        self.0.context.check_online("it")?;
        let mut index = None;
        if job.derivation.variable("date").is_some() {
            index = Some(IndexDate {
                archive: job.attribute("archive")?.parse().map_err(Error::input)?,
                date: job.attribute("date")?.parse().map_err(Error::input)?,
            });
        }
        self.0.mirrors.download(file, index, target, job.cancellation())
    }

    fn download_from_repository(
        &self,
        job: &BuildJob<'_>,
        file: &ExpectedFile<'_>,
        target: &Path,
    ) -> Result<()> {
        let mirror = repository::mirror(job.store, job.attribute("url")?)?;
        if !mirror.is_local() {
            self.0.context.check_online("it")?;
        }
        let result = mirror.download_expected(file, target, job.cancellation());
        job.check_cancelled()?;
        result.map_err(|error| {
            if error.kind == ErrorKind::NotFound {
                error.hint("if the repository has dropped that version, run `store lock --update`")
            } else {
                error
            }
        })
    }
}
