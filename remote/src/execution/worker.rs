//! What an action does on its worker.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use store_builder::{Fulfilment, Order};
use store_core::{CancellationToken, Context, Error, Result, Store, files};

use super::parcel::{self, INPUTS, MANIFEST, Manifest, OBJECTS, RECEIPT, Receipt};
use super::timed_out;
use crate::in_parallel;

/// The store of an action that has been given none.
const OWN_ROOT: &str = "root";
/// The most time that a test gives up so that it can write its report before the action's timeout.
const REPORT_TIME: Duration = Duration::from_secs(10);

/// Has `fulfil` run the order in the current folder, and says whether the cluster may cache the result.
/// `host` is why no sandbox can be made here, if that is so. `fulfil` has to end once `cancelled` is cancelled.
pub fn work(
    host: Result<()>,
    cancelled: &CancellationToken,
    fulfil: impl FnOnce(&Arc<Store>, &Order) -> Result<Fulfilment>,
) -> Result<bool> {
    let text = fs::read(MANIFEST).path_context("read", MANIFEST.as_ref())?;
    let manifest: Manifest<Order> =
        serde_json::from_slice(&text).path_context("read", MANIFEST.as_ref())?;
    let is_test = manifest.order.settings.is_some();
    let deadline = manifest.timeout.filter(|_| is_test).map(|it| cancel_before(it, cancelled));
    // Since Linux 5.12, root needs a capability to appear in a user namespace, and other users none.
    let wants_user = host.is_err() && rustix::process::geteuid().is_root();
    let root = manifest.root.as_deref().unwrap_or(OWN_ROOT);
    let store = host.and_then(|()| Store::open(root.as_ref())).map(Arc::new);
    let fulfilment = store.clone().and_then(|store| {
        unpack(&store, &manifest.objects)?;
        fulfil(&store, &manifest.order)
    });
    let mut fulfilment = fulfilment.unwrap_or_else(Fulfilment::failed);
    if fulfilment.failure.is_some() && cancelled.is_cancelled() {
        fulfilment.failure = Some(match deadline {
            Some(deadline) if Instant::now() >= deadline => timed_out(),
            _ => Error::host("the cluster has stopped the test"),
        });
    }
    let may_cache = fulfilment.failure.is_none() && !fulfilment.is_flaky;
    let mut receipt = Receipt::seal(store.as_deref().ok(), fulfilment, OBJECTS.as_ref())?;
    receipt.wants_user = wants_user;
    fs::write(RECEIPT, serde_json::to_vec(&receipt).expect("a receipt is plain data"))
        .path_context("write", RECEIPT.as_ref())?;
    if manifest.root.is_none() {
        // Not every cluster can remove folders that are read-only.
        files::remove(OWN_ROOT.as_ref())?;
    }
    Ok(may_cache)
}

/// Cancels the work shortly before the cluster would kill it, and returns when that will be.
fn cancel_before(timeout: Duration, cancelled: &CancellationToken) -> Instant {
    let time = timeout - REPORT_TIME.min(timeout / 4);
    let (deadline, cancelled) = (Instant::now() + time, cancelled.clone());
    thread::spawn(move || {
        thread::sleep(time);
        cancelled.cancel();
    });
    deadline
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
        parcel::unpack(store, &info.claim, File::open(&path).path_context("read", &path)?)
    })?)
}
