//! Turns a container image, given as a reference, an archive or a Dockerfile, into a root file system.
//!
//! An image consists of JSON *documents* (an index, a manifest and a configuration) and of *layers*, which
//! are tar archives. The documents are small, and are read while the Nix code is evaluated. Each layer then
//! becomes a derivation, which `lib/pkgs/image.nix` writes and a builtin (a builder that runs inside `store`)
//! realises:
//!
//! | Builtin | Output |
//! |---|---|
//! | `image-blob` | One compressed layer, downloaded from a registry |
//! | `image-layer` | One layer of a root file system, on top of the layers below |
//! | `image-volumes` | A last layer with the files that are mounted into the image |
//!
//! The lock file `store.lock` *pins* a reference such as `postgres:16`, which means that it records the
//! digest that the reference stood for. In error messages, "it" is the image or the layer, which the caller
//! names.

mod archive;
mod build;
pub(crate) mod build_program;
mod credentials;
mod documents;
mod file_tree;
mod layer;
pub(crate) mod reference;
mod registry;
mod volumes;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use store_builder::{Activity, BuildJob, Builder, Builtin, ProgressTask, Verdict};
use store_core::{
    CAHash, CancellationToken, Context, Derivation, Error, Result, StorePath, build_ca_path, files,
};

use self::archive::{ArchivedLayer, ImageArchive};
pub use self::build::BuildRequest;
use self::documents::{ImageDocuments, RunSettings};
#[cfg(feature = "fuzzing")]
pub(crate) use self::layer::apply_twice;
use self::reference::{Reference, Sha256};
use self::registry::Registry;
use crate::context::SourceContext;
use crate::lock::LockFile;
use crate::lock::prune::PinKey;

/// The builder of a layer's download.
pub(crate) const BLOB_BUILDER: &str = "builtin:image-blob";
/// The name of a registry's document in the store.
const DOCUMENT_NAME: &str = "image.json";

pub(crate) fn register_builtins(builder: &mut Builder, images: &Arc<ImageSource>) {
    builder.add_builtin("image-blob", DownloadBlob(images.clone()));
    builder.add_builtin("image-layer", layer::ImportLayer(images.clone()));
    builder.add_builtin("image-volumes", volumes::AddVolumes);
}

/// Pins images, reads their documents, and keeps track of where their layers can be found.
pub(crate) struct ImageSource {
    context: Arc<SourceContext>,
    /// The client for each repository, such as `docker.io/library/postgres`. A client keeps its token.
    registries: Mutex<HashMap<String, Arc<Registry>>>,
    /// The layers of the local archives that this process has opened, by their diff IDs. A layer's
    /// derivation does not name its archive, so that all archives with that layer share the derivation.
    archived_layers: Mutex<HashMap<Sha256, ArchivedLayer>>,
    /// The pinned references that `store lock --update` resolves again when an expression uses them.
    outdated: Mutex<HashSet<String>>,
}

/// What `lib/pkgs/image.nix` needs to know about an image. It gets this as JSON.
#[derive(Serialize)]
pub struct ResolvedImage {
    /// The repository to download the layers from, or `None` if they are in a local archive.
    repository: Option<String>,
    /// The lowest layer comes first.
    layers: Vec<ResolvedLayer>,
    settings: RunSettings,
    /// The store paths of the documents that were downloaded from the registry.
    documents: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ResolvedLayer {
    /// The hash of the layer's uncompressed tar archive.
    diff_id: Sha256,
    /// The layer as its registry stores it.
    blob: Option<documents::Descriptor>,
}

impl ImageSource {
    pub(crate) fn new(context: Arc<SourceContext>) -> Self {
        Self {
            context,
            registries: Mutex::default(),
            archived_layers: Mutex::default(),
            outdated: Mutex::default(),
        }
    }

    /// Describes the image that a reference stands for, and pins the reference first if necessary.
    pub(crate) fn resolve_reference(&self, text: &str) -> Result<ResolvedImage> {
        let reference = Reference::parse(text)?;
        let documents = RefCell::new(Vec::new());
        let fetch = |kind: &str, digest: &Sha256| {
            documents.borrow_mut().push(document_path(digest)?.to_string());
            self.document(&reference, kind, digest)
        };
        let read = || {
            let digest = match &reference.digest {
                Some(digest) => *digest,
                None => self.pinned_digest(&reference)?,
            };
            ImageDocuments::read(&fetch("manifests", &digest)?, fetch)
        };
        let image = read().map_err(|error| error.during(format!("cannot get the image {text}")))?;
        let layers = image.diff_ids.into_iter().zip(image.layers);
        Ok(ResolvedImage {
            repository: Some(reference.repository()),
            layers: layers
                .map(|(diff_id, blob)| ResolvedLayer { diff_id, blob: Some(blob) })
                .collect(),
            settings: image.settings,
            documents: documents.into_inner(),
        })
    }

    /// Describes the image in an OCI layout, an OCI archive, or the output of `docker save`.
    pub(crate) fn resolve_archive(&self, path: &Path) -> Result<ResolvedImage> {
        let (settings, archived) = ImageArchive::open(&self.context.store, path)
            .and_then(ImageArchive::read_image)
            .map_err(|error| error.during(format!("cannot read the image {}", path.display())))?;
        let layers =
            archived.iter().map(|layer| ResolvedLayer { diff_id: layer.diff_id, blob: None });
        let image = ResolvedImage {
            repository: None,
            layers: layers.collect(),
            settings,
            documents: Vec::new(),
        };
        self.archived_layers
            .lock()
            .extend(archived.into_iter().map(|layer| (layer.diff_id, layer)));
        Ok(image)
    }

    /// Has the user's image builder build an image, and describes the result.
    pub(crate) fn build(&self, request: &BuildRequest) -> Result<ResolvedImage> {
        let archive = build::build_archive(&self.context, request)?;
        self.resolve_archive(&self.context.store.real_path(&archive))
    }

    /// Copies the image pins of `old` to `new`, and marks them to be resolved again on their next use.
    pub(crate) fn carry_over_as_outdated(&self, old: &LockFile, new: &mut LockFile) {
        new.images.clone_from(&old.images);
        self.outdated.lock().extend(old.images.keys().cloned());
    }

    fn pinned_digest(&self, reference: &Reference) -> Result<Sha256> {
        let context = &self.context;
        let name = reference.tagged_name();
        context.record_use(PinKey::Image(name.clone()))?;
        let is_outdated = self.outdated.lock().remove(&name);
        context.with_lock_file(|lock_file| {
            if is_outdated || !lock_file.images.contains_key(&name) {
                context.add_pins(lock_file, &format!("the image {name}"), |lock_file| {
                    // If another process has pinned the reference meanwhile, its choice stays.
                    if is_outdated || !lock_file.images.contains_key(&name) {
                        let manifest =
                            self.download_document(reference, "manifests", &reference.tag)?;
                        lock_file.images.insert(name.clone(), self.add_document(&manifest)?);
                    }
                    Ok(())
                })?;
            }
            Ok(lock_file.images[&name])
        })
    }

    /// Returns a document from the store, or else from the registry. `kind` is "manifests" or "blobs".
    fn document(&self, reference: &Reference, kind: &str, digest: &Sha256) -> Result<Vec<u8>> {
        let store = &self.context.store;
        let object = document_path(digest)?;
        if store.contains(&object)? {
            let file = store.real_path(&object);
            let bytes = fs::read(&file).path_context("read", &file)?;
            digest
                .verify(&Sha256::of(&bytes))
                .map_err(|error| error.hint("run `store verify --repair`"))?;
            return Ok(bytes);
        }
        let bytes = self.download_document(reference, kind, &digest.to_string())?;
        digest.verify(&Sha256::of(&bytes))?;
        self.add_document(&bytes)?;
        Ok(bytes)
    }

    fn download_document(&self, reference: &Reference, kind: &str, name: &str) -> Result<Vec<u8>> {
        self.context.check_online("it")?;
        self.registry(reference)?.document(kind, name, &CancellationToken::new())
    }

    /// Adds a document to the store, and returns its digest.
    fn add_document(&self, bytes: &[u8]) -> Result<Sha256> {
        let store = &self.context.store;
        let digest = Sha256::of(bytes);
        let scratch = store.scratch()?;
        let file = scratch.join(DOCUMENT_NAME);
        fs::write(&file, bytes).path_context("write", &file)?;
        let object = store.move_file(DOCUMENT_NAME, &file, &digest.to_nix_hash())?;
        // A registry may delete an image once its tag has moved on, so this copy must never be evicted.
        store.protect([&object])?;
        Ok(digest)
    }

    fn registry(&self, reference: &Reference) -> Result<Arc<Registry>> {
        let mut registries = self.registries.lock();
        if let Some(registry) = registries.get(&reference.repository()) {
            return Ok(registry.clone());
        }
        let mirror = self.context.settings.registry_mirror.as_deref();
        let registry = Arc::new(Registry::new(reference, mirror)?);
        registries.insert(reference.repository(), registry.clone());
        Ok(registry)
    }
}

fn document_path(digest: &Sha256) -> Result<StorePath> {
    build_ca_path(DOCUMENT_NAME, &CAHash::Flat(digest.to_nix_hash()), [], false)
        .map_err(Error::input)
}

/// The builtin `image-blob`. It downloads the blob `digest`, of `size` bytes, from `repository`.
struct DownloadBlob(Arc<ImageSource>);

impl Builtin for DownloadBlob {
    fn task(&self, derivation: &Derivation) -> ProgressTask {
        let text = |name| String::from_utf8_lossy(derivation.variable(name).unwrap_or_default());
        ProgressTask {
            activity: Activity::Download { bytes: text("size").parse().unwrap_or(0) },
            name: text("label").into_owned(),
        }
    }

    fn run(&self, job: &BuildJob<'_>) -> Result<Verdict> {
        self.0.context.check_online("it")?;
        let registry = self.0.registry(&Reference::parse(job.attribute("repository")?)?)?;
        let digest = job.attribute("digest")?.parse().map_err(Error::input)?;
        let size = job.attribute("size")?.parse().map_err(Error::input)?;
        let target = job.output("out")?;
        registry.download_blob(&digest, size, &target, job.cancellation())?;
        files::set_mode(&target, 0o644)?;
        Ok(Verdict::Passed)
    }
}
