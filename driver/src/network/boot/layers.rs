//! Finds, restores and takes the snapshots that let a guest skip parts of its boot.
//!
//! A *guest* is a machine under QEMU. It boots in up to four *layers* ([`BootLayer`]), and each
//! layer's cache key covers only what the boot has depended on so far. Different machines therefore
//! share their early layers. If several machines need a layer that has no snapshot yet, a file lock
//! makes one machine boot that layer while the other machines wait for its snapshot.
//!
//! The *agent* is our program inside each machine, which carries out the host's requests. A
//! snapshot consists of named files, called *entries*. A guest is *frozen* while it is paused for a
//! snapshot.

use std::fs::File;
use std::time::Duration;

use store_agent::AgentCommand;
use store_core::{CacheEntry, Error, Result, Store};
use store_machine::{Machine, reseed};
use store_vmimage::{CacheKey, EarlyBoot, Hardware, SetupStages, Snapshot, SnapshotWriter};

use super::LaunchedMachine;
use crate::deadline::Deadline;
use crate::logs::BootMessage;
use crate::network::TestNetwork;
use crate::network::agent::wait_for_result;
use crate::node::NetworkNode;

/// The entry of a boot snapshot that holds the machine's RAM, devices and disks.
const IMAGE_ENTRY: &str = "machine";
/// The entry that holds what the machine has printed during its boot so far.
const MESSAGES_ENTRY: &str = "heard";
/// The entry that holds the time at which the snapshot was taken, on the wall clock that the test's
/// machines share.
const TIME_ENTRY: &str = "time";
/// How long a guest may take to answer after it has been frozen.
const THAW_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a boot waits for another machine to take a snapshot that both need.
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);

/// The cache entry which says that systemd starts further units along with the early ones, so that
/// no snapshot can be taken at [`BootLayer::System`].
struct UnsplittableBoot;

impl CacheEntry for UnsplittableBoot {
    const KIND: &str = "unsplit-boot";
    /// The store path of the layer's cache key.
    type Key = str;
    type Value = bool;
}

/// A point in a guest's boot at which a snapshot is taken.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum BootLayer {
    /// The agent runs, and has mounted nothing.
    Kernel,
    /// systemd has started the early units, which do not depend on the machine's own configuration.
    System,
    /// The machine is configured, and systemd has started everything but the machine's own background
    /// programs (the option `jobs`).
    Services,
    /// The machine is configured, and systemd has booted. The background programs that the agent
    /// runs without systemd (the option `jobs`) have not been started.
    Ready,
}

impl BootLayer {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Kernel => "kernel",
            Self::System => "system",
            Self::Services => "services",
            Self::Ready => "ready",
        }
    }

    /// Whether different machines have this layer in common. Only such a layer has a lock.
    fn is_shared(self) -> bool {
        self <= Self::System
    }
}

/// The snapshots of one boot of one guest.
pub(super) struct BootSnapshots<'a> {
    network: &'a TestNetwork<'a>,
    store: &'a Store,
    node: &'a NetworkNode,
    /// Whether this is the guest's first boot in the test. A later boot has only the kernel layer,
    /// because the snapshots of the other layers include the disks.
    has_empty_disks: bool,
    /// The layers of this boot in their order, each with its cache key.
    keys: Vec<(BootLayer, CacheKey)>,
    /// The locks of the layers that this boot is to save, and for which other boots may be waiting.
    locks: Vec<(BootLayer, File)>,
}

impl<'a> BootSnapshots<'a> {
    /// Computes the cache keys. The boot has the layer [`BootLayer::System`] only if `early_boot`,
    /// which lists the early units, is given.
    pub(super) fn new(
        network: &'a TestNetwork<'a>,
        node: &'a NetworkNode,
        has_empty_disks: bool,
        early_boot: Option<&EarlyBoot>,
        stages: &SetupStages,
    ) -> Result<Self> {
        let store = network.context.job.store;
        let manifest = &*node.manifest;
        // A network interface looks the same to the guest, whichever VLAN it is connected to.
        let vlans = vec![0; manifest.hardware.vlans.len()];
        let hardware = Hardware { vlans, ..manifest.hardware.clone() };
        let mut key = network.context.host_key.with(&(hardware, &manifest.boot_image));
        let mut keys = vec![(BootLayer::Kernel, key)];
        if has_empty_disks {
            let rootfs = (&manifest.rootfs, manifest.tracks_changes);
            key = key.with_contents(store, &[manifest.rootfs.clone()].into(), &rootfs)?;
            if let Some(EarlyBoot { units, services, .. }) = early_boot {
                key =
                    key.with_contents(store, &manifest.objects, &(units, services, &stages.early))?;
                keys.push((BootLayer::System, key));
            }
            let configuration = (manifest.systemd, &manifest.environment, &stages.late);
            key = key.with_contents(store, &manifest.objects, &configuration)?;
            if !stages.job_units.is_empty() {
                keys.push((BootLayer::Services, key.with(&stages.job_unit_names())));
                key = key.with_contents(store, &manifest.objects, &stages.job_units)?;
            }
            keys.push((BootLayer::Ready, key));
        }
        Ok(Self { network, store, node, has_empty_disks, keys, locks: Vec::new() })
    }

    /// Starts the guest from the latest layer that has a usable snapshot, and returns that layer.
    /// Returns `None`, with the guest still off, if there is no such layer.
    pub(super) fn restore_latest(&mut self) -> Result<Option<BootLayer>> {
        let log = self.network.log;
        let name = self.node.name();
        for (layer, key) in self.keys.clone().into_iter().rev() {
            let Some(snapshot) = self.find_or_lock(layer, &key)? else { continue };
            let layer_name = layer.name();
            let Err(error) = self.restore(&snapshot) else {
                if self.has_empty_disks {
                    log.show(&format!("{name}: restored from the {layer_name} snapshot"));
                } else {
                    log.show(&format!("{name}: boots again, with its disks as they were"));
                }
                return Ok(Some(layer));
            };
            // If the test itself has ended, the snapshot is not to blame.
            self.network.watchdog.check()?;
            log.show(&format!("{name}: the {layer_name} snapshot is dropped: {}", error.message));
            Snapshot::revoke(self.store, &key)?;
            // A snapshot includes the disks, so only a first boot may take it again.
            if self.has_empty_disks
                && let Some(lock) = self.lock(&key, Duration::ZERO)?
            {
                self.locks.push((layer, lock));
            }
        }
        Ok(None)
    }

    /// Takes the snapshot of a layer that the guest has just reached, unless another boot holds
    /// that layer's lock. If the snapshot cannot be taken, the user is told, and the boot goes on.
    pub(super) fn save(&mut self, layer: BootLayer) {
        let lock = self.locks.extract_if(.., |(locked, _)| *locked == layer).next();
        if lock.is_none() && layer.is_shared() {
            return;
        }
        if let Some(key) = self.key(layer)
            && let Err(error) = self.try_save(layer, &key)
        {
            let name = self.node.name();
            let line = format!("{name}: no {} snapshot is kept: {}", layer.name(), error.message);
            self.network.log.show(&line);
        }
    }

    /// Whether an earlier boot has found that systemd starts more than this boot's early units.
    pub(super) fn is_known_as_unsplittable(&self) -> bool {
        let Some(key) = self.key(BootLayer::System) else { return false };
        self.store.cache().get::<UnsplittableBoot>(&key.path().to_string()) == Some(true)
    }

    /// Makes [`Self::is_known_as_unsplittable`] true for later boots.
    pub(super) fn mark_as_unsplittable(&self) {
        if let Some(key) = self.key(BootLayer::System) {
            self.store.cache().put::<UnsplittableBoot>(&key.path().to_string(), &true);
        }
    }

    fn key(&self, layer: BootLayer) -> Option<CacheKey> {
        self.keys.iter().find(|(known, _)| *known == layer).map(|(_, key)| *key)
    }

    /// Looks for the snapshot of a layer. If a layer that machines share has no snapshot, this
    /// waits for any other boot that is about to take one. If there is still no snapshot then, this
    /// keeps the layer's lock, so that [`Self::save`] takes the snapshot.
    fn find_or_lock(&mut self, layer: BootLayer, key: &CacheKey) -> Result<Option<Snapshot>> {
        let context = self.network.context;
        // A cold run ignores the boot snapshots that exist, and takes them again.
        let is_cold = context.settings.cold;
        let find = || if is_cold { Ok(None) } else { context.find_snapshot(key) };
        let snapshot = find()?;
        if snapshot.is_some() || !layer.is_shared() || !self.has_empty_disks {
            return Ok(snapshot);
        }
        let lock = self.lock(key, if is_cold { Duration::ZERO } else { LOCK_TIMEOUT })?;
        let snapshot = find()?;
        if snapshot.is_none()
            && let Some(lock) = lock
        {
            self.locks.push((layer, lock));
        }
        Ok(snapshot)
    }

    /// Waits up to `timeout` for the lock of a layer. A file lock has no wait with a timeout, so
    /// this polls.
    fn lock(&self, key: &CacheKey, timeout: Duration) -> Result<Option<File>> {
        let name = key.path().to_basename();
        self.network.watchdog.poll(Deadline::after(timeout), || self.store.try_lock(&name))
    }

    fn restore(&self, snapshot: &Snapshot) -> Result<()> {
        let messages: Vec<BootMessage> = snapshot.read(MESSAGES_ENTRY)?;
        let image = snapshot.image(IMAGE_ENTRY);
        self.node.log.begin_boot();
        let launched = LaunchedMachine::launch(self.network, self.node, Some(&image))?;
        self.node.log.replay_boot(&messages);
        // Otherwise all guests from this snapshot would draw the same random numbers.
        launched.machine.agent().send_without_reply(reseed()?);
        self.thaw(&*launched.machine, snapshot.read(TIME_ENTRY)?)?;
        launched.attach_to(self.node);
        Ok(())
    }

    fn try_save(&self, layer: BootLayer, key: &CacheKey) -> Result<()> {
        let state = self.node.state().clone();
        let (Some(machine), Some(disks)) = (state.machine, state.disks) else { return Ok(()) };
        let writer = SnapshotWriter::new(self.store)?;
        machine.set_frozen(true)?;
        let frozen_at = self.network.clock.now();
        let save_frozen = || {
            // A booting machine receives no frames until it sends one. After that, its state may
            // depend on other machines.
            let switch = &self.network.switch;
            let has_used_network = match layer {
                BootLayer::Kernel | BootLayer::System => false,
                BootLayer::Services => !switch.is_isolated(self.node.machine_id),
                BootLayer::Ready => !switch.end_isolation(self.node.machine_id),
            };
            if has_used_network {
                return Err(Error::failure("it has used the network while it booted"));
            }
            disks.save(Some(&*machine), &writer, IMAGE_ENTRY)?;
            let messages = self.node.log.boot_messages();
            writer.add(
                MESSAGES_ENTRY,
                &messages
                    .ok_or_else(|| Error::failure("it has logged too much while it booted"))?,
            )?;
            writer.add(TIME_ENTRY, &frozen_at)?;
            let snapshot = self.network.context.add_snapshot(writer, layer.name(), Some(key))?;
            disks.rebase(Some(&*machine), self.store, &snapshot.image(IMAGE_ENTRY))
        };
        // The guest has to run on even if it could not be saved.
        let saved = save_frozen();
        let thawed = self.thaw(&*machine, frozen_at);
        saved.and(thawed)
    }

    /// Lets a guest run again, and moves its clock forward by the time since `frozen_at`.
    fn thaw(&self, machine: &dyn Machine, frozen_at: Duration) -> Result<()> {
        let request = machine
            .agent()
            .call(AgentCommand::SkipTime { from: frozen_at, to: self.network.clock.now() });
        machine.set_frozen(false)?;
        match wait_for_result(self.network.context, machine, &request, THAW_TIMEOUT)? {
            Some(Ok(_)) => Ok(()),
            Some(Err(reason)) => Err(Error::failure(reason)),
            None => Err(Error::failure("the machine does not answer")),
        }
    }
}
