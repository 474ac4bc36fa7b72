//! Tests `store build`: the build sandbox, output paths, error reports and parallel builds.

use std::fs;

use crate::support::{Daemon, Project, Run, STORE, Server, nonce};
use crate::timing::Gate;

/// Runs `store build` in a new project whose `default.nix` has `expression` on line 2.
///
/// The expression can use `pkgs`, `lib` and `nonce`, which is a unique number as a string. A derivation
/// that includes `nonce` is never a cache hit in the store that the tests share.
fn build_expression(expression: &str) -> (Project, Run) {
    let project = Project::with_packages();
    let head = format!("{{ pkgs, lib }}: let nonce = \"{}\"; in", nonce());
    let run = project.write("default.nix", format!("{head}\n{expression}")).store(&["build"]);
    (project, run)
}

#[test]
fn a_build_sees_only_its_inputs() {
    let server = Server::new(|_| Some(b"reached".into()));
    let (project, run) = build_expression(&format!(
        r#"pkgs.runCommand "look" {{ inherit nonce; input = pkgs.writeText "input" nonce; }} ''
          exec > $out
          ls /nix/store | cut -d- -f2- | sort | xargs
          test -e "${{toString ./.}}" || echo no project
          command -v cc || echo no compiler
          (echo >> $input || chmod u+w $input) 2>/dev/null || echo input is read-only
          touch /usr/x 2>/dev/null || echo root is read-only
          (: > /dev/tcp/{}) 2>/dev/null || echo no network
          echo ''${{STORE_ROOT-no variables}} $(id -un)
          ${{pkgs.hello}}/bin/hello
        ''"#,
        server.url["http://".len()..].replace(':', "/")
    ));
    let run = run.succeeds();
    let expected = "debian-bash debian-hello input look setup.sh\nno project\nno compiler\n\
                    input is read-only\nroot is read-only\nno network\nno variables nixbld\nHello, world!\n";
    assert_eq!(project.read("result"), expected);
    assert_eq!(
        fs::read_link(project.path("result")).unwrap().to_str().unwrap(),
        run.stdout.trim_end()
    );
}

#[test]
fn a_failed_build_reports_its_source_position_and_the_end_of_its_log() {
    let (project, run) = build_expression(
        "pkgs.mkDerivation {\n name = \"bad\"; buildCommand = \"seq 100; touch $out; exit 4\"; }",
    );
    let run =
        run.fails(1, &["default.nix:3: building bad failed: exit status 4", "| 81\n", "| 100\n"]);
    assert!(!run.stderr.contains("| 80\n") && !project.path("result").exists());
    let log = run.stderr.rsplit_once("log is in ").unwrap().1.trim_end();
    assert_eq!(fs::read_to_string(log).unwrap().lines().count(), 100);
    build_expression("pkgs.runCommand \"lazy\" { } \"true\"")
        .1
        .fails(1, &["it did not create $out"]);
}

#[test]
fn a_hash_mismatch_reports_the_expected_and_the_actual_hash() {
    let wrong = "sha256-AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";
    let right = "sha256-LPJNul+wow4m6DsqxbninhsWHlwfp0JecwQzYpOLmCQ=";
    let fixed_output = |hash| {
        format!(
            r#"pkgs.runCommand "fixed" {{ outputHash = "{hash}"; outputHashMode = "flat"; }} "printf hello > $out""#
        )
    };
    build_expression(&fixed_output(wrong))
        .1
        .fails(1, &["default.nix:2", "hash mismatch", wrong, right]);
    let (project, run) = build_expression(&fixed_output(right));
    run.succeeds();
    assert_eq!(project.read("result"), "hello");
}

/// `specs/nix-paths.txt` lists the paths that Nix 2.26 gives the derivations in `specs/nix-paths.nix`.
#[test]
fn plain_and_content_addressed_derivations_get_the_same_paths_as_in_nix() {
    let (project, run) = build_expression(include_str!("specs/nix-paths.nix"));
    let names: Vec<_> = run
        .succeeds()
        .stdout
        .lines()
        .map(|line| line.rsplit('/').next().unwrap().to_owned())
        .collect();
    assert_eq!(names, include_str!("specs/nix-paths.txt").lines().collect::<Vec<_>>());
    assert_eq!(project.read("result-2/self"), format!("/nix/store/{}\n", names[2]));
    assert_eq!(project.read("result-2-dev"), format!("/nix/store/{}\n", names[2]));
}

#[test]
fn a_library_built_from_source_links_and_runs_with_its_debian_dependencies() {
    let project = Project::with_packages();
    project.write("lib/sum.h", "unsigned long sum(void);");
    project.write(
        "lib/sum.c",
        "#include <zlib.h>\nunsigned long sum(void) { return crc32(0, (void *)\"a\", 1); }",
    );
    project.write(
        "lib/Makefile",
        "libsum.so: sum.c\n\tcc -shared -fPIC -o $@ $< -lz\ninstall:\n\
         \tinstall -Dt $(PREFIX)/lib libsum.so\n\tinstall -Dt $(PREFIX)/include sum.h\n",
    );
    project.write(
        "main.c",
        "#include <stdio.h>\n#include <sum.h>\nint main(void) { printf(\"%lx\", sum()); }",
    );
    project.write(
        "default.nix",
        r#"{ pkgs }: let
          sum = pkgs.mkDerivation { pname = "sum"; version = "1"; src = ./lib; buildInputs = [ pkgs.zlib1g-dev ]; };
          main = pkgs.mkDerivation {
            name = "main"; src = ./main.c; buildInputs = [ sum ];
            installPhase = "mkdir -p $out/bin; cc -o $out/bin/main main.c -lsum";
          };
        in pkgs.runCommand "use" { nativeBuildInputs = [ main ]; } "test -e /usr/include/zlib.h; main > $out""#,
    );
    project.store(&["build"]).succeeds();
    assert_eq!(project.read("result"), "e8b7be43");
}

#[test]
fn run_time_packages_propagate_from_file_and_directory_outputs() {
    for script in ["touch $out", "mkdir $out; exit 0"] {
        let made = format!(r#"pkgs.runCommand "a" {{ buildInputs = [ pkgs.hello ]; }} "{script}""#);
        let (project, run) =
            build_expression(&format!(r#"pkgs.runCommand "b" {{ a = {made}; }} "hello > $out""#));
        run.succeeds();
        assert_eq!(project.read("result"), "Hello, world!\n");
    }
}

#[test]
fn a_symlink_in_an_output_does_not_make_the_builder_read_host_files() {
    let project = Project::with_packages();
    // `store` reads an input's run-time packages from its file `nix-support/debian-packages`. If it
    // followed the symlink to this file on the host, the invalid contents would fail the build.
    project.write("private/debian-packages", "NOT=a-package");
    let link = r#"pkgs.runCommand "a" { to = toString ./private; } "mkdir $out; ln -s \"$to\" $out/nix-support""#;
    project
        .store(&["build", &format!(r#"pkgs.runCommand "b" {{ a = {link}; }} "touch $out""#)])
        .succeeds();
}

#[test]
fn evaluation_does_not_read_host_files_in_place_of_a_debian_package() {
    let read = r#"builtins.readFile "${pkgs.bash}/lib/os-release""#;
    Project::with_packages().store(&["eval", read]).fails(2, &["cannot be read while evaluating"]);
}

#[test]
fn lock_accepts_a_target_that_is_an_indirect_input_of_another_target() {
    let chain = r#"let on = a: pkgs.runCommand "link" { inherit a; } "echo $a > $out";
                   in rec { a = on ""; d = on (on (on a)); }"#;
    Project::with_packages().store(&["lock", "--locked", chain]).succeeds();
}

#[test]
fn a_source_directory_excludes_git_ignored_files_and_result_links() {
    let project = Project::with_packages();
    project
        .write(".gitignore", "*.o\n/build\n")
        .write("a.c", "")
        .write("a.o", "")
        .write("build/x", "");
    project.write("kept.o", "").write(
        "default.nix",
        r#"{ pkgs }: pkgs.stdenvNoCC.mkDerivation { name = "list"; src = ./.; installPhase = "ls -A | xargs > $out"; }"#,
    );
    Run::of(project.program("sh").args(["-c", "git init -q && git add -f kept.o"])).succeeds();
    project.store(&["build"]).succeeds();
    assert_eq!(project.read("result"), ".gitignore a.c default.nix kept.o\n");
    assert_eq!(project.store(&["build"]).succeeds().stderr, "");
}

/// The server answers only when both builds have sent a request, so neither build gets an answer
/// until the other has started.
#[test]
fn independent_builds_run_in_parallel() {
    let barrier = std::sync::Barrier::new(2);
    let server = Server::new(move |_| {
        barrier.wait();
        Some(Vec::new())
    });
    let project = Project::with_packages();
    let address = server.url["http://".len()..].replace(':', "/");
    let expression = format!(
        r#"map (name: pkgs.runCommand "${{name}}{}" {{ outputHash = builtins.hashString "sha256" ""; outputHashMode = "flat"; }} ''
          exec 3<>/dev/tcp/{address}; printf 'GET / HTTP/1.1\n\n' >&3; read -t 60 <&3; touch $out
        '') [ "a" "b" ]"#,
        nonce()
    );
    assert_eq!(project.store(&["build", "-j2", "-E", &expression]).succeeds().work().len(), 2);
}

#[test]
fn concurrent_commands_that_build_one_derivation_get_the_same_output() {
    let project = Project::with_packages();
    let gate = Gate::new();
    let expression = format!(
        r#"pkgs.runCommand "once" {{ }} "{}; cat /proc/sys/kernel/random/uuid > $out""#,
        gate.bash()
    );
    let start = |link: &str| {
        let mut command = project.command(&["build", "-o", link, &expression]);
        Daemon::start(&mut command, project.path(format!("{link}.log")))
    };
    let mut first = start("first");
    first.wait_until("the build runs", |_| gate.is_reached());
    let mut second = start("second");
    second.wait_until("the second command waits for the first", |second| {
        second.output().contains("waiting for another command")
    });
    let statuses = gate.open_during(|| [first.status(), second.status()]);
    assert_eq!(statuses, [Some(0); 2], "{}{}", first.output(), second.output());
    assert_eq!(project.read("first"), project.read("second"));
}

#[test]
fn keep_going_builds_the_other_targets_after_a_failure() {
    let project = Project::with_packages();
    let expression = format!(
        r#"[ (pkgs.runCommand "bad" {{ }} "false") (pkgs.runCommand "good" {{ }} "echo {} > $out") ]"#,
        nonce()
    );
    assert_eq!(
        project.store(&["build", "-j1", &expression]).fails(1, &[]).work(),
        ["building bad"]
    );
    project.store(&["build", "-j1", "-k", &expression]).fails(1, &["building bad failed"]);
    assert!(project.path("result-2").exists());
}

#[test]
fn build_and_doctor_name_the_fix_when_user_namespaces_are_disabled() {
    let project = Project::with_packages();
    let without_user_namespaces = |args: &[&str]| {
        let mut command = project.program("unshare");
        let script = "echo 0 > /proc/sys/user/max_user_namespaces && exec \"$@\"";
        Run::of(
            command
                .args(["--map-root-user", "sh", "-c", script, "-", STORE, "--offline"])
                .args(args),
        )
    };
    let fix = "sysctl -w user.max_user_namespaces=";
    let expression = format!(r#"pkgs.writeText "text" "{}""#, nonce());
    without_user_namespaces(&["build", &expression])
        .fails(3, &["this host forbids the sandbox", fix]);
    assert!(without_user_namespaces(&["doctor"]).fails(3, &["sandbox"]).stdout.contains(fix));
}
