//! The archives of objects. None is kept: one that comes is unpacked, and one that goes is made anew.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hyper::body::Incoming;
use hyper::{Method, Request};
use store_builder::compression;
use store_core::{Claim, Context, Error, Result, Store, StorePath, nixbase32};
use tokio::sync::Semaphore;

use crate::cache::content_type;
use crate::held;
use crate::narinfo::NarInfo;
use crate::serve::body::{Body, Feed, Response, done};
use crate::serve::upload::Upload;
use crate::serve::{Refusal, State};

/// How long an archive waits for its `.narinfo`.
const WAIT: Duration = Duration::from_secs(3600);
const MOST_WAITING: usize = 4096;
/// Each takes a thread, and the memory of a compressor.
const MADE_AT_ONCE: usize = 512;
/// Notes what an uploader has called an object's archive. Nix asks for it by that name for a month.
const ALIASES: &str = "archive-name";
/// What an entry of an archive takes on the disk, at the most, besides its bytes.
const ENTRY_COST: u64 = 4096;

pub(in crate::serve) struct Archives {
    waiting: Mutex<HashMap<String, Waiting>>,
    makers: Arc<Semaphore>,
}

struct Waiting {
    upload: Arc<Upload>,
    since: Instant,
    /// Objects with the same contents have the same archive.
    claimants: usize,
}

impl Default for Archives {
    fn default() -> Self {
        Self { waiting: Mutex::default(), makers: Arc::new(Semaphore::new(MADE_AT_ONCE)) }
    }
}

pub(super) async fn answer(
    state: &Arc<State>,
    name: &str,
    request: Request<Incoming>,
) -> Result<Response, Refusal> {
    let (stem, suffix) = name["nar/".len()..].split_once(".nar").ok_or_else(Refusal::missing)?;
    if !["", ".zst", ".xz", ".bz2"].contains(&suffix) {
        return Err(Refusal::wrong("an archive is plain, or compressed with zstd, xz or bzip2"));
    }
    let is_head = match *request.method() {
        Method::PUT => return receive(state, name, stem, request).await,
        Method::HEAD => true,
        Method::GET => false,
        _ => return Err(Refusal::method()),
    };
    // An uploader is told that its own name is missing, since its `.narinfo` needs the archive.
    let alias = || state.keeper.reader.notes(ALIASES).read::<String>(name).filter(|_| !is_head);
    let own = if stem.contains('-') { Some(stem.to_owned()) } else { alias() };
    let (hash, contents) =
        own.as_deref().and_then(|it| it.split_once('-')).ok_or_else(Refusal::missing)?;
    let claim = super::find(state, hash)?
        .filter(|it| nixbase32::encode(it.nar_hash.digest_as_bytes()) == contents);
    let Claim { path, nar_size, .. } = claim.ok_or_else(Refusal::missing)?;
    let (mut feed, body) = Body::stream(suffix.is_empty().then_some(nar_size));
    if !is_head {
        let turn = state.archives.makers.clone().acquire_owned().await;
        let (state, suffix) = (state.clone(), suffix.to_owned());
        // It lasts as long as its client likes, so it is none of the threads that writes need.
        let maker = std::thread::Builder::new().spawn(move || {
            let _turn = turn;
            // Its own hold on the store keeps the object, and no other, for as long as the client takes.
            let store = Store::open(state.keeper.reader.root());
            let made = store.and_then(|store| make(&store, &path, nar_size, &suffix, &mut feed));
            if let (Err(error), false) = (made, feed.is_abandoned()) {
                state.settings.progress.note(&format!("cannot send {path}: {error}"));
                feed.fail();
            }
        });
        maker.context("start a thread")?;
    }
    Ok(body.respond(content_type(name)))
}

/// What this server calls an object's archive, without the folder and the suffixes.
pub(super) fn stem_of(claim: &Claim) -> String {
    let (path, contents) = (claim.path.digest(), claim.nar_hash.digest_as_bytes());
    format!("{}-{}", nixbase32::encode(path), nixbase32::encode(contents))
}

async fn receive(
    state: &State,
    name: &str,
    stem: &str,
    request: Request<Incoming>,
) -> Result<Response, Refusal> {
    let upload = Arc::new(Upload::receive(state, request).await?);
    if stem != nixbase32::encode(upload.sha256.digest_as_bytes()) {
        return Err(Refusal::wrong("its bytes do not have the SHA-256 that names it"));
    }
    let mut waiting = held(&state.archives.waiting);
    let claimants = waiting.get(name).map_or(0, |it| it.claimants) + 1;
    waiting.insert(name.to_owned(), Waiting { upload, since: Instant::now(), claimants });
    if waiting.len() > MOST_WAITING {
        drop(waiting);
        state.archives.drop_oldest();
    }
    Ok(done())
}

/// If it fails, what it has written is no whole archive.
fn make(store: &Store, path: &StorePath, size: u64, suffix: &str, feed: &mut Feed) -> Result<()> {
    let write = |output: &mut dyn Write| store.write_nar(path, output).map_err(io::Error::other);
    let mut compress = || match suffix {
        ".zst" => {
            let mut encoder = zstd::Encoder::new(&mut *feed, 1)?;
            encoder.set_pledged_src_size(Some(size))?;
            write(&mut encoder).and_then(|()| encoder.finish()?.flush())
        }
        ".xz" => {
            let mut encoder = liblzma::write::XzEncoder::new(&mut *feed, 0);
            write(&mut encoder).and_then(|()| encoder.finish()?.flush())
        }
        ".bz2" => {
            let mut encoder = bzip2::write::BzEncoder::new(&mut *feed, bzip2::Compression::fast());
            write(&mut encoder).and_then(|()| encoder.finish()?.flush())
        }
        _ => write(feed).and_then(|()| feed.flush()),
    };
    compress().map_err(Error::host)
}

impl Archives {
    /// Adds the object, from the archive that has come before. One that is here stays as it is.
    pub(super) fn admit(&self, state: &State, info: &NarInfo) -> Result<(), Refusal> {
        let (claim, upload) = (&info.claim, self.take(&info.url));
        if !state.keeper.reader.contains(&claim.path)? {
            let upload =
                upload.ok_or_else(|| Refusal::wrong("its archive has not been uploaded"))?;
            if claim.nar_size > state.settings.max_size {
                return Err(Refusal::wrong("it expands to more than the whole cache"));
            }
            let file = upload.path();
            let mut input = BufReader::new(File::open(&file).path_context("read", &file)?);
            let suffix = compression::suffix_of(input.fill_buf().path_context("read", &file)?);
            let archive = compression::decompress(suffix, &mut input).map_err(Error::failure)?;
            let arrival = state.keeper.spool.unpack(claim, archive)?;
            // Making room is to take what it refers to last.
            claim.references.iter().for_each(|path| _ = state.keeper.reader.mark_used(path));
            let bytes = claim.nar_size + u64::from(arrival.entries()) * ENTRY_COST;
            state.keeper.write(bytes, |store| store.admit(vec![arrival]))?;
        }
        state.keeper.reader.notes(ALIASES).write(&info.url, &stem_of(claim));
        Ok(())
    }

    pub(in crate::serve) fn expire(&self) {
        held(&self.waiting).retain(|_, it| it.since.elapsed() < WAIT);
    }

    /// Says whether there was any.
    pub(in crate::serve) fn drop_oldest(&self) -> bool {
        let mut waiting = held(&self.waiting);
        let oldest = waiting.iter().min_by_key(|(_, it)| it.since).map(|(name, _)| name.clone());
        oldest.and_then(|name| waiting.remove(&name)).is_some()
    }

    pub(super) fn take(&self, name: &str) -> Option<Arc<Upload>> {
        let mut waiting = held(&self.waiting);
        let found = waiting.get_mut(name)?;
        found.claimants -= 1;
        if found.claimants > 0 {
            Some(found.upload.clone())
        } else {
            waiting.remove(name).map(|it| it.upload)
        }
    }
}
