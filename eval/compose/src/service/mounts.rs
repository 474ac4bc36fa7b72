//! Collects a service's mounts from `volumes`, `tmpfs`, `secrets`, `configs` and `shm_size`, and reads
//! the two keys that describe a tmpfs.

use std::collections::BTreeMap;

use super::{secrets, volumes};
use crate::context::Context;
use crate::error::Result;
use crate::node::Node;
use crate::sharing::SharedStorage;
use crate::syntax::scalars;
use crate::{Mount, MountSource, paths};

/// Returns the mounts of the service `name`, sorted by target.
pub(super) fn read(
    context: &Context,
    root: &Node,
    name: &str,
    service: &Node,
    storage: &mut SharedStorage,
) -> Result<Vec<Mount>> {
    let mut all = volumes::read(context, root, name, service, storage)?;
    let mut tmpfs = BTreeMap::new();
    for item in service.items_at("tmpfs")? {
        let mount = read_tmpfs(item)?;
        tmpfs.insert(mount.target.clone(), mount);
    }
    all.extend(tmpfs.into_values());
    all.extend(secrets::read(context, root, service, secrets::Kind::Secret)?);
    all.extend(secrets::read(context, root, service, secrets::Kind::Config)?);

    let mut by_target = BTreeMap::<String, Mount>::new();
    for mount in all {
        let location = mount.location.clone();
        if let Some(other) = by_target.insert(mount.target.clone(), mount) {
            let message = format!("the mount at {} has the same target", other.location);
            return Err(crate::Error { location: Some(location), message, hint: None });
        }
    }
    if let Some(node) = service.get_nonempty("shm_size")
        && let Some(size) = scalars::size_limit(node)?
    {
        let target = "/dev/shm".to_owned();
        let source = MountSource::Tmpfs { size: Some(size), mode: None };
        let location = node.origin.location();
        let mount = Mount { location, target: target.clone(), read_only: false, source };
        by_target.entry(target).or_insert(mount);
    }
    Ok(by_target.into_values().collect())
}

/// Reads an item of `tmpfs`, such as `/run:size=64m,mode=755`.
fn read_tmpfs(item: &Node) -> Result<Mount> {
    let text = item.text()?;
    let (path, options) = text.split_once(':').unwrap_or((text, ""));
    let invalid = || item.invalid("a tmpfs such as `/run:size=64m,mode=755`");
    let mut size = None;
    let mut mode = None;
    let mut read_only = false;
    let mut has_owner = false;
    for option in options.split(',') {
        match option.split_once('=').unwrap_or((option, "")) {
            ("ro", _) => read_only = true,
            ("rw", _) => read_only = false,
            // A share of the memory is left to the kernel's default, which is one half.
            ("size", value) if value.ends_with('%') => size = None,
            ("size", value) => size = Some(scalars::parse_size(value).ok_or_else(invalid)?),
            ("mode", value) => {
                let bits = u32::from_str_radix(value, 8).ok().filter(|&bits| bits <= 0o7777);
                mode = Some(bits.ok_or_else(invalid)?);
            }
            ("uid" | "gid", value) => has_owner |= value != "0",
            _ => {}
        }
    }
    // A tmpfs belongs to root. That makes no difference if the mode gives everyone full access.
    if has_owner && mode.is_some_and(|mode| mode & 0o007 != 0o007) {
        return Err(item
            .error("a tmpfs with a restrictive `mode` cannot have a `uid` or `gid` other than 0")
            .with_hint("list the same path without `mode` in an override file"));
    }
    Ok(Mount {
        location: item.origin.location(),
        target: paths::mount_target(path, item)?,
        read_only,
        source: MountSource::Tmpfs { size: size.filter(|&size| size > 0), mode },
    })
}
