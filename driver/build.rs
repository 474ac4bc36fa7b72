//! The crate carries the Python client, which cargo does not know to watch.

fn main() {
    println!("cargo::rerun-if-changed=python");
}
