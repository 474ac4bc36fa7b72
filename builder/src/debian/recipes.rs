//! Writes the derivations that download, unpack and install pinned packages.
//!
//! A root is not the same bit for bit each time, so these are input-addressed: its path follows from
//! the hashes of its packages, and that path is what enters other keys.

use std::collections::BTreeMap;

use store_core::{CAHash, Derivation, Error, Modulo, NixHash, Output, Result, StorePath, Text};

use super::lock::Names;
use super::package::Package;
use super::wanted::parse_names;
use super::{Debian, Wanted, archive, download, held, install, local};

/// A derivation with one output, whose path is known.
#[derive(Clone)]
pub(crate) struct Recipe {
    pub path: StorePath,
    pub output: StorePath,
    modulo: Modulo,
}

type Packages = BTreeMap<String, Package>;

/// Derivations on their way into the store.
#[derive(Default)]
struct Batch(Vec<Text>);

impl Debian {
    /// The recipe that stands for a derivation of the library's whose contents depend on the lock:
    /// `builtin:debian-root` for the root that its inputs want, or `builtin:debian-tree` for the
    /// bare files of `packages` and their dependencies, as far as their names start with `only`.
    pub(crate) fn stand_in(
        &self,
        derivation: &Derivation,
        wanted: impl FnOnce() -> Result<Wanted>,
    ) -> Result<Option<Recipe>> {
        let text = |name| String::from_utf8_lossy(derivation.variable(name).unwrap_or_default());
        match derivation.builder.as_slice() {
            b"builtin:debian-root" => self.root(&wanted()?).map(Some),
            b"builtin:debian-tree" => {
                let mut packages = self.resolve(&parse_names(&text("packages"))?)?;
                packages.retain(|name, _| name.starts_with(&*text("only")));
                let mut batch = Batch::default();
                let recipe = batch.unpack(&derivation.name, &packages)?;
                self.store.add_texts(&batch.0).map(|()| Some(recipe))
            }
            _ => Ok(None),
        }
    }

    /// The root that has the base and these packages, resolved as one set.
    pub(crate) fn root(&self, wanted: &Wanted) -> Result<Recipe> {
        if let Some(recipe) = held(&self.roots).get(wanted) {
            return Ok(recipe.clone());
        }
        let local = local::controls(&self.store, &wanted.local)?;
        let mut packages = self.resolve_with(&wanted.names(), &local)?;
        packages.retain(|name, _| !local.contains_key(name));
        let base = self.resolve(&Names::new())?;
        let mut below = (!wanted.is_empty()).then(|| (Wanted::default(), base.clone()));
        if let Some(group) = wanted.shared() {
            let shared = self.resolve(group)?;
            // Beside other packages, apt may meet the group's dependencies in another way.
            if shared.keys().all(|name| packages.contains_key(name)) {
                below = Some((Wanted::group(group.clone()), shared));
            }
        }
        let (parent, present) = match below {
            Some((wanted, packages)) => (Some(self.root(&wanted)?), packages),
            None => (None, Packages::new()),
        };
        let recipe = match (parent, without(packages, &present)) {
            (Some(parent), added) if added.is_empty() && local.is_empty() => parent,
            (parent, added) => {
                let mut batch = Batch::default();
                let fakeroot = without(self.resolve(&Names::from(["fakeroot".into()]))?, &base);
                let fakeroot = batch.unpack("fakeroot", &fakeroot)?;
                let names = wanted.names();
                let name =
                    layer_name(local.keys().chain(names.iter().filter(|n| added.contains_key(*n))));
                let debs = batch.downloads(&added)?;
                let mut derivation = builtin(&name, install::BUILTIN, Output::Deferred);
                derivation.env.insert("script".into(), install::SCRIPT.into());
                derivation.env.insert("preload".into(), install::CREATOR_SOURCE.into());
                if !local.is_empty() {
                    let script = [install::LOCAL_SCRIPT, install::SCRIPT].concat();
                    let paths: Vec<_> = wanted.local.iter().map(StorePath::to_string).collect();
                    derivation.env.insert("script".into(), script.into());
                    derivation.env.insert("local".into(), paths.join(" ").into());
                    derivation.input_sources.clone_from(&wanted.local);
                }
                let inputs =
                    [("debs", &debs[..]), ("fakeroot", &[fakeroot]), ("parent", parent.as_slice())];
                let recipe = batch.add(derivation, &inputs)?;
                self.store.add_texts(&batch.0)?;
                recipe
            }
        };
        held(&self.roots).insert(wanted.clone(), recipe.clone());
        Ok(recipe)
    }
}

impl Batch {
    fn unpack(&mut self, name: &str, packages: &Packages) -> Result<Recipe> {
        let debs = self.downloads(packages)?;
        self.add(builtin(name, archive::BUILTIN, Output::Deferred), &[("debs", &debs)])
    }

    fn downloads(&mut self, packages: &Packages) -> Result<Vec<Recipe>> {
        let downloads = packages.iter().map(|(name, package)| {
            let hash =
                NixHash::parse(&format!("sha256:{}", package.sha256)).map_err(Error::input)?;
            // A store path cannot hold these two.
            let name = format!("{name}_{}.deb", package.version.replace([':', '~'], "-"));
            let mut derivation =
                builtin(&name, download::BUILTIN, Output::Fixed(CAHash::Flat(hash)));
            derivation.env.insert("file".into(), package.file.as_str().into());
            derivation.env.insert("size".into(), package.size.to_string().into());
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
    packages.retain(|name, _| !others.contains_key(name));
    packages
}

fn layer_name<'a>(wanted: impl Iterator<Item = &'a String>) -> String {
    let names: Vec<_> = wanted.map(String::as_str).collect();
    match names.len() {
        0 => "debian-base".into(),
        1..=3 => format!("debian-{}", names.join("_")),
        count => format!("debian-{}_and-{}-more", names[..2].join("_"), count - 2),
    }
}
