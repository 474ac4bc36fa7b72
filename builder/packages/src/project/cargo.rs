//! Reads a Cargo project.
//!
//! Its skeleton has each `Cargo.toml` of the workspace, and an empty placeholder for the main file of each
//! target. Building the skeleton therefore compiles all dependencies, and none of the project's code.
//!
//! | Detail | Meaning |
//! |---|---|
//! | `rustChannel` | The toolchain that `rust-toolchain.toml` names, or "" |
//! | `rustVersions` | Each `rust-version` in the manifests |
//! | `localCrates` | The names of the packages that are part of the sources |

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use store_core::{Context, Result};

use super::access::{AUTHORITIES_FILE, AccessBuilder};
use super::skeleton::{Skeleton, entries, items, no_lock_error, strings};

const LIBRARY_PLACEHOLDER: &str = "//! A placeholder.\n#![allow(unused_crate_dependencies)]\n";
const PROGRAM_PLACEHOLDER: &str =
    "//! A placeholder.\n#![allow(unused_crate_dependencies)]\nfn main() {}\n";
const CONFIG_FILES: [&str; 2] = [".cargo/config", ".cargo/config.toml"];
/// The tables of Cargo's settings that say how to download. The variables for those tables start with their names.
const DOWNLOAD_TABLES: [&str; 5] = ["http", "net", "registries", "registry", "source"];
/// Each kind of program in a manifest, with the directory in which Cargo looks for its main file.
const PROGRAM_KINDS: [(&str, &str); 4] =
    [("bin", "src/bin"), ("bench", "benches"), ("example", "examples"), ("test", "tests")];

pub(super) fn read(skeleton: &mut Skeleton, root: &Path) -> Result<()> {
    let mut workspace = root;
    for directory in root.ancestors() {
        let manifest = directory.join("Cargo.toml");
        if skeleton.has_file(&manifest) && skeleton.read_toml(&manifest)?["workspace"].is_object() {
            workspace = directory;
            break;
        }
    }
    read_lock(skeleton, &workspace.join("Cargo.lock"))?;
    read_settings(skeleton, root)?;

    let mut rust_versions = BTreeSet::new();
    let mut pending = vec![workspace.to_owned(), root.to_owned()];
    while let Some(directory) = pending.pop() {
        let path = directory.join("Cargo.toml");
        if skeleton.files.contains_key(&path) || !skeleton.has_file(&path) {
            continue;
        }
        skeleton.copy(&path)?;
        let manifest = skeleton.read_toml(&path)?;
        for package in [&manifest["package"], &manifest["workspace"]["package"]] {
            rust_versions.extend(package["rust-version"].as_str().map(str::to_owned));
        }
        if let Some(name) = manifest["package"]["name"].as_str() {
            add_placeholders(skeleton, &directory, name, &manifest)?;
        }
        pending.extend(referenced_packages(skeleton, &directory, &manifest)?);
    }
    skeleton.set_detail("rustVersions", rust_versions);
    Ok(())
}

fn read_lock(skeleton: &mut Skeleton, path: &Path) -> Result<()> {
    if !skeleton.has_file(path) {
        return Err(no_lock_error("Cargo.lock", "cargo generate-lockfile"));
    }
    skeleton.copy(path)?;
    let lock = skeleton.read_toml(path)?;
    let mut local_crates = Vec::new();
    for package in items(&lock["package"]) {
        let Some(source) = package["source"].as_str() else {
            local_crates.push(&package["name"]);
            continue;
        };
        skeleton.has_downloads = true;
        if let Some(url) = source.strip_prefix("git+") {
            skeleton.add_git_url(url);
        }
    }
    skeleton.set_detail("localCrates", local_crates);
    Ok(())
}

/// Reads the settings and the choice of toolchain in `root` and in the directories above it.
fn read_settings(skeleton: &mut Skeleton, root: &Path) -> Result<()> {
    let mut channel = None;
    for directory in root.ancestors() {
        for path in CONFIG_FILES.map(|name| directory.join(name)) {
            if !skeleton.has_file(&path) {
                continue;
            }
            skeleton.copy(&path)?;
            for (_, source) in entries(&skeleton.read_toml(&path)?["source"]) {
                if let Some(vendored) = source["directory"].as_str() {
                    let vendored = skeleton.resolve(directory, vendored)?;
                    skeleton.whole_directories.insert(vendored);
                    skeleton.has_downloads = false;
                }
            }
        }
        for path in ["rust-toolchain", "rust-toolchain.toml"].map(|name| directory.join(name)) {
            if channel.is_none() && skeleton.has_file(&path) {
                // The older form of the file has nothing but the name of the channel.
                let text = skeleton.read_text(&path)?;
                channel = if text.contains('[') {
                    skeleton.read_toml(&path)?["toolchain"]["channel"].as_str().map(str::to_owned)
                } else {
                    Some(text.trim().to_owned())
                };
            }
        }
    }
    skeleton.set_detail("rustChannel", channel.unwrap_or_default());
    Ok(())
}

/// Returns the directories of the workspace members and the path dependencies that a manifest names.
fn referenced_packages(
    skeleton: &mut Skeleton,
    directory: &Path,
    manifest: &Value,
) -> Result<Vec<PathBuf>> {
    let mut directories = Vec::new();
    for pattern in strings(&manifest["workspace"]["members"]) {
        directories.extend(skeleton.glob(directory, pattern)?);
    }
    let targets = entries(&manifest["target"]).map(|(_, target)| target);
    for section in targets.chain([manifest, &manifest["workspace"]]) {
        for (_, table) in entries(section).filter(|(key, _)| key.ends_with("dependencies")) {
            for path in entries(table).filter_map(|(_, dependency)| dependency["path"].as_str()) {
                directories.push(skeleton.resolve(directory, path)?);
            }
        }
    }
    // A crate from a registry may depend on a patched crate, and would not compile against a placeholder.
    for table in entries(&manifest["patch"]).map(|(_, table)| table).chain([&manifest["replace"]]) {
        for path in entries(table).filter_map(|(_, dependency)| dependency["path"].as_str()) {
            let patched = skeleton.resolve(directory, path)?;
            skeleton.whole_directories.insert(patched.clone());
            directories.push(patched);
        }
    }
    Ok(directories)
}

/// Adds a placeholder for each target of the package `name`. Tests, examples and benchmarks that the manifest
/// does not list are left out, so that adding one does not change the skeleton.
fn add_placeholders(
    skeleton: &mut Skeleton,
    directory: &Path,
    name: &str,
    manifest: &Value,
) -> Result<()> {
    let mut programs = Vec::new();
    for pattern in ["src/main.rs", "src/bin/*.rs", "src/bin/*/main.rs"] {
        programs.extend(skeleton.glob(directory, pattern)?);
    }
    let declared_name = items(&manifest["bin"]).find_map(|target| target["name"].as_str());
    let found_name = programs.first().and_then(|path| {
        if *path == directory.join("src/main.rs") {
            return Some(name);
        }
        let path = if path.ends_with("main.rs") { path.parent()? } else { path };
        path.file_stem()?.to_str()
    });
    let program_name = manifest["package"]["default-run"].as_str().or(declared_name).or(found_name);
    if skeleton.command.is_none()
        && let Some(program) = program_name
    {
        skeleton.name = Some(name.to_owned());
        skeleton.command = Some(program.to_owned());
    }

    for (kind, default_directory) in PROGRAM_KINDS {
        for target in items(&manifest[kind]) {
            if let Some(path) = target["path"].as_str() {
                programs.push(skeleton.resolve(directory, path)?);
            } else if let Some(name) = target["name"].as_str() {
                for file in [format!("{name}.rs"), format!("{name}/main.rs")] {
                    programs.push(skeleton.resolve(&directory.join(default_directory), &file)?);
                }
            }
        }
    }
    programs.push(
        skeleton.resolve(directory, manifest["package"]["build"].as_str().unwrap_or("build.rs"))?,
    );
    let library =
        skeleton.resolve(directory, manifest["lib"]["path"].as_str().unwrap_or("src/lib.rs"))?;
    let placeholders = programs.into_iter().map(|path| (path, PROGRAM_PLACEHOLDER));
    for (path, text) in [(library, LIBRARY_PLACEHOLDER)].into_iter().chain(placeholders) {
        if skeleton.has_file(&path) {
            skeleton.files.insert(path, text.into());
        }
    }
    Ok(())
}

/// Passes on the user's registries and tokens. `directory` is the project's directory on the host.
pub(super) fn add_settings(access: &mut AccessBuilder, directory: &Path) -> Result<()> {
    let cargo_home =
        access.variable("CARGO_HOME").map_or(access.home().join(".cargo"), PathBuf::from);
    // As in Cargo, a file that is nearer to the project overrides those above it.
    let mut files: Vec<_> =
        directory.ancestors().flat_map(|above| CONFIG_FILES.map(|name| above.join(name))).collect();
    files.extend(["config", "config.toml"].map(|name| cargo_home.join(name)));
    // Debian's Cargo ignores the usual variables for certificate authorities.
    let mut settings = toml::toml! { http.cainfo = AUTHORITIES_FILE };
    for file in files.iter().rev() {
        let Ok(text) = fs::read_to_string(file) else { continue };
        // The parser's whole message quotes the line, which may have a token.
        let parsed = text
            .parse::<toml::Table>()
            .map_err(|error| std::io::Error::other(error.message().to_owned()));
        let mut table = parsed.path_context("parse", file)?;
        table.retain(|key, _| DOWNLOAD_TABLES.contains(&key));
        merge_tables(&mut settings, table);
    }
    access.add_settings(".cargo/config.toml", &settings.to_string());
    for name in ["credentials", "credentials.toml"] {
        access.add_credentials(&cargo_home.join(name), &format!(".cargo/{name}"));
    }
    access.pass_variables(|name| {
        DOWNLOAD_TABLES
            .iter()
            .any(|table| name.starts_with(&format!("CARGO_{}_", table.to_ascii_uppercase())))
    });
    Ok(())
}

fn merge_tables(base: &mut toml::Table, overriding: toml::Table) {
    for (key, value) in overriding {
        match (base.get_mut(&key), value) {
            (Some(toml::Value::Table(old)), toml::Value::Table(new)) => merge_tables(old, new),
            (_, value) => _ = base.insert(key, value),
        }
    }
}
