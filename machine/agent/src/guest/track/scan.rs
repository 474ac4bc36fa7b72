//! Scans the machine's files into a [tree](super::tree), reusing the unchanged parts of the
//! previous scan.
//!
//! The root file system is an overlay, so everything that was written is in its upper layer. A scan
//! therefore enters only the directories that exist in the upper layer or lead to a mount point.
//! The contents of other directories are read from the lower layer when they are needed.
//!
//! `store converge` compares two scans to see which files a configuration script has changed.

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
use super::tree::{
    Contents, CopiedBytes, DirectoryEntries, FileNode, Metadata, hash, in_layer, is_untracked,
    read_xattrs,
};
use crate::{OperationContext, Result};

/// The limit on the memory that copies of file contents use. A quarter of the machine's RAM is a
/// second limit.
const MAX_COPIED_BYTES: u64 = 2 << 30;

/// The state that is kept from one scan to the next.
pub(super) struct Scanner {
    /// Watches every scanned directory, to notice writes that leave a file's metadata unchanged.
    inotify_fd: OwnedFd,
    /// The names of the files that were written since the previous scan, by the inotify watch of
    /// their directory. A directory has an entry if it had any event.
    written: HashMap<i32, HashSet<OsString>>,
    mount_points: Vec<PathBuf>,
    /// The mount points at the time of the previous scan.
    former_mount_points: Vec<PathBuf>,
    is_first_scan: bool,
    /// How many bytes the copies of file contents may use. The copies serve to show differences and
    /// to roll files back. Further files are only hashed.
    copy_budget: u64,
}

impl Scanner {
    pub(super) fn new() -> Result<Self> {
        let flags = inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK;
        let inotify_fd = inotify::init(flags).context("watch the files")?;
        Ok(Self {
            inotify_fd,
            written: HashMap::new(),
            mount_points: Vec::new(),
            former_mount_points: Vec::new(),
            is_first_scan: true,
            copy_budget: MAX_COPIED_BYTES.min(rustix::system::sysinfo().totalram / 4),
        })
    }

    /// Scans all files. `before` is the result of the previous scan, and `facts` supplies the
    /// current mount points.
    pub(super) fn scan(
        &mut self,
        before: Option<&Arc<FileNode>>,
        facts: &Facts,
    ) -> Result<Arc<FileNode>> {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut events = inotify::Reader::new(&self.inotify_fd, &mut buffer);
        self.written.clear();
        while let Ok(event) = events.next() {
            let name = event.file_name().filter(|_| event.events().contains(ReadFlags::MODIFY));
            let name = name.map(|name| OsStr::from_bytes(name.to_bytes()).to_owned());
            self.written.entry(event.wd()).or_default().extend(name);
        }
        self.is_first_scan = before.is_none();
        let mount_points = facts.mount_points.iter().filter(|path| path.parent().is_some());
        self.former_mount_points =
            std::mem::replace(&mut self.mount_points, mount_points.cloned().collect());
        let root_path = Path::new("/");
        let scan = |metadata| self.scan_entry(root_path, metadata, before, false);
        let coarse_time = || rustix::time::clock_gettime(ClockId::RealtimeCoarse);
        let start_time = coarse_time();
        let tree = Metadata::of(CWD, root_path).and_then(scan).context("scan the files")?;
        // The kernel takes file times from the coarse clock. A second change before that clock
        // advances would leave the times equal, and the next scan would miss it. So this waits for
        // the clock to advance, and has to poll because no event announces that.
        while coarse_time() == start_time
            && !before.is_some_and(|before| Arc::ptr_eq(before, &tree))
        {
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(tree)
    }

    /// Scans one path, given its current metadata. Returns the node `before` itself if nothing has
    /// changed.
    fn scan_entry(
        &self,
        path: &Path,
        metadata: Metadata,
        before: Option<&Arc<FileNode>>,
        was_written: bool,
    ) -> io::Result<Arc<FileNode>> {
        let unchanged = before.filter(|node| node.metadata == metadata && !was_written);
        let is_near = |mount_points: &[PathBuf]| {
            mount_points.iter().any(|mount| is_within(mount, path) || is_within(path, mount))
        };
        let is_near_mount = is_near(&self.mount_points);
        let may_differ_from_lower_layer =
            is_near_mount || in_layer("upper", path).symlink_metadata().is_ok();
        let contents = match (unchanged, metadata.kind()) {
            (Some(unchanged), _) if !may_differ_from_lower_layer => return Ok(unchanged.clone()),
            _ if self.is_first_scan && !may_differ_from_lower_layer => {
                return Ok(FileNode::lower(path, metadata).into());
            }
            (_, libc::S_IFDIR) => {
                // File systems other than the overlay may create entries without an inotify event.
                let trust_inotify = unchanged.is_some_and(|node| node.may_differ_from_lower_layer)
                    && !is_near_mount
                    && !is_near(&self.former_mount_points);
                let empty = DirectoryEntries::new();
                let old = before.and_then(|node| node.children(path));
                match (unchanged, self.children(path, old.unwrap_or(&empty), trust_inotify)?) {
                    (Some(unchanged), Cow::Borrowed(_)) => return Ok(unchanged.clone()),
                    (_, new) => Contents::Directory(new.into_owned().into()),
                }
            }
            (_, libc::S_IFLNK) => Contents::Link(path.read_link()?),
            (_, kind) if kind != libc::S_IFREG => Contents::Special,
            // Hashing a huge file would take too long, so its modification time stands in for the
            // hash.
            _ if metadata.size > MAX_COPIED_BYTES => {
                Contents::Hash(metadata.modified.0 as u64 ^ (metadata.modified.1 as u64) << 32)
            }
            _ if CopiedBytes::total() + metadata.size > self.copy_budget => {
                Contents::Hash(hash(File::open(path)?)?)
            }
            _ => Contents::Copy(CopiedBytes::new(fs::read(path)?)),
        };
        Ok(FileNode {
            metadata,
            attributes: read_xattrs(path),
            contents,
            may_differ_from_lower_layer,
            was_written,
        }
        .into())
    }

    /// Scans the entries of a directory, and returns `before` borrowed if none has changed. With
    /// `trust_inotify`, the directory is not listed again unless it had an inotify event.
    fn children<'a>(
        &self,
        directory: &Path,
        before: &'a DirectoryEntries,
        trust_inotify: bool,
    ) -> io::Result<Cow<'a, DirectoryEntries>> {
        // If the watch cannot be added, the scan misses only writes that preserve a file's times.
        let events = WatchFlags::MODIFY | WatchFlags::CREATE | WatchFlags::MOVED_TO;
        let watch = inotify::add_watch(&self.inotify_fd, directory, events).ok();
        let written = watch.and_then(|watch| self.written.get(&watch));
        let has_no_events = trust_inotify && watch.is_some() && written.is_none();
        let added = if has_no_events { Vec::new() } else { new_names(directory, before)? };
        let directory_fd =
            rustix::fs::open(directory, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;

        let mut children = Cow::Borrowed(before);
        let known = before.iter().map(|(name, node)| (name, Some(node)));
        for (name, old) in known.chain(added.iter().map(|name| (name, None))) {
            let metadata = Metadata::of(&directory_fd, name);
            let was_written = written.is_some_and(|names| names.contains(name));
            let is_same = |metadata: &Metadata| {
                old.is_some_and(|old| old.metadata == *metadata) && !was_written
            };
            if metadata
                .as_ref()
                .is_ok_and(|metadata| metadata.kind() != libc::S_IFDIR && is_same(metadata))
            {
                continue;
            }
            let path = directory.join(name);
            match metadata.and_then(|metadata| self.scan_entry(&path, metadata, old, was_written)) {
                Ok(node) if old.is_some_and(|old| Arc::ptr_eq(old, &node)) => {}
                Ok(node) => {
                    children.to_mut().insert(name.clone(), node);
                }
                // The entry was removed, or is a FUSE mount that only its owner may enter.
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::NotFound | ErrorKind::PermissionDenied
                    ) =>
                {
                    if old.is_some() {
                        children.to_mut().remove(name);
                    }
                }
                // An error from a deeper entry already names its path.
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

/// Lists the entries of a directory that are not in `known`, except those that all scans ignore.
fn new_names(directory: &Path, known: &DirectoryEntries) -> io::Result<Vec<OsString>> {
    let names = fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| !known.contains_key(name) && !is_untracked(directory, name));
    Ok(names)
}

/// Does what [`Path::starts_with`] does, but faster, because it does not split the paths. Both
/// paths must be normalised.
fn is_within(path: &Path, directory: &Path) -> bool {
    let directory = directory.as_os_str().as_bytes();
    let rest = path.as_os_str().as_bytes().strip_prefix(directory);
    rest.is_some_and(|rest| directory == b"/" || rest.first().is_none_or(|byte| *byte == b'/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_within_a_directory_only_at_a_component_boundary() {
        for (path, directory) in
            [("/a/b", "/a"), ("/a", "/a"), ("/a", "/"), ("/ab", "/a"), ("/a", "/a/b")]
        {
            let [path, directory] = [path, directory].map(Path::new);
            assert_eq!(is_within(path, directory), path.starts_with(directory));
        }
    }
}
