//! Machines as QEMU guests. QEMU runs in a sandbox of its own, and reaches only what it is handed.

mod accelerator;
mod arguments;
mod guest;
mod keys;
mod migration;
mod monitor;

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::MemfdFlags;
use store_core::{Context, Error, Result, Scratch, Store, StorePath, files};
use store_fuse::{Exporter, VirtioFs};
use store_sandbox::{Mount, Root, Sandbox};
use store_vmimage::{Hardware, Image, Manifest};

pub use self::accelerator::{Accelerator, Choice, describe_kvm};
use self::arguments::{AGENT_FD, BOOT, FIRST_PORT_FD, MACHINE, MONITOR_FD, RAM_FD, SOCKET};
use self::guest::{Guest, Lines};
use self::migration::Saved;
use crate::{Backend, Disks, Launch, Machine, disks, sandbox_error};

pub struct Qemu {
    store: Arc<Store>,
    exporter: Arc<Exporter>,
    /// The files of Debian's QEMU and e2fsprogs, and of their dependencies.
    tools: PathBuf,
    accelerator: Accelerator,
}

impl Qemu {
    /// Also returns a line that says which accelerator is used, and why. If none is `wanted`, KVM
    /// is used where a trial of `boot_image` shows that it works.
    pub fn new(
        store: Arc<Store>,
        exporter: Arc<Exporter>,
        tools: PathBuf,
        boot_image: &StorePath,
        wanted: Option<Accelerator>,
    ) -> Result<(Self, Choice)> {
        let qemu = Self { store, exporter, tools, accelerator: Accelerator::Kvm };
        let choice = accelerator::choose(&qemu, boot_image, wanted)?;
        Ok((Self { accelerator: choice.accelerator, ..qemu }, choice))
    }

    /// All that is the host's or QEMU's, and that a snapshot has to fit.
    pub fn fingerprint(&self) -> String {
        let tools = self.tools.file_name().unwrap_or_default().display();
        format!("{tools} {}", accelerator::processor(self.accelerator))
    }

    /// A sandbox that has what every guest has, and our ends of that.
    fn sandbox(&self, hardware: &Hardware, boot_image: &StorePath) -> Result<(Sandbox, Lines)> {
        // Without a name, it is gone with its last user, however that ends.
        let ram =
            rustix::fs::memfd_create("guest-ram", MemfdFlags::CLOEXEC).context("create RAM")?;
        let ram = File::from(ram);
        ram.set_len(hardware.memory_size << 20).context("create RAM")?;
        let pair = || UnixStream::pair().context("create a socket");
        let (agent, monitor, keyboard) = (pair()?, pair()?, pair()?);
        let (console, guests_console) = io::pipe().context("create a pipe")?;

        let mut sandbox = self.tool("/usr/bin/qemu-system-x86_64");
        sandbox.args(arguments::core(hardware, self.accelerator));
        sandbox.mount(BOOT, Mount::ReadOnly(self.store.real_path(boot_image)));
        sandbox.descriptor(RAM_FD, ram.try_clone().context("create RAM")?);
        let agent_peer = agent.1.try_clone().context("copy a socket")?;
        sandbox.descriptor(AGENT_FD, agent.1);
        sandbox.descriptor(MONITOR_FD, monitor.1).descriptor(0, keyboard.1);
        sandbox.output(guests_console).map_err(sandbox_error)?;
        if self.accelerator == Accelerator::Kvm {
            sandbox.mount(accelerator::DEVICE, Mount::Device(accelerator::DEVICE.into()));
        }
        let (agent, monitor, keyboard) = (agent.0, monitor.0, keyboard.0);
        Ok((sandbox, Lines { agent, agent_peer, monitor, keyboard, console, ram }))
    }

    /// Puts a file system on the disk that a machine writes to.
    fn format_disk(&self, folder: &Scratch, disk: &str) -> Result<()> {
        let (mut output, writer) = io::pipe().context("create a pipe")?;
        let mut sandbox = self.tool("/usr/sbin/mke2fs");
        sandbox.mount(MACHINE, Mount::Writable(folder.path().into())).current_dir(MACHINE);
        sandbox.args(["-q", "-t", "ext4", "-E", "assume_storage_prezeroed=1,nodiscard", disk]);
        sandbox.output(writer).map_err(sandbox_error)?;
        let process = sandbox.spawn().map_err(sandbox_error)?;
        let mut text = String::new();
        output.read_to_string(&mut text).context("run mke2fs")?;
        process
            .wait()
            .success()
            .then_some(())
            .ok_or(text.trim())
            .path_context("format", &folder.join(disk))
    }

    fn tool(&self, program: &str) -> Sandbox {
        Sandbox::new(Root::ReadOnly(self.tools.clone()), program)
    }
}

impl Backend for Qemu {
    fn warm_up(&self, manifest: &Manifest) {
        let _ = self.exporter.machine(&manifest.root, Default::default());
    }

    fn prepare(&self, manifest: &Manifest, from: Option<&Image>) -> Result<Disks> {
        let (folder, hardware) = (self.store.scratch()?, &manifest.hardware);
        let sizes = [&hardware.disk_size].into_iter().chain(&hardware.empty_disks);
        let files = sizes.enumerate().map(|(number, size)| {
            let disk = folder.join(arguments::disk(number));
            let file = File::create_new(&disk).path_context("create", &disk)?;
            file.set_len(size << 20).path_context("create", &disk).map(|()| file)
        });
        let files: Vec<_> = files.collect::<Result<_>>()?;
        match from {
            Some(image) => image.unpack(&self.store, 0, &Vec::from_iter(&files))?,
            None => self.format_disk(&folder, &arguments::disk(0))?,
        }
        Ok(Disks { folder, files, keeper: None })
    }

    fn launch(&self, launch: Launch<'_>) -> Result<Box<dyn Machine>> {
        let Launch { manifest, disks, from, disk, switch, station, observer } = launch;
        let (Manifest { hardware, boot_image, setup, .. }, folder) = (manifest, &disks.folder);
        let boot_image = boot_image.as_ref().ok_or_else(|| Error::input("it has no kernel"))?;
        let saved = from.map(|image| Saved::decode(&disks::captured(image)?)).transpose()?;
        let (mut sandbox, lines) = self.sandbox(hardware, boot_image)?;
        sandbox.mount(MACHINE, Mount::Writable(folder.path().into()));
        match disk {
            None => sandbox.args(arguments::small_machine(hardware)),
            Some(_) => sandbox.args(arguments::firmware_boot(hardware)),
        };
        match (from, disk) {
            (Some(_), _) => sandbox.args(["-S", "-incoming", "defer"]),
            (None, None) => sandbox.args(arguments::kernel(hardware, self.accelerator)),
            (None, Some(_)) => &mut sandbox,
        };
        for (name, text) in arguments::credentials(boot_image).iter().filter(|_| disk.is_some()) {
            // QEMU can write here, so what it has left is not followed.
            files::remove(&folder.join(name))?;
            fs::write(folder.join(name), text).path_context("write", folder.path())?;
            sandbox.args(arguments::credential(name));
        }
        sandbox.args(arguments::storage(hardware, disk));
        for (number, (vlan, card)) in hardware.vlans.iter().zip(&setup.interfaces).enumerate() {
            let descriptor = FIRST_PORT_FD + number as RawFd;
            sandbox.args(arguments::network_card(descriptor, card.mac.filter(|_| disk.is_some())));
            sandbox.descriptor(descriptor, switch.plug(station, number, *vlan)?);
        }
        let view = self.exporter.machine(&manifest.root, manifest.objects.clone())?;
        let storage = (VirtioFs::serve(view, &folder.join(SOCKET))?, disks.clone());
        let Saved { line, devices } = saved.unwrap_or_default();
        let mut guest = Guest::start(sandbox, lines, line, Some(storage), observer)?;
        guest.needs_agent = disk.is_none();
        if let Some(image) = from {
            // QEMU starts up meanwhile, and leaves the RAM alone.
            image.unpack(&self.store, disks.files.len(), guest.ram().as_slice())?;
            guest.load(devices)?;
        }
        Ok(Box::new(guest))
    }
}
