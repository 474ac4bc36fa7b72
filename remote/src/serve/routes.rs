//! Authorises each request to the cache server, and dispatches it by its path.
//!
//! | Path | Handler |
//! |---|---|
//! | `/health`, `/healthz` | Always succeeds, and needs no token |
//! | `/metrics` | Counters for Prometheus |
//! | `/bazel/…` | Bazel's HTTP cache |
//! | `/kv/…` | Key-value storage for sccache and ccache |
//! | Anything else | Nix's binary cache |

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HeaderValue, ORIGIN, WWW_AUTHENTICATE};
use hyper::{Method, Request, StatusCode};

use super::body::{PLAIN_TEXT, Response, ResponseBody};
use super::error::RequestError;
use super::metrics::CacheProtocol;
use super::tokens::Permission;
use super::{ServerState, bazel, key_value, nix};

pub(super) async fn handle(state: &Arc<ServerState>, request: Request<Incoming>) -> Response {
    let method = request.method().clone();
    let uri = request.uri().clone();
    let path = uri.path().trim_start_matches('/');
    let (protocol, rest) = match path.split_once('/').unwrap_or((path, "")) {
        ("health" | "healthz", "") => return ResponseBody::text("ok\n").into_response(PLAIN_TEXT),
        ("metrics", "") => (None, ""),
        ("bazel", rest) => (Some(CacheProtocol::Bazel), rest),
        ("kv", rest) => (Some(CacheProtocol::KeyValue), rest),
        _ => (Some(CacheProtocol::Nix), path),
    };
    let is_write = !matches!(method.as_str(), "GET" | "HEAD" | "OPTIONS" | "PROPFIND");
    let response = if let Err(error) = authorise(state, &request, is_write) {
        Err(error)
    } else {
        match protocol {
            Some(CacheProtocol::Bazel) => bazel::handle(state, rest, request).await,
            Some(CacheProtocol::KeyValue) => key_value::handle(state, rest, request).await,
            Some(CacheProtocol::Nix) => nix::handle(state, rest, request).await,
            None if is_write => Err(RequestError::method_not_allowed()),
            None => Ok(ResponseBody::text(state.metrics.to_text(&state.storage))
                .into_response("text/plain; version=0.0.4")),
        }
    };
    let response = response.unwrap_or_else(|error| error_response(state, &method, path, error));
    if let Some(protocol) = protocol {
        state.metrics.count_request(protocol, is_write, response.status());
    }
    response
}

fn authorise(
    state: &ServerState,
    request: &Request<Incoming>,
    is_write: bool,
) -> Result<(), RequestError> {
    // Any web page can make a browser send requests to loopback. Browsers mark those with `Origin`.
    if is_write && request.headers().contains_key(ORIGIN) {
        return Err(RequestError::new(StatusCode::FORBIDDEN, "a browser may not write here"));
    }
    let required = if is_write { Permission::Write } else { Permission::Read };
    state.settings.tokens.check(request.headers().get(AUTHORIZATION), required)
}

/// Creates the response for an error. Logs the server's own errors, and the uploads that it has rejected.
fn error_response(
    state: &ServerState,
    method: &Method,
    path: &str,
    error: RequestError,
) -> Response {
    let RequestError { status, message } = error;
    let is_internal = status == StatusCode::INTERNAL_SERVER_ERROR;
    let is_rejected_upload = *method == Method::PUT
        && matches!(
            status,
            StatusCode::BAD_REQUEST
                | StatusCode::PAYLOAD_TOO_LARGE
                | StatusCode::INSUFFICIENT_STORAGE
        );
    if is_internal || is_rejected_upload {
        state.settings.progress.note(&format!("{method} /{path:.200}: {message}"));
    }
    // The message of an internal error may reveal paths on the host.
    let message = if is_internal { "the server has failed; see its log" } else { &message };
    let mut response = ResponseBody::text(format!("{message}\n")).into_response(PLAIN_TEXT);
    *response.status_mut() = status;
    if status == StatusCode::UNAUTHORIZED {
        response
            .headers_mut()
            .insert(WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"store\""));
    }
    response
}
