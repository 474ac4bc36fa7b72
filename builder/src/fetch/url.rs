//! Opens `http`, `https` and `file` URLs for reading, and saves their contents to files.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use store_core::{CancellationToken, Context, Error, ErrorCategory, Result};
use store_http::{HttpClient, HttpErrorKind, check_online, redact_credentials};

/// Returns a reader for the contents of `url`. With `offline`, only `file` URLs can be opened.
pub(super) fn open(
    url: &str,
    offline: bool,
    cancellation: &CancellationToken,
) -> Result<Box<dyn Read>> {
    if let Some(path) = local_path(url) {
        return Ok(Box::new(open_regular_file(&path)?));
    }
    let redacted_url = redact_credentials(url);
    let operation = format!("cannot get {redacted_url}");
    let scheme = url.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
    if !matches!(scheme.as_deref(), Some("http" | "https")) {
        let error = Error::input("a URL must start with http://, https:// or file:///");
        return Err(error.during(operation));
    }
    check_online(&redacted_url, offline)?;
    let cause = match HttpClient::default().cancelled_by(cancellation).get(url) {
        Ok(body) => return Ok(Box::new(body)),
        Err(cause) => cause,
    };
    let error = match cause.kind() {
        HttpErrorKind::InvalidUrl => Error::input(&cause).with_source(cause),
        HttpErrorKind::Status(..500) => Error::from(cause).with_category(ErrorCategory::Failure),
        _ => Error::from(cause),
    };
    Err(error.during(operation))
}

/// Writes `body`, which [`open`] returned for `url`, to the new file `target`.
pub(super) fn save(url: &str, body: &mut dyn Read, target: &Path) -> Result<()> {
    let mut file = File::create_new(target).path_context("create", target)?;
    io::copy(body, &mut file).context(&format!("get {}", redact_credentials(url)))?;
    Ok(())
}

/// Returns the path that `url` names, if it is a `file` URL of this host.
pub(super) fn local_path(url: &str) -> Option<PathBuf> {
    let rest = url.strip_prefix("file:")?;
    let rest = rest.strip_prefix("//localhost").or(rest.strip_prefix("//")).unwrap_or(rest);
    let path = rest.split(['?', '#']).next().filter(|path| path.starts_with('/'))?;
    Some(OsString::from_vec(percent_decode_str(path).collect()).into())
}

fn open_regular_file(path: &Path) -> Result<File> {
    let file = match path.metadata() {
        Ok(metadata) if !metadata.is_file() => Err(io::Error::other("it is not a file")),
        _ => File::open(path),
    };
    file.path_context("read", path).map_err(|error| error.with_category(ErrorCategory::Input))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_file_urls_of_this_host_have_a_local_path() {
        assert_eq!(local_path("file:///a%20b?query"), Some("/a b".into()));
        assert_eq!(local_path("file://localhost/a"), Some("/a".into()));
        assert_eq!(local_path("file://other/a"), None);
        assert_eq!(local_path("https://host/a"), None);
    }
}
