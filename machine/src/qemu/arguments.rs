//! Builds QEMU's command line, and defines the paths and descriptors that QEMU gets in its sandbox.
//!
//! The *agent* is our program inside the guest, which carries out the host's requests. The *switch*
//! is the virtual Ethernet switch that connects a test's machines.

use std::os::fd::RawFd;

use store_agent::{BESIDE_SYSTEMD_MODE, FILE_SYSTEM_TAG, JOURNAL_SOCKET};
use store_core::StorePath;
use store_vmimage::{BootImage, Hardware};

use super::{Accelerator, tsc};

/// The directory in QEMU's sandbox that holds the kernel and the initramfs.
pub(super) const BOOT_DIR: &str = "/image";
/// The directory in QEMU's sandbox that QEMU can write to, for its saved state and for screenshots.
pub(super) const MACHINE_DIR: &str = "/machine";
/// The path in QEMU's sandbox of the library `private_ram.c`, which makes the RAM copy-on-write.
pub(super) const PRELOAD_PATH: &str = "/private_ram.so";
/// The directory in QEMU's sandbox from which that library maps the files of a snapshot.
pub(super) const LAYERS_DIR: &str = "/layers";

/// The path of KVM's device, both on the host and in QEMU's sandbox.
pub(super) const KVM_DEVICE: &str = "/dev/kvm";

pub(super) const RAM_FD: RawFd = 3;
pub(super) const AGENT_FD: RawFd = 4;
pub(super) const MONITOR_FD: RawFd = 5;
/// The socket on which the library at [`PRELOAD_PATH`] receives its requests.
pub(super) const RAM_CONTROL_FD: RawFd = 6;
pub(super) const VIRTIOFS_FD: RawFd = 7;
/// The descriptors from this number on are the sockets of the disks, and then those of the network
/// interfaces.
pub(super) const FIRST_DEVICE_FD: RawFd = 8;

const KERNEL_PARAMS: &[&str] = &[
    "console=ttyS0",
    "quiet",
    // With `-no-reboot`, a panic ends QEMU at once.
    "panic=-1",
    "reboot=t",
    // A guest that a busy host delays must not conclude that its clock is broken.
    "no_timer_check",
    "tsc=reliable",
    // The agent names the network interfaces, and udev must not rename them.
    "net.ifnames=0",
    // These skip work at boot that a test does not need.
    "cryptomgr.notests",
    "mitigations=off",
    "audit=0",
];

/// Returns the arguments for the processor, the memory, the console, the QMP monitor and the
/// agent's port.
pub(super) fn core(hardware: &Hardware, accelerator: Accelerator) -> Vec<String> {
    let Hardware { memory_size, cores, .. } = hardware;
    let (accel, cpu) = match accelerator {
        // `host` gives the guest as many physical address bits as the host has, which may be 52.
        // `microvm` reserves the top quarter of that space for PCI devices (hw/i386/microvm.c in
        // QEMU 10.0). qboot assigns no addresses, and Linux puts the virtio devices' registers into
        // that quarter. But if the host's nested page tables have only four levels, KVM can map just
        // 48 bits, and the guest cannot reach its devices. KVM reports that limit, and QEMU passes it
        // on as `guest-phys-bits`, but `microvm` ignores it. A host with fewer bits is not affected
        // by our limit (target/i386/host-cpu.c), and an emulated processor has 40 bits.
        Accelerator::Kvm => ("kvm", "host,host-phys-bits-limit=48"),
        Accelerator::Tcg => ("tcg", "max,la57=off"),
    };
    split(&format!(
        "-nodefaults -no-user-config -no-reboot -display none -accel {accel} -cpu {cpu} -smp {cores}
         -m {memory_size}M
         -object memory-backend-file,id=ram,size={memory_size}M,share=on,mem-path=/proc/self/fd/{RAM_FD}
         -chardev stdio,id=console -serial chardev:console
         -chardev socket,id=monitor,fd={MONITOR_FD} -mon monitor,mode=control
         -chardev socket,id=agent,fd={AGENT_FD}
         -device virtio-serial-pci,max_ports=2 -device virtserialport,id=port,chardev=agent,name=agent"
    ))
}

/// The arguments for `microvm`, QEMU's smallest machine type, which a normal boot uses.
///
/// The firmware is qboot. With SeaBIOS, a `microvm` guest that has an initramfs gets no ACPI
/// tables.
pub(super) fn microvm(hardware: &Hardware) -> Vec<String> {
    let graphics = "-device bochs-display,xres=1024,yres=768,romfile=
                    -device virtio-keyboard-pci -device virtio-tablet-pci";
    split(&format!(
        "-machine microvm,pcie=on,rtc=on,memory-backend=ram -bios qboot.rom {}",
        if hardware.graphics { graphics } else { "" },
    ))
}

/// The arguments that boot the kernel and initramfs in [`BOOT_DIR`] directly.
pub(super) fn kernel(hardware: &Hardware, accelerator: Accelerator) -> Vec<String> {
    let accelerator_params = match accelerator {
        Accelerator::Kvm => "init_on_alloc=0".into(),
        // An emulated guest reads the host's time-stamp counter, and cannot measure its rate
        // reliably.
        //
        // The file system server writes to the guest's RAM without QEMU's knowledge, so QEMU could
        // keep running code that it translated from a page's earlier contents. With
        // `init_on_alloc`, the guest clears each page first, which makes QEMU discard that code.
        Accelerator::Tcg => format!("tsc_early_khz={} init_on_alloc=1", *tsc::MEASURED_KHZ),
    };
    let fixed = KERNEL_PARAMS.iter().map(|param| param.to_string()).chain([accelerator_params]);
    let params: Vec<_> = fixed.chain(hardware.kernel_params.iter().cloned()).collect();
    let kernel = BootImage::KERNEL;
    let initramfs = BootImage::INITRAMFS;
    let mut arguments =
        split(&format!("-kernel {BOOT_DIR}/{kernel} -initrd {BOOT_DIR}/{initramfs} -append"));
    arguments.push(params.join(" "));
    arguments
}

/// The arguments for a PC whose BIOS boots from a disk. Boot loaders need its screen and keyboard.
pub(super) fn firmware_boot(hardware: &Hardware) -> Vec<String> {
    let pointer = if hardware.graphics { "-device virtio-tablet-pci" } else { "" };
    split(&format!(
        "-machine q35,graphics=off,memory-backend=ram -boot strict=on,reboot-timeout=0
         -device VGA,xres=1024,yres=768 {pointer}"
    ))
}

/// Returns the names and contents of the credential files that make a system which a test has
/// installed on a disk mount the store and start the agent. The credentials work with systemd 256
/// or later. See systemd.system-credentials(7).
pub(super) fn credentials(boot_image: &StorePath) -> [(&'static str, String); 3] {
    let export = "/run/store/export";
    let agent = BootImage::AGENT;
    let unit = format!(
        "[Unit]\nDescription=The agent of store's tests\nIgnoreOnIsolate=yes\n[Service]\n\
         ExecStartPre=mkdir -p {export} /nix/store\n\
         ExecStartPre=mount -t virtiofs -o ro {FILE_SYSTEM_TAG} {export}\n\
         ExecStartPre=mount --bind {export}/store /nix/store\n\
         ExecStart={boot_image}/{agent} {BESIDE_SYSTEMD_MODE}\nStandardError=journal+console\n"
    );
    [
        ("systemd.extra-unit.store-agent.service", unit),
        ("systemd.unit-dropin.basic.target", "[Unit]\nWants=store-agent.service\n".into()),
        ("journal.forward_to_socket", JOURNAL_SOCKET.into()),
    ]
    .map(|(name, text)| (name, format!("io.systemd.credential:{name}={text}")))
}

/// The arguments that pass one of the [`credentials`] files to the guest, as an SMBIOS string.
pub(super) fn credential(file: &str) -> Vec<String> {
    split(&format!("-smbios type=11,path={MACHINE_DIR}/{file}"))
}

/// The arguments for virtio-fs. The file system server works only with a packed virtqueue.
pub(super) fn virtiofs() -> Vec<String> {
    split(&format!(
        "-chardev socket,id=files,fd={VIRTIOFS_FD}
         -device vhost-user-fs-pci,chardev=files,tag={FILE_SYSTEM_TAG},queue-size=1024,packed=on"
    ))
}

/// Returns the name of a disk, which the guest sees as its serial number.
pub(super) fn disk_name(number: usize) -> String {
    format!("disk{number}")
}

/// The arguments for a disk whose NBD server is at the socket `descriptor`.
///
/// An I/O error on the host pauses the guest and so ends the test. The guest therefore never mistakes
/// the host's error for an error of its own disk.
pub(super) fn disk(number: usize, descriptor: RawFd, is_boot_disk: bool) -> Vec<String> {
    let name = disk_name(number);
    split(&format!(
        "-drive if=none,id={name},driver=nbd,server.type=fd,server.str={descriptor},discard=unmap,werror=stop,rerror=stop
         -device virtio-blk-pci,drive={name},serial={name}{}",
        if is_boot_disk { ",bootindex=0" } else { "" }
    ))
}

/// Returns QEMU's ID for a network interface.
pub(super) fn interface_id(number: usize) -> String {
    format!("card{number}")
}

/// The arguments for a network interface that is connected to the socket at `descriptor`. Without a
/// `mac`, the agent assigns the address.
///
/// `guest_announce=off` avoids a crash in QEMU 10.0. We restore guests without the announcement of
/// their MAC addresses that normally follows a migration. QEMU then frees the timer for those
/// announcements, but still uses that timer when the guest resets the device.
pub(super) fn network_interface(
    number: usize,
    descriptor: RawFd,
    mac: Option<[u8; 6]>,
) -> Vec<String> {
    let id = interface_id(number);
    let mac = mac.map(|mac| format!(",mac={}", mac.map(|byte| format!("{byte:02x}")).join(":")));
    split(&format!(
        "-netdev stream,id=net{number},server=off,addr.type=fd,addr.str={descriptor}
         -device virtio-net-pci,id={id},netdev=net{number},romfile=,guest_announce=off{}",
        mac.unwrap_or_default()
    ))
}

fn split(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}
