//! Reads one service from the merged tree. The submodules each read a group of keys.

mod build;
mod environment;
mod keys;
mod lifecycle;
mod mounts;
pub(crate) mod networks;
mod ports;
mod secrets;
mod volumes;

use std::collections::{BTreeMap, BTreeSet};

use crate::Service;
use crate::context::Context;
use crate::error::Result;
use crate::node::Node;
use crate::sharing::SharedStorage;
use crate::syntax::{command, scalars};

/// Reads the service `name`, whose definition is `node`. The field `depends_on` is left empty, because
/// it can be checked only when all services are known.
pub(crate) fn read(
    context: &Context,
    root: &Node,
    name: &str,
    node: &Node,
    storage: &mut SharedStorage,
) -> Result<Service> {
    keys::check(node)?;
    let image = node.string_at("image")?;
    let build = build::read(context, node)?;
    if image.is_none() && build.is_none() {
        return Err(node.error(format!("the service `{name}` has neither `image` nor `build`")));
    }
    let arguments = |key| node.get(key).map(|value| command::arguments(context, value)).transpose();
    let (restart, max_restarts) = lifecycle::read_restart(node)?;
    Ok(Service {
        location: node.origin.location(),
        image,
        build,
        entrypoint: arguments("entrypoint")?,
        command: arguments("command")?,
        environment: environment::read(context, node)?,
        user: node.string_at("user")?,
        group_add: without_repeats(node.read("group_add", Node::texts)?.unwrap_or_default()),
        working_dir: node.string_at("working_dir")?,
        hostname: node.string_at("hostname")?,
        stop_signal: node.string_at("stop_signal")?,
        stop_grace_period: node.read("stop_grace_period", scalars::duration)?,
        restart,
        max_restarts,
        healthcheck: node.read("healthcheck", lifecycle::read_healthcheck)?,
        depends_on: BTreeMap::new(),
        ports: ports::read(context, node)?,
        mounts: mounts::read(context, root, name, node, storage)?,
        networks: networks::read(context, root, name, node)?,
        extra_hosts: networks::read_extra_hosts(context, node)?,
        sysctls: read_sysctls(node)?,
        memory_limit: read_memory_limit(node)?,
        read_only: scalars::is_enabled(node, "read_only")?,
    })
}

fn read_sysctls(service: &Node) -> Result<BTreeMap<String, String>> {
    let mut sysctls = BTreeMap::new();
    for (name, value) in service.entries_at("sysctls")? {
        sysctls.insert(name.clone(), scalars::typed_text(value)?);
    }
    Ok(sysctls)
}

fn read_memory_limit(service: &Node) -> Result<Option<u64>> {
    let limit = service.get_path(&["deploy", "resources", "limits", "memory"]);
    limit.or(service.get_nonempty("mem_limit")).map_or(Ok(None), scalars::size_limit)
}

/// Returns the top-level declaration of the volume, network, secret or config `name`, which `user`
/// refers to. `kind` is one of these four words. An external declaration is refused.
fn find_declaration<'a>(root: &'a Node, kind: &str, name: &str, user: &Node) -> Result<&'a Node> {
    let section = format!("{kind}s");
    let declarations = root.entries_at(&section)?;
    let quoted = user.origin.quote(name);
    let Some(declaration) = declarations.get(name) else {
        return Err(user
            .error(format!("the {kind} {quoted} is not declared"))
            .with_hint(format!("add it under the top-level key `{section}`"))
            .with_suggestion(name, declarations.keys().map(String::as_str)));
    };
    // The older form of `external` is a mapping with a name.
    if let Some(external) = declaration.get("external")
        && (external.scalar().is_none() || scalars::boolean(external)?)
    {
        return Err(external
            .error(format!("the {kind} {quoted} is external, but a test has no Docker daemon"))
            .with_hint(format!("declare the {kind} anew with `!override` in an override file")));
    }
    Ok(declaration)
}

/// Keeps only the first of equal items.
fn without_repeats<T: Clone + Ord>(mut items: Vec<T>) -> Vec<T> {
    let mut seen = BTreeSet::new();
    items.retain(|item| seen.insert(item.clone()));
    items
}
