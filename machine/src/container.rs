//! The back end that runs machines as containers. A container runs in namespaces of the host's
//! kernel. It has the same root file system as a QEMU guest would have, and the same *agent*: our
//! program that is a machine's first process and carries out the host's requests.
//!
//! Each container has a *supervisor*: a process on the host that sets up the container's mounts and
//! starts each of its boots. The supervisor is the agent's executable in another mode.

mod bridge;
mod host;
mod running;
mod supervisor;

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, SealFlags};
use store_agent::container::{ContainerSpec, FileMetadata, SupervisorRequest};
use store_core::{Context, Error, Result, Store, StorePath};
use store_vmimage::{MachineImage, Manifest};

use self::host::UserMapping;
pub use self::host::{container_host, describe_containers};
use self::running::Container;
pub(crate) use self::supervisor::SupervisorClient;
use crate::{Backend, Disks, LaunchOptions, Machine, raise_open_file_limit};

/// The container back end, prepared for the machines of one test.
pub struct Containers {
    store: Arc<Store>,
    /// The agent's executable, in a sealed memory file that no container can modify.
    program: File,
    users: UserMapping,
    /// The unpacked form of each root file system that the machines use.
    unpacked: HashMap<StorePath, UnpackedRootfs>,
}

/// A root file system that has been unpacked into plain files on the host.
pub struct UnpackedRootfs {
    pub directory: PathBuf,
    /// The files that need another owner, mode or capability inside a container.
    pub metadata: Vec<FileMetadata>,
}

impl Containers {
    /// Prepares to run the machines in `manifests`, and fails if this host cannot run one of them.
    ///
    /// `agent` is the agent's executable. `unpack` unpacks a root file system. The second argument
    /// of `unpack` is the ID of the user who must own the files, or `None` for the current user.
    pub fn new(
        store: Arc<Store>,
        agent: &[u8],
        manifests: &[&Manifest],
        unpack: impl Fn(&StorePath, Option<u32>) -> Result<UnpackedRootfs>,
    ) -> Result<Self> {
        let users = UserMapping::find()?;
        for manifest in manifests {
            host::check(manifest, &users)?;
        }
        let mut unpacked = HashMap::new();
        for Manifest { rootfs: root, .. } in manifests {
            if !unpacked.contains_key(root) {
                unpacked.insert(root.clone(), unpack(root, users.owner())?);
            }
        }
        raise_open_file_limit();
        Ok(Self { store, program: sealed_memfd(agent).context("load the agent")?, users, unpacked })
    }
}

impl Backend for Containers {
    fn start_spare(&self, _manifest: &Arc<Manifest>) {}

    fn prepare(&self, manifest: &Manifest, _from: Option<&MachineImage>) -> Result<Disks> {
        let UnpackedRootfs { directory: rootfs, metadata } = &self.unpacked[&manifest.rootfs];
        let supervisor = SupervisorClient::start(&self.program, &self.users)?;
        let cgroup = if manifest.systemd { Some(host::cgroup()?.into()) } else { None };
        supervisor.request(&SupervisorRequest::Mount(ContainerSpec {
            root: rootfs.into(),
            file_metadata: metadata.clone(),
            objects: manifest
                .objects
                .iter()
                .map(|object| self.store.real_path(object).into())
                .collect(),
            disk_size: manifest.hardware.disk_size,
            ids: self.users.ids(),
            cgroup,
        }))?;
        Ok(Disks {
            disks: Vec::new(),
            _directory: self.store.scratch()?,
            supervisor: Some(supervisor),
        })
    }

    fn launch(&self, launch: LaunchOptions<'_>) -> Result<Box<dyn Machine>> {
        let LaunchOptions { manifest, disks, switch, machine_id, observer, .. } = launch;
        let supervisor = disks.supervisor.clone().ok_or_else(|| {
            Error::failure("the machine's disks belong to a guest, not to a container")
        })?;
        let (handles, sockets) = supervisor.boot(manifest.hardware.vlans.len())?;
        let mut container = Container::start(supervisor, handles, observer)?;
        for (number, (socket, vlan)) in
            sockets.into_iter().zip(&manifest.hardware.vlans).enumerate()
        {
            container
                .bridges
                .push(bridge::FrameBridge::join(socket, switch.plug(machine_id, number, *vlan)?)?);
        }
        Ok(Box::new(container))
    }
}

/// Copies a program into an executable memory file whose contents can no longer change.
fn sealed_memfd(program: &[u8]) -> std::io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | MemfdFlags::EXEC;
    let mut file = File::from(rustix::fs::memfd_create("store-agent", flags)?);
    file.write_all(program)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?;
    Ok(file)
}
