//! Machines as containers: the same roots and the same agent, in namespaces of the host's kernel.

mod host;
mod keeper;
mod running;
mod wire;

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::process::{Resource, Rlimit};
use store_agent::container::{Fix, Order, Plan};
use store_core::{Context, Error, Result, Store, StorePath};
use store_vmimage::{Image, Manifest};

use self::host::Users;
pub use self::host::{container_host, describe_containers};
pub(crate) use self::keeper::Keeper;
use self::running::Container;
use crate::{Backend, Disks, Launch, Machine};

pub struct Containers {
    store: Arc<Store>,
    /// The agent, in a file that nobody can change.
    program: File,
    users: Users,
    layouts: HashMap<StorePath, Layout>,
}

/// A root as plain files.
pub struct Layout {
    pub folder: PathBuf,
    pub fixes: Vec<Fix>,
}

impl Containers {
    /// Fails if this host cannot run one of these machines. `lay_out` gives the files of a root, which
    /// are the caller's own unless it is told their owner.
    pub fn new(
        store: Arc<Store>,
        agent: &[u8],
        manifests: &[&Manifest],
        lay_out: impl Fn(&StorePath, Option<u32>) -> Result<Layout>,
    ) -> Result<Self> {
        let users = Users::find()?;
        manifests.iter().try_for_each(|manifest| host::check(manifest, &users))?;
        let mut layouts = HashMap::new();
        for Manifest { root, .. } in manifests {
            if !layouts.contains_key(root) {
                layouts.insert(root.clone(), lay_out(root, users.owner())?);
            }
        }
        // Each container takes about a dozen descriptors, and a test may have hundreds.
        let Rlimit { maximum, .. } = rustix::process::getrlimit(Resource::Nofile);
        let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        Ok(Self { store, program: sealed(agent).context("load the agent")?, users, layouts })
    }
}

impl Backend for Containers {
    fn warm_up(&self, _manifest: &Manifest) {}

    fn prepare(&self, manifest: &Manifest, _from: Option<&Image>) -> Result<Disks> {
        let Layout { folder, fixes } = &self.layouts[&manifest.root];
        let keeper = Keeper::start(&self.program, &self.users)?;
        keeper.ask(&Order::Assemble(Plan {
            root: folder.into(),
            fixes: fixes.clone(),
            objects: manifest.objects.iter().map(|it| self.store.real_path(it).into()).collect(),
            disk_size: manifest.hardware.disk_size,
            ids: self.users.ids(),
            cgroup: manifest.systemd.then(host::cgroup).transpose()?.map(Into::into),
        }))?;
        Ok(Disks { folder: self.store.scratch()?, files: Vec::new(), keeper: Some(keeper) })
    }

    fn launch(&self, launch: Launch<'_>) -> Result<Box<dyn Machine>> {
        let Launch { manifest, disks, switch, station, observer, .. } = launch;
        let keeper = disks.keeper.clone().ok_or_else(|| Error::failure("it is no container"))?;
        let (lines, cards) = keeper.boot(manifest.hardware.vlans.len())?;
        let mut container = Container::start(keeper, lines, observer)?;
        for (number, (card, vlan)) in cards.into_iter().zip(&manifest.hardware.vlans).enumerate() {
            container.wires.push(wire::Wire::join(card, switch.plug(station, number, *vlan)?)?);
        }
        Ok(Box::new(container))
    }
}

fn sealed(program: &[u8]) -> std::io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | MemfdFlags::EXEC;
    let mut file = File::from(rustix::fs::memfd_create("store-agent", flags)?);
    file.write_all(program)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?;
    Ok(file)
}
