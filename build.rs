//! Builds the guests' agent, for the binary to carry, and hashes the sources of the binary.
//!
//! The hash is part of every test's cache key, so a `store` that could reach another verdict never uses
//! this one's passes. Sources are hashed, and not the binary, so that hosts with different compilers can
//! share results.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const GUEST: &str = "x86_64-unknown-linux-gnu";
/// The sources of the top package. Those of the other crates are found through `Cargo.toml`.
const OWN_SOURCES: [&str; 5] = ["Cargo.lock", "Cargo.toml", "build.rs", "lib", "src"];

fn main() {
    let mut hasher = blake3::Hasher::new();
    for source in OWN_SOURCES.map(PathBuf::from).into_iter().chain(crate_folders()) {
        println!("cargo::rerun-if-changed={}", source.display());
        hash(&source, &mut hasher);
    }
    println!("cargo::rustc-env=STORE_HARNESS={}", hasher.finalize());
    println!("cargo::rustc-env=STORE_AGENT={}", build_agent().display());
}

/// Returns the folder of each of the workspace's crates that other crates depend on.
fn crate_folders() -> Vec<PathBuf> {
    let manifest = fs::read_to_string("Cargo.toml").expect("Cargo.toml can be read");
    let manifest: toml::Table = manifest.parse().expect("Cargo has parsed it");
    let dependencies = manifest["workspace"]["dependencies"].as_table().expect("it is a table");
    dependencies.values().filter_map(|it| Some(it.get("path")?.as_str()?.into())).collect()
}

fn hash(path: &Path, hasher: &mut blake3::Hasher) {
    if !path.is_dir() {
        let text = fs::read(path).expect("the sources can be read");
        hasher.update(path.as_os_str().as_encoded_bytes()).update(blake3::hash(&text).as_bytes());
        return;
    }
    let entries = fs::read_dir(path).expect("the sources can be listed");
    let mut names: Vec<_> = entries.flatten().map(|entry| entry.file_name()).collect();
    names.sort();
    for name in names {
        // Editors, Python and Cargo leave such files beside the sources.
        let text = name.to_string_lossy();
        let is_litter = text.starts_with('.') || text == "__pycache__" || text == "target";
        if !is_litter {
            hash(&path.join(name), hasher);
        }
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
