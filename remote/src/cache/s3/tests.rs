//! Tests the S3 client against mock servers. Every bucket here has an endpoint on loopback.

use std::collections::BTreeMap;

use data_encoding::HEXLOWER;
use ring::{digest, hmac};

use super::*;
use crate::cache::BinaryCache;
use crate::push::{PushOptions, push};
use crate::test_support::mock_server::{MockServer, ReceivedRequest, response};
use crate::test_support::{TestStore, secret_key};

const SECRET: &str = "not-a-real-secret";

/// Returns a bucket on `server`, without reading the AWS settings of the host.
fn bucket_on(server: &MockServer, is_signed: bool) -> S3Transport {
    let credentials = AwsCredentials {
        access_key_id: "ID".into(),
        secret_access_key: SECRET.into(),
        session_token: None,
    };
    bucket_as(server, is_signed.then_some(Identity::Keys(credentials)))
}

fn bucket_as(server: &MockServer, identity: Option<Identity>) -> S3Transport {
    let url = format!("s3://bucket/prefix?scheme=http&region=test&endpoint={}", server.address);
    let profile = AwsProfile {
        identity,
        region: None,
        endpoint: Err(Error::input("the endpoint in the URL takes precedence")),
        is_virtual_hosted: false,
    };
    let transport = S3Transport::new(&url.parse().unwrap()).unwrap();
    transport.client.get_or_init(|| transport.create_client(profile));
    transport
}

fn cache_on(server: &MockServer) -> BinaryCache {
    let transport = Box::new(bucket_on(server, true));
    BinaryCache { name: "s3://bucket".into(), transport, is_local: false, is_bucket: true }
}

fn s3_error(status: u16, code: &str) -> Vec<u8> {
    response(status, &[], format!("<Error><Code>{code}</Code></Error>"))
}

fn download(bucket: &S3Transport, name: &str) -> Result<Vec<u8>> {
    let GetResponse::Found { mut body, .. } = bucket.get(name, &CancellationToken::new())? else {
        panic!("the file was not found")
    };
    let mut received = Vec::new();
    body.read_to_end(&mut received).unwrap();
    Ok(received)
}

/// Checks a request's AWS Signature Version 4 against the bytes that have really arrived.
fn assert_validly_signed(request: &ReceivedRequest, region: &str) {
    let sha256 = |bytes: &[u8]| HEXLOWER.encode(digest::digest(&digest::SHA256, bytes).as_ref());
    let hmac = |key: &[u8], text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes()).as_ref().to_vec()
    };
    let field = |name| {
        request.headers["authorization"].split(name).nth(1).unwrap().split(',').next().unwrap()
    };
    let time = &request.headers["x-amz-date"];
    let scope = format!("{}/{region}/s3/aws4_request", &time[..8]);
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
    let key =
        scope.split('/').fold(format!("AWS4{SECRET}").into_bytes(), |key, part| hmac(&key, part));
    let signed = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", sha256(canonical.as_bytes()));
    assert_eq!(field("Signature="), HEXLOWER.encode(&hmac(&key, &signed)));
}

#[test]
fn an_upload_is_signed_and_has_a_content_type() {
    let server = MockServer::start(|_| response(200, &[], ""));
    bucket_on(&server, true).put("results/a+b.json", b"contents").unwrap();
    let request = server.requests().remove(0);
    assert_eq!(request.path, "/bucket/prefix/results/a%2Bb.json");
    assert_eq!(request.headers["content-type"], "application/json");
    assert_eq!(request.body, b"contents");
    assert_validly_signed(&request, "test");
}

#[test]
fn a_download_is_signed_and_arrives_complete() {
    let contents: Vec<u8> = (0..=250).cycle().take(1 << 20).collect();
    let whole_response = response(200, &[], &contents);
    let server = MockServer::start(move |_| whole_response.clone());
    assert!(download(&bucket_on(&server, true), "nar/a.nar").unwrap() == contents);
    assert_validly_signed(&server.requests()[0], "test");
}

#[test]
fn a_download_is_resumed_as_often_as_it_makes_progress() {
    const CONTENTS: &[u8] = b"abcde";
    // Each response breaks off after one byte.
    let server = MockServer::start(|request| {
        let range = request.headers.get("range");
        let start: usize = range.map_or(0, |range| range["bytes=".len()..][..1].parse().unwrap());
        let status = if range.is_some() { 206 } else { 200 };
        let header = format!("Content-Range: bytes {start}-4/5");
        let mut bytes = response(status, &[header.as_str()], &CONTENTS[start..]);
        bytes.truncate(bytes.len() - (4 - start));
        bytes
    });
    assert_eq!(download(&bucket_on(&server, true), "a").unwrap(), CONTENTS);
}

#[test]
fn a_transient_error_is_retried() {
    let mut is_busy = false;
    let server = MockServer::start(move |_| {
        is_busy = !is_busy;
        if is_busy { response(503, &["Retry-After: 0"], "") } else { response(200, &[], "text") }
    });
    let bucket = bucket_on(&server, true);
    bucket.put("a", b"text").unwrap();
    assert_eq!(download(&bucket, "a").unwrap(), b"text");
    assert_eq!(server.requests().len(), 4);
}

#[test]
fn requests_are_signed_again_for_the_region_that_the_server_names() {
    const REGION: &str = "x-amz-bucket-region: right";
    let elsewhere = MockServer::start(|_| s3_error(403, "AccessDenied"));
    let location = format!("Location: http://{}/", elsewhere.address);
    let malformed = "<Code>AuthorizationHeaderMalformed</Code><Region>right</Region>";
    for redirect in [
        response(301, &[REGION], ""),
        response(307, &[REGION, location.as_str()], ""),
        response(400, &[], malformed),
        // After these two, the client has to ask for the region.
        s3_error(301, "PermanentRedirect"),
        s3_error(400, "IllegalLocationConstraintException"),
    ] {
        let server = MockServer::start(move |request| {
            if request.method == "HEAD" {
                response(403, &[REGION], "")
            } else if request.headers["authorization"].contains("/right/") {
                response(200, &[], "text")
            } else {
                redirect.clone()
            }
        });
        bucket_on(&server, true).put("a", b"text").unwrap();
        let bucket = bucket_on(&server, true);
        assert_eq!(download(&bucket, "a").unwrap(), b"text");
        // The region is remembered.
        let earlier_requests = server.requests().len();
        bucket.put("a", b"text").unwrap();
        assert_validly_signed(&server.requests()[earlier_requests], "right");
    }
    assert!(elsewhere.requests().is_empty());
}

#[test]
fn a_redirect_that_leads_nowhere_is_an_error() {
    for (header, request_count) in
        [("x-amz-bucket-region: right", 3), ("x-amz-bucket-region: not/valid", 2)]
    {
        let server = MockServer::start(move |_| response(301, &[header], ""));
        let error = download(&bucket_on(&server, true), "a").unwrap_err();
        assert!(error.message.contains("in another region"), "{error}");
        assert!(error.hint.unwrap().contains("region="));
        assert_eq!(server.requests().len(), request_count);
    }
}

#[test]
fn a_download_follows_a_redirect_that_names_no_region_without_its_signature() {
    let storage = MockServer::start(|_| response(200, &[], "text"));
    let location = format!("Location: http://{}/", storage.address);
    let server = MockServer::start(move |_| response(302, &[location.as_str()], ""));
    assert_eq!(download(&bucket_on(&server, true), "a").unwrap(), b"text");
    assert!(!storage.requests()[0].headers.contains_key("authorization"));
}

#[test]
fn a_first_push_needs_no_permission_to_list_the_bucket() {
    let mut objects = BTreeMap::<String, Vec<u8>>::new();
    let server = MockServer::start(move |request| {
        if request.method == "PUT" {
            objects.insert(request.path.clone(), request.body.clone());
            return response(200, &[], "");
        }
        match objects.get(&request.path) {
            Some(contents) => response(200, &[], contents),
            None => s3_error(403, "AccessDenied"),
        }
    });
    let store = TestStore::new();
    let paths = [store.add_source("source", "text")];
    let cache = cache_on(&server);
    let key = secret_key("sender");
    for expected in [1, 0] {
        let summary = push(&cache, &store, &paths, PushOptions::default(), &key, &*store.progress);
        assert_eq!(summary.unwrap().new_objects, expected);
    }
}

#[test]
fn credentials_that_cannot_read_overwrite_nothing() {
    let server = MockServer::start(|request| {
        if request.method == "GET" {
            s3_error(403, "AccessDenied")
        } else {
            s3_error(412, "PreconditionFailed")
        }
    });
    assert!(cache_on(&server).initialise().unwrap_err().hint.unwrap().contains("s3:GetObject"));
    let requests = server.requests();
    assert_eq!(requests.len(), 3);
    assert_eq!(requests[1].headers["if-none-match"], "*");
}

#[test]
fn wrong_credentials_are_not_taken_for_a_missing_file() {
    let server = MockServer::start(|_| s3_error(403, "SignatureDoesNotMatch"));
    let error = download(&bucket_on(&server, true), "a").unwrap_err();
    assert_eq!(error.message, "the server answers SignatureDoesNotMatch");
}

#[test]
fn without_credentials_a_request_is_unsigned_and_a_refusal_names_the_error_code() {
    let server = MockServer::start(|_| s3_error(403, "AccessDenied"));
    let result = bucket_on(&server, false).get("a", &CancellationToken::new());
    let Ok(GetResponse::Forbidden(error)) = result else { panic!("the request was not refused") };
    assert_eq!(error.message, "the server answers AccessDenied");
    assert!(error.hint.unwrap().contains("AWS_ACCESS_KEY_ID"));
    assert!(!server.requests()[0].headers.contains_key("authorization"));
}

#[test]
fn a_lasting_server_error_is_not_retried_and_names_the_error_code() {
    let server = MockServer::start(|_| s3_error(507, "Full"));
    let error = bucket_on(&server, true).put("a", b"").unwrap_err();
    assert_eq!(error.message, "the server answers Full");
    assert_eq!(server.requests().len(), 1);
}

#[test]
fn a_missing_object_is_no_error_but_a_missing_bucket_is() {
    let server = MockServer::start(|_| s3_error(404, "NoSuchKey"));
    let result = bucket_on(&server, true).get("a", &CancellationToken::new());
    assert!(matches!(result, Ok(GetResponse::Missing)));

    let server = MockServer::start(|_| s3_error(404, "NoSuchBucket"));
    let bucket = bucket_on(&server, true);
    for error in [download(&bucket, "a").unwrap_err(), bucket.put("a", b"").unwrap_err()] {
        assert_eq!(error.message, "the bucket 'bucket' does not exist (NoSuchBucket)");
    }
}

#[test]
fn a_compressed_narinfo_and_its_absolute_url_are_read_without_passing_on_the_signature() {
    let storage = MockServer::start(|_| response(200, &[], "archive"));
    let store = TestStore::new();
    let object = store.add_source("source", "text");
    let claim = store_core::ClaimedInfo::of(store.info(&object).unwrap()).unwrap();
    let url = format!("http://{}/a.nar", storage.address);
    let text = crate::narinfo::NarInfo::new(claim, url, "none").to_text();
    let compressed = zstd::encode_all(text.as_bytes(), 1).unwrap();
    let server =
        MockServer::start(move |_| response(200, &["Content-Encoding: zstd"], &compressed));

    let cache = cache_on(&server);
    let narinfo = cache.narinfo(&object, &CancellationToken::new()).unwrap().unwrap();
    assert!(cache.get_nar(&narinfo.url, &CancellationToken::new()).unwrap().is_some());
    assert!(!storage.requests()[0].headers.contains_key("authorization"));
}

#[test]
fn an_unknown_parameter_is_refused() {
    let parse = |query| S3Transport::new(&format!("s3://bucket?{query}").parse().unwrap());
    assert!(parse("priority=10&region=a&narinfo-compression=br").is_ok());
    assert!(parse("regoin=a").is_err() && parse("scheme=ftp").is_err());
}

#[test]
fn a_failure_to_resume_is_explained_in_one_line_without_the_error_document() {
    let expired = "<Code>ExpiredToken</Code><Token-0>secret</Token-0>";
    for (resumed, expected) in [
        (response(400, &[], expired), "the server answers ExpiredToken"),
        // At the start of a download, this error would have a hint.
        (s3_error(404, "NoSuchBucket"), "the bucket 'bucket' does not exist (NoSuchBucket)"),
        (
            response(200, &[], "text"),
            "the download stalled or broke off, and cannot be resumed, because the server ignores `Range`",
        ),
    ] {
        let server = MockServer::start(move |request| {
            if request.headers.contains_key("range") {
                return resumed.clone();
            }
            let mut bytes = response(200, &[], "text");
            bytes.pop();
            bytes
        });
        let result = bucket_on(&server, true).get("a", &CancellationToken::new());
        let Ok(GetResponse::Found { body, .. }) = result else { panic!("the file was not found") };
        assert_eq!(io::read_to_string(body).unwrap_err().to_string(), expected);
    }
}

#[test]
fn only_a_server_without_conditional_writes_gets_an_unconditional_one() {
    for (status, code, is_written) in [(501, "NotImplemented", true), (507, "Full", false)] {
        let server = MockServer::start(move |request| {
            let is_conditional = request.headers.contains_key("if-none-match");
            if is_conditional { s3_error(status, code) } else { response(200, &[], "") }
        });
        assert_eq!(bucket_on(&server, true).create_unless_it_exists("a", b"").is_ok(), is_written);
    }
}

#[test]
fn the_keys_of_a_credential_process_sign_requests() {
    let server = MockServer::start(|_| response(200, &[], ""));
    let command =
        format!(r#"echo '{{"Version": 1, "AccessKeyId": "ID", "SecretAccessKey": "{SECRET}"}}'"#);
    bucket_as(&server, Some(Identity::Process(command))).put("a", b"").unwrap();
    assert_validly_signed(&server.requests()[0], "test");
}

#[test]
fn an_unsupported_default_profile_reads_a_public_bucket_and_explains_a_refusal() {
    let server = MockServer::start(|request| {
        if request.method == "GET" {
            response(200, &[], "text")
        } else {
            s3_error(403, "AccessDenied")
        }
    });
    let bucket = bucket_as(&server, Some(Identity::Unsupported(Error::input("it needs a login"))));
    assert_eq!(download(&bucket, "a").unwrap(), b"text");
    assert!(bucket.put("a", b"").unwrap_err().message.ends_with("it needs a login"));
}
