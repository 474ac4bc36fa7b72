//! The entry point through which `tests/fuzz/` sends arbitrary requests to the virtio-fs server. It
//! checks that no request can read an object outside the guest's *view*, the set of store objects
//! that the guest was given.

use std::fs;
use std::sync::{Arc, LazyLock};

use store_core::{Context, HashedFiles, Result, Store, StorePath};
use virtio_queue::{Queue, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::request;
use super::ring::GuestRam;
use crate::node::{NodeId, TOP_ID};
use crate::{Exporter, FileSystemView};

const RAM_SIZE: usize = 16 << 10;
const DESCRIPTOR_COUNT: u16 = 4;
/// The address of the node ID in a request that directly follows the descriptor table.
const NODE_ID_ADDRESS: usize = 16 * DESCRIPTOR_COUNT as usize + 16;
const AVAILABLE_RING_ADDRESS: u32 = RAM_SIZE as u32 - 256;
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
    let ram = GuestRam::from_ranges(&[(GuestAddress(0), RAM_SIZE)]).expect("the RAM can be mapped");
    ram.write_slice(&bytes, GuestAddress(0)).expect("the input fits in the RAM");
    // The available ring has no flags and one entry, which is descriptor 0.
    ram.write_slice(&[0, 0, 1, 0, 0, 0], GuestAddress(AVAILABLE_RING_ADDRESS.into()))
        .expect("the ring fits in the RAM");
    let mut queue = Queue::new(DESCRIPTOR_COUNT).expect("the size is a power of two");
    queue.set_avail_ring_address(Some(AVAILABLE_RING_ADDRESS), None);
    queue.set_ready(true);
    let Some(chain) = queue.pop_descriptor_chain(&ram) else { return false };
    let written = request::answer(&fixture.view, &ram, chain);

    let mut ram_after = vec![0; RAM_SIZE];
    ram.read_slice(&mut ram_after, GuestAddress(0)).expect("the buffer has the size of the RAM");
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
