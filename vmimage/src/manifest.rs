//! The description of one machine, as the Nix library writes it.

use std::collections::BTreeSet;
use std::path::Path;

use bstr::ByteSlice;
use serde::Deserialize;
use store_agent::{Content, File, Setup};
use store_core::{Error, Kind, Result, Store, StorePath};

pub struct Manifest {
    pub name: String,
    pub hardware: Hardware,
    /// Its Debian root.
    pub root: StorePath,
    /// All that it sees in `/nix/store`.
    pub objects: BTreeSet<StorePath>,
    pub setup: Setup,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hardware {
    /// In MiB.
    pub memory_size: u64,
    /// In MiB.
    pub disk_size: u64,
    pub cores: u32,
    /// One for each network card.
    pub vlans: Vec<u16>,
    pub kernel_params: Vec<String>,
}

#[derive(Deserialize)]
struct Written {
    name: String,
    hardware: Hardware,
    root: String,
    /// Objects whose programs go on the `PATH`.
    packages: Vec<String>,
    setup: Setup,
}

impl Manifest {
    /// Reads a JSON list of machines. Each sees the closure of those `inputs` that it or `script`
    /// mentions.
    pub fn parse_all(
        store: &Store,
        json: &str,
        script: &str,
        inputs: &BTreeSet<StorePath>,
    ) -> Result<Vec<Self>> {
        let invalid =
            |error| Error::input(format!("the machines are not described right: {error}"));
        let machines: Vec<Written> = serde_json::from_str(json).map_err(invalid)?;
        let manifests = machines.into_iter().map(|machine| {
            let Written { name, hardware, root, packages, mut setup } = machine;
            let text = serde_json::to_string(&(&packages, &setup)).map_err(invalid)? + script;
            let objects = store.closure(mentioned(&text, inputs))?;
            let root = inputs.iter().find(|input| input.to_string() == root).cloned();
            let root =
                root.ok_or_else(|| Error::input(format!("{name}'s root is not an input")))?;
            if name.starts_with('.') || name.contains('/') {
                return Err(Error::input(format!("'{name}' cannot be the name of a machine")));
            }
            // Of two programs with one name the first package's counts, and a declared file over both.
            let links = packages.iter().rev().map(|package| programs(store, package, &objects));
            setup.files.splice(..0, links.collect::<Result<Vec<_>>>()?.concat());
            Ok(Self { name, hardware, root, objects, setup })
        });
        manifests.collect()
    }
}

/// Those of `inputs` whose path is in `text`.
pub fn mentioned<'a>(
    text: &str,
    inputs: &'a BTreeSet<StorePath>,
) -> impl Iterator<Item = &'a StorePath> {
    inputs.iter().filter(move |input| text.contains(&input.to_basename()))
}

/// Links in `/usr/local` to a package's programs, where every shell and service finds them. Debian's
/// packages need none, and get none: their `bin` is a link.
fn programs(store: &Store, package: &str, objects: &BTreeSet<StorePath>) -> Result<Vec<File>> {
    let found = store.split_path(Path::new(package)).filter(|(path, _)| objects.contains(path));
    let (object, inside) =
        found.ok_or_else(|| Error::input(format!("the package {package} is not in the store")))?;
    let tree = store.tree(&object)?;
    let mut links = Vec::new();
    for folder in ["bin", "sbin"] {
        let entries = tree.find(&inside.join(folder)).into_iter().flat_map(|at| tree.children(at));
        let entries = entries.map(|at| tree.entry(at));
        for entry in entries.filter(|entry| !matches!(entry.kind, Kind::Directory(_))) {
            let name = entry.name.to_str_lossy();
            let content = Content::Link(format!("{package}/{folder}/{name}"));
            links.push(File { path: format!("/usr/local/{folder}/{name}"), content });
        }
    }
    Ok(links)
}
