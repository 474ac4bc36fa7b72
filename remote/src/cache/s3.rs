//! A cache in a bucket of S3, or of a server that speaks its protocol.

mod profile;

use std::io::{self, Read};
use std::sync::OnceLock;
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::stream::{BoxStream, StreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{ClientOptions, ObjectStoreExt, RetryConfig, WriteMultipart};
use store_core::{Context, Error, Result};
use tokio::runtime::{self, Handle, Runtime};
use url::Url;

use self::profile::Profile;
use super::{Answer, PATIENCE, Transport, content_type};
use crate::innermost;

/// A larger file goes in parts of this size, so that each can be tried again.
const PART: usize = 16 << 20;
const PARTS_AT_ONCE: usize = 2;
/// For one part to be sent.
const UPLOAD_LIMIT: Duration = Duration::from_secs(600);
/// Those that Nix takes for how it writes or ranks a cache, which do not matter here.
const IGNORED: [&str; 8] = [
    "compression",
    "compression-level",
    "multipart-upload",
    "parallel-compression",
    "priority",
    "trusted",
    "want-mass-query",
    "write-nar-listing",
];

#[derive(Default)]
pub(super) struct Bucket {
    name: String,
    prefix: String,
    endpoint: Option<String>,
    scheme: Option<String>,
    region: Option<String>,
    profile: Option<String>,
    asks_instance: bool,
    client: OnceLock<Result<Client>>,
}

struct Client {
    runtime: Runtime,
    s3: AmazonS3,
    is_anonymous: bool,
}

struct Download {
    runtime: Handle,
    chunks: BoxStream<'static, object_store::Result<Bytes>>,
    current: Bytes,
}

impl Bucket {
    pub(super) fn new(url: &Url) -> Result<Self> {
        let name = url.host_str().filter(|_| url.username().is_empty() && url.password().is_none());
        let name = name.ok_or_else(|| {
            Error::input("an S3 cache is written s3://BUCKET/PREFIX")
                .hint("credentials come from the environment, or from a profile")
        })?;
        let mut bucket = Self { name: name.into(), prefix: url.path().into(), ..Self::default() };
        for (key, value) in url.query_pairs().into_owned() {
            match (&*key, &*value) {
                ("endpoint", _) => bucket.endpoint = Some(value),
                ("scheme", "http" | "https") => bucket.scheme = Some(value),
                ("region", _) => bucket.region = Some(value),
                ("profile", _) => bucket.profile = Some(value),
                ("instance-metadata", "true" | "false") => bucket.asks_instance = value == "true",
                _ if IGNORED.contains(&&*key) => {}
                _ => {
                    return Err(Error::input(format!("s3://{name} cannot take the parameter '{key}'")).hint(
                        "there are endpoint=URL, scheme=http, region=NAME, profile=NAME and instance-metadata=true",
                    ));
                }
            }
        }
        Ok(bucket)
    }

    fn client(&self) -> Result<&Client> {
        self.client.get_or_init(|| self.connect()).as_ref().map_err(Error::clone)
    }

    fn connect(&self) -> Result<Client> {
        crate::choose_cryptography();
        let profile = Profile::find(self.profile.as_deref())?;
        let mut options = ClientOptions::new().with_allow_http(true);
        options = options.with_connect_timeout(PATIENCE).with_timeout(UPLOAD_LIMIT);
        for suffix in ["narinfo", "json", "zst"] {
            options =
                options.with_content_type_for_suffix(suffix, content_type(&format!(".{suffix}")));
        }
        // With the environment, the library would ask a container's or an instance's metadata too.
        let mut builder = match (self.asks_instance, &profile.credentials) {
            (_, Some(it)) => {
                let builder = AmazonS3Builder::new().with_access_key_id(&it.id);
                it.token
                    .iter()
                    .fold(builder.with_secret_access_key(&it.secret), AmazonS3Builder::with_token)
            }
            (true, None) => AmazonS3Builder::from_env(),
            (false, None) => AmazonS3Builder::new()
                .with_access_key_id("")
                .with_secret_access_key("")
                .with_skip_signature(true),
        };
        if let Some(region) = self.region.as_ref().or(profile.region.as_ref()) {
            builder = builder.with_region(region);
        }
        if let Some(endpoint) = self.endpoint.as_ref().or(profile.endpoint.as_ref()) {
            let scheme = self.scheme.as_deref().unwrap_or("https");
            let url =
                if endpoint.contains("://") { endpoint } else { &format!("{scheme}://{endpoint}") };
            let url = Url::parse(url)
                .map_err(|cause| Error::input(format!("its endpoint is wrong: {cause}")))?;
            builder = builder.with_endpoint(url);
        }
        let retries =
            RetryConfig { max_retries: 3, retry_timeout: UPLOAD_LIMIT, ..RetryConfig::default() };
        let s3 = builder
            .with_bucket_name(&self.name)
            .with_client_options(options)
            .with_retry(retries)
            .build();
        let runtime = runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
        Ok(Client {
            s3: s3.map_err(Error::input)?,
            runtime: runtime.context("start threads")?,
            is_anonymous: profile.credentials.is_none() && !self.asks_instance,
        })
    }

    fn path(&self, name: &str) -> Result<Path> {
        Path::from_url_path(format!("{}/{name}", self.prefix.trim_end_matches('/')))
            .map_err(Error::input)
    }
}

impl Transport for Bucket {
    fn get(&self, name: &str) -> Result<Answer> {
        let (client, path) = (self.client()?, self.path(name)?);
        let runtime = client.runtime.handle().clone();
        match patiently(&runtime, client.s3.get(&path)).map_err(Error::host)? {
            Ok(found) => {
                let (chunks, current) = (found.into_stream(), Bytes::new());
                Ok(Answer::Found(Box::new(Download { runtime, chunks, current })))
            }
            Err(object_store::Error::NotFound { .. }) => Ok(Answer::Missing),
            Err(cause @ object_store::Error::PermissionDenied { .. }) => {
                Ok(Answer::Forbidden(client.failure(&cause)))
            }
            Err(cause) => Err(client.failure(&cause)),
        }
    }

    fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let (client, path) = (self.client()?, self.path(name)?);
        let upload = async {
            if bytes.len() <= PART {
                return client.s3.put(&path, bytes.to_vec().into()).await;
            }
            // S3 takes at most 10,000 parts.
            let size = PART.max(bytes.len().div_ceil(10_000));
            let mut parts =
                WriteMultipart::new_with_chunk_size(client.s3.put_multipart(&path).await?, size);
            for part in bytes.chunks(size) {
                if let Err(error) = parts.wait_for_capacity(PARTS_AT_ONCE).await {
                    let _ = parts.abort().await;
                    return Err(error);
                }
                parts.write(part);
            }
            parts.finish().await
        };
        client.runtime.block_on(upload).map(drop).map_err(|cause| client.failure(&cause))
    }
}

impl Client {
    /// The library's message has the whole request, and the server's XML.
    fn failure(&self, cause: &object_store::Error) -> Error {
        let last = innermost(cause);
        let code = last.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<'));
        let error = Error::host(match code {
            Some((code, _)) => format!("the server answers {code:.100}"),
            None => format!("{:.300}", last.lines().next().unwrap_or_default()),
        });
        match cause {
            object_store::Error::PermissionDenied { .. }
            | object_store::Error::Unauthenticated { .. } => error.hint(match self.is_anonymous {
                true => "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
                false => "check the credentials, and that they may list the bucket",
            }),
            _ => error,
        }
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            let Some(chunk) = patiently(&self.runtime, self.chunks.next())? else { return Ok(0) };
            self.current = chunk.map_err(io::Error::other)?;
        }
        (&mut self.current).reader().read(buffer)
    }
}

fn patiently<T>(runtime: &Handle, work: impl Future<Output = T>) -> io::Result<T> {
    let late = |_| io::Error::new(io::ErrorKind::TimedOut, "the server does not answer in time");
    runtime.block_on(async { tokio::time::timeout(PATIENCE, work).await }).map_err(late)
}
