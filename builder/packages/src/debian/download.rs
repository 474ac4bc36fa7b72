//! The built-in builder `debian-download`. It downloads one file whose hash the lock file has pinned, from
//! the first Debian mirror that has the file with that hash.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use store_builder::{Activity, BuildJob, Builtin, ProgressTask, Verdict};
use store_core::{
    CancellationToken, Context, Derivation, DerivationOutput, Error, ErrorKind, Result, files,
    hash_file,
};
use store_http::HttpClient;

use super::mirrors::{MIRROR_HINT, Mirror};
use super::package::RELEASE;
use super::{DebianSource, apt, repository};

pub(super) const BUILTIN: &str = "debian-download";

/// Limits the download of an `InRelease` file. Real ones are far smaller.
const MAX_RELEASE_FILE_SIZE: u64 = 16 << 20;

/// Downloads the fixed output of a derivation with these attributes:
///
/// - `file` is the path of the file below the mirror's URL, and `size` is its size in bytes.
/// - `url`, if present, is a third-party repository to use instead of the Debian mirrors.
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

    fn run(&self, job: &BuildJob<'_>) -> Result<Verdict> {
        let debian = &self.0;
        let file = job.attribute("file")?;
        let target = job.output("out")?;
        let size: u64 = job.attribute("size")?.parse().map_err(Error::input)?;
        let Some(DerivationOutput::Fixed(address)) = job.derivation.outputs.get("out") else {
            return Err(Error::input("a download needs a hash"));
        };
        let pinned_hash = address.hash();
        let third_party = match job.derivation.variable("url") {
            Some(_) => Some(repository::mirror(job.store, job.attribute("url")?)?),
            None => None,
        };
        let is_local = third_party.as_ref().is_some_and(|mirror| mirror.url.starts_with("file:"));
        if !is_local {
            debian.context.check_online("it")?;
        }
        let mirrors = match &third_party {
            Some(mirror) => vec![mirror],
            None => debian.mirrors.for_file(file)?,
        };

        let mut problems = String::new();
        let mut has_wrong_hash = false;
        let mut is_missing = false;
        for mirror in mirrors {
            job.check_cancelled()?;
            if let Err(error) = download(mirror, file, &target, size, job.cancellation()) {
                job.check_cancelled()?;
                if error.kind == ErrorKind::DiskFull {
                    return Err(error);
                }
                is_missing |= error.kind == ErrorKind::NotFound;
                problems += &format!("\n  {}", error.message);
            } else {
                let hash = hash_file(&target, pinned_hash.algorithm())?;
                if hash == pinned_hash {
                    return Ok(Verdict::Passed);
                }
                has_wrong_hash = true;
                problems += &format!(
                    "\n  hash mismatch in {mirror}/{file}\n    pinned {}\n    got    {}",
                    pinned_hash.to_nix_base16_string(),
                    hash.to_nix_base16_string()
                );
            }
            mirror.record_failure();
        }

        let message = format!("no mirror has it:{problems}");
        if has_wrong_hash {
            let lock_file = debian.context.settings.lock_file.display();
            return Err(Error::failure(message)
                .with_kind(ErrorKind::HashMismatch)
                .hint(format!("either the mirror or {lock_file} has been changed")));
        }
        let hint = if third_party.is_some() {
            "if the repository has dropped that version, run `store lock --update`"
        } else if is_missing {
            "Debian drops old versions: add an archive mirror to STORE_MIRRORS, or run `store lock --update`"
        } else {
            MIRROR_HINT
        };
        Err(Error::host(message).hint(hint))
    }
}

/// Returns the URL of the first mirror from which the release's `InRelease` file can be downloaded.
pub(super) fn find_working_mirror(debian: &DebianSource) -> Result<String> {
    debian.context.check_online("the mirror's release file")?;
    let scratch = debian.context.store.scratch()?;
    let file = format!("dists/{RELEASE}/InRelease");
    let mut problems = Vec::new();
    let target = scratch.join("InRelease");
    for mirror in debian.mirrors.for_file(&file)? {
        match download(mirror, &file, &target, MAX_RELEASE_FILE_SIZE, &CancellationToken::new()) {
            Ok(()) => return Ok(mirror.to_string()),
            Err(error) if error.kind == ErrorKind::DiskFull => return Err(error),
            Err(error) => problems.push(error.message),
        }
    }
    Err(Error::host(problems.join("\n  ")).hint(MIRROR_HINT))
}

/// Copies `file` from `mirror` to `target`. A host that has apt downloads with apt, so that apt's proxies
/// and credentials apply. On any other host, and for a local mirror, the copy stops one byte after
/// `max_size`. If the mirror lacks the file, the error has the kind [`ErrorKind::NotFound`].
fn download(
    mirror: &Mirror,
    file: &str,
    target: &Path,
    max_size: u64,
    cancellation: &CancellationToken,
) -> Result<()> {
    files::remove(target)?;
    // Some servers take an unescaped plus sign for a space.
    let url = format!("{}/{}", mirror.url, file.replace('%', "%25").replace('+', "%2b"));
    let save = |source: &mut dyn Read| {
        let mut copy = File::create(target).path_context("create", target)?;
        io::copy(&mut source.take(max_size.saturating_add(1)), &mut copy)
            .context(&format!("get {url}"))?;
        Ok(())
    };
    let result = if let Some(directory) = mirror.url.strip_prefix("file:") {
        let path = Path::new(&directory.replace("%20", " ")).join(file);
        File::open(&path).path_context("read", &path).and_then(|mut file| save(&mut file))
    } else if let Some(helper) = apt::find_helper() {
        apt::download(&helper, &url, target)
    } else {
        match HttpClient::default().cancelled_by(cancellation).get(&url) {
            Ok(mut body) => save(&mut body),
            Err(cause) => Err(Error::from(cause).during(format!("cannot get {url}"))),
        }
    };
    // The original error is not kept as the source, because its message may contain the password in
    // the mirror's URL.
    result.map_err(|error| Error::host(mirror.redact(&error.message)).with_kind(error.kind))
}
