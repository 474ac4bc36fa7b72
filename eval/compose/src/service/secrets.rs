//! Reads a service's `secrets` and `configs`, which both become read-only files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::find_declaration;
use super::keys::refuse_key;
use crate::context::Context;
use crate::error::Result;
use crate::node::Node;
use crate::paths::{self, FileKind};
use crate::syntax::scalars;
use crate::{Mount, MountSource};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Secret,
    Config,
}

enum Contents {
    Text(String),
    File(PathBuf),
    Directory(PathBuf),
}

pub(super) fn read(
    context: &Context,
    root: &Node,
    service: &Node,
    kind: Kind,
) -> Result<Vec<Mount>> {
    let is_secret = kind == Kind::Secret;
    let (word, directory) = if is_secret { ("secret", "/run/secrets") } else { ("config", "/") };

    // Only the last item for a target counts, so that an override file can replace an item.
    let mut items = BTreeMap::new();
    for item in service.items_at(&format!("{word}s"))? {
        item.check_keys("source target uid gid mode")?;
        let name = item.get_nonempty("target").unwrap_or(item.require("source")?);
        let path = Path::new(directory).join(name.text()?);
        items.insert(paths::mount_target(&path.to_string_lossy(), name)?, item);
    }

    let mut mounts = Vec::new();
    for (target, item) in items {
        let name = item.require("source")?;
        let declaration = find_declaration(root, word, name.text()?, name)?;
        let mode = item.read("mode", scalars::file_mode)?;
        let uid = item.read("uid", scalars::number)?;
        let gid = item.read("gid", scalars::number)?;
        let file = |path, text| MountSource::File { path, text, mode, uid, gid, is_secret };
        let source = match read_contents(context, declaration, kind)? {
            Contents::File(path) => file(Some(path), None),
            Contents::Text(text) => {
                context.count_bytes(text.len(), &item.origin)?;
                file(None, Some(text))
            }
            Contents::Directory(path) => MountSource::Bind { path },
        };
        if is_secret {
            context.has_private_values.set(true);
        }
        mounts.push(Mount { location: item.origin.location(), target, read_only: true, source });
    }
    Ok(mounts)
}

/// Reads the top-level declaration of a secret or a config.
fn read_contents(context: &Context, declaration: &Node, kind: Kind) -> Result<Contents> {
    let (own_keys, sources) = match kind {
        Kind::Secret => ("driver driver_opts", "`file` and `environment`"),
        Kind::Config => ("content", "`file`, `environment` and `content`"),
    };
    let keys = format!("file environment external labels name template_driver {own_keys}");
    declaration.check_keys(&keys)?;
    for key in ["driver", "driver_opts", "template_driver"] {
        refuse_key(declaration, key, &[], "it needs Docker Swarm")?;
    }
    match ["file", "environment", "content"].map(|key| declaration.get(key)) {
        [Some(file), None, None] => read_file_source(context, file),
        [None, Some(name), None] => match context.variable(&name.origin.scope, name.text()?) {
            Some(value) => Ok(Contents::Text(value)),
            None => Err(name
                .error(format!("the variable {} is not set", name.quoted()))
                .with_hint("set it in `.env` or in the environment")),
        },
        [None, None, Some(content)] => Ok(Contents::Text(content.text()?.to_owned())),
        _ => Err(declaration.error(format!("expected exactly one of {sources}"))),
    }
}

fn read_file_source(context: &Context, node: &Node) -> Result<Contents> {
    if node.is_empty() {
        return Err(node.error("`file` is empty"));
    }
    let path = paths::resolve(context, node)?;
    // Projects name this device for a secret that is optional.
    if path == Path::new("/dev/null") {
        return Ok(Contents::Text(String::new()));
    }
    let hint = "name a regular file in an override file";
    match paths::check_copyable(&path, node).map_err(|error| error.with_hint(hint))? {
        FileKind::File => Ok(Contents::File(path)),
        FileKind::Directory => Ok(Contents::Directory(path)),
        FileKind::Missing => Err(node.error(format!("the file {} does not exist", node.quoted()))),
    }
}
