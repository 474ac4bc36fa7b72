//! Tests of substitution from binary caches that are unreachable, slow, truncated or forged.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use super::{build_from, consumer, directory_url, producer};
use crate::support::{Project, Server, assert_store_verifies};

/// Gets the name and the contents of a file in the cache, and returns what the server sends
/// instead. `None` gives a 404.
type Corruption = fn(&str, Vec<u8>) -> Option<Vec<u8>>;

/// Replaces `from` with `to` in a text file's bytes.
fn replaced(bytes: &[u8], from: &str, to: &str) -> Vec<u8> {
    String::from_utf8_lossy(bytes).replace(from, to).into()
}

/// Decompresses a NAR, and flips one bit in the contents of its first file.
fn forged(bytes: &[u8]) -> Vec<u8> {
    let mut archive = zstd::decode_all(bytes).unwrap();
    let offset = archive.windows(8).position(|window| window == b"contents").unwrap() + 16;
    archive[offset] ^= 1;
    archive
}

#[test]
fn a_faulty_cache_causes_one_warning_and_the_next_cache_is_tried() {
    let first = producer();
    let good = directory_url(&first, "cache").replace(' ', "%20");
    let key = first.key();
    first.store(&["push", &good, "result", "--closure-only"]).succeeds();
    // Each corruption is paired with a part of the warning that it must cause.
    let corruptions: [(&str, Corruption); 10] = [
        ("cut off", |name, bytes| {
            Some(bytes[..bytes.len() - if name.starts_with("nar/") { 9 } else { 0 }].into())
        }),
        ("does not have the hash", |name, bytes| {
            Some(if name.starts_with("nar/") { forged(&bytes) } else { bytes })
        }),
        ("is missing", |name, bytes| if name.starts_with("nar/") { None } else { Some(bytes) }),
        ("longer than", |name, bytes| {
            Some(if name.starts_with("nar/") {
                [bytes, zstd::encode_all(&[0; 1 << 20][..], 1).unwrap()].concat()
            } else {
                bytes
            })
        }),
        ("is damaged", |name, bytes| {
            Some(if name.ends_with("narinfo") { bytes[..60].into() } else { bytes })
        }),
        ("leads out", |name, bytes| {
            Some(if name.ends_with("narinfo") {
                replaced(&bytes, "URL: ", "URL: ../")
            } else {
                bytes
            })
        }),
        ("no valid signature", |name, bytes| {
            Some(if name.ends_with("json") {
                replaced(&bytes, "-program\"}", "-other\"}")
            } else {
                bytes
            })
        }),
        ("is damaged", |name, bytes| {
            Some(if name.ends_with("json") { b"<html>".into() } else { bytes })
        }),
        ("is for /gnu/store", |name, bytes| {
            Some(if name == "nix-cache-info" { b"StoreDir: /gnu/store\n".into() } else { bytes })
        }),
        ("nothing has been pushed", |_, _| None),
    ];
    let servers = corruptions.map(|(expected_warning, corrupt)| {
        let directory = first.home().join("cache");
        (
            expected_warning,
            Server::new(move |name| corrupt(name, fs::read(directory.join(name)).ok()?)).url,
        )
    });
    let failing = Server::custom(None, |_| ("500 Oops".into(), Vec::new())).url;
    let others = [
        ("answers 500", failing),
        ("refused", "http://user:hidden@127.0.0.1:1".into()),
        ("in time", stalling_server(b"", b"")),
        ("sent only", stalling_server(b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n", b"x")),
    ];
    thread::scope(|scope| {
        for (expected_warning, bad) in servers.iter().chain(&others) {
            let first = &first;
            let good = &good;
            let key = &key;
            scope.spawn(move || {
                let second = consumer(first);
                let run = build_from(&second, &format!("{bad},{good}"), key)
                    .fails(0, &[expected_warning]);
                assert_eq!(run.stderr.matches("warning").count(), 1, "{}", run.stderr);
                assert!(
                    second.read("result") == first.read("result") && !run.stderr.contains("hidden")
                );
                assert_store_verifies(&second.store_directory);
            });
        }
    });

    // With no other cache to try, `store` builds locally.
    let second = Project::with_own_base().online();
    let run =
        build_from(second.write("default.nix", first.read("default.nix")), &servers[1].1, &key)
            .succeeds();
    assert!(run.work().contains(&"building program") && run.stderr.matches("warning").count() == 1);
}

#[test]
fn contents_that_do_not_match_their_content_address_are_rejected() {
    let project = Project::empty();
    let url = directory_url(&project, "cache");
    let [(honest_path, honest_narinfo), (_, other_narinfo)] = ["honest", "forged"].map(|text| {
        let real = project.write("file", text).store(&["add", "file"]).succeeds().path();
        project.store(&["push", &url, real.to_str().unwrap()]).succeeds();
        (
            super::store_path_of(&real),
            project.home().join(format!("cache/{}.narinfo", &super::store_path_of(&real)[11..43])),
        )
    });
    let [own, foreign] =
        [&honest_narinfo, &other_narinfo].map(|file| fs::read_to_string(file).unwrap());
    // Forge a narinfo with the path and content address of one object, and the NAR of the other.
    let is_name = |line: &&str| line.starts_with("StorePath") || line.starts_with("CA");
    let lines = own
        .split_inclusive('\n')
        .filter(is_name)
        .chain(foreign.split_inclusive('\n').filter(|line| !is_name(line)));
    fs::write(&honest_narinfo, String::from_iter(lines)).unwrap();
    let run = Project::empty().store(&["fetch", "--substituter", &url, &honest_path]);
    run.fails(1, &["do not have its content address"]);
}

/// Starts a server that sends `start` to its first client, and then `drip` twice a second for two
/// minutes. Returns its URL.
fn stalling_server(start: &'static [u8], drip: &'static [u8]) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || -> std::io::Result<()> {
        let mut client = listener.accept()?.0;
        // A client drops the connection if a response arrives before it has sent its request.
        client.peek(&mut [0])?;
        client.write_all(start)?;
        for _ in 0..240 {
            client.write_all(drip)?;
            thread::sleep(Duration::from_millis(500));
        }
        Ok(())
    });
    url
}
