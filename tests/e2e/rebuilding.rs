//! Tests of when `store build` rebuilds, downloads or rereads something, and of the flags that
//! report on it: `--explain`, `--dry-run` and `--check`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use crate::support::{Project, Run, Server, eventually, nonce};

/// Creates a project with two derivations. `count` counts the lines of `src/a`, and `show` copies
/// the count. An edit that keeps the number of lines therefore rebuilds only `count`.
fn two_step_build() -> Project {
    let project = Project::with_packages();
    let nonce = nonce();
    project.write("src/a", "one\n").write("src/b", "").write(
        "default.nix",
        format!(
            r#"{{ pkgs, flag ? "x", more ? [ ] }}:
            let count = pkgs.runCommand "count" {{ pname = "count{nonce}"; src = ./src; inherit flag; nativeBuildInputs = more; }}
                  "echo {nonce} $(wc -l < $src/a) > $out";
            in pkgs.runCommand "show" {{ pname = "show{nonce}"; inherit count; }} "echo shown; cp $count $out""#
        ),
    );
    project
}

#[test]
fn explain_names_what_changed() {
    let project = two_step_build();
    let explain = |args: &[&str]| {
        Run::of(project.command(&["build", "--explain"]).args(args)).succeeds().stderr
    };
    let first = "  because this store has no record of an earlier run of it\n";
    assert_eq!(explain(&[]), format!("building count\n{first}building show\n{first}"));
    assert_eq!(explain(&[]), "");
    project.write("src/a", "two\n").write("src/c", "");
    assert_eq!(
        explain(&[]),
        "building count\n  because the input source changed: a changed, c was added\n"
    );
    assert_eq!(project.store(&["log"]).succeeds().stdout, "shown\n");
    let flag = "building count\n  because the attribute flag changed from \"x\" to \"y\"\n";
    assert_eq!(explain(&["--argstr", "flag", "y"]), flag);
    let packages = explain(&["--arg", "more", "[ pkgs.hello ]"]);
    assert!(
        packages.contains("debian-hello was added") && packages.contains("changed: hello added"),
        "{packages}"
    );
    project.write("src/a", "two\nlines\n");
    assert!(explain(&[]).ends_with("building show\n  because the input count changed\n"));
}

#[test]
fn a_dry_run_builds_nothing_and_says_which_builds_are_certain() {
    let project = two_step_build();
    let planned = "would build count\nwould build show, unless its inputs come out as before\n";
    for _ in 0..2 {
        let run = project.store(&["build", "--dry-run"]).succeeds();
        assert_eq!((&run.stdout[..], run.work().len()), (planned, 0));
    }
    assert!(!project.path("result").exists());
    let json = project.store(&["build", "--dry-run", "--json"]).succeeds().json();
    assert_eq!([&json[0]["certain"], &json[1]["certain"]], [true, false]);
    project.store(&["build"]).succeeds();
    assert_eq!(project.store(&["build", "--dry-run"]).succeeds().stderr, "nothing to do\n");

    let mut fresh = two_step_build();
    fresh.store_directory = fresh.home().join("root");
    let run = fresh.store(&["build", "--dry-run"]).succeeds();
    assert!(
        run.stdout.starts_with("would download ")
            && run.stdout.contains("would install debian-base\n")
    );
    assert!(run.stdout.ends_with(planned), "{}", run.stdout);
}

#[test]
fn a_dry_run_copies_only_the_sources_of_builds_that_evaluation_needs() {
    let project = Project::with_own_base();
    for name in
        ["folder/a", "cleaned/a", "cleaned/store.lock", "flat", "tracked/a", "linked", "mine.deb"]
    {
        project.write(name, format!("confidential {name}"));
    }
    project.write("needed", "1").shell("cd tracked; git init -q; git add a; git commit -qm a");
    let expression = r#"{ pkgs, lib, ... }:
        let cleaned = lib.cleanSource ./cleaned; in
        assert builtins.readDir cleaned == { a = "regular"; };
        assert builtins.readFile "${./folder}/a" == "confidential folder/a";
        [
          (pkgs.runCommand "uses" {
            inputs = [
              ./folder
              cleaned
              (builtins.path { path = ./flat; recursive = false; })
              (builtins.toFile "text" "${./folder}")
              (fetchGit ./tracked)
              (fetchGit { url = ./tracked; ref = "HEAD"; name = "commit"; })
              (builtins.fetchurl "file://${toString ./linked}")
              (import (pkgs.runCommand "imported" { } "cp ${./needed} $out"))
            ];
          } "touch $out")
          (pkgs.localDeb ./mine.deb)
        ]"#;
    let run = project.write("default.nix", expression).store(&["build", "--dry-run", "--json"]);
    let planned = run.succeeds().json();
    let uses = planned.as_array().unwrap().iter().find(|entry| entry["name"] == "uses").unwrap();
    let copies =
        r#"cd "$STORE_ROOT"; find . -type f -size -2 -exec grep -l '^confidential ' {} + || true"#;
    assert_eq!(project.shell(copies), "");
    crate::support::assert_store_verifies(&project.store_directory);

    project.edit("default.nix", "(pkgs.localDeb ./mine.deb)", "");
    assert_eq!(
        project.store(&["build", "--json"]).succeeds().json()[0]["drvPath"],
        uses["drvPath"]
    );
    assert_ne!(project.shell(copies), "");
    project.write("folder/b", "");
    let run = project.store(&["build", "--dry-run", "--explain"]).succeeds();
    assert!(run.stdout.contains("the input folder changed: b"), "{}", run.stdout);
}

#[test]
fn check_builds_again_and_shows_the_differences() {
    let project = two_step_build();
    assert_eq!(
        project.store(&["build", "--check"]).succeeds().work(),
        ["building count", "building show", "building show"]
    );
    assert_eq!(project.store(&["build", "--check"]).succeeds().work(), ["building show"]);

    // The output of this script differs in every build, in text, bytes, file names and a symlink.
    let script = r"mkdir $out; echo $out > $out/self; r=$(date +%N); printf 'same\n%s\n' $r > $out/text
                   printf '\0ab%s' $r > $out/bytes; touch $out/name-$r; ln -s $r $out/link";
    for expression in [
        format!("pkgs.runCommand \"moody\" {{ n = \"{}\"; }} ''{script}''", nonce()),
        format!(
            r#"derivation {{ name = "moody"; system = "x86_64-linux"; builder = "/bin/sh"; PATH = "/usr/bin"; n = "{}"; args = [ "-c" ''{script}'' ]; }}"#,
            nonce()
        ),
    ] {
        let first = project.store(&["build", "-E", &expression]).succeeds().path();
        let text = project.read("result/text");
        let parts = [
            "a second build gave other bytes",
            "$out/bytes: its bytes differ from offset ",
            &format!("     same\n    -{}", &text[5..]),
            "only in the first",
            "only in the second",
            "$out/link: a link to ",
            "-moody.check",
        ];
        let run = project.store(&["build", "--check", "-E", &expression]).fails(1, &parts);
        assert!(!run.stderr.contains("self"), "{}", run.stderr);
        assert_eq!(project.store(&["build", "-E", &expression]).succeeds().path(), first);
        assert_eq!(project.read("result/text"), text);
    }
}

#[test]
fn a_changed_url_with_a_stale_hash_is_fetched_again() {
    let project = Project::with_own_base().online();
    let requests = Arc::new(AtomicUsize::new(0));
    let counter = requests.clone();
    let server = Server::new(move |path| {
        counter.fetch_add(1, Ordering::Relaxed);
        Some(path.split('/').next_back()?.into())
    });
    let url = r#""${base}/${file}""#;
    let hash = r#"builtins.hashString "sha256" "v1""#;
    let address = server.url["http://".len()..].replace(':', "/");
    let builtin =
        format!(r#"import <nix/fetchurl.nix> {{ name = "b"; url = {url}; sha256 = {hash}; }}"#);
    for fetch in [
        builtin.clone(),
        format!(r#"builtins.fetchurl {{ name = "e"; url = {url}; sha256 = {hash}; }}"#),
        format!(
            r#"pkgs.runCommand "s" {{ outputHash = {hash}; outputHashMode = "flat"; }} ''
                 exec 3<>/dev/tcp/{address}; printf 'GET /${{file}} HTTP/1.1\n\n' >&3
                 while read line <&3 && [ ''${{#line}} -gt 1 ]; do :; done; head -c 2 <&3 > $out''"#
        ),
        // The output path of this input-addressed derivation does not depend on the URL.
        format!(
            r#"derivation {{ name = "plain"; system = "x86_64-linux"; builder = "/bin/sh"; args = [ "-c" "/bin/cp ${{{}}} $out" ]; }}"#,
            builtin.replace("\"b\"", "\"p\"")
        ),
    ] {
        let base = &server.url;
        let text = format!(
            r#"{{ pkgs, file, base ? "{base}" }}: pkgs.runCommand "use" {{ }} "cp ${{{fetch}}} $out""#
        );
        let build =
            |file| project.write("default.nix", &text).store(&["build", "--argstr", "file", file]);
        // Returns the number of requests since the previous call.
        let count = || requests.swap(0, Ordering::Relaxed);
        // The server's answer is the last part of the URL, and the hash is always that of "v1".
        build("v1").succeeds();
        build("v2").fails(1, &["hash mismatch"]);
        assert_eq!(count(), 2, "{fetch}");
        for file in ["v1", "moved/v1", "moved/v1", "v1"] {
            build(file).succeeds();
        }
        assert_eq!((count(), &project.read("result")[..]), (1, "v1"), "{fetch}");
    }
}

#[test]
fn copying_a_directory_with_git_ignored_files_warns() {
    let project = Project::empty();
    project
        .write(".gitignore", ".env\n")
        .write("app/.env", "KEY=1")
        .write("app/a", "")
        .write("docs/a", "");
    project.shell("git init -q");
    let warning = |expression: &str| project.store(&["eval", expression]).succeeds().stderr;
    assert_eq!(warning(r#"[ "${./docs}" "${lib.cleanSource ./app}" ]"#), "");
    let text = warning(r#""${./app}""#);
    assert!(
        text.contains("app is copied whole into the store, with files that Git ignores (.env)"),
        "{text}"
    );
    assert!(warning(r#""${./.}""#).contains("(.git, app/.env)"));
}

/// Returns whether `file` was last changed so long ago that `store` trusts its timestamps. A second
/// write within one tick of the file system's clock would leave the ctime unchanged. `store` allows
/// 20 ms for a tick, or 2010 ms if the file system stores no fractions of a second.
fn has_reliable_ctime(file: &Path) -> bool {
    let metadata = file.metadata().unwrap();
    let ctime = Duration::new(metadata.ctime() as u64, metadata.ctime_nsec() as u32);
    let tick = Duration::from_millis(if metadata.ctime_nsec() == 0 { 2010 } else { 20 });
    SystemTime::UNIX_EPOCH + ctime + tick < SystemTime::now()
}

#[test]
fn an_unchanged_source_is_not_read_again() {
    let project = Project::empty();
    for number in 0..40 {
        project.write(format!("src/file{number}"), "old");
    }
    let add_and_count_opens = || {
        eventually("the sources' timestamps are reliable", || {
            let mut files = fs::read_dir(project.path("src")).unwrap();
            files.all(|file| has_reliable_ctime(&file.unwrap().path()))
        });
        let script =
            format!("strace -f -o trace -e trace=open,openat '{}' add src", crate::support::STORE);
        (project.shell(&script), project.read("trace").matches("src/file").count())
    };
    let (first, _) = add_and_count_opens();
    assert_eq!(add_and_count_opens(), (first.clone(), 0));
    // Change a file's contents, but keep its size and its modification time.
    project.shell("touch -r src/file7 time; printf new 1<> src/file7; touch -r time src/file7");
    let (second, _) = add_and_count_opens();
    assert_eq!(fs::read(format!("{}/file7", second.trim_end())).unwrap(), b"new");
}
