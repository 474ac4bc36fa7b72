//! Serves and accepts failure histories.
//!
//! The server merges each upload into its store's own history, and signs that history when it serves it.
//! It also passes on the uploaders' signed copies, for clients that trust them and not the server.

use store_core::HistoryKey;

use super::{Refusal, State, unsigned};
use crate::failures::SignedHistories;

/// The kind of the notes that hold the uploaders' signed copies.
const UPLOAD_NOTES: &str = "signed-failures";

pub(super) fn read(state: &State, key: &HistoryKey) -> Result<Option<String>, Refusal> {
    let history = state.keeper.reader.failure_history(key)?;
    if history.is_empty() {
        return Ok(None);
    }
    let mut file = uploaded(state, key);
    file.sign(key, history, &state.settings.key);
    Ok(Some(file.text()))
}

pub(super) fn write(state: &State, key: &HistoryKey, text: &[u8]) -> Result<(), Refusal> {
    let upload = SignedHistories::parse(text).map_err(Refusal::wrong)?;
    if upload.is_empty() {
        return Err(Refusal::wrong("it has no history"));
    }
    let accepted = match &state.settings.required {
        Some(trusted) => upload.merge_trusted(key, trusted),
        None => upload.merge_all(),
    };
    if accepted.is_empty() {
        return Err(unsigned());
    }
    state.keeper.write(2 * text.len() as u64, |store| {
        // The note is written under the history's lock, so that uploads at the same time all count.
        store.update_failure_history(key, |history| {
            history.merge(&accepted);
            let mut file = uploaded(state, key);
            file.update(upload);
            store.notes(UPLOAD_NOTES).write(key.path().to_basename(), &file);
        })
    })
}

fn uploaded(state: &State, key: &HistoryKey) -> SignedHistories {
    state.keeper.reader.notes(UPLOAD_NOTES).read(key.path().to_basename()).unwrap_or_default()
}
