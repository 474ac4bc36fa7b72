//! The client for a binary cache. A binary cache is a set of named files in Nix's layout, which may be in a
//! local directory, on an HTTP server or in an S3 bucket.
//!
//! Besides Nix's narinfos and NARs, a cache holds two kinds of signed JSON file. A *result* names the
//! outputs that belong to a cache key, such as the store path of a resolved derivation. A *failure
//! history* lists the failures of one test, or of one command under `store run --cache`.

mod directory;
mod http;
mod minimum_rate;
mod s3;

use std::fmt::Display;
use std::io::Read;
use std::time::Duration;

use store_core::{
    CancellationToken, Context, Error, ErrorCategory, HistoryKey, Result, STORE_DIR, StorePath,
};
use url::{Position, Url};

use self::minimum_rate::MinimumRateReader;
use crate::narinfo::{MAX_DOCUMENT_SIZE, NarInfo};
use crate::signed_failures::SignedHistories;
use crate::signed_result::SignedResult;

/// The file that marks a location as a binary cache, and says which store directory it is for.
pub(crate) const CACHE_INFO_FILE: &str = "nix-cache-info";
/// How long to wait for a connection, for a response, and for the next bytes of a response.
const NETWORK_TIMEOUT: Duration = Duration::from_secs(10);

/// A binary cache that files can be read from and written to.
pub struct BinaryCache {
    /// The URL without credentials or query parameters, for messages.
    name: String,
    transport: Box<dyn Transport>,
    is_local: bool,
}

/// Reads and writes the files of one kind of binary cache. Names are relative to the top of the cache.
trait Transport: Send + Sync {
    fn get(&self, name: &str, cancellation: &CancellationToken) -> Result<GetResponse>;
    /// Writes a file atomically, so that no reader sees a part of it.
    fn put(&self, name: &str, bytes: &[u8]) -> Result<()>;
}

enum GetResponse {
    Found(Box<dyn Read>),
    Missing,
    /// Access is denied. S3 also denies access to a missing file, if the user may not list the bucket.
    Forbidden(Error),
}

impl BinaryCache {
    /// Parses the URL of a cache. No request is made yet.
    pub fn new(text: &str) -> Result<Self> {
        let invalid = |problem: &dyn Display| {
            let without_credentials = text.rsplit('@').next().unwrap_or(text);
            Error::input(format!("{without_credentials} is not a cache: {problem}"))
                .hint("write file:///DIRECTORY, http://HOST, https://HOST or s3://BUCKET")
        };
        let url = Url::parse(text).map_err(|cause| invalid(&cause))?;
        let transport: Box<dyn Transport> = match url.scheme() {
            "file" => {
                let path = url.to_file_path().map_err(|()| invalid(&"its path is not absolute"))?;
                Box::new(directory::DirectoryTransport(path))
            }
            // A slash in the credentials ends the authority, which leaves the `@` in the path.
            "http" | "https" if url[Position::BeforePath..].contains('@') => {
                return Err(invalid(&"write a slash in the token or password as %2F"));
            }
            "http" | "https" => Box::new(http::HttpTransport::new(&url)),
            "s3" => Box::new(s3::S3Transport::new(&url)?),
            scheme => return Err(invalid(&format!("'{scheme}' is not supported"))),
        };
        let name = store_http::redact_credentials(url[..Position::AfterPath].trim_end_matches('/'));
        Ok(Self { name, transport, is_local: url.scheme() == "file" })
    }

    /// Returns the cache's URL without credentials or query parameters.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns whether the cache can be used without a network.
    pub fn is_local(&self) -> bool {
        self.is_local
    }

    /// Returns whether the cache has its [`CACHE_INFO_FILE`], which the first push writes. Fails if the
    /// cache cannot be read, or if it is for another store directory.
    pub(crate) fn is_initialised(&self) -> Result<bool> {
        let bytes = match self.transport.get(CACHE_INFO_FILE, &CancellationToken::new())? {
            GetResponse::Found(body) => {
                read_document(CACHE_INFO_FILE, MinimumRateReader::new(body))?
            }
            GetResponse::Missing => return Ok(false),
            GetResponse::Forbidden(error) => return Err(error),
        };
        let text = String::from_utf8_lossy(&bytes);
        match text.lines().find_map(|line| line.strip_prefix("StoreDir:")).map(str::trim) {
            None | Some(STORE_DIR) => Ok(true),
            Some(other) => Err(Error::input(format!(
                "it is for {other:.100}, not for the store directory {STORE_DIR}"
            ))),
        }
    }

    /// Opens a file of the cache. Returns `None` if the file is missing.
    pub(crate) fn get(
        &self,
        name: &str,
        cancellation: &CancellationToken,
    ) -> Result<Option<Box<dyn Read>>> {
        Ok(match self.transport.get(name, cancellation)? {
            GetResponse::Found(body) if self.is_local => Some(body),
            GetResponse::Found(body) => Some(Box::new(MinimumRateReader::new(body))),
            GetResponse::Missing | GetResponse::Forbidden(_) => None,
        })
    }

    pub(crate) fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.transport.put(name, bytes)
    }

    pub(crate) fn narinfo(&self, object: &StorePath) -> Result<Option<NarInfo>> {
        self.get_document(&NarInfo::file_name(object), NarInfo::parse, |narinfo| {
            narinfo.claim.path == *object
        })
    }

    pub(crate) fn result(&self, key: &StorePath) -> Result<Option<SignedResult>> {
        self.get_document(&SignedResult::file_name(key), SignedResult::parse, |result| {
            result.key == *key
        })
    }

    pub(crate) fn failure_histories(&self, key: &HistoryKey) -> Result<Option<SignedHistories>> {
        self.get_document(&SignedHistories::file_name(key), SignedHistories::parse, |_| true)
    }

    /// Downloads and parses a small file. `matches_name` checks that the contents belong under that name.
    ///
    /// A damaged file gives an error of the category `Failure`, which [`ignore_damaged`] relies on. A cache
    /// that cannot be reached gives an error of another category.
    fn get_document<T>(
        &self,
        name: &str,
        parse: fn(&[u8]) -> Result<T, String>,
        matches_name: impl FnOnce(&T) -> bool,
    ) -> Result<Option<T>> {
        let Some(body) = self.get(name, &CancellationToken::new())? else { return Ok(None) };
        match parse(&read_document(name, body)?) {
            Ok(document) if matches_name(&document) => Ok(Some(document)),
            Ok(_) => Err(Error::failure(format!("the contents of {name} do not match its name"))),
            Err(problem) => Err(Error::failure(format!("{name} is damaged: {problem}"))),
        }
    }
}

/// Treats a damaged file in a cache as a missing one, so that a push writes it again.
pub(crate) fn ignore_damaged<T>(document: Result<Option<T>>) -> Result<Option<T>> {
    match document {
        Err(error) if error.category == ErrorCategory::Failure => Ok(None),
        document => document,
    }
}

/// Returns the contents of [`CACHE_INFO_FILE`].
pub(crate) fn cache_info() -> String {
    format!("StoreDir: {STORE_DIR}\nWantMassQuery: 1\nPriority: 30\n")
}

/// Returns the media type for a file of a binary cache.
pub(crate) fn content_type(name: &str) -> &'static str {
    if name == CACHE_INFO_FILE {
        "text/x-nix-cache-info"
    } else if name.ends_with(".narinfo") {
        "text/x-nix-narinfo"
    } else if name.ends_with(".json") {
        "application/json"
    } else {
        "application/x-nix-nar"
    }
}

fn read_document(name: &str, body: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    body.take(MAX_DOCUMENT_SIZE + 1).read_to_end(&mut bytes).path_context("read", name.as_ref())?;
    if bytes.len() as u64 > MAX_DOCUMENT_SIZE {
        return Err(Error::failure(format!(
            "{name} is larger than {} MiB",
            MAX_DOCUMENT_SIZE >> 20
        )));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_appear_neither_in_a_name_nor_in_an_error() {
        assert_eq!(
            BinaryCache::new("https://me:secret@host/a/?priority=1").unwrap().name(),
            "https://host/a"
        );
        for url in ["ftp://me:secret@host", "https://sec/ret@host", "s3://me:secret@bucket"] {
            let error = BinaryCache::new(url).err().unwrap().to_string();
            assert!(!error.contains("sec"), "{error}");
        }
    }
}
