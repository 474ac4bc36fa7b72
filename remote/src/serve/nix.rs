//! Nix's binary cache protocol, and our results beside it.
//!
//! Every document is made from the store, and signed, when it is asked for.

mod archives;
mod failures;

use std::collections::BTreeSet;
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::{Request, StatusCode};
use store_core::{Claim, HistoryKey, StorePath};

pub(super) use self::archives::Archives;
use super::body::{Body, Content, Response, TEXT, done};
use super::{Refusal, State, blocking, upload};
use crate::cache::{DESCRIPTION, content_type, description};
use crate::narinfo::{MOST_SIGNATURES, NarInfo};
use crate::results::{FOLDER, SignedOutcome};

/// Notes the signatures that came with a fingerprint.
const SIGNATURES: &str = "signatures";

pub(super) async fn answer(
    state: &Arc<State>,
    name: &str,
    request: Request<Incoming>,
) -> Result<Response, Refusal> {
    if name.starts_with("nar/") {
        return archives::answer(state, name, request).await;
    }
    match request.method().as_str() {
        "GET" | "HEAD" if name.is_empty() => {
            Ok(Body::text(format!("This cache signs with {}\n", state.settings.key.public()))
                .respond(TEXT))
        }
        "GET" | "HEAD" => {
            let read =
                || Ok(Content::Bytes(read(state, name)?.ok_or_else(Refusal::missing)?.into()));
            Ok(Body::Whole(Some(state.recent.get(name, read)?)).respond(content_type(name)))
        }
        "PUT" => {
            let (name, text) = (name.to_owned(), upload::document(state, request).await?);
            blocking(state, move |state| {
                write(state, &name, &text)?;
                state.recent.forget(&name);
                Ok(done())
            })
            .await
        }
        _ => Err(Refusal::method()),
    }
}

fn read(state: &State, name: &str) -> Result<Option<String>, Refusal> {
    let store = &state.keeper.reader;
    if let Some(hash) = name.strip_suffix(".narinfo") {
        let Some(claim) = find(state, hash)? else { return Ok(None) };
        let (compression, suffix) =
            if state.settings.compresses { ("zstd", ".zst") } else { ("none", "") };
        let url = format!("nar/{}.nar{suffix}", archives::stem_of(&claim));
        let (file_hash, file_size, signatures) = Default::default();
        let info = NarInfo {
            claim,
            url,
            compression: compression.into(),
            file_hash,
            file_size,
            signatures,
        };
        return Ok(Some(
            NarInfo { signatures: signatures_of(state, &info.fingerprint()), ..info }.text(),
        ));
    }
    if let Some(key) = key_of(name).and_then(HistoryKey::from_path) {
        return failures::read(state, &key);
    }
    if let Some(key) = key_of(name) {
        let Some(outcome) = store.outcome(&key)? else { return Ok(None) };
        let plain = SignedOutcome { key, outcome, signatures: BTreeSet::new() };
        return Ok(Some(
            SignedOutcome { signatures: signatures_of(state, &plain.fingerprint()), ..plain }
                .text(),
        ));
    }
    Ok((name == DESCRIPTION).then(description))
}

fn write(state: &State, name: &str, text: &[u8]) -> Result<(), Refusal> {
    if let Some(key) = key_of(name).and_then(HistoryKey::from_path) {
        return failures::write(state, &key, text);
    }
    let required = state.settings.required.as_deref();
    let misplaced = || Refusal::wrong("it describes something other than its name says");
    let (fingerprint, signatures) = if name.ends_with(".narinfo") {
        let info = NarInfo::parse(text).map_err(Refusal::wrong)?;
        if NarInfo::name_of(&info.claim.path) != name {
            return Err(misplaced());
        }
        if required.is_some_and(|keys| !info.is_vouched_for(keys)) {
            state.archives.take(&info.url);
            return Err(unsigned());
        }
        state.archives.admit(state, &info)?;
        (info.fingerprint(), info.signatures)
    } else if let Some(key) = key_of(name) {
        let signed = SignedOutcome::parse(text).map_err(Refusal::wrong)?;
        if signed.key != key {
            return Err(misplaced());
        }
        if required.is_some_and(|keys| !signed.is_vouched_for(keys)) {
            return Err(unsigned());
        }
        state.keeper.write(0, |store| store.add_outcome(&key, &signed.outcome))?;
        (signed.fingerprint(), signed.signatures)
    } else {
        // Nix stops at a refusal, and nothing here needs these.
        let is_extra =
            name == DESCRIPTION || name.ends_with(".ls") || name.starts_with("realisations/");
        return is_extra.then_some(()).ok_or_else(Refusal::method);
    };
    let notes = state.keeper.reader.notes(SIGNATURES);
    let known: Vec<String> = notes.read(&fingerprint).unwrap_or_default();
    let all = BTreeSet::from_iter(signatures.into_iter().chain(known).take(MOST_SIGNATURES - 1));
    if !all.is_empty() {
        notes.write(&fingerprint, &all);
    }
    Ok(())
}

fn unsigned() -> Refusal {
    Refusal::new(StatusCode::FORBIDDEN, "it has no valid signature by a trusted key")
}

/// The object whose path has this hash.
fn find(state: &State, hash: &str) -> Result<Option<Claim>, Refusal> {
    let store = &state.keeper.reader;
    let info = store.info_by_hash(hash).filter(|info| store.mark_used(&info.path));
    Ok(info.map(Claim::of).transpose()?)
}

/// Ours, and those of whoever has uploaded it.
fn signatures_of(state: &State, fingerprint: &str) -> BTreeSet<String> {
    let others: Vec<String> =
        state.keeper.reader.notes(SIGNATURES).read(fingerprint).unwrap_or_default();
    others.into_iter().chain([state.settings.key.sign(fingerprint)]).collect()
}

fn key_of(name: &str) -> Option<StorePath> {
    let name = name.strip_prefix(FOLDER)?.strip_prefix('/')?.strip_suffix(".json")?;
    StorePath::from_basename(name.replace("%3F", "?").as_bytes()).ok()
}
