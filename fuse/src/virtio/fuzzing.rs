//! For `tests/fuzz/`: one request as it lies in a guest's RAM.

use std::fs;
use std::sync::{Arc, LazyLock};

use store_core::{Source, Store};
use virtio_queue::{Queue, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::request;
use super::ring::Ram;
use crate::node::{NodeId, TOP};
use crate::{Exporter, View};

const RAM: usize = 16 << 10;
const DESCRIPTORS: u16 = 4;
/// Where the request's node is, if the request follows the descriptors.
const NODE: usize = 16 * DESCRIPTORS as usize + 16;
const AVAILABLE: u32 = RAM as u32 - 256;
const SECRET: &str = "outside the closure";

/// A view of one object, and the IDs of that object and of one that it must not show.
static FIXTURE: LazyLock<(View, [NodeId; 2])> = LazyLock::new(|| {
    // Every run puts the same there, so the folder is kept for the next.
    let folder =
        std::env::temp_dir().join(format!("store-fuzz-{}", rustix::process::getuid().as_raw()));
    let store = Arc::new(Store::open(&folder).expect("the folder is ours"));
    let [shown, secret] = ["shown", SECRET].map(|text| {
        let scratch = store.scratch().expect("the folder is ours");
        let made = fs::create_dir_all(scratch.join("top/folder"))
            .and_then(|()| fs::write(scratch.join("top/file"), text))
            .and_then(|()| std::os::unix::fs::symlink(text, scratch.join("top/link")));
        made.expect("the folder is ours");
        let source = Source::read(&scratch.join("top"), None).expect("it was just made");
        store.add_source("object", source).expect("the folder is ours")
    });
    let exporter = Exporter::new(store);
    let view = exporter.objects([shown.clone()].into());
    let ids = [(&view, &shown), (&exporter.whole_store(), &secret)].map(|(view, object)| {
        view.lookup(TOP, object.to_basename().as_bytes())
            .ok()
            .and_then(|it| it.found)
            .expect("it is there")
            .id
    });
    (view, ids)
});

/// The bytes are the start of RAM: four descriptors, then whatever they point to. 1 or 2 in the upper
/// half of the node stand for the two objects. Says whether there was a reply.
pub fn fuzz_request(bytes: &[u8]) -> bool {
    let (view, ids) = &*FIXTURE;
    let mut bytes = bytes[..bytes.len().min(RAM / 4)].to_vec();
    let has_secret = |bytes: &[u8]| bytes.windows(SECRET.len()).any(|it| it == SECRET.as_bytes());
    if let Some([.., which @ 1..=2, 0, 0, 0]) = bytes.get(NODE..NODE + 8) {
        let upper = (ids[usize::from(*which) - 1] >> 32) as u32;
        bytes[NODE + 4..NODE + 8].copy_from_slice(&upper.to_le_bytes());
    }
    let ram = Ram::from_ranges(&[(GuestAddress(0), RAM)]).expect("there is memory");
    ram.write_slice(&bytes, GuestAddress(0)).expect("it fits");
    // No flags, one entry, and that is the first descriptor.
    ram.write_slice(&[0, 0, 1, 0, 0, 0], GuestAddress(AVAILABLE.into())).expect("it fits");
    let mut queue = Queue::new(DESCRIPTORS).expect("it is a power of two");
    queue.set_avail_ring_address(Some(AVAILABLE), None);
    queue.set_ready(true);
    let chain = queue.pop_descriptor_chain(&ram);
    let written = chain.map_or(0, |chain| request::answer(view, &ram, chain));

    let mut after = vec![0; RAM];
    ram.read_slice(&mut after, GuestAddress(0)).expect("it fits");
    assert!(has_secret(&bytes) || !has_secret(&after), "a guest has read outside its view");
    written > 0
}
