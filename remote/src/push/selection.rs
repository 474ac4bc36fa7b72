//! Chooses the objects and cached results that a push uploads, and keeps private files out of the cache.
//!
//! A *cached result* names the outputs that belong to the cache key of a build, a test or a command. A
//! *source* is an object that was copied from the host.
//!
//! The requested objects are uploaded with their closures. Their build inputs are uploaded too, unless an
//! input refers to a source or a download that was not requested. Files that Git ignores stay local, and so
//! does every object that refers to them, because a binary cache has to hold whole closures.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem;
use std::path::Path;

use store_core::{
    CAHash, CachedResult, DerivationOutput, Digest, EntryKind, IgnoredFiles, IgnoredFilesTable,
    ObjectInfo, PRIVATE_MARKER_NAME, Result, Store, StorePath,
};

/// The built-in builders whose outputs only hold copies of files that were downloaded or that the user has
/// supplied: `.deb` files, the layers of container images, and the files that are mounted into an image.
/// Those outputs are treated like downloads.
const COPYING_BUILDERS: [&str; 4] = [
    "builtin:debian-gather",
    "builtin:debian-local",
    "builtin:image-layer",
    "builtin:image-volumes",
];

/// What to upload in addition to the closures of the requested objects.
#[derive(Clone, Copy, Default)]
pub struct PushOptions {
    /// The packages and root file systems that the objects were built with, and the results of a test's
    /// separately cached parts (its cases).
    pub build_inputs: bool,
    /// The snapshots of a test's machines, which contain the RAM of their guests.
    pub snapshots: bool,
    /// The outputs of every cached result in the store.
    pub all: bool,
    /// The downloads that the objects were built with, and the build inputs that refer to a source which
    /// was not requested, together with that source.
    pub downloads: bool,
    /// Sources that contain files which Git ignores, and the objects that depend on those sources.
    pub ignored: bool,
    /// Also the objects for which the cache already has a narinfo.
    pub force: bool,
}

/// What a push is to upload.
pub(super) struct PushSelection {
    /// These objects are closed under references.
    pub objects: BTreeSet<StorePath>,
    /// The cached results whose outputs are all in `objects`, by their cache keys.
    pub results: BTreeMap<StorePath, CachedResult>,
    /// The objects that stay local because of files that Git ignores, each with the reason.
    pub left_out: BTreeMap<StorePath, String>,
}

pub(super) fn select(
    store: &Store,
    requested: &[StorePath],
    options: PushOptions,
) -> Result<PushSelection> {
    let realisations = store.cache().realisations()?;
    let cached_outputs = realisations.values().flat_map(|outputs| outputs.values()).collect();
    let rules = UploadRules { store, cached_outputs, options };
    let ignored_files =
        if options.ignored { BTreeMap::new() } else { IgnoredFilesTable::new(store).all()? };
    let mut privacy = PrivacyCheck::new(store, ignored_files);
    let objects = select_objects(&rules, &mut privacy, requested)?;

    let mut results = BTreeMap::new();
    for (key, outputs) in realisations {
        results.insert(key, CachedResult { outputs, via: None });
    }
    // An alias is a second cache key that leads to the same outputs.
    for key in objects.iter().flat_map(|object| store.cache().provenance(object).alias_keys) {
        if let Some(result) = store.cache().result(&key)? {
            results.insert(key, result);
        }
    }
    results.retain(|_, result| result.outputs.values().all(|output| objects.contains(output)));
    Ok(PushSelection { objects, results, left_out: privacy.left_out })
}

fn select_objects(
    rules: &UploadRules,
    privacy: &mut PrivacyCheck,
    requested: &[StorePath],
) -> Result<BTreeSet<StorePath>> {
    let store = rules.store;
    let mut requested = requested.to_vec();
    if rules.options.all {
        for &output in &rules.cached_outputs {
            if store.contains(output)? && rules.may_upload_unrequested(&store.info(output)?) {
                requested.push(output.clone());
            }
        }
    }
    let mut public = Vec::new();
    for object in &requested {
        if !privacy.exclude_if_closure_is_private(object)? {
            public.push(object);
        }
    }
    let mut selected = store.closure(public)?;
    if !rules.options.build_inputs {
        return Ok(selected);
    }

    // Also visit the build inputs of objects that are not uploaded, because those inputs, such as root
    // file systems, may still be uploaded.
    let mut pending = Vec::from_iter(store.closure(&requested)?);
    let mut seen: HashSet<_> = pending.iter().cloned().collect();
    let mut unrequested_search = ClosureSearch::default();
    while let Some(object) = pending.pop() {
        if !store.contains(&object)? {
            continue;
        }
        let info = store.info(&object)?;
        for input in store
            .cache()
            .provenance(&object)
            .inputs
            .into_iter()
            .chain(info.references.iter().cloned())
        {
            if seen.insert(input.clone()) {
                pending.push(input);
            }
        }
        if selected.contains(&object)
            || !rules.may_upload_unrequested(&info)
            || privacy.exclude_if_built_from_private(&info)?
            || privacy.exclude_if_closure_is_private(&object)?
        {
            continue;
        }
        let is_obstacle = |member: &ObjectInfo| {
            Ok(!selected.contains(&member.path) && rules.needs_request(member))
        };
        if unrequested_search.find(store, &object, is_obstacle)?.is_none() {
            selected.extend(store.closure([&object])?);
        }
    }
    Ok(selected)
}

/// Decides by an object's kind whether it may be uploaded even though the user has not asked for it.
struct UploadRules<'a> {
    store: &'a Store,
    /// The outputs of all cached results in the store.
    cached_outputs: BTreeSet<&'a StorePath>,
    options: PushOptions,
}

impl UploadRules<'_> {
    /// Returns whether an object may be uploaded even if it is not in the closure of a requested object.
    fn may_upload_unrequested(&self, info: &ObjectInfo) -> bool {
        let is_cached_output = self.cached_outputs.contains(&info.path);
        if self.is_download(info) {
            // Debian's own packages are on every mirror, so uploading them would gain nothing.
            let is_debian_package = info.path.name().ends_with(".deb") && !is_cached_output;
            return self.options.downloads && info.deriver.is_some() && !is_debian_package;
        }
        if info.deriver.is_some() {
            return true;
        }
        if is_snapshot(info) { self.options.snapshots } else { is_cached_output }
    }

    /// Returns whether an object, such as a source or a download, is uploaded only if it is in the closure
    /// of a requested object. A build input that refers to such an object is skipped.
    fn needs_request(&self, info: &ObjectInfo) -> bool {
        let is_text = matches!(content_address(info), Some(CAHash::Text(_)));
        let is_wanted_snapshot = is_snapshot(info) && self.options.snapshots;
        !(self.options.downloads
            || is_text
            || is_wanted_snapshot
            || self.may_upload_unrequested(info))
    }

    fn is_download(&self, info: &ObjectInfo) -> bool {
        let Some(deriver) = &info.deriver else {
            return matches!(content_address(info), Some(CAHash::Flat(_)));
        };
        let Ok(derivation) = self.store.read_derivation(deriver) else {
            // The derivation cannot be read, usually because the object came from another store. Assume
            // that a content-addressed object with no references is a download.
            return info.content_address.is_some() && info.references.is_empty();
        };
        derivation.outputs.values().any(|output| matches!(output, DerivationOutput::Fixed(_)))
            || COPYING_BUILDERS.iter().any(|builder| derivation.builder == *builder)
    }
}

fn is_snapshot(info: &ObjectInfo) -> bool {
    info.path.name().starts_with("snapshot-")
}

fn content_address(info: &ObjectInfo) -> Option<CAHash> {
    CAHash::parse(info.content_address.as_ref()?).ok()
}

/// Traces the files that Git ignores from sources to the objects that depend on them. Below, a source is
/// *private* if it contains such a file, and so is a built object into which such a file was copied.
struct PrivacyCheck<'a> {
    store: &'a Store,
    /// The private sources, each with its ignored files.
    private_sources: BTreeMap<StorePath, IgnoredFiles>,
    /// Finds a private source that a derivation is built from. This search follows derivers too, because
    /// the derivation of a root file system lists built objects among its sources. An example is the output
    /// of `pkgs.localDeb`, which holds a copy of the user's `.deb` file.
    source_search: ClosureSearch,
    /// Finds a private object in a closure.
    closure_search: ClosureSearch,
    /// For each private object that has been found, a phrase that says why it is private.
    reasons: HashMap<StorePath, String>,
    /// Caches the results of [`ignored_digests`](Self::ignored_digests).
    digests_by_source: HashMap<StorePath, HashSet<Digest>>,
    /// The objects that have been excluded from the push, each with the reason.
    left_out: BTreeMap<StorePath, String>,
}

impl<'a> PrivacyCheck<'a> {
    fn new(store: &'a Store, private_sources: BTreeMap<StorePath, IgnoredFiles>) -> Self {
        Self {
            store,
            private_sources,
            source_search: ClosureSearch { follows_derivers: true, ..ClosureSearch::default() },
            closure_search: ClosureSearch::default(),
            reasons: HashMap::new(),
            digests_by_source: HashMap::new(),
            left_out: BTreeMap::new(),
        }
    }

    /// Excludes `object` if its closure has a private object, and returns whether it was excluded.
    fn exclude_if_closure_is_private(&mut self, object: &StorePath) -> Result<bool> {
        if self.private_sources.is_empty() {
            return Ok(false);
        }
        // The search is taken out of `self` for the call, because its predicate needs `self` too.
        let mut search = mem::take(&mut self.closure_search);
        let private = search.find(self.store, object, |info| self.is_private(info))?;
        self.closure_search = search;
        let Some(private) = private else { return Ok(false) };
        if private != *object {
            self.left_out.insert(object.clone(), format!("it refers to {}", private.name()));
        }
        self.left_out.insert(private.clone(), self.reasons[&private].clone());
        Ok(true)
    }

    /// Excludes an object if it was built from a private source, and returns whether it was excluded. This
    /// stricter rule is for objects that were not requested, because a build can put its source into its
    /// output in any form.
    fn exclude_if_built_from_private(&mut self, info: &ObjectInfo) -> Result<bool> {
        let Some(source) = self.private_source_of(info)? else { return Ok(false) };
        let reason = format!("it was built from {}", self.describe(&source));
        self.left_out.entry(info.path.clone()).or_insert(reason);
        Ok(true)
    }

    /// Returns whether an object is a private source, or has an exact copy of an ignored file from one.
    fn is_private(&mut self, info: &ObjectInfo) -> Result<bool> {
        let object = &info.path;
        if self.private_sources.contains_key(object) {
            let is_marked = self.private_sources[object] == IgnoredFiles::for_private_marker();
            let verb = if is_marked { "may contain" } else { "is a copy of" };
            self.reasons.insert(object.clone(), format!("it {verb} {}", self.describe(object)));
            return Ok(true);
        }
        if self.private_source_of(info)?.is_none() {
            return Ok(false);
        }
        let tree = self.store.tree(object)?;
        for source in self.store.closure(&info.deriver)? {
            if !self.private_sources.contains_key(&source) {
                continue;
            }
            // The data that the marker stands for is not in any file, so a copy of it cannot be recognised.
            if source.name() == PRIVATE_MARKER_NAME {
                self.reasons
                    .insert(object.clone(), format!("it may contain {}", self.describe(&source)));
                return Ok(true);
            }
            if !self.digests_by_source.contains_key(&source) {
                self.digests_by_source.insert(source.clone(), self.ignored_digests(&source)?);
            }
            let digests = &self.digests_by_source[&source];
            let is_copy = |index: &u32| match &tree.entry(*index).kind {
                EntryKind::File { digest, .. } => digests.contains(digest),
                _ => false,
            };
            if let Some(index) = (0..tree.count()).find(is_copy) {
                let file = tree.path_under(Path::new(object.name()), index);
                self.reasons.insert(
                    object.clone(),
                    format!("{} comes from {}", file.display(), self.describe(&source)),
                );
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns a private source that an object was built from, directly or indirectly.
    fn private_source_of(&mut self, info: &ObjectInfo) -> Result<Option<StorePath>> {
        let Some(deriver) = &info.deriver else { return Ok(None) };
        if self.private_sources.is_empty() || !self.store.contains(deriver)? {
            return Ok(None);
        }
        self.source_search
            .find(self.store, deriver, |input| Ok(self.private_sources.contains_key(&input.path)))
    }

    /// Returns the digests of a source's ignored files. Empty files are left out, and so are files whose
    /// contents the source also has in a file that is not ignored.
    fn ignored_digests(&self, source: &StorePath) -> Result<HashSet<Digest>> {
        let tree = self.store.tree(source)?;
        let ignored_paths: HashSet<_> =
            self.private_sources[source].paths.iter().map(Path::new).collect();
        let mut ignored = HashSet::new();
        let mut public = HashSet::new();
        for (index, entry) in (0..).zip(tree.entries()) {
            if let EntryKind::File { size: 1.., digest, .. } = entry.kind {
                if tree.path(index).ancestors().any(|path| ignored_paths.contains(path)) {
                    ignored.insert(digest);
                } else {
                    public.insert(digest);
                }
            }
        }
        Ok(&ignored - &public)
    }

    /// Names a private source by its path on the host, and says which of its files are ignored.
    fn describe(&self, source: &StorePath) -> String {
        let ignored = &self.private_sources[source];
        if *ignored == IgnoredFiles::for_private_marker() {
            return "a Compose file's variables or secrets, or the files of an image that is not in Git".into();
        }
        let origin = ignored.origin.display();
        match &ignored.error {
            Some(error) => format!("{origin}, which may hold files that Git ignores ({error})"),
            None if ignored.is_whole_source() => format!("{origin}, which Git ignores"),
            None => format!("{origin}, which holds files that Git ignores ({})", ignored.summary()),
        }
    }
}

/// Searches closures for an object that satisfies a predicate. The answers are kept, so each object is
/// visited only once over all searches.
#[derive(Default)]
struct ClosureSearch {
    /// If set, the search also goes from each built object to the derivation that built it.
    follows_derivers: bool,
    /// For each object that has been visited, a match in its closure, if there is one.
    matches: HashMap<StorePath, Option<StorePath>>,
}

impl ClosureSearch {
    /// Returns an object in the closure of `start` for which `predicate` holds.
    fn find(
        &mut self,
        store: &Store,
        start: &StorePath,
        mut predicate: impl FnMut(&ObjectInfo) -> Result<bool>,
    ) -> Result<Option<StorePath>> {
        // This is a depth-first search in post-order. Each object is popped twice: first to push its
        // children, and then to combine their answers.
        let mut stack = vec![start.clone()];
        let mut expanded = HashSet::new();
        while let Some(object) = stack.pop() {
            if self.matches.contains_key(&object) {
                continue;
            }
            let info = store.info(&object)?;
            let deriver = match &info.deriver {
                Some(deriver) if self.follows_derivers && store.contains(deriver)? => Some(deriver),
                _ => None,
            };
            let mut children =
                info.references.iter().chain(deriver).filter(|child| **child != object);
            // An object is expanded only once, so the search ends even if derivers form a cycle.
            if expanded.insert(object.clone()) {
                stack.push(object.clone());
                stack.extend(children.filter(|child| !expanded.contains(*child)).cloned());
            } else if predicate(&info)? {
                self.matches.insert(object.clone(), Some(object));
            } else {
                let found = children.find_map(|child| self.matches.get(child)?.clone());
                self.matches.insert(object, found);
            }
        }
        Ok(self.matches[start].clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::{TestStore, store_path};

    fn with_build_inputs() -> PushOptions {
        PushOptions { build_inputs: true, ..PushOptions::default() }
    }

    fn names<'a>(objects: impl IntoIterator<Item = &'a StorePath>) -> String {
        Vec::from_iter(objects.into_iter().map(StorePath::name).collect::<BTreeSet<_>>()).join(" ")
    }

    /// Checks the names of the objects that a push of `requested` uploads, and of those that it leaves out.
    #[track_caller]
    fn check(
        store: &Store,
        requested: &[&StorePath],
        options: PushOptions,
        uploaded: &str,
        left_out: &str,
    ) {
        let requested: Vec<_> = requested.iter().copied().cloned().collect();
        let selection = select(store, &requested, options).unwrap();
        assert_eq!(names(&selection.objects), uploaded);
        assert_eq!(names(selection.left_out.keys()), left_out);
    }

    /// Adds a source that Git ignores as a whole.
    fn add_private_source(store: &TestStore, name: &str, contents: &str) -> StorePath {
        let source = store.add_source(name, contents);
        let ignored = IgnoredFiles { origin: name.into(), paths: vec!["".into()], error: None };
        IgnoredFilesTable::new(store).set(&source, &ignored).unwrap();
        source
    }

    #[test]
    fn build_inputs_are_uploaded_but_their_sources_are_not() {
        let store = TestStore::new();
        let source = store.add_source("source", "code");
        let library = store.add_built("library", "", &[], &[]);
        let compiler = store.add_built("compiler", "", &[], &[]);
        let wrapper = store.add_built("wrapper", "", &[&source], &[]);
        let app = store.add_built("app", "", &[&library], &[&source, &compiler, &wrapper]);
        check(&store, &[&app], PushOptions::default(), "app library", "");
        check(&store, &[&app], with_build_inputs(), "app compiler library", "");
        let with_downloads = PushOptions { downloads: true, ..with_build_inputs() };
        check(&store, &[&app], with_downloads, "app compiler library source wrapper", "");
    }

    #[test]
    fn snapshots_are_uploaded_only_on_request() {
        let store = TestStore::new();
        let snapshot = store.add_source("snapshot-boot", "RAM");
        store.cache().add_object(&store_path("key"), &snapshot).unwrap();
        let report = store.add_built("report", "", &[], &[&snapshot]);
        check(&store, &[&report], PushOptions { all: true, ..with_build_inputs() }, "report", "");
        check(
            &store,
            &[&report],
            PushOptions { snapshots: true, ..with_build_inputs() },
            "report snapshot-boot",
            "",
        );
    }

    #[test]
    fn a_result_is_uploaded_only_with_its_outputs() {
        let store = TestStore::new();
        let outputs = ["first", "second"].map(|name| store.add_built(name, "", &[], &[]));
        for output in &outputs {
            store
                .cache()
                .add_object(&store_path(&format!("key-{}", output.name())), output)
                .unwrap();
        }
        assert_eq!(
            names(select(&store, &outputs[..1], with_build_inputs()).unwrap().results.keys()),
            "key-first"
        );
        let all = PushOptions { all: true, ..with_build_inputs() };
        assert_eq!(names(select(&store, &[], all).unwrap().results.keys()), "key-first key-second");
    }

    #[test]
    fn an_object_that_refers_to_an_ignored_file_is_left_out() {
        let store = TestStore::new();
        let secret = add_private_source(&store, "secret", "password");
        let app = store.add_built("app", "", &[&secret], &[]);
        check(&store, &[&app], with_build_inputs(), "", "app secret");
        check(
            &store,
            &[&app],
            PushOptions { ignored: true, ..with_build_inputs() },
            "app secret",
            "",
        );
    }

    #[test]
    fn an_object_built_from_an_ignored_file_needs_a_request_and_must_not_contain_the_file() {
        let store = TestStore::new();
        let secret = add_private_source(&store, "secret", "password");
        let copy = store.add_built("copy", "password", &[], &[&secret]);
        let derived = store.add_built("derived", "other contents", &[], &[&secret]);
        let app = store.add_built("app", "", &[], &[&derived]);
        check(&store, &[&copy], with_build_inputs(), "", "copy");
        check(&store, &[&derived], with_build_inputs(), "derived", "");
        check(&store, &[&app], with_build_inputs(), "app", "derived");
    }
}
