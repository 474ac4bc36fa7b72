//! Reads and writes a binary cache in an S3 bucket, on AWS or on any server with the same protocol.
//!
//! The crate `object_store` signs the requests and speaks the protocol. It is asynchronous, so this file
//! waits for its futures behind the blocking [`Transport`] interface.

mod config_file;
mod connector;
mod credential_process;
mod location;
mod profile;

use std::error::Error as StdError;
use std::io::{self, Read};
use std::iter;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::stream::{BoxStream, StreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{
    Attribute, BackoffConfig, ClientOptions, ObjectStore, ObjectStoreExt, PutMode, RetryConfig,
    WriteMultipart,
};
use store_core::{CancellationToken, Error, Result};
use store_http::{HttpError, block_on, timeout_excluding_pauses};
use url::Url;

use self::connector::{Connector, WrongRegion, xml_element};
use self::credential_process::CredentialProcess;
use self::location::BucketLocation;
use self::profile::{AwsCredentials, AwsProfile, Identity};
use super::{GetResponse, Transport, content_type};

/// A larger file is uploaded in parts of this size, so that each part can be retried by itself.
const PART_SIZE: usize = 16 << 20;
/// S3's limit on the number of parts in one upload.
const MAX_PARTS: usize = 10_000;
const MAX_PARALLEL_PARTS: usize = 2;
/// How long a download may go without new bytes. Time spent on requests for credentials, on retries and on
/// resuming the download counts, but a pause that the server asks for does not. A download has no other limit on
/// its time.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// The longest pause before a download that has broken off is resumed.
const MAX_RESUME_PAUSE: Duration = Duration::from_secs(1);
/// How many times `object_store` repeats an upload whose response has the status 200 but holds an error. Our
/// HTTP client retries all other failures.
const MAX_UPLOAD_RETRIES: usize = 3;
/// `object_store` no longer repeats an upload once it is this old.
const UPLOAD_RETRY_TIMEOUT: Duration = Duration::from_secs(600);
/// The region that AWS's tools assume if none is configured.
const DEFAULT_REGION: &str = "us-east-1";
/// URL parameters with which Nix chooses how to write or rank a cache. They are accepted and have no effect.
const IGNORED_PARAMETERS: [&str; 11] = [
    "compression",
    "compression-level",
    "log-compression",
    "ls-compression",
    "multipart-upload",
    "narinfo-compression",
    "parallel-compression",
    "priority",
    "trusted",
    "want-mass-query",
    "write-nar-listing",
];

/// The settings from a URL of the form `s3://BUCKET/PREFIX?PARAMETERS`, and a client that is created on first use.
#[derive(Default)]
pub(super) struct S3Transport {
    bucket: String,
    prefix: String,
    endpoint: Option<String>,
    /// The scheme for an endpoint that is given without one.
    scheme: Option<String>,
    region: Option<String>,
    profile: Option<String>,
    /// Whether credentials may come from the metadata service of a cloud instance or container.
    use_instance_metadata: bool,
    client: OnceLock<Result<S3Client>>,
    /// Replaces `client` once the server has said that the bucket is in another region.
    redirected_client: OnceLock<Result<S3Client>>,
}

/// A client for a bucket in one region.
struct S3Client {
    /// Downloads and uploads have a client each, because they differ in how often they are repeated.
    downloads: AmazonS3,
    uploads: AmazonS3,
    settings: Arc<ClientSettings>,
}

/// The settings of an [`S3Client`] that do not depend on the region.
struct ClientSettings {
    builder: AmazonS3Builder,
    location: BucketLocation,
    /// Whether requests are sent without a signature.
    is_anonymous: bool,
    /// Why the default AWS profile cannot sign requests, if it assumes a role or needs a login.
    profile_error: Option<Error>,
    process: Option<Arc<CredentialProcess>>,
}

impl S3Transport {
    pub(super) fn new(url: &Url) -> Result<Self> {
        let has_credentials = !url.username().is_empty() || url.password().is_some();
        let Some(bucket) = url.host_str().filter(|_| !has_credentials) else {
            return Err(Error::input("an S3 cache is written s3://BUCKET/PREFIX")
                .hint("credentials come from the environment, or from a profile"));
        };
        let mut transport =
            Self { bucket: bucket.into(), prefix: url.path().into(), ..Self::default() };
        for (name, value) in url.query_pairs().into_owned() {
            match name.as_str() {
                "endpoint" => transport.endpoint = Some(value),
                "scheme" if value == "http" || value == "https" => transport.scheme = Some(value),
                "region" => transport.region = Some(value),
                "profile" => transport.profile = Some(value),
                "instance-metadata" if let Ok(value) = value.parse() => {
                    transport.use_instance_metadata = value;
                }
                name if IGNORED_PARAMETERS.contains(&name) => {}
                name => {
                    return Err(Error::input(format!("s3://{bucket} cannot take the parameter '{name}'")).hint(
                        "the parameters are endpoint=URL, scheme=http, region=NAME, profile=NAME and instance-metadata=true",
                    ));
                }
            }
        }
        Ok(transport)
    }

    fn client(&self) -> Result<&S3Client> {
        let client = self.redirected_client.get().unwrap_or_else(|| {
            self.client.get_or_init(|| {
                let profile =
                    AwsProfile::find(self.profile.as_deref(), self.use_instance_metadata)?;
                self.create_client(profile)
            })
        });
        client.as_ref().map_err(Error::clone)
    }

    /// Calls `send`, and calls it once more if the server says that the bucket is in another region. Returns
    /// the client that was used last, and its result.
    fn in_right_region<T>(
        &self,
        send: impl Fn(&S3Client) -> Result<object_store::Result<T>>,
    ) -> Result<(&S3Client, object_store::Result<T>)> {
        let client = self.client()?;
        if let Some(process) = &client.settings.process {
            // The profile's `credential_process` may wait for the user, so it runs before the request's timeout
            // starts.
            process.current_keys()?;
        }
        let result = send(client)?;
        let wrong_region = result.as_ref().err().and_then(find_wrong_region);
        let Some(region) = wrong_region.and_then(|cause| cause.right_region.clone()) else {
            return Ok((client, result));
        };
        let client =
            self.redirected_client.get_or_init(|| S3Client::new(client.settings.clone(), &region));
        let client = client.as_ref().map_err(Error::clone)?;
        Ok((client, send(client)?))
    }

    fn create_client(&self, profile: AwsProfile) -> Result<S3Client> {
        let region = self.region.as_deref().or(profile.region.as_deref()).unwrap_or(DEFAULT_REGION);
        let mut endpoint = self.endpoint.clone();
        if endpoint.is_none() {
            endpoint = profile.endpoint?;
        }
        let scheme = self.scheme.as_deref().unwrap_or("https");
        let location = BucketLocation {
            bucket: self.bucket.clone(),
            endpoint: endpoint
                .map(|url| if url.contains("://") { url } else { format!("{scheme}://{url}") }),
            is_virtual_hosted: profile.is_virtual_hosted,
        };
        let mut options = ClientOptions::new().with_allow_http(true);
        for suffix in ["narinfo", "json", "zst"] {
            options =
                options.with_content_type_for_suffix(suffix, content_type(&format!(".{suffix}")));
        }
        let mut process = None;
        let mut profile_error = None;
        let mut is_anonymous = false;
        let builder = match profile.identity {
            Some(Identity::Keys(keys)) => builder_with_keys(keys),
            Some(Identity::Process(command)) => {
                let provider = Arc::new(CredentialProcess::new(command));
                process = Some(provider.clone());
                AmazonS3Builder::new().with_credentials(provider)
            }
            Some(Identity::Unsupported(error)) => {
                profile_error = Some(error);
                is_anonymous = true;
                anonymous_builder()
            }
            None if self.use_instance_metadata => AmazonS3Builder::from_env(),
            None => {
                is_anonymous = true;
                anonymous_builder()
            }
        };
        let builder =
            builder.with_bucket_name(&self.bucket).with_region(region).with_client_options(options);
        // A builder takes one connector, which creates its HTTP clients. But requests for credentials need
        // a stricter HTTP client than requests to the bucket, for example one that follows no redirects. So
        // a first S3 client is built only for its source of credentials.
        let first_client = build(builder.clone().with_http_connector(Connector::Credentials))?;
        let settings = ClientSettings {
            builder: builder.with_credentials(first_client.credentials().clone()),
            location,
            is_anonymous,
            profile_error,
            process,
        };
        S3Client::new(Arc::new(settings), region)
    }

    fn object_path(&self, name: &str) -> Result<Path> {
        Path::from_url_path(format!("{}/{name}", self.prefix.trim_end_matches('/')))
            .map_err(|cause| Error::input(&cause).with_source(cause))
    }
}

impl Transport for S3Transport {
    fn get(&self, name: &str, cancellation: &CancellationToken) -> Result<GetResponse> {
        let path = self.object_path(name)?;
        let (client, result) = self.in_right_region(|client| {
            block_until_stalled(cancellation, client.downloads.get(&path))
                .map_err(|cause| Error::host(&cause).with_source(cause))
        })?;
        let cause = match result {
            Ok(object) => {
                let encoding = object.attributes.get(&Attribute::ContentEncoding);
                let encoding = encoding.map(|value| str::to_owned(value));
                let body = Box::new(S3Download {
                    cancellation: cancellation.clone(),
                    settings: client.settings.clone(),
                    chunks: object.into_stream(),
                    current_chunk: Bytes::new(),
                });
                return Ok(GetResponse::Found { body, encoding });
            }
            Err(cause) => cause,
        };
        let code = error_code(&cause);
        let code = code.as_deref();
        match cause {
            object_store::Error::NotFound { .. } if code != Some("NoSuchBucket") => {
                Ok(GetResponse::Missing)
            }
            // Without the right to list the bucket, a missing file gives `AccessDenied`. Any other code, such as
            // `InvalidAccessKeyId`, cannot stand for a missing file.
            object_store::Error::PermissionDenied { .. }
                if matches!(code, None | Some("AccessDenied")) =>
            {
                Ok(GetResponse::Forbidden(client.settings.describe(cause)))
            }
            _ => Err(client.settings.describe(cause)),
        }
    }

    fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.object_path(name)?;
        let (client, result) = self.in_right_region(|client| {
            block_on(&CancellationToken::new(), client.upload(&path, bytes))
        })?;
        result.map_err(|cause| client.settings.describe(cause))
    }

    fn create_unless_it_exists(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.object_path(name)?;
        let (client, result) = self.in_right_region(|client| {
            let upload =
                client.uploads.put_opts(&path, bytes.to_vec().into(), PutMode::Create.into());
            block_on(&CancellationToken::new(), upload)
        })?;
        match result {
            Ok(_) | Err(object_store::Error::AlreadyExists { .. }) => Ok(()),
            // Not every server supports conditional writes.
            Err(cause) if error_code(&cause).as_deref() == Some("NotImplemented") => {
                self.put(name, bytes)
            }
            Err(cause) => Err(client.settings.describe(cause)),
        }
    }
}

impl S3Client {
    fn new(settings: Arc<ClientSettings>, region: &str) -> Result<Self> {
        let url = settings.location.url(region)?;
        // With `S3Endpoint` and virtual-hosted requests, `object_store` uses the URL as it is, whatever the
        // environment says.
        let builder = settings
            .builder
            .clone()
            .with_config(AmazonS3ConfigKey::S3Endpoint, &url)
            .with_virtual_hosted_style_request(true)
            .with_region(region)
            .with_http_connector(Connector::Bucket { url, region: region.to_owned() });
        // For a download, a retry by `object_store` resumes a response that has broken off. Only
        // `STALL_TIMEOUT` limits these retries.
        let download_retries = RetryConfig {
            max_retries: usize::MAX,
            retry_timeout: Duration::MAX,
            backoff: BackoffConfig { max_backoff: MAX_RESUME_PAUSE, ..BackoffConfig::default() },
        };
        let upload_retries = RetryConfig {
            max_retries: MAX_UPLOAD_RETRIES,
            retry_timeout: UPLOAD_RETRY_TIMEOUT,
            ..RetryConfig::default()
        };
        Ok(Self {
            downloads: build(builder.clone().with_retry(download_retries))?,
            uploads: build(builder.with_retry(upload_retries))?,
            settings,
        })
    }

    async fn upload(&self, path: &Path, bytes: &[u8]) -> object_store::Result<()> {
        if bytes.len() <= PART_SIZE {
            self.uploads.put(path, bytes.to_vec().into()).await?;
            return Ok(());
        }
        let part_size = PART_SIZE.max(bytes.len().div_ceil(MAX_PARTS));
        let mut upload =
            WriteMultipart::new_with_chunk_size(self.uploads.put_multipart(path).await?, part_size);
        for part in bytes.chunks(part_size) {
            if let Err(error) = upload.wait_for_capacity(MAX_PARALLEL_PARTS).await {
                let _ = upload.abort().await;
                return Err(error);
            }
            upload.write(part);
        }
        upload.finish().await?;
        Ok(())
    }
}

impl ClientSettings {
    /// Shortens an error of `object_store`, whose message has the whole request and the server's XML. That
    /// XML may repeat the session token.
    fn describe(&self, cause: object_store::Error) -> Error {
        if let Some(http_error) = HttpError::find_in(&cause) {
            return Error::from(http_error.clone());
        }
        let message = root_cause(&cause).to_string();
        let code = xml_element(&message, "Code");
        if code == Some("NoSuchBucket") {
            let bucket = &self.location.bucket;
            return Error::host(format!("the bucket '{bucket}' does not exist (NoSuchBucket)"))
                .hint("check the bucket's name and the endpoint, or create the bucket first")
                .with_source(cause);
        }
        let mut error = Error::host(match code {
            Some(code) => format!("the server answers {code:.100}"),
            None => format!("{:.300}", message.lines().next().unwrap_or_default()),
        });
        if find_wrong_region(&cause).is_some() {
            error = error.hint("give the bucket's region with region=NAME, and check the endpoint");
        } else if let object_store::Error::PermissionDenied { .. }
        | object_store::Error::Unauthenticated { .. } = cause
        {
            if let Some(profile_error) = &self.profile_error {
                let context = format!("{} to an unsigned request", error.message);
                return profile_error.clone().during(context);
            }
            error = error.hint(if self.is_anonymous {
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            } else if code == Some("AccessDenied") {
                "the credentials need s3:GetObject, and s3:PutObject for a push; without s3:ListBucket, a cache is also refused until its first push"
            } else {
                "check the credentials"
            });
        }
        error.with_source(cause)
    }
}

fn builder_with_keys(keys: AwsCredentials) -> AmazonS3Builder {
    let builder = AmazonS3Builder::new()
        .with_access_key_id(keys.access_key_id)
        .with_secret_access_key(keys.secret_access_key);
    match keys.session_token {
        Some(token) => builder.with_token(token),
        None => builder,
    }
}

/// A builder without keys would query the metadata service of a cloud instance or container, so this one gets
/// empty keys.
fn anonymous_builder() -> AmazonS3Builder {
    AmazonS3Builder::new()
        .with_access_key_id("")
        .with_secret_access_key("")
        .with_skip_signature(true)
}

fn build(builder: AmazonS3Builder) -> Result<AmazonS3> {
    builder.build().map_err(|cause| Error::input(&cause).with_source(cause))
}

/// Returns the code in the server's error document, such as `NoSuchBucket`.
fn error_code(error: &object_store::Error) -> Option<String> {
    xml_element(&root_cause(error).to_string(), "Code").map(str::to_owned)
}

fn find_wrong_region(error: &object_store::Error) -> Option<&WrongRegion> {
    root_cause(error).downcast_ref()
}

/// Returns the last error in a chain of sources, which is the one that says what happened.
fn root_cause<'a>(error: &'a (dyn StdError + 'static)) -> &'a (dyn StdError + 'static) {
    iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error)
}

/// Presents the asynchronous body of a response as a blocking reader.
struct S3Download {
    cancellation: CancellationToken,
    settings: Arc<ClientSettings>,
    chunks: BoxStream<'static, object_store::Result<Bytes>>,
    /// The part of the latest chunk that has not been read yet.
    current_chunk: Bytes,
}

impl Read for S3Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current_chunk.is_empty() {
            let next = block_until_stalled(&self.cancellation, self.chunks.next())?;
            let Some(chunk) = next else {
                return Ok(0);
            };
            // The hint is dropped, because callers quote an `io::Error` in the middle of a line. Hints are about
            // the URL and the credentials, which were good enough to start this download.
            self.current_chunk = chunk.map_err(|cause| {
                io::Error::other(Error { hint: None, ..self.settings.describe(cause) })
            })?;
        }
        (&mut self.current_chunk).reader().read(buffer)
    }
}

/// Waits for a step of a download, for at most [`STALL_TIMEOUT`].
fn block_until_stalled<T>(
    cancellation: &CancellationToken,
    future: impl Future<Output = T>,
) -> io::Result<T> {
    block_on(cancellation, timeout_excluding_pauses(STALL_TIMEOUT, future))
        .map_err(io::Error::other)?
        .ok_or_else(|| {
            io::Error::new(io::ErrorKind::TimedOut, "the server does not answer in time")
        })
}

#[cfg(test)]
mod tests;
