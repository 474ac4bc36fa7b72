//! Applies `extends`, with which a service inherits the keys of a service in the same or another file.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::{merge, parse_file, prepare, resolve_local_file};
use crate::context::{Context, MAX_DEPTH};
use crate::error::Result;
use crate::node::{Map, Node, Scope, Value};
use crate::paths;

/// Replaces each service of `document` that has `extends` with the result of the inheritance.
pub(super) fn apply(context: &Context, document: &mut Node) -> Result<()> {
    let mut resolver = Resolver { context, document, files: BTreeMap::new() };
    let mut resolved = Map::new();
    for (name, service) in document.entries_at("services")? {
        if service.get("extends").is_some() {
            let service = context.copy(service, &service.origin)?;
            let mut chain = vec![(None, name.clone())];
            resolved.insert(name.clone(), resolver.resolve(service, None, &mut chain)?);
        }
    }
    if let Some(Node { value: Value::Map(services), .. }) = document.get_mut("services") {
        services.extend(resolved);
    }
    Ok(())
}

/// Identifies a service by its file and its name. The file is `None` for the current document.
type ServiceId = (Option<PathBuf>, String);

struct Resolver<'a> {
    context: &'a Context<'a>,
    document: &'a Node,
    /// The other files that have been loaded. Their own `extends` have not been applied.
    files: BTreeMap<PathBuf, Node>,
}

impl Resolver<'_> {
    /// Merges `service`, which is in `file`, into the service that it extends. `chain` lists the
    /// services whose `extends` led here.
    fn resolve(
        &mut self,
        mut service: Node,
        mut file: Option<PathBuf>,
        chain: &mut Vec<ServiceId>,
    ) -> Result<Node> {
        let Value::Map(entries) = &mut service.value else { return Ok(service) };
        let Some(extends) = entries.remove("extends").filter(|node| !node.is_null()) else {
            return Ok(service);
        };
        extends.check_keys("service file")?;
        if let Some(reference) = extends.get_nonempty("file") {
            file = Some(self.load_file(reference)?);
        }
        let name = extends.require("service")?;
        let id = (file.clone(), name.text()?.to_owned());
        if chain.contains(&id) {
            return Err(name.error(format!("the service {} extends itself", name.quoted())));
        }
        if chain.len() > MAX_DEPTH {
            return Err(
                name.error(format!("`extends` is nested more than {MAX_DEPTH} levels deep"))
            );
        }
        chain.push(id);

        let document = file.as_ref().and_then(|file| self.files.get(file)).unwrap_or(self.document);
        let services = document.entries_at("services")?;
        let Some(base) = services.get(name.text()?) else {
            return Err(name
                .error(format!("cannot extend the unknown service {}", name.quoted()))
                .with_suggestion(name.text()?, services.keys().map(String::as_str)));
        };
        let base = self.context.copy(base, &name.origin)?;
        let mut base = self.resolve(base, file, chain)?;
        merge::remove_tags(&mut base);
        base.origin = service.origin.clone();
        merge::merge_service(&mut base, service);
        Ok(base)
    }

    /// Loads the file that `reference` names, unless it is already loaded, and returns its path.
    fn load_file(&mut self, reference: &Node) -> Result<PathBuf> {
        let path = resolve_local_file(self.context, reference)?;
        if !self.files.contains_key(&path) {
            // The file's paths are relative to the file, but its variables are those of the project.
            let dotenv = reference.origin.scope.dotenv.clone();
            let scope = Scope { directory: paths::parent(&path), dotenv };
            let mut root = reference.with_value(Value::Map(Map::new()));
            for mut document in parse_file(self.context, path.clone(), &scope, Some(reference))? {
                prepare(self.context, &mut document)?;
                merge::merge_document(&mut root, document);
            }
            self.files.insert(path.clone(), root);
        }
        Ok(path)
    }
}
