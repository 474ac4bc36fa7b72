//! The interface through which the evaluator reaches files, the store, the network and the user.
//! The program that embeds the evaluator implements it, and is called the *host*.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use store_core::{Derivation, FileType, NixHash, StorePath};

/// An error that the host returns. Its text becomes the evaluation error's message, so it should
/// name the operation and the path. `tryEval` does not catch it, and
/// [`Error::host_error`](crate::Error::host_error) returns it.
pub type HostError = Box<dyn std::error::Error + Send + Sync>;

/// The result of a request to the host.
pub type HostResult<T> = Result<T, HostError>;

/// Decides whether to copy a directory entry, given its path relative to the source directory. The
/// filter runs Nix code, which may call the host again.
pub type PathFilter<'a> = &'a mut dyn FnMut(&Path, FileType) -> HostResult<bool>;

/// The services that the evaluator needs from the program that embeds it.
///
/// Paths are absolute and normalised. They are also logical: `/nix/store/…` means the store,
/// wherever the store really is. The evaluator follows symbolic links itself, one component at a
/// time, so the host never has to. The evaluator continues past a component that does not exist, so
/// a host can serve a directory that is not on disk without inventing its parent directories.
pub trait EvalHost {
    /// Returns the type of a path without following a symbolic link, or `None` if nothing is there.
    fn file_type(&self, path: &Path) -> HostResult<Option<FileType>>;

    fn read_file(&self, path: &Path) -> HostResult<Vec<u8>>;

    /// Returns the entries of a directory, in any order.
    fn read_dir(&self, path: &Path) -> HostResult<Vec<(OsString, FileType)>>;

    fn read_link(&self, path: &Path) -> HostResult<PathBuf>;

    /// Copies a file or directory to the store. The filter is called for everything below
    /// `source.path`, but not for that path itself.
    fn add_path(&self, source: &SourceRequest, filter: Option<PathFilter>)
    -> HostResult<StorePath>;

    /// Adds a text file, as `builtins.toFile` does.
    fn add_text(
        &self,
        name: &str,
        text: &[u8],
        references: &BTreeSet<StorePath>,
    ) -> HostResult<StorePath>;

    /// Adds a derivation, whose `.drv` file has the text `aterm`. The evaluator calls this method
    /// once for each path, and only after it has added the derivation's inputs.
    fn add_derivation(
        &self,
        path: &StorePath,
        derivation: Derivation,
        aterm: Vec<u8>,
    ) -> HostResult<()>;

    /// Returns a derivation that was added, or that is in the store.
    fn read_derivation(&self, path: &StorePath) -> HostResult<Derivation>;

    /// Returns the direct references of a store object. The object may be a derivation or a text
    /// file that was just added.
    fn references(&self, path: &StorePath) -> HostResult<Vec<StorePath>>;

    /// Makes sure that a store object exists and can be read, or fails.
    fn ensure_valid(&self, path: &StorePath) -> HostResult<()>;

    /// Builds each pair of a derivation and an output name, and returns the output paths in the
    /// same order.
    fn realise(&self, outputs: &[(StorePath, String)]) -> HostResult<Vec<StorePath>>;

    /// Downloads a file or a tarball into the store.
    fn fetch_url(&self, request: &UrlRequest) -> HostResult<StorePath>;

    fn fetch_git(&self, request: &GitRequest) -> HostResult<GitTree>;

    /// Shows the message of `builtins.trace`. The text has no prefix and no final newline.
    fn trace(&self, text: &[u8]);

    /// Shows a warning. The text has no prefix and no final newline.
    fn warn(&self, text: &[u8]);
}

/// A file or directory to copy to the store.
#[derive(Debug)]
pub struct SourceRequest<'a> {
    pub path: &'a Path,
    /// A valid name for a store object.
    pub name: &'a str,
    /// Whether to hash the NAR serialisation. Otherwise the bytes of a single file are hashed.
    pub recursive: bool,
    /// The SHA-256 hash that the expression gave. If the store already has an object with this
    /// hash, the host need not read `path`. The evaluator, not the host, reports a mismatch.
    pub expected: Option<&'a NixHash>,
}

/// The arguments of `builtins.fetchurl` or `builtins.fetchTarball`.
#[derive(Debug)]
pub struct UrlRequest<'a> {
    pub url: &'a str,
    /// A valid name for a store object.
    pub name: &'a str,
    /// Whether to unpack the download, strip a single top-level directory, and hash the result as a
    /// NAR.
    pub unpack: bool,
    /// The SHA-256 hash that the host must check. The host need not download an object that the
    /// store already has.
    pub expected: Option<&'a NixHash>,
}

/// The arguments of `builtins.fetchGit`.
#[derive(Debug, Default)]
pub struct GitRequest {
    /// A URL, or an absolute path.
    pub url: String,
    /// A valid name for a store object.
    pub name: String,
    /// The full hash of the commit to fetch, in lower case.
    pub rev: Option<String>,
    /// The branch or tag to fetch, which is the argument `ref`.
    pub reference: Option<String>,
    pub submodules: bool,
    pub shallow: bool,
    pub all_refs: bool,
    /// Whether to leave out the files that `.gitattributes` marks as `export-ignore`.
    pub export_ignore: bool,
}

/// A fetched Git tree.
#[derive(Debug)]
pub struct GitTree {
    pub path: StorePath,
    pub nar_hash: NixHash,
    /// The commit's hash, if the repository has a commit. If `dirty` is set, it is the hash of
    /// `HEAD`.
    pub rev: Option<String>,
    /// Whether the tree is a working tree with uncommitted changes.
    pub dirty: bool,
    /// The number of the commit's ancestors, itself included; 0 if that is unknown.
    pub rev_count: u64,
    /// The commit's time, in seconds since 1970.
    pub last_modified: u64,
}
