//! The file system as one kernel sees it. The transports only translate to and from these calls.
//!
//! Every ID, name and offset may come from a hostile guest. Names are only ever compared with
//! loaded listings or parsed as store paths; the host is asked for files by digest alone.

mod list;

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rustix::io::Errno;
use store_core::{Error, Kind, Result, StorePath};

use crate::blobs::Blob;
use crate::exporter::Shared;
use crate::lock;
use crate::node::{Answer, FOR_EVER, Lookup, NodeId, Status, TOP};
use crate::numbers::{Number, Numbers};
use crate::object::Object;

/// A machine's folder `store`.
const STORE: NodeId = 2;
/// A machine's folder `root`; the root's entries follow it. Their inode numbers are small, as
/// overlayfs needs with `xino`: it keeps the layer's index in the upper bits.
const ROOT: NodeId = 3;

const CAPABILITY: &[u8] = b"security.capability\0";

/// A set of store objects, and perhaps a root, ready to be served to one kernel.
pub struct View {
    shared: Arc<Shared>,
    scope: Scope,
    root: Option<(StorePath, Arc<Object>)>,
    numbers: Mutex<Numbers>,
    fault: OnceLock<Error>,
}

pub(crate) enum Scope {
    Everything,
    Only(BTreeSet<StorePath>),
}

enum Node {
    /// The folder that holds `root` and `store`.
    Machine,
    /// The folder that holds the objects.
    Store,
    /// `base` is the ID of the object's top.
    Entry { object: Arc<Object>, base: NodeId, position: u32 },
}

impl View {
    pub(crate) fn new(
        shared: Arc<Shared>,
        scope: Scope,
        root: Option<(StorePath, Arc<Object>)>,
    ) -> Self {
        Self { shared, scope, root, numbers: Mutex::default(), fault: OnceLock::new() }
    }

    pub(crate) fn status(&self, id: NodeId) -> Answer<Status> {
        Ok(match self.node(id)? {
            Node::Machine | Node::Store => Status::folder(id),
            Node::Entry { object, base, position } => object.status(base, position),
        })
    }

    pub(crate) fn lookup(&self, folder: NodeId, name: &[u8]) -> Answer<Lookup> {
        let found = match self.folder(folder)? {
            Node::Machine => match name {
                b"root" => Some(self.status(ROOT)?),
                b"store" => Some(self.status(STORE)?),
                _ => None,
            },
            Node::Store => return self.lookup_object(name),
            Node::Entry { object, base, position } => {
                object.tree.child(position, name).map(|child| object.status(base, child))
            }
        };
        Ok(Lookup { found, valid: FOR_EVER })
    }

    pub(crate) fn link_target(&self, id: NodeId) -> Answer<Vec<u8>> {
        let Node::Entry { object, position, .. } = self.node(id)? else { return Err(Errno::INVAL) };
        match &object.tree.entry(position).kind {
            Kind::Symlink(target) => Ok(target.to_vec()),
            _ => Err(Errno::INVAL),
        }
    }

    /// Reads up to `size` bytes. Unless there are none, `copy` gets the file that holds them and
    /// their count, and must take exactly that many from `offset`.
    pub(crate) fn read(
        &self,
        id: NodeId,
        offset: u64,
        size: u32,
        copy: impl FnOnce(&mut File, usize) -> io::Result<()>,
    ) -> Answer<()> {
        let Node::Entry { object, position, .. } = self.node(id)? else { return Err(Errno::ISDIR) };
        let (left, blob) = match object.tree.entry(position).kind {
            Kind::File { size, executable, digest } => {
                (size.saturating_sub(offset), Blob { digest, executable })
            }
            Kind::Directory(_) => return Err(Errno::ISDIR),
            Kind::Symlink(_) => return Err(Errno::INVAL),
        };
        let count = left.min(size.into());
        if count == 0 {
            return Ok(());
        }
        let read = self.shared.blobs.read(blob, count < left, |file| copy(file, count as usize));
        read.map_err(|error| self.fail(error))
    }

    pub(crate) fn xattr(&self, id: NodeId, name: &[u8]) -> Answer<Vec<u8>> {
        let capability = self.capability(id)?;
        capability.filter(|_| CAPABILITY.strip_suffix(b"\0") == Some(name)).ok_or(Errno::NODATA)
    }

    /// The names of a node's extended attributes, each ended by a zero byte.
    pub(crate) fn xattr_names(&self, id: NodeId) -> Answer<Vec<u8>> {
        Ok(self.capability(id)?.map(|_| CAPABILITY.to_vec()).unwrap_or_default())
    }

    /// Starts afresh, once the kernel holds no IDs.
    pub(crate) fn forget_all(&self) {
        *lock(&self.numbers) = Numbers::default();
    }

    pub(crate) fn save(&self) -> Vec<u8> {
        lock(&self.numbers).encode()
    }

    /// Takes over the IDs that the view which saved `state` had given out.
    pub(crate) fn restore(&self, state: &[u8]) -> Result<()> {
        let numbers = Numbers::decode(state)
            .ok_or_else(|| Error::failure("the exporter's state in the snapshot is damaged"))?;
        if let Some(seen) = &numbers.root
            && self.root.as_ref().is_none_or(|(root, _)| root != seen)
        {
            return Err(Error::failure(format!("the snapshot's guest uses another root, {seen}")));
        }
        *lock(&self.numbers) = numbers;
        Ok(())
    }

    /// Notes a failure on the host's side, of which the kernel can be told only a number.
    pub(crate) fn fail(&self, error: Error) -> Errno {
        self.fault.get_or_init(|| error);
        Errno::IO
    }

    pub(crate) fn fault(&self) -> Option<Error> {
        self.fault.get().cloned()
    }

    pub(crate) fn store_root(&self) -> &Path {
        self.shared.store.root()
    }

    fn store_id(&self) -> NodeId {
        if self.root.is_some() { STORE } else { TOP }
    }

    fn node(&self, id: NodeId) -> Answer<Node> {
        let (object, base) = match Number::new((id >> 32) as u32) {
            Some(number) => {
                let path = lock(&self.numbers).path(number).cloned();
                let path = path.filter(|path| self.scope.admits(path)).ok_or(Errno::STALE)?;
                (self.shared.object(&path).map_err(|error| self.fail(error))?, base(number))
            }
            None if id == self.store_id() => return Ok(Node::Store),
            None if id == TOP => return Ok(Node::Machine),
            None => (self.reveal_root().ok_or(Errno::STALE)?.clone(), ROOT),
        };
        let position = id.checked_sub(base).ok_or(Errno::STALE)? as u32;
        let exists = position < object.tree.count();
        exists.then_some(Node::Entry { object, base, position }).ok_or(Errno::STALE)
    }

    fn folder(&self, id: NodeId) -> Answer<Node> {
        match self.node(id)? {
            Node::Entry { object, position, .. }
                if !object.tree.entry(position).kind.is_directory() =>
            {
                Err(Errno::NOTDIR)
            }
            folder => Ok(folder),
        }
    }

    /// The root, for an answer that depends on it. From then on the kernel fits no other root.
    fn reveal_root(&self) -> Option<&Arc<Object>> {
        let (path, object) = self.root.as_ref()?;
        lock(&self.numbers).root.get_or_insert_with(|| path.clone());
        Some(object)
    }

    fn lookup_object(&self, name: &[u8]) -> Answer<Lookup> {
        let missing = Lookup { found: None, valid: Duration::ZERO };
        let Ok(path) = StorePath::from_basename(name) else { return Ok(missing) };
        let (present, valid) = match &self.scope {
            Scope::Only(objects) => (objects.contains(&path), FOR_EVER),
            // The garbage collector may take it away.
            Scope::Everything => {
                let present = self.shared.store.contains(&path);
                (present.map_err(|error| self.fail(error))?, Duration::from_secs(1))
            }
        };
        if !present {
            return Ok(missing);
        }
        let number = lock(&self.numbers).assign(&path);
        Ok(Lookup { found: Some(self.status(base(number))?), valid })
    }

    fn capability(&self, id: NodeId) -> Answer<Option<Vec<u8>>> {
        // Kernels cache no extended attributes, and ask for some at every `exec` and in overlayfs
        // lookups. After one ENOSYS they stop asking, for the whole mount.
        if !self.reveal_root().is_some_and(|root| root.has_capabilities) {
            return Err(Errno::NOSYS);
        }
        Ok(match self.node(id)? {
            Node::Entry { object, position, .. } => object.capability(position).map(Vec::from),
            Node::Machine | Node::Store => None,
        })
    }
}

impl Scope {
    fn admits(&self, path: &StorePath) -> bool {
        match self {
            Self::Everything => true,
            Self::Only(objects) => objects.contains(path),
        }
    }
}

/// The ID of an object's top. An entry's ID is that plus its position.
fn base(number: Number) -> NodeId {
    NodeId::from(number.get()) << 32
}
