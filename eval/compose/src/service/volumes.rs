//! Reads a service's `volumes`, whose items are bind mounts, volumes and tmpfs mounts.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::find_declaration;
use super::keys::refuse_key;
use crate::context::Context;
use crate::error::Result;
use crate::node::{Node, Value};
use crate::paths::{self, FileKind};
use crate::sharing::{SharedStorage, Storage};
use crate::syntax::scalars;
use crate::{Mount, MountSource};

/// Bind mounts of these files are dropped, so that a test does not depend on the host's time zone.
const TIME_ZONE_FILES: [&str; 2] = ["/etc/localtime", "/etc/timezone"];

/// An item of `volumes` that is parsed, but not yet checked against the host and the declarations.
struct Item<'a> {
    node: &'a Node,
    target: String,
    read_only: bool,
    kind: Kind,
}

enum Kind {
    Bind { source: Node, create_host_path: bool },
    Volume { source: Option<Node>, nocopy: bool },
    Tmpfs { size: Option<u64>, mode: Option<u32> },
    Unsupported,
}

pub(super) fn read(
    context: &Context,
    root: &Node,
    service_name: &str,
    service: &Node,
    storage: &mut SharedStorage,
) -> Result<Vec<Mount>> {
    // Only the last item for a target is checked, so an override file can replace a refused item.
    let mut items = BTreeMap::new();
    for node in service.items_at("volumes")? {
        let item = match node.scalar() {
            Some(text) => parse_short_form(text, node)?,
            None => parse_long_form(node)?,
        };
        items.insert(item.target.clone(), item);
    }

    let mut mounts = Vec::new();
    for Item { node, target, read_only, kind } in items.into_values() {
        let source = match kind {
            Kind::Bind { source, create_host_path } => {
                let path = paths::resolve(context, &source)?;
                if TIME_ZONE_FILES.iter().any(|file| path == Path::new(file)) {
                    continue;
                }
                let found = check_bind_source(&path, &source, create_host_path)?;
                if found != FileKind::File {
                    let real_path = fs::canonicalize(&path).unwrap_or_else(|_| path.clone());
                    storage.record(
                        Storage::Directory(real_path),
                        service_name,
                        &source,
                        read_only,
                    )?;
                }
                if found == FileKind::Missing {
                    MountSource::Empty
                } else {
                    MountSource::Bind { path }
                }
            }
            Kind::Volume { source, nocopy } => {
                if let Some(source) = source {
                    let volume = Storage::Volume(resolve_volume(context, root, &source)?);
                    storage.record(volume, service_name, &source, read_only)?;
                }
                if nocopy { MountSource::Empty } else { MountSource::Volume }
            }
            Kind::Tmpfs { size, mode } => MountSource::Tmpfs { size, mode },
            Kind::Unsupported => {
                let message = "only mounts of the types `bind`, `volume` and `tmpfs`, without a \
                               `subpath`, are supported";
                return Err(node.error(message).with_override_hint("volumes"));
            }
        };
        mounts.push(Mount { location: node.origin.location(), target, read_only, source });
    }
    Ok(mounts)
}

/// Parses `[SOURCE:]TARGET[:OPTIONS]`.
fn parse_short_form<'a>(text: &str, node: &'a Node) -> Result<Item<'a>> {
    let parts: Vec<&str> = text.split(':').collect();
    let (source, target, options) = match parts[..] {
        [target] => (None, target, ""),
        [source, target] if !source.is_empty() => (Some(source), target, ""),
        [source, target, options] if !source.is_empty() => (Some(source), target, options),
        _ => return Err(node.invalid("of the form [SOURCE:]TARGET[:OPTIONS]")),
    };
    let is_path = source.is_some_and(|source| source.starts_with(['.', '/', '~']));
    let kind = match source.map(|source| node.with_value(Value::Text(source.to_owned()))) {
        Some(source) if is_path => Kind::Bind { source, create_host_path: true },
        source => Kind::Volume { source, nocopy: options.split(',').any(|it| it == "nocopy") },
    };
    let access = options.split(',').rfind(|option| matches!(*option, "ro" | "rw"));
    let target = paths::mount_target(target, node)?;
    Ok(Item { node, target, read_only: access == Some("ro"), kind })
}

fn parse_long_form(node: &Node) -> Result<Item<'_>> {
    node.check_keys("type source target read_only consistency bind volume tmpfs image")?;
    let type_name = node.require("type")?.text()?;
    // The options of a type are under the key that has the type's name.
    let no_options = node.with_value(Value::Null);
    let options = node.get(type_name).unwrap_or(&no_options);
    let kind = match type_name {
        "bind" => {
            options.check_keys("create_host_path propagation recursive selinux")?;
            // In Docker Compose, the default is true only if the mount has the key `bind`.
            let create = options.read("create_host_path", scalars::boolean)?;
            let create_host_path = create.unwrap_or(!options.is_null());
            Kind::Bind { source: node.require("source")?.clone(), create_host_path }
        }
        "volume" if options.get_nonempty("subpath").is_none() => {
            options.check_keys("labels nocopy subpath")?;
            let source = node.get_nonempty("source").cloned();
            Kind::Volume { source, nocopy: scalars::is_enabled(options, "nocopy")? }
        }
        "tmpfs" => {
            options.check_keys("size mode")?;
            let size = options.read("size", scalars::size_limit)?.flatten();
            Kind::Tmpfs { size, mode: options.read("mode", scalars::file_mode)? }
        }
        _ => Kind::Unsupported,
    };
    let target = node.require("target")?;
    let target = paths::mount_target(target.text()?, target)?;
    Ok(Item { node, target, read_only: scalars::is_enabled(node, "read_only")?, kind })
}

fn check_bind_source(path: &Path, source: &Node, create_host_path: bool) -> Result<FileKind> {
    let refuse = |error: crate::Error| error.with_override_hint("volumes");
    let found = paths::check_copyable(path, source).map_err(refuse)?;
    if found != FileKind::Missing {
        return Ok(found);
    }
    // The socket of a daemon that is not running on this host must not become an empty directory.
    if path.extension().is_some_and(|extension| extension == "sock" || extension == "socket") {
        let reason = "a socket cannot be copied into a machine";
        return Err(refuse(source.error(format!("cannot mount {}: {reason}", source.quoted()))));
    }
    if !create_host_path {
        return Err(source.error(format!("cannot mount {}: it does not exist", source.quoted())));
    }
    Ok(found)
}

/// Checks the declaration of the volume that `source` names, and returns the name that Docker would
/// give the volume. Two declarations with the same name are one volume.
fn resolve_volume(context: &Context, root: &Node, source: &Node) -> Result<String> {
    let key = source.text()?;
    let volume = find_declaration(root, "volume", key, source)?;
    volume.check_keys("driver driver_opts external labels name")?;
    let reason = "a volume is a plain directory in its machine";
    refuse_key(volume, "driver", &["local"], reason)?;
    refuse_key(volume, "driver_opts", &[], reason)?;
    let project = context.project_name.get().map_or("", String::as_str);
    Ok(volume.string_at("name")?.unwrap_or_else(|| format!("{project}_{key}")))
}
