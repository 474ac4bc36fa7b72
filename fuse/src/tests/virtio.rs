//! Tests of the virtio-fs server, with a fake guest in the place of QEMU and a kernel.

use std::fs;

use fuse_backend_rs::abi::fuse_abi::{
    Dirent, EntryOut, FsOptions, GetxattrIn, GetxattrOut, InitIn, InitOut, Opcode, OpenIn,
};
use rustix::io::Errno;
use vm_memory::ByteValued;

use super::fixture::{CAPABILITY, StoreFixture, large_contents, many_names};
use super::guest::{
    Descriptor, FakeGuest, INDIRECT, INDIRECT_TABLE, NEXT, RAM_SIZE, REPLY_BUFFER, REQUEST_BUFFER,
    WRITE, message, parse, range,
};
use crate::VirtioFs;
use crate::node::{FOREVER, NodeId, TOP_ID};

fn boot(fixture: &StoreFixture) -> (VirtioFs, FakeGuest) {
    FakeGuest::boot(fixture.guest_view(&[]))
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

    let late = fixture.add_file("late", b"late");
    drop(server);
    let successor = guest.move_to(fixture.guest_view(&[&late]));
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
fn a_reply_is_spread_over_the_buffers_of_an_indirect_table() {
    let fixture = StoreFixture::new();
    let (_server, mut guest) = boot(&fixture);
    let file = in_object(&fixture, &mut guest, "large");
    let request = message(Opcode::Read as u32, file, range(5, 300_000).as_slice());
    guest.write_ram(REQUEST_BUFFER, &request);
    let parts = [(0x10_0000, 100_000), (0x10_0000 + 100_000, 50_000), (0x1_0000, 150_000)];
    let mut table = vec![
        Descriptor::new(REQUEST_BUFFER, 7, 0),
        Descriptor::new(REQUEST_BUFFER + 7, request.len() as u32 - 7, 0),
        Descriptor::new(REPLY_BUFFER, 16, WRITE),
    ];
    table.extend(parts.map(|(address, length)| Descriptor::new(address, length, WRITE)));
    let table: Vec<_> = table.into_iter().flat_map(Descriptor::encode).collect();
    guest.write_ram(INDIRECT_TABLE, &table);
    guest.offer(&[Descriptor::new(INDIRECT_TABLE, table.len() as u32, INDIRECT)]);
    assert_eq!(guest.wait_for_reply(), 300_016);
    let received = parts.map(|(address, length)| guest.read_ram(address, length as usize));
    assert!(received.concat() == large_contents()[5..300_005]);
}

#[test]
fn a_buffer_that_reaches_beyond_the_ram_is_refused() {
    let fixture = StoreFixture::new();
    let (_server, mut guest) = boot(&fixture);
    let request = message(Opcode::Getattr as u32, TOP_ID, &[0; 16]);
    guest.write_ram(REQUEST_BUFFER, &request);
    for address in [RAM_SIZE - 199, RAM_SIZE, u64::MAX - 100] {
        let request = Descriptor::new(REQUEST_BUFFER, request.len() as u32, NEXT);
        guest.offer(&[request, Descriptor::new(address, 200, WRITE)]);
        assert_eq!(guest.wait_for_reply(), 0);
    }
    assert!(guest.is_qemu_untouched());
    assert_ne!(guest.find("root").nodeid, 0);
}
