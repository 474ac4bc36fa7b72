//! Reads a container image from the host's disk: an OCI layout, an OCI archive, or the output of
//! `docker save`.
//!
//! A layout is a directory, and the other two are tar archives of such a directory. An archive is not
//! unpacked. Its members are read where they are, so the layers that the store already has cost nothing. In
//! error messages, "it" is the image, which the caller names.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use store_builder::compression::{decompress, expansion_limit, suffix_of};
use store_core::{Context, Error, ErrorCategory, Result, ScratchDirectory, Store};

use super::documents::{self, Configuration, ImageDocuments, MAX_DOCUMENT_SIZE, RunSettings};
use super::reference::Sha256;

/// The list of images that `docker save` writes.
const DOCKER_INDEX: &str = "manifest.json";
const OCI_INDEX: &str = "index.json";

/// An opened layout or archive.
pub(super) struct ImageArchive {
    /// The path that the user has given, for messages.
    origin: PathBuf,
    /// The layout's directory, or the uncompressed tar archive.
    path: PathBuf,
    /// The offset and the size of each member of a tar archive. This is `None` for a layout.
    members: Option<HashMap<PathBuf, (u64, u64)>>,
    /// Holds `path` if the user's archive is compressed.
    _scratch: Option<ScratchDirectory>,
}

/// Where to read one layer.
#[derive(Clone)]
pub(super) struct ArchivedLayer {
    /// The hash of the layer's uncompressed tar archive.
    pub diff_id: Sha256,
    /// The hash of the layer as it is stored, if the archive says what that should be.
    pub digest: Option<Sha256>,
    archive: Arc<ImageArchive>,
    member: PathBuf,
}

/// An entry of `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<PathBuf>>,
}

impl ImageArchive {
    pub(super) fn open(store: &Store, origin: &Path) -> Result<Self> {
        let mut archive =
            Self { origin: origin.into(), path: origin.into(), members: None, _scratch: None };
        let metadata = origin.metadata().map_err(input_error)?;
        if metadata.is_dir() {
            return Ok(archive);
        }
        if !metadata.is_file() {
            return Err(Error::input("it is neither a file nor a directory"));
        }
        let mut file = File::open(origin).map_err(input_error)?;
        let mut start = Vec::new();
        (&file).take(8).read_to_end(&mut start).and_then(|_| file.rewind()).map_err(input_error)?;
        let compression = suffix_of(&start);
        if !compression.is_empty() {
            let scratch = store.scratch()?;
            archive.path = scratch.join("image.tar");
            archive._scratch = Some(scratch);
            let mut copy = File::create_new(&archive.path).path_context("create", &archive.path)?;
            let limit = expansion_limit(metadata.len());
            let stream = decompress(compression, &mut file).map_err(damaged_error)?;
            if io::copy(&mut stream.take(limit), &mut copy).map_err(damaged_error)? == limit {
                return Err(too_large_error(limit));
            }
        }
        archive.members = Some(list_members(&archive.path)?);
        Ok(archive)
    }

    /// Returns how to run the archive's image, and its layers, the lowest first.
    pub(super) fn read_image(self) -> Result<(RunSettings, Vec<ArchivedLayer>)> {
        let (settings, diff_ids, members) = if self.has_member(DOCKER_INDEX) {
            let mut images: Vec<SavedImage> =
                documents::parse(DOCKER_INDEX, &self.read(Path::new(DOCKER_INDEX))?)?;
            if images.len() > 1 {
                let names =
                    images.into_iter().flat_map(|image| image.repo_tags.unwrap_or_default());
                return Err(documents::several_images_error(names));
            }
            let image = images.pop().ok_or_else(|| Error::input("it holds no image"))?;
            let members = image.layers.unwrap_or_default();
            let (settings, diff_ids) =
                Configuration::read(&self.read(&image.config)?, members.len())?;
            (settings, diff_ids, members)
        } else if self.has_member(OCI_INDEX) {
            let index = self.read(Path::new(OCI_INDEX))?;
            let image = ImageDocuments::read(&index, |_, digest| self.read(&blob_member(digest)))?;
            let members = image.layers.iter().map(|layer| blob_member(&layer.digest)).collect();
            (image.settings, image.diff_ids, members)
        } else {
            return Err(Error::input(format!("it has neither {OCI_INDEX} nor {DOCKER_INDEX}"))
                .hint(
                    "make it with `docker save`; the output of `docker export` is not an image",
                ));
        };
        let archive = Arc::new(self);
        let mut layers = Vec::new();
        for (diff_id, member) in diff_ids.into_iter().zip(members) {
            archive.open_member(&member)?;
            let digest = if member.starts_with("blobs") { digest_in_name(&member) } else { None };
            layers.push(ArchivedLayer { diff_id, digest, archive: archive.clone(), member });
        }
        Ok((settings, layers))
    }

    fn has_member(&self, name: &str) -> bool {
        self.open_member(Path::new(name)).is_ok()
    }

    /// Reads a document, and verifies it if its name has its digest.
    fn read(&self, name: &Path) -> Result<Vec<u8>> {
        let mut member = self.open_member(name)?;
        if member.limit() > MAX_DOCUMENT_SIZE {
            return Err(Error::input(format!(
                "its {} is larger than {} MiB",
                name.display(),
                MAX_DOCUMENT_SIZE >> 20
            )));
        }
        let mut bytes = Vec::new();
        member.read_to_end(&mut bytes).map_err(input_error)?;
        if let Some(digest) = digest_in_name(name) {
            digest
                .verify(&Sha256::of(&bytes))
                .map_err(|error| error.with_category(ErrorCategory::Input))?;
        }
        Ok(bytes)
    }

    /// Returns a reader whose limit is the member's size.
    fn open_member(&self, name: &Path) -> Result<io::Take<File>> {
        let missing = || Error::input(format!("it is damaged: {} is missing", name.display()));
        let name = normalise(name).ok_or_else(missing)?;
        let Some(members) = &self.members else {
            let path = self.path.join(name);
            let size =
                path.metadata().ok().filter(|file| file.is_file()).ok_or_else(missing)?.len();
            return Ok(File::open(path).map_err(input_error)?.take(size));
        };
        let &(offset, size) = members.get(&name).ok_or_else(missing)?;
        let mut file = File::open(&self.path).map_err(input_error)?;
        file.seek(SeekFrom::Start(offset)).map_err(input_error)?;
        Ok(file.take(size))
    }
}

impl ArchivedLayer {
    /// Returns a reader whose limit is the layer's size as it is stored.
    pub(super) fn open(&self) -> Result<io::Take<File>> {
        self.archive.open_member(&self.member)
    }

    pub(super) fn origin(&self) -> &Path {
        &self.archive.origin
    }
}

/// Finds the files in a tar archive. `docker save` writes a layer that occurs twice as a symbolic link, so a
/// link counts as the file that it points to.
fn list_members(path: &Path) -> Result<HashMap<PathBuf, (u64, u64)>> {
    let file = File::open(path).map_err(input_error)?;
    let archive_size = file.metadata().map_err(input_error)?.len();
    let mut members = HashMap::new();
    let mut links = Vec::new();
    for entry in tar::Archive::new(file).entries_with_seek().map_err(damaged_error)? {
        // The library's message would quote the bytes of a file that is no archive.
        let entry = entry.map_err(|cause| {
            Error::input("it is damaged, or is not a tar archive").with_source(cause)
        })?;
        let Some(name) = normalise(&entry.path().map_err(damaged_error)?) else { continue };
        let kind = entry.header().entry_type();
        if kind.is_file() {
            if entry.raw_file_position().saturating_add(entry.size()) > archive_size {
                return Err(Error::input(format!(
                    "it is damaged: {} is cut short",
                    name.display()
                )));
            }
            members.insert(name, (entry.raw_file_position(), entry.size()));
        } else if let Ok(Some(target)) = entry.link_name() {
            let base = name.parent().filter(|_| kind.is_symlink()).unwrap_or(Path::new(""));
            links.extend(normalise(&base.join(target)).map(|target| (name.clone(), target)));
        }
    }
    for (name, target) in links {
        if let Some(&position) = members.get(&target) {
            members.insert(name, position);
        }
    }
    Ok(members)
}

/// Removes `.` and `..` from a member's name. Returns `None` if the name leads out of the archive.
fn normalise(name: &Path) -> Option<PathBuf> {
    let mut path = PathBuf::new();
    for component in name.components() {
        match component {
            Component::Normal(part) => path.push(part),
            Component::ParentDir if !path.pop() => return None,
            _ => {}
        }
    }
    Some(path)
}

fn blob_member(digest: &Sha256) -> PathBuf {
    Path::new("blobs/sha256").join(digest.to_hex())
}

fn digest_in_name(member: &Path) -> Option<Sha256> {
    format!("sha256:{}", member.file_stem()?.to_str()?).parse().ok()
}

fn input_error(cause: io::Error) -> Error {
    Error::input(&cause).with_source(cause)
}

/// Converts an error of decompressing or of reading a tar archive. An error with an errno comes from the
/// host's disk instead.
pub(super) fn damaged_error(cause: io::Error) -> Error {
    if cause.raw_os_error().is_some() {
        return Error::host(&cause).with_source(cause);
    }
    Error::input(format!("it is damaged: {cause}")).with_source(cause)
}

pub(super) fn too_large_error(limit: u64) -> Error {
    Error::input(format!(
        "it expands past its limit of {} MiB, which is 100 times its size plus 1 GiB",
        limit >> 20
    ))
}
