//! Tests that call a view's methods directly, without FUSE or virtio-fs.
//!
//! A *view* is a read-only file system that shows a chosen set of store objects. `save` and
//! `restore` carry its node IDs across a VM snapshot.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::fs::FileType::{Directory, RegularFile, Symlink};
use rustix::io::Errno;
use store_core::{ErrorCategory, StorePath, TextObject};

use super::fixture::{CAPABILITY, StoreFixture, large_contents, many_names};
use crate::FileSystemView;
use crate::blob_reader::MAX_IDLE_FILES;
use crate::node::{FOREVER, FuseResult, NodeAttributes, NodeId, TOP_ID};
use crate::object_numbers::preferred_number;

fn find(view: &FileSystemView, path: &str) -> Option<NodeAttributes> {
    let step =
        |parent: NodeAttributes, name: &str| view.lookup(parent.id, name.as_bytes()).unwrap().found;
    path.split('/').try_fold(view.attributes(TOP_ID).unwrap(), step)
}

fn object_id(view: &FileSystemView, object: &StorePath) -> NodeId {
    find(view, &object.to_basename()).unwrap().id
}

fn read(view: &FileSystemView, id: NodeId, offset: u64, size: u32) -> FuseResult<Vec<u8>> {
    let mut bytes = Vec::new();
    view.read(id, offset, size, |file, count| {
        bytes.resize(count, 0);
        file.read_exact_at(&mut bytes, offset)
    })?;
    Ok(bytes)
}

/// Returns the name and the ID of the entry at `offset`, and the offset of the next entry.
fn entry_at(
    view: &FileSystemView,
    directory: NodeId,
    offset: u64,
) -> Option<(String, NodeId, u64)> {
    let mut first = None;
    let listed = view.list(directory, offset, |entry| {
        first = Some((String::from_utf8(entry.name.into()).unwrap(), entry.id, entry.next_offset));
        false
    });
    listed.unwrap();
    first
}

/// Lists a directory from `offset`, with a separate call for every entry.
fn list_from(view: &FileSystemView, directory: NodeId, offset: u64) -> Vec<(String, NodeId)> {
    std::iter::successors(entry_at(view, directory, offset), |(_, _, next_offset)| {
        entry_at(view, directory, *next_offset)
    })
    .map(|(name, id, _)| (name, id))
    .collect()
}

fn names(view: &FileSystemView, directory: NodeId) -> BTreeSet<String> {
    list_from(view, directory, 0).into_iter().skip(2).map(|(name, _)| name).collect()
}

#[test]
fn objects_are_read_only_and_a_rootfs_has_its_recorded_attributes() {
    let fixture = StoreFixture::new();
    let view = fixture.guest_view(&[]);
    let check = |path: &str, expected| {
        let path = path.replace('@', &fixture.object.to_basename());
        let node = find(&view, &path).unwrap();
        assert_eq!(
            (node.kind, node.mode, node.uid, node.gid, node.size, node.link_count),
            expected,
            "{path}"
        );
        assert_eq!(view.attributes(node.id), Ok(node));
    };
    check("store/@", (Directory, 0o555, 0, 0, 0, 4));
    check("store/@/bin/run", (RegularFile, 0o555, 0, 0, 19, 1));
    check("store/@/empty", (RegularFile, 0o444, 0, 0, 0, 1));
    check("store/@/link", (Symlink, 0o777, 0, 0, 7, 1));
    check("root", (Directory, 0o755, 0, 0, 0, 4));
    check("root/etc", (Directory, 0o755, 0, 0, 0, 2));
    check("root/etc/shadow", (RegularFile, 0o640, 7, 42, 7, 1));
    check("root/usr/b", (RegularFile, 0o644, 0, 0, 5, 3));
    // The fixture declares this file a hard link to a directory, which must be ignored.
    check("root/usr/su", (RegularFile, 0o4755, 0, 0, 5, 1));
}

#[test]
fn hard_links_share_an_id_and_equal_files_do_not() {
    let fixture = StoreFixture::new();
    let view = fixture.guest_view(&[]);
    let id = |name: &str| find(&view, &format!("root/usr/{name}")).unwrap().id;
    assert_eq!([id("b"), id("c")], [id("a"); 2]);
    assert_eq!(BTreeSet::from([id("a"), id("ping"), id("su")]).len(), 3);
    for (name, listed) in list_from(&view, find(&view, "root/usr").unwrap().id, 2) {
        assert_eq!(listed, id(&name));
    }
}

#[test]
fn extended_attributes_are_supported_only_if_the_rootfs_has_some() {
    let fixture = StoreFixture::new();
    let view = fixture.guest_view(&[]);
    let [ping, su] = ["root/usr/ping", "root/usr/su"].map(|path| find(&view, path).unwrap().id);
    assert_eq!(view.xattr(ping, b"security.capability").unwrap(), CAPABILITY);
    assert_eq!(view.xattr_names(ping).unwrap(), b"security.capability\0");
    assert_eq!(view.xattr(ping, b"trusted.overlay.opaque"), Err(Errno::NODATA));
    assert_eq!(view.xattr(su, b"security.capability"), Err(Errno::NODATA));
    assert_eq!(view.xattr_names(su).unwrap(), b"");

    let plain = fixture.add_rootfs_without_capabilities();
    let view = fixture.exporter().guest_view(&plain, BTreeSet::new()).unwrap();
    assert_eq!(view.xattr(TOP_ID, b"security.capability"), Err(Errno::NOSYS));
    // After ENOSYS the guest never asks again, so it cannot be restored with a root file system
    // that has capabilities.
    assert!(fixture.guest_view(&[]).restore(&view.save()).is_err());
}

#[test]
fn reads_end_with_the_file() {
    let fixture = StoreFixture::new();
    let view = fixture.exporter().whole_store_view();
    let id = |name| find(&view, &format!("{}/{name}", fixture.object.to_basename())).unwrap().id;
    let bytes = large_contents();
    assert_eq!(read(&view, id("large"), 5, 100).unwrap(), bytes[5..105]);
    assert_eq!(read(&view, id("large"), 2_500_000, 4096).unwrap(), bytes[2_500_000..]);
    assert_eq!(read(&view, id("large"), u64::MAX, u32::MAX).unwrap(), b"");
    assert_eq!(read(&view, id("empty"), 0, 4096).unwrap(), b"");
    assert_eq!(read(&view, id("bin"), 0, 1), Err(Errno::ISDIR));
    assert_eq!(read(&view, id("link"), 0, 1), Err(Errno::INVAL));
    assert_eq!(view.link_target(id("link")).unwrap(), b"bin/run");
    assert_eq!(view.lookup(id("large"), b"x").unwrap_err(), Errno::NOTDIR);
}

#[test]
fn listings_resume_at_any_entry() {
    let fixture = StoreFixture::new();
    let view = fixture.guest_view(&[]);
    let object = format!("store/{}", fixture.object.to_basename());
    let id = |path: &str| find(&view, path).unwrap().id;
    let directory = id(&format!("{object}/many"));
    let listed = list_from(&view, directory, 0);
    assert_eq!(listed[..2], [(".".into(), directory), ("..".into(), id(&object))]);
    assert!(listed[2..].iter().map(|(name, _)| name).eq(&many_names()));
    assert_eq!(list_from(&view, id(&object), 1)[0].1, id("store"));
    assert_eq!(names(&view, TOP_ID), ["root".into(), "store".into()].into());
    for directory in [TOP_ID, id("store"), directory] {
        assert_eq!(list_from(&view, directory, u64::MAX), []);
    }
}

#[test]
fn the_whole_store_grows_even_during_a_listing() {
    let fixture = StoreFixture::new();
    let view = fixture.exporter().whole_store_view();
    let before = names(&view, TOP_ID);
    assert_eq!(before, [fixture.object.to_basename(), fixture.rootfs.to_basename()].into());
    let (first, _, offset) = entry_at(&view, TOP_ID, 2).unwrap();

    let added: Vec<_> =
        (0..8).map(|number| fixture.add_file("late", &[number]).to_basename()).collect();
    assert!(added.iter().all(|name| find(&view, name).is_some()));
    let rest = list_from(&view, TOP_ID, offset).into_iter().map(|(name, _)| name);
    let old: Vec<_> = rest.chain([first]).filter(|name| before.contains(name)).collect();
    assert_eq!((old.len(), BTreeSet::from_iter(old)), (2, before));
    assert_eq!(names(&view, TOP_ID).len(), 10);
}

#[test]
fn misses_are_cached_except_in_the_store_directory() {
    let fixture = StoreFixture::new();
    let view = fixture.guest_view(&[]);
    let miss = |directory, name: &str| {
        let lookup = view.lookup(find(&view, directory).unwrap().id, name.as_bytes()).unwrap();
        assert_eq!(lookup.found, None, "{name}");
        lookup.valid_for
    };
    for name in ["absent", "", ".", "..", "etc/shadow", &fixture.rootfs.to_basename()] {
        assert_eq!((miss("root", name), miss("store", name)), (FOREVER, Duration::ZERO));
    }
}

#[test]
fn an_id_from_another_view_reaches_nothing() {
    let fixture = StoreFixture::new();
    let secret = fixture.add_file("secret", b"secret");
    let exporter = fixture.exporter();
    let wide = exporter.whole_store_view();
    let id = object_id(&wide, &secret);
    let narrow = exporter.objects_view([fixture.object.clone()].into());
    assert_eq!(read(&narrow, id, 0, 10), Err(Errno::STALE));
    narrow.restore(&wide.save()).unwrap();
    assert_eq!(read(&narrow, id, 0, 10), Err(Errno::STALE));
    assert_eq!(names(&narrow, TOP_ID), [fixture.object.to_basename()].into());
}

#[test]
fn colliding_objects_keep_their_ids_across_a_restore() {
    let fixture = StoreFixture::new();
    let text =
        |number: u32| TextObject::new("text", number.to_string().into(), BTreeSet::new()).unwrap();
    let mut seen = HashMap::new();
    // An object's node IDs come from a 32-bit hash of its path. Search for two texts whose hashes
    // collide.
    let pair = (0..).find_map(|number| {
        let earlier = seen.insert(preferred_number(text(number).path()), number)?;
        Some([earlier, number])
    });
    let texts = pair.unwrap().map(text);
    fixture.store.add_texts(&texts).unwrap();
    let [a, b] = [texts[0].path(), texts[1].path()];
    let view = |paths: &[&StorePath]| {
        fixture.exporter().objects_view(paths.iter().copied().cloned().collect())
    };

    let first = view(&[a]);
    let id = object_id(&first, a);
    assert_eq!(object_id(&view(&[b]), b), id);

    let both = view(&[a, b]);
    both.restore(&first.save()).unwrap();
    let displaced = object_id(&both, b);
    assert_eq!(read(&both, id, 0, 99).unwrap(), texts[0].contents());
    assert_eq!(read(&both, displaced, 0, 99).unwrap(), texts[1].contents());

    let other = view(&[b]);
    other.restore(&both.save()).unwrap();
    assert_eq!(read(&other, displaced, 0, 99).unwrap(), texts[1].contents());
    assert_eq!(other.attributes(id), Err(Errno::STALE));
}

#[test]
fn a_guest_can_be_restored_with_another_rootfs_only_before_it_has_seen_one() {
    let fixture = StoreFixture::new();
    let plain = fixture.add_rootfs_without_capabilities();
    let other = || fixture.exporter().guest_view(&plain, BTreeSet::new()).unwrap();
    let view = fixture.guest_view(&[]);
    assert_eq!(names(&view, find(&view, "store").unwrap().id).len(), 1);
    other().restore(&view.save()).unwrap();
    find(&view, "root").unwrap();
    assert!(other().restore(&view.save()).unwrap_err().message.contains("another root"));
    view.reset();
    other().restore(&view.save()).unwrap();
}

#[test]
fn a_plain_object_is_refused_as_a_rootfs() {
    let fixture = StoreFixture::new();
    let error = fixture.exporter().guest_view(&fixture.object, BTreeSet::new()).err().unwrap();
    assert_eq!(error.category, ErrorCategory::Input);
}

#[test]
fn only_partly_read_blobs_stay_open_up_to_the_limit() {
    let fixture = StoreFixture::new();
    let text =
        |number| TextObject::new("text", format!("text {number}").into(), BTreeSet::new()).unwrap();
    let texts: Vec<_> = (0..MAX_IDLE_FILES * 2).map(text).collect();
    fixture.store.add_texts(&texts).unwrap();
    let view = fixture.exporter().whole_store_view();
    let open_after_reading = |size| {
        for text in &texts {
            let bytes = read(&view, object_id(&view, text.path()), 0, size).unwrap();
            assert!(text.contents().starts_with(&bytes));
        }
        let open = fs::read_dir("/proc/self/fd").unwrap().flatten();
        let targets = open.filter_map(|fd| fs::read_link(fd.path()).ok());
        targets.filter(|target| target.starts_with(fixture.store.directory().join("blobs"))).count()
    };
    assert_eq!(open_after_reading(4096), 0);
    assert_eq!(open_after_reading(1), MAX_IDLE_FILES);
}
