//! From a request to the protocol that answers it.

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HeaderValue, ORIGIN, WWW_AUTHENTICATE};
use hyper::{Method, Request, StatusCode};

use super::body::{Body, Response, TEXT};
use super::metrics::Protocol;
use super::tokens::Right;
use super::{Refusal, State, entries, nix};

pub(super) async fn answer(state: &Arc<State>, request: Request<Incoming>) -> Response {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let path = uri.path().trim_start_matches('/');
    let (protocol, rest) = match path.split_once('/').unwrap_or((path, "")) {
        ("health" | "healthz", "") => return Body::text("ok\n").respond(TEXT),
        ("metrics", "") => (None, ""),
        ("bazel", rest) => (Some(Protocol::Bazel), rest),
        ("kv", rest) => (Some(Protocol::Kv), rest),
        _ => (Some(Protocol::Nix), path),
    };
    let writes = !matches!(method.as_str(), "GET" | "HEAD" | "OPTIONS" | "PROPFIND");
    let response = match (admit(state, &request, writes), protocol) {
        (Err(refusal), _) => Err(refusal),
        (_, Some(Protocol::Bazel)) => entries::bazel(state, rest, request).await,
        (_, Some(Protocol::Kv)) => entries::kv(state, rest, request).await,
        (_, Some(Protocol::Nix)) => nix::answer(state, rest, request).await,
        (_, None) if writes => Err(Refusal::method()),
        (_, None) => {
            Ok(Body::text(state.metrics.text(&state.keeper)).respond("text/plain; version=0.0.4"))
        }
    };
    let response = response.unwrap_or_else(|refusal| refuse(state, &method, path, refusal));
    protocol.inspect(|protocol| state.metrics.count(*protocol, writes, response.status()));
    response
}

fn admit(state: &State, request: &Request<Incoming>, writes: bool) -> Result<(), Refusal> {
    // A page can make a browser send anything to loopback.
    if writes && request.headers().contains_key(ORIGIN) {
        return Err(Refusal::new(StatusCode::FORBIDDEN, "a browser may not write here"));
    }
    let tokens = &state.settings.tokens;
    let needed = Some(if writes { Right::Write } else { Right::Read });
    match tokens.right(request.headers().get(AUTHORIZATION)) {
        right if right.max(tokens.right_of_anyone()) >= needed => Ok(()),
        Some(_) => Err(Refusal::new(StatusCode::FORBIDDEN, "this token may only read")),
        None => Err(Refusal::new(StatusCode::UNAUTHORIZED, "this takes a token")),
    }
}

fn refuse(
    state: &State,
    method: &Method,
    path: &str,
    Refusal { status, message }: Refusal,
) -> Response {
    let is_ours = status == StatusCode::INTERNAL_SERVER_ERROR;
    if is_ours || *method == Method::PUT && matches!(status.as_u16(), 400 | 413 | 507) {
        state.settings.progress.note(&format!("{method} /{path:.200}: {message}"));
    }
    // Our own errors name the host's paths.
    let message = if is_ours { "the server has failed; see its log" } else { &message };
    let mut response = Body::text(format!("{message}\n")).respond(TEXT);
    *response.status_mut() = status;
    if status == StatusCode::UNAUTHORIZED {
        response
            .headers_mut()
            .insert(WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"store\""));
    }
    response
}
