//! Guards the cache keys that depend on this crate: the paths of generated derivations, and the
//! fingerprint of the lock file. A change to either makes users build everything again.

use std::fs;
use std::path::PathBuf;

use store_builder::{Progress, Task};
use store_core::Store;
use tempfile::TempDir;

use super::*;
use crate::DebianSettings;
use crate::context::SourceContext;

struct NoProgress;

impl Progress for NoProgress {
    fn queued(&self, _: &Task) {}
    fn started(&self, _: &Task) {}
    fn finished(&self, _: &Task) {}
    fn printed(&self, _: &Task, _: &str) {}
    fn note(&self, _: &str) {}
}

/// Creates a provider for `sample-lock.toml` with an empty store in `directory`. It never runs apt.
fn sample_provider(directory: &TempDir) -> LockedPackages {
    let lock_file = directory.path().join("store.lock");
    fs::write(&lock_file, include_str!("sample-lock.toml")).unwrap();
    let settings = DebianSettings {
        mirrors: Vec::new(),
        keyring: PathBuf::new(),
        lock_file,
        locked: true,
        offline: true,
        keep_lock: true,
    };
    let store = Arc::new(Store::open(&directory.path().join("store")).unwrap());
    let context = Arc::new(SourceContext::new(store, settings, Arc::new(NoProgress)));
    LockedPackages::new(Arc::new(DebianSource::new(context)))
}

/// If this fails because of an intended change, add an entry to [`GENERATOR_VERSION`].
#[test]
fn generated_derivations_keep_their_paths() {
    let directory = TempDir::new().unwrap();
    let provider = sample_provider(&directory);
    let check = |groups: &[&str], debconf_answers: &str, expected: &str| {
        let recipe =
            provider.recipes.rootfs(&PackageSelection::for_test(groups, debconf_answers)).unwrap();
        assert_eq!(GeneratedDerivation::from(recipe).path.to_basename(), expected);
    };
    check(&[], "", "4ijgm5cmklwm0zbm80pnxc7fs4pw5ppi-debian-base.drv");
    check(&["small"], "", "2d8ff7zwdyb6233i2z9z2vqi1vvrx1az-debian-small.drv");
    // This has all four layers: the base, a shared group, a large package and a small one.
    check(
        &["cc ld", "linux-image-1", "small"],
        "",
        "293gwjimc2mymhkvz4adwc6wq3d1c6aw-debian-small.drv",
    );
    check(&[], "a b string c", "wxqawp0j7yzhhcw4g7yr9vj0ng6idfw6-debian-settings.drv");
}

#[test]
fn the_fingerprint_of_a_lock_file_is_stable() {
    let directory = TempDir::new().unwrap();
    let fingerprint = sample_provider(&directory).fingerprint().unwrap();
    assert_eq!(fingerprint, "1c65f597af8b50170473d0ee17da43b4ce044a23507eb94298c60fa26fdece69");
}
