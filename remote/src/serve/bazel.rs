//! Bazel's HTTP cache protocol, on top of the server's key-value storage. `cas/HASH` holds a blob with that
//! hash, and `ac/HASH` holds the result of an action, which names its output blobs.
//!
//! Bazel downloads an output only when it needs it, which may be long after the cache hit. If the blob has
//! been evicted by then, Bazel fails with exit status 39. So a result is a hit only if all its blobs are
//! here, and each hit makes them the last to be evicted.

use std::collections::HashSet;
use std::fs::File;
use std::sync::Arc;

use bazel_remote_apis::build::bazel::remote::execution::v2::{
    ActionResult, Digest, Directory, Tree,
};
use data_encoding::HEXLOWER_PERMISSIVE;
use hyper::body::Incoming;
use hyper::{Method, Request};
use prost::Message;
use store_core::Context;

use super::body::{Content, Response};
use super::error::RequestError;
use super::{ServerState, key_value, run_blocking};

/// Handles a request for `/bazel/PATH`. The path is `ac/HASH` or `cas/HASH`, optionally after an instance
/// name, with which a client keeps its action results apart from those of other clients.
pub(super) async fn handle(
    state: &Arc<ServerState>,
    path: &str,
    request: Request<Incoming>,
) -> Result<Response, RequestError> {
    let invalid_path = || {
        RequestError::bad_request(
            "Bazel's paths end in ac/HASH or cas/HASH, with SHA-256 or BLAKE3",
        )
    };
    let mut segments = path.rsplit('/');
    let hash = segments.next().and_then(|hash| HEXLOWER_PERMISSIVE.decode(hash.as_bytes()).ok());
    let hash: [u8; 32] = hash.and_then(|hash| hash.try_into().ok()).ok_or_else(invalid_path)?;
    let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
    match segments.next() {
        Some("ac") if is_read => read_action_result(state, &format!("bazel/{path}")).await,
        Some("ac") => key_value::handle_entry(state, format!("bazel/{path}"), None, request).await,
        Some("cas") => {
            key_value::handle_entry(
                state,
                blob_name(&HEXLOWER_PERMISSIVE.encode(&hash)),
                Some(hash),
                request,
            )
            .await
        }
        _ => Err(invalid_path()),
    }
}

/// Returns the name of the entry that holds the blob with this hexadecimal hash. All instances share their blobs.
fn blob_name(hash: &str) -> String {
    format!("bazel/cas/{}", hash.to_ascii_lowercase())
}

async fn read_action_result(
    state: &Arc<ServerState>,
    name: &str,
) -> Result<Response, RequestError> {
    key_value::check_name(name)?;
    let value = key_value::read_value(state, name)?;
    run_blocking(state, move |state| {
        // With `layout=bazel`, ccache keeps values of its own format under `ac/`. They name no blobs.
        if let Ok(result) = ActionResult::decode(value.as_bytes()) {
            state.storage.without_eviction(|| mark_blobs_used(state, &result))?;
        }
        Ok(key_value::value_response(value))
    })
    .await
}

/// Marks every blob that `result` names as used. Fails with 404 if a blob is missing.
fn mark_blobs_used(state: &ServerState, result: &ActionResult) -> Result<(), RequestError> {
    let files = result.output_files.iter().flat_map(|file| &file.digest);
    for digest in files.chain(&result.stdout_digest).chain(&result.stderr_digest) {
        open_blob(state, digest)?;
    }
    for output in &result.output_directories {
        if let Some(digest) = &output.tree_digest {
            let tree: Tree = read_message(state, digest)?;
            for directory in tree.root.iter().chain(&tree.children) {
                mark_files_used(state, directory)?;
            }
        }
        if let Some(digest) = &output.root_directory_digest {
            mark_directories_used(state, digest)?;
        }
    }
    Ok(())
}

/// Handles an output that has a blob for each directory, instead of one `Tree` for them all.
fn mark_directories_used(state: &ServerState, top: &Digest) -> Result<(), RequestError> {
    let mut pending = vec![top.clone()];
    let mut seen = HashSet::new();
    while let Some(digest) = pending.pop() {
        if seen.insert(digest.hash.clone()) {
            let directory: Directory = read_message(state, &digest)?;
            mark_files_used(state, &directory)?;
            pending.extend(directory.directories.into_iter().filter_map(|child| child.digest));
        }
    }
    Ok(())
}

fn mark_files_used(state: &ServerState, directory: &Directory) -> Result<(), RequestError> {
    for digest in directory.files.iter().flat_map(|file| &file.digest) {
        open_blob(state, digest)?;
    }
    Ok(())
}

/// Decodes a blob. A blob that cannot be decoded counts as missing, so that Bazel runs the action again.
fn read_message<M: Message + Default>(
    state: &ServerState,
    digest: &Digest,
) -> Result<M, RequestError> {
    let Some((file, size)) = open_blob(state, digest)? else { return Ok(M::default()) };
    let content = Content::from_file(file, size).context("read a blob")?;
    M::decode(content.as_bytes()).map_err(|_| RequestError::not_found())
}

/// Opens a blob and marks it as used. Returns `None` for the empty blob, which clients need neither upload
/// nor download.
fn open_blob(state: &ServerState, digest: &Digest) -> Result<Option<(File, u64)>, RequestError> {
    if digest.size_bytes == 0 {
        return Ok(None);
    }
    key_value::open_value(state, &blob_name(&digest.hash)).map(Some)
}
