//! Makes Cargo rebuild this crate when the Nix library in `lib/` changes. The crate embeds that
//! directory with `include_dir!`, which does not notice new files by itself.

fn main() {
    println!("cargo::rerun-if-changed=../../lib");
}
