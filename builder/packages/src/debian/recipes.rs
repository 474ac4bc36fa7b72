//! Generates *recipes*: the derivations that download, unpack and install Debian packages at the versions
//! that the lock file `store.lock` pins.
//!
//! A Nix expression asks for packages through *markers*, the small store objects that `pkgs.NAME` and
//! similar functions evaluate to. A *selection* is everything that the markers in one closure ask for, and
//! a *group* is the set of package names in one marker. A marker may also hold `.deb` files: the user's own
//! *local* packages, or Debian packages that were *rebuilt* from source.
//!
//! Installing packages does not give the same bytes every time, so recipes are input-addressed. The path of
//! a root file system therefore follows from the hashes of its packages, and that path goes into the cache
//! keys of whatever uses it.
//!
//! A root file system has up to four layers, so that similar root file systems share most of the
//! installation work: the base system (Debian's essential packages and apt), one widely used group of
//! packages, the other large packages, and all the rest.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use bstr::ByteSlice;
use parking_lot::Mutex;
use store_builder::GeneratedDerivation;
use store_core::{
    CAHash, Derivation, DerivationOutput, Error, ErrorCategory, HashModulo, NixHash, Result, Store,
    StorePath, TextObject,
};

use super::control::LocalPackages;
use super::local::{self, REBUILT_DIRECTORY};
use super::package::{BinaryPackage, PackageMap, PackageNames};
use super::repository::Repositories;
use super::selection::{PackageSelection, SelectionCache};
use super::{
    DebianSource, download, install, install_request, layers, marker, offline_repository, unpack,
};

/// Generates recipes, and adds them to the store.
pub(crate) struct RecipeWriter {
    debian: Arc<DebianSource>,
    /// The recipes of the root file systems that have been generated so far.
    rootfs_cache: Mutex<HashMap<PackageSelection, Recipe>>,
}

/// A generated derivation. It has one output, whose path is known before it is built.
#[derive(Clone)]
pub(crate) struct Recipe {
    /// The path of the `.drv` file.
    path: StorePath,
    output: StorePath,
    /// Nix's "hash modulo fixed-output derivations", from which dependants compute their output paths.
    modulo: HashModulo,
}

/// Recipes that are added to the store together, which is much faster than one at a time.
#[derive(Default)]
struct RecipeBatch {
    drv_files: Vec<TextObject>,
}

/// The name of an attribute, and the recipes whose outputs that attribute lists.
type InputAttribute<'a> = (&'a str, &'a [Recipe]);

impl RecipeWriter {
    pub(crate) fn new(debian: Arc<DebianSource>) -> Self {
        Self { debian, rootfs_cache: Mutex::default() }
    }

    /// Returns the recipe to build in place of the derivation `resolved`, if that derivation has one of the
    /// builders below. The Nix code in `lib/` writes such derivations as placeholders, because their real
    /// inputs depend on the lock file. In each of them, the attribute `contents` lists objects whose
    /// closure asks for packages.
    ///
    /// | Builder | The recipe builds |
    /// |---|---|
    /// | `debian-root` | A root file system with those packages, and the debconf answers in `selections` |
    /// | `debian-tree` | The unpacked files of those packages, of the ones that `packages` names, and of their dependencies. It keeps only packages whose names start with a word of `only` |
    /// | `debian-available` | An apt repository from which those packages can be installed. `beside` lists everything else that the same machine can install |
    pub(crate) fn replacement(
        &self,
        resolved: &Derivation,
        selections: &mut SelectionCache<'_>,
    ) -> Result<Option<Recipe>> {
        let text =
            |attribute| String::from_utf8_lossy(resolved.variable(attribute).unwrap_or_default());
        let mut selection_of = |attribute| {
            let list = text(attribute);
            let inputs =
                resolved.input_sources.iter().filter(|input| list.contains(&input.to_basename()));
            selections.of_closure(&inputs.cloned().collect())
        };
        let recipe = match resolved.builder.as_slice() {
            b"builtin:debian-root" => {
                let mut selection = selection_of("contents")?;
                selection.debconf_answers = text("selections").replace("\r\n", "\n");
                self.rootfs(&selection)?
            }
            b"builtin:debian-tree" => {
                let selection = self.choose_rebuilt_files(selection_of("contents")?)?;
                let names = &selection.names() | &marker::parse_names(&text("packages"))?;
                let mut packages = self.packages_to_download(&names, &selection)?;
                let prefixes = text("only");
                packages
                    .retain(|name, _| prefixes.split(' ').any(|prefix| name.starts_with(prefix)));
                self.add_recipe(&resolved.name, unpack::BUILTIN, &packages, &selection)?
            }
            b"builtin:debian-available" => {
                let mut selection = self.choose_rebuilt_files(selection_of("contents")?)?;
                // Every machine has Debian's base system installed. So a rebuilt package of the base system
                // goes into the repository only if the user has listed it by name.
                let base = self.debian.base_packages()?;
                let names = selection.names();
                selection.rebuilt_files.retain(|file_name, _| {
                    let name = file_name.trim_end_matches(".deb");
                    names.contains(name) || !base.contains_key(name)
                });
                let packages = self.repository_packages(&selection, &selection_of("beside")?)?;
                self.add_recipe(&resolved.name, offline_repository::BUILTIN, &packages, &selection)?
            }
            _ => return Ok(None),
        };
        Ok(Some(recipe))
    }

    /// Returns the recipe of the root file system that has the base system and `selection`. apt resolves
    /// the whole selection as one set, however it is then split into layers.
    pub(crate) fn rootfs(&self, selection: &PackageSelection) -> Result<Recipe> {
        if !selection.rebuilt_markers.is_empty() {
            return self.rootfs(&self.choose_rebuilt_files(selection.clone())?);
        }
        if let Some(recipe) = self.rootfs_cache.lock().get(selection) {
            return Ok(recipe.clone());
        }
        let recipe = self.add_layers(selection)?;
        Ok(self.rootfs_cache.lock().entry(selection.clone()).or_insert(recipe).clone())
    }

    /// Generates the layers of a root file system, and returns the recipe of the top one.
    fn add_layers(&self, selection: &PackageSelection) -> Result<Recipe> {
        let names = selection.names();
        // The selection is resolved before the base system, so that an error names what the user has asked
        // for.
        let packages = self.packages_to_download(&names, selection)?;
        if selection.is_empty() {
            return self.add_layer(None, &packages, selection);
        }

        let mut lower_selection = PackageSelection::default();
        let mut installed = self.debian.base_packages()?;
        if let Some(group) = selection.shareable_group() {
            let group_packages = self.debian.resolve_names(group)?;
            // Together with other packages, apt may satisfy the group's dependencies in another way. The
            // group's layer cannot be used then.
            if group_packages.keys().all(|name| packages.contains_key(name)) {
                lower_selection = PackageSelection::of_group(group.clone());
                installed = group_packages;
            }
        }
        let mut parent = self.rootfs(&lower_selection)?;
        let mut to_install = without(packages, &installed);
        if !selection.repositories.is_empty() {
            return self.add_layer(Some(parent), &to_install, selection);
        }

        // A single group is not split, because other root file systems share it as one layer.
        let large = if selection.is_single_group() {
            PackageMap::new()
        } else {
            layers::large_packages(&names, &to_install, &installed)
        };
        if !large.is_empty() {
            let without_deb_files = PackageSelection {
                local_markers: BTreeSet::new(),
                rebuilt_files: BTreeMap::new(),
                ..selection.clone()
            };
            parent = self.add_layer(Some(parent), &large, &without_deb_files)?;
            to_install = without(to_install, &large);
        }
        // Answers for debconf need a layer even if it installs nothing, because they also apply to the
        // packages that the machine installs later.
        let has_unapplied_answers = !selection.debconf_answers.is_empty() && large.is_empty();
        if to_install.is_empty() && !selection.has_deb_files() && !has_unapplied_answers {
            return Ok(parent);
        }
        self.add_layer(Some(parent), &to_install, selection)
    }

    /// Generates the recipe of a layer on top of `parent`. The layer installs `packages`, and the `.deb`
    /// files and debconf answers of `selection`.
    fn add_layer(
        &self,
        parent: Option<Recipe>,
        packages: &PackageMap,
        selection: &PackageSelection,
    ) -> Result<Recipe> {
        let mut batch = RecipeBatch::default();
        // dpkg runs under fakeroot, which is only unpacked, so that it does not end up in the layer.
        let with_fakeroot = self.debian.resolve_names(&PackageNames::from(["fakeroot".into()]))?;
        let fakeroot = batch.add_with_debs(
            new_derivation("fakeroot", unpack::BUILTIN, DerivationOutput::Deferred),
            &without(with_fakeroot, &self.debian.base_packages()?),
            &PackageSelection::default(),
            &[],
        )?;

        let local = self.control_files(selection)?;
        let names = selection.names();
        let requested: Vec<_> = local
            .keys()
            .chain(names.iter().filter(|name| packages.contains_key(*name)))
            .map(String::as_str)
            .collect();
        let mut script = String::new();
        if !local.is_empty() || !selection.repositories.is_empty() {
            script += install::ALLOW_DOWNGRADES_SCRIPT;
        }
        if !selection.debconf_answers.is_empty() {
            script += install::DEBCONF_SCRIPT;
        }
        if requested.iter().any(|name| name.starts_with("linux-image-")) {
            script += install::ENABLE_INITRD_SCRIPT;
        }
        script += install::SCRIPT;

        let name = layer_name(&requested, parent.is_some());
        let mut derivation = new_derivation(&name, install::BUILTIN, DerivationOutput::Deferred);
        derivation.env.insert("script".into(), script.into());
        // The installation preloads a small C library into the packages' scripts. Nothing reads this
        // attribute, but it makes an edit to that library change the layer's path.
        derivation.env.insert("preload".into(), install::PRELOAD_LIBRARY_SOURCE.into());
        if !selection.debconf_answers.is_empty() {
            derivation
                .env
                .insert("selections".into(), format!("{}\n", selection.debconf_answers).into());
        }
        let inputs = [("fakeroot", &[fakeroot][..]), ("parent", parent.as_slice())];
        let recipe = batch.add_with_debs(derivation, packages, selection, &inputs)?;
        self.store().add_texts(&batch.drv_files)?;
        Ok(recipe)
    }

    /// Generates a recipe that passes `packages` and the `.deb` files of `selection` to `builtin`.
    fn add_recipe(
        &self,
        name: &str,
        builtin: &str,
        packages: &PackageMap,
        selection: &PackageSelection,
    ) -> Result<Recipe> {
        let mut batch = RecipeBatch::default();
        let recipe = batch.add_with_debs(
            new_derivation(name, builtin, DerivationOutput::Deferred),
            packages,
            selection,
            &[],
        )?;
        self.store().add_texts(&batch.drv_files)?;
        Ok(recipe)
    }

    /// Decides which of the rebuilt packages in the selection's markers to use: those for which
    /// Debian's package of the same name would be installed. This turns `rebuilt_markers` into
    /// `rebuilt_files`. A marker that is a *fallback* gives way to any other marker with the same package.
    fn choose_rebuilt_files(&self, mut selection: PackageSelection) -> Result<PackageSelection> {
        let markers = std::mem::take(&mut selection.rebuilt_markers);
        if markers.is_empty() {
            return Ok(selection);
        }
        let originals = self.packages_to_download(&selection.names(), &selection)?;
        // For each chosen file name, this has whether the file is only a fallback, and the file's digest.
        let mut chosen = BTreeMap::new();
        for marker in markers {
            let is_fallback = marker::is_fallback(self.store(), &marker);
            for (file_name, digest) in local::list_debs(self.store(), &marker, REBUILT_DIRECTORY)? {
                let name = file_name.trim_end_matches(".deb");
                if !originals.contains_key(name) {
                    continue;
                }
                if let Some(&(chosen_is_fallback, chosen_digest)) = chosen.get(&file_name) {
                    if chosen_is_fallback == is_fallback && chosen_digest != digest {
                        return Err(Error::input(format!(
                            "'{name}' is rebuilt in two ways, and a root file system can have only one"
                        )));
                    }
                    let replaces_fallback = chosen_is_fallback && !is_fallback;
                    if !replaces_fallback {
                        continue;
                    }
                }
                chosen.insert(file_name.clone(), (is_fallback, digest));
                selection.rebuilt_files.insert(file_name, marker.clone());
            }
        }
        Ok(selection)
    }

    /// Resolves `names` together with the `.deb` files and repositories of `selection`. Returns all
    /// packages of the resulting system that have to be downloaded, including those of the base system.
    fn packages_to_download(
        &self,
        names: &PackageNames,
        selection: &PackageSelection,
    ) -> Result<PackageMap> {
        let local = self.control_files(selection)?;
        let mut packages = self.debian.resolve(names, &local, &selection.repositories)?;
        packages.retain(|name, _| !local.contains_key(name));
        Ok(packages)
    }

    /// Returns the packages that a machine has to download in order to install `selection`.
    ///
    /// A local package in `selection` may depend on a local package in `alongside`, which is everything
    /// that the machine can install. The packages in `alongside` are passed to apt only if `selection`
    /// cannot be resolved without them, or if the lock file already pins `selection` together with them.
    fn repository_packages(
        &self,
        selection: &PackageSelection,
        alongside: &PackageSelection,
    ) -> Result<PackageMap> {
        let names = selection.names();
        let selected_local = self.control_files(selection)?;
        let mut all_local = LocalPackages::new();
        if !selected_local.is_empty() {
            // The markers are read one at a time, because they may hold different versions of a package.
            for marker in &alongside.local_markers {
                all_local.extend(local::read_control_files(
                    self.store(),
                    &[marker.clone()].into(),
                    &BTreeMap::new(),
                )?);
            }
        }
        all_local.extend(selected_local.clone());

        let resolve_with =
            |local: &LocalPackages| self.debian.resolve(&names, local, &selection.repositories);
        let request_with_all = install_request(&names, &all_local, &selection.repositories);
        let is_pinned_with_all = self.debian.context.with_lock_file(|lock_file| {
            Ok(lock_file.pinned_packages(&request_with_all).is_some())
        })?;
        let packages =
            match resolve_with(if is_pinned_with_all { &all_local } else { &selected_local }) {
                Err(error)
                    if error.category == ErrorCategory::Input && all_local != selected_local =>
                {
                    resolve_with(&all_local).map_err(|_| error)?
                }
                result => result?,
            };
        let mut unrequested_base = self.debian.base_packages()?;
        unrequested_base.retain(|name, _| !names.contains(name));
        let mut packages = without(packages, &unrequested_base);
        packages.retain(|name, _| !selected_local.contains_key(name));
        Ok(packages)
    }

    /// Returns the control files of the local and rebuilt packages in `selection`.
    fn control_files(&self, selection: &PackageSelection) -> Result<LocalPackages> {
        local::read_control_files(self.store(), &selection.local_markers, &selection.rebuilt_files)
    }

    fn store(&self) -> &Store {
        &self.debian.context.store
    }
}

impl RecipeBatch {
    /// Adds `derivation`, with the downloads of `packages` and the `.deb` files of `selection` as further
    /// inputs. [`local::input_debs`] reads the attributes that this sets.
    fn add_with_debs(
        &mut self,
        mut derivation: Derivation,
        packages: &PackageMap,
        selection: &PackageSelection,
        other_inputs: &[InputAttribute<'_>],
    ) -> Result<Recipe> {
        if !selection.local_markers.is_empty() {
            let markers: Vec<_> =
                selection.local_markers.iter().map(StorePath::to_string).collect();
            derivation.env.insert("local".into(), markers.join(" ").into());
            derivation.input_sources.clone_from(&selection.local_markers);
        }
        if !selection.rebuilt_files.is_empty() {
            let files: Vec<_> = selection
                .rebuilt_files
                .iter()
                .map(|(file, marker)| format!("{marker}:{file}"))
                .collect();
            derivation.env.insert("chosen".into(), files.join(" ").into());
            derivation.input_sources.extend(selection.rebuilt_files.values().cloned());
        }
        let mut downloads = Vec::new();
        for (name, package) in packages {
            downloads.push(self.add_download(name, package, &selection.repositories)?);
        }
        self.add(derivation, &[&[("debs", &downloads[..])], other_inputs].concat())
    }

    fn add_download(
        &mut self,
        name: &str,
        package: &BinaryPackage,
        repositories: &Repositories,
    ) -> Result<Recipe> {
        let hash = NixHash::parse(&format!("sha256:{}", package.sha256)).map_err(Error::input)?;
        // A store path cannot contain a colon or a tilde.
        let file_name = format!("{name}_{}.deb", package.version.replace([':', '~'], "-"));
        let mut derivation = new_derivation(
            &file_name,
            download::BUILTIN,
            DerivationOutput::Fixed(CAHash::Flat(hash)),
        );
        derivation.env.insert("file".into(), package.file.as_str().into());
        derivation.env.insert("size".into(), package.size.to_string().into());
        if let Some(index) = package.index() {
            derivation.env.insert("archive".into(), index.archive.name().into());
            derivation.env.insert("date".into(), index.date.to_string().into());
        }
        if package.own_keyring {
            derivation.env.insert("ownKeyring".into(), "1".into());
        }
        if let Some(id) = &package.repository
            && let Some((_, repository)) =
                repositories.iter().find(|(_, repository)| repository.id() == *id)
        {
            derivation.env.insert("url".into(), repository.url.as_str().into());
            if let Ok(directory) = repository.url.parse() {
                derivation.input_sources.insert(directory);
            }
        }
        self.add(derivation, &[])
    }

    /// Adds `derivation` with these inputs, and computes its paths.
    fn add(&mut self, mut derivation: Derivation, inputs: &[InputAttribute<'_>]) -> Result<Recipe> {
        let mut input_hashes = BTreeMap::new();
        for (attribute, recipes) in inputs {
            let paths: Vec<_> = recipes.iter().map(|recipe| recipe.output.to_string()).collect();
            derivation.env.insert((*attribute).into(), paths.join(" ").into());
            for recipe in *recipes {
                derivation.input_derivations.insert(recipe.path.clone(), ["out".into()].into());
                input_hashes.insert(&recipe.path, recipe.modulo);
            }
        }
        derivation.assign_paths(|input| Ok(input_hashes[input]))?;
        let aterm = derivation.to_aterm();
        let drv_file = TextObject::of_derivation(derivation.path(&aterm)?, &derivation, aterm);
        let recipe = Recipe {
            path: drv_file.path().clone(),
            output: derivation.output_path("out")?.expect("no input is content-addressed"),
            modulo: derivation.hash_modulo(|input| Ok(input_hashes[input]))?,
        };
        self.drv_files.push(drv_file);
        Ok(recipe)
    }
}

impl From<Recipe> for GeneratedDerivation {
    fn from(recipe: Recipe) -> Self {
        Self { path: recipe.path, output: recipe.output }
    }
}

/// Returns the version of each downloaded package in the root file system at `rootfs`. The versions are
/// taken from the names of the downloads in each layer's recipe, so the recipes must still be in the store.
pub(crate) fn installed_versions(
    store: &Store,
    rootfs: &StorePath,
) -> Option<BTreeMap<String, String>> {
    let mut versions = BTreeMap::new();
    let mut next_layer = Some(rootfs.clone());
    while let Some(layer) = next_layer {
        let recipe = store.read_derivation(&store.info(&layer).ok()?.deriver?).ok()?;
        let paths_in = |attribute| {
            Some(
                recipe
                    .variable(attribute)?
                    .to_str()
                    .ok()?
                    .split(' ')
                    .flat_map(str::parse::<StorePath>),
            )
        };
        for download in paths_in("debs")? {
            let (name, version) = download.name().trim_end_matches(".deb").split_once('_')?;
            // A version in a higher layer has replaced any version in a lower one.
            versions.entry(name.to_owned()).or_insert_with(|| version.to_owned());
        }
        next_layer = paths_in("parent").and_then(|mut parents| parents.next());
    }
    Some(versions)
}

/// Creates a derivation for `builtin` that has no attributes or inputs yet.
fn new_derivation(name: &str, builtin: &str, output: DerivationOutput) -> Derivation {
    Derivation {
        name: name.to_owned(),
        outputs: [("out".to_owned(), output)].into(),
        system: "builtin".into(),
        builder: format!("builtin:{builtin}").into(),
        ..Derivation::default()
    }
}

/// Removes from `packages` each package that `others` has with the same hash.
fn without(mut packages: PackageMap, others: &PackageMap) -> PackageMap {
    packages.retain(|name, package| {
        others.get(name).is_none_or(|other| other.sha256 != package.sha256)
    });
    packages
}

/// Names a layer after the packages in it that were asked for by name.
fn layer_name(requested: &[&str], has_parent: bool) -> String {
    match requested.len() {
        0 if has_parent => "debian-settings".into(),
        0 => "debian-base".into(),
        1..=3 => format!("debian-{}", requested.join("_")),
        count => format!("debian-{}_and-{}-more", requested[..2].join("_"), count - 2),
    }
}
