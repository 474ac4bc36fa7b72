//! Turns what a build left behind into store objects: finds their references, checks fixed hashes,
//! and gives content-addressed outputs their final paths.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use crate::references::{HASH_LENGTH, Scanner, hash_part};
use crate::register::Staged;
use crate::rewrite::{Rewriter, rewrite_tree};
use crate::{
    CAHash, ContentAddressMethod, Context, Derivation, Error, ErrorCategory, HashAlgorithm, Hasher,
    Kind, Listing, NixHash, ObjectInfo, Output, Outputs, Result, Source, Store, StorePath, Tree,
    build_ca_path,
};
use crate::{files, nar};

/// A finished build.
pub struct Built<'a> {
    pub derivation: &'a Derivation,
    pub derivation_path: &'a StorePath,
    /// The path under which each output was built. That of a floating output is provisional,
    /// unless `keeps_paths` is set.
    pub outputs: &'a Outputs,
    /// A scratch folder that holds the outputs under those names. They are moved out of it.
    pub folder: &'a Path,
    /// The objects that the outputs may refer to, besides each other.
    pub candidates: &'a BTreeSet<StorePath>,
    /// Objects that the outputs refer to whether or not they mention them.
    pub required: &'a BTreeSet<StorePath>,
    /// The build could pass an open file to another process, which may write to it later.
    pub exposed: bool,
    /// What compressed files mention, which a search of the outputs' own bytes cannot find.
    pub compressed: &'a CompressedReferences,
    /// Floating outputs keep the paths under which they were built, and get no content address.
    pub keeps_paths: bool,
}

/// For each output's name, the store paths that its compressed files mention.
pub type CompressedReferences = BTreeMap<String, BTreeSet<StorePath>>;

struct Scanned {
    contents: Source,
    references: BTreeSet<StorePath>,
}

impl Store {
    /// Registers the outputs of a build, and returns their final paths.
    pub fn add_outputs(&self, built: &Built<'_>) -> Result<Outputs> {
        let (outputs, staged) = built.stage()?;
        self.register(staged).map(|()| outputs)
    }

    /// Compares the outputs of a build with those of an `earlier` one. Each that differs is added
    /// as an object of its own, named `NAME.check`, and returned.
    pub fn compare_outputs(&self, built: &Built<'_>, earlier: &Outputs) -> Result<Outputs> {
        let (outputs, staged) = built.stage()?;
        let mut differing = Outputs::new();
        for Staged { info, mut contents } in staged {
            let (name, _) = outputs.iter().find(|(_, path)| **path == info.path).expect("named");
            // A difference changes the paths of outputs, and their mentions are no news.
            for (name, path) in outputs.iter().filter(|(_, path)| info.references.contains(path)) {
                contents = moved(contents, path, &earlier[name])?;
            }
            if contents.tree != self.tree(&earlier[name])? {
                let label: String = info.path.name().chars().take(200).collect();
                let kept = self.move_source(&format!("{label}.check"), contents)?;
                differing.insert(name.clone(), kept);
            }
        }
        Ok(differing)
    }
}

impl Built<'_> {
    /// The final path of each output, and the objects, each after those that it refers to.
    fn stage(&self) -> Result<(Outputs, Vec<Staged>)> {
        let mut pending = BTreeMap::new();
        for (name, path) in self.outputs {
            pending.insert(path, (name, self.scan(name, path)?));
        }
        for (name, path) in self.outputs {
            for mentioned in self.compressed.get(name).into_iter().flatten() {
                // A mention in a compressed file is no reference if it would close a cycle, as when
                // a program names its manual and the manual names the program.
                if mentioned == path || !leads_to(&pending, mentioned, path) {
                    let (_, scanned) = pending.get_mut(path).expect("every output was scanned");
                    scanned.references.insert(mentioned.clone());
                }
            }
        }
        let mut finals: BTreeMap<StorePath, StorePath> = BTreeMap::new();
        let mut staged = Vec::new();
        while !pending.is_empty() {
            // An output's path may depend on those of the outputs that it refers to.
            let ready = pending.iter().find(|(path, (_, scanned))| {
                scanned.references.iter().all(|to| to == **path || !pending.contains_key(to))
            });
            let Some((&path, _)) = ready else {
                return Err(Error::failure("its outputs refer to each other in a cycle"));
            };
            let (name, scanned) = pending.remove(path).expect("it was just found");
            let output = match &self.derivation.outputs[name] {
                Output::Floating(..) if self.keeps_paths => &Output::InputAddressed(path.clone()),
                output => output,
            };
            let mut object = finish(output, path, scanned, &finals)?;
            object.info.deriver = Some(self.derivation_path.clone());
            finals.insert(path.clone(), object.info.path.clone());
            staged.push(object);
        }
        let outputs = self.outputs.iter().map(|(name, path)| (name.clone(), finals[path].clone()));
        Ok((outputs.collect(), staged))
    }

    fn scan(&self, name: &str, path: &StorePath) -> Result<Scanned> {
        let mut location: PathBuf = self.folder.join(path.to_basename());
        if location.symlink_metadata().is_err() {
            return Err(Error::failure(format!("it did not create ${name}")));
        }
        let builds_fault = |error: Error| error.with_category(ErrorCategory::Failure);
        let mut listing = Listing::unlocking(&location).map_err(builds_fault)?;
        if self.exposed {
            let copy =
                tempfile::tempdir_in(self.folder).path_context("write in", self.folder)?.keep();
            location = copy.join("output");
            listing = listing.copy_to(&location).and_then(|()| Listing::new(&location, None))?;
        }
        let mut scanner = Scanner::new(self.candidates.iter().chain(self.outputs.values()));
        let contents = listing.read_observed(&mut |bytes| scanner.feed(bytes));
        Ok(Scanned {
            contents: contents.map_err(builds_fault)?,
            references: &scanner.finish() | self.required,
        })
    }
}

/// Whether references between the outputs lead from one path to another.
fn leads_to(
    outputs: &BTreeMap<&StorePath, (&String, Scanned)>,
    from: &StorePath,
    to: &StorePath,
) -> bool {
    let (mut seen, mut pending) = (BTreeSet::from([from]), vec![from]);
    while let Some(path) = pending.pop() {
        if let Some((_, scanned)) = outputs.get(path) {
            pending.extend(scanned.references.iter().filter(|next| seen.insert(next)));
        }
    }
    seen.contains(to)
}

/// Names one output that was built at `built_at`. `finals` has the paths of its finished siblings.
fn finish(
    output: &Output,
    built_at: &StorePath,
    scanned: Scanned,
    finals: &BTreeMap<StorePath, StorePath>,
) -> Result<Staged> {
    let Scanned { mut contents, references: found } = scanned;
    let refers_to_itself = found.contains(built_at);
    let mut references = BTreeSet::new();
    for reference in found.iter().filter(|reference| *reference != built_at) {
        let target = finals.get(reference).unwrap_or(reference);
        contents = moved(contents, reference, target)?;
        references.insert(target.clone());
    }
    let (path, address) = match output {
        Output::InputAddressed(_) | Output::Deferred => (built_at.clone(), None),
        Output::Fixed(wanted) => {
            let got = content_hash(&contents, wanted.method(), wanted.hash().algorithm(), None)?;
            if got != wanted.hash() {
                let (wanted, got) = (wanted.hash().to_sri_string(), got.to_sri_string());
                return Err(Error::failure(format!(
                    "hash mismatch\n  wanted {wanted}\n  got    {got}"
                )));
            }
            if let Some(reference) = found.first() {
                let message = format!("a fixed output may not refer to a store path: {reference}");
                return Err(Error::failure(message));
            }
            (built_at.clone(), Some(wanted.clone()))
        }
        Output::Floating(method, algorithm) => {
            let own = refers_to_itself.then_some(built_at);
            let hash = content_hash(&contents, *method, *algorithm, own)?;
            let address = CAHash::from_parts(*method, *algorithm, hash.digest_as_bytes())
                .map_err(Error::failure)?;
            let path = build_ca_path(built_at.name(), &address, &references, refers_to_itself);
            (path.map_err(Error::failure)?, Some(address))
        }
    };
    if refers_to_itself {
        contents = moved(contents, built_at, &path)?;
        references.insert(path.clone());
    }
    let info = ObjectInfo { references, ..ObjectInfo::new(path, &contents, address.as_ref()) };
    Ok(Staged { info, contents })
}

/// Makes the contents mention `to` wherever they mention `from`.
fn moved(contents: Source, from: &StorePath, to: &StorePath) -> Result<Source> {
    if from == to {
        return Ok(contents);
    }
    rewrite_tree(&contents.location, &contents.tree, &hash_part(from), &hash_part(to))?;
    Source::read(&contents.location, None)
}

/// Hashes contents as Nix does, with zeros for the hash of their `own` path.
pub(crate) fn content_hash(
    contents: &Source,
    method: ContentAddressMethod,
    algorithm: HashAlgorithm,
    own: Option<&StorePath>,
) -> Result<NixHash> {
    let is_plain =
        matches!(contents.tree.entry(Tree::TOP).kind, Kind::File { executable: false, .. });
    match method {
        ContentAddressMethod::Nar if algorithm == HashAlgorithm::Sha256 && own.is_none() => {
            Ok(contents.nar_hash.clone())
        }
        ContentAddressMethod::Nar => {
            let mut hasher = Hasher::new(algorithm);
            let zeros = [0; HASH_LENGTH];
            let (Source { tree, location, .. }, own) = (contents, own.map_or(zeros, hash_part));
            let mut rewriter = Rewriter::new(&own, &zeros);
            // A name may hold that hash too, and must not sort by it.
            let children = |folder| {
                let mut children: Vec<_> = tree.children(folder).collect();
                children.sort_by_cached_key(|at| tree.entry(*at).name.replace(own, zeros));
                children.into_iter()
            };
            let mut sink =
                |bytes: &[u8]| _ = rewriter.feed(bytes, |settled| hasher.update(settled));
            nar::write_in_order(tree, children, &mut sink, |position, sink| {
                files::read_chunks(&tree.locate(location, position)?, |chunk| {
                    sink(chunk);
                    Ok(())
                })
            })?;
            hasher.update(&rewriter.finish());
            Ok(hasher.finalize())
        }
        ContentAddressMethod::Git => Err(Error::input("outputHashMode \"git\" is not supported")),
        _ if is_plain => crate::hash_file(&contents.location, algorithm),
        _ => Err(Error::failure(
            "with a flat hash, the output must be a file that is not executable",
        )
        .hint("set outputHashMode = \"recursive\"")),
    }
}
