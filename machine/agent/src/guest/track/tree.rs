//! The in-memory tree that holds one scan of a machine's files. A *scan* records the files at one
//! moment, so that `store converge` can see what a configuration script changes. Trees are
//! immutable, and consecutive scans share all nodes that have not changed.
//!
//! The root file system is an overlay. Its lower layer never changes, so files that are only there
//! are read on demand. Other files are copied into memory, which allows them to be compared and
//! restored later.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use store_agent::LAYERS_DIR;

/// Paths that are left out of the tree. They are not the machine's own files, or the agent (this
/// program) and systemd write to them constantly.
const UNTRACKED_PATHS: [&str; 14] = [
    "/dev/block",
    "/dev/char",
    "/dev/disk",
    "/dev/pts",
    "/dev/shm/.store",
    "/nix/store",
    "/proc",
    "/run/credentials",
    "/run/dbus",
    "/run/log",
    "/run/store",
    "/run/user",
    "/sys",
    "/var/log/journal",
];
/// systemd and udev keep their own state in these directories, beside configuration that scripts
/// write.
const STATE_DIRECTORIES: [&str; 2] = ["/run/systemd", "/run/udev"];
/// The configuration in [`STATE_DIRECTORIES`], besides the directories whose names end with `.d`.
const CONFIGURATION: [&str; 5] = ["network", "system", "system.attached", "system.control", "user"];
/// The name under which the flags of chattr(1) are listed with a file's extended attributes. The
/// kernel refuses to set an attribute of this name, so restoring a file whose flags differ fails.
const FLAGS_ATTRIBUTE: &str = "flags";

/// The total size of all [`CopiedBytes`] that exist.
static COPIED_BYTES: AtomicU64 = AtomicU64::new(0);

/// The entries of a directory, by name.
pub(super) type DirectoryEntries = BTreeMap<OsString, Arc<FileNode>>;

/// A file, a directory or any other entry of the tree.
pub(super) struct FileNode {
    pub metadata: Metadata,
    /// The extended attributes, by name.
    pub attributes: BTreeMap<OsString, Vec<u8>>,
    pub contents: Contents,
    /// Whether the node is in the overlay's upper layer, is in another mounted file system, or is a
    /// directory that leads to one. Otherwise the file exists only in the read-only lower layer.
    pub may_differ_from_lower_layer: bool,
    /// Whether inotify has reported a write since the previous scan, whatever the file's times say.
    pub was_written: bool,
}

/// The metadata from stat(2) that shows whether a file has changed.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Metadata {
    pub mode: u32,
    /// The user ID and the group ID.
    pub owner: (u32, u32),
    pub size: u64,
    pub inode: u64,
    pub links: u64,
    /// The device that a device node refers to.
    pub device: u64,
    /// The mtime, in seconds and nanoseconds.
    pub modified: (i64, i64),
    /// The ctime, in seconds and nanoseconds.
    pub changed: (i64, i64),
}

/// The contents of a node.
pub(super) enum Contents {
    /// A directory. If it exists only in the lower layer, its entries are read when they are first
    /// needed.
    Directory(OnceLock<DirectoryEntries>),
    /// A symbolic link with this target.
    Link(PathBuf),
    /// A regular file whose contents are in the lower layer.
    Lower,
    /// A regular file whose contents were copied into memory.
    Copy(CopiedBytes),
    /// A regular file that did not fit into memory, with the hash of its contents. For a huge file,
    /// the number is derived from its modification time instead.
    Hash(u64),
    /// A device node, a FIFO or a socket.
    Special,
}

/// A copy of a file's contents, which counts towards [`CopiedBytes::total`] while it exists.
pub(super) struct CopiedBytes(Vec<u8>);

impl FileNode {
    /// Creates the node for a file of the lower layer that can be read at `real_path`.
    pub(super) fn lower(real_path: &Path, metadata: Metadata) -> Self {
        let contents = match metadata.kind() {
            libc::S_IFDIR => Contents::Directory(OnceLock::new()),
            libc::S_IFREG => Contents::Lower,
            _ => real_path.read_link().map_or(Contents::Special, Contents::Link),
        };
        Self {
            metadata,
            attributes: read_xattrs(real_path),
            contents,
            may_differ_from_lower_layer: false,
            was_written: false,
        }
    }

    /// Returns the entries if the node is a directory. `path` is the node's path in the machine.
    pub(super) fn children(&self, path: &Path) -> Option<&DirectoryEntries> {
        let Contents::Directory(children) = &self.contents else { return None };
        Some(children.get_or_init(|| {
            let entries = fs::read_dir(in_layer("lower", path)).into_iter().flatten().flatten();
            let entries = entries.filter(|entry| !is_untracked(path, &entry.file_name()));
            let lower = |entry: fs::DirEntry| {
                let metadata = Metadata::of(CWD, entry.path()).ok()?;
                Some((entry.file_name(), Self::lower(&entry.path(), metadata).into()))
            };
            entries.filter_map(lower).collect()
        }))
    }

    /// Returns the contents if the node is a regular file, unless only its hash was kept.
    pub(super) fn bytes(&self, path: &Path) -> Option<Cow<'_, [u8]>> {
        match &self.contents {
            Contents::Copy(bytes) => Some(Cow::Borrowed(&bytes.0)),
            Contents::Lower => fs::read(in_layer("lower", path)).ok().map(Cow::Owned),
            _ => None,
        }
    }

    /// Compares the contents of two nodes at `path`. They must have the same type, and must not be
    /// directories.
    pub(super) fn has_same_contents(&self, other: &Self, path: &Path) -> bool {
        let hash_of = |node: &Self| match node.contents {
            Contents::Hash(hash) => Some(hash),
            _ => hash(&*node.bytes(path)?).ok(),
        };
        match (&self.contents, &other.contents) {
            (Contents::Link(left), Contents::Link(right)) => left == right,
            (Contents::Special, _) => self.metadata.device == other.metadata.device,
            _ if self.metadata.size != other.metadata.size => false,
            (Contents::Lower, Contents::Lower) => true,
            (Contents::Hash(_), _) | (_, Contents::Hash(_)) => hash_of(self) == hash_of(other),
            _ => self.bytes(path) == other.bytes(path),
        }
    }

    /// Returns the file's type, such as `S_IFDIR`.
    pub(super) fn kind(&self) -> u32 {
        self.metadata.kind()
    }
}

impl Metadata {
    /// Reads the metadata of the entry `name` in `directory`, without following a symbolic link.
    pub(super) fn of(directory: impl AsFd, name: impl rustix::path::Arg) -> io::Result<Self> {
        let stat = rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
        // The modification time of a device node only says when the device was last used.
        let is_device = matches!(stat.st_mode & libc::S_IFMT, libc::S_IFCHR | libc::S_IFBLK);
        Ok(Self {
            mode: stat.st_mode,
            owner: (stat.st_uid, stat.st_gid),
            size: stat.st_size as u64,
            inode: stat.st_ino,
            links: stat.st_nlink,
            device: stat.st_rdev,
            modified: if is_device { (0, 0) } else { (stat.st_mtime, stat.st_mtime_nsec as i64) },
            changed: (stat.st_ctime, stat.st_ctime_nsec as i64),
        })
    }

    /// Returns the file's type, such as `S_IFDIR`.
    pub(super) fn kind(&self) -> u32 {
        self.mode & libc::S_IFMT
    }
}

impl CopiedBytes {
    /// Returns the number of bytes in all copies together.
    pub(super) fn total() -> u64 {
        COPIED_BYTES.load(Ordering::Relaxed)
    }

    pub(super) fn new(bytes: Vec<u8>) -> Self {
        COPIED_BYTES.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        Self(bytes)
    }
}

impl Drop for CopiedBytes {
    fn drop(&mut self) {
        COPIED_BYTES.fetch_sub(self.0.len() as u64, Ordering::Relaxed);
    }
}

/// Lists every name in either directory, with the node that each directory has for that name.
pub(super) fn side_by_side<'a>(
    left: &'a DirectoryEntries,
    right: &'a DirectoryEntries,
) -> impl Iterator<Item = (&'a OsString, Option<&'a Arc<FileNode>>, Option<&'a Arc<FileNode>>)> {
    let only_right = right.iter().filter(|(name, _)| !left.contains_key(*name));
    let in_left = left.iter().map(|(name, node)| (name, Some(node), right.get(name)));
    in_left.chain(only_right.map(|(name, node)| (name, None, Some(node))))
}

/// Returns whether the entry `name` of `directory` is left out of the tree.
pub(super) fn is_untracked(directory: &Path, name: &OsStr) -> bool {
    if STATE_DIRECTORIES.iter().any(|known| directory == Path::new(known)) {
        return !name.as_bytes().ends_with(b".d")
            && !CONFIGURATION.iter().any(|known| name == *known);
    }
    UNTRACKED_PATHS.contains(&&*directory.join(name).to_string_lossy())
}

/// Returns where `path` is in the overlay's "lower" or "upper" layer.
pub(super) fn in_layer(layer: &str, path: &Path) -> PathBuf {
    Path::new(LAYERS_DIR).join(layer).join(path.strip_prefix("/").unwrap_or(path))
}

/// Reads a file's extended attributes, and its immutable and append-only flags.
pub(super) fn read_xattrs(path: &Path) -> BTreeMap<OsString, Vec<u8>> {
    // The kernel limits both the list of names and each value to 64 KiB.
    let mut names = Box::<[u8]>::new_uninit_slice(64 << 10);
    let mut value = Box::<[u8]>::new_uninit_slice(64 << 10);
    let names = rustix::fs::llistxattr(path, &mut *names).map_or(&[][..], |(filled, _)| filled);
    let names =
        names.split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(OsStr::from_bytes);
    // SELinux labels are left out, because the host's policy labels the two layers differently.
    let names = names.filter(|name| *name != "security.selinux");
    let mut all: BTreeMap<OsString, Vec<u8>> = names
        .filter_map(|name| {
            Some((name.into(), rustix::fs::lgetxattr(path, name, &mut *value).ok()?.0.to_vec()))
        })
        .collect();
    if let Ok(status) = rustix::fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())
    {
        let flags = status.stx_attributes & (StatxAttributes::IMMUTABLE | StatxAttributes::APPEND);
        if !flags.is_empty() {
            all.insert(FLAGS_ATTRIBUTE.into(), flags.bits().to_ne_bytes().into());
        }
    }
    all
}

/// Hashes everything that `source` yields.
pub(super) fn hash(mut source: impl Read) -> io::Result<u64> {
    let mut hasher = DefaultHasher::new();
    let mut buffer = vec![0; 256 << 10];
    loop {
        match source.read(&mut buffer)? {
            0 => return Ok(hasher.finish()),
            length => hasher.write(&buffer[..length]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn systemds_configuration_is_tracked_but_its_state_is_not() {
        let is_tracked = |directory, name| !is_untracked(Path::new(directory), OsStr::new(name));
        assert!(is_tracked("/run/systemd", "system") && is_tracked("/run/udev", "rules.d"));
        assert!(!is_tracked("/run/systemd", "units") && !is_tracked("/", "proc"));
        assert!(is_tracked("/etc", "proc"));
    }
}
