//! Makes HTTP/1.1 requests, with timeouts, retries and redirects.

use std::convert::Infallible;
use std::io::{self, Read};
use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use hyper::{Request, Response, Uri};
use reqwest::Method;
use reqwest::header::{
    AUTHORIZATION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HOST, HeaderMap, HeaderValue,
    LOCATION, RANGE,
};
use store_core::CancellationToken;
use tokio::sync::mpsc;
use url::Url;

use crate::body::ResponseBody;
use crate::connections::Route;
use crate::error::{HttpError, HttpErrorKind};
use crate::retry::{Backoff, is_transient_status, requested_pause};
use crate::runtime::block_on;
use crate::settings::{Credentials, UrlSettings};
use crate::{netrc, rate_limit, tls};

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
    follows_redirects: bool,
    /// The maximum number of retries. `None` means the default for a download or an upload.
    retries: Option<u32>,
    url_settings: Option<Arc<dyn UrlSettings>>,
}

/// A request in a form that can be sent several times.
struct RepeatableRequest<'a> {
    method: Method,
    /// The URL, without a user name or a password.
    url: Url,
    headers: HeaderMap,
    /// The `Authorization` header from `.netrc`, which is sent only if there is no other.
    netrc_credentials: Option<HeaderValue>,
    body: &'a [u8],
}

impl Default for HttpClient {
    fn default() -> Self {
        Self::with_timeout(DEFAULT_TIMEOUT)
    }
}

impl HttpClient {
    /// Creates a client whose downloads fail when the server has been silent for `timeout`. The pauses
    /// between the attempts of one request also add up to at most `timeout`, apart from those
    /// that the server asks for.
    pub fn with_timeout(timeout: Duration) -> Self {
        Self {
            timeout,
            cancellation: CancellationToken::new(),
            fetches_credentials: false,
            follows_redirects: true,
            retries: None,
            url_settings: None,
        }
    }

    /// Sets how many times a request is repeated after a transient failure. The pauses still have to fit
    /// into the client's timeout.
    pub fn with_retries(self, count: u32) -> Self {
        Self { retries: Some(count), ..self }
    }

    /// Makes the client ask `settings` for the proxy, the password and the TLS settings of each URL.
    pub fn with_url_settings(self, settings: Arc<dyn UrlSettings>) -> Self {
        Self { url_settings: Some(settings), ..self }
    }

    /// Makes [`get`](Self::get), [`put`](Self::put) and the reading of a body fail as soon as
    /// `cancellation` is cancelled.
    pub fn cancelled_by(self, cancellation: &CancellationToken) -> Self {
        Self { cancellation: cancellation.clone(), ..self }
    }

    /// Makes the client return a redirect as the response, instead of following it.
    pub fn without_redirects(self) -> Self {
        Self { follows_redirects: false, ..self }
    }

    /// Makes this a client for the services that give out a cloud's credentials. It follows no redirects,
    /// and its timeout also applies to PUT and POST. It assumes that a plain HTTP server is the host's
    /// metadata service, and so never reaches one through a proxy, which could read the credentials.
    pub fn for_credentials(self) -> Self {
        Self { fetches_credentials: true, ..self.without_redirects() }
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

    /// Sends a request that the caller has built, and returns the response to the last attempt, whatever
    /// its status. The request must be safe to repeat. No password from `.netrc` is added.
    ///
    /// The future has to run in [`block_on`] or on [`RUNTIME`](crate::RUNTIME).
    pub async fn send(&self, request: Request<&[u8]>) -> Result<Response<ResponseBody>, HttpError> {
        let (head, body) = request.into_parts();
        let mut request = RepeatableRequest::new(head.method, &head.uri, body)?;
        request.headers.extend(head.headers);
        self.send_repeatedly(&mut request).await
    }

    fn send_blocking(&self, mut request: RepeatableRequest<'_>) -> Result<ResponseBody, HttpError> {
        let response = block_on(&self.cancellation, self.send_repeatedly(&mut request))
            .map_err(|_| HttpError::cancelled())??;
        if !response.status().is_success() {
            let status = response.status().as_u16();
            return Err(
                HttpError::status(status).with_hint(self.access_denied_hint(&request, status))
            );
        }
        Ok(response.into_body())
    }

    /// Returns the hint that the client's [`UrlSettings`] have for a request that has ended with `status`.
    fn access_denied_hint(&self, request: &RepeatableRequest<'_>, status: u16) -> Option<String> {
        let settings = self.url_settings.as_ref()?;
        match status {
            401 | 403 if request.headers.contains_key(AUTHORIZATION) => {
                Some("check the user name and the password in the URL".into())
            }
            401 | 403 => settings.access_denied_hint(&request.url),
            407 => {
                let proxy = self.route(&request.url).ok()?.proxy?;
                settings.access_denied_hint(&proxy.url_without_credentials())
            }
            _ => None,
        }
    }

    /// Sends a request until its result is neither a redirect nor a failure that is worth a retry.
    async fn send_repeatedly(
        &self,
        request: &mut RepeatableRequest<'_>,
    ) -> Result<Response<ResponseBody>, HttpError> {
        let mut backoff = if self.is_upload(request) {
            Backoff::for_upload(self.timeout)
        } else {
            Backoff::for_download(self.timeout)
        };
        if let Some(count) = self.retries {
            backoff = backoff.with_retries(count);
        }
        let follows_redirects = request.method == Method::GET && self.follows_redirects;
        let mut redirects = 0;
        loop {
            let route = self.route(&request.url)?;
            rate_limit::wait_for_server(&request.url, &mut backoff).await?;
            let result = self.send_once(&route, request).await;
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
            let mut requested = None;
            let pause = match &result {
                Ok(response) if is_transient_status(response.status().as_u16()) => {
                    requested = requested_pause(response.headers());
                    if let Some(length) = requested {
                        rate_limit::record_pause(&request.url, response.status().as_u16(), length);
                    }
                    backoff.next_pause(requested)
                }
                Err(error) if self.is_worth_a_retry(request, error) => backoff.next_pause(None),
                _ => None,
            };
            let Some(pause) = pause else { return result.map_err(|error| route.describe(error)) };
            // This releases the connection for the length of the pause.
            drop(result);
            if requested.is_some() {
                rate_limit::report_pause(&request.url, pause);
                rate_limit::sleep_as_requested(pause).await;
            } else {
                tokio::time::sleep(pause).await;
            }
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
        if !request.headers.contains_key(AUTHORIZATION)
            && let Some(credentials) = self.stored_credentials(request)
        {
            outgoing.headers_mut().insert(AUTHORIZATION, credentials);
        }
        let (sender, mut receiver) = mpsc::channel::<Bytes>(QUEUED_UPLOAD_CHUNKS);
        if !request.body.is_empty() {
            let chunks = stream::poll_fn(move |context| receiver.poll_recv(context));
            *outgoing.body_mut() =
                Some(reqwest::Body::wrap_stream(chunks.map(Ok::<_, Infallible>)));
        }

        let mut upload = pin!(supply_body(sender.clone(), request.body, timeout));
        let mut pending_response =
            pin!(tls::track_handshakes(route.http1_pool()?.execute(outgoing)));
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
        let encoding = headers.get(CONTENT_ENCODING).and_then(|value| value.to_str().ok());
        let mut response = Response::new(ResponseBody {
            body: response,
            encoding: encoding.map(str::to_owned),
            timeout,
            cancellation: self.cancellation.clone(),
            unread: Bytes::new(),
            _upload: sender,
        });
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        Ok(response)
    }

    /// Returns the `Authorization` header from the client's [`UrlSettings`], or else from `.netrc`.
    fn stored_credentials(&self, request: &RepeatableRequest<'_>) -> Option<HeaderValue> {
        match self.url_settings.as_ref().and_then(|settings| settings.credentials(&request.url)) {
            Some(Credentials { user, password }) => {
                netrc::basic_authorization(format!("{user}:{password}").as_bytes())
            }
            None => request.netrc_credentials.clone(),
        }
    }

    fn route(&self, url: &Url) -> Result<Route, HttpError> {
        if self.fetches_credentials && url.scheme() != "https" {
            return Ok(Route::new(None, METADATA_CONNECT_TIMEOUT));
        }
        Route::for_url(url, self.url_settings.as_deref(), CONNECT_TIMEOUT)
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
        Ok(Self { method, url, headers, netrc_credentials: None, body })
    }

    /// Creates a request with the password from `url`, or else from `.netrc`.
    fn with_password(method: Method, url: &str, body: &'a [u8]) -> Result<Self, HttpError> {
        // `Url` alone would guess at mistakes as a browser does, and read `http:///a` as the host `a`.
        let uri: Uri = url.parse().map_err(|_| HttpError::invalid_url())?;
        let mut request = Self::new(method, &uri, body)?;
        if !request.headers.contains_key(AUTHORIZATION) {
            request.netrc_credentials = netrc::find_credentials(&request.url);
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
            self.netrc_credentials = None;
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
