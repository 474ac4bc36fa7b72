//! Makes HTTP/1.1 requests, with timeouts, retries and redirects.

use std::convert::Infallible;
use std::io::{self, Read};
use std::mem;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use hyper::{Request, Response, Uri};
use reqwest::Method;
use reqwest::header::{
    AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HOST, HeaderMap, HeaderValue, LOCATION, RANGE,
};
use store_core::CancellationToken;
use tokio::sync::mpsc;
use url::Url;

use crate::body::ResponseBody;
use crate::connections::Route;
use crate::error::{HttpError, HttpErrorKind};
use crate::netrc;
use crate::proxy::Proxy;
use crate::retry::{Backoff, is_transient_status, requested_pause};
use crate::runtime::block_on;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// A cloud's metadata service accepts a connection at once. Outside a cloud, nothing answers at all.
const METADATA_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a server may be silent during an upload. It may have to unpack and store gigabytes before it
/// answers.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(300);
/// An upload is copied to the connection in pieces of this size, because it may be larger than memory.
const UPLOAD_CHUNK_SIZE: usize = 256 << 10;
const QUEUED_UPLOAD_CHUNKS: usize = 4;
/// How much of the response to an upload is read, so that the connection can be reused.
const MAX_UPLOAD_RESPONSE_SIZE: u64 = 64 << 10;
const MAX_REDIRECTS: usize = 10;

/// Makes HTTP requests. A client holds only settings. The connections belong to the whole process.
#[derive(Clone)]
pub struct HttpClient {
    timeout: Duration,
    cancellation: CancellationToken,
    /// Whether the rules of [`for_credentials`](Self::for_credentials) apply.
    fetches_credentials: bool,
}

/// A request in a form that can be sent several times.
struct RepeatableRequest<'a> {
    method: Method,
    /// The URL, without a user name or a password.
    url: Url,
    headers: HeaderMap,
    body: &'a [u8],
}

impl Default for HttpClient {
    fn default() -> Self {
        Self::with_timeout(DEFAULT_TIMEOUT)
    }
}

impl HttpClient {
    /// Creates a client whose downloads fail when the server has been silent for `timeout`. The pauses
    /// between the attempts of one request also add up to at most `timeout`.
    pub fn with_timeout(timeout: Duration) -> Self {
        Self { timeout, cancellation: CancellationToken::new(), fetches_credentials: false }
    }

    /// Makes [`get`](Self::get), [`put`](Self::put) and the reading of a body fail as soon as
    /// `cancellation` is cancelled.
    pub fn cancelled_by(self, cancellation: &CancellationToken) -> Self {
        Self { cancellation: cancellation.clone(), ..self }
    }

    /// Makes this a client for the services that give out a cloud's credentials. It follows no redirects,
    /// and its timeout also applies to PUT and POST. It assumes that a plain HTTP server is the host's
    /// metadata service, and so never reaches one through a proxy, which could read the credentials.
    pub fn for_credentials(self) -> Self {
        Self { fetches_credentials: true, ..self }
    }

    /// Sends a GET request, follows redirects, and returns the body. Any status other than 2xx is an error.
    pub fn get(&self, url: &str) -> Result<ResponseBody, HttpError> {
        self.send_blocking(RepeatableRequest::with_password(Method::GET, url, &[])?)
    }

    /// Uploads `body` with a PUT request. Any status other than 2xx is an error.
    pub fn put(&self, url: &str, content_type: &'static str, body: &[u8]) -> Result<(), HttpError> {
        let mut request = RepeatableRequest::with_password(Method::PUT, url, body)?;
        request.headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        let response = self.send_blocking(request)?;
        let _ = io::copy(&mut response.take(MAX_UPLOAD_RESPONSE_SIZE), &mut io::sink());
        Ok(())
    }

    /// Sends a request that a library has prepared, and returns the last response whatever its status.
    /// The request must be safe to repeat. No password from `.netrc` is added.
    ///
    /// The future has to run in [`block_on`] or on [`RUNTIME`](crate::RUNTIME).
    pub async fn send(&self, request: Request<&[u8]>) -> Result<Response<ResponseBody>, HttpError> {
        let (head, body) = request.into_parts();
        let mut request = RepeatableRequest::new(head.method, &head.uri, body)?;
        request.headers.extend(head.headers);
        self.send_repeatedly(request).await
    }

    fn send_blocking(&self, request: RepeatableRequest<'_>) -> Result<ResponseBody, HttpError> {
        let response = block_on(&self.cancellation, self.send_repeatedly(request))
            .map_err(|_| HttpError::cancelled())??;
        if !response.status().is_success() {
            return Err(HttpError::status(response.status().as_u16()));
        }
        Ok(response.into_body())
    }

    /// Sends a request until its result is neither a redirect nor a failure that is worth a retry.
    async fn send_repeatedly(
        &self,
        mut request: RepeatableRequest<'_>,
    ) -> Result<Response<ResponseBody>, HttpError> {
        let mut backoff = if self.is_upload(&request) {
            Backoff::for_upload(self.timeout)
        } else {
            Backoff::for_download(self.timeout)
        };
        let follows_redirects = request.method == Method::GET && !self.fetches_credentials;
        let mut redirects = 0;
        loop {
            let route = self.route(&request.url)?;
            let result = self.send_once(&route, &request).await;
            if follows_redirects
                && let Ok(response) = &result
                && matches!(response.status().as_u16(), 301..=303 | 307 | 308)
                && let Some(location) = response.headers().get(LOCATION)
            {
                redirects += 1;
                if redirects > MAX_REDIRECTS {
                    return Err(HttpError::new(HttpErrorKind::Other, "too many redirects"));
                }
                request.redirect(location)?;
                continue;
            }
            let pause = match &result {
                Ok(response) if is_transient_status(response.status().as_u16()) => {
                    backoff.next_pause(requested_pause(response.headers()))
                }
                Err(error) if self.is_worth_a_retry(&request, error) => backoff.next_pause(None),
                _ => None,
            };
            let Some(pause) = pause else { return result.map_err(|error| route.describe(error)) };
            // This releases the connection for the length of the pause.
            drop(result);
            tokio::time::sleep(pause).await;
        }
    }

    /// Whether a request that has got no response should be repeated. If a server cannot be reached, a
    /// download fails at once, so that the caller can try another mirror. Uploads and requests for
    /// credentials have no other server to try.
    fn is_worth_a_retry(&self, request: &RepeatableRequest<'_>, error: &HttpError) -> bool {
        match error.kind() {
            HttpErrorKind::ConnectionLost => true,
            HttpErrorKind::TimedOut | HttpErrorKind::Other => {
                self.is_upload(request) || self.fetches_credentials
            }
            _ => false,
        }
    }

    async fn send_once(
        &self,
        route: &Route,
        request: &RepeatableRequest<'_>,
    ) -> Result<Response<ResponseBody>, HttpError> {
        let timeout = if self.is_upload(request) { UPLOAD_TIMEOUT } else { self.timeout };
        let mut outgoing = reqwest::Request::new(request.method.clone(), request.url.clone());
        *outgoing.headers_mut() = request.headers.clone();
        let (sender, mut receiver) = mpsc::channel::<Bytes>(QUEUED_UPLOAD_CHUNKS);
        if !request.body.is_empty() {
            let chunks = stream::poll_fn(move |context| receiver.poll_recv(context));
            *outgoing.body_mut() =
                Some(reqwest::Body::wrap_stream(chunks.map(Ok::<_, Infallible>)));
        }

        let mut upload = pin!(supply_body(sender.clone(), request.body, timeout));
        let mut pending_response = pin!(route.http1_pool()?.execute(outgoing));
        let (mut response, is_upload_complete) = tokio::select! {
            biased;
            uploaded = &mut upload => {
                let is_complete = uploaded?;
                let response = tokio::time::timeout(timeout, pending_response).await;
                (response.map_err(|_| HttpError::timed_out())??, is_complete)
            }
            early_response = &mut pending_response => {
                let response = early_response?;
                // A refusal ends the upload, but a server that has accepted it still needs the rest.
                let is_complete = response.status().is_success() && upload.await?;
                (response, is_complete)
            }
        };

        let status = response.status();
        if status.is_success() && !is_upload_complete {
            let message = "the server closed the connection before the end of the upload";
            return Err(HttpError::new(HttpErrorKind::ConnectionLost, message));
        }
        let headers = mem::take(response.headers_mut());
        let mut response = Response::new(ResponseBody {
            body: response,
            timeout,
            cancellation: self.cancellation.clone(),
            unread: Bytes::new(),
            _upload: sender,
        });
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        Ok(response)
    }

    fn route(&self, url: &Url) -> Result<Route, HttpError> {
        let is_https = url.scheme() == "https";
        if self.fetches_credentials && !is_https {
            return Ok(Route { proxy: None, is_https, connect_timeout: METADATA_CONNECT_TIMEOUT });
        }
        Ok(Route { proxy: Proxy::for_url(url)?, is_https, connect_timeout: CONNECT_TIMEOUT })
    }

    fn is_upload(&self, request: &RepeatableRequest<'_>) -> bool {
        takes_body(&request.method) && !self.fetches_credentials
    }
}

impl<'a> RepeatableRequest<'a> {
    /// Moves any credentials in `uri` to the `Authorization` header.
    fn new(method: Method, uri: &Uri, body: &'a [u8]) -> Result<Self, HttpError> {
        let url = Url::parse(&uri.to_string()).ok().filter(is_http);
        let mut url = url.ok_or_else(HttpError::invalid_url)?;
        let mut headers = HeaderMap::new();
        if let Some(credentials) = netrc::take_url_credentials(&mut url) {
            headers.insert(AUTHORIZATION, credentials);
        }
        if takes_body(&method) {
            headers.insert(CONTENT_LENGTH, body.len().into());
        }
        Ok(Self { method, url, headers, body })
    }

    /// Creates a request with the password from `url`, or else from `.netrc`.
    fn with_password(method: Method, url: &str, body: &'a [u8]) -> Result<Self, HttpError> {
        // `Url` alone would guess at mistakes as a browser does, and read `http:///a` as the host `a`.
        let uri: Uri = url.parse().map_err(|_| HttpError::invalid_url())?;
        let mut request = Self::new(method, &uri, body)?;
        if !request.headers.contains_key(AUTHORIZATION)
            && let Some(credentials) = netrc::find_credentials(&request.url)
        {
            request.headers.insert(AUTHORIZATION, credentials);
        }
        Ok(request)
    }

    /// Points the request at the `Location` of a redirect.
    fn redirect(&mut self, location: &HeaderValue) -> Result<(), HttpError> {
        let target = self.url.join(&String::from_utf8_lossy(location.as_bytes()));
        let Some(mut target) = target.ok().filter(is_http) else {
            let message = "the server redirects to something that is not an HTTP or HTTPS URL";
            return Err(HttpError::new(HttpErrorKind::Other, message));
        };
        self.headers.remove(HOST);
        if !may_keep_credentials(&self.url, &target) {
            // S3 has credentials in headers of its own, so only what is known to be harmless is kept.
            let range = self.headers.remove(RANGE);
            self.headers = range.into_iter().map(|range| (RANGE, range)).collect();
        }
        if let Some(credentials) = netrc::take_url_credentials(&mut target) {
            self.headers.insert(AUTHORIZATION, credentials);
        }
        self.url = target;
        Ok(())
    }
}

/// Whether a redirect stays on the same server, or only moves from HTTP to HTTPS on the same host.
fn may_keep_credentials(from: &Url, to: &Url) -> bool {
    let is_upgrade = from.scheme() == "http" && to.scheme() == "https";
    from.origin() == to.origin() || (is_upgrade && from.host() == to.host())
}

fn is_http(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

fn takes_body(method: &Method) -> bool {
    method == Method::PUT || method == Method::POST
}

/// Passes `body` to the connection in chunks. Returns false if the connection has ended before the last
/// chunk. Fails if the server takes no chunk for `timeout`.
async fn supply_body(
    connection: mpsc::Sender<Bytes>,
    body: &[u8],
    timeout: Duration,
) -> Result<bool, HttpError> {
    for chunk in body.chunks(UPLOAD_CHUNK_SIZE) {
        let sent = tokio::time::timeout(timeout, connection.send(Bytes::copy_from_slice(chunk)));
        if sent.await.map_err(|_| HttpError::timed_out())?.is_err() {
            return Ok(false);
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests;
