//! Reads `depends_on` and `links`, and checks that the services can start in some order.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::Result;
use crate::node::{Map, Node};
use crate::service::networks::check_host_name;
use crate::syntax::scalars;
use crate::{Condition, Service};

/// An item of `depends_on` or `links`.
struct Dependency<'a> {
    /// The name of the service that has to start first.
    name: &'a str,
    condition: Condition,
    is_required: bool,
    /// The additional host name that a link gives to the service that it names.
    alias: Option<&'a str>,
    node: &'a Node,
}

/// Maps each service to its dependencies, and each dependency to the node that names it.
type Graph<'a> = BTreeMap<&'a str, Vec<(&'a str, &'a Node)>>;

/// Fills in `depends_on` of the enabled `services`, and adds the aliases of links to their networks.
/// `definitions` also has the services that are not enabled.
pub(crate) fn add_all(
    definitions: &Map,
    scaled_to_zero: &BTreeSet<&str>,
    services: &mut BTreeMap<String, Service>,
) -> Result<()> {
    let mut graph = Graph::new();
    for (name, definition) in definitions {
        let Some(service) = services.get(name) else { continue };
        let networks: BTreeSet<String> = service.networks.keys().cloned().collect();
        let mut conditions = BTreeMap::new();
        for dependency in read_dependencies(definition)? {
            let Some(target) = services.get_mut(dependency.name) else {
                if !scaled_to_zero.contains(dependency.name) {
                    check_can_be_dropped(&dependency, definitions)?;
                }
                continue;
            };
            check_condition(&dependency, target)?;
            if let Some(alias) = dependency.alias.filter(|alias| *alias != dependency.name) {
                for (network, names) in &mut target.networks {
                    if networks.contains(network) {
                        names.push(alias.to_owned());
                    }
                }
            }
            conditions.entry(dependency.name.to_owned()).or_insert(dependency.condition);
            graph.entry(name).or_default().push((dependency.name, dependency.node));
        }
        if let Some(service) = services.get_mut(name) {
            service.depends_on = conditions;
        }
    }
    check_no_cycle(&graph)
}

/// Returns the items of `depends_on`, followed by the items of `links`.
fn read_dependencies(service: &Node) -> Result<Vec<Dependency<'_>>> {
    let mut dependencies = Vec::new();
    for (name, node) in service.entries_at("depends_on")? {
        node.check_keys("condition required restart")?;
        let condition = node.read("condition", read_condition)?.unwrap_or(Condition::Started);
        let is_required = node.read("required", scalars::boolean)?.unwrap_or(true);
        dependencies.push(Dependency { name, condition, is_required, alias: None, node });
    }
    for node in service.items_at("links")? {
        let text = node.text()?;
        let (name, alias) = text.split_once(':').unwrap_or((text, text));
        check_host_name(alias, node)?;
        let (condition, alias) = (Condition::Started, Some(alias));
        dependencies.push(Dependency { name, condition, is_required: true, alias, node });
    }
    Ok(dependencies)
}

fn read_condition(node: &Node) -> Result<Condition> {
    match node.text()? {
        "service_started" => Ok(Condition::Started),
        "service_healthy" => Ok(Condition::Healthy),
        "service_completed_successfully" => Ok(Condition::Completed),
        _ => Err(node
            .invalid("`service_started`, `service_healthy` or `service_completed_successfully`")),
    }
}

/// Checks a dependency on a service that is unknown or that no active profile enables.
fn check_can_be_dropped(dependency: &Dependency, definitions: &Map) -> Result<()> {
    let Dependency { name, node, .. } = dependency;
    let quoted = node.origin.quote(name);
    if !definitions.contains_key(*name) {
        return Err(node
            .error(format!("the dependency {quoted} is not a service"))
            .with_suggestion(name, definitions.keys().map(String::as_str)));
    }
    if dependency.is_required {
        return Err(node
            .error(format!("no active profile enables the dependency {quoted}"))
            .with_hint("enable one of its profiles, or add `required: false` to the dependency"));
    }
    Ok(())
}

fn check_condition(dependency: &Dependency, target: &Service) -> Result<()> {
    let test = target.healthcheck.as_ref().and_then(|check| check.test.as_deref());
    if dependency.condition == Condition::Healthy && test.is_some_and(|test| test == ["NONE"]) {
        let quoted = dependency.node.origin.quote(dependency.name);
        return Err(dependency
            .node
            .error(format!("{quoted} cannot become healthy, because its health check is disabled"))
            .with_hint("use the condition `service_started`"));
    }
    Ok(())
}

/// Searches the graph depth first. The stack is explicit, because a chain of services can be long.
fn check_no_cycle(graph: &Graph) -> Result<()> {
    let mut entered = BTreeSet::new();
    let mut finished = BTreeSet::new();
    for (&start, edges) in graph {
        if !entered.insert(start) {
            continue;
        }
        let mut stack = vec![(start, edges.iter())];
        while let Some((current, edges)) = stack.last_mut() {
            let Some(&(next, node)) = edges.next() else {
                finished.insert(*current);
                stack.pop();
                continue;
            };
            if entered.insert(next) {
                stack.push((next, graph.get(next).map_or(&[][..], Vec::as_slice).iter()));
            } else if !finished.contains(next) {
                let names = stack.iter().map(|(name, _)| *name).skip_while(|name| *name != next);
                let cycle = names.chain([next]).collect::<Vec<_>>().join(" -> ");
                return Err(node.error(format!("the dependencies form a cycle: {cycle}")));
            }
        }
    }
    Ok(())
}
