//! Compiles `src/debian/creator.c`, the shared library that is preloaded into Debian's maintainer scripts
//! so that the files they create get the right owner.

use std::env;
use std::path::Path;
use std::process::Command;

const SOURCE: &str = "src/debian/creator.c";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    let library =
        Path::new(&env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("creator.so");
    // The library runs with Debian's C library, so it must not be linked against the host's.
    let status = Command::new("cc")
        .args(["-shared", "-nostdlib", "-fPIC", "-fno-builtin", "-fno-stack-protector", "-O1"])
        .args(["-Wall", SOURCE, "-o"])
        .arg(library)
        .status();
    assert!(status.is_ok_and(|status| status.success()), "cannot compile {SOURCE} with cc");
}
