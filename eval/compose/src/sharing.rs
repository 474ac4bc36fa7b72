//! Refuses storage through which services could exchange data.
//!
//! Every mount is a private copy, so what is written to one mount never appears in another. Sharing is
//! harmless only if nothing can be written.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::Location;
use crate::error::Result;
use crate::node::Node;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Storage {
    /// A named volume.
    Volume(String),
    /// A directory of the host, with symbolic links resolved.
    Directory(PathBuf),
}

struct Use {
    service: String,
    location: Location,
    read_only: bool,
}

/// Records the first mount of each volume and directory.
#[derive(Default)]
pub(crate) struct SharedStorage {
    first_uses: BTreeMap<Storage, Use>,
}

impl SharedStorage {
    /// Records that `service` mounts `storage`, which `source` names. All mounts of one service must be
    /// recorded before those of the next service.
    pub(crate) fn record(
        &mut self,
        storage: Storage,
        service: &str,
        source: &Node,
        read_only: bool,
    ) -> Result<()> {
        let Some(first) = self.first_uses.get_mut(&storage) else {
            let location = source.origin.location();
            self.first_uses
                .insert(storage, Use { service: service.to_owned(), location, read_only });
            return Ok(());
        };
        if first.read_only && read_only {
            return Ok(());
        }
        let is_volume = matches!(storage, Storage::Volume(_));
        // A service usually mounts a directory twice only to read its files under two paths.
        if first.service == service && !is_volume {
            first.read_only = false;
            return Ok(());
        }
        let kind = if is_volume { "volume" } else { "directory" };
        Err(source
            .error(format!(
                "cannot share the writable {kind} {} with the service `{}`, which mounts it at {}",
                source.quoted(),
                first.service,
                first.location,
            ))
            .with_hint(
                "each mount is a private copy; in an override file, make both mounts read-only \
                 with `:ro`, or remove one of them with `volumes: !override [...]`",
            ))
    }
}
