//! Tests that mount store objects through `/dev/fuse`. They fail on a host that cannot mount.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use rustix::process::{Pid, Signal, kill_process_group};
use store_core::{ErrorCategory, HashedFiles, Store};

use super::fixture::{CAPABILITY, StoreFixture, large_contents, wait_until};
use crate::{Exporter, FileSystemView, FuseMount};

fn mount(view: FileSystemView, directory: &Path) -> FuseMount {
    fs::create_dir_all(directory).unwrap();
    FuseMount::new(view, directory).unwrap_or_else(|error| panic!("this test needs FUSE: {error}"))
}

/// Returns the number of file systems that are mounted on `directory`.
fn mounts_on(directory: &Path) -> usize {
    let field = format!(" {} ", directory.to_str().unwrap().replace(' ', "\\040"));
    fs::read_to_string("/proc/self/mountinfo").unwrap().matches(&field).count()
}

fn names(directory: &Path) -> BTreeSet<String> {
    let entries = fs::read_dir(directory).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn a_mounted_object_hashes_to_its_store_path() {
    let fixture = StoreFixture::new();
    let directory = fixture.path("mount");
    let _mount =
        mount(fixture.exporter().objects_view([fixture.object.clone()].into()), &directory);
    let object = directory.join(fixture.object.to_basename());
    assert_eq!(
        HashedFiles::read(&object, None).unwrap().store_path("object").unwrap(),
        fixture.object
    );
    assert_eq!(Command::new(object.join("link")).output().unwrap().stdout, b"ran\n");
    let file = fs::metadata(object.join("large")).unwrap();
    assert_eq!((file.mode(), file.uid(), file.mtime()), (0o100444, 0, 1));
    let refused = File::create(object.join("new")).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ReadOnlyFilesystem);
    assert_eq!(names(&directory), [fixture.object.to_basename()].into());
    assert!(!directory.join(fixture.rootfs.to_basename()).exists());
}

#[test]
fn a_mounted_rootfs_has_its_modes_hard_links_and_capabilities() {
    let fixture = StoreFixture::new();
    let _mount = mount(fixture.guest_view(&[]), &fixture.path("mount"));
    let path = |name| fixture.path("mount/root/usr").join(name);
    let [a, b, su] = ["a", "b", "su"].map(|name| fs::metadata(path(name)).unwrap());
    assert_eq!((a.ino(), a.nlink(), su.mode()), (b.ino(), 3, 0o104755));
    let mut value = [0; 20];
    rustix::fs::getxattr(path("ping"), "security.capability", &mut value[..]).unwrap();
    assert_eq!(value, CAPABILITY);
}

#[test]
fn an_object_that_was_missed_appears_once_added() {
    let fixture = StoreFixture::new();
    let directory = fixture.path("mount");
    let _mount = mount(fixture.exporter().whole_store_view(), &directory);
    fs::write(fixture.path("late"), "late").unwrap();
    let source = HashedFiles::read(&fixture.path("late"), None).unwrap();
    let name = source.store_path("late").unwrap().to_basename();
    assert!(!directory.join(&name).exists() && !names(&directory).contains(&name));
    fixture.store.add_source("late", source).unwrap();
    assert_eq!(fs::read(directory.join(&name)).unwrap(), b"late");
    assert!(names(&directory).contains(&name));
}

#[test]
fn dropping_unmounts_while_a_file_is_open() {
    let fixture = StoreFixture::new();
    let directory = fixture.path("mount");
    let mount = mount(fixture.exporter().whole_store_view(), &directory);
    let mut file = File::open(directory.join(fixture.object.to_basename()).join("large")).unwrap();
    assert_eq!(mounts_on(&directory), 1);
    drop(mount);
    assert_eq!(mounts_on(&directory), 0);
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).unwrap();
    assert!(bytes == large_contents());
}

#[test]
fn an_external_unmount_is_detected_and_a_later_mount_is_left_alone() {
    let fixture = StoreFixture::new();
    let directory = fixture.path("mount");
    let first = mount(fixture.exporter().whole_store_view(), &directory);
    let _keeps_the_connection_alive = File::open(&directory).unwrap();
    assert!(first.is_mounted());
    let unmount = r#"umount -l "$0" 2>/dev/null || fusermount3 -uz "$0""#;
    assert!(Command::new("sh").args(["-c", unmount]).arg(&directory).status().unwrap().success());
    assert!(!first.is_mounted());
    let second = mount(fixture.exporter().whole_store_view(), &directory);
    assert!(!first.is_mounted());
    drop(first);
    assert!(second.is_mounted());
}

#[test]
fn a_bad_mount_point_is_an_input_error() {
    let fixture = StoreFixture::new();
    let check = |directory: &str, expected: &str| {
        let mounted =
            FuseMount::new(fixture.exporter().whole_store_view(), &fixture.path(directory));
        let error = mounted.err().unwrap();
        assert_eq!(error.category, ErrorCategory::Input);
        assert!(error.message.contains(expected), "{error}");
    };
    check("absent", "no such directory");
    check("object/empty", "not a directory");
    check("", "hide the store");
    check("store/blobs", "hide the store");
}

/// This test starts a second copy of itself, which mounts and is then killed.
#[test]
fn no_mount_outlives_a_killed_process() {
    const DIRECTORY_VARIABLE: &str = "STORE_FUSE_TEST_DIRECTORY";
    if let Some(directory) = std::env::var_os(DIRECTORY_VARIABLE).map(PathBuf::from) {
        let store = Arc::new(Store::open(&directory.join("store")).unwrap());
        let _mount = mount(Exporter::new(store).whole_store_view(), &directory.join("mount"));
        println!("mounted");
        std::io::stdin().read_line(&mut String::new()).unwrap();
        return;
    }
    let fixture = StoreFixture::new();
    for signal in [Signal::KILL, Signal::TERM] {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["no_mount_outlives", "--nocapture"])
            .env(DIRECTORY_VARIABLE, fixture.path(""));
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
