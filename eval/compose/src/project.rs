//! Selects the services that are enabled, reads them, and runs the checks that span several services.
//!
//! A service that is not enabled is not read, so it may use keys that would be refused.

use std::collections::{BTreeMap, BTreeSet};

use crate::context::Context;
use crate::error::Result;
use crate::node::Node;
use crate::sharing::SharedStorage;
use crate::syntax::scalars;
use crate::{Service, dependencies, service};

/// A service's name becomes a host name, and DNS allows this many bytes in a label.
const MAX_NAME_LENGTH: usize = 63;

/// Returns the enabled services in the merged tree `root`.
pub(crate) fn read_services(context: &Context, root: &Node) -> Result<BTreeMap<String, Service>> {
    let definitions = root.entries_at("services")?;
    let profiles = active_profiles(context, root);
    let mut unused_profiles = profiles.clone();
    let mut services = BTreeMap::new();
    let mut scaled_to_zero = BTreeSet::new();
    let mut storage = SharedStorage::default();
    for (name, node) in definitions {
        let own_profiles = node.read("profiles", Node::texts)?.unwrap_or_default();
        let mut is_enabled = own_profiles.is_empty() || profiles.contains("*");
        for profile in &own_profiles {
            is_enabled |= profiles.contains(profile);
            unused_profiles.remove(profile);
        }
        if !is_enabled {
            continue;
        }
        if !has_one_replica(node)? {
            scaled_to_zero.insert(name.as_str());
            continue;
        }
        check_name(name, node)?;
        services.insert(name.clone(), service::read(context, root, name, node, &mut storage)?);
    }

    for profile in &context.request.profiles {
        if profile != "*" && unused_profiles.contains(profile) {
            context.warn(&root.origin, format!("no service has the profile `{profile}`"));
        }
    }
    if definitions.is_empty() {
        return Err(root.error("the project has no services"));
    }
    if services.is_empty() {
        let hint = "enable one of the profiles that the services list";
        return Err(root.error("no service is enabled").with_hint(hint));
    }
    dependencies::add_all(definitions, &scaled_to_zero, &mut services)?;
    for service in services.values_mut() {
        for names in service.networks.values_mut() {
            names.sort();
            names.dedup();
        }
    }
    Ok(services)
}

/// The process environment cannot enable profiles, because no file names `COMPOSE_PROFILES` for that.
fn active_profiles(context: &Context, root: &Node) -> BTreeSet<String> {
    const VARIABLE: &str = "COMPOSE_PROFILES";
    let request = context.request;
    if !request.profiles.is_empty() {
        return request.profiles.iter().cloned().collect();
    }
    let list = request.environment.get(VARIABLE).cloned();
    let list = list.or_else(|| root.origin.scope.dotenv_value(VARIABLE)).unwrap_or_default();
    list.split(',').map(|profile| profile.trim().to_owned()).collect()
}

/// Returns true for one replica and false for none. More replicas are refused.
fn has_one_replica(service: &Node) -> Result<bool> {
    let mut has_one = true;
    for (key, node) in
        [("scale", service.get("scale")), ("replicas", service.get_path(&["deploy", "replicas"]))]
    {
        let Some(node) = node else { continue };
        match scalars::number(node)? {
            0 => has_one = false,
            1 => {}
            _ => {
                return Err(node
                    .error(format!("`{key}` must be 0 or 1, because a service is one machine"))
                    .with_hint(format!(
                        "write `{key}: 1` in an override file, and add copies with `extends`"
                    )));
            }
        }
    }
    Ok(has_one)
}

fn check_name(name: &str, node: &Node) -> Result<()> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    if name.is_empty() || name.len() > MAX_NAME_LENGTH || !name.chars().all(is_allowed) {
        return Err(node
            .error(format!(
                "the service name `{name}` cannot be a machine's name, which has 1 to \
                 {MAX_NAME_LENGTH} letters, digits, `_` and `-`"
            ))
            .with_hint("rename the service, and keep the old name in `aliases` on its networks"));
    }
    Ok(())
}
