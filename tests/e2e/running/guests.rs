//! Tests `store run --vm`, which runs a command in a virtual machine, and `store run --image`.

use std::fs::File;
use std::path::Path;

use rustix::process::Signal;

use crate::images::make_layout;
use crate::support::{Project, Run, STORE, Terminal, UnpackedPackage, nonce};

fn run_in_guest(project: &Project, flags: &[&str], script: &str) -> Run {
    project.store(&[&["run", "--vm"], flags, &["--", "sh", "-ec", script]].concat())
}

#[test]
fn a_command_runs_as_root_with_its_streams_files_and_status() {
    let project = Project::with_packages();
    project
        .write("data/kept", "kept")
        .write("data/changed", "old")
        .write("stdin", vec![b'\xff'; 3 << 20]);
    project
        .write("tool", "#!/bin/sh\necho \"$@\" $(id -u)\n")
        .shell("chmod +x tool; ln -s kept data/link");
    let script = r#"mknod /mnt/device c 1 3; wc -c; echo "$WORD" >&2; cat "$HOST/data/link"
        echo new > data/changed; mkdir -p data/made/deep; ln -s /etc data/made/etc; install -m 750 /dev/null data/made/deep/x"#;
    let mut command = project.command(&[
        "run",
        "--vm",
        "--input",
        "data",
        "--output",
        "data",
        "--env",
        "WORD=it's é",
        "--env",
        "HOST",
    ]);
    command.args(["--", "sh", "-ec", script]).env("HOST", &project.directory);
    let run = Run::of(command.stdin(File::open(project.path("stdin")).unwrap())).succeeds();
    assert_eq!(run.stdout, "3145728\nkept");
    assert!(run.stderr.ends_with("it's é\n"), "{}", run.stderr);
    assert_eq!(
        project.shell("cd data; cat changed; readlink made/etc; stat -c %a made/deep/x"),
        "new\n/etc\n750\n"
    );

    let failed = run_in_guest(
        &project,
        &["--input", "data", "--output", "data"],
        "echo lost > data/changed; exit 7",
    );
    assert_eq!(failed.fails(7, &["data/changed"]).stderr.lines().count(), 1);
    assert_eq!(project.store(&["run", "--vm", "--", "./tool", "a b"]).succeeds().stdout, "a b 0\n");
    project.store(&["run", "--vm", "--", "absent"]).fails(127, &["absent"]);
    run_in_guest(&project, &[], "echo c > /proc/sysrq-trigger").fails(1, &["its kernel panicked"]);
    assert_eq!(project.shell(&format!("'{STORE}' --offline run --vm -- yes | head -n 1")), "y\n");
}

#[test]
fn a_cached_command_runs_again_only_when_its_program_changes() {
    let project = Project::with_packages();
    let run = || project.store(&["run", "--vm", "--cache", "--", "./tool"]).succeeds().stdout;
    project
        .write("tool", format!("#!/bin/sh\ncat /proc/sys/kernel/random/uuid # {}\n", nonce()))
        .shell("chmod +x tool");
    let first = run();
    assert_eq!(run(), first);
    project.shell("echo >> tool");
    assert_ne!(run(), first);
}

#[test]
fn ctrl_c_reaches_a_command_on_a_terminal_and_otherwise_ends_the_machine() {
    let project = Project::with_packages();
    let script =
        "trap 'exit 9' INT; stty size; read word; echo got $word >&2; while :; do sleep 0.1; done";
    let mut terminal = Terminal::run(project.command(&["run", "--vm", "--", "sh", "-c", script]));
    terminal.expect("24 120");
    terminal.send("it\r");
    terminal.expect("got it");
    terminal.send("\x03");
    assert_eq!(terminal.status(), Some(9));
    project.interrupt(
        &["run", "--vm", "--", "sh", "-c", "echo started >&2; sleep inf"],
        "started",
        Signal::INT,
    );
}

#[test]
fn a_command_runs_in_an_image_and_so_does_a_build() {
    let project = Project::with_packages();
    let busybox =
        UnpackedPackage::new("busybox", "busybox-static").directory.join("usr/bin/busybox");
    make_layout(
        &project,
        "layout",
        &[&format!("mkdir bin; cp {} bin/sh; echo image > marker", busybox.display())],
    );
    project.write("input", "input\n");
    for (flags, user) in [(&[][..], 1000), (&["--vm"], 0)] {
        let command = [
            "--image",
            "./layout",
            "--input",
            "input",
            "--output",
            "output",
            "--",
            "sh",
            "-c",
            "cat /marker input > output; id -u",
        ];
        let run = Run::of(&mut project.command_with_mirror(&[&["run"], flags, &command].concat()))
            .succeeds();
        assert_eq!(
            (run.stdout, project.read("output")),
            (format!("{user}\n"), "image\ninput\n".into())
        );
        project.shell("rm output");
    }
    project
        .store(&["run", "--image", "./layout", "-p", "curl", "true"])
        .fails(2, &["curl is a Debian package"]);

    let package = r#"pkgs.mkDerivation { name = "a"; src = ./input; buildImage = ./layout; installPhase = "cat /marker input > $out"; }"#;
    project.store(&["build", "-E", package]).succeeds();
    assert_eq!(project.read("result"), "image\ninput\n");
    let with_curl = package.replace("src =", "buildInputs = [ pkgs.curl ]; src =");
    project.store(&["build", "-E", &with_curl]).fails(2, &["curl is a Debian package"]);
}

/// Each test of the crate needs root, and would see the other's device if they shared a machine.
const CRATE: &str = r#"fn use_root() {
    let script = "test $(uname -n) = machine && mknod /mnt/device c 1 3";
    assert!(std::process::Command::new("sh").args(["-c", script]).status().unwrap().success());
}
#[test] fn one() { use_root() }
#[test] fn two() { use_root() }
#[test] fn fails() { panic!("on purpose") }"#;

fn cargo_with_runner(project: &Project, args: &[&str]) -> Run {
    project
        .write(
            "Cargo.toml",
            "package = { name = 'a', edition = '2021' }\nlib.doctest = false\n[workspace]",
        )
        .write("src/lib.rs", CRATE);
    project.write(
        ".cargo/config.toml",
        format!(
            "target.x86_64-unknown-linux-gnu.runner = ['{STORE}', '--offline', 'run', '--vm', '--']"
        ),
    );
    let mut cargo = project.program(env!("CARGO"));
    cargo.env(
        "PATH",
        format!("{}:/usr/bin:/bin", Path::new(env!("CARGO")).parent().unwrap().display()),
    );
    Run::of(cargo.args(args))
}

#[test]
fn cargo_uses_a_guest_as_its_target_runner() {
    let project = Project::with_packages();
    let run = cargo_with_runner(&project, &["test", "--", "--skip", "two"]).fails(101, &[]);
    assert!(
        run.stdout.contains("1 passed; 1 failed") && run.stdout.contains("on purpose"),
        "{}",
        run.stdout
    );
}

#[test]
#[ignore = "it needs cargo-nextest and Go from conda-forge; run it with scripts/test --all"]
fn nextest_and_go_test_give_each_test_a_fresh_guest() {
    let project = Project::with_packages();
    let nextest = crate::support::third_party_program("conda/bin/cargo-nextest");
    project.shell(&format!("mkdir -p ../.cargo/bin; ln -s {} ../.cargo/bin", nextest.display()));
    cargo_with_runner(&project, &["nextest", "run", "--no-fail-fast"])
        .fails(100, &["2 passed, 1 failed"]);

    let test = r#"package a
import ("os"; "syscall"; "testing")
func TestRoot(t *testing.T) {
	name, _ := os.Hostname()
	if name != "machine" { t.Fatal(name) }
	if err := syscall.Mount("none", "/mnt", "tmpfs", 0, ""); err != nil { t.Fatal(err) }
	if _, err := syscall.NetlinkRIB(syscall.RTM_GETLINK, syscall.AF_UNSPEC); err != nil { t.Fatal(err) }
	if _, err := os.Stat("testdata/file"); err != nil { t.Fatal(err) }
}"#;
    project
        .write("go/go.mod", "module a\n")
        .write("go/a_test.go", test)
        .write("go/testdata/file", "")
        .shell("git init -q");
    let mut go = project.program(crate::support::third_party_program("conda/bin/go"));
    go.envs([("GOPROXY", "off"), ("GOTOOLCHAIN", "local"), ("CGO_ENABLED", "0")])
        .current_dir(project.path("go"));
    let run = Run::of(go.args([
        "test",
        "-v",
        "-exec",
        &format!("{STORE} --offline run --vm --input . --"),
    ]))
    .succeeds();
    assert!(run.stdout.contains("--- PASS: TestRoot"), "{}", run.stdout);
}
