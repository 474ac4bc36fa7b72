//! Compiles the library that installations preload; see src/debian/creator.c.

use std::env;
use std::path::Path;
use std::process::Command;

const SOURCE: &str = "src/debian/creator.c";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    let library =
        Path::new(&env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("creator.so");
    // It is loaded beside Debian's C library, so it must not be linked against the host's.
    let status = Command::new("cc")
        .args(["-shared", "-nostdlib", "-fPIC", "-fno-builtin", "-fno-stack-protector", "-O1"])
        .args(["-Wall", SOURCE, "-o"])
        .arg(library)
        .status();
    assert!(status.is_ok_and(|status| status.success()), "cannot compile {SOURCE} with cc");
}
