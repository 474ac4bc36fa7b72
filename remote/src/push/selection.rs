//! Chooses the objects that a push sends, and keeps private ones out of the cache.
//!
//! The objects that are asked for go with all that they refer to. What they were built with goes
//! too, as long as that takes no further source or download along. Files that Git ignores stay
//! local, and so does every object that refers to them: a cache has to hold whole closures.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::Path;

use store_core::{
    CAHash, Digest, IgnoredFiles, Kind, ObjectInfo, Output, Result, Store, StorePath,
};

/// The builtins whose outputs are folders of `.deb` files that were downloaded or given.
const DEB_COPIERS: [&str; 2] = ["builtin:debian-gather", "builtin:debian-local"];

/// What goes with the objects that are named, besides all that they refer to.
#[derive(Clone, Copy, Default)]
pub struct Selection {
    /// The packages and root file systems used to build the objects, and a test's passed cases.
    pub build_inputs: bool,
    /// A test's machines, which hold their guests' RAM.
    pub snapshots: bool,
    /// Every result that the store remembers.
    pub all: bool,
    /// The downloads used to build the objects, and the build inputs that refer to other sources.
    pub downloads: bool,
    /// Sources that hold files which Git ignores, and the objects that depend on those.
    pub ignored: bool,
    /// Also what the cache seems to have.
    pub force: bool,
}

#[derive(Default)]
pub(super) struct Chosen {
    pub objects: BTreeSet<StorePath>,
    /// The objects that stay local because of files that Git ignores, each with the reason.
    pub left_out: BTreeMap<StorePath, String>,
}

/// `remembered` has the outputs of all realisations.
pub(super) fn choose(
    store: &Store,
    paths: &[StorePath],
    remembered: &BTreeSet<&StorePath>,
    selection: Selection,
) -> Result<Chosen> {
    let ignored = if selection.ignored { BTreeMap::new() } else { store.all_ignored_files()? };
    let rules = Rules { store, remembered, selection, ignored };
    let mut privacy = Privacy {
        sources: ClosureSearch { follows_derivers: true, ..ClosureSearch::default() },
        holders: ClosureSearch::default(),
        reasons: HashMap::new(),
        contents: HashMap::new(),
    };
    let mut chosen = Chosen::default();

    let mut asked = paths.to_vec();
    for path in remembered.iter().filter(|_| selection.all) {
        if store.contains(path)? && rules.is_pushable_alone(&store.info(path)?) {
            asked.push((*path).clone());
        }
    }
    let mut sent = Vec::new();
    for path in &asked {
        if !privacy.leaves_out(&rules, path, &mut chosen)? {
            sent.push(path);
        }
    }
    chosen.objects = store.closure(sent)?;

    // Also visit the build inputs of objects that are not uploaded, because those inputs, such as root
    // file systems, may still be uploaded.
    let mut pending =
        Vec::from_iter(store.closure(&asked)?.into_iter().filter(|_| selection.build_inputs));
    let mut seen: HashSet<_> = pending.iter().cloned().collect();
    let mut unrequested = ClosureSearch::default();
    while let Some(path) = pending.pop() {
        if !store.contains(&path)? {
            continue;
        }
        let info = store.info(&path)?;
        let next = store.trail(&path).inputs.into_iter().chain(info.references.iter().cloned());
        pending.extend(next.filter(|it| seen.insert(it.clone())));
        if chosen.objects.contains(&path) || !rules.is_pushable_alone(&info) {
            continue;
        }
        if let Some(source) = privacy.built_from(&rules, &info)? {
            // A build can put its source into its output in any form.
            let reason = format!("it was built from {}", rules.describe(&source));
            chosen.left_out.entry(path).or_insert(reason);
        } else if !privacy.leaves_out(&rules, &path, &mut chosen)? {
            let needs_request =
                |it: &ObjectInfo| Ok(!chosen.objects.contains(&it.path) && rules.needs_request(it));
            if unrequested.find(store, &path, needs_request)?.is_none() {
                chosen.objects.extend(store.closure([&path])?);
            }
        }
    }
    Ok(chosen)
}

struct Rules<'a> {
    store: &'a Store,
    remembered: &'a BTreeSet<&'a StorePath>,
    selection: Selection,
    ignored: BTreeMap<StorePath, IgnoredFiles>,
}

impl Rules<'_> {
    /// Whether an object may be uploaded even if it is not in the closure of a requested object.
    fn is_pushable_alone(&self, info: &ObjectInfo) -> bool {
        let path = &info.path;
        if self.is_download(info) {
            // Debian's packages are on every mirror.
            let is_debian = path.name().ends_with(".deb") && !self.remembered.contains(path);
            return self.selection.downloads && info.deriver.is_some() && !is_debian;
        }
        match info.deriver {
            Some(_) => true,
            None if path.name().starts_with("snapshot-") => self.selection.snapshots,
            None => self.remembered.contains(path),
        }
    }

    /// Whether an object, such as a source or a download, is uploaded only if it is in the closure of a
    /// requested object. A build input that refers to such an object is skipped.
    fn needs_request(&self, info: &ObjectInfo) -> bool {
        let is_text = matches!(address(info), Some(CAHash::Text(_)));
        let is_snapshot = info.path.name().starts_with("snapshot-") && self.selection.snapshots;
        !(self.selection.downloads || is_text || is_snapshot || self.is_pushable_alone(info))
    }

    fn is_download(&self, info: &ObjectInfo) -> bool {
        let Some(deriver) = &info.deriver else {
            return matches!(address(info), Some(CAHash::Flat(_)));
        };
        match self.store.read_derivation(deriver) {
            Ok(derivation) => {
                derivation.outputs.values().any(|output| matches!(output, Output::Fixed(_)))
                    || DEB_COPIERS.iter().any(|builder| derivation.builder == *builder)
            }
            // The derivation cannot be read, usually because the object came from another store. Assume
            // that a content-addressed object with no references is a download.
            Err(_) => info.content_address.is_some() && info.references.is_empty(),
        }
    }

    /// Names a source that holds ignored files, and says which those are.
    fn describe(&self, source: &StorePath) -> String {
        let ignored = &self.ignored[source];
        let origin = ignored.origin.display();
        match &ignored.error {
            Some(error) => format!("{origin}, which may hold files that Git ignores ({error})"),
            None if ignored.is_whole_source() => format!("{origin}, which Git ignores"),
            None => format!("{origin}, which holds files that Git ignores ({})", ignored.summary()),
        }
    }

    /// Returns the digests of a source's ignored files, except empty files and contents that the source
    /// also has in a file that is not ignored.
    fn ignored_contents(&self, source: &StorePath) -> Result<HashSet<Digest>> {
        let tree = self.store.tree(source)?;
        let paths: HashSet<_> = self.ignored[source].paths.iter().map(Path::new).collect();
        let (mut private, mut public) = (HashSet::new(), HashSet::new());
        for (position, entry) in (0..).zip(tree.entries()) {
            if let Kind::File { size: 1.., digest, .. } = entry.kind {
                if tree.path(position).ancestors().any(|path| paths.contains(path)) {
                    private.insert(digest);
                } else {
                    public.insert(digest);
                }
            }
        }
        Ok(&private - &public)
    }
}

fn address(info: &ObjectInfo) -> Option<CAHash> {
    CAHash::parse(info.content_address.as_ref()?).ok()
}

/// Follows files that Git ignores from sources to the objects that depend on them.
struct Privacy {
    /// For derivations, a source with ignored files that they are built from. This search follows
    /// derivers too, because the recipe of a root file system has built objects as its sources, such as
    /// the copy of a `localDeb`.
    sources: ClosureSearch,
    /// For objects, one in their closure that holds ignored files.
    holders: ClosureSearch,
    /// Why each of those holders is private.
    reasons: HashMap<StorePath, String>,
    contents: HashMap<StorePath, HashSet<Digest>>,
}

impl Privacy {
    /// Says whether an object has to stay local, and if so enters the reason in `chosen`.
    fn leaves_out(&mut self, rules: &Rules, path: &StorePath, chosen: &mut Chosen) -> Result<bool> {
        if rules.ignored.is_empty() {
            return Ok(false);
        }
        let mut holders = std::mem::take(&mut self.holders);
        let holder = holders.find(rules.store, path, |info| self.holds_ignored(rules, info))?;
        self.holders = holders;
        let Some(holder) = holder else { return Ok(false) };
        if holder != *path {
            chosen.left_out.insert(path.clone(), format!("it refers to {}", holder.name()));
        }
        chosen.left_out.insert(holder.clone(), self.reasons[&holder].clone());
        Ok(true)
    }

    /// Whether an object is a source with ignored files, or a build has copied such a file into it.
    fn holds_ignored(&mut self, rules: &Rules, info: &ObjectInfo) -> Result<bool> {
        let path = &info.path;
        if rules.ignored.contains_key(path) {
            self.reasons.insert(path.clone(), format!("it is a copy of {}", rules.describe(path)));
            return Ok(true);
        }
        if self.built_from(rules, info)?.is_none() {
            return Ok(false);
        }
        let (tree, inputs) = (rules.store.tree(path)?, rules.store.closure(&info.deriver)?);
        for source in inputs.iter().filter(|input| rules.ignored.contains_key(input)) {
            if !self.contents.contains_key(source) {
                self.contents.insert(source.clone(), rules.ignored_contents(source)?);
            }
            let is_copy = |position: &u32| match &tree.entry(*position).kind {
                Kind::File { digest, .. } => self.contents[source].contains(digest),
                _ => false,
            };
            if let Some(position) = (0..tree.count()).find(is_copy) {
                let file = tree.path_under(Path::new(path.name()), position);
                let reason = format!("{} comes from {}", file.display(), rules.describe(source));
                self.reasons.insert(path.clone(), reason);
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A source with ignored files that an object was built from, however indirectly.
    fn built_from(&mut self, rules: &Rules, info: &ObjectInfo) -> Result<Option<StorePath>> {
        match &info.deriver {
            Some(deriver) if !rules.ignored.is_empty() && rules.store.contains(deriver)? => {
                let is_private = |it: &ObjectInfo| Ok(rules.ignored.contains_key(&it.path));
                self.sources.find(rules.store, deriver, is_private)
            }
            _ => Ok(None),
        }
    }
}

/// Searches closures for an object with some property, and visits each object once in all.
#[derive(Default)]
struct ClosureSearch {
    /// Also go from each built object to the derivation that built it.
    follows_derivers: bool,
    /// For each object that has been visited, the match in its closure.
    found: HashMap<StorePath, Option<StorePath>>,
}

impl ClosureSearch {
    fn find(
        &mut self,
        store: &Store,
        top: &StorePath,
        mut matches: impl FnMut(&ObjectInfo) -> Result<bool>,
    ) -> Result<Option<StorePath>> {
        let (mut pending, mut expanded) = (vec![top.clone()], HashSet::new());
        while let Some(path) = pending.pop() {
            if self.found.contains_key(&path) {
                continue;
            }
            let info = store.info(&path)?;
            let mut deriver = info.deriver.as_ref().filter(|_| self.follows_derivers);
            if let Some(derivation) = deriver
                && !store.contains(derivation)?
            {
                deriver = None;
            }
            let others = || info.references.iter().chain(deriver).filter(|it| **it != path);
            // An object is expanded only once, so that derivers which form a cycle end the search too.
            if expanded.insert(path.clone()) {
                pending.push(path.clone());
                pending.extend(others().filter(|it| !expanded.contains(*it)).cloned());
            } else if matches(&info)? {
                self.found.insert(path.clone(), Some(path));
            } else {
                let found = others().find_map(|it| self.found.get(it)?.clone());
                self.found.insert(path, found);
            }
        }
        Ok(self.found[top].clone())
    }
}
