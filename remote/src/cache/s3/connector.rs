//! Makes `object_store` send its requests through the workspace's [`HttpClient`].
//!
//! `HttpClient` retries requests, so a failure that arrives here is final. It is reported with the kind
//! `Unknown`, which `object_store` does not retry a second time.

use std::error::Error;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::{Method, Request, StatusCode};
use object_store::client::{
    HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody,
    HttpService,
};
use object_store::{ClientConfigKey, ClientOptions};
use store_http::{HttpClient, ResponseBody, is_transient_status};

use crate::cache::NETWORK_TIMEOUT;

/// Creates the HTTP clients for one kind of server.
#[derive(Clone, Copy, Debug)]
pub(super) enum Connector {
    Bucket,
    /// The services that give out temporary credentials: AWS's Security Token Service, and the metadata
    /// service of a cloud instance or container.
    Credentials,
}

impl HttpConnector for Connector {
    fn connect(
        &self,
        options: &ClientOptions,
    ) -> object_store::Result<object_store::client::HttpClient> {
        // `object_store` turns this option off for the client that sends a web identity's token.
        let allows_plain_http =
            options.get_config_value(&ClientConfigKey::AllowHttp).as_deref() == Some("true");
        Ok(object_store::client::HttpClient::new(Service { connector: *self, allows_plain_http }))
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
            Connector::Bucket if head.method == Method::GET => {
                HttpClient::with_timeout(NETWORK_TIMEOUT)
            }
            Connector::Bucket => HttpClient::default(),
        };
        let body = body.collect().await?.to_bytes();
        let response =
            client.send(Request::from_parts(head, &body[..])).await.map_err(final_error)?;
        let status = response.status();
        if would_be_retried(status) {
            // The start of the body has S3's error code.
            let start = response.into_body().next_chunk().await.ok().flatten().unwrap_or_default();
            let start = String::from_utf8_lossy(&start);
            return Err(final_error(format!("the server answers {}\n{start}", status.as_u16())));
        }
        Ok(response.map(convert_body))
    }
}

/// Whether `object_store` would repeat a request that got this status.
fn would_be_retried(status: StatusCode) -> bool {
    status.is_server_error() || is_transient_status(status.as_u16())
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
