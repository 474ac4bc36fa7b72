//! Tests `store run --vm`, which runs a command in a virtual machine, and `store run --image`.

use std::fs::File;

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
    let script = r#"mknod /mnt/device c 1 3; mount -t tmpfs none /mnt; test -e /sys/kernel/tracing/trace
        mkdir /sys/fs/bpf/pinned /sys/fs/cgroup/group; wc -c; echo "$WORD" >&2; cat "$HOST/data/link"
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

    run_in_guest(
        &project,
        &["--output", "new/a", "--output", "new/b"],
        "mkdir new; echo a > new/a; echo b > new/b",
    )
    .succeeds();
    assert_eq!(project.shell("cat new/*"), "a\nb\n");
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
