//! Tests that a `store.lock` keeps working after the mirrors have dropped its versions. Its files then
//! come from the snapshot service, which keeps every past state of Debian's archives.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::client::{Client, source_files, tree};
use super::publisher::Publisher;
use crate::support::{DEAD_MIRROR, Server, SnapshotService, timestamp};

#[test]
fn dropped_files_come_from_the_snapshot_service_which_is_asked_politely() {
    let debian = Publisher::new();
    // The first version has both characters that a URL may encode.
    let old_main = debian.main(30, "early=1+ds~rc1 late-a=1 late-b=1 late-c=1 kept=1");
    let old_security = debian.security(20, "fixed=1");
    let mut client = Client::new(&debian, vec![old_main.mirror(), old_security.dated_mirror()]);
    let set = "early late-a late-b late-c kept fixed";
    client.lock(set).fails(0, &["downloading apt"]);
    client.store(&["lock", "-E", &source_files("late-a")]).succeeds();
    client.assert_pins("packages", "early", "1+ds~rc1", &old_main);
    client.assert_pins("packages", "fixed", "1", &old_security);
    client.assert_pins("sources", "late-a", "1", &old_main);
    let lock = client.project.read("store.lock");
    assert!(lock.contains("\nversion = 6\n") && !lock.contains("127.0.0.1"), "{lock}");

    // Weeks later, the mirrors have only one of the pinned versions.
    let main = debian.main(2, "early=2 late-a=2 late-b=2 late-c=2 kept=1");
    let security = debian.security(1, "fixed=2");
    client.mirrors = vec![main.mirror()];
    let build = |client: &Client, only| client.store(&["build", "-E", &tree(set, only)]);
    build(&client, "early").fails(3, &["404", "lock --update", "STORE_ARCHIVE"]);
    let run = build(&client, "fixed").fails(3, &["STORE_ARCHIVE"]);
    assert!(run.stderr.split_once("hint:").unwrap().1.contains("security"), "{}", run.stderr);

    let snapshots = SnapshotService::new();
    client.snapshot_url = snapshots.url.replace("//", "//me:secret@");
    let run = build(&client, "early").fails(3, &["404", "lock --update"]);
    assert!(!run.stderr.contains("secret"), "{}", run.stderr);
    assert_eq!(snapshots.take_requests().len(), 8, "every later timestamp is tried once");

    for archive in [&old_main, &old_security, &main, &security] {
        snapshots.import(&archive.directory);
    }
    snapshots.limit_rate(1);
    client.snapshot_url = snapshots.url.clone();
    let served = Arc::new(Mutex::new(Vec::new()));
    let record = served.clone();
    let first_mirror = main.faulty_mirror(move |path, contents| {
        record.lock().push(path.to_owned());
        Some(contents)
    });
    // The second mirror has `early`, so it would come first afterwards if a 404 counted against a mirror.
    client.mirrors = vec![first_mirror, old_main.mirror()];
    let in_turn = |first, second| {
        format!("builtins.seq (builtins.readDir ({})) ({})", tree(set, first), tree(set, second))
    };
    client.store(&["build", "-E", &in_turn("early", "kept")]).succeeds();
    assert!(served.lock().iter().any(|path| path.ends_with("/kept_1_all.deb")));
    assert!(snapshots.take_requests().is_empty());

    // A new store has to download everything again.
    client.project.store_directory = client.project.directory.with_file_name("new-root");
    client.mirrors = vec![main.mirror(), security.mirror()];
    client.store(&["build", "-E", &in_turn("early", "late kept fixed")]).succeeds();
    assert_eq!(client.project.read("result/usr/share/late-c"), "1");
    assert_eq!(client.project.read("result/usr/share/fixed"), "1");
    let requests = snapshots.take_requests();
    let statuses_of = |name: &str| -> Vec<u16> {
        let matching = requests.iter().filter(|request| request.path.contains(name));
        matching.map(|request| request.status).collect()
    };
    // The import is five hours after the date, so the timestamps for 0 and 3 hours fail. Other files
    // start with the offset that has worked.
    assert_eq!(statuses_of("/early_"), [429, 404, 404, 302, 200]);
    assert_eq!(statuses_of("/late-b_"), [302, 200]);
    assert!(statuses_of("/kept_").is_empty());
    assert!(requests[1].time - requests[0].time >= Duration::from_secs(1));
    assert!(snapshots.peak_requests() <= 2);

    client.store(&["build", "-E", &source_files("late-a")]).succeeds();
    assert!(snapshots.take_requests().iter().any(|request| request.path.ends_with("_1.dsc")));
    assert_eq!(client.project.read("store.lock"), lock);
}

#[test]
fn a_new_package_gets_the_version_that_fits_the_pins() {
    let debian = Publisher::new();
    let main = debian.main(30, "demo=1 demo-dev=1 other=1");
    let older_security = debian.security(25, "demo=1+u1 demo-dev=1+u1");
    let old_security = debian.security(20, "demo=1+u2 demo-dev=1+u2");
    let security = debian.security(1, "demo=1+u3 demo-dev=1+u3");
    let live_mirrors = vec![main.mirror(), security.mirror()];

    // The security archive has a newer `demo-dev`, but the main archive still has the matching one.
    let mut client = Client::new(&debian, vec![main.mirror()]);
    client.lock("demo").succeeds();
    client.mirrors = live_mirrors.clone();
    client.lock("demo-dev").succeeds();
    client.assert_pins("packages", "demo", "1", &main);
    client.assert_pins("packages", "demo-dev", "1", &main);

    // This time the pin is a security update that has since been replaced.
    fs::remove_file(client.project.path("store.lock")).unwrap();
    client.mirrors = vec![main.mirror(), old_security.dated_mirror()];
    client.lock("demo").succeeds();
    let lock = client.project.read("store.lock");
    client.mirrors = live_mirrors;
    client.forget_lists();
    client.lock("demo-dev").fails(2, &["demo-dev", "lock --update"]);
    assert_eq!(client.project.read("store.lock"), lock);

    // At the pin's own date, the service still has the list before the right one. Both have expired.
    let snapshots = SnapshotService::new();
    for archive in [&main, &older_security, &old_security, &security] {
        snapshots.import(&archive.directory);
    }
    client.snapshot_url = snapshots.url.clone();
    client.lock("other").succeeds();
    assert!(snapshots.take_requests().is_empty(), "the mirrors' lists are enough");
    client.store(&["build", "-E", &tree("demo-dev", "demo")]).succeeds();
    client.assert_pins("packages", "demo-dev", "1+u2", &old_security);
    assert_eq!(client.project.read("result/usr/share/demo-dev"), "1+u2");
    client.store(&["build", "-E", &source_files("demo")]).succeeds();
    client.assert_pins("sources", "demo", "1+u2", &old_security);

    // Years later, the mirrors have dropped the whole release.
    client.project.write("store.lock", lock);
    let empty = Server::new(|_| None).url;
    client.mirrors = vec![format!("{empty}/debian"), format!("{empty}/debian-security")];
    client.forget_lists();
    client.lock("demo-dev").succeeds();
    client.assert_pins("packages", "demo-dev", "1+u2", &old_security);
}

#[test]
fn pins_keep_their_versions_until_an_update_and_their_dates_until_they_change() {
    let debian = Publisher::new();
    let old_main = debian.main(30, "changed=1 kept=1");
    let main = debian.main(2, "changed=2 kept=1 added=1");
    let mut client = Client::new(&debian, vec![old_main.mirror()]);
    fs::create_dir(client.project.path(".git")).unwrap();
    client.project.write("default.nix", tree("changed kept", ""));
    client.store(&["lock", "--locked"]).fails(2, &["--locked", "changed"]);
    client.store(&["lock", "--offline"]).fails(3, &["--offline"]);
    let run = client.store(&["lock"]).succeeds();
    assert!(!run.stderr.contains("changed_1"), "nothing is downloaded:\n{}", run.stderr);

    client.mirrors = vec![main.mirror()];
    client.project.write("sub/spec.nix", tree("changed added", ""));
    client.store(&["lock", "sub/spec.nix"]).succeeds();
    client.assert_pins("packages", "changed", "1", &old_main);
    client.assert_pins("packages", "added", "1", &main);
    assert!(!client.project.path("sub/store.lock").exists());
    client.store(&["lock", "--locked", "sub/spec.nix"]).succeeds();

    let run = client.store(&["lock", "--update"]).succeeds();
    assert!(run.stdout.contains("changed 1 -> 2\n"), "{}", run.stdout);
    client.assert_pins("packages", "changed", "2", &main);
    client.assert_pins("packages", "kept", "1", &old_main);
    client.assert_pins("packages", "added", "1", &main);
}

#[test]
fn a_lock_without_dates_works_unchanged_and_gains_them_when_it_is_written() {
    let debian = Publisher::new();
    let main = debian.main(30, "first=1 second=1 added=1");
    let mut client = Client::new(&debian, vec![main.mirror()]);
    let set = "first second";
    client.lock(set).succeeds();
    let undated = to_version_5(&client.project.read("store.lock"));
    client.project.write("store.lock", &undated);
    client.store(&["build", "--locked", "-E", &tree(set, "first")]).succeeds();
    client.lock(set).succeeds();

    // Without a date, the service can only be asked for the archive's current state.
    let snapshots = SnapshotService::new();
    snapshots.import(&main.directory);
    client.snapshot_url = snapshots.url.clone();
    client.mirrors = vec![DEAD_MIRROR.into()];
    let start = timestamp("1 hour ago");
    client.store(&["build", "-E", &tree(set, "second")]).succeeds();
    let requests = snapshots.take_requests();
    assert!(requests[0].path > format!("archive/debian/{start}"), "{}", requests[0].path);
    assert_eq!(requests.len(), 2, "the file and its redirect");
    assert_eq!(client.project.read("store.lock"), undated);

    client.mirrors = vec![main.mirror()];
    client.lock("added").succeeds();
    client.assert_pins("packages", "first", "1", &main);
    client.project.write("store.lock", &undated);
    client.store(&["lock", "--update"]).succeeds();
    client.assert_pins("packages", "first", "1", &main);
    assert!(client.project.read("store.lock").contains("\nversion = 6\n"));
}

/// Converts a lock file to the last format whose pins have no archives and no dates.
fn to_version_5(lock: &str) -> String {
    let lines = lock.split_inclusive('\n');
    let undated: String = lines
        .filter(|line| !line.starts_with("archive = ") && !line.starts_with("date = "))
        .filter(|line| !line.starts_with("own-keyring = "))
        .collect();
    undated.replace("\nversion = 6\n", "\nversion = 5\n")
}
