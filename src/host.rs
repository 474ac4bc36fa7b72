//! What the evaluator reaches: the user's files, the library and the store.

mod pending;

use std::cell::{OnceCell, RefCell};
use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use include_dir::DirEntry;
use store_builder::{Checkout, Download, FetchSettings, Fetcher, Repository};
use store_core::{
    CAHash, Context, Derivation, Error, ErrorCategory, FileType, HashAlgorithm, Listing, Result,
    STORE_DIR, StorePath, Text, Tree, build_ca_path, hash_file,
};
use store_eval::{GitRequest, GitTree, HostResult, PathFilter, SourceRequest, UrlRequest};

use self::pending::Pending;
use crate::ignored::Copied;
use crate::session::Session;
use crate::variants::Tally;
use crate::{ignored, library, realise, ui};

pub(crate) struct Host {
    pub session: Rc<Session>,
    /// Work out paths, and add nothing to the store.
    read_only: bool,
    pending: RefCell<Pending>,
    /// The sources that Git is still to be asked about. One question covers many of them.
    unchecked: RefCell<Vec<Copied>>,
    fetcher: OnceCell<Fetcher>,
    /// What each call of `fetchGit` gave, so that it gives the same throughout.
    checkouts: RefCell<HashMap<String, Checkout>>,
    /// Where on the host each source is from.
    origins: RefCell<HashMap<StorePath, PathBuf>>,
    pub tally: RefCell<Tally>,
}

/// Where a logical path is.
enum Place {
    Library(Option<&'static DirEntry<'static>>),
    Pending(StorePath),
    Disk(PathBuf),
}

impl Host {
    pub(crate) fn new(session: Rc<Session>, read_only: bool) -> Self {
        Self {
            session,
            read_only,
            pending: RefCell::default(),
            unchecked: RefCell::default(),
            fetcher: OnceCell::new(),
            checkouts: RefCell::default(),
            origins: RefCell::default(),
            tally: RefCell::default(),
        }
    }

    pub(crate) fn origin(&self, source: &StorePath) -> Option<PathBuf> {
        self.origins.borrow().get(source).cloned()
    }

    pub(crate) fn derivation(&self, path: &StorePath) -> Result<Derivation> {
        let pending = self.with_pending(path, |text| Derivation::from_aterm(path, text.contents()));
        pending.unwrap_or_else(|| self.session.store()?.read_derivation(path))
    }

    /// Writes what evaluation has made so far.
    pub(crate) fn flush(&self) -> Result<()> {
        if self.read_only || self.pending.borrow().is_empty() && self.unchecked.borrow().is_empty()
        {
            return Ok(());
        }
        let store = self.session.store()?;
        let (deferred, stored): (Vec<_>, Vec<_>) =
            self.unchecked.take().into_iter().partition(|copy| store.is_deferred(&copy.object));
        self.unchecked.replace(deferred);
        ignored::record(store, &stored)?;
        self.pending.borrow_mut().write(store)
    }

    /// Builds outputs that evaluation needs. Even a dry run has to copy their sources.
    pub(crate) fn build(&self, outputs: &[(StorePath, String)]) -> Result<Vec<StorePath>> {
        if self.read_only {
            return Err(Error::input("--read-only forbids building during evaluation"));
        }
        self.flush()?;
        if self.is_dry_run() {
            for (derivation, _) in outputs {
                self.session.store()?.write_deferred(derivation)?;
            }
            self.flush()?;
        }
        realise::for_evaluation(&self.session, outputs)
    }

    fn is_dry_run(&self) -> bool {
        self.session.options.dry_run
    }

    fn fetcher(&self) -> Result<&Fetcher> {
        let store = self.session.store()?;
        let settings = FetchSettings {
            offline: self.session.is_offline(),
            read_only: self.read_only,
            dry_run: self.is_dry_run(),
        };
        Ok(self.fetcher.get_or_init(|| Fetcher::new(store.clone(), Arc::new(ui::Ui), settings)))
    }

    fn with_pending<T>(&self, path: &StorePath, read: impl FnOnce(&Text) -> T) -> Option<T> {
        self.pending.borrow().get(path).map(read)
    }

    /// A path in `/nix/store` that is not ours is left to the host, which may have Nix.
    fn locate(&self, path: &Path) -> Result<Place> {
        if let Some(entry) = library::entry(path) {
            return Ok(Place::Library(entry));
        }
        if let Some(object) = path.to_str().and_then(|path| path.parse().ok())
            && self.with_pending(&object, |_| ()).is_some()
        {
            return Ok(Place::Pending(object));
        }
        if path.starts_with(STORE_DIR)
            && let store = self.session.store()?
            && let Some((object, inside)) = store.split_path(path)
            && let Some(top) = match self.fetcher.get().and_then(|fetcher| fetcher.held(&object)) {
                None if store.contains(&object)? => Some(store.readable_path(&object)?),
                held => held,
            }
        {
            return Ok(Place::Disk(top.iter().chain(inside).collect()));
        }
        Ok(Place::Disk(path.to_owned()))
    }

    /// For what only a real file can do.
    pub(crate) fn on_disk(&self, path: &Path) -> Result<PathBuf> {
        match self.locate(path)? {
            Place::Disk(real) => Ok(real),
            Place::Pending(object) if !self.read_only => {
                self.flush()?;
                self.session.store()?.readable_path(&object)
            }
            _ => Err(Error::input(format!("{} is not a file on disk", path.display()))),
        }
    }

    /// Adds the tree at the logical path `origin`, which lies at `real`.
    fn add_tree(
        &self,
        name: &str,
        origin: &Path,
        real: &Path,
        filter: Option<PathFilter>,
    ) -> HostResult<StorePath> {
        // The filter's error is the evaluator's own, and has to get back to it as it is.
        let mut refusal = None;
        let listing = match filter {
            None => Listing::new(real, None),
            Some(keep) => Listing::new(
                real,
                Some(&mut |path, kind| {
                    keep(path, kind).map_err(|error| Error::input(refusal.insert(error)))
                }),
            ),
        };
        let listing = listing.map_err(|error| refusal.unwrap_or(error.into()))?;
        if self.read_only {
            return Ok(listing.read()?.store_path(name)?);
        }
        let (store, tree) = (self.session.store()?, listing.tree().clone());
        let object = if self.is_dry_run() {
            store.defer_listed(name, listing)?
        } else {
            store.add_listed(name, listing)?
        };
        Ok(self.check_later(object, origin, tree))
    }

    fn check_later(&self, object: StorePath, origin: &Path, tree: Tree) -> StorePath {
        let copy = Copied { object: object.clone(), origin: origin.to_owned(), tree };
        self.unchecked.borrow_mut().push(copy);
        object
    }
}

impl store_eval::Host for Host {
    fn file_type(&self, path: &Path) -> HostResult<Option<FileType>> {
        Ok(match self.locate(path)? {
            Place::Library(entry) => entry.map(library_type),
            Place::Pending(_) => Some(FileType::Regular),
            Place::Disk(real) => match real.symlink_metadata() {
                Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                    None
                }
                metadata => Some(read(metadata, path)?.file_type().into()),
            },
        })
    }

    fn read_file(&self, path: &Path) -> HostResult<Vec<u8>> {
        let bytes = match self.locate(path)? {
            Place::Library(entry) => {
                entry.and_then(DirEntry::as_file).map(|f| f.contents().to_vec())
            }
            Place::Pending(object) => self.with_pending(&object, |text| text.contents().to_vec()),
            Place::Disk(real) => Some(read(fs::read(real), path)?),
        };
        Ok(read(bytes.ok_or(ErrorKind::NotFound.into()), path)?)
    }

    fn read_dir(&self, path: &Path) -> HostResult<Vec<(OsString, FileType)>> {
        if let Some(Some(DirEntry::Dir(folder))) = library::entry(path) {
            let name = |entry: &DirEntry| entry.path().file_name().unwrap_or_default().to_owned();
            return Ok(folder.entries().iter().map(|e| (name(e), library_type(e))).collect());
        }
        let entries = read(fs::read_dir(self.on_disk(path)?), path)?.map(|entry| {
            entry.and_then(|entry| Ok((entry.file_name(), entry.file_type()?.into())))
        });
        Ok(read(entries.collect(), path)?)
    }

    fn read_link(&self, path: &Path) -> HostResult<PathBuf> {
        let real = self.on_disk(path)?;
        // These links are for a Debian root. Here they would lead to the host's own files.
        if path.starts_with(STORE_DIR)
            && real.with_file_name("nix-support/debian-packages").exists()
        {
            let problem =
                Error::input("the files of a Debian package cannot be read while evaluating");
            return Err(problem
                .hint("copy them out with pkgs.runCommand, and read its output")
                .into());
        }
        Ok(read(fs::read_link(real), path)?)
    }

    fn add_path(
        &self,
        source: &SourceRequest,
        filter: Option<PathFilter>,
    ) -> HostResult<StorePath> {
        let SourceRequest { path, name, recursive, expected } = *source;
        let address = if recursive { CAHash::Nar } else { CAHash::Flat };
        if let Some(hash) = expected
            && let known = build_ca_path(name, &address(hash.clone()), [], false)?
            && self.session.store()?.contains(&known)?
        {
            return Ok(known);
        }
        let real = self.on_disk(path)?;
        if recursive {
            let object = self.add_tree(name, path, &real, filter)?;
            if real == path {
                self.origins.borrow_mut().entry(object.clone()).or_insert(real);
            }
            return Ok(object);
        }
        let hash = hash_file(&real, HashAlgorithm::Sha256)
            .map_err(|e| e.with_category(ErrorCategory::Input))?;
        if self.read_only {
            return Ok(build_ca_path(name, &address(hash), [], false)?);
        }
        let store = self.session.store()?;
        let object = if self.is_dry_run() {
            store.defer_file(name, &real)?
        } else {
            store.add_file(name, &real)?
        };
        let tree = store.tree(&object)?;
        Ok(self.check_later(object, path, tree))
    }

    fn add_text(
        &self,
        name: &str,
        text: &[u8],
        references: &BTreeSet<StorePath>,
    ) -> HostResult<StorePath> {
        Ok(self.pending.borrow_mut().add(Text::new(name, text.to_vec(), references.clone())?))
    }

    fn add_derivation(
        &self,
        path: &StorePath,
        derivation: Derivation,
        aterm: Vec<u8>,
    ) -> HostResult<()> {
        let pending = &mut *self.pending.borrow_mut();
        pending.add(Text::of_derivation(path.clone(), &derivation, aterm));
        if !self.read_only {
            pending.keep_up(self.session.store()?)?;
        }
        Ok(())
    }

    fn read_derivation(&self, path: &StorePath) -> HostResult<Derivation> {
        Ok(self.derivation(path)?)
    }

    fn references(&self, path: &StorePath) -> HostResult<Vec<StorePath>> {
        if let Some(references) = self.with_pending(path, |text| text.references().clone()) {
            return Ok(references.into_iter().collect());
        }
        let store = self.session.store()?;
        // A source whose path was only worked out refers to nothing.
        if self.read_only && !store.contains(path)? {
            return Ok(Vec::new());
        }
        Ok(store.info(path)?.references.into_iter().collect())
    }

    fn ensure_valid(&self, path: &StorePath) -> HostResult<()> {
        if !self.read_only && self.with_pending(path, |_| ()).is_none() {
            self.session.store()?.info(path)?;
        }
        Ok(())
    }

    fn realise(&self, outputs: &[(StorePath, String)]) -> HostResult<Vec<StorePath>> {
        Ok(self.build(outputs)?)
    }

    fn fetch_url(&self, request: &UrlRequest) -> HostResult<StorePath> {
        let UrlRequest { url, name, unpack, expected } = *request;
        Ok(self.fetcher()?.url(Download { url, name, unpack, expected })?)
    }

    fn fetch_git(&self, request: &GitRequest) -> HostResult<GitTree> {
        let GitRequest { submodules, shallow, all_refs, export_ignore, .. } = *request;
        let (url, name) = (request.url.as_str(), request.name.as_str());
        let (rev, reference) = (request.rev.as_deref(), request.reference.as_deref());
        let repository =
            Repository { url, name, rev, reference, submodules, shallow, all_refs, export_ignore };
        let checkout = match self.checkouts.borrow_mut().entry(format!("{repository:?}")) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(slot) => slot.insert(self.fetcher()?.git(repository)?).clone(),
        };
        let Checkout { path, nar_hash, rev, dirty, rev_count, last_modified } = checkout;
        Ok(GitTree { path, nar_hash, rev, dirty, rev_count, last_modified })
    }

    fn trace(&self, text: &[u8]) {
        ui::say(&format!("trace: {}", String::from_utf8_lossy(text)));
    }

    fn warn(&self, text: &[u8]) {
        ui::say(&format!("warning: {}", String::from_utf8_lossy(text)));
    }
}

fn library_type(entry: &DirEntry) -> FileType {
    if entry.as_dir().is_some() { FileType::Directory } else { FileType::Regular }
}

/// A file that an expression names and that cannot be read is the expression's fault.
fn read<T>(result: io::Result<T>, path: &Path) -> Result<T> {
    result.path_context("read", path).map_err(|error| error.with_category(ErrorCategory::Input))
}
