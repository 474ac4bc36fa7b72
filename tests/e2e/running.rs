//! Tests of `store run`, which runs a command in a sandbox with declared packages, inputs and
//! outputs.

mod cached;
mod guests;

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};

use crate::support::{Project, Run, STORE, Server, nonce};

/// Runs the Bash `script` with `store run`. `flags` is split at whitespace.
fn run(project: &Project, flags: &str, script: &str) -> Run {
    let words = ["run"].into_iter().chain(flags.split_whitespace());
    project.store(&words.chain(["--", "bash", "-ec", script]).collect::<Vec<_>>())
}

/// A Bash condition that is true unless [`run_unluckily`] runs it. The command has the same
/// cache key either way, so tests use the condition to simulate a flaky command.
pub(crate) const IS_LUCKY: &str = "test $(ulimit -x) != 7";

/// Runs `store --offline` so that [`IS_LUCKY`] is false. This sets a limit on file locks, which
/// the sandboxed command inherits and Linux does not enforce.
pub(crate) fn run_unluckily(project: &Project, args: &[&str]) -> Run {
    Run::of(crate::trust::unlucky(project, STORE).arg("--offline").args(args))
}

#[test]
fn the_standard_streams_and_the_exit_status_are_passed_through() {
    let project = Project::with_packages();
    run(&project, "", "true").succeeds();
    project.write("typed", "in\n");
    let mut command = project.command(&["run", "--", "sh", "-c", "cat; echo err >&2; exit 42"]);
    let result = Run::of(command.stdin(File::open(project.path("typed")).unwrap()));
    assert_eq!((result.status, &*result.stdout, &*result.stderr), (Some(42), "in\n", "err\n"));
    run(&project, "", "kill -TERM $$").fails(143, &[]);
    project.store(&["run", "no-such-program"]).fails(127, &["no-such-program"]);
}

#[test]
fn a_package_is_a_name_a_file_or_an_expression() {
    let project = Project::with_packages();
    project.write("tool.nix", r#"{ pkgs }: pkgs.writeShellScriptBin "one" "echo 1""#);
    let expression = r#"pkgs.writeShellScriptBin "two" "echo 2""#;
    let packages = ["-p", "hello", "-p", "tool.nix", "-p", expression];
    let result =
        project.store(&[&["run"], &packages[..], &["sh", "-c", "hello; one; two"]].concat());
    assert_eq!(result.succeeds().stdout, "Hello, world!\n1\n2\n");
    run(&project, "-p helloo", "true").fails(2, &["no package 'helloo'", "'hello'"]);
    run(&project, "-p pkgs.lib", "true").fails(2, &["pkgs.lib is neither a derivation"]);
}

#[test]
fn the_command_sees_only_what_it_was_given() {
    let project = Project::with_packages();
    let secret = nonce().to_string();
    let server = Server::new(|_| Some(Vec::new()));
    project.write(".gitignore", "*.o").write("src/a.c", "a").write("src/a.o", "").write("b", "");
    project.write("../outside", "").shell("git init -q; ln -s /usr src/result");
    let script = format!(
        "echo changed >src/a.c; find . ! -type d | sort | xargs; id -un
         (: >/dev/tcp/{}) 2>/dev/null || echo no network
         echo $A $B ${{C-unset}} ${{STORE_ROOT-unset}} $TOKEN",
        server.url["http://".len()..].replace(':', "/")
    );
    let flags = "run --input src --input ../outside --env A=1=2 --env B --env C --secret-env TOKEN";
    let mut command = project.command(&flags.split(' ').collect::<Vec<_>>());
    let result = Run::of(command.args(["bash", "-c", &script]).env("B", "b").env("TOKEN", &secret));
    let expected = format!("./outside ./src/a.c\nuser\nno network\n1=2 b unset unset {secret}\n");
    assert_eq!(result.succeeds().stdout, expected);
    assert_eq!(project.read("src/a.c"), "a");

    run(&project, "--input absent", "true").fails(2, &["absent"]);
    run(&project, "--input b --input ../b", "true").fails(2, &["would be in one place"]);
    run(&project, "--secret-env TOKEN", "true").fails(2, &["TOKEN is not set"]);
    let result = run(&project, "--secret-env TOKEN=hidden", "true").fails(2, &["only the name"]);
    assert!(!result.stderr.contains("hidden"));
}

#[test]
fn outputs_are_merged_into_the_users_files() {
    let project = Project::with_packages();
    project.write("src/changed", "old").write("src/same", "").write("src/removed", "kept");
    let inode = project.path("src/same").metadata().unwrap().ino();
    let script =
        "echo new >src/changed; rm src/removed; ln -s same src/link; mkdir -p a/b src/empty
                  echo made >a/b/c; chmod 6755 a/b/c; touch stray";
    run(&project, "--input src --output src --output a/b/c", script).succeeds();
    assert_eq!(
        project.shell(
            "find * -path 'store.lock' -o -print | sort | xargs; cat src/changed src/removed a/b/c"
        ),
        "a a/b a/b/c src src/changed src/empty src/link src/removed src/same\nnew\nkeptmade\n"
    );
    assert_eq!(project.path("a/b/c").metadata().unwrap().mode() & 0o7100, 0o100);
    assert_eq!(project.path("src/same").metadata().unwrap().ino(), inode);
    assert!(project.path("src/link").is_symlink());
}

#[test]
fn a_refused_output_leaves_the_users_files_as_they_were() {
    let project = Project::with_packages();
    project.write("a", "old").write("folder/kept", "").write(".git/config", "");
    let listing = || project.shell("find . | sort; cat a");
    let before = listing();
    let cases = [
        ("--input a --output a", "exit 5", 5, "a was an input"),
        ("--output a --output b", "", 1, "did not create b"),
        ("--output a --output folder", "touch folder", 1, "folder is a directory"),
        ("--output a --output pipe", "mkfifo pipe", 1, "a socket or a pipe"),
        ("--output .", "mkdir .git; touch .git/config", 1, "is Git's"),
    ];
    for (flags, script, status, message) in cases {
        run(&project, flags, &format!("echo new >a; {script}")).fails(status, &[message]);
        assert_eq!(listing(), before);
    }
}

#[test]
fn a_failed_command_returns_its_outputs_and_status_but_replaces_no_input() {
    for cache in ["", "--cache"] {
        let project = Project::with_packages();
        project.write("src/code", "mine").write("real/named", "mine").write("report", "stale");
        project.shell("ln -s real alias; ln -s real/named link");
        let inputs = "--input src --input alias/named --input link";
        let outputs = "--output absent --output report --output src --output real --output link";
        let script = "mkdir real; mkfifo src/pipe
            echo new | tee report src/code src/log real/named real/log link; exit 5";
        let warnings = [
            "did not create absent",
            "src/code was an input",
            "real/named was an input",
            "link was an input",
            "src/pipe would be a socket or a pipe",
        ];
        run(&project, &format!("{cache} {inputs} {outputs}"), script).fails(5, &warnings);
        assert_eq!(project.shell("cat report src/log real/log"), "new\n".repeat(3));
        assert_eq!(project.shell("cat src/code real/named; readlink link"), "mineminereal/named\n");

        let killed = "echo killed >report; kill -KILL $$";
        run(&project, &format!("{cache} --output report"), killed).fails(137, &[]);
        assert_eq!(project.read("report"), "killed\n");
    }
}

#[test]
fn symlinks_created_by_the_command_are_never_followed_on_the_host() {
    let project = Project::with_packages();
    project.write("../private/file", "private");
    let private = project.home().join("private");
    let link = |to: &str, name: &str| format!("ln -s '{}{to}' {name}", private.display());
    run(&project, "--output out", &link("/file", "out")).fails(1, &["out is a link"]);
    run(&project, "--output out/file", &link("", "out")).fails(1, &["lies behind one"]);
    assert!(!project.path("out").exists());

    // Symlinks that an earlier run left are replaced, and not written through.
    let links = format!("mkdir out; {}; {}", link("", "out/a"), link("/file", "out/b"));
    run(&project, "--output out", &links).succeeds();
    run(&project, "--output out", "mkdir -p out/a; echo 1 >out/a/file; echo 2 >out/b").succeeds();
    assert_eq!(project.read("out/a/file") + &project.read("out/b"), "1\n2\n");

    // An input that lies behind a symlink in another input is copied into the sandbox, and not onto
    // itself through the symlink.
    symlink(&private, project.path("out/c")).unwrap();
    let result = run(&project, "--input out --input out/c/file", "cat out/c/file; : >out/c/file");
    assert_eq!(result.succeeds().stdout, "private");
    assert_eq!(project.read("../private/file"), "private");
    assert_eq!(fs::read_dir(&private).unwrap().count(), 1);
}
