//! Puts blobs into a cluster's storage, if it lacks them, and gets them from there.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use bazel_remote_apis::google::bytestream::byte_stream_client::ByteStreamClient;
use bazel_remote_apis::google::bytestream::{ReadRequest, WriteRequest};
use bytes::Bytes;
use data_encoding::HEXLOWER;
use ring::rand::{self, SystemRandom};
use store_core::{
    CancellationToken, Context, HashAlgorithm, Hasher, Result, Store, StorePath, hash_bytes,
};
use tonic::{Code, Status};

use super::api::content_addressable_storage_client::ContentAddressableStorageClient;
use super::api::{
    BatchUpdateBlobsRequest, Digest, FindMissingBlobsRequest, batch_update_blobs_request,
};
use super::connection::{Connection, wait};
use super::{Setback, parcel};
use crate::in_parallel;

/// Of a batch, and of a piece of a stream. Servers take messages of 4 MiB, and some say less.
const MESSAGE: usize = 1 << 20;
/// What a blob takes in a message, besides its bytes.
const FRAMING: usize = 128;
/// In bytes a second.
const SLOWEST_UPLOAD: u64 = 16 << 10;

#[derive(Clone)]
pub(super) struct Blob {
    pub digest: Digest,
    pub source: Source,
}

#[derive(Clone)]
pub(super) enum Source {
    Bytes(Bytes),
    /// Its archive is made only if the cluster lacks it.
    Object(StorePath),
}

impl Blob {
    pub(super) fn of(bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        let hash = HEXLOWER.encode(hash_bytes(HashAlgorithm::Sha256, &bytes).digest_as_bytes());
        Self {
            digest: Digest { hash, size_bytes: bytes.len() as i64 },
            source: Source::Bytes(bytes),
        }
    }

    fn bytes(&self, store: &Store) -> Result<Bytes, Setback> {
        match &self.source {
            Source::Bytes(bytes) => Ok(bytes.clone()),
            Source::Object(path) => match parcel::pack(store, path)? {
                Self { digest, source: Source::Bytes(bytes) } if digest == self.digest => Ok(bytes),
                // Another release's compressor has left the note, which is right from now on.
                _ => Err(Status::aborted("an archive has come out differently").into()),
            },
        }
    }
}

impl Connection {
    pub(super) fn upload(
        &self,
        store: &Store,
        blobs: &[Blob],
        cancelled: &CancellationToken,
    ) -> Result<(), Setback> {
        let missing = self.missing(blobs, cancelled)?;
        let (large, small): (Vec<_>, Vec<_>) =
            missing.into_iter().partition(|it| it.digest.size_bytes as usize > MESSAGE / 2);
        let (mut batches, mut size) = (Vec::<Vec<&Blob>>::new(), MESSAGE);
        for blob in small {
            size += blob.digest.size_bytes as usize + FRAMING;
            if size > MESSAGE {
                size = blob.digest.size_bytes as usize + FRAMING;
                batches.push(Vec::new());
            }
            batches.last_mut().into_iter().for_each(|batch| batch.push(blob));
        }
        in_parallel(&batches, |batch| self.send_batch(store, batch, cancelled))?;
        // Many actions want the same root at the same time, so whoever has the lock sends it for all.
        large.into_iter().try_for_each(|blob| {
            let _lock = store.lock(&format!("upload {}", blob.digest.hash))?;
            match self.missing(std::slice::from_ref(blob), cancelled)?[..] {
                [] => Ok(()),
                _ => wait(cancelled, self.send_stream(&blob.digest, blob.bytes(store)?)),
            }
        })
    }

    pub(super) fn download(
        &self,
        digest: &Digest,
        path: &Path,
        cancelled: &CancellationToken,
    ) -> Result<(), Setback> {
        let resource_name = self.resource(&format!("blobs/{}/{}", digest.hash, digest.size_bytes));
        let (mut file, mut hasher) =
            (File::create(path).path_context("create", path)?, Hasher::new(HashAlgorithm::Sha256));
        wait(cancelled, async {
            let (mut client, mut left) = (self.streams(), digest.size_bytes);
            let request = ReadRequest { resource_name, ..ReadRequest::default() };
            let mut pieces = self.promptly(client.read(request)).await?.into_inner();
            while left >= 0
                && let Some(piece) = self.promptly(pieces.message()).await?
            {
                left -= piece.data.len() as i64;
                hasher.update(&piece.data);
                file.write_all(&piece.data).path_context("write", path)?;
            }
            Ok(())
        })?;
        match HEXLOWER.encode(hasher.finalize().digest_as_bytes()) == digest.hash {
            true => Ok(()),
            false => {
                Err(Status::data_loss("it has sent other bytes than their digest says").into())
            }
        }
    }

    pub(super) fn streams(&self) -> ByteStreamClient<super::connection::Service> {
        ByteStreamClient::new(self.service.clone()).max_decoding_message_size(64 << 20)
    }

    /// Each once.
    fn missing<'a>(
        &self,
        blobs: &'a [Blob],
        cancelled: &CancellationToken,
    ) -> Result<Vec<&'a Blob>, Setback> {
        let all: HashMap<_, _> = blobs.iter().map(|blob| (&blob.digest.hash, blob)).collect();
        let (all, mut missing) = (Vec::from_iter(all.into_values()), HashSet::new());
        for blobs in all.chunks(MESSAGE / FRAMING) {
            let blob_digests = blobs.iter().map(|blob| blob.digest.clone()).collect();
            let request = FindMissingBlobsRequest {
                instance_name: self.instance.clone(),
                blob_digests,
                ..Default::default()
            };
            let mut client = ContentAddressableStorageClient::new(self.service.clone());
            let answer = wait(cancelled, async {
                Ok(self.promptly(client.find_missing_blobs(request)).await?)
            })?;
            missing.extend(answer.into_inner().missing_blob_digests.into_iter().map(|it| it.hash));
        }
        Ok(all.into_iter().filter(|blob| missing.contains(&blob.digest.hash)).collect())
    }

    fn send_batch(
        &self,
        store: &Store,
        blobs: &[&Blob],
        cancelled: &CancellationToken,
    ) -> Result<(), Setback> {
        let requests = blobs.iter().map(|blob| {
            let (digest, data) = (Some(blob.digest.clone()), blob.bytes(store)?.into());
            Ok(batch_update_blobs_request::Request { digest, data, ..Default::default() })
        });
        let requests = requests.collect::<Result<_, Setback>>()?;
        let request = BatchUpdateBlobsRequest {
            instance_name: self.instance.clone(),
            requests,
            ..Default::default()
        };
        let mut client = ContentAddressableStorageClient::new(self.service.clone());
        let answer = wait(cancelled, async {
            Ok(self.promptly(client.batch_update_blobs(request)).await?)
        })?;
        let mut statuses = answer.into_inner().responses.into_iter().filter_map(|it| it.status);
        statuses
            .find(|it| it.code != 0)
            .map_or(Ok(()), |it| Err(Status::new(it.code.into(), it.message).into()))
    }

    async fn send_stream(&self, digest: &Digest, bytes: Bytes) -> Result<(), Setback> {
        let name = format!("uploads/{}/blobs/{}/{}", uuid()?, digest.hash, digest.size_bytes);
        let (name, size) = (self.resource(&name), bytes.len());
        let pieces = (0..size).step_by(MESSAGE).map(move |start| WriteRequest {
            resource_name: name.clone(),
            write_offset: start as i64,
            finish_write: start + MESSAGE >= size,
            data: bytes[start..size.min(start + MESSAGE)].to_vec(),
        });
        let (mut client, limit) =
            (self.streams(), Duration::from_secs(120 + size as u64 / SLOWEST_UPLOAD));
        match tokio::time::timeout(limit, client.write(futures_util::stream::iter(pieces))).await {
            Err(_) => Err(Status::deadline_exceeded("an upload has stalled").into()),
            Ok(Err(status)) if status.code() != Code::AlreadyExists => Err(status.into()),
            _ => Ok(()),
        }
    }
}

/// Of version 4.
fn uuid() -> Result<String> {
    let hex = HEXLOWER.encode(
        &rand::generate::<[u8; 16]>(&SystemRandom::new()).context("draw a number")?.expose(),
    );
    Ok(format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..]))
}
