//! Makes `object_store` send its requests through the workspace's [`HttpClient`].
//!
//! `HttpClient` retries requests, so a failure that arrives here is final. It is reported with the kind
//! `Unknown`, which `object_store` does not retry a second time. The exception is a request that resumes a
//! download and times out. `object_store` repeats it until the download counts as stalled.
//!
//! `object_store` cannot follow a redirect to another region, so such a response becomes a [`WrongRegion`].

use std::error::Error;
use std::fmt;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::header::{CONTENT_RANGE, LOCATION, RANGE};
use hyper::{HeaderMap, Method, Request, StatusCode};
use object_store::client::{
    HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody,
    HttpService,
};
use object_store::{ClientConfigKey, ClientOptions};
use store_http::{HttpClient, ResponseBody, is_transient_status};

use super::location::is_region_name;
use crate::cache::NETWORK_TIMEOUT;

/// The header in which S3 names the region of a bucket.
const REGION_HEADER: &str = "x-amz-bucket-region";
/// The body of an error response is read only until it has this size.
const MAX_ERROR_SIZE: usize = 64 << 10;
const RANGE_IGNORED: &str =
    "the download stalled or broke off, and cannot be resumed, because the server ignores `Range`";

/// The failure of a request that was signed for a region other than the bucket's.
#[derive(Debug)]
pub(super) struct WrongRegion {
    /// The bucket's real region, if the server has revealed it.
    pub right_region: Option<String>,
    status: u16,
}

impl fmt::Display for WrongRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let region = self.right_region.as_deref().unwrap_or("unknown");
        let status = self.status;
        write!(f, "the server answers {status}, because the bucket is in another region ({region})")
    }
}

impl Error for WrongRegion {}

/// Creates the HTTP clients for one kind of server.
#[derive(Clone, Debug)]
pub(super) enum Connector {
    /// The bucket at `url`, for which requests are signed with `region`.
    Bucket { url: String, region: String },
    /// The services that give out temporary credentials: AWS's Security Token Service, and the metadata
    /// service of a cloud instance or container.
    Credentials,
}

impl HttpConnector for Connector {
    fn connect(
        &self,
        options: &ClientOptions,
    ) -> object_store::Result<object_store::client::HttpClient> {
        // `object_store` turns this option off for the client that trades an OIDC token for credentials.
        let allows_plain_http =
            options.get_config_value(&ClientConfigKey::AllowHttp).as_deref() == Some("true");
        Ok(object_store::client::HttpClient::new(Service {
            connector: self.clone(),
            allows_plain_http,
        }))
    }
}

#[derive(Debug)]
struct Service {
    connector: Connector,
    allows_plain_http: bool,
}

#[async_trait]
impl HttpService for Service {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (head, body) = request.into_parts();
        if !self.allows_plain_http && head.uri.scheme_str() != Some("https") {
            return Err(final_error("credentials are not sent to an endpoint without HTTPS"));
        }
        let client = match self.connector {
            Connector::Credentials => HttpClient::with_timeout(NETWORK_TIMEOUT).for_credentials(),
            Connector::Bucket { .. } if head.method == Method::GET => {
                HttpClient::with_timeout(NETWORK_TIMEOUT)
            }
            Connector::Bucket { .. } => HttpClient::default(),
        };
        // Only a request that resumes a download asks for a range.
        let is_resuming = head.headers.contains_key(RANGE);
        let convert_error = |cause: store_http::HttpError| {
            HttpError::new(error_kind(cause.kind(), is_resuming), cause)
        };
        let body = body.collect().await?.to_bytes();
        let request = Request::from_parts(head, &body[..]);
        // A redirect to another region needs a new signature, so the client must not follow it by itself.
        let direct_client = client.clone().without_redirects();
        let mut response = direct_client.send(request.clone()).await.map_err(convert_error)?;
        let is_other_redirect = response.status().is_redirection()
            && response.headers().contains_key(LOCATION)
            && self.other_region(response.headers(), "").is_none();
        if is_other_redirect && request.method() == Method::GET {
            response = client.send(request).await.map_err(convert_error)?;
        }
        if response.status().is_success() {
            if is_resuming && !response.headers().contains_key(CONTENT_RANGE) {
                return Err(final_error(RANGE_IGNORED));
            }
            return Ok(response.map(convert_body));
        }

        let (head, body) = response.into_parts();
        let text = read_error(body).await;
        let status = head.status.as_u16();
        if let Some(wrong_region) = self.check_region(status, &head.headers, &text).await {
            return Err(final_error(wrong_region));
        }
        if would_be_retried(head.status) {
            return Err(final_error(format!("the server answers {status}\n{text}")));
        }
        Ok(HttpResponse::from_parts(head, HttpResponseBody::from(text)))
    }
}

impl Service {
    /// Recognises the error responses with which S3 says that the bucket is in another region.
    async fn check_region(
        &self,
        status: u16,
        headers: &HeaderMap,
        text: &str,
    ) -> Option<WrongRegion> {
        let Connector::Bucket { url, .. } = &self.connector else { return None };
        if !matches!(status, 301 | 302 | 307 | 400) {
            return None;
        }
        if let Some(region) = self.other_region(headers, text) {
            return Some(WrongRegion { right_region: Some(region), status });
        }
        if status != 301 && xml_element(text, "Code") != Some("IllegalLocationConstraintException")
        {
            return None;
        }
        // S3 names the region in its response to a HEAD request for the bucket, even if it denies access.
        let request = Request::head(url.as_str()).body(&b""[..]).ok()?;
        let client = HttpClient::with_timeout(NETWORK_TIMEOUT);
        let response = client.send(request).await.ok();
        let right_region = response.and_then(|response| self.other_region(response.headers(), ""));
        Some(WrongRegion { right_region, status })
    }

    /// Returns the region that a response names, unless requests are already signed for that region.
    fn other_region(&self, headers: &HeaderMap, text: &str) -> Option<String> {
        let Connector::Bucket { region, .. } = &self.connector else { return None };
        let in_header = headers.get(REGION_HEADER).and_then(|value| value.to_str().ok());
        let named = in_header.or_else(|| xml_element(text, "Region"))?;
        if named == region.as_str() || !is_region_name(named) {
            return None;
        }
        Some(named.to_owned())
    }
}

/// Returns the text of the first element with this name in one of S3's error documents.
pub(super) fn xml_element<'a>(document: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = document.split_once(format!("<{name}>").as_str())?;
    Some(rest.split_once('<')?.0)
}

/// Returns as much of the body of an error response as arrives.
async fn read_error(mut body: ResponseBody) -> String {
    let mut bytes = Vec::new();
    while bytes.len() < MAX_ERROR_SIZE
        && let Ok(Some(chunk)) = body.next_chunk().await
    {
        bytes.extend_from_slice(&chunk);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Whether `object_store` would repeat a request that got this status.
fn would_be_retried(status: StatusCode) -> bool {
    status.is_server_error() || is_transient_status(status.as_u16())
}

/// Returns the kind with which a failed request is reported to `object_store`, which repeats a GET request after
/// a `Timeout`.
fn error_kind(cause: store_http::HttpErrorKind, is_resuming: bool) -> HttpErrorKind {
    if is_resuming && cause == store_http::HttpErrorKind::TimedOut {
        HttpErrorKind::Timeout
    } else {
        HttpErrorKind::Unknown
    }
}

fn convert_body(body: ResponseBody) -> HttpResponseBody {
    HttpResponseBody::new(StreamBody::new(stream::try_unfold(body, next_frame)))
}

async fn next_frame(
    mut body: ResponseBody,
) -> Result<Option<(Frame<Bytes>, ResponseBody)>, HttpError> {
    let chunk = body.next_chunk().await.map_err(final_error)?;
    Ok(chunk.map(|chunk| (Frame::data(chunk), body)))
}

fn final_error(cause: impl Into<Box<dyn Error + Send + Sync>>) -> HttpError {
    HttpError::new_boxed(HttpErrorKind::Unknown, cause.into())
}

#[cfg(test)]
mod tests {
    use store_http::HttpErrorKind::{Other, TimedOut};

    use super::*;

    #[test]
    fn only_a_timeout_while_resuming_is_retried() {
        assert_eq!(error_kind(TimedOut, true), HttpErrorKind::Timeout);
        assert_eq!(error_kind(TimedOut, false), HttpErrorKind::Unknown);
        assert_eq!(error_kind(Other, true), HttpErrorKind::Unknown);
    }
}
