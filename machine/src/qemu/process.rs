//! Starts a QEMU process in its sandbox, together with the virtio-fs server for its guest's files and
//! the NBD servers for its guest's disks.
//!
//! QEMU gets each of its connections as a file descriptor. A process that is to restore a snapshot can
//! be started before that snapshot or the guest's network exists. The *agent* is our program inside the
//! guest, which carries out the host's requests. A *manifest* is the description of one machine.

use std::fs::{self, File};
use std::io::{self, PipeReader, Read};
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::MemfdFlags;
use store_core::{Context, Error, Result, ScratchDirectory, Store, files};
use store_fuse::{Exporter, VirtioFs};
use store_sandbox::{Mount, Sandbox, SandboxProcess, SandboxRootfs};
use store_vmimage::{Hardware, Manifest};

use super::Accelerator;
use super::arguments::{
    self, AGENT_FD, BOOT_DIR, FIRST_DEVICE_FD, KVM_DEVICE, LAYERS_DIR, MACHINE_DIR, MONITOR_FD,
    PRELOAD_PATH, RAM_CONTROL_FD, RAM_FD, VIRTIOFS_FD,
};
use super::ram::{GuestRam, PRELOAD_LIBRARY};
use crate::disks::NbdServer;
use crate::{Disks, sandbox_error};

pub(super) const KILLED: &str = "QEMU was killed, perhaps because the host is out of memory";

/// What is needed to start QEMU for any guest of a test.
#[derive(Clone)]
pub(super) struct QemuLauncher {
    pub store: Arc<Store>,
    /// The file system server that gives guests their files.
    pub exporter: Arc<Exporter>,
    /// A root file system with Debian's QEMU and e2fsprogs, in which these programs run.
    pub tools: PathBuf,
    pub accelerator: Accelerator,
}

/// What QEMU does once it has started.
#[derive(Clone, Copy)]
pub(super) enum StartMode<'a> {
    /// QEMU stays paused, and waits for the saved state of its devices. If the saved guest has booted
    /// from an additional disk, `boot_disk` is that disk's index in the hardware's `empty_disks`.
    Restore { boot_disk: Option<usize> },
    /// QEMU boots the manifest's kernel.
    Kernel(&'a Disks),
    /// QEMU boots through firmware from the additional disk with this index in the hardware's
    /// `empty_disks`.
    Firmware(&'a Disks, usize),
}

/// A QEMU process and its servers. Dropping this value kills the process, and then stops the servers.
pub(super) struct QemuProcess {
    pub sandbox: SandboxProcess,
    pub ram: GuestRam,
    pub file_server: VirtioFs,
    pub disk_servers: Vec<NbdServer>,
    /// Holds the directories that the sandbox mounts.
    scratch: ScratchDirectory,
}

/// The host's ends of the sockets and the pipe through which a test talks to QEMU and its guest.
pub(super) struct QemuConnections {
    pub agent: UnixStream,
    /// A duplicate of QEMU's end of the agent's socket. A snapshot uses it to find the bytes that
    /// QEMU has not read.
    pub agent_peer: UnixStream,
    /// The QMP socket.
    pub monitor: UnixStream,
    /// The serial console's input.
    pub keyboard: UnixStream,
    pub console: PipeReader,
    /// The socket of each network interface.
    pub interfaces: Vec<UnixStream>,
}

impl QemuLauncher {
    /// Starts QEMU, and waits until it has created the guest's RAM.
    pub(super) fn start(
        &self,
        manifest: &Manifest,
        mode: StartMode<'_>,
    ) -> Result<(QemuProcess, QemuConnections)> {
        let hardware = &manifest.hardware;
        let scratch = self.store.scratch()?;
        let layer_directory = scratch.join("layers");
        let mut sandbox = self.sandbox(manifest, mode, &scratch)?;
        files::create_directory(&layer_directory)?;
        sandbox.mount(LAYERS_DIR, Mount::ReadOnly(layer_directory.clone()));
        let (ram_control, qemu_end) = GuestRam::create_socket().context("create a socket")?;
        sandbox.descriptor(RAM_CONTROL_FD, qemu_end).descriptor(RAM_FD, placeholder_ram(hardware)?);
        let virtiofs_socket = add_socket(&mut sandbox, VIRTIOFS_FD)?;

        let boot_disk = mode.boot_disk();
        let mut descriptor = FIRST_DEVICE_FD;
        let mut disk_servers = Vec::new();
        for (number, size) in disk_sizes(hardware).enumerate() {
            let is_boot_disk = boot_disk.is_some_and(|index| index + 1 == number);
            sandbox.args(arguments::disk(number, descriptor, is_boot_disk));
            disk_servers.push(NbdServer::start(add_socket(&mut sandbox, descriptor)?, size)?);
            descriptor += 1;
        }
        if let StartMode::Kernel(disks) | StartMode::Firmware(disks, _) = mode {
            attach_disks(&disk_servers, disks);
        }
        let mut connections = add_connections(&mut sandbox)?;
        for (number, (_, interface)) in
            hardware.vlans.iter().zip(&manifest.setup.interfaces).enumerate()
        {
            // Unless the guest boots from a disk, the agent sets the MAC address.
            let mac = boot_disk.and(interface.mac);
            sandbox.args(arguments::network_interface(number, descriptor, mac));
            connections.interfaces.push(add_socket(&mut sandbox, descriptor)?);
            descriptor += 1;
        }

        let sandbox = sandbox.spawn().map_err(sandbox_error)?;
        let view = self.exporter.guest_view(&manifest.rootfs, manifest.objects.clone())?;
        let Some(ram) = GuestRam::connect(ram_control, layer_directory)? else {
            return Err(early_exit_error(&sandbox, connections.console));
        };
        let qemu_memory = ram.qemu_memory.try_clone().context("copy a descriptor")?;
        let file_server = VirtioFs::serve(view, virtiofs_socket, qemu_memory)?;
        Ok((QemuProcess { sandbox, ram, file_server, disk_servers, scratch }, connections))
    }

    /// Prepares to run one of the programs in `tools`.
    pub(super) fn tool(&self, program: &str) -> Sandbox {
        Sandbox::new(SandboxRootfs::ReadOnly(self.tools.clone()), program)
    }

    /// Prepares QEMU's sandbox and its command line, except for the arguments for disks and network
    /// interfaces.
    fn sandbox(
        &self,
        manifest: &Manifest,
        mode: StartMode<'_>,
        scratch: &ScratchDirectory,
    ) -> Result<Sandbox> {
        let Manifest { hardware, boot_image, .. } = manifest;
        let boot_image =
            boot_image.as_ref().ok_or_else(|| Error::input("the machine has no kernel"))?;
        let machine_directory = machine_directory(scratch);
        files::create_directory(&machine_directory)?;
        let mut sandbox = self.tool("/usr/bin/qemu-system-x86_64");
        sandbox.kill_first_when_out_of_memory();
        sandbox.mount(BOOT_DIR, Mount::ReadOnly(self.store.real_path(boot_image)));
        sandbox.mount(MACHINE_DIR, Mount::Writable(machine_directory.clone()));
        sandbox
            .mount(PRELOAD_PATH, Mount::Text(PRELOAD_LIBRARY.into()))
            .env("LD_PRELOAD", PRELOAD_PATH);
        if self.accelerator == Accelerator::Kvm {
            sandbox.mount(KVM_DEVICE, Mount::Device(KVM_DEVICE.into()));
        }
        sandbox.args(arguments::core(hardware, self.accelerator));
        if mode.boot_disk().is_some() {
            sandbox.args(arguments::firmware_boot(hardware));
            for (name, text) in arguments::credentials(boot_image) {
                fs::write(machine_directory.join(name), text)
                    .path_context("write in", &machine_directory)?;
                sandbox.args(arguments::credential(name));
            }
        } else {
            sandbox.args(arguments::microvm(hardware));
        }
        match mode {
            StartMode::Restore { .. } => {
                sandbox.args(["-S", "-incoming", "defer"]);
            }
            StartMode::Kernel(_) => {
                sandbox.args(arguments::kernel(hardware, self.accelerator));
            }
            StartMode::Firmware(..) => {}
        }
        sandbox.args(arguments::virtiofs());
        Ok(sandbox)
    }
}

impl StartMode<'_> {
    fn boot_disk(self) -> Option<usize> {
        match self {
            Self::Restore { boot_disk } => boot_disk,
            Self::Kernel(_) => None,
            Self::Firmware(_, index) => Some(index),
        }
    }
}

impl QemuProcess {
    /// Returns the host's path of [`MACHINE_DIR`], which QEMU can write to.
    pub(super) fn machine_directory(&self) -> PathBuf {
        machine_directory(&self.scratch)
    }

    pub(super) fn has_exited(&self) -> bool {
        self.sandbox.wait_timeout(Duration::ZERO).is_some()
    }
}

/// Returns the size of each disk in bytes. Disk 0 holds the writable layer of the root file system, and
/// the additional disks follow.
pub(super) fn disk_sizes(hardware: &Hardware) -> impl Iterator<Item = u64> {
    [&hardware.disk_size].into_iter().chain(&hardware.empty_disks).map(|size_mib| size_mib << 20)
}

pub(super) fn attach_disks(servers: &[NbdServer], disks: &Disks) {
    for (server, disk) in servers.iter().zip(&disks.disks) {
        server.attach(disk.clone());
    }
}

fn machine_directory(scratch: &ScratchDirectory) -> PathBuf {
    scratch.join("machine")
}

/// Returns the file that QEMU believes to hold the RAM. It stays empty, because `private_ram.c`, a
/// library that is preloaded into QEMU, maps copy-on-write memory in its place.
fn placeholder_ram(hardware: &Hardware) -> Result<File> {
    let file = File::from(
        rustix::fs::memfd_create("guest-ram", MemfdFlags::CLOEXEC).context("create RAM")?,
    );
    file.set_len(hardware.memory_size << 20).context("create RAM")?;
    Ok(file)
}

/// Gives QEMU a socket as `descriptor`, and returns the other end.
fn add_socket(sandbox: &mut Sandbox, descriptor: RawFd) -> Result<UnixStream> {
    let (host_end, qemu_end) = UnixStream::pair().context("create a socket")?;
    sandbox.descriptor(descriptor, qemu_end);
    Ok(host_end)
}

/// Gives QEMU its connections, except for the network interfaces.
fn add_connections(sandbox: &mut Sandbox) -> Result<QemuConnections> {
    let (agent, agent_peer) = UnixStream::pair().context("create a socket")?;
    sandbox.descriptor(AGENT_FD, agent_peer.try_clone().context("copy a socket")?);
    let (console, console_writer) = io::pipe().context("create a pipe")?;
    sandbox.output(console_writer).map_err(sandbox_error)?;
    let monitor = add_socket(sandbox, MONITOR_FD)?;
    let keyboard = add_socket(sandbox, libc::STDIN_FILENO)?;
    Ok(QemuConnections { agent, agent_peer, monitor, keyboard, console, interfaces: Vec::new() })
}

/// Describes why QEMU has exited before it created the RAM. No guest has run, so `console` has only
/// QEMU's own messages.
fn early_exit_error(sandbox: &SandboxProcess, mut console: PipeReader) -> Error {
    let mut output = Vec::new();
    let _ = console.read_to_end(&mut output);
    let status = sandbox.wait();
    if status.signal() == Some(libc::SIGKILL) {
        return Error::host(KILLED);
    }
    Error::failure(format!("QEMU ended with {status}: {}", String::from_utf8_lossy(&output).trim()))
}
