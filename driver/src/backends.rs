//! What runs the machines of one test. Each back end is set up only if some machine needs it.

use std::sync::{Arc, Once};

use store_agent::container::Fix;
use store_builder::{Job, lost_attributes, materialise_for};
use store_core::{Attributes, Result, Store, StorePath};
use store_fuse::Exporter;
use store_machine::{Accelerator, Backend, Containers, Layout, Qemu};
use store_vmimage::Manifest;

use crate::Settings;

/// What a report has as its accelerator if no machine is a guest.
pub(crate) const NO_ACCELERATOR: &str = "none";

static ANNOUNCEMENT: Once = Once::new();

pub(crate) struct Backends {
    qemu: Option<(Qemu, Accelerator)>,
    containers: Option<Containers>,
}

impl Backends {
    pub(crate) fn new(
        job: &Job<'_>,
        (store, exporter): (&Arc<Store>, &Arc<Exporter>),
        settings: &Settings,
        manifests: &[Manifest],
    ) -> Result<Self> {
        let (contained, guests): (Vec<_>, Vec<_>) =
            manifests.iter().partition(|it| it.is_container());
        let containers = (!contained.is_empty()).then(|| {
            Containers::new(store.clone(), settings.agent, &contained, |root, owner| {
                lay_out(store, root, owner)
            })
        });
        let containers = containers.transpose()?;
        if guests.is_empty() {
            return Ok(Self { qemu: None, containers });
        }
        let (tools, boot) = (store.real_path(&job.input("qemu")?), job.input("bootImage")?);
        let (qemu, choice) =
            Qemu::new(store.clone(), exporter.clone(), tools, &boot, settings.accelerator)?;
        ANNOUNCEMENT.call_once(|| job.progress.note(&choice.line));
        Ok(Self { qemu: Some((qemu, choice.accelerator)), containers })
    }

    pub(crate) fn of(&self, manifest: &Manifest) -> &dyn Backend {
        match (&self.containers, &self.qemu) {
            (Some(containers), _) if manifest.is_container() => containers,
            (_, qemu) => &qemu.as_ref().expect("there is one for each machine").0,
        }
    }

    /// Whether the network can be saved, and so forked.
    pub(crate) fn can_save(&self) -> bool {
        self.containers.is_none()
    }

    /// All that a snapshot has to fit.
    pub(crate) fn fingerprint(&self) -> String {
        self.qemu.as_ref().map_or(String::new(), |(qemu, _)| qemu.fingerprint())
    }

    pub(crate) fn accelerator(&self) -> String {
        self.qemu.as_ref().map_or(NO_ACCELERATOR.into(), |(_, it)| format!("{it:?}").to_lowercase())
    }
}

fn lay_out(store: &Store, root: &StorePath, owner: Option<u32>) -> Result<Layout> {
    let fixes = lost_attributes(store, root)?.into_iter().map(|(path, attributes)| {
        let Attributes { mode, uid, gid, capability, .. } = attributes;
        Fix { path, uid, gid, mode: mode.into(), capability: capability.map(Into::into) }
    });
    Ok(Layout { fixes: fixes.collect(), folder: materialise_for(store, root, owner)? })
}
