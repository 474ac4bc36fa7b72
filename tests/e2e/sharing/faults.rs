//! Caches that are dead, slow, cut short or lying.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use super::{build_from, folder_url, newcomer, producer};
use crate::support::{Project, Server, assert_sound};

type Change = fn(&str, Vec<u8>) -> Option<Vec<u8>>;

fn replaced(bytes: &[u8], from: &str, to: &str) -> Vec<u8> {
    String::from_utf8_lossy(bytes).replace(from, to).into()
}

/// The same archive, but for one byte of a file.
fn forged(bytes: &[u8]) -> Vec<u8> {
    let mut archive = zstd::decode_all(bytes).unwrap();
    let at = archive.windows(8).position(|it| it == b"contents").unwrap() + 16;
    archive[at] ^= 1;
    archive
}

#[test]
fn a_bad_cache_costs_one_warning_and_the_next_is_asked() {
    let first = producer();
    let (good, key) = (folder_url(&first, "cache").replace(' ', "%20"), first.key());
    first.store(&["push", &good, "result", "--closure-only"]).succeeds();
    let changes: [(&str, Change); 10] = [
        ("cut off", |name, it| {
            Some(it[..it.len() - if name.starts_with("nar/") { 9 } else { 0 }].into())
        }),
        ("does not have the hash", |name, it| {
            Some(if name.starts_with("nar/") { forged(&it) } else { it })
        }),
        ("is missing", |name, it| (!name.starts_with("nar/")).then_some(it)),
        ("longer than", |name, it| {
            Some(if name.starts_with("nar/") {
                [it, zstd::encode_all(&[0; 1 << 20][..], 1).unwrap()].concat()
            } else {
                it
            })
        }),
        ("is damaged", |name, it| {
            Some(if name.ends_with("narinfo") { it[..60].into() } else { it })
        }),
        ("leads out", |name, it| {
            Some(if name.ends_with("narinfo") { replaced(&it, "URL: ", "URL: ../") } else { it })
        }),
        ("no valid signature", |name, it| {
            Some(if name.ends_with("json") {
                replaced(&it, "-program\"}", "-other\"}")
            } else {
                it
            })
        }),
        ("is damaged", |name, it| Some(if name.ends_with("json") { b"<html>".into() } else { it })),
        ("is for /gnu/store", |name, it| {
            Some(if name == "nix-cache-info" { b"StoreDir: /gnu/store\n".into() } else { it })
        }),
        ("nothing has been pushed", |_, _| None),
    ];
    let servers = changes.map(|(said, change)| {
        let folder = first.home().join("cache");
        (said, Server::new(move |name| change(name, fs::read(folder.join(name)).ok()?)).url)
    });
    let failing = Server::custom(None, |_| ("500 Oops".into(), Vec::new())).url;
    let others = [
        ("answers 500", failing),
        ("refused", "http://user:hidden@127.0.0.1:1".into()),
        ("in time", stalling(b"", b"")),
        ("sent only", stalling(b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n", b"x")),
    ];
    thread::scope(|scope| {
        for (said, bad) in servers.iter().chain(&others) {
            let (first, good, key) = (&first, &good, &key);
            scope.spawn(move || {
                let second = newcomer(first);
                let run = build_from(&second, &format!("{bad},{good}"), key).fails(0, &[said]);
                assert_eq!(run.stderr.matches("warning").count(), 1, "{}", run.stderr);
                assert!(
                    second.read("result") == first.read("result") && !run.stderr.contains("hidden")
                );
                assert_sound(&second.root);
            });
        }
    });

    // With no other cache, the work is done here.
    let second = Project::with_own_base().online();
    let run =
        build_from(second.write("default.nix", first.read("default.nix")), &servers[1].1, &key)
            .succeeds();
    assert!(run.work().contains(&"building program") && run.stderr.matches("warning").count() == 1);
}

#[test]
fn a_content_address_vouches_only_for_its_own_contents() {
    let project = Project::empty();
    let url = folder_url(&project, "cache");
    let [honest, other] = ["honest", "forged"].map(|text| {
        let real = project.write("file", text).store(&["add", "file"]).succeeds().path();
        project.store(&["push", &url, real.to_str().unwrap()]).succeeds();
        (
            super::logical(&real),
            project.home().join(format!("cache/{}.narinfo", &super::logical(&real)[11..43])),
        )
    });
    let [own, foreign] = [&honest.1, &other.1].map(|file| fs::read_to_string(file).unwrap());
    let is_name = |line: &&str| line.starts_with("StorePath") || line.starts_with("CA");
    let lines = own
        .split_inclusive('\n')
        .filter(is_name)
        .chain(foreign.split_inclusive('\n').filter(|it| !is_name(it)));
    fs::write(&honest.1, String::from_iter(lines)).unwrap();
    let run = Project::empty().store(&["fetch", "--substituter", &url, &honest.0]);
    run.fails(1, &["do not have its content address"]);
}

/// A server that sends `start`, and then `drip` twice a second.
fn stalling(start: &'static [u8], drip: &'static [u8]) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        let mut client = listener.accept()?.0;
        client.write_all(start)?;
        (0..240).try_for_each(|_| {
            client.write_all(drip).map(|()| thread::sleep(Duration::from_millis(500)))
        })
    });
    url
}
