//! Reads a Python project. Its skeleton has `uv.lock`, if there is one, and for each package of the workspace
//! a file `dependencies.json` with the fields of its `pyproject.toml` that concern dependencies.
//!
//! | Detail | Meaning |
//! |---|---|
//! | `name` | The project's name |
//! | `hasLock` | Whether there is a `uv.lock`. Without one, `store.lock` pins the dependencies |
//! | `dependencies`, `extras`, `groups` | The requirements in `pyproject.toml`: a list, and two tables of lists |
//! | `applications` | The directories of the workspace that are run from their sources, and not built into a wheel |
//! | `buildRequirements` | The requirements for building the workspace's own packages |
//! | `mayBuildSources` | Whether the lock file has a package that has no wheel for Debian's Python |
//! | `mayBuildSourcesElsewhere` | Whether it has a package that has no wheel for some other version of Python |

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use store_core::{Error, Result};

use super::access::AccessBuilder;
use super::skeleton::{Skeleton, entries, items, select, strings};

/// The kinds of source in `uv.lock` that name a directory of the project.
const LOCAL_SOURCES: [&str; 3] = ["directory", "editable", "virtual"];
/// A wheel whose name has one of these fits the Python of Debian's release.
const DEBIAN_ABI_TAGS: [&str; 3] = ["-abi3-", "-cp313-cp313-", "-none-"];
/// The variables of pip that say how to reach an index.
const PIP_VARIABLES: [&str; 7] = [
    "CERT",
    "CLIENT_CERT",
    "DEFAULT_TIMEOUT",
    "EXTRA_INDEX_URL",
    "INDEX_URL",
    "PROXY",
    "TRUSTED_HOST",
];

pub(super) fn read(skeleton: &mut Skeleton, root: &Path) -> Result<()> {
    let manifest = skeleton.read_toml(&root.join("pyproject.toml"))?;
    let project = &manifest["project"];
    let lock_path = root.join("uv.lock");
    let has_lock = skeleton.has_file(&lock_path);
    let is_package = !manifest["build-system"].is_null()
        || project["scripts"].is_object()
        || skeleton.has_file(&root.join("setup.py"));
    // For each directory of the workspace, whether it is built into a wheel. If there is a lock file, that decides.
    let mut directories = BTreeMap::from([(root.to_owned(), is_package)]);
    if has_lock {
        directories.extend(read_lock(skeleton, root, &lock_path)?);
    } else {
        check_needs_no_lock(&manifest)?;
    }

    let mut build_requirements = BTreeSet::new();
    for (directory, &is_package) in &directories {
        let path = directory.join("pyproject.toml");
        let member =
            if skeleton.has_file(&path) { skeleton.read_toml(&path)? } else { Value::Null };
        build_requirements.extend(strings(&member["build-system"]["requires"]).map(str::to_owned));
        if member["build-system"].is_null() && is_package {
            build_requirements.insert("setuptools".into());
        }
        let mut fields = select(
            &member["project"],
            &["dependencies", "dynamic", "optional-dependencies", "requires-python"],
        );
        // uv's variables name an index, whereas its lock file has only the index's URL.
        let named_indexes =
            items(&member["tool"]["uv"]["index"]).map(|index| select(index, &["name", "url"]));
        fields["groups"] = member["dependency-groups"].clone();
        fields["sources"] = member["tool"]["uv"]["sources"].clone();
        fields["indexes"] = named_indexes.collect();
        skeleton.files.insert(directory.join("dependencies.json"), fields.to_string().into());
    }
    let applications = directories.iter().filter(|(_, is_package)| !**is_package);
    let applications: Vec<_> =
        applications.map(|(directory, _)| Path::new(".").join(directory)).collect();
    skeleton.set_detail("applications", applications);
    skeleton.set_detail("buildRequirements", build_requirements);
    skeleton.set_detail("hasLock", has_lock);
    skeleton.set_detail("name", &project["name"]);
    skeleton.set_detail("dependencies", strings(&project["dependencies"]).collect::<Vec<_>>());
    for (detail, table) in
        [("extras", &project["optional-dependencies"]), ("groups", &manifest["dependency-groups"])]
    {
        skeleton.set_detail(detail, if table.is_object() { table.clone() } else { json!({}) });
    }

    skeleton.name = project["name"].as_str().map(str::to_owned);
    let module = ["main", "app"]
        .into_iter()
        .find(|name| skeleton.has_file(&root.join(format!("{name}.py"))));
    let script = entries(&project["scripts"]).next().map(|(name, _)| name.clone());
    skeleton.command =
        script.filter(|_| directories[root]).or(module.map(|name| format!("python -m {name}")));
    Ok(())
}

/// Returns the directories of the packages in `uv.lock` that are part of the sources, each with whether uv builds
/// it into a wheel.
fn read_lock(skeleton: &mut Skeleton, root: &Path, path: &Path) -> Result<Vec<(PathBuf, bool)>> {
    skeleton.copy(path)?;
    let lock = skeleton.read_toml(path)?;
    if lock["version"] != 1 {
        return Err(Error::input(format!(
            "its uv.lock has the version {}, and only 1 is supported",
            lock["version"]
        )));
    }
    let mut directories = Vec::new();
    let mut may_build_sources = false;
    let mut may_build_sources_elsewhere = false;
    for package in items(&lock["package"]) {
        let source = &package["source"];
        if let Some(directory) = LOCAL_SOURCES.iter().find_map(|kind| source[kind].as_str()) {
            directories.push((skeleton.resolve(root, directory)?, source["virtual"].is_null()));
            continue;
        }
        if package["sdist"].is_object() || source["git"].is_string() {
            let wheels = || items(&package["wheels"]).map(Value::to_string);
            let is_universal = wheels().any(|wheel| wheel.contains("-none-any.whl"));
            let fits_debian = |wheel: String| {
                wheel.contains("manylinux")
                    && wheel.contains("x86_64")
                    && DEBIAN_ABI_TAGS.iter().any(|tag| wheel.contains(tag))
            };
            may_build_sources |= !is_universal && !wheels().any(fits_debian);
            may_build_sources_elsewhere |= !is_universal;
        }
        if let Some(file) = source["path"].as_str() {
            let file = skeleton.resolve(root, file)?;
            skeleton.copy(&file)?;
            continue;
        }
        skeleton.has_downloads = true;
        if let Some(url) = source["git"].as_str() {
            skeleton.add_git_url(url);
        }
    }
    skeleton.set_detail("mayBuildSources", may_build_sources);
    skeleton.set_detail("mayBuildSourcesElsewhere", may_build_sources_elsewhere);
    Ok(directories)
}

/// Fails if pip cannot tell the project's dependencies from `pyproject.toml` alone.
fn check_needs_no_lock(manifest: &Value) -> Result<()> {
    let uv = &manifest["tool"]["uv"];
    let problem = if ["index", "sources", "workspace"].iter().any(|key| !uv[key].is_null()) {
        "has an index, sources or a workspace under [tool.uv]"
    } else if strings(&manifest["project"]["dynamic"]).any(|field| field == "dependencies") {
        "computes its dependencies while it is built"
    } else if !manifest["project"].is_object() {
        "has no table [project]"
    } else {
        return Ok(());
    };
    Err(Error::input(format!("it has no uv.lock, and its pyproject.toml {problem}"))
        .hint("run `uv lock`, or give pythonEnv a file of `requirements`"))
}

/// Passes on the user's indexes, and the passwords that uv's variables have for them.
pub(super) fn add_settings(access: &mut AccessBuilder) {
    // Each file gets a place in the sandbox at which pip looks for settings.
    for (file, name) in [
        ("/etc/pip.conf".into(), "global/pip/pip.conf"),
        (access.home().join(".pip/pip.conf"), ".pip/pip.conf"),
        (access.config_home().join("pip/pip.conf"), ".config/pip/pip.conf"),
        (access.variable("PIP_CONFIG_FILE").unwrap_or_default().into(), "chosen/pip/pip.conf"),
    ] {
        if let Ok(text) = fs::read_to_string::<PathBuf>(file) {
            access.add_settings(name, &text);
        }
    }
    access.set_variable("XDG_CONFIG_DIRS", "/build/global:/build/chosen");
    access.pass_variables(|name| {
        name.starts_with("UV_INDEX_")
            || name.strip_prefix("PIP_").is_some_and(|rest| PIP_VARIABLES.contains(&rest))
    });
}
