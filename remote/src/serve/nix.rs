//! The cache server's implementation of Nix's binary cache protocol, extended with cached results and
//! failure histories under `results/`. A *cached result* names the outputs that belong to the cache key of
//! a build, a test or a command. A *failure history* lists the failures of one test or command.
//!
//! The server keeps no narinfo or result files. It adds each upload to its store, and generates and signs a
//! file from the store whenever a client asks for one.

mod failures;
mod nars;

use std::collections::BTreeSet;
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::{Request, StatusCode};
use store_core::{CacheEntry, ClaimedInfo, HistoryKey, StorePath};

pub(super) use self::nars::NarTransfers;
use super::body::{Content, PLAIN_TEXT, Response, ResponseBody, empty_response};
use super::error::RequestError;
use super::{ServerState, run_blocking, upload};
use crate::cache::{CACHE_INFO_FILE, cache_info, content_type};
use crate::narinfo::{MAX_SIGNATURES, NarInfo};
use crate::signed_result::{RESULTS_DIRECTORY, SignedResult};

/// The signatures that uploaders have sent, by their fingerprint, which is the text that they sign. The
/// server passes them on, for clients that trust an uploader but not the server.
struct UploadedSignatures;

impl CacheEntry for UploadedSignatures {
    const KIND: &str = "signatures";
    type Key = str;
    type Value = BTreeSet<String>;
}

/// Handles a request for the file `name` of the binary cache.
pub(super) async fn handle(
    state: &Arc<ServerState>,
    name: &str,
    request: Request<Incoming>,
) -> Result<Response, RequestError> {
    if name.starts_with("nar/") {
        return nars::handle(state, name, request).await;
    }
    match request.method().as_str() {
        "GET" | "HEAD" if name.is_empty() => {
            let text = format!("This cache signs with {}\n", state.settings.signing_key.public());
            Ok(ResponseBody::text(text).into_response(PLAIN_TEXT))
        }
        "GET" | "HEAD" => {
            let generate = || Ok(Content::Bytes(generate_document(state, name)?.into()));
            let content = state.response_cache.get_or_read(name, generate)?;
            Ok(ResponseBody::Complete(Some(content)).into_response(content_type(name)))
        }
        "PUT" => {
            let name = name.to_owned();
            let document = upload::receive_document(state, request).await?;
            run_blocking(state, move |state| {
                accept_document(state, &name, &document)?;
                state.response_cache.clear();
                Ok(empty_response())
            })
            .await
        }
        _ => Err(RequestError::method_not_allowed()),
    }
}

fn generate_document(state: &ServerState, name: &str) -> Result<String, RequestError> {
    if let Some(hash) = name.strip_suffix(".narinfo") {
        let claim = find_object(state, hash)?;
        let (compression, extension) =
            if state.settings.compress_nars { ("zstd", ".zst") } else { ("none", "") };
        let url = format!("nar/{}.nar{extension}", nars::file_stem(&claim));
        let mut narinfo = NarInfo::new(claim, url, compression);
        narinfo.signatures = signatures_for(state, &narinfo.fingerprint());
        return Ok(narinfo.to_text());
    }
    if let Some(key) = key_in_name(name).and_then(HistoryKey::from_path) {
        return failures::generate_document(state, &key);
    }
    if let Some(key) = key_in_name(name) {
        let result =
            state.storage.reader.cache().result(&key)?.ok_or_else(RequestError::not_found)?;
        let mut signed = SignedResult { key, result, signatures: BTreeSet::new() };
        signed.signatures = signatures_for(state, &signed.fingerprint());
        return Ok(signed.to_text());
    }
    if name == CACHE_INFO_FILE { Ok(cache_info()) } else { Err(RequestError::not_found()) }
}

fn accept_document(state: &ServerState, name: &str, document: &[u8]) -> Result<(), RequestError> {
    if name.ends_with(".narinfo") {
        return accept_narinfo(state, name, document);
    }
    if let Some(key) = key_in_name(name).and_then(HistoryKey::from_path) {
        return failures::accept_document(state, &key, document);
    }
    if let Some(key) = key_in_name(name) {
        return accept_result(state, &key, document);
    }
    // Nix also uploads these files, and stops if one is refused. The server has no use for them.
    if name == CACHE_INFO_FILE || name.ends_with(".ls") || name.starts_with("realisations/") {
        return Ok(());
    }
    Err(RequestError::method_not_allowed())
}

fn accept_narinfo(state: &ServerState, name: &str, document: &[u8]) -> Result<(), RequestError> {
    let narinfo = NarInfo::parse(document).map_err(RequestError::bad_request)?;
    if NarInfo::file_name(&narinfo.claim.path) != name {
        return Err(wrong_name_error());
    }
    if state.settings.required_keys.as_ref().is_some_and(|keys| !narinfo.is_trusted(keys)) {
        // Discard the NAR that was uploaded for this narinfo.
        state.nars.take_upload(&narinfo.url);
        return Err(untrusted_error());
    }
    nars::add_object(state, &narinfo)?;
    save_signatures(state, &narinfo.fingerprint(), narinfo.signatures);
    Ok(())
}

fn accept_result(
    state: &ServerState,
    key: &StorePath,
    document: &[u8],
) -> Result<(), RequestError> {
    let signed = SignedResult::parse(document).map_err(RequestError::bad_request)?;
    if signed.key != *key {
        return Err(wrong_name_error());
    }
    if state.settings.required_keys.as_ref().is_some_and(|keys| !signed.is_trusted(keys)) {
        return Err(untrusted_error());
    }
    state.storage.write(0, |store| store.cache().add_result(key, &signed.result))?;
    save_signatures(state, &signed.fingerprint(), signed.signatures);
    Ok(())
}

/// Adds uploaded signatures to the saved ones. If there are too many, the new ones are preferred, and one
/// place is left for the server's own signature.
fn save_signatures(state: &ServerState, fingerprint: &str, new: BTreeSet<String>) {
    let cache = state.storage.reader.cache();
    let old = cache.get::<UploadedSignatures>(fingerprint).unwrap_or_default();
    let signatures: BTreeSet<_> = new.into_iter().chain(old).take(MAX_SIGNATURES - 1).collect();
    if !signatures.is_empty() {
        cache.put::<UploadedSignatures>(fingerprint, &signatures);
    }
}

/// Returns the uploaders' signatures of a fingerprint, together with the server's own.
fn signatures_for(state: &ServerState, fingerprint: &str) -> BTreeSet<String> {
    let mut signatures =
        state.storage.reader.cache().get::<UploadedSignatures>(fingerprint).unwrap_or_default();
    signatures.insert(state.settings.signing_key.sign(fingerprint));
    signatures
}

/// Returns the metadata of the object whose store path has this hash, and marks the object as used.
fn find_object(state: &ServerState, hash: &str) -> Result<ClaimedInfo, RequestError> {
    let store = &state.storage.reader;
    let info = store.info_by_hash(hash).filter(|info| store.mark_used(&info.path));
    Ok(ClaimedInfo::of(info.ok_or_else(RequestError::not_found)?)?)
}

/// Returns the key of the result or of the failure history in a name of the form `results/KEY.json`.
fn key_in_name(name: &str) -> Option<StorePath> {
    let key = name.strip_prefix(RESULTS_DIRECTORY)?.strip_prefix('/')?.strip_suffix(".json")?;
    StorePath::from_basename(key.replace("%3F", "?").as_bytes()).ok()
}

fn wrong_name_error() -> RequestError {
    RequestError::bad_request("the file's contents do not match its name")
}

fn untrusted_error() -> RequestError {
    RequestError::new(StatusCode::FORBIDDEN, "it has no valid signature by a trusted key")
}
