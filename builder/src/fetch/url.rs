//! Reads what an `http`, `https` or `file` URL names.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use store_core::{Context, Error, ErrorCategory, Result};

use store_http as http;

pub(super) fn open(url: &str, offline: bool) -> Result<Box<dyn Read>> {
    if let Some(path) = local_path(url) {
        let file = match path.metadata() {
            Ok(metadata) if !metadata.is_file() => Err(io::Error::other("it is not a file")),
            _ => File::open(&path),
        };
        return Ok(Box::new(
            file.path_context("read", &path)
                .map_err(|error| error.with_category(ErrorCategory::Input))?,
        ));
    }
    let failure = |cause: &dyn std::fmt::Display| format!("cannot get {}: {cause}", shown(url));
    let scheme = url.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
    if !matches!(scheme.as_deref(), Some("http" | "https")) {
        return Err(Error::input(failure(&"a URL must start with http://, https:// or file:///")));
    }
    http::check_online(&shown(url), offline)?;
    let cause = match http::get(url) {
        Ok(body) => return Ok(Box::new(body)),
        Err(cause) => cause,
    };
    let error = match &cause {
        ureq::Error::StatusCode(status) => {
            let blame = if *status < 500 { ErrorCategory::Failure } else { ErrorCategory::Host };
            Error::failure(failure(&format!("the server answers {status}"))).with_category(blame)
        }
        ureq::Error::Http(_) | ureq::Error::BadUri(_) => {
            return Err(Error::input(failure(&"it is not a valid URL")));
        }
        _ => Error::host(failure(&cause)),
    };
    Err(http::advice(&cause).into_iter().fold(error, Error::hint))
}

/// Writes the `body` of `url` to a new file.
pub(super) fn save(url: &str, body: &mut dyn Read, target: &Path) -> Result<()> {
    let mut file = File::create_new(target).path_context("create", target)?;
    io::copy(body, &mut file).context(&format!("get {}", shown(url))).map(drop)
}

/// The path of a `file` URL of this host.
pub(super) fn local_path(url: &str) -> Option<PathBuf> {
    let rest = url.strip_prefix("file:")?;
    let rest = rest.strip_prefix("//localhost").or(rest.strip_prefix("//")).unwrap_or(rest);
    let path = rest.split(['?', '#']).next().filter(|path| path.starts_with('/'))?;
    Some(OsString::from_vec(percent_decode_str(path).collect()).into())
}

/// A URL for messages: without the user's name and password, either of which may be a token.
pub fn shown(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else { return url.to_owned() };
    let authority = rest.split('/').next().unwrap_or(rest);
    format!("{scheme}://{}", &rest[authority.rfind('@').map_or(0, |at| at + 1)..])
}
