//! A host for tests: it reads real files, keeps its store in memory, and writes nothing.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fs, io};

use store_core::{
    CAHash, Derivation, FileType, HashAlgorithm, Source, StorePath, build_ca_path, build_text_path,
    hash_bytes, hash_file,
};
use store_eval::{GitRequest, GitTree, Host, HostResult, PathFilter, SourceRequest, UrlRequest};

#[derive(Default)]
pub(crate) struct MemoryHost {
    objects: RefCell<HashMap<StorePath, Object>>,
    /// Traces, warnings and requests to fetch, in order.
    pub(crate) log: RefCell<Vec<String>>,
}

enum Object {
    Text(Vec<u8>, BTreeSet<StorePath>),
    Derivation(Vec<u8>),
    /// It stays where it is on disk, unfiltered.
    Source(PathBuf),
}

impl MemoryHost {
    /// The text of an object that is kept in memory.
    pub(crate) fn text(&self, path: &Path) -> Option<Vec<u8>> {
        match self.objects.borrow().get(&path.to_str()?.parse().ok()?)? {
            Object::Text(text, _) | Object::Derivation(text) => Some(text.clone()),
            Object::Source(_) => None,
        }
    }

    fn on_disk(&self, path: &Path) -> PathBuf {
        let object: PathBuf = path.components().take(4).collect();
        let objects = self.objects.borrow();
        match object.to_str().and_then(|object| objects.get(&object.parse().ok()?)) {
            Some(Object::Source(top)) => {
                top.components().chain(path.components().skip(4)).collect()
            }
            _ => path.to_owned(),
        }
    }
}

impl Host for MemoryHost {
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
        let content = match source.recursive {
            true => CAHash::Nar(Source::read(&location, Some(&mut keep))?.nar_hash),
            false => CAHash::Flat(hash_file(&location, HashAlgorithm::Sha256)?),
        };
        let path = build_ca_path(source.name, &content, [], false)?;
        self.objects.borrow_mut().insert(path.clone(), Object::Source(location));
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
            .insert(path.clone(), Object::Text(text.to_vec(), references.clone()));
        Ok(path)
    }

    fn add_derivation(&self, path: &StorePath, _: Derivation, aterm: Vec<u8>) -> HostResult<()> {
        self.objects.borrow_mut().insert(path.clone(), Object::Derivation(aterm));
        Ok(())
    }

    fn read_derivation(&self, path: &StorePath) -> HostResult<Derivation> {
        Ok(Derivation::from_aterm(path, &self.read_file(path.to_absolute_path().as_ref())?)?)
    }

    fn references(&self, path: &StorePath) -> HostResult<Vec<StorePath>> {
        self.ensure_valid(path)?;
        Ok(match &self.objects.borrow()[path] {
            Object::Text(_, references) => references.iter().cloned().collect(),
            Object::Derivation(_) => self.read_derivation(path)?.references().cloned().collect(),
            Object::Source(_) => Vec::new(),
        })
    }

    fn ensure_valid(&self, path: &StorePath) -> HostResult<()> {
        match self.objects.borrow().contains_key(path) {
            true => Ok(()),
            false => {
                Err(io::Error::new(io::ErrorKind::NotFound, format!("{path} is not in the store"))
                    .into())
            }
        }
    }

    /// A build writes the derivation's variable `text` to each output, and fails if there is none.
    fn realise(&self, outputs: &[(StorePath, String)]) -> HostResult<Vec<StorePath>> {
        let build = |(path, output): &(StorePath, String)| {
            let derivation = self.read_derivation(path)?;
            let text = derivation.variable("text").ok_or(io::Error::other("the build failed"))?;
            let by_content = build_text_path(&derivation.name, text, [])?;
            let built = derivation.output_path(output)?.unwrap_or(by_content);
            self.objects
                .borrow_mut()
                .insert(built.clone(), Object::Text(text.to_vec(), BTreeSet::new()));
            Ok(built)
        };
        outputs.iter().map(build).collect()
    }

    /// A `file:` URL gives that file or folder as it is.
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
