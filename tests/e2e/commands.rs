//! `eval`, `add`, `mount` and `doctor`, and the settings.

use std::fs;
use std::path::Path;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Project, Run, Server, eventually, fixture};

#[test]
fn eval_takes_files_folders_expressions_and_arguments() {
    let project = Project::empty();
    project
        .write("sub/default.nix", "{ n ? 1, s ? \"\", lib }: { a.b = lib.range n 3; inherit s; }");
    let cases: [(&[&str], &str); 9] = [
        (&["1 + 1"], "2\n"),
        (&["sub"], "{ a = { b = [ 1 2 3 ]; }; s = \"\"; }\n"),
        (&["sub/default.nix", "-A", "a.b", "--arg", "n", "1 + 1", "--json"], "[2,3]\n"),
        (&["sub", "-A", "s", "--argstr", "s", "-x", "--raw"], "-x"),
        (&["-E", "{ x ? 1 }: x"], "<LAMBDA>\n"),
        (&["-I", "mine=sub", "builtins.isFunction (import <mine>)"], "true\n"),
        (&["lib.toList 1"], "[ 1 ]\n"),
        (&["map lib.sanitizeDerivationName [ \".\" \"..x y.\" ]"], "[ \"unknown\" \"x-y.\" ]\n"),
        (&["import (builtins.toFile \"x\" \"7\")", "--read-only"], "7\n"),
    ];
    for (args, expected) in cases {
        assert_eq!(
            project.store(&[&["eval"], args].concat()).succeeds().stdout,
            expected,
            "{args:?}"
        );
    }
    assert_eq!(store_core::Store::open(&project.root).unwrap().paths().unwrap(), []);
    project.store(&["eval", "nothing.nix"]).fails(2, &["cannot read nothing.nix"]);
    project.store(&["eval", "--pure", "builtins.readFile /etc/passwd"]).fails(2, &["pure"]);
    project.store(&["build", "1"]).fails(2, &["nothing to build"]);
    project.store(&["evil"]).fails(2, &["eval"]);
}

#[test]
fn a_spec_that_is_given_to_the_wrong_command_leads_to_the_right_one() {
    let project = Project::with_packages();
    let (test, script) = ("{ testScript = \"pass\"; }", "{ actions.a.run = \"true\"; }");
    for (command, spec, right) in [
        ("converge", test, "store vm"),
        ("vm", script, "store converge"),
        ("forks", script, "store converge"),
        ("stubs", "pkgs.writeText \"a\" \"\"", "store build"),
    ] {
        project.store(&[command, spec]).fails(2, &[right]);
    }
    project.store(&["vm", "-j", "0"]).fails(2, &["give a number from 1"]);
}

#[test]
fn only_suite_takes_testcovs_flags() {
    let run = Project::with_packages().store(&["run", "--", "echo", "suite", "-32"]);
    assert_eq!(run.succeeds().stdout, "suite -32\n");
}

#[test]
fn add_gives_nixs_path_and_keeps_equal_files_once() {
    use std::os::unix::fs::MetadataExt;
    let project = Project::empty();
    project.write("tree/a", "hello\n").write("tree/sub/b", "hello\n").write("a b.txt", "hello\n");
    let added = project.store(&["add", "tree/", "a b.txt"]).succeeds().stdout;
    let [tree, file] = added.lines().map(Path::new).collect::<Vec<_>>()[..] else {
        panic!("{added}")
    };
    assert!(tree.ends_with("amn3hr781iwbb04dq44lldvhmvwrmz5n-tree"), "{added}");
    let inodes =
        [tree.join("a"), tree.join("sub/b"), file.into()].map(|f| f.metadata().unwrap().ino());
    assert_eq!(inodes, [inodes[0]; 3]);
    let json = project.store(&["add", "--json", "tree"]).succeeds().json();
    assert_eq!(json[0]["path"], "/nix/store/amn3hr781iwbb04dq44lldvhmvwrmz5n-tree");
    assert_eq!(json[0]["realPath"], tree.to_str().unwrap());
    project.store(&["add", "missing"]).fails(2, &["cannot read missing"]);
}

#[test]
fn a_mount_shows_a_closure_and_goes_with_its_process() {
    let project = Project::empty();
    project.write("shown", "hello").write("hidden", "other");
    let shown = project.store(&["add", "shown"]).succeeds().stdout;
    project.store(&["add", "hidden"]).succeeds();
    std::os::unix::fs::symlink(shown.trim_end(), project.path("link")).unwrap();
    let folder = project.path("mount");
    fs::create_dir(&folder).unwrap();
    project.store(&["mount", "mount", "hidden"]).fails(2, &["hidden is not in the store"]);
    store_fuse::check_fuse().unwrap();

    let count = || fs::read_dir(&folder).map(Iterator::count).ok();
    for (signal, paths, objects) in [(Signal::INT, &["link"][..], 1), (Signal::KILL, &[], 2)] {
        let mut command = project.command(&[&["mount", "mount"], paths].concat());
        let mut mount = command.stderr(Stdio::null()).spawn().unwrap();
        eventually("it is mounted", || count() == Some(objects));
        let file = folder.join(Path::new(shown.trim_end()).file_name().unwrap());
        assert_eq!(fs::read(&file).unwrap(), b"hello");
        assert!(fs::write(&file, "").is_err());
        kill_process(Pid::from_child(&mount), signal).unwrap();
        assert_eq!(mount.wait().unwrap().success(), signal == Signal::INT);
        eventually("it is unmounted", || count() == Some(0));
    }
}

#[test]
fn doctor_tells_a_ready_host_from_one_without_a_mirror() {
    let project = Project::empty();
    let mirrors = fixture().mirrors(&Server::of_folder(&fixture().mirror).url);
    let findings = project.store(&["doctor", "--json", "--mirrors", &mirrors]).succeeds().json();
    let checks: Vec<_> =
        findings.as_array().unwrap().iter().map(|f| f["check"].as_str().unwrap()).collect();
    assert_eq!(
        checks,
        ["store", "sandbox", "apt", "keyring", "mirror", "kvm", "fuse", "containers"]
    );
    let run = project.store(&["doctor"]).fails(3, &["not ready: mirror"]);
    assert!(run.stdout.contains("STORE_MIRRORS"), "{}", run.stdout);
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let project = Project::empty();
    project
        .write("file", "")
        .write("../.config/store/config.toml", "\u{feff}root = \"~/from-file\"\r\n");
    let root_of = |command: &mut std::process::Command| {
        let added = Run::of(command).succeeds().stdout;
        added.rsplit('/').nth(2).unwrap().to_owned()
    };
    assert_eq!(root_of(project.command(&["add", "file"]).env_remove("STORE_ROOT")), "from-file");
    assert_eq!(root_of(&mut project.command(&["add", "file"])), "root");
    assert_eq!(
        root_of(&mut project.command(&["add", "file", "--root", "../from-flag"])),
        "from-flag"
    );
    project.store(&["add", "file", "--root", "."]).fails(2, &["is not a store, nor empty"]);
    project.write("../.config/store/config.toml", "\nmirror = []");
    project.store(&["add", "file"]).fails(2, &["config.toml", "line 2", "mirrors"]);
    for (text, cause) in [
        (&b"root = \"$HOME/store\""[..], "no variable is expanded"),
        (b"root = \"\"", "is empty"),
        (b"# caf\xe9", "save it as UTF-8"),
    ] {
        project.write("../.config/store/config.toml", text);
        project.store(&["add", "file"]).fails(2, &["config.toml", cause]);
    }
}
