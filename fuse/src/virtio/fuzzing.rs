//! The entry point through which `tests/fuzz/` sends arbitrary requests to the virtio-fs server. It
//! checks that no request can read an object outside the guest's *view*, the set of store objects
//! that the guest was given.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock};

use rustix::fs::{MemfdFlags, memfd_create};
use store_core::{Context, HashedFiles, Result, Store, StorePath};

use super::memory::{GuestMemory, RamRegion};
use super::queue::PackedQueue;
use super::request;
use crate::node::{NodeId, TOP_ID};
use crate::{Exporter, FileSystemView};

const RAM_SIZE: usize = 16 << 10;
const DESCRIPTOR_COUNT: u16 = 4;
/// The address of the node ID in a request that directly follows the ring of descriptors.
const NODE_ID_ADDRESS: usize = 16 * DESCRIPTOR_COUNT as usize + 16;
/// The position of a new queue in vhost-user's encoding: index 0, with the wrap counter set.
const QUEUE_START: u32 = 0x8000;
/// The contents of the object that the view must not reveal.
const SECRET: &str = "outside the closure";

/// A view of one object, in a store that also has a secret object.
struct FuzzFixture {
    view: FileSystemView,
    visible_id: NodeId,
    secret_id: NodeId,
}

static FIXTURE: LazyLock<FuzzFixture> = LazyLock::new(|| {
    // Every run adds the same objects, so the store is kept for the next run.
    let name = format!("store-fuzz-{}", rustix::process::getuid().as_raw());
    let store = Store::open(&std::env::temp_dir().join(name)).expect("the store can be opened");
    let visible = add_object(&store, "shown").expect("the store is writable");
    let secret = add_object(&store, SECRET).expect("the store is writable");
    let exporter = Exporter::new(Arc::new(store));
    let view = exporter.objects_view([visible.clone()].into());
    let node_id = |view: &FileSystemView, object: &StorePath| {
        let lookup = view.lookup(TOP_ID, object.to_basename().as_bytes());
        lookup.ok().and_then(|lookup| lookup.found).expect("the object is in the view").id
    };
    let visible_id = node_id(&view, &visible);
    let secret_id = node_id(&exporter.whole_store_view(), &secret);
    FuzzFixture { view, visible_id, secret_id }
});

/// Answers one request, and returns whether there was a reply.
///
/// `bytes` become the start of the guest's RAM: four descriptors, and then whatever they point to.
/// The upper half of a node ID is a 32-bit number that identifies an object, and a fuzzer cannot
/// guess it. So an upper half of 1 is replaced by the visible object's number, and 2 by the secret
/// object's.
pub fn fuzz_request(bytes: &[u8]) -> bool {
    let fixture = &*FIXTURE;
    let mut bytes = bytes[..bytes.len().min(RAM_SIZE / 4)].to_vec();
    if let Some(upper_half) = bytes.get_mut(NODE_ID_ADDRESS + 4..NODE_ID_ADDRESS + 8) {
        match upper_half {
            [1, 0, 0, 0] => upper_half.copy_from_slice(&fixture.visible_id.to_le_bytes()[4..]),
            [2, 0, 0, 0] => upper_half.copy_from_slice(&fixture.secret_id.to_le_bytes()[4..]),
            _ => {}
        }
    }
    // A memory file stands in for the memory of QEMU.
    let ram = File::from(memfd_create("ram", MemfdFlags::CLOEXEC).expect("the RAM can be created"));
    ram.set_len(RAM_SIZE as u64).expect("the RAM can be created");
    ram.write_all_at(&bytes, 0).expect("the input fits in the RAM");
    let mut memory = GuestMemory::new(ram.try_clone().expect("the file can be duplicated"));
    memory.regions.push(RamRegion { guest_address: 0, qemu_address: 0, size: RAM_SIZE as u64 });
    let mut queue = PackedQueue::default();
    queue.size = DESCRIPTOR_COUNT;
    queue.set_base(QUEUE_START);
    let mut written = 0;
    queue.answer_next(&memory, |chain| {
        written = request::answer(&fixture.view, chain);
        written
    });

    let length = ram.metadata().expect("the file is open").len();
    assert_eq!(length, RAM_SIZE as u64, "a guest has written outside its RAM");
    let mut ram_after = vec![0; RAM_SIZE];
    ram.read_exact_at(&mut ram_after, 0).expect("the buffer has the size of the RAM");
    assert!(has_secret(&bytes) || !has_secret(&ram_after), "a guest has read outside its view");
    written > 0
}

/// Adds an object that has a directory, and a file and a symlink that both contain `text`.
fn add_object(store: &Store, text: &str) -> Result<StorePath> {
    let scratch = store.scratch()?;
    let top = scratch.join("top");
    fs::create_dir_all(top.join("folder")).path_context("create", &top)?;
    fs::write(top.join("file"), text).path_context("write in", &top)?;
    std::os::unix::fs::symlink(text, top.join("link")).path_context("write in", &top)?;
    store.add_source("object", HashedFiles::read(&top, None)?)
}

fn has_secret(bytes: &[u8]) -> bool {
    bytes.windows(SECRET.len()).any(|window| window == SECRET.as_bytes())
}
