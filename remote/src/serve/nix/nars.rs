//! Receives and sends NARs for the cache server, under `nar/`.
//!
//! The server keeps no NAR files. A client uploads a NAR and then its narinfo, so an uploaded NAR waits in a
//! temporary file until the narinfo arrives, and is then unpacked into the store. For a download, the NAR is
//! generated from the store and compressed on the fly.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use hyper::body::Incoming;
use hyper::{Method, Request};
use parking_lot::Mutex;
use store_builder::compression;
use store_core::{CacheEntry, ClaimedInfo, Context, Error, Result, Store, nixbase32, transfer};
use tokio::sync::Semaphore;

use super::find_object;
use crate::cache::content_type;
use crate::narinfo::NarInfo;
use crate::serve::ServerState;
use crate::serve::body::{Response, ResponseBody, StreamWriter, empty_response};
use crate::serve::error::RequestError;
use crate::serve::upload::Upload;

/// How long an uploaded NAR waits for its narinfo.
const NARINFO_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_WAITING_UPLOADS: usize = 4096;
/// Each download takes a thread, and the memory of a compressor.
const MAX_DOWNLOADS: usize = 512;
/// An upper bound on the disk space that a file or directory in a NAR takes in addition to its contents.
const ENTRY_OVERHEAD: u64 = 4096;

/// Maps the name under which a client has uploaded a NAR to the server's own [`file_stem`] for that NAR.
/// For a month after an upload, Nix uses its own copy of the narinfo, and so asks for the NAR under the name
/// that Nix chose.
struct UploadedName;

impl CacheEntry for UploadedName {
    const KIND: &str = "archive-name";
    type Key = str;
    type Value = String;
}

#[derive(Clone, Copy, PartialEq)]
enum NarCompression {
    None,
    Zstd,
    Xz,
    Bzip2,
}

/// Handles a request for the file `name`, which has the form `nar/STEM.nar` with an optional compression suffix.
pub(super) async fn handle(
    state: &Arc<ServerState>,
    name: &str,
    request: Request<Incoming>,
) -> Result<Response, RequestError> {
    let (stem, suffix) =
        name["nar/".len()..].split_once(".nar").ok_or_else(RequestError::not_found)?;
    let compression = match suffix {
        "" => NarCompression::None,
        ".zst" => NarCompression::Zstd,
        ".xz" => NarCompression::Xz,
        ".bz2" => NarCompression::Bzip2,
        _ => {
            return Err(RequestError::bad_request(
                "a NAR must be uncompressed, or compressed with zstd, xz or bzip2",
            ));
        }
    };
    let is_head = match *request.method() {
        Method::PUT => return receive(state, name, stem, request).await,
        Method::HEAD => true,
        Method::GET => false,
        _ => return Err(RequestError::method_not_allowed()),
    };

    // A name with a dash is one of the server's own. Any other name is one that an uploader has chosen. Nix
    // sends HEAD for such a name to ask whether it can skip the upload. Nix is told that the NAR is
    // missing, because the server needs the NAR in order to accept the narinfo.
    let stem = if stem.contains('-') {
        stem.to_owned()
    } else if is_head {
        return Err(RequestError::not_found());
    } else {
        state
            .storage
            .reader
            .cache()
            .get::<UploadedName>(name)
            .ok_or_else(RequestError::not_found)?
    };
    let (path_hash, nar_hash) = stem.split_once('-').ok_or_else(RequestError::not_found)?;
    let claim = find_object(state, path_hash)?;
    if nixbase32::encode(claim.nar_hash.digest_as_bytes()) != nar_hash {
        return Err(RequestError::not_found());
    }
    let (writer, body) =
        ResponseBody::stream((compression == NarCompression::None).then_some(claim.nar_size));
    if !is_head {
        let slot = state.nars.download_slots.clone().acquire_owned().await;
        let state = state.clone();
        // A download lasts as long as its client likes, so it gets its own thread. Tokio's limited pool of
        // blocking threads stays free for writes.
        let thread = thread::Builder::new().spawn(move || {
            send(&state, &claim, compression, writer);
            drop(slot);
        });
        thread.context("start a thread")?;
    }
    Ok(body.into_response(content_type(name)))
}

/// Returns the server's name for an object's NAR, without the directory and the extensions. `claim` is the
/// object's metadata, as a narinfo states it.
pub(super) fn file_stem(claim: &ClaimedInfo) -> String {
    format!(
        "{}-{}",
        nixbase32::encode(claim.path.digest()),
        nixbase32::encode(claim.nar_hash.digest_as_bytes())
    )
}

/// Writes an object's NAR to the body of a response. If that fails, the response is aborted.
fn send(
    state: &ServerState,
    claim: &ClaimedInfo,
    compression: NarCompression,
    mut writer: StreamWriter,
) {
    // A separate handle on the store protects this object, and no other, from eviction for as long as the
    // download takes.
    let sent = Store::open(state.storage.reader.directory()).and_then(|store| {
        write_compressed(&store, claim, compression, &mut writer).map_err(Error::host)
    });
    if let Err(error) = sent
        && !writer.is_closed()
    {
        state.settings.progress.note(&format!("cannot send {}: {error}", claim.path));
        writer.abort();
    }
}

/// Each compressor uses its fastest level. After an error, the compressed stream is not finished.
fn write_compressed(
    store: &Store,
    claim: &ClaimedInfo,
    compression: NarCompression,
    writer: &mut StreamWriter,
) -> io::Result<()> {
    let write_nar = |output: &mut dyn Write| {
        transfer::write_nar(store, &claim.path, output).map_err(io::Error::other)
    };
    match compression {
        NarCompression::None => write_nar(writer)?,
        NarCompression::Zstd => {
            let mut encoder = zstd::Encoder::new(&mut *writer, 1)?;
            encoder.set_pledged_src_size(Some(claim.nar_size))?;
            write_nar(&mut encoder)?;
            encoder.finish()?;
        }
        NarCompression::Xz => {
            let mut encoder = liblzma::write::XzEncoder::new(&mut *writer, 0);
            write_nar(&mut encoder)?;
            encoder.finish()?;
        }
        NarCompression::Bzip2 => {
            let mut encoder =
                bzip2::write::BzEncoder::new(&mut *writer, bzip2::Compression::fast());
            write_nar(&mut encoder)?;
            encoder.finish()?;
        }
    }
    writer.flush()
}

/// Receives a NAR, and keeps it until its narinfo arrives. `stem` must be the SHA-256 of the uploaded bytes.
async fn receive(
    state: &ServerState,
    name: &str,
    stem: &str,
    request: Request<Incoming>,
) -> Result<Response, RequestError> {
    let upload = Upload::receive(state, request).await?;
    if stem != nixbase32::encode(upload.sha256.digest_as_bytes()) {
        return Err(RequestError::bad_request("the contents do not match the SHA-256 in the URL"));
    }
    state.nars.add_upload(name, upload);
    Ok(empty_response())
}

/// Adds the object that `narinfo` describes to the store, from the NAR that was uploaded before. If the store
/// already has the object, that object stays as it is.
pub(super) fn add_object(state: &ServerState, narinfo: &NarInfo) -> Result<(), RequestError> {
    let claim = &narinfo.claim;
    let storage = &state.storage;
    let upload = state.nars.take_upload(&narinfo.url);
    if !storage.reader.contains(&claim.path)? {
        let upload = upload
            .ok_or_else(|| RequestError::bad_request("the narinfo's NAR has not been uploaded"))?;
        if claim.nar_size > state.settings.max_store_size {
            return Err(RequestError::bad_request("it expands to more than the whole cache"));
        }
        let path = upload.path();
        let mut file = BufReader::new(File::open(&path).path_context("read", &path)?);
        let suffix = compression::suffix_of(file.fill_buf().path_context("read", &path)?);
        let nar = compression::decompress(suffix, &mut file).map_err(RequestError::bad_request)?;
        let unpacked = transfer::unpack_nar(&storage.scratch_store, claim, nar)?;
        // If room has to be made for the object, its references must be the last to be evicted.
        for reference in &claim.references {
            storage.reader.mark_used(reference);
        }
        let size = claim.nar_size + u64::from(unpacked.entry_count()) * ENTRY_OVERHEAD;
        storage.write(size, |store| transfer::register_unpacked(store, vec![unpacked]))?;
    }
    storage.reader.cache().put::<UploadedName>(&narinfo.url, &file_stem(claim));
    Ok(())
}

/// The server's state for the NARs that are being uploaded and downloaded.
pub(in crate::serve) struct NarTransfers {
    /// The uploaded NARs that are waiting for their narinfos, by their file names.
    uploads: Mutex<HashMap<String, WaitingUpload>>,
    download_slots: Arc<Semaphore>,
}

struct WaitingUpload {
    upload: Arc<Upload>,
    received_at: Instant,
    /// How many narinfos are expected. Objects with the same contents have the same NAR.
    expected_narinfos: usize,
}

impl Default for NarTransfers {
    fn default() -> Self {
        Self { uploads: Mutex::default(), download_slots: Arc::new(Semaphore::new(MAX_DOWNLOADS)) }
    }
}

impl NarTransfers {
    pub(in crate::serve) fn remove_expired_uploads(&self) {
        self.uploads.lock().retain(|_, waiting| waiting.received_at.elapsed() < NARINFO_TIMEOUT);
    }

    /// Removes the NAR that has waited longest, and returns whether there was one.
    pub(in crate::serve) fn remove_oldest_upload(&self) -> bool {
        let mut uploads = self.uploads.lock();
        let oldest = uploads
            .iter()
            .min_by_key(|(_, waiting)| waiting.received_at)
            .map(|(name, _)| name.clone());
        oldest.and_then(|name| uploads.remove(&name)).is_some()
    }

    /// Returns the NAR for a narinfo that has arrived. The NAR stops waiting unless more narinfos are expected.
    pub(super) fn take_upload(&self, name: &str) -> Option<Arc<Upload>> {
        let mut uploads = self.uploads.lock();
        let waiting = uploads.get_mut(name)?;
        waiting.expected_narinfos -= 1;
        if waiting.expected_narinfos > 0 {
            return Some(waiting.upload.clone());
        }
        uploads.remove(name).map(|waiting| waiting.upload)
    }

    fn add_upload(&self, name: &str, upload: Upload) {
        let mut uploads = self.uploads.lock();
        let expected_narinfos =
            uploads.get(name).map_or(0, |waiting| waiting.expected_narinfos) + 1;
        let waiting = WaitingUpload {
            upload: Arc::new(upload),
            received_at: Instant::now(),
            expected_narinfos,
        };
        uploads.insert(name.to_owned(), waiting);
        if uploads.len() > MAX_WAITING_UPLOADS {
            drop(uploads);
            self.remove_oldest_upload();
        }
    }
}
