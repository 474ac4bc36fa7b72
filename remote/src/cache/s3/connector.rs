//! Makes `object_store` send its S3 requests through the workspace's own HTTP client.
//!
//! S3 then uses the same proxy settings and certificate authorities as every other download, and the
//! binary needs no second HTTP library. That client blocks, so each request runs on a thread of its own.

use std::io::{self, Read};
use std::thread;

use bytes::Bytes;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService,
};
use store_http::http::Request;
use tokio::sync::{mpsc, oneshot};

use crate::cache::NETWORK_TIMEOUT;

const CHUNK_SIZE: usize = 128 << 10;
/// How many chunks of a response may be read ahead of their consumer.
const MAX_BUFFERED_CHUNKS: usize = 4;

/// Adapts [`store_http::HttpClient`] to the traits of `object_store`.
#[derive(Debug)]
pub(super) struct SharedHttpClient;

impl HttpConnector for SharedHttpClient {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Self))
    }
}

#[async_trait::async_trait]
impl HttpService for SharedHttpClient {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let (sender, receiver) = oneshot::channel();
        // Tokio's pool for blocking work is not used, because dropping the runtime would wait for a
        // request that has been abandoned.
        thread::Builder::new()
            .spawn(move || perform_request(Request::from_parts(head, &body), sender))
            .map_err(|cause| HttpError::new(HttpErrorKind::Unknown, cause))?;
        receiver.await.map_err(|cause| HttpError::new(HttpErrorKind::Unknown, cause))?
    }
}

/// Sends a request and passes the response to `response_sender`. Then feeds the response's body, until the
/// body ends or the response is dropped.
fn perform_request(
    request: Request<&[u8]>,
    response_sender: oneshot::Sender<Result<HttpResponse, HttpError>>,
) {
    let (head, mut body) = match store_http::HttpClient::with_timeout(NETWORK_TIMEOUT).send(request)
    {
        Ok(response) => response.into_parts(),
        Err(error) => {
            let _ = response_sender.send(Err(convert_error(&error)));
            return;
        }
    };
    let (chunk_sender, mut chunk_receiver) = mpsc::channel(MAX_BUFFERED_CHUNKS);
    let chunks = futures_util::stream::poll_fn(move |context| chunk_receiver.poll_recv(context));
    let _ = response_sender
        .send(Ok(HttpResponse::from_parts(head, HttpResponseBody::new(StreamBody::new(chunks)))));

    let mut buffer = vec![0; CHUNK_SIZE];
    loop {
        let chunk = match body.read(&mut buffer) {
            Ok(0) => return,
            Ok(length) => Ok(Frame::data(Bytes::copy_from_slice(&buffer[..length]))),
            Err(cause) if cause.kind() == io::ErrorKind::TimedOut => {
                Err(HttpError::new(HttpErrorKind::Timeout, cause))
            }
            Err(cause) => Err(HttpError::new(HttpErrorKind::Interrupted, cause)),
        };
        let has_failed = chunk.is_err();
        if chunk_sender.blocking_send(chunk).is_err() || has_failed {
            return;
        }
    }
}

/// Converts an error. `object_store` decides by the kind whether to retry the request.
fn convert_error(error: &store_http::HttpError) -> HttpError {
    let kind = match error.kind() {
        store_http::HttpErrorKind::InvalidUrl => HttpErrorKind::InvalidRequest,
        store_http::HttpErrorKind::TimedOut => HttpErrorKind::Timeout,
        store_http::HttpErrorKind::ConnectionLost => HttpErrorKind::Interrupted,
        _ => HttpErrorKind::Connect,
    };
    // The user is shown the last error in the chain of sources, and this message is clearer than its causes.
    HttpError::new_boxed(kind, error.to_string().into())
}
