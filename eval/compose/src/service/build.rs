//! Reads a service's `build`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::environment::read_variables;
use super::keys::{PLATFORMS, refuse_key};
use crate::context::Context;
use crate::error::Result;
use crate::node::Node;
use crate::syntax::scalars;
use crate::{Build, paths};

const KEYS: &str = "additional_contexts args cache_from cache_to context dockerfile \
    dockerfile_inline entitlements extra_hosts isolation labels network no_cache no_cache_filter \
    platforms privileged provenance pull sbom secrets shm_size ssh tags target ulimits";

pub(super) fn read(context: &Context, service: &Node) -> Result<Option<Build>> {
    let Some(build) = service.get("build") else { return Ok(None) };
    check_keys(build)?;
    let directory = match build.get("context") {
        Some(node) => read_context(context, node)?,
        None => service.origin.scope.directory.clone(),
    };
    let dockerfile_inline = build.string_at("dockerfile_inline")?;
    let dockerfile = match (build.get_nonempty("dockerfile"), &dockerfile_inline) {
        (Some(node), Some(_)) => {
            return Err(node.error("a build cannot have both `dockerfile` and `dockerfile_inline`"));
        }
        (Some(node), None) => Some(paths::normalize(&directory.join(node.text()?))),
        (None, Some(_)) => None,
        (None, None) => Some(default_dockerfile(&directory)),
    };
    // An argument without a value is left out, so that the Dockerfile's default applies.
    let args = read_variables(context, build.entries_at("args")?)?;
    Ok(Some(Build {
        location: build.origin.location(),
        context: directory,
        dockerfile,
        dockerfile_inline,
        args: args.into_iter().filter_map(|(name, value)| Some((name, value?))).collect(),
        target: build.string_at("target")?,
        additional_contexts: read_additional_contexts(context, build)?,
        network: build.string_at("network")?,
        no_cache: scalars::is_enabled(build, "no_cache")?,
        pull: scalars::is_enabled(build, "pull")?,
    }))
}

fn check_keys(build: &Node) -> Result<()> {
    build.check_keys(KEYS)?;
    for key in ["entitlements", "extra_hosts", "privileged", "secrets", "ssh"] {
        let harmless: &[&str] = if key == "privileged" { &["false"] } else { &[] };
        refuse_key(build, key, harmless, "it is not passed to the image builder")?;
    }
    let platforms = build.read("platforms", Node::texts)?.unwrap_or_default();
    if !platforms.iter().any(|platform| PLATFORMS.contains(&platform.as_str())) {
        refuse_key(build, "platforms", &[], "it does not list `linux/amd64`")?;
    }
    Ok(())
}

fn read_context(context: &Context, node: &Node) -> Result<PathBuf> {
    if paths::is_remote(node.text()?) {
        return Err(node
            .error(format!("the build context {} is not a local directory", node.quoted()))
            .with_hint("check out the repository, and name its directory in an override file"));
    }
    let directory = paths::resolve(context, node)?;
    if !directory.is_dir() {
        return Err(node.error(format!("the build context {} is not a directory", node.quoted())));
    }
    Ok(directory)
}

/// Docker also accepts the name in lower case.
fn default_dockerfile(directory: &Path) -> PathBuf {
    let (usual, lowercase) = (directory.join("Dockerfile"), directory.join("dockerfile"));
    if !usual.exists() && lowercase.is_file() { lowercase } else { usual }
}

fn read_additional_contexts(context: &Context, build: &Node) -> Result<BTreeMap<String, String>> {
    let mut contexts = BTreeMap::new();
    for (name, node) in build.entries_at("additional_contexts")? {
        let text = node.text()?;
        if text.starts_with("service:") {
            return Err(node
                .error("another service's image cannot be a build context")
                .with_hint("make that image a stage of this service's Dockerfile"));
        }
        let source = if paths::is_remote(text) {
            text.to_owned()
        } else {
            read_context(context, node)?.to_string_lossy().into_owned()
        };
        contexts.insert(name.clone(), source);
    }
    Ok(contexts)
}
