//! Makes cargo rebuild this crate when the Python package in `python/` changes.
//!
//! `src/python.rs` embeds that package with `include_dir!`, which cargo does not track by itself.

fn main() {
    println!("cargo::rerun-if-changed=python");
}
