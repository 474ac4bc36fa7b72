//! The tests' implementation of `EvalHost`, through which the evaluator reaches files and the
//! store. It reads real files, keeps its store in memory, and writes nothing.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fs, io};

use store_core::{
    CAHash, Derivation, FileType, HashAlgorithm, HashedFiles, StorePath, build_ca_path,
    build_text_path, hash_bytes, hash_file,
};
use store_eval::{
    EvalHost, GitRequest, GitTree, HostResult, PathFilter, SourceRequest, UrlRequest,
};

/// A host whose store is a map in memory.
#[derive(Default)]
pub(crate) struct MemoryHost {
    objects: RefCell<HashMap<StorePath, StoredObject>>,
    /// The traces, warnings and fetch requests so far, in order.
    pub(crate) log: RefCell<Vec<String>>,
}

/// An object in the in-memory store.
enum StoredObject {
    /// A file's contents and its references.
    Text(Vec<u8>, BTreeSet<StorePath>),
    /// The text of a `.drv` file.
    Derivation(Vec<u8>),
    /// A source that was added. It is not copied, so reading it gives the unfiltered original.
    Source(PathBuf),
}

impl MemoryHost {
    /// Returns the contents of a store object that is kept in memory.
    pub(crate) fn text(&self, path: &Path) -> Option<Vec<u8>> {
        match self.objects.borrow().get(&path.to_str()?.parse().ok()?)? {
            StoredObject::Text(text, _) | StoredObject::Derivation(text) => Some(text.clone()),
            StoredObject::Source(_) => None,
        }
    }

    /// Maps a path inside an added source to the original file. Any other path is returned
    /// unchanged.
    fn on_disk(&self, path: &Path) -> PathBuf {
        // The first four components are `/`, `nix`, `store` and the object's name.
        let object: PathBuf = path.components().take(4).collect();
        let objects = self.objects.borrow();
        match object.to_str().and_then(|object| objects.get(&object.parse().ok()?)) {
            Some(StoredObject::Source(source_path)) => {
                source_path.components().chain(path.components().skip(4)).collect()
            }
            _ => path.to_owned(),
        }
    }
}

impl EvalHost for MemoryHost {
    fn file_type(&self, path: &Path) -> HostResult<Option<FileType>> {
        if self.text(path).is_some() {
            return Ok(Some(FileType::Regular));
        }
        Ok(self.on_disk(path).symlink_metadata().ok().map(|found| found.file_type().into()))
    }

    fn read_file(&self, path: &Path) -> HostResult<Vec<u8>> {
        Ok(self.text(path).map_or_else(|| fs::read(self.on_disk(path)), Ok)?)
    }

    fn read_dir(&self, path: &Path) -> HostResult<Vec<(OsString, FileType)>> {
        let describe = |entry: fs::DirEntry| Ok((entry.file_name(), entry.file_type()?.into()));
        fs::read_dir(self.on_disk(path))?.map(|entry| describe(entry?)).collect()
    }

    fn read_link(&self, path: &Path) -> HostResult<PathBuf> {
        Ok(fs::read_link(self.on_disk(path))?)
    }

    fn add_path(
        &self,
        source: &SourceRequest,
        mut filter: Option<PathFilter>,
    ) -> HostResult<StorePath> {
        let location = self.on_disk(source.path);
        let mut keep = |path: &Path, kind| match &mut filter {
            Some(filter) => filter(path, kind).map_err(store_core::Error::input),
            None => Ok(true),
        };
        let content = if source.recursive {
            CAHash::Nar(HashedFiles::read(&location, Some(&mut keep))?.nar_hash)
        } else {
            CAHash::Flat(hash_file(&location, HashAlgorithm::Sha256)?)
        };
        let path = build_ca_path(source.name, &content, [], false)?;
        self.objects.borrow_mut().insert(path.clone(), StoredObject::Source(location));
        Ok(path)
    }

    fn add_text(
        &self,
        name: &str,
        text: &[u8],
        references: &BTreeSet<StorePath>,
    ) -> HostResult<StorePath> {
        let path = build_text_path(name, text, references)?;
        self.objects
            .borrow_mut()
            .insert(path.clone(), StoredObject::Text(text.to_vec(), references.clone()));
        Ok(path)
    }

    fn add_derivation(&self, path: &StorePath, _: Derivation, aterm: Vec<u8>) -> HostResult<()> {
        self.objects.borrow_mut().insert(path.clone(), StoredObject::Derivation(aterm));
        Ok(())
    }

    fn read_derivation(&self, path: &StorePath) -> HostResult<Derivation> {
        Ok(Derivation::from_aterm(path, &self.read_file(path.to_absolute_path().as_ref())?)?)
    }

    fn references(&self, path: &StorePath) -> HostResult<Vec<StorePath>> {
        self.ensure_valid(path)?;
        Ok(match &self.objects.borrow()[path] {
            StoredObject::Text(_, references) => references.iter().cloned().collect(),
            StoredObject::Derivation(_) => {
                self.read_derivation(path)?.references().cloned().collect()
            }
            StoredObject::Source(_) => Vec::new(),
        })
    }

    fn ensure_valid(&self, path: &StorePath) -> HostResult<()> {
        if !self.objects.borrow().contains_key(path) {
            let message = format!("{path} is not in the store");
            return Err(io::Error::new(io::ErrorKind::NotFound, message).into());
        }
        Ok(())
    }

    /// Pretends to build. Each output gets the derivation's variable `text`, and the build fails if
    /// there is no such variable.
    fn realise(&self, outputs: &[(StorePath, String)]) -> HostResult<Vec<StorePath>> {
        let build = |(path, output): &(StorePath, String)| {
            let derivation = self.read_derivation(path)?;
            let text = derivation.variable("text").ok_or(io::Error::other("the build failed"))?;
            let by_content = build_text_path(&derivation.name, text, [])?;
            let built = derivation.output_path(output)?.unwrap_or(by_content);
            self.objects
                .borrow_mut()
                .insert(built.clone(), StoredObject::Text(text.to_vec(), BTreeSet::new()));
            Ok(built)
        };
        outputs.iter().map(build).collect()
    }

    /// Supports only `file://` URLs. The file or directory is added as it is, without unpacking.
    fn fetch_url(&self, request: &UrlRequest) -> HostResult<StorePath> {
        let &UrlRequest { url, name, unpack, expected } = request;
        let hash = expected.map(|hash| hash.to_sri_string());
        self.log
            .borrow_mut()
            .push(format!("fetch {url} as {name}, unpack {unpack}, hash {hash:?}"));
        let path = url.strip_prefix("file://").ok_or("there is no network")?.as_ref();
        self.add_path(&SourceRequest { path, name, recursive: unpack, expected }, None)
    }

    /// Every repository is empty, and is dirty unless a commit is asked for.
    fn fetch_git(&self, request: &GitRequest) -> HostResult<GitTree> {
        self.log.borrow_mut().push(format!("{request:?}"));
        Ok(GitTree {
            path: self.add_text(&request.name, b"", &BTreeSet::new())?,
            nar_hash: hash_bytes(HashAlgorithm::Sha256, b""),
            rev: Some(request.rev.clone().unwrap_or_else(|| "ab".repeat(20))),
            dirty: request.rev.is_none(),
            rev_count: 3,
            last_modified: 1_709_210_096,
        })
    }

    fn trace(&self, text: &[u8]) {
        self.log.borrow_mut().push(format!("trace: {}", String::from_utf8_lossy(text)));
    }

    fn warn(&self, text: &[u8]) {
        self.log.borrow_mut().push(format!("warning: {}", String::from_utf8_lossy(text)));
    }
}
