//! Tests of `store serve` with real clients: Nix, ccache, sccache and `store` itself.

use super::metric;
use crate::sharing::{build_from, consumer, producer, store_path_of};
use crate::support::{Daemon, Project, Run, assert_store_verifies, free_port, third_party_program};

/// Returns the server's count of cache hits for `protocol`.
fn hits(url: &str, protocol: &str) -> u64 {
    metric(url, &format!(r#"store_requests_total{{protocol="{protocol}",outcome="hit"}}"#))
}

#[test]
fn nix_substitutes_from_the_server_and_copies_to_the_server() {
    let uploader = producer();
    let (_server, url) = uploader.serve(&[]);
    let program = store_path_of(&uploader.path("result"));
    let key = uploader.key();
    let nix = Project::empty();
    let realise = |url: &str, key: &str| {
        store_core::files::remove(&nix.nix_root()).unwrap();
        Run::of(nix.nix("nix-store").args([
            "--realise",
            &program,
            "--substituters",
            url,
            "--trusted-public-keys",
            key,
        ]))
    };
    assert_ne!(realise(&url, "").status, Some(0));
    realise(&url, &key).succeeds();
    // The server also serves the realisations of what its own store has built.
    assert_eq!(build_from(&consumer(&uploader), &url, &key).succeeds().fetched(), ["program"]);

    for compression in ["xz", "zstd"] {
        let cache = Project::empty();
        let (_server, url) = cache.serve(&[]);
        let copy = |url: String| {
            Run::of(nix.nix("nix").args([
                "copy",
                &program,
                "--to",
                &format!("{url}?compression={compression}"),
            ]))
        };
        copy(url.clone()).fails(1, &["401"]);
        // `serve` accepts the token `w` for writing, as the password of any user name.
        let url = url.replace("//", "//any:w@");
        copy(url.clone()).succeeds();
        let stored = cache.store_directory.join(program.strip_prefix("/nix/").unwrap());
        assert_eq!(std::fs::read_to_string(stored).unwrap(), uploader.read("result"));
        assert_store_verifies(&cache.store_directory);
        // Start from an empty Nix store. Nix has cached its own names for the NARs, and that they
        // had no signature.
        store_core::files::remove(&nix.nix_root()).unwrap();
        Run::of(nix.nix("nix").args(["copy", &program, "--from", &url, "--no-check-sigs"]))
            .succeeds();
    }
}

#[test]
fn the_server_keeps_pushed_signatures_and_can_require_trusted_ones() {
    let uploader = producer();
    let cache = Project::empty();
    cache.write("tokens", "write w\nread r\nread a/b=\n");
    let (_server, url) = cache.serve(&[
        "--token-file",
        "tokens",
        "--require-sigs",
        "--trusted-key",
        &uploader.key(),
        "--compression",
        "none",
    ]);
    let url_with_token = |token: &str| url.replace("//", &format!("//{token}@"));
    let push = |url: &str, flags: &[&str]| {
        uploader.store(&[&["push", url, "result", "--closure-only"], flags].concat())
    };
    push(&url, &[]).fails(3, &["401", ".netrc"]);
    push(&url_with_token(":a%2Fb="), &[]).fails(3, &["403", "a token that may write"]);
    // An unescaped `/` makes the URL invalid. The error must not show the token.
    assert!(!push(&url_with_token(":hidden/b="), &[]).fails(2, &[]).stderr.contains("hidden"));
    uploader.store(&["key", "--secret-key", "other"]).succeeds();
    // The server refuses the object called `plain`, because an untrusted key has signed it.
    push(&url_with_token("w"), &["--secret-key", "other"]).fails(3, &["plain", "403"]);
    uploader.write("../.netrc", "machine 127.0.0.1 login ci password w");
    push(&url, &[]).succeeds();
    for key in [uploader.key(), cache.key()] {
        assert_eq!(
            build_from(&consumer(&uploader), &url_with_token("r"), &key).succeeds().fetched(),
            ["program"]
        );
    }
}

/// The command line that the compiler caches wrap.
const COMPILE: [&str; 5] = ["gcc", "-c", "a.c", "-o", "a.o"];

/// Compiles a file twice through a compiler cache, and checks that only the second time is a hit on the
/// server at `url`. `compile` returns the cache's statistics, which contain `hit_text` after a hit.
fn assert_second_compile_hits(
    project: &Project,
    url: &str,
    compile: impl Fn() -> String,
    hit_text: &str,
) {
    project.write("a.c", "int answer(void) { return 42; }");
    assert!(!compile().contains(hit_text));
    let checksum = project.shell("cksum a.o; rm a.o");
    let hits_before = hits(url, "kv");
    let statistics = compile();
    assert!(statistics.contains(hit_text) && hits(url, "kv") > hits_before, "{statistics}");
    assert_eq!(project.shell("cksum a.o"), checksum);
}

#[test]
fn ccache_gets_a_hit_from_the_server() {
    let project = Project::empty();
    let (_server, url) = project.serve(&[]);
    let ccache = |args: &[&str]| {
        let mut command = project.program("ccache");
        command
            .env("CCACHE_REMOTE_STORAGE", format!("{}/kv/ccache", url.replace("//", "//any:w@")))
            .env("CCACHE_REMOTE_ONLY", "1");
        Run::of(command.args(args)).succeeds().stdout
    };
    assert_second_compile_hits(
        &project,
        &url,
        || ccache(&COMPILE) + &ccache(&["--print-stats"]),
        "remote_storage_hit\t1",
    );
}

#[test]
#[ignore = "it needs sccache from conda-forge; run it with scripts/test --all"]
fn sccache_gets_a_hit_from_the_server() {
    let project = Project::empty();
    let (_server, url) = project.serve(&[]);
    let sccache = || {
        let port = free_port();
        let command = || {
            let mut command = project.program(third_party_program("conda/bin/sccache"));
            command
                .env("SCCACHE_WEBDAV_ENDPOINT", format!("{url}/kv"))
                .env("SCCACHE_WEBDAV_TOKEN", "w");
            command.env("SCCACHE_SERVER_PORT", port.to_string()).env("SCCACHE_NO_DAEMON", "1");
            command
        };
        let _daemon =
            Daemon::start(command().env("SCCACHE_START_SERVER", "1"), project.path("log"))
                .listening(port);
        Run::of(command().args(COMPILE)).succeeds();
        let mut statistics = String::new();
        crate::support::eventually("the object has been written or found", || {
            statistics =
                Run::of(command().args(["--show-stats", "--stats-format=json"])).succeeds().stdout;
            !statistics.contains(r#""cache_writes":0"#)
                || statistics.contains(r#""cache_hits":{"counts":{"C"#)
        });
        statistics
    };
    assert_second_compile_hits(&project, &url, sccache, r#""cache_hits":{"counts":{"C"#);
}
