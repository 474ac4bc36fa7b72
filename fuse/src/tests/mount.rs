//! The FUSE transport, against real mounts. These tests fail on a host that cannot mount.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use rustix::process::{Pid, Signal, kill_process_group};
use store_core::{ErrorCategory, Source, Store};

use super::fixture::{CAPABILITY, Fixture, large, wait_until};
use crate::{Exporter, Mount, View};

fn mount(view: View, folder: &Path) -> Mount {
    fs::create_dir_all(folder).unwrap();
    Mount::new(view, folder).unwrap_or_else(|error| panic!("this test needs FUSE: {error}"))
}

fn mounts_on(folder: &Path) -> usize {
    let field = format!(" {} ", folder.to_str().unwrap().replace(' ', "\\040"));
    fs::read_to_string("/proc/self/mountinfo").unwrap().matches(&field).count()
}

fn names(folder: &Path) -> BTreeSet<String> {
    let entries = fs::read_dir(folder).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn a_mounted_object_has_its_own_store_path() {
    let fixture = Fixture::new();
    let folder = fixture.path("mount");
    let _mount = mount(fixture.exporter().objects([fixture.object.clone()].into()), &folder);
    let object = folder.join(fixture.object.to_basename());
    assert_eq!(Source::read(&object, None).unwrap().store_path("object").unwrap(), fixture.object);
    assert_eq!(Command::new(object.join("link")).output().unwrap().stdout, b"ran\n");
    let file = fs::metadata(object.join("large")).unwrap();
    assert_eq!((file.mode(), file.uid(), file.mtime()), (0o100444, 0, 1));
    let refused = File::create(object.join("new")).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ReadOnlyFilesystem);
    assert_eq!(names(&folder), [fixture.object.to_basename()].into());
    assert!(!folder.join(fixture.root.to_basename()).exists());
}

#[test]
fn a_mounted_root_shows_its_table() {
    let fixture = Fixture::new();
    let _mount = mount(fixture.machine(&[]), &fixture.path("mount"));
    let path = |name| fixture.path("mount/root/usr").join(name);
    let [a, b, su] = ["a", "b", "su"].map(|name| fs::metadata(path(name)).unwrap());
    assert_eq!((a.ino(), a.nlink(), su.mode()), (b.ino(), 3, 0o104755));
    let mut value = [0; 20];
    rustix::fs::getxattr(path("ping"), "security.capability", &mut value[..]).unwrap();
    assert_eq!(value, CAPABILITY);
}

#[test]
fn an_object_that_was_missed_appears_once_added() {
    let fixture = Fixture::new();
    let folder = fixture.path("mount");
    let _mount = mount(fixture.exporter().whole_store(), &folder);
    fs::write(fixture.path("late"), "late").unwrap();
    let source = Source::read(&fixture.path("late"), None).unwrap();
    let name = source.store_path("late").unwrap().to_basename();
    assert!(!folder.join(&name).exists() && !names(&folder).contains(&name));
    fixture.store.add_source("late", source).unwrap();
    assert_eq!(fs::read(folder.join(&name)).unwrap(), b"late");
    assert!(names(&folder).contains(&name));
}

#[test]
fn dropping_unmounts_while_a_file_is_open() {
    let fixture = Fixture::new();
    let folder = fixture.path("mount");
    let mount = mount(fixture.exporter().whole_store(), &folder);
    let mut file = File::open(folder.join(fixture.object.to_basename()).join("large")).unwrap();
    assert_eq!(mounts_on(&folder), 1);
    drop(mount);
    assert_eq!(mounts_on(&folder), 0);
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).unwrap();
    assert!(bytes == large());
}

#[test]
fn an_unmount_from_outside_is_noticed_and_its_successor_is_left_alone() {
    let fixture = Fixture::new();
    let folder = fixture.path("mount");
    let first = mount(fixture.exporter().whole_store(), &folder);
    let _keeps_the_connection_alive = File::open(&folder).unwrap();
    assert!(first.is_mounted());
    let unmount = r#"umount -l "$0" 2>/dev/null || fusermount3 -uz "$0""#;
    assert!(Command::new("sh").args(["-c", unmount]).arg(&folder).status().unwrap().success());
    assert!(!first.is_mounted());
    let second = mount(fixture.exporter().whole_store(), &folder);
    assert!(!first.is_mounted());
    drop(first);
    assert!(second.is_mounted());
}

#[test]
fn a_bad_mount_point_is_the_callers_mistake() {
    let fixture = Fixture::new();
    let check = |folder: &str, expected: &str| {
        let mounted = Mount::new(fixture.exporter().whole_store(), &fixture.path(folder));
        let error = mounted.err().unwrap();
        assert_eq!(error.category, ErrorCategory::Input);
        assert!(error.message.contains(expected), "{error}");
    };
    check("absent", "no such folder");
    check("object/empty", "not a folder");
    check("", "hide the store");
    check("store/blobs", "hide the store");
}

/// Runs itself again as the process to kill.
#[test]
fn no_mount_outlives_a_killed_process() {
    const FOLDER: &str = "STORE_FUSE_TEST_FOLDER";
    if let Some(folder) = std::env::var_os(FOLDER).map(PathBuf::from) {
        let store = Arc::new(Store::open(&folder.join("store")).unwrap());
        let _mount = mount(Exporter::new(store).whole_store(), &folder.join("mount"));
        println!("mounted");
        std::io::stdin().read_line(&mut String::new()).unwrap();
        return;
    }
    let fixture = Fixture::new();
    for signal in [Signal::KILL, Signal::TERM] {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["no_mount_outlives", "--nocapture"]).env(FOLDER, fixture.path(""));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with("mounted")), "the child could not mount");
        let _busy = File::open(fixture.path("mount")).unwrap();
        assert_eq!(mounts_on(&fixture.path("mount")), 1);
        kill_process_group(Pid::from_child(&child), signal).unwrap();
        assert!(!child.wait().unwrap().success());
        wait_until("the mount is gone", || mounts_on(&fixture.path("mount")) == 0);
    }
}
