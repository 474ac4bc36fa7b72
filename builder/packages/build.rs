//! Compiles this crate's one C file, and hashes all of the crate's sources. The hash goes into cache keys,
//! so that a change to the code that generates derivations invalidates what was cached about them.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

/// The shared library that is preloaded into Debian's maintainer scripts, so that the files they
/// create get the right owner.
const PRELOAD_SOURCE: &str = "src/debian/creator.c";

fn main() {
    println!("cargo::rerun-if-changed=src");
    let mut hasher = blake3::Hasher::new();
    hash_sources(Path::new("src"), &mut hasher);
    println!("cargo::rustc-env=PACKAGES_SOURCE_HASH={}", hasher.finalize());
    compile_preload_library();
}

fn hash_sources(directory: &Path, hasher: &mut blake3::Hasher) {
    let entries = fs::read_dir(directory).expect("the sources can be listed");
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    for path in paths {
        if path.is_dir() {
            hash_sources(&path, hasher);
        } else if path
            .extension()
            .is_some_and(|extension| extension == "rs" || extension == "sh" || extension == "c")
        {
            let text = fs::read(&path).expect("the sources can be read");
            hasher.update(blake3::hash(&text).as_bytes());
        }
    }
}

fn compile_preload_library() {
    let library =
        Path::new(&env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("creator.so");
    // The library runs with Debian's C library, so it must not be linked against the host's.
    let status = Command::new("cc")
        .args(["-shared", "-nostdlib", "-fPIC", "-fno-builtin", "-fno-stack-protector", "-O1"])
        .args(["-Wall", PRELOAD_SOURCE, "-o"])
        .arg(library)
        .status();
    assert!(status.is_ok_and(|status| status.success()), "cannot compile {PRELOAD_SOURCE} with cc");
}
