//! The libFuzzer program. It runs the fuzz target that the environment variable `FUZZ_TARGET`
//! names.

#![no_main]

use std::sync::LazyLock;

use store_fuzz::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let wanted = std::env::var("FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.iter().find(|(name, _)| *name == wanted).map(|(_, target)| *target);
    found.unwrap_or_else(|| panic!("set FUZZ_TARGET to one of {:?}", TARGETS.map(|(name, _)| name)))
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    TARGET(bytes);
});
