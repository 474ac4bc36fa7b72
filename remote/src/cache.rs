//! A binary cache as a client sees it: named files, in a folder, behind HTTP or in a bucket.

mod folder;
mod http;
mod pace;
mod s3;

use std::io::Read;
use std::time::Duration;

use store_core::{Error, ErrorCategory, HistoryKey, Result, STORE_DIR, StorePath};
use url::Url;

use self::pace::Paced;
use crate::failures::SignedHistories;
use crate::narinfo::{DOCUMENT_LIMIT, NarInfo};
use crate::results::SignedOutcome;

pub(crate) const DESCRIPTION: &str = "nix-cache-info";
/// For a connection, for an answer, and for the next bytes of one.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Cache {
    /// Its URL without credentials or parameters.
    name: String,
    transport: Box<dyn Transport>,
    is_local: bool,
}

trait Transport: Send + Sync {
    fn get(&self, name: &str) -> Result<Answer>;
    /// Nobody sees a part of it.
    fn put(&self, name: &str, bytes: &[u8]) -> Result<()>;
}

enum Answer {
    Found(Box<dyn Read>),
    Missing,
    /// A bucket that may not be listed says this of a missing file too.
    Forbidden(Error),
}

impl Cache {
    /// Nothing is asked of it yet.
    pub fn new(text: &str) -> Result<Self> {
        let wrong = |problem: &dyn std::fmt::Display| {
            let shown = text.rsplit('@').next().unwrap_or(text);
            Error::input(format!("{shown} is not a cache: {problem}"))
                .hint("write file:///FOLDER, http://HOST, https://HOST or s3://BUCKET")
        };
        let url = Url::parse(text).map_err(|cause| wrong(&cause))?;
        let transport: Box<dyn Transport> = match url.scheme() {
            "file" => {
                let path = url.to_file_path().map_err(|()| wrong(&"its path is not absolute"))?;
                Box::new(folder::Folder(path))
            }
            "http" | "https" if url[url::Position::BeforePath..].contains('@') => {
                return Err(wrong(&"a slash in a token is written %2F"));
            }
            "http" | "https" => Box::new(http::Http::new(&url)),
            "s3" => Box::new(s3::Bucket::new(&url)?),
            other => return Err(wrong(&format!("'{other}' is not supported"))),
        };
        let name = store_builder::shown(url[..url::Position::AfterPath].trim_end_matches('/'));
        Ok(Self { name, transport, is_local: url.scheme() == "file" })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it can be used without a network.
    pub fn is_local(&self) -> bool {
        self.is_local
    }

    /// Says whether anything has been written to it yet.
    pub(crate) fn check(&self) -> Result<bool> {
        let text = match self.transport.get(DESCRIPTION)? {
            Answer::Found(body) => document(DESCRIPTION, Box::new(Paced::new(body)))?,
            Answer::Missing => return Ok(false),
            Answer::Forbidden(error) => return Err(error),
        };
        let text = String::from_utf8_lossy(&text);
        match text.lines().find_map(|line| line.strip_prefix("StoreDir:")).map(str::trim) {
            None | Some(STORE_DIR) => Ok(true),
            Some(other) => Err(Error::input(format!("it is for {other:.100}, not {STORE_DIR}"))),
        }
    }

    pub(crate) fn get(&self, name: &str) -> Result<Option<Box<dyn Read>>> {
        Ok(match self.transport.get(name)? {
            Answer::Found(body) if self.is_local => Some(body),
            Answer::Found(body) => Some(Box::new(Paced::new(body))),
            Answer::Missing | Answer::Forbidden(_) => None,
        })
    }

    pub(crate) fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.transport.put(name, bytes)
    }

    /// An error blames the work if the cache has answered, but wrongly.
    pub(crate) fn narinfo(&self, path: &StorePath) -> Result<Option<NarInfo>> {
        self.parsed(&NarInfo::name_of(path), NarInfo::parse, |it| it.claim.path == *path)
    }

    /// Likewise.
    pub(crate) fn outcome(&self, key: &StorePath) -> Result<Option<SignedOutcome>> {
        self.parsed(&SignedOutcome::name_of(key), SignedOutcome::parse, |it| it.key == *key)
    }

    /// An error blames the work if the cache has answered with a damaged file.
    pub(crate) fn failure_histories(&self, key: &HistoryKey) -> Result<Option<SignedHistories>> {
        self.parsed(&SignedHistories::file_name(key), SignedHistories::parse, |_| true)
    }

    fn parsed<T>(
        &self,
        name: &str,
        parse: fn(&[u8]) -> Result<T, String>,
        is_wanted: impl FnOnce(&T) -> bool,
    ) -> Result<Option<T>> {
        let Some(body) = self.get(name)? else { return Ok(None) };
        match parse(&document(name, body)?) {
            Ok(found) if is_wanted(&found) => Ok(Some(found)),
            Ok(_) => Err(Error::failure(format!("{name} describes something else"))),
            Err(problem) => Err(Error::failure(format!("{name} is damaged: {problem}"))),
        }
    }
}

/// Treats a damaged file as a missing one, so that a push writes it again.
pub(crate) fn unless_damaged<T>(found: Result<Option<T>>) -> Result<Option<T>> {
    found.or_else(
        |error| if error.category == ErrorCategory::Failure { Ok(None) } else { Err(error) },
    )
}

pub(crate) fn description() -> String {
    format!("StoreDir: {STORE_DIR}\nWantMassQuery: 1\nPriority: 30\n")
}

/// For servers that pass it on.
pub(crate) fn content_type(name: &str) -> &'static str {
    match name.rsplit_once('.') {
        _ if name == DESCRIPTION => "text/x-nix-cache-info",
        Some((_, "narinfo")) => "text/x-nix-narinfo",
        Some((_, "json")) => "application/json",
        _ => "application/x-nix-nar",
    }
}

fn document(name: &str, body: Box<dyn Read>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match body.take(DOCUMENT_LIMIT + 1).read_to_end(&mut bytes) {
        Ok(length) if length as u64 <= DOCUMENT_LIMIT => Ok(bytes),
        Ok(_) => Err(Error::failure(format!("{name} is larger than {} MiB", DOCUMENT_LIMIT >> 20))),
        Err(cause) => Err(Error::host(format!("cannot read {name}: {cause}"))),
    }
}
