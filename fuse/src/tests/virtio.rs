//! Tests of the virtio-fs server, with a fake guest in the place of QEMU and a kernel.

use std::fs;
use std::os::unix::fs::FileExt;

use fuse_backend_rs::abi::fuse_abi::{
    Dirent, EntryOut, FsOptions, GetxattrIn, GetxattrOut, InitIn, InitOut, Opcode, OpenIn,
};
use rustix::io::Errno;
use store_core::StorePath;
use vm_memory::ByteValued;

use super::fixture::{CAPABILITY, StoreFixture, large_contents, many_names, wait_until};
use super::guest::{FakeGuest, REPLY_BUFFER, USED_RING, parse, range};
use crate::VirtioFs;
use crate::node::{FOREVER, NodeId, TOP_ID};

fn serve(fixture: &StoreFixture, extra_objects: &[&StorePath]) -> VirtioFs {
    VirtioFs::serve(fixture.guest_view(extra_objects), &fixture.path("socket")).unwrap()
}

fn boot(fixture: &StoreFixture) -> (VirtioFs, FakeGuest) {
    (serve(fixture, &[]), FakeGuest::boot(&fixture.path("socket"), "ram"))
}

/// Looks up `path` inside the fixture's object.
fn in_object(fixture: &StoreFixture, guest: &mut FakeGuest, path: &str) -> NodeId {
    guest.find(&format!("store/{}/{path}", fixture.object.to_basename())).nodeid
}

/// Lists a directory with READDIRPLUS, one page at a time. Returns the entries, and the body of the
/// final reply.
fn list_plus(guest: &mut FakeGuest, directory: NodeId) -> (Vec<(String, EntryOut)>, Vec<u8>) {
    let mut entries = Vec::new();
    let mut offset = 0;
    let header_size = size_of::<EntryOut>() + size_of::<Dirent>();
    loop {
        let page =
            guest.call(Opcode::Readdirplus, directory, range(offset, 4096).as_slice()).unwrap();
        assert!(page.len() <= 4096);
        if page.len() < header_size {
            return (entries, page);
        }
        let mut rest = &page[..];
        while !rest.is_empty() {
            let dirent: Dirent = parse(&rest[size_of::<EntryOut>()..]);
            let end = header_size + dirent.namelen as usize;
            entries.push((String::from_utf8(rest[header_size..end].into()).unwrap(), parse(rest)));
            rest = &rest[end.next_multiple_of(8)..];
            offset = dirent.off;
        }
    }
}

#[test]
fn the_guest_is_told_to_cache_and_to_skip_requests() {
    let fixture = StoreFixture::new();
    let (_server, mut guest) = boot(&fixture);
    let offer = InitIn { major: 7, minor: 41, max_readahead: 1 << 17, flags: u32::MAX };
    let init: InitOut = parse(&guest.call(Opcode::Init, 0, offer.as_slice()).unwrap());
    let options = FsOptions::from_bits_truncate(init.flags.into());
    assert!(options.contains(FsOptions::CACHE_SYMLINKS | FsOptions::DO_READDIRPLUS));
    assert!(!options.intersects(FsOptions::AUTO_INVAL_DATA | FsOptions::POSIX_ACL));
    assert_eq!(init.max_pages, 256);

    let hit = guest.find("root/etc/shadow");
    let miss = guest.find("root/absent");
    assert_eq!([hit.entry_valid, hit.attr_valid, miss.entry_valid], [FOREVER.as_secs(); 3]);
    assert_eq!((hit.attr.mode, hit.attr.gid, hit.attr.mtime, miss.nodeid), (0o100640, 42, 1, 0));
    assert_eq!(guest.find("store/absent").entry_valid, 0);
    for opcode in [Opcode::Open, Opcode::Opendir, Opcode::Flush] {
        assert_eq!(guest.call(opcode, hit.nodeid, &[0; 24]), Err(Errno::NOSYS));
    }
    let for_writing = OpenIn { flags: 2, fuse_flags: 0 };
    assert_eq!(guest.call(Opcode::Open, hit.nodeid, for_writing.as_slice()), Err(Errno::ROFS));
    assert_eq!(guest.call(Opcode::Mkdir, TOP_ID, &[0; 24]), Err(Errno::ROFS));
}

#[test]
fn files_links_and_capabilities_arrive_whole() {
    let fixture = StoreFixture::new();
    let (_server, mut guest) = boot(&fixture);
    let [file, link] = ["large", "link"].map(|name| in_object(&fixture, &mut guest, name));
    let parts = (0..4).flat_map(|part| guest.read(file, part << 20, 1 << 20).unwrap());
    assert!(parts.eq(large_contents()));
    assert_eq!(guest.call(Opcode::Readlink, link, b"").unwrap(), b"bin/run");

    let ping = guest.find("root/usr/ping").nodeid;
    let mut get = |size| {
        let body = [GetxattrIn { size, padding: 0 }.as_slice(), b"security.capability\0"].concat();
        guest.call(Opcode::Getxattr, ping, &body)
    };
    assert_eq!(parse::<GetxattrOut>(&get(0).unwrap()).size, 20);
    assert_eq!(get(19), Err(Errno::RANGE));
    assert_eq!(get(20).unwrap(), CAPABILITY);
}

#[test]
fn only_the_store_directory_ends_its_listing_without_an_empty_reply() {
    let fixture = StoreFixture::new();
    let (_server, mut guest) = boot(&fixture);
    let directory = in_object(&fixture, &mut guest, "many");
    let (entries, end) = list_plus(&mut guest, directory);
    assert!(entries[2..].iter().map(|(name, _)| name).eq(&many_names()));
    for (name, entry) in &entries[2..] {
        let found = guest.call(Opcode::Lookup, directory, format!("{name}\0").as_bytes());
        assert_eq!(entry.as_slice(), found.unwrap());
    }
    assert_eq!(end, b"");

    let store = guest.find("store").nodeid;
    let (entries, end) = list_plus(&mut guest, store);
    assert_eq!((entries.len(), &entries[2].0), (3, &fixture.object.to_basename()));
    assert!((1..size_of::<Dirent>()).contains(&end.len()));
}

#[test]
fn a_truncated_blob_is_an_error_and_not_a_short_file() {
    let fixture = StoreFixture::new();
    let (server, mut guest) = boot(&fixture);
    fs::remove_file(fixture.large_blob()).unwrap();
    fs::write(fixture.large_blob(), b"short").unwrap();
    let file = in_object(&fixture, &mut guest, "large");
    assert!(server.first_error().is_none());
    assert_eq!(guest.read(file, 0, 4096), Err(Errno::IO));
    assert!(server.first_error().unwrap().message.contains(fixture.large_blob().to_str().unwrap()));
}

#[test]
fn a_restored_guest_keeps_its_ids_and_its_waiting_request() {
    let fixture = StoreFixture::new();
    let (server, mut guest) = boot(&fixture);
    let file = in_object(&fixture, &mut guest, "large");
    let base = guest.stop();
    guest.send(Opcode::Read as u32, file, range(7, 100).as_slice(), 100);
    let state = guest.save();
    assert!(state.len() < 200);

    // The second server takes over the socket's path while the first is still running.
    let late = fixture.add_file("late", b"late");
    let successor = serve(&fixture, &[&late]);
    drop(server);
    guest.move_to(&fixture.path("socket"));
    guest.load(&state).unwrap();
    guest.start(base);
    assert_eq!(guest.receive().unwrap(), large_contents()[7..107]);
    assert_eq!(guest.attach_interrupt().read().unwrap(), 1);
    let late = guest.find(&format!("store/{}", late.to_basename())).nodeid;
    assert_eq!(guest.read(late, 0, 100).unwrap(), b"late");
    assert!(successor.first_error().is_none());
}

#[test]
fn a_damaged_state_is_refused() {
    let fixture = StoreFixture::new();
    let (server, mut guest) = boot(&fixture);
    in_object(&fixture, &mut guest, "large");
    let state = guest.save();
    assert!((0..state.len()).all(|length| guest.load(&state[..length]).is_err()));
    assert!(server.first_error().unwrap().message.contains("damaged"));
}

#[test]
fn written_pages_are_logged_for_migration() {
    let fixture = StoreFixture::new();
    let (_server, mut guest) = boot(&fixture);
    let file = in_object(&fixture, &mut guest, "large");
    let log = guest.log_writes();
    guest.read(file, 0, 8192).unwrap();
    guest.stop();
    let mut bits = [0; 8];
    log.read_exact_at(&mut bits, 0).unwrap();
    assert_eq!(u64::from_le_bytes(bits), 1 << (USED_RING >> 12) | 0b111 << (REPLY_BUFFER >> 12));
}

#[test]
fn dropping_frees_the_socket_and_the_ram_in_any_state() {
    let fixture = StoreFixture::new();
    let directory = fixture.path(&"a long name ".repeat(15));
    fs::create_dir(&directory).unwrap();
    let socket = directory.join("the socket");
    let serve = || VirtioFs::serve(fixture.guest_view(&[]), &socket).unwrap();
    let maps = || fs::read_to_string("/proc/self/maps").unwrap().matches("dropped-ram").count();

    drop(serve());
    assert!(!socket.exists());

    let server = serve();
    let mut guest = FakeGuest::boot(&socket, "dropped-ram");
    assert_ne!(guest.find("root").nodeid, 0);
    assert_eq!(maps(), 2);
    drop(server);
    assert_eq!((maps(), socket.exists()), (1, false));
    drop(guest);

    let server = serve();
    drop(FakeGuest::boot(&socket, "dropped-ram"));
    wait_until("the RAM of a guest that has gone is unmapped", || maps() == 0);
    assert!(server.first_error().is_none());
}

#[test]
fn a_file_is_not_replaced_by_the_socket() {
    let fixture = StoreFixture::new();
    fs::write(fixture.path("socket"), "kept").unwrap();
    assert!(VirtioFs::serve(fixture.guest_view(&[]), &fixture.path("socket")).is_err());
    assert_eq!(fs::read(fixture.path("socket")).unwrap(), b"kept");
}
