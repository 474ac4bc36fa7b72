//! Tests the commands that inspect closures (`store path-info`, `why-depends` and `graph`) and move
//! them between stores (`store export` and `import`).

use std::fs;

use crate::support::{Project, Run, assert_store_verifies};

/// Where the name starts in a store path: after `/nix/store/`, a 32-character hash and a dash.
const NAME_OFFSET: usize = 44;

/// Creates a project and builds `app`. At run time `app` depends on `lib`, which depends on `data`
/// and on Debian's `hello`. `tool` is only a build-time dependency.
fn built_project() -> Project {
    let project = Project::with_packages();
    project.write(
        "default.nix",
        r#"{ pkgs }: let
          data = pkgs.writeText "data" "12345678";
          tool = pkgs.writeText "tool" "";
          lib = pkgs.runCommand "lib-1.0" { buildInputs = [ pkgs.hello ]; } "echo ${data} > $out";
        in pkgs.runCommand "app" { inherit tool; } "mkdir -p $out/bin; echo $out > $out/self; ln -s ${lib} $out/bin/lib""#,
    );
    project.store(&["build"]).succeeds();
    project
}

/// Returns the sorted names of the store paths with which the lines of `text` start.
fn object_names(text: &str) -> Vec<&str> {
    let mut names: Vec<_> = text
        .lines()
        .map(|line| line.split_whitespace().next().unwrap())
        .map(|path| &path[NAME_OFFSET..])
        .collect();
    names.sort_unstable();
    names
}

#[test]
fn path_info_gives_closures_and_sizes_for_any_kind_of_path() {
    let project = built_project();
    let logical = project.store(&["path-info"]).succeeds().stdout;
    let real = fs::read_link(project.path("result")).unwrap();
    for path in
        [logical.trim_end(), real.to_str().unwrap(), "result/", "result/bin/lib", "./result/self"]
    {
        assert_eq!(project.store(&["path-info", path]).succeeds().stdout, logical, "{path}");
    }
    let closure = project.store(&["path-info", "-rs", "result"]).succeeds().stdout;
    assert_eq!(object_names(&closure), ["app", "data", "debian-hello", "lib-1.0"]);
    let sizes =
        closure.lines().map(|line| line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap());
    let json = project.store(&["path-info", "--json", "result"]).succeeds().json();
    assert_eq!(json[0]["closureSize"], sizes.sum::<u64>());
    assert_eq!(json[0]["references"].as_array().unwrap().len(), 2);
    // Nix also reports a NAR size of 120 bytes for a file of eight bytes.
    assert!(
        closure.lines().any(|line| line.contains("-data") && line.ends_with(" 120")),
        "{closure}"
    );
    project.store(&["path-info", "default.nix"]).fails(2, &["default.nix is not in the store"]);
}

#[test]
fn why_depends_shows_the_chain_of_references_and_the_files_that_hold_them() {
    let project = built_project();
    let why_depends = |dependency| {
        let text = project.store(&["why-depends", "result", dependency]).succeeds().stdout;
        text.lines()
            .map(|line| line.strip_prefix("  ").unwrap_or_else(|| &line[NAME_OFFSET..]).to_owned())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        why_depends("data"),
        ["app", "in ./bin/lib, mentions", "lib-1.0", "mentions", "data"]
    );
    assert_eq!(why_depends("hello")[3..], ["has in its buildInputs", "debian-hello"]);
    assert_eq!(why_depends("lib").len(), 3);
    assert_eq!(why_depends("tool"), ["app does not depend on tool"]);
}

#[test]
fn graph_draws_closures_and_derivations() {
    let project = built_project();
    let run_time_graph = project.store(&["graph", "result"]).succeeds();
    let build_graph = project.store(&["graph"]).succeeds();
    assert_eq!(run_time_graph.stdout.matches(" -> ").count(), 3);
    assert!(
        !run_time_graph.stdout.contains("tool") && build_graph.stdout.contains("label=\"tool\"")
    );
    project.store(&["graph", "result", "-o", "a.svg"]).succeeds();
    let print_labels = "import sys, xml.etree.ElementTree as T; print(*sorted(filter(None, map(str.strip, (s for e in T.parse('a.svg').findall('.//{*}tspan') for s in e.itertext())))))";
    let run = Run::of(project.program("python3").args(["-c", print_labels])).succeeds();
    assert_eq!(run.stdout, "app data debian-hello lib-1.0\n");
}

#[test]
fn a_closure_moves_to_another_store_as_one_file() {
    let project = built_project();
    let other = Project::empty();
    let file = project.path("app.tar.zst");
    project.store(&["export", "result", "-o", "app.tar.zst"]).succeeds();
    let import = || Run::of(other.command(&["import", "-o", "result"]).arg(&file)).succeeds();
    assert_eq!(import().stderr, "added 4 of 4 objects\n");
    assert_eq!(import().stderr, "added 0 of 4 objects\n");
    assert_eq!(other.read("result/self"), project.read("result/self"));
    let closure = |project: &Project| project.store(&["path-info", "-rsS"]).succeeds().stdout;
    assert_eq!(closure(&other), closure(&project));
    assert_store_verifies(&other.store_directory);
    // The other store lacks the packages to build this output, so only a cache hit can succeed.
    fs::copy(project.path("store.lock"), other.path("store.lock")).unwrap();
    let run =
        other.store(&["--offline", "build", r#"pkgs.writeText "data" "12345678""#]).succeeds();
    assert_eq!(run.work(), [""; 0]);
}

#[test]
fn importing_a_truncated_or_invalid_export_adds_nothing() {
    let project = built_project();
    let other = Project::empty();
    project.store(&["export", "result", "-o", "a"]).succeeds();
    let whole = fs::read(project.path("a")).unwrap();
    for (bytes, message) in [
        (&whole[..whole.len() - 2], "it is damaged"),
        (&whole[..whole.len() / 2], "cannot import a: it "),
        (b"", "not written by `store export`"),
        (b"text\n", "not written by `store export`"),
    ] {
        other.write("a", bytes).store(&["import", "a"]).fails(2, &[message]);
    }
    assert_eq!(other.store(&["path-info", "--all"]).succeeds().stdout, "");
    project
        .store(&["export", "/nix/store/00000000000000000000000000000000-no", "-o", "a"])
        .fails(2, &["not in the store"]);
    assert_eq!(fs::read(project.path("a")).unwrap(), whole);
}
