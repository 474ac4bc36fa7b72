//! The files that go to a worker, and those that come back. Both ends are the same program.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use store_builder::Fulfilment;
use store_core::{
    Arrival, Claim, Context, Error, ErrorCategory, FailureHistory, Result, Store, StorePath,
};

use super::api::Digest;
use super::blobs::{Blob, Source};
use crate::archive::compress;
use crate::narinfo::NarInfo;

/// An action's inputs: a folder with the archive of each object, and what to do with them.
pub(super) const INPUTS: &str = "inputs";
pub(super) const MANIFEST: &str = "manifest.json";
/// Its outputs: the archives one after another, and what they are.
pub(super) const OBJECTS: &str = "objects";
pub(super) const RECEIPT: &str = "receipt.json";
/// Notes the digest of an archive, by the hash of what it holds.
const PACKED: &str = "packed";

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest<O> {
    pub order: O,
    /// Each as a `.narinfo`.
    pub objects: Vec<String>,
    pub root: Option<String>,
    /// The action's timeout, if the client has set one.
    pub timeout: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Receipt {
    /// The name of each, and its `.narinfo`.
    outputs: Vec<(String, String)>,
    /// Whether the host is to blame or else the input, the message, and the hint.
    failure: Option<(Option<bool>, String, Option<String>)>,
    is_remembered: bool,
    histories: Vec<FailureHistory>,
    is_flaky: bool,
    /// It has failed as root, and might not as another user.
    pub wants_user: bool,
}

/// The files of [`INPUTS`], and what a manifest says of them.
pub(super) fn archives(
    store: &Store,
    objects: &BTreeSet<StorePath>,
) -> Result<(BTreeMap<String, Blob>, Vec<String>)> {
    let mut all = (BTreeMap::new(), Vec::new());
    for path in objects {
        let info = store.info(path)?;
        let known = || {
            let (hash, size_bytes) = store.notes(PACKED).read(&info.nar_hash)?;
            Some(Blob { digest: Digest { hash, size_bytes }, source: Source::Object(path.clone()) })
        };
        let first_time = || {
            let _lock = store.lock(&format!("pack {}", info.nar_hash))?;
            known().map_or_else(|| pack(store, path), Ok)
        };
        let blob = known().map_or_else(first_time, Ok)?;
        // Who has built it differs between hosts, and must not change the action.
        let info =
            describe(Claim { deriver: None, ..Claim::of(info)? }, blob.digest.size_bytes as u64);
        all.0.insert(info.url.clone(), blob);
        all.1.push(info.text());
    }
    Ok(all)
}

pub(super) fn pack(store: &Store, path: &StorePath) -> Result<Blob> {
    let info = store.info(path)?;
    let blob = Blob::of(Bytes::from_owner(compress(store, path, info.nar_size)?));
    store.notes(PACKED).write(&info.nar_hash, &(&blob.digest.hash, blob.digest.size_bytes));
    Ok(blob)
}

pub(super) fn unpack(store: &Store, claim: &Claim, archive: impl Read) -> Result<Arrival> {
    let archive = zstd::Decoder::with_buffer(BufReader::with_capacity(128 << 10, archive))
        .context("decompress")?;
    store
        .unpack(claim, archive)
        .map_err(|error| error.with_category(ErrorCategory::Host).during(claim.path.name()))
}

pub(super) fn parse(narinfo: &str) -> Result<NarInfo> {
    NarInfo::parse(narinfo.as_bytes()).map_err(Error::host)
}

fn describe(claim: Claim, size: u64) -> NarInfo {
    let (url, (file_hash, signatures)) =
        (NarInfo::name_of(&claim.path).replace("narinfo", "nar.zst"), Default::default());
    NarInfo { claim, url, compression: "zstd".into(), file_hash, file_size: Some(size), signatures }
}

impl Receipt {
    /// Writes the outputs to `objects`.
    pub(super) fn seal(
        store: Option<&Store>,
        fulfilment: Fulfilment,
        objects: &Path,
    ) -> Result<Self> {
        let Fulfilment { outputs, failure, is_remembered, histories, is_flaky } = fulfilment;
        let (mut file, mut described) =
            (File::create(objects).path_context("create", objects)?, Vec::new());
        for (store, (name, path)) in store.into_iter().cycle().zip(outputs) {
            let claim = Claim::of(store.info(&path)?)?;
            let archive = compress(store, &path, claim.nar_size)?;
            file.write_all(&archive).path_context("write", objects)?;
            described.push((name, describe(claim, archive.len() as u64).text()));
        }
        let failure = failure.map(|Error { category: blame, message, hint, .. }| {
            (
                (blame != ErrorCategory::Failure).then_some(blame == ErrorCategory::Host),
                message,
                hint,
            )
        });
        Ok(Self {
            outputs: described,
            failure,
            is_remembered,
            histories,
            is_flaky,
            wants_user: false,
        })
    }

    /// Adds the outputs to the store.
    pub(super) fn open(self, store: &Store, objects: &Path) -> Result<Fulfilment> {
        let mut file = File::open(objects).path_context("read", objects)?;
        let (mut outputs, mut arrivals, mut start) = (BTreeMap::new(), Vec::new(), 0_u64);
        for (name, text) in self.outputs {
            let NarInfo { claim, file_size, .. } = parse(&text)?;
            file.seek(SeekFrom::Start(start)).path_context("read", objects)?;
            arrivals.push(unpack(store, &claim, (&file).take(file_size.unwrap_or(0)))?);
            start = start.saturating_add(file_size.unwrap_or(0));
            outputs.insert(name, claim.path);
        }
        store.admit(arrivals)?;
        let failure = self.failure.map(|(is_host, message, hint)| match is_host {
            None => Error { hint, ..Error::failure(message) },
            Some(false) => Error { hint, ..Error::input(message) },
            Some(true) => Error { hint, ..Error::host(message).during("on the worker") },
        });
        let Self { is_remembered, histories, is_flaky, .. } = self;
        Ok(Fulfilment { outputs, failure, is_remembered, histories, is_flaky })
    }
}
