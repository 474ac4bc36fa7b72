//! The client for a binary cache. A binary cache is a set of named files in Nix's layout, which may be in a
//! local directory, on an HTTP server or in an S3 bucket.
//!
//! Besides Nix's narinfos and NARs, a cache holds two kinds of signed JSON file. A *result* names the
//! outputs that belong to a cache key. A *cache key* is a store path that identifies a piece of work, such
//! as the path of a resolved derivation. A *failure history* lists the failures of one test, or of one
//! command under `store run --cache`.

mod compressed;
mod directory;
mod http;
mod minimum_rate;
mod s3;

use std::fmt::Display;
use std::io::Read;
use std::time::Duration;

use store_core::{
    CancellationToken, Error, ErrorCategory, HistoryKey, Result, STORE_DIR, StorePath,
};
use url::{Position, Url};

pub(crate) use self::compressed::brotli_decoder;
use self::compressed::{is_supported_encoding, read_document};
use self::minimum_rate::MinimumRateReader;
use crate::narinfo::{NarInfo, absolute_url};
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
    is_bucket: bool,
}

/// Reads and writes the files of one kind of binary cache. Names are relative to the top of the cache.
trait Transport: Send + Sync {
    fn get(&self, name: &str, cancellation: &CancellationToken) -> Result<GetResponse>;

    /// Opens a NAR that a narinfo of this cache names by an absolute HTTP or HTTPS URL.
    fn get_absolute(&self, url: &Url, cancellation: &CancellationToken) -> Result<GetResponse> {
        http::get_without_credentials(url, cancellation)
    }

    /// Opens a NAR that a narinfo of this cache names by an absolute path on the cache's server.
    fn get_from_top(&self, _path: &str, _: &CancellationToken) -> Result<GetResponse> {
        Err(Error::failure("a narinfo's URL starts with a slash, which only an HTTP cache allows"))
    }

    /// Writes a file atomically, so that no reader sees a part of it.
    fn put(&self, name: &str, bytes: &[u8]) -> Result<()>;

    /// Creates a small file that we were forbidden to read, unless it exists. Only S3 hides that a file is
    /// missing. Any other cache may well have the file, so nothing is written there.
    fn create_unless_it_exists(&self, _name: &str, _bytes: &[u8]) -> Result<()> {
        Ok(())
    }
}

enum GetResponse {
    Found {
        body: Box<dyn Read>,
        /// The server's `Content-Encoding`, which is used only in messages.
        encoding: Option<String>,
    },
    Missing,
    /// Access is denied. S3 also denies access to a missing file, if the user may not list the bucket.
    Forbidden(Error),
}

impl GetResponse {
    /// Returns `None` for a file that is missing or forbidden.
    fn into_body(self, needs_minimum_rate: bool) -> Option<Box<dyn Read>> {
        match self {
            Self::Found { body, .. } if needs_minimum_rate => {
                Some(Box::new(MinimumRateReader::new(body)))
            }
            Self::Found { body, .. } => Some(body),
            Self::Missing | Self::Forbidden(_) => None,
        }
    }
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
        Ok(Self {
            name,
            transport,
            is_local: url.scheme() == "file",
            is_bucket: url.scheme() == "s3",
        })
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
    pub(crate) fn is_initialised(&self, cancellation: &CancellationToken) -> Result<bool> {
        match self.transport.get(CACHE_INFO_FILE, cancellation)? {
            GetResponse::Found { body, .. } => check_cache_info(body).map(|()| true),
            GetResponse::Missing => Ok(false),
            GetResponse::Forbidden(error) => Err(error),
        }
    }

    /// Prepares the cache for a push, by writing its [`CACHE_INFO_FILE`] if that is missing. Returns whether
    /// the cache is new. Fails in the same cases as [`is_initialised`](Self::is_initialised).
    pub(crate) fn initialise(&self) -> Result<bool> {
        match self.transport.get(CACHE_INFO_FILE, &CancellationToken::new())? {
            GetResponse::Found { body, .. } => {
                check_cache_info(body)?;
                return Ok(false);
            }
            GetResponse::Missing => self.put(CACHE_INFO_FILE, cache_info().as_bytes())?,
            GetResponse::Forbidden(_) => {
                self.transport.create_unless_it_exists(CACHE_INFO_FILE, cache_info().as_bytes())?;
                // If access is still denied, we can write but not read, which has to be an error. A push
                // would take every file for missing, and overwrite the signatures and failures of other hosts.
                self.is_initialised(&CancellationToken::new())?;
            }
        }
        Ok(true)
    }

    /// Opens the NAR that the `URL` field of a narinfo names. Returns `None` if the NAR is missing.
    pub(crate) fn get_nar(
        &self,
        url: &str,
        cancellation: &CancellationToken,
    ) -> Result<Option<Box<dyn Read>>> {
        if let Some(url) = absolute_url(url) {
            return Ok(self.transport.get_absolute(&url, cancellation)?.into_body(true));
        }
        if url.starts_with('/') {
            return Ok(self.transport.get_from_top(url, cancellation)?.into_body(true));
        }
        // A NAR from a bucket may take as long as it makes progress.
        let needs_minimum_rate = !self.is_local && !self.is_bucket;
        Ok(self.transport.get(url, cancellation)?.into_body(needs_minimum_rate))
    }

    pub(crate) fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.transport.put(name, bytes)
    }

    pub(crate) fn narinfo(
        &self,
        object: &StorePath,
        cancellation: &CancellationToken,
    ) -> Result<Option<NarInfo>> {
        self.get_document(&NarInfo::file_name(object), cancellation, NarInfo::parse, |narinfo| {
            narinfo.claim.path == *object
        })
    }

    pub(crate) fn result(
        &self,
        key: &StorePath,
        cancellation: &CancellationToken,
    ) -> Result<Option<SignedResult>> {
        self.get_document(
            &SignedResult::file_name(key),
            cancellation,
            SignedResult::parse,
            |result| result.key == *key,
        )
    }

    pub(crate) fn failure_histories(&self, key: &HistoryKey) -> Result<Option<SignedHistories>> {
        let name = SignedHistories::file_name(key);
        self.get_document(&name, &CancellationToken::new(), SignedHistories::parse, |_| true)
    }

    /// Downloads and parses a small file. `matches_name` checks that the contents belong under that name.
    ///
    /// A damaged file gives an error of the category `Failure`, which [`ignore_damaged`] relies on. A cache
    /// that cannot be reached gives an error of another category.
    fn get_document<T>(
        &self,
        name: &str,
        cancellation: &CancellationToken,
        parse: fn(&[u8]) -> Result<T, String>,
        matches_name: impl FnOnce(&T) -> bool,
    ) -> Result<Option<T>> {
        let response = self.transport.get(name, cancellation)?;
        let unsupported_encoding = match &response {
            GetResponse::Found { encoding, .. } => {
                encoding.clone().filter(|encoding| !is_supported_encoding(encoding))
            }
            GetResponse::Missing | GetResponse::Forbidden(_) => None,
        };
        let Some(body) = response.into_body(!self.is_local) else { return Ok(None) };
        match parse(&read_document(name, body)?) {
            Ok(document) if matches_name(&document) => Ok(Some(document)),
            Ok(_) => Err(Error::failure(format!("the contents of {name} do not match its name"))),
            Err(problem) => Err(Error::failure(match unsupported_encoding {
                Some(encoding) => {
                    format!("{name} has the unsupported Content-Encoding '{encoding:.40}'")
                }
                None => format!("{name} is damaged: {problem}"),
            })),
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

/// Reads a cache's [`CACHE_INFO_FILE`], and fails if the cache is for another store directory.
fn check_cache_info(body: impl Read) -> Result<()> {
    let bytes = read_document(CACHE_INFO_FILE, MinimumRateReader::new(body))?;
    let text = String::from_utf8_lossy(&bytes);
    match text.lines().find_map(|line| line.strip_prefix("StoreDir:")).map(str::trim) {
        None | Some(STORE_DIR) => Ok(()),
        Some(other) => Err(Error::input(format!(
            "it is for {other:.100}, not for the store directory {STORE_DIR}"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::mock_server::{MockServer, response};
    use crate::test_support::store_path;

    #[test]
    fn an_absolute_url_gets_the_credentials_only_on_the_server_of_the_cache() {
        let [own, other] = [(); 2].map(|()| MockServer::start(|_| response(200, &[], "archive")));
        let cache = BinaryCache::new(&format!("http://me:secret@{}/cache", own.address)).unwrap();
        for (server, has_credentials) in [(&own, true), (&other, false)] {
            let url = format!("http://{}/a.nar?signature=a%2Fb", server.address);
            let body = cache.get_nar(&url, &CancellationToken::new()).unwrap().unwrap();
            assert_eq!(std::io::read_to_string(body).unwrap(), "archive");
            let request = server.requests().remove(0);
            assert_eq!(request.path, "/a.nar?signature=a%2Fb");
            assert_eq!(request.headers.contains_key("authorization"), has_credentials);
        }
    }

    #[test]
    fn an_unreadable_narinfo_is_blamed_on_its_encoding_only_if_that_is_unsupported() {
        for (header, expected) in [
            ("Content-Encoding: deflate", "has the unsupported Content-Encoding 'deflate'"),
            ("Content-Encoding: gzip", "is damaged"),
        ] {
            let server = MockServer::start(move |_| response(200, &[header], "nonsense"));
            let cache = BinaryCache::new(&format!("http://{}", server.address)).unwrap();
            let error = cache.narinfo(&store_path("a"), &CancellationToken::new()).unwrap_err();
            assert!(error.message.contains(expected), "{error}");
        }
    }

    #[test]
    fn a_directory_does_not_lead_to_the_network() {
        let server = MockServer::start(|_| response(200, &[], "archive"));
        let cache = BinaryCache::new("file:///cache").unwrap();
        let url = format!("http://{}/a.nar", server.address);
        assert!(cache.get_nar(&url, &CancellationToken::new()).is_err());
        assert!(server.requests().is_empty());
    }

    #[test]
    fn a_transient_error_of_an_http_cache_is_retried() {
        let mut is_busy = false;
        let server = MockServer::start(move |_| {
            is_busy = !is_busy;
            if is_busy { response(429, &["Retry-After: 0"], "") } else { response(200, &[], "") }
        });
        let cache = BinaryCache::new(&format!("http://{}", server.address)).unwrap();
        assert!(cache.is_initialised(&CancellationToken::new()).unwrap());
        cache.put("a", b"text").unwrap();
        assert_eq!(server.requests().len(), 4);
    }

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

    #[test]
    fn a_path_with_a_leading_slash_starts_at_the_top_of_an_http_server() {
        let server = MockServer::start(|_| response(200, &[], "archive"));
        let cache =
            BinaryCache::new(&format!("http://me:secret@{}/cache", server.address)).unwrap();
        assert!(cache.get_nar("/nar/a.nar?b", &CancellationToken::new()).unwrap().is_some());
        let request = server.requests().remove(0);
        assert_eq!(request.path, "/nar/a.nar?b");
        assert!(request.headers.contains_key("authorization"));

        let directory = BinaryCache::new("file:///cache").unwrap();
        assert!(directory.get_nar("/dev/null", &CancellationToken::new()).is_err());
    }

    #[test]
    fn a_token_that_cannot_read_overwrites_nothing() {
        let server = MockServer::start(|request| {
            response(if request.method == "GET" { 403 } else { 200 }, &[], "")
        });
        let cache = BinaryCache::new(&format!("http://{}", server.address)).unwrap();
        assert!(cache.initialise().unwrap_err().hint.unwrap().contains("may read"));
        assert!(server.requests().iter().all(|request| request.method == "GET"));
    }
}
