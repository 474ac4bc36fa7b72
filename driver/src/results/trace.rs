//! What a branch has left at the end of a case: its logs, the script's files, and its report.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Dir, FileType, Mode, OFlags};
use store_core::{Context, Kind, Result, Scratch, Source, files};

use crate::network::Network;
use crate::report::{Report, adopt_files};
use crate::rig::Rig;

/// The files that `testScript` has saved, by their paths and contents. They are in the result once,
/// and not again under each case.
pub(crate) type Inherited = BTreeSet<(Vec<u8>, [u8; 32])>;

pub(crate) struct Trace {
    pub folder: PathBuf,
    pub report: Report,
    pub inherited: Inherited,
    /// The step after which an earlier run's snapshot was taken up.
    pub resumed: Option<String>,
    /// Has `folder`, if that is a copy.
    pub _owner: Option<Scratch>,
}

impl Trace {
    pub(crate) fn new(folder: &Path, network: &Network<'_>) -> Self {
        let (inherited, resumed, _owner) = Default::default();
        Self { folder: folder.to_owned(), report: network.report(), inherited, resumed, _owner }
    }

    /// Takes in the files of a script that has ended.
    pub(crate) fn with_saved(self, rig: &Rig<'_>, saved: &Path) -> Result<Self> {
        let sift = || {
            let is_own = |file: &&(Vec<u8>, _)| self.inherited.contains(file);
            let all = if self.inherited.is_empty() { Inherited::new() } else { contents(saved)? };
            let mut old = all.iter().filter(is_own).map(|it| saved.join(OsStr::from_bytes(&it.0)));
            old.try_for_each(|file| files::remove(&file))
        };
        adopt_files(saved, &self.folder, rig.plan.has_cases(), sift).map(|()| self)
    }

    /// For a branch that goes on. Also returns all that its script has saved.
    pub(crate) fn copy(self, rig: &Rig<'_>, saved: &Path) -> Result<(Self, Inherited)> {
        let scratch = rig.job.store.scratch()?;
        let (folder, saved_copy) = (scratch.join("logs"), scratch.join("saved"));
        copy_folder(&self.folder, &folder).and_then(|()| copy_folder(saved, &saved_copy))?;
        let all = contents(&saved_copy)?;
        Ok((Self { folder, _owner: Some(scratch), ..self }.with_saved(rig, &saved_copy)?, all))
    }
}

/// Copies the folders and the plain files in `from`. No link is followed, even if a script that
/// still runs puts one in the way.
pub(crate) fn copy_folder(from: &Path, to: &Path) -> Result<()> {
    let top = File::open(from).path_context("read", from)?;
    copy_into(&top.into(), to).path_context("copy", from)
}

fn copy_into(from: &OwnedFd, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in Dir::read_from(from)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        // What cannot be opened is a link, a socket, or closed to its own script.
        let source = rustix::fs::openat(from, name, flags, Mode::empty());
        let Some(source) = source.ok().filter(|_| name != "." && name != "..") else { continue };
        match FileType::from_raw_mode(rustix::fs::fstat(&source)?.st_mode) {
            FileType::Directory => copy_into(&source, &to.join(name))?,
            FileType::RegularFile => {
                io::copy(&mut File::from(source), &mut File::create(to.join(name))?)?;
            }
            _ => {}
        }
    }
    Ok(())
}

fn contents(folder: &Path) -> Result<Inherited> {
    let tree = Source::read(folder, None)?.tree;
    let files = (0..tree.count()).filter_map(|at| match tree.entry(at).kind {
        Kind::File { digest, .. } => Some((tree.path(at).as_os_str().as_bytes().into(), digest.0)),
        _ => None,
    });
    Ok(files.collect())
}
