//! The back ends that run the machines of one test: QEMU for the machines that are virtual machines
//! (*guests*), and namespaces for those that are containers.
//!
//! A back end is set up only if one of the test's machines needs it.

use std::sync::{Arc, Once};

use store_agent::container::FileMetadata;
use store_builder::{BuildJob, lost_attributes, materialise_with_owner};
use store_core::{FileAttributes, Result, Store, StorePath};
use store_fuse::Exporter;
use store_machine::{Accelerator, Backend, Containers, Qemu, UnpackedRootfs};
use store_vmimage::Manifest;

use crate::settings::TestSettings;

/// What a report gives as the accelerator if all machines are containers.
pub(crate) const NO_ACCELERATOR: &str = "none";

/// Makes sure that a process tells the user only once which accelerator it has chosen.
static ANNOUNCE_ACCELERATOR: Once = Once::new();

/// The back ends that one test needs.
pub(crate) struct Backends {
    /// `None` if no machine is a guest.
    qemu: Option<(Qemu, Accelerator)>,
    /// `None` if no machine is a container.
    containers: Option<Containers>,
}

impl Backends {
    /// Sets up the back ends for the machines that `manifests` describe. `job` is the build of the
    /// test's derivation. `exporter` is the file system server through which guests read the store.
    pub(crate) fn new(
        job: &BuildJob<'_>,
        store: &Arc<Store>,
        exporter: &Arc<Exporter>,
        settings: &TestSettings,
        manifests: &[Manifest],
    ) -> Result<Self> {
        let (container_manifests, guest_manifests): (Vec<_>, Vec<_>) =
            manifests.iter().partition(|manifest| manifest.is_container());
        let mut backends = Self { qemu: None, containers: None };
        if !container_manifests.is_empty() {
            backends.containers = Some(Containers::new(
                store.clone(),
                settings.agent,
                &container_manifests,
                |rootfs, owner| unpack_rootfs(store, rootfs, owner),
            )?);
        }
        if !guest_manifests.is_empty() {
            let qemu_directory = store.real_path(&job.input("qemu")?);
            let boot_image = job.input("bootImage")?;
            let (qemu, choice) = Qemu::new(
                store.clone(),
                exporter.clone(),
                qemu_directory,
                &boot_image,
                settings.accelerator,
            )?;
            if !settings.hides_accelerator {
                ANNOUNCE_ACCELERATOR.call_once(|| job.progress.note(&choice.explanation));
            }
            backends.qemu = Some((qemu, choice.accelerator));
        }
        Ok(backends)
    }

    /// Returns the back end that runs the machine which `manifest` describes.
    pub(crate) fn for_machine(&self, manifest: &Manifest) -> &dyn Backend {
        if manifest.is_container() {
            self.containers.as_ref().expect("the back end of every machine is set up")
        } else {
            &self.qemu.as_ref().expect("the back end of every machine is set up").0
        }
    }

    /// Whether the test's machines can be saved in a snapshot, from which copies of them can be
    /// started. Containers cannot be saved.
    pub(crate) fn supports_snapshots(&self) -> bool {
        self.containers.is_none()
    }

    /// Identifies the QEMU, accelerator and processor on which a snapshot can be restored.
    pub(crate) fn fingerprint(&self) -> String {
        self.qemu.as_ref().map_or(String::new(), |(qemu, _)| qemu.fingerprint())
    }

    /// Returns the accelerator's name for the report, such as "kvm".
    pub(crate) fn accelerator_name(&self) -> String {
        match &self.qemu {
            Some((_, accelerator)) => format!("{accelerator:?}").to_lowercase(),
            None => NO_ACCELERATOR.into(),
        }
    }
}

/// Unpacks a container's root file system into a directory whose files belong to the user `owner`.
/// The result also lists the owners, modes and capabilities that the unpacked files lack.
fn unpack_rootfs(store: &Store, rootfs: &StorePath, owner: Option<u32>) -> Result<UnpackedRootfs> {
    let metadata = lost_attributes(store, rootfs)?.into_iter().map(|(path, attributes)| {
        let FileAttributes { mode, uid, gid, capability, .. } = attributes;
        FileMetadata { path, uid, gid, mode: mode.into(), capability: capability.map(Into::into) }
    });
    Ok(UnpackedRootfs {
        metadata: metadata.collect(),
        directory: materialise_with_owner(store, rootfs, owner)?,
    })
}
