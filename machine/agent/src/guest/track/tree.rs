//! A machine's files at one moment. Moments share all that has not changed.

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
use store_agent::LAYERS;

/// What is no file of the machine's, and what the agent and systemd write all the time.
const UNSEEN: [&str; 14] = [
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
/// systemd and udev keep their own state in these folders, beside configuration that scripts write.
const STATE_FOLDERS: [&str; 2] = ["/run/systemd", "/run/udev"];
/// The configuration in [`STATE_FOLDERS`], besides the folders whose names end with `.d`.
const CONFIGURATION: [&str; 5] = ["network", "system", "system.attached", "system.control", "user"];
/// The name under which the flags of chattr(1) are listed with a file's extended attributes. The
/// kernel refuses to set an attribute of this name, so a file whose flags differ is never put back.
const FLAGS: &str = "flags";

static COPIED: AtomicU64 = AtomicU64::new(0);

pub(super) type Children = BTreeMap<OsString, Arc<Node>>;

pub(super) struct Node {
    pub stamp: Stamp,
    /// The extended ones.
    pub attributes: BTreeMap<OsString, Vec<u8>>,
    pub body: Body,
    /// It is not the lower layer's own inode.
    pub is_own: bool,
    /// It has been written to since the scan before, whatever its times say.
    pub was_written: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Stamp {
    pub mode: u32,
    pub owner: (u32, u32),
    pub size: u64,
    pub inode: u64,
    pub links: u64,
    pub device: u64,
    pub modified: (i64, i64),
    changed: (i64, i64),
}

pub(super) enum Body {
    /// Empty while it is as in the lower layer, and nobody has asked.
    Folder(OnceLock<Children>),
    Link(PathBuf),
    /// A file as the lower layer has it.
    Lower,
    Copy(Bytes),
    /// A file for which there was no room. Of a huge one, only its time counts.
    Hash(u64),
    Special,
}

pub(super) struct Bytes(Vec<u8>);

impl Node {
    /// `real` is where it can be read.
    pub(super) fn lower(real: &Path, stamp: Stamp) -> Self {
        let body = match stamp.kind() {
            libc::S_IFDIR => Body::Folder(OnceLock::new()),
            libc::S_IFREG => Body::Lower,
            _ => real.read_link().map_or(Body::Special, Body::Link),
        };
        Self { stamp, attributes: attributes(real), body, is_own: false, was_written: false }
    }

    /// If it is a folder.
    pub(super) fn children(&self, path: &Path) -> Option<&Children> {
        let Body::Folder(children) = &self.body else { return None };
        Some(children.get_or_init(|| {
            let entries = fs::read_dir(in_layer("lower", path)).into_iter().flatten().flatten();
            let entries = entries.filter(|it| !is_unseen(path, &it.file_name()));
            let lower = |it: fs::DirEntry| {
                Some((
                    it.file_name(),
                    Self::lower(&it.path(), Stamp::of(CWD, it.path()).ok()?).into(),
                ))
            };
            entries.filter_map(lower).collect()
        }))
    }

    /// If it is a file, and they are at hand.
    pub(super) fn bytes(&self, path: &Path) -> Option<Cow<'_, [u8]>> {
        match &self.body {
            Body::Copy(bytes) => Some(Cow::Borrowed(&bytes.0)),
            Body::Lower => fs::read(in_layer("lower", path)).ok().map(Cow::Owned),
            _ => None,
        }
    }

    /// For two of one kind, which are not folders.
    pub(super) fn holds_the_same(&self, other: &Self, path: &Path) -> bool {
        let hash_of = |it: &Self| match it.body {
            Body::Hash(hash) => Some(hash),
            _ => hash(&*it.bytes(path)?).ok(),
        };
        match (&self.body, &other.body) {
            (Body::Link(ours), Body::Link(theirs)) => ours == theirs,
            (Body::Special, _) => self.stamp.device == other.stamp.device,
            _ if self.stamp.size != other.stamp.size => false,
            (Body::Lower, Body::Lower) => true,
            (Body::Hash(_), _) | (_, Body::Hash(_)) => hash_of(self) == hash_of(other),
            _ => self.bytes(path) == other.bytes(path),
        }
    }

    pub(super) fn kind(&self) -> u32 {
        self.stamp.kind()
    }
}

impl Stamp {
    pub(super) fn of(folder: impl AsFd, name: impl rustix::path::Arg) -> io::Result<Self> {
        let mut it = rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
        // The times of a device only say when it was last used.
        if matches!(it.st_mode & libc::S_IFMT, libc::S_IFCHR | libc::S_IFBLK) {
            (it.st_mtime, it.st_mtime_nsec) = (0, 0);
        }
        Ok(Self {
            mode: it.st_mode,
            owner: (it.st_uid, it.st_gid),
            size: it.st_size as u64,
            inode: it.st_ino,
            links: it.st_nlink,
            device: it.st_rdev,
            modified: (it.st_mtime, it.st_mtime_nsec as i64),
            changed: (it.st_ctime, it.st_ctime_nsec as i64),
        })
    }

    pub(super) fn kind(&self) -> u32 {
        self.mode & libc::S_IFMT
    }
}

impl Bytes {
    /// How many all copies have together.
    pub(super) fn total() -> u64 {
        COPIED.load(Ordering::Relaxed)
    }

    pub(super) fn new(bytes: Vec<u8>) -> Self {
        COPIED.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        Self(bytes)
    }
}

impl Drop for Bytes {
    fn drop(&mut self) {
        COPIED.fetch_sub(self.0.len() as u64, Ordering::Relaxed);
    }
}

/// Every name that either has, with what each has under it.
pub(super) fn side_by_side<'a>(
    ours: &'a Children,
    theirs: &'a Children,
) -> impl Iterator<Item = (&'a OsString, Option<&'a Arc<Node>>, Option<&'a Arc<Node>>)> {
    let further = theirs.iter().filter(|(name, _)| !ours.contains_key(*name));
    let known = ours.iter().map(|(name, node)| (name, Some(node), theirs.get(name)));
    known.chain(further.map(|(name, node)| (name, None, Some(node))))
}

/// Whether the entry `name` of `folder` is left out of the tree.
pub(super) fn is_unseen(folder: &Path, name: &OsStr) -> bool {
    if STATE_FOLDERS.iter().any(|it| folder == Path::new(it)) {
        return !name.as_bytes().ends_with(b".d") && !CONFIGURATION.iter().any(|it| name == *it);
    }
    UNSEEN.contains(&&*folder.join(name).to_string_lossy())
}

pub(super) fn in_layer(layer: &str, path: &Path) -> PathBuf {
    Path::new(LAYERS).join(layer).join(path.strip_prefix("/").unwrap_or(path))
}

pub(super) fn attributes(path: &Path) -> BTreeMap<OsString, Vec<u8>> {
    // The kernel allows no more for all names, or for one value.
    let [mut names, mut value] = [(); 2].map(|()| Box::<[u8]>::new_uninit_slice(64 << 10));
    let names = rustix::fs::llistxattr(path, &mut *names).map_or(&[][..], |it| it.0);
    let names = names.split(|byte| *byte == 0).filter(|it| !it.is_empty()).map(OsStr::from_bytes);
    // The host's own policy labels the two layers differently.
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
            all.insert(FLAGS.into(), flags.bits().to_ne_bytes().into());
        }
    }
    all
}

pub(super) fn hash(mut source: impl Read) -> io::Result<u64> {
    let (mut hasher, mut buffer) = (DefaultHasher::new(), vec![0; 256 << 10]);
    loop {
        match source.read(&mut buffer)? {
            0 => return Ok(hasher.finish()),
            length => hasher.write(&buffer[..length]),
        }
    }
}
