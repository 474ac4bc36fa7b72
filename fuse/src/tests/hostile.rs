//! Property tests that a guest which sends invalid requests can neither stop the virtio-fs server
//! nor read an object outside its *view*, the set of store objects that it was given.
//!
//! The seed is fixed. Set `PROPTEST_CASES` for a longer search.

use std::cell::RefCell;
use std::mem::offset_of;

use fuse_backend_rs::abi::fuse_abi::{InHeader, Opcode, OutHeader, ReadIn};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use store_core::StorePath;
use virtio_queue::desc::split::Descriptor;
use vm_memory::ByteValued;

use super::fixture::{StoreFixture, wait_until};
use super::guest::{
    AVAILABLE_RING, DESCRIPTOR_TABLE, FakeGuest, NEXT, QUEUE_SIZE, RAM_SIZE, REPLY_BUFFER,
    REQUEST_BUFFER, USED_RING, WRITE, message, range,
};
use crate::VirtioFs;
use crate::node::{NodeId, TOP_ID};

const SECRET: &[u8] = b"outside the guest's closure";

/// The opcode, the node ID and the body of a request.
type RawRequest = (u32, NodeId, Vec<u8>);

/// Runs `attack` with each generated case, and then checks that the same server still answers
/// correctly. `cases` builds the strategy for the cases from a strategy for single requests.
fn check<S: Strategy>(
    cases: impl FnOnce(BoxedStrategy<RawRequest>) -> S,
    attack: impl Fn(&mut FakeGuest, S::Value),
) {
    let fixture = StoreFixture::new();
    let secret = fixture.add_file("secret", SECRET);
    // Another view makes the exporter load the secret, and reveals the secret's node ID.
    let exporter = fixture.exporter();
    let lookup = exporter.whole_store_view().lookup(TOP_ID, secret.to_basename().as_bytes());
    let secret_id = lookup.unwrap().found.unwrap().id;
    let view = exporter.guest_view(&fixture.rootfs, [fixture.object.clone()].into()).unwrap();
    let server = VirtioFs::serve(view, &fixture.path("socket")).unwrap();
    let mut guest = FakeGuest::boot(&fixture.path("socket"), "ram");

    let object = format!("store/{}", fixture.object.to_basename());
    let requests = requests(guest.find(&object).nodeid, secret_id, &secret);
    let guest = RefCell::new(guest);
    let config = Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    };
    let result = TestRunner::new(config).run(&cases(requests), |case| {
        let guest = &mut *guest.borrow_mut();
        attack(guest, case);
        guest.reset();
        let run = guest.find(&format!("{object}/bin/run")).nodeid;
        prop_assert_eq!(guest.read(run, 0, 9).unwrap(), b"#!/bin/sh");
        prop_assert!(guest.read(secret_id, 0, 99).is_err());
        Ok(())
    });
    result.unwrap();
    assert!(server.first_error().is_none(), "{:?}", server.first_error());
}

/// Generates requests that are mostly almost valid, so that they get past the first checks.
fn requests(object: NodeId, secret_id: NodeId, secret: &StorePath) -> BoxedStrategy<RawRequest> {
    use Opcode::*;
    let served = [Lookup, Getattr, Readlink, Read, Readdir, Readdirplus, Getxattr, Listxattr];
    let opcode = prop_oneof![
        6 => select(served.map(|opcode| opcode as u32).to_vec()),
        3 => 0..60_u32,
        1 => any::<u32>(),
    ];
    let node = prop_oneof![
        4 => 0..16_u64,
        4 => object - 1..object + 8,
        1 => object..object + 400,
        1 => select(vec![secret_id, u64::MAX, u32::MAX.into(), object + u64::from(u32::MAX)]),
        1 => any::<u64>(),
    ];
    let secret = secret.to_basename();
    let names = ["..", ".", "", "/", "root", "large", &secret, &format!("../{secret}")];
    let name = select(names.map(|name| format!("{name}\0").into_bytes()).to_vec());
    let offset = prop_oneof![0..400_u64, u64::MAX - 4..=u64::MAX, any::<u64>()];
    let body = prop_oneof![
        name,
        (offset, size()).prop_map(|(offset, size)| range(offset, size).as_slice().to_vec()),
        vec(any::<u8>(), 0..64),
        vec(1..=u8::MAX, 250..300),
    ];
    (opcode, node, body).boxed()
}

fn size() -> impl Strategy<Value = u32> {
    prop_oneof![0..64_u32, 0..8192_u32, Just(1 << 20), Just(u32::MAX), any::<u32>()]
}

/// Generates descriptors that form loops, are indirect, or point outside the RAM or at the rings.
fn descriptor() -> impl Strategy<Value = Descriptor> {
    let places = vec![
        0,
        DESCRIPTOR_TABLE,
        AVAILABLE_RING,
        USED_RING,
        REQUEST_BUFFER,
        REPLY_BUFFER,
        RAM_SIZE - 1,
        RAM_SIZE,
        u64::MAX,
    ];
    let address = prop_oneof![6 => select(places), 2 => 0..RAM_SIZE, 1 => any::<u64>()];
    let length = prop_oneof![size(), (0..0x1_0002_u32).prop_map(|count| count * 16)];
    (address, length, 0..8_u16, 0..6_u16)
        .prop_map(|(address, length, flags, next)| Descriptor::new(address, length, flags, next))
}

#[test]
fn every_request_gets_a_reply_that_fits_and_holds_no_secret() {
    let reply_size = prop_oneof![0..200_u32, Just(4096), Just(1 << 20)];
    check(
        |requests| vec((requests, reply_size), 16),
        |guest, requests| {
            for ((opcode, node, body), reply_size) in requests {
                guest.send(opcode, node, &body, reply_size);
                let reply = guest.receive().unwrap_or_default();
                assert!(reply.len() <= reply_size as usize);
                assert!(!reply.windows(SECRET.len()).any(|part| part == SECRET));
            }
        },
    );
}

#[test]
fn corrupt_chains_and_rings_leave_the_device_usable() {
    let head = prop_oneof![8 => 0..2_u16, 1 => 0..QUEUE_SIZE * 2];
    let index = proptest::option::weighted(0.3, prop_oneof![0..QUEUE_SIZE * 2, any::<u16>()]);
    check(
        |requests| vec((requests, vec(descriptor(), 1..6), head, index), 4),
        |guest, chains| {
            for ((opcode, node, body), mut table, head, index) in chains {
                // Descriptor 0 holds a real request, so that a reply is written to the random
                // buffers.
                let message = message(opcode, node, &body);
                table.insert(0, Descriptor::new(REQUEST_BUFFER, message.len() as u32, NEXT, 1));
                guest.write_ram(REQUEST_BUFFER, &message);
                guest.offer(&table, head);
                if let Some(index) = index {
                    guest.publish(index);
                }
                // A corrupt ring gives no reply to wait for. The pause only makes it likely that
                // the server sees this chain, and the test passes either way.
                std::thread::sleep(std::time::Duration::from_micros(300));
            }
        },
    );
}

#[test]
fn a_queue_that_refills_itself_can_be_stopped() {
    // The descriptors make the used ring's index part of a READ request, whose offset is then that
    // index times 256. At that offset, the file contains the index plus two. The reply is written
    // over the available ring's index, so after every request one more is waiting.
    let fixture = StoreFixture::new();
    let mut counts = vec![0; 256 << 16];
    for (used, record) in (0..=u16::MAX).zip(counts.chunks_mut(256)) {
        record[..2].copy_from_slice(&used.wrapping_add(2).to_le_bytes());
    }
    let counts = fixture.add_file("counts", &counts);
    let server = VirtioFs::serve(fixture.guest_view(&[&counts]), &fixture.path("socket")).unwrap();
    let mut guest = FakeGuest::boot(&fixture.path("socket"), "ram");
    let node = guest.find(&format!("store/{}", counts.to_basename())).nodeid;
    guest.reset();

    let message = message(Opcode::Read as u32, node, range(0, 2).as_slice());
    let before = (size_of::<InHeader>() + offset_of!(ReadIn, offset) + 1) as u32;
    let after = before + 2;
    guest.write_ram(REQUEST_BUFFER, &message);
    let table = [
        Descriptor::new(REQUEST_BUFFER, before, NEXT, 1),
        Descriptor::new(USED_RING + 2, 2, NEXT, 2),
        Descriptor::new(REQUEST_BUFFER + u64::from(after), message.len() as u32 - after, NEXT, 3),
        Descriptor::new(REPLY_BUFFER, size_of::<OutHeader>() as u32, NEXT | WRITE, 4),
        Descriptor::new(AVAILABLE_RING + 2, 2, WRITE, 0),
    ];
    guest.offer(&table, 0);
    wait_until("the queue has fed itself", || guest.used() > 1000);
    let base = guest.stop();
    assert_eq!(guest.used(), base);
    guest.start(base);
    wait_until("the queue feeds itself again", || guest.used().wrapping_sub(base) > 1000);
    drop(server);
}
