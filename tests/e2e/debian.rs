//! Tests how `store` gets Debian packages: mirrors, signature checks with the keyring, and the
//! versions pinned in `store.lock`.
//!
//! The *fixture* is the set of packages that all tests share, with a partial copy of the mirror.

use std::fs;

use crate::support::{DEAD_MIRROR, Project, Run, Server, assert_store_verifies, fixture};

/// An expression that downloads and unpacks one small package.
const HELLO: &str = r#"(import <store/pkgs/debian.nix>).tree { name = "hello"; packages = "hello"; only = "hello"; }"#;

/// Creates a project with an empty store and a `store.lock` that pins the fixture's packages.
fn locked_project() -> Project {
    let project = Project::empty();
    fs::copy(&fixture().lock, project.path("store.lock")).unwrap();
    project
}

/// Serves the fixture's copy of the Debian mirror on loopback, and returns the value for
/// `--mirrors`.
fn live_mirrors() -> String {
    fixture().mirrors(&Server::for_directory(&fixture().mirror).url)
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
fn a_package_with_the_wrong_hash_is_rejected_and_the_next_mirror_is_tried() {
    let project = locked_project();
    let file = fixture().file_of("hello");
    let corrupt_server =
        Server::new(move |path| if path == file { Some(b"not hello".into()) } else { None });
    let corrupt_mirrors = fixture().mirrors(&corrupt_server.url);
    project
        .store(&["build", HELLO, "--mirrors", &corrupt_mirrors])
        .fails(1, &["hash mismatch", "store.lock"]);
    assert_store_verifies(&project.store_directory);

    let empty_mirrors = fixture().mirrors(&Server::new(|_| None).url);
    project
        .store(&["build", HELLO, "--mirrors", &empty_mirrors])
        .fails(3, &["404", "lock --update"]);

    project
        .store(&["build", HELLO, "--mirrors", &format!("{corrupt_mirrors} {}", live_mirrors())])
        .succeeds();
    assert!(project.path("result/usr/bin/hello").exists());
}

#[test]
fn a_host_without_apt_can_use_a_lock() {
    let project = locked_project();
    let mirrors = live_mirrors();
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
fn package_lists_that_are_not_signed_by_the_keyring_are_rejected() {
    let project = Project::empty();
    let mirrors = live_mirrors();
    let eval = |keyring| {
        project.store(&["eval", "pkgs.hello.name", "--mirrors", &mirrors, "--keyring", keyring])
    };
    eval("/usr/share/keyrings/debian-archive-removed-keys.gpg")
        .fails(3, &["not signed", "STORE_KEYRING"]);
    eval("missing.gpg").fails(3, &["missing.gpg", "debian-archive-keyring"]);
}

#[test]
fn adding_packages_to_a_lock_keeps_its_pinned_versions_until_an_update() {
    let project = Project::empty();
    let mirrors = format!("{DEAD_MIRROR} {}", live_mirrors());
    let store = |args: &[&str]| Run::of(project.command(args).env("STORE_MIRRORS", &mirrors));
    fs::create_dir(project.path(".git")).unwrap();
    project.write("default.nix", r#"{ pkgs }: pkgs.runCommand "a" { } "${pkgs.hello}""#);
    store(&["lock", "--locked"]).fails(2, &["--locked", "hello"]);
    store(&["lock", "--offline", "--root", "../other"]).fails(3, &["--offline"]);
    let run = store(&["lock"]).succeeds();
    assert!(run.work().iter().all(|line| line.starts_with("pinning")), "{}", run.stderr);

    // Pretend that `hello` was pinned to a version that the mirror has since dropped.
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
fn conflicting_packages_are_reported_and_leave_the_lock_unchanged() {
    let project = Project::with_packages();
    let before = project.read("store.lock");
    let both = r#"with pkgs; runCommand "x" { } "${postfix} ${exim4-daemon-light}""#;
    project
        .store(&["build", both])
        .fails(2, &["cannot install these packages together", "Conflicts"]);
    assert_eq!(project.read("store.lock"), before);
}
