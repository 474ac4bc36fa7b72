//! Each content once: the files of objects are hard links to blobs.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use crate::store::BLOBS;
use crate::{Context, Digest, Kind, Result, Source, Store, Tree, files};

/// A content that is not empty.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Blob {
    pub digest: Digest,
    pub executable: bool,
    pub size: u64,
}

/// A file of a staged object that can stand for a blob.
pub(crate) struct Original {
    blob: Blob,
    position: u32,
    /// The store has a blob of this name that somebody has changed.
    replaces: bool,
}

impl Blob {
    pub(crate) fn of(kind: &Kind) -> Option<Self> {
        match *kind {
            Kind::File { size: size @ 1.., executable, digest } => {
                Some(Self { digest, executable, size })
            }
            _ => None,
        }
    }

    /// Each content of a tree, with the positions of the files that have it.
    pub(crate) fn all_of(tree: &Tree) -> HashMap<Self, Vec<u32>> {
        let mut all: HashMap<_, Vec<_>> = HashMap::new();
        for (position, entry) in (0..).zip(tree.entries()) {
            Self::of(&entry.kind)
                .into_iter()
                .for_each(|b| all.entry(b).or_default().push(position));
        }
        all
    }

    /// Whether a file is as the store left it, as far as that shows without reading it.
    fn looks_like(&self, file: &Metadata) -> bool {
        (file.len(), file.mode()) == (self.size, libc::S_IFREG | mode(self.executable))
            && (file.mtime(), file.mtime_nsec()) == (1, 0)
    }

    /// Whether the file at `path` has these bytes.
    pub(crate) fn is_in(&self, path: &Path) -> bool {
        path.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() == self.size)
            && files::digest(path).is_ok_and(|digest| digest == self.digest)
    }
}

impl Store {
    /// The file that holds these contents. Every file of an object has one, unless it is empty.
    pub fn blob_path(&self, digest: &Digest, executable: bool) -> PathBuf {
        self.root().join(BLOBS).join(file_name(digest, executable))
    }

    pub(crate) fn path_of(&self, blob: &Blob) -> PathBuf {
        self.blob_path(&blob.digest, blob.executable)
    }

    /// Makes `path` a link to the blob, if the store has that and it can take another. Its bytes are
    /// read, so that one which has decayed does not take the place of a good copy.
    pub(crate) fn link_blob(&self, blob: &Blob, path: &Path) -> bool {
        let file = self.path_of(blob);
        file.symlink_metadata().is_ok_and(|it| blob.looks_like(&it))
            && blob.is_in(&file)
            && fs::hard_link(file, path).is_ok()
    }

    /// Lays a tree out at `top`, from the store's blobs, or else from the files that `find` names.
    pub(crate) fn lay_out(
        &self,
        tree: &Tree,
        top: &Path,
        find: impl Fn(&Blob) -> PathBuf + Sync,
    ) -> Result<()> {
        tree.create(top, |position, path, _, _| {
            match Blob::of(&tree.entry(position).kind) {
                Some(blob) if self.link_blob(&blob, path) => Ok(()),
                Some(blob) => fs::hard_link(find(&blob), path)
                    .or_else(|_| fs::copy(find(&blob), path).map(drop)),
                None => fs::write(path, ""),
            }
            .path_context("create", path)
        })
    }

    /// Makes a staged tree read-only and timeless, with each content in it once, shared with the
    /// store where that has it. Only its top stays writable, since moving a folder needs that.
    pub(crate) fn seal(&self, contents: &Source) -> Result<Vec<Original>> {
        let Source { location, tree, .. } = contents;
        let share = |(blob, positions): (Blob, Vec<u32>)| self.share(contents, blob, &positions);
        let blobs = Vec::from_iter(Blob::all_of(tree));
        let originals = blobs.into_par_iter().with_min_len(64).map(share).collect::<Result<_>>()?;
        (0..tree.count()).into_par_iter().with_min_len(256).try_for_each(|position| {
            let mode = match tree.entry(position).kind {
                Kind::File { size: 1.., .. } => return Ok(()),
                Kind::File { executable, .. } => Some(mode(executable)),
                Kind::Directory(_) => Some(if position == Tree::TOP { 0o755 } else { 0o555 }),
                Kind::Symlink(_) => None,
            };
            let path = tree.locate(location, position)?;
            mode.map_or(Ok(()), |mode| files::set_mode(&path, mode))?;
            files::set_store_time(&path)
        })?;
        Ok(originals)
    }

    /// Makes a sealed file the blob of its contents, unless there is one. It is tried even for a
    /// blob that existed a moment ago, since a collector may have run.
    pub(crate) fn add_blob(&self, contents: &Source, original: &Original) -> Result<()> {
        let file = contents.tree.locate(&contents.location, original.position)?;
        let blob = self.path_of(&original.blob);
        let linked = match original.replaces {
            true => self.replace_by_link(&blob, &file),
            false => fs::hard_link(&*file, &blob),
        };
        match linked {
            // If another process was quicker, the object keeps its own copy.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            Err(error) if error.kind() == ErrorKind::TooManyLinks => self.copy_blob(&file, &blob),
            result => result.path_context("create", &blob),
        }
    }

    pub(crate) fn copy_blob(&self, file: &Path, blob: &Path) -> Result<()> {
        let copy = self.area().new_name();
        fs::copy(file, &copy).path_context("copy", file)?;
        files::set_store_time(&copy)?;
        files::sync(&copy)?;
        fs::rename(&copy, blob).path_context("create", blob)
    }

    /// Makes the files at `positions` links to as few inodes as the file system allows.
    fn share(&self, contents: &Source, blob: Blob, positions: &[u32]) -> Result<Original> {
        let stored = self.path_of(&blob);
        let found = stored.symlink_metadata().ok();
        let first = contents.tree.locate(&contents.location, positions[0])?;
        let is_sound = |it: &Metadata| {
            blob.looks_like(it) && (files::inode(&first) == Some(it.ino()) || blob.is_in(&stored))
        };
        let replaces = found.as_ref().is_some_and(|found| !is_sound(found));
        let mut model =
            found.filter(|_| !replaces).map(|it| (files::Short::from(stored), Some(it.ino())));
        for &position in positions {
            let path = contents.tree.locate(&contents.location, position)?;
            // Most contents are new and occur once, and then nothing is compared.
            let inode =
                if model.is_none() && positions.len() == 1 { None } else { files::inode(&path) };
            match &model {
                Some((_, shared)) if inode.is_some() && *shared == inode => continue,
                Some((model, _)) => match self.replace_by_link(&path, model) {
                    Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::TooManyLinks) => {
                    }
                    linked => {
                        linked.path_context("link", &path)?;
                        continue;
                    }
                },
                None => {}
            }
            files::set_mode(&path, mode(blob.executable))?;
            files::set_store_time(&path)?;
            model = Some((path, inode));
        }
        Ok(Original { blob, position: positions[positions.len() - 1], replaces })
    }

    fn replace_by_link(&self, path: &Path, original: &Path) -> std::io::Result<()> {
        let link = self.area().new_name();
        fs::hard_link(original, &link).and_then(|()| fs::rename(&link, path))
    }
}

/// The name of a blob in its folder.
pub(crate) fn file_name(digest: &Digest, executable: bool) -> String {
    format!("{digest}{}", if executable { "x" } else { "" })
}

pub(crate) fn mode(executable: bool) -> u32 {
    if executable { 0o555 } else { 0o444 }
}
