//! Takes the [tree](super::tree) of the files as they are now.
//!
//! Whatever is written to an overlay lands in its upper layer. So a scan enters only the folders that
//! are there or lead to a mount, and what lies in the others is read from the lower layer if it is needed.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::inotify::{self, ReadFlags, WatchFlags};
use rustix::fs::{CWD, Mode, OFlags};
use rustix::time::ClockId;

use super::facts::Facts;
use super::tree::{Body, Bytes, Children, Node, Stamp, attributes, hash, in_layer, is_unseen};
use crate::{Context, Result};

/// Copies of files take no more than this, nor than a quarter of the memory.
const COPIES_LIMIT: u64 = 2 << 30;

pub(super) struct Scanner {
    watcher: OwnedFd,
    /// By the watch on each folder in which something has happened, the names that were written to.
    written: HashMap<i32, HashSet<OsString>>,
    mount_points: Vec<PathBuf>,
    /// Those of the scan before.
    former_mount_points: Vec<PathBuf>,
    is_first: bool,
    room: u64,
}

impl Scanner {
    pub(super) fn new() -> Result<Self> {
        let flags = inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK;
        let watcher = inotify::init(flags).to("watch the files")?;
        let (written, mount_points, former_mount_points) = Default::default();
        let room = COPIES_LIMIT.min(rustix::system::sysinfo().totalram / 4);
        Ok(Self { watcher, written, mount_points, former_mount_points, is_first: true, room })
    }

    pub(super) fn scan(&mut self, before: Option<&Arc<Node>>, facts: &Facts) -> Result<Arc<Node>> {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut events = inotify::Reader::new(&self.watcher, &mut buffer);
        self.written.clear();
        while let Ok(event) = events.next() {
            let name = event.file_name().filter(|_| event.events().contains(ReadFlags::MODIFY));
            let name = name.map(|it| OsStr::from_bytes(it.to_bytes()).to_owned());
            self.written.entry(event.wd()).or_default().extend(name);
        }
        self.is_first = before.is_none();
        let mount_points = facts.mount_points.iter().filter(|it| it.parent().is_some());
        self.former_mount_points =
            std::mem::replace(&mut self.mount_points, mount_points.cloned().collect());
        let top = Path::new("/");
        let scan = |stamp| self.entry(top, stamp, before, false);
        let tick = || rustix::time::clock_gettime(ClockId::RealtimeCoarse);
        let (began, now) = (tick(), Stamp::of(CWD, top).and_then(scan).to("look at the files")?);
        // Files get their times from that clock, so a further change within its tick would not show.
        while tick() == began && !before.is_some_and(|before| Arc::ptr_eq(before, &now)) {
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(now)
    }

    fn entry(
        &self,
        path: &Path,
        stamp: Stamp,
        before: Option<&Arc<Node>>,
        was_written: bool,
    ) -> io::Result<Arc<Node>> {
        let same = before.filter(|it| it.stamp == stamp && !was_written);
        let is_near =
            |all: &[PathBuf]| all.iter().any(|it| is_within(it, path) || is_within(path, it));
        let is_by_mount = is_near(&self.mount_points);
        let is_own = is_by_mount || in_layer("upper", path).symlink_metadata().is_ok();
        let body = match (same, stamp.kind()) {
            (Some(same), _) if !is_own => return Ok(same.clone()),
            _ if self.is_first && !is_own => return Ok(Node::lower(path, stamp).into()),
            (_, libc::S_IFDIR) => {
                // Other file systems need not tell of new names.
                let may_trust = same.is_some_and(|it| it.is_own)
                    && !is_by_mount
                    && !is_near(&self.former_mount_points);
                let (none, old) = (Children::new(), before.and_then(|it| it.children(path)));
                match (same, self.children(path, old.unwrap_or(&none), may_trust)?) {
                    (Some(same), Cow::Borrowed(_)) => return Ok(same.clone()),
                    (_, new) => Body::Folder(new.into_owned().into()),
                }
            }
            (_, libc::S_IFLNK) => Body::Link(path.read_link()?),
            (_, kind) if kind != libc::S_IFREG => Body::Special,
            _ if stamp.size > COPIES_LIMIT => {
                Body::Hash(stamp.modified.0 as u64 ^ (stamp.modified.1 as u64) << 32)
            }
            _ if Bytes::total() + stamp.size > self.room => Body::Hash(hash(File::open(path)?)?),
            _ => Body::Copy(Bytes::new(fs::read(path)?)),
        };
        Ok(Node { stamp, attributes: attributes(path), body, is_own, was_written }.into())
    }

    /// It gives `before` back if nothing has changed. With `may_trust`, a folder in which its watch has
    /// seen nothing happen is not listed again.
    fn children<'a>(
        &self,
        folder: &Path,
        before: &'a Children,
        may_trust: bool,
    ) -> io::Result<Cow<'a, Children>> {
        // Without a watch, only a write that hides its time goes unseen.
        let events = WatchFlags::MODIFY | WatchFlags::CREATE | WatchFlags::MOVED_TO;
        let watch = inotify::add_watch(&self.watcher, folder, events).ok();
        let written = watch.and_then(|it| self.written.get(&it));
        let has_no_news = may_trust && watch.is_some() && written.is_none();
        let added = if has_no_news { Vec::new() } else { new_names(folder, before)? };
        let open = rustix::fs::open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;

        let mut children = Cow::Borrowed(before);
        let known = before.iter().map(|(name, node)| (name, Some(node)));
        for (name, old) in known.chain(added.iter().map(|name| (name, None))) {
            let (stamp, was_written) =
                (Stamp::of(&open, name), written.is_some_and(|it| it.contains(name)));
            let is_same = |it: &Stamp| old.is_some_and(|old| old.stamp == *it) && !was_written;
            if stamp.as_ref().is_ok_and(|it| it.kind() != libc::S_IFDIR && is_same(it)) {
                continue;
            }
            let path = folder.join(name);
            match stamp.and_then(|it| self.entry(&path, it, old, was_written)) {
                Ok(node) if old.is_some_and(|old| Arc::ptr_eq(old, &node)) => {}
                Ok(node) => drop(children.to_mut().insert(name.clone(), node)),
                // It has gone, or is the mount of a program that lets nobody else in.
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::NotFound | ErrorKind::PermissionDenied
                    ) =>
                {
                    drop(old.map(|_| children.to_mut().remove(name)))
                }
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

fn new_names(folder: &Path, known: &Children) -> io::Result<Vec<OsString>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| !known.contains_key(name) && !is_unseen(folder, name));
    Ok(names)
}

/// As [`Path::starts_with`], which is slow to take paths apart, for ones that are written plainly.
fn is_within(path: &Path, folder: &Path) -> bool {
    let folder = folder.as_os_str().as_bytes();
    let rest = path.as_os_str().as_bytes().strip_prefix(folder);
    rest.is_some_and(|rest| folder == b"/" || rest.first().is_none_or(|it| *it == b'/'))
}
