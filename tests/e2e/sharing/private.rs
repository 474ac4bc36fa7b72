//! Tests that `store push` keeps two kinds of possibly private object out of a binary cache:
//! downloads, and files that Git ignores.

use std::fs;

use super::directory_url;
use crate::machines::spec;
use crate::support::{Project, Run, Server, nonce};

/// Pushes to an empty directory cache, and asserts that the cache holds every object that its
/// objects refer to. Returns the names of the objects in the cache, and the run of `store push`.
fn push(project: &Project, arguments: &[&str]) -> (Vec<String>, Run) {
    let cache = project.home().join("cache");
    store_core::files::remove(&cache).unwrap();
    let url = directory_url(project, "cache");
    let run = project.store(&[&["push", &url], arguments].concat()).succeeds();
    let mut names = Vec::new();
    for file in fs::read_dir(&cache).unwrap().map(|entry| entry.unwrap().path()) {
        if file.extension().is_some_and(|extension| extension == "narinfo") {
            let text = fs::read_to_string(file).unwrap();
            let field = |name| text.lines().find_map(|line| line.strip_prefix(name)).unwrap_or("");
            for reference in field("References:").split_whitespace() {
                assert!(cache.join(format!("{}.narinfo", &reference[..32])).exists(), "{text}");
            }
            names.push(field("StorePath: /nix/store/")[33..].to_owned());
        }
    }
    (names, run)
}

/// Returns the `candidates` that occur in `names`, in the order of `candidates`.
fn among<'a>(names: &[String], candidates: &[&'a str]) -> Vec<&'a str> {
    candidates
        .iter()
        .copied()
        .filter(|candidate| names.iter().any(|name| name == candidate))
        .collect()
}

#[test]
fn a_download_is_pushed_only_if_the_result_refers_to_it() {
    let project = Project::with_own_base().online();
    let server = Server::new(|path| Some(path.into()));
    let expression = r#"{ pkgs, ... }:
        let
          url = name: "URL/${name}";
          get = name: pkgs.fetchurl { url = url name; sha256 = builtins.hashString "sha256" name; };
          scripted = pkgs.runCommand "scripted" { outputHashMode = "flat"; outputHash = builtins.hashString "sha256" "x"; } "printf x >$out";
          tool = pkgs.runCommand "tool" { } "wc -c <${get "behind-tool"} >$out";
          link = pkgs.runCommand "link" { } "ln -s ${get "linked"} $out";
          early = pkgs.runCommand "early" { } "ln -s ${builtins.fetchurl (url "evaluated")} $out";
        in
        pkgs.runCommand "result" { } "cat ${get "read"} ${scripted} ${tool} ${link} ${early} >$out; echo ${get "named"} >>$out""#;
    project.write("default.nix", expression.replace("URL", &server.url));
    project.store(&["build"]).succeeds();
    let all = [
        "result",
        "named",
        "tool",
        "read",
        "scripted",
        "behind-tool",
        "link",
        "linked",
        "evaluated",
    ];
    let (names, run) = push(&project, &["result"]);
    assert_eq!(among(&names, &all), ["result", "named", "tool"]);
    assert_eq!(among(&names, &["debian-base"]).len(), 1, "{names:?}");
    assert!(!run.stderr.contains("warning"), "{}", run.stderr);
    assert_eq!(among(&push(&project, &["--all"]).0, &all[..6]), ["result", "named", "tool"]);
    assert_eq!(among(&push(&project, &["result", "--downloads"]).0, &all), all);
}

#[test]
fn ignored_files_and_objects_that_refer_to_or_copy_them_are_not_pushed() {
    let project = Project::with_own_base();
    project.write(".gitignore", ".env\n/keys\nresult*\n").write("clean/main", "clean");
    project.write("app/.env", "KEY=1").write("app/main", "main").write("keys/a/b/key", "key");
    project.shell("git init -q");
    let expression = r#"{ pkgs, lib, ... }: lib.mapAttrs (name: pkgs.runCommand name { }) rec {
          refers = "echo ${./app} >$out";
          copies = "mkdir $out; cp ${./app}/.env $out/settings";
          part = "echo ${builtins.path { path = "${./app}/.env"; name = "piece"; }} >$out";
          file = "echo ${./keys/a/b/key} >$out";
          folder = "echo ${lib.cleanSource ./keys/a/b} >$out";
          indirect = "wc -c <${pkgs.runCommand "packed" { } "tar -czf $out ${./app}"} >$out";
          reads = "cp ${./app}/main $out";
          cleaned = "echo ${./clean} ${lib.cleanSourceWith { src = ./app; name = "filtered"; }} >$out";
        }"#;
    project.write("default.nix", expression).store(&["build"]).succeeds();
    // The store still knows which objects hold ignored files after its disposable caches are
    // deleted and the source has changed.
    store_core::files::remove(&project.store_directory.join("cache/notes")).unwrap();
    project.shell("echo changed >app/.env");
    let private = ["app", "refers", "copies", "piece", "part", "key", "file", "source", "folder"];
    let public = ["indirect", "reads", "cleaned", "clean", "filtered"];
    let links = project.shell("ls -d result*");
    let links = Vec::from_iter(links.lines());

    let (names, run) = push(&project, &[&links[..], &["--json"]].concat());
    assert_eq!((among(&names, &private), among(&names, &public)), (vec![], public.to_vec()));
    assert_eq!(run.json()["leftOut"].as_array().unwrap().len(), private.len());
    run.fails(
        0,
        &[
            "refers is not pushed: it refers to app",
            "project/app, which holds files that Git ignores (.env)",
            "copies is not pushed: copies/settings comes from",
            "keys/a/b/key, which Git ignores",
            "--ignored",
        ],
    );
    assert_eq!(among(&push(&project, &[&links[..], &["--ignored"]].concat()).0, &private), private);

    // An intermediate package is not pushed, because it may hold the ignored files in any form.
    project.store(&["build", "-A", "indirect"]).succeeds();
    let (names, run) = push(&project, &["result"]);
    assert_eq!(among(&names, &["indirect", "packed"]), ["indirect"]);
    run.fails(0, &["packed is not pushed: it was built from"]);

    // If the same files are added again, what counts is whether Git ignores them at that time.
    let is_pushed = || {
        project.store(&["build", "-A", "cleaned"]).succeeds();
        !among(&push(&project, &["result", "--closure-only"]).0, &["clean"]).is_empty()
    };
    project.write(".git/info/exclude", "/clean/main\n");
    assert!(!is_pushed());
    project.shell("git add --force clean/main");
    assert!(is_pushed());

    // Without Git, a directory is still copied whole, as in Nix. It is not pushed, because nothing
    // shows that it is public.
    let mut add = project.command(&["add", "clean"]);
    let added = Run::of(add.env("PATH", "/absent")).succeeds().stdout;
    let (names, run) = push(&project, &[added.trim()]);
    assert_eq!(names, [""; 0]);
    run.fails(0, &["may hold files that Git ignores", "cannot run git"]);
}

#[test]
fn a_test_that_uses_ignored_files_is_still_a_cache_hit_on_another_host() {
    let first = Project::with_packages();
    let second = Project::empty();
    let secret = nonce().to_string();
    for project in [&first, &second] {
        project.write(".gitignore", ".env\n").write("app/.env", &secret).shell("git init -q");
        spec(project, "", "machine.succeed('test -s ${./app}/.env')");
    }
    first.store(&["vm"]).succeeds();
    let key = first.store(&["key", "--secret-key", "key"]).succeeds().stdout;
    let (names, _) = push(&first, &["result", "--secret-key", "key", "--closure-only"]);
    assert_eq!(among(&names, &["app", "vm-test-test"]), ["vm-test-test"]);
    let url = directory_url(&first, "cache");
    second.write("store.lock", first.read("store.lock"));
    let vm = ["vm", "--json", "--offline", "--substituter", &url, "--trusted-key", key.trim()];
    assert_eq!(second.store(&vm).succeeds().json()["remembered"], true);
}

#[test]
fn a_root_file_system_with_an_ignored_deb_installed_is_not_pushed() {
    let project = Project::with_packages();
    let secret = nonce().to_string();
    crate::packaging::local::package(&project, "private", "1", "", &secret);
    project.shell("git init -q; echo '*.deb' >.gitignore");
    let spec = r#"{ pkgs }: pkgs.runCommand "use" { nativeBuildInputs = [ (pkgs.localDeb ./private.deb) ]; } "private | wc -c >$out""#;
    project.write("default.nix", spec).store(&["build"]).succeeds();
    let (names, run) = push(&project, &["result", "--secret-key", make_key(&project)]);
    assert!(names.contains(&"use".to_owned()), "{names:?}");
    assert!(run.stderr.contains("private.deb, which Git ignores"), "{}", run.stderr);
    for archive in fs::read_dir(project.home().join("cache/nar")).unwrap() {
        let bytes = zstd::decode_all(fs::File::open(archive.unwrap().path()).unwrap()).unwrap();
        assert!(!bstr::ByteSlice::contains_str(&bytes[..], &secret));
    }
}

/// Creates a signing key in the project, so that the shared store needs none. Returns the file's
/// name.
fn make_key(project: &Project) -> &'static str {
    project.store(&["key", "--secret-key", "key"]).succeeds();
    "key"
}
