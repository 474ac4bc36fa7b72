//! Tests of `store serve`, the cache server, through hand-written HTTP requests. The submodules
//! test it with real clients.
//!
//! The server offers Nix's binary cache protocol at the top level, Bazel's HTTP cache under `/bazel`, and
//! plain keys and values under `/kv`.

mod bazel;
mod clients;

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use rustix::process::Signal;
use store_core::{HashAlgorithm, hash_bytes};

use crate::sharing::store_path_of;
use crate::support::{Project, assert_store_verifies, eventually};

/// Opens a TCP connection to the server at `url`.
fn connect(url: &str) -> TcpStream {
    TcpStream::connect(&url["http://".len()..]).unwrap()
}

/// Like [`send`], with the token that may write to a server from [`Project::serve`].
fn send_as_writer(url: &str, line: &str, body: &[u8]) -> (u16, Vec<u8>) {
    send(url, &format!("{line}\nAuthorization: Bearer w"), body)
}

/// Sends one request, and returns the response's status and body. `line` holds the method and the
/// path, and may hold headers on further lines.
fn send(url: &str, line: &str, body: &[u8]) -> (u16, Vec<u8>) {
    let mut lines = line.lines();
    let request_line = lines.next().unwrap();
    let headers = String::from_iter(lines.flat_map(|header| [header, "\r\n"]));
    let head = format!(
        "{request_line} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n{headers}Content-Length: {}\r\n\r\n",
        body.len()
    );
    let request = [head.as_bytes(), body].concat();
    let mut socket = connect(url);
    socket.write_all(&request).unwrap();
    let mut response = Vec::new();
    socket.read_to_end(&mut response).unwrap();
    let head_end = response.windows(4).position(|window| window == b"\r\n\r\n").unwrap();
    (str::from_utf8(&response[9..12]).unwrap().parse().unwrap(), response.split_off(head_end + 4))
}

/// Returns the value of the metric `name` from `/metrics`.
fn metric(url: &str, name: &str) -> u64 {
    let text = String::from_utf8(send_as_writer(url, "GET /metrics", b"").1).unwrap();
    text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).expect(name)
}

/// Returns `size` incompressible bytes that depend only on `seed`.
fn random_bytes(seed: usize, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

#[test]
fn uploads_are_validated_deduplicated_and_survive_a_restart() {
    let project = Project::empty();
    let (mut server, url) = project.serve(&["--max-upload", "2M"]);
    let value = random_bytes(0, 1 << 20);
    let sha256 =
        hash_bytes(HashAlgorithm::Sha256, &value).to_nix_base16_string().replace("sha256:", "");
    let names = [
        "kv/a/b".into(),
        format!("bazel/cas/{sha256}"),
        format!("bazel/x/cas/{}", blake3::hash(&value)),
        format!("bazel/ac/{}", "0".repeat(64)),
    ];
    for name in &names {
        assert_eq!(
            [
                send_as_writer(&url, &format!("GET /{name}"), b"").0,
                send_as_writer(&url, &format!("PUT /{name}"), &value).0
            ],
            [404, 200]
        );
    }
    assert_eq!(project.shell("ls ../root/blobs | wc -l"), "1\n");
    // Each case has a request, the size of its body in bytes, and the expected status.
    let refusals = [
        (format!("PUT /bazel/cas/{}", "1".repeat(64)), 9, 400),
        (format!("PUT /nar/{}.nar", "1".repeat(52)), 9, 400),
        (format!("PUT /{}.narinfo", "1".repeat(32)), 9, 400),
        ("PUT /kv/large".into(), 3 << 20, 413),
        ("PUT /kv/a\nOrigin: http://127.0.0.1".into(), 9, 403),
        ("POST /kv/a".into(), 9, 405),
        (format!("GET /kv/{}", "x".repeat(2000)), 0, 400),
        ("GET /kv/../../key-id".into(), 0, 404),
        ("GET /key-id".into(), 0, 404),
    ];
    for (line, size, status) in refusals {
        assert_eq!(send_as_writer(&url, &line, &random_bytes(1, size)).0, status, "{line}");
    }
    // An upload that is cut off replaces nothing.
    let mut socket = connect(&url);
    let half = "PUT /kv/a/b HTTP/1.1\r\nAuthorization: Bearer w\r\nContent-Length: 10\r\n\r\nhalf";
    socket.write_all(half.as_bytes()).unwrap();
    socket.shutdown(Shutdown::Write).and_then(|()| socket.read_to_end(&mut Vec::new())).unwrap();
    for text in ["first", "", "third"] {
        send_as_writer(&url, "PUT /kv/c", text.as_bytes());
        assert_eq!(send_as_writer(&url, "GET /kv/c", b""), (200, text.into()));
    }
    assert_eq!(
        [send_as_writer(&url, "DELETE /kv/c", b"").0, send_as_writer(&url, "HEAD /kv/c", b"").0],
        [200, 404]
    );
    assert_eq!(metric(&url, r#"store_requests_total{protocol="bazel",outcome="write"}"#), 3);

    server.signal(Signal::TERM);
    assert_eq!(server.status(), Some(0));
    let (_server, url) = project.serve(&[]);
    assert!(
        names
            .iter()
            .all(|name| send_as_writer(&url, &format!("GET /{name}"), b"") == (200, value.clone()))
    );
    assert_store_verifies(&project.store_directory);
}

#[test]
fn the_default_server_generates_a_token_and_serves_a_separate_store() {
    let owner = Project::empty();
    let client = Project::empty();
    let added =
        |project: &Project, name| project.write(name, name).store(&["add", name]).succeeds().path();
    let private = added(&owner, "private");
    let pushed = added(&client, "pushed");
    let push = |url: &str| client.store(&["push", url, pushed.to_str().unwrap()]);
    let narinfo =
        |object| format!("GET /{}.narinfo", &store_path_of(object)["/nix/store/".len()..][..32]);

    let (server, url) = owner.serve_with_only(&[]);
    let token = owner.read("../.local/state/store/serve-token").trim().to_owned();
    assert_eq!(owner.shell("stat -c %a ~/.local/state/store/serve-token"), "600\n");
    assert!(server.output().contains("serve-token") && !server.output().contains(&token));
    push(&url).fails(3, &["401"]);
    assert_eq!(send(&url, "PUT /kv/a", b"").0, 401);
    push(&url.replace("//", &format!("//:{token}@"))).succeeds();
    let statuses = |url: &str| {
        let with_token = |line| format!("{line}\nAuthorization: Bearer {token}");
        [&private, &pushed].map(|object| send(url, &with_token(narinfo(object)), b"").0)
    };
    assert_eq!(statuses(&url), [404, 200]);
    assert_eq!(owner.shell("ls ~/.local/share/store-server/store | cut -d- -f2"), "pushed\n");
    // The server signs with its own key, and not with the key that the user's store trusts.
    assert!(!server.output().contains(&owner.key()));
    drop(server);

    // `--root` serves the store that it names, and the same token is still needed.
    let (_server, url) =
        owner.serve_with_only(&["--root", owner.store_directory.to_str().unwrap()]);
    push(&url).fails(3, &["401"]);
    assert_eq!(statuses(&url), [200, 404]);
}

#[test]
fn tokens_grant_read_or_write_access() {
    let project = Project::empty();
    let wrong = project.write("tokens", "read a\nadmin hidden\n").store(&[
        "serve",
        "--token-file",
        "tokens",
    ]);
    assert!(!wrong.fails(2, &["tokens:2"]).stderr.contains("hidden"));
    project.write("tokens", "\u{feff}# CI\r\nwrite w\r\n\r\nread r # laptops\r\n");
    for (flags, anonymous) in [(&[][..], 401), (&["--public-reads"], 200)] {
        let (_server, url) = project.serve(&[&["--token-file", "tokens"], flags].concat());
        // Each case has a token, and the statuses of a write and of a read. The last token is
        // "any:r" in Base64.
        let cases = [
            ("Bearer w", 200, 200),
            ("Bearer r", 403, 200),
            ("Bearer x", 401, anonymous),
            ("Basic YW55OnI=", 403, 200),
        ];
        for (token, writing, reading) in cases {
            let status = |line| send(&url, &format!("{line}\nAuthorization: {token}"), b"").0;
            assert_eq!(
                ["PUT /kv/a", "GET /kv/a", "GET /metrics"].map(status),
                [writing, reading, reading],
                "{token}"
            );
        }
        assert_eq!(
            ["GET /nix-cache-info", "DELETE /kv/a", "GET /health"]
                .map(|line| send(&url, line, b"").0),
            [anonymous, 401, 200]
        );
    }
}

#[test]
fn concurrent_clients_get_complete_values_while_old_values_are_evicted() {
    let project = Project::empty();
    let (_server, url) = &project.serve(&["--max-size", "6M"]);
    const CLIENTS: usize = 16;
    const WRITES_PER_CLIENT: usize = 10;
    const KEYS: usize = 40;
    // A value starts with its seed, so that a reader can tell what the rest must be.
    let value_for = |seed: usize| {
        let size = [100, 20_000, 400_000][seed % 3];
        [&seed.to_le_bytes()[..], &random_bytes(seed, size)].concat()
    };
    let hits = AtomicUsize::new(0);
    let run_client = |client: usize| {
        for seed in client * WRITES_PER_CLIENT..(client + 1) * WRITES_PER_CLIENT {
            let put = format!("PUT /kv/{}", seed % KEYS);
            assert_eq!(send_as_writer(url, &put, &value_for(seed)).0, 200);
            // Read the key that has just been written, and a key that other clients write.
            for key in [seed % KEYS, seed * 7 % KEYS] {
                let (status, value) = send_as_writer(url, &format!("GET /kv/{key}"), b"");
                if status != 404 {
                    assert_eq!(status, 200);
                    let writer_seed = usize::from_le_bytes(value[..8].try_into().unwrap());
                    assert!(writer_seed % KEYS == key && value == value_for(writer_seed));
                    hits.fetch_add(1, Ordering::Relaxed);
                }
            }
        }
    };
    thread::scope(|scope| {
        for client in 0..CLIENTS {
            scope.spawn(move || run_client(client));
        }
    });
    // The limit leaves room for most of the keys, so at least a quarter of the reads must be hits.
    let reads = 2 * CLIENTS * WRITES_PER_CLIENT;
    let hits = hits.load(Ordering::Relaxed);
    assert!(hits >= reads / 4, "only {hits} of {reads} reads found a value");
    let used: u64 = project.shell("du -sB1 ../root | cut -f1").trim().parse().unwrap();
    assert!(metric(url, "store_evicted_objects_total") > 0 && used < 7 << 20, "{used}");
    // NARs whose `.narinfo` never arrives do not take up space that new values need.
    for archive in (0..3).map(|seed| random_bytes(seed, 3 << 20)) {
        let hash = store_core::nixbase32::encode(
            hash_bytes(HashAlgorithm::Sha256, &archive).digest_as_bytes(),
        );
        assert_eq!(send_as_writer(url, &format!("PUT /nar/{hash}.nar"), &archive).0, 200);
    }
    assert_eq!(send_as_writer(url, "PUT /kv/last", &random_bytes(0, 5 << 20)).0, 200);
    assert_eq!(send_as_writer(url, "GET /kv/last", b"").1.len(), 5 << 20);
    assert_store_verifies(&project.store_directory);
}

#[test]
fn a_client_that_stops_sending_or_reading_is_disconnected() {
    let project = Project::empty();
    // This value does not fit into a socket's buffers. It is uploaded under the default timeout,
    // because a busy host could stall the upload for a second.
    let (mut server, url) = project.serve(&[]);
    assert_eq!(send_as_writer(&url, "PUT /kv/large", &random_bytes(0, 32 << 20)).0, 200);
    server.signal(Signal::TERM);
    assert_eq!(server.status(), Some(0));

    let (_server, url) = project.serve(&["--idle-timeout", "1"]);
    // The clients stall before a request, in its head, in its body, and before reading the response.
    let starts = [
        "",
        "GET /kv",
        "PUT /kv/a HTTP/1.1\r\nAuthorization: Bearer w\r\nContent-Length: 9\r\n\r\nx",
        "GET /kv/large HTTP/1.1\r\n\r\n",
    ];
    let _sockets = starts.map(|start| {
        let mut socket = connect(&url);
        socket.write_all(start.as_bytes()).map(|()| socket).unwrap()
    });
    eventually("only the request for the metric is connected", || {
        metric(&url, "store_connections") == 1
    });
    assert_eq!(send_as_writer(&url, "GET /kv/a", b"").0, 404);
}
