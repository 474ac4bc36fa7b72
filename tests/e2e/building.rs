//! `store build`

use std::fs;
use std::process::Stdio;

use crate::support::{Project, Run, STORE, Server, nonce};

fn build(expression: &str) -> (Project, Run) {
    let project = Project::with_packages();
    let head = format!("{{ pkgs, lib }}: let nonce = \"{}\"; in", nonce());
    let run = project.write("default.nix", format!("{head}\n{expression}")).store(&["build"]);
    (project, run)
}

#[test]
fn a_build_sees_only_its_inputs() {
    let server = Server::new(|_| Some(b"reached".into()));
    let (project, run) = build(&format!(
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
fn a_failed_build_shows_where_it_is_written_and_the_end_of_its_log() {
    let (project, run) = build(
        "pkgs.mkDerivation {\n name = \"bad\"; buildCommand = \"seq 100; touch $out; exit 4\"; }",
    );
    let run =
        run.fails(1, &["default.nix:3: building bad failed: exit status 4", "| 81\n", "| 100\n"]);
    assert!(!run.stderr.contains("| 80\n") && !project.path("result").exists());
    let log = run.stderr.rsplit_once("log is in ").unwrap().1.trim_end();
    assert_eq!(fs::read_to_string(log).unwrap().lines().count(), 100);
    build("pkgs.runCommand \"lazy\" { } \"true\"").1.fails(1, &["it did not create $out"]);
}

#[test]
fn a_wrong_hash_shows_both() {
    let wrong = "sha256-AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";
    let right = "sha256-LPJNul+wow4m6DsqxbninhsWHlwfp0JecwQzYpOLmCQ=";
    let fixed = |hash| {
        format!(
            r#"pkgs.runCommand "fixed" {{ outputHash = "{hash}"; outputHashMode = "flat"; }} "printf hello > $out""#
        )
    };
    build(&fixed(wrong)).1.fails(1, &["default.nix:2", "hash mismatch", wrong, right]);
    let (project, run) = build(&fixed(right));
    run.succeeds();
    assert_eq!(project.read("result"), "hello");
}

/// The paths are those that Nix 2.26 gives.
#[test]
fn plain_and_content_addressed_derivations_have_nixs_paths() {
    let (project, run) = build(include_str!("specs/nix-paths.nix"));
    let names: Vec<_> =
        run.succeeds().stdout.lines().map(|l| l.rsplit('/').next().unwrap().to_owned()).collect();
    assert_eq!(names, include_str!("specs/nix-paths.txt").lines().collect::<Vec<_>>());
    assert_eq!(project.read("result-2/self"), format!("/nix/store/{}\n", names[2]));
    assert_eq!(project.read("result-2-dev"), format!("/nix/store/{}\n", names[2]));
}

#[test]
fn a_library_of_our_own_links_and_runs_with_its_debian_packages() {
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
fn run_time_packages_follow_an_output_of_any_shape() {
    for script in ["touch $out", "mkdir $out; exit 0"] {
        let made = format!(r#"pkgs.runCommand "a" {{ buildInputs = [ pkgs.hello ]; }} "{script}""#);
        let (project, run) =
            build(&format!(r#"pkgs.runCommand "b" {{ a = {made}; }} "hello > $out""#));
        run.succeeds();
        assert_eq!(project.read("result"), "Hello, world!\n");
    }
}

#[test]
fn a_link_in_an_output_does_not_lead_the_builder_to_the_hosts_files() {
    let project = Project::with_packages();
    project.write("private/debian-packages", "NOT=a-package");
    let link = r#"pkgs.runCommand "a" { to = toString ./private; } "mkdir $out; ln -s \"$to\" $out/nix-support""#;
    project
        .store(&["build", &format!(r#"pkgs.runCommand "b" {{ a = {link}; }} "touch $out""#)])
        .succeeds();
}

#[test]
fn evaluation_does_not_take_the_hosts_files_for_debians() {
    let read = r#"builtins.readFile "${pkgs.bash}/lib/os-release""#;
    Project::with_packages().store(&["eval", read]).fails(2, &["cannot be read while evaluating"]);
}

#[test]
fn a_target_of_lock_may_be_a_distant_input_of_another() {
    let chain = r#"let on = a: pkgs.runCommand "link" { inherit a; } "echo $a > $out";
                   in rec { a = on ""; d = on (on (on a)); }"#;
    Project::with_packages().store(&["lock", "--locked", chain]).succeeds();
}

#[test]
fn a_source_leaves_out_what_is_not_source() {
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

/// Each build can end only once the other has started.
#[test]
fn builds_run_side_by_side() {
    let barrier = std::sync::Barrier::new(2);
    let server = Server::new(move |_| Some(barrier.wait()).map(|_| Vec::new()));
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
fn two_commands_that_want_one_thing_build_it_once() {
    let project = Project::with_packages();
    let expression =
        format!(r#"pkgs.runCommand "once" {{ n = "{}"; }} "sleep 1; date +%N > $out""#, nonce());
    let start = || {
        let mut command = project.command(&["build", "--no-link", &expression]);
        command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap()
    };
    let [a, b] = [start(), start()].map(|child| child.wait_with_output().unwrap());
    assert!(a.status.success() && b.status.success());
    assert_eq!(a.stdout, b.stdout);
}

#[test]
fn keep_going_builds_what_it_can() {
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
fn a_host_that_forbids_sandboxes_builds_nothing() {
    let project = Project::with_packages();
    let forbidding = |args: &[&str]| {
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
    forbidding(&["build", &expression]).fails(3, &["this host forbids the sandbox", fix]);
    assert!(forbidding(&["doctor"]).fails(3, &["sandbox"]).stdout.contains(fix));
}
