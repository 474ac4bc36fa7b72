//! The back end that runs machines as QEMU guests.
//!
//! QEMU runs in a sandbox, and can reach only the descriptors and directories that it is given. A
//! guest reads its root file system and `/nix/store` over virtio-fs, from the *exporter*, which is a
//! file system server in this process. The host controls a guest through the *agent*, our program that
//! is the guest's first process. A *manifest* is the description of one machine.

mod accelerator;
mod arguments;
mod guest;
mod keys;
mod migration;
mod output_file;
mod process;
mod qmp;
mod ram;
mod trial;
mod tsc;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use store_core::{Context, Error, Result, ScratchDirectory, Store, StorePath};
use store_fuse::Exporter;
use store_sandbox::Mount;
use store_vmimage::{MachineImage, Manifest, Volume};

pub use self::accelerator::{AcceleratorChoice, open_kvm, renew_kvm_verdict};
use self::arguments::MACHINE_DIR;
use self::guest::QemuGuest;
use self::migration::SavedMachine;
use self::process::{
    QemuConnections, QemuLauncher, QemuProcess, StartMode, attach_disks, disk_sizes,
};
pub use self::trial::{Trial, TrialFailure};
use crate::disks::OverlayDisk;
use crate::{Backend, Disks, LaunchOptions, Machine, disks, raise_open_file_limit, sandbox_error};

/// The QEMU back end, for the guests of one test.
pub struct Qemu {
    launcher: QemuLauncher,
    /// A *spare* is a QEMU process that has been started ahead of need, and waits for a snapshot. Each
    /// machine, identified by its name, has at most one.
    spares: Mutex<HashMap<String, SpareThread>>,
}

/// The thread that starts a spare.
type SpareThread = JoinHandle<Result<(QemuProcess, QemuConnections)>>;

/// How QEMU executes a guest's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Accelerator {
    Kvm,
    /// Emulation with QEMU's Tiny Code Generator.
    Tcg,
}

impl Qemu {
    /// Creates the back end, and returns which accelerator it uses and why. If none is `requested`,
    /// it uses KVM provided that a [`Trial`] works, which boots, saves and restores a small guest from
    /// `boot_image`, a kernel and its initramfs. `tools` is a root file system with QEMU and e2fsprogs.
    pub fn new(
        store: Arc<Store>,
        exporter: Arc<Exporter>,
        tools: PathBuf,
        boot_image: &StorePath,
        requested: Option<Accelerator>,
    ) -> Result<(Self, AcceleratorChoice)> {
        let trial = Trial { store: &store, tools: &tools, boot_image };
        let choice = accelerator::choose(&trial, requested)?;
        raise_open_file_limit();
        let launcher = QemuLauncher { store, exporter, tools, accelerator: choice.accelerator };
        Ok((Self::with_launcher(launcher), choice))
    }

    /// Identifies the QEMU build and the processor. A snapshot can be restored only with the same
    /// fingerprint.
    pub fn fingerprint(&self) -> String {
        let QemuLauncher { store, tools, accelerator, .. } = &self.launcher;
        let tools = tools.file_name().unwrap_or_default().display();
        format!("{tools} {}", accelerator::processor(store, *accelerator))
    }

    fn with_launcher(launcher: QemuLauncher) -> Self {
        Self { launcher, spares: Mutex::default() }
    }

    /// Creates a disk that has an empty ext4 file system, in the file `name` of `directory`.
    fn format_disk(
        &self,
        directory: &ScratchDirectory,
        name: &str,
        size: u64,
    ) -> Result<OverlayDisk> {
        let path = directory.join(name);
        let file = File::create_new(&path).path_context("create", &path)?;
        file.set_len(size).path_context("create", &path)?;
        let (mut output, writer) = io::pipe().context("create a pipe")?;
        let mut sandbox = self.launcher.tool("/usr/sbin/mke2fs");
        sandbox
            .mount(MACHINE_DIR, Mount::Writable(directory.path().into()))
            .current_dir(MACHINE_DIR);
        sandbox.args(["-q", "-t", "ext4", "-E", "assume_storage_prezeroed=1,nodiscard", name]);
        sandbox.output(writer).map_err(sandbox_error)?;
        let process = sandbox.spawn().map_err(sandbox_error)?;
        let mut text = String::new();
        output.read_to_string(&mut text).context("run mke2fs")?;
        if !process.wait().success() {
            return Err(text.trim()).path_context("format", &path);
        }
        OverlayDisk::from_file(file).path_context("read", &path)
    }

    /// Returns a QEMU that waits for the saved state of the machine in `manifest`. It is the machine's
    /// spare, if a usable one exists.
    fn process_for_restore(
        &self,
        manifest: &Manifest,
        boot_disk: Option<usize>,
    ) -> Result<(QemuProcess, QemuConnections)> {
        if boot_disk.is_none() {
            let spare = self.spares.lock().remove(&manifest.name);
            if let Some(Ok(Ok((process, connections)))) = spare.map(JoinHandle::join)
                && !process.has_exited()
            {
                return Ok((process, connections));
            }
        }
        self.launcher.start(manifest, StartMode::Restore { boot_disk })
    }
}

impl Backend for Qemu {
    fn start_spare(&self, manifest: &Arc<Manifest>) {
        self.spares.lock().entry(manifest.name.clone()).or_insert_with(|| {
            let launcher = self.launcher.clone();
            let manifest = manifest.clone();
            thread::spawn(move || launcher.start(&manifest, StartMode::Restore { boot_disk: None }))
        });
    }

    fn prepare(&self, manifest: &Manifest, from: Option<&MachineImage>) -> Result<Disks> {
        let store = &self.launcher.store;
        let sizes: Vec<_> = disk_sizes(&manifest.hardware).collect();
        let volumes = match from {
            Some(image) => image.open_disks(store)?,
            None => sizes.iter().copied().map(Volume::zeros).collect(),
        };
        if !volumes.iter().map(Volume::size).eq(sizes) {
            return Err(Error::failure("it has other disks than the machine"));
        }
        let directory = store.scratch()?;
        let mut disks = Vec::new();
        for (number, volume) in volumes.into_iter().enumerate() {
            let name = arguments::disk_name(number);
            let disk = if number == 0 && from.is_none() {
                self.format_disk(&directory, &name, volume.size())?
            } else {
                let path = directory.join(name);
                OverlayDisk::new(volume, File::create_new(&path).path_context("create", &path)?)
            };
            disks.push(Arc::new(disk));
        }
        Ok(Disks { disks, _directory: directory, supervisor: None })
    }

    fn launch(&self, launch: LaunchOptions<'_>) -> Result<Box<dyn Machine>> {
        let LaunchOptions { manifest, disks, from, disk, switch, machine_id, observer } = launch;
        let mut saved = SavedMachine::default();
        let mut saved_ram = None;
        let (process, mut connections) = match (from, disk) {
            (Some(image), _) => {
                saved = SavedMachine::decode(&disks::read_device_state(image)?)?;
                saved_ram = Some(image.open_ram(&self.launcher.store)?);
                let (process, connections) = self.process_for_restore(manifest, disk)?;
                attach_disks(&process.disk_servers, &disks);
                (process, connections)
            }
            (None, Some(index)) => {
                self.launcher.start(manifest, StartMode::Firmware(&disks, index))?
            }
            (None, None) => self.launcher.start(manifest, StartMode::Kernel(&disks))?,
        };
        let interfaces = connections.interfaces.drain(..).zip(&manifest.hardware.vlans);
        for (number, (socket, vlan)) in interfaces.enumerate() {
            switch.attach(socket, machine_id, number, *vlan)?;
        }
        let mut guest = QemuGuest::connect(process, connections, saved.connection, observer)?;
        guest.needs_agent = disk.is_none();
        if let Some(ram) = saved_ram {
            guest.load(ram, saved.devices)?;
        }
        Ok(Box::new(guest))
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        // The result of each thread is dropped here, which kills its QEMU.
        for (_, spare) in self.spares.get_mut().drain() {
            let _ = spare.join();
        }
    }
}
