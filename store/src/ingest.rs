//! Adds the user's files, and texts made by evaluation, to the store.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rayon::prelude::*;

use crate::derivation::sha256;
use crate::register::Staged;
use crate::source::changed;
use crate::{
    CAHash, Context, Derivation, Digest, Error, HashAlgorithm, Kind, ObjectInfo, Result, Source,
    Store, StorePath, Tree, build_ca_path, build_text_path, files, hash_file,
};

/// A file that is named by its text and references, as `.drv` files are.
pub struct Text {
    path: StorePath,
    contents: Vec<u8>,
    references: BTreeSet<StorePath>,
}

impl Text {
    pub fn new(name: &str, contents: Vec<u8>, references: BTreeSet<StorePath>) -> Result<Self> {
        let path = build_text_path(name, &contents, &references).map_err(Error::input)?;
        Ok(Self { path, contents, references })
    }

    /// The `.drv` file of a derivation whose path and text have been worked out already.
    pub fn of_derivation(path: StorePath, derivation: &Derivation, aterm: Vec<u8>) -> Self {
        Self { path, contents: aterm, references: derivation.references().cloned().collect() }
    }

    pub fn path(&self) -> &StorePath {
        &self.path
    }

    pub fn contents(&self) -> &[u8] {
        &self.contents
    }

    pub fn references(&self) -> &BTreeSet<StorePath> {
        &self.references
    }
}

impl Store {
    /// Copies a source in under its NAR hash. Only contents that the store lacks are read again.
    pub fn add_source(&self, name: &str, source: Source) -> Result<StorePath> {
        let path = source.store_path(name)?;
        if !self.contains(&path)? {
            let scratch = self.scratch()?;
            let location = scratch.join("object");
            self.copy_tree(&source, &location)?;
            let address = CAHash::Nar(source.nar_hash.clone());
            let info = ObjectInfo::new(path.clone(), &source, Some(&address));
            self.register(&[Staged { info, contents: Source { location, ..source } }])?;
        }
        Ok(path)
    }

    /// Like [`Self::add_source`] for a source in a scratch folder, which it may take away.
    pub fn move_source(&self, name: &str, contents: Source) -> Result<StorePath> {
        let path = contents.store_path(name)?;
        if !self.contains(&path)? {
            let address = CAHash::Nar(contents.nar_hash.clone());
            let info = ObjectInfo::new(path.clone(), &contents, Some(&address));
            self.register(&[Staged { info, contents }])?;
        }
        Ok(path)
    }

    /// Copies a file in under the hash of its bytes.
    pub fn add_file(&self, name: &str, file: &Path) -> Result<StorePath> {
        let address = CAHash::Flat(hash_file(file, HashAlgorithm::Sha256)?);
        let path = build_ca_path(name, &address, [], false).map_err(Error::input)?;
        if !self.contains(&path)? {
            let scratch = self.scratch()?;
            let location = scratch.join("object");
            fs::copy(file, &location).at("copy", file)?;
            files::set_mode(&location, 0o444)?;
            if hash_file(&location, HashAlgorithm::Sha256)? != address.hash() {
                return Err(changed(file));
            }
            let contents = Source::read(&location, None)?;
            let info = ObjectInfo::new(path.clone(), &contents, Some(&address));
            self.register(&[Staged { info, contents }])?;
        }
        Ok(path)
    }

    /// Adds texts in one batch. Each comes after those that it refers to.
    pub fn add_texts<'a>(&self, texts: impl IntoIterator<Item = &'a Text>) -> Result<()> {
        let mut seen = BTreeSet::new();
        let mut missing = Vec::new();
        for text in texts {
            if seen.insert(&text.path) && !self.contains(&text.path)? {
                missing.push(text);
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        let scratch = self.scratch()?;
        let staged = missing.into_par_iter().map(|text| {
            let location = scratch.join(text.path.to_basename());
            fs::write(&location, &text.contents).at("write", &location)?;
            let contents = Source::read(&location, None)?;
            let address = CAHash::Text(sha256(&text.contents));
            let info = ObjectInfo::new(text.path.clone(), &contents, Some(&address));
            Ok(Staged {
                info: ObjectInfo { references: text.references.clone(), ..info },
                contents,
            })
        });
        self.register(&staged.collect::<Result<Vec<_>>>()?)
    }

    fn copy_tree(&self, source: &Source, target: &Path) -> Result<()> {
        let tree = &source.tree;
        tree.create(target, |position, path, digest, executable| {
            if fs::hard_link(self.blob_path(digest, executable), path).is_ok() {
                return Ok(());
            }
            copy_verified(&tree.path_under(&source.location, position), path, digest)
        })
    }
}

impl Tree {
    /// Lays the tree out at `top`. `file` creates each file, on any core, given its position, path,
    /// digest and whether it is executable.
    pub fn create(
        &self,
        top: &Path,
        file: impl Fn(u32, &Path, &Digest, bool) -> Result<()> + Sync,
    ) -> Result<()> {
        for position in (0..self.count()).filter(|&at| self.entry(at).kind.is_directory()) {
            let path = self.path_under(top, position);
            fs::create_dir(&path).at("create", &path)?;
        }
        (0..self.count()).into_par_iter().try_for_each(|position| {
            let path = self.path_under(top, position);
            match &self.entry(position).kind {
                Kind::Directory(_) => Ok(()),
                Kind::File { digest, executable, .. } => file(position, &path, digest, *executable),
                Kind::Symlink(target) => {
                    std::os::unix::fs::symlink(OsStr::from_bytes(target), &path).at("create", &path)
                }
            }
        })
    }
}

fn copy_verified(from: &Path, to: &Path, digest: &Digest) -> Result<()> {
    let mut copy = File::create_new(to).at("create", to)?;
    let mut hasher = blake3::Hasher::new();
    files::read_chunks(from, |chunk| {
        hasher.update(chunk);
        copy.write_all(chunk).at("write", to)
    })?;
    if Digest::from(hasher.finalize()) == *digest { Ok(()) } else { Err(changed(from)) }
}
