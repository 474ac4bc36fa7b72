//! What an action does on its worker.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use store_builder::{Fulfilment, Order};
use store_core::{Context, Result, Store, files};

use super::parcel::{self, INPUTS, MANIFEST, Manifest, OBJECTS, RECEIPT, Receipt};
use crate::in_parallel;

/// The store of an action that has been given none.
const OWN_ROOT: &str = "root";

/// Has `fulfil` run the order in the current folder, and says whether that has passed. `host` is
/// why no sandbox can be made here, if that is so.
pub fn work(
    host: Result<()>,
    fulfil: impl FnOnce(&Arc<Store>, &Order) -> Result<Fulfilment>,
) -> Result<bool> {
    let text = fs::read(MANIFEST).at("read", MANIFEST.as_ref())?;
    let manifest: Manifest<Order> = serde_json::from_slice(&text).at("read", MANIFEST.as_ref())?;
    // Since Linux 5.12, root needs a capability to appear in a user namespace, and other users none.
    let wants_user = host.is_err() && rustix::process::geteuid().is_root();
    let root = manifest.root.as_deref().unwrap_or(OWN_ROOT);
    let store = host.and_then(|()| Store::open(root.as_ref())).map(Arc::new);
    let fulfilment = store.clone().and_then(|store| {
        unpack(&store, &manifest.objects)?;
        fulfil(&store, &manifest.order)
    });
    let fulfilment = fulfilment.unwrap_or_else(Fulfilment::failed);
    let has_passed = fulfilment.failure.is_none();
    let mut receipt = Receipt::seal(store.as_deref().ok(), fulfilment, OBJECTS.as_ref())?;
    receipt.wants_user = wants_user;
    fs::write(RECEIPT, serde_json::to_vec(&receipt).expect("a receipt is plain data"))
        .at("write", RECEIPT.as_ref())?;
    if manifest.root.is_none() {
        // Not every cluster can remove folders that are read-only.
        files::remove(OWN_ROOT.as_ref())?;
    }
    Ok(has_passed)
}

fn unpack(store: &Store, objects: &[String]) -> Result<()> {
    let mut missing = Vec::new();
    for info in objects.iter().map(|text| parcel::parse(text)) {
        let info = info?;
        missing.extend((!store.contains(&info.claim.path)?).then_some(info));
    }
    missing.sort_by_key(|info| std::cmp::Reverse(info.claim.nar_size));
    store.admit(in_parallel(&missing, |info| {
        let path = Path::new(INPUTS).join(&info.url);
        parcel::unpack(store, &info.claim, File::open(&path).at("read", &path)?)
    })?)
}
