//! Property tests that a guest which sends invalid requests cannot stop the virtio-fs server, write
//! outside its RAM, or read an object outside its *view*, the set of store objects that it was given.
//!
//! The seed is fixed. Set `PROPTEST_CASES` for a longer search.

use std::cell::RefCell;

use fuse_backend_rs::abi::fuse_abi::{Opcode, OutHeader};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use store_core::StorePath;
use vm_memory::ByteValued;

use super::fixture::{StoreFixture, wait_until};
use super::guest::{
    AVAILABLE, Descriptor, FakeGuest, INDIRECT, INDIRECT_TABLE, NEXT, QUEUE_SIZE, RAM_SIZE,
    REPLY_BUFFER, REQUEST_BUFFER, RING, USED, WRITE, message, range,
};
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
    let (server, mut guest) = FakeGuest::boot(view);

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
        prop_assert!(guest.is_qemu_untouched());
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

/// Generates descriptors that never end, are indirect, or point outside the RAM or at the ring.
fn descriptor() -> impl Strategy<Value = Descriptor> {
    let places = vec![
        0,
        RING,
        INDIRECT_TABLE,
        REQUEST_BUFFER,
        REPLY_BUFFER,
        RAM_SIZE - 1,
        RAM_SIZE,
        u64::MAX,
    ];
    let address = prop_oneof![6 => select(places), 2 => 0..RAM_SIZE, 1 => any::<u64>()];
    let length = prop_oneof![size(), (0..0x1_0002_u32).prop_map(|count| count * 16)];
    (address, length, 0..8_u16)
        .prop_map(|(address, length, flags)| Descriptor::new(address, length, flags))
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
    check(
        |requests| vec((requests, vec(descriptor(), 1..6), any::<bool>()), 4),
        |guest, chains| {
            for ((opcode, node, body), mut chain, is_indirect) in chains {
                // Descriptor 0 holds a real request, so that a reply is written to the random
                // buffers.
                let message = message(opcode, node, &body);
                chain.insert(0, Descriptor::new(REQUEST_BUFFER, message.len() as u32, NEXT));
                guest.write_ram(REQUEST_BUFFER, &message);
                if is_indirect {
                    let table: Vec<_> = chain.into_iter().flat_map(Descriptor::encode).collect();
                    guest.write_ram(INDIRECT_TABLE, &table);
                    chain = vec![Descriptor::new(INDIRECT_TABLE, table.len() as u32, INDIRECT)];
                }
                guest.offer(&chain);
                // A corrupt ring gives no reply to wait for. The pause only makes it likely that
                // the server sees this chain, and the test passes either way.
                std::thread::sleep(std::time::Duration::from_micros(300));
            }
        },
    );
}

#[test]
fn a_queue_that_refills_itself_can_be_stopped() {
    // The reply to each request overwrites the half of the ring that the server is not using. The
    // files that are read hold descriptors for that half, which make the next request.
    const CHAIN_LENGTH: u16 = QUEUE_SIZE / 2;
    const HALF_RING_SIZE: u32 = 16 * CHAIN_LENGTH as u32;
    let request_length = message(0, 0, range(0, 0).as_slice()).len() as u32;
    // The server takes four chains to go round the ring twice, after which the flags repeat.
    let chain = |number: u64| {
        let next_half = RING + (number + 1) % 2 * u64::from(HALF_RING_SIZE);
        let mut chain = vec![Descriptor::new(REQUEST_BUFFER + 256 * number, request_length, NEXT)];
        chain.resize(usize::from(CHAIN_LENGTH) - 2, Descriptor::new(0, 0, NEXT));
        chain.push(Descriptor::new(REPLY_BUFFER, size_of::<OutHeader>() as u32, NEXT | WRITE));
        chain.push(Descriptor::new(next_half, HALF_RING_SIZE, WRITE));
        chain
    };
    let mut contents = Vec::new();
    for number in 0..4 {
        let offered = if number < 2 { AVAILABLE } else { USED };
        for descriptor in chain(number) {
            contents
                .extend(Descriptor { flags: descriptor.flags | offered, ..descriptor }.encode());
        }
    }
    let fixture = StoreFixture::new();
    let file = fixture.add_file("chains", &contents);
    let (server, mut guest) = FakeGuest::boot(fixture.guest_view(&[&file]));
    let node = guest.find(&format!("store/{}", file.to_basename())).nodeid;
    guest.reset();
    for number in 0..4 {
        let next_chain = range((number + 1) % 4 * u64::from(HALF_RING_SIZE), HALF_RING_SIZE);
        let request = message(Opcode::Read as u32, node, next_chain.as_slice());
        guest.write_ram(REQUEST_BUFFER + 256 * number, &request);
    }

    guest.offer(&chain(0));
    for _ in 0..2 {
        let interrupts = guest.attach_interrupt();
        let mut count = 0;
        wait_until("the queue has fed itself", || {
            count += interrupts.read().unwrap_or(0);
            count > 1000
        });
        let base = guest.stop();
        guest.start(base);
    }
    drop(server);
}
