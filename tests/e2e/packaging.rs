//! Tests of the Nix functions that package software: `mkDerivation` with each supported build
//! system, and `fetchurl`. The sample projects are in `packaging/projects`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::support::{Project, Run, Server, fixture, nonce};

mod compressed;
pub(crate) mod local;

/// Creates a project that holds a copy of `packaging/projects`.
fn sample_projects() -> Project {
    let project = Project::with_packages();
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/e2e/packaging/projects/.");
    Run::of(project.program("cp").arg("-R").arg(directory).arg(".")).succeeds();
    project
}

/// Builds `expression`, with the attributes of `pkgs` and of `default.nix` in scope. The expression
/// starts on line 2 of `it.nix`.
fn build(project: &Project, expression: &str) -> Run {
    let head = "{ pkgs, lib }: with pkgs; with import ./. { inherit pkgs; };";
    project.write("it.nix", format!("{head}\n{expression}")).store(&["build", "it.nix"])
}

/// Lists the files of the output that `link` points to, on one line. Directories and the contents
/// of `nix-support` are left out.
fn list_files(project: &Project, link: &str) -> String {
    project.shell(&format!("cd {link}; find * ! -type d ! -path 'nix-support/*' | sort | xargs"))
}

#[test]
fn a_library_chain_runs_in_builds_and_guests_and_comment_edits_keep_its_paths() {
    let project = sample_projects();
    project.write(
        "test.nix",
        r#"{ pkgs }: let all = (import ./. { inherit pkgs; }).all; in {
          nodes.machine = { systemd.enable = false; environment.systemPackages = pkgs.lib.tail all; };
          testScript = ''assert machine.succeed("two; three; four; crab").split() == list("2345")'';
        }"#,
    );
    build(&project, "count").succeeds();
    assert_eq!(project.read("result"), "1 2 3 4 5\n");
    project.store(&["vm", "test.nix"]).succeeds();

    let before = build(&project, "all").succeeds().stdout;
    let comment = format!("A comment, {},\n * of two lines.", nonce());
    for file in ["autotools/one.c", "cmake/two.c", "meson/three.c", "make/four.c"] {
        project.edit(file, "A comment.", &comment);
    }
    project.edit("cargo/src/main.rs", "A comment.", &nonce().to_string());
    let again = build(&project, "all").succeeds();
    assert_eq!((again.work().len(), &again.stdout), (5, &before));
    assert_eq!(build(&project, "count").succeeds().work(), [""; 0]);
}

#[test]
fn outputs_are_split_by_kind() {
    let project = sample_projects();
    build(&project, "[ one two four ]").succeeds();
    let expected = [
        ("result", "bin/one"),
        ("result-lib", "lib/libone.la lib/libone.so lib/libone.so.0 lib/libone.so.0.0.0"),
        ("result-dev", "include/one.h lib/pkgconfig/one.pc"),
        ("result-doc", "share/doc/one/one.h"),
        ("result-2", "bin/two"),
        ("result-2-lib", "lib/libtwo.so"),
        (
            "result-2-dev",
            "include/two/two.h lib/cmake/Two/TwoConfig-release.cmake lib/cmake/Two/TwoConfig.cmake",
        ),
        ("result-3", "bin/four lib/libfour.so lib64"),
    ];
    for (link, listing) in expected {
        assert_eq!(list_files(&project, link).trim_end(), listing);
    }
    // The runtime closure has no headers, and the program's library search path has no empty entry,
    // which would mean the current directory.
    let script = "ls /nix/store; readelf -d ${two}/bin/two";
    build(&project, &format!(r#"runCommandCC "look" {{ }} "({script}) >$out""#)).succeeds();
    let seen = project.read("result");
    assert!(seen.contains("-two-lib/lib") && !seen.contains("-one-dev"), "{seen}");
    assert!(["-two-dev", "[:", "::", ":]"].iter().all(|part| !seen.contains(part)), "{seen}");
}

#[test]
fn a_reference_cycle_between_outputs_names_the_files() {
    let package = r#"stdenvNoCC.mkDerivation { name = "ring"; outputs = [ "out" "lib" ];
        installPhase = "mkdir -p $out/bin $out/lib; echo $lib >$out/bin/a; echo $out >$out/lib/b"; }"#;
    build(&sample_projects(), package)
        .fails(1, &["refer to each other: $lib/lib/b and $out/bin/a"]);
}

#[test]
fn a_missing_build_tool_is_named_in_a_hint() {
    let project = sample_projects();
    let cases = [
        ("autotools", "pkgs.autoconf pkgs.automake pkgs.libtool pkgs.pkgconf"),
        ("cmake", "pkgs.cmake"),
        ("meson", "pkgs.meson"),
        ("cargo", "pkgs.cargo"),
    ];
    for (directory, tools) in cases {
        build(&project, &format!(r#"mkDerivation {{ name = "a"; src = ./{directory}; }}"#))
            .fails(1, &["it.nix:2", &format!("hint: add {tools} to nativeBuildInputs")]);
    }
    fs::remove_dir_all(project.path("cargo/vendor")).unwrap();
    build(&project, "five").fails(1, &["run `cargo vendor`"]);
}

#[test]
fn a_package_with_custom_phases_skips_the_detected_build_system() {
    let project = sample_projects();
    let own = r#"name = "own"; src = ./cmake; installPhase = "cp two.h $out";"#;
    for package in [
        format!("mkDerivation {{ {own} }}"),
        format!(r#"build {{ {own} buildPhase = "cmake --version"; }}"#),
    ] {
        build(&project, &package).succeeds();
        assert_eq!(project.read("result"), "int two(void);\n");
    }
}

#[test]
fn source_archives_are_unpacked_with_times_that_do_not_trigger_automake() {
    let project = sample_projects();
    let release = r#"build { name = "release"; src = ./autotools; dontBuild = true; doCheck = false;
        installPhase = ''
          make distdir; mkdir $out
          touch -d 2001-01-01 one-1/{aclocal.m4,configure,Makefile.in}; touch one-1/{configure.ac,Makefile.am}
          for kind in gz bz2 xz zst; do tar -caf $out/one.tar.$kind one-1; done
          python3 -m zipfile -c $out/one.zip one-1
        ''; }"#;
    build(&project, release).succeeds();
    project.shell("cp result/one.* .");
    // This build has no Automake, so it fails if `make` tries to regenerate a file.
    let package = r#"mkDerivation { name = "one"; src = ./one.tar.gz; buildInputs = [ zlib1g-dev ];
        configureFlags = [ "ZLIB_CFLAGS=-I." "ZLIB_LIBS=-lz" ]; }"#;
    build(&project, package).succeeds();
    assert!(project.path("result/bin/one").exists());

    let listing = r#"name = "list"; phases = [ "unpackPhase" "installPhase" ];"#;
    for file in ["one.tar.bz2", "one.tar.xz", "one.tar.zst", "one.zip"] {
        let package =
            format!(r#"build {{ {listing} src = ./{file}; installPhase = "cp one.h $out"; }}"#);
        build(&project, &package).succeeds();
        assert_eq!(project.read("result"), "int one(void);\n");
    }
    let several = r#"srcs = [ ./one.zip ./cmake ./make/four.h ]; sourceRoot = "cmake";
                     installPhase = "cat ../one-1/one.h two.h ../four.h >$out";"#;
    build(&project, &format!("build {{ {listing} {several} }}")).succeeds();
    assert_eq!(project.read("result"), "int one(void);\nint two(void);\nint four(void);\n");
}

#[test]
fn inputs_hooks_and_flags_work_with_plain_and_structured_attributes() {
    let project = sample_projects();
    project.write(
        "it/Makefile",
        "check:\n\ttool >checked\ninstall:\n\techo $(A) $$B @c@ `cat checked` >$(out)/said\n",
    );
    project.write(
        "it.patch",
        "--- a/Makefile\n+++ b/Makefile\n@@ -2 +2 @@\n-\ttool >checked\n+\ttool patched >checked\n",
    );
    for structured in [false, true] {
        let package = format!(
            r#"let tool = writeShellScriptBin "tool" "echo checked $1";
                   carrier = runCommand "carrier" {{ propagatedBuildInputs = [ tool ]; }} "mkdir $out";
            in mkDerivation {{
              name = "a"; src = ./it; patches = [ ./it.patch ]; __structuredAttrs = {structured};
              doCheck = true; checkInputs = [ carrier ]; makeFlags = [ "A=a" ]; env.B = "b";
              postPatch = "set -u; substituteInPlace Makefile --replace-fail @c@ 'c \\&'";
              postFixup = "echo fixed >>$out/said";
            }}"#
        );
        build(&project, &package).succeeds();
        assert_eq!(project.read("result/said"), "a b c & checked patched\nfixed\n");
    }
}

#[test]
fn override_and_override_attrs_compose() {
    let expression = r#"let
        base = pkgs.callPackage ({ mkDerivation, word ? "a" }: mkDerivation (final: {
          pname = word; version = "1"; outputs = [ "out" "dev" ]; passthru.tag = "v${final.version}";
        })) { };
        one = base.overrideAttrs (old: { version = old.version + ".1"; });
        two = one.overrideAttrs (final: old: { version = "2"; passthru.tag = final.pname + old.passthru.tag; });
      in toString [ one.name one.tag two.name two.dev.tag (two.override { word = "b"; }).tag
                    (base.dev.overrideAttrs { version = "3"; }).outputName ]"#;
    let run = Project::with_packages().store(&["eval", "--raw", expression]).succeeds();
    assert_eq!(run.stdout, "a-1.1 v1.1 a-2 av2 bv2 dev");
}

#[test]
fn debug_information_is_kept_unless_stripping_is_enabled() {
    let project = sample_projects();
    let package = |strip: &str| {
        let script = "mkdir -p $out/bin; cc -o $out/bin/a a.c";
        format!(
            r#"mkDerivation {{ name = "a"; src = ./a.c; env.NIX_CFLAGS_COMPILE = "-g"; installPhase = "{script}"; {strip} }}"#
        )
    };
    let paths = |strip| {
        ["", "\n"].map(|start| {
            project.write("a.c", format!("{start}int main(void) {{}}"));
            build(&project, &package(strip)).succeeds().stdout
        })
    };
    // A leading blank line shifts the line numbers, which only debug information records.
    let [unstripped, unstripped_shifted] = paths("");
    let [stripped, stripped_shifted] = paths("dontStrip = false;");
    assert!(unstripped != unstripped_shifted && stripped == stripped_shifted);
}

/// A failed build saves its variables and functions in `/build/env-vars`, for a debugging shell to
/// load. To test that within one build, a subshell fails as a build would, and then a fresh shell
/// loads the saved state.
#[test]
fn a_failed_build_leaves_its_state_for_a_shell() {
    let project = sample_projects();
    let package = r#"mkDerivation { name = "a"; src = ./make; buildCommand = ''
        ( trap '_finish $?' EXIT; runPhase unpackPhase; list=("a b" c); export said=$'x\n"y'; false ) &
        wait
        env -i bash -ec 'source /build/env-vars; echo "$PWD ''${list[0]} $(type -t buildPhase)"; printenv said' >$out
      ''; }"#;
    build(&project, package).succeeds();
    assert_eq!(project.read("result"), "/build/source a b function\nx\n\"y\n");
}

#[test]
fn fetchurl_tries_each_url_and_shows_the_right_hash() {
    let server =
        Server::new(|path| if path.starts_with("a~1.txt") { Some(b"hello".into()) } else { None });
    let project = Project::empty();
    fs::copy(&fixture().lock, project.path("store.lock")).unwrap();
    let url = &server.url;
    let fetch = |attributes: String| {
        project.write("default.nix", format!("{{ pkgs }}: pkgs.fetchurl {{\n{attributes} }}"));
        project.store(&["build"])
    };
    let hash = "sha256-LPJNul+wow4m6DsqxbninhsWHlwfp0JecwQzYpOLmCQ=";
    // This first run also shows that the lock file is enough while the mirror is unreachable.
    fetch(format!(r#"url = "{url}/a~1.txt";"#)).fails(1, &["default.nix:2", hash]);
    project.copy_package_names();
    fetch(format!(r#"url = "{url}/a~1.txt"; hash = "";"#)).fails(1, &["default.nix:2", hash]);
    fetch(format!(r#"urls = [ "{url}/x" "{url}/y" ]; hash = "{hash}";"#))
        .fails(1, &["/x: the server answers 404", "/y: the server answers 404"]);
    fetch(format!(r#"hash = "{hash}";"#)).fails(2, &["default.nix:2", "needs a 'url'"]);

    let run =
        fetch(format!(r#"urls = [ "{url}/gone/a~1.txt?q" "{url}/a~1.txt" ]; hash = "{hash}";"#));
    assert!(run.succeeds().stdout.ends_with("-a-1.txt\n"));
    assert_eq!(project.read("result"), "hello");

    let program = format!(r#"url = "{url}/a~1.txt"; name = "program"; executable = true;"#);
    let stderr = fetch(program.clone()).fails(1, &["hash mismatch"]).stderr;
    let got = stderr.split_whitespace().skip_while(|word| *word != "got").nth(1).unwrap();
    fetch(format!(r#"{program} sha256 = "{got}";"#)).succeeds();
    assert_ne!(project.path("result").metadata().unwrap().permissions().mode() & 0o100, 0);
}
