//! `mkDerivation` on each build system, `fetchurl` and `localDeb`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::support::{DEAD_MIRROR, Project, Run, STORE, Server, nonce};

mod compressed;
pub(crate) mod local;

/// Holds a copy of `packaging/projects`.
fn projects() -> Project {
    let project = Project::with_packages();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/e2e/packaging/projects/.");
    Run::of(project.program("cp").arg("-R").arg(folder).arg(".")).succeeds();
    project
}

/// Builds an expression that has `pkgs` and the attributes of default.nix in scope.
fn build(project: &Project, expression: &str) -> Run {
    let head = "{ pkgs, lib }: with pkgs; with import ./. { inherit pkgs; };";
    project.write("it.nix", format!("{head}\n{expression}")).store(&["build", "it.nix"])
}

/// All but folders and `nix-support`.
fn files(project: &Project, link: &str) -> String {
    project.shell(&format!("cd {link}; find * ! -type d ! -path 'nix-support/*' | sort | xargs"))
}

#[test]
fn a_chain_of_libraries_runs_in_a_build_and_a_guest_and_outlasts_new_comments() {
    let project = projects();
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
    let project = projects();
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
        assert_eq!(files(&project, link).trim_end(), listing);
    }
    // What only runs needs no headers, and no program looks for libraries in the current folder.
    let script = "ls /nix/store; readelf -d ${two}/bin/two";
    build(&project, &format!(r#"runCommandCC "look" {{ }} "({script}) >$out""#)).succeeds();
    let seen = project.read("result");
    assert!(seen.contains("-two-lib/lib") && !seen.contains("-one-dev"), "{seen}");
    assert!(["-two-dev", "[:", "::", ":]"].iter().all(|part| !seen.contains(part)), "{seen}");
}

#[test]
fn outputs_that_refer_to_each_other_are_named_with_their_files() {
    let package = r#"stdenvNoCC.mkDerivation { name = "ring"; outputs = [ "out" "lib" ];
        installPhase = "mkdir -p $out/bin $out/lib; echo $lib >$out/bin/a; echo $out >$out/lib/b"; }"#;
    build(&projects(), package).fails(1, &["refer to each other: $lib/lib/b and $out/bin/a"]);
}

#[test]
fn a_missing_tool_is_named() {
    let project = projects();
    let cases = [
        ("autotools", "pkgs.autoconf pkgs.automake pkgs.libtool pkgs.pkgconf"),
        ("cmake", "pkgs.cmake"),
        ("meson", "pkgs.meson"),
        ("cargo", "pkgs.cargo"),
    ];
    for (folder, tools) in cases {
        build(&project, &format!(r#"mkDerivation {{ name = "a"; src = ./{folder}; }}"#))
            .fails(1, &["it.nix:2", &format!("hint: add {tools} to nativeBuildInputs")]);
    }
    fs::remove_dir_all(project.path("cargo/vendor")).unwrap();
    build(&project, "five").fails(1, &["run `cargo vendor`"]);
}

#[test]
fn a_package_with_scripts_of_its_own_is_left_to_them() {
    let project = projects();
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
fn archives_are_unpacked_with_times_that_regenerate_nothing() {
    let project = projects();
    let release = r#"build { name = "release"; src = ./autotools; dontBuild = true; doCheck = false;
        installPhase = ''
          make distdir; mkdir $out
          touch -d 2001-01-01 one-1/{aclocal.m4,configure,Makefile.in}; touch one-1/{configure.ac,Makefile.am}
          for kind in gz bz2 xz zst; do tar -caf $out/one.tar.$kind one-1; done
          python3 -m zipfile -c $out/one.zip one-1
        ''; }"#;
    build(&project, release).succeeds();
    project.shell("cp result/one.* .");
    // This root has no Automake.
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
    let project = projects();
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
fn attributes_can_be_overridden_in_both_ways() {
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
fn debugging_information_stays_unless_it_is_to_be_stripped() {
    let project = projects();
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
    let ([a, b], [c, d]) = (paths(""), paths("dontStrip = false;"));
    assert!(a != b && c == d);
}

/// The script plays both parts: a build that fails, and a shell that takes it up.
#[test]
fn a_failed_build_leaves_its_state_for_a_shell() {
    let project = projects();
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
    let server = Server::new(|path| path.starts_with("a~1.txt").then(|| b"hello".into()));
    let (project, url) = (Project::with_packages(), &server.url);
    let root = project.home().join("root");
    let fetch = |attributes: String| {
        project.write("default.nix", format!("{{ pkgs }}: pkgs.fetchurl {{\n{attributes} }}"));
        let mut command = project.program(STORE);
        Run::of(command.arg("build").env("STORE_ROOT", &root).env("STORE_MIRRORS", DEAD_MIRROR))
    };
    let hash = "sha256-LPJNul+wow4m6DsqxbninhsWHlwfp0JecwQzYpOLmCQ=";
    for missing in ["", r#"hash = "";"#] {
        fetch(format!(r#"url = "{url}/a~1.txt"; {missing}"#)).fails(1, &["default.nix:2", hash]);
    }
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
