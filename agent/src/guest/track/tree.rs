//! A machine's files at one moment. Moments share all that has not changed.
//!
//! Whatever is written to an overlay lands in its upper layer. So a scan enters only the folders that
//! are there or lead to a mount, and what lies in the others is read from the lower layer if it is needed.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, ErrorKind, Read};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::fs::inotify;
use rustix::time::ClockId;
use store_agent::LAYERS;

use super::facts::Facts;
use crate::{Context, Result};

/// What is no file of the machine's, and what the agent and systemd write all the time.
const UNSEEN: [&str; 12] = [
    "/dev/shm/.store",
    "/nix/store",
    "/proc",
    "/run/credentials",
    "/run/dbus",
    "/run/log",
    "/run/store",
    "/run/systemd",
    "/run/udev",
    "/run/user",
    "/sys",
    "/var/log/journal",
];
/// Copies of files take no more than this, nor than a quarter of the memory.
const COPIES_LIMIT: u64 = 2 << 30;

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

pub(super) struct Scanner {
    watcher: OwnedFd,
    /// The names that were written to, each with the watch on its folder.
    written: HashSet<(i32, OsString)>,
    mount_points: Vec<PathBuf>,
    is_first: bool,
    room: u64,
}

impl Scanner {
    pub(super) fn new() -> Result<Self> {
        let flags = inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK;
        let watcher = inotify::init(flags).to("watch the files")?;
        let (written, mount_points) = Default::default();
        let room = COPIES_LIMIT.min(rustix::system::sysinfo().totalram / 4);
        Ok(Self { watcher, written, mount_points, is_first: true, room })
    }

    pub(super) fn scan(&mut self, before: Option<&Arc<Node>>, facts: &Facts) -> Result<Arc<Node>> {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut events = inotify::Reader::new(&self.watcher, &mut buffer);
        self.written.clear();
        while let Ok(event) = events.next() {
            let name = event.file_name().map(|it| OsStr::from_bytes(it.to_bytes()).to_owned());
            self.written.extend(name.map(|name| (event.wd(), name)));
        }
        self.is_first = before.is_none();
        self.mount_points =
            facts.mount_points.iter().filter(|it| it.parent().is_some()).cloned().collect();
        let top = Path::new("/");
        let scan = |metadata| self.entry(top, &metadata, before, false);
        let tick = || rustix::time::clock_gettime(ClockId::RealtimeCoarse);
        let (began, now) = (tick(), top.metadata().and_then(scan).to("look at the files")?);
        // Files get their times from that clock, so a further change within its tick would not show.
        while tick() == began && !before.is_some_and(|before| Arc::ptr_eq(before, &now)) {
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(now)
    }

    fn entry(
        &self,
        path: &Path,
        metadata: &Metadata,
        before: Option<&Arc<Node>>,
        was_written: bool,
    ) -> io::Result<Arc<Node>> {
        let stamp = Stamp::of(metadata);
        let same = before.filter(|it| it.stamp == stamp && !was_written);
        if let Some(same) = same.filter(|_| !metadata.is_dir()) {
            return Ok(same.clone());
        }
        let is_own = in_layer("upper", path).symlink_metadata().is_ok()
            || self.mount_points.iter().any(|it| it.starts_with(path) || path.starts_with(it));
        let body = match same {
            Some(same) if !is_own => return Ok(same.clone()),
            _ if self.is_first && !is_own => return Ok(Node::lower(path, metadata).into()),
            _ if metadata.is_dir() => {
                let (none, old) = (Children::new(), before.and_then(|it| it.children(path)));
                let (old, new) = (old.unwrap_or(&none), self.children(path, old)?);
                let is_same = |it: (&Arc<Node>, &Arc<Node>)| Arc::ptr_eq(it.0, it.1);
                match same {
                    Some(same)
                        if old.len() == new.len()
                            && old.values().zip(new.values()).all(is_same) =>
                    {
                        return Ok(same.clone());
                    }
                    _ => Body::Folder(new.into()),
                }
            }
            _ if metadata.is_symlink() => Body::Link(path.read_link()?),
            _ if !metadata.is_file() => Body::Special,
            _ if stamp.size > COPIES_LIMIT => {
                Body::Hash(stamp.modified.0 as u64 ^ (stamp.modified.1 as u64) << 32)
            }
            _ if COPIED.load(Ordering::Relaxed) + stamp.size > self.room => {
                Body::Hash(hash(File::open(path)?)?)
            }
            _ => Body::Copy(Bytes::new(fs::read(path)?)),
        };
        Ok(Node { stamp, attributes: attributes(path), body, is_own, was_written }.into())
    }

    fn children(&self, folder: &Path, before: Option<&Children>) -> io::Result<Children> {
        // Without a watch, only a write that hides its time goes unseen.
        let watch =
            inotify::add_watch(&self.watcher, folder, inotify::WatchFlags::MODIFY).unwrap_or(-1);
        let may_hide = UNSEEN.iter().any(|it| Path::new(it).parent() == Some(folder));
        let mut children = Children::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let (path, key) = (entry.path(), (watch, entry.file_name()));
            let is_device = folder == Path::new("/dev") && key.1 != "shm";
            if is_device || may_hide && UNSEEN.iter().any(|it| path == Path::new(it)) {
                continue;
            }
            let (before, was_written) =
                (before.and_then(|it| it.get(&key.1)), self.written.contains(&key));
            match entry.metadata().and_then(|it| self.entry(&path, &it, before, was_written)) {
                Ok(node) => drop(children.insert(key.1, node)),
                // It has gone meanwhile, or is the mount of a program that lets nobody else in.
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::NotFound | ErrorKind::PermissionDenied
                    ) => {}
                Err(error) if error.get_ref().is_some() => return Err(error),
                Err(error) => {
                    return Err(io::Error::other(format!(
                        "{:.200}: {error}",
                        path.to_string_lossy()
                    )));
                }
            }
        }
        Ok(children)
    }
}

impl Node {
    /// `real` is where it can be read.
    fn lower(real: &Path, metadata: &Metadata) -> Self {
        let body = match metadata {
            it if it.is_dir() => Body::Folder(OnceLock::new()),
            it if it.is_file() => Body::Lower,
            _ => real.read_link().map_or(Body::Special, Body::Link),
        };
        Self {
            stamp: Stamp::of(metadata),
            attributes: attributes(real),
            body,
            is_own: false,
            was_written: false,
        }
    }

    /// If it is a folder.
    pub(super) fn children(&self, path: &Path) -> Option<&Children> {
        let Body::Folder(children) = &self.body else { return None };
        Some(children.get_or_init(|| {
            let entries = fs::read_dir(in_layer("lower", path)).into_iter().flatten().flatten();
            let entries = entries.filter(|it| {
                !UNSEEN.iter().any(|unseen| path.join(it.file_name()) == Path::new(unseen))
            });
            let lower = |it: fs::DirEntry| {
                Some((it.file_name(), Self::lower(&it.path(), &it.metadata().ok()?).into()))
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
        self.stamp.mode & libc::S_IFMT
    }
}

impl Stamp {
    fn of(it: &Metadata) -> Self {
        Self {
            mode: it.mode(),
            owner: (it.uid(), it.gid()),
            size: it.size(),
            inode: it.ino(),
            links: it.nlink(),
            device: it.rdev(),
            modified: (it.mtime(), it.mtime_nsec()),
            changed: (it.ctime(), it.ctime_nsec()),
        }
    }
}

impl Bytes {
    fn new(bytes: Vec<u8>) -> Self {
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

fn in_layer(layer: &str, path: &Path) -> PathBuf {
    Path::new(LAYERS).join(layer).join(path.strip_prefix("/").unwrap_or(path))
}

pub(super) fn attributes(path: &Path) -> BTreeMap<OsString, Vec<u8>> {
    // The kernel allows no more for all names, or for one value.
    let [mut names, mut value] = [(); 2].map(|()| Box::<[u8]>::new_uninit_slice(64 << 10));
    let names = rustix::fs::llistxattr(path, &mut *names).map_or(&[][..], |it| it.0);
    let names = names.split(|byte| *byte == 0).filter(|it| !it.is_empty()).map(OsStr::from_bytes);
    // The host's own policy labels the two layers differently.
    let names = names.filter(|name| *name != "security.selinux");
    names
        .filter_map(|name| {
            Some((name.into(), rustix::fs::lgetxattr(path, name, &mut *value).ok()?.0.to_vec()))
        })
        .collect()
}

fn hash(mut source: impl Read) -> io::Result<u64> {
    let (mut hasher, mut buffer) = (DefaultHasher::new(), vec![0; 256 << 10]);
    loop {
        match source.read(&mut buffer)? {
            0 => return Ok(hasher.finish()),
            length => hasher.write(&buffer[..length]),
        }
    }
}
