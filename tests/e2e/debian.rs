//! Mirrors, the keyring and the lock.

use std::fs;

use crate::support::{DEAD_MIRROR, Project, Run, Server, assert_sound, fixture};

/// Downloads and unpacks one small package.
const HELLO: &str = r#"(import <store/pkgs/debian.nix>).tree { name = "hello"; packages = "hello"; only = "hello"; }"#;

fn locked_project() -> Project {
    let project = Project::empty();
    fs::copy(&fixture().lock, project.path("store.lock")).unwrap();
    project
}

fn live_mirrors() -> String {
    fixture().mirrors(&Server::of_folder(&fixture().mirror).url)
}

#[test]
fn an_unreachable_mirror_is_named_without_its_password() {
    let project = Project::empty();
    let mirror = DEAD_MIRROR.replace("//", "//me:secret@");
    let run = project.store(&["build", "pkgs.hello", "--mirrors", &mirror]);
    let run =
        run.fails(3, &["cannot get Debian's list of packages", "127.0.0.1:1", "STORE_MIRRORS"]);
    assert!(!run.stderr.contains("secret") && !project.path("store.lock").exists());

    let run = locked_project().store(&["build", HELLO, "--mirrors", &mirror]);
    let run = run.fails(3, &["downloading hello_", "127.0.0.1:1"]);
    assert!(!run.stderr.contains("secret"));
}

#[test]
fn wrong_bytes_are_refused_and_the_next_mirror_is_tried() {
    let project = locked_project();
    let file = fixture().file_of("hello");
    let liar = Server::new(move |path| (path == file).then(|| b"not hello".into()));
    let lying = fixture().mirrors(&liar.url);
    project
        .store(&["build", HELLO, "--mirrors", &lying])
        .fails(1, &["hash mismatch", "store.lock"]);
    assert_sound(&project.root);

    let empty = fixture().mirrors(&Server::new(|_| None).url);
    project.store(&["build", HELLO, "--mirrors", &empty]).fails(3, &["404", "lock --update"]);

    project
        .store(&["build", HELLO, "--mirrors", &format!("{lying} {}", live_mirrors())])
        .succeeds();
    assert!(project.path("result/usr/bin/hello").exists());
}

#[test]
fn a_host_without_apt_can_use_a_lock() {
    let (project, mirrors) = (locked_project(), live_mirrors());
    let without_apt = |args: &[&str]| {
        Run::of(project.command(args).env("PATH", "/nowhere").env("STORE_MIRRORS", &mirrors))
    };
    without_apt(&["build", HELLO]).succeeds();
    assert!(project.path("result/usr/bin/hello").exists());
    let version = fixture().packages()["hello"]["version"].as_str().unwrap().to_owned();
    assert_eq!(without_apt(&["eval", "--raw", "pkgs.hello.version"]).succeeds().stdout, version);
    without_apt(&["build", &HELLO.replace("hello", "jq")]).fails(3, &["no apt", "store lock"]);
}

#[test]
fn lists_that_the_keyring_did_not_sign_are_refused() {
    let (project, mirrors) = (Project::empty(), live_mirrors());
    let eval = |keyring| {
        project.store(&["eval", "pkgs.hello.name", "--mirrors", &mirrors, "--keyring", keyring])
    };
    eval("/usr/share/keyrings/debian-archive-removed-keys.gpg")
        .fails(3, &["not signed", "STORE_KEYRING"]);
    eval("missing.gpg").fails(3, &["missing.gpg", "debian-archive-keyring"]);
}

#[test]
fn a_lock_grows_without_moving_what_it_pins_until_it_is_updated() {
    let (project, mirrors) = (Project::empty(), format!("{DEAD_MIRROR} {}", live_mirrors()));
    let store = |args: &[&str]| Run::of(project.command(args).env("STORE_MIRRORS", &mirrors));
    fs::create_dir(project.path(".git")).unwrap();
    project.write("default.nix", r#"{ pkgs }: pkgs.runCommand "a" { } "${pkgs.hello}""#);
    store(&["lock", "--locked"]).fails(2, &["--locked", "hello"]);
    store(&["lock", "--offline", "--root", "../other"]).fails(3, &["--offline"]);
    let run = store(&["lock"]).succeeds();
    assert!(run.work().iter().all(|line| line.starts_with("pinning")), "{}", run.stderr);

    // As if it had been pinned to a version that the mirror has dropped since.
    let version = store(&["eval", "--raw", "pkgs.hello.version"]).succeeds().stdout;
    project.edit("store.lock", &format!("version = \"{version}\""), "version = \"1.0-1\"");
    project
        .write("sub/spec.nix", r#"{ pkgs }: pkgs.runCommand "b" { } "${pkgs.hello} ${pkgs.jq}""#);
    store(&["lock", "sub/spec.nix"]).succeeds();
    let lock = project.read("store.lock");
    assert!(lock.contains("[packages.jq]") && lock.contains("version = \"1.0-1\""));
    assert!(!project.path("sub/store.lock").exists());
    store(&["lock", "--locked", "sub/spec.nix"]).succeeds();

    let run = store(&["lock", "--update"]).succeeds();
    assert!(run.stdout.starts_with(&format!("hello 1.0-1 -> {version}\n")), "{}", run.stdout);
    assert!(project.read("store.lock").contains("[packages.jq]"));
}

#[test]
fn packages_that_conflict_are_named() {
    let project = Project::with_packages();
    let before = project.read("store.lock");
    let both = r#"with pkgs; runCommand "x" { } "${postfix} ${exim4-daemon-light}""#;
    project
        .store(&["build", both])
        .fails(2, &["cannot install these packages together", "Conflicts"]);
    assert_eq!(project.read("store.lock"), before);
}
