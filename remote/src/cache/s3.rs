//! Reads and writes a binary cache in an S3 bucket, on AWS or on any server with the same protocol.
//!
//! The crate `object_store` signs the requests and speaks the protocol. It is asynchronous, so this file
//! waits for its futures behind the blocking [`Transport`] interface.

mod connector;
mod profile;

use std::error::Error as StdError;
use std::io::{self, Read};
use std::iter;
use std::sync::OnceLock;
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::stream::{BoxStream, StreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{ClientOptions, ObjectStoreExt, RetryConfig, WriteMultipart};
use store_core::{CancellationToken, Error, Result};
use store_http::{HttpError, block_on};
use url::Url;

use self::connector::Connector;
use self::profile::{AwsCredentials, AwsProfile};
use super::{GetResponse, NETWORK_TIMEOUT, Transport, content_type};

/// A larger file is uploaded in parts of this size, so that each part can be retried by itself.
const PART_SIZE: usize = 16 << 20;
/// S3's limit on the number of parts in one upload.
const MAX_PARTS: usize = 10_000;
const MAX_PARALLEL_PARTS: usize = 2;
/// How long a download may take to start, including the requests for credentials and all retries.
const DOWNLOAD_START_TIMEOUT: Duration = Duration::from_secs(30);
/// How many times `object_store` recovers from the two failures that our HTTP client cannot retry: it resumes
/// a download that broke off, and repeats a request whose response has the status 200 but holds an error.
const MAX_RECOVERIES: usize = 3;
/// `object_store` no longer recovers from a failure once a request is this old.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(600);
/// URL parameters with which Nix chooses how to write or rank a cache. They are accepted and have no effect.
const IGNORED_PARAMETERS: [&str; 8] = [
    "compression",
    "compression-level",
    "multipart-upload",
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
}

struct S3Client {
    s3: AmazonS3,
    /// Whether requests are sent without a signature.
    is_anonymous: bool,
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
        let client = self
            .client
            .get_or_init(|| self.create_client(AwsProfile::find(self.profile.as_deref())?));
        client.as_ref().map_err(Error::clone)
    }

    fn create_client(&self, profile: AwsProfile) -> Result<S3Client> {
        let mut builder = self.builder_with_credentials(profile.credentials.as_ref());
        if let Some(region) = self.region.as_ref().or(profile.region.as_ref()) {
            builder = builder.with_region(region);
        }
        if let Some(endpoint) = self.endpoint.as_ref().or(profile.endpoint.as_ref()) {
            let scheme = self.scheme.as_deref().unwrap_or("https");
            let url =
                if endpoint.contains("://") { endpoint } else { &format!("{scheme}://{endpoint}") };
            let url = Url::parse(url).map_err(|cause| {
                Error::input(format!("its endpoint is not a valid URL: {cause}")).with_source(cause)
            })?;
            builder = builder.with_endpoint(url);
        }
        let mut options = ClientOptions::new().with_allow_http(true);
        for suffix in ["narinfo", "json", "zst"] {
            options =
                options.with_content_type_for_suffix(suffix, content_type(&format!(".{suffix}")));
        }
        let builder = builder
            .with_bucket_name(&self.bucket)
            .with_client_options(options)
            .with_retry(RetryConfig {
                max_retries: MAX_RECOVERIES,
                retry_timeout: RECOVERY_TIMEOUT,
                ..RetryConfig::default()
            });
        let build = |builder: AmazonS3Builder| {
            builder.build().map_err(|cause| Error::input(&cause).with_source(cause))
        };
        // A builder takes one connector, which creates its HTTP clients. But requests for credentials need
        // a stricter HTTP client than requests to the bucket, for example one that follows no redirects. So
        // a first S3 client is built only for its source of credentials.
        let first_client = build(builder.clone().with_http_connector(Connector::Credentials))?;
        let builder = builder.with_credentials(first_client.credentials().clone());
        Ok(S3Client {
            s3: build(builder.with_http_connector(Connector::Bucket))?,
            is_anonymous: profile.credentials.is_none() && !self.use_instance_metadata,
        })
    }

    /// A builder without credentials queries the metadata service of a cloud instance or container. Unless
    /// the user has asked for that, an anonymous builder therefore gets empty credentials.
    fn builder_with_credentials(&self, credentials: Option<&AwsCredentials>) -> AmazonS3Builder {
        match credentials {
            Some(AwsCredentials { access_key_id, secret_access_key, session_token }) => {
                let builder = AmazonS3Builder::new()
                    .with_access_key_id(access_key_id)
                    .with_secret_access_key(secret_access_key);
                match session_token {
                    Some(token) => builder.with_token(token),
                    None => builder,
                }
            }
            None if self.use_instance_metadata => AmazonS3Builder::from_env(),
            None => AmazonS3Builder::new()
                .with_access_key_id("")
                .with_secret_access_key("")
                .with_skip_signature(true),
        }
    }

    fn object_path(&self, name: &str) -> Result<Path> {
        Path::from_url_path(format!("{}/{name}", self.prefix.trim_end_matches('/')))
            .map_err(|cause| Error::input(&cause).with_source(cause))
    }
}

impl Transport for S3Transport {
    fn get(&self, name: &str, cancellation: &CancellationToken) -> Result<GetResponse> {
        let client = self.client()?;
        let path = self.object_path(name)?;
        let response =
            block_with_timeout(cancellation, DOWNLOAD_START_TIMEOUT, client.s3.get(&path));
        match response.map_err(|cause| Error::host(&cause).with_source(cause))? {
            Ok(object) => {
                let download = S3Download {
                    cancellation: cancellation.clone(),
                    chunks: object.into_stream(),
                    current_chunk: Bytes::new(),
                };
                Ok(GetResponse::Found(Box::new(download)))
            }
            Err(object_store::Error::NotFound { .. }) => Ok(GetResponse::Missing),
            Err(cause @ object_store::Error::PermissionDenied { .. }) => {
                Ok(GetResponse::Forbidden(client.describe(cause)))
            }
            Err(cause) => Err(client.describe(cause)),
        }
    }

    fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let client = self.client()?;
        let path = self.object_path(name)?;
        block_on(&CancellationToken::new(), client.upload(&path, bytes))?
            .map_err(|cause| client.describe(cause))
    }
}

impl S3Client {
    async fn upload(&self, path: &Path, bytes: &[u8]) -> object_store::Result<()> {
        if bytes.len() <= PART_SIZE {
            self.s3.put(path, bytes.to_vec().into()).await?;
            return Ok(());
        }
        let part_size = PART_SIZE.max(bytes.len().div_ceil(MAX_PARTS));
        let mut upload =
            WriteMultipart::new_with_chunk_size(self.s3.put_multipart(path).await?, part_size);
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

    /// Shortens an error of `object_store`, whose message has the whole request and the server's XML.
    fn describe(&self, cause: object_store::Error) -> Error {
        if let Some(http_error) = HttpError::find_in(&cause) {
            return Error::from(http_error.clone());
        }
        let message = root_cause_message(&cause);
        let s3_error_code = message.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<'));
        let mut error = Error::host(match s3_error_code {
            Some((code, _)) => format!("the server answers {code:.100}"),
            None => format!("{:.300}", message.lines().next().unwrap_or_default()),
        });
        if let object_store::Error::PermissionDenied { .. }
        | object_store::Error::Unauthenticated { .. } = cause
        {
            error = error.hint(if self.is_anonymous {
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            } else {
                "check the credentials, and that they have permission to list the bucket"
            });
        }
        error.with_source(cause)
    }
}

/// Returns the message of the last error in a chain of sources, which is the one that says what happened.
fn root_cause_message(error: &(dyn StdError + 'static)) -> String {
    iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

/// Presents the asynchronous body of a response as a blocking reader.
struct S3Download {
    cancellation: CancellationToken,
    chunks: BoxStream<'static, object_store::Result<Bytes>>,
    /// The part of the latest chunk that has not been read yet.
    current_chunk: Bytes,
}

impl Read for S3Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current_chunk.is_empty() {
            let next = block_with_timeout(&self.cancellation, NETWORK_TIMEOUT, self.chunks.next())?;
            let Some(chunk) = next else {
                return Ok(0);
            };
            self.current_chunk = chunk.map_err(io::Error::other)?;
        }
        (&mut self.current_chunk).reader().read(buffer)
    }
}

fn block_with_timeout<T>(
    cancellation: &CancellationToken,
    timeout: Duration,
    future: impl Future<Output = T>,
) -> io::Result<T> {
    // The timer is created inside the block, because creating it needs the runtime.
    block_on(cancellation, async { tokio::time::timeout(timeout, future).await })
        .map_err(io::Error::other)?
        .map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "the server does not answer in time"))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::thread::{self, JoinHandle};

    use data_encoding::HEXLOWER;
    use ring::{digest, hmac};

    use super::*;

    const SECRET: &str = "not-a-real-secret";

    /// A request as the mock server has received it.
    struct ReceivedRequest {
        method: String,
        path: String,
        /// The header names are in lower case.
        headers: BTreeMap<String, String>,
        body: Vec<u8>,
    }

    /// Starts a server on loopback that answers one request, and returns a bucket on that server.
    fn mock_bucket(
        is_signed: bool,
        status: u16,
        body: Vec<u8>,
    ) -> (S3Transport, JoinHandle<ReceivedRequest>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!(
            "s3://bucket/prefix?scheme=http&region=test&endpoint={}",
            listener.local_addr().unwrap()
        );
        let server = thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            let mut reader = BufReader::new(&stream);
            let head: Vec<_> = reader
                .by_ref()
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty())
                .collect();
            let headers = head[1..].iter().map(|line| line.split_once(": ").unwrap());
            let headers: BTreeMap<_, _> =
                headers.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
            let mut request_body =
                vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
            reader.read_exact(&mut request_body).unwrap();
            let length = body.len();
            let response_headers =
                format!("ETag: \"1\"\r\nContent-Length: {length}\r\nConnection: close");
            write!(stream, "HTTP/1.1 {status} X\r\n{response_headers}\r\n\r\n").unwrap();
            stream.write_all(&body).unwrap();
            let mut words = head[0].split(' ').map(str::to_owned);
            ReceivedRequest {
                method: words.next().unwrap(),
                path: words.next().unwrap(),
                headers,
                body: request_body,
            }
        });
        let credentials = AwsCredentials {
            access_key_id: "ID".into(),
            secret_access_key: SECRET.into(),
            session_token: None,
        };
        let profile = AwsProfile {
            credentials: is_signed.then_some(credentials),
            region: None,
            endpoint: None,
        };
        let transport = S3Transport::new(&url.parse().unwrap()).unwrap();
        transport.client.get_or_init(|| transport.create_client(profile));
        (transport, server)
    }

    /// Checks a request's AWS Signature Version 4 against the bytes that have really arrived.
    fn assert_validly_signed(request: &ReceivedRequest) {
        let sha256 =
            |bytes: &[u8]| HEXLOWER.encode(digest::digest(&digest::SHA256, bytes).as_ref());
        let hmac = |key: &[u8], text: &str| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes()).as_ref().to_vec()
        };
        let field = |name| {
            request.headers["authorization"].split(name).nth(1).unwrap().split(',').next().unwrap()
        };
        let time = &request.headers["x-amz-date"];
        let scope = format!("{}/test/s3/aws4_request", &time[..8]);
        assert_eq!(field("Credential="), format!("ID/{scope}"));

        let names = field("SignedHeaders=");
        let headers: String =
            names.split(';').map(|name| format!("{name}:{}\n", request.headers[name])).collect();
        let canonical = format!(
            "{}\n{}\n\n{headers}\n{names}\n{}",
            request.method,
            request.path,
            sha256(&request.body)
        );
        let key = scope
            .split('/')
            .fold(format!("AWS4{SECRET}").into_bytes(), |key, part| hmac(&key, part));
        let signed = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", sha256(canonical.as_bytes()));
        assert_eq!(field("Signature="), HEXLOWER.encode(&hmac(&key, &signed)));
    }

    #[test]
    fn an_upload_is_signed_and_has_a_content_type() {
        let (bucket, server) = mock_bucket(true, 200, Vec::new());
        bucket.put("results/a+b.json", b"contents").unwrap();
        let request = server.join().unwrap();
        assert_eq!(request.path, "/bucket/prefix/results/a%2Bb.json");
        assert_eq!(request.headers["content-type"], "application/json");
        assert_eq!(request.body, b"contents");
        assert_validly_signed(&request);
    }

    #[test]
    fn a_download_is_signed_and_arrives_complete() {
        let contents: Vec<_> = (0..=250).cycle().take(1 << 20).collect();
        let (bucket, server) = mock_bucket(true, 200, contents.clone());
        let Ok(GetResponse::Found(mut body)) = bucket.get("nar/a.nar", &CancellationToken::new())
        else {
            panic!("the file was not found")
        };
        let mut received = Vec::new();
        body.read_to_end(&mut received).unwrap();
        assert!(received == contents);
        assert_validly_signed(&server.join().unwrap());
    }

    #[test]
    fn without_credentials_a_request_is_unsigned_and_a_refusal_names_the_error_code() {
        let (bucket, server) =
            mock_bucket(false, 403, b"<Error><Code>AccessDenied</Code></Error>".into());
        let Ok(GetResponse::Forbidden(error)) = bucket.get("a", &CancellationToken::new()) else {
            panic!("the request was not refused")
        };
        assert_eq!(error.message, "the server answers AccessDenied");
        assert!(error.hint.unwrap().contains("AWS_ACCESS_KEY_ID"));
        assert!(!server.join().unwrap().headers.contains_key("authorization"));
    }

    /// The server answers only once, so a retry would end in another error.
    #[test]
    fn a_lasting_server_error_is_not_retried_and_names_the_error_code() {
        let (bucket, _server) = mock_bucket(true, 507, b"<Error><Code>Full</Code></Error>".into());
        assert_eq!(bucket.put("a", b"").unwrap_err().message, "the server answers Full");
    }

    #[test]
    fn a_missing_object_is_no_error() {
        let (bucket, _server) = mock_bucket(true, 404, Vec::new());
        assert!(matches!(bucket.get("a", &CancellationToken::new()), Ok(GetResponse::Missing)));
    }

    #[test]
    fn an_unknown_parameter_is_refused() {
        let parse = |query| S3Transport::new(&format!("s3://bucket?{query}").parse().unwrap());
        assert!(parse("priority=10&region=a").is_ok());
        assert!(parse("regoin=a").is_err() && parse("scheme=ftp").is_err());
    }
}
