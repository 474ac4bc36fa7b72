//! Links such as `result`, which keep their objects from the collector.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::store::LINKS;
use crate::{Context, Error, Result, Store, StorePath, files};

/// As many links as the kernel follows.
const LINK_LIMIT: usize = 40;

impl Store {
    /// Makes `link` lead to an object, which is kept for as long as it does. Nothing but a link is
    /// replaced.
    pub fn link(&self, link: &Path, path: &StorePath) -> Result<()> {
        Self::check_link(link)?;
        let link = std::path::absolute(link).path_context("create", link)?;
        let folder = link.with_file_name(".").canonicalize().path_context("create", &link)?;
        let link = folder.join(link.file_name().unwrap_or_default());
        let notes = self.root().join(LINKS);
        let note = notes.join(blake3::hash(link.as_os_str().as_bytes()).to_string());
        // A collector that came between the two would drop the note, as that of a missing link.
        let _lock = self.lock_registration()?;
        if files::replace_link(&note, &link)? {
            files::sync(&notes)?;
        }
        if files::replace_link(&link, &self.real_path(path))? {
            // Not every file system can sync a folder, and the link is there all the same.
            let _ = files::sync(&folder);
        }
        Ok(())
    }

    /// Fails if [`Self::link`] would not put a link here.
    pub fn check_link(link: &Path) -> Result<()> {
        let problem = match link.components().collect::<PathBuf>().symlink_metadata() {
            Ok(metadata) if !metadata.is_symlink() => "exists, and is not a link",
            Err(_) if !link.with_file_name(".").is_dir() => "is in a folder that does not exist",
            _ => return Ok(()),
        };
        Err(Error::input(format!("{} {problem}", link.display()))
            .hint("choose another name with -o"))
    }

    /// The object that a logical path, a real path or a link is in or leads to, whether or not it
    /// exists. Links inside the store are not followed.
    pub fn object_at(&self, given: &Path) -> Option<StorePath> {
        let step = |path: &PathBuf| Some(path.parent()?.join(path.read_link().ok()?));
        let chain = std::iter::successors(Some(given.components().collect()), step);
        let in_real_folder = |path: PathBuf| {
            Some(path.with_file_name(".").canonicalize().ok()?.join(path.file_name()?))
        };
        let paths =
            chain.take(LINK_LIMIT).flat_map(|path| [Some(path.clone()), in_real_folder(path)]);
        paths.flatten().chain(given.canonicalize()).find_map(|path| Some(self.split_path(&path)?.0))
    }
}
