//! Tests downloads during evaluation and builds: `fetchurl`, `fetchTarball`, `<nix/fetchurl.nix>`,
//! archive unpacking, HTTPS and `.netrc`. Also tests import from derivation and structured
//! attributes.

use std::fs;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use store_core::{HashAlgorithm, HashedFiles, hash_bytes};
use tar::EntryType;

use crate::differential::{all_fail, all_succeed};
use crate::support::{DEAD_MIRROR, Project, Run, Server, assert_store_verifies, nonce};

/// A well-formed hash that matches no download.
const WRONG_HASH: &str = "sha256-AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";

/// An entry of a tar archive: its type, its name, and its contents or link target.
type TarEntry<'a> = (EntryType, &'a str, &'a str);

/// Builds a tar archive. Names are written without validation, so that tests can use invalid ones.
/// An entry is executable by its owner only if its name ends in `run`.
fn tar(entries: &[TarEntry]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for &(kind, name, text) in entries {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        let is_link = matches!(kind, EntryType::Link | EntryType::Symlink);
        if is_link {
            header.set_link_name(text).unwrap();
        }
        let contents = if is_link { "" } else { text };
        header.set_entry_type(kind);
        header.set_mode(if name.ends_with("run") { 0o744 } else { 0o655 });
        header.set_size(contents.len() as u64);
        header.set_cksum();
        archive.append(&header, contents.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

/// Returns a tar archive with entries of several types. It has two entries for `default.nix`, and
/// the later one evaluates to 42.
fn library_archive() -> Vec<u8> {
    tar(&[
        (EntryType::XGlobalHeader, "pax_global_header", "13 comment=a\n"),
        (EntryType::Regular, "./lib-1/default.nix", "0"),
        (EntryType::Regular, "lib-1/bin/run", "#!/bin/sh\n"),
        (EntryType::Directory, "lib-1/empty é/", ""),
        (EntryType::Link, "lib-1/again", "lib-1/bin/run"),
        (EntryType::Symlink, "lib-1/link", "/no/where"),
        (EntryType::Regular, "lib-1/default.nix", "42"),
    ])
}

/// Runs `store eval` with `flags` on the expression `text`.
fn eval(project: &Project, flags: &[&str], text: &str) -> Run {
    Run::of(project.command(&["eval"]).args(flags).args(["-E", text]))
}

/// Starts a server that answers every request with [`library_archive`]. Also returns a function
/// that gives the number of requests so far.
fn counting_server() -> (Server, impl Fn() -> usize) {
    let count = Arc::new(AtomicUsize::new(0));
    let counter = count.clone();
    let server = Server::new(move |_| {
        counter.fetch_add(1, Ordering::SeqCst);
        Some(library_archive())
    });
    (server, move || count.load(Ordering::SeqCst))
}

#[test]
fn fetched_files_and_archives_get_the_same_paths_as_in_nix() {
    let project = Project::empty();
    let plain = library_archive();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    let mut bzip2 = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    gzip.write_all(&plain).unwrap();
    bzip2.write_all(&plain).unwrap();
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    let options = zip::write::SimpleFileOptions::default();
    zip.start_file("top/run", options.unix_permissions(0o755)).unwrap();
    zip.write_all(b"text").unwrap();
    zip.add_symlink("top/link", "run", options).unwrap();
    zip.add_directory("top/empty", options).unwrap();
    let archives = [
        ("a.tar.gz", gzip.finish().unwrap()),
        ("a.tar.bz2", bzip2.finish().unwrap()),
        ("a.tar.xz", liblzma::encode_all(&plain[..], 1).unwrap()),
        ("no-suffix", zstd::encode_all(&plain[..], 1).unwrap()),
        ("a.tar", plain),
        ("a.zip", zip.finish().unwrap().into_inner()),
        ("one.tar", tar(&[(EntryType::Regular, "only", "")])),
        ("two.tar", tar(&[(EntryType::Regular, "a/x", ""), (EntryType::Regular, "/b/x", "")])),
    ];
    let server = Server::for_directory(&project.directory);
    let local = project.directory.to_str().unwrap().replace(' ', "%20").replace('é', "%C3%A9");
    let mut cases = vec![format!(r#"import (fetchTarball "{}/a.tar")"#, server.url)];
    for (name, bytes) in archives {
        project.write(name, bytes);
        for url in [format!("{}/{name}", server.url), format!("file://{local}/{name}")] {
            cases.push(format!(
                r#"let url = "{url}"; in [ (fetchurl url) (fetchTarball url)
                (fetchurl {{ inherit url; name = "n"; sha256 = hashFile "sha256" ./{name}; }})
                (getContext (fetchTarball {{ inherit url; name = "n"; }})) ]"#
            ));
        }
    }
    assert_eq!(all_succeed(&project, &cases)[0], "42");
    assert_store_verifies(&project.store_directory);
}

#[test]
fn a_cached_download_is_not_repeated_until_it_expires() {
    let project = Project::empty();
    let (server, requests) = counting_server();
    let unpinned = format!(r#"fetchTarball "{}/a""#, server.url);
    eval(&project, &["--offline"], &unpinned).fails(3, &["--offline", "/a has to be downloaded"]);
    let path = eval(&project, &["--raw"], &unpinned).succeeds().stdout;
    for flags in [&["--raw"][..], &["--raw", "--offline"]] {
        assert_eq!(eval(&project, flags, &unpinned).succeeds().stdout, path);
    }
    let real = project.store_directory.join(path.strip_prefix("/nix/").unwrap());
    let hash = HashedFiles::read(&real, None).unwrap().nar_hash.to_sri_string();
    let pinned = format!(r#"fetchTarball {{ url = "{}/a"; sha256 = "{hash}"; }}"#, server.url);
    assert_eq!(eval(&project, &["--raw", "--pure"], &pinned).succeeds().stdout, path);
    assert_eq!(requests(), 1);

    // A cached download without a hash expires after an hour. Only `--offline` still uses it then.
    for entry in fs::read_dir(project.store_directory.join("cache/notes")).unwrap().flatten() {
        fs::File::open(entry.path()).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    eval(&project, &["--offline"], &unpinned).succeeds();
    assert_eq!(requests(), 1);
    eval(&project, &[], &unpinned).succeeds();
    assert_eq!(requests(), 2);
}

#[test]
fn read_only_evaluation_can_read_a_download_and_stores_nothing() {
    let project = Project::empty();
    let (server, requests) = counting_server();
    let text = format!(
        r#"let url = "{}/a"; in [ (import (fetchTarball url)) (fetchTarball url)
        (builtins.fetchurl url) (builtins.hashFile "md5" (builtins.fetchurl url)) ]"#,
        server.url
    );
    let value = eval(&project, &["--read-only"], &text).succeeds().stdout;
    assert_eq!(requests(), 2);
    for directory in ["store", "tmp"] {
        assert_eq!(fs::read_dir(project.store_directory.join(directory)).unwrap().count(), 0);
    }
    assert_eq!(eval(&project, &[], &text).succeeds().stdout, value);
}

#[test]
fn a_failed_download_reports_its_cause_with_the_matching_exit_status() {
    let project = Project::empty();
    project.write("page", "<html>".repeat(200)).write("a.tar", library_archive());
    let server = Server::for_directory(&project.directory);
    let url = &server.url;
    let secret = DEAD_MIRROR.replace("//", "//me:secret@");
    let cases = [
        (format!(r#"fetchurl {{ url = "{url}/page"; sha256 = "{WRONG_HASH}"; }}"#), 1, WRONG_HASH),
        (
            format!(r#"fetchTarball {{ url = "{url}/a.tar"; sha256 = "{WRONG_HASH}"; }}"#),
            1,
            "mismatch",
        ),
        (format!(r#"fetchurl "{url}/none""#), 1, "answers 404"),
        (format!(r#"fetchurl "{secret}""#), 3, DEAD_MIRROR),
        (format!(r#"fetchTarball "{url}/page""#), 1, "not a zip or tar archive"),
        (r#"fetchurl "file:///no/where""#.into(), 2, "cannot read /no/where"),
        (r#"fetchurl "page""#.into(), 2, "must start with http://"),
    ];
    for (text, status, part) in &cases {
        let run = eval(&project, &[], &format!("builtins.{text}")).fails(*status, &[part]);
        assert!(!run.stderr.contains("secret"), "{}", run.stderr);
    }
    assert_eq!(fs::read_dir(project.store_directory.join("store")).unwrap().count(), 0);
    all_fail(&project, &cases.map(|(text, ..)| text));
}

#[test]
fn unpacking_stays_inside_the_target_directory_and_the_size_limit() {
    use EntryType::{Fifo, Link, Regular, Symlink};

    let project = Project::empty();
    let server = Server::for_directory(&project.directory);
    let outside = project.write("outside/kept", "kept").path("outside");
    let outside = outside.to_str().unwrap();
    let mut huge = tar::Header::new_gnu();
    huge.set_path("huge").unwrap();
    huge.set_mode(0o644);
    huge.set_size(2 << 30);
    huge.set_cksum();
    let mut altered = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    altered.write_all(&tar(&[(Regular, "a", "text")])).unwrap();
    let altered = bstr::ByteSlice::replace(&altered.finish().unwrap()[..], "text", "next");
    for (archive, problem) in [
        (altered, "it is damaged"),
        (tar(&[(Regular, "a/../../new", "")]), "leads out of it"),
        (tar(&[(Symlink, "a", outside), (Regular, "a/new", "")]), "'a' is a link or file"),
        (tar(&[(Symlink, "a", outside), (Link, "b", "a/kept")]), "not an earlier file"),
        (tar(&[(Regular, "a/b", ""), (Symlink, "a", outside)]), "both a directory and a file"),
        (tar(&[(Fifo, "a", "")]), "not a file, a directory or a link"),
        (tar(&[(Regular, "a", "text")])[..514].to_vec(), "cut short"),
        (huge.as_bytes().to_vec(), "limit of 1024 MiB"),
    ] {
        project.write("a.tar", archive);
        eval(&project, &[], &format!(r#"fetchTarball "{}/a.tar""#, server.url))
            .fails(1, &[problem]);
    }
    // A file must replace an earlier symlink of the same name, and not be written through the
    // symlink.
    project.write("a.tar", tar(&[(Symlink, "a", &format!("{outside}/kept")), (Regular, "a", "1")]));
    let text = format!(r#"import (fetchTarball "{}/a.tar" + "/a")"#, server.url);
    assert_eq!(eval(&project, &[], &text).succeeds().stdout, "1\n");
    assert_eq!(project.read("outside/kept"), "kept");
    assert_eq!(fs::read_dir(outside).unwrap().count(), 1);
}

#[test]
fn the_nix_fetchurl_derivation_fetches_files_executables_and_nars() {
    let project = Project::empty();
    project.write("tree/a/b", "b").write("tree/c", "").write("run", "#!/bin/sh\n");
    project.shell("chmod +x run tree/c; ln -s a tree/link");
    let nar = project.nix("nix-store").args(["--dump", "tree"]).output().unwrap().stdout;
    project.write("tree.nar.xz", liblzma::encode_all(&nar[..], 1).unwrap());
    let server = Server::for_directory(&project.directory);
    let nar_hash =
        |name| HashedFiles::read(&project.path(name), None).unwrap().nar_hash.to_sri_string();
    let fetch = |file: &str, hash: &str, rest: &str| {
        let url = &server.url;
        format!(r#"import <nix/fetchurl.nix> {{ url = "{url}/{file}"; hash = "{hash}"; {rest} }}"#)
    };
    let flat_hash = hash_bytes(HashAlgorithm::Sha512, b"#!/bin/sh\n").to_sri_string();
    project
        .store(&["build", "--offline", "-E", &fetch("run", &flat_hash, "")])
        .fails(3, &["--offline"]);
    project.store(&["build", "-E", &fetch("run", WRONG_HASH, "")]).fails(1, &["hash mismatch"]);
    let not_a_nar = fetch("run", WRONG_HASH, "unpack = true;");
    project.store(&["build", "-E", &not_a_nar]).fails(1, &["not a Nix archive"]);
    for (text, file, contents) in [
        (fetch("run", &flat_hash, ""), "result", "#!/bin/sh\n"),
        (fetch("run", &nar_hash("run"), "executable = true;"), "result", "#!/bin/sh\n"),
        (fetch("tree.nar.xz", &nar_hash("tree"), "unpack = true;"), "result/link/b", "b"),
    ] {
        project.store(&["build", "-E", &text]).succeeds();
        assert_eq!(project.read(file), contents);
    }
}

#[test]
fn import_from_derivation_builds_during_evaluation() {
    let project = Project::with_packages();
    let head = format!(
        r#"let
          floating = pkgs.runCommand "made" {{ nonce = "{0}"; }} "mkdir $out; echo 'a: a + 1' > $out/default.nix";
          plain = script: derivation {{
            name = "plain"; nonce = "{0}"; system = builtins.currentSystem;
            builder = "/bin/sh"; args = [ "-c" script ];
          }};
        in"#,
        nonce()
    );
    let text = format!(
        r#"{head} [ (import floating (import (plain "echo 41 > $out"))) (builtins.readDir floating) ]"#
    );
    eval(&project, &["--read-only"], &text).fails(2, &["--read-only forbids building"]);
    let first = eval(&project, &[], &text).succeeds();
    assert_eq!(first.stdout, "[ 42 { \"default.nix\" = \"regular\"; } ]\n");
    assert!(first.work().contains(&"building made") && first.work().contains(&"building plain"));
    let second = eval(&project, &[], &text).succeeds();
    assert!(second.work().is_empty() && second.stdout == first.stdout);
    let failing = format!(r#"{head} builtins.tryEval (import (plain "echo oh no; exit 3"))"#);
    eval(&project, &[], &failing).fails(1, &["building plain failed", "oh no"]);
}

#[test]
fn structured_attributes_reach_the_builder_as_files() {
    let project = Project::with_packages();
    let text = format!(
        r#"derivation {{
          name = "structured"; nonce = "{}"; system = builtins.currentSystem; builder = "/bin/bash";
          __structuredAttrs = true; __contentAddressed = true; outputs = [ "out" "dev" ];
          list = [ "it's" 2 ]; set.a = true; deep = [ [ (builtins.placeholder "dev") ] ];
          args = [ "-c" ''
            seen="''${{name-no}} ''${{__json-variables}}"; . "$NIX_ATTRS_SH_FILE"
            echo "$seen ''${{list[0]}} ''${{#list[@]}} ''${{set[a]}} ''${{deep-flat}}" > "''${{outputs[dev]}}"
            /bin/cp "$NIX_ATTRS_JSON_FILE" "''${{outputs[out]}}"
          '' ];
        }}"#,
        nonce()
    );
    let built = project.store(&["build", "--json", "-E", &text]).succeeds().json();
    assert_eq!(project.read("result-dev"), "no variables it's 2 1 flat\n");
    let seen: serde_json::Value = serde_json::from_str(&project.read("result")).unwrap();
    let paths = &built[0]["outputs"];
    assert_eq!(seen["outputs"]["out"], paths["out"]["path"]);
    assert_eq!(seen["deep"][0][0], paths["dev"]["path"]);
    assert_eq!(seen["list"], serde_json::json!(["it's", 2]));
}

#[test]
fn https_trusts_only_the_configured_certificate_authorities() {
    let project = Project::empty();
    project.make_certificates();
    let identity = project.path("server.pem");
    let server = Server::custom(Some(&identity), |_| ("200 OK".into(), b"42".into()));
    let fetch = |url: String, variables: &[(&str, &str)]| {
        let text = format!(r#"import (builtins.fetchurl "{url}")"#);
        Run::of(project.command(&["eval", "-E", &text]).envs(variables.iter().copied()))
    };
    let url = |name| format!("{}/{name}", server.url);
    let trusted = ("SSL_CERT_FILE", "authority.pem");
    fetch(url("a"), &[]).fails(3, &["certificate", "SSL_CERT_FILE"]);
    fetch(url("a"), &[trusted, ("NIX_SSL_CERT_FILE", "stranger.pem")]).fails(3, &["stranger.pem"]);
    fetch(url("a"), &[("NIX_SSL_CERT_FILE", "none.pem")]).fails(3, &["cannot read none.pem"]);
    assert_eq!(fetch(url("a"), &[trusted]).succeeds().stdout, "42\n");
    let run = fetch(url("b"), &[("NIX_SSL_CERT_FILE", "authority.pem")]);
    assert_eq!(run.succeeds().stdout, "42\n");
    let other_name = url("c").replace("127.0.0.1", "localhost");
    fetch(other_name, &[trusted]).fails(3, &["not valid for name"]);
}

#[test]
fn a_netrc_password_is_sent_only_to_its_own_host() {
    let project = Project::empty();
    let server = Server::custom(None, |request| {
        let elsewhere = request.headers["host"].replace("127.0.0.1", "localhost");
        match (request.path.as_str(), request.headers.get("authorization")) {
            ("near", _) => ("302 Found\r\nLocation: /a".into(), Vec::new()),
            ("far", _) => (format!("302 Found\r\nLocation: http://{elsewhere}/a"), Vec::new()),
            (_, Some(credentials)) => ("200 OK".into(), credentials.clone().into()),
            (_, None) => ("401 Unauthorized".into(), Vec::new()),
        }
    });
    let fetch = |host: &str, name: &str| {
        let url = server.url.replace("127.0.0.1", host);
        let text = format!(r#"with builtins; readFile (fetchurl "{url}/{name}")"#);
        eval(&project, &["--raw"], &text)
    };
    let write_netrc = |text: &str| fs::write(project.home().join(".netrc"), text).unwrap();
    fetch("127.0.0.1", "a").fails(1, &["401", "machine HOST", ".netrc"]);
    write_netrc("machine 127.0.0.1 login ada password two secrets");
    assert!(!fetch("127.0.0.1", "a").fails(1, &["not in the format"]).stderr.contains("secrets"));
    write_netrc(
        "machine 127.0.0.1\r\n login ada\r\n password x\r\ndefault login all password y\r\n",
    );
    for name in ["a", "near"] {
        assert_eq!(fetch("127.0.0.1", name).succeeds().stdout, "Basic YWRhOng=");
    }
    assert_eq!(fetch("bob:z@127.0.0.1", "a").succeeds().stdout, "Basic Ym9iOno=");
    fetch("127.0.0.1", "far").fails(1, &["401"]);
    fetch("localhost", "a").fails(1, &["401"]);
}
