//! Compiles the library that is preloaded into QEMU to make a guest's RAM copy-on-write. The crate
//! embeds the result.

use std::env;
use std::path::Path;
use std::process::Command;

const PRELOAD_SOURCE: &str = "src/qemu/private_ram.c";

fn main() {
    println!("cargo::rerun-if-changed={PRELOAD_SOURCE}");
    let out = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    // QEMU runs in a sandbox with Debian's libc, so the library must not be linked against the host's
    // libc.
    let status = Command::new("cc")
        .args(["-shared", "-nostdlib", "-fPIC", "-fno-stack-protector", "-U_FORTIFY_SOURCE", "-O1"])
        .args(["-Wall", "-s", PRELOAD_SOURCE, "-o"])
        .arg(Path::new(&out).join("private_ram.so"))
        .status();
    assert!(status.is_ok_and(|status| status.success()), "cannot compile {PRELOAD_SOURCE} with cc");
}
