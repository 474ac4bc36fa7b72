//! Takes the [tree](super::tree) of the files as they are now.
//!
//! Whatever is written to an overlay lands in its upper layer. So a scan enters only the folders that
//! are there or lead to a mount, and what lies in the others is read from the lower layer if it is needed.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::inotify;
use rustix::time::ClockId;

use super::facts::Facts;
use super::tree::{Body, Bytes, Children, Node, Stamp, UNSEEN, attributes, hash, in_layer};
use crate::{Context, Result};

/// Copies of files take no more than this, nor than a quarter of the memory.
const COPIES_LIMIT: u64 = 2 << 30;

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
            _ if Bytes::total() + stamp.size > self.room => Body::Hash(hash(File::open(path)?)?),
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
