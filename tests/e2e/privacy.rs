//! What other users of the host, and readers of a CI cache or a release, can get hold of.

use std::os::unix::process::CommandExt;

use crate::sharing::{logical, producer};
use crate::support::{NOBODY, Project, Run, require_root};

/// Runs `store` on the root of this name in the home folder.
fn store_at(project: &Project, root: &str, args: &[&str]) -> Run {
    Run::of(project.command(args).arg("--root").arg(project.home().join(root)))
}

fn key_of(project: &Project, root: &str) -> String {
    store_at(project, root, &["key"]).succeeds().stdout
}

/// Leaves a new key in a root, where release 0.1.0 kept it, and returns the public key.
fn plant_old_key(project: &Project, root: &str) -> String {
    let file = format!("../{root}/secret-key");
    store_at(project, root, &["key", "--secret-key", &file]).succeeds().stdout
}

/// The public keys of all the secret keys in the state folder.
fn kept_keys(project: &Project) -> Vec<String> {
    let files = project.shell("ls ~/.local/state/store/keys/*");
    let public = |file| project.store(&["key", "--secret-key", file]).succeeds().stdout;
    files.lines().map(public).collect()
}

#[test]
fn a_store_is_private_whether_it_is_new_or_was_open() {
    require_root();
    let project = Project::empty();
    let object = project.write("private", "text").store(&["add", "private"]).succeeds().path();
    let check = || {
        assert_eq!(project.shell("stat -c %a ../root"), "700\n");
        Run::of(project.program("cat").arg(&object).uid(NOBODY).gid(NOBODY))
            .fails(1, &["Permission denied"]);
    };
    check();
    for command in [&["add", "private"][..], &["gc", "--dry-run"]] {
        project.shell("chmod 775 ../root");
        project.store(command).succeeds();
        check();
    }
    // A folder that is refused as a store keeps its mode.
    project.write("../other/file", "").shell("chmod 755 ../other");
    store_at(&project, "other", &["add", "private"]).fails(2, &["is not a store"]);
    assert_eq!(project.shell("stat -c %a ../other"), "755\n");
}

#[test]
fn a_store_in_another_users_folder_is_private_too() {
    require_root();
    let project = Project::empty();
    project.write("private", "text").shell("mkdir -m 777 ../root; chown nobody ../root");
    project.store(&["add", "private"]).succeeds();
    assert_eq!(project.shell("stat -c %a ../root ../root/*/ | uniq"), "777\n700\n");

    project.shell("chown -R nobody ../root");
    project.store(&["add", "private"]).fails(3, &["belongs to another user", "chown"]);
    project.store(&["verify"]).succeeds();
}

#[test]
fn an_export_and_a_new_folder_cache_are_private() {
    let project = Project::empty();
    let object = project.write("private", "text").store(&["add", "private"]).succeeds().path();
    let object = object.to_str().unwrap();
    project.store(&["export", object, "-o", "export"]).succeeds();
    project.shell("mkdir -m 755 shared");
    for cache in ["new", "shared"] {
        let url = format!("file://{}", project.path(cache).display());
        project.store(&["push", &url, object]).succeeds();
    }
    assert_eq!(project.shell("stat -c %a export new shared"), "600\n700\n755\n");
}

#[test]
fn a_copy_of_a_root_carries_no_key() {
    let (first, second) = (Project::empty(), Project::empty());
    let key = key_of(&first, "root");
    assert_eq!(first.shell("cd ~/.local/state/store/keys; stat -c %a . *"), "700\n600\n");
    first.shell("! grep -rFf ~/.local/state/store/keys/* ../root");
    first.shell("mv ../root ../moved");
    assert_eq!(key_of(&first, "moved"), key);
    assert_ne!(key_of(&first, "root"), key);

    second.shell(&format!("cp -a '{}/moved' ../root", first.home().display()));
    assert_ne!(second.store(&["key"]).fails(0, &["a new key is made"]).stdout, key);
}

#[test]
fn any_command_moves_an_old_key_out_and_each_root_keeps_its_own() {
    let project = Project::empty();
    let keys = ["a", "b"].map(|root| plant_old_key(&project, root));
    for root in ["a", "b"] {
        store_at(&project, root, &["gc"]).fails(0, &["moved the signing key", "leaked"]);
        assert!(!project.home().join(root).join("secret-key").exists());
    }
    assert_eq!(["a", "b"].map(|root| key_of(&project, root)), keys);

    // Where it cannot be moved, it stays in use.
    let stuck = plant_old_key(&project, "c");
    let mut command = project.command(&["key", "--root", "../c"]);
    assert_eq!(Run::of(command.env_remove("HOME")).fails(0, &["cannot move"]).stdout, stuck);
    // A file that the settings name is the user's own affair.
    store_at(&project, "c", &["gc", "--secret-key", "../c/secret-key"]).succeeds();
    assert!(project.path("../c/secret-key").exists());
}

#[test]
fn a_key_in_a_restored_root_gains_no_trust() {
    let (signer, project) = (Project::empty(), Project::empty().online());
    let signer_key = plant_old_key(&signer, "root");
    let secret = signer.read("../root/secret-key");
    let producer = producer();
    let url = format!("file://{}/cache", producer.home().display());
    producer.write("key", &secret);
    producer.store(&["push", &url, "result", "--closure-only", "--secret-key", "key"]).succeeds();
    // This object refers to itself, so it is taken only with a trusted signature.
    let program = logical(&producer.path("result"));
    let fetch = |root| store_at(&project, root, &["fetch", "--substituter", &url, &program]);
    let restore = |root: &str| {
        store_at(&project, root, &["gc"]).succeeds();
        project.write(format!("../{root}/secret-key"), &secret);
    };

    // The root that brings the key trusts it, as it always has. Other roots do not.
    restore("restored");
    fetch("restored").succeeds();
    fetch("other").fails(1, &["passed over"]);
    // Nor does a later store in the same place.
    store_core::files::remove(&project.home().join("restored")).unwrap();
    fetch("restored").fails(1, &["passed over"]);

    // A store that has a key keeps it, and the key that arrives is saved but not trusted.
    let own = key_of(&project, "keyed");
    restore("keyed");
    fetch("keyed").fails(1, &["does not use or trust", "passed over"]);
    assert_eq!(key_of(&project, "keyed"), own);
    assert_eq!(kept_keys(&project).iter().filter(|key| **key == signer_key).count(), 2);

    // A root cannot name a file outside the folder of keys.
    project.write("../other/key-id", producer.path("key").to_str().unwrap());
    fetch("other").fails(1, &["passed over"]);
}

#[test]
fn a_release_is_made_from_tracked_files_only() {
    let project = Project::empty();
    let tracked = "README.md LICENSE-MIT docs/a.md examples/a/b.nix driver/python/a.py lib/a.nix";
    for file in tracked.split(' ') {
        project.write(file, "tracked");
    }
    project
        .write(".gitignore", ".env")
        .write("scripts/release", include_str!("../../scripts/release"));
    project.shell("chmod +x scripts/release; git init -q; git add .");
    for file in ["NOTES.md", "docs/notes.md", "examples/a/.env", "lib/private.nix"] {
        project.write(file, "private");
    }
    // In place of a release build, this makes a program that embeds `lib/`, as the real one does.
    let cargo = r#"#!/bin/sh
        mkdir -p "${CARGO_TARGET_DIR:=target}/dist"
        echo "echo store 1 # $(cat lib/*)" | install /dev/stdin "$CARGO_TARGET_DIR/dist/store""#;
    project.write("../bin/cargo", cargo).write("../bin/strip", "#!/bin/sh");
    project.shell(r#"chmod +x ~/bin/*; tar -xf "$(PATH=~/bin:$PATH scripts/release)" -C ~"#);
    assert_eq!(project.shell("grep -rl tracked ~/store-1-* | wc -l"), "6\n");
    assert_eq!(project.shell("grep -rl private ~/store-1-* || true"), "");
}
