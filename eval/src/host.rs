//! The one way from the evaluator to files, the store, the network and the user.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use store_core::{Derivation, FileType, NixHash, StorePath};

/// A failure of the host. Its text becomes the message, so it should name the operation and the
/// path. `tryEval` does not catch it, and [`Error::host_error`](crate::Error::host_error) returns it.
pub type HostError = Box<dyn std::error::Error + Send + Sync>;

pub type HostResult<T> = Result<T, HostError>;

/// Decides whether to keep an entry, given its path relative to the top. It runs Nix code, which
/// may call the host again.
pub type PathFilter<'a> = &'a mut dyn FnMut(&Path, FileType) -> HostResult<bool>;

/// What evaluation needs from outside.
///
/// Paths are logical (`/nix/store/…` is the store), absolute and normal. The evaluator follows
/// symbolic links itself, one component at a time, so the host never has to. It goes on past a
/// component that does not exist, so a virtual folder needs no parents.
pub trait Host {
    /// The type of a path, without following a link, or `None` if nothing is there.
    fn file_type(&self, path: &Path) -> HostResult<Option<FileType>>;

    fn read_file(&self, path: &Path) -> HostResult<Vec<u8>>;

    /// The entries of a folder, in any order.
    fn read_dir(&self, path: &Path) -> HostResult<Vec<(OsString, FileType)>>;

    fn read_link(&self, path: &Path) -> HostResult<PathBuf>;

    /// Copies a file or folder to the store. The filter is not asked about the top itself.
    fn add_path(&self, source: &SourceRequest, filter: Option<PathFilter>)
    -> HostResult<StorePath>;

    /// Adds a text file, as `builtins.toFile` does.
    fn add_text(
        &self,
        name: &str,
        text: &[u8],
        references: &BTreeSet<StorePath>,
    ) -> HostResult<StorePath>;

    /// Takes a new derivation, once for each path, and after all its inputs.
    fn add_derivation(
        &self,
        path: &StorePath,
        derivation: Derivation,
        aterm: Vec<u8>,
    ) -> HostResult<()>;

    /// Returns a derivation that was added, or that is in the store.
    fn read_derivation(&self, path: &StorePath) -> HostResult<Derivation>;

    /// What an object refers to directly. It may be a derivation or text that was just added.
    fn references(&self, path: &StorePath) -> HostResult<Vec<StorePath>>;

    /// Makes sure that an object exists and can be read, or fails.
    fn ensure_valid(&self, path: &StorePath) -> HostResult<()>;

    /// Builds these outputs of these derivations, and returns their paths in the same order.
    fn realise(&self, outputs: &[(StorePath, String)]) -> HostResult<Vec<StorePath>>;

    /// Downloads a file, or a tarball to unpack.
    fn fetch_url(&self, request: &UrlRequest) -> HostResult<StorePath>;

    fn fetch_git(&self, request: &GitRequest) -> HostResult<GitTree>;

    /// Shows what `builtins.trace` was given. The text has no prefix and no final newline.
    fn trace(&self, text: &[u8]);

    /// Shows a warning, likewise.
    fn warn(&self, text: &[u8]);
}

/// A file or folder to copy to the store.
#[derive(Debug)]
pub struct SourceRequest<'a> {
    pub path: &'a Path,
    /// A valid name for a store object.
    pub name: &'a str,
    /// Whether the SHA-256 is that of the NAR, and not of one file's bytes.
    pub recursive: bool,
    /// The host need not read `path` if it has this already. The evaluator reports a mismatch.
    pub expected: Option<&'a NixHash>,
}

/// The arguments of `builtins.fetchurl` or `builtins.fetchTarball`.
#[derive(Debug)]
pub struct UrlRequest<'a> {
    pub url: &'a str,
    /// A valid name for a store object.
    pub name: &'a str,
    /// Unpack the archive, drop a single top folder, and hash the NAR of the rest.
    pub unpack: bool,
    /// A SHA-256, which the host checks. It need not download what it has already.
    pub expected: Option<&'a NixHash>,
}

/// The arguments of `builtins.fetchGit`.
#[derive(Debug, Default)]
pub struct GitRequest {
    /// A URL, or an absolute path.
    pub url: String,
    /// A valid name for a store object.
    pub name: String,
    pub rev: Option<String>,
    /// The argument `ref`.
    pub reference: Option<String>,
    pub submodules: bool,
    pub shallow: bool,
    pub all_refs: bool,
    pub export_ignore: bool,
}

/// A fetched Git tree.
#[derive(Debug)]
pub struct GitTree {
    pub path: StorePath,
    pub nar_hash: NixHash,
    /// The commit in hexadecimal, if the repository has one. With `dirty`, it is `HEAD`.
    pub rev: Option<String>,
    /// Whether this is a work tree with changes that are not committed.
    pub dirty: bool,
    /// The number of the commit's ancestors, itself included; 0 if that is unknown.
    pub rev_count: u64,
    /// The commit's time, in seconds since 1970.
    pub last_modified: u64,
}
