//! The cache server's key-value storage. sccache and ccache use it under `/kv/`, and Bazel's cache is built on it.
//!
//! Each value is a store object that is named by its contents. An entry's name is hashed to a key, and the
//! store records a *realisation*, a mapping from that key to the object, just as it does for a finished
//! build. So the store's garbage collector evicts entries like anything else.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use hyper::Request;
use hyper::body::Incoming;
use store_core::{Context, StorePath, Verifier, build_text_path, files};

use super::body::{Content, Response, ResponseBody, empty_response};
use super::error::RequestError;
use super::upload::Upload;
use super::{ServerState, run_blocking, webdav};

const MAX_NAME_LENGTH: usize = 1024;
/// The modification time that the store gives to all its files, in seconds since 1970.
const STORE_MTIME: i64 = 1;

/// Handles a request for `/kv/PATH`.
pub(super) async fn handle(
    state: &Arc<ServerState>,
    path: &str,
    request: Request<Incoming>,
) -> Result<Response, RequestError> {
    let name = format!("kv/{path}");
    let is_directory = path.is_empty() || path.ends_with('/');
    match request.method().as_str() {
        "PROPFIND" => {
            let size = if is_directory { None } else { Some(read_value(state, &name)?.len()) };
            Ok(webdav::properties_response(request.uri().path(), size))
        }
        "MKCOL" => Ok(webdav::created_response()),
        _ if is_directory => Err(RequestError::method_not_allowed()),
        _ => handle_entry(state, name, None, request).await,
    }
}

/// Reads, writes or deletes the entry `name`. If `expected_hash` is given, an uploaded value must have it as
/// its SHA-256 or its BLAKE3 hash.
pub(super) async fn handle_entry(
    state: &Arc<ServerState>,
    name: String,
    expected_hash: Option<[u8; 32]>,
    request: Request<Incoming>,
) -> Result<Response, RequestError> {
    check_name(&name)?;
    let upload = match request.method().as_str() {
        "GET" | "HEAD" => return Ok(value_response(read_value(state, &name)?)),
        "PUT" => Some(Upload::receive(state, request).await?),
        "DELETE" => None,
        _ => return Err(RequestError::method_not_allowed()),
    };
    run_blocking(state, move |state| {
        match upload {
            Some(upload) => write_value(state, &name, &upload, expected_hash)?,
            None => state.storage.reader.cache().invalidate(&cache_key(&name))?,
        }
        state.response_cache.clear();
        Ok(empty_response())
    })
    .await
}

pub(super) fn check_name(name: &str) -> Result<(), RequestError> {
    if name.len() > MAX_NAME_LENGTH {
        return Err(RequestError::bad_request(format!(
            "a name has at most {MAX_NAME_LENGTH} bytes"
        )));
    }
    Ok(())
}

pub(super) fn value_response(value: Content) -> Response {
    ResponseBody::Complete(Some(value)).into_response("application/octet-stream")
}

/// Returns the value of an entry, from the server's memory if it was read recently.
pub(super) fn read_value(state: &ServerState, name: &str) -> Result<Content, RequestError> {
    state.response_cache.get_or_read(name, || {
        let (file, size) = open_value(state, name)?;
        Ok(Content::from_file(file, size).context("read a value")?)
    })
}

/// Opens the value of an entry, and makes it the last to be evicted. Returns the file and its size.
pub(super) fn open_value(state: &ServerState, name: &str) -> Result<(File, u64), RequestError> {
    let store = &state.storage.reader;
    let object = store
        .cache()
        .realisation_unchecked(&cache_key(name))
        .and_then(|mut outputs| outputs.remove("out"));
    let object =
        object.filter(|object| store.mark_used(object)).ok_or_else(RequestError::not_found)?;
    let path = store.real_path(&object);
    // The object may have been evicted just now.
    let file = File::open(&path).map_err(|_| RequestError::not_found())?;
    let metadata = file.metadata().path_context("read", &path)?;
    // Another modification time means that somebody has written to the file, so it cannot be trusted.
    if !metadata.is_file() || metadata.mtime() != STORE_MTIME {
        return Err(RequestError::not_found());
    }
    Ok((file, metadata.len()))
}

fn write_value(
    state: &ServerState,
    name: &str,
    upload: &Upload,
    expected_hash: Option<[u8; 32]>,
) -> Result<(), RequestError> {
    let file = upload.path();
    // The BLAKE3 hash is computed only if the SHA-256 does not match.
    if let Some(hash) = expected_hash
        && upload.sha256.digest_as_bytes() != hash
        && files::digest(&file)?.0 != hash
    {
        return Err(RequestError::bad_request("the contents do not match the digest in the URL"));
    }
    state.storage.write(upload.size, |store| {
        let object = store.move_file("cached", &file, &upload.sha256)?;
        Verifier::new(store).check_quickly(&object)?;
        let key = cache_key(name);
        let outputs = [("out".to_owned(), object)].into();
        if store.cache().realisation_unchecked(&key).as_ref() != Some(&outputs) {
            store.cache().add_realisation(&key, &outputs)?;
        }
        Ok(())
    })
}

fn cache_key(name: &str) -> StorePath {
    build_text_path("entry", name.as_bytes(), []).expect("the name is valid")
}
