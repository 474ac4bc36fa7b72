//! What `buildbox-casd` does not do, from a server that follows a script: TLS, credentials, an
//! eviction, a live log and a cancellation.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use bazel_remote_apis::build::bazel::remote::execution::v2::*;
use bazel_remote_apis::google::{bytestream, longrunning, protobuf, rpc};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use rustix::process::Signal;

use crate::support::{Daemon, Project, tls_settings};

type Calls = Arc<Mutex<Vec<String>>>;

fn any(message: impl Message) -> protobuf::Any {
    protobuf::Any { type_url: String::new(), value: message.encode_to_vec() }
}

/// The one message, if any, and the status. Without that, the call stays open.
fn reply(method: &str, request: &[u8], calls: &mut Vec<String>) -> (Option<Vec<u8>>, Option<u8>) {
    let earlier = calls.iter().filter(|it| *it == method).count();
    calls.push(method.to_owned());
    let operation = longrunning::Operation { name: "seven".into(), ..Default::default() };
    match (method, earlier) {
        ("FindMissingBlobs", _) => {
            let asked = FindMissingBlobsRequest::decode(request).unwrap();
            assert_eq!(asked.instance_name, "main");
            let small =
                asked.blob_digests.into_iter().filter(|it| earlier == 1 && it.size_bytes < 999);
            (
                Some(
                    FindMissingBlobsResponse { missing_blob_digests: small.collect() }
                        .encode_to_vec(),
                ),
                Some(0),
            )
        }
        ("Execute", 0) => {
            let evicted = ExecuteResponse {
                status: Some(rpc::Status { code: 9, ..Default::default() }),
                ..Default::default()
            };
            let result = Some(longrunning::operation::Result::Response(any(evicted)));
            (
                Some(longrunning::Operation { done: true, result, ..operation }.encode_to_vec()),
                Some(0),
            )
        }
        ("Execute", 1) => (None, Some(8)),
        ("Execute", _) => (Some(operation.encode_to_vec()), Some(14)),
        ("WaitExecution", _) => {
            let metadata = Some(any(ExecuteOperationMetadata {
                stdout_stream_name: "log".into(),
                ..Default::default()
            }));
            (Some(longrunning::Operation { metadata, ..operation }.encode_to_vec()), None)
        }
        ("Read", _) => {
            (Some(bytestream::ReadResponse { data: b"so far\n".into() }.encode_to_vec()), None)
        }
        ("CancelOperation", _) => {
            calls.push(longrunning::CancelOperationRequest::decode(request).unwrap().name);
            (Some(Vec::new()), Some(0))
        }
        _ => (Some(Vec::new()), Some(0)),
    }
}

async fn answer(
    request: Request<Incoming>,
    calls: Calls,
) -> Response<impl hyper::body::Body<Data = Bytes, Error = Infallible>> {
    let (head, body) = request.into_parts();
    let (method, body) =
        (head.uri.path().rsplit('/').next().unwrap(), body.collect().await.unwrap().to_bytes());
    let (message, status) = match head.headers.get("authorization") {
        Some(token) if token == "Bearer a=b" => {
            reply(method, &body[5..], &mut calls.lock().unwrap())
        }
        _ => (None, Some(16)),
    };
    let data = message
        .map(|it| Frame::data([&[0][..], &(it.len() as u32).to_be_bytes(), &it].concat().into()));
    let end = status.map(|it| {
        Frame::trailers(HeaderMap::from_iter([(
            "grpc-status".parse().unwrap(),
            u16::from(it).into(),
        )]))
    });
    let frames = stream::iter(data.into_iter().chain(end).map(Ok))
        .chain(stream::pending().take(usize::from(status.is_none())));
    Response::builder()
        .header("content-type", "application/grpc")
        .body(StreamBody::new(frames))
        .unwrap()
}

#[test]
fn setbacks_are_retried_the_log_is_live_and_an_interrupt_cancels() {
    let (project, calls) = (Project::with_own_base().online(), Calls::default());
    project.make_certificates();
    let mut tls = Arc::unwrap_or_clone(tls_settings(&project.path("server.pem")));
    tls.alpn_protocols.push(b"h2".into());
    let (runtime, tls) =
        (tokio::runtime::Runtime::new().unwrap(), tokio_rustls::TlsAcceptor::from(Arc::new(tls)));
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let (url, seen) = (format!("grpcs://{}/main", listener.local_addr().unwrap()), calls.clone());
    runtime.spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (Ok(client), calls) = (tls.accept(client).await, seen.clone()) else { continue };
            let service = hyper::service::service_fn(move |request| {
                let answer = answer(request, calls.clone());
                async { Ok::<_, Infallible>(answer.await) }
            });
            tokio::spawn(
                hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                    .serve_connection(TokioIo::new(client), service),
            );
        }
    });

    let build =
        ["build", "-L", r#"pkgs.runCommand "a" { } "touch $out""#, "--remote", &url, "--remote-ca"];
    project.store(&[&build[..], &["stranger.pem"]].concat()).fails(3, &["certificate"]);
    let build = [&build[..], &["authority.pem"]].concat();
    project.store(&build).fails(3, &["Unauthenticated", "--remote-header"]);
    let mut command = project.command(&build);
    let mut client = Daemon::start(
        command.env("STORE_REMOTE_HEADERS", "Authorization: Bearer a=b\r\n"),
        project.path("log"),
    );
    client.until("the log is shown", |it| it.said().contains("a> so far"));
    client.signal(Signal::INT);
    assert_eq!(client.status(), None);
    let expected = "FindMissingBlobs Execute FindMissingBlobs BatchUpdateBlobs Execute FindMissingBlobs Execute \
                    WaitExecution Read CancelOperation seven";
    assert_eq!(calls.lock().unwrap().join(" "), expected);
}
