//! Builds the agent and hashes the sources of `store`. The agent is the program that runs inside
//! each test machine and executes commands there. The `store` binary embeds both the agent and the
//! hash.
//!
//! The hash is part of every test's cache key, so any change to `store` invalidates cached passes. The
//! sources are hashed, and not the binary, so that hosts with different compilers can share results.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const GUEST_TARGET: &str = "x86_64-unknown-linux-gnu";
/// The sources of the workspace's root package. The other crates are found through `Cargo.toml`.
const OWN_SOURCES: [&str; 5] = ["Cargo.lock", "Cargo.toml", "build.rs", "lib", "src"];

fn main() {
    let mut hasher = blake3::Hasher::new();
    for source in OWN_SOURCES.map(PathBuf::from).into_iter().chain(crate_directories()) {
        println!("cargo::rerun-if-changed={}", source.display());
        hash(&source, &mut hasher);
    }
    println!("cargo::rustc-env=STORE_HARNESS={}", hasher.finalize());
    println!("cargo::rustc-env=STORE_AGENT={}", build_agent().display());
}

/// Returns the directory of each of the workspace's crates that other crates depend on.
fn crate_directories() -> Vec<PathBuf> {
    let manifest = fs::read_to_string("Cargo.toml").expect("Cargo.toml can be read");
    let manifest: toml::Table = manifest.parse().expect("Cargo has parsed it");
    let dependencies = manifest["workspace"]["dependencies"].as_table().expect("it is a table");
    dependencies
        .values()
        .filter_map(|dependency| Some(dependency.get("path")?.as_str()?.into()))
        .collect()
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
        // Editors, Python and Cargo leave hidden files and build directories beside the sources.
        let text = name.to_string_lossy();
        let is_generated = text.starts_with('.') || text == "__pycache__" || text == "target";
        if !is_generated {
            hash(&path.join(name), hasher);
        }
    }
}

/// Builds the agent, and returns the path of the program.
///
/// The agent is linked statically, because it starts before the guest's root file system is mounted.
/// That needs other compiler flags than the rest of the workspace, and so a separate run of Cargo.
fn build_agent() -> PathBuf {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("agent");
    // Clippy does not need the program, and checks the agent's code as a member of the workspace.
    if env::var_os("RUSTC_WORKSPACE_WRAPPER")
        .is_some_and(|wrapper| Path::new(&wrapper).ends_with("clippy-driver"))
    {
        return "/dev/null".into();
    }
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .args(["build", "--package", "store-agent", "--bin", "store-agent"])
        .args(["--profile", "guest", "--target", GUEST_TARGET, "--target-dir"])
        .arg(&out)
        .env("CARGO_BUILD_BUILD_DIR", &out)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status();
    assert!(
        status.is_ok_and(|status| status.success()),
        "cannot build the guest agent; it needs the static C library (libc6-dev or glibc-static)"
    );
    out.join(GUEST_TARGET).join("guest/store-agent")
}
