//! Guards the paths of generated derivations. If they change, users have to install every root file
//! system again, and to rebuild everything that depends on one.

use std::fs;

use store_builder::{Progress, ProgressTask};
use store_core::Store;
use tempfile::TempDir;

use super::*;
use crate::PackageSettings;
use crate::context::SourceContext;

struct NoProgress;

impl Progress for NoProgress {
    fn queued(&self, _: &ProgressTask) {}
    fn started(&self, _: &ProgressTask) {}
    fn finished(&self, _: &ProgressTask) {}
    fn printed(&self, _: &ProgressTask, _: &str) {}
    fn note(&self, _: &str) {}
}

/// Creates a provider for `sample-lock.toml` with an empty store in `directory`. It never runs apt.
fn sample_provider(directory: &TempDir) -> LockedPackages {
    let lock_file = directory.path().join("store.lock");
    fs::write(&lock_file, include_str!("sample-lock.toml")).unwrap();
    let settings = PackageSettings {
        mirrors: Vec::new(),
        archive: None,
        keyring: None,
        registry_mirror: None,
        image_builder: None,
        lock_file,
        locked: true,
        offline: true,
        pin_in_memory: true,
    };
    let store = Arc::new(Store::open(&directory.path().join("store")).unwrap());
    let context = Arc::new(SourceContext::new(store, settings, Arc::new(NoProgress)));
    LockedPackages::new(
        Arc::new(DebianSource::new(context.clone())),
        Arc::new(ProjectSource::new(context)),
    )
}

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
