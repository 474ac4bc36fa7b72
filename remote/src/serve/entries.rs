//! Bazel's HTTP cache, and the keys and values of sccache and ccache.
//!
//! A value is an object that is named by its bytes, and its name is a key among the realisations.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use data_encoding::HEXLOWER_PERMISSIVE;
use hyper::body::Incoming;
use hyper::{Method, Request};
use store_core::{Context, StorePath, build_text_path, files};

use super::body::{Body, Content, Response, done};
use super::upload::Upload;
use super::{Refusal, State, action_result, blocking, webdav};

const LONGEST_NAME: usize = 1024;
const BINARY: &str = "application/octet-stream";

/// `path` is `ac/HASH` or `cas/HASH`, perhaps after the name of an instance.
pub(super) async fn bazel(
    state: &Arc<State>,
    path: &str,
    request: Request<Incoming>,
) -> Result<Response, Refusal> {
    let mut parts = path.rsplit('/');
    let hash = parts.next().and_then(|hash| HEXLOWER_PERMISSIVE.decode(hash.as_bytes()).ok());
    match (parts.next(), hash.and_then(|hash| <[u8; 32]>::try_from(hash).ok())) {
        (Some("ac"), Some(_)) if matches!(*request.method(), Method::GET | Method::HEAD) => {
            let name = format!("bazel/{path}");
            check_length(&name)?;
            let result = read(state, &name)?;
            blocking(state, move |state| {
                action_result::refresh_blobs(state, result.as_bytes())?;
                Ok(Body::Whole(Some(result)).respond(BINARY))
            })
            .await
        }
        (Some("ac"), Some(_)) => entry(state, format!("bazel/{path}"), None, request).await,
        (Some("cas"), Some(hash)) => {
            entry(state, blob_name(&HEXLOWER_PERMISSIVE.encode(&hash)), Some(hash), request).await
        }
        _ => {
            Err(Refusal::wrong("Bazel's paths end in ac/HASH or cas/HASH, with SHA-256 or BLAKE3"))
        }
    }
}

/// The name of the entry that holds Bazel's blob with this hexadecimal hash.
pub(super) fn blob_name(hash: &str) -> String {
    format!("bazel/cas/{}", hash.to_ascii_lowercase())
}

pub(super) async fn kv(
    state: &Arc<State>,
    path: &str,
    request: Request<Incoming>,
) -> Result<Response, Refusal> {
    let (name, is_folder) = (format!("kv/{path}"), path.is_empty() || path.ends_with('/'));
    match request.method().as_str() {
        "PROPFIND" => {
            let size = (!is_folder).then(|| read(state, &name)).transpose()?.map(|it| it.len());
            Ok(webdav::properties(request.uri().path(), size))
        }
        "MKCOL" => Ok(webdav::created()),
        _ if is_folder => Err(Refusal::method()),
        _ => entry(state, name, None, request).await,
    }
}

async fn entry(
    state: &Arc<State>,
    name: String,
    digest: Option<[u8; 32]>,
    request: Request<Incoming>,
) -> Result<Response, Refusal> {
    check_length(&name)?;
    let upload = match request.method().as_str() {
        "GET" | "HEAD" => {
            return Ok(Body::Whole(Some(read(state, &name)?)).respond(BINARY));
        }
        "PUT" => Some(Upload::receive(state, request).await?),
        "DELETE" => None,
        _ => return Err(Refusal::method()),
    };
    blocking(state, move |state| {
        match upload {
            Some(upload) => write(state, &name, &upload, digest)?,
            None => state.keeper.reader.remove_realisation(&key(&name))?,
        }
        state.recent.forget(&name);
        Ok(done())
    })
    .await
}

fn check_length(name: &str) -> Result<(), Refusal> {
    if name.len() > LONGEST_NAME {
        return Err(Refusal::wrong(format!("a name has at most {LONGEST_NAME} bytes")));
    }
    Ok(())
}

fn read(state: &State, name: &str) -> Result<Content, Refusal> {
    state.recent.get(name, || {
        let (file, size) = open(state, name)?;
        Ok(Content::of(file, size).context("read a value")?)
    })
}

/// Opens the value of an entry, and makes it the last to be evicted. Also returns its size.
pub(super) fn open(state: &State, name: &str) -> Result<(File, u64), Refusal> {
    let store = &state.keeper.reader;
    let object = store.read_realisation(&key(name)).and_then(|mut it| it.remove("out"));
    let path =
        store.real_path(&object.filter(|it| store.mark_used(it)).ok_or_else(Refusal::missing)?);
    // It may have been collected this moment.
    let file = File::open(&path).map_err(|_| Refusal::missing())?;
    match file.metadata().path_context("read", &path)? {
        it if it.is_file() && it.mtime() == 1 => Ok((file, it.len())),
        // Somebody has written to it.
        _ => Err(Refusal::missing()),
    }
}

fn write(
    state: &State,
    name: &str,
    upload: &Upload,
    digest: Option<[u8; 32]>,
) -> Result<(), Refusal> {
    let file = upload.path();
    if let Some(digest) = digest.filter(|digest| upload.sha256.digest_as_bytes() != digest)
        && files::digest(&file)?.0 != digest
    {
        return Err(Refusal::wrong("its bytes do not have the digest that names it"));
    }
    state.keeper.write(upload.size, |store| {
        let object = store.move_file("cached", &file, &upload.sha256)?;
        store.check_quickly(&object)?;
        let outputs = [("out".to_owned(), object)].into();
        match store.read_realisation(&key(name)) {
            Some(known) if known == outputs => Ok(()),
            _ => store.add_realisation(&key(name), &outputs),
        }
    })
}

fn key(name: &str) -> StorePath {
    build_text_path("entry", name.as_bytes(), []).expect("the name is valid")
}
