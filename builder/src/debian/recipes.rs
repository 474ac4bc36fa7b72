//! Writes the derivations that download, unpack and install pinned packages.
//!
//! A root is not the same bit for bit each time, so these are input-addressed: its path follows from
//! the hashes of its packages, and that path is what enters other keys.

use std::collections::{BTreeMap, BTreeSet};

use store_core::{
    CAHash, Derivation, Error, ErrorCategory, Modulo, NixHash, Output, Result, StorePath, Text,
};

use super::control::Controls;
use super::lock::{Names, Packages};
use super::repository::Repositories;
use super::wanted::parse_names;
use super::{Debian, Wanted, archive, available, download, held, install, layers, local, request};

/// A derivation with one output, whose path is known.
#[derive(Clone)]
pub(crate) struct Recipe {
    pub path: StorePath,
    pub output: StorePath,
    modulo: Modulo,
}

/// Derivations on their way into the store.
#[derive(Default)]
struct Batch(Vec<Text>);

impl Debian {
    /// The recipe that stands for a derivation of the library's whose contents depend on the lock.
    /// `wanted` says what some of its inputs want.
    ///
    /// | Builder | Stands for |
    /// |---|---|
    /// | `debian-root` | The root that `contents` wants, given the answers in `selections` |
    /// | `debian-tree` | The bare files of `packages`, of what `contents` wants, and of their dependencies, as far as their names start with a word of `only` |
    /// | `debian-available` | A repository of what `contents` wants |
    pub(crate) fn stand_in(
        &self,
        derivation: &Derivation,
        mut wanted: impl FnMut(&BTreeSet<StorePath>) -> Result<Wanted>,
    ) -> Result<Option<Recipe>> {
        let text = |name| String::from_utf8_lossy(derivation.variable(name).unwrap_or_default());
        let mut wanted_by = |variable| {
            let (text, inputs) = (text(variable), derivation.input_sources.iter());
            wanted(&inputs.filter(|input| text.contains(&input.to_basename())).cloned().collect())
        };
        let (wanted, packages, builder) = match derivation.builder.as_slice() {
            b"builtin:debian-root" => {
                let mut wanted = wanted_by("contents")?;
                wanted.selections = text("selections").replace("\r\n", "\n");
                return self.root(&wanted).map(Some);
            }
            b"builtin:debian-tree" => {
                let (wanted, only) = (self.substitute(wanted_by("contents")?)?, text("only"));
                let names = &wanted.names() | &parse_names(&text("packages"))?;
                let mut packages = self.packages_of(&names, &wanted)?;
                packages.retain(|name, _| only.split(' ').any(|start| name.starts_with(start)));
                (wanted, packages, archive::BUILTIN)
            }
            b"builtin:debian-available" => {
                let mut wanted = self.substitute(wanted_by("contents")?)?;
                // The machine has those of the base already.
                let (base, names) = (self.resolve(&Names::new())?, wanted.names());
                wanted.chosen.retain(|file, _| {
                    let name = file.trim_end_matches(".deb");
                    names.contains(name) || !base.contains_key(name)
                });
                let packages = self.available(&wanted, &wanted_by("beside")?)?;
                (wanted, packages, available::BUILTIN)
            }
            _ => return Ok(None),
        };
        let mut batch = Batch::default();
        let recipe = batch.with_files(
            builtin(&derivation.name, builder, Output::Deferred),
            &packages,
            &wanted,
            &[],
        )?;
        self.store.add_texts(&batch.0).map(|()| Some(recipe))
    }

    /// The root that has the base and these packages, resolved as one set.
    pub(crate) fn root(&self, wanted: &Wanted) -> Result<Recipe> {
        if !wanted.substitutes.is_empty() {
            return self.root(&self.substitute(wanted.clone())?);
        }
        if let Some(recipe) = held(&self.roots).get(wanted) {
            return Ok(recipe.clone());
        }
        let names = wanted.names();
        // First, so that an error names what the user has asked for.
        let packages = self.packages_of(&names, wanted)?;
        let base = self.resolve(&Names::new())?;
        let mut below = (!wanted.is_empty()).then(|| (Wanted::default(), base));
        if let Some(group) = wanted.shared() {
            let shared = self.resolve(group)?;
            // Beside other packages, apt may meet the group's dependencies in another way.
            if shared.keys().all(|name| packages.contains_key(name)) {
                below = Some((Wanted::group(group.clone()), shared));
            }
        }
        let (mut parent, present) = match below {
            Some((wanted, packages)) => (Some(self.root(&wanted)?), packages),
            None => (None, Packages::new()),
        };
        let mut added = without(packages, &present);
        if parent.is_some() && wanted.repositories.is_empty() {
            // A group is one layer, which other roots share.
            let large = match wanted.is_one_group() {
                true => Packages::new(),
                false => layers::large(&names, &added, &present),
            };
            if !large.is_empty() {
                let mut debians = wanted.clone();
                (debians.local, debians.chosen) = Default::default();
                parent = Some(self.layer(parent, &large, &debians)?);
                added = without(added, &large);
            }
            // The answers count for packages that a guest installs, too.
            let has_answers = wanted.selections.is_empty() || !large.is_empty();
            if added.is_empty() && !wanted.has_own() && has_answers {
                let recipe = parent.expect("it was just seen");
                return Ok(held(&self.roots).entry(wanted.clone()).or_insert(recipe).clone());
            }
        }
        let recipe = self.layer(parent, &added, wanted)?;
        Ok(held(&self.roots).entry(wanted.clone()).or_insert(recipe).clone())
    }

    /// Installs `added`, and the user's own packages in `wanted`.
    fn layer(&self, parent: Option<Recipe>, added: &Packages, wanted: &Wanted) -> Result<Recipe> {
        let mut batch = Batch::default();
        let fakeroot = self.resolve(&Names::from(["fakeroot".into()]))?;
        let fakeroot = without(fakeroot, &self.resolve(&Names::new())?);
        let unpack = builtin("fakeroot", archive::BUILTIN, Output::Deferred);
        let fakeroot = batch.with_files(unpack, &fakeroot, &Wanted::default(), &[])?;

        let (local, names) = (local::controls(&self.store, wanted)?, wanted.names());
        let named = local.keys().chain(names.iter().filter(|n| added.contains_key(*n)));
        let name = layer_name(named.clone(), parent.is_some());
        let mut derivation = builtin(&name, install::BUILTIN, Output::Deferred);
        let script = [
            (install::LOCAL_SCRIPT, !local.is_empty() || !wanted.repositories.is_empty()),
            (install::SELECTIONS_SCRIPT, !wanted.selections.is_empty()),
            (install::INITRD_SCRIPT, named.clone().any(|it| it.starts_with("linux-image-"))),
            (install::SCRIPT, true),
        ];
        let script: String =
            script.iter().filter(|(_, is_needed)| *is_needed).map(|it| it.0).collect();
        derivation.env.insert("script".into(), script.into());
        derivation.env.insert("preload".into(), install::CREATOR_SOURCE.into());
        if !wanted.selections.is_empty() {
            derivation.env.insert("selections".into(), format!("{}\n", wanted.selections).into());
        }
        let inputs = [("fakeroot", &[fakeroot][..]), ("parent", parent.as_slice())];
        let recipe = batch.with_files(derivation, added, wanted, &inputs)?;
        self.store.add_texts(&batch.0).map(|()| recipe)
    }

    /// What `names` lead to beside the user's own packages in `wanted`, which are not among them.
    pub(super) fn packages_of(&self, names: &Names, wanted: &Wanted) -> Result<Packages> {
        let local = local::controls(&self.store, wanted)?;
        let mut packages = self.resolve_with(names, &local, &wanted.repositories)?;
        packages.retain(|name, _| !local.contains_key(name));
        Ok(packages)
    }

    /// What a guest needs to install `wanted`. A package of the user's own may need others of
    /// those, from `beside`.
    fn available(&self, wanted: &Wanted, beside: &Wanted) -> Result<Packages> {
        let (names, own) = (wanted.names(), local::controls(&self.store, wanted)?);
        let mut all = Controls::new();
        for object in beside.local.iter().filter(|_| !own.is_empty()) {
            let mut alone = Wanted::default();
            alone.local.insert(object.clone());
            all.extend(local::controls(&self.store, &alone)?);
        }
        all.extend(own.clone());
        let with = |local: &Controls| self.resolve_with(&names, local, &wanted.repositories);
        let has_all = self.with_lock(|lock| {
            Ok(lock.installs(&request(&names, &all, &wanted.repositories)).is_some())
        })?;
        let packages = match if has_all { with(&all) } else { with(&own) } {
            Err(error) if error.category == ErrorCategory::Input && all != own => {
                with(&all).or(Err(error))
            }
            result => result,
        };
        let mut base = self.resolve(&Names::new())?;
        base.retain(|name, _| !names.contains(name));
        let mut packages = without(packages?, &base);
        packages.retain(|name, _| !own.contains_key(name));
        Ok(packages)
    }
}

impl Batch {
    /// Adds a derivation that gets the files of `packages`, and of the user's own in `wanted`.
    fn with_files(
        &mut self,
        mut derivation: Derivation,
        packages: &Packages,
        wanted: &Wanted,
        inputs: &[(&str, &[Recipe])],
    ) -> Result<Recipe> {
        if !wanted.local.is_empty() {
            let paths: Vec<_> = wanted.local.iter().map(StorePath::to_string).collect();
            derivation.env.insert("local".into(), paths.join(" ").into());
            derivation.input_sources.clone_from(&wanted.local);
        }
        if !wanted.chosen.is_empty() {
            let files = wanted.chosen.iter().map(|(file, object)| format!("{object}:{file}"));
            derivation.env.insert("chosen".into(), Vec::from_iter(files).join(" ").into());
            derivation.input_sources.extend(wanted.chosen.values().cloned());
        }
        let debs = self.downloads(packages, &wanted.repositories)?;
        self.add(derivation, &[&[("debs", &debs[..])], inputs].concat())
    }

    fn downloads(&mut self, packages: &Packages, further: &Repositories) -> Result<Vec<Recipe>> {
        let downloads = packages.iter().map(|(name, package)| {
            let hash =
                NixHash::parse(&format!("sha256:{}", package.sha256)).map_err(Error::input)?;
            // A store path cannot hold these two.
            let name = format!("{name}_{}.deb", package.version.replace([':', '~'], "-"));
            let mut derivation =
                builtin(&name, download::BUILTIN, Output::Fixed(CAHash::Flat(hash)));
            derivation.env.insert("file".into(), package.file.as_str().into());
            derivation.env.insert("size".into(), package.size.to_string().into());
            if let Some((_, from)) =
                further.iter().find(|(_, it)| Some(it.id()) == package.repository)
            {
                derivation.env.insert("url".into(), from.url.as_str().into());
                derivation.input_sources.extend(from.url.parse().ok());
            }
            self.add(derivation, &[])
        });
        downloads.collect()
    }

    /// `inputs` are variables, each with the recipes whose outputs it lists.
    fn add(&mut self, mut derivation: Derivation, inputs: &[(&str, &[Recipe])]) -> Result<Recipe> {
        let mut hashes = BTreeMap::new();
        for (variable, recipes) in inputs {
            let paths: Vec<_> = recipes.iter().map(|recipe| recipe.output.to_string()).collect();
            derivation.env.insert((*variable).into(), paths.join(" ").into());
            for recipe in *recipes {
                derivation.input_derivations.insert(recipe.path.clone(), ["out".into()].into());
                hashes.insert(&recipe.path, recipe.modulo);
            }
        }
        derivation.assign_paths(|input| Ok(hashes[input]))?;
        let aterm = derivation.to_aterm();
        let text = Text::of_derivation(derivation.path(&aterm)?, &derivation, aterm);
        let recipe = Recipe {
            path: text.path().clone(),
            output: derivation.output_path("out")?.expect("no input floats"),
            modulo: derivation.modulo(|input| Ok(hashes[input]))?,
        };
        self.0.push(text);
        Ok(recipe)
    }
}

fn builtin(name: &str, builder: &str, output: Output) -> Derivation {
    Derivation {
        name: name.to_owned(),
        outputs: [("out".to_owned(), output)].into(),
        system: "builtin".into(),
        builder: format!("builtin:{builder}").into(),
        ..Derivation::default()
    }
}

fn without(mut packages: Packages, others: &Packages) -> Packages {
    packages.retain(|name, it| others.get(name).is_none_or(|other| other.sha256 != it.sha256));
    packages
}

fn layer_name<'a>(wanted: impl Iterator<Item = &'a String>, has_parent: bool) -> String {
    let names: Vec<_> = wanted.map(String::as_str).collect();
    match names.len() {
        0 if has_parent => "debian-settings".into(),
        0 => "debian-base".into(),
        1..=3 => format!("debian-{}", names.join("_")),
        count => format!("debian-{}_and-{}-more", names[..2].join("_"), count - 2),
    }
}
