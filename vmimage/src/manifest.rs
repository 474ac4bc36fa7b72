//! The manifest: the description of one VM or container, which `lib/test/manifest.nix` writes as
//! JSON.
//!
//! Parsing a manifest also resolves its store paths, and adds the symlinks that make its packages
//! available in the machine.
//!
//! The *agent* is the program that `store` runs inside every machine to set it up and to carry out
//! the test script's requests. A *job* is a background program that the machine's description
//! declares.

use std::collections::BTreeSet;
use std::path::Path;

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use store_agent::{CommandEnvironment, DeclaredFile, FileContent, Setup};
use store_core::{Error, Result, Store, StorePath, Tree};

/// The directories of a package whose entries are symlinked into `/usr/local`, where the shell and
/// systemd find them.
const LINKED_DIRECTORIES: [&str; 4] = ["bin", "sbin", "lib/systemd/system", "lib/systemd/user"];

/// The description of one machine. `Object` is `String` only while the JSON is being parsed.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest<Object = StorePath> {
    pub name: String,
    pub hardware: Hardware,
    /// The store object that contains the machine's [`BootImage`](crate::BootImage). This is `None` for a
    /// container, which has no kernel of its own.
    pub boot_image: Option<Object>,
    /// The machine's root file system, which is made from Debian's packages or from a container image.
    #[serde(rename = "root")]
    pub rootfs: Object,
    /// The objects that the machine sees in `/nix/store`.
    #[serde(skip)]
    pub objects: BTreeSet<StorePath>,
    /// Whether systemd is the machine's init. Otherwise the agent is.
    pub systemd: bool,
    /// How to split systemd's boot in two, so that the first half can be saved as a snapshot. This
    /// is `None` if the machine does not use systemd, or has to boot in one piece.
    pub early_boot: Option<EarlyBoot>,
    /// The names of the machine's jobs, whether systemd or the agent runs them.
    pub jobs: Vec<String>,
    /// The environment of every command and job.
    pub environment: CommandEnvironment,
    pub forwards: Vec<PortForward>,
    /// The programs that were instrumented for coverage by a build that `store` did not run.
    #[serde(default)]
    pub coverage: Vec<ExternalCoverageProgram>,
    /// The programs on which the test script may not set watches, which observe a function or a
    /// line of a running program.
    #[serde(default, rename = "deny")]
    pub unwatchable_programs: Vec<String>,
    /// Whether the agent gets access to the overlay layers of the root file system, so that it can
    /// report which files have changed.
    #[serde(default, rename = "tracked")]
    pub tracks_changes: bool,
    /// The packages whose programs are put on the `PATH`.
    packages: Vec<String>,
    /// The package that contains the kernel's modules and kmod's programs.
    #[serde(rename = "modules")]
    modules_package: Option<String>,
    /// The files, users, jobs and other state that the agent creates while the machine boots.
    pub setup: Setup,
}

/// The virtual hardware of a machine.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hardware {
    /// The size of the RAM in MiB.
    pub memory_size: u64,
    /// The size of the main disk in MiB.
    pub disk_size: u64,
    /// The size of each additional disk in MiB.
    pub empty_disks: Vec<u64>,
    pub cores: u32,
    /// Whether the machine has a screen, a keyboard and a pointer.
    pub graphics: bool,
    /// The VLAN of each network interface.
    pub vlans: Vec<u16>,
    pub kernel_params: Vec<String>,
}

/// The first half of systemd's boot, in which only systemd's own units run. The state after it is
/// saved as the *system snapshot*, which can be reused when the machine's own units change.
/// `lib/machine/early-boot.nix` computes these fields.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EarlyBoot {
    /// The units that are started first. They depend on no target.
    pub units: Vec<String>,
    /// The units that are started after `units`. The targets that they normally require are not
    /// started.
    pub services: Vec<String>,
    /// The path prefixes of the files that early boot reads.
    pub reads: Vec<String>,
    /// Whether the files that are created after the early boot may change the input of systemd's
    /// generators, so that systemd has to be reloaded. This field is not serialised, so that it
    /// does not affect the snapshot's cache key.
    #[serde(skip_serializing)]
    pub needs_reload: bool,
}

/// A TCP port on the host's loopback interface that is forwarded into a machine.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortForward {
    /// The port on the host.
    pub host: u16,
    /// The port in the machine.
    pub guest: u16,
    /// The address to connect to from inside the machine. By default, `localhost` is tried first,
    /// and then the machine's own addresses.
    pub address: Option<String>,
}

/// A program that was instrumented for coverage by a build that `store` did not run, and was then
/// added to the store.
#[derive(Serialize, Deserialize)]
pub struct ExternalCoverageProgram {
    /// The program's path under `/nix/store`.
    pub path: String,
    /// The path of the program's source directory under `/nix/store`.
    pub sources: String,
    /// The name under which a coverage report shows the source directory.
    pub prefix: String,
}

impl Manifest {
    /// Describes a VM that runs only the agent, and has no store objects and no configuration.
    pub fn bare_guest(
        name: &str,
        hardware: Hardware,
        boot_image: StorePath,
        rootfs: StorePath,
    ) -> Self {
        Self {
            name: name.to_owned(),
            hardware,
            boot_image: Some(boot_image),
            rootfs,
            objects: BTreeSet::new(),
            systemd: false,
            early_boot: None,
            jobs: Vec::new(),
            environment: CommandEnvironment::default(),
            forwards: Vec::new(),
            coverage: Vec::new(),
            unwatchable_programs: Vec::new(),
            tracks_changes: false,
            packages: Vec::new(),
            modules_package: None,
            setup: Setup::default(),
        }
    }

    pub fn is_container(&self) -> bool {
        self.boot_image.is_none()
    }

    /// Whether the machine's root file system is a container image.
    pub fn runs_image(&self) -> bool {
        self.environment.image.is_some()
    }

    /// Parses a JSON list of machines.
    ///
    /// `inputs` are the inputs of the test's derivation. A machine sees an input, with its closure,
    /// only if the machine's own JSON or the test `script` mentions the input's path.
    pub fn parse_all(
        store: &Store,
        json: &str,
        script: &str,
        inputs: &BTreeSet<StorePath>,
    ) -> Result<Vec<Self>> {
        let invalid = |cause: serde_json::Error| {
            Error::input(format!("the description of the machines is invalid: {cause}"))
                .with_source(cause)
        };
        let mut manifests = Vec::new();
        for machine in serde_json::from_str::<Vec<Value>>(json).map_err(invalid)? {
            let searched_text = machine.to_string() + script;
            let unresolved: Manifest<String> = serde_json::from_value(machine).map_err(invalid)?;
            manifests.push(unresolved.resolve(store, &searched_text, inputs)?);
        }
        Ok(manifests)
    }
}

impl Manifest<String> {
    /// Resolves the store paths, and computes `objects` from the inputs that `text` mentions.
    fn resolve(self, store: &Store, text: &str, inputs: &BTreeSet<StorePath>) -> Result<Manifest> {
        let name = &self.name;
        if name.starts_with('.') || name.contains('/') {
            return Err(Error::input(format!("'{name}' cannot be the name of a machine")));
        }
        let find_input = |path: &str| {
            let input = inputs.iter().find(|input| input.to_string() == path).cloned();
            input.ok_or_else(|| {
                Error::input(format!("{name} needs {path}, which is not an input of the test"))
            })
        };
        let rootfs = find_input(&self.rootfs)?;
        let boot_image = self.boot_image.as_deref().map(find_input).transpose()?;
        let objects =
            store.closure(mentioned_objects(text, inputs).filter(|object| **object != rootfs))?;

        // A later file replaces an earlier one. So if two packages have a program of the same name,
        // the first package wins, and a file that the machine declares wins over both packages.
        let mut links = Vec::new();
        // kmod's programs need Debian's libraries, which a container image need not have.
        let kmod = self.modules_package.iter().filter(|_| self.environment.image.is_none());
        for package in self.packages.iter().chain(kmod).rev() {
            links.extend(package_links(store, package, &objects)?);
        }
        if let Some(package) = &self.modules_package {
            links.extend(kernel_module_links(store, package, &objects)?);
        }
        let mut setup = self.setup;
        setup.files.splice(..0, links);
        Ok(Manifest {
            name: self.name,
            hardware: self.hardware,
            boot_image,
            rootfs,
            objects,
            systemd: self.systemd,
            early_boot: self.early_boot,
            jobs: self.jobs,
            environment: self.environment,
            forwards: self.forwards,
            coverage: self.coverage,
            unwatchable_programs: self.unwatchable_programs,
            tracks_changes: self.tracks_changes,
            packages: self.packages,
            modules_package: self.modules_package,
            setup,
        })
    }
}

/// Returns those of `inputs` whose `HASH-NAME` occurs in `text`.
pub fn mentioned_objects<'a>(
    text: &str,
    inputs: &'a BTreeSet<StorePath>,
) -> impl Iterator<Item = &'a StorePath> {
    inputs.iter().filter(move |input| text.contains(&input.to_basename()))
}

/// Returns the symlinks from `/usr/local` to a package's programs and systemd units.
///
/// A Debian package gets none, because it is installed in the root file system. In its store
/// object, `bin` and `lib` are themselves symlinks, which are not followed here.
fn package_links(
    store: &Store,
    package: &str,
    objects: &BTreeSet<StorePath>,
) -> Result<Vec<DeclaredFile>> {
    let (tree, relative) = package_tree(store, package, objects)?;
    let mut links = Vec::new();
    for directory in LINKED_DIRECTORIES {
        let Some(position) = tree.find(&relative.join(directory)) else { continue };
        for child in tree.children(position) {
            let entry = tree.entry(child);
            if entry.kind.is_directory() {
                continue;
            }
            let name = entry.name.to_str_lossy();
            let content = FileContent::Link(format!("{package}/{directory}/{name}"));
            links.push(DeclaredFile {
                path: format!("/usr/local/{directory}/{name}"),
                content,
                owner: None,
            });
        }
    }
    Ok(links)
}

/// Returns a symlink from `/usr/lib/modules/VERSION` to each directory `lib/modules/VERSION` of
/// `package`.
///
/// If the root file system has the same kernel installed, its own directory is kept, unless the
/// package has additional modules in `updates/`.
fn kernel_module_links(
    store: &Store,
    package: &str,
    objects: &BTreeSet<StorePath>,
) -> Result<Vec<DeclaredFile>> {
    let (tree, _) = package_tree(store, package, objects)?;
    let Some(modules) = tree.find(Path::new("lib/modules")) else { return Ok(Vec::new()) };
    let mut links = Vec::new();
    for version in tree.children(modules) {
        let directory = tree.path(version);
        let target = format!("{package}/{}", directory.display());
        let has_updates = tree.child(version, b"updates").is_some();
        let content =
            if has_updates { FileContent::Link(target) } else { FileContent::LinkIfAbsent(target) };
        links.push(DeclaredFile {
            path: format!("/usr/{}", directory.display()),
            content,
            owner: None,
        });
    }
    Ok(links)
}

/// Returns the listing of the object that contains the path `package`, and the package's path
/// inside that object. The object must be among `objects`.
fn package_tree<'a>(
    store: &Store,
    package: &'a str,
    objects: &BTreeSet<StorePath>,
) -> Result<(Tree, &'a Path)> {
    match store.split_path(Path::new(package)) {
        Some((object, relative)) if objects.contains(&object) => {
            Ok((store.tree(&object)?, relative))
        }
        _ => Err(Error::input(format!("the package {package} is not in the store"))),
    }
}
