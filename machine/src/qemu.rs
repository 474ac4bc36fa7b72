//! Machines as QEMU guests. QEMU runs in a sandbox of its own, and reaches only what it is handed.

mod accelerator;
mod arguments;

use std::fs::File;
use std::io::{self, PipeReader, Read};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::fs::MemfdFlags;
use store_core::{Context, Error, Result, Scratch, Store};
use store_fuse::{Exporter, VirtioFs};
use store_sandbox::{Mount, Process, Root, Sandbox};
use store_vmimage::{BootImage, Hardware, Manifest};

pub use self::accelerator::{Accelerator, Choice, describe_kvm};
use self::arguments::{AGENT_FD, BOOT, DISK, FIRST_PORT_FD, MACHINE, RAM_FD, SOCKET};
use crate::{Agent, Backend, Machine, Observer, Switch};

pub struct Qemu {
    store: Arc<Store>,
    exporter: Arc<Exporter>,
    /// The files of Debian's QEMU and e2fsprogs, and of their dependencies.
    tools: PathBuf,
    boot: BootImage,
    accelerator: Accelerator,
}

struct Guest {
    process: Process,
    agent: Agent,
    console: Mutex<Option<JoinHandle<()>>>,
    /// The root and the disk, which a trial does without.
    storage: Option<(VirtioFs, Arc<Scratch>)>,
}

impl Qemu {
    /// Also returns a line that says which accelerator is used, and why. If none is `wanted`, KVM
    /// is used where a trial shows that it works.
    pub fn new(
        store: Arc<Store>,
        exporter: Arc<Exporter>,
        tools: PathBuf,
        boot: BootImage,
        wanted: Option<Accelerator>,
    ) -> Result<(Self, Choice)> {
        let qemu = Self { store, exporter, tools, boot, accelerator: Accelerator::Kvm };
        let choice = accelerator::choose(&qemu, wanted)?;
        Ok((Self { accelerator: choice.accelerator, ..qemu }, choice))
    }

    fn start(
        &self,
        hardware: &Hardware,
        ports: Vec<UnixStream>,
        storage: Option<(VirtioFs, Arc<Scratch>)>,
        observer: Arc<dyn Observer>,
    ) -> Result<Guest> {
        // Without a name, it is gone with its last user, however that ends.
        let ram = rustix::fs::memfd_create("guest-ram", MemfdFlags::CLOEXEC).to("create RAM")?;
        rustix::fs::ftruncate(&ram, hardware.memory_size << 20).to("create RAM")?;
        let (line, guests_line) = UnixStream::pair().to("create a socket")?;
        let (console, guests_console) = io::pipe().to("create a pipe")?;

        let mut sandbox = self.tool("/usr/bin/qemu-system-x86_64");
        sandbox.args(arguments::machine(hardware, self.accelerator));
        sandbox.mount(BOOT, Mount::ReadOnly(self.boot.0.clone()));
        sandbox.descriptor(RAM_FD, ram).descriptor(AGENT_FD, guests_line);
        sandbox.output(guests_console).map_err(sandbox_error)?;
        if let Some((_, folder)) = &storage {
            sandbox
                .args(arguments::storage())
                .mount(MACHINE, Mount::Writable(folder.path().into()));
        }
        for (number, port) in (FIRST_PORT_FD..).zip(ports) {
            sandbox.args(arguments::network_card(number)).descriptor(number, port);
        }
        if self.accelerator == Accelerator::Kvm {
            sandbox.mount(accelerator::DEVICE, Mount::Device(accelerator::DEVICE.into()));
        }
        let process = sandbox.spawn().map_err(sandbox_error)?;
        let agent = Agent::connect(line, observer.clone())?;
        let console = Mutex::new(Some(thread::spawn(move || relay(console, observer.as_ref()))));
        Ok(Guest { process, agent, console, storage })
    }

    /// Makes the empty, sparse disk that a machine writes to.
    fn format_disk(&self, folder: &Scratch, size: u64) -> Result<()> {
        let disk = folder.join(DISK);
        File::create(&disk).and_then(|file| file.set_len(size << 20)).at("create", &disk)?;
        let (mut output, writer) = io::pipe().to("create a pipe")?;
        let mut sandbox = self.tool("/usr/sbin/mke2fs");
        sandbox.mount(MACHINE, Mount::Writable(folder.path().into())).current_dir(MACHINE);
        sandbox.args(["-q", "-t", "ext4", "-E", "assume_storage_prezeroed=1,nodiscard", DISK]);
        sandbox.output(writer).map_err(sandbox_error)?;
        let process = sandbox.spawn().map_err(sandbox_error)?;
        let mut text = String::new();
        output.read_to_string(&mut text).to("run mke2fs")?;
        process.wait().success().then_some(()).ok_or(text.trim()).at("format", &disk)
    }

    fn tool(&self, program: &str) -> Sandbox {
        Sandbox::new(Root::ReadOnly(self.tools.clone()), program)
    }
}

impl Backend for Qemu {
    fn prepare(&self, manifest: &Manifest) -> Result<Scratch> {
        let folder = self.store.scratch()?;
        self.format_disk(&folder, manifest.hardware.disk_size).map(|()| folder)
    }

    fn launch(
        &self,
        manifest: &Manifest,
        folder: Arc<Scratch>,
        switch: &Switch,
        observer: Arc<dyn Observer>,
    ) -> Result<Box<dyn Machine>> {
        let view = self.exporter.machine(&manifest.root, manifest.objects.clone())?;
        let storage = (VirtioFs::serve(view, &folder.join(SOCKET))?, folder);
        let ports = manifest.hardware.vlans.iter().map(|vlan| switch.plug(*vlan));
        let ports = ports.collect::<Result<_>>()?;
        Ok(Box::new(self.start(&manifest.hardware, ports, Some(storage), observer)?))
    }
}

impl Machine for Guest {
    fn agent(&self) -> &Agent {
        &self.agent
    }

    fn ended(&self) -> Option<String> {
        if let Some(fault) = self.agent.fault() {
            return Some(fault.to_owned());
        }
        if let Some(fault) = self.storage.as_ref().and_then(|(files, _)| files.fault()) {
            return Some(format!("the host cannot serve its files: {fault}"));
        }
        let status = self.process.wait_timeout(Duration::ZERO)?;
        self.finish_console();
        Some(match status.success() {
            true => "it has switched itself off or restarted".into(),
            false => format!("QEMU ended with {status}"),
        })
    }
}

impl Guest {
    fn finish_console(&self) {
        let console = self.console.lock().unwrap_or_else(PoisonError::into_inner).take();
        console.map(JoinHandle::join);
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.process.kill();
        self.process.wait();
        self.finish_console();
        // Only now may the exporter and the disk go.
        self.storage.take();
    }
}

fn relay(mut console: PipeReader, observer: &dyn Observer) {
    let mut buffer = [0; 4096];
    while let Ok(length @ 1..) = console.read(&mut buffer) {
        observer.console(&buffer[..length]);
    }
}

fn sandbox_error(error: store_sandbox::Error) -> Error {
    Error { hint: error.hint(), ..Error::host(error) }
}
