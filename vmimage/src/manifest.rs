//! The description of one machine, as the Nix library writes it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use store_agent::{Content, File, Setup};
use store_core::{Error, Kind, Result, Store, StorePath, Tree};

use crate::EarlyBoot;

/// A package's folders whose entries are linked into `/usr/local`, where they are found.
const LINKED: [&str; 4] = ["bin", "sbin", "lib/systemd/system", "lib/systemd/user"];

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest<Object = StorePath> {
    pub name: String,
    pub hardware: Hardware,
    /// `None` for a container, which has no kernel of its own.
    pub boot_image: Option<Object>,
    /// Its Debian root.
    pub root: Object,
    /// All that it sees in `/nix/store`.
    #[serde(skip)]
    pub objects: BTreeSet<StorePath>,
    pub systemd: bool,
    /// `None` if systemd has to boot in one piece, or is not the init.
    pub early_boot: Option<EarlyBoot>,
    /// The names of its jobs, under either init.
    pub jobs: Vec<String>,
    /// For every command and job.
    pub environment: BTreeMap<String, String>,
    pub forwards: Vec<Forward>,
    #[serde(default)]
    pub coverage: Vec<Measured>,
    /// The programs that may not be watched.
    #[serde(default)]
    pub deny: Vec<String>,
    /// Whether its agent is to see the layers of its root, to tell what changes.
    #[serde(default)]
    pub tracked: bool,
    /// Objects whose programs go on the `PATH`.
    packages: Vec<String>,
    /// The object that has the kernel's modules, and kmod's programs.
    modules: Option<String>,
    pub setup: Setup,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hardware {
    /// In MiB.
    pub memory_size: u64,
    /// In MiB.
    pub disk_size: u64,
    /// The further disks, each in MiB.
    pub empty_disks: Vec<u64>,
    pub cores: u32,
    /// A screen, a keyboard and a pointer.
    pub graphics: bool,
    /// One for each network card.
    pub vlans: Vec<u16>,
    pub kernel_params: Vec<String>,
}

/// A TCP port on the host's loopback interface that leads into the guest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Forward {
    pub host: u16,
    pub guest: u16,
    /// In the guest. By default, loopback or else its own.
    pub address: Option<String>,
}

/// A program that was instrumented outside the store. Its paths are logical.
#[derive(Serialize, Deserialize)]
pub struct Measured {
    pub path: String,
    pub sources: String,
    /// What a report calls that folder.
    pub prefix: String,
}

impl Manifest {
    pub fn is_container(&self) -> bool {
        self.boot_image.is_none()
    }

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
        let machines: Vec<Value> = serde_json::from_str(json).map_err(invalid)?;
        let manifests = machines.into_iter().map(|machine| {
            let text = machine.to_string() + script;
            let written: Manifest<String> = serde_json::from_value(machine).map_err(invalid)?;
            written.resolve(store, &text, inputs)
        });
        manifests.collect()
    }
}

impl Manifest<String> {
    fn resolve(self, store: &Store, text: &str, inputs: &BTreeSet<StorePath>) -> Result<Manifest> {
        let Self { name, hardware, systemd, early_boot, jobs, environment, forwards, .. } = self;
        let Self { coverage, deny, tracked, packages, modules, mut setup, .. } = self;
        if name.starts_with('.') || name.contains('/') {
            return Err(Error::input(format!("'{name}' cannot be the name of a machine")));
        }
        let input = |path: String| {
            let input = inputs.iter().find(|input| input.to_string() == path).cloned();
            input.ok_or_else(|| Error::input(format!("{name} needs {path}, which is not an input")))
        };
        let (root, boot_image) = (input(self.root)?, self.boot_image.map(input).transpose()?);
        let objects = store.closure(mentioned(text, inputs).filter(|object| **object != root))?;
        // Of two programs with one name the first package's counts, and a declared file over both.
        let links = packages.iter().chain(&modules).rev().map(|it| links(store, it, &objects));
        let links = links.chain(modules.iter().map(|it| kernel_modules(store, it, &objects)));
        setup.files.splice(..0, links.collect::<Result<Vec<_>>>()?.concat());
        Ok(Manifest {
            name,
            hardware,
            boot_image,
            root,
            objects,
            systemd,
            early_boot,
            jobs,
            environment,
            forwards,
            coverage,
            deny,
            tracked,
            packages,
            modules,
            setup,
        })
    }
}

/// Those of `inputs` whose path is in `text`.
pub fn mentioned<'a>(
    text: &str,
    inputs: &'a BTreeSet<StorePath>,
) -> impl Iterator<Item = &'a StorePath> {
    inputs.iter().filter(move |input| text.contains(&input.to_basename()))
}

/// The listing of the object that `package` is, or is in, and the path from there.
fn open<'a>(
    store: &Store,
    package: &'a str,
    objects: &BTreeSet<StorePath>,
) -> Result<(Tree, &'a Path)> {
    let found = store.split_path(Path::new(package)).filter(|(path, _)| objects.contains(path));
    let (object, inside) =
        found.ok_or_else(|| Error::input(format!("the package {package} is not in the store")))?;
    Ok((store.tree(&object)?, inside))
}

/// A root that has this very kernel installed keeps its own folder, unless ours has more.
fn kernel_modules(
    store: &Store,
    package: &str,
    objects: &BTreeSet<StorePath>,
) -> Result<Vec<File>> {
    let (tree, _) = open(store, package, objects)?;
    let versions = tree.find(Path::new("lib/modules")).into_iter().flat_map(|at| tree.children(at));
    let links = versions.map(|at| tree.path(at)).map(|folder| {
        let has_more = tree.find(&folder.join("updates")).is_some();
        let link = if has_more { Content::Link } else { Content::LinkIfAbsent };
        let folder = folder.display();
        File {
            path: format!("/usr/{folder}"),
            content: link(format!("{package}/{folder}")),
            owner: None,
        }
    });
    Ok(links.collect())
}

/// Debian's packages need none, and get none: their `bin` and `lib` are links.
fn links(store: &Store, package: &str, objects: &BTreeSet<StorePath>) -> Result<Vec<File>> {
    let (tree, inside) = open(store, package, objects)?;
    let mut links = Vec::new();
    for folder in LINKED {
        let entries = tree.find(&inside.join(folder)).into_iter().flat_map(|at| tree.children(at));
        let entries = entries.map(|at| tree.entry(at));
        for entry in entries.filter(|entry| !matches!(entry.kind, Kind::Directory(_))) {
            let name = entry.name.to_str_lossy();
            let content = Content::Link(format!("{package}/{folder}/{name}"));
            links.push(File { path: format!("/usr/local/{folder}/{name}"), content, owner: None });
        }
    }
    Ok(links)
}
