//! Reads an npm project. Its skeleton has the lock file, and those fields of each workspace's `package.json`
//! that concern dependencies.
//!
//! | Detail | Meaning |
//! |---|---|
//! | `hasInstallScripts` | Whether any dependency has a script that has to run when it is installed |
//! | `hasDevDependencies` | Whether any dependency is needed only for development |

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use store_core::{Error, Result};

use super::access::AccessBuilder;
use super::skeleton::{Skeleton, entries, no_lock_error, select};

const MANIFEST_FIELDS: [&str; 12] = [
    "name",
    "version",
    "engines",
    "workspaces",
    "overrides",
    "dependencies",
    "devDependencies",
    "optionalDependencies",
    "peerDependencies",
    "peerDependenciesMeta",
    "bundleDependencies",
    "bundledDependencies",
];
/// The settings that change how npm lays out `node_modules`. They come from the project's `.npmrc` alone, and
/// are part of the skeleton.
const LAYOUT_SETTINGS: [&str; 5] =
    ["force", "ignore-scripts", "install-links", "install-strategy", "legacy-peer-deps"];
/// The settings that say how to reach a registry. They come from the user, and never enter the store.
const DOWNLOAD_SETTINGS: [&str; 12] = [
    "-auth",
    "ca",
    "ca[]",
    "cafile",
    "cert",
    "https-proxy",
    "key",
    "noproxy",
    "proxy",
    "registry",
    "replace-registry-host",
    "strict-ssl",
];

/// `own_settings` is the text of the project's `.npmrc`, which is not in the store's copy of the sources.
pub(super) fn read(skeleton: &mut Skeleton, root: &Path, own_settings: &str) -> Result<()> {
    let manifest = add_manifest(skeleton, root)?;
    let lock_path = ["npm-shrinkwrap.json", "package-lock.json"]
        .map(|name| root.join(name))
        .into_iter()
        .find(|path| skeleton.has_file(path))
        .ok_or_else(|| no_lock_error("package-lock.json", "npm install --package-lock-only"))?;
    skeleton.copy(&lock_path)?;
    let lock = skeleton.read_json(&lock_path)?;
    if !lock["packages"].is_object() {
        return Err(Error::input("its package-lock.json was written by npm 6 or earlier").hint(
            "run `npm install --package-lock-only` with a later npm, which keeps the versions",
        ));
    }

    let mut has_install_scripts = false;
    let mut has_dev_dependencies = false;
    for (location, package) in entries(&lock["packages"]) {
        if !location.split('/').any(|component| component == "node_modules") {
            let directory = skeleton.resolve(root, location)?;
            if skeleton.has_file(&directory.join("package.json")) {
                add_manifest(skeleton, &directory)?;
            }
            continue;
        }
        let resolved = package["resolved"].as_str().unwrap_or_default();
        if let Some(archive) = resolved.strip_prefix("file:") {
            let archive = skeleton.resolve(root, archive)?;
            skeleton.copy(&archive)?;
        } else if package["link"] != true {
            skeleton.has_downloads = true;
        }
        if resolved.starts_with("git") {
            skeleton.add_git_url(resolved.trim_start_matches("git+"));
        }
        has_install_scripts |= package["hasInstallScript"] == true;
        has_dev_dependencies |= package["dev"] == true;
    }
    skeleton.set_detail("hasInstallScripts", has_install_scripts);
    skeleton.set_detail("hasDevDependencies", has_dev_dependencies);
    let layout = filter_settings(own_settings, |key| LAYOUT_SETTINGS.contains(&key));
    skeleton.files.insert(root.join(".npmrc"), layout.into());

    // `lib/pkgs/projects/npm.js` creates the programs that these names stand for.
    let name = manifest["name"].as_str().and_then(|name| name.rsplit('/').next()).unwrap_or("app");
    skeleton.name = Some(name.to_owned());
    skeleton.command = if manifest["scripts"]["start"].is_string() {
        Some(format!("{name}-start"))
    } else if manifest["bin"].is_string() {
        Some(name.to_owned())
    } else {
        entries(&manifest["bin"]).next().map(|(program, _)| program.clone())
    };
    Ok(())
}

/// Adds the shortened `package.json` of `directory` to the skeleton, and returns the whole one.
fn add_manifest(skeleton: &mut Skeleton, directory: &Path) -> Result<Value> {
    let path = directory.join("package.json");
    let manifest = skeleton.read_json(&path)?;
    skeleton.files.insert(path, select(&manifest, &MANIFEST_FIELDS).to_string().into());
    Ok(manifest)
}

/// Passes on the user's registries and tokens. `directory` is the project's directory on the host.
pub(super) fn add_settings(access: &mut AccessBuilder, directory: &Path) {
    let chosen_file = |name: &str| {
        let value = access.variable(name).or(access.variable(&name.to_ascii_uppercase()));
        value.map(PathBuf::from)
    };
    // A later line overrides an earlier one.
    let files = [
        "/etc/npmrc".into(),
        "/usr/etc/npmrc".into(),
        chosen_file("npm_config_globalconfig").unwrap_or("/usr/local/etc/npmrc".into()),
        chosen_file("npm_config_userconfig").unwrap_or(access.home().join(".npmrc")),
        directory.join(".npmrc"),
    ];
    let mut settings = String::new();
    for file in files {
        settings +=
            &filter_settings(&fs::read_to_string(file).unwrap_or_default(), is_download_setting);
    }
    access.add_settings(".npmrc", &settings);

    // A setting may refer to a variable as `${NAME}` or `${NAME?}`.
    let named: BTreeSet<_> =
        settings.split("${").skip(1).filter_map(|rest| rest.split(['}', '?']).next()).collect();
    access.pass_variables(|name| {
        let lower_case = name.to_ascii_lowercase();
        named.contains(name)
            || lower_case.strip_prefix("npm_config_").is_some_and(is_download_setting)
    });
}

fn is_download_setting(key: &str) -> bool {
    let key = key.replace('_', "-");
    ["//", "@", "fetch-"].iter().any(|prefix| key.starts_with(prefix))
        || DOWNLOAD_SETTINGS.contains(&key.as_str())
}

/// Returns the lines of an `.npmrc` whose keys `is_wanted` accepts.
fn filter_settings(text: &str, is_wanted: impl Fn(&str) -> bool) -> String {
    let lines = text.trim_start_matches('\u{feff}').lines();
    let wanted =
        lines.filter(|line| line.split('=').next().is_some_and(|key| is_wanted(key.trim())));
    wanted.flat_map(|line| [line, "\n"]).collect()
}
