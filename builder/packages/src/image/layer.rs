//! The builtin `image-layer`, which turns one layer of a container image into one layer of a root file system
//! in the store.
//!
//! An image's layer is a tar archive of changes. An entry called `.wh.NAME`, a *whiteout*, deletes NAME from
//! the layers below. An entry called `.wh..wh..opq`, an *opaque whiteout*, deletes all that the layers below
//! have in its directory. Device nodes and FIFOs are left out, because the store cannot hold them. In error
//! messages, "it" is the layer, which the caller names.

#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use bstr::{BString, ByteSlice};
use store_builder::compression::{ENTRY_COST, decompress, expansion_limit, suffix_of};
use store_builder::{Activity, BuildJob, Builtin, ProgressTask, Verdict};
use store_core::{
    Context, Derivation, Digest, EntryKind, Error, FileAttributes, Hasher, Result, Rootfs,
    RootfsEntries, RootfsLayer, ScratchDirectory, StorePath, files,
};
use tar::EntryType;

use super::ImageSource;
use super::archive::{damaged_error, too_large_error};
use super::file_tree::{self, FileTree};
use super::reference::Sha256;

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_WHITEOUT: &[u8] = b".wh..wh..opq";
/// What precedes a file's capabilities in a PAX header, after the length of the record.
const CAPABILITY_KEY: &[u8] = b" SCHILY.xattr.security.capability=";
/// The limit on the headers of one entry, including its long names and its extended attributes.
const MAX_HEADER_BYTES: usize = 4 << 20;
const BUFFER_SIZE: usize = 256 << 10;

/// The builtin `image-layer`. Its attributes are `parent` (the layer below, or nothing), `diffId` (the hash of
/// the uncompressed tar archive) and `blob` (the download, or nothing if the layer is in a local archive).
pub(super) struct ImportLayer(pub Arc<ImageSource>);

impl Builtin for ImportLayer {
    fn task(&self, derivation: &Derivation) -> ProgressTask {
        let diff_id = derivation.variable("diffId").unwrap_or_default().to_str_lossy();
        let short_id: String = diff_id.trim_start_matches("sha256:").chars().take(12).collect();
        ProgressTask { activity: Activity::Unpack, name: format!("image layer {short_id}") }
    }

    fn run(&self, job: &BuildJob<'_>) -> Result<Verdict> {
        let diff_id: Sha256 = job.attribute("diffId")?.parse().map_err(Error::input)?;
        let mut layer = NewLayer::on_parent(job)?;
        let check_cancelled = || job.check_cancelled();
        if let Some(blob) = job.inputs("blob")?.first() {
            let path = job.store.real_path(blob);
            let file = File::open(&path).path_context("read", &path)?;
            let size = file.metadata().path_context("read", &path)?.len();
            layer.apply_stored(file.take(size), None, &diff_id, check_cancelled)?;
        } else {
            let archived = self.0.archived_layers.lock().get(&diff_id).cloned();
            let archived = archived.ok_or_else(|| {
                Error::input("its archive is not known")
                    .hint("run the spec that names the image, instead of its derivation")
            })?;
            archived
                .open()
                .and_then(|stored| {
                    layer.apply_stored(stored, archived.digest, &diff_id, check_cancelled)
                })
                .map_err(|error| {
                    error.during(format!("a layer of {}", archived.origin().display()))
                })?;
        }
        layer.write(job)
    }

    fn may_refer_to(&self, job: &BuildJob<'_>) -> Result<BTreeSet<StorePath>> {
        Ok(job.inputs("parent")?.into_iter().collect())
    }
}

/// A layer of a root file system that is being made.
pub(super) struct NewLayer {
    parent: Option<StorePath>,
    lower: RootfsEntries,
    /// The whole root file system, with this layer's changes so far.
    pub tree: FileTree,
    /// Holds the contents of the layer's new files.
    scratch: ScratchDirectory,
    /// The file that has each of those contents.
    new_contents: HashMap<Digest, PathBuf>,
}

impl NewLayer {
    /// Begins a layer on top of the one in the derivation's attribute `parent`, which may be empty.
    pub(super) fn on_parent(job: &BuildJob<'_>) -> Result<Self> {
        let parent = job.inputs("parent")?.pop();
        let lower = match &parent {
            Some(parent) => Rootfs::load_entries(job.store, parent)?,
            None => RootfsEntries::new(),
        };
        Ok(Self::new(parent, lower, job.store.scratch()?))
    }

    fn new(parent: Option<StorePath>, lower: RootfsEntries, scratch: ScratchDirectory) -> Self {
        Self { parent, tree: FileTree::new(&lower), lower, scratch, new_contents: HashMap::new() }
    }

    /// Saves the contents of a new file, and returns the file's kind for [`FileTree::insert`].
    pub(super) fn add_contents(
        &mut self,
        contents: impl Read,
        executable: bool,
    ) -> Result<EntryKind> {
        let path = self.scratch.join(self.new_contents.len().to_string());
        let mut file = File::create(&path).path_context("create", &path)?;
        let mut hasher = blake3::Hasher::new();
        let mut contents = BufReader::with_capacity(BUFFER_SIZE, contents);
        while let chunk @ [_, ..] = contents.fill_buf().map_err(damaged_error)? {
            file.write_all(chunk).path_context("write", &path)?;
            hasher.update(chunk);
            let length = chunk.len();
            contents.consume(length);
        }
        let digest = hasher.finalize().into();
        // If these contents are known, the next file overwrites this copy.
        self.new_contents.entry(digest).or_insert(path);
        Ok(EntryKind::File { size: hasher.count(), executable, digest })
    }

    /// Creates the derivation's output.
    pub(super) fn write(self, job: &BuildJob<'_>) -> Result<Verdict> {
        let Self { parent, lower, tree, scratch, mut new_contents } = self;
        let create = |_: &Path, kind: &EntryKind, path: &Path| match kind {
            EntryKind::File { size, executable, digest } => {
                let created = match new_contents.get_mut(digest) {
                    _ if *size == 0 => fs::write(path, ""),
                    Some(saved) if saved.starts_with(scratch.path()) => {
                        fs::rename(std::mem::replace(saved, path.to_owned()), path)
                    }
                    Some(saved) => fs::copy(saved, path).map(drop),
                    None => fs::copy(job.store.blob_path(digest, *executable), path).map(drop),
                };
                created.path_context("create", path)?;
                files::set_mode(path, if *executable { 0o755 } else { 0o644 })
            }
            EntryKind::Symlink(target) => {
                std::os::unix::fs::symlink(OsStr::from_bytes(target), path)
                    .path_context("create", path)
            }
            EntryKind::Directory(_) => files::create_directory(path),
        };
        RootfsLayer::write_entries(
            &job.output("out")?,
            parent,
            &lower,
            &tree.into_entries(),
            create,
        )?;
        Ok(Verdict::Passed)
    }

    /// Applies a layer that may be compressed. `stored.limit()` must be its size as it is stored. `digest` is
    /// the expected hash of those bytes, and `diff_id` that of the uncompressed archive.
    fn apply_stored(
        &mut self,
        stored: io::Take<impl Read + Send>,
        digest: Option<Sha256>,
        diff_id: &Sha256,
        check_cancelled: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let limit = expansion_limit(stored.limit());
        let (reader, writer) = io::pipe().context("make a pipe")?;
        // A larger buffer only makes the two threads switch less often.
        let _ = rustix::pipe::fcntl_setpipe_size(&writer, 1 << 20);
        thread::scope(|scope| {
            let decompressor = scope.spawn(|| decompress_into(stored, digest, limit, writer));
            let applied = self.apply_archive(reader, limit, check_cancelled);
            // If the compressed data is damaged, that explains any error in the archive.
            let actual = decompressor.join().expect("decompressing does not panic")?;
            applied?;
            diff_id.verify(&actual.expect("the whole archive has been read"))
        })
    }

    /// Applies the entries of an uncompressed tar archive, and reads the stream to its end.
    fn apply_archive(
        &mut self,
        stream: impl Read,
        limit: u64,
        check_cancelled: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let headers = RefCell::new(None);
        let stream = BufReader::with_capacity(BUFFER_SIZE, stream);
        let mut archive = tar::Archive::new(HeaderRecorder { stream, headers: &headers });
        let mut entries = archive.entries().map_err(damaged_error)?;
        let mut total_size = 0_u64;
        loop {
            check_cancelled()?;
            headers.replace(Some(Vec::new()));
            let entry = entries.next();
            let capability = find_capability(&headers.take().unwrap_or_default());
            let Some(entry) = entry else { break };
            let mut entry = entry.map_err(damaged_error)?;
            total_size = total_size.saturating_add(entry.size()).saturating_add(ENTRY_COST);
            if total_size > limit {
                return Err(too_large_error(limit));
            }
            self.apply_entry(&mut entry, capability)?;
            io::copy(&mut entry, &mut io::sink()).map_err(damaged_error)?;
        }
        io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(damaged_error)?;
        Ok(())
    }

    fn apply_entry(
        &mut self,
        entry: &mut tar::Entry<'_, impl Read>,
        capability: Option<BString>,
    ) -> Result<()> {
        let entry_type = entry.header().entry_type();
        if entry_type == EntryType::XGlobalHeader {
            return Ok(());
        }
        let path = self.tree.locate(&entry.path_bytes())?;
        let path = path.as_bstr();
        let directory = file_tree::parent(path);
        let name = path.rsplit_str("/").next().unwrap_or_default();
        if name == OPAQUE_WHITEOUT {
            self.tree.remove_lower_inside(directory);
            return Ok(());
        }
        if let Some(hidden) = name.strip_prefix(WHITEOUT_PREFIX) {
            if !hidden.is_empty() {
                self.tree.remove_lower(file_tree::join(directory, hidden).as_bstr());
            }
            return Ok(());
        }

        let header = entry.header();
        let id = |id: io::Result<u64>| {
            u32::try_from(id.map_err(damaged_error)?)
                .map_err(|_| Error::input(format!("'{path}' has an invalid owner")))
        };
        let mode = (header.mode().map_err(damaged_error)? & 0o7777) as u16;
        let mut attributes = FileAttributes {
            mode,
            uid: id(header.uid())?,
            gid: id(header.gid())?,
            capability,
            hard_link: None,
        };
        let link_target = entry.link_name_bytes().unwrap_or_default().into_owned();
        let kind = match entry_type {
            EntryType::Link => return self.tree.insert_hard_link(path, &link_target),
            EntryType::Symlink if link_target.is_empty() || link_target.contains(&0) => {
                return Err(Error::input(format!(
                    "the symbolic link '{path}' has an invalid target"
                )));
            }
            EntryType::Symlink => {
                attributes.mode = 0o777;
                EntryKind::Symlink(link_target.into())
            }
            EntryType::Char | EntryType::Block | EntryType::Fifo => {
                self.tree.remove(path);
                return Ok(());
            }
            // Old archives mark a directory only by the slash at the end of its name.
            _ if entry_type.is_dir() || entry.path_bytes().ends_with(b"/") => EntryKind::DIRECTORY,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let expected_size = entry.size();
                let kind = self.add_contents(entry, mode & 0o111 != 0)?;
                if !matches!(kind, EntryKind::File { size, .. } if size == expected_size) {
                    return Err(Error::input(format!("it is damaged: '{path}' is cut short")));
                }
                kind
            }
            _ => return Err(Error::input(format!("'{path}' has an unknown type"))),
        };
        self.tree.insert(path, kind, attributes)
    }
}

/// Writes the decompressed contents of `stored` to `output`, and returns their hash. Returns `None` if the
/// reader of `output` has given up. Fails if `stored` does not have the hash `digest`.
fn decompress_into(
    stored: impl Read,
    digest: Option<Sha256>,
    limit: u64,
    mut output: impl Write,
) -> Result<Option<Sha256>> {
    let stored = HashingReader { stream: stored, hasher: digest.map(|_| Sha256::hasher()) };
    let mut stored = BufReader::with_capacity(BUFFER_SIZE, stored);
    let compression = suffix_of(stored.fill_buf().map_err(damaged_error)?);
    let mut stream = decompress(compression, &mut stored).map_err(damaged_error)?;
    let mut hasher = Sha256::hasher();
    let mut buffer = vec![0; BUFFER_SIZE];
    let mut total_size = 0;
    while let length @ 1.. = stream.read(&mut buffer).map_err(damaged_error)? {
        total_size += length as u64;
        if total_size > limit {
            return Err(too_large_error(limit));
        }
        hasher.update(&buffer[..length]);
        if output.write_all(&buffer[..length]).is_err() {
            return Ok(None);
        }
    }
    drop(stream);
    if let Some((digest, stored_hasher)) = digest.zip(stored.into_inner().hasher) {
        digest.verify(&Sha256::from_hasher(stored_hasher))?;
    }
    Ok(Some(Sha256::from_hasher(hasher)))
}

/// Hashes what is read through it, if it has a hasher.
struct HashingReader<R> {
    stream: R,
    hasher: Option<Hasher>,
}

impl<R: Read> Read for HashingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.stream.read(buffer)?;
        if let Some(hasher) = &mut self.hasher {
            hasher.update(&buffer[..length]);
        }
        Ok(length)
    }
}

/// Keeps a copy of what is read through it while `headers` is `Some`. The crate `tar` splits PAX headers at
/// newlines, and so cannot return a capability that contains the byte 10.
struct HeaderRecorder<'a, R> {
    stream: R,
    headers: &'a RefCell<Option<Vec<u8>>>,
}

impl<R: Read> Read for HeaderRecorder<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.stream.read(buffer)?;
        if let Some(headers) = &mut *self.headers.borrow_mut() {
            headers.extend_from_slice(&buffer[..length]);
            if headers.len() > MAX_HEADER_BYTES {
                return Err(io::Error::other("the headers of an entry are larger than 4 MiB"));
            }
        }
        Ok(length)
    }
}

/// Finds the value of `security.capability` in the headers of one entry. A PAX record has the form
/// "LENGTH KEY=VALUE\n", where LENGTH counts the whole record.
fn find_capability(headers: &[u8]) -> Option<BString> {
    let key_start = headers.find(CAPABILITY_KEY)?;
    let record_start = headers[..key_start].rfind_not_byteset(b"0123456789")? + 1;
    let length: usize = headers[record_start..key_start].to_str().ok()?.parse().ok()?;
    let record_end = record_start.checked_add(length)?.checked_sub(1)?;
    Some(headers.get(key_start + CAPABILITY_KEY.len()..record_end)?.into())
}

/// For fuzzing: applies the tar archive `bytes` to an empty root file system, and then to the result.
#[cfg(feature = "fuzzing")]
pub(crate) fn apply_twice(store: &store_core::Store, bytes: &[u8]) -> Result<()> {
    let mut layer = NewLayer::new(None, RootfsEntries::new(), store.scratch()?);
    for _ in 0..2 {
        layer.apply_stored(
            Read::take(bytes, bytes.len() as u64),
            None,
            &Sha256::of(bytes),
            || Ok(()),
        )?;
    }
    Ok(())
}
