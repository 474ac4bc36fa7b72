//! The second half of `store verify --repair`: rebuilds the damaged objects that the first half,
//! [`Repair::start`], could not restore. Those objects are called *lost*.

use store_builder::{Builder, RealiseOptions};
use store_core::{DamagedObject, Error, Repair, Result, Store, StorePath, Verifier};

/// What a repair has found and done.
pub struct RepairSummary {
    /// The objects that were damaged.
    pub damage: Vec<DamagedObject>,
    /// The objects that had to be removed, because they or their references could not be restored.
    pub removed: Vec<StorePath>,
}

/// Rebuilds the objects that `repair` has lost, ends the repair, and checks the result. `builder` is
/// called only if there is something to build.
pub fn finish_repair<'a>(
    store: &Store,
    repair: Repair<'_>,
    builder: impl Fn() -> Result<&'a Builder>,
    options: RealiseOptions,
) -> Result<RepairSummary> {
    // One lost object may be an input of another, so builds are repeated for as long as they make progress.
    let mut previous_count = usize::MAX;
    loop {
        let derivations: Vec<_> = repair
            .lost
            .iter()
            .filter(|lost| !store.contains(&lost.path).unwrap_or(false))
            .filter_map(|lost| lost.deriver.clone())
            .filter(|derivation| is_reproducible(store, derivation))
            .collect();
        if derivations.is_empty() || derivations.len() >= previous_count {
            break;
        }
        previous_count = derivations.len();
        builder()?.realise(&derivations, options);
    }

    let damage = repair.damage.clone();
    let removed = repair.finish()?;
    let damaged_objects: Vec<_> = damage.iter().map(|damage| damage.path.clone()).collect();
    if let Some(DamagedObject { path, problem }) =
        Verifier::new(store).verify(&damaged_objects, || ())?.pop()
    {
        return Err(Error::failure(format!("{path} cannot be repaired: {problem}"))
            .hint("remove the links to it, and run `store gc`"));
    }
    Ok(RepairSummary { damage, removed })
}

/// Returns whether building the derivation again could give the same output. A test never gives the same
/// report twice.
fn is_reproducible(store: &Store, derivation: &StorePath) -> bool {
    store
        .read_derivation(derivation)
        .is_ok_and(|derivation| derivation.builder != "builtin:vm-test")
}
