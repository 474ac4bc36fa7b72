//! Gets a pinned package from whichever mirror has the right bytes.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use store_core::{Context, Derivation, Error, Output, Result, files, hash_file};

use super::mirrors::{HINT, Mirror};
use super::{Debian, RELEASE, apt, repository};
use crate::{Activity, Builtin, Job, Task, Verdict};
use store_http as http;

pub(crate) const BUILTIN: &str = "debian-download";

/// Far more than any release file.
const RELEASE_FILE_LIMIT: u64 = 16 << 20;

pub(crate) struct Download(pub Arc<Debian>);

impl Builtin for Download {
    fn task(&self, derivation: &Derivation) -> Task {
        let size = derivation.variable("size").and_then(|size| str::from_utf8(size).ok());
        let bytes = size.and_then(|size| size.parse().ok()).unwrap_or(0);
        Task { activity: Activity::Download { bytes }, name: derivation.name.clone() }
    }

    fn run(&self, job: &Job<'_>) -> Result<Verdict> {
        let (file, target) = (job.text("file")?, job.output("out")?);
        let size: u64 = job.text("size")?.parse().map_err(Error::input)?;
        let Some(Output::Fixed(wanted)) = job.derivation.outputs.get("out") else {
            return Err(Error::input("a download needs a hash"));
        };
        let url = job.derivation.variable("url").map(|_| job.text("url")).transpose()?;
        let own = url.map(|url| repository::mirror(job.store, url)).transpose()?;
        if own.as_ref().is_none_or(|own| !own.url.starts_with("file:")) {
            self.0.check_online("it")?;
        }
        let (mut problems, mut mismatch) = (String::new(), false);
        for mirror in
            own.as_ref().map_or_else(|| self.0.mirrors.for_file(file), |own| Ok(vec![own]))?
        {
            job.check_wanted()?;
            let problem = match fetch(mirror, file, &target, size) {
                Err(error) => error.message,
                Ok(()) => match hash_file(&target, wanted.hash().algorithm())? {
                    got if got == wanted.hash() => return Ok(Verdict::Passed),
                    got => {
                        mismatch = true;
                        let [wanted, got] = [wanted.hash(), got].map(|h| h.to_nix_base16_string());
                        format!(
                            "hash mismatch in {mirror}/{file}\n    pinned {wanted}\n    got    {got}"
                        )
                    }
                },
            };
            mirror.count_failure();
            problems += &format!("\n  {problem}");
        }
        let error = format!("no mirror has it:{problems}");
        let lock = self.0.settings.lock_file.display();
        Err(if mismatch {
            Error::failure(error).hint(format!("either the mirror or {lock} has been changed"))
        } else if own.is_some() {
            Error::host(error)
                .hint("if the repository has dropped that version, run `store lock --update`")
        } else if is_missing(&problems) {
            Error::host(error).hint(
                "Debian drops old versions: add an archive mirror to STORE_MIRRORS, or run `store \
                 lock --update`",
            )
        } else {
            Error::host(error).hint(HINT)
        })
    }
}

impl Debian {
    /// The first mirror that answers.
    pub(super) fn check_mirror(&self) -> Result<String> {
        self.check_online("the mirror's release file")?;
        let scratch = self.store.scratch()?;
        let file = format!("dists/{RELEASE}/InRelease");
        let mut problems = Vec::new();
        for mirror in self.mirrors.for_file(&file)? {
            match fetch(mirror, &file, &scratch.join("InRelease"), RELEASE_FILE_LIMIT) {
                Ok(()) => return Ok(mirror.to_string()),
                Err(error) => problems.push(error.message),
            }
        }
        Err(Error::host(problems.join("\n  ")).hint(HINT))
    }
}

/// Whether these errors, apt's or our own, say that a mirror lacks the file.
fn is_missing(problems: &str) -> bool {
    problems.split_whitespace().any(|word| word == "404") || problems.contains("No such file")
}

/// Without apt, no more than one byte past `limit` is read.
fn fetch(mirror: &Mirror, file: &str, target: &Path, limit: u64) -> Result<()> {
    files::remove(target)?;
    // Some servers take a plus for a space.
    let url = format!("{}/{}", mirror.url, file.replace('%', "%25").replace('+', "%2b"));
    let save = |source: &mut dyn Read| {
        let mut copy = File::create(target).path_context("create", target)?;
        io::copy(&mut source.take(limit.saturating_add(1)), &mut copy)
            .context(&format!("get {url}"))
            .map(drop)
    };
    let result = match mirror.url.strip_prefix("file:") {
        Some(folder) => {
            let path = Path::new(&folder.replace("%20", " ")).join(file);
            File::open(&path).path_context("read", &path).and_then(|mut file| save(&mut file))
        }
        None => apt::download(&url, target).unwrap_or_else(|| {
            save(&mut http::HttpClient::default().get(&url).context(&format!("get {url}"))?)
        }),
    };
    result.map_err(|error| Error::host(mirror.redact(&error.message)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_is_told_from_a_port_and_a_version() {
        assert!(is_missing("E: Failed to fetch http://127.0.0.1/a_1.deb  404  Not Found"));
        assert!(is_missing("cannot get a_1.deb: the server answers 404"));
        assert!(!is_missing("cannot get http://127.0.0.1:40404/a_404.deb: Connection refused"));
    }
}
