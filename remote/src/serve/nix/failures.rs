//! Serves and accepts failure histories on the cache server. A failure history lists the failures of one test
//! or command, and keeps clients from using its cached pass after it has failed.
//!
//! The server merges each upload into its store's own history, and signs that history when it serves it.
//! It also passes on the uploaders' signed copies, for clients that trust an uploader but not the server.

use store_core::{CacheEntry, HistoryKey, StorePath};

use super::untrusted_error;
use crate::serve::ServerState;
use crate::serve::error::RequestError;
use crate::signed_failures::SignedHistories;

/// The signed copies of a history that uploaders have sent, by the history's key.
struct UploadedHistories;

impl CacheEntry for UploadedHistories {
    const KIND: &str = "signed-failures";
    type Key = StorePath;
    type Value = SignedHistories;
}

pub(super) fn generate_document(
    state: &ServerState,
    key: &HistoryKey,
) -> Result<String, RequestError> {
    let history = state.storage.reader.cache().failure_history(key)?;
    if history.is_empty() {
        return Err(RequestError::not_found());
    }
    let mut file = uploaded_copies(state, key);
    file.sign(key, history, &state.settings.signing_key);
    Ok(file.to_text())
}

pub(super) fn accept_document(
    state: &ServerState,
    key: &HistoryKey,
    document: &[u8],
) -> Result<(), RequestError> {
    let upload = SignedHistories::parse(document).map_err(RequestError::bad_request)?;
    if upload.is_empty() {
        return Err(RequestError::bad_request("it has no history"));
    }
    let accepted = match &state.settings.required_keys {
        Some(keys) => upload.merge_trusted(key, keys),
        None => upload.merge_all(),
    };
    if accepted.is_empty() {
        return Err(untrusted_error());
    }
    // The upload is stored twice: merged into the history, and as signed copies.
    state.storage.write(2 * document.len() as u64, |store| {
        // The copies are written under the history's lock, so that simultaneous uploads all count.
        store.cache().update_failure_history(key, |history| {
            history.merge(&accepted);
            let mut copies = uploaded_copies(state, key);
            copies.update(upload);
            store.cache().put::<UploadedHistories>(key.path(), &copies);
        })
    })
}

fn uploaded_copies(state: &ServerState, key: &HistoryKey) -> SignedHistories {
    state.storage.reader.cache().get::<UploadedHistories>(key.path()).unwrap_or_default()
}
