//! Builds the guests' agent, for the binary to carry, and hashes the code that runs tests.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const GUEST: &str = "x86_64-unknown-linux-gnu";
/// A change to any of these may change a test's verdict.
const HARNESS: [&str; 10] = [
    "agent/src",
    "coverage/src",
    "driver/python/store_driver",
    "driver/src",
    "fuse/src",
    "machine/src",
    "markup/src",
    "reflect/src",
    "sandbox/src",
    "vmimage/src",
];

fn main() {
    let mut hasher = blake3::Hasher::new();
    HARNESS.iter().for_each(|folder| hash(Path::new(folder), &mut hasher));
    println!("cargo::rustc-env=STORE_HARNESS={}", hasher.finalize());
    hash(Path::new("tools/src"), &mut hasher);
    println!("cargo::rustc-env=STORE_TOOLS={}", hasher.finalize());
    println!("cargo::rustc-env=STORE_AGENT={}", build_agent().display());
    let manifests = ["Cargo.lock", "Cargo.toml", "agent/Cargo.toml", "sandbox/Cargo.toml"];
    for input in HARNESS.iter().chain(&manifests).chain(&["lib", "tools/src"]) {
        println!("cargo::rerun-if-changed={input}");
    }
}

/// Sources are hashed rather than programs, so that hosts with other compilers share results.
fn hash(path: &Path, hasher: &mut blake3::Hasher) {
    if path.is_dir() {
        let entries = fs::read_dir(path).expect("the sources can be listed");
        let mut entries: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        entries.sort();
        entries.iter().for_each(|entry| hash(entry, hasher));
    } else if path
        .extension()
        .is_some_and(|extension| ["c", "py", "rb", "rs"].iter().any(|it| extension == *it))
    {
        let text = fs::read(path).expect("the sources can be read");
        hasher.update(path.as_os_str().as_encoded_bytes()).update(blake3::hash(&text).as_bytes());
    }
}

/// The agent is static, so it runs whatever C library the guest has, and before it has any. That
/// takes flags of its own, and so a cargo of its own.
fn build_agent() -> PathBuf {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("agent");
    // Clippy runs nothing, and checks the agent as a member of the workspace.
    if env::var_os("RUSTC_WORKSPACE_WRAPPER")
        .is_some_and(|it| Path::new(&it).ends_with("clippy-driver"))
    {
        return "/dev/null".into();
    }
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .args(["build", "--package", "store-agent", "--bin", "store-agent"])
        .args(["--profile", "guest", "--target", GUEST, "--target-dir"])
        .arg(&out)
        .env("CARGO_BUILD_BUILD_DIR", &out)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status();
    assert!(
        status.is_ok_and(|status| status.success()),
        "cannot build the guest agent; it needs the static C library (libc6-dev or glibc-static)"
    );
    out.join(GUEST).join("guest/store-agent")
}
