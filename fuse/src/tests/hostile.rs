//! A guest that sends nonsense can neither stop the exporter nor read outside its view.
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

use super::fixture::{Fixture, wait_until};
use super::guest::{
    AVAILABLE, DESCRIPTORS, Guest, NEXT, QUEUE_SIZE, RAM, REPLY, REQUEST, USED, WRITE, message,
    range,
};
use crate::VirtioFs;
use crate::node::{NodeId, TOP};

const SECRET: &[u8] = b"outside the guest's closure";

/// An opcode, a node and a body.
type Request = (u32, NodeId, Vec<u8>);

/// Runs `attack` on each of `cases`, and checks after each that the same server still answers.
fn check<S: Strategy>(
    cases: impl FnOnce(BoxedStrategy<Request>) -> S,
    attack: impl Fn(&mut Guest, S::Value),
) {
    let fixture = Fixture::new();
    let secret = fixture.add_file("secret", SECRET);
    // The exporter has loaded the secret for another view.
    let exporter = fixture.exporter();
    let lookup = exporter.whole_store().lookup(TOP, secret.to_basename().as_bytes());
    let secret_id = lookup.unwrap().found.unwrap().id;
    let view = exporter.machine(&fixture.root, [fixture.object.clone()].into()).unwrap();
    let server = VirtioFs::serve(view, &fixture.path("socket")).unwrap();
    let mut guest = Guest::boot(&fixture.path("socket"), "ram");

    let object = format!("store/{}", fixture.object.to_basename());
    let requests = requests(guest.find(&object).nodeid, secret_id, &secret);
    let guest = RefCell::new(guest);
    let mut config = Config { rng_seed: RngSeed::Fixed(1), ..Config::default() };
    (config.failure_persistence, config.max_shrink_iters) = (None, 0);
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
    assert!(server.fault().is_none(), "{:?}", server.fault());
}

/// Mostly near to valid, so that they get past the first checks.
fn requests(object: NodeId, secret_id: NodeId, secret: &StorePath) -> BoxedStrategy<Request> {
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

/// Loops, indirect tables, and buffers that lie outside RAM or over the rings.
fn descriptor() -> impl Strategy<Value = Descriptor> {
    let places = vec![0, DESCRIPTORS, AVAILABLE, USED, REQUEST, REPLY, RAM - 1, RAM, u64::MAX];
    let address = prop_oneof![6 => select(places), 2 => 0..RAM, 1 => any::<u64>()];
    let length = prop_oneof![size(), (0..0x1_0002_u32).prop_map(|count| count * 16)];
    (address, length, 0..8_u16, 0..6_u16)
        .prop_map(|(address, length, flags, next)| Descriptor::new(address, length, flags, next))
}

#[test]
fn every_request_gets_a_reply_that_fits_and_holds_no_secret() {
    let room = prop_oneof![0..200_u32, Just(4096), Just(1 << 20)];
    check(
        |requests| vec((requests, room), 16),
        |guest, requests| {
            for ((opcode, node, body), room) in requests {
                guest.send(opcode, node, &body, room);
                let reply = guest.receive().unwrap_or_default();
                assert!(reply.len() <= room as usize);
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
                // The chain at 0 starts soundly, so that its reply goes to the wild buffers.
                let message = message(opcode, node, &body);
                table.insert(0, Descriptor::new(REQUEST, message.len() as u32, NEXT, 1));
                guest.poke(REQUEST, &message);
                guest.offer(&table, head);
                index.inspect(|&index| guest.publish(index));
                // A corrupt ring gets no reply to wait for.
                std::thread::sleep(std::time::Duration::from_micros(300));
            }
        },
    );
}

#[test]
fn a_queue_that_refills_itself_can_be_stopped() {
    // The request's offset is the used ring's index times 256. At that offset the file holds that
    // index plus two, and the reply lands on the available ring's index: one chain always waits.
    let fixture = Fixture::new();
    let mut counts = vec![0; 256 << 16];
    for (used, record) in (0..=u16::MAX).zip(counts.chunks_mut(256)) {
        record[..2].copy_from_slice(&used.wrapping_add(2).to_le_bytes());
    }
    let counts = fixture.add_file("counts", &counts);
    let server = VirtioFs::serve(fixture.machine(&[&counts]), &fixture.path("socket")).unwrap();
    let mut guest = Guest::boot(&fixture.path("socket"), "ram");
    let node = guest.find(&format!("store/{}", counts.to_basename())).nodeid;
    guest.reset();

    let message = message(Opcode::Read as u32, node, range(0, 2).as_slice());
    let before = (size_of::<InHeader>() + offset_of!(ReadIn, offset) + 1) as u32;
    let after = before + 2;
    guest.poke(REQUEST, &message);
    let table = [
        Descriptor::new(REQUEST, before, NEXT, 1),
        Descriptor::new(USED + 2, 2, NEXT, 2),
        Descriptor::new(REQUEST + u64::from(after), message.len() as u32 - after, NEXT, 3),
        Descriptor::new(REPLY, size_of::<OutHeader>() as u32, NEXT | WRITE, 4),
        Descriptor::new(AVAILABLE + 2, 2, WRITE, 0),
    ];
    guest.offer(&table, 0);
    wait_until("the queue has fed itself", || guest.used() > 1000);
    let base = guest.stop();
    assert_eq!(guest.used(), base);
    guest.start(base);
    wait_until("the queue feeds itself again", || guest.used().wrapping_sub(base) > 1000);
    drop(server);
}
